"""The list of techniques, and the short training run that most of them vary."""

import functools
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.conformance.scenarios import GLOBAL_BATCH, dataset

TECHNIQUES = {}
STEPS = 3
#: An input that is the same on all ranks.
PROBE = torch.linspace(-1, 1, 15).view(3, 5)


def technique(function):
    @functools.wraps(function)
    def seeded(lite):
        torch.manual_seed(0)
        return function(lite)

    TECHNIQUES[function.__name__] = seeded
    return function


def inside_and_outside(function):
    """Register `function(lite, whole)` twice: `whole` is `lite.whole_weights`, or does nothing."""

    @functools.wraps(function)
    def outside(lite):
        return function(lite, nullcontext)

    @functools.wraps(function)
    def inside(lite):
        return function(lite, lite.whole_weights)

    inside.__name__ += "_in_whole_weights"
    inside.__doc__ += ", inside `whole_weights`"
    technique(outside)
    technique(inside)
    return function


def batches(lite, data=None):
    """The last step is uneven, so each technique also meets a loss that Lite has weighted."""
    data = dataset(STEPS * GLOBAL_BATCH - 3) if data is None else data
    return lite.setup_dataloaders(DataLoader(data, GLOBAL_BATCH // lite.world_size))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def set_up(lite, model):
    return lite.setup(model, sgd(model.parameters()))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def train(lite, model, optimizer, loss=mse, before_step=None, after_step=None, data=None):
    """One pass over the data. Returns the weights."""
    for x, y in batches(lite, data):
        optimizer.zero_grad()
        lite.backward(loss(model, x, y))
        if before_step:
            before_step()
        optimizer.step()
        if after_step:
            after_step()
    return lite.full_state_dict(model)


@contextmanager
def shared_file(lite):
    """A path that is the same on all ranks."""
    folder = lite.broadcast(tempfile.mkdtemp() if lite.is_global_zero else None)
    try:
        yield Path(folder, "weights.pt")
        lite.barrier()
    finally:
        if lite.is_global_zero:
            shutil.rmtree(folder)
