"""Checkpoints that a released Lite wrote. Never replace these files: a new format version gets new ones."""

from pathlib import Path

import pytest

from tests.conformance.plain import Plain
from tests.conformance.test_resume import run
from tests.support import assert_close, on_ranks

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize(("strategy", "devices"), [("single_device", 1), ("ddp", 2), ("fsdp", 2)])
@pytest.mark.parametrize("name", ["version-1.ckpt", "version-1-packed-generators.ckpt", "version-1-sharded"])
def test_training_goes_on_from_step_three(name, strategy, devices):
    resumed = on_ranks(run, 7, FIXTURES / name, strategy=strategy, devices=devices)
    assert_close(resumed, [run(Plain(), 7)] * devices, 1e-5)
