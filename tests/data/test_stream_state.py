"""A stream's own `state_dict` is used only where it is exact, and later epochs start at their start."""

import random
import threading
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lite import LightningLite, MisconfigurationException, seed_everything
from tests.support import on_ranks

datasets = pytest.importorskip("datasets")


def rows(count=40):
    return datasets.Dataset.from_dict({"x": list(range(count))}).to_iterable_dataset(num_shards=2)


def peeked(stream):
    next(iter(stream))
    return stream


class Delegating(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class Counter(IterableDataset):
    """Exact. It goes on where the last iterator stopped, and counts its epochs."""

    def __init__(self):
        self.position, self.epoch, self.read = 0, 0, []

    def __iter__(self):
        while self.position < 40:
            self.position += 1
            self.read.append(self.position - 1)
            yield {"x": 100 * self.epoch + self.position - 1}
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class Lagging(Counter):
    """It counts a sample only when the next is asked for."""

    def __iter__(self):
        while self.position < 40:
            yield {"x": 100 * self.epoch + self.position}
            self.position += 1
        self.position, self.epoch = 0, self.epoch + 1


class OneShot(Counter):
    """Each iterator starts over, but for the first after a load."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 40:
            self.position += 1
            yield {"x": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


STREAMS = {
    "rows": rows,
    "peeked rows": lambda: peeked(rows()),
    "shuffled": lambda: rows().shuffle(seed=0, buffer_size=12),
    "mapped in batches": lambda: rows().map(lambda batch: {"x": batch["x"][::-1]}, batched=True, batch_size=7),
    "delegating": lambda: Delegating(rows()),
    "counter": Counter,
    "lagging": Lagging,
    "one shot": OneShot,
}


def train(lite, stream, saved=None, limit=None, sets_epoch=False):
    """Each step's samples, with the state after it."""
    seed_everything(0)
    loader = lite.setup_dataloaders(DataLoader(stream, 4))
    steps, first_epoch = [], 0
    if saved is not None:
        first_epoch, state = saved
        loader.load_state_dict(state)
    for epoch in range(first_epoch, 3):
        if sets_epoch:
            stream.set_epoch(epoch)
        for batch in islice(loader, limit):
            lite.backward(torch.ones(1, requires_grad=True).sum())
            steps.append((batch["x"].tolist(), None if limit else (epoch, loader.state_dict())))
        steps.append(("end", (epoch + 1, loader.state_dict())))
    return steps


def check_resumes(lite, make, stops, **options):
    straight = train(lite, make(), **options)
    for stop in stops:
        resumed = train(lite, make(), straight[stop][1], **options)
        assert [samples for samples, _ in resumed] == [samples for samples, _ in straight[stop + 1 :]], stop
        again = train(lite, make(), resumed[-2 if options.get("limit") is None else -1][1], **options)
        assert len(again) == (options.get("limit") is None)


@pytest.mark.parametrize("kind", STREAMS)
def test_a_resumed_stream_gives_the_uninterrupted_samples(kind, capfd):
    check_resumes(LightningLite("cpu"), STREAMS[kind], stops=(0, 3, 9, 10, 14))
    assert "Lite:" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["rows", "shuffled", "counter", "one shot"])
def test_epochs_that_are_cut_short(kind):
    check_resumes(LightningLite("cpu"), STREAMS[kind], stops=(7,), limit=3)  # the first such epoch would go on


@pytest.mark.parametrize("kind", ["rows", "shuffled"])
def test_epochs_that_are_cut_short_and_set(kind):
    check_resumes(LightningLite("cpu"), STREAMS[kind], stops=(3, 7), limit=3, sets_epoch=True)


@pytest.mark.parametrize("kind", ["rows", "shuffled"])
def test_a_script_that_sets_the_streams_epoch(kind):
    check_resumes(LightningLite("cpu"), STREAMS[kind], stops=(3, 10, 14), sets_epoch=True)


def test_on_two_ranks_and_through_a_file(tmp_path):
    def run(lite):
        for kind in ("rows", "shuffled"):
            check_resumes(lite, STREAMS[kind], stops=(1, 5))
        first, second = lite.setup_dataloaders(*(DataLoader(STREAMS["shuffled"](), 4) for _ in range(2)))
        batches = iter(first)
        next(batches)
        lite.save({"data": first}, tmp_path / "c")
        lite.load(tmp_path / "c", {"data": second})
        assert [batch["x"].tolist() for batch in second] == [batch["x"].tolist() for batch in batches]

    on_ranks(run)


def test_an_exact_stream_is_not_read_again():
    lite, stream = LightningLite("cpu"), Counter()
    train(lite, stream, train(lite, Counter())[25][1])
    assert stream.read == list(range(16, 40))


def test_a_stream_that_cannot_be_checked_is_pointed_out(capfd):
    class Unseeded(Counter):
        def __iter__(self):
            return ({"x": random.SystemRandom().random()} for _ in super().__iter__())

    lite = LightningLite("cpu")
    assert len(train(lite, Unseeded(), train(lite, Unseeded())[25][1])) == 7
    assert "cannot check that it resumes exactly" in capfd.readouterr().err


def state_after(stream, batches):
    loader = LightningLite("cpu").setup_dataloaders(DataLoader(stream, 2))
    iterator = iter(loader)
    next(islice(iterator, batches - 1, None))
    return loader.state_dict(), [batch["x"].tolist() for batch in iterator]


def rest_from(stream, state):
    loader = LightningLite("cpu").setup_dataloaders(DataLoader(stream, 2))
    loader.load_state_dict(state)
    return [batch["x"].tolist() for batch in loader]


def test_a_shuffle_buffer_saved_without_landmarks_loses_nothing(capfd):
    """The first release saved only the stream's own state."""
    state, rest = state_after(rows().shuffle(seed=0, buffer_size=8), 5)
    del state["position"]["trail"]
    assert rest_from(rows().shuffle(seed=0, buffer_size=8), state) == rest
    assert "Lite:" not in capfd.readouterr().err


def locked(stream):
    stream.lock = threading.Lock()
    return stream


def test_a_stream_that_cannot_be_copied_is_checked_as_it_is_read(capfd):
    for make in (Counter, Lagging):
        state, rest = state_after(locked(make()), 5)
        assert rest_from(locked(make()), state) == rest
    assert "Lite:" not in capfd.readouterr().err


class Stateless(IterableDataset):
    """Each pass has another order, and there is no `state_dict`."""

    def __init__(self, kind):
        self.kind, self.epoch, self.items = kind, 0, list(range(40))

    def __iter__(self):
        self.epoch += 1
        items = self.items if self.kind == "in place" else list(self.items)
        generators = {"counted": random.Random(self.epoch), "unseeded": random.SystemRandom()}
        generators.get(self.kind, random).shuffle(items)
        return ({"x": item} for item in items)


@pytest.mark.parametrize("kind", ["counted", "in place"])
def test_a_stream_without_a_state_is_brought_to_its_epoch(kind):
    def steps(saved=None):
        seed_everything(0)
        loader = LightningLite("cpu").setup_dataloaders(DataLoader(Stateless(kind), 4))
        if saved is not None:
            loader.load_state_dict(saved)
        return [(batch["x"].tolist(), loader.state_dict()) for _ in range(2 - loader.epoch) for batch in loader]

    straight = steps()
    assert [batch for batch, _ in steps(straight[14][1])] == [batch for batch, _ in straight[15:]]


def test_persistent_workers_are_brought_to_their_epoch():
    def loader():
        plain = DataLoader(Stateless("global"), 4, num_workers=1, persistent_workers=True)
        return LightningLite("cpu").setup_dataloaders(plain)

    first, second = loader(), loader()
    assert len([*first, *first]) == 20
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch["x"].tolist() for batch in second] == [batch["x"].tolist() for batch in batches]


@pytest.mark.parametrize("batch_size", [2, 1])
def test_a_replay_that_gives_other_batches_is_refused(batch_size):
    state, _ = state_after(Stateless("counted"), 5)
    loader = LightningLite("cpu").setup_dataloaders(DataLoader(Stateless("unseeded"), batch_size))
    loader.load_state_dict(state)
    with pytest.raises(MisconfigurationException, match=r"rank 0, the stream does not give the batches again"):
        list(loader)


def with_noise(row):
    return {"x": row["x"] + random.SystemRandom().random()}


@pytest.mark.parametrize(
    "make", [lambda: Stateless("unseeded"), lambda: rows().shuffle(seed=0, buffer_size=8).map(with_noise)]
)
def test_a_stream_that_could_not_be_resumed_is_refused_at_the_first_save(make):
    with pytest.raises(MisconfigurationException, match="does not give the batches again"):
        state_after(make(), 5)
