import functools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lite import LightningLite, MisconfigurationException, seed_everything
from lite.nested import walk
from lite.seed import pl_worker_init_function, random_state, set_random_state
from tests.support import on_ranks


def draw():
    return random.random(), float(np.random.rand()), torch.rand(()).item()


class Draws(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return draw()


def test_seeds_all_three_generators_and_sets_two_variables():
    before = dict(os.environ)
    assert LightningLite.seed_everything(3) == 3
    assert dict(os.environ.items() - before.items()) == {"PL_GLOBAL_SEED": "3", "PL_SEED_WORKERS": "1"}
    first = draw()
    assert seed_everything() == 3
    assert draw() == first


@pytest.mark.parametrize("seed", [-1, 2**32, "many"])
def test_a_bad_seed(seed):
    with pytest.raises(MisconfigurationException, match="whole number"):
        seed_everything(seed)


def test_loaders_get_the_worker_function_unless_they_have_one():
    lite = LightningLite("cpu")
    seed_everything(3)
    given = lite.setup_dataloaders(DataLoader(Draws())).worker_init_fn
    assert isinstance(given, functools.partial) and given.func is pl_worker_init_function
    assert lite.setup_dataloaders(DataLoader(Draws(), worker_init_fn=print)).worker_init_fn is print
    seed_everything(3, workers=False)
    assert lite.setup_dataloaders(DataLoader(Draws())).worker_init_fn is None


def test_each_worker_of_each_rank_differs_in_each_epoch_and_repeats_between_runs():
    def run(lite):
        seed_everything(3)
        loader = lite.setup_dataloaders(DataLoader(Draws(), num_workers=2))
        return [value.item() for _ in range(2) for batch in loader for value in batch]

    first, second = on_ranks(run)
    assert len({*first, *second}) == 24
    assert on_ranks(run) == [first, second]


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_a_snapshot_is_few_values_and_brings_every_draw_back(bits, request):
    def draws():
        return random.gauss(0, 1), np.random.randn(), *draw()  # each leaves a normal value cached

    request.addfinalizer(functools.partial(np.random.set_bit_generator, np.random.get_bit_generator()))
    np.random.set_bit_generator(bits(0))
    draws()
    state, expected = random_state(), draws()
    set_random_state(state)
    assert draws() == expected
    assert len(list(walk(state))) < 20
