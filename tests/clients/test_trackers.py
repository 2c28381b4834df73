"""Lightning's loggers for MLflow, on a local store, and for Weights & Biases, offline."""

from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from lite import Fabric
from lite.integrations.wandb import history_rows
from tests.support import run_python, write_script

SCRIPT = """
    import os
    import signal
    import sys
    import time

    import torch
    from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

    from lite import Fabric


    def train(fabric, dies_at):
        for logger in fabric.loggers:
            logger.log_hyperparams({"rate": 0.1})
        saver = fabric.autosave("saves", {"model": torch.nn.Linear(1, 1)}, every=4)
        for logger in fabric.loggers:
            logger.log_hyperparams({"began at": saver.steps})
        while saver.steps < 11:
            step = saver.steps
            fabric.log("loss", step, step)
            if step % 3 == 0:
                for logger in fabric.loggers:
                    logger.log_metrics({"accuracy": step}, step)
            if step == dies_at and fabric.is_global_zero:
                time.sleep(1)  # for wandb's own process to take the values
                os.kill(os.getpid(), signal.SIGKILL)
            saver.step()
        sys.exit(0)


    if __name__ == "__main__":
        loggers = [
            MLFlowLogger(tracking_uri=f"sqlite:///{os.getcwd()}/mlflow.db", prefix="train"),
            WandbLogger(offline=True),
            TensorBoardLogger("board", name=""),
        ]
        Fabric("cpu", sys.argv[1], 2, loggers=loggers).launch(train, int(sys.argv[2]))
"""
LOSS = list(range(11))
ACCURACY = [0, 3, 6, 9]


@pytest.fixture(scope="module", params=["ddp", "ddp_fork", "ddp_spawn"])
def folder(request, tmp_path_factory):
    """Of a job that was killed twice, each time past a checkpoint."""
    folder = tmp_path_factory.mktemp(request.param)
    script = write_script(folder, SCRIPT)
    for dies_at in (7, 9):
        result = run_python(script, request.param, dies_at, cwd=folder, check=False, timeout=400)
        assert result.returncode != 0 and (folder / "saves").exists(), result.stdout
    run_python(script, request.param, -1, cwd=folder, timeout=400)
    return folder


def test_mlflow_has_one_finished_run_with_each_step_once(folder):
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert run.info.status == "FINISHED"
    assert run.data.params == {"rate": "0.1", "began at": "0"}
    for name, steps in (("train-loss", LOSS), ("train-accuracy", ACCURACY)):
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted((metric.step, metric.value) for metric in history) == [(step, step) for step in steps]


def test_wandb_has_one_run_with_each_step_once(folder):
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    rows = [(file.name, row) for file in files for row in history_rows(file)]
    assert len({name for name, _ in rows}) == 1
    for name, steps in (("loss", LOSS), ("accuracy", ACCURACY)):
        logged = [(row["trainer/global_step"], row[name]) for _, row in rows if name in row]
        assert logged == [(step, step) for step in steps]


def test_only_rank_zero_opens_a_tensorboard_version(folder):
    assert sorted(path.name for path in (folder / "board").iterdir()) == ["version_0", "version_1", "version_2"]


def test_a_run_that_the_script_chose_is_kept(tmp_path, monkeypatch):
    def train(logger):
        fabric = Fabric("cpu", loggers=logger)
        fabric.launch(lambda fabric: fabric.autosave("saves", {"model": torch.nn.Linear(1, 1)}, every=1).step())

    monkeypatch.chdir(tmp_path)
    store = f"sqlite:///{tmp_path}/mlflow.db"
    first = MLFlowLogger(tracking_uri=store)
    train(first)
    chosen = first.experiment.create_run(first.experiment_id).info.run_id
    second = MLFlowLogger(tracking_uri=store, run_id=chosen)
    train(second)
    assert second.run_id == chosen and first.experiment.get_run(chosen).info.lifecycle_stage == "active"


def test_an_outage_of_mlflow_at_a_resume_starts_no_new_run(tmp_path, monkeypatch):
    def train():
        fabric = Fabric("cpu", loggers=MLFlowLogger(tracking_uri=f"sqlite:///{tmp_path}/mlflow.db"))
        fabric.launch(lambda fabric: fabric.autosave(tmp_path / "saves", {"model": torch.nn.Linear(1, 1)}, 1).step())

    train()
    monkeypatch.setattr(MlflowClient, "get_run", Mock(side_effect=MlflowException("API request failed")))
    with pytest.raises(MlflowException, match="Start again when MLflow can be reached"):
        train()


def test_a_wandb_file_of_many_blocks_is_read_to_its_end(tmp_path):
    source = """
        import wandb

        with wandb.init() as run:
            for step in range(1000):
                run.log({"loss": step, "text": "x" * (70000 if step == 500 else step % 7)})
    """
    run_python(write_script(tmp_path, source), cwd=tmp_path)
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert [row["loss"] for row in history_rows(file)] == list(range(1000))
