"""Attention of this rank's queries over all ranks' keys. Tensors are (samples, heads, tokens, features)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .axis import Split

#: torch's function, with the call's `dropout_p` and `scale`.
Kernel = Callable[..., Tensor]


def can_swap(query: Tensor, mask: Tensor | None, split: Split) -> bool:
    """A rank has only its own rows of a mask. All rows would take memory that does not shrink with more ranks."""
    return mask is None and query.ndim == 4 and query.shape[1] % split.axis.size == 0


def with_swapped_heads(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, split: Split) -> Tensor:
    """Each rank gets all tokens of some heads, as in DeepSpeed-Ulysses, so it needs no mask to be causal."""
    ranks = split.axis.size

    def for_each_rank(tensor: Tensor) -> Tensor:
        heads = tensor.shape[1]
        if heads % ranks:  # several ranks need the same key-value head
            tensor = tensor.repeat_interleave(math.lcm(heads, ranks) // heads, 1)
        return torch.unflatten(tensor, 1, (ranks, -1)).permute(1, 3, 0, 2, 4)

    # One all-to-all carries all three.
    parts = [for_each_rank(tensor) for tensor in (query, key, value)]
    shapes = [part.shape[2:] for part in parts]
    arrived = split.from_all(torch.cat([part.flatten(2) for part in parts], 2), "the attention inputs")
    flat = torch.split(arrived, [shape.numel() for shape in shapes], 1)
    query, key, value = (
        torch.unflatten(rows, 1, shape).permute(1, 2, 0, 3) for rows, shape in zip(flat, shapes, strict=True)
    )
    output = kernel(query, key, value, enable_gqa=key.shape[1] != query.shape[1])
    by_rank = split.to_owners(output.permute(2, 0, 1, 3), "the attention output")
    return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


def with_gathered_keys(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, split: Split
) -> Tensor:
    """Each rank gathers keys and values, and again in the backward, so that it keeps only its own.

    It gathers some heads at a time, which take no more memory than its own tokens of all heads.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        key, value = split.gathered(key, -2, "keys"), split.gathered(value, -2, "values")
        return kernel(query, key, value, mask)

    turns = math.gcd(key.shape[1], split.axis.size) if key.ndim == 4 else 1
    has_heads = mask is not None and mask.ndim > 2 and mask.shape[-3] > 1
    masks: Any = mask.chunk(turns, -3) if mask is not None and has_heads else [mask] * turns
    groups = zip(query.chunk(turns, 1), key.chunk(turns, 1), value.chunk(turns, 1), masks, strict=True)
    run = partial(checkpoint, attend, use_reentrant=False) if torch.is_grad_enabled() else attend
    # Models go on with the tokens first, which in this layout needs no copy.
    return torch.cat([run(*group).transpose(1, -2) for group in groups], -2 if turns > 1 else 0).transpose(1, -2)


def causal_rows(split: Split, keys: int, device: torch.device) -> Tensor:
    """This rank's rows of the causal mask."""
    return torch.ones(split.own_length, keys, dtype=torch.bool, device=device).tril_(split.start)
