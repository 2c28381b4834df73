"""A block's forward on this rank's tokens: which arguments are split, and how the results become whole again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lite.adapters.tensors import write_count
from lite.integrations.transformers_balancing import recorded_router_logits
from lite.integrations.transformers_masks import LazyMask
from lite.nested import map_leaves

from ...common.adapter import next_node_number
from ..modules import tensors_among
from .axis import Split
from .functions import AWAITING_BACKWARD, BlockCall, running
from .split_tensor import SplitTensor, as_whole, own_part

#: A call's arguments and keywords. The first tensor among them is the block's hidden states.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: For each mask and table of positions: how it was last split, and the part. All blocks then share one copy.
_parts = WeakTensorKeyDictionary()


def token_dimension(block: nn.Module) -> int:
    """That of its hidden states."""
    layers = [layer for layer in block.modules() if isinstance(layer, nn.MultiheadAttention)]
    return 0 if layers and not layers[0].batch_first else 1


def dimension_to_split(argument: Tensor, length: int) -> int | None:
    """A dimension that is as long as the sequence. Of a square mask it is the rows.

    The last dimension of floats is features and that of a padding mask is keys, so it counts only for positions.
    """
    fitting = [dimension for dimension, size in enumerate(argument.shape) if size == length]
    are_positions = argument.ndim == 1 or not (argument.is_floating_point() or argument.is_complex())
    if argument.ndim - 2 in fitting:
        return argument.ndim - 2
    if not are_positions or argument.itemsize == 1:
        fitting = [dimension for dimension in fitting if dimension != argument.ndim - 1]
    return fitting[0] if fitting else None


def run_split(forward: Callable[..., Any], arguments: Arguments, call: BlockCall, dimension: int) -> Any:
    """Call `forward` on this rank's tokens. Hidden states in its output stand for all tokens again."""
    split = call.split
    assert split is not None
    hidden = tensors_among(arguments)[0]
    own_hidden = own_part(hidden, split, dimension)

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return own_hidden if leaf is hidden else _own_argument(leaf, split)

    def give(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or isinstance(leaf, SplitTensor) or leaf.shape[:2] != own_hidden.shape[:2]:
            return leaf
        whole = as_whole(leaf, split, dimension)
        node: Any = whole.grad_fn
        if node is not None:
            node.metadata["call"] = call  # it lives as long as the graph
        return whole

    args, kwargs = map_leaves(take, arguments)
    router_logits = recorded_router_logits()
    earlier = len(router_logits)
    first_node = next_node_number()
    with running(call):
        output = forward(*args, **kwargs)
    call.nodes = range(first_node, next_node_number())
    AWAITING_BACKWARD.add(call)
    router_logits[earlier:] = [_for_all_tokens(logits, split) for logits in router_logits[earlier:]]
    return map_leaves(give, output)


def _own_argument(argument: Tensor, split: Split) -> Tensor:
    dimension = dimension_to_split(argument, split.length)
    if dimension is None:
        return split.axis.used_in_parts(argument)
    if argument.requires_grad or argument.is_inference() or isinstance(argument, SplitTensor):
        return _own_rows(argument, split, dimension)
    state = split, write_count(argument)
    if argument not in _parts or _parts[argument][0] != state or _parts[argument][1].is_inference():
        _parts[argument] = state, _own_rows(argument, split, dimension)
    part: Tensor = _parts[argument][1]
    return part


def _own_rows(argument: Tensor, split: Split, dimension: int) -> Tensor:
    if isinstance(argument, LazyMask) and dimension == 2:
        return argument.rows(split.start, split.own_length)
    return own_part(argument, split, dimension)


def _for_all_tokens(logits: Tensor, split: Split) -> Tensor:
    """A router's logits have a row for each token of each sample."""
    by_sample = logits.reshape(-1, split.own_length, logits.shape[-1])
    whole = split.gathered(by_sample, 1, "a router's logits")
    return whole.flatten(0, 1) if logits.ndim == 2 else whole
