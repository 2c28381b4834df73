"""Contrastive training on handwritten digits. Each image is told apart from the whole batch of all ranks."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from lite import LightningLite

GLOBAL_BATCH = 96


def contrastive_loss(left, right):
    """Match the left half of each image with its right half."""
    scores = F.normalize(left, dim=1) @ F.normalize(right, dim=1).T / 0.2
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 16))
        self.right = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 16))

    def forward(self, images):
        return self.left(images[:, :, :4].flatten(1)), self.right(images[:, :, 4:].flatten(1))


def make_images():
    return torch.tensor(load_digits().images, dtype=torch.float32) / 16


def train(lite, epochs):
    lite.seed_everything(0)
    model = Encoder()
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
    loader = lite.setup_dataloaders(DataLoader(make_images(), GLOBAL_BATCH // lite.data_parallel_size, shuffle=True))
    while loader.epoch < epochs:
        for images in loader:
            left, right = model(images)
            real = 0 if loader.is_filler else len(images)
            # Last batches may differ in size. The gradient flows back to the rank that made each embedding.
            left, right = lite.all_concat((left[:real], right[:real]), sync_grads=True)
            loss = contrastive_loss(left, right)
            lite.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        lite.print(f"epoch {loader.epoch}: loss {loss.item():.5f}")
    return lite.full_state_dict(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy")
    parser.add_argument("--devices", default="2")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    LightningLite(args.accelerator, args.strategy, args.devices).launch(train, args.epochs)
