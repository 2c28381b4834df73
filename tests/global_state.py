"""Writes down what Lite's import, and a job on each strategy in the arguments, change in Python and torch."""

import atexit
import builtins
import importlib
import json
import os
import signal
import sys
import threading
import types
import warnings
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, and it patches torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

#: What these change when they are imported is not Lite's doing.
ENGINES = {
    "fsdp": ["torch.distributed.fsdp", "torch.distributed.tensor.parallel"],
    "tensor": ["torch.distributed.fsdp", "torch.distributed.tensor.parallel"],
    "pipeline": ["torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torch.distributed.pipelining"],
    "ddp_sharded": ["fairscale.optim"],
    "deepspeed_stage_3": ["deepspeed"],
}
MODULES = (
    *("builtins", "sys", "os", "threading", "torch", "torch.autograd", "torch.nn.functional", "torch.nn.init"),
    *("torch.nn.modules.module", "torch.nn.utils.clip_grad", "torch.optim.optimizer", "torch.utils._foreach_utils"),
    *("torch.distributed", "torch.distributed.distributed_c10d"),
)
CLASSES = (torch.Tensor, nn.Parameter, nn.Module, nn.SyncBatchNorm, torch.optim.Optimizer, DataLoader, type(quit))
exit_handlers = []


def identity(value):
    """It differs once a function has been replaced, also inside its decorator, or a table of hooks has grown."""
    if isinstance(value, types.FunctionType):
        return value, value.__code__, [id(cell.cell_contents) for cell in value.__closure__ or ()]
    if isinstance(value, dict | list):
        return id(value), len(value)
    return id(value) if callable(value) or isinstance(value, property) else None


def state():
    found = {
        f"signal {number.name}": repr(signal.getsignal(number)).partition(" at 0x")[0] for number in signal.Signals
    }
    for owner in (*map(importlib.import_module, MODULES), *CLASSES):
        for name, value in vars(owner).items():
            if name == "reduce_op":  # any look at it gives a warning
                continue
            is_cache = owner in (sys, builtins) and not callable(value)
            if not (is_cache or name in ("__warningregistry__", "__slotnames__") or identity(value) is None):
                found[f"{owner.__name__}.{name}"] = identity(value)
    found |= {f"variable {name}": value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")}
    found |= {f"warning filter {entry}": True for entry in warnings.filters}
    return found | {
        "exit handlers": [handler for handler in exit_handlers if handler.__module__.startswith("lite")],
        "threads": [thread for thread in threading.enumerate() if not thread.daemon],
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "settings": (torch.get_default_dtype(), torch.is_grad_enabled(), dist.is_initialized()),
    }


def write_changes(moment, before):
    after = state()
    names = sorted(name for name in before | after if before.get(name) != after.get(name))
    Path(f"{moment}.json").write_text(json.dumps(names))


def train(lite, strategy, before):
    if strategy == "rpc":
        return
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    saver = lite.autosave(f"saves-{strategy}-{lite.world_size}", {"model": model, "optimizer": optimizer}, every=1)
    for window in lite.accumulate(lite.setup_dataloaders(DataLoader(torch.ones(8, 2), 2)), 2):
        lite.forward_backward(window, lambda batch: model(batch).mean())
        optimizer.step()
        optimizer.zero_grad()
        saver.step()
    if lite.is_global_zero:
        write_changes(f"{strategy}-inside", before)


def made(name):
    """The strategies that need several ranks, and None for any other name."""
    from lite import strategies

    if name == "tensor":
        return strategies.MeshStrategy(tensor=2, tensor_plan={"0": "colwise", "1": "rowwise"})
    if name == "pipeline":
        return strategies.MeshStrategy(pipeline=2)
    return strategies.GridStrategy(h=2) if name == "grid" else None


def on_a_rank(outer, strategy):
    """A second job on the same ranks returns while they go on."""
    type(outer)("cpu", "ddp", devices=2)  # a process that stays a rank keeps its handler of SIGUSR1
    before = state()
    type(outer)("cpu", made(strategy) or strategy, devices=2).launch(train, strategy, before)
    if outer.is_global_zero:
        write_changes(f"{strategy}-rank", before)


def main():
    register, unregister = atexit.register, atexit.unregister
    atexit.register = lambda handler, *rest: exit_handlers.append(handler) or register(handler, *rest)
    atexit.unregister = lambda handler: exit_handlers.remove(handler) or unregister(handler)
    for strategy in sys.argv[1:]:
        for module in ENGINES.get(strategy, []):
            importlib.import_module(module)

    before = state()
    from lite import LightningLite, strategies

    write_changes("import", before)
    for strategy in sys.argv[1:]:
        if strategy not in ("single_device", "dp"):
            LightningLite("cpu", strategies.DDPStrategy(start_method="fork"), devices=2).launch(on_a_rank, strategy)
        if made(strategy) is None:
            LightningLite("cpu", strategy, devices=2 if strategy == "dp" else 1).launch(train, strategy, before)
        write_changes(f"{strategy}-caller", before)
    LightningLite("cpu").launch()
    write_changes("bare-launch", before)


if __name__ == "__main__":
    main()
