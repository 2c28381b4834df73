"""The model that is planned, with its example batch, and shorter copies of it."""

import copy
import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lite.adapters.patches import patched
from lite.errors import MisconfigurationException
from lite.integrations.transformers_configs import example_batch, model_from_config
from lite.integrations.transformers_loss import loss_in
from lite.nested import walk
from lite.strategies.mesh.wrapping import repeated_blocks
from lite.tensors.operators import tensors_in

from .fake_tensors import mark_fake
from .meter import Meter


@dataclass(frozen=True)
class Example:
    """A model with fake weights, and one micro-batch for it."""

    model: nn.Module
    batch: Any

    @cached_property
    def batch_shape(self) -> tuple[int, ...]:
        """That of the batch's first tensor, which is taken to have the samples first, and then the tokens."""
        return next((tuple(leaf.shape) for _, leaf in walk(self.batch) if isinstance(leaf, Tensor) and leaf.ndim), (1,))

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return list(repeated_blocks(self.model))

    @cached_property
    def alike_blocks(self) -> list[nn.Module]:
        """The longest run of blocks in one list that have the same layers and weights."""
        runs = [list(run) for owner in _lists_in(self.model) for _, run in groupby(owner, _structure)]
        return max((run for run in runs if run[0] in self.blocks and len(set(run)) == len(run)), key=len, default=[])

    def copy_without(self, dropped: list[nn.Module]) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
        """A copy of the model that lacks some of `alike_blocks`, and the copy of each block that it has."""
        gap = nn.Identity()
        copies: dict[int, Any] = {id(block): gap for block in dropped}
        model = copy.deepcopy(self.model, copies)
        for owner in _lists_in(model):
            for position in reversed(range(len(owner))):
                if owner[position] is gap:
                    del owner[position]
        for weight in model.parameters():
            mark_fake(weight)
        return model, {block: copies[id(block)] for block in self.blocks if block not in dropped}


def loss_of(model: Any, batch: Any) -> Tensor:
    """The model's loss if it returns one, or else the mean of its first output."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, (tuple, list)) else model(batch)
    for tensor in tensors_in([loss_in(output), output]):
        return tensor.mean()
    raise MisconfigurationException(f"The model must return its loss or other tensors, but gave {output!r:.60}.")


def load_example(name: str, tokens: int | None, batch_size: int | None) -> Example:
    """`name` is a hub name, a folder or `file.py:function`."""
    path, _, function = name.partition(".py:")
    if name.endswith(".py"):
        raise MisconfigurationException(f"Name the function that returns the model and a batch: {name}:function.")
    if function and (tokens or batch_size):
        raise MisconfigurationException(f"{name} makes its own batch. Leave out `--tokens` and `--batch-size`.")
    if not (function or tokens):
        raise MisconfigurationException("Give the length of a sample, as in `--tokens 8192`.")
    with Meter(devices_per_machine=1):
        if function:
            return _from_function(Path(f"{path}.py"), function)
        assert tokens is not None
        model = model_from_config(name)
        return Example(model, example_batch(model, batch_size or 1, tokens))


def _from_function(path: Path, name: str) -> Example:
    with (
        patched(sys, "path", lambda folders: [str(path.parent), *folders]),
        patched(sys, "argv", lambda _: [str(path)]),
    ):
        function = runpy.run_path(str(path), run_name=path.stem).get(name)
        if not callable(function):
            raise MisconfigurationException(f"{path} has no function `{name}`.")
        result = function()
    if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[0], nn.Module)):
        raise MisconfigurationException(
            f"`{name}` in {path} must return a model and a batch, but gave a {type(result).__name__}."
        )
    return Example(result[0].train(), result[1])


def _lists_in(model: nn.Module) -> list[nn.ModuleList | nn.Sequential]:
    return [layer for layer in model.modules() if isinstance(layer, (nn.ModuleList, nn.Sequential))]


def _structure(block: nn.Module) -> object:
    weights = [(name, weight.shape, weight.dtype, weight.requires_grad) for name, weight in block.named_parameters()]
    return [type(layer) for layer in block.modules()], weights
