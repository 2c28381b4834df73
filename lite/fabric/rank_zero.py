"""Calls that only rank 0 makes. They are lightning-utilities' own, so Lightning's loggers go by the same rank."""

import sys
from contextlib import suppress
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_debug, rank_zero_deprecation, rank_zero_only, rank_zero_warn

from lite.adapters.environment import process_rank
from lite.errors import MisconfigurationException
from lite.integrations.lightning import set_shared_rank, shared_rank
from lite.runtime.detection import detect_cluster

__all__ = ["rank_zero_debug", "rank_zero_deprecation", "rank_zero_info", "rank_zero_only", "rank_zero_warn"]


@rank_zero_only
def rank_zero_info(message: object, *args: Any, stacklevel: int = 0) -> None:
    """Print to stderr on rank 0. lightning-utilities' own shows nothing until a script sets up `logging`.

    Args:
        message: It may hold `%` fields for `args`, as in `logging`.
        args: The fields' values.
        stacklevel: Accepted for Fabric scripts.
    """
    print(str(message) % args if args else message, file=sys.stderr, flush=True)


def _rank_before_any_job() -> int:
    with suppress(MisconfigurationException):  # the constructor will say what is wrong with the variables
        cluster = detect_cluster()
        if cluster is not None:
            return cluster.global_rank
    return process_rank()


if shared_rank() is None:
    set_shared_rank(_rank_before_any_job())
