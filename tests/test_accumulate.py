import math
import random
from contextlib import nullcontext
from itertools import cycle, islice, product

import pytest
import torch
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
    data = [
        [torch.full((count,), float(value)) for count, value in row] for row in ([(1, 1), (3, 2)], [(2, 3), (4, 4)])
    ]
    assert on_ranks(lambda lite: gradients(lite, data[lite.global_rank], 2, len)) == [[pytest.approx(2.9)]] * 2


def test_a_short_last_window():
    assert on_ranks(lambda lite: gradients(lite, lite.setup_dataloaders(DataLoader(torch.ones(10))), 4)) == [[1, 1]] * 2


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_each_window_is_one_large_batch(devices):
    draw = random.Random(devices)
    settings = [(0, 1, 1), *((draw.randint(1, 30), draw.randint(1, 4), draw.randint(1, 4)) for _ in range(8))]

    def run(lite):
        for size, batch, steps in settings:
            data = torch.arange(float(size)).sin()
            expected = [window.mean().item() for window in data.split(batch * devices * steps) if size]
            loader = lite.setup_dataloaders(DataLoader(data, batch))
            assert len(lite.accumulate(loader, steps)) == len(expected)
            assert_close(gradients(lite, loader, steps), expected, 1e-6)

    on_ranks(run, devices=devices)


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


def one_ahead(batches):
    """As a prefetcher reads."""
    batches = iter(batches)
    waiting = next(batches)
    for batch in batches:
        yield waiting
        waiting = batch
    yield waiting


AROUND = {
    "tqdm": lambda loader: tqdm(loader, disable=True),
    "islice": lambda loader: islice(loader, 10),
    "zip": lambda loader: ((x + y) / 2 for x, y in zip(loader, loader, strict=True)),
    "list": list,
    "prefetcher": one_ahead,
    "cycle": lambda loader: islice(cycle(loader), 6),
}


def uneven(lite, shard=None):
    """Five samples of mean 22, with a filler on rank 1. With `shard=False`, the script has split them."""
    values = torch.tensor([1.0, 2, 3, 4, 100])
    own = values.split([3, 2])[lite.global_rank] if shard is False else values
    return lite.setup_dataloaders(DataLoader(own, 2), shard=shard)


def test_a_filler_counts_for_nothing_behind_another_iterable():
    def run(lite):
        for (name, around), shard in product(AROUND.items(), [None, False]):
            expected = [22.0] * (3 if name == "cycle" else 1)
            assert gradients(lite, around(uneven(lite, shard)), 2) == pytest.approx(expected), (name, shard)

    on_ranks(run)


def test_a_filler_that_cannot_be_found_again_is_refused():
    with pytest.raises(MisconfigurationException, match=r"cannot tell which of them is this rank's filler"):
        on_ranks(lambda lite: gradients(lite, islice(cycle(2 * x for x in uneven(lite)), 6), 2))


@pytest.mark.parametrize("sizes", [(2, 2), (2, 1)])
def test_zipped_windows_need_equal_shares(sizes):
    lite, weight = LightningLite("cpu"), torch.ones(1, requires_grad=True)
    first = lite.accumulate([torch.ones(3), torch.ones(3)], 2)
    second = lite.accumulate([torch.ones(size) for size in sizes], 2)
    with nullcontext() if sizes == (2, 2) else pytest.raises(MisconfigurationException, match="different shares"):
        for windows in zip(first, second, strict=True):
            for x, y in zip(*windows, strict=True):
                lite.backward((weight * x).mean() + (weight * y).mean())
        assert weight.grad == 2


def test_zipped_windows_one_after_the_other_have_their_own_shares():
    lite, weight = LightningLite("cpu"), torch.ones(1, requires_grad=True)
    first = lite.accumulate([torch.ones(3), torch.ones(3)], 2)
    second = lite.accumulate([torch.ones(3), torch.full((1,), 5.0)], 2)
    for windows in zip(first, second, strict=True):
        for window in windows:
            for x in window:
                lite.backward((weight * x).mean())
    assert weight.grad == 1 + 2


def test_counts_that_could_be_read_in_two_ways_need_a_weight():
    lite = LightningLite("cpu")
    time_first = [(torch.ones(length, 2), torch.ones(2)) for length in (5, 9)]
    whole, short = lite.setup_dataloaders(DataLoader(range(4), 2), DataLoader(range(3), 2))
    for batches in (lambda: time_first, lambda: zip(whole, short, strict=True)):
        with pytest.raises(MisconfigurationException, match=r"cannot tell how much each batch.*`weight=`"):
            list(lite.accumulate(batches(), 2))
        assert len(list(lite.accumulate(batches(), 2, weight=lambda batch: len(batch[1])))) == 1
        assert len(list(lite.accumulate(batches()))) == 2  # a batch that is alone has all the weight either way


@pytest.mark.parametrize("loop", ["window", "list", "plain backward", "list, weighted by the script"])
def test_a_window_whose_weights_were_not_applied_is_refused(loop):
    lite = LightningLite("cpu")
    model, optimizer = scalar_model(lite)
    backward = torch.Tensor.backward if loop == "plain backward" else lite.backward
    options = {"rescale": False} if "script" in loop else {}
    refused = pytest.raises(MisconfigurationException, match=r"without its weights.*rescale=False")
    for window in lite.accumulate([torch.ones(1), torch.ones(3)], 2):
        for x in list(window) if "list" in loop else window:
            backward(model(x.view(-1, 1)).mean(), **options)
        lite.backward(model.weight.square().sum())  # a penalty, which counts once
        with refused if loop in ("list", "plain backward") else nullcontext():
            optimizer.step()


@pytest.mark.parametrize("weight", ["tokens", lambda batch: batch > 0])
def test_a_weight_that_gives_no_number(weight):
    with pytest.raises(MisconfigurationException, match=r"`weight.*number"):
        gradients(LightningLite("cpu"), [torch.ones(2)], 1, weight)
