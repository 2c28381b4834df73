import math
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from lite import LightningLite, MisconfigurationException
from tests.support import assert_close, on_ranks


def scalar_model(lite):
    model = nn.Linear(1, 1, bias=False)
    return lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.0))


def gradients(lite, batches, steps, weight=None):
    """Per window, the gradient of the mean of w * x."""
    (model, optimizer), found = scalar_model(lite), []
    for window in lite.accumulate(batches, steps, weight):
        for x in window:
            lite.backward(model(x.view(-1, 1)).mean())
        optimizer.step()
        found.append(model.weight.grad.item())
        optimizer.zero_grad()
    return found


def test_weighted_by_tokens():
    """Case 9."""
    data = [
        [torch.full((count,), float(value)) for count, value in row] for row in ([(1, 1), (3, 2)], [(2, 3), (4, 4)])
    ]
    assert on_ranks(lambda lite: gradients(lite, data[lite.global_rank], 2, len)) == [[pytest.approx(2.9)]] * 2


def test_a_short_last_window():
    """Case 10."""
    assert on_ranks(lambda lite: gradients(lite, lite.setup_dataloaders(DataLoader(torch.ones(10))), 4)) == [[1, 1]] * 2


@settings(max_examples=25)
@given(size=st.integers(0, 30), batch=st.integers(1, 4), devices=st.integers(1, 3), steps=st.integers(1, 4))
def test_each_window_is_one_large_batch(size, batch, devices, steps):
    data = torch.arange(float(size)).sin()
    expected = [window.mean().item() for window in data.split(batch * devices * steps) if size]

    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(data, batch))
        assert len(lite.accumulate(loader, steps)) == len(expected)
        return gradients(lite, loader, steps)

    assert_close(on_ranks(run, devices=devices), [expected] * devices, 1e-6)


def test_a_window_of_weight_zero_has_gradient_zero():
    assert on_ranks(lambda lite: gradients(lite, [torch.ones(0)] * 2, 2)) == [[0.0]] * 2


def test_a_model_that_sits_out_the_last_batch_is_still_exchanged():
    def run(lite):
        (a, a_optimizer), (b, _) = scalar_model(lite), scalar_model(lite)
        for window in lite.accumulate([torch.tensor([1.0 + 2 * lite.global_rank])] * 2, 2):
            for model, x in zip((a, b), window, strict=True):
                lite.backward(model(x).mean())
            a_optimizer.step()
        return a.weight.grad.item(), b.weight.grad.item()

    assert on_ranks(run) == [(1.0, 1.0)] * 2


def test_leaving_a_window_early_leaves_no_scaling_behind():
    lite, x = LightningLite("cpu"), torch.ones(1, requires_grad=True)
    for window in lite.accumulate([x, x], 2):
        for _ in window:
            break
        break
    lite.backward(x.sum())
    assert x.grad == 1


def test_a_line_search_calls_its_closure_equally_often_on_all_ranks():
    def run(lite):
        model, calls = nn.Linear(1, 1, bias=False), []
        model, optimizer = lite.setup(model, torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe"))

        def closure():
            optimizer.zero_grad()
            calls.append((model(torch.ones(1)) - 10 * lite.global_rank).pow(4).sum())
            lite.backward(calls[-1])
            return calls[-1]

        optimizer.step(closure)
        return len(calls), model.weight.item()

    first, second = on_ranks(run)
    assert first == second and first[0] > 2 and first[1] == pytest.approx(5, abs=1e-2)


@pytest.mark.parametrize("options", [{"steps": 0}, {"weight": lambda batch: -1}, {"weight": lambda batch: math.nan}])
def test_bad_arguments(options):
    with pytest.raises(MisconfigurationException, match="must be"):
        list(LightningLite("cpu").accumulate([torch.ones(1)], **options))


@pytest.mark.parametrize(
    "around",
    [
        lambda loader: tqdm(loader, disable=True),
        lambda loader: islice(loader, 10),
        lambda loader: ((x + y) / 2 for x, y in zip(loader, loader, strict=True)),
    ],
)
def test_a_filler_counts_for_nothing_behind_another_iterable(around):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(torch.tensor([1.0, 2, 3, 4, 100]), 2))
        return gradients(lite, around(loader), 2)

    assert_close(on_ranks(run), [[22.0]] * 2, 1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_window_whose_weights_were_not_applied_is_pointed_out(weighted, capfd):
    lite = LightningLite("cpu")
    model, optimizer = scalar_model(lite)
    for window in lite.accumulate([torch.ones(1), torch.ones(3)], 2):
        for x in window if weighted else list(window):
            lite.backward(model(x.view(-1, 1)).mean())
        lite.backward(model.weight.square().sum())  # a penalty, which counts once
        optimizer.step()
    assert ("without its weights" in capfd.readouterr().err) != weighted


@pytest.mark.parametrize("weight", ["tokens", lambda batch: batch > 0])
def test_a_weight_that_gives_no_number(weight):
    with pytest.raises(MisconfigurationException, match=r"`weight.*number"):
        gradients(LightningLite("cpu"), [torch.ones(2)], 1, weight)
