"""The trial of a block: a copy on all tokens and a copy on each rank's own must agree."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lite.errors import MisconfigurationException
from lite.integrations.transformers_masks import LazyMask
from lite.nested import map_leaves
from lite.tensors.operators import tensors_in

from ..modules import tensors_among
from ..tensor.copies import ModelCopy
from ..tensor.trial import Difference, Trial, split_dimension, trial_settings
from .axis import ContextAxis, Split
from .blocks import Arguments, run_split
from .functions import BlockCall, attend_across_ranks, running
from .split_tensor import as_plain

#: A trial takes no more tokens of a sequence than this, since one rank computes them all.
LONGEST_TRIAL = 16384


def try_block(
    name: str, copy: ModelCopy, arguments: Arguments, axis: ContextAxis, dimension: int, training: bool
) -> bool:
    """Refuse a block that mixes tokens outside attention, on all ranks. Return whether it calls attention."""
    with trial_settings(axis.job.device, with_gradients=False):
        arguments = _made_up(arguments, dimension)
        split = Split(axis, tensors_among(arguments)[0].shape[dimension])
        compare = partial(_compare, arguments, split, dimension, training)
        try:
            return compare(copy.again(), copy.again())
        except Difference as difference:
            whole, parted = _Trace(copy.again()), _Trace(copy.again())
            with suppress(Difference):  # once more, now watching every layer
                compare(whole.copy, parted.copy)
            _, layer = min(axis.job.channel.meet("forward", parted.first_difference(whole, split)))
            kind = type(copy.layers[layer]).__name__
            raise MisconfigurationException(
                f"`context={axis.size}` would change what {'.'.join(filter(None, (name, layer)))} ({kind}) computes: "
                f"{difference}. Each rank has only some tokens, and they meet only in `F.scaled_dot_product_attention`"
                " (in transformers, `attn_implementation='sdpa'`) and `nn.MultiheadAttention`. A block must get "
                "positions and masks as arguments, draw only by `dropout`, and have no convolution, recurrence or "
                "statistic over tokens. Otherwise use `tensor` in place of `context`."
            ) from difference.__cause__


def _made_up(arguments: Arguments, dimension: int) -> Arguments:
    """With random hidden states, since large real ones would hide what a block adds to them."""
    hidden = tensors_among(arguments)[0]
    length = hidden.shape[dimension]

    def for_trial(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        shape = [min(size, LONGEST_TRIAL) if size == length else size for size in leaf.shape]
        if leaf is hidden:
            return torch.randn(shape, generator=torch.Generator().manual_seed(1), device="cpu").to(leaf.device)
        if isinstance(leaf, LazyMask):
            leaf = leaf.rows(0, shape[2])
        return as_plain(leaf.detach())[tuple(map(slice, shape))]

    made_up: Arguments = map_leaves(for_trial, arguments)
    return made_up


def _compare(
    arguments: Arguments, split: Split, dimension: int, training: bool, whole: ModelCopy, parted: ModelCopy
) -> bool:
    for layer in parted.model.modules():
        if isinstance(layer, nn.MultiheadAttention):
            attend_across_ranks(layer)
    call = BlockCall(split, is_trial=True)
    _run_as(whole.model, _run_whole, training)
    _run_as(parted.model, partial(run_split, call=call, dimension=dimension), training)
    found, expected = Trial(whole, parted, {}, split.axis, ("__call__", *arguments)).compare_outputs()
    if any(found.outputs[path].shape != output.shape for path, output in expected.outputs.items()):
        raise Difference("one of its results stays split")
    return call.has_attended


def _run_whole(forward: Callable[..., Any], arguments: Arguments) -> Any:
    with running(BlockCall(None, is_trial=True)):
        return forward(*arguments[0], **arguments[1])


def _run_as(block: nn.Module, run: Callable[..., Any], training: bool) -> None:
    """The copy also returns what its layers keep: buffers, and numbers such as a side loss."""
    own_forward = block.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        block.train(training)
        output = map_leaves(as_plain, run(own_forward, (args, kwargs)))
        attributes = [value for layer in block.modules() for value in vars(layer).values()]
        numbers = [value for value in attributes if isinstance(value, Tensor) and not value.ndim]
        return output, list(block.buffers()), numbers

    block.forward = forward


class _Trace:
    """What the layers of one copy take and return, in order, each with the innermost layer that is running."""

    def __init__(self, copy: ModelCopy) -> None:
        self.copy = copy
        self._events: list[tuple[str, Tensor | None]] = []
        self._running = [""]
        for name in filter(None, copy.layers):
            copy.layers[name].register_forward_pre_hook(partial(self._enter, name))
            copy.layers[name].register_forward_hook(self._leave)

    def first_difference(self, whole: "_Trace", split: Split) -> tuple[float, str]:
        """When that was, and the layer's name. Without a difference it is the layer that has raised, or the block."""
        for position, ((name, found), (_, expected)) in enumerate(zip(self._events, whole._events, strict=False)):
            if found is None or expected is None:
                continue
            dimension = split_dimension(found.shape, expected.shape)
            if dimension is not None and expected.shape[dimension] == split.length:
                expected = split.narrowed(expected, dimension)
            if found.shape == expected.shape and not torch.allclose(found, expected, rtol=1e-3, atol=1e-3):
                return position, name
        return float("inf"), self._running[-1]

    def _enter(self, name: str, layer: nn.Module, args: Any) -> None:
        self._record(args)
        self._running.append(name)

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        self._record(output)
        self._running.pop()

    def _record(self, values: Any) -> None:
        tensor = next(tensors_in(values), None)
        self._events.append((self._running[-1], None if tensor is None else tensor.clone()))
