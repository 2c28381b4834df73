"""Makes torchmetrics give one process's result: fillers do not count, and each data-parallel shard counts once.

A metric runs on a filler as on any batch, so that `forward` has a value to return. Its states are put back afterwards.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lite.adapters import PrivateNames
from lite.adapters.patches import patched
from lite.nested import map_leaves, move, walk
from lite.runtime.job import Job

PRIVATE_NAMES: PrivateNames = (
    ("torchmetrics.Metric", "_defaults"),
    ("torchmetrics.Metric", "_reductions"),
    ("torchmetrics.Metric", "_sync_dist"),
    ("torchmetrics.Metric", "_update_count"),
)

States = dict[str, Any]
_COUNT = "_update_count"
_CPU = torch.device("cpu")


class _Metrics:
    """The patches' state. Like them, it is one for the process."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self.has_filler = False
        #: Whether a filler's update has been taken back, so that a metric may have none left.
        self.had_filler = False
        #: By their id, the metrics that the filler has updated, each with its states from before.
        self.before_filler: dict[int, tuple[Any, States]] = {}
        #: The ids of the metrics that were updated during the last repeat, and have not been computed or reset since.
        self.saw_repeat: set[int] = set()
        self.trimming: Trimming | None = None


_metrics = _Metrics()


def integrate(job: Job) -> None:
    """Patch torchmetrics for the rest of the job, if the script has imported it."""
    if "torchmetrics" in sys.modules and job.loop_channel.size > 1:
        job.patches.hold(_patches)
        _metrics.job = job


def set_filler(is_filler: bool) -> bool:
    """The script moves on to a filler or to something else. Returns whether it leaves a filler that a metric saw."""
    _metrics.has_filler = is_filler
    if not _metrics.before_filler:
        return False
    for metric, states in _metrics.before_filler.values():
        vars(metric).update(states)
    _metrics.saw_repeat = set(_metrics.before_filler)
    _metrics.before_filler.clear()
    _metrics.had_filler = True
    return True


class Trimming(ExitStack):
    """A context in which metrics get only the first `real` rows of arguments that have `seen`.

    For any other update, `check` is told whether that metric has had a repeated sample.
    """

    def __init__(self, seen: int, real: int, check: Callable[[bool], None] | None = None) -> None:
        super().__init__()
        self._seen = seen
        self._real = real
        self._check = check
        self._attached: set[int] = set()
        self.enter_context(patched(_metrics, "trimming", lambda _: self))

    def attach(self, metric: Any) -> None:
        """A metric's `update` may be running already. It is a closure, which has yet to call the class's own."""
        update = vars(metric).get("update")
        names = getattr(getattr(update, "__code__", None), "co_freevars", ())
        if "update" in names and id(metric) not in self._attached:
            self._attached.add(id(metric))
            cell = getattr(update, "__closure__", ())[names.index("update")]
            self.enter_context(patched(cell, "cell_contents", lambda own: partial(self._update, id(metric), own)))

    def _has_rows(self, value: Any) -> bool:
        is_sequence = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
        return is_sequence and len(value) == self._seen and self._real > 0

    def _update(self, metric_id: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = args, kwargs
        trimmed = map_leaves(lambda rows: rows[: self._real] if self._has_rows(rows) else rows, given, self._has_rows)
        if self._check is None:
            _metrics.saw_repeat.add(metric_id)
        elif trimmed is given:
            self._check(metric_id in _metrics.saw_repeat)
        return original(*trimmed[0], **trimmed[1])


@contextmanager
def _patches() -> Iterator[None]:
    metric = sys.modules["torchmetrics"].Metric
    try:
        with (
            patched(metric, "__setattr__", lambda original: _method(_set_attribute, original)),
            patched(metric, "forward", lambda original: _method(_forward, original)),
            patched(metric, "reset", lambda original: _method(_reset, original)),
            patched(metric, "_sync_dist", lambda original: _method(_sync, original)),
            patched(metric, "update_called", lambda original: property(_update_called)),
        ):
            yield
    finally:
        set_filler(False)
        vars(_metrics).update(vars(_Metrics()))


def _method(wrapper: Any, original: Any) -> Any:
    return lambda metric, *args, **kwargs: wrapper(metric, original, *args, **kwargs)


def _set_attribute(metric: Any, original: Any, name: str, value: Any) -> None:
    """Each metric object has an `update` of its own, out of a patch's reach. But each begins by counting the call."""
    if name == _COUNT and _COUNT in vars(metric):
        if _metrics.has_filler:
            _remember(metric)
        if _metrics.trimming is not None:
            _metrics.trimming.attach(metric)
    original(metric, name, value)


def _remember(metric: Any) -> None:
    if id(metric) in _metrics.before_filler:
        return
    states = metric.metric_state
    # In a MetricCollection, a metric may have been given the states of one that has been updated already.
    shared = [earlier for other, earlier in _metrics.before_filler.values() if _has_states(other, states)]
    if shared:
        earlier = shared[0]
    else:
        earlier = {name: state.clone() if isinstance(state, Tensor) else list(state) for name, state in states.items()}
        earlier[_COUNT] = metric.update_count
    _metrics.before_filler[id(metric)] = metric, earlier


def _has_states(metric: Any, states: States) -> bool:
    return bool(states) and all(getattr(metric, name, None) is state for name, state in states.items())


def _forward(metric: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    if not _metrics.has_filler:
        return original(metric, *args, **kwargs)
    _remember(metric)
    remembered = dict(_metrics.before_filler)
    result = original(metric, *args, **kwargs)
    _metrics.before_filler |= remembered  # `forward` resets the metric, but only for its own use
    return result


def _reset(metric: Any, original: Any) -> None:
    original(metric)
    _metrics.before_filler.pop(id(metric), None)
    _metrics.saw_repeat.discard(id(metric))


def _update_called(metric: Any) -> bool:
    """`compute` warns if this is false. But a rank that had only a filler, or an early stage, has missed nothing."""
    job = _metrics.job
    return bool(metric.update_count) or _metrics.had_filler or (job is not None and job.mesh.size("pipeline") > 1)


def _sync(metric: Any, original: Any, dist_sync_fn: Any, process_group: Any = None) -> None:
    """Give the metric the states of all ranks. torchmetrics puts its own back after `compute`."""
    job = _metrics.job
    assert job is not None
    _metrics.saw_repeat.discard(id(metric))
    count = metric.update_count
    if id(metric) in _metrics.before_filler:
        earlier = dict(_metrics.before_filler[id(metric)][1])
        count = earlier.pop(_COUNT)
        vars(metric).update(earlier)
    is_default_gather = dist_sync_fn is sys.modules["torchmetrics.metric"].gather_all_tensors
    if process_group or metric.process_group or not is_default_gather:
        original(metric, dist_sync_fn, process_group)
        return
    if job.mesh.size("pipeline") > 1:
        metric.compute_with_cache = False  # a stage that never updates would answer from its cache, and not come here
    own = metric.metric_state
    has_data = count > 0 or not _are_close(own, metric._defaults)  # a checkpoint restores states, but not the count
    with torch.no_grad():
        sent = move(own, _CPU) if has_data else None
        replies = job.channel.meet("Metric.compute", (job.mesh.data_index, sent))
    ranks = _ranks_that_count(replies, job)
    parts = [own if rank == job.channel.rank else replies[rank][1] for rank in ranks] or [own]
    for name, reduction in metric._reductions.items():
        values = [part[name] for part in parts]
        if isinstance(values[0], Tensor):
            merged: Any = torch.stack(move(values, metric.device))
        else:
            merged = move(
                [item for items in values for item in items], _CPU if metric.compute_on_cpu else metric.device
            )
        setattr(metric, name, reduction(merged) if reduction is not None and len(merged) else merged)


def _ranks_that_count(replies: list[tuple[int, States | None]], job: Job) -> list[int]:
    """In each data-parallel shard, the last rank that has data: a pipeline has its outputs on the last stage."""
    with_data = {rank: reply for rank, reply in enumerate(replies) if reply[1] is not None}
    last_of_shard = {shard: rank for rank, (shard, _) in with_data.items()}
    is_grid = len(job.mesh.same_data_ranks) > 1 and not job.mesh.model_axes
    # A grid's ranks hold either the same whole outputs, or different tiles, which all count.
    if is_grid and not all(_are_close(own, replies[last_of_shard[shard]][1]) for shard, own in with_data.values()):
        return list(with_data)
    return sorted(last_of_shard.values())


def _are_close(first: Any, second: Any) -> bool:
    ones, others = ([leaf for _, leaf in walk(states) if isinstance(leaf, Tensor)] for states in (first, second))
    if [one.shape for one in ones] != [other.shape for other in others]:
        return False
    return all(torch.allclose(one, other.to(one), atol=0) for one, other in zip(ones, others, strict=True))
