"""Giving one layer its style: DTensor weights, and the exchange of its input and output.

Lite splits plain linear layers itself. torch's styles send every operation through DTensor's dispatch, exchange the
gradient of an input once for each layer that takes it, and do not know GPT-2's `Conv1D`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from lite.adapters.nn import buffer_table, parameter_table
from lite.adapters.tensors import never_compiled
from lite.integrations.transformers_plans import is_conv1d, layers_to_split

from ..layout import whole_of
from .attention import split_heads
from .axis import TensorAxis, completed
from .plan import Style, Way

_STYLES: dict[Way, Callable[[], ParallelStyle]] = {
    Way.COLWISE: ColwiseParallel,
    Way.ROWWISE: RowwiseParallel,
    Way.COLWISE_GATHER_OUTPUT: partial(ColwiseParallel, output_layouts=Replicate()),
    Way.ROWWISE_SPLIT_INPUT: partial(RowwiseParallel, input_layouts=Replicate()),
}


def apply_styles(styles: Mapping[nn.Module, Style], axis: TensorAxis) -> None:
    """Each rank takes its part from its own weights, so nothing is sent."""
    for layer, style in styles.items():
        if isinstance(style, ParallelStyle):
            _parallelize(layer, style, axis)
        elif style is Way.HEADS:
            split_heads(layer, axis)
            layer.register_forward_hook(_complete_output)  # a hook also keeps torch's layers off their fused path
        else:
            for inner in layers_to_split(layer, style.is_colwise):
                if _is_stock_linear(inner):
                    _split_linear(inner, style, axis)
                    continue
                _parallelize(inner, _STYLES[style](), axis)
                if isinstance(inner, nn.Embedding) and style is Way.ROWWISE_SPLIT_INPUT:
                    inner.forward = partial(_look_up, inner.forward)  # type: ignore[method-assign]
                inner.register_forward_hook(_complete_output)


def _parallelize(layer: nn.Module, style: ParallelStyle, axis: TensorAxis) -> None:
    """torch would turn the buffers into DTensors too, which no checkpoint or copy of the model should hold."""
    buffers = {inner: dict(buffer_table(inner)) for inner in layer.modules()}
    for inner in buffers:
        buffer_table(inner).clear()
    parallelize_module(layer, axis.mesh, style, src_data_rank=None)
    for inner, table in buffers.items():
        buffer_table(inner).update(table)


@never_compiled
def _look_up(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Until the ranks' rows are added up, DTensor keeps a mask in its cache, on which `torch.compile` fails."""
    return forward(*args, **kwargs).redistribute(placements=[Replicate()])


def _complete_output(layer: nn.Module, args: Any, output: Any) -> Any:
    return completed(output) if isinstance(output, Tensor) and not torch.compiler.is_compiling() else output


def _is_stock_linear(layer: nn.Module) -> bool:
    """Whether its forward is known to be nothing but the product and the bias."""
    return is_conv1d(layer) or (type(layer).forward is nn.Linear.forward and "forward" not in vars(layer))


def _split_linear(layer: nn.Module, way: Way, axis: TensorAxis) -> None:
    transposed = is_conv1d(layer)
    outputs, inputs = (1, 0) if transposed else (0, 1)
    if way.is_colwise:
        width = parameter_table(layer)["weight"].shape[outputs]
        layer.forward = partial(_colwise, layer, way, axis, transposed, width)
    else:
        layer.forward = partial(_rowwise, layer, way, axis, transposed)
    axis.split_weight(layer, "weight", Shard(outputs if way.is_colwise else inputs))
    axis.split_weight(layer, "bias", Shard(0) if way.is_colwise else Replicate())


def gathers_output(layer: nn.Module) -> bool:
    """Whether Lite has split this linear layer by its outputs, which it joins again."""
    forward = vars(layer).get("forward")
    return isinstance(forward, partial) and forward.func is _colwise and Way.COLWISE_GATHER_OUTPUT in forward.args


def _colwise(layer: Any, way: Way, axis: TensorAxis, transposed: bool, width: int, input: Tensor) -> Tensor:
    weight, bias = _own_weights(layer, transposed)
    if way is Way.COLWISE:
        return F.linear(axis.shared_input(whole_of(input)), weight, bias)
    return axis.joined(F.linear(axis.used_in_parts(input), weight, bias), -1, width)


def _rowwise(layer: Any, way: Way, axis: TensorAxis, transposed: bool, input: Tensor) -> Tensor:
    weight, bias = _own_weights(layer, transposed)
    if way is Way.ROWWISE_SPLIT_INPUT:
        features = axis.own_part(whole_of(input), -1)
    elif isinstance(input, DTensor):
        features = input.redistribute(placements=[Shard(input.ndim - 1)]).to_local()
    else:
        features = input
    output = axis.summed(F.linear(features, weight))
    return output if bias is None else output + bias.to(output.dtype)


def _own_weights(layer: Any, transposed: bool) -> tuple[Tensor, Tensor | None]:
    table = parameter_table(layer)  # an output layer's attributes stand for the whole weights
    weight = table["weight"].to_local()
    bias = None if table["bias"] is None else table["bias"].to_local()
    return (weight.T if transposed else weight), bias
