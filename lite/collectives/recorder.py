"""What torch's flight recorder knows of the collectives that the engines run.

torch does not lock the recorder's table of groups. Reading it while a group's first collective adds to it can crash,
so callers read only while the training thread stands still.
"""

import json
from typing import Any, NamedTuple

import torch

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


class Count(NamedTuple):
    begun: int
    #: The number of the collective that ended last. gloo's threads can end them out of order, which leaves this
    #: behind `begun` although nothing is running.
    last_ended: int


def _read(backend: str, with_entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, _DUMPS[backend], None)
    if dump is None or (backend == "nccl" and not torch.cuda.is_initialized()):
        return {}
    content: dict[str, Any] = json.loads(dump(with_entries, False))
    return content


def group_counts() -> dict[str, Count]:
    return {
        f"{backend} {group}": Count(*(max(0, int(status[f"last_{it}_collective"])) for it in ("enqueued", "completed")))
        for backend in _DUMPS
        for group, status in _read(backend, with_entries=False).get("pg_status", {}).items()
    }


def busy_groups() -> set[str]:
    """The groups with a collective that has not ended. This is exact, but takes tens of milliseconds."""
    return {
        f"{backend} {entry['pg_id']}"
        for backend in _DUMPS
        for entry in _read(backend, with_entries=True).get("entries", [])
        if not entry["retired"]
    }
