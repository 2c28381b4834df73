"""Ranks that drift apart are caught, and ranks that only seem to are left alone."""

import copy

import pytest
import torch
from torch import nn

from lite import CollectiveError, LightningLite
from lite.collectives.channel import Channel
from lite.collectives.watchdog import CLOCK_SCALE
from lite.strategies import FSDPStrategy
from lite.train.fingerprints import fingerprints
from tests.support import ROOT, assert_close, on_ranks, run_script, write_script

ENGINES = ["ddp", "ddp_sharded", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"]


def prepare(lite, rate=0.01, norm=False):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Linear(8, 1))
    return lite.setup(net, torch.optim.SGD(net.parameters(), lr=rate))


def loss_of(lite, model):
    return model(torch.arange(12.0).view(3, 4).sin() + lite.global_rank).square().mean()


def train(lite, model, optimizer, steps):
    for _ in range(steps):
        lite.backward(loss_of(lite, model))
        optimizer.step()
        optimizer.zero_grad()


def nudge_rank_one(lite, model):
    if lite.global_rank == 1:
        model[0].weight.data[2, 1] += 1e-3


@pytest.mark.parametrize("strategy", ENGINES)
def test_different_rates_are_named_with_each_ranks_value(strategy):
    def run(lite):
        train(lite, *prepare(lite, rate=0.01 * (1 + lite.global_rank)), steps=1)

    with pytest.raises(CollectiveError, match=r"`lr` .* SGD.*\n  rank 0: 0.01\n  rank 1: 0.02\n.*Reduce the metric"):
        on_ranks(run, strategy=strategy)


def test_a_plateau_scheduler_needs_the_reduced_loss():
    def run(lite, reduced):
        model, optimizer = prepare(lite)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for step in range(12):
            train(lite, model, optimizer, 1)
            metric = torch.tensor(-step + 3.0 * (step == 5) * lite.global_rank)
            scheduler.step(lite.all_reduce(metric) + 100 if reduced else metric + 100)
        return optimizer.param_groups[0]["lr"]

    assert on_ranks(run, True) == [pytest.approx(0.001)] * 2
    with pytest.raises(CollectiveError, match=r"(?s)after step 8.*`lr`.*all_reduce"):
        on_ranks(run, False)


@pytest.mark.parametrize("seen", ["after step 16", "at a save after step 9", "at the end of the job"])
def test_a_weight_that_one_rank_changes_is_named(seen, tmp_path):
    def run(lite):
        model, optimizer = prepare(lite)
        train(lite, model, optimizer, 9)
        nudge_rank_one(lite, model)
        if "save" in seen:
            lite.save({"model": model}, tmp_path / "checkpoint")
        train(lite, model, optimizer, 20 if "16" in seen else 0)

    with pytest.raises(CollectiveError, match=rf"(?s){seen}.*`0.weight`:\n  rank 0: norm.*rank 1: norm"):
        on_ranks(run)
    assert not (tmp_path / "checkpoint").exists()


def test_the_end_of_a_script_is_checked_too(tmp_path):
    script = """
        from lite import LightningLite
        from tests.test_replica_check import nudge_rank_one, prepare, train

        lite = LightningLite("cpu", devices=2, timeout=120)
        lite.launch()
        model, optimizer = prepare(lite)
        train(lite, model, optimizer, 5)
        nudge_rank_one(lite, model)
    """
    result = run_script(write_script(tmp_path, script), env={"PYTHONPATH": ROOT}, check=False)
    assert result.returncode == 1 and "at the end of the job" in result.stdout


def test_an_optimizer_that_is_not_set_up_is_checked_too():
    def run(lite):
        model = lite.setup(nn.Sequential(nn.Linear(4, 1)))
        train(lite, model, torch.optim.SGD(model.parameters(), lr=0.1 + lite.global_rank), 1)

    with pytest.raises(CollectiveError, match="`lr`"):
        on_ranks(run)


def test_copies_of_a_shard_are_compared():
    def run(lite):
        model, optimizer = prepare(lite)
        train(lite, model, optimizer, 2)
        if lite.global_rank == 1:
            with torch.no_grad():
                model[0].weight.add_(0.1)

    with pytest.raises(CollectiveError, match=r"0\.weight"):
        on_ranks(run, strategy=FSDPStrategy(device_mesh=(2, 1)))


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("strategy", ENGINES)
def test_a_step_that_one_rank_skips_ends_in_an_error(strategy, norm, monkeypatch):
    monkeypatch.setenv(CLOCK_SCALE, "0.1")

    def run(lite):
        model, optimizer = prepare(lite, norm=norm)
        for step in range(12):
            lite.backward(loss_of(lite, model))
            if (step, lite.global_rank) != (5, 1):
                if norm:
                    lite.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(CollectiveError, match="skipped"):
        on_ranks(run, strategy=strategy, timeout=30)


def test_no_false_alarms(tmp_path):
    def run(lite):
        model, optimizer = prepare(lite)
        average = lite.setup(copy.deepcopy(model.module))
        best = copy.deepcopy(model.state_dict())
        train(lite, model, optimizer, 3)
        if lite.is_global_zero:
            average[0].weight.data.lerp_(model[0].weight.data, 0.5)
            for parameter in model.parameters():  # as another processor might round
                parameter.data = torch.nextafter(parameter.data, torch.tensor(9.0))
        train(lite, model, optimizer, 6)
        lite.save({"model": model, "average": average}, tmp_path / "checkpoint")
        if lite.is_global_zero:
            model.load_state_dict(best)
        return True

    assert on_ranks(run) == [True, True]


def test_rank_zero_may_load_the_best_weights_into_the_original_model():
    def run(lite):
        model, optimizer = prepare(lite)
        best = copy.deepcopy(model.state_dict())
        train(lite, model, optimizer, 2)
        if lite.is_global_zero:
            model.module.load_state_dict(best)
        return torch.equal(model[0].weight, best["0.weight"])

    assert on_ranks(run) == [True, False]


@pytest.mark.parametrize("options", [{"check_replicas": False}, {"strategy": "bmuf"}])
def test_ranks_may_differ_on_purpose(options):
    def run(lite):
        model, optimizer = prepare(lite, rate=0.01 * (1 + lite.global_rank))
        train(lite, model, optimizer, 3)
        return model[0].weight.sum().item()

    first, second = on_ranks(run, **options)
    assert first != second


def test_the_ranks_talk_only_at_growing_intervals(monkeypatch):
    def run(lite):
        _, optimizer = prepare(lite)
        post, checked = Channel.post, []
        monkeypatch.setattr(Channel, "post", lambda *args: checked.append(step) or post(*args))
        for step in range(1, 800):  # noqa: B007
            optimizer.step()
        return sorted(set(checked))

    assert on_ranks(run) == [[1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 768]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_a_fingerprint_tells_a_change_from_rounding(dtype):
    weight = torch.randn(1000, 1000, dtype=dtype, generator=torch.Generator().manual_seed(0)) / 50
    one_element = weight.clone()
    one_element[3, 3] += 1e-2
    swap = [0, 2, 1, *range(3, 1000)]
    moved = {"flipped": weight.flip(0), "rows": weight[swap], "columns": weight[:, swap]}
    found = fingerprints({"same": weight, "rounded": weight * (1 + 2e-7), "one": one_element, **moved})
    assert [name for name in found if found[name].matches(found["same"])] == ["same", "rounded"]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (100_000,), (1, 5000), (5000, 2), (64, 3, 7, 7)])
@pytest.mark.parametrize("mean", [0, 1])
def test_a_fingerprint_of_any_shape_allows_an_error_that_all_values_share(shape, mean):
    weight = mean + torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 50
    found = fingerprints({"same": weight, "rounded": weight * (1 + 1e-6), "doubled": weight * 2})
    assert found["same"].matches(found["rounded"])
    assert found["same"].matches(found["doubled"]) == (weight.numel() == 0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_saving_weights_that_are_not_finite_gets_a_note(strategy, tmp_path, capfd):
    def run(lite):
        model, _ = prepare(lite)
        lite.save({"model": model}, tmp_path / "good")
        lite.print("before")
        state = lite.full_state_dict(model)
        state["0.bias"][-1] = torch.nan
        model.load_state_dict(state)
        lite.save({"model": model}, tmp_path / "bad")

    on_ranks(run, strategy=strategy)
    assert capfd.readouterr().err.count("saving weights that hold NaN, such as `model.0.bias`") == 1
    assert LightningLite("cpu").load(tmp_path / "bad")["model"]["0.bias"].isnan().any()


def test_an_optimizer_that_is_not_set_up_sees_the_mean_of_its_closures_loss():
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def fit(setup, backward, x):
        torch.manual_seed(0)
        model = setup(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)).double())
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1].sin()).square().mean()
            backward(loss)
            return loss

        optimizer.step(closure)
        return model.state_dict()

    results = on_ranks(lambda lite: fit(lite.setup, lite.backward, inputs[lite.global_rank :: 2]))
    assert_close(results, [fit(lambda net: net, torch.Tensor.backward, inputs)] * 2, 1e-9)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_compiled_training_step_runs_with_the_checks(devices):
    def run(lite, compiled):
        model, optimizer = prepare(lite)
        graphs = []
        step = torch.compile(train, backend=lambda graph, _: graphs.append(graph) or graph) if compiled else train
        counts = []
        for _ in range(12):
            step(lite, model, optimizer, 1)
            counts.append(len(graphs))
        assert counts[-1] == counts[3]
        return lite.full_state_dict(model)

    assert_close(on_ranks(run, True, devices=devices), on_ranks(run, False, devices=devices), 1e-6)
