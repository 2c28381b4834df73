"""Keeps passes that do not train, such as a validation, from moving the random numbers that training draws.

The generators are noted when a pass begins. If training then goes on without an update on that pass, they are put back.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch

from lite.data.shard_seeds import ShardSeeds
from lite.seed import (
    TORCH_GENERATORS,
    RandomState,
    changed_generators,
    freshly_seeded,
    generator_state,
    random_state,
    seeded_since,
    seedings,
    set_generator_state,
    set_random_state,
    torch_state,
)

#: Of a long run of passes without an update, the first is remembered, and this many of the last.
_REMEMBERED_VISITS = 8
#: Draws between an update and the next batch are looked for this often, within so many updates.
_WATCHED_GAPS = 2
_WATCHED_UPDATES = 256


@dataclass(eq=False)
class LoaderUse:
    """What the script has done with one loader."""

    #: Whether an update has used one of its batches, in this run or in the saved one.
    trains: bool = False
    #: How many of its passes have begun with gradients on.
    passes: int = 0
    #: Whether it was loaded, and no pass has gone on from that state yet.
    is_pending: bool = False
    #: Whether training takes its batches from several passes, so that an earlier one is no peek.
    mixes_passes: bool = False
    #: The generators that the loader and its samplers own.
    generators: list[Any] = field(default_factory=list)


#: Stands for the loaders of the passes that came just before a checkpoint.
_SAVED_RUNS = LoaderUse()


@dataclass(eq=False)
class Visit:
    """One pass, as far as the generators are concerned."""

    loader: LoaderUse
    grad_enabled: bool
    #: Whether the saved run made this pass before its first update.
    is_repeat: bool = False
    #: The global generators, and the loader's own, at its start.
    before: RandomState = field(default_factory=dict)
    own: list[tuple[Any, Any]] = field(default_factory=list)
    #: `ShardSeeds.common` at its start.
    common: RandomState | None = None
    #: The global generators after its first batch, and after its last once it has run to its end.
    seen: RandomState | None = None
    ran_out: bool = False
    #: Whether anything was drawn between those two moments.
    drew: bool = False
    is_undone: bool = False
    seedings: int = field(default_factory=lambda: len(seedings))


class TrainingGenerators:
    """One per LightningLite."""

    def __init__(self) -> None:
        self.shards = ShardSeeds()
        #: With `reproducible=True` every batch is seeded anew, so that little needs to be put back.
        self.is_keyed = False
        #: Whether an optimizer is set up, and whether there has been an update, in this run or in the saved one.
        self.has_optimizer = False
        self.has_trained = False
        #: Whether the next batch has to be announced even if its pass trains.
        self.is_watching = False
        #: The generators before the first batch since the last update was loaded, where loading draws from them.
        self.before_loading: RandomState | None = None
        #: The passes since the last update.
        self._visits: list[Visit] = []
        self._training_generators: dict[int, Any] = {}
        #: The global generators that training draws from, and their state at some point of its current pass.
        self._used = set(TORCH_GENERATORS)
        self._reference: RandomState | None = None
        #: Those that the loop draws from between an update and the next batch. None until that has been seen.
        self._drawn_between: set[str] | None = None
        self._at_update: RandomState | None = None
        self._gaps_seen = 0
        self._updates = 0
        #: Where the generators were put back to the last time.
        self._last_restored: RandomState = {}
        self._restored: RandomState | None = None
        #: Where the last validation inside this step has left them. The next one goes on from there.
        self._in_step: RandomState = {}
        self._has_undone_peek = False
        #: From a load until the next update: the checkpoint's generators, and the loader that went on from them.
        self._loaded: dict[str, Any] | None = None
        self._resumed: LoaderUse | None = None
        self.is_resuming = False

    @property
    def device(self) -> torch.device | None:
        return self.shards.device

    @property
    def expects_updates(self) -> bool:
        return self.has_optimizer or self.has_trained

    def start_afresh(self) -> None:
        """Forget how the script has trained so far."""
        self.keep_draws()
        self.has_trained = False
        self._used = set(TORCH_GENERATORS)
        self._reference = self._drawn_between = None
        self._gaps_seen = self._updates = 0

    def protect(self, loader: LoaderUse) -> None:
        """This loader trains, so its own generators are training's too."""
        self._training_generators |= {id(generator): generator for generator in loader.generators}

    # Passes

    def open(self, loader: LoaderUse, is_repeat: bool) -> Visit:
        """Called at `iter`, before the loader draws anything."""
        visit = Visit(loader, torch.is_grad_enabled(), is_repeat)
        loader.passes += visit.grad_enabled
        self.shards.take_back()
        self._undo_others(visit, opens=True)
        self._remember(visit)
        if visit.grad_enabled and not self.has_trained:
            self.protect(loader)
        if self._in_step and (not visit.grad_enabled or (self.has_trained and not loader.trains)):
            self._set(self._in_step, self._in_step.keys() - freshly_seeded(visit.before).intersection(["torch"]))
        return visit

    def before_batch(self, visit: Visit, has_trained: bool, is_waiting: bool) -> None:
        """`is_waiting`: no update has followed the pass's last batch."""
        self.shards.take_back()
        if is_waiting and visit.grad_enabled:  # what the loop's body has drawn cannot be told from a pass inside it
            del self._visits[self._visits.index(visit) + 1 if visit in self._visits else 0 :]
        self._undo_others(visit, opens=False)
        if self._at_update is not None and has_trained and not self._visits:
            drawn = changed_generators(self._at_update, random_state(self.device))
            self._drawn_between = drawn | (self._drawn_between or set())
            self._gaps_seen += 1
        if has_trained:
            self._at_update = None
            self.is_watching = False
        if not (has_trained or visit in self._visits or (visit.grad_enabled and visit.loader.trains)):
            self._remember(visit)  # an iterator that the script keeps from one validation to the next

    def after_first_batch(self, visit: Visit, is_inside_step: bool) -> None:
        """`is_inside_step`: a batch of another pass is waiting for its update."""
        visit.seen = random_state(self.device)
        if visit.grad_enabled and not self.expects_updates:  # without updates, this is the script's main loop
            self._reference = visit.seen
        if is_inside_step and not (visit.grad_enabled or self._in_step or self.is_keyed):
            self._undo_at_once(visit)  # if the script leaves this pass, nothing tells us before the forward

    def end(self, visit: Visit, has_trained: bool, is_inside_step: bool) -> None:
        """The pass has run to its end."""
        now = random_state(self.device)
        visit.ran_out = True
        if has_trained:
            self._used = self._used_until(now)
            self._reference = None
            return
        visit.drew = bool(changed_generators(visit.seen or now, now))
        visit.seen = now
        if is_inside_step and visit in self._visits and self._undo_at_once(visit):
            self._visits.remove(visit)
            visit.is_undone = True

    def note_update(self) -> None:
        self._updates += 1
        self.has_trained = True
        self.before_loading = None
        if self._restored is not None:
            self._last_restored, self._restored = self._restored, None
        if self._visits or self._in_step or self.is_resuming:
            self._reference = self._visits[-1].seen if self._visits else self._reference
            self.keep_draws()
        if self._gaps_seen < _WATCHED_GAPS and self._updates < _WATCHED_UPDATES:
            self._at_update = random_state(self.device)
            self.is_watching = True

    def keep_draws(self) -> None:
        """Training has gone on, so what has been drawn so far stays drawn."""
        self._visits = []
        self._in_step = {}
        self._loaded = self._resumed = None
        self.is_resuming = self._has_undone_peek = False

    def _remember(self, visit: Visit) -> None:
        visit.before = random_state(self.device)
        visit.common = self.shards.common
        visit.own = [(generator, generator_state(generator)) for generator in visit.loader.generators]
        visit.is_undone = False
        visit.seedings = len(seedings)
        self._used = self._used_until(visit.before)
        self._reference = None
        self._visits.append(visit)
        del self._visits[1:-_REMEMBERED_VISITS]

    def _used_until(self, now: RandomState) -> set[str]:
        return self._used if self._reference is None else self._used | changed_generators(self._reference, now)

    # Putting the generators back

    def _undo_others(self, visit: Visit, opens: bool) -> None:
        """If this pass may be the one that trains, undo the passes before it that are known not to."""
        loader = visit.loader
        if self.is_keyed or not visit.grad_enabled:
            return
        others: list[Visit] = []
        while self._visits and self._visits[-1] is not visit and self._is_aside(self._visits[-1], visit, opens):
            others.insert(0, self._visits.pop())
        if not others:
            return
        for other in others:
            other.is_undone = True
            self._has_undone_peek |= other.loader is loader and other.grad_enabled
        self._set_own(others, loader.generators)
        if others[0].seedings == len(seedings):
            self._go_back(others[0], self._safe_to_restore(others[0].before, others[-1]))
        self._restored = others[0].before
        self._reference = None if opens else random_state(self.device)

    def _is_aside(self, other: Visit, visit: Visit, opens: bool) -> bool:
        """Whether `other` has no part in the update that may follow on `visit`."""
        loader = visit.loader
        is_untried = loader.passes == 1
        if not other.grad_enabled or (other.is_repeat and other.seen is not None):
            return True
        if other.loader is loader:
            if other.seen is None or loader.mixes_passes:  # they run side by side
                return False
            if not opens or (loader.trains and loader.is_pending):
                return loader.trains
            # Several peeks in a row, or rounds that draw, must not all get the same numbers.
            return self.expects_updates and not (self._has_undone_peek or other.drew)
        if other.loader is _SAVED_RUNS:
            return loader.trains or (is_untried and not other.ran_out)
        if other.seen is None or (other.loader.trains and not other.ran_out):  # they run side by side
            return False
        if loader.trains:
            return True
        return is_untried and other.ran_out and self.expects_updates and (self.is_resuming or not self.has_trained)

    def _safe_to_restore(self, before: RandomState, last: Visit) -> set[str]:
        """The generators that can go back to `before` without undoing a seed or repeating the script's own draws."""
        now = random_state(self.device)
        names = set(self._used)
        if not self.has_trained and last.seen is not None:
            names |= changed_generators(before, now if self.has_optimizer and not last.ran_out else last.seen)
        names -= seeded_since(before, now)
        if not self.has_trained:
            return names
        # A script may seed its validation, and put the generators back by itself afterwards.
        if not last.ran_out or last.seen is None:
            return names - freshly_seeded(before)
        as_last_time = self._last_restored.keys() - changed_generators(self._last_restored, before)
        return names - (changed_generators(last.seen, now) & (freshly_seeded(before) | as_last_time))

    def _undo_at_once(self, visit: Visit) -> bool:
        if not self.is_keyed and "torch" in freshly_seeded(visit.before):  # the script has chosen these numbers
            return False
        now = random_state(self.device)
        drawn = changed_generators(visit.before, now)
        if not self.is_keyed:
            self._in_step |= {name: now[name] for name in drawn}
        self._go_back(visit, drawn | {"torch"})
        self._set_own([visit])
        return True

    def _go_back(self, visit: Visit, names: set[str]) -> None:
        self._set(visit.before, names)
        if "torch" in names:
            self.shards.restore(visit.common)

    def _set(self, state: RandomState, names: set[str]) -> None:
        set_random_state({name: state[name] for name in names & state.keys()}, self.device)

    def _set_own(self, visits: list[Visit], also: Iterable[Any] = ()) -> None:
        wanted = self._training_generators.keys() | map(id, also)
        for visit in reversed(visits):
            for generator, state in visit.own:
                if id(generator) in wanted:
                    set_generator_state(generator, state)

    # Checkpoints

    def _undecided(self) -> list[Visit]:
        """The latest passes, whose draws may yet be undone."""
        if self.expects_updates:
            return [] if self.is_keyed else self._visits
        latest = list(takewhile(lambda visit: not visit.grad_enabled, reversed(self._visits)))[::-1]
        is_inside_loop = len(latest) < len(self._visits) and not self._visits[-len(latest) - 1].ran_out
        return [] if is_inside_loop else latest

    def common_as_trained(self) -> RandomState | None:
        """For a save: `ShardSeeds.common` as the last update left it."""
        visits = self._undecided()
        return visits[0].common if visits and self.has_trained else self.shards.common

    @contextmanager
    def own_as_trained(self) -> Iterator[None]:
        """For a save: inside, training loaders' own generators are as the last update left them."""
        present = [(generator, generator_state(generator)) for visit in self._visits for generator, _ in visit.own]
        try:
            self._set_own(self._undecided())
            yield
        finally:
            for generator, state in present:
                set_generator_state(generator, state)

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        """The global generators, and under "training" what it takes to put them back after a resume."""
        self.shards.device = device
        if self._loaded is not None and self.has_trained:
            return self._loaded
        replaced = self.shards.replaced_state()
        now = random_state(self.device) | replaced
        training: dict[str, Any] = {
            "has_trained": self.has_trained,
            "used": sorted(self._used_until(now)),
            "drawn_between": None if self._drawn_between is None else sorted(self._drawn_between),
            "before_loading": self.before_loading,
            "common": self.shards.common,
            "is_replaced": bool(replaced),
        }
        if visits := self._undecided():
            last = visits[-1]
            training["passes"] = {"grad_enabled": last.grad_enabled, "ran_out": last.ran_out, "seen": last.seen}
            training["passes"] |= {"before": visits[0].before, "common": visits[0].common}
            training["last_restored"] = self._last_restored
        return now | {"training": training}

    def note_load(self) -> None:
        """A loader has been given a state. The passes so far have nothing to do with it."""
        self._visits = []
        self._in_step = {}
        self._reference = self._at_update = self._loaded = self._resumed = self.before_loading = None
        self.is_resuming = True

    def note_restored(self, training: dict[str, Any] | None) -> None:
        """The global generators have been set to a checkpoint's. Older checkpoints have no `training`."""
        self.note_load()
        if training is None:
            training = {"has_trained": self.has_trained, "used": sorted(random_state()), "drawn_between": []}
        self._loaded = random_state(self.device) | {"training": training}
        self.has_trained = training["has_trained"]
        self._used = set(training["used"]).union(TORCH_GENERATORS)
        self._drawn_between = None if training["drawn_between"] is None else set(training["drawn_between"])
        self._last_restored = training.get("last_restored", {})
        if "passes" in training:
            self._visits = [Visit(_SAVED_RUNS, **training["passes"])]
        self.shards.restore(training.get("common"))
        if training.get("is_replaced"):
            self.shards.replace(torch_state(self.device))

    def resume(self, visit: Visit, in_mid_epoch: bool) -> None:
        """A pass goes on from a loaded position. In mid-epoch, the saved run drew nothing that the script just has."""
        if visit.is_repeat or self._loaded is None or self._resumed not in (None, visit.loader):
            return
        self._resumed = visit.loader
        if not in_mid_epoch:
            return
        training = self._loaded["training"]
        now = random_state(self.device)
        state = training.get("before_loading")
        names = set(now)
        if state is None:
            state = self._loaded.copy()
            if "passes" in training:
                before = training["passes"]["before"]
                state |= {name: before[name] for name in self._used & before.keys()}
            # Noise that the loop draws before it takes a batch belongs to the coming step.
            names -= (names if self._drawn_between is None else self._drawn_between) - seeded_since(state, now)
        self._set(state, names)


def for_another_rank(training: dict[str, Any], separate: list[str]) -> dict[str, Any]:
    """Rank 0's entry, for a new rank that has streams of its own in the generators named in `separate`."""
    if not separate:
        return training
    return {name: training[name] for name in ("has_trained", "used", "drawn_between")}
