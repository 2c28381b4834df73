"""A router's balancing loss is that of all ranks' tokens."""

import functools
import os

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from lite import MisconfigurationException
from lite.integrations.transformers_balancing import PER_ROUND
from tests.check.scripts import Checker
from tests.conformance.expert_models import loss_of, mixtral, samples, train_plainly, trained
from tests.conformance.mesh_loops import prepare
from tests.conformance.mesh_models import slow
from tests.support import ROOT, Cases, assert_close, on_ranks

DEEP = functools.partial(mixtral, num_hidden_layers=3)
JOBS = [
    ("ddp", 2),
    ("mesh:pipeline=3", 3),
    pytest.param("fsdp", 2, marks=pytest.mark.slow),
    pytest.param("deepspeed", 2, marks=pytest.mark.slow),
    pytest.param("mesh:pipeline=2,shard=2", 4, marks=slow),
]


def evaluated(lite):
    """The last of three windows has one sample, so the other ranks have a filler."""
    model, _ = prepare(lite, DEEP)
    loader = lite.setup_dataloaders(DataLoader(samples(), 8 // lite.data_parallel_size))
    with torch.no_grad():
        windows = lite.accumulate(loader, samples=8)
        return [lite.forward_backward(window, functools.partial(loss_of, model)) for window in windows]


cases = Cases(
    {
        "evaluated": evaluated,
        "one_round": functools.partial(trained, DEEP, round_size=8),
        "two_rounds": functools.partial(trained, DEEP, round_size=4),
    }
)


@pytest.mark.parametrize(("name", "round_size"), [("one_round", 8), ("two_rounds", 4)])
@pytest.mark.parametrize(("strategy", "devices"), JOBS)
def test_it_is_that_of_one_process_with_the_batches_of_all_ranks(strategy, devices, name, round_size):
    for result in cases.results(name, strategy, devices):
        assert_close(result, train_plainly(DEEP, round_size), 1e-5)


@pytest.mark.parametrize(("strategy", "devices"), JOBS)
def test_an_evaluation_in_forward_backward_has_it_too(strategy, devices):
    torch.manual_seed(0)
    plain = DEEP()
    expected = [loss_of(plain, batch).detach() for batch in DataLoader(samples(), 8)]
    assert_close(cases.results("evaluated", strategy, devices), [expected] * devices, 1e-5)


def test_a_plain_loop_has_it_too_and_one_rank_may_evaluate_alone():
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in samples()[:3]]

    def gradients(lite):
        model, _ = prepare(lite, mixtral)
        for batch in lite.setup_dataloaders(DataLoader(rows, 2)):
            lite.backward(loss_of(model, batch))
        with torch.no_grad():
            evaluated = loss_of(model, default_collate(rows)) if lite.is_global_zero else None
        with pytest.raises(MisconfigurationException, match=r"`num_items_in_batch`.*Leave the argument out"):
            model(**default_collate(rows), num_items_in_batch=9)
        return [weight.grad for weight in model.parameters()], evaluated

    torch.manual_seed(0)
    plain = mixtral()
    loss = loss_of(plain, default_collate(rows))
    loss.backward()
    assert_close(on_ranks(gradients)[0], ([weight.grad for weight in plain.parameters()], loss), 1e-5)


SCRIPT = """
import torch
from torch.utils.data import DataLoader

from lite import LightningLite
from lite.strategies import MeshStrategy
from tests.conformance.expert_models import labelled, mixtral, samples


def train(lite):
    lite.seed_everything(0)
    model = mixtral()
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loader = lite.setup_dataloaders(DataLoader(samples(), 2))
    for window in lite.accumulate(loader, samples=8, weight=labelled):
        lite.forward_backward(window, lambda batch: model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    LightningLite("cpu", MeshStrategy(expert=2, start_method="fork"), devices=2).launch(train)
"""


@slow
def test_lite_check_agrees_and_names_a_window_of_several_rounds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    code, output = Checker(tmp_path, capsys)(SCRIPT, steps=2)
    assert code == 0
    assert f"Lite said: {PER_ROUND}" in output
