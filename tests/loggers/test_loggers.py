import csv
import json
import os
import signal
import sys
import textwrap
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.loggers import CSVLogger, TensorBoardLogger
from tests.launch.preloaded import run_python
from tests.support import forked, write_script

both_loggers = pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])


def rows(folder):
    with Path(folder, "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read(folder):
    """(name, step, value) for everything in a log of either kind."""
    if Path(folder, "metrics.csv").exists():
        cells = [(name, row["step"], cell) for row in rows(folder) for name, cell in row.items()]
        return sorted((name, int(step), float(cell)) for name, step, cell in cells if cell and name != "step")
    events = [event for file in Path(folder).glob("events.*") for event in LegacyEventFileLoader(str(file)).Load()]
    return sorted((value.tag, event.step, value.simple_value) for event in events for value in event.summary.value)


@both_loggers
def test_rank_zero_writes_and_names_may_appear_at_any_time(kind, tmp_path):
    def run(lite):
        lite.logger.log_hyperparams({"rank": lite.global_rank})
        for step in range(3):
            lite.log("loss", torch.tensor([step + lite.global_rank / 2]), step=10 * step)
            lite.logger.save()
        lite.log_dict({"late": 0.5, "loss": 9})

    logger = kind(tmp_path, name="run")
    forked(loggers=logger).launch(run)
    assert logger.log_dir == str(tmp_path / "run" / "version_0")
    assert read(logger.log_dir) == [("late", 3, 0.5), ("loss", 0, 0), ("loss", 3, 9), ("loss", 10, 1), ("loss", 20, 2)]
    assert json.loads(Path(logger.log_dir, "hparams.json").read_text()) == {"rank": 0}
    forked(loggers=logger).launch(run)
    assert read(tmp_path / "run" / "version_1") == read(logger.log_dir)


@both_loggers
@pytest.mark.parametrize("give_steps", [True, False])
def test_a_resumed_run_loses_and_doubles_nothing(kind, give_steps, tmp_path):
    def run(lite, folder, dies_at):
        saver = lite.autosave(folder / "saves", {"model": nn.Linear(1, 1)}, every=4)
        while saver.steps < 11:
            step = saver.steps
            lite.log("loss", step, step if give_steps else None)
            if step % 3 == 0:
                lite.log("accuracy", step, step if give_steps else None)
            if step == 6:
                lite.logger.save()
            if step == dies_at and lite.is_global_zero:
                os.kill(os.getpid(), signal.SIGKILL)
            saver.step()

    def launch(folder, dies_at=None):
        forked(loggers=kind(folder, name="")).launch(run, folder, dies_at)

    for dies_at in (7, 5, 9):
        with pytest.raises(CollectiveError):
            launch(tmp_path / "a", dies_at)
    launch(tmp_path / "a")
    launch(tmp_path / "b")
    assert sorted(os.listdir(tmp_path / "a")) == ["saves", "version_0"]
    assert read(tmp_path / "a" / "version_0") == read(tmp_path / "b" / "version_0")
    assert len(read(tmp_path / "b" / "version_0")) == 15


@both_loggers
def test_loading_the_best_checkpoint_to_evaluate_erases_nothing(kind, tmp_path):
    def run(lite):
        state = {"model": nn.Linear(1, 1)}
        lite.save(state, tmp_path / "best")
        lite.log("loss", 1, step=5)
        lite.load(tmp_path / "best", state)
        lite.log("test", 2, step=0)

    lite = LightningLite("cpu", loggers=kind(tmp_path))
    lite.launch(run)
    assert read(lite.logger.log_dir) == [("loss", 5, 1), ("test", 0, 2)]


def test_names_stay_text_in_a_spreadsheet_and_a_torn_line_is_dropped(tmp_path):
    logger = CSVLogger(tmp_path, version="run")
    logger.log_metrics({"=1+1": -1, "@x": "+cmd", "1e5": 1, "3/4": 1, 'größe,"a"\nb': 1, "top1": 1, "e1": 1})
    logger.finalize("success")
    with Path(logger.log_dir, "metrics.csv").open("a") as file:
        file.write("1,0.12")
    again = CSVLogger(tmp_path, version="run")
    again.log_metrics({"top1": 2}, step=1)
    again.save()
    first, second = rows(logger.log_dir)
    assert list(first) == ["step", "'=1+1", "'@x", "'1e5", "'3/4", 'größe,"a"\nb', "top1", "e1"]
    assert (first["'=1+1"], first["'@x"], second["top1"], second["'=1+1"]) == ("-1", "'+cmd", "2", "")


def test_any_object_with_log_metrics_serves():
    class Remembering(list):
        def log_metrics(self, metrics, step=None):
            self.append((metrics, step))

    lite = LightningLite("cpu", loggers=[logger := Remembering()])
    lite.log("a", torch.tensor(2.0, requires_grad=True), step=3)
    assert logger == [({"a": 2.0}, 3)] and type(logger[0][0]["a"]) is float
    with pytest.raises(MisconfigurationException, match=r"'a' has shape \(2,\)"):
        lite.log("a", torch.ones(2))


def test_callbacks_get_the_keywords_that_they_take():
    calls = []

    class Narrow:
        def on_step(self, step, loss):
            calls.append((step, loss))

    class Wide:
        def on_step(self, *args, **kwargs):
            calls.append((args, kwargs))

    lite = LightningLite("cpu", callbacks=[Narrow(), object(), Wide()])
    lite.call("on_step", 1, loss=2, extra=3)
    assert calls == [(1, 2), ((1,), {"loss": 2, "extra": 3})]


@both_loggers
def test_a_new_run_from_saved_weights_leaves_the_old_log_alone(kind, tmp_path):
    def run(lite, load):
        state = {"model": nn.Linear(1, 1)}
        lite.load(tmp_path / "best", state) if load else lite.save(state, tmp_path / "best")
        lite.log("loss", 2 if load else 1, step=0)

    for load in (False, True):
        LightningLite("cpu", loggers=kind(tmp_path, name="")).launch(run, load)
    assert [read(tmp_path / f"version_{number}") for number in (0, 1)] == [[("loss", 0, 1)], [("loss", 0, 2)]]


def test_every_rank_names_the_same_folder_after_a_resume(tmp_path):
    def run(lite):
        lite.autosave(tmp_path / "saves", {"model": nn.Linear(1, 1)}, every=1).step()
        return lite.all_concat([lite.logger.log_dir])

    for _ in range(2):
        assert forked(loggers=CSVLogger(tmp_path, name="")).launch(run) == [str(tmp_path / "version_0")] * 2


@pytest.mark.parametrize("name", ["Jan-1", "1 March", "10 AM", "(1)", "5%", "1E3"])
def test_dates_times_and_amounts_stay_text(name, tmp_path):
    logger = CSVLogger(tmp_path)
    logger.log_metrics({name: 1, "5shot": 1, "map50": 1, "dec": 1, "margin2": 1})
    logger.save()
    assert list(rows(logger.log_dir)[0]) == ["step", f"'{name}", "5shot", "map50", "dec", "margin2"]


def test_a_metric_named_step(tmp_path):
    logger = CSVLogger(tmp_path)
    logger.log_metrics({"step": 7, "loss": [1], "nothing": None})
    logger.log_metrics({"step": 0.5}, step=8)
    logger.save()
    assert read(logger.log_dir) == [("loss", 7, 1), ("step (logged)", 8, 0.5)]


@both_loggers
@pytest.mark.parametrize(("value", "step", "cause"), [([1, 2], 0, "numbers and text"), (1, 0.5, "whole number")])
def test_what_a_log_cannot_hold_is_refused(kind, value, step, cause, tmp_path):
    with pytest.raises(MisconfigurationException, match=cause):
        kind(tmp_path).log_metrics({"loss": value}, step)


def test_hyperparameters_add_up(tmp_path):
    logger = CSVLogger(tmp_path)
    logger.log_hyperparams({"lr": 1, "width": 2})
    logger.log_hyperparams({"lr": 3})
    assert json.loads(Path(logger.log_dir, "hparams.json").read_text()) == {"lr": 3, "width": 2}


@both_loggers
@pytest.mark.parametrize(
    "stale",
    [
        {"RANK": "1"},
        {"RANK": "1", "LITE_DETECT_CLUSTER": "0"},
        {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LITE_DETECT_CLUSTER": "0"},
    ],
)
def test_a_rank_variable_of_another_job_silences_no_log(kind, stale, tmp_path):
    os.environ.update(stale)
    lite = LightningLite("cpu", loggers=kind(tmp_path, name="given to Lite"))
    lite.launch(lambda lite: lite.log("loss", 1, step=0))
    separate = kind(tmp_path, name="separate")
    separate.log_metrics({"loss": 1}, step=0)
    separate.finalize("success")
    assert read(lite.logger.log_dir) == read(separate.log_dir) == [("loss", 0, 1)]


def test_a_program_that_a_rank_has_started_keeps_a_log_of_its_own(tmp_path):
    os.environ.update(RANK="1", LOCAL_RANK="1", WORLD_SIZE="2", LITE_LAUNCH="1")
    lite = LightningLite("cpu", loggers=CSVLogger(tmp_path))
    lite.launch(lambda lite: lite.log("loss", 1, step=0))
    assert read(lite.logger.log_dir) == [("loss", 0, 1)]


def test_under_a_scheduler_other_ranks_write_nothing_before_the_launch(tmp_path):
    os.environ.update(SLURM_NTASKS="2", SLURM_PROCID="1", SLURM_STEP_ID="0")
    LightningLite("cpu", loggers=CSVLogger(tmp_path)).logger.log_hyperparams({"lr": 1})
    assert not os.listdir(tmp_path)


def test_a_script_that_starts_itself_again_writes_one_log(tmp_path):
    source = """
        import os
        from lite import LightningLite
        from lite.loggers import CSVLogger

        class Printing:
            def log_metrics(self, metrics, step=None):
                print(metrics)

        lite = LightningLite("cpu", devices=2, loggers=[CSVLogger(".", name="given"), Printing()])
        lite.logger.log_hyperparams({"lr": 1})
        lite.log("before", 1)
        CSVLogger(".", name="before").log_hyperparams({"lr": 1})
        lite.launch()
        CSVLogger(".", name="after").log_hyperparams({"lr": 1})
    """
    stale = {"RANK": 1, "LITE_DETECT_CLUSTER": 0}
    assert run_python(write_script(tmp_path, source), cwd=tmp_path, env=stale).stdout == "{'before': 1}\n"
    assert [os.listdir(tmp_path / name) for name in ("given", "before", "after")] == [["version_0"]] * 3


@both_loggers
def test_members_of_a_string_enum_stand_for_their_text(kind, tmp_path):
    Name = Enum("Name", {"RUN": "Run", "TRAIN": "train", "LOSS": "Loss"}, type=str)

    def run(lite):
        lite.log(Name.LOSS, 1, step=0)
        lite.logger.log_metrics({Name.TRAIN: {Name.LOSS: 2}}, step=0)
        lite.autosave(tmp_path / "saves", {"model": nn.Linear(1, 1)}, every=1).step()

    for _ in range(2):  # the second run opens the checkpoint, which holds the version
        LightningLite("cpu", loggers=kind(tmp_path, name=Name.RUN, version=Name.RUN, prefix=Name.TRAIN)).launch(run)
    assert set(read(tmp_path / "Run" / "Run")) == {("train-Loss", 0, 1), ("train-train/Loss", 0, 2)}


def test_log_metrics_may_take_keywords_only():
    calls = []

    class Strict:
        def log_metrics(self, *, metrics, step):
            calls.append(metrics)

    class Renamed:
        def log_metrics(self, values, step):
            calls.append(values)

    LightningLite("cpu", loggers=[Strict(), Renamed()]).log("loss", 1)
    assert calls == [{"loss": 1}] * 2


@both_loggers
def test_direct_calls_before_and_after_a_fork_are_written_once(kind, tmp_path):
    logger = kind(tmp_path)
    lite = forked(loggers=logger)
    logger.log_metrics({"before": 1}, 0)
    lite.launch(lambda lite: logger.log_metrics({"inside": 2}, 1))
    logger.finalize("success")
    assert read(logger.log_dir) == [("before", 0, 1), ("inside", 1, 2)]


@pytest.mark.parametrize(("code", "status"), [(0, "success"), (None, "success"), (3, "failed")])
def test_the_exit_code_decides_the_status(code, status):
    statuses = []
    logger = SimpleNamespace(log_metrics=print, finalize=statuses.append)
    with pytest.raises(SystemExit):
        LightningLite("cpu", loggers=logger).launch(lambda lite: sys.exit(code))
    assert statuses == [status]


def test_direct_calls_are_flushed_in_a_script_that_never_launches(tmp_path):
    source = """
        from lite import LightningLite
        from lite.loggers import CSVLogger

        logger = CSVLogger(".", name="")
        LightningLite("cpu", loggers=logger)
        logger.log_metrics({"loss": 1}, 0)
    """
    run_python(write_script(tmp_path, source), cwd=tmp_path)
    assert read(tmp_path / "version_0") == [("loss", 0, 1)]


ENDINGS = {
    "main(); sys.exit(1)": "failed",
    "main(); sys.exit('a message')": "failed",
    "sys.exit(main() or 'a message')": "failed",
    "main(); raise SystemExit(3)": "failed",
    "main(); exit(2)": "failed",
    "main(); sys.exit(0)": "success",
    "sys.exit(main())": "success",
    "main()\nwith contextlib.suppress(SystemExit): sys.exit(0)\nraise SystemExit(3)": "failed",
    "main()\nwith contextlib.suppress(SystemExit): sys.exit(1)": "success",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_exit_code_decides_the_status_after_a_bare_launch_too(ending, tmp_path):
    source = """
        import contextlib, sys, types

        from lite import LightningLite


        def main():
            logger = types.SimpleNamespace(log_metrics=print, finalize=lambda status: print("status:", status))
            LightningLite("cpu", loggers=logger).launch()

    """
    result = run_python(write_script(tmp_path, textwrap.dedent(source) + ending), check=False)
    assert f"status: {ENDINGS[ending]}\n" in result.stdout
    assert (result.returncode == 0) == (ENDINGS[ending] == "success")


def test_an_exit_on_one_rank_after_a_bare_launch_keeps_its_code(tmp_path):
    source = """
        import sys, types

        from lite import LightningLite

        logger = types.SimpleNamespace(log_metrics=print, finalize=print)
        lite = LightningLite("cpu", "ddp", 2, loggers=logger)
        lite.launch()
        if lite.is_global_zero:
            sys.exit(3)
    """
    result = run_python(write_script(tmp_path, source), check=False)
    assert (result.returncode, result.stdout) == (3, "failed\nRank 0 exited with code 3.\n")


@pytest.mark.parametrize("kind", [CSVLogger, partial(TensorBoardLogger, sub_dir="board")])
def test_settings_that_are_logged_before_a_resume_leave_no_second_folder(kind, tmp_path):
    def run(lite, settings):
        lite.logger.log_hyperparams(settings)
        saver = lite.autosave(tmp_path / "saves", {"model": nn.Linear(1, 1)}, every=1)
        lite.log("loss", 1, saver.steps)
        saver.step()

    for settings in ({"rate": 1, "size": 2}, {"rate": 3}):
        logger = kind(tmp_path, name="logs")
        LightningLite("cpu", loggers=logger).launch(run, settings)
    assert os.listdir(tmp_path / "logs") == ["version_0"]
    assert read(logger.log_dir) == [("loss", 0, 1), ("loss", 1, 1)]
    assert json.loads(Path(logger.log_dir, "hparams.json").read_text()) == {"rate": 3, "size": 2}
