"""The loops over loaders that a script is in, which of them train, and its way from a load back to them."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from lite.data.history import History
from lite.data.keys import ScriptSeed
from lite.data.listeners import BatchIdentity, BatchListener
from lite.data.passes import Pass
from lite.data.sites import Site
from lite.data.uneven import BatchTracker
from lite.seed import newly_seeded, random_state, set_random_state


class Rewindable(Protocol):
    def rewind(self) -> None:
        """Go back to the loaded state."""


@dataclass
class _Open:
    """What is known about a pass while the script holds its iterator."""

    history: History
    #: How many batches it had handed out at the last update.
    seen: int = 0
    #: The last update that found new batches of it, and how many those were.
    update: int = 0
    new_batches: int = 0
    #: How many it had handed out when the data of another training loop ran out.
    outlived_at: int | None = None


@dataclass(frozen=True)
class Save:
    """The moment at which a checkpoint was taken of a loader that trains."""

    site: Site
    setup_site: Site
    #: The pass that was saved, how many batches it had handed out, and whether the script was in its loop.
    training: Pass
    handed: int
    was_in_loop: bool

    def skips(self, site: Site) -> bool:
        """Whether a pass that begins now is in the rest of the step or epoch, to which a resume does not come back."""
        has_moved_on = self.training.handed != self.handed or self.training.in_loop != self.was_in_loop
        in_same_loop = self.site.loops(self.setup_site) & site.loops(self.setup_site)
        return self.site.comes_before(site) and bool(in_same_loop) and not has_moved_on


class Prologue:
    """What a script does between a load and its training loop, such as a peek or a first validation.

    The run that was saved did this once, before it trained. A resumed run does it again, so its draws are taken back.
    """

    def __init__(self, device: torch.device | None) -> None:
        self.load_site = Site.here()
        self.device = device
        #: The global generators as they were loaded, if they were.
        self.random = None if device is None else random_state(device)
        #: Where the last pass since the load began.
        self.last_site: Site | None = None

    def is_behind(self, site: Site) -> bool:
        """Whether a pass has run that the script will not come back to. One in a loop with `site` belongs to both."""
        if self.last_site is None:
            return False
        return not self.last_site.loops(self.load_site) & site.loops(self.load_site)

    def rewind_all(self) -> None:
        if self.random is not None:
            set_random_state(self.random, self.device)

    def rewind_passes(self) -> None:
        """Take back the draws since the load, but leave alone what the script has seeded."""
        if self.random is not None:
            seeded = newly_seeded(self.random)
            set_random_state(self.random | seeded, None if "torch" in seeded else self.device)


class OpenLoops:
    """One per LightningLite. Loaders enter their passes here, and training says when it uses a batch."""

    def __init__(self) -> None:
        self.passes: dict[Pass, _Open] = {}
        #: The number of backward passes and optimizer steps so far.
        self.updates = 0
        #: From a load until training goes on.
        self.prologue: Prologue | None = None
        #: The loaders that have been given a state.
        self.loaded: weakref.WeakSet[Rewindable] = weakref.WeakSet()
        #: Told about each batch. With none, which is the usual case, no batch's identity is worked out.
        self.listeners: list[BatchListener] = []
        #: The batch that each open pass has last told the listeners about.
        self.announced: dict[Pass, BatchIdentity] = {}
        self.script_seed = ScriptSeed()
        #: Checksums of the global generators that a loader in this process last loaded samples with, if it did.
        self.loading_draws: tuple[int | None, ...] | None = None
        #: Where a training loop was last saved, until training goes on.
        self.last_save: Save | None = None
        self.tracker = BatchTracker()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenLoops, ()

    # Passes

    def enter(self, current: Pass, history: History) -> None:
        self.passes[current] = _Open(history)

    def leave(self, current: Pass, ran_out: bool) -> None:
        entry = self.passes.pop(current)
        self.tracker.close(current)
        # `zip` drops its other iterators when one ends. Their epoch is over as well.
        current.close(ended=ran_out or entry.outlived_at == current.handed)
        if ran_out and entry.history.trains(current):
            for other, other_entry in self.passes.copy().items():
                other_entry.outlived_at = other.handed
        if self.prologue is not None:
            self.prologue.last_site = current.site
        self.announce_end(current, ran_out)

    def note_first_batch(self, current: Pass) -> None:
        if self.prologue is not None:
            self.prologue.last_site = current.site

    def note_update(self) -> None:
        """The script trains, on the batches that were handed out since it last did."""
        self.updates += 1
        self.last_save = None
        self.prologue = None
        for current, entry in self.passes.copy().items():  # a prefetching thread may open a pass meanwhile
            if current.handed == entry.seen:
                continue
            entry.update = self.updates
            entry.new_batches = current.handed - entry.seen
            if current.trained:
                if not current.first_updates:
                    current.first_updates = [current.trained, current.handed]
                current.trained = entry.seen = current.handed
            else:
                self._choose_training_pass(entry.history)

    def _choose_training_pass(self, history: History) -> None:
        """Of one loader's passes with new batches, one trains. The others are peeks whose iterators were kept."""
        entries = {current: entry for current, entry in self.passes.copy().items() if entry.history is history}
        rivals = [current for current, entry in entries.items() if current.handed != entry.seen]
        if not rivals:
            return
        chosen = rivals[0]
        if len(rivals) > 1:
            chosen = max(rivals, key=lambda rival: (rival.trained > 0, rival.site.is_for_statement, rival.number))
        for rival in rivals:
            entries[rival].seen = rival.handed
        chosen.trained = chosen.handed
        history.note_training(chosen)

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

    # Resuming

    def after_load(self, device: torch.device | None = None) -> None:
        """A loader's state has been loaded; with `device`, the global generators have."""
        self.prologue = Prologue(device)
        if device is not None:
            self.script_seed.note_replaced()

    def end_prologue(self) -> None:
        self.prologue = None

    def before_new_pass(self, site: Site, is_saved_loop: bool) -> None:
        """If the script enters its loop over epochs here, take back the passes that it made on the way."""
        prologue = self.prologue
        if prologue is None:
            return
        # An iterator that is still held may be the one that trains, and its draws have to stay.
        enters_loop = is_saved_loop or (not self._has_new_iterator() and bool(site.loops(prologue.load_site)))
        if enters_loop and prologue.is_behind(site):
            prologue.rewind_passes()
            self._rewind_loaders()
        if is_saved_loop:
            self.end_prologue()

    def before_resumed_batch(self, is_saved_loop: bool) -> None:
        """A pass goes on in mid-epoch, so the generators have to be where they were after its last step."""
        prologue = self.prologue
        if prologue is None:
            return
        site = Site.here()
        if site.is_for_statement and not self._is_inside_for():
            prologue.rewind_all()
            self._rewind_loaders()
        elif prologue.is_behind(site) and not self._is_inside_for():
            prologue.rewind_passes()
            self._rewind_loaders()
        if is_saved_loop:
            self.end_prologue()

    def _rewind_loaders(self) -> None:
        for loader in list(self.loaded):
            loader.rewind()

    def _has_new_iterator(self) -> bool:
        return any(not current.outdated and not entry.history.awaits(current) for current, entry in self.passes.items())

    def _is_inside_for(self) -> bool:
        return any(current.handed and current.site.is_for_statement for current in self.passes)
