"""A loader goes on at the next unseen batch."""

import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from lite import LightningLite, MisconfigurationException, seed_everything
from tests.data.test_dealing import PER_BATCH, PER_SAMPLE, as_list, make_loader
from tests.support import on_ranks


class Noisy(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (item + random.random() for item in random.sample(self.items, len(self.items)))


class Stateful(IterableDataset):
    """Knows its position. As in some libraries, state from an epoch's end leaves nothing to read."""

    def __init__(self, items):
        self.items, self.position, self.start = items, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < len(self.items):
            self.position += 1
            yield self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


def trace(lite, make, folder, resume=None, steps=None, shard=None):
    """Everything that two epochs see and draw, with a checkpoint after each step and each epoch."""
    seed_everything(0 if resume is None else 77)
    loader = lite.setup_dataloaders(make(lite), shard=shard)
    state = {"loader": loader, "events": 0}
    events = []
    if resume is not None:
        lite.load(folder / str(resume), state)

    def note(what):
        events.append((what, loader.epoch, torch.rand(()).item(), random.random(), np.random.rand()))
        state["events"] += 1
        if resume is None:
            lite.save(state, folder / str(state["events"]))

    while loader.epoch < 2:
        for window in ([batch] for batch in loader) if steps is None else lite.accumulate(loader, steps):
            note([(as_list(batch), loader.is_filler) for batch in window])
        note("end of epoch")
    return events


def check_every_stop(make, folder, devices, **options):
    straight = on_ranks(lambda lite: trace(lite, make, folder, **options), devices=devices)
    stops = range(1, len(straight[0]) + 1)
    resumed = on_ranks(lambda lite: [trace(lite, make, folder, stop, **options) for stop in stops], devices=devices)
    for whole, rests in zip(straight, resumed, strict=True):
        assert rests == [whole[stop:] for stop in stops]


@settings(max_examples=25)
@given(
    kind=st.sampled_from([*PER_SAMPLE, *PER_BATCH]),
    size=st.integers(0, 11),
    batch=st.integers(1, 3),
    devices=st.integers(1, 3),
    steps=st.sampled_from([None, 1, 2, 3]),
)
@example(kind="own generator", size=7, batch=2, devices=1, steps=None)
@example(kind="with replacement", size=7, batch=2, devices=2, steps=2)
@example(kind="custom", size=7, batch=2, devices=1, steps=3)
@example(kind="ragged", size=11, batch=1, devices=2, steps=None)
def test_wherever_the_save_falls(kind, size, batch, devices, steps, tmp_path_factory):
    check_every_stop(lambda lite: make_loader(kind, size, batch), tmp_path_factory.mktemp("c"), devices, steps=steps)


@pytest.mark.parametrize(("kind", "persistent"), [("shuffled", False), ("shuffled", True), ("own generator", True)])
@pytest.mark.parametrize("devices", [1, 2])
def test_with_workers(kind, persistent, devices, tmp_path):
    options = {"num_workers": 2, "persistent_workers": persistent}
    check_every_stop(lambda lite: make_loader(kind, 5, 2, **options), tmp_path, devices)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("stream", [Noisy, Stateful])
@pytest.mark.parametrize(("devices", "split"), [(1, False), (2, False), (2, True)])
def test_streams(stream, devices, split, steps, tmp_path):
    def make(lite):
        return DataLoader(stream(range(20, 22) if split and lite.global_rank else range(9)), 2)

    def real(events):
        return [[it for it in what if not it[1]] if isinstance(what, list) else what for what, *_ in events]

    if not split:
        return check_every_stop(make, tmp_path, devices, steps=steps)
    straight = on_ranks(lambda lite: trace(lite, make, tmp_path, steps=steps))
    for stop in range(1, len(straight[0])):  # a filler may be another batch
        rests = on_ranks(lambda lite, stop=stop: trace(lite, make, tmp_path, stop, steps))
        assert [real(rest) for rest in rests] == [real(whole[stop:]) for whole in straight]


@pytest.mark.parametrize("kind", ["shuffled", "custom", "ragged"])
@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 2), (3, 1)])
def test_on_another_count_the_rest_is_exactly_the_unseen(kind, before, after, tmp_path):
    def run(lite, stop):
        seed_everything(0 if stop else 1)
        loader, seen = lite.setup_dataloaders(make_loader(kind, 31, 2)), []
        if not stop:
            lite.load(tmp_path / "c", {"loader": loader})
        for step, batch in enumerate(loader, 1):
            seen += loader.gather(batch).tolist()
            if step == stop:
                break
        lite.save({"loader": loader}, tmp_path / "c")
        return seen

    first, rest = on_ranks(run, 2, devices=before)[0], on_ranks(run, None, devices=after)[0]
    assert first and sorted(first + rest) == list(range(31))


def test_earlier_batches_are_not_loaded():
    class Recording:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            loaded.append(index)
            return index

    loaded, lite = [], LightningLite("cpu")
    first, second = (lite.setup_dataloaders(DataLoader(Recording(), 2, shuffle=True)) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    list(second)
    assert sorted(loaded) == list(range(10))


def test_state_that_cannot_be_resumed():
    lite = LightningLite("cpu")
    loader, shorter = lite.setup_dataloaders(DataLoader(range(8)), DataLoader(range(6)))
    for window in lite.accumulate(loader, 2):
        next(iter(window))
        with pytest.raises(MisconfigurationException, match="middle of an `accumulate` window"):
            loader.state_dict()
        list(window)
        break
    with pytest.raises(MisconfigurationException, match="with 8 samples and has 6"):
        shorter.load_state_dict(loader.state_dict())
