"""Lite takes back what passes draw beside training, but never so that the script gets the same numbers twice."""

import random

import pytest
import torch
from torch.utils.data import DataLoader

from lite import LightningLite, seed_everything


@pytest.fixture
def lite():
    lite = LightningLite("cpu")
    model = torch.nn.Linear(1, 1)
    lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    seed_everything(0)
    return lite


def epoch(lite, loader, draw):
    drawn = []
    for _ in loader:
        drawn.append(draw())
        lite.backward(torch.ones(1, requires_grad=True).sum())
    return tuple(drawn)


def noise():
    return torch.rand(()).item()


def test_peeks_in_a_row_do_not_all_get_the_same_batch(lite):
    loader = lite.setup_dataloaders(DataLoader(range(1000), shuffle=True))
    assert len({next(iter(loader)).item() for _ in range(4)}) >= 3


def test_rounds_with_gradients_on_draw_different_numbers(lite):
    loader = lite.setup_dataloaders(DataLoader(range(2)))
    assert len({noise() for _ in range(3) for _ in loader}) == 6


def test_a_seed_after_a_validation_holds_although_the_script_has_drawn_since(lite):
    training, validation = lite.setup_dataloaders(DataLoader(range(2)), DataLoader(range(2)))
    epoch(lite, training, random.random)
    with torch.no_grad():
        list(validation)
    seed_everything(5)
    random.random()
    expected = random.Random(5)
    expected.random()
    assert epoch(lite, training, random.random) == (expected.random(), expected.random())


def test_a_validation_under_a_fixed_state_does_not_make_the_epochs_alike(lite):
    training, validation = lite.setup_dataloaders(DataLoader(range(2)), DataLoader(range(2)))
    noise()
    fixed = torch.get_rng_state()
    noise()
    epochs = set()
    for _ in range(4):
        epochs.add(epoch(lite, training, noise))
        with torch.no_grad(), torch.random.fork_rng():
            torch.set_rng_state(fixed)
            list(validation)
    assert len(epochs) == 4
