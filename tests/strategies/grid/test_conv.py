import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import MisconfigurationException
from lite.strategies.grid import Grid, TiledConv2d
from tests.strategies.grid.common import GRIDS, complaint, on_grid, serial_results, tiled_errors

FIELD = (2, 4, 13, 10)
CASES = {
    "3x3": (FIELD, {"kernel_size": 3, "padding": 1}),
    "129 rows": ((1, 4, 129, 6), {"kernel_size": 5, "padding": 2, "bias": False}),
    "1x1": (FIELD, {"kernel_size": 1}),
    "valid": (FIELD, {"kernel_size": (5, 2), "padding": "valid"}),
    "same with an even kernel": (FIELD, {"kernel_size": (4, 2), "padding": "same", "padding_mode": "replicate"}),
    "stride": (FIELD, {"kernel_size": 3, "stride": (2, 3), "padding": 1}),
    "stride that skips rows": (FIELD, {"kernel_size": 1, "stride": 3}),
    "patches": (FIELD, {"kernel_size": 4, "stride": 4}),
    "halo wider than a tile": (FIELD, {"kernel_size": 3, "dilation": 8, "padding": 8, "groups": 2}),
    "more padding than needed": (FIELD, {"kernel_size": 3, "padding": (15, 3)}),
    "circular": (FIELD, {"kernel_size": 5, "padding": 2, "stride": 2, "padding_mode": "circular"}),
    "reflect": (FIELD, {"kernel_size": 5, "padding": (8, 2), "padding_mode": "reflect"}),
    "unbatched": (FIELD[1:], {"kernel_size": 3, "padding": 1}),
    "periodic in w": (FIELD, {"kernel_size": 3, "padding": 1}),
}


class WrapsInLongitude(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (1, 1, 0, 0), "circular"), self.weight, self.bias, padding=(1, 0))


@functools.cache
def serial(name):
    torch.manual_seed(0)
    shape, options = CASES[name]
    conv = (WrapsInLongitude if name == "periodic in w" else nn.Conv2d)(4, 6, **options)
    return conv, serial_results(conv, shape)


@functools.cache
def results(h, w):
    references = {name: serial(name) for name in CASES}

    def compare(lite):
        grid, errors = lite.strategy.grid, {}
        for name, (conv, expected) in references.items():
            plain = nn.Conv2d(4, 6, **CASES[name][1])
            plain.load_state_dict(conv.state_dict())
            tiled = TiledConv2d(plain, grid, periodic="w" if name == "periodic in w" else ())
            errors[name] = tiled_errors(lite, tiled, expected)
        errors["too small"] = complaint(lambda: TiledConv2d(nn.Conv2d(1, 1, 4), grid)(grid.split(torch.ones(1, 4, 4))))
        return errors

    return on_grid(compare, h=h, w=w)


@pytest.mark.parametrize(("h", "w"), [*GRIDS, (3, 1)])
def test_output_and_gradients_equal_conv2d(h, w):
    for errors in results(h, w):
        assert {name: errors[name] for name in CASES if max(errors[name].values()) > 1e-5} == {}
        assert "1 outputs, too few" in errors["too small"]


def test_it_keeps_the_parameters_and_their_names():
    conv = nn.Conv2d(1, 2, 3)
    tiled = TiledConv2d(conv, Grid())
    assert tiled.weight is conv.weight
    assert list(tiled.state_dict()) == list(conv.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TiledConv2d(nn.ConvTranspose2d(1, 1, 3), Grid()), "takes a Conv2d"),
        (lambda: TiledConv2d(nn.Conv2d(1, 1, 3), None), "lite.strategy.grid"),
        (lambda: TiledConv2d(nn.LazyConv2d(1, 3), Grid()), "plain parameter"),
        (lambda: TiledConv2d(nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 3)), Grid()), "plain parameter"),
        (lambda: TiledConv2d(type("Own", (nn.Conv2d,), {"forward": abs})(1, 1, 3), Grid()), "own forward"),
        (lambda: TiledConv2d(nn.Conv2d(1, 1, 3), Grid(), periodic="x"), "periodic='x'"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(MisconfigurationException, match=message):
        make()
