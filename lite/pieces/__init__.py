"""Tensors that are spread over the ranks, or still on disk.

However an engine shards a tensor, each rank holds a few boxes of it. Handles describe their state in those terms,
which is why a checkpoint from one strategy loads under any other.
"""

from lite.pieces.boxes import Box, boxes_of_range
from lite.pieces.joining import Layout, assemble, layouts
from lite.pieces.tensors import Piece, Stored, is_dense, keeping_ties, take, whole

__all__ = [
    "Box",
    "Layout",
    "Piece",
    "Stored",
    "assemble",
    "boxes_of_range",
    "is_dense",
    "keeping_ties",
    "layouts",
    "take",
    "whole",
]
