"""`init_module` under FSDP and stage 3."""

import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from lite import MisconfigurationException
from tests.support import assert_close, on_ranks

WIDTH = 768
LAYERS = 24


class Particular(nn.Module):
    """Its weights are not what `reset_parameters` would give."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(301, 128)
        self.places = nn.Parameter(torch.randn(200, 128) * 0.1)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 256), 2, enable_nested_tensor=False)
        self.head = nn.Linear(128, 301)
        self.head.weight = self.words.weight
        nn.init.trunc_normal_(self.body.layers[1].linear1.weight, std=0.02)
        self.words.weight.data /= self.words.weight.norm().item()
        self.register_buffer("angles", torch.arange(5.0).cos())


def deep():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    for layer in model:
        nn.init.normal_(layer.weight)
    return model


def cloned():
    layer = nn.TransformerEncoderLayer(WIDTH // 2, 2, WIDTH // 2)
    return nn.TransformerEncoder(layer, 16, enable_nested_tensor=False)


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def test_the_weights_are_those_of_plain_construction_on_rank_zero():
    def build(context, seed):
        torch.manual_seed(seed)
        with context:
            model = Particular()
        nn.init.orthogonal_(model.places)
        return model, torch.rand(3)

    def run(lite):
        model, draws = build(lite.init_module(), lite.global_rank)
        expected = build(torch.device("cpu"), 0)[0].state_dict()
        assert_close(draws, build(torch.device("cpu"), lite.global_rank)[1])
        assert_close(lite.full_state_dict(lite.setup(model)), expected)

    on_ranks(run, strategy="fsdp", devices=3)


def test_empty_init_draws_nothing_and_then_loads(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(200, 201), nn.Linear(201, 200))

    def run(lite):
        before = torch.get_rng_state()
        with lite.init_module(empty_init=True):
            model = build()
        assert torch.equal(torch.get_rng_state(), before)
        assert model[0].weight.dtype == torch.bfloat16
        model = lite.setup(model)
        lite.load_raw(tmp_path / "weights", model)
        return lite.full_state_dict(model)

    weights = build().bfloat16().state_dict()
    torch.save(weights, tmp_path / "weights")
    assert_close(on_ranks(run, strategy="fsdp", precision="bf16-true"), [weights] * 2)


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak memory counter")
@pytest.mark.parametrize(
    ("build", "strategy"),
    [(deep, "fsdp"), (cloned, "fsdp"), pytest.param(deep, "deepspeed_stage_3", marks=pytest.mark.slow)],
)
def test_no_rank_holds_the_whole_model(build, strategy):
    def run(lite):
        lite.setup(nn.Linear(2, 2))  # the first use of the engine takes memory of its own
        Path("/proc/self/clear_refs").write_text("5")
        idle = peak_bytes()
        with lite.init_module():
            model = build()
        size, built = sum(parameter.nbytes for parameter in model.parameters()), peak_bytes() - idle
        lite.setup(model)
        return built / size, (peak_bytes() - idle) / size

    for built, sharded in on_ranks(run, strategy=strategy, devices=4):
        assert built < 0.25
        assert sharded < 0.75


def test_a_full_disk_names_the_fix_and_leaves_nothing(tmp_path):
    def run(lite):
        os.environ["TMPDIR"] = str(tmp_path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        with pytest.raises(MisconfigurationException, match="TMPDIR"), lite.init_module():
            deep()

    on_ranks(run, strategy="fsdp")
    assert not list(tmp_path.iterdir())
