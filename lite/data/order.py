"""Everything that decides the order in which a user's sampler yields, and how to put it back."""

import copy
import os
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lite.adapters.patches import temporarily
from lite.seed import borrowed_generators, generator_state, set_generator_state

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_REMAKE: dict[str, Any] = {"array": np.array, "tensor": torch.tensor, "plain": copy.deepcopy}
_TORCH_MODULES = ("torch.utils.data.sampler", "torch.utils.data.distributed")


class _SetEpoch:
    """Stands in for a sampler's `set_epoch`, to notice a script that drives the epochs itself.

    Samplers without one get it too, so that such a script also runs on one process. Users' pickles of their samplers
    name this class and its attributes, so those stay as they are.
    """

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        epoch = getattr(sampler, "epoch", None)
        was_called = self.native and isinstance(epoch, int) and epoch != 0
        #: The epoch that the script has set, if it has.
        self.pinned: int | None = epoch if was_called else None

    @property
    def native(self) -> bool:
        """Whether the sampler's class has a `set_epoch`."""
        return hasattr(type(self.sampler), "set_epoch")

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> None:
        self.pinned = int(epoch)
        self.apply(epoch, *args, **kwargs)

    def apply(self, epoch: int, *args: Any, **kwargs: Any) -> None:
        if self.native:
            type(self.sampler).set_epoch(self.sampler, epoch, *args, **kwargs)


class Order:
    """A loader's samplers, their generators and their epoch."""

    def __init__(self, loader: DataLoader[Any], source: Any) -> None:
        """`source` is the sampler or batch sampler that the loader draws from, or a stream."""
        self.source = source
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
        inner = getattr(source, "sampler", None)
        self._samplers = [source] if inner is None else [source, inner]
        # Not the loader itself: persistent workers refer to this, and in a cycle they would be slow to shut down.
        self._holders = [SimpleNamespace(generator=loader.generator), *self._samplers]
        self._switches: list[_SetEpoch] = []
        self._pinned: int | None = None
        #: With `reproducible=True`, the key of the pass that is being opened.
        self.key: int | None = None
        for sampler in self._samplers:
            if source is not loader.dataset and hasattr(sampler, "__dict__") and not isinstance(sampler, Tensor):
                switch = vars(sampler).setdefault("set_epoch", _SetEpoch(sampler))
                if isinstance(switch, _SetEpoch):
                    self._switches.append(switch)
        # Torch's own samplers keep no state beyond their generator.
        watched = [switch.sampler for switch in self._switches]
        self._custom = [sampler for sampler in watched if type(sampler).__module__ not in _TORCH_MODULES]
        self._initial = [_plain_attributes(sampler) for sampler in self._custom]

    @property
    def pinned(self) -> int | None:
        """The epoch that the script has set, if it has."""
        for switch in self._switches:
            if switch.pinned is not None:
                return switch.pinned
        return self._pinned

    @property
    def script_epoch(self) -> int | None:
        """The same, or that of a stream with a `set_epoch`, as far as its `epoch` attribute shows it."""
        epoch = (
            getattr(self.source, "epoch", None) if not self._switches and hasattr(self.source, "set_epoch") else None
        )
        return epoch if isinstance(epoch, int) else self.pinned

    def pin(self, epoch: int) -> None:
        """Act as if the script had called `set_epoch`."""
        self._pinned = epoch
        for switch in self._switches:
            switch(epoch)

    def advance(self, passes: int) -> None:
        """Tell samplers with a `set_epoch` of their own which pass begins, unless the script does."""
        if self.pinned is None:
            for switch in self._switches:
                switch.apply(passes)

    @property
    def _follows_epoch(self) -> bool:
        """Whether the script has set an epoch, and no sampler makes use of it by itself."""
        return self.pinned is not None and not any(switch.native for switch in self._switches)

    @property
    def needs_seeding(self) -> bool:
        """Whether the order must not depend on the state of any generator."""
        return self.key is not None or self._follows_epoch

    @contextmanager
    def seeded(self, key: int | None = None) -> Iterator[None]:
        """Draws in here depend on `key` alone, or else on seed and epoch, as DistributedSampler's shuffle does."""
        if key is None and not self._follows_epoch:
            key = self.key
        base = self.seed if key is None else 0
        epoch = (self.pinned or 0) if key is None else key
        reseeded = []
        for sampler in filter(_takes_torch_generator, self._samplers):
            seed = base if sampler.generator is None else sampler.generator.initial_seed()
            reseeded.append((vars(sampler), "generator", torch.Generator().manual_seed((seed + epoch) % 2**64)))
        with temporarily(reseeded), borrowed_generators(base + epoch):
            yield

    def generators(self) -> dict[str, Any]:
        """The state of the generators that the loader and its samplers own."""
        return {name: generator_state(generator) for name, generator in self.own_generators().items()}

    def set_generators(self, states: dict[str, Any]) -> None:
        for name, generator in self.own_generators().items():
            if name in states:
                set_generator_state(generator, states[name])

    def snapshot(self) -> dict[str, Any]:
        """With the global generators, this decides the next pass's order."""
        samplers = []
        for sampler, initial in zip(self._custom, self._initial, strict=True):
            if hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict"):
                samplers.append({"state_dict": copy.deepcopy(sampler.state_dict())})
            else:  # what has changed since setup is state; the rest is configuration, which may differ on resuming
                now = _plain_attributes(sampler)
                changed = {name: value for name, value in now.items() if value != initial.get(name)}
                samplers.append({"changed": changed})
        return {"generators": self.generators(), "samplers": samplers, "pinned": self.pinned, "seed": self.seed}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.seed = snapshot["seed"]
        self.set_generators(snapshot["generators"])
        for sampler, state in zip(self._custom, snapshot["samplers"], strict=False):
            if "state_dict" in state:
                sampler.load_state_dict(state["state_dict"])
            for name, (kind, value) in state.get("changed", {}).items():
                setattr(sampler, name, _REMAKE[kind](value))
        if snapshot["pinned"] is not None:
            self.pin(snapshot["pinned"])

    def own_generators(self) -> dict[str, Any]:
        found = {}
        for position, holder in enumerate(self._holders):
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):  # which has no state
                    found[f"{position}.{name}"] = value
        return found


def _takes_torch_generator(sampler: Any) -> bool:
    generator = getattr(sampler, "__dict__", {}).get("generator", False)
    return generator is None or isinstance(generator, torch.Generator)


def _plain_attributes(sampler: Any) -> dict[str, tuple[str, Any]]:
    """Counters and index lists, such as one that is shuffled in place."""

    def holds_integers(value: Any) -> bool:
        return type(value) is int or (type(value) is list and all(holds_integers(item) for item in value))

    found: dict[str, tuple[str, Any]] = {}
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, np.ndarray) and value.dtype == np.int64:
            found[name] = ("array", value.tolist())
        elif isinstance(value, Tensor) and value.dtype == torch.int64:
            found[name] = ("tensor", value.tolist())
        elif holds_integers(value):
            found[name] = ("plain", pickle.loads(pickle.dumps(value)))  # far quicker than deepcopy
    return found
