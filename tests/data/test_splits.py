"""Data that the script has split by rank is not split again, and other data is."""

import random

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lite import MisconfigurationException, seed_everything
from tests.support import on_ranks

ALL = list(range(8))
SAID = "taken as already split"


class Shard(Sampler):
    def __init__(self, indices, shuffles=False):
        self.indices, self.shuffles = indices, shuffles

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(random.sample(self.indices, len(self)) if self.shuffles else self.indices)


class Subclass(DistributedSampler):
    pass


class Files(Dataset):
    def __init__(self, numbers, folder="data"):
        self.paths = [f"{folder}/{number}" for number in numbers]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return int(self.paths[index].rpartition("/")[2])


class EverySecond(Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 2 * index + self.rank, random.random(), random.SystemRandom().random()


SPLIT = {
    "own files": lambda rank: DataLoader(Files(ALL[rank::2]), 2),
    "weights of zero": lambda rank: DataLoader(
        ALL, 2, sampler=WeightedRandomSampler([number % 2 == rank for number in ALL], 4, replacement=False)
    ),
    "subset sampler": lambda rank: DataLoader(ALL, 2, sampler=SubsetRandomSampler(ALL[rank::2])),
    "own sampler": lambda rank: DataLoader(ALL, 2, sampler=Shard(ALL[rank::2], shuffles=True)),
    "unequal samplers": lambda rank: DataLoader(ALL, 2, sampler=Shard(ALL[:7] if rank else ALL[7:])),
    "with workers": lambda rank: DataLoader(ALL, 2, sampler=Shard(ALL[rank::2]), num_workers=1),
    "batches": lambda rank: DataLoader(ALL, batch_sampler=[[0, 1], [2], [3, 4, 5], [6, 7]][rank::2]),
    "list": lambda rank: DataLoader(ALL[rank::2], 2),
    "tensor": lambda rank: DataLoader(torch.arange(8).chunk(2)[rank], 3, shuffle=True),
}


def seen(loader):
    return loader.gather(torch.cat(list(loader))).tolist()


def test_each_sample_counts_once():
    def run(lite):
        for kind, make in SPLIT.items():
            said = []
            vars(lite._lite_job.notes)["say_once"] = said.append
            loader = lite.setup_dataloaders(make(lite.global_rank))
            assert [sorted(seen(loader)) for _ in range(2)] == [ALL, ALL], kind
            assert [SAID in note for note in said] == ([True] if lite.is_global_zero else []), kind

    on_ranks(run)


def test_a_split_that_was_noticed_resumes_in_mid_epoch(tmp_path):
    def run(lite):
        seed_everything(lite.global_rank)
        first, second = (lite.setup_dataloaders(SPLIT["own sampler"](lite.global_rank)) for _ in range(2))
        batches = iter(first)
        next(batches)
        lite.save({"data": first}, tmp_path / "c")
        rest = torch.cat(list(batches)).tolist()
        lite.load(tmp_path / "c", {"data": second})
        assert torch.cat(list(second)).tolist() == rest

    on_ranks(run)


def test_chance_and_rounding_are_no_split(capfd):
    def run(lite):
        seed_everything(lite.global_rank)
        rounded = TensorDataset(torch.arange(8.0) * (1 + 1e-7 * lite.global_rank))
        loaders = lite.setup_dataloaders(
            DataLoader(ALL, sampler=Shard(ALL, shuffles=True)),
            DataLoader(range(10_000), sampler=WeightedRandomSampler(torch.ones(10_000), 8)),
            DataLoader(rounded),
            DataLoader(Files(ALL, folder=f"machine{lite.global_rank}")),
            DataLoader(EverySecond(0)),
        )
        return [len(list(loader)) for loader in loaders]

    assert on_ranks(run) == [[4, 4, 4, 4, 2]] * 2
    assert SAID not in capfd.readouterr().err


class Flipping(Dataset):
    """Large, the same on all ranks, and augmented now and then by a generator of its own."""

    def __init__(self, seed):
        self.images = torch.arange(600_000.0).view(-1, 2)
        self.generator = random.Random(seed)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index].flip(0) if self.generator.random() < 0.2 else self.images[index], index


def test_an_augmentation_that_may_repeat_itself_is_no_difference():
    def run(lite):
        loaders = [DataLoader(Flipping(2 * seed + lite.global_rank)) for seed in range(30)]
        return {next(iter(loader))[1].item() for loader in lite.setup_dataloaders(*loaders)}

    assert on_ranks(run) == [{0}, {1}]


def test_gather_drops_the_padding_of_a_distributed_sampler_in_any_form():
    def run(lite):
        data, place = range(5), (2, lite.global_rank)
        subclassed = DataLoader(data, 2, sampler=Subclass(data, *place, shuffle=False))
        batched = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data, *place, False), 2, False))
        loaders = lite.setup_dataloaders(subclassed, batched)
        return [read(loader) for read in (seen, torch.no_grad()(seen)) for loader in loaders]

    assert on_ranks(run) == [[[0, 1, 2, 3, 4]] * 4] * 2


@pytest.mark.parametrize("replace_sampler", [True, False])
def test_gather_of_ready_batches_behind_a_distributed_sampler(replace_sampler):
    def run(lite):
        data = torch.arange(15).view(5, 3)
        plain = DataLoader(data, None, sampler=DistributedSampler(data, shuffle=False))
        loader = lite.setup_dataloaders(plain, replace_sampler=replace_sampler)
        with torch.no_grad():
            return loader.gather(torch.cat(list(loader))).tolist()

    assert on_ranks(run) == [list(range(15))] * 2


def shuffled(rank):
    return random.Random(rank).sample(ALL, 8)


OTHER_ORDER = "same samples in different orders.*shard=False"
UNCLEAR = {
    "list": (OTHER_ORDER, lambda rank: DataLoader(shuffled(rank))),
    "subset": (OTHER_ORDER, lambda rank: DataLoader(Subset(Files(ALL), shuffled(rank)))),
    "nested subset": (OTHER_ORDER, lambda rank: DataLoader(Subset(Subset(ALL, shuffled(rank)), range(8)))),
    "subset of a list": (OTHER_ORDER, lambda rank: DataLoader(Subset(shuffled(rank), range(8)))),
    "one-hot rows": (OTHER_ORDER, lambda rank: DataLoader(torch.eye(8)[shuffled(rank)])),
    "files": (OTHER_ORDER, lambda rank: DataLoader(Files(shuffled(rank)))),
    "concatenation": (OTHER_ORDER, lambda rank: DataLoader(Files(ALL) + Files(shuffled(rank)))),
    "in __getitem__": ("different samples for the same index.*shard=False", lambda rank: DataLoader(EverySecond(rank))),
    "in a worker": ("for the same index", lambda rank: DataLoader(EverySecond(rank), num_workers=1)),
    "overlapping lists": ("parts overlap.*shard=False", lambda rank: DataLoader(ALL[2 * rank :][:6])),
    "large": ("too large.*shard=False", lambda rank: DataLoader(torch.arange(300_000).roll(rank), 100_000)),
    "padded parts": (
        "parts overlap.*shard=False",
        lambda rank: DataLoader(range(12), sampler=Shard(range(5, 12) if rank else range(7))),
    ),
}


def test_what_could_lose_samples_is_refused_until_shard_is_given():
    def run(lite):
        for message, make in UNCLEAR.values():
            with pytest.raises(MisconfigurationException, match=message):
                list(lite.setup_dataloaders(make(lite.global_rank)))
            plain = make(lite.global_rank)
            assert len(list(lite.setup_dataloaders(plain, shard=False))) == len(plain)

    on_ranks(run)
