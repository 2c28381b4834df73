"""A loader's position: which of its passes trains, what a checkpoint holds of it, and how a pass goes on from there.

Only events decide: a pass begins, hands out a batch or runs to its end; an update, a save or a load is made. When the
script drops an iterator is no such event. docs/resuming.md states the rules.
"""

import gc
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lite.data.generators import LoaderUse
from lite.data.indexed import IndexedReader
from lite.data.keys import Epochs, PassKey
from lite.data.loops import OpenLoops
from lite.data.passes import END, START, Pass, Request, Split
from lite.data.shard_generators import before_own_shuffle
from lite.data.streams import StreamReader
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.seed import changed_generators, random_state

#: For how many batches a loader looks whether loading draws random numbers.
_WATCHED_BATCHES = 3
#: How many updates may follow the end of a pass before they count as a replay of its batches.
_LATE_UPDATES = 4

_READS_AHEAD = (
    "the loop had taken more batches at its first update than at its second, as behind a prefetcher, so Lite cannot "
    "tell which have been used. Take each batch when its step begins, and read ahead with `num_workers`. Peek with an "
    "iterator of its own, as in `next(iter(loader))`"
)
_REPLAYS = (
    "the loop trains on batches that it has kept, as `list(loader)` and `itertools.cycle` do, and no checkpoint holds "
    "those. Loop over the loader itself, or over a generator with `while True: yield from loader`"
)
_TWO_PASSES = (
    "the loop takes batches from two of its passes for one update, so Lite cannot tell which one trains. Begin the "
    "pass that does not train under `torch.no_grad()`, or give it a loader of its own"
)


class Position:
    """Opens one loader's passes, and follows what the script does with them."""

    def __init__(self, reader: IndexedReader | StreamReader, job: Job, loops: OpenLoops, on_all_ranks: bool) -> None:
        self._reader = reader
        self._job = job
        self._loops = loops
        self._use = LoaderUse()
        loops.resumes_training = False  # any earlier load was for other loaders
        self._epochs = Epochs(loops.script_seed, on_all_ranks) if job.reproducible else None
        #: How many passes have run to their end, and how many have begun.
        self.epoch = 0
        self._passes = 0
        #: The number of the next pass that trains, once one has.
        self._next_training: int | None = None
        #: The pass that the last update on this loader has used. For a loader without one, the pass of its main loop.
        self._training: Pass | None = None
        self._main: Pass | None = None
        #: The passes that may have batches for the next update. The one that was read last comes last.
        self._unused: list[Pass] = []
        #: The last pass that began with gradients on, and the reader's state before it.
        self._newest: Pass | None = None
        self._before_newest: dict[str, Any] | None = None
        #: For each pass with gradients on before the first update, whether it ran to its end.
        self._early: list[bool] = []
        self._has_trained = False
        #: After how many batches the script left the previous training pass, if it did.
        self._cut: int | None = None
        #: Whether the script opens a pass inside another, between that one's batch and its update.
        self._nests = False
        #: The state that was loaded, until a pass has gone on from it, and whether one has moved the reader since.
        self._loaded: dict[str, Any] | None = None
        self._is_disturbed = False
        self._loads = 0
        self._updates_at_load = 0
        self._idle_ends = 0
        #: Why a resume would not be exact. It is raised once the loader is saved or loaded.
        self._problem: str | None = None
        self._is_saved = False
        self._saved_at: tuple[Pass, int] | None = None
        self._is_checked_for_cycle = False
        self._is_checked_for_read_ahead = False
        self._watched_batches = 0
        self._loading_draws = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_training", "_main", "_newest", "_saved_at")) | {"_unused": []}

    # Passes

    def open(self, request: Request, reopens: bool = False) -> Pass:
        """Called at `iter`. With `reopens`, the pass takes the place of a peek that found no batch left."""
        use = self._use
        generators = self._loops.generators
        generators.device = self._job.device
        generators.is_keyed = self._job.reproducible
        grad_enabled = torch.is_grad_enabled()
        loaded = self._loaded_for_new_pass()
        early = [] if loaded is None else _loop(loaded)["early"]
        use.passes -= reopens
        is_repeat = grad_enabled and use.passes < len(early)
        whole = reopens or (is_repeat and early[use.passes])
        use.generators = list(self._reader.order.own_generators().values())
        visit = self._loops.open(self, use, is_repeat)

        position = None
        if loaded is not None:
            self._apply_again(loaded)
            position = None if whole else loaded["position"]
            if not (use.trains or loaded["position"] or is_repeat):
                self._loaded = None
        self._is_disturbed = True
        number = self._passes
        if grad_enabled and position is None and (use.trains or generators.expects_updates):
            if self._next_training is not None:  # peeks do not change what a sampler's `set_epoch` is told
                number = self._next_training
            elif not generators.has_trained:
                number = 0
        if grad_enabled:
            self._before_newest = None if self._training is None else self._reader.between_passes()
        if loaded is not None and loaded["position"] is None:
            generators.resume(visit, in_mid_epoch=False)

        current = self._new_pass(number, position, request)
        current.visit = visit
        current.loads = self._loads
        current.serial = next(self._loops.serials)
        current.opened_at = self._loops.clock
        current.updates_at_open = self._loops.updates
        current.is_resumed = position is not None
        current.replaces_rest = whole and loaded is not None and loaded["position"] is not None
        if position is not None and loaded is not None:
            current.steps_before = _loop(loaded)["steps"]
        if grad_enabled:
            self._newest = current
            if not self._has_trained and not reopens:
                current.early_index = len(self._early)
                self._early.append(False)
        self._loops.passes.append(current)
        return current

    def _new_pass(self, number: int, position: dict[str, Any] | None, request: Request) -> Pass:
        if self._epochs is not None:
            request = replace(request, key=self._pass_key(self._epochs, position))
        if position is None:
            self._before_shuffle()
        is_exhausted = position is not None and "exhausted" in position  # the script's end-of-epoch code has yet to run
        current = Pass() if is_exhausted else self._reader.open(number, position, request)
        current.key = request.key
        current.number = number
        self._passes = max(self._passes, number) + 1
        return current

    def _pass_key(self, epochs: Epochs, position: dict[str, Any] | None) -> PassKey:
        if position is not None and "key" in position:
            key = PassKey(*position["key"])
        else:
            newest = self._newest
            is_idle = newest is not None and not (self._use.trains or newest.visit.ran_out)
            if newest is not None and is_idle and newest.updates_at_open < self._loops.updates:
                epochs.note_idle()  # a short validation with gradients on
            generators = self._loops.generators
            may_train = self._use.trains or (generators.has_optimizer and not generators.has_trained)
            is_zipped = newest is not None and newest.opened_at == self._loops.clock and not newest.outdated
            key = epochs.next_key(self._reader.order.pinned, may_train, is_zipped)
        if self._reader.split is Split.NONE:
            return key
        shared, epoch = self._job.channel.broadcast(START, (key.key, key.epoch))  # the ranks' seeds may differ
        return PassKey(shared, epoch, key.pinned, key.trained)

    def before_first_batch(self, current: Pass) -> None:
        self._before_batch(current)
        current.first_read_at = self._loops.clock
        if current.is_resumed:
            self._loops.generators.resume(current.visit, in_mid_epoch=True)
        else:
            self._before_shuffle()

    def _before_shuffle(self) -> None:
        """A loader with workers shuffles at `iter`, and one without at the first `next`."""
        if self._reader.communicates and self._reader.split is not Split.BY_LITE and not self._job.reproducible:
            before_own_shuffle(self._job)

    def follow(self, current: Pass, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches. In a steady training step, nothing has to be noted about them."""
        loops = self._loops
        generators = loops.generators
        visit = current.visit
        batch = next(batches, END)
        generators.after_first_batch(visit, loops.is_inside_step(current))
        while batch is not END:
            yield batch
            if not current.trained or loops.last_read is not visit or generators.is_watching:
                self._before_batch(current)
                current.separate()  # another pass may have ended meanwhile
            if current.trained and (self._loading_draws or self._watched_batches < _WATCHED_BATCHES):
                batch = self._load_watched(batches)
            else:
                batch = next(batches, END)

    def _before_batch(self, current: Pass) -> None:
        self._loops.note_read(self, current)
        if current.loads != self._loads:  # it had trained before a load, and goes its own way
            return
        if current in self._unused:
            self._unused.remove(current)
        self._unused = [*self._unused[-_LATE_UPDATES:], current]
        if not self._use.trains:
            self._choose_main(current)

    def _choose_main(self, current: Pass) -> None:
        """Without updates, the main loop is the latest pass, unless that runs inside another."""
        main = self._main
        if main is not None and main is not current and not main.visit.ran_out:
            if current.handed:
                self._nests |= current.number < main.number and current.grad_enabled == main.grad_enabled
            is_inner = self._nests and not current.handed
            if is_inner or (main.grad_enabled and not current.grad_enabled):
                return
        self._main = current
        if current.is_resumed and current.handed:
            self._loaded = None

    def _load_watched(self, batches: Iterator[Any]) -> Any:
        """A batch comes again if a save precedes its update, and must then be augmented alike."""
        generators = self._loops.generators
        before = random_state(generators.device)
        batch = next(batches, END)
        if not self._loading_draws:
            self._watched_batches += 1
            self._loading_draws = bool(changed_generators(before, random_state(generators.device)))
        if self._loading_draws and batch is not END and generators.before_loading is None:
            generators.before_loading = before
        return batch

    def is_empty_peek(self, current: Pass) -> bool:
        """Whether this is a peek at a saved epoch that has no batch left. It gets a new pass's first one instead."""
        return current.is_resumed and current.visit.is_repeat and not current.handed

    def end(self, current: Pass) -> None:
        """The pass has run to its end."""
        if current.loads != self._loads:
            self.epoch += 1
            return
        if current.is_resumed and not (current.handed and self._use.trains):
            self._go_on_with(current)
            self._loops.generators.keep_draws()
        elif current.handed and not current.trained:
            self._end_untrained(current)
        if current.passed_over and current.grad_enabled and self._training is not None and not self._use.mixes_passes:
            self._note_wrong_choice(current)
        if self._loaded is None:
            self.epoch += 1
        current.is_over = True
        self._loops.end(current, trains=current is self._training or current.is_resumed)

    def _end_untrained(self, current: Pass) -> None:
        if not current.grad_enabled:
            return
        if current.early_index is not None and not self._has_trained:
            self._early[current.early_index] = True
        if self._epochs is not None:
            self._epochs.note_idle()
        if self._loaded is None or current.visit.is_repeat:
            return
        self._idle_ends += 1
        if self._idle_ends > 1:  # this script does not train
            self._loaded = None
            self._use.is_resuming = False
        elif current.is_resumed:
            self._job.say_once(
                "a pass that the saved run had not made saw only the rest of the saved epoch. Begin it under "
                "`torch.no_grad()`, or before the load, and it sees all the data."
            )

    def end_beside(self, ended: Pass) -> None:
        """`zip` drops its other iterators when one of them ends. Their epoch is over as well."""
        for current in self._unused:
            is_zipped = current.opened_at == ended.opened_at and current is not ended
            if is_zipped and (current is self._main or current.is_resumed):
                self._end_zipped(current, ended)
        newest = self._newest
        if newest is not None and newest.is_resumed and newest.opened_at == ended.opened_at and newest is not ended:
            self._end_zipped(newest, ended)

    def _end_zipped(self, current: Pass, ended: Pass) -> None:
        # `zip` reads its iterators in the order in which it has opened them.
        is_read_first = current.first_read_at is not None and current.first_read_at < (ended.first_read_at or 0)
        if is_read_first == (current.serial < ended.serial):
            current.is_over = True
            if self._loaded is not None:
                self._go_on_with(current)

    # Updates

    def has_waiting_batch(self, beside: Pass) -> bool:
        """Whether a pass other than `beside` has handed out a batch on which the script may be about to train."""
        if beside.grad_enabled and beside.visit.loader is self._use:
            return False
        if not (self._use.trains or self._loops.generators.expects_updates):
            return False
        return any(
            current.grad_enabled and current.is_waiting and not current.visit.is_undone for current in self._unused
        )

    def offer(self) -> Pass | None:
        """Called at an update. Of the passes with new batches, the one that the update is most likely to use."""
        fresh = [current for current in self._unused if current.handed > current.seen]
        if len(fresh) == 1 and fresh[0] is self._training:  # a steady step
            self._unused = fresh
            return fresh[0]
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
        return current is self._training or current.handed < current.window.stop

    def _choose(self, rivals: list[Pass]) -> Pass:
        chosen = rivals[-1]
        if len(rivals) == 1 or not chosen.grad_enabled:
            return chosen
        older = [current for current in rivals if current.seen]
        if len(older) > 1:
            self._use.mixes_passes = True
            self._refuse(_TWO_PASSES, even_unsaved=older[0].visit.is_undone and older[0].handed == older[1].handed)
        if older and older[0].passed_over:
            return older[0]
        return rivals[-2] if self._nests and not chosen.seen else chosen

    def train_on(self, current: Pass) -> None:
        """An update uses this pass's new batches."""
        new_batches = current.handed - current.seen
        if current is not self._training:
            self._switch_to(current, new_batches)
        elif not self._is_checked_for_read_ahead:
            self._check_read_ahead(current, new_batches)
        current.trained = current.seen = current.handed
        current.is_over = current.visit.ran_out

    def _switch_to(self, current: Pass, new_batches: int) -> None:
        previous = self._training
        if current.replaces_rest:
            raise MisconfigurationException(
                f"On rank {self._job.cluster.global_rank}, a pass trains from the start of its epoch instead of the "
                "saved position. Before its first update, the saved run had made other passes over this loader with "
                "gradients on, so a resumed run must too. Make them again, or begin the run anew with them under "
                "`torch.no_grad()`."
            )
        if current.passed_over:
            self._note_wrong_choice(current)
        elif previous is not None:
            cut = None if previous.is_over else previous.steps_before + previous.handed
            is_unpinned = not self._reader.order.script_epoch
            if cut is not None and cut != self._cut and is_unpinned and self._saved_at == (previous, previous.handed):
                self._job.say_once(
                    "the last checkpoint goes on with the epoch that this run has just left. To begin a new one "
                    "there, call `set_epoch(epoch)` on `loader.sampler`, or on the stream, before each epoch."
                )
            self._cut = cut
            is_sampled = previous.handed == 1 and not previous.is_over  # each step takes `next(iter(loader))`
            self._use.mixes_passes = is_sampled or self._nests
        current.first_batches = new_batches
        current.was_read_whole = current.visit.ran_out and not current.trained and new_batches > 1
        self._use.trains = True
        self._go_on_with(current)
        self._check_cycle()
        if current.was_read_whole and current.late_updates:
            self._refuse(_REPLAYS)

    def _go_on_with(self, current: Pass) -> None:
        """This pass takes the place of any loaded position."""
        self._loaded = None
        self._use.is_resuming = False
        self._main = current
        if not self._use.trains:
            return
        self._training = current
        self._next_training = current.number + 1
        if isinstance(self._reader, IndexedReader):
            self._reader.note_training(current)
        self._loops.generators.protect(self._use)
        if current.early_index is not None:
            del self._early[current.early_index :]
        self._has_trained = True
        if self._epochs is not None and current.key is not None:
            self._epochs.note_trained(current.key)

    def _note_wrong_choice(self, current: Pass) -> None:
        """The last update was taken to use a pass that had begun inside this one, but this one goes on."""
        was_saved = self._saved_at is not None and self._saved_at[0] is self._training
        current.passed_over = False
        self._nests = self._use.mixes_passes = True
        self._cut = None
        self._training = current
        if was_saved:
            self._refuse(_TWO_PASSES)

    def forget_training(self) -> None:
        """The one update that was taken to use this loader had only followed a peek at it."""
        self._training = self._next_training = None
        self._use.trains = False

    def note_late_update(self) -> None:
        """An update has found no new batch, and no loader has been read since this one."""
        current = self._training
        if current is None or not current.visit.ran_out:
            return
        current.late_updates += 1
        if current.was_read_whole or (
            current.is_resumed and current.late_updates >= max(_LATE_UPDATES, current.handed)
        ):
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
        """`itertools.cycle` would show in the counts only after an epoch, so we look who holds the iterator."""
        if self._is_saved and self._training is not None and not self._is_checked_for_cycle:
            self._is_checked_for_cycle = True
            iterator = self._training.iterator()
            if iterator is not None and any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator)):
                self._refuse(_REPLAYS)

    def _refuse(self, problem: str, even_unsaved: bool = False) -> None:
        self._problem = problem
        if self._is_saved or self._loads or even_unsaved:
            raise MisconfigurationException(
                f"On rank {self._job.cluster.global_rank}, a loader could not be resumed exactly: {problem}."
            )

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        self._is_saved = True
        self._check_cycle()
        training = self._training
        if training is not None and training.late_updates >= max(_LATE_UPDATES, training.handed):
            self._refuse(_REPLAYS)
        if self._problem is not None:
            self._refuse(self._problem)
        if self._loaded is not None and (self._use.trains or self._main is None):
            return self._loaded | {"epoch": self.epoch}
        self._saved_at = None if training is None else (training, training.handed)
        with self._loops.generators.own_as_trained():
            return self._state(self._saved_loop())

    def _saved_loop(self) -> Pass | None:
        """The pass that a resume goes on with. None if it begins a new one."""
        if self._use.trains:
            current = self._training
        else:
            current = self._main
            if current is not None and current.grad_enabled and self._loops.generators.has_optimizer:
                return None  # its first update has yet to come
        if current is None:
            return None
        is_cut = self._reader.order.pinned is None and current.steps_before + current.handed == self._cut
        return None if current.is_over or is_cut else current

    def _state(self, current: Pass | None) -> dict[str, Any]:
        position = None
        steps = 0
        passes = self._passes if self._next_training is None else self._next_training
        if current is not None:
            if current.handed in current.window and current.handed != current.window.start:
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
                "early": self._early.copy() if self._use.trains else self._peeks_before_main(),
                "steps": steps,
                "cut": self._cut,
                "script_epoch": self._reader.order.script_epoch,
                "nests": self._nests,
            },
        }
        if self._epochs is not None:
            state["epochs"] = self._epochs.state_dict()
        return state

    def _peeks_before_main(self) -> list[bool]:
        earlier = self._early[: 0 if self._main is None else self._main.early_index or 0]
        return list(itertools.takewhile(lambda ran_out: not ran_out, earlier))

    def _between_passes(self) -> dict[str, Any]:
        """The next epoch may have begun since the last update. It then begins again."""
        newest = self._newest
        if self._before_newest is not None and newest is not None and newest.updates_at_open == self._loops.updates:
            return self._before_newest
        return self._reader.between_passes()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = state["position"]
        if position is not None and "exhausted" not in position:
            self._reader.check_resumable(position)
        self._apply(state)
        self.epoch = state["epoch"]
        loop = _loop(state)
        use = self._use
        use.trains = use.is_resuming = bool(loop["trained"])
        use.mixes_passes = loop["nests"] or loop["cut"] == 1
        use.generators = list(self._reader.order.own_generators().values())
        self._next_training = state["passes"] if use.trains else None
        self._cut = loop["cut"]
        self._nests = loop["nests"]
        self._training = self._main = self._before_newest = self._saved_at = None
        self._unused = []
        self._loaded = state
        self._is_disturbed = False
        self._idle_ends = 0
        self._loads += 1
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
        if state is None:
            return None
        loop = _loop(state)
        job_trains = self._loops.resumes_training or self._loops.updates > self._updates_at_load
        if loop["trained"] is False and job_trains:  # a validation starts over
            self._loaded = None
            return None
        if loop["grad_enabled"] and not torch.is_grad_enabled():
            return None
        newest = self._newest
        is_inside = newest is not None and newest.loads == self._loads and newest.is_waiting
        if loop["nests"] and newest is not None and is_inside and not newest.visit.is_repeat:
            return None
        saved_epoch = loop["script_epoch"]
        if (
            state["position"] is not None
            and saved_epoch is not None
            and saved_epoch < (self._reader.order.script_epoch or 0)
        ):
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
    }
    return defaults | loop
