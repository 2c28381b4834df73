"""Which of a loader's passes the updates train on, and whether the loop is one that can be resumed exactly."""

import itertools
from contextlib import suppress
from typing import Any

from lite.data.generators import LoaderUse, TrainingGenerators
from lite.data.indexed import IndexedReader
from lite.data.passes import Pass
from lite.data.streams import StreamReader
from lite.errors import MisconfigurationException

#: How many updates may follow the end of a pass before they count as a replay of its batches.
_LATE_UPDATES = 4
#: Of the passes that were read since the last update, this many are candidates for the next.
_CANDIDATES = 4

_READS_AHEAD = (
    "the loop had taken more batches at its first update than at its second, as behind a prefetcher, so Lite cannot "
    "tell which have been used. Take each batch when its step begins, and read ahead with `num_workers`. Peek with an "
    "iterator of its own, as in `next(iter(loader))`, and drop unusable samples in the dataset, not with `continue`"
)
_REPLAYS = (
    "the loop trains on batches that it has kept, as `list(loader)` and `itertools.cycle` do, and no checkpoint holds "
    "those. Loop over the loader itself, or over a generator with `while True: yield from loader`"
)
_ONLY_REST = (
    "a pass that the saved run had not made got only the rest of the saved epoch, and did not train on it. Begin that "
    "pass under `torch.no_grad()`, or before the load, and it gets all the data"
)
_TWO_PASSES = (
    "the loop takes batches from two of its passes for one update, so Lite cannot tell which one trains. Begin the "
    "pass that does not train under `torch.no_grad()`, or give it a loader of its own"
)


class Progress:
    """What the script has trained on, of one loader."""

    def __init__(self, reader: IndexedReader | StreamReader, generators: TrainingGenerators) -> None:
        self._reader = reader
        self.generators = generators
        self.use = LoaderUse()
        #: The pass that the last update on this loader has used. For a loader without one, the pass of its main loop.
        self.training: Pass | None = None
        self.main: Pass | None = None
        #: The last pass that began with gradients on.
        self.newest: Pass | None = None
        #: The passes that may have batches for the next update. The one that was read last comes last.
        self._unused: list[Pass] = []
        #: For each pass with gradients on before the first update, whether it ran to its end.
        self.early: list[bool] = []
        self.has_trained = False
        #: After how many batches the script left the previous training pass, if it did.
        self.cut: int | None = None
        #: Whether the script opens a pass inside another, between that one's batch and its update.
        self.nests = False
        #: The most batches that an update has used.
        self.stride = 1
        #: Whether a pass that did not train has run from the loaded position to the epoch's end.
        self.saw_only_rest = False
        #: How often the loader has been loaded.
        self.loads = 0
        #: Why a resume would not be exact. It is raised once the loader is saved, or resumed in mid-epoch.
        self._problem: str | None = None
        self._is_saved = False
        #: The training pass at the last save, and how many batches it had handed out.
        self._saved_at: tuple[Pass, int] | None = None
        #: How many updates had followed that pass's end by then.
        self._late_at_save = 0
        self._is_checked_for_cycle = False
        self._is_checked_for_read_ahead = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("training", "main", "newest", "_saved_at")) | {"_unused": []}

    # Passes

    def note_load(self, loop: dict[str, Any], in_mid_epoch: bool) -> None:
        """Forget the passes so far, and take over what the saved run had shown of its loop."""
        self.use.trains = bool(loop["trained"])
        self.cut = loop["cut"]
        self.nests = loop["nests"]
        self.stride = loop["stride"]
        self.use.mixes_passes = self.nests or self.cut == 1
        self.saw_only_rest = False
        self.training = self.main = self._saved_at = None
        self._unused = []
        self.loads += 1
        self.use.is_pending = True
        self._is_saved = in_mid_epoch

    def note_read(self, current: Pass) -> None:
        """The script asks this pass for a batch."""
        if current.loads != self.loads:  # it had trained before a load, and goes its own way
            return
        if current in self._unused:
            self._unused.remove(current)
        self._unused = [*self._unused[-_CANDIDATES:], current]
        if not self.use.trains:
            self._choose_main(current)

    def _choose_main(self, current: Pass) -> None:
        """Without updates, the main loop is the latest pass, unless that runs inside another."""
        main = self.main
        if main is not None and main is not current and not main.visit.ran_out:
            if current.handed:
                self.nests |= current.number < main.number and current.grad_enabled == main.grad_enabled
            is_inner = self.nests and not current.handed
            if is_inner or (main.grad_enabled and not current.grad_enabled):
                return
        self.main = current
        if current.is_resumed and current.handed:
            self.use.is_pending = False

    def note_end(self, current: Pass) -> None:
        """The pass has run to its end."""
        current.is_over = True
        # A loop may pass over an epoch's last batch, or leave its last few for the next epoch's first update.
        is_tail = current.handed <= self.stride and not (current.trained or current.visit.is_repeat)
        if current.is_resumed and (is_tail or not (current.handed and self.use.trains)):
            self.go_on_with(current)
            self.generators.keep_draws()
        elif current.early_index is not None and not self.has_trained:
            self.early[current.early_index] = True
        if current.passed_over and current.grad_enabled and self.training is not None and not self.use.mixes_passes:
            self._note_wrong_choice(current)

    def end_beside(self, ended: Pass) -> None:
        """`zip` drops its other iterators when one of them ends. Their epoch is over as well."""
        current = self.newest if self.newest is not None and self.newest.is_resumed else self.main
        if current is None or current is ended or current.opened_at != ended.opened_at:
            return
        # `zip` reads its iterators in the order in which it has opened them.
        is_read_first = current.first_read_at is not None and current.first_read_at < (ended.first_read_at or 0)
        if is_read_first == (current.serial < ended.serial):
            current.is_over = True
            if self.use.is_pending:
                self.go_on_with(current)

    # Updates

    def has_waiting_batch(self, beside: Pass) -> bool:
        """Whether a pass other than `beside` has handed out a batch on which the script may be about to train."""
        if beside.grad_enabled and beside.visit.loader is self.use:
            return False
        if not (self.use.trains or self.generators.expects_updates):
            return False
        return any(
            current.grad_enabled and current.is_waiting and not current.visit.is_undone for current in self._unused
        )

    def forget_waiting(self) -> None:
        """Training starts again from a checkpoint, and not on the batches that were handed out before."""
        for current in self._unused:
            current.seen = current.handed

    def offer(self) -> Pass | None:
        """Called at an update. Of the passes with new batches, the one that the update is most likely to use."""
        fresh = [current for current in self._unused if current.handed > current.seen]
        if not fresh or fresh == [self.training]:
            return self.training if fresh else None
        self._unused = [current for current in self._unused if current in fresh or self._may_go_on(current)]
        rivals = [current for current in fresh if current.seen or not current.visit.is_undone]
        for kept in (lambda current: current.grad_enabled, lambda current: not current.visit.ran_out):
            rivals = list(filter(kept, rivals)) or rivals
        chosen = self._choose(rivals) if rivals else None
        for current in fresh:
            if current is not chosen:
                current.passed_over = chosen is not None and chosen.serial > current.serial
                current.seen = current.handed
        return chosen

    def _may_go_on(self, current: Pass) -> bool:
        """Whether the pass can hand out more batches without notice."""
        return current is self.training or current.handed < current.window.stop

    def _choose(self, rivals: list[Pass]) -> Pass:
        chosen = rivals[-1]
        if len(rivals) == 1 or not chosen.grad_enabled:
            return chosen
        older = [current for current in rivals if current.seen]
        if len(older) > 1:
            self.use.mixes_passes = True
            self._refuse(_TWO_PASSES, even_unsaved=older[0].visit.is_undone and older[0].handed == older[1].handed)
        # Where the newer pass can give no more batches and the older one can, the newer was a peek.
        if older and older[0].in_loop and not chosen.in_loop and not self.use.mixes_passes:
            self.nests = self.use.mixes_passes = True
            return older[0]
        if older and older[0].passed_over:
            return older[0]
        return rivals[-2] if self.nests and not chosen.seen else chosen

    def train_on(self, current: Pass) -> None:
        """An update uses this pass's new batches."""
        new_batches = current.handed - current.seen
        if current is not self.training:
            self._switch_to(current, new_batches)
        elif not self._is_checked_for_read_ahead:
            self._check_read_ahead(current, new_batches)
        self.stride = max(self.stride, new_batches)
        current.trained = current.seen = current.handed
        current.is_over = current.visit.ran_out

    def _switch_to(self, current: Pass, new_batches: int) -> None:
        previous = self.training
        if current.replaces_rest:
            raise MisconfigurationException(
                f"On rank {self._reader.job.cluster.global_rank}, a pass trains from the start of its epoch instead "
                "of the saved position. Before its first update, the saved run had made other passes over this loader "
                "with gradients on, so a resumed run must too. Make them again, or begin the run anew with them under "
                "`torch.no_grad()`."
            )
        if self.saw_only_rest:
            self.saw_only_rest = False
            self._refuse(_ONLY_REST, even_unsaved=True)
        if current.passed_over:
            self._note_wrong_choice(current)
        elif previous is not None:
            cut = None if previous.is_over else previous.steps_before + previous.handed
            is_unpinned = not self._reader.order.script_epoch
            if cut is not None and cut != self.cut and is_unpinned and self._saved_at == (previous, previous.handed):
                self._reader.job.say_once(
                    "the last checkpoint goes on with the epoch that this run has just left. To begin a new one "
                    "there, call `set_epoch(epoch)` on `loader.sampler`, or on the stream, before each epoch."
                )
            self.cut = cut
            is_sampled = previous.handed == 1 and not previous.is_over  # each step takes `next(iter(loader))`
            self.use.mixes_passes = is_sampled or self.nests
        if self._problem is _REPLAYS:
            self._problem = None
        current.first_batches = new_batches
        current.was_read_whole = current.visit.ran_out and not current.trained and new_batches > 1
        self.use.trains = True
        self.go_on_with(current)
        self._check_cycle()
        if current.was_read_whole and current.late_updates:
            self._refuse(_REPLAYS)

    def go_on_with(self, current: Pass) -> None:
        """This pass takes the place of any loaded position."""
        self.use.is_pending = False
        self.main = current
        if not self.use.trains:
            return
        self.training = current
        self.generators.protect(self.use)
        if current.early_index is not None:
            del self.early[current.early_index :]
        self.has_trained = True

    def _note_wrong_choice(self, current: Pass) -> None:
        """The last update was taken to use a pass that had begun inside this one, but this one goes on."""
        was_saved = self._saved_at is not None and self._saved_at[0] is self.training
        # Inside the first step after a load, this pass has itself been taken for a peek, and its draws undone.
        was_undone = current.is_resumed and current.visit.is_undone
        current.passed_over = False
        self.nests = self.use.mixes_passes = True
        self.cut = None
        self.training = current
        if was_saved or was_undone:
            self._refuse(_TWO_PASSES)

    def forget_training(self) -> None:
        """The one update that was taken to use this loader had only followed a peek at it."""
        self.training = None
        self.use.trains = False

    def note_late_update(self) -> None:
        """An update has found no new batch, and no loader has been read since this one."""
        current = self.training
        if current is None or not current.visit.ran_out:
            return
        current.late_updates += 1
        if current.was_read_whole or (current.is_resumed and _replays(current)):
            self._refuse(_REPLAYS)

    # Loops that cannot be resumed

    def _check_read_ahead(self, current: Pass, new_batches: int) -> None:
        """Called at a pass's second update. Its last one may have fewer batches in any loop."""
        first_batches, current.first_batches = current.first_batches, 0
        is_last = current.exhausted
        with suppress(TypeError):  # a stream has no length
            is_last |= current.steps_before + current.handed >= len(self._reader)
        if first_batches and not (is_last or current.window):
            self._is_checked_for_read_ahead = True
            if first_batches > new_batches:
                self._refuse(_READS_AHEAD)

    def _check_cycle(self) -> None:
        if self._is_saved and self.training is not None and not self._is_checked_for_cycle:
            self._is_checked_for_cycle = True
            if self.training.is_cycled():
                self._refuse(_REPLAYS)

    def _refuse(self, problem: str, even_unsaved: bool = False) -> None:
        self._problem = problem
        if self._is_saved or even_unsaved:
            raise MisconfigurationException(
                f"On rank {self._reader.job.cluster.global_rank}, a loader could not be resumed exactly: {problem}."
            )

    # Saves

    def before_save(self) -> None:
        """Raises if the loop is one that could not be resumed exactly."""
        self._is_saved = True
        self._check_cycle()
        training = self.training
        if training is None:
            return
        # One step may follow an epoch, for the gradients that are left over. Steps from save to save are a loop.
        was_saved_late = self._saved_at == (training, training.handed) and self._late_at_save > 0
        if _replays(training) or (was_saved_late and training.late_updates > self._late_at_save):
            self._refuse(_REPLAYS)
        if self._problem is not None and not (self._problem is _READS_AHEAD and training.is_over):
            self._refuse(self._problem)
        self._saved_at = (training, training.handed)
        self._late_at_save = training.late_updates

    def pass_to_resume(self) -> Pass | None:
        """The pass that a resume goes on with. None if it begins a new one."""
        current = self.training if self.use.trains else self.main
        if current is None or current.is_over:
            return None
        if not self.use.trains and current.grad_enabled and self.generators.has_optimizer:
            return None  # its first update has yet to come
        is_cut = self._reader.order.pinned is None and current.steps_before + current.handed == self.cut
        return None if is_cut else current

    def early_passes(self) -> list[bool]:
        """What a resumed run repeats. Without updates, only a pass that was left can be told from an epoch."""
        if self.use.trains:
            return self.early.copy()
        earlier = self.early[: 0 if self.main is None else self.main.early_index or 0]
        return list(itertools.takewhile(lambda ran_out: not ran_out, earlier))


def _replays(current: Pass) -> bool:
    """Whether about an epoch's worth of updates has followed the pass's end."""
    return current.late_updates >= max(_LATE_UPDATES, current.handed)
