"""torch's attention and dropout, for a block that has only this rank's tokens."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lite.adapters.patches import patched
from lite.adapters.tensors import in_backward, never_compiled
from lite.train.reproducible.draws import active_draws

from ...common.adapter import running_node_number
from .attention import can_swap, causal_rows, with_gathered_keys, with_swapped_heads
from .axis import Split
from .split_tensor import as_whole


@dataclass(eq=False)
class BlockCall:
    """One forward of a block."""

    #: None if this rank computes all tokens.
    split: Split | None
    #: A trial compares values, so it runs without dropout.
    is_trial: bool = False
    has_attended: bool = False
    #: The numbers of the autograd nodes that it has made.
    nodes: range = range(0)


_running: ContextVar[BlockCall | None] = ContextVar("running", default=None)
#: Their graphs keep them alive.
AWAITING_BACKWARD: "weakref.WeakSet[BlockCall]" = weakref.WeakSet()


@contextmanager
def running(call: BlockCall) -> Iterator[None]:
    token = _running.set(call)
    try:
        yield
    finally:
        _running.reset(token)


def _current_call() -> BlockCall:
    """A checkpoint inside a block repeats only part of its forward. The node that needs it tells whose."""
    call = _running.get()
    if call is None and in_backward():
        number = running_node_number()
        call = next((waiting for waiting in AWAITING_BACKWARD if number in waiting.nodes), None)
    return call or BlockCall(None)


@contextmanager
def context_patches() -> Iterator[None]:
    """The fast path of torch's transformer layers is one kernel, which would attend only to this rank's tokens."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            patched(F, "scaled_dot_product_attention", partial(_replaced_by, _attention)),
            patched(F, "dropout", partial(_replaced_by, _dropout)),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _replaced_by(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        call = _current_call()
        if call.split is None and not call.is_trial:
            return original(*args, **kwargs)
        with running(BlockCall(None)):  # under a `TorchFunctionMode` torch calls the function again
            return replacement(call, original, *args, **kwargs)

    return function


def _attention(
    call: BlockCall,
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    call.has_attended = True
    split = call.split
    if call.is_trial:
        dropout_p = 0.0
    if call.is_trial and enable_gqa:  # in float32 a GPU would otherwise hold all the attention weights
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa and not call.is_trial}
    if split is None or query.shape[-2] != split.own_length:
        return original(query, key, value, attn_mask, is_causal=is_causal, **options)

    def on_own_rows(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if is_causal and mask is None:
            mask = causal_rows(split, key.shape[-2], key.device)
        with _own_draws(split, dropout_p):
            return original(query, key, value, mask, **options)

    if key.shape[-2] != split.own_length:  # they are whole, as an encoder's output is
        return on_own_rows(query, key, value, attn_mask)
    if attn_mask is not None and attn_mask.shape[-2:] == (1, split.own_length):
        attn_mask = split.gathered(attn_mask, -1, "a padding mask")
    if dropout_p and active_draws() is not None:  # `reproducible=True` needs one draw, as on one process
        return on_own_rows(query, split.gathered(key, -2, "keys"), split.gathered(value, -2, "values"), attn_mask)
    if can_swap(query, attn_mask, split):
        with _own_draws(split, dropout_p):
            return with_swapped_heads(partial(original, is_causal=is_causal, **options), query, key, value, split)
    return with_gathered_keys(on_own_rows, query, key, value, attn_mask, split)


def _dropout(
    call: BlockCall,
    original: Callable[..., Tensor],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    if call.split is None or call.is_trial:
        return input
    with _own_draws(call.split, p if training else 0.0):
        return original(input, p, training, inplace)


@contextmanager
def _own_draws(split: Split, probability: float) -> Iterator[None]:
    """The ranks' generators agree, so they would give their different tokens one mask."""
    if not probability:
        yield
        return
    draws = active_draws()
    scope: AbstractContextManager[None] = split.axis.draws.in_use() if draws is None else draws.from_token(split.start)
    with scope:
        yield


def attend_across_ranks(layer: nn.MultiheadAttention) -> None:
    """This layer compares its masks with its keys, and computes attention weights without torch's function."""
    own_forward = layer.forward
    signature = inspect.signature(partial(nn.MultiheadAttention.forward, layer))

    @never_compiled
    def forward(*args: Any, **kwargs: Any) -> Any:
        call = _current_call()
        split = call.split
        if split is None:
            return own_forward(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        needs_no_mask = given["key_padding_mask"] is None and (given["attn_mask"] is None or given["is_causal"])
        if needs_no_mask and not (given["need_weights"] or layer.add_zero_attn or layer.bias_k is not None):
            return own_forward(**given)

        call.has_attended = True
        dimension = int(layer.batch_first)
        key, value = given["key"], given["value"]
        if key.shape[dimension] == split.own_length:
            given["key"] = split.gathered(key, dimension, "keys")
            given["value"] = given["key"] if value is key else split.gathered(value, dimension, "values")
        given["is_causal"] = False  # the mask has the right rows
        output, weights = own_forward(**given)
        return output, None if weights is None else as_whole(weights, split, weights.ndim - 2)

    layer.forward = forward  # type: ignore[method-assign]
