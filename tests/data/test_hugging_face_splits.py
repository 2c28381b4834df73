"""The ranks compare the rows of a Hugging Face `Dataset` before they deal it out."""

import pytest
from torch.utils.data import DataLoader, Dataset

from lite import MisconfigurationException
from tests.support import Cases

datasets = pytest.importorskip("datasets")
split_dataset_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node
cases = Cases()


class Wrapper(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def rows():
    return datasets.Dataset.from_dict({"number": list(range(8))}).with_format("torch")


def numbers(lite, dataset):
    return [number for batch in lite.setup_dataloaders(DataLoader(dataset, 2)) for number in batch["number"].tolist()]


@cases.add
def the_same_on_all_ranks(lite):
    return numbers(lite, rows().shuffle(seed=0))


@cases.add
def shards_of_equal_length(lite):
    return numbers(lite, rows().shard(lite.world_size, lite.global_rank))


@cases.add
def shards_inside_a_dataset_of_the_scripts(lite):
    return numbers(lite, Wrapper(rows().shard(lite.world_size, lite.global_rank, contiguous=False)))


@cases.add
def different_orders_are_refused(lite):
    with pytest.raises(MisconfigurationException, match="same samples in different orders"):
        numbers(lite, rows().shuffle(seed=lite.global_rank))
    return numbers(lite, rows())


@cases.add
def different_orders_of_many_rows_are_refused(lite):
    many = datasets.Dataset.from_dict({"number": list(range(24_000))})
    with pytest.raises(MisconfigurationException, match="shard=False"):
        numbers(lite, many.shuffle(seed=lite.global_rank))
    return numbers(lite, rows())


@cases.add
def streams_shuffled_under_different_seeds_are_refused(lite):
    stream = rows().to_iterable_dataset(num_shards=2)
    with pytest.raises(MisconfigurationException, match=r"different seeds.*shard=False"):
        numbers(lite, stream.shuffle(seed=lite.global_rank).map(dict))
    return numbers(lite, split_dataset_by_node(stream.shuffle(seed=0), lite.global_rank, 2))


@pytest.mark.parametrize("name", cases)
def test_each_row_is_seen_once(name):
    first, second = cases.results(name)
    assert sorted(first + second) == list(range(8))
