"""`nn.MultiheadAttention` with each rank computing some of the heads. torch has no style for it."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Shard

from ..draws import OwnDraws
from .axis import TensorAxis

_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def split_heads(layer: Any, axis: TensorAxis) -> None:
    """The biases stay whole."""
    for key in _PROJECTIONS:
        axis.split_weight(layer, key, Shard(0))
    axis.split_weight(layer.out_proj, "weight", Shard(1))
    layer.forward = partial(_forward, layer, axis)


def _forward(
    layer: Any,
    axis: TensorAxis,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    swaps = layer.batch_first and query.ndim == 3
    distinct = {id(tensor): tensor for tensor in (query, key, value)}
    shared = {address: axis.used_in_parts(tensor) for address, tensor in distinct.items()}
    query, key, value = (shared[id(tensor)] for tensor in (query, key, value))
    if swaps:
        query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))

    query_weight, key_weight, value_weight = _own_weights(layer, axis)
    bias = None if layer.in_proj_bias is None else _own_rows(layer.in_proj_bias, 3, axis).flatten()
    width = len(query_weight)
    with OwnDraws(axis.mesh).in_use() if layer.training and layer.dropout else nullcontext():
        # torch's function wants queries as wide as all its heads, so they are projected first.
        output, weights = F.multi_head_attention_forward(
            F.linear(query, query_weight),
            key,
            value,
            embed_dim_to_check=width,
            num_heads=layer.num_heads // axis.size,
            in_proj_weight=None,
            in_proj_bias=bias,
            bias_k=None,
            bias_v=None,
            add_zero_attn=layer.add_zero_attn,
            dropout_p=layer.dropout,
            out_proj_weight=layer.out_proj.weight.to_local(),
            out_proj_bias=None,
            training=layer.training,
            key_padding_mask=_shared_mask(key_padding_mask, axis),
            need_weights=need_weights,
            attn_mask=_own_mask(_shared_mask(attn_mask, axis), layer.num_heads, axis),
            use_separate_proj_weight=True,
            q_proj_weight=torch.eye(width, dtype=query_weight.dtype, device=query_weight.device),
            k_proj_weight=key_weight,
            v_proj_weight=value_weight,
            average_attn_weights=False,
            is_causal=is_causal,
        )
    output = axis.summed(output)
    if layer.out_proj.bias is not None:
        output = output + layer.out_proj.bias.to(output.dtype)
    if weights is not None:
        weights = axis.joined(weights, -3, layer.num_heads)
        weights = weights.mean(-3) if average_attn_weights else weights
    return (output.transpose(0, 1) if swaps else output), weights


def _own_weights(layer: Any, axis: TensorAxis) -> list[Tensor]:
    """The rows of this rank's heads, for queries, keys and values."""
    if layer.in_proj_weight is None:
        return [weight.to_local() for weight in (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)]
    # The three are packed one after another, so this rank's part of the weight is not that of its heads.
    return list(_own_rows(layer.in_proj_weight, 3, axis))


def _own_rows(packed: Tensor, count: int, axis: TensorAxis) -> Tensor:
    """A copy, so that the backward does not keep the whole tensor."""
    by_rank: Tensor = axis.used_in_parts(packed).unflatten(0, (count, axis.size, -1))
    return by_rank[:, axis.index].clone()


def _shared_mask(mask: Tensor | None, axis: TensorAxis) -> Tensor | None:
    return axis.used_in_parts(mask) if mask is not None and mask.requires_grad else mask


def _own_mask(mask: Tensor | None, heads: int, axis: TensorAxis) -> Tensor | None:
    """A mask with three dimensions has an entry for each head of each sample."""
    if mask is None or mask.ndim != 3:
        return mask
    by_rank: Tensor = mask.unflatten(0, (-1, axis.size, heads // axis.size))
    return by_rank[:, axis.index].flatten(0, 1)
