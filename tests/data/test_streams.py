import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lite import CollectiveError
from tests.support import assert_close, on_ranks


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def two_passes(lite, items, batch=1, drop_last=False, **options):
    loader = lite.setup_dataloaders(DataLoader(Stream(items), batch, drop_last=drop_last), **options)
    first, second = (loader.gather(torch.cat([torch.arange(0), *loader])).tolist() for _ in range(2))
    assert first == second
    return first


@pytest.mark.parametrize("size", [8, 7, 1])
def test_a_stream_that_knows_nothing_of_ranks(size, capfd):
    """Case 6."""
    assert on_ranks(two_passes, range(size), 2, devices=3) == [list(range(size))] * 3
    assert capfd.readouterr().err.count("dealt out") == 1


def test_a_stream_that_splits_itself(capfd):
    """Case 6."""
    assert on_ranks(lambda lite: two_passes(lite, range(lite.global_rank, 8, 2))) == [list(range(8))] * 2
    assert capfd.readouterr().err.count("already split") == 1


def test_shard_decides_and_nothing_is_said(capfd):
    assert on_ranks(lambda lite: two_passes(lite, range(2), shard=False)) == [[0, 0, 1, 1]] * 2
    assert on_ranks(lambda lite: two_passes(lite, range(7), 2, drop_last=True, shard=True)) == [[0, 1, 2, 3]] * 2
    assert "Lite:" not in capfd.readouterr().err


@pytest.mark.parametrize("sizes", [(0, 0), (0, 3)])
def test_empty_streams(sizes):
    assert on_ranks(lambda lite: two_passes(lite, range(sizes[lite.global_rank]))) == [list(range(sizes[1]))] * 2


def test_streams_that_start_alike_and_end_apart():
    with pytest.raises(CollectiveError, match="shard=False"):
        on_ranks(lambda lite: two_passes(lite, range(3 + 2 * lite.global_rank)))


def test_streams_of_unequal_length_end_together():
    """Case 7."""

    def run(lite):
        model = nn.Linear(1, 1)
        model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
        loader = lite.setup_dataloaders(
            DataLoader(Stream([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0, 6.0, 7.0]][lite.global_rank]))
        )
        used = []
        for _ in range(2):
            count = 0
            for x in loader:
                lite.backward(model(x.float()).sum())
                optimizer.step()
                count += not loader.is_filler
            used.append(lite.all_reduce(count, reduce_op="sum").item())
        return used, model.state_dict()

    (used, first), (_, second) = on_ranks(run)
    assert used == [8, 8]
    assert_close(first, second)
