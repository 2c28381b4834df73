"""Random generators in a state. They are saved as data, so that loading them runs no pickled code."""

import random
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lite.nested import map_leaves

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_MARK = "_lite_generator"
_ALGORITHMS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def generators_from_data(content: Any) -> Any:
    """The content with a generator in place of each result of `generator_as_data`."""
    return map_leaves(lambda leaf: _rebuilt(leaf) if is_generator_data(leaf) else leaf, content, is_generator_data)


def generator_for_shard(description: dict[str, Any], shard: int) -> Any:
    """A generator of the described kind, seeded from its state and the number of a data-parallel shard."""
    generator = _rebuilt(description)
    seed = zlib.crc32(repr((shard, _without_arrays(description))).encode())
    if isinstance(generator, torch.Generator):
        return generator.manual_seed(seed)
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    kind: Any = type(generator)
    return kind(seed) if isinstance(generator, GENERATOR_TYPES) else generator


def same_kind_of_generator(current: Any, saved: Any) -> bool:
    """Whether both are generators, and `copy_generator` can copy between them."""
    if type(current) is not type(saved):
        return False
    if isinstance(current, torch.Generator):
        return bool(current.device.type == saved.device.type)
    if isinstance(current, np.random.Generator):
        return type(current.bit_generator) is type(saved.bit_generator)
    if isinstance(current, np.random.RandomState):
        return _algorithm(current) == _algorithm(saved)
    return isinstance(current, (random.Random, np.random.BitGenerator))


def copy_generator(current: Any, saved: Any) -> None:
    if isinstance(current, torch.Generator):
        current.set_state(saved.get_state())
    elif isinstance(current, random.Random):
        current.setstate(saved.getstate())
    elif isinstance(current, np.random.Generator):
        copy_generator(current.bit_generator, saved.bit_generator)
    else:
        current.__setstate__(saved.__getstate__())  # unlike `state`, this takes along the seeds for `spawn`


def _algorithm(generator: Any) -> str:
    return str(generator.get_state(legacy=False)["bit_generator"])


def generator_as_data(leaf: Any) -> Any:
    """A dict for a generator of torch, NumPy or Python. A subclass may have more state, so it is left to pickle."""
    kind = type(leaf)
    if kind is torch.Generator:
        return {_MARK: "torch", "device": leaf.device.type, "state": leaf.get_state()}
    if kind is random.Random:
        return {_MARK: "python", "state": leaf.getstate()}
    if kind is np.random.RandomState and _algorithm(leaf) in _ALGORITHMS:
        return {_MARK: "numpy.RandomState", "state": _without_arrays(leaf.get_state(legacy=False))}
    if kind is np.random.Generator and type(leaf.bit_generator) in _ALGORITHMS.values():
        return generator_as_data(leaf.bit_generator) | {_MARK: "numpy.Generator"}
    if kind in _ALGORITHMS.values():
        seeds = getattr(getattr(leaf, "seed_seq", None), "state", None)
        return {_MARK: "numpy.BitGenerator", "state": _without_arrays(leaf.state), "seeds": _without_arrays(seeds)}
    return leaf


def _without_arrays(state: Any) -> Any:
    return map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, (np.ndarray, np.generic, Tensor)) else leaf, state)


def is_generator_data(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _rebuilt(description: dict[str, Any]) -> Any:
    kind = description[_MARK]
    state = description["state"]
    if kind == "torch":
        try:
            generator = torch.Generator(description["device"])
        except RuntimeError:  # this machine lacks the device, and the rest of the checkpoint is still of use
            return description
        return generator.set_state(state.clone())
    if kind == "python":
        python_generator = random.Random()
        python_generator.setstate(state)
        return python_generator

    seeds = description.get("seeds")
    bit_generator = _ALGORITHMS[state["bit_generator"]](np.random.SeedSequence(**seeds) if seeds else None)
    if kind == "numpy.RandomState":
        legacy_generator = np.random.RandomState(bit_generator)
        legacy_generator.set_state(state)
        return legacy_generator
    bit_generator.state = state
    return np.random.Generator(bit_generator) if kind == "numpy.Generator" else bit_generator
