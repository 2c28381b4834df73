"""What a run says about itself: its first line, and `lite run --profile`."""

import gzip
import json
import math
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lite import LightningLite
from lite.adapters.environment import PROFILE_FOLDER
from lite.cli.run import _profiling
from lite.profiling import phases, profile
from lite.profiling.phases import Phase
from lite.profiling.report import TABLE_FILE, Measured, table
from lite.profiling.trace import exposed_communication
from lite.train.training import Training
from tests.support import ROOT, assert_close, forked, run_python, write_script

DATA = torch.arange(960.0).view(96, 10).sin()


def train(lite, samples=12):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10))
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for window in lite.accumulate(lite.setup_dataloaders(DataLoader(DATA, 3)), samples=samples):
        lite.forward_backward(window, lambda batch: model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@pytest.mark.parametrize(
    ("strategy", "mesh", "own"), [("ddp", "DDPStrategy replicate=2", 220), ("fsdp", "FSDPStrategy shard=2", 110)]
)
def test_the_first_line(strategy, mesh, own, capfd):
    forked(strategy).launch(train)
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("Lite trains")]
    assert lines == [
        f"Lite trains on 2 x cpu | 32-true | {mesh} | 220 parameters, {own} on rank 0 | 12 samples per step"
    ]


@pytest.fixture
def taking(tmp_path, monkeypatch):
    """Turns the profile on, with a clock that only the returned function moves."""
    clock = [0.0]
    monkeypatch.setattr(phases, "perf_counter", lambda: clock[0])
    monkeypatch.setenv(PROFILE_FOLDER, str(tmp_path))

    def take(milliseconds, result=None):
        clock[0] += milliseconds / 1000
        return result

    return take


def rows_in(folder):
    """The milliseconds of the table's rows that have any."""
    rows = re.findall(r"^  (\w[\w ]*?) +([\d.]+) ms", (folder / TABLE_FILE).read_text(), re.MULTILINE)
    return {name: float(value) for name, value in rows if float(value)}


def traced_steps(folder, rank=0):
    events = json.loads(gzip.decompress((folder / f"rank-{rank}.json.gz").read_bytes()))["traceEvents"]
    return sum(event["name"] == "optimizer" for event in events)


def train_without_a_loader(lite, steps, after_step=lambda step: None):
    model = nn.Linear(10, 1)
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(steps):
        lite.backward(model(DATA).mean())
        optimizer.step()
        after_step(step)


def test_each_phase_gets_its_own_time(taking, tmp_path):
    class SlowToSave:
        def state_dict(self):
            return taking(16, {})

        def load_state_dict(self, state):
            pass

    def run(lite):
        model = nn.Linear(10, 1)
        model.register_forward_hook(lambda *_: taking(2))
        model.weight.register_hook(lambda _: taking(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_pre_hook(lambda *_: taking(8))
        model, optimizer = lite.setup(model, optimizer)
        loader = lite.setup_dataloaders(DataLoader(DATA, 8, collate_fn=lambda rows: taking(50, torch.stack(rows))))
        for step, batch in enumerate(loader):
            backward = torch.Tensor.backward if step % 2 else lite.backward
            backward(model(batch).sum())
            optimizer.step()
            taking(1)
            lite.save({"slow": SlowToSave()}, tmp_path / "saved")
        lite.save({"slow": SlowToSave()}, tmp_path / "final")  # no part of a step

    original = Training.step
    LightningLite("cpu").launch(run)
    output = (tmp_path / TABLE_FILE).read_text()
    expected = {"data": 50, "forward": 2, "backward": 4, "optimizer": 8, "checkpoints": 16, "rest of the loop": 1}
    assert rows_in(tmp_path) == expected | {"step": 81}
    assert "profile of 10 steps" in output and "Most likely to help: more `num_workers`" in output
    assert Training.step is original


@pytest.mark.parametrize("how", ["method", "forward", "loss function"])
def test_any_forward_and_any_windows_count_and_two_optimizers_make_one_step(how, taking, tmp_path):
    class Model(nn.Linear):
        def forward(self, batch):
            return taking(2, super().forward(batch).mean())

        def training_step(self, batch):
            return self(batch)

    def run(lite):
        model = Model(10, 1)
        model, *optimizers = lite.setup(model, *(torch.optim.SGD([weight], 0.1) for weight in model.parameters()))
        for window in lite.accumulate((taking(5, batch) for batch in DATA.split(8)), 2):
            if how == "loss function":
                lite.forward_backward(window, lambda batch: model.module(batch))
            else:
                for batch in window:
                    lite.backward(model.training_step(batch) if how == "method" else model.forward(batch))
            for optimizer in optimizers:
                optimizer.step()

    LightningLite("cpu").launch(run)
    assert rows_in(tmp_path) == {"data": 10, "forward": 4, "step": 14}


def test_an_optimizer_that_is_not_set_up_ends_a_step_at_once(taking, tmp_path):
    def run(lite):
        model = lite.setup(nn.Linear(10, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(8):
            taking(1, model(DATA).mean()).backward()
            optimizer.step()

    forked().launch(run)
    assert "profile of 6 steps" in (tmp_path / TABLE_FILE).read_text()


def test_a_run_that_fails_leaves_a_table_and_a_trace(taking, tmp_path):
    with pytest.raises(ZeroDivisionError):
        LightningLite("cpu").launch(train_without_a_loader, 30, lambda step: taking(1) or 1 / (step - 25))
    assert "profile of 20 steps" in (tmp_path / TABLE_FILE).read_text() and traced_steps(tmp_path) == 5


@pytest.mark.parametrize(("milliseconds", "steps"), [(900, 2), (60_000, 1)])
def test_long_steps_make_no_long_trace(milliseconds, steps, taking, tmp_path):
    LightningLite("cpu").launch(train_without_a_loader, 9, lambda step: taking(milliseconds))
    assert traced_steps(tmp_path) == steps and rows_in(tmp_path)["step"] == milliseconds


@pytest.mark.parametrize("wait", [0, 1, 4, 8])
def test_the_scripts_own_profiler_keeps_its_events(wait, taking, tmp_path):
    def run(lite):
        schedule = torch.profiler.schedule(wait=wait, warmup=1, active=3, repeat=1)
        with torch.profiler.profile(schedule=schedule) as own:
            train_without_a_loader(lite, 13, lambda step: taking(1) or own.step())
        return sum(event.name == "aten::addmm" for event in own.events())

    assert LightningLite("cpu").launch(run) == 3
    assert ("there is no trace" in (tmp_path / TABLE_FILE).read_text()) == (wait < 8)


def test_the_peak_leaves_out_the_memory_that_the_trace_takes(taking, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "_peak_bytes", lambda device: 2**30 * (1 + len(list(tmp_path.glob("*.gz")))))
    LightningLite("cpu").launch(train_without_a_loader, 9, lambda step: taking(1))
    assert "1.00 GiB on rank 0" in (tmp_path / TABLE_FILE).read_text()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_profile_changes_no_weight_and_traces_each_rank(strategy, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "_TRACED_SECONDS", math.inf)
    expected = forked(strategy).launch(train)
    monkeypatch.setenv(PROFILE_FOLDER, str(tmp_path))
    monkeypatch.setenv("LITE_SHARED_MEMORY", "0")
    assert_close(forked(strategy).launch(train), expected, 1e-6)
    assert "slowest rank" in (tmp_path / TABLE_FILE).read_text()
    for rank in range(2):
        events = json.loads(gzip.decompress((tmp_path / f"rank-{rank}.json.gz").read_bytes()))["traceEvents"]
        assert traced_steps(tmp_path, rank) == 5
        assert any(event["name"].startswith("gloo:") for event in events)  # the name by which waits are found


def test_a_run_that_is_too_short_says_so(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with _profiling():
        LightningLite("cpu").launch(train, samples=48)
    assert "there is no profile here" in capfd.readouterr().err


def test_on_a_gpu_only_a_collective_beside_no_kernel_is_waiting():
    def event(category, name, start, stop):
        return {"ph": "X", "cat": category, "name": name, "ts": start * 1e6, "dur": (stop - start) * 1e6}

    events = [
        event("user_annotation", "forward", 0, 4),
        event("user_annotation", "backward", 4, 12),
        event("gpu_user_annotation", "backward", 5, 9),
        event("cpu_op", "aten::mm", 0, 12),
        event("kernel", "ncclDevKernel_AllGather", 0, 2),
        event("kernel", "gemm", 1, 8),
        event("kernel", "ncclDevKernel_ReduceScatter", 6, 11),
    ]
    waits = exposed_communication(events, on_gpu=True)
    assert {phase: seconds for phase, seconds in waits.items() if seconds} == {"forward": 1, "backward": 3}


@pytest.mark.parametrize(
    ("first", "second", "padding", "advice"),
    [
        ({}, {}, None, "torch.compile"),
        ({}, {}, 0.6, "lengths="),
        ({Phase.WAITING: 2}, {Phase.WAITING: 2}, None, "more batches"),
        ({Phase.WAITING: 2}, {Phase.FORWARD: 3}, None, "wait for rank 1"),
        ({Phase.CHECKPOINTS: 1}, {Phase.CHECKPOINTS: 1}, 0.1, "blocking=False"),
    ],
)
def test_the_advice_follows_the_largest_cost(first, second, padding, advice):
    usual = dict.fromkeys(Phase, 0.0) | {Phase.FORWARD: 1, Phase.BACKWARD: 2}
    ranks = [Measured(rank, usual | own, 2**30, padding) for rank, own in enumerate([first, second])]
    assert advice in table(ranks, LightningLite("cpu")._lite_job)[-1]


@pytest.mark.parametrize(
    ("strategy", "advice"),
    [("fsdp", "batch_size"), ("mesh:tensor=2", "smaller `tensor`"), ("mesh:pipeline=2", "more batches")],
)
def test_the_cure_for_waiting_depends_on_the_mesh(strategy, advice):
    ranks = [Measured(rank, dict.fromkeys(Phase, 0.0) | {Phase.WAITING: 1}, 2**30, None) for rank in range(2)]
    assert advice in table(ranks, forked(strategy)._lite_job)[-1]


@pytest.mark.slow
def test_the_command(tmp_path):
    source = "from tests.test_profile import *\nlite = LightningLite()\nlite.launch()\ntrain(lite)"
    script = write_script(tmp_path, f"import sys\nsys.path.append({str(ROOT)!r})\n{source}")
    output = run_python("-m", "lite", "run", "--profile", "--devices", 2, script, cwd=tmp_path).stdout
    assert "profiler_start" not in output
    assert "profile of 6 steps" in output and len(list(tmp_path.glob("lite-profile/*/rank-?.json.gz"))) == 2
