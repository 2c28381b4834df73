"""Checkpoints that are whole or absent, and open under any strategy. docs/checkpoints.md states the format."""

from lite.checkpoint.autosave import AutoSaver
from lite.checkpoint.checkpoints import Checkpoints

__all__ = ["AutoSaver", "Checkpoints"]
