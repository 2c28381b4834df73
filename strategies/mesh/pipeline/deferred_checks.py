"""Checks whose outcomes stay on the device until a window ends, so that the host waits for it only once."""

from collections.abc import Callable

import torch
from torch import Tensor


class DeferredChecks:
    """The checks that have not been looked at yet."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._outcomes: list[Tensor] = []
        self._errors: list[Callable[[], Exception]] = []

    def add(self, has_passed: Tensor, error: Callable[[], Exception]) -> None:
        """`has_passed` is one boolean, and `error` makes what is raised if it is false."""
        self._outcomes.append(has_passed.to(self._device, non_blocking=True))
        self._errors.append(error)

    def run(self) -> None:
        """Raise the error of the first check that has failed."""
        outcomes, self._outcomes = self._outcomes, []
        errors, self._errors = self._errors, []
        passed = torch.stack(outcomes).tolist() if outcomes else []
        if not all(passed):
            raise errors[passed.index(False)]()
