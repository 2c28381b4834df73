"""Seeding, and snapshots of the global random generators."""

import os
import random
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lite.adapters.environment import process_rank
from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationValueError, import_extra

_TWISTER_WORDS = 624
#: A shard's seed begins with these 16 bits, then has the shard's number, and then the 32 bits that torch's CPU uses.
_SHARD_MARK = 0x4C69
TORCH_GENERATORS = ("torch", "cuda", "mps", "xla")

#: The state of global generators, by name: "python", "numpy", "torch", and a device's type.
RandomState = dict[str, Any]
#: The seeds that `seed_everything` has been called with. Once numbers are drawn, a state does not show a new seeding.
seedings: list[int] = []


def seed_everything(seed: int | None = None, workers: bool | None = None, verbose: bool = False) -> int:
    """Seed Python, NumPy and torch, and return the seed.

    Args:
        seed: A whole number from 0 to 2**32 - 1. By default `PL_GLOBAL_SEED`, or else 0.
        workers: Unless False, loaders set up afterwards give each worker of each rank its own random numbers.
        verbose: Whether rank 0 prints the seed.
    """
    given = os.environ.get("PL_GLOBAL_SEED", "0") if seed is None else seed
    try:
        number = int(given)
    except (TypeError, ValueError):
        number = -1
    if not 0 <= number < 2**32:
        source = "PL_GLOBAL_SEED" if seed is None else "seed"
        raise MisconfigurationValueError(f"`{source}={given!r}` must be a whole number from 0 to {2**32 - 1}.")
    os.environ["PL_GLOBAL_SEED"] = str(number)
    os.environ["PL_SEED_WORKERS"] = "0" if workers is False else "1"
    seedings.append(number)
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
    if verbose and process_rank() == 0:
        print(f"Seed set to {number}")
    return number


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """Give a loader worker a random stream that no other worker of any rank has.

    Args:
        worker_id: The worker's number within its loader.
        rank: By default this process's.
    """
    rank = process_rank() if rank is None else rank
    words = np.random.SeedSequence([torch.initial_seed(), worker_id, rank]).generate_state(3, np.uint64)
    torch.manual_seed(int(words[0]))
    random.seed(int(words[1]))
    np.random.seed(words[1:].view(np.uint32)[2:])


def random_state(device: torch.device | None = None) -> RandomState:
    """The global generators' state, in types that `torch.load(weights_only=True)` accepts."""
    if torch.compiler.is_compiling():  # a compiled step would trace NumPy's generator, which fails
        return never_compiled(random_state)(device)
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    if numpy["bit_generator"] == "MT19937":  # streams come here for each batch, so the key goes straight to bytes
        numpy["state"]["key"] = numpy["state"]["key"].astype("<u4").tobytes()
    else:
        numpy = numpy_state(np.random)
    return torch_state(device) | {"python": (version, _packed(words), gauss), "numpy": numpy}


def torch_state(device: torch.device | None) -> RandomState:
    """The part of `random_state` that is torch's."""
    state = {"torch": torch.get_rng_state()}
    if device is not None and device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    elif device is not None and device.type == "xla":
        state["xla"] = _xla().get_rng_state(str(device))
    return state


def set_random_state(state: RandomState, device: torch.device | None = None) -> None:
    """Put back what `random_state` returned, or some of its entries."""
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, _unpacked(words), gauss))
    if "numpy" in state:
        numpy = state["numpy"]
        np.random.set_state(numpy | {"state": {name: _unpacked(value) for name, value in numpy["state"].items()}})
    if device is None or device.type not in state:
        return
    if device.type == "xla":
        _xla().set_rng_state(state["xla"], str(device))
    else:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def _xla() -> Any:
    """XLA's generator is not torch's. Its state is a number."""
    return import_extra("torch_xla.core.xla_model", "tpu")


def changed_generators(earlier: RandomState, later: RandomState) -> set[str]:
    """The names of the generators whose state differs."""
    return {name for name in earlier.keys() & later.keys() if not _same_state(earlier[name], later[name])}


def freshly_seeded(state: RandomState) -> set[str]:
    """The names of the CPU generators from which nothing has been drawn since the script seeded them."""
    generator = torch.Generator().manual_seed(torch_seed(state))
    is_fresh = {
        "torch": torch.equal(generator.get_state(), state["torch"]) and shard_of_seed(torch_seed(state)) is None,
        # Python and NumPy forget their seed, but seeding leaves them at the end of their table.
        "python": _unpacked(state["python"][1])[-1] == _TWISTER_WORDS,
        "numpy": state["numpy"]["state"].get("pos") == _TWISTER_WORDS,
    }
    return {name for name in is_fresh if is_fresh[name]}


def seeded_since(earlier: RandomState, later: RandomState) -> set[str]:
    """The names of the generators that the script has seeded between two states."""
    seeded = freshly_seeded(later) & changed_generators(earlier, later)
    seed = torch_seed(later)
    is_by_lite = shard_of_seed(seed) is not None or shard_of_seed(torch_seed(earlier)) is not None
    if "torch" in seeded or (seed != torch_seed(earlier) and not is_by_lite):
        seeded.update(TORCH_GENERATORS)  # `manual_seed` seeds the devices too
    return seeded


def torch_seed(state: RandomState) -> int:
    return torch.Generator().set_state(state["torch"]).initial_seed()


def shard_seed(shard: int, key: int) -> int:
    """A seed for torch that names its data-parallel shard. torch keeps it, also through a checkpoint."""
    return _SHARD_MARK << 48 | shard % 2**16 << 32 | key % 2**32


def shard_of_seed(seed: int) -> int | None:
    """The shard that Lite has made this seed for. None for a seed of the script's."""
    return (seed >> 32) % 2**16 if seed >> 48 == _SHARD_MARK else None


def generator_state(generator: Any) -> Any:
    """The state of one generator of torch, NumPy or Python, as plain data."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state() if isinstance(generator, torch.Generator) else numpy_state(generator)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _packed(words: Sequence[int]) -> bytes:
    """A checkpoint holds several states per rank, and would walk each of their 1,250 numbers several times."""
    return struct.pack(f"<{len(words)}I", *words)


def _unpacked(value: Any) -> Any:
    return struct.unpack(f"<{len(value) // 4}I", value) if isinstance(value, bytes) else value


def numpy_state(generator: Any) -> dict[str, Any]:
    """The state of a NumPy generator of either kind, with lists for its arrays."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.tolist() if isinstance(value, np.ndarray) else value

    modern = isinstance(generator, np.random.Generator)
    state: dict[str, Any] = plain(generator.bit_generator.state if modern else generator.get_state(legacy=False))
    return state


def seed_generators(seed: int) -> None:
    """Seed the global CPU generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def generators_checksum() -> tuple[int, int, int]:
    """For torch's, Python's and NumPy's global generator, a number that changes with each draw."""
    _version, words, spare_normal = random.getstate()  # normal numbers are made in pairs
    numpy: Any = np.random.get_state(legacy=False)
    numpy_values = [*numpy["state"].values(), numpy["has_gauss"]]
    numpy_parts = [value.tobytes() if isinstance(value, np.ndarray) else b"%d" % value for value in numpy_values]
    return (
        zlib.crc32(torch.get_rng_state().numpy().data),
        hash((words, spare_normal is None)),
        zlib.crc32(b"".join(numpy_parts)),
    )


@contextmanager
def borrowed_generators(seed: int | None = None) -> Iterator[None]:
    """Put the global CPU generators back afterwards. With `seed`, start them there."""
    before = random_state()
    try:
        if seed is not None:
            seed_generators(seed)
        yield
    finally:
        set_random_state(before)


class CommonGenerators:
    """A state of the global CPU generators that all ranks share, whatever each of them draws in between."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A generator that was in this state anyway stays where the block leaves it, as it would on one process."""
        own = {name: state for name, state in random_state().items() if not _same_state(state, self.state[name])}
        if own:
            set_random_state(self.state)
        try:
            yield
        finally:
            before = self.state
            self.state = random_state()
            drawn = [name for name in own if not _same_state(before[name], self.state[name])]
            if drawn:
                # This rank's and the common one may be one sequence at different places, and would then hand out the
                # same numbers twice. So the rank's is seeded anew.
                name = drawn[-1]  # not torch's if there is another, since that may differ by shard
                seed = zlib.crc32(_as_bytes(own[name]) + _as_bytes(self.state[name]))
                shard = (shard_of_seed(torch_seed(own)) if "torch" in own else None) or 0
                with borrowed_generators(seed):
                    # None of the three may pass for the script's own seeding.
                    torch.default_generator.manual_seed(shard_seed(shard, seed + shard))
                    random.random()
                    np.random.random()
                    own |= {name: state for name, state in random_state().items() if name in drawn}
            if own:
                set_random_state(self.state | own)


class PrivateGenerators(CommonGenerators):
    """The same, for code whose draws must leave no trace in the global generators."""

    @classmethod
    def seeded(cls, seed: int) -> "PrivateGenerators":
        with borrowed_generators(seed):
            return cls(random_state())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with borrowed_generators():
            set_random_state(self.state)
            try:
                yield
            finally:
                self.state = random_state()


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode()


def _same_state(one: Any, other: Any) -> bool:
    """Compare one generator's entries in two results of `random_state`."""
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else bool(one == other)
