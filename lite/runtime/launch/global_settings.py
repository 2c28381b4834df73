"""The global settings that a spawned or forked rank takes over, so that it computes what its caller would have."""

import multiprocessing

import torch

from lite.seed import random_state, set_random_state


class GlobalSettings:
    """Those of the process that makes it."""

    def __init__(self) -> None:
        self._generators = random_state()
        self._default_dtype = torch.get_default_dtype()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        self._matmul_precision = _matmul_precision()
        #: How the rank's own children, such as loader workers, are to start.
        self._start_method = multiprocessing.get_start_method(allow_none=True)

    def apply(self) -> None:
        set_random_state(self._generators)
        if torch.cuda.device_count():
            torch.cuda.manual_seed_all(torch.initial_seed())
        torch.set_default_dtype(self._default_dtype)
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._only_warns)
        if self._matmul_precision != "highest":
            torch.set_float32_matmul_precision(self._matmul_precision)
        multiprocessing.set_start_method(self._start_method, force=True)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set per backend, which this getter cannot express
        return "highest"
