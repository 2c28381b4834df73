"""Values without a `state_dict` come back in the script's own objects, or the load says that they could not."""

import argparse
import array
import dataclasses
import pathlib
import random
from collections import Counter, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lite import LightningLite
from tests.support import assert_close, on_ranks

Pair = namedtuple("Pair", "array number")
needs_pickle = pytest.mark.filterwarnings("ignore:The state holds")
GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda rng: torch.randn(3, generator=rng).tolist()),
    "python": (random.Random, lambda rng: rng.gauss(0, 1)),
    "legacy": (np.random.RandomState, lambda rng: rng.randn()),
    "default": (np.random.default_rng, lambda rng: (rng.random(dtype="f"), rng.spawn(1)[0].random())),
    "twister": (lambda seed: np.random.Generator(np.random.MT19937(seed)), lambda rng: rng.random()),
    "philox": (np.random.Philox, lambda rng: rng.random_raw()),
    "small": (np.random.SFC64, lambda rng: rng.random_raw()),
}


@dataclasses.dataclass
class Progress:
    step: int
    losses: list


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


class Tracker:
    def __init__(self, value):
        self.counts = np.full(2, value)
        self.folder = pathlib.Path(str(value))
        self.itself = self


class Slotted:
    __slots__ = ("never_set", "value")

    def __init__(self, value):
        self.value = value


#: How to make an object from a number, and how to get the number back.
OBJECTS = {
    "array": (lambda number: np.full(3, number), lambda found: found[0]),
    "tensor": (lambda number: nn.Parameter(torch.full((2,), float(number))), lambda found: found[0]),
    "set": (lambda number: {number}, sum),
    "deque": (lambda number: deque([1] * number, maxlen=5), len),
    "counter": (lambda number: Counter(a=number), lambda found: found["a"]),
    "defaultdict": (lambda number: defaultdict(list, {number: []}), sum),
    "bytes": (bytearray, len),
    "typed": (lambda number: array.array("i", [number]), sum),
    "dataclass": (lambda number: Progress(number, [number]), lambda found: min(found.step, *found.losses)),
    "namespace": (lambda number: SimpleNamespace(value=number), lambda found: found.value),
    "arguments": (lambda number: argparse.Namespace(value=number), lambda found: found.value),
    "object": (Tracker, lambda found: found.itself.counts[0] * (found.folder.name == str(found.counts[0]))),
    "slots": (Slotted, lambda found: found.value),
}
HOLDERS = {
    "state": lambda value: value,
    "list": lambda value: [0, value],
    "dicts": lambda value: {"a": {"b": value}},
    "tuple": lambda value: Pair(value, 0),
    "dataclass": lambda value: Progress(0, value),
    "object": Slotted,
}


@pytest.fixture
def lite():
    return LightningLite("cpu")


@needs_pickle
@pytest.mark.parametrize("holder", HOLDERS)
def test_objects_are_restored_in_place_at_any_depth(lite, tmp_path, holder, capfd):
    hold = HOLDERS[holder]
    lite.save({name: hold(make(2)) for name, (make, _) in OBJECTS.items()}, tmp_path / "c")
    own = {name: make(1) for name, (make, _) in OBJECTS.items()}
    lite.load(tmp_path / "c", {name: hold(value) for name, value in own.items()}, weights_only=False)
    assert {name: read(own[name]) for name, (_, read) in OBJECTS.items()} == dict.fromkeys(OBJECTS, 2)
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("error:The state holds")
def test_each_rank_gets_its_generators_back_without_pickled_code(tmp_path, capfd):
    def draws(generators):
        return {name: draw(generators[name]) for name, (_, draw) in GENERATORS.items()}

    def made(seed):
        return {name: make(seed) for name, (make, _) in GENERATORS.items()}

    def run(lite):
        generators = made(lite.global_rank)
        draws(generators)
        for sharded in (True, False):
            lite.save({"generators": generators}, tmp_path / str(sharded), sharded=sharded)
            expected = draws(generators)
            fresh = made(9)
            lite.load(tmp_path / str(sharded), {"generators": dict(fresh)})
            assert draws(fresh) == expected
        return expected

    first, second = on_ranks(run)
    assert all(first[name] != second[name] for name in GENERATORS)
    assert torch.load(tmp_path / "False", weights_only=True).keys() == {"generators", "_lite"}
    alone = LightningLite("cpu")
    assert draws(alone.load(tmp_path / "False")["generators"]) == first
    assert "Lite:" not in capfd.readouterr().err

    def on_another_count(lite):
        generators = made(9)
        lite.load(tmp_path / "False", {"generators": dict(generators)})
        return draws(generators)

    shards = on_ranks(on_another_count, devices=3)
    assert shards[0] == first and all(len({str(shard[name]) for shard in shards}) == 3 for name in GENERATORS)
    assert "Lite:" not in capfd.readouterr().err


def test_a_pickled_generator_is_restored_in_place(lite, tmp_path):
    torch.save({"rng": np.random.default_rng(1)}, tmp_path / "c")
    generator = np.random.default_rng(2)
    lite.load(tmp_path / "c", {"rng": generator}, weights_only=False)
    assert generator.random() == np.random.default_rng(1).random()


@needs_pickle
@pytest.mark.parametrize(
    ("make", "saved"),
    [
        (lambda: np.zeros(2), np.ones(3)),
        (lambda: torch.zeros(2), torch.ones(3)),
        (lambda: deque(maxlen=1), deque([1, 2])),
        (lambda: Settings(0.1), Settings(0.2)),
        (lambda: torch.Generator(), 3),
    ],
)
def test_it_says_so_if_the_script_keeps_an_object_that_was_replaced(lite, tmp_path, capfd, make, saved):
    lite.save({"value": saved}, tmp_path / "c")
    kept = make()
    state = {"value": kept}
    lite.load(tmp_path / "c", state, weights_only=False)
    assert repr(state["value"]) == repr(saved)
    assert "state['value'] could not be restored in place" in capfd.readouterr().err


def test_nothing_is_said_about_an_object_that_only_the_state_held(lite, tmp_path, capfd):
    lite.save({"history": np.ones(3), "best": torch.ones(2)}, tmp_path / "c")
    state = {"history": np.zeros(0), "best": None}
    lite.load(tmp_path / "c", state)
    assert (len(state["history"]), len(state["best"]), capfd.readouterr().err) == (3, 2, "")


def test_an_object_in_two_places_is_filled_only_once(lite, tmp_path):
    same = np.full(1, 3)
    lite.save({"parted": [np.full(1, 1), np.full(1, 2)], "a": same, "b": same}, tmp_path / "c")
    shared = np.zeros(1, int)
    state = {"parted": [np.zeros(1, int)] * 2, "a": shared, "b": shared}
    lite.load(tmp_path / "c", state)
    assert [int(value[0]) for value in state["parted"]] == [1, 2]
    assert state["a"] is state["b"] is shared and shared[0] == 3


def test_the_best_weights_do_not_overwrite_the_model_whose_memory_they_share(lite, tmp_path):
    last = nn.Linear(2, 2)
    best = nn.Linear(2, 2).state_dict()
    lite.save({"model": last, "best": best}, tmp_path / "c")
    model = nn.Linear(2, 2)
    state = {"model": model, "best": model.state_dict()}
    lite.load(tmp_path / "c", state)
    assert_close((model.state_dict(), state["best"]), (last.state_dict(), best))
