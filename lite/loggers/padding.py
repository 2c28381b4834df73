"""The share of padding in batches, for the progress bar and the profile."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lite.train.window import Window


class Padding:
    """Counts the zeros in the batches' `attention_mask`. Reading a mask from a device waits, and needs `may_wait`."""

    def __init__(self, may_wait: bool = False) -> None:
        self._may_wait = may_wait
        self._entries = 0
        self._zeros = 0

    @property
    def share(self) -> float | None:
        """None until there has been a mask."""
        return self._zeros / self._entries if self._entries else None

    def count(self, batch_or_window: Any) -> None:
        for batch in batch_or_window._state.batches if isinstance(batch_or_window, Window) else [batch_or_window]:
            mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            if isinstance(mask, Tensor) and mask.ndim == 2 and (mask.is_cpu or self._may_wait):
                self._entries += mask.numel()
                self._zeros += mask.numel() - int(mask.count_nonzero())
