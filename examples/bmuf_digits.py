"""BMUF against DDP on scikit-learn's digits: test accuracy, and the bytes that the ranks write to their sockets.

    python examples/bmuf_digits.py --devices 4 --seeds 5

The byte count comes from Linux's TCP statistics.
"""

import argparse
import os
import socket
import struct
from contextlib import suppress

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, TensorDataset

from lite import LightningLite
from lite.strategies import BMUFStrategy, DDPStrategy

GLOBAL_BATCH = 64


def digits():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(images / 16, dtype=torch.float32)[order]
    y = torch.tensor(labels)[order]
    return TensorDataset(x[:1280], y[:1280]), TensorDataset(x[1280:], y[1280:])


def bytes_sent():
    """What this process has sent on its open TCP connections, retransmissions aside."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                    info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
                sent, repeated = struct.unpack_from("QQ", info, 200)  # tcpi_bytes_sent and tcpi_bytes_retrans
                total += sent - repeated
    return total


def train(lite, epochs, seed):
    lite.seed_everything(seed)
    before = bytes_sent()
    train_set, test_set = digits()
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.3))
    loader = lite.setup_dataloaders(DataLoader(train_set, GLOBAL_BATCH // lite.data_parallel_size, shuffle=True))
    for _ in range(epochs):
        for x, y in loader:
            lite.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    if isinstance(lite.strategy, BMUFStrategy):
        lite.strategy.synchronize()
    lite.barrier()
    sent = sum(lite.all_concat([bytes_sent() - before]))
    x, y = test_set.tensors
    with torch.no_grad():
        return (model(x).argmax(1) == y).float().mean().item(), sent


def compare(devices=4, epochs=20, seed=0):
    """(accuracy, bytes) for DDP and for BMUF."""
    strategies = {
        # On one machine Lite's DDP goes through shared memory. With torch's hook it sends what it would over a link.
        "ddp": DDPStrategy(ddp_comm_hook=allreduce_hook, start_method="fork"),
        "bmuf": BMUFStrategy(block_steps=20, start_method="fork"),
    }
    return {
        name: LightningLite(accelerator="cpu", strategy=strategy, devices=devices).launch(train, epochs, seed)
        for name, strategy in strategies.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    for seed in range(options.seeds):
        results = compare(options.devices, options.epochs, seed)
        for name, (accuracy, sent) in results.items():
            print(f"seed {seed}  {name:4}  accuracy {accuracy:.2%}  sent {sent / 1e6:6.2f} MB")
        print(f"seed {seed}  BMUF sent {results['bmuf'][1] / results['ddp'][1]:.1%} of DDP's bytes", flush=True)
