"""The mesh's sizes, and what large models need on the shard axis."""

import ctypes
import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lite import LightningLite, MisconfigurationException
from lite.errors import CollectiveError
from lite.strategies import FSDPStrategy, MeshStrategy, ModelParallelStrategy
from tests.conformance.mesh_loops import muon, prepare, train, train_plainly
from tests.conformance.mesh_models import VOCABULARY, llama, loss_of, qwen, slow, tokens
from tests.support import assert_close, on_ranks, run_python, write_script

M_MMAP_THRESHOLD = -3

# Sizes


def sizes_of(strategy, devices):
    mesh = LightningLite(accelerator="cpu", strategy=strategy, devices=devices).strategy.job.mesh
    return {axis.name: axis.size for axis in mesh.axes if axis.size > 1}


def test_the_open_size_takes_the_rest():
    assert sizes_of("mesh", 3) == sizes_of("fsdp", 3) == {"shard": 3}
    assert sizes_of("mesh:tensor=2, pipeline=2", 8) == {"pipeline": 2, "shard": 2, "tensor": 2}
    assert sizes_of(MeshStrategy(replicate=-1, shard=1, tensor=2), 6) == {"replicate": 3, "tensor": 2}
    assert sizes_of(MeshStrategy(tensor=2, device_mesh=(2, 2)), 8) == {"replicate": 2, "shard": 2, "tensor": 2}
    assert sizes_of(ModelParallelStrategy(print), 4) == {"tensor": 4}
    assert sizes_of(ModelParallelStrategy(print, tensor_parallel_size=2), 4) == {"shard": 2, "tensor": 2}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "mesh:tensor=3", "needs a multiple of 3 processes, but the job has 4"),
        (lambda: "mesh:shard=2,tensor=4", "needs 8 processes"),
        (lambda: "mesh:tensor=-1", "only one size may be -1"),
        (lambda: "mesh:tensor=0", "positive"),
        (lambda: "mesh:tenser=2", "cannot be read at 'tenser=2'"),
        (lambda: "mesh:tensor=2,tensor=2", "at most once"),
        (lambda: MeshStrategy(tensor=2.0), "positive"),
        (lambda: MeshStrategy(shard=2, device_mesh=(2, 2)), "Pass one"),
        (lambda: FSDPStrategy(tensor=2), "Use `MeshStrategy`"),
        (lambda: ModelParallelStrategy(print, 3, 2), "data_parallel_size=3, tensor_parallel_size=2 needs 6"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_before_the_launch(make, message):
    with pytest.raises(MisconfigurationException, match=message):
        sizes_of(make(), 4)


@slow
def test_lite_run_takes_the_string(tmp_path):
    source = """
        import torch
        from lite import LightningLite

        lite = LightningLite()
        lite.launch()
        layer = lite.setup(torch.nn.TransformerEncoderLayer(8, 2, 12))
        layer(torch.ones(3, 2, 8))
        lite.print("rows:", len(layer.linear1.weight.to_local()))
    """
    flags = ("--accelerator", "cpu", "--devices", 2, "--strategy", "mesh:tensor=2")
    assert "rows: 6" in run_python("-m", "lite", "run", *flags, write_script(tmp_path, source)).stdout


# The meta device


class Scaled(nn.Module):
    """Its `reset_parameters` changes a child's weight and sets a buffer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("positions", torch.empty(5), persistent=False)

    def reset_parameters(self):
        self.layer.linear2.weight.data.mul_(1e-3)
        self.positions = torch.arange(5.0)


def on_meta(build):
    with torch.device("meta"):
        return build()


def from_initializers(lite):
    scaled, _ = prepare(lite, functools.partial(on_meta, Scaled))
    assert_close(scaled.positions, torch.arange(5.0))
    model, optimizer = prepare(lite, functools.partial(on_meta, qwen))
    assert_close(model.model.rotary_emb.inv_freq, qwen().model.rotary_emb.inv_freq)
    return dict(lite.full_state_dict(scaled)), dict(lite.full_state_dict(model)), train(lite, model, optimizer)


@slow
def test_a_model_on_the_meta_device_starts_alike_on_every_mesh():
    scaled, start, trained = LightningLite(accelerator="cpu").launch(from_initializers)
    assert 0 < scaled["layer.linear2.weight"].abs().max() < 1e-3
    assert_close(scaled["norm.running_var"], torch.ones(8))
    assert 0.15 < start["model.layers.0.mlp.up_proj.weight"].std() < 0.25  # the configuration's `initializer_range`
    assert not torch.equal(*(start[f"model.layers.{index}.mlp.up_proj.weight"] for index in range(2)))
    assert_close(start["lm_head.weight"], start["model.embed_tokens.weight"])
    for strategy, devices in (("fsdp", 2), ("mesh:shard=2,tensor=2", 4)):
        for result in on_ranks(from_initializers, strategy=strategy, devices=devices):
            assert_close(result[:2], (scaled, start))
            assert_close(result[2], trained, 1e-5)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@slow
def test_no_rank_holds_a_model_from_the_meta_device_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))  # a temporary copy would fail

    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(60)))  # 240 MB

    def run(lite):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)  # or glibc keeps what is freed
        lite.setup(on_meta(lambda: nn.Linear(2, 2)))(torch.ones(2))  # for the imports
        before = peak_megabytes()
        with lite.init_module():
            model = lite.setup(on_meta(build))
        with torch.no_grad():
            assert model(torch.ones(1024)).isfinite().all()
        return peak_megabytes() - before

    assert max(on_ranks(run, strategy="fsdp", devices=4)) < 120


def test_a_model_on_the_meta_device_takes_a_checkpoint_or_says_what_is_missing(tmp_path):
    class Bare(nn.Module):
        def __init__(self, persistent=True):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 3))
            self.register_buffer("mean", torch.randn(3), persistent=persistent)

        def forward(self):
            return self.weight - self.mean

    def run(lite):
        source = lite.setup(Bare())
        lite.save({"model": source}, tmp_path / "saved", sharded=True)
        model = lite.setup(on_meta(Bare))
        with pytest.raises(MisconfigurationException, match=r"\['weight', 'mean'\] were never initialized"):
            model()
        lite.load(tmp_path / "saved", {"model": model})
        assert_close(model(), source())
        with pytest.raises(MisconfigurationException, match=r"mean is on the meta device.*reset_parameters"):
            lite.setup(on_meta(lambda: Bare(persistent=False)))

    on_ranks(run, strategy="fsdp")


# Experts and optimizers


class Routed(nn.Module):
    """Routes each sample by its first token. One expert is never chosen, and most are idle on some rank."""

    def __init__(self):
        super().__init__()
        self.specialists = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, hidden, choices):
        output = hidden.clone()
        for index in choices.unique().tolist():
            output[choices == index] += self.specialists[index](hidden[choices == index]).tanh()
        return output


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.blocks = nn.ModuleList(Routed() for _ in range(2))
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, batch):
        hidden = self.embedding(batch)
        for block in self.blocks:
            hidden = block(hidden, batch[:, 0] % 5)
        return self.head(hidden)


@pytest.mark.parametrize("sync_every_backward", [False, True])
def test_experts_that_a_rank_leaves_unused(sync_every_backward):
    """With momentum and weight decay, a gradient of zeros in place of none would show."""
    strategy = FSDPStrategy(sync_every_backward=sync_every_backward)
    for result in on_ranks(lambda lite: train(lite, *prepare(lite, Mixture)), strategy=strategy):
        weights, norms = result
        expected_weights, expected_norms = train_plainly(Mixture)
        assert_close(norms, expected_norms, 1e-5)
        assert_close(weights, expected_weights, 1e-5)


def test_ranks_that_run_different_units_get_an_error():
    def run(lite):
        model = lite.setup(Routed())
        lite.backward(model(torch.ones(1, 8), torch.tensor([lite.global_rank])).sum())

    with pytest.raises(CollectiveError, match=r"(?s)specialists.0.*specialists.1.*same units.*auto_wrap_policy"):
        on_ranks(run, strategy="fsdp")


def test_muon_and_adafactor_give_ddps_weights_and_resume_under_it(tmp_path):
    def one_pass(lite, model, optimizer):
        """Clipping and windows add up in each strategy's own order, and Muon's bf16 would magnify that last bit."""
        for batch in lite.setup_dataloaders(DataLoader(tokens(), 4)):
            lite.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return dict(lite.full_state_dict(model))

    def run(lite, source, target):
        results = []
        for name, make_optimizer in (("muon", muon), ("adafactor", torch.optim.Adafactor)):
            model, optimizer = prepare(lite, functools.partial(llama, num_hidden_layers=1), make_optimizer)
            state = {"model": model, "optimizer": optimizer}
            results.append(one_pass(lite, model, optimizer))
            if target:
                lite.save(state, tmp_path / f"{target}-{name}", sharded=True)
            lite.load(tmp_path / f"{source}-{name}", state)
            results.append(one_pass(lite, model, optimizer))
        return results

    sharded = on_ranks(run, "fsdp", "fsdp", strategy="fsdp")[0]
    assert_close(sharded, on_ranks(run, "fsdp", None, strategy="ddp")[0], 1e-6)
