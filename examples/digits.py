"""Train a small CNN on scikit-learn's handwritten digits, with any strategy, device count and precision."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lite import LightningLite

GLOBAL_BATCH = 48


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def make_datasets():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    dataset = TensorDataset(images, torch.tensor(digits.target))
    return random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))


class Train(LightningLite):
    def run(self, epochs, out):
        self.seed_everything(0)
        model = make_model()
        model, optimizer = self.setup(model, torch.optim.AdamW(model.parameters(), lr=5e-3))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        train_set, test_set = make_datasets()
        batch = max(1, GLOBAL_BATCH // self.data_parallel_size)
        train = self.setup_dataloaders(DataLoader(train_set, batch, shuffle=True))
        test = self.setup_dataloaders(DataLoader(test_set, batch))

        while train.epoch < epochs:
            for window in self.progress(self.accumulate(train)):
                for images, labels in window:
                    loss = F.cross_entropy(model(images), labels)
                    self.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                self.log_dict({"epoch": train.epoch + 1, "loss": loss})
            schedule.step()

        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in test])
        accuracy = test.gather(hits).float().mean().item()
        self.save(self.full_state_dict(model), out)
        self.print(f"Held-out accuracy: {accuracy:.2%}. The weights are in {out}")
        return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", help="cpu, cuda, mps or tpu (default: the best there is)")
    parser.add_argument("--strategy", help="such as ddp, ddp_spawn, fsdp or deepspeed_stage_3")
    parser.add_argument("--devices", help="a count, or indices such as 0,1")
    parser.add_argument("--precision", help="such as 32, bf16 or 16")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--out", default="runs/digits.pt")
    args = parser.parse_args()
    Train(args.accelerator, args.strategy, args.devices, precision=args.precision).run(args.epochs, args.out)
