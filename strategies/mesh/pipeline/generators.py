"""The random generators in a pipeline.

All stages begin a batch in one state, so that what `step` draws before the model, such as noise that is also the
target, is the same on all. But a batch cannot go on from where the one before it ends, since that is still on its way.
"""

import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lite.seed import random_state, set_random_state

from ..generators import States, set_torch_states, torch_states


def all_states(device: torch.device) -> States:
    return random_state() | torch_states(device)


def set_all_states(states: States, device: torch.device) -> None:
    set_random_state({"python": states["python"], "numpy": states["numpy"]})
    set_torch_states(states, device)


class WindowGenerators:
    """The generators during one window. Afterwards, those that nothing drew from are where they were.

    Args:
        start: The first stage's states at the window's first batch, which that batch uses as they are.
        device: The job's device.
    """

    def __init__(self, start: States, device: torch.device) -> None:
        self._start = start
        self._device = device
        self._seeds = {name: zlib.crc32(_as_bytes(state)) for name, state in start.items()}
        self._end = start
        #: The generators that later batches have drawn from.
        self._used: set[str] = set()

    def seed_for(self, position: int) -> None:
        """Give one of the later batches numbers of its own."""
        seeds = {name: zlib.crc32(str(position).encode(), seed) for name, seed in self._seeds.items()}
        torch.default_generator.manual_seed(seeds["torch"])
        random.seed(seeds["python"])
        np.random.seed(seeds["numpy"])
        if "cuda" in seeds:
            torch.cuda.default_generators[self._device.index].manual_seed(seeds["cuda"])

    def note_batch(self, seeded: States | None) -> None:
        """Called on the last stage after a batch. `seeded` has the states that `seed_for` gave it, if any."""
        states = all_states(self._device)
        if seeded is None:
            self._end = states
        else:
            self._used.update(name for name, state in states.items() if state != seeded[name])

    def outcome(self) -> tuple[States, set[str]]:
        """What the last stage tells the others, for `finish`."""
        changed = {name: state for name, state in self._end.items() if state != self._start[name]}
        return changed, self._used - changed.keys()

    def finish(self, changed: States, to_advance: set[str]) -> None:
        """Leave all stages in one state, from which the next window gets other seeds."""
        set_all_states(self._start | changed, self._device)
        draws: dict[str, Callable[[], object]] = {
            "torch": lambda: torch.rand((), device="cpu"),
            "cuda": lambda: torch.rand((), device=self._device),
            "python": random.random,
            "numpy": np.random.random,
        }
        for name in sorted(to_advance):
            draws[name]()


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(map(_as_bytes, state.values()))
    if isinstance(state, tuple):
        return b"".join(map(_as_bytes, state))
    return state if isinstance(state, bytes) else repr(state).encode()
