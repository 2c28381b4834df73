"""The private side of `torch.distributed`: its flight recorder, its list of groups and its store.

The recorder logs every collective that any engine starts, so the training thread does no bookkeeping for the watchdog.
torch does not lock the recorder's table of groups. Reading it while a group's first collective adds to it can crash,
so callers read only while the training thread stands still.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lite.adapters import PrivateNames
from lite.adapters.patches import patched, patched_inside
from lite.errors import MisconfigurationException

PRIVATE_NAMES: PrivateNames = (
    "torch._C._distributed_c10d._dump_fr_trace_json",  # `_dump_nccl_trace_json` exists only in builds with NCCL
    "torch.distributed.distributed_c10d._get_default_store",
    "torch.distributed.distributed_c10d._process_group_name",
    "torch.distributed.distributed_c10d._world.pg_names",
    "torch.distributed.distributed_c10d._new_process_group_helper",
    "torch.distributed.tensor._random._rng_tracker",
)

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


class Count(NamedTuple):
    """How far this rank has come in one group."""

    begun: int
    #: The number of the collective that ended last. gloo's threads can end them out of order, which leaves this
    #: behind `begun` although nothing is running.
    last_ended: int


class Record(NamedTuple):
    """One collective that this rank has begun."""

    #: The key of its group in `group_counts`. The recorder numbers the groups, differently on each rank.
    local_group: str
    #: The name of its group, which is the same on all members.
    group: str
    #: Its position among the group's collectives, counted from 1.
    number: int
    ended: bool


def group_counts() -> dict[str, Count]:
    """The counts of every group that has had a collective, under keys that only this rank knows. This is quick."""
    counts = {}
    for backend in _DUMPS:
        for local_id, status in _read_recorder(backend, with_entries=False).get("pg_status", {}).items():
            begun = max(0, int(status["last_enqueued_collective"]))
            last_ended = max(0, int(status["last_completed_collective"]))
            counts[f"{backend} {local_id}"] = Count(begun, last_ended)
    if not any(count.begun > count.last_ended for key, count in counts.items() if key.startswith("nccl")):
        # NCCL connects each algorithm while it launches the first collective that uses it, and waits there for the
        # other ranks. Until that launch is over, only the recorder's entries show the collective.
        for entry in _read_recorder("nccl", with_entries=True, only_active=True).get("entries", []):
            key = f"nccl {entry['pg_id']}"
            if key in counts and not (entry["is_p2p"] or entry["retired"]):  # the parts of a fused send never end
                counts[key] = counts[key]._replace(begun=entry["collective_seq_id"])
    return counts


def recent_collectives() -> list[Record]:
    """The collectives that the recorder still holds, oldest first. This is exact, but takes tens of milliseconds."""
    records = []
    for backend in _DUMPS:
        for entry in _read_recorder(backend, with_entries=True).get("entries", []):
            name, _description = entry["process_group"]
            record = Record(
                local_group=f"{backend} {entry['pg_id']}",
                group=f"{backend} {name}",
                number=entry["collective_seq_id"],
                ended=entry["retired"],
            )
            records.append(record)
    return records


def own_group_names() -> list[str]:
    """The `group_name` of each group that this rank belongs to. torch has no public list of them."""
    return list(dist.distributed_c10d._world.pg_names.values())


def own_groups() -> list[str]:
    """The same groups, named as in `Record.group`."""
    return [f"{backend} {name}" for backend in _DUMPS for name in own_group_names()]


def live_groups() -> list[dist.ProcessGroup]:
    """The groups of this rank that have not been destroyed."""
    return list(dist.distributed_c10d._world.pg_names)


def default_store() -> dist.Store:
    """The store of torch's default group, which the script may have started itself."""
    return dist.distributed_c10d._get_default_store()


def take_group_number() -> str:
    """What torch would call the next group. The ranks count alike, also those that are not in a group."""
    return dist.distributed_c10d._process_group_name([], use_hashed_name=False)


def naming_next_group(name: str) -> AbstractContextManager[None]:
    """A group's members find each other by its name. Where only they make it, torch would derive the name from how
    many groups each is in, and they would never meet once a script has made a group of some of them."""
    return patched(dist.distributed_c10d, "_process_group_name", lambda _: lambda *args, **kwargs: name)


def without_splitting() -> AbstractContextManager[None]:
    """Inside, a new group's members connect by themselves, since torch splits only a default group with a device."""
    return patched(dist.group.WORLD, "bound_device_id", lambda _: None)


def is_making_group(frame: FrameType | None) -> bool:
    """Whether a thread is in a split, or connects to a new group's ranks. The recorder shows neither wait."""
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return frame is not None


def local_dtensor_generators() -> AbstractContextManager[None]:
    """The patch with which a random operator on a CUDA DTensor uses this rank's generator and GPU.

    The first such operator would make this tracker, and broadcast rank 0's generator over the whole job, which hangs
    if one pipeline stage draws alone. It would also take the GPU to be `rank % count`.
    """
    from torch.distributed.tensor import _random  # a slow import, which only a mesh needs

    own_gpu: Any = SimpleNamespace(device_type="cuda", get_rank=torch.cuda.current_device)  # all it asks of a mesh
    tracker = _random.OffsetBasedRNGTracker(own_gpu, run_state_sync=False)
    return patched(_random, "_rng_tracker", lambda _: tracker)


def keeping_default_group() -> AbstractContextManager[None]:
    """Let `init_process_group` accept the default group that is running, where torch would refuse a second one."""

    def start(original: Callable[..., None], backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            original(backend, *args, **kwargs)
        elif any(part not in dist.get_backend_config() for part in (backend or "").lower().split(",")):
            raise MisconfigurationException(
                f"`lite run` has connected the ranks over {dist.get_backend()!r}, but `init_process_group` asks for "
                f"{backend!r}. Call it before the script makes its `LightningLite`, or leave it to Lite."
            )

    return patched_inside(dist.init_process_group, start)


@contextmanager
def before_groups_are_destroyed(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` first when `destroy_process_group` is to end all groups.

    Scripts import that function by name, and it has no decorator. So its code is swapped for one that calls out.
    """
    function: Any = dist.destroy_process_group
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def destroy(group: dist.ProcessGroup | None) -> None:
        if dist.is_initialized() and (group is None or group is dist.group.WORLD):
            action()
        original(group)

    def calling_out(group: dist.ProcessGroup | None, *, destroy: Any) -> None:
        destroy(group)

    with (
        patched(function, "__kwdefaults__", lambda _: {"destroy": destroy}),
        patched(function, "__code__", lambda _: calling_out.__code__),
    ):
        yield


def frame_of_thread(thread_id: int) -> FrameType | None:
    """Where another thread is. Python documents this function, despite its underscore."""
    return sys._current_frames().get(thread_id)


def _read_recorder(backend: str, with_entries: bool, only_active: bool = False) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, _DUMPS[backend], None)
    if dump is None or (backend == "nccl" and not torch.cuda.is_initialized()):
        return {}
    content: dict[str, Any] = json.loads(dump(with_entries, only_active))
    return content
