"""Counting a step's memory, work and traffic, operator by operator."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from lite.adapters.tensors import without_function_overrides
from lite.strategies.common.adapter import next_node_number, node_number
from lite.strategies.mesh.layout import plain_part
from lite.tensors.operators import map_tensors, tensors_in

from .adapter import (
    DispatchMode,
    LiveMemory,
    by_name,
    finished_work,
    group_in,
    is_composite,
    is_in_fake_mode,
    result_count,
    running_node,
    wraps_other_tensors,
)
from .fake_tensors import is_fake, mark_fake, run_operator

#: For each collective, the argument that is counted, and how much of it a rank sends for each other rank. All but an
#: all-to-all go round a ring.
_COLLECTIVES = {
    "allreduce_": ("tensors", "twice a part"),
    "all_reduce": ("input", "twice a part"),
    "allgather_": ("input_tensors", "whole"),
    "_allgather_base_": ("input_tensor", "whole"),
    "all_gather_into_tensor": ("input", "whole"),
    "reduce_scatter_": ("input_tensors", "a part"),
    "_reduce_scatter_base_": ("input_tensor", "a part"),
    "reduce_scatter_tensor": ("input", "a part"),
    "broadcast_": ("tensors", "a part"),
    "alltoall_base_": ("input", "a part directly"),
    "all_to_all_single": ("input", "a part directly"),
}
_OPTIMIZER_OPERATORS = ("_foreach_", "_fused_adam")


class Segment(NamedTuple):
    """A stretch of a step, from the start of one block to that of the next."""

    #: "forward", "backward" or "optimizer".
    phase: str
    micro_batch: int
    #: Its position among the marked blocks, or -1 before the first.
    block: int


class Meter(DispatchMode):  # type: ignore[misc]
    """Runs every operator on fake tensors, and notes what it would have cost.

    Args:
        devices_per_machine: Consecutive ranks share a machine.
    """

    def __init__(self, devices_per_machine: int) -> None:
        super().__init__()
        self.memory = LiveMemory()
        self._devices_per_machine = devices_per_machine
        self.begin_step()

    def begin_step(self) -> None:
        self.peaks: dict[Segment, int] = {}
        #: For each micro-batch, "flops" and the bytes sent "within" and "between" machines.
        self.costs: dict[int, Counter[str]] = defaultdict(Counter)
        self.segment = Segment("forward", 0, -1)
        #: The number of the first autograd node of each forward segment. They tell where a backward is.
        self._first_nodes: list[int] = []
        self._segments: list[Segment] = []

    def enter(self, segment: Segment) -> None:
        self.segment = segment
        self._first_nodes.append(next_node_number())
        self._segments.append(segment._replace(phase="backward"))

    def enter_block(self, position: int, *arguments: Any) -> None:
        """A forward pre-hook."""
        self.enter(self.segment._replace(phase="forward", block=position))

    def note_sent(self, size: float, ranks: Sequence[int], is_ring: bool) -> None:
        """A ring leaves each machine once, so the mean over its ranks is counted."""
        machines = len({rank // self._devices_per_machine for rank in ranks})
        if machines == 1:
            between = 0.0
        elif is_ring:
            between = machines / len(ranks)
        else:
            between = (len(ranks) - len(ranks) / machines) / (len(ranks) - 1)
        self.costs[self.segment.micro_batch].update(between=round(size * between), within=round(size * (1 - between)))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.__name__.startswith(_OPTIMIZER_OPERATORS):
            # An optimizer's step sends nothing, and DTensor would spend half of a plan's time on finding that out.
            args = map_tensors(plain_part, args)
        elif any(map(wraps_other_tensors, types)):
            return NotImplemented  # a DTensor comes back with this rank's part
        if is_in_fake_mode():
            return operator(*args, **kwargs)
        if operator.is_view and is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        with without_function_overrides():
            if operator.is_view:  # most operators are, and they cost nothing
                return operator(*args, **kwargs)
            if self._first_nodes and (node := running_node()) is not None:
                self._follow_backward(node_number(node))
            if "c10d" in operator.namespace:
                self._note_collective(operator.overloadpacket.__name__, by_name(operator, args, kwargs))
            results = self.run(operator, args, kwargs)
            if operator.__name__ != "_lazy_clone.default":  # it shares its memory
                for tensor in tensors_in(results):
                    self.memory.add(tensor)
                self.peaks[self.segment] = max(self.peaks.get(self.segment, 0), self.memory.total)
        return results

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "c10d":
            return _echo(operator, args)
        if any(tensor.is_meta for tensor in tensors_in(args)) or str(kwargs.get("device")) == "meta":
            return operator(*args, **kwargs)
        results, flops = run_operator(operator, args, kwargs)
        self.costs[self.segment.micro_batch]["flops"] += flops
        return results

    def _follow_backward(self, number: int) -> None:
        if self._first_nodes[0] <= number < next_node_number():  # the nodes of leaves are numbered after all others
            self.segment = self._segments[bisect_right(self._first_nodes, number) - 1]

    def _note_collective(self, name: str, arguments: dict[str, Any]) -> None:
        if name not in _COLLECTIVES:
            return
        argument, way = _COLLECTIVES[name]
        ranks = dist.get_process_group_ranks(group_in(arguments))
        size = sum(tensor.nbytes for tensor in tensors_in(arguments[argument]))
        to_each = {"whole": size, "twice a part": 2 * size / len(ranks)}.get(way, size / len(ranks))
        self.note_sent(to_each * (len(ranks) - 1), ranks, is_ring=way != "a part directly")


def _echo(operator: Any, args: tuple[Any, ...]) -> Any:
    """A collective among ranks that are all like this one. An all-to-all returns what was sent, such as counts."""
    targets = list(tensors_in(args[0]))
    sources = list(tensors_in(args[1:]))
    is_all_to_all = operator.__name__.startswith("alltoall_base_")
    if is_all_to_all and targets[0].shape == sources[0].shape and not is_fake(sources[0]):
        targets[0].copy_(sources[0])
    elif sources:
        for target in targets:
            mark_fake(target)
    return finished_work() if result_count(operator) == 1 else (args[0], finished_work())
