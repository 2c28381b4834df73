"""The batches of one optimizer step, as the script loops over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lite.data.moving import Mover
from lite.data.passes import Pass
from lite.train.accumulation import Accumulation, WindowState


@dataclass(eq=False, repr=False)
class Window:
    """The batches of one optimizer step. While one is out, `backward` scales the loss by its share."""

    _state: WindowState
    _owner: Accumulation
    #: The pass that has loaded the batches, before any regrouping.
    _source: Pass
    _mover: Mover | None
    #: The arguments of `accumulate`.
    _steps: int
    _samples: int | None
    _was_iterated: bool = False

    @property
    def samples(self) -> int:
        """The number of real samples on this rank."""
        return sum(self._state.sizes())

    @property
    def windows_before(self) -> int:
        """How many windows of the epoch lay before the position from which its pass resumed."""
        source = self._source
        if self._samples is None:
            return math.ceil(source.rounds_before / self._steps)
        if source.guessed:  # its places count no samples
            return math.ceil(source.rounds_before / len(source.window))
        return source.place(0).round_start // self._samples

    def __len__(self) -> int:
        return len(self._state.batches)

    def __iter__(self) -> Iterator[Any]:
        state = self._state
        loops = self._owner.loops
        if self._was_iterated:
            self._owner.note_second_loop(state)
        self._was_iterated = True
        try:
            for position, batch in enumerate(state.batches):
                step = state.steps[position]
                self._source.handed = self._source.window.stop  # a regrouped batch may have samples of any step
                state.handed_out.handed = step + 1
                self._owner.enter_batch(state, position)
                if loops.listeners:
                    is_regrouped = self._samples is not None and len(self) > 1
                    identity = state.handed_out.identity(batch, step, state.steps.start, is_regrouped)
                    loops.announce(self._source, identity)
                if self._mover is None:
                    yield batch
                else:
                    yield self._mover.move(batch, state.batches[position + 1] if self._owner.continues else None)
        finally:
            self._owner.leave_window(state)
