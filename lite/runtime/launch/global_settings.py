"""The global settings that a spawned or forked rank takes over, so that it computes what its caller would have."""

import multiprocessing
from dataclasses import dataclass
from typing import Any

import torch

from lite.seed import random_state, set_random_state


@dataclass(frozen=True)
class GlobalSettings:
    generators: dict[str, Any]
    default_dtype: torch.dtype
    deterministic: bool
    deterministic_only_warns: bool
    matmul_precision: str
    #: How the rank's own children, such as loader workers, are to start.
    start_method: str | None

    @classmethod
    def capture(cls) -> "GlobalSettings":
        return cls(
            generators=random_state(),
            default_dtype=torch.get_default_dtype(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            deterministic_only_warns=torch.is_deterministic_algorithms_warn_only_enabled(),
            matmul_precision=_matmul_precision(),
            start_method=multiprocessing.get_start_method(allow_none=True),
        )

    def apply(self) -> None:
        set_random_state(self.generators)
        if torch.cuda.device_count():
            torch.cuda.manual_seed_all(torch.initial_seed())
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic_only_warns)
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        multiprocessing.set_start_method(self.start_method, force=True)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set per backend, which this getter cannot express
        return "highest"
