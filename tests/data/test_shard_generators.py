"""Ranks that were seeded alike draw their own dropout, noise and augmentation, and workers resume exactly."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info
from tqdm import tqdm

from lite import LightningLite, seed_everything
from tests.support import Cases, on_ranks

SIZE = 16
cases = Cases()


def draws():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


class Augmented(Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        worker = get_worker_info()
        assert worker is None or type(worker.dataset) is Augmented
        return torch.tensor(draws())


def train(lite):
    lite.backward(torch.ones(1, requires_grad=True).sum())


def epochs(batches, step=lambda: None):
    """What loading has drawn, what the loop's body has, and what the script has between the epochs."""
    loaded, in_body, between = [], [], []
    for _ in range(2):
        for batch in batches():
            loaded += batch.tolist()
            in_body.append(draws())
            step()
        between.append(draws())
    return loaded, in_body, between


def case(make, around=lambda lite, loader: loader):
    def run(lite):
        seed_everything(0, workers=False)
        loader = lite.setup_dataloaders(make())
        return epochs(lambda: around(lite, loader), lambda: train(lite))

    return run


def evaluation(lite):
    seed_everything(0)
    loader = lite.setup_dataloaders(DataLoader(Augmented(), 2, shuffle=True))
    return epochs(lambda: loader)


def windows_of_a_bar(lite, loader):
    return (batch for window in lite.accumulate(tqdm(loader, disable=True), 3) for batch in window)


cases.functions |= {
    "in the main process": case(lambda: DataLoader(Augmented(), 2, shuffle=True)),
    "in a worker": case(lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1)),
    "in windows": case(lambda: DataLoader(Augmented(), 2, shuffle=True), windows_of_a_bar),
    "evaluation": torch.no_grad()(evaluation),
    "own sampler": case(lambda: DataLoader(Augmented(), 2, sampler=DistributedSampler(Augmented()))),
}


@pytest.mark.parametrize("name", cases)
def test_each_shard_draws_its_own_numbers(name):
    (loaded, in_body, between), (other_loaded, other_in_body, other_between) = cases.results(name)
    assert all(len(set(column)) == 2 * SIZE for column in zip(*loaded, *other_loaded, strict=True))
    assert len({noise for noise, *_ in in_body + other_in_body}) == SIZE
    assert [choices for _, *choices in in_body] == [choices for _, *choices in other_in_body]
    assert between == other_between


@pytest.mark.parametrize(("name", "workers"), [("in the main process", 0), ("in a worker", 1)])
def test_rank_zero_draws_plain_pytorchs_numbers(name, workers):
    seed_everything(0)
    plain = DataLoader(Augmented(SIZE // 2), 2, shuffle=True, num_workers=workers)
    assert cases.results(name)[0] == epochs(lambda: plain)


def test_a_rank_may_leave_an_evaluation_early_or_iterate_its_own_samplers_loader_alone():
    def run(lite):
        seed_everything(0)
        dealt, own = lite.setup_dataloaders(
            DataLoader(Augmented(), 2), DataLoader(Augmented(), 2, sampler=DistributedSampler(Augmented()))
        )
        with torch.no_grad():
            lengths = [len(list(islice(dealt, 2 if lite.global_rank else None)))]
        if lite.is_global_zero:
            lengths += [len(next(iter(own))), len(list(own))]
        for _ in dealt:
            train(lite)
        return lengths, lite.all_reduce(1, reduce_op="sum"), torch.rand(()).item()

    first, second = on_ranks(run)
    assert (first[0], second[0]) == ([4, 2, 4], [2])
    assert first[1:] == second[1:]


def test_the_generators_are_common_after_a_break_and_its_spelling_changes_nothing(tmp_path):
    def script(lite, make, keeps=False, draws_between=False, resumes=False, in_body=lambda: torch.rand(()).item()):
        seed_everything(int(resumes))
        state, kept, drawn = {"loader": lite.setup_dataloaders(make())}, [], []
        if resumes:
            lite.load(tmp_path / "saved", state)
        for steps in (1, 2) if resumes else (3, 2):
            kept.append(iter(state["loader"]))
            for step, batch in enumerate(islice(kept[-1], steps)):
                drawn.append((batch.tolist(), in_body()))
                train(lite)
                if step == 1 and steps == 3:
                    lite.save(state, tmp_path / "saved")
            if not keeps:
                kept.clear()
            drawn.append(torch.rand(()).item() if draws_between else None)
        return drawn

    def run(lite):
        found = []
        for make in (
            lambda: DataLoader(range(SIZE)),
            lambda: DataLoader(range(SIZE), sampler=DistributedSampler(range(SIZE))),
        ):
            assert script(lite, make) == script(lite, make, keeps=True)
            for options in ({}, {"in_body": bool}):
                straight = script(lite, make, draws_between=True, **options)
                assert script(lite, make, draws_between=True, resumes=True, **options) == straight[2:]
                found.append(straight)
        return found

    for first, second in zip(*on_ranks(run), strict=True):
        assert first[3] == second[3] != first[6] == second[6]
        assert first[4][1] is False or first[4][1] != second[4][1]


def test_generators_that_the_script_has_seeded_by_rank_are_left_alone():
    def run(lite):
        seed_everything(lite.global_rank)
        loader = lite.setup_dataloaders(DataLoader(Augmented(), 2))
        return epochs(lambda: loader, lambda: train(lite))

    seed_everything(1)
    assert on_ranks(run)[1] == epochs(lambda: DataLoader(Augmented(SIZE // 2), 2))


class EveryOther(IterableDataset):
    """A sampler or stream that shuffles as it goes, and keeps this rank's half."""

    def __init__(self, rank, blocks):
        self.rank, self.blocks = rank, blocks

    def __len__(self):
        return SIZE // 2

    def __iter__(self):
        for block in torch.arange(SIZE).chunk(self.blocks):
            yield from block[torch.randperm(len(block))][self.rank :: 2].tolist()


def test_data_that_splits_itself_still_shuffles_alike(tmp_path):
    def run(lite):
        seed_everything(0)
        outer = lite.setup_dataloaders(DataLoader(range(4)))
        sampled = DataLoader(range(SIZE), 2, sampler=EveryOther(lite.global_rank, 1))
        own = lite.setup_dataloaders(sampled, DataLoader(EveryOther(lite.global_rank, 4), 2), shard=False)
        for _ in outer:
            for loader in own:
                seen = [(loader.gather(batch).tolist(), torch.rand(3))[0] for batch in loader]
                assert sorted(sample for batch in seen for sample in batch) == list(range(SIZE))

        stream, seen = own[1], []
        for batch in stream:
            seen.append((batch.tolist(), draws()))
            train(lite)
            if len(seen) == 2:
                lite.save({"stream": stream}, tmp_path / "saved")
        between = draws()
        lite.load(tmp_path / "saved", {"stream": stream})
        assert [(batch.tolist(), draws(), train(lite))[:2] for batch in stream] == seen[2:]
        return between

    first, second = on_ranks(run)
    assert first == second


def test_the_ranks_of_one_shard_stay_alike():
    first, beside_first, second, beside_second = on_ranks(
        cases.functions["in the main process"], strategy="mesh:tensor=2", devices=4
    )
    assert first == beside_first != second == beside_second


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_go_on_with_their_numbers_after_a_resume(persistent, tmp_path):
    def run(resume=None):
        lite = LightningLite("cpu")
        seed_everything(0 if resume is None else 1)
        plain = DataLoader(Augmented(5), shuffle=True, num_workers=2, persistent_workers=persistent)
        state = {"loader": lite.setup_dataloaders(plain), "steps": 0}
        if resume is not None:
            lite.load(tmp_path / str(resume), state)
        loaded = []
        while state["loader"].epoch < 2:
            for batch in state["loader"]:
                train(lite)
                loaded.append(batch.tolist())
                state["steps"] += 1
                if resume is None:
                    lite.save(state, tmp_path / str(state["steps"]))
        state["loader"]._reader.loader._iterator = None  # the garbage collector would end the workers slowly
        return loaded

    straight = run()
    for stop in (1, 5, 8):
        assert run(stop) == straight[stop:], stop


def test_the_collate_fn_of_a_stream_that_splits_itself_draws_by_shard():
    def masking(samples):
        return torch.tensor([[samples.pop(), *draws()] for _ in range(len(samples))])

    def run(lite, shard):
        seed_everything(0)
        loader = lite.setup_dataloaders(DataLoader(EveryOther(lite.global_rank, 4), 2, collate_fn=masking), shard=shard)
        rows = []
        for batch in loader:
            rows += batch.tolist()
            train(lite)
            if len(rows) == 4:
                state = loader.state_dict()
        loader.load_state_dict(state)
        assert torch.cat(list(loader)).tolist() == rows[4:]
        return rows

    for first, second in zip(*on_ranks(lambda lite: [run(lite, shard) for shard in (None, False)]), strict=True):
        assert [len(set(column)) for column in zip(*first, *second, strict=True)] == [SIZE] * 4
