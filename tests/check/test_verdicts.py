"""What a verdict assumes, and differences that the user accepts."""

import re

import pytest

from tests.check.scripts import CORRECT, TOKENS, edited
from tests.support import ROOT

SCALED_RATE = {"lr=0.01": "lr=0.01 * lite.world_size"}
LOCAL_STATISTIC = {
    "model, optimizer =": 'net.register_buffer("peak", torch.zeros(6))\nmodel, optimizer =',
    "lite.backward(loss)": "lite.backward(loss)\nnet.peak += x.square().mean(0)",
}


def test_the_verdict_says_what_it_assumed(check):
    code, output = check(CORRECT, steps=1)
    assert code == 0
    assert "This assumes `reproducible=True`, which the script does not pass. Without it, BatchNorm" in output
    assert "This assumes batches of 8 on one process, as 2 share(s) of 4. As written, one process takes 4." in output
    as_checked = {"devices=1": "reproducible=True", "batch_size=4": "batch_size=8 // lite.data_parallel_size"}
    code, output = check(edited(CORRECT, as_checked), steps=1)
    assert (code, "assumes" in output) == (0, False)


@pytest.mark.parametrize(("divisor", "expected_code"), [("world_size", 1), ("data_parallel_size", 0)])
def test_a_batch_size_that_differs_on_a_mesh(check, divisor, expected_code):
    on_a_mesh = {
        "batch_size=4": f"batch_size=8 // lite.{divisor}",
        "nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)": "nn.Tanh()",
        "import torch.nn.functional as F": "import torch.nn.functional as F\nfrom lite.strategies import MeshStrategy",
        '"ddp_fork", devices=1': 'MeshStrategy(tensor=2, tensor_plan={"0": "colwise", "2": "rowwise"}, '
        'start_method="fork"), 2',
    }
    code, output = check(edited(CORRECT, on_a_mesh), steps=1)
    assert code == expected_code
    assert ("Divide by `lite.data_parallel_size`" in output) == bool(expected_code)


def test_a_mean_over_tokens_is_named_where_all_tokens_have_the_same_loss(check):
    edit = {
        ', weight=lambda batch: (batch["labels"] != -100).sum()': "",
        "net[1].weight = net[0].weight": "nn.init.zeros_(net[1].weight), nn.init.zeros_(net[1].bias)",
    }
    code, output = check(edited(TOKENS, edit), steps=1)
    assert (code, "differs in the gradients" in output) == (1, True)
    assert "a mean over tokens without `weight=`" in output


def test_an_accepted_difference_passes_and_hides_no_other(check):
    code, output = check(edited(CORRECT, SCALED_RATE), "--accept", "lr", "--accept", "initial_lr", steps=2)
    assert (code, "All 2 steps agree in all else." in output) == (0, True)
    assert "Not compared from there on, since they follow from it: weights." in output
    code, output = check(edited(CORRECT, LOCAL_STATISTIC), "--accept", "pe*", "--accept", "lr", steps=2)
    assert "No difference matched `--accept lr`." in output
    assert (code, "Accepted: a difference in `pe*`." in output, "Not compared" in output) == (0, True, False)
    code, output = check(edited(CORRECT, LOCAL_STATISTIC, SCALED_RATE), "--accept", "peak", steps=2)
    assert (code, "pass `--accept lr`" in output) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["lite.launch()", ""], ids=["as written", "without a launch"])
def test_the_readmes_script(check, launch):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    code, output = check(edited(script, {"lite.launch()": launch}), steps=4)
    assert (code, "All 4 steps agree." in output, "The resume agrees." in output) == (0, True, True)


@pytest.mark.slow
def test_a_script_that_starts_its_own_process_group(check):
    launch = 'torch.distributed.init_process_group("gloo")\nLightningLite("cpu").launch(train)'
    code, output = check(edited(CORRECT, {'LightningLite("cpu", "ddp_fork", devices=1).launch(train)': launch}))
    assert (code, "All 3 steps agree." in output) == (0, True)
