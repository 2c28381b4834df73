"""Every sample counts once, in the order that one plain process would draw."""

import gc
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    Subset,
    WeightedRandomSampler,
)

from lite import LightningLite, MisconfigurationException, seed_everything
from lite.data import dealer
from tests.support import forked, on_ranks, wait_until


class ShuffledInPlace(Sampler):
    def __init__(self, size):
        self.indices = list(range(size))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Ragged:
    """A batch sampler that is no Sampler, and draws from a generator of its own."""

    def __init__(self, size):
        self.size, self.generator = size, np.random.default_rng(5)

    def __len__(self):
        return len(self._cuts())

    def _cuts(self):
        return list(itertools.pairwise(sorted({*range(0, self.size, 5), *range(0, self.size, 3), self.size})))

    def __iter__(self):
        order = self.generator.permutation(self.size).tolist()
        return iter([order[start:stop] for start, stop in self._cuts()])


def own_generator():
    return torch.Generator().manual_seed(4)


PER_SAMPLE = {
    "sequential": lambda n: {},
    "shuffled": lambda n: {"shuffle": n > 0},
    "own generator": lambda n: {"shuffle": n > 0, "generator": own_generator()},
    "with replacement": lambda n: {"sampler": RandomSampler(range(n), True, 2 * n, own_generator())} if n else {},
    "weighted": lambda n: {"sampler": WeightedRandomSampler(range(1, n + 1), n + 2)} if n else {},
    "custom": lambda n: {"sampler": ShuffledInPlace(n)},
    "list": lambda n: {"sampler": list(range(n))[::-2]},
}
PER_BATCH = {
    "ragged": lambda n: {"batch_sampler": Ragged(n)},
    "torch's": lambda n: {"batch_sampler": BatchSampler(ShuffledInPlace(n), 3, drop_last=False)},
    "unbatched": lambda n: {"batch_size": None, "shuffle": n > 0},
}
KINDS = [*PER_SAMPLE, *PER_BATCH]


def make_loader(kind, size, batch, drop_last=False, **options):
    if kind in PER_BATCH:
        return DataLoader(torch.arange(size), **PER_BATCH[kind](size), **options)
    return DataLoader(torch.arange(size), batch, drop_last=drop_last, **PER_SAMPLE[kind](size), **options)


def as_list(batch):
    return batch.reshape(-1).tolist()


def plain_rounds(kind, size, batch, devices, drop_last=False, epochs=2, **options):
    """Per epoch, the samples of each step of one plain process with the combined batch."""
    seed_everything(0)
    loader = make_loader(kind, size, batch * devices, drop_last, **options)
    passes = [[as_list(samples) for samples in loader] for _ in range(epochs)]
    group = devices if kind in PER_BATCH else 1
    return [[sum(one[start : start + group], []) for start in range(0, len(one), group)] for one in passes]  # noqa: RUF017


def dealt_rounds(lite, kind, size, batch, drop_last=False, **options):
    seed_everything(lite.global_rank)
    loader, passes = lite.setup_dataloaders(make_loader(kind, size, batch, drop_last, **options)), []
    for epoch in range(2):
        assert loader.epoch == epoch
        rounds, seen, real = [], [], 0
        for samples in map(as_list, loader):
            rounds.append(loader.gather(samples))
            seen += samples
            real += 0 if loader.is_filler else len(samples)
        assert len(rounds) == len(loader)
        whole = [sample for one in rounds for sample in one]
        assert loader.gather(torch.tensor(seen, dtype=torch.int64)).tolist() == whole
        assert lite.all_reduce(real, reduce_op="sum") == len(whole)
        passes.append(rounds)
    return passes


EDGES = [("shuffled", 0, 2, False), ("shuffled", 1, 2, False), ("ragged", 2, 1, False), ("sequential", 101, 8, False)]


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
def test_the_ranks_together_take_one_processs_steps(devices):
    draw = random.Random(devices)
    drawn = [(kind, draw.randint(0, 25), draw.randint(1, 5), draw.random() < 0.5) for kind in KINDS]
    settings = drawn + EDGES
    found = on_ranks(lambda lite: [dealt_rounds(lite, *setting) for setting in settings], devices=devices)
    for position, (kind, size, batch, drop_last) in enumerate(settings):
        expected = plain_rounds(kind, size, batch, devices, drop_last)
        assert [of_rank[position] for of_rank in found] == [expected] * devices, settings[position]


@pytest.mark.parametrize("devices", [1, 2])
def test_with_workers(devices):
    kinds = ["shuffled", "ragged", "unbatched"]
    settings = [(kind, {"num_workers": 1, "persistent_workers": keep}) for kind in kinds for keep in (False, True)]
    found = on_ranks(lambda lite: [dealt_rounds(lite, kind, 13, 2, **more) for kind, more in settings], devices=devices)
    assert found == [[plain_rounds(kind, 13, 2, devices, **more) for kind, more in settings]] * devices


def test_an_order_that_needs_several_messages(monkeypatch):
    monkeypatch.setattr(dealer, "_CHUNK", 5)
    settings = list(itertools.product(["custom", "ragged"], [23, 24]))
    found = on_ranks(lambda lite: [dealt_rounds(lite, kind, size, 2) for kind, size in settings])
    assert found == [[plain_rounds(kind, size, 2, 2) for kind, size in settings]] * 2


def test_a_sampler_that_is_all_but_endless():
    def run(lite):
        loader = DataLoader(range(5), 2, sampler=RandomSampler(range(5), True, 10**12))
        return len(next(iter(lite.setup_dataloaders(loader))))

    assert on_ranks(run) == [2, 2]


def seen_by(lite, loader, **options):
    return [as_list(batch) for batch in lite.setup_dataloaders(loader, **options)]


@pytest.mark.parametrize(("size", "mean"), [(5, 2.0), (1, 0.0)])
def test_an_evaluation_counts_each_sample_once(size, mean):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(torch.arange(float(size))))
        values = loader.gather(torch.cat(list(loader)))
        return values.tolist(), values.mean().item()

    assert on_ranks(run) == [(list(range(size)), mean)] * 2


def test_a_custom_sampler_is_dealt_in_turn():
    result = on_ranks(lambda lite: seen_by(lite, DataLoader(range(8), 4, sampler=range(7, -1, -1))))
    assert result == [[[7, 5, 3, 1]], [[6, 4, 2, 0]]]


def test_whole_batches_are_dealt_and_their_sampler_is_not_made_again():
    class Fixed:
        made = 0

        def __init__(self):
            Fixed.made += 1

        def __len__(self):
            return 4

        def __iter__(self):
            return iter([[0], [1, 2], [3, 4, 5], [6, 7]])

    result = on_ranks(lambda lite: (seen_by(lite, DataLoader(range(8), batch_sampler=Fixed())), Fixed.made))
    assert result == [([[0], [3, 4, 5]], 1), ([[1, 2], [6, 7]], 1)]


@pytest.mark.parametrize("size", [8, 7])
def test_a_distributed_sampler_is_not_split_again(size):
    """Its own padding is left out of `gather`."""

    def run(lite):
        sampler = DistributedSampler(range(size))
        loader = lite.setup_dataloaders(DataLoader(range(size), 3, sampler=sampler))
        assert loader.sampler is sampler
        passes = [torch.cat(list(loader)) for _ in range(2)]
        in_loop = [sample for batch in loader for sample in loader.gather(batch).tolist()]
        assert not torch.equal(*passes) and sorted(in_loop) == list(range(size))
        return len(passes[0]), sorted(loader.gather(torch.cat(list(loader))).tolist())

    assert on_ranks(torch.no_grad()(run)) == [(4, list(range(size)))] * 2


def test_data_that_the_script_has_split():
    splits = [[[0, 1, 2], [3, 4, 5]], [[0], [1, 2, 3, 4, 5]], [[], [0, 1, 2, 3, 4, 5]]]

    def run(lite):
        for shares, shard in itertools.product(splits, [None, False]):
            loader = lite.setup_dataloaders(DataLoader(Subset(range(6), shares[lite.global_rank]), 2), shard=shard)
            batches = list(loader)
            assert len(batches) == (len(shares[1]) + 1) // 2
            assert sorted(loader.gather(torch.cat(batches)).tolist()) == list(range(6))

    on_ranks(run)


def test_subsets_from_different_seeds_are_refused():
    with pytest.raises(MisconfigurationException, match="overlap"):
        on_ranks(lambda lite: seen_by(lite, DataLoader(Subset(range(6), [0, 1 + lite.global_rank]))))


def test_set_epoch_fixes_the_order_by_seed_and_epoch():
    def orders_of(lite, kind, epochs):
        seed_everything(1)
        loader, orders = lite.setup_dataloaders(make_loader(kind, 20, 2)), []
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            orders.append(loader.gather(torch.cat(list(loader))).tolist())
        return orders

    def run(lite):
        return {kind: (orders_of(lite, kind, range(4)), orders_of(lite, kind, [3])) for kind in kinds}

    kinds = ["shuffled", "own generator", "weighted"]
    found = on_ranks(run)[0]
    for kind, (orders, late_start) in found.items():
        assert len({tuple(order) for order in orders}) == 4
        assert late_start == orders_of(LightningLite("cpu"), kind, [3]) == orders[3:]
    assert found["shuffled"][0][0] == list(DistributedSampler(range(20), 1, 0, seed=1))


def test_which_sampler_the_loader_shows():
    sampler = RandomSampler(range(4))
    one, two = LightningLite("cpu"), LightningLite("cpu", devices=2)
    assert one.setup_dataloaders(DataLoader(range(4), sampler=sampler)).sampler is sampler
    for flag in ("replace_sampler", "use_distributed_sampler"):
        assert two.setup_dataloaders(DataLoader(range(4), sampler=sampler), **{flag: False}).sampler is sampler
    shuffled, plain = two.setup_dataloaders(DataLoader(range(4), shuffle=True), DataLoader(range(4), 2))
    assert isinstance(shuffled.sampler, DistributedSampler) and isinstance(plain.sampler, DistributedSampler)
    assert (shuffled.sampler.shuffle, plain.sampler.shuffle, plain.batch_size, len(plain)) == (True, False, 2, 1)
    assert plain.device == torch.device("cpu")
    assert two.setup_dataloaders(DataLoader(range(4)), move_to_device=False).device is None


def test_a_loader_set_up_before_the_launch():
    lite = forked()
    loader = lite.setup_dataloaders(DataLoader(range(4)))
    assert lite.launch(lambda lite: lite.all_gather(torch.cat(list(loader))).tolist()) == [[0, 2], [1, 3]]


def test_an_untouched_loader_may_run_on_one_rank():
    def run(lite):
        return seen_by(lite, DataLoader(range(2), 2), replace_sampler=False) if lite.is_global_zero else None

    assert on_ranks(run) == [[[0, 1]], None]


def test_one_process_does_not_ask_for_the_length():
    class Costly:
        def __getitem__(self, index):
            return index

        def __len__(self):
            raise AssertionError

    assert seen_by(LightningLite("cpu"), DataLoader(Costly(), sampler=[1])) == [[1]]


class Opaque:
    def __init__(self, numbers):
        self.numbers = numbers


def test_a_sampler_without_a_length():
    class Endless(Sampler):
        def __iter__(self):
            return itertools.count()

    def run(lite):
        endless = lite.setup_dataloaders(DataLoader(range(4), sampler=Endless()))
        finite = lite.setup_dataloaders(DataLoader(range(7), 2, sampler=iter(range(7)), collate_fn=Opaque))
        return next(iter(endless)).item(), finite.gather([n for batch in finite for n in batch.numbers])

    assert run(LightningLite("cpu")) == (0, list(range(7)))
    assert on_ranks(run) == [(0, list(range(7))), (1, list(range(7)))]


def test_gathering_nested_results():
    def gathered(lite, size):
        loader = lite.setup_dataloaders(DataLoader([(n, f"s{n}") for n in range(size)], 2))
        batches, rounds = [], []
        for batch in loader:
            rounds.append(loader.gather(batch))
            batches += [] if loader.is_filler else [batch]
        numbers, names = [n for ns, _ in batches for n in ns], [name for _, ss in batches for name in ss]
        whole = loader.gather({"names": names, "deep": (np.array(numbers, np.int64), [torch.ones(n) for n in numbers])})
        in_loop = [name for _, names in rounds for name in names]
        return whole["names"], in_loop, whole["deep"][0].tolist(), [len(ones) for ones in whole["deep"][1]]

    for of_rank in on_ranks(lambda lite: {size: gathered(lite, size) for size in (7, 5, 1)}):
        for size, found in of_rank.items():
            names = [f"s{number}" for number in range(size)]
            assert found == (names, names, list(range(size)), list(range(size)))


@pytest.mark.parametrize("devices", [1, 2])
def test_results_of_the_wrong_length(devices):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(range(4 * devices), 2))
        results = torch.cat(list(loader))
        with pytest.raises(MisconfigurationException, match=r"got 3 results on rank 0, but the pass had 4 samples"):
            loader.gather(results[:3] if lite.is_global_zero else results)

    on_ranks(run, devices=devices)


@pytest.mark.parametrize("devices", [1, 2])
def test_workers_end_when_a_plain_loaders_would(devices):
    def run(lite):
        gc.disable()
        try:
            counts = []
            for persistent in (False, True):
                loader = lite.setup_dataloaders(
                    make_loader("shuffled", 40, 2, num_workers=1, persistent_workers=persistent)
                )
                next(iter(loader))
                counts.append(len(multiprocessing.active_children()) - before)
            del loader
            # The watchdog's thread may hold a frame, and with it the loader, for an instant.
            wait_until(lambda: len(multiprocessing.active_children()) == before, 30)
            return counts
        finally:
            gc.enable()

    before = len(multiprocessing.active_children()) if devices == 1 else 0
    assert on_ranks(run, devices=devices) == [[0, 1]] * devices


@pytest.mark.parametrize("devices", [2, 3])
def test_the_padding_of_a_distributed_sampler_does_not_train(devices):
    def loaders_of(data, drops):
        sampler = DistributedSampler(data, shuffle=False)
        yield DataLoader(data, 2, sampler=sampler, drop_last=drops)
        yield DataLoader(data, batch_sampler=BatchSampler(sampler, 2, drops))

    def run(lite):
        net = torch.nn.Linear(1, 1, bias=False)
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.0))

        def gradients(windows):
            for window in windows:
                for batch in window:
                    lite.backward(model(batch).mean())
                optimizer.step()
                yield net.weight.grad.item()
                optimizer.zero_grad()

        for size, drops in itertools.product([1, 5, 7, 11], [False, True]):
            data = torch.arange(1.0, size + 1).view(-1, 1)
            expected = [batch.mean().item() for batch in DataLoader(data, 2 * devices, drop_last=drops)]
            for plain in loaders_of(data, drops):
                loader = lite.setup_dataloaders(plain)
                assert len(loader) == len(expected)
                assert list(gradients(zip(loader))) == pytest.approx(expected)
                assert list(gradients(lite.accumulate(loader, samples=2 * devices))) == pytest.approx(expected)
                if len(expected) > 1:
                    steps = gradients(zip(loader))
                    next(steps)
                    optimizer.zero_grad()
                    resumed = lite.setup_dataloaders(plain)
                    resumed.load_state_dict(loader.state_dict())
                    steps.close()
                    assert list(gradients(zip(resumed))) == pytest.approx(expected[1:])
        untouched = DataLoader(range(1), sampler=DistributedSampler(range(1)))
        loader = lite.setup_dataloaders(untouched, replace_sampler=False)
        return [loader.is_filler for _ in loader]

    assert on_ranks(run, devices=devices) == [[False]] * devices
