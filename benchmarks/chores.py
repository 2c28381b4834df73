"""What happens outside the step: importing, starting, saving and sharding."""

import compileall
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from benchmarks.timing import summary
from lite import LightningLite
from lite.data.dealer import Deal


def _python(*arguments):
    """Its output. Only that counts: a side may still crash while it exits, after all that is timed."""
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True).stdout


def imports(rounds=3):
    compileall.compile_dir(Path(__file__).parent.parent / "lite", quiet=1)  # as pip has for the others
    modules = {"Fabric": "lightning_fabric", "Lite": "lite", "Accelerate": "accelerate"}
    source = "import time, torch; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    times = {name: [] for name in modules}
    for _ in range(rounds):
        for name, module in modules.items():
            times[name].append(float(_python("-c", source.format(module))))
    return summary(times, "Fabric")


def start(rounds=5):
    """Accelerate cannot start CPU processes by itself, so torchrun does."""
    script = str(Path(__file__).with_name("first_step.py"))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    commands = {"Fabric": [script], "Lite": [script], "Accelerate": [*torchrun, script]}
    times, checksums = {name: [] for name in commands}, set()
    for _ in range(rounds):
        for name, command in commands.items():
            began = time.time()
            stepped, checksum = _python(*command, name).split()[-2:]
            times[name].append(float(stepped) - began)
            checksums.add(checksum)
    assert len(checksums) == 1, checksums
    return summary(times, "Fabric")


def checkpoint_pause(accelerator, rounds=5):
    """Each round is a new job, whose first save has to get the memory that its later ones reuse."""
    times = {"torch.save": [], "Lite, first save": [], "Lite, later save": []}
    net = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(64)))  # 1 GiB

    def job(lite, plain, own):
        model = lite.setup(net)
        began = time.perf_counter()
        torch.save(model.state_dict(), plain)
        times["torch.save"].append(time.perf_counter() - began)
        for name in ("Lite, first save", "Lite, later save"):
            began = time.perf_counter()
            lite.save({"model": model}, own, blocking=False)
            times[name].append(time.perf_counter() - began)
            saved = lite.load(own)["model"]  # waits for the write, which would slow the next one
            assert all(torch.equal(saved[key], it) for key, it in torch.load(plain, "cpu", mmap=True).items())

    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            LightningLite(accelerator, devices=1).launch(job, Path(folder, "plain"), Path(folder, "lite"))
    return summary(times, "torch.save")


def verified_load(sharded, with_optimizer, rounds=7):
    """A load with and without the checksums, from the disk and from the page cache. The weights are 128 MiB."""
    net = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8)))
    state = {"model": net}
    if with_optimizer:
        state["optimizer"] = torch.optim.AdamW(net.parameters())
        net(torch.ones(1, 2048)).sum().backward()
        state["optimizer"].step()
    lite = LightningLite("cpu")

    def verified():
        lite.load(Path(folder, "checkpoint"), state)

    def unverified():
        with mock.patch("lite.checkpoint.archive.verify"), mock.patch("lite.checkpoint.chunks.verify"):
            verified()

    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        lite.save(state, Path(folder, "checkpoint"), sharded=sharded)
        for source, prepare in {"cache": lambda: None, "disk": lambda: _drop_from_page_cache(folder)}.items():
            sides = {f"unverified, from the {source}": unverified, f"Lite, from the {source}": verified}
            times = {name: [] for name in sides}
            verified()
            for _ in range(rounds):
                for name, load in sides.items():
                    prepare()
                    began = time.perf_counter()
                    load()
                    times[name].append(time.perf_counter() - began)
            rows |= summary(times, next(iter(sides)))
    return rows


def _drop_from_page_cache(folder):
    gc.collect()  # pages that are still mapped would stay
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def sharding(lite, samples, rounds=3):
    """One shuffled epoch of this rank's indices, without loading anything. `mb` is the peak above the idle process."""
    dealer = lite.setup_dataloaders(DataLoader(range(samples), shuffle=True)).sampler
    sides = {"DistributedSampler": DistributedSampler(range(samples)), "Lite": dealer}
    times, peaks = {name: [] for name in sides}, dict.fromkeys(sides, 0)
    for _ in range(rounds):
        for name, sampler in sides.items():
            dealer.next_deal = Deal()  # as the loader does when a pass begins
            Path("/proc/self/clear_refs").write_text("5")
            lite.barrier()
            idle, began = _megabytes("VmRSS"), time.perf_counter()
            assert sum(1 for _ in sampler) == samples // lite.world_size
            times[name].append(time.perf_counter() - began)
            peaks[name] = max(peaks[name], _megabytes("VmHWM") - idle)
    return {name: row | {"mb": peaks[name]} for name, row in summary(times, "DistributedSampler").items()}


def weighted_first_batch(lite, samples, rounds=3):
    """From a new loader to its first batch. `mb` is the peak above the idle process."""
    weights = torch.linspace(1, 2, samples, dtype=torch.float64)
    sides = {"PyTorch": lambda loader: loader, "Lite": lite.setup_dataloaders}
    times = {name: [] for name in sides}
    peaks = dict.fromkeys(sides, 0)
    for _ in range(rounds):
        for name, prepare in sides.items():
            lite.seed_everything(0)
            Path("/proc/self/clear_refs").write_text("5")
            lite.barrier()
            idle = _megabytes("VmRSS")
            began = time.perf_counter()
            loader = prepare(DataLoader(range(samples), 32, sampler=WeightedRandomSampler(weights, samples)))
            assert len(next(iter(loader))) == 32
            times[name].append(time.perf_counter() - began)
            peaks[name] = max(peaks[name], _megabytes("VmHWM") - idle)
    return {name: row | {"mb": peaks[name]} for name, row in summary(times, "PyTorch").items()}
