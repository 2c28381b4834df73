"""The parallelism along the mesh's "context" axis: ranks with the same samples each compute some of their tokens."""

from .axis import ContextAxis
from .model import SplitSequences

__all__ = ["ContextAxis", "SplitSequences"]
