"""For `reproducible=True`: the numbers that stand for a loader's passes, steps and samples."""

import hashlib
import os
import random
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from lite.data.rounds import Place

_KEY_BITS = 63


def mixed(*parts: object) -> int:
    """One key that depends on all of the parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - _KEY_BITS)


def sample_keys(pass_key: int, place: Place, count: int) -> list[int]:
    """A key for each of a batch's samples, from its position in the pass. The constants are SplitMix64's."""
    positions = place.positions(count).astype(np.uint64)
    words = positions * np.uint64(0x9E3779B97F4A7C15) + np.uint64(pass_key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    keys: list[int] = ((words ^ (words >> np.uint64(31))) >> np.uint64(64 - _KEY_BITS)).tolist()
    return keys


class ScriptSeed:
    """The seed that the script gave torch, which Lite replaces for every batch, and the loaders set up under it."""

    def __init__(self) -> None:
        self._seed: int | None = None
        #: torch's seed when Lite or a checkpoint had last set it.
        self._replacement: int | None = None
        self._loaders: Counter[bool] = Counter()

    def note_replaced(self) -> None:
        self._replacement = torch.initial_seed()

    def get(self) -> int:
        if torch.initial_seed() != self._replacement:
            if self._replacement is not None:  # the script starts afresh, as for the next trial of a sweep
                self._loaders.clear()
            self._seed = torch.initial_seed()
            self._replacement = None
        if self._seed is None:
            self._seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
        return self._seed

    def number_loader(self, on_all_ranks: bool) -> int:
        """Loaders that one rank may set up alone are counted apart, so that the ranks agree on the others."""
        self.get()
        self._loaders[on_all_ranks] += 1
        return self._loaders[on_all_ranks] if on_all_ranks else -self._loaders[on_all_ranks]

    def go_on_from(self, seed: int, number: int) -> None:
        """A loader has been restored. Those that are set up later follow it, as in the run that was saved."""
        self._seed = seed
        self._loaders[number > 0] = max(self._loaders[number > 0], abs(number))

    def next_key(self) -> int:
        """For batches that no loader stands behind. It follows from the key before it, which a checkpoint holds."""
        is_first = torch.initial_seed() != self._replacement
        return mixed(self.get() if is_first else random.getrandbits(_KEY_BITS))


class PassKey(NamedTuple):
    key: int
    #: The epoch that a sampler's `set_epoch` is told.
    epoch: int
    #: The script's own `set_epoch` at the time, and how many passes had trained under that.
    pinned: int | None
    trained: int


class Epochs:
    """Counts one loader's passes in such a way that peeks and evaluations do not change those that train."""

    def __init__(self, script_seed: ScriptSeed, on_all_ranks: bool) -> None:
        self._script_seed = script_seed
        self._number = script_seed.number_loader(on_all_ranks)
        #: Read at the first pass.
        self._seed: int | None = None
        self._pinned: int | None = None
        self._trained = 0
        #: The passes since the last one that trained: those with gradients on that are over, and those without.
        self._idle = 0
        self._evaluations = 0
        #: How many passes the latest one is zipped with.
        self._zipped = 0

    def next_key(self, pinned: int | None, may_train: bool, is_zipped: bool) -> PassKey:
        """The key of a pass that opens now. If it `may_train`, one pass with gradients on before it does not count."""
        if self._seed is None:
            self._seed = self._script_seed.get()
        if pinned != self._pinned:
            self._pinned = pinned
            self._restart(trained=0)
        with_gradients = torch.is_grad_enabled()
        self._zipped = self._zipped + 1 if is_zipped else 0
        if with_gradients:
            earlier = max(0, self._idle - may_train) + self._zipped
        else:
            earlier = self._evaluations
            self._evaluations += 1
        key = mixed(self._seed, self._number, pinned, self._trained, earlier, with_gradients)
        return PassKey(key, self._trained + earlier, pinned, self._trained)

    def note_trained(self, key: PassKey) -> None:
        if (key.pinned, key.trained) == (self._pinned, self._trained):
            self._restart(self._trained + 1)

    def note_idle(self) -> None:
        """A pass with gradients on is over, and has not trained."""
        self._idle += 1

    def _restart(self, trained: int) -> None:
        self._trained = trained
        self._idle = self._evaluations = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "seed": self._seed,
            "pinned": self._pinned,
            "trained": self._trained,
            "idle_passes": self._idle,
            "evaluations": self._evaluations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._number = state["number"]
        self._seed = state["seed"]
        self._pinned = state["pinned"]
        self._restart(state["trained"])
        self._idle = state.get("idle_passes", 0)
        self._evaluations = state.get("evaluations", 0)
        for _, with_gradients, opened, ended in state.get("idle", ()):  # older states count by the script's line
            self._idle += ended if with_gradients and not self._trained else 0
            self._evaluations += 0 if with_gradients else opened
        if self._seed is not None:
            self._script_seed.go_on_from(self._seed, self._number)
