"""Same script, same answer on a grid; and the losses for which that cannot hold are refused."""

import functools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite.strategies import GridStrategy
from tests.conformance.plain import Plain
from tests.strategies.grid.common import complaint, on_grid, random
from tests.strategies.grid.training import (
    FIELD,
    WAYS,
    Net,
    grid_of,
    loader,
    prepare,
    share_of_mse,
    train,
    train_in_windows,
)
from tests.support import assert_close, on_ranks

# With a batch of 4, the last one is uneven for 11 samples, and for 9 it leaves the second data rank a filler.
WINDOWS = [("share", 11), ("share", 9), ("head_on_the_gathered_output", 11), ("head_on_the_gathered_output", 9)]
LAYOUTS = [(1, 2, 2), (2, 1, 2)]


def evaluate(lite):
    grid, (model, _) = grid_of(lite), prepare(lite, "share")
    data = loader(lite, 9)
    with torch.no_grad():
        outputs = torch.cat([grid.gather(model.body(grid.split(x))) for x, _ in data])
    return outputs if isinstance(lite, Plain) else data.gather(outputs)


def input_gradient(lite):
    model, _ = prepare(lite, "gathered")
    grid, x = grid_of(lite), random(0, 1, 2, *FIELD).requires_grad_()
    lite.backward((grid.gather(model.body(grid.split(x))) + x).square().sum())
    return x.grad


def clipped(lite):
    model, optimizer = prepare(lite, "head_on_the_gathered_output")
    lite.backward(model(*next(iter(loader(lite, 8)))))
    return lite.clip_gradients(model, optimizer, max_norm=0.01), [
        parameter.grad for parameter in model.head.parameters()
    ]


def with_an_optimizer_that_is_not_set_up_and_clamping(lite):
    torch.manual_seed(0)
    net = Net(grid_of(lite), *WAYS["head_on_the_gathered_output"])
    model = lite.setup(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for x, y in loader(lite, 8):
        lite.backward(model(x, y))
        optimizer.step()
        optimizer.zero_grad()
        with nullcontext() if isinstance(lite, Plain) else lite.whole_weights(model), torch.no_grad():
            net.head[0].weight.clamp_(-0.2, 0.2)
    return lite.full_state_dict(model)


OTHERS = {
    function.__name__: function
    for function in (evaluate, input_gradient, clipped, with_an_optimizer_that_is_not_set_up_and_clamping)
}


def everything(lite):
    results = {name: train(lite, name) for name in WAYS} | {
        window: train_in_windows(lite, *window) for window in WINDOWS
    }
    return results | {name: function(lite) for name, function in OTHERS.items()}


@functools.cache
def results(layout):
    if layout is None:
        return everything(Plain())
    data, h, w = layout
    return on_grid(everything, h=h, w=w, data=data)


@pytest.mark.parametrize("name", [*WAYS, *WINDOWS, *OTHERS], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_grid_equals_one_process(layout, name):
    ranks = [of_rank[name] for of_rank in results(layout)]
    assert_close(ranks[0], results(None)[name], 1e-6)
    assert_close(ranks, [ranks[0]] * len(ranks))


def test_all_three_axes_at_once():
    actual = on_grid(train_in_windows, "whole_in_the_middle", 9, data=2, h=2, w=2)
    assert_close(actual, [train_in_windows(Plain(), "whole_in_the_middle", 9)] * 8, 1e-6)


def two_outputs(lite):
    def both(net, grid, x, y):
        tile = net.body(grid.split(x))
        return tile, net.head(grid.gather(tile))

    torch.manual_seed(0)
    model = lite.setup(Net(grid_of(lite), both, "body head point"))
    x, y = next(iter(loader(lite, 4)))
    tile, whole = model(x, y)
    lite.backward(share_of_mse(model.grid, tile, y) + F.mse_loss(whole, y))
    return [parameter.grad for parameter in model.parameters()]


def test_ddp_options_apply():
    actual = on_ranks(two_outputs, strategy=GridStrategy(h=2, find_unused_parameters=True))
    assert_close(actual, [two_outputs(Plain())] * 2, 1e-6)


def compiled(lite):
    torch.manual_seed(0)
    net = Net(grid_of(lite), *WAYS["head_on_the_gathered_output"])
    model = lite.setup(net if isinstance(lite, Plain) else torch.compile(net, backend="aot_eager"))
    lite.backward(model(*next(iter(loader(lite, 4)))))
    return [parameter.grad for parameter in model.parameters()]


def test_a_compiled_model():
    assert_close(on_grid(compiled, h=1, w=2), [compiled(Plain())] * 2, 1e-6)


def test_shares_that_happen_to_be_equal_stay_shares():
    def gradients(lite):
        grid, model, found = lite.strategy.grid, lite.setup(nn.Linear(1, 1, bias=False)), []
        for x in ([[1.0], [2.0]], [[3.0], [3.0]]):
            tile = model(grid.split(torch.tensor(x), h=0, w=None))
            grid.gather(tile.detach())
            lite.backward(tile.sum())
            found.append(model.weight.grad.item())
            model.zero_grad()
        return found

    assert on_grid(gradients, h=2, w=1) == [[3.0, 6.0]] * 2


def test_summing_a_share_for_the_log_leaves_it_a_share():
    def gradient(lite):
        grid, model = lite.strategy.grid, lite.setup(nn.Linear(1, 1, bias=False))
        share = model(grid.split(torch.full((2, 1), 3.0), h=0, w=None)).sum()
        grid.sum(share.detach())
        lite.backward(share)
        return model.weight.grad.item()

    assert on_grid(gradient, h=2, w=1) == [6, 6]


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": False}])
def test_gradients_add_up_over_backward_passes(options):
    def gradients(lite):
        model, found = lite.setup(nn.Linear(1, 1, bias=False)), []
        for paused in (False, False, True, False):
            with lite.no_backward_sync(model, enabled=paused):
                lite.backward(model(lite.strategy.grid.split(torch.tensor([[1.0], [2.0]]), h=0, w=None)).sum())
            found += [] if paused else [model.weight.grad.item()]
        return found

    assert on_ranks(gradients, strategy=GridStrategy(h=2, **options)) == [[3, 6, 12]] * 2


def test_losses_with_wrong_gradients_are_refused():
    def mistakes(lite):
        grid, (net, _) = lite.strategy.grid, prepare(lite, "share")
        x = random(0, 1, 2, *FIELD)
        for _ in range(3):  # the graph is checked in every step, and not only in the first
            lite.backward(net(x, x))
        tile = net.body(grid.split(x))
        losses = {
            "a whole tensor meets a tile in `SubBackward0`": (tile - grid.sum(tile.sum())).square().sum(),
            "a whole tensor meets a tile in `DivBackward0`": tile.sum() / grid.sum(tile.square().sum()),
            "meets a tile in `MulBackward0`": (tile.sum() + grid.gather(tile).sum()) * net.body[0].bias[0],
            "meets a tile in `AddBackward0`": grid.sum(tile.sum() + grid.gather(tile).sum()),
            "meets a tile in `MaximumBackward0`": torch.maximum(tile.sum(), grid.gather(tile).sum()),
            "a whole tensor is used as a tile": net.body(grid.gather(tile)).sum(),
            "a tile is split again": grid.split(tile).sum(),
            "differs along 'h'": grid.gather(tile)[:, :, grid.rank("h")].square().sum(),
            "add a tile's term as `grid.sum(term)`": (grid.sum(tile.sum()) * grid.split(x)).square().sum(),
        }
        return {message: complaint(functools.partial(lite.backward, loss)) for message, loss in losses.items()}

    for found in on_grid(mistakes, h=2, w=1):
        assert {message: error for message, error in found.items() if message not in error} == {}


def test_a_head_on_a_frozen_body_that_differs_between_tiles_is_refused():
    def run(lite):
        grid, head = lite.strategy.grid, lite.setup(nn.Linear(2, 1))
        whole = grid.gather(grid.split(torch.ones(2, 2)))
        return complaint(lambda: lite.backward(head(whole + grid.rank("h")).square().sum()))

    assert all("follows a gather" in error for error in on_grid(run, h=2, w=1))


def resumable(lite, until, load=None, save=(), dropout=0.0):
    grid = grid_of(lite)
    model, optimizer = prepare(lite, "share_plus_gathered_term")
    state = {"model": model, "optimizer": optimizer, "data": loader(lite, 12), "step": 0}
    if load:
        torch.manual_seed(99)
        lite.load(load, state)
    while state["step"] < until:
        for x, y in state["data"]:
            # Tiles differ in size, so the ranks' generators drift apart and each has to be restored.
            noise = grid.gather(F.dropout(grid.split(x), dropout))
            lite.backward(model(noise, y))
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            for step, path, sharded in save:
                if step == state["step"]:
                    lite.save(state, path, sharded=sharded)
            if state["step"] == until:
                break
    return lite.full_state_dict(model)


def test_a_resume_is_bit_identical(tmp_path):
    plan = [(2, tmp_path / "middle", False), (3, tmp_path / "epoch-end", True)]
    layout = {"data": 2, "h": 2, "w": 1}
    straight = on_grid(lambda lite: resumable(lite, 5, save=plan, dropout=0.3), **layout)
    resumed = on_grid(lambda lite: [resumable(lite, 5, path, dropout=0.3) for _, path, _ in plan], **layout)
    assert_close(resumed, [[weights] * 2 for weights in straight])


def test_a_checkpoint_opens_on_another_grid_and_in_plain_pytorch(tmp_path):
    on_grid(lambda lite: resumable(lite, 2, save=[(2, tmp_path / "c", False)]), data=2, h=2, w=1)
    for h, w in ((1, 3), (1, 1)):
        actual = on_grid(lambda lite: resumable(lite, 5, tmp_path / "c"), h=h, w=w)
        assert_close(actual, [resumable(Plain(), 5)] * w, 1e-6)
    plain, _ = prepare(Plain(), "share")
    plain.load_state_dict(torch.load(tmp_path / "c")["model"])
    assert_close(plain.state_dict(), resumable(Plain(), 2), 1e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 3e-3), ("16-mixed", 5e-4)])
def test_mixed_precision(precision, tolerance):
    actual = on_grid(train, "head_on_the_gathered_output", h=1, w=2, precision=precision)
    assert_close(actual, [train(Plain(), "head_on_the_gathered_output")] * 2, tolerance)
