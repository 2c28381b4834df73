"""A model whose blocks compute only this rank's tokens."""

from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException
from lite.handles import plain_name
from lite.integrations.transformers_cache import caches_in, is_empty, refuse_later_use
from lite.integrations.transformers_checkpointing import current_forward
from lite.integrations.transformers_masks import choose_lazy_masks, lazy_masks
from lite.nested import map_leaves

from ..modules import has_children, layers_in, tensors_among
from ..tensor.copies import ModelCopy
from ..wrapping import repeated_blocks
from .axis import ContextAxis, Split
from .blocks import Arguments, dimension_to_split, run_split, token_dimension
from .functions import BlockCall, attend_across_ranks, context_patches, running
from .split_tensor import as_plain, is_still_split, own_part
from .trial import LONGEST_TRIAL, try_block


class _Block(NamedTuple):
    name: str
    #: From before any axis has changed the block.
    copy: ModelCopy
    #: The same for blocks that share a trial.
    kind: str
    #: That of the tokens in its hidden states.
    dimension: int
    #: A norm after the blocks keeps their output split, but is not worth splitting an input for.
    is_norm: bool


class _Passed(NamedTuple):
    """A trial. A scale by position may begin only far into a sequence, so a longer one is tried again."""

    length: int
    attends: bool


class SplitSequences:
    """The context axis of one model. It is made before any axis changes the model, or a pipeline cuts it.

    Args:
        model: The script's model.
        axis: The context axis.
    """

    def __init__(self, model: nn.Module, axis: ContextAxis) -> None:
        self._axis = axis
        self._passed: dict[Hashable, _Passed] = {}
        #: The caches that the running call's blocks have not been given.
        self._withheld: dict[int, Any] = {}
        blocks = [block for block in repeated_blocks(model) if has_children(block)]
        if not blocks:
            axis.job.say_once(f"{type(model).__name__} has no repeated blocks, so `context` splits only its weights.")
        elif choose_lazy_masks(model):
            axis.job.patches.hold(lazy_masks)
        inside = layers_in(blocks)
        dimension = token_dimension(model)
        self._blocks = {}
        for path, layer in model.named_modules():
            is_norm = layer not in inside and type(layer).__name__.endswith(("LayerNorm", "RMSNorm"))
            if is_norm or layer in blocks:
                own_dimension = dimension if is_norm else token_dimension(layer)
                self._blocks[layer] = _Block(plain_name(path), ModelCopy(layer), _kind(layer), own_dimension, is_norm)

    def take_over_blocks(self) -> None:
        """Call this after activation checkpointing, which then keeps only this rank's tokens."""
        self._axis.job.patches.hold(context_patches)
        for layer, block in self._blocks.items():
            for inner in layer.modules():
                if isinstance(inner, nn.MultiheadAttention):
                    attend_across_ranks(inner)
            layer.forward = wraps(layer.forward)(partial(self._forward, block, layer, current_forward(layer)))

    @never_compiled
    def finish_call(self, output: Any) -> Any:
        """The script gets ordinary tensors from the model, which one rank may read by itself."""
        while self._withheld:
            refuse_later_use(self._withheld.popitem()[1])
        return map_leaves(as_plain, output)

    @never_compiled
    def sum_over_tokens(self, loss_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
        """As `ModelHandle.sum_over_tokens`."""
        if hidden.ndim != 3 or not self._axis.can_split(hidden.shape[1]):
            return loss_of(hidden, labels)
        split = Split(self._axis, hidden.shape[1])
        own = loss_of(own_part(hidden, split, 1), split.narrowed(labels, 1).contiguous())
        return self._axis.summed(own, "the loss")

    @never_compiled
    def _forward(
        self, block: _Block, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        caches = caches_in((args, kwargs))
        split = self._split_for(block, tensors_among((args, kwargs)))
        # A cache must hold all tokens. In training transformers makes one by default, which nothing reads.
        if split is None or (caches and not (torch.is_grad_enabled() and all(map(is_empty, caches.values())))):
            with running(BlockCall(None)):
                return forward(*args, **kwargs)
        self._withheld |= caches
        arguments = map_leaves(lambda leaf: None if id(leaf) in caches else leaf, (args, kwargs))
        attends = self._try_once(block, arguments, split, layer.training)
        call = BlockCall(split)
        output = run_split(forward, arguments, call, block.dimension)
        if attends and not call.has_attended:
            raise MisconfigurationException(
                f"{block.name} has not called `F.scaled_dot_product_attention`, where alone the tokens of the ranks "
                "along `context` meet. In transformers, pass `attn_implementation='sdpa'`, which has flash kernels too."
            )
        return output

    def _split_for(self, block: _Block, tensors: list[Tensor]) -> Split | None:
        """None if every rank computes all tokens: where there is no sequence, or its length could be mistaken."""
        if not tensors or tensors[0].ndim != 3 or not tensors[0].is_floating_point():
            return None
        hidden, *others = tensors
        if block.is_norm and not is_still_split(hidden, block.dimension):
            return None
        split = Split(self._axis, hidden.shape[block.dimension], block.name)
        if not self._axis.can_split(split.length) or (others and hidden.shape[0] == hidden.shape[1]):
            return None
        # Attention tells whole keys, such as an encoder's, from split ones by their number.
        sequences = [other for other in others if other.ndim == 3]
        return None if any(other.shape[block.dimension] in split.lengths for other in sequences) else split

    def _try_once(self, block: _Block, arguments: Arguments, split: Split, training: bool) -> bool:
        """Return whether the block calls attention."""
        dimensions = tuple(dimension_to_split(tensor, split.length) for tensor in tensors_among(arguments)[1:])
        key = block.kind, training, dimensions
        length = min(split.length, LONGEST_TRIAL)
        if key not in self._passed or self._passed[key].length < length:
            attends = try_block(block.name, block.copy, arguments, self._axis, block.dimension, training)
            self._passed[key] = _Passed(length, attends)
        return self._passed[key].attends


def _kind(block: nn.Module) -> str:
    """Its layers and their settings. transformers' blocks differ in `layer_idx`, which only addresses a cache."""
    settings = [item for layer in block.modules() for item in vars(layer).items() if item[0] != "layer_idx"]
    return f"{block!r} {[item for item in settings if isinstance(item[1], (int, float, str))]}"
