"""Between whole tensors and this rank's part of them."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate

from lite.adapters.backward import unnoticed
from lite.adapters.tensors import without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.pieces import Box, Piece, Stored

from .adapter import NO_TORCH_FUNCTION, is_strided, local_tensor, spread_like
from .axes import FABRIC_AXES


class WholeResult(Tensor):
    """A result from shards, such as a norm. It is an ordinary tensor, but scripts for DTensors ask it to become one."""

    __torch_function__ = NO_TORCH_FUNCTION

    def full_tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    to_local = full_tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    def __format__(self, format_spec: str) -> str:
        return format(self.full_tensor(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def is_partial(tensor: Tensor) -> bool:
    """Whether the ranks' parts have yet to be added up, as for the norm of a shard."""
    return isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)


def is_replicated(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and all(placement.is_replicate() for placement in tensor.placements)


def is_split(tensor: Tensor) -> bool:
    """Whether each rank holds a box of it, as of a weight."""
    return isinstance(tensor, DTensor) and not is_replicated(tensor) and not is_partial(tensor)


def are_alike(tensors: Iterable[Any]) -> bool:
    """Whether the DTensors among these are all spread in one way."""
    spread = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    return len({(tensor.device_mesh, tensor.placements) for tensor in spread}) <= 1


def split_axes(tensor: Tensor) -> list[str]:
    """The names of the axes along which the ranks hold different parts of it."""
    if not isinstance(tensor, DTensor):
        return []
    pairs = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=False)
    return [FABRIC_AXES.get(name, name) for name, placement in pairs if not placement.is_replicate()]


def plain_part(tensor: Tensor) -> Tensor:
    """This rank's values of a tensor that may be a DTensor."""
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def whole_of(tensor: Tensor) -> Tensor:
    """All values of an activation that one of torch's styles may have made a DTensor, with their history."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def chunk_bounds(length: int, ranks: int, index: int) -> tuple[int, int]:
    """Where a rank's part begins, and its length. As with `torch.chunk`, the last ranks may have less, or nothing."""
    per_rank = -(-length // ranks)
    start = min(per_rank * index, length)
    return start, min(per_rank, length - start)


def own_box(tensor: Tensor) -> Box:
    """This rank's part of the tensor."""
    if not isinstance(tensor, DTensor):
        return Box.around(tensor.shape)
    return _box_after(tensor, _in_order_of_splitting(tensor))


def _box_after(tensor: DTensor, splits: list[tuple[int, Any]]) -> Box:
    mesh = tensor.device_mesh
    offsets = [0] * tensor.ndim
    sizes = list(tensor.shape)
    for axis, placement in splits:
        dimension = placement.dim
        start, sizes[dimension] = chunk_bounds(sizes[dimension], mesh.size(axis), mesh.get_local_rank(axis))
        offsets[dimension] += start
    return Box(tuple(offsets), tuple(sizes))


def _in_order_of_splitting(tensor: DTensor) -> list[tuple[int, Any]]:
    splits: list[tuple[int, Placement]] = [
        entry for entry in enumerate(tensor.placements) if not (entry[1].is_replicate() or entry[1].is_partial())
    ]
    return sorted(splits, key=lambda entry: is_strided(entry[1]))


def as_piece(shard: DTensor) -> Piece:
    box = own_box(shard)
    return Piece(local_tensor(shard), shard.shape, indices=list(map(range, box.offsets, box.ends)))


def fill(shard: DTensor, value: Tensor | Stored) -> None:
    """Copy in this rank's part of `value`, which may also be a shard from a `state_dict()`."""
    if not isinstance(value, DTensor):
        as_piece(shard).fill(value)
    elif (value.device_mesh.shape, value.placements) == (shard.device_mesh.shape, shard.placements):
        local_tensor(shard).detach().copy_(local_tensor(value).detach())
    else:
        raise MisconfigurationException("This state is sharded in another way. Use `save` and `load` to move it here.")


def split_like(shard: DTensor, value: Tensor | Stored, dtype: torch.dtype | None = None) -> DTensor:
    """A copy of this rank's part of `value`, laid out as `shard` is."""
    with torch.inference_mode(False):
        result = spread_like(shard, torch.empty_like(local_tensor(shard), dtype=dtype or value.dtype))
    fill(result, value)
    return result


def gather(tensor: DTensor, device: torch.device) -> Tensor:
    """The whole tensor, in memory of its own on the job's `device`. All ranks call this together."""
    with torch.inference_mode(False), torch.no_grad():
        local = local_tensor(tensor).detach().to(device, copy=True)
        return _gather_by_axis(tensor, _reduce_by_axis(tensor, local))


def _reduce_by_axis(tensor: DTensor, local: Tensor) -> Tensor:
    """Complete partial sums and norms. Given several axes at once, DTensor would log advice for each rank."""
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            placements = [placement if other == axis else Replicate() for other in range(mesh.ndim)]
            local = DTensor.from_local(local, mesh, placements).full_tensor()
    return local


def _gather_by_axis(tensor: DTensor, local: Tensor) -> Tensor:
    """Undo the splits from the last to the first. Parts are padded to the first rank's length."""
    mesh = tensor.device_mesh
    splits = _in_order_of_splitting(tensor)
    while splits:
        axis, placement = splits.pop()
        dimension = placement.dim
        length = _box_after(tensor, splits).sizes[dimension]
        own = local.movedim(dimension, 0)
        parts = own.new_empty(mesh.size(axis), -(-length // mesh.size(axis)), *own.shape[1:])
        padded = own.new_zeros(parts.shape[1:])
        padded[: len(own)] = own
        if parts.numel():
            with unnoticed():
                dist.all_gather(list(parts), padded, group=mesh.get_group(axis))
        local = parts.flatten(0, 1)[:length].movedim(0, dimension)
    return local.clone(memory_format=torch.contiguous_format)


def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's gradients as plain tensors, of sharded and whole parameters alike."""
    with without_subclass_overrides():
        gradients = [parameter.grad for parameter in parameters]
    present = [gradient for gradient in gradients if gradient is not None]
    return [plain_part(gradient) for gradient in present]


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    if not set_to_none:
        for gradient in local_gradients(parameters):
            gradient.detach().zero_()
        return
    with without_subclass_overrides():
        for parameter in parameters:
            parameter.grad = None
