"""A model's state beside its weights: buffers, extra state, and the attributes that its layers change.

Every stage has a copy of all of it, but only the stage that changes an entry has its true value.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

from torch import Tensor

from lite.adapters.nn import buffer_table
from lite.adapters.patches import temporarily
from lite.nested import map_leaves, move, walk
from lite.pieces import is_dense
from lite.runtime.job import Job
from lite.tensors.checksums import checksums

from ..subjobs import job_along
from .absent import AbsentTensor, absent_tensor, cannot_be_cut, mark_present
from .links import CALL, broadcast
from .stages import EXTRA_STATE, Part, Slot, Stages


class StageState:
    """One stage's copy.

    Args:
        stages: The model's cut.
        job: The whole job.
    """

    def __init__(self, stages: Stages, job: Job) -> None:
        self._stages = stages
        self._job = job
        self._index = job.mesh.index("pipeline")
        self._channel = job_along(job, "pipeline").channel
        self._layers = {name: layer for layer, name in stages.names.items()}
        self._outside_blocks = [slot for slot in stages.state if slot.layer not in stages.inside_blocks]
        #: The buffers outside the blocks that only other stages change.
        self._stale: set[Slot] = set()
        #: For each of the parts that this stage runs, the attributes that it has changed, with their modules' names.
        self._changed: dict[Part, set[tuple[str, str]]] = defaultdict(set)
        self._unsent: set[tuple[str, str]] = set()

    def note_changes(self, part: Part, attributes: set[tuple[str, str]]) -> set[tuple[str, str]]:
        """Return all that the part has changed so far."""
        self._unsent |= attributes
        self._changed[part] |= attributes
        return self._changed[part]

    @contextmanager
    def during_window(self, checks: bool) -> Iterator[None]:
        """Inside, a stale buffer is absent. A window that `checks` finds out which stage changes each entry."""
        stale = [(buffer_table(slot.layer), slot.name, self._absent_buffer(slot)) for slot in self._stale]
        try:
            with temporarily(stale):
                before = {slot: digest(_value(slot)) for slot in self._outside_blocks} if checks else {}
                yield
                if before:
                    self._find_owners(before)
        finally:
            for layer, name in self._stages.state:  # an absent tensor may have been added to it
                mark_present(buffer_table(layer).get(name))

    def _absent_buffer(self, slot: Slot) -> Tensor:
        buffer = _value(slot)
        origin = f"the buffer {self._stages.name_of(slot)} (which stage {self._stages.state[slot]} changes)"
        return absent_tensor(buffer.shape, buffer.dtype, buffer.device, origin)

    def _find_owners(self, before: dict[Slot, Any]) -> None:
        """Of the stages that change an entry the first owns it, and all must give it the same value."""
        values = {slot: _value(slot) for slot in before}
        now = {slot: digest(value) for slot, value in values.items() if not isinstance(value, AbsentTensor)}
        changed = {self._stages.name_of(slot): own for slot, own in now.items() if own != before[slot]}
        reports = self._channel.meet(CALL, changed)
        for slot in before:
            name = self._stages.name_of(slot)
            writers = [stage for stage, report in enumerate(reports) if name in report]
            if any(reports[stage][name] != reports[writers[0]][name] for stage in writers):
                raise cannot_be_cut(
                    f"the stages {writers} each make other changes to {name}",
                    "Change it either before the first block or after the last, or outside `step`.",
                )
            if writers:
                self._stages.state[slot] = writers[0]
                if self._index not in writers and slot.name != EXTRA_STATE:
                    self._stale.add(slot)

    def share(self, call: str) -> None:
        """Give every stage the true values. Of the attributes, those are sent that hold numbers and tensors."""
        owners = self._stages.state
        for source in sorted(set(owners.values())):
            found = [buffer_table(layer).get(name) for (layer, name), stage in owners.items() if stage == source]
            buffers = [buffer for buffer in found if buffer is not None and is_dense(buffer)]
            for buffer, values in zip(buffers, broadcast(buffers, source, self._job), strict=True):
                if self._index != source:
                    buffer.data.copy_(values)
        attributes = {}
        while self._unsent:
            module, name = self._unsent.pop()
            value = getattr(self._layers[module], name, None)
            if Slot(self._layers[module], name) not in owners and all(_is_plain(leaf) for _, leaf in walk(value)):
                attributes[module, name] = value
        for (module, name), value in self._from_other_stages(call, attributes):
            setattr(self._layers[module], name, move(value, self._job.device))
        self.share_extra_state(call)

    def share_extra_state(self, call: str) -> None:
        owners = {slot.layer: stage for slot, stage in self._stages.state.items() if slot.name == EXTRA_STATE}
        names = self._stages.names
        own = {names[layer]: layer.get_extra_state() for layer, stage in owners.items() if stage == self._index}
        for name, value in self._from_other_stages(call, own) if owners else []:
            self._layers[name].set_extra_state(value)

    def _from_other_stages(self, call: str, own: dict[Any, Any]) -> list[tuple[Any, Any]]:
        sent = map_leaves(lambda leaf: leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf, own)
        reports = self._channel.meet(call, sent)
        return [entry for stage, report in enumerate(reports) if stage != self._index for entry in report.items()]


def digest(values: Any) -> list[Any]:
    """What tells whether nested values are the same as others, or as before."""
    leaves = dict(walk(values))
    tensors = {path: leaf for path, leaf in leaves.items() if is_dense(leaf)}
    return [*checksums(tensors).values(), *(repr(leaf) for leaf in leaves.values() if not isinstance(leaf, Tensor))]


def _value(slot: Slot) -> Any:
    return slot.layer.get_extra_state() if slot.name == EXTRA_STATE else buffer_table(slot.layer).get(slot.name)


def _is_plain(leaf: Any) -> bool:
    return type(leaf) is Tensor or isinstance(leaf, (Number, str, type(None)))
