"""What `setup` and `setup_dataloaders` return."""

from lite.data.loader import LiteDataLoader
from lite.handles import uncompiled
from lite.wrappers.module import LiteModule
from lite.wrappers.optimizer import LiteOptimizer

__all__ = ["LiteDataLoader", "LiteModule", "LiteOptimizer", "is_wrapped"]


def is_wrapped(obj: object) -> bool:
    """Whether Lite has set this model, optimizer or loader up, also if it was compiled afterwards."""
    return isinstance(uncompiled(obj), (LiteModule, LiteOptimizer, LiteDataLoader))
