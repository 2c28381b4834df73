"""A plain layer on a tile gives one process's gradients, or is refused in the first step."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lite.collectives import halo_exchange
from lite.strategies.grid import TiledConv2d
from tests.conformance.plain import Plain
from tests.strategies.grid.common import complaint, on_grid, random
from tests.strategies.grid.training import Whole, grid_of
from tests.support import assert_close

FIELD = (3, 4, 8, 8)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def like(x, sequence):
    return sequence.transpose(1, 2).reshape(x.shape)


def last(layer):
    return lambda x, grid: layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def plain(layer):
    return lambda x, grid: layer(x)


def with_own_halo(x, grid):
    wide = F.pad(x, (0, 0, 1, 1)) if isinstance(grid, Whole) else halo_exchange(x, -2, 1, grid.group("h"))
    return F.avg_pool2d(wide, (3, 1), 1)


def centred_on_the_whole_field(x, grid):
    return x - grid.replicate(grid.sum(x.sum((2, 3), keepdim=True)) / 64)


def layers():
    """Each maps a tile, which is cut along the rows, to a tile."""
    torch.manual_seed(0)
    right = {
        "1x1 convolution": plain(nn.Conv2d(4, 4, 1)),
        "convolution along the uncut axis": plain(nn.Conv2d(4, 4, (1, 3), padding=(0, 1))),
        "patches": plain(nn.Conv2d(4, 4, 2, stride=2)),
        "transposed patches": plain(nn.ConvTranspose2d(4, 4, 2, stride=2)),
        "pooling without overlap": plain(nn.MaxPool2d(2)),
        "nearest neighbour": plain(nn.Upsample(scale_factor=2)),
        "pixel shuffle": plain(nn.PixelShuffle(2)),
        "frozen batch norm": plain(nn.BatchNorm2d(4).eval()),
        "channels last": last(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Softmax(-1))),
        "tokens": lambda x, grid: like(x, F.normalize(F.linear(tokens(x), torch.eye(4)), dim=-1)),
        "channels": lambda x, grid: torch.stack([x[:, 0], x[:, 1:].mean(1), *x.chunk(2, 1)[1].unbind(1)], 1),
        "shift along the uncut axis": lambda x, grid: torch.cat([x.roll(1, -1), x.flip(-1)], 1),
        "einsum": lambda x, grid: torch.einsum("bchw,dc->bdhw", x, torch.eye(4)),
        "segmentation": lambda x, grid: F.cross_entropy(x, x.argmax(1), reduction="none").unsqueeze(1),
        "own halo": with_own_halo,
        "mean of the whole field": centred_on_the_whole_field,
        "on the gathered field": lambda x, grid: grid.split(F.avg_pool2d(grid.gather(x), 3, 1, 1)),
    }
    wrong = {
        "convolution": plain(nn.Conv2d(4, 4, 3, padding=1)),
        "circular convolution": plain(nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular")),
        "transposed convolution": plain(nn.ConvTranspose2d(4, 4, 3, padding=1)),
        "convolution along the rows": lambda x, grid: F.conv1d(x.transpose(2, 3).flatten(1, 2), torch.ones(1, 32, 3)),
        "convolution in 3d": lambda x, grid: F.conv3d(x[:, None], torch.ones(1, 1, 1, 3, 1))[:, 0],
        "patches across the cut": plain(nn.Conv2d(4, 4, 3, stride=3)),
        "pooling": lambda x, grid: F.max_pool2d(x, 3, 1, 1),
        "adaptive pooling": plain(nn.AdaptiveAvgPool2d(2)),
        "bilinear": plain(nn.Upsample(scale_factor=2, mode="bilinear")),
        "unfold": plain(nn.Unfold(3)),
        "batch norm": plain(nn.BatchNorm2d(4)),
        "instance norm": plain(nn.InstanceNorm2d(4)),
        "group norm": plain(nn.GroupNorm(2, 4)),
        "layer norm": lambda x, grid: F.layer_norm(x, x.shape[1:]),
        "norm by hand": lambda x, grid: x - x.mean((2, 3), keepdim=True),
        "squeeze and excitation": lambda x, grid: x * F.adaptive_avg_pool2d(x, 1).sigmoid(),
        "attention": lambda x, grid: like(x, F.scaled_dot_product_attention(*[tokens(x)[:, None]] * 3)[:, 0]),
        "attention by hand": lambda x, grid: like(x, (tokens(x) @ tokens(x).mT).softmax(-1) @ tokens(x)),
        "pairs of rows": lambda x, grid: (x.unsqueeze(2) * x.unsqueeze(3)).flatten(2, 3),
        "running sum": lambda x, grid: x.cumsum(2),
        "spectrum": lambda x, grid: torch.fft.fft2(x).real,
        "shift": lambda x, grid: x.roll(1, -2),
        "differences": lambda x, grid: x[:, :, 1:] - x[:, :, :-1],
        "padding": lambda x, grid: F.pad(x, (1, 1, 1, 1), "reflect"),
    }
    return right, wrong


RIGHT, WRONG = layers()
LOSSES = {
    "a mean over the tile": (lambda tile, weight: F.mse_loss(tile, tile.detach() + 1), "`mse_loss` over one tile"),
    "the root of a share": (lambda tile, weight: tile.square().sum().sqrt(), "`sqrt` over one tile"),
    "a count of the tile": (lambda tile, weight: tile.sum() / (tile > 0).sum(), "`div` over one tile"),
    "a penalty on a share": (lambda tile, weight: tile.sum() + weight.square().sum(), "once per tile"),
    "a hidden graph": (lambda tile, weight: checkpoint(torch.sin, tile, use_reentrant=True).sum(), "use_reentrant"),
}


def first_layer(lite):
    torch.manual_seed(1)
    conv = nn.Conv2d(4, 4, 3, padding=1)
    return lite.setup(conv if isinstance(lite, Plain) else TiledConv2d(conv, grid_of(lite)))


def gradient(lite, layer):
    grid, model = grid_of(lite), first_layer(lite)
    output = layer(model(grid.split(random(0, *FIELD))), grid)
    output.max(), output.mean(), output[..., 0, 0]  # what a script logs is its own business
    lite.backward(output.sin().flatten(1).sum(1).mean() / 100)
    return model.weight.grad


def train_on(lite, loss):
    model = first_layer(lite)
    lite.backward(loss(model(lite.strategy.grid.split(random(0, *FIELD))), model.weight))


def evaluate(lite, layer):
    grid = lite.strategy.grid
    first_layer(lite)
    with torch.inference_mode():
        return grid.gather(layer(grid.split(random(0, *FIELD)), grid))


def never_split(lite):
    torch.manual_seed(1)
    model = lite.setup(nn.Conv2d(4, 4, 3))
    lite.backward(model(random(0, *FIELD)).square().mean())
    return model.weight.grad


def plain_backward(lite):
    model = first_layer(lite)
    optimizer = lite.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
    model(lite.strategy.grid.split(random(0, *FIELD))).sum().backward()
    optimizer.step()


def everything(lite):
    found = {"never split": never_split(lite)}
    for name, layer in RIGHT.items():
        found[name] = gradient(lite, layer), complaint(functools.partial(evaluate, lite, layer))
    for name, layer in WRONG.items():
        found[name] = [complaint(functools.partial(run, lite, layer)) for run in (gradient, evaluate)]
    for name, (loss, _) in LOSSES.items():
        found[name] = complaint(functools.partial(train_on, lite, loss))
    return found | {"plain backward": complaint(functools.partial(plain_backward, lite))}


@functools.cache
def results():
    return on_grid(everything, h=2, w=1)


@pytest.mark.parametrize("name", RIGHT)
def test_a_layer_that_needs_no_other_tile_is_right(name):
    for found in results():
        assert_close(found[name][0], gradient(Plain(), RIGHT[name]), 1e-5)
        assert found[name][1] == "no error"


@pytest.mark.parametrize("name", WRONG)
def test_a_layer_that_needs_another_tile_is_refused_in_training_and_evaluation(name):
    for rank, found in enumerate(results()):
        for error in found[name]:
            assert error.startswith(f"MisconfigurationException: On rank {rank}, `") and "`grid." in error


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_whose_shares_do_not_add_up_is_refused(name):
    assert all(LOSSES[name][1] in found[name] for found in results())


def test_an_input_that_was_never_split_counts_once():
    assert_close([found["never split"] for found in results()], [never_split(Plain())] * 2, 1e-6)


def test_a_plain_backward_is_refused():
    assert all("Call `lite.backward(loss)`" in found["plain backward"] for found in results())


def test_sync_batch_norm_takes_the_statistics_of_the_whole_field():
    def run(lite, norm):
        grid = grid_of(lite)
        torch.manual_seed(0)
        model = lite.setup(nn.Sequential(nn.Conv2d(4, 4, 1), norm(4)))
        lite.backward(model(grid.split(random(0, 3, 4, 7, 8))).exp().sum() / 1000)
        return [parameter.grad for parameter in model.parameters()], model[1].running_var

    assert_close(on_grid(run, nn.SyncBatchNorm, h=2, w=1), [run(Plain(), nn.BatchNorm2d)] * 2, 1e-5)


def test_an_optimizer_sees_the_whole_loss_of_its_closure():
    def run(lite):
        grid, model = grid_of(lite), first_layer(lite)
        optimizer = lite.setup_optimizers(torch.optim.SGD(model.parameters(), 0.0))

        def closure(finish):
            share = model(grid.split(random(0, *FIELD))).square().sum() / 100
            lite.backward(share)
            return finish(share.detach())

        return [optimizer.step(functools.partial(closure, finish)) for finish in (torch.clone, grid.sum)]

    assert_close(on_grid(run, h=2, w=1), [run(Plain())] * 2, 1e-5)


def test_only_the_first_steps_are_watched():
    def run(lite):
        grid, model, depths = lite.strategy.grid, first_layer(lite), []
        for _ in range(5):
            loss = model(grid.split(random(0, *FIELD))).sum()
            depths.append(torch._C._len_torch_dispatch_stack())
            lite.backward(loss)
        return depths

    assert on_grid(run, h=2, w=1) == [[1, 1, 1, 0, 0]] * 2
