"""Autosave keeps a run through a NaN, through the job's end, and through a stop signal at any point of the loop."""

import os
import shutil
import signal
import time
from functools import partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

from lite import LightningLite, MisconfigurationException
from lite.cli import main
from lite.strategies import MeshStrategy
from tests.checkpoint.test_autosave import steps_in
from tests.checkpoint.test_format import FIXTURES
from tests.support import assert_close, forked, run_script, write_script

INPUTS = torch.linspace(-1, 1, 96).view(24, 4).sin()
STRATEGIES = [
    "ddp",
    "fsdp",
    "deepspeed_stage_3",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepspeed_stage_2", "ddp_sharded", "tensor")),
]


def job(strategy):
    if strategy == "tensor":
        return forked(MeshStrategy(tensor=2, tensor_plan={"0": "colwise", "2": "rowwise"}))
    return LightningLite("cpu") if strategy == "one process" else forked(strategy)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def plain_weights(steps):
    model, optimizer = build()
    for _ in range(steps):
        F.mse_loss(model(INPUTS), INPUTS).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(lite, folder, steps, every, nan_at=None, then=lambda lite, model, saver: None, **options):
    model, optimizer = lite.setup(*build())
    saver = lite.autosave(folder, {"model": model, "optimizer": optimizer}, every, **options)
    first = saver.steps
    while saver.steps < steps:
        if saver.steps == 4:  # an engine may move its shards for either
            model.load_state_dict(lite.full_state_dict(model))
            with lite.whole_weights(model):
                pass
        lite.backward(F.mse_loss(model(INPUTS), INPUTS), model=model)
        optimizer.step()
        optimizer.zero_grad()
        if saver.steps + 1 == nan_at:  # in the last rank's shard only. DeepSpeed would skip a step with NaN gradients
            weights = lite.full_state_dict(model)
            weights["0.weight"][-1, -1] = torch.nan
            model.load_state_dict(weights)
        saver.step()
    then(lite, model, saver)
    return first


def saved_weights(folder, steps):
    return LightningLite("cpu").load(folder / f"step-{steps:09}.ckpt")["model"]


# NaN


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nan_stops_the_run_and_a_restart_goes_on_from_before_it(tmp_path, strategy, capsys):
    options = {"keep": 1, "sharded": strategy == "fsdp", "blocking": strategy != "fsdp"}
    with pytest.raises(FloatingPointError, match=r"after step 4, `model.0.weight`.* from .*step-000000002.ckpt"):
        job(strategy).launch(train, tmp_path, 9, every=2, nan_at=4, **options)
    assert steps_in(tmp_path) == [2, 4] and main(["inspect", str(tmp_path)]) == 1
    statuses = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "status" in line]
    assert statuses == ["whole", "DIVERGED."]
    assert job(strategy).launch(train, tmp_path, 5, every=2, **options) == 2
    assert steps_in(tmp_path) == [5]
    assert_close(saved_weights(tmp_path, 5), plain_weights(5), 1e-5)


def test_nan_before_the_first_save_and_at_the_end(tmp_path):
    with pytest.raises(FloatingPointError, match="begins afresh"):
        LightningLite("cpu").launch(train, tmp_path, 3, every=10, nan_at=2)
    assert LightningLite("cpu").launch(train, tmp_path, 3, every=10) == 0


def test_nan_never_replaces_a_good_checkpoint_of_the_same_step(tmp_path):
    def spoil_and_save(lite, model, saver):
        model.module[0].bias.data.fill_(torch.nan)
        saver.save()

    with pytest.raises(FloatingPointError):
        LightningLite("cpu").launch(train, tmp_path, 2, every=2, keep=1, then=spoil_and_save)
    assert_close(saved_weights(tmp_path, 2), plain_weights(2))


@pytest.mark.parametrize("spoiled", ["nothing", "model.running_var", "optimizer.state.0.exp_avg"])
def test_what_counts_as_diverged(tmp_path, spoiled):
    def run(lite):
        model = nn.BatchNorm1d(4)
        model.mask = nn.Parameter(torch.tensor([-torch.inf, torch.inf]))
        model.register_buffer("unknown", torch.tensor(torch.nan))
        optimizer = torch.optim.Adam(model.parameters())
        state = {"model": model, "optimizer": optimizer, "best": torch.zeros(())}
        saver = lite.autosave(tmp_path, state, every=1)
        model(INPUTS).sum().backward()
        optimizer.step()
        tensors = {"model": model.running_var, "optimizer": optimizer.state[model.weight]["exp_avg"]}
        tensors.get(spoiled.partition(".")[0], state["best"]).fill_(torch.nan)
        saver.step()
        return saver.steps

    if spoiled == "nothing":
        assert [LightningLite("cpu").launch(run) for _ in range(2)] == [1, 2]
        assert main(["inspect", str(tmp_path)]) == 0
    else:
        with pytest.raises(FloatingPointError, match=spoiled):
            LightningLite("cpu").launch(run)


def test_weights_that_were_unset_at_the_start_are_watched_too(tmp_path):
    def run(lite):
        with lite.init_module(empty_init=True):
            model = nn.Linear(4, 4)
        model = lite.setup(model)
        saver = lite.autosave(tmp_path, {"model": model}, every=1)
        model.load_state_dict({"weight": torch.full((4, 4), torch.nan), "bias": torch.zeros(4)})
        saver.step()

    with pytest.raises(FloatingPointError, match=r"model\.weight"):
        LightningLite("cpu").launch(run)


def test_nan_is_found_in_checkpoints_of_an_earlier_release(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "diverged-version-1", tmp_path / "saves")
    assert main(["inspect", str(folder)]) == 1 and capsys.readouterr().out.count("DIVERGED") == 2
    model = nn.Linear(1, 1, bias=False)
    assert LightningLite("cpu").launch(lambda lite: lite.autosave(folder, {"model": model}, every=1).steps) == 1
    assert model.weight.item() == 1


# The job's end


@pytest.mark.parametrize("strategy", ["one process", *STRATEGIES])
def test_the_last_step_is_saved_unless_the_model_was_rewritten(tmp_path, strategy, capfd):
    def through_data(lite, model, saver):
        with lite.whole_weights(model):
            model.module[2].bias.data.mul_(0.5)

    def by_a_load(lite, model, saver):
        model.load_state_dict(plain_weights(1))

    def and_back(lite, model, saver):
        last = lite.full_state_dict(model)
        by_a_load(lite, model, saver)
        with torch.no_grad():
            model(INPUTS)
        model.load_state_dict(last)

    def after_a_save(lite, model, saver):
        saver.save()
        by_a_load(lite, model, saver)

    expected = {through_data: [3], by_a_load: [3], and_back: [3, 5], after_a_save: [3, 5]}
    job(strategy).launch(lambda lite: [train(lite, tmp_path / end.__name__, 5, 3, then=end) for end in expected])
    assert {end: steps_in(tmp_path / end.__name__) for end in expected} == expected
    for end in (and_back, after_a_save):
        assert_close(saved_weights(tmp_path / end.__name__, 5), plain_weights(5), 1e-5)
    assert "step 5 is not saved. To keep it, call `saver.save()`" in capfd.readouterr().err


SCRIPT = """
    import sys
    from lite import LightningLite
    from tests.checkpoint.test_never_lost import train

    strategy, devices, launch, ending = sys.argv[1:]
    lite = LightningLite("cpu", strategy, int(devices))
    if launch == "bare":
        lite.launch()
    train(lite, "saves", 3, every=2, sharded=strategy == "fsdp")
    exec(ending)
"""


@pytest.mark.parametrize(
    ("arguments", "saved"),
    [
        ("single_device 1 never pass", [2, 3]),
        ("single_device 1 never sys.exit(0)", [2, 3]),
        ("single_device 1 never 1/0", [2]),
        ("single_device 1 never sys.exit(3)", [2]),
        ("single_device 1 bare 1/0", [2]),
        ("deepspeed_stage_3 1 never pass", [2, 3]),
        pytest.param("fsdp 2 bare pass", [2, 3], marks=pytest.mark.slow),
    ],
)
def test_a_script_saves_its_last_step_if_it_ends_well(tmp_path, arguments, saved):
    source = SCRIPT.replace('"saves"', repr(str(tmp_path)))
    result = run_script(write_script(tmp_path, source), *arguments.split(), check=False, env={"PYTHONPATH": "."})
    assert steps_in(tmp_path) == saved and (result.returncode == 0) == (3 in saved), result.stdout
    assert_close(saved_weights(tmp_path, saved[-1]), plain_weights(saved[-1]), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["single_device 1 never", "ddp 2 bare"])
def test_a_signal_after_the_last_step_ends_the_script_as_stopped(tmp_path, arguments):
    source = SCRIPT.replace('"saves"', repr(str(tmp_path)))
    ending = "import signal; lite.global_rank == lite.world_size - 1 and signal.raise_signal(15)"
    result = run_script(
        write_script(tmp_path, source), *arguments.split(), ending, check=False, env={"PYTHONPATH": "."}
    )
    assert (result.returncode, steps_in(tmp_path)) == (143, [2, 3]) and "Traceback" not in result.stdout, result.stdout


def test_a_script_may_end_inside_a_window(tmp_path, capfd):
    def run(lite):
        model, optimizer = lite.setup(*build())
        data = lite.setup_dataloaders(DataLoader(INPUTS, 2))
        saver = lite.autosave(tmp_path, {"model": model, "optimizer": optimizer, "data": data}, every=2)
        for window in lite.accumulate(data, 2):
            for x in window:
                lite.backward(model(x).mean())
                if saver.steps == 3:
                    return
            optimizer.step()
            saver.step()

    LightningLite("cpu").launch(run)
    assert steps_in(tmp_path) == [2] and "ended inside a step, so step 3 is not saved" in capfd.readouterr().err


def write_through_data(model):
    model.weight.data[1234, 5] = 0


def write_one_row(model):
    with torch.no_grad():
        model.weight[1234] = 0


ENDINGS = {
    "nothing": (lambda model: None, True),
    "frozen": (lambda model: model.requires_grad_(False), True),
    "one element": (write_through_data, False),
    "one row": (write_one_row, False),
    "reordered": (lambda model: model.weight.data.copy_(model.weight.data.flip(0)), False),
    "pruned": (lambda model: prune.l1_unstructured(model, "weight", 3), False),
}


@pytest.mark.parametrize(
    ("ending", "leaves_early"),
    [*((name, False) for name in ENDINGS), *((name, True) for name in ENDINGS if name != "one element")],
)
def test_any_edit_after_the_last_step_is_found(tmp_path, ending, leaves_early):
    end, is_saved = ENDINGS[ending]

    def run(lite):
        table = nn.Embedding(3000, 16)
        model, optimizer = lite.setup(table, torch.optim.SGD(table.parameters(), lr=0.1))
        saver = lite.autosave(tmp_path, {"model": model, "optimizer": optimizer}, every=2)
        for step in (1, 2, 3):
            lite.backward(model(torch.tensor(step)).sum())
            optimizer.step()
            if leaves_early and step == 3:
                break
            saver.step()
        end(table)

    LightningLite("cpu").launch(run)
    assert steps_in(tmp_path) == ([2, 3] if is_saved else [2])


@pytest.mark.parametrize(
    "strategy", ["one process", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp", "deepspeed_stage_3"))]
)
def test_a_loop_that_is_left_before_saver_step_gets_its_last_save(tmp_path, strategy):
    def more_steps(count, lite):
        model, optimizer = lite.setup(*build())
        saver = lite.autosave(tmp_path / str(count), {"model": model, "optimizer": optimizer}, every=2)
        for step in range(3 + count):
            lite.backward(F.mse_loss(model(INPUTS), INPUTS), model=model)
            optimizer.step()
            optimizer.zero_grad()
            if step < 3:
                saver.step()
        with torch.no_grad():
            model(INPUTS)

    job(strategy).launch(lambda lite: [more_steps(count, lite) for count in (1, 2)])
    assert (steps_in(tmp_path / "1"), steps_in(tmp_path / "2")) == ([2, 4], [2])  # the second is another training
    assert_close(saved_weights(tmp_path / "1", 4), plain_weights(4), 1e-5)


def test_gradients_that_wait_for_their_step_are_never_dropped_in_silence(tmp_path, capfd):
    def run(lite, batches):
        model, optimizer = lite.setup(*build())
        saver = lite.autosave(tmp_path, {"model": model, "optimizer": optimizer}, every=1)
        while saver.steps < batches:
            lite.backward(F.mse_loss(model(INPUTS), INPUTS) / 2)
            if saver.steps % 2:
                optimizer.step()
                optimizer.zero_grad()
            saver.step()

    forked().launch(run, 3)
    lite = LightningLite("cpu")
    state = dict(zip(("model", "optimizer"), lite.setup(*build()), strict=True))
    path = tmp_path / "step-000000003.ckpt"
    with pytest.raises(MisconfigurationException, match=r"between a backward and .* on 2 process"):
        lite.load(path, state)
    lite.load(path, {"model": state["model"]})
    lite.load(path, state, strict=False)
    assert "they are dropped" in capfd.readouterr().err
    LightningLite("cpu").launch(run, 4)
    assert "resumed from " + str(tmp_path / "step-000000002.ckpt") in capfd.readouterr().err
    assert_close(saved_weights(tmp_path, 4), plain_weights(2), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
def test_saving_and_loading_inside_inference_mode(tmp_path, strategy):
    def run(lite):
        model, optimizer = lite.setup(*build())
        state = {"model": model, "optimizer": optimizer}
        for sharded in (False, True, False):
            lite.backward(F.mse_loss(model(INPUTS), INPUTS))
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode():
                lite.save(state, tmp_path / str(sharded), sharded=sharded)
                lite.load(tmp_path / str(sharded), state)
                weights = lite.full_state_dict(model)
        return weights

    assert_close(job(strategy).launch(run), plain_weights(3), 1e-5)


def test_a_folder_that_the_script_has_removed_does_not_come_back(tmp_path):
    LightningLite("cpu").launch(train, tmp_path / "a", 3, every=2, then=lambda *_: shutil.rmtree(tmp_path / "a"))
    assert not (tmp_path / "a").exists()


# Stop signals


def epochs(lite, folder, layout, signal_at=None):
    """Three epochs of three steps. `layout` says where it evaluates. Returns all that has to survive a stop."""

    def reach(point):
        if point == signal_at and saver.steps >= 3 and lite.global_rank == (0 if alone else lite.world_size - 1):
            os.kill(os.getpid(), signal.SIGTERM)

    def evaluate():
        if alone and not lite.is_global_zero:
            return
        with torch.no_grad():
            for position, (x,) in enumerate(validation):
                model(F.dropout(x, 0.3))
                if layout == "ranks leave at different batches" and position == 1:
                    lite.barrier()  # so that rank 0 is past its last chance to stop
                reach(f"evaluation {position}")
                if layout == "ranks leave at different batches" and position == 1 + 2 * lite.global_rank:
                    break
        with (folder.parent / f"{folder.name}-evaluated-{lite.global_rank}").open("a") as file:
            file.write(f"{saver.steps} ")

    alone = layout == "alone"
    model, optimizer = lite.setup(*build())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    data = lite.setup_dataloaders(DataLoader(TensorDataset(INPUTS), 4 // lite.world_size, shuffle=True))
    validation = DataLoader(TensorDataset(INPUTS), 4 // lite.world_size)
    validation = lite.setup_dataloaders(validation, replace_sampler=not alone)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "epoch": 0, "ends": []}
    if layout == "both loaders saved":
        state["validation"] = validation
    saver = lite.autosave(folder, state, every=100)
    while state["epoch"] < 3:
        for window in lite.accumulate(data, 2):
            for (x,) in window:
                reach("window")
                lite.backward(F.mse_loss(model(F.dropout(x, 0.3)), x))
            reach("before optimizer.step")
            optimizer.step()
            optimizer.zero_grad()
            if layout == "before saver.step":
                evaluate()
            saver.step()
            if layout == "after saver.step" and saver.steps % 4 == 0:
                evaluate()
        scheduler.step()
        if layout not in ("before saver.step", "after saver.step"):
            evaluate()
        state["ends"].append(saver.steps)
        state["epoch"] += 1
    return lite.full_state_dict(model), state["ends"], saver.steps


@pytest.mark.parametrize(
    ("strategy", "layout", "signal_at", "stops_at", "evaluated"),
    [
        ("one process", "after the epoch", "evaluation 1", [3], []),
        ("one process", "after the epoch", "window", [4], [3]),
        ("one process", "after the epoch", "before optimizer.step", [4], [3]),
        ("one process", "before saver.step", "evaluation 1", [4], [0, 1, 2, 3]),
        ("one process", "after saver.step", "evaluation 1", [4], []),
        ("ddp", "both loaders saved", "evaluation 1", [3], []),
        pytest.param("deepspeed_stage_3", "after saver.step", "evaluation 1", [4], [], marks=pytest.mark.slow),
        ("ddp", "after the epoch", "evaluation 5", [3], []),
        ("fsdp", "after the epoch", "evaluation 1", [3], []),
        pytest.param("ddp", "alone", "evaluation 5", [4, 5], [3], marks=pytest.mark.slow),
        pytest.param("ddp", "ranks leave at different batches", "evaluation 2", [4, 5], [3], marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_stop_at_any_point_resumes_exactly(tmp_path, strategy, layout, signal_at, stops_at, evaluated, capfd):
    with pytest.raises(SystemExit, match="143"):
        job(strategy).launch(epochs, tmp_path / "a", layout, signal_at)
    assert capfd.readouterr().err.count("got SIGTERM. The job will save and stop.") == 1
    (stopped_at,) = steps_in(tmp_path / "a")
    record = tmp_path / "a-evaluated-0"
    assert stopped_at in stops_at and (record.read_text().split() if record.exists() else []) == [*map(str, evaluated)]
    assert_close(*(job(strategy).launch(epochs, tmp_path / name, layout) for name in "ab"))


def evaluating_inside_the_step(lite, folder, order, signals=False):
    """Seven steps, each of which does the things in `order` between `optimizer.step()` and `saver.step()`."""
    model, optimizer = lite.setup(*build())
    data = lite.setup_dataloaders(DataLoader(INPUTS, 4 // lite.world_size, shuffle=True))
    validation = lite.setup_dataloaders(DataLoader(INPUTS, 4 // lite.world_size))
    state = {"model": model, "optimizer": optimizer, "data": data}
    if "schedule" in order:
        state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if "count" in order:
        state["step"] = 0

    @torch.inference_mode()
    def evaluate():
        if saver.steps % 2:
            for position, x in enumerate(validation):
                model(F.dropout(x, 0.3))
                if signals and saver.steps == 3 and position == 1 and lite.global_rank == lite.world_size - 1:
                    os.kill(os.getpid(), signal.SIGTERM)
            (folder.parent / f"{folder.name}-evaluated-{saver.steps + 1}").touch()

    def negate():
        model.module[0].weight.data.neg_()

    actions = {
        "evaluate": evaluate,
        "schedule": lambda: state["scheduler"].step(),
        "count": lambda: state.update(step=state["step"] + 1),
        "decay": lambda: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] * 0.9),
        "clamp": lambda: model.module[0].weight.data.clamp_(-0.1, 0.1),
        "swap": negate,
    }
    saver = lite.autosave(folder, state, every=100)
    while saver.steps < 7:
        for x in islice(data, 7 - saver.steps):
            lite.backward(F.mse_loss(model(F.dropout(x, 0.3)), x))
            optimizer.step()
            optimizer.zero_grad()
            for name in order.split():
                actions[name]()
            saver.step()
    return lite.full_state_dict(model), state.get("step")


@pytest.mark.parametrize(
    ("strategy", "order", "stops_at_once"),
    [
        ("one process", "evaluate", True),
        ("one process", "schedule count evaluate", True),
        ("one process", "decay evaluate", True),
        ("one process", "evaluate schedule", False),
        ("one process", "evaluate count", False),
        ("one process", "evaluate decay", False),
        ("one process", "evaluate clamp", False),
        ("one process", "swap evaluate swap", False),
        *(
            pytest.param(strategy, "schedule evaluate", True, marks=pytest.mark.slow)
            for strategy in ("ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3", "ddp_sharded")
        ),
    ],
)
def test_a_stop_in_an_evaluation_before_saver_step(tmp_path, strategy, order, stops_at_once):
    with pytest.raises(SystemExit, match="143"):
        job(strategy).launch(evaluating_inside_the_step, tmp_path / "a", order, signals=True)
    assert steps_in(tmp_path / "a") == [4] and (tmp_path / "a-evaluated-4").exists() != stops_at_once
    assert_close(*(job(strategy).launch(evaluating_inside_the_step, tmp_path / name, order) for name in "ab"))


@pytest.mark.parametrize("evaluates_average", [False, True])
def test_a_stop_in_a_long_final_evaluation(tmp_path, evaluates_average):
    def evaluate(lite, model, saver):
        if evaluates_average:
            model.load_state_dict(plain_weights(1))
        for position, _ in enumerate(lite.setup_dataloaders(DataLoader(range(8 if evaluates_average else 10**5)))):
            time.sleep(0.002)
            if position == 1 and lite.global_rank == 1:
                os.kill(os.getpid(), signal.SIGUSR1)

    run = partial(forked(devices=3).launch, train, tmp_path, 3, every=2, then=evaluate)
    with pytest.raises(SystemExit, match="138"):
        run()
    assert steps_in(tmp_path) == ([2] if evaluates_average else [2, 3])
