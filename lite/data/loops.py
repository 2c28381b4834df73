"""What all of a job's loaders share: which of them an update trains on, and who is told about their batches."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet, ref

import torch

from lite.data.generators import LoaderUse, TrainingGenerators, Visit
from lite.data.keys import ScriptSeed
from lite.data.listeners import BatchIdentity, BatchListener
from lite.data.passes import Pass
from lite.data.progress import Progress
from lite.data.uneven import BatchTracker


class OpenLoops:
    """One per LightningLite. Loaders report their passes here, and training its updates."""

    def __init__(self) -> None:
        #: The passes whose iterators the script holds.
        self.passes: list[Pass] = []
        #: The number of backward passes and optimizer steps so far.
        self.updates = 0
        #: Ticks when the script turns to another pass for a batch. `last_read` is that pass.
        self.clock = 0
        self.serials = itertools.count()
        self.last_read: Visit | None = None
        #: Whether a loader that trains has been loaded, and no update has used a batch since.
        self.resumes_training = False
        self.generators = TrainingGenerators()
        self.tracker = BatchTracker()
        self.script_seed = ScriptSeed()
        #: Told about each batch. With none, which is the usual case, no batch's identity is worked out.
        self.listeners: list[BatchListener] = []
        #: The batch that each open pass has last told the listeners about.
        self.announced: dict[Pass, BatchIdentity] = {}
        #: The loaders that have begun a pass. The one that was read last comes last.
        self._loaders: list[ref[Progress]] = []
        #: The loaders that the last update has used for the first time, beside another.
        self._on_trial: WeakSet[Progress] = WeakSet()
        self._has_pass_with_gradients = False
        #: The one pass that the updates have been using, until the script does anything else with a loader.
        self._steady: Pass | None = None
        #: While `accumulate` reads ahead through an iterable, what has to wait until its last window is done.
        self.postponed: list[Callable[[], None]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenLoops, ()

    def _alive(self) -> list[Progress]:
        return [loader for reference in self._loaders if (loader := reference()) is not None]

    # Passes

    def open(self, loader: Progress, is_repeat: bool) -> Visit:
        self._has_pass_with_gradients |= torch.is_grad_enabled()
        self.last_read = self._steady = None
        self._put_last(loader)
        return self.generators.open(loader.use, is_repeat)

    def note_read(self, loader: Progress, current: Pass) -> None:
        """The script asks a pass for a batch."""
        self._steady = None
        loader.note_read(current)
        if self.last_read is not current.visit:
            self.clock += 1
            self.last_read = current.visit
            self._put_last(loader)
        self.generators.before_batch(current.visit, current.trained > 0, current.handed > current.seen)

    def _put_last(self, loader: Progress) -> None:
        self._loaders = [*(ref(other) for other in self._alive() if other is not loader), ref(loader)]

    def is_inside_step(self, current: Pass) -> bool:
        """Whether this pass runs between another one's batch and the update on that batch."""
        return any(loader.has_waiting_batch(current) for loader in self._alive())

    def is_beside_a_loop(self, current: Pass) -> bool:
        """Whether the script holds a later pass, or one that may be training."""
        return any(
            other.serial > current.serial or (other.grad_enabled and not (other.is_over or other.visit.is_undone))
            for other in self.passes.copy()
        )

    def end(self, current: Pass, trains: bool) -> None:
        """A pass has run to its end."""
        is_inside_step = not trains and self.is_inside_step(current)
        self.generators.end(current.visit, current.trained > 0, is_inside_step)
        if current.key is not None:
            self.script_seed.note_replaced()
        for loader in self._alive():
            loader.end_beside(current)

    def after_last_batch(self, action: Callable[[], None]) -> None:
        """Do this now, unless `accumulate` still has a window of the pass's batches to hand out."""
        if self.postponed is None:
            action()
        else:
            self.postponed.append(action)

    def catch_up(self) -> None:
        """A loader has begun again, so the pass before has ended for the script too."""
        while self.postponed:
            self.postponed.pop(0)()

    def close(self, current: Pass, ran_out: bool) -> None:
        """The script has let go of a pass's iterator."""
        self.passes.remove(current)
        self._steady = None
        self.tracker.close(current)
        current.close(ran_out)
        self.announce_end(current, ran_out)

    # Updates

    def note_optimizer(self) -> None:
        """The script has set up an optimizer. Unless it has just loaded, it is about to train afresh, as in a sweep."""
        if not self.generators.is_resuming:
            self.generators.start_afresh()
            self._steady = None
        self.generators.has_optimizer = True

    def note_update(self) -> None:
        """The script trains, on the batches that were handed out since it last did."""
        self.updates += 1
        steady = self._steady
        if steady is not None:
            steady.trained = steady.seen = steady.handed
            self.generators.before_loading = None
            return
        loaders = self._alive()
        offers = [(loader, current) for loader in loaders if (current := loader.offer()) is not None]
        if len(offers) == 1 and offers[0][1].trained and not self._on_trial:
            loader, steady = offers[0]
            loader.train_on(steady)
        elif offers:
            self._train_on(offers)
        elif loaders and self.last_read is not None:
            loaders[-1].note_late_update()
        self.generators.note_update()
        if steady is not None and steady.in_loop and self.last_read is steady.visit and not self.generators.is_watching:
            self._steady = steady

    def _train_on(self, offers: list[tuple[Progress, Pass]]) -> None:
        # A pass that was over before its first update is a validation, unless updates go on with nothing else to use.
        is_alone = not any(_is_underway(current) for _, current in offers)
        used = {}
        for loader, current in offers:
            if not current.grad_enabled:
                trains = not (self._has_pass_with_gradients or current.visit.ran_out)
            else:
                trains = _is_underway(current) or loader.use.trains
                if is_alone and not trains:
                    current.late_updates += 1
                    if current.late_updates == 1:
                        continue
                    trains = True
            if trains:
                used[loader] = current
            else:
                current.seen = current.handed
        if not used:
            return
        for loader in self._on_trial - used.keys():
            loader.forget_training()
        self._on_trial = WeakSet(loader for loader in list(used)[:-1] if not loader.use.trains)
        self.resumes_training = False
        for loader, current in used.items():
            loader.train_on(current)

    # Listeners

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Surrounds a loader's own work."""
        with ExitStack() as stack:
            for listener in self.listeners.copy():
                stack.enter_context(listener.fetching())
            yield

    def announce(self, current: Pass, batch: BatchIdentity) -> None:
        self.announced[current] = batch
        if current.key is not None:
            self.script_seed.get()  # before a listener replaces it
        for listener in self.listeners.copy():
            listener.begin_batch(current, batch)
        self.script_seed.note_replaced()

    def announce_end(self, current: Pass, ran_out: bool) -> None:
        self.announced.pop(current, None)
        key = current.key.key if ran_out and current.key is not None else None
        for listener in self.listeners.copy():
            listener.end_pass(current, key)
        if key is not None:
            self.script_seed.note_replaced()

    # Loads

    def note_load(self, use: LoaderUse) -> None:
        """A loader has been given a state. Its passes that have not trained begin again from there."""
        for current in self.passes:
            if current.visit.loader is use and not (current.trained or current.follows_load):
                current.outdated = True
                use.passes -= current.grad_enabled
        self.last_read = self._steady = None
        self.generators.note_load()
        if use.trains:
            self.resumes_training = self.generators.has_trained = True
            self.generators.protect(use)
            for loader in self._alive():
                loader.forget_waiting()

    def note_restored(self, training: dict[str, Any] | None, device: torch.device) -> None:
        """The global generators have been set to a checkpoint's."""
        self.generators.shards.device = device
        self.generators.note_restored(training)
        self.script_seed.note_replaced()


def _is_underway(current: Pass) -> bool:
    return current.grad_enabled and not current.visit.ran_out
