"""A small diffusion model on handwritten digits, which prints the same losses on any number of processes.

    python examples/diffusion.py --devices 1
    python examples/diffusion.py --devices 3

It has all that usually depends on the count: BatchNorm, dropout, a noise level and noise for each sample, random shifts
in the dataset, a shuffle, and a last batch that does not divide.
"""

import argparse
import random

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lite import LightningLite

GLOBAL_BATCH = 48
LEVELS = 50
WIDTH = 16
#: How much of the image is left at each noise level.
SIGNAL = torch.cos(torch.linspace(0.05, 1.5, LEVELS))


class ShiftedDigits(Dataset):
    """Images from -1 to 1, each moved by up to a pixel to the left or right."""

    def __init__(self, count):
        self.images = torch.tensor(load_digits().images[:count], dtype=torch.float32).unsqueeze(1) / 8 - 1

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index].roll(random.randint(-1, 1), dims=-1)


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(WIDTH),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
        )

    def forward(self, features):
        return features + self.layers(features)


class Denoiser(nn.Module):
    """Predicts the noise in an image."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, WIDTH, 3, padding=1)
        self.level = nn.Embedding(LEVELS, WIDTH)
        self.blocks = nn.Sequential(ResidualBlock(), ResidualBlock())
        self.last = nn.Conv2d(WIDTH, 1, 3, padding=1)
        nn.init.normal_(self.level.weight, std=0.1)

    def forward(self, images, levels):
        features = self.first(images) + self.level(levels)[:, :, None, None]
        return self.last(self.blocks(features))


def train(lite, epochs, images):
    lite.seed_everything(0)
    model = Denoiser()
    model, optimizer = lite.setup(model, torch.optim.AdamW(model.parameters(), lr=5e-3))
    loader = lite.setup_dataloaders(
        DataLoader(ShiftedDigits(images), GLOBAL_BATCH // lite.data_parallel_size, shuffle=True)
    )
    signal_by_level = lite.to_device(SIGNAL)
    while loader.epoch < epochs:
        total = 0.0
        for clean in loader:
            levels = torch.randint(LEVELS, (len(clean),), device=lite.device)
            noise = torch.randn_like(clean)
            signal = signal_by_level[levels].view(-1, 1, 1, 1)
            noisy = signal * clean + (1 - signal**2).sqrt() * noise
            loss = F.mse_loss(model(noisy, levels), noise)
            lite.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if not loader.is_filler:
                total += loss.item() * len(clean)
        mean = lite.all_reduce(total, reduce_op="sum") / len(loader.dataset)
        lite.print(f"epoch {loader.epoch}: loss {mean:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", default="2", help=f"a count that divides {GLOBAL_BATCH}")
    parser.add_argument("--strategy")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--images", type=int, default=1797, help="how many of the digits to train on")
    args = parser.parse_args()
    lite = LightningLite(args.accelerator, args.strategy, args.devices, reproducible=True)
    lite.launch(train, args.epochs, args.images)
