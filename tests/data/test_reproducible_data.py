"""With `reproducible=True`, the order and the augmentation follow the seed, the epoch and the sample alone."""

import functools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from lite import LightningLite
from lite.data.augmentation import Findings, Keyed, seeded_parts
from lite.seed import generators_checksum
from tests.support import on_ranks

SIZE = 12


def augmented(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


class Augmented(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        worker = get_worker_info()
        assert worker is None or type(worker.dataset) is type(self)
        return augmented(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(augmented, random.sample(range(SIZE), SIZE))


LOADERS = {
    "shuffled": lambda size, **more: DataLoader(Augmented(), size, shuffle=True, **more),
    "getitems": lambda size: DataLoader(Subset(Augmented(), range(SIZE)), size, shuffle=True),
    "repeats": lambda size: DataLoader(Augmented(), size, sampler=WeightedRandomSampler([1, 1], SIZE)),
    "batch sampler": lambda size: DataLoader(
        Augmented(), batch_sampler=BatchSampler(RandomSampler(range(SIZE)), size, False)
    ),
    "stream": lambda size: DataLoader(Stream(), size),
}


def train(lite, kind, distracted=False, folder=None, resumes=False, **options):
    """For each step of two epochs, all ranks' samples with the noise that the loop has drawn for them."""
    lite.seed_everything(7 if resumes else lite.global_rank)
    loader = lite.setup_dataloaders(LOADERS[kind](6 // lite.world_size, **options))
    weight = torch.ones(1, requires_grad=True)
    state = {"data": loader, "steps": 0}
    if resumes:
        lite.load(folder / kind, state)
    steps = []
    while loader.epoch < 2 + 2 * distracted:
        if distracted:
            torch.rand(1 + lite.global_rank)
            next(iter(loader))
            with torch.no_grad():
                list(loader)
        for x in loader:
            steps.append(loader.gather(torch.cat([x, torch.rand(len(x), 1)], dim=1)).tolist())
            lite.backward(weight.sum())
            state["steps"] += 1
            if folder is not None and state["steps"] == 1:
                lite.save(state, folder / kind)
    return steps


@functools.cache
def alone(kind):
    return LightningLite("cpu", reproducible=True).launch(train, kind)


@pytest.mark.parametrize("kind", LOADERS)
def test_no_number_comes_twice(kind):
    rows = [row for step in alone(kind) for row in step]
    assert len(rows) == 2 * SIZE and all(len(set(column)) == len(rows) for column in list(zip(*rows, strict=True))[1:])
    assert [row[0] for row in rows[:SIZE]] != [row[0] for row in rows[SIZE:]]


def test_neither_the_count_nor_peeks_nor_a_resume_change_anything(tmp_path, capfd):
    def run(lite, **options):
        return {kind: train(lite, kind, folder=tmp_path, **options) for kind in LOADERS}

    distracted = on_ranks(lambda lite: {kind: train(lite, kind, True) for kind in LOADERS}, reproducible=True)[1]
    assert distracted == {kind: alone(kind) for kind in LOADERS}
    LightningLite("cpu", reproducible=True).launch(run)
    resumed = on_ranks(functools.partial(run, resumes=True), devices=3, reproducible=True)[2]
    assert resumed == {kind: alone(kind)[1:] for kind in LOADERS}
    assert "despite" not in capfd.readouterr().err


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_nothing_and_resume_exactly(persistent, tmp_path):
    def run(resumes):
        options = {"num_workers": 1 + resumes, "persistent_workers": persistent}
        return LightningLite("cpu", reproducible=True).launch(train, "shuffled", False, tmp_path, resumes, **options)

    assert run(resumes=False) == alone("shuffled")
    assert run(resumes=True) == alone("shuffled")[1:]


def test_spawned_workers_can_be_given_the_dataset():
    parts = seeded_parts(DataLoader(Augmented(), 2), torch.utils.data.default_collate, Findings())
    batch = Keyed([3, 3], keys=[1, 2])
    copied = pickle.loads(pickle.dumps(parts))
    one, other = (own["collate_fn"](own["dataset"].__getitems__(batch)) for own in (parts, copied))
    assert torch.equal(one, other) and not torch.equal(*one)


@pytest.mark.parametrize("kind", LOADERS)
def test_loading_leaves_the_loops_generators_alone(kind):
    def run(lite):
        lite._lite_training.accumulation.loops.listeners.clear()  # they seed the generators for each batch
        before = generators_checksum()
        list(lite.setup_dataloaders(LOADERS[kind](4)))
        return generators_checksum() == before

    assert LightningLite("cpu", reproducible=True).launch(run)


def mixing(samples):
    return default_collate(samples) * random.random()


class Precollated(Augmented):
    def __getitems__(self, indices):
        return torch.rand(len(indices))


class OwnGenerator(Augmented):
    def __init__(self):
        self.generator = np.random.default_rng(0)


def test_what_depends_on_the_count_is_named_once(capfd):
    def run(lite):
        loaders = lite.setup_dataloaders(
            DataLoader(Augmented(), 2, collate_fn=mixing, num_workers=1),
            DataLoader(Precollated(), 2, collate_fn=torch.as_tensor),
            DataLoader(OwnGenerator(), 2),
            DataLoader(Stream(), 2, num_workers=1),
        )
        loaders.append(lite.setup_dataloaders(DataLoader(range(lite.global_rank, 9, 2), 2), shard=False))
        for loader in loaders:
            list(loader)
        list(lite.accumulate([torch.ones(2)] * 2))

    on_ranks(run, reproducible=True)
    notes = [line for line in capfd.readouterr().err.splitlines() if "despite `reproducible=True`," in line]
    expected = ["collate_fn", "__getitems__", "generator of its own", "workers read", "splits the data", "accumulate"]
    assert len(notes) == len(expected) and all(text in note for text, note in zip(expected, notes, strict=True))
