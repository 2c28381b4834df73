"""What transformers' attention layers need beyond split projections: repeated key-value heads, and T5's bias."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn

from lite.integrations.transformers_plans import keep_one_key_value_head, key_value_layers

from .axis import TensorAxis


def repeat_key_value_heads(attention: Any, copies: int, axis: TensorAxis) -> None:
    """Give each key-value head to `copies` ranks in a row: those that have its queries."""
    width = attention.head_dim

    def draw_alike(layer: nn.Module, args: Any) -> None:
        """An adapter's dropout acts on the whole input."""
        if axis.draws.depth:
            axis.draws.end()

    def own_head(layer: nn.Module, args: Any, all_heads: Tensor) -> Tensor:
        if axis.draws.depth:
            axis.draws.begin()
        return axis.used_in_parts(all_heads).narrow(-1, axis.index // copies * width, width).contiguous()

    for layer in key_value_layers(attention):
        layer.register_forward_pre_hook(draw_alike)
        layer.register_forward_hook(own_head)
    keep_one_key_value_head(attention, copies)


def with_whole_position_bias(attention: Any, axis: TensorAxis) -> Callable[..., Any]:
    """The forward of T5's attention. The bias that one block makes for all others passes between them whole."""
    forward = attention.forward
    if attention.has_relative_attention_bias:
        attention.relative_attention_bias.register_forward_hook(lambda _, args, bias: axis.own_part(bias, -1))

    @wraps(forward)
    def run(*args: Any, position_bias: Tensor | None = None, **kwargs: Any) -> Any:
        own_bias = None if position_bias is None else axis.own_part(position_bias, 1)
        output, own_bias, *others = forward(*args, position_bias=own_bias, **kwargs)
        if position_bias is None:
            position_bias = axis.joined(own_bias, 1, own_bias.shape[1] * axis.size)
        return output, position_bias, *others

    return run
