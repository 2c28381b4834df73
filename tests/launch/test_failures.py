"""When one process fails, all end, and the cause is the last thing printed."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from lite import CollectiveError
from tests.launch.preloaded import run_python, started
from tests.support import forked, wait_until, write_script

SCRIPT = """
    import os, pathlib, signal, sys, time
    import torch
    from lite import LightningLite

    def work(lite, fault, culprit):
        # Setting a model up doubles a fresh interpreter's cost. Without one, the others wait in torch's own call.
        trains = sys.argv[1] == "ddp_fork" or fault == "leave" or (sys.argv[1], fault) == ("ddp", "sleep")
        model = lite.setup(torch.nn.Linear(1, 1)) if trains else None
        batches = iter(lite.setup_dataloaders(torch.utils.data.DataLoader(range(99), num_workers=2)))
        next(batches)
        lite.barrier()
        if lite.global_rank == culprit:
            time.sleep(0.3)
            pathlib.Path("moment").write_text(str(time.time()))
            if fault == "raise":
                raise ValueError("the real cause")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "leave":
                return
            time.sleep(600)
        if trains:
            lite.backward(model(torch.ones(1)).sum())
        else:
            torch.distributed.all_reduce(torch.ones(1))

    if __name__ == "__main__":
        lite = LightningLite("cpu", sys.argv[1].removeprefix("bare "), devices=2)
        if sys.argv[1].startswith("bare"):
            lite.launch()
            work(lite, sys.argv[2], int(sys.argv[3]))
        else:
            lite.launch(work, sys.argv[2], int(sys.argv[3]))
"""


def processes_in(folder):
    """Every process of the job has the test's folder as its working directory."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):  # it has just ended
            if os.readlink(link) == str(folder):
                found.append(link.parent.name)
    return found


@pytest.mark.parametrize(
    ("strategy", "fault", "culprit", "last_line"),
    [
        ("ddp", "raise", 1, "ValueError: the real cause"),
        ("bare ddp", "raise", 0, "ValueError: the real cause"),
        ("ddp", "kill", 1, "SIGKILL"),
        ("ddp_spawn", "raise", 1, "ValueError: the real cause"),
        ("ddp_fork", "raise", 1, "ValueError: the real cause"),
        ("ddp_fork", "kill", 0, "SIGKILL"),
        ("bare ddp", "leave", 1, "runs longer on one rank."),
    ],
)
def test_the_cause_is_printed_last(strategy, fault, culprit, last_line, tmp_path):
    result = run_python(write_script(tmp_path, SCRIPT), strategy, fault, culprit, cwd=tmp_path, check=False)
    assert result.returncode != 0 and result.stdout.rstrip().endswith(last_line), result.stdout
    assert result.ended - float((tmp_path / "moment").read_text()) < (10 if fault == "leave" else 5)
    wait_until(lambda: not processes_in(tmp_path), 10)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_nothing_outlives_the_parent(strategy, number, tmp_path):
    with started(write_script(tmp_path, SCRIPT), strategy, "sleep", 1, cwd=tmp_path, env={"TMPDIR": tmp_path}) as job:
        wait_until((tmp_path / "moment").exists)
        assert len(processes_in(tmp_path)) >= 6
        job.send_signal(number)
        wait_until(lambda: not processes_in(tmp_path), 10)
        assert job.wait(10) != 0
    assert not list(tmp_path.glob("lite-*"))


def test_ctrl_c_ends_a_job_whose_first_rank_is_inside_torchs_own_collective(tmp_path):
    with started(write_script(tmp_path, SCRIPT), "bare ddp", "sleep", 1, cwd=tmp_path) as job:
        wait_until((tmp_path / "moment").exists)
        job.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in job.output(30) and job.returncode == 130
        wait_until(lambda: not processes_in(tmp_path), 10)


def test_a_rank_that_fails_before_the_launch(tmp_path):
    source = """
        import os
        assert "RANK" not in os.environ, "early trouble"

        from lite import LightningLite
        LightningLite("cpu", devices=2).launch()
    """
    result = run_python(write_script(tmp_path, source), check=False)
    assert result.returncode == 1 and "early trouble" in result.stdout and "Rank 1 exited" in result.stdout


def test_a_rank_that_ends_before_the_launch(tmp_path):
    source = """
        import os
        if "RANK" not in os.environ:
            from lite import LightningLite
            LightningLite("cpu", devices=2).launch()
    """
    result = run_python(write_script(tmp_path, source), check=False)
    assert result.returncode == 1 and "Rank 1 ended before it reached the launch" in result.stdout.splitlines()[-1]


def test_the_caller_gets_the_ranks_own_exception():
    def run(lite):
        if lite.global_rank == 2:
            raise KeyError("lost")
        time.sleep(600)

    with pytest.raises(KeyError, match=r"(?s)Rank 2 failed.*test_failures.py"):
        forked(devices=3).launch(run)


def test_an_exit_code_is_passed_on_and_a_silent_exit_is_an_error():
    def run(lite, code):
        lite.barrier() if lite.is_global_zero else os._exit(code)

    with pytest.raises(SystemExit, match="7"):
        forked().launch(run, 7)
    with pytest.raises(CollectiveError, match="lost the connection"):
        forked().launch(run, 0)


def test_a_crash_in_native_code_shows_where_the_rank_was(capfd):
    def crash_here(lite):
        if lite.global_rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        lite.barrier()

    with pytest.raises(CollectiveError, match="Rank 1 was killed by signal 11"):
        forked().launch(crash_here)
    assert "in crash_here" in capfd.readouterr().err
