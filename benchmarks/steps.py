"""Training steps and collectives: each framework's side runs in the same processes, on the same work."""

import os
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import engines
from benchmarks.timing import check_same_weights, interleaved, summary
from lite import LightningLite


def tiny():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))


def linears(layers=6, width=1024):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def transformer(dropout=0.0):
    return nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, dropout, batch_first=True) for _ in range(4)))


#: The model, and the shape of one rank's batch.
WORK = {
    "linear": (linears, (32, 1024)),
    "five linears": (partial(linears, 5, 1100), (32, 1100)),
    "linear x10": (partial(linears, 60), (32, 1024)),
    "transformer": (transformer, (4, 64, 256)),
}


def seeded(make):
    torch.manual_seed(0)
    return make()


def adamw(parameters):
    # With the default eps, a gradient of rounding noise would make a full step, and the sides would drift apart.
    return torch.optim.AdamW(parameters, lr=1e-4, eps=1e-5)


def settle(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))


def rivals(lite):
    """Fabric and Accelerate, joined to the processes that are running."""
    from accelerate import Accelerator
    from lightning_fabric import Fabric

    threads, strategy = torch.get_num_threads(), "ddp" if dist.is_initialized() else "auto"
    os.environ["OMP_NUM_THREADS"] = str(threads)
    fabric = Fabric(accelerator=lite.device.type, devices=lite.world_size, strategy=strategy)
    fabric.launch()
    accelerator = Accelerator(cpu=lite.device.type == "cpu")
    assert (fabric.world_size, accelerator.num_processes, torch.get_num_threads()) == (*[lite.world_size] * 2, threads)
    return fabric, accelerator


def one_process(accelerator, rounds=150, steps=200):
    lite = LightningLite(accelerator, devices=1)
    torch.set_num_threads(1)
    fabric, accelerate = rivals(lite)
    data, device = TensorDataset(torch.randn(4 * steps, 32), torch.randn(4 * steps, 2)), lite.device

    def parts():
        model = seeded(tiny).to(device)
        return (
            model,
            torch.optim.SGD(model.parameters(), lr=0.01),
            DataLoader(data, 4, pin_memory=device.type == "cuda"),
        )

    def wrapped(it):
        model, optimizer, loader = parts()
        return *it.setup(model, optimizer), it.setup_dataloaders(loader), it.backward

    def epoch(model, optimizer, loader, backward, moves=False):
        for x, y in loader:
            if moves:
                x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            backward(F.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()

    sides = {
        "PyTorch": (*parts(), torch.Tensor.backward, device.type != "cpu"),
        "Lite": wrapped(lite),
        "Fabric": wrapped(fabric),
        "Accelerate": (*accelerate.prepare(*parts()), accelerate.backward),
    }
    times = interleaved({name: partial(epoch, *side) for name, side in sides.items()}, rounds, partial(settle, device))
    check_same_weights({name: list(side[0].parameters()) for name, side in sides.items()}, 0)
    return summary(times, "PyTorch", steps)


def _race(lite, work, sides, baseline, rounds, steps):
    generator = torch.Generator().manual_seed(lite.global_rank)
    batches = torch.randn(steps, 2, *WORK[work][1], generator=generator).to(lite.device)
    runs = {name: lambda side=side: [side.step(x, y) for x, y in batches] for name, side in sides.items()}
    times = interleaved(runs, rounds, partial(settle, lite.device))
    check_same_weights({name: list(side.weights().values()) for name, side in sides.items()}, 1e-5)
    return summary(times, baseline, steps)


def ddp(lite, work, rounds=20, steps=3, with_rivals=True):
    def parts():
        model = seeded(WORK[work][0]).to(lite.device)
        return model, adamw(model.parameters())

    def side(model, optimizer, backward):
        return engines.Side(engines.step_function(model, optimizer, F.mse_loss, backward), model.state_dict)

    model, optimizer = parts()
    sides = {
        "PyTorch": side(nn.parallel.DistributedDataParallel(model), optimizer, torch.Tensor.backward),
        "Lite": side(*lite.setup(*parts()), lite.backward),
    }
    if with_rivals:
        fabric, accelerate = rivals(lite)
        sides["Fabric"] = side(*fabric.setup(*parts()), fabric.backward)
        sides["Accelerate"] = side(*accelerate.prepare(*parts()), accelerate.backward)
    return _race(lite, work, sides, "PyTorch", rounds, steps)


def engine(lite, name, work="transformer", rounds=40, steps=2):
    builders = {"engine": engines.direct, "Lite": engines.under_lite}
    sides = {side: build(lite, name, seeded(WORK[work][0]), adamw) for side, build in builders.items()}
    return _race(lite, work, sides, "engine", rounds, steps)


def collectives(lite, call, rounds=25):
    fabric, accelerate = rivals(lite)
    other = {"all_gather": accelerate.gather, "all_reduce": partial(accelerate.reduce, reduction="mean")}[call]
    results = {}

    def side(name, function):
        # Fabric reduces in place, so each call gets tensors of its own, made beforehand.
        values = torch.arange(50.0, device=lite.device) + lite.global_rank
        inputs = [{f"metric {n}": it.clone() for n, it in enumerate(values)} for _ in range(rounds + 1)]
        return lambda: results.update({name: list(function(inputs.pop()).values())})

    functions = {"Fabric": getattr(fabric, call), "Lite": getattr(lite, call), "Accelerate": other}
    times = interleaved({name: side(name, it) for name, it in functions.items()}, rounds)
    check_same_weights(results, 1e-5)
    return summary(times, "Fabric")
