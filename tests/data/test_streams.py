import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lite import CollectiveError, MisconfigurationException, seed_everything
from lite.data import overlap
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


def test_a_stream_that_knows_nothing_of_ranks(capfd):
    found = on_ranks(lambda lite: [two_passes(lite, range(size), 2) for size in (8, 7, 1)], devices=3)
    assert found == [[list(range(size)) for size in (8, 7, 1)]] * 3
    assert capfd.readouterr().err.count("dealt out") == 1


def test_a_stream_that_splits_itself(capfd):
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


def test_streams_that_start_alike_and_go_on_apart():
    with pytest.raises(CollectiveError, match=r"began alike.*shard=False"):
        on_ranks(lambda lite: two_passes(lite, [0, *range(1 + lite.global_rank, 7, 2)]))


def test_streams_of_unequal_length_end_together():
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


class Shuffled(IterableDataset):
    """Draws from all three generators, and goes on drawing as it is read."""

    def __iter__(self):
        left = torch.randperm(11).tolist()
        np.random.shuffle(left)
        while left:
            yield left.pop(random.randrange(len(left)))


def epochs_of_shuffled(lite, seed, noise, **options):
    seed_everything(seed)
    loader, orders = lite.setup_dataloaders(DataLoader(Shuffled(), 2), **options), []
    for _ in range(3):
        batches = []
        for batch in loader:
            batches.append(batch)
            noise()
        orders.append(loader.gather(torch.cat(batches)).tolist())
    return orders


@pytest.mark.parametrize("shard", [None, True])
def test_a_dealt_stream_shuffles_alike_although_the_ranks_draw_differently(shard):
    def run(lite):
        def noise():
            return [(torch.rand(1), random.random()) for _ in range(1 + lite.global_rank)]

        return epochs_of_shuffled(lite, lite.global_rank, noise, shard=shard)

    orders = on_ranks(run)[0]
    assert [sorted(order) for order in orders] == [list(range(11))] * 3
    assert len(set(map(tuple, orders))) == 3


def test_a_dealt_stream_has_the_order_of_one_process_with_rank_zeros_seed():
    def run(lite):
        return epochs_of_shuffled(lite, lite.global_rank, lambda: None, shard=True)

    assert on_ranks(run) == on_ranks(run, devices=1) * 2


def test_one_rank_alone_reads_a_stream_that_is_left_alone():
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(Stream(range(3))), replace_sampler=False)
        return torch.cat(list(loader)).tolist() if lite.is_global_zero else None

    assert on_ranks(run) == [[0, 1, 2], None]


class Noise(IterableDataset):
    def __iter__(self):
        return (torch.randn(16) for _ in range(8))


def test_the_loop_does_not_draw_the_numbers_of_its_own_batch():
    def run(lite):
        seed_everything(0)
        loader = lite.setup_dataloaders(DataLoader(Noise(), batch_size=None), shard=True)
        return [torch.equal(batch, torch.randn_like(batch)) for batch in loader]

    assert on_ranks(run) == [[False] * 4] * 2


def test_streams_that_may_differ_by_chance_are_refused():
    def run(lite):
        seed_everything(0)
        with pytest.raises(MisconfigurationException, match=r"generators that differ.*shard=True"):
            list(lite.setup_dataloaders(DataLoader(Shuffled(), 2, num_workers=1)))
        seeded_by_rank = Stream(range(lite.global_rank, 8))
        seeded_by_rank.generator = random.Random(lite.global_rank)
        with pytest.raises(MisconfigurationException, match="generators that differ"):
            list(lite.setup_dataloaders(DataLoader(seeded_by_rank)))
        own = DataLoader(Stream(range(lite.global_rank, 8, 2)), 2, num_workers=1)
        return torch.cat(list(lite.setup_dataloaders(own))).tolist()

    assert on_ranks(run) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_shuffles_of_all_samples_under_each_ranks_own_seed_are_no_split():
    def run(lite):
        for size, batch, most_steps in [(6, 2, 3), (20_000, 64, 16), (10**7, 1024, 16)]:
            items = random.Random(lite.global_rank).sample(range(size), min(size, 20_000))
            steps = 0
            with pytest.raises(MisconfigurationException, match=r"samples in common.*shard=False"):
                for _ in lite.setup_dataloaders(DataLoader(Stream(items), batch)):
                    steps += 1
            assert steps <= most_steps
        twins = [index - (index % 100 == 99) for index in range(4000)]  # neighbours that are equal
        assert len(list(lite.setup_dataloaders(DataLoader(Stream(twins[lite.global_rank :: 2]), 100)))) == 20
        digits = random.Random(lite.global_rank).choices(range(10), k=200)  # parts with many duplicates
        return len(torch.cat(list(lite.setup_dataloaders(DataLoader(Stream(digits), 8)))))

    assert on_ranks(run) == [200, 200]


@pytest.mark.parametrize("workers", [0, 1])
def test_shuffles_that_begin_with_nothing_in_common_are_refused_later_and_after_a_peek(workers, monkeypatch):
    monkeypatch.setattr(overlap, "_KEPT_SAMPLES", 64)

    def run(lite):
        def loader(files):
            samples = [1000 * file + row for file in files for row in range(256)]
            return lite.setup_dataloaders(DataLoader(Stream(samples), 128, num_workers=workers))

        shuffled = loader([[0, 1, 2, 3, 4, 5, 6, 7], [7, 6, 5, 4, 3, 2, 1, 0]][lite.global_rank])
        next(iter(shuffled))
        with pytest.raises(MisconfigurationException, match="samples in common"):
            list(shuffled)
        return len(list(loader(range(lite.global_rank, 8, 2))))

    assert on_ranks(run) == [8, 8]


def test_a_split_whose_parts_happen_to_share_a_few_duplicates_goes_on():
    def run(lite):
        samples = list(range(lite.global_rank, 80_000, 2))
        start = 34_000 + 3000 * lite.global_rank
        samples[start : start + 50] = range(-50, 0)
        return len(list(lite.setup_dataloaders(DataLoader(Stream(samples), 1000))))

    assert on_ranks(run) == [40, 40]


class Graphs:
    """Its first dimension counts nodes, and it has no length."""

    def __init__(self, graphs):
        self.nodes = torch.cat(graphs)
        self.sizes = [len(graph) for graph in graphs]


class Rows:
    def __init__(self, rows):
        self.x = torch.stack(rows)


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_a_batch_class_behind_a_loader_subclass_is_weighted_by_its_arrays():
    def run(lite):
        model = lite.setup(nn.Linear(1, 1, bias=False))
        for batch in lite.setup_dataloaders(Wrapping(Stream(torch.arange(3.0).view(3, 1)), 2, collate_fn=Rows)):
            lite.backward(model(batch.x).mean())
        return model.weight.grad.item()

    assert on_ranks(run) == pytest.approx([1, 1])


class Pooling(nn.Linear):
    def forward(self, graphs):
        return torch.stack([part.sum() for part in super().forward(graphs.nodes).split(graphs.sizes)])


GRAPHS = [torch.arange(size + 1.0).view(-1, 1) for size in range(7)]


def test_a_batch_class_of_the_scripts_own_is_counted_gathered_and_cast():
    def run(lite):
        net = Pooling(1, 1, bias=False)
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.0))
        own = GRAPHS[:2] + GRAPHS[4:6] if lite.is_global_zero else GRAPHS[2:4] + GRAPHS[6:]
        found = []
        for graphs, shard, workers in ((GRAPHS, None, 0), (GRAPHS, True, 1), (own, False, 0)):
            plain = DataLoader(Stream(graphs), 2, collate_fn=Graphs, num_workers=workers)
            loader = lite.setup_dataloaders(plain, shard=shard)
            for cut in (zip, lite.accumulate, lambda batches: lite.accumulate(iter(batches))):
                for window in cut(loader):
                    for batch in window:
                        lite.backward(model(batch).mean())
                    optimizer.step()
                    found.append(net.weight.grad.item())
                    optimizer.zero_grad()
            assert loader.gather([size for batch in loader for size in batch.sizes]) == list(range(1, 8))
        return found

    sums = torch.stack([graph.sum() for graph in GRAPHS])
    assert_close(on_ranks(run, precision=64), [[part.mean().item() for part in sums.split(4)] * 9] * 2, 1e-5)
