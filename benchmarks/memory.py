"""Peak memory per rank of each strategy, under Lite and with its engine used directly. See docs/speed.md."""

import argparse
import ctypes
import gc
import math
import re
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it on first use; the forked ranks inherit it from here
from torch import nn

from benchmarks.engines import NAMES, direct, under_lite
from lite import LightningLite
from lite.strategy import make_strategy

MB = 1e6
M_MMAP_THRESHOLD = -3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


def restart_peak(device):
    """Start a new peak, and return the bytes in use."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak(device)


def peak(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def train(lite, build, name, width, layers, steps):
    torch.manual_seed(0)
    side = build(lite, name, nn.Sequential(*(Block(width) for _ in range(layers))), torch.optim.AdamW)
    torch.manual_seed(1 + lite.global_rank)
    for _ in range(steps):
        side.step(*torch.randn(2, 4, width).to(lite.device))
    return side


def measure(lite, build, name, args):
    """The largest rank's peak above its idle level, and a fingerprint of the trained weights."""
    # Left alone, glibc learns to keep freed blocks of this size, and the peak depends on their layout.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    train(lite, build, name, width=8, layers=2, steps=1)  # the idle process has the engine's code loaded
    idle = restart_peak(lite.device)
    side = train(lite, build, name, args.width, args.layers, args.steps)
    used = lite.all_gather(peak(lite.device) - idle).max().item()
    norms = [torch.linalg.vector_norm(weight, 1, dtype=torch.float64).item() for weight in side.weights().values()]
    return used, sum(norms)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args(argv)

    def run(name, build):
        strategy = make_strategy(name)
        strategy.start_method = "fork" if args.accelerator == "cpu" else "spawn"
        return LightningLite(args.accelerator, strategy, args.devices).launch(measure, build, name, args)

    size = args.layers * args.width * (args.width + 1)
    print(
        f"{size / 1e6:.1f}M parameters, AdamW, {args.devices} {args.accelerator} processes, torch {torch.__version__}"
    )
    print("| Strategy | Lite, MB | Engine directly, MB | Lite / engine | Lite / Lite's DDP |\n|---|---|---|---|---|")
    ddp = None
    for name in args.strategies:
        ours, our_weights = run(name, under_lite)
        theirs, their_weights = run(name, direct)
        if not math.isclose(our_weights, their_weights, rel_tol=1e-6):
            raise SystemExit(f"The two sides of {name} trained different weights: {our_weights} and {their_weights}.")
        if name == "ddp":
            ddp = ours
        share = f"{ours / ddp:.2f}" if ddp else "-"
        print(f"| `{name}` | {ours / MB:.0f} | {theirs / MB:.0f} | {ours / theirs:.3f} | {share} |", flush=True)

    from benchmarks import logits  # it imports this module, and runs last since no rank may be forked after it

    logits.compare(args.accelerator)


if __name__ == "__main__":
    main()
