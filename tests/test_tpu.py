"""Runs where torch_xla is installed: `make oldest-test` uses its CPU backend."""

import importlib.util

import pytest
import torch

from lite import LightningLite, MisconfigurationException
from tests.conformance.plain import Plain
from tests.conformance.scenarios import SCENARIOS
from tests.conformance.test_resume import run
from tests.support import assert_close, run_python, write_script

installed = importlib.util.find_spec("torch_xla") is not None
needs_xla = pytest.mark.skipif(not installed, reason="needs torch_xla")


@pytest.mark.skipif(installed, reason="torch_xla is installed")
def test_its_absence_names_the_extra():
    with pytest.raises(MisconfigurationException, match=r"lite-torch\[tpu\]"):
        LightningLite("tpu")


@needs_xla
def test_one_device_only():
    assert LightningLite("tpu").device == LightningLite(tpu_cores=1).device == torch.device("xla:0")
    with pytest.raises(MisconfigurationException, match="one TPU device"):
        LightningLite("tpu", devices=8)


@needs_xla
@pytest.mark.parametrize(
    "name", ["adamw_with_groups", "frozen_and_shared_parameters", "clipping_by_norm", "gan", "windows_over_101_samples"]
)
def test_same_answer(name):
    assert_close(LightningLite("tpu").launch(SCENARIOS[name]), SCENARIOS[name](Plain()), 1e-5)


@needs_xla
def test_resume(tmp_path):
    straight = LightningLite("tpu").launch(run, 7, save=[(3, tmp_path / "c", False)])
    for accelerator in ("tpu", "cpu"):
        assert_close(LightningLite(accelerator).launch(run, 7, tmp_path / "c"), straight, 1e-5)


@needs_xla
def test_autosave_resumes_dropout(tmp_path):
    def train(lite, folder, steps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Dropout(0.5))
        model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        importlib.import_module("torch_xla").manual_seed(0)
        saver = lite.autosave(folder, {"model": model, "optimizer": optimizer}, every=10)
        while saver.steps < steps:
            lite.backward(model(torch.ones(32, device=lite.device)).sum())
            optimizer.step()
            optimizer.zero_grad()
            saver.step()
        return lite.full_state_dict(model)

    LightningLite("tpu").launch(train, tmp_path / "a", 2)
    assert (tmp_path / "a" / "step-000000002.ckpt").exists()
    assert_close(*(LightningLite("tpu").launch(train, tmp_path / name, 4) for name in "ab"))


@needs_xla
def test_autosave_finds_nan(tmp_path):
    def diverge(lite):
        model = lite.setup(torch.nn.Linear(32, 32))
        saver = lite.autosave(tmp_path, {"model": model}, every=1)
        model.module.weight.data[3, 5] = torch.nan
        saver.step()

    with pytest.raises(FloatingPointError):
        LightningLite("tpu").launch(diverge)


IMPORTING_XLA = """
import torch
import torch_xla.distributed.xla_backend
from torch.nn.utils import clip_grad_norm_

from lite import LightningLite


def train(lite):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 1, bias=False))
    for weight in net.parameters():
        torch.nn.init.ones_(weight)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=1.0))
    lite.backward(model(torch.tensor([[1.0, 2.0]])).sum() / 64)
    norm = clip_grad_norm_(model.parameters(), 1.0)
    lite.print(f"norm {{64 * float(norm):.3f}}")


LightningLite("cpu", {arguments}).launch(train)
"""


@needs_xla
@pytest.mark.parametrize("arguments", ["precision='16-mixed'", "strategy='mesh:replicate=2,shard=2', devices=4"])
def test_what_its_import_replaces_in_torch_changes_no_result(tmp_path, arguments):
    script = write_script(tmp_path, IMPORTING_XLA.format(arguments=arguments))
    assert f"norm {28**0.5:.3f}" in run_python(script).stdout
