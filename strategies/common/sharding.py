"""What fairscale and the mesh both need: refusing what sharding cannot do, and describing an optimizer's state."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException
from lite.nested import map_leaves
from lite.pieces import Piece, is_dense


def refusal(strategy: str, what: str) -> MisconfigurationException:
    return MisconfigurationException(f"{strategy!r} cannot {what}. Use `strategy='ddp'`, which can.")


def refuse_sparse(module: nn.Module, strategy: str) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse and layer.weight.requires_grad:
            raise MisconfigurationException(
                f"{strategy!r} cannot reduce the sparse gradients of {name or 'the model'} (`sparse=True`). Use "
                "`sparse=False`, or `strategy='ddp'`; on GPUs that needs `process_group_backend='gloo'`."
            )


def is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def entries_of_all_ranks(own: dict[Any, Any], channel: Channel) -> dict[Any, Any]:
    """An optimizer's `state`, of which each rank has some parameters' entries. Tensors stay there, as pieces."""
    own = map_leaves(lambda leaf: Piece.all_of(leaf) if is_dense(leaf) and leaf.ndim else leaf, own)
    entries: dict[Any, Any] = {}
    for theirs in channel.meet("save", map_leaves(_for_other_ranks, own)):
        entries |= theirs
    entries.update(own)
    return entries


def _for_other_ranks(leaf: Any) -> Any:
    if isinstance(leaf, Piece):
        return Piece.none_of(leaf)
    return leaf.detach().cpu().clone() if isinstance(leaf, Tensor) else leaf
