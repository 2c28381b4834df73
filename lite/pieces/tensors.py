"""The two things that stand for a tensor in a state: one rank's part of it, and its place in a checkpoint."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lite.nested import map_leaves
from lite.pieces.boxes import Box, boxes_of_range, split_into_boxes, views_of_flat


class Piece:
    """This rank's part of a tensor. It may hold nothing, or the same as a peer.

    Args:
        data: This rank's elements.
        shape: The shape of the full tensor.
        start: Where `data` starts among the full tensor's flattened elements.
        indices: In place of `start`: for each dimension, the full tensor's indices that `data` holds, in its order.
            Columns 4 to 7 of a matrix with 6 rows are `[range(6), range(4, 8)]`. There may be gaps.
    """

    def __init__(
        self,
        data: Tensor,
        shape: Sequence[int],
        start: int = 0,
        *,
        indices: Sequence[Iterable[int]] | None = None,
    ) -> None:
        self.shape = torch.Size(shape)
        self.dtype = data.dtype
        self.start = start
        #: Views of the data, by the boxes of the full tensor that they hold.
        self.parts: dict[Box, Tensor]
        if indices is None:
            self.data = data.detach().reshape(-1)
            self.parts = views_of_flat(self.data, boxes_of_range(self.shape, start, start + len(self.data)))
        else:
            self.data = data.detach()
            self.parts = split_into_boxes(self.data, indices)

    @classmethod
    def all_of(cls, tensor: Tensor) -> "Piece":
        """The piece of a rank that holds the whole tensor."""
        return cls(tensor, tensor.shape, indices=[range(length) for length in tensor.shape])

    @classmethod
    def none_of(cls, tensor: "Tensor | Piece | Stored") -> "Piece":
        """The piece of a rank that holds nothing of the tensor."""
        return cls(torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.shape)

    def fill(self, value: "Tensor | Stored") -> None:
        """Copy this rank's boxes of a full tensor into the data. Of a stored one, only they are read."""
        if isinstance(value, Stored):
            value.read_into(self.parts)
            return
        for box, part in self.parts.items():
            part.copy_(box.of(value.detach()))

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Piece":
        """A piece with the same boxes, whose parts have gone through `convert`."""
        other = Piece.none_of(self)
        other.parts = {box: convert(part) for box, part in self.parts.items()}
        return other


class Stored:
    """A tensor in a sharded checkpoint, of which nothing has been read yet.

    Args:
        shape: The shape of the full tensor.
        dtype: Its dtype.
        chunks: For each box in which it was written, the function that reads that box.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, chunks: Mapping[Box, Callable[[], Tensor]]) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self._chunks = chunks

    def read_into(self, parts: Mapping[Box, Tensor]) -> None:
        """Fill each tensor with its box. A chunk is read once, and only if it is needed."""
        for chunk, read_chunk in self._chunks.items():
            overlaps = {box: chunk.overlap(box) for box in parts}
            needed = {box: overlap for box, overlap in overlaps.items() if overlap is not None}
            if not needed:
                continue
            values = read_chunk()
            for box, overlap in needed.items():
                overlap.within(box).of(parts[box]).copy_(overlap.within(chunk).of(values))

    def read_box(self, box: Box) -> Tensor:
        """The elements of `box`, in its shape, on the CPU."""
        result = torch.empty(box.sizes, dtype=self.dtype, device="cpu")
        self.read_into({box: result})
        return result

    def read(self, start: int, stop: int) -> Tensor:
        """The flattened elements from `start` up to `stop`, on the CPU."""
        result = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        self.read_into(views_of_flat(result, boxes_of_range(self.shape, start, stop)))
        return result


def take(value: Tensor | Stored, start: int | Box, stop: int | None = None) -> Tensor:
    """A part of a full tensor. It may be a view: copy what you keep.

    Args:
        value: The tensor, in memory or stored.
        start: A box, or the first of a range of flattened elements.
        stop: The end of that range. It is cut off at the tensor's end.
    """
    if isinstance(start, Box):
        return value.read_box(start) if isinstance(value, Stored) else start.of(value.detach())
    total = value.shape.numel()
    stop = total if stop is None else min(stop, total)
    start = min(start, stop)
    return value.read(start, stop) if isinstance(value, Stored) else value.detach().reshape(-1)[start:stop]


def whole(data: Any, keep_ties: bool = False) -> Any:
    """The same data with every tensor in memory of its own, on the CPU.

    Args:
        data: Tensors and `Stored` ones, in any containers.
        keep_ties: Whether a tensor that appears twice is copied only once, as tied weights need.
    """

    def read(leaf: Tensor | Stored) -> Tensor:
        if isinstance(leaf, Stored):
            return leaf.read_box(Box.around(leaf.shape))
        return leaf.detach().to("cpu", copy=True)

    convert = keeping_ties(read) if keep_ties else read
    return map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, (Tensor, Stored)) else leaf, data)


def keeping_ties(convert: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """`convert`, with one result for tensors that are the same."""
    results: dict[Hashable, tuple[Tensor, Any]] = {}

    def convert_once(value: Tensor | Stored) -> Tensor:
        key = memory_key(value)
        if key not in results:
            results[key] = (convert(value), value)  # kept alive, or another tensor could take its address
        return results[key][0]

    return convert_once


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary tensor, whose elements lie in one block of memory."""
    if type(value) is not Tensor and not _is_plain_parameter(type(value)):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def _is_plain_parameter(kind: type) -> bool:
    """An engine may give a parameter a subclass that overrides no operation."""
    overridable = ("__torch_function__", "__torch_dispatch__")
    return issubclass(kind, nn.Parameter) and all(
        getattr(kind, name) is getattr(nn.Parameter, name) for name in overridable
    )


def memory_key(value: Tensor | Stored) -> Hashable:
    """Equal for tensors that are the same view of the same memory, as tied weights are in a state dict."""
    if isinstance(value, Stored) or not is_dense(value) or not value.data_ptr():
        return id(value)
    return value.device, value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
