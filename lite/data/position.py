"""A loader's position: what a checkpoint holds of it, and how a pass goes on from there.

Only events decide: a pass begins, hands out a batch or runs to its end; an update, a save or a load is made. When the
script drops an iterator is no such event. docs/resuming.md states the rules.
"""

from dataclasses import replace
from typing import Any

import torch

from lite.data.indexed import IndexedReader
from lite.data.keys import Epochs, PassKey
from lite.data.loops import OpenLoops
from lite.data.passes import START, Pass, Request, Split
from lite.data.progress import Progress
from lite.data.shard_generators import compare_generators
from lite.data.streams import StreamReader
from lite.errors import MisconfigurationException
from lite.runtime.job import Job


class Position:
    """Opens one loader's passes, at their start or at a loaded position."""

    def __init__(self, reader: IndexedReader | StreamReader, job: Job, loops: OpenLoops, on_all_ranks: bool) -> None:
        self._reader = reader
        self._job = job
        self._loops = loops
        self.progress = Progress(reader, loops.generators)
        self._use = self.progress.use
        loops.resumes_training = False  # any earlier load was for other loaders
        self._epochs = Epochs(loops.script_seed, on_all_ranks) if job.reproducible else None
        #: How many passes have run to their end, and how many have begun.
        self.epoch = 0
        self._passes = 0
        #: The number of the next pass that trains, once one has.
        self._next_training: int | None = None
        #: The reader's state before the last pass that began with gradients on.
        self._before_newest: dict[str, Any] | None = None
        #: The state that was loaded last, and whether a pass has moved the reader since.
        self._loaded: dict[str, Any] = {}
        self._is_disturbed = False
        #: The job's updates at the load, and how many passes have since ended without one.
        self._updates_at_load = 0
        self._idle_ends = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.progress.generators = self._loops.generators  # a copy of the job's loops begins afresh

    # Passes

    def open(self, request: Request, reopens: bool = False) -> Pass:
        """Called at `iter`. With `reopens`, the pass takes the place of a peek that found no batch left."""
        use = self._use
        progress = self.progress
        generators = self._loops.generators
        generators.shards.device = self._job.device
        generators.is_keyed = self._job.reproducible
        self._follow_training()
        grad_enabled = torch.is_grad_enabled()
        loaded = self._loaded_for_new_pass()
        early = [] if loaded is None else _loop(loaded)["early"]
        use.passes -= reopens
        is_repeat = grad_enabled and use.passes < len(early)
        whole = reopens or (is_repeat and early[use.passes])
        use.generators = list(self._reader.order.own_generators().values())
        visit = self._loops.open(progress, is_repeat)

        position = None
        if loaded is not None:
            self._apply_again(loaded)
            position = None if whole else loaded["position"]
            if not (use.trains or loaded["position"] or is_repeat):
                use.is_pending = False
            if loaded["position"] is None:
                generators.resume(visit, in_mid_epoch=False)
        self._is_disturbed = True
        if grad_enabled:
            self._before_newest = None if progress.training is None else self._reader.between_passes()

        current = self._new_pass(self._passes if position is not None else self._next_number(), position, request)
        current.visit = visit
        current.loads = progress.loads
        current.serial = next(self._loops.serials)
        current.opened_at = self._loops.clock
        current.updates_at_open = self._loops.updates
        current.is_resumed = position is not None
        current.replaces_rest = whole and loaded is not None and loaded["position"] is not None
        if position is not None:
            current.steps_before = _loop(self._loaded)["steps"]
        if grad_enabled:
            progress.newest = current
            if not (progress.has_trained or reopens):
                current.early_index = len(progress.early)
                progress.early.append(False)
        self._loops.passes.append(current)
        return current

    def _follow_training(self) -> None:
        """The next epoch follows from the pass that has trained last."""
        training = self.progress.training
        if training is None:
            return
        self._next_training = training.number + 1
        if isinstance(self._reader, IndexedReader):
            self._reader.note_training(training)
        if self._epochs is not None and training.key is not None:
            self._epochs.note_trained(training.key)

    def _next_number(self) -> int:
        """What a sampler's `set_epoch` is told. Peeks and evaluations do not change that for a pass that may train."""
        if not torch.is_grad_enabled():
            return self._passes
        if self._next_training is not None:
            return self._next_training
        return 0 if self._awaits_first_update else self._passes

    @property
    def _awaits_first_update(self) -> bool:
        return self._loops.generators.has_optimizer and not self._loops.generators.has_trained

    def _new_pass(self, number: int, position: dict[str, Any] | None, request: Request) -> Pass:
        if self._epochs is not None:
            request = replace(request, key=self._pass_key(self._epochs, position))
        shuffles_now = self._reader.loader.num_workers or isinstance(self._reader, StreamReader)
        if position is None and shuffles_now and self._reader.communicates and not self._job.reproducible:
            compare_generators(self._job, self._loops.generators.shards, shuffles=True)
        is_exhausted = position is not None and "exhausted" in position  # the script's end-of-epoch code has yet to run
        current = Pass() if is_exhausted else self._reader.open(number, position, request)
        current.in_step = is_exhausted or self._reader.split is not Split.NONE or self._job.cluster.world_size == 1
        current.key = request.key
        current.number = number
        self._passes = max(self._passes, number) + 1
        return current

    def _pass_key(self, epochs: Epochs, position: dict[str, Any] | None) -> PassKey:
        if position is not None and "key" in position:
            key = PassKey(*position["key"])
        else:
            newest = self.progress.newest
            is_zipped = False
            if newest is not None:
                if not (self._use.trains or newest.visit.ran_out) and newest.updates_at_open < self._loops.updates:
                    epochs.note_idle()  # a short validation with gradients on
                is_zipped = newest.opened_at == self._loops.clock and not newest.outdated
            key = epochs.next_key(self._reader.order.pinned, self._use.trains or self._awaits_first_update, is_zipped)
        if self._reader.split is Split.NONE:
            return key
        shared, epoch = self._job.channel.broadcast(START, (key.key, key.epoch))  # the ranks' seeds may differ
        return PassKey(shared, epoch, key.pinned, key.trained)

    def before_first_batch(self, current: Pass) -> None:
        self._loops.note_read(self.progress, current)
        current.first_read_at = self._loops.clock
        if current.is_resumed:
            self._loops.generators.resume(current.visit, in_mid_epoch=True)
            self._loops.generators.shards.restore(_loop(self._loaded)["common"])

    def is_empty_peek(self, current: Pass) -> bool:
        """Whether this is a peek at a saved epoch that has no batch left. It gets a new pass's first one instead."""
        return current.is_resumed and current.visit.is_repeat and not current.handed

    def end(self, current: Pass) -> None:
        """The pass has run to its end."""
        progress = self.progress
        if current.loads != progress.loads:  # it had trained before a load, and has gone its own way
            self.epoch += 1
            return
        progress.note_end(current)
        if current.grad_enabled and current.handed and current is not progress.training and not current.trained:
            self._end_untrained(current)
        if not self._use.is_pending:
            self.epoch += 1
        self._loops.end(current, trains=current is progress.training or current.is_resumed)

    def _end_untrained(self, current: Pass) -> None:
        if self._epochs is not None:
            self._epochs.note_idle()
        if not self._use.is_pending or current.visit.is_repeat:
            return
        self._idle_ends += 1
        if self._idle_ends > 1:  # this script does not train
            self._use.is_pending = False
        self.progress.saw_only_rest |= current.is_resumed

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        progress = self.progress
        progress.before_save()
        if self._use.is_pending and (self._use.trains or progress.main is None):
            return self._loaded | {"epoch": self.epoch}
        self._follow_training()
        with self._loops.generators.own_as_trained():
            return self._state(progress.pass_to_resume())

    def _state(self, current: Pass | None) -> dict[str, Any]:
        position = None
        steps = 0
        passes = self._passes if self._next_training is None else self._next_training
        if current is not None:
            if current.as_handed_out.handed in current.as_handed_out.window[1:]:
                raise MisconfigurationException(
                    "A loader cannot be saved in the middle of an `accumulate` window. Save after `optimizer.step()`."
                )
            steps = current.trained if self._use.trains else current.handed
            nothing_left = current.exhausted and steps >= max(current.window.stop, current.handed)
            position = {"exhausted": True} if nothing_left else current.position(steps)
            if current.key is not None:
                position = position | {"key": list(current.key)}
            steps += current.steps_before
            passes = current.number
        may_start_anew = position is None or "exhausted" in position or self._reader.order.pinned is not None
        state = {
            "epoch": self.epoch,
            "passes": passes,
            "position": position,
            "between": self._between_passes() if may_start_anew else None,
            "loop": {
                "trained": self._use.trains,
                "grad_enabled": current is None or current.grad_enabled,
                "early": self.progress.early_passes(),
                "steps": steps,
                "cut": self.progress.cut,
                "script_epoch": self._reader.order.script_epoch,
                "nests": self.progress.nests,
                "stride": self.progress.stride,
                "common": None if current is None else self._loops.generators.common_as_trained(),
            },
        }
        if self._epochs is not None:
            state["epochs"] = self._epochs.state_dict()
        return state

    def _between_passes(self) -> dict[str, Any]:
        """The next epoch may have begun since the last update. It then begins again."""
        newest = self.progress.newest
        if self._before_newest is not None and newest is not None and newest.updates_at_open == self._loops.updates:
            # A loader that is zipped with this one may have drawn from a shared generator before that moment.
            order = self._before_newest["order"] | {"generators": self._reader.order.generators()}
            return self._before_newest | {"order": order}
        return self._reader.between_passes()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = state["position"]
        if position is not None and "exhausted" not in position:
            self._reader.check_resumable(position)
        self._apply(state)
        self.epoch = state["epoch"]
        loop = _loop(state)
        use = self._use
        self.progress.note_load(loop, in_mid_epoch=position is not None)
        use.generators = list(self._reader.order.own_generators().values())
        self._next_training = state["passes"] if use.trains else None
        self._before_newest = None
        self._loaded = state
        self._is_disturbed = False
        self._idle_ends = 0
        self._updates_at_load = self._loops.updates
        self._loops.note_load(use)

    def _apply(self, state: dict[str, Any]) -> None:
        if state["between"] is not None:
            self._reader.restore(state["between"])
        elif state["position"] is not None:
            self._reader.restore_generators(state["position"])
        self._passes = state["passes"]
        if self._epochs is not None and "epochs" in state:
            self._epochs.load_state_dict(state["epochs"])

    def _apply_again(self, state: dict[str, Any]) -> None:
        """Undo what passes have done to the reader since the load. The script's `set_epoch` since then still holds."""
        if not self._is_disturbed:
            return
        order = self._reader.order
        pinned = order.pinned
        generators = order.generators()  # other loaders may share them, so they are put back with the global ones
        self._apply(state)
        order.set_generators(generators)
        if pinned is not None:
            order.pin(pinned)

    def _loaded_for_new_pass(self) -> dict[str, Any] | None:
        """The loaded state, if a pass that begins now starts from it."""
        state = self._loaded
        if not self._use.is_pending:
            return None
        loop = _loop(state)
        job_trains = self._loops.resumes_training or self._loops.updates > self._updates_at_load
        if loop["trained"] is False and job_trains:  # a validation starts over
            self._use.is_pending = False
            return None
        if loop["grad_enabled"] and not torch.is_grad_enabled():
            return None
        newest = self.progress.newest
        is_inside = newest and newest.loads == self.progress.loads and newest.is_waiting and not newest.visit.is_repeat
        if loop["nests"] and is_inside:
            return None
        saved_epoch = loop["script_epoch"]
        has_moved_on = saved_epoch is not None and saved_epoch < (self._reader.order.script_epoch or 0)
        if has_moved_on and state["position"] is not None:
            self._next_training = state["passes"] + 1
            state = self._loaded = state | {"position": None, "passes": state["passes"] + 1}
        return state


def _loop(state: dict[str, Any]) -> dict[str, Any]:
    """How the saved run used the loader. Older states say less, and the first release's nothing."""
    loop: dict[str, Any] = state.get("loop") or {}
    other_passes = len(loop.get("side_sites", ())) if loop else 1
    peeks = min(other_passes, state["passes"] - state["epoch"])  # a pass that has not ended
    defaults = {
        "trained": None,
        "grad_enabled": True,
        "early": [False] * peeks,
        "steps": 0,
        "cut": None,
        "script_epoch": None,
        "nests": False,
        "stride": 1,
        "common": None,
    }
    return defaults | loop
