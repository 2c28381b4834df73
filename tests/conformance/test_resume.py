"""Stop anywhere, resume exactly: under the same strategy to the bit, and under any other within 1e-5."""

import functools
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, adamw, loader, prepare
from tests.conformance.test_same_answer import TOLERANCES
from tests.support import assert_close, on_ranks

SHARDING = ["ddp_sharded", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]
SAVERS = {"single_device": 1, "ddp": 2} | dict.fromkeys(SHARDING, 2)
LOADERS = {"single_device": 1, "ddp": 3} | dict.fromkeys(SHARDING, 3)
#: Every strategy reads what two others wrote, and so is read by two. All of them meet in the one stored form.
WRITERS_FOR = {
    "single_device": ["fsdp", "deepspeed_stage_2"],
    "ddp": ["ddp_sharded", "deepspeed_stage_3"],
    "ddp_sharded": ["single_device", "deepspeed_stage_1"],
    "fsdp": ["ddp", "deepspeed_stage_3"],
    "deepspeed_stage_1": ["single_device", "deepspeed_stage_2"],
    "deepspeed_stage_2": ["ddp", "ddp_sharded"],
    "deepspeed_stage_3": ["fsdp", "deepspeed_stage_1"],
}
FORMS = {"file": False, "folder": True}


def partly_frozen():
    net = Net()
    net.stem.weight.requires_grad_(False)
    return net


def with_dropout():
    return nn.Sequential(partly_frozen(), nn.Dropout(0.2))


def run(lite, until, load=None, save=(), model=partly_frozen):
    """Train to step `until` of 4 per epoch. `save` lists (step, path, sharded)."""
    model, optimizer = prepare(lite, adamw, model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader(lite), "step": 0}

    def save_if_due():
        for step, path, sharded in save:
            if step == state["step"]:
                lite.save(state, path, sharded=sharded)

    if load:
        torch.manual_seed(99)
        assert lite.load(load, state) == {}
    save_if_due()
    while state["step"] < until:
        for x, y in state["data"]:
            lite.backward(F.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state["step"] += 1
            save_if_due()
            if state["step"] == until:
                break
    return lite.full_state_dict(model)


@functools.cache
def plain_result():
    return run(Plain(), 7)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def checkpoints(strategy):
        paths = [folder / f"{strategy}.{form}" for form in FORMS]
        if not paths[0].exists():
            plan = [(3, path, sharded) for path, sharded in zip(paths, FORMS.values(), strict=True)]
            on_ranks(lambda lite: run(lite, 3, save=plan), strategy=strategy, devices=SAVERS[strategy])
        return paths

    return checkpoints


@pytest.mark.parametrize("loading", LOADERS)
def test_a_strategy_loads_what_others_saved(loading, saved):
    # The suites for the oldest and the newest torch run without DeepSpeed and fairscale.
    writers = WRITERS_FOR[loading] if find_spec("deepspeed") else ["ddp", "fsdp"]
    paths = [path for saving in writers for path in saved(saving)]
    results = on_ranks(lambda lite: [run(lite, 7, path) for path in paths], strategy=loading, devices=LOADERS[loading])
    assert_close(results, [[plain_result()] * len(paths)] * LOADERS[loading], 1e-5)


@pytest.mark.parametrize("strategy", SAVERS)
def test_the_file_opens_in_plain_pytorch(strategy, saved):
    content = torch.load(saved(strategy)[0], weights_only=True)
    model = partly_frozen()
    model.load_state_dict(content["model"])
    adamw(model).load_state_dict(content["optimizer"])
    plain, optimizer = prepare(Plain(), adamw, partly_frozen)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    for x, y in list(loader(Plain()))[:3]:
        F.mse_loss(plain(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_close(content["model"], plain.state_dict(), 1e-5)
    assert_close(content["optimizer"]["state"], optimizer.state_dict()["state"], 1e-5)
    assert content["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize(("devices", "precision"), [(3, 32), (2, 16), (2, "bf16-true")])
@pytest.mark.parametrize("strategy", TOLERANCES)
def test_a_resume_is_bit_identical(strategy, devices, precision, tmp_path):
    plan = [(0, tmp_path / "fresh", False), (3, tmp_path / "middle", True), (4, tmp_path / "epoch-end", False)]
    options = {"strategy": strategy, "devices": devices, "precision": precision}

    def straight_then_resumed(lite):
        starts = [None] + [path for _, path, _ in plan]  # a later run would inherit the loss scale unless it loads
        return [run(lite, 7, path, model=with_dropout) for path in starts]

    with_saves = on_ranks(lambda lite: run(lite, 7, save=plan, model=with_dropout), **options)
    assert_close(on_ranks(straight_then_resumed, **options), [[weights] * 4 for weights in with_saves])


@pytest.mark.parametrize("strategy", SAVERS)
def test_a_scheduler_steps_once_per_step(strategy, tmp_path):
    def halve(lite, before_setup, steps, resume):
        net = Net()
        plain = torch.optim.SGD(net.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(plain, 1, 0.5) if before_setup else None
        model, optimizer = lite.setup(net, plain)
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if resume:
            lite.load(tmp_path / str(before_setup), state)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*(lr_scheduler|optimizer.step).*")
            for _ in range(steps):
                lite.backward(model(torch.zeros(2, 5)).mean() * 0.01)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        lite.save(state, tmp_path / str(before_setup))
        return optimizer.param_groups[0]["lr"], plain.param_groups[0]["lr"]

    def in_both_orders(lite, steps, resume):
        return [halve(lite, before_setup, steps, resume) for before_setup in (True, False)]

    options = {"strategy": strategy, "devices": SAVERS[strategy]}
    on_ranks(in_both_orders, 1, False, **options)
    assert on_ranks(in_both_orders, 2, True, **options) == [[(0.125, 0.125)] * 2] * SAVERS[strategy]
