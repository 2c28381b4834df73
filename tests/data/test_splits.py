"""Data that the script has split by rank is not split again, and other data is."""

import random

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Sampler,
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


SPLIT = {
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


@pytest.mark.parametrize("kind", SPLIT)
def test_each_sample_counts_once(kind, capfd):
    def run(lite):
        loader = lite.setup_dataloaders(SPLIT[kind](lite.global_rank))
        return [sorted(seen(loader)) for _ in range(2)]

    assert on_ranks(run) == [[ALL, ALL]] * 2
    assert capfd.readouterr().err.count(SAID) == 1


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
        )
        return [len(list(loader)) for loader in loaders]

    assert on_ranks(run) == [[4, 4, 4]] * 2
    assert SAID not in capfd.readouterr().err


def test_gather_drops_the_padding_of_a_distributed_sampler_in_any_form():
    def run(lite):
        data, place = range(5), (2, lite.global_rank)
        subclassed = DataLoader(data, 2, sampler=Subclass(data, *place, shuffle=False))
        batched = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data, *place, False), 2, False))
        return [seen(loader) for loader in lite.setup_dataloaders(subclassed, batched)]

    assert on_ranks(run) == [[[0, 1, 2, 3, 4]] * 2] * 2


def test_a_list_that_each_rank_has_shuffled_in_its_own_way_is_refused():
    with pytest.raises(MisconfigurationException, match="same samples in different orders"):
        on_ranks(lambda lite: list(lite.setup_dataloaders(DataLoader(random.Random(lite.global_rank).sample(ALL, 8)))))
