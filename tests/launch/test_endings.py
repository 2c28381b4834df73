"""The end of a job is reported truly: the exit code, the rank that is to blame, and the loggers' status."""

from contextlib import ExitStack

import pytest
import torch
from torch.distributed import destroy_process_group

from lite.collectives.watchdog import CLOCK_SCALE
from tests.launch.preloaded import run_python, started
from tests.launch.test_machines import free_port
from tests.support import forked, write_script

SCRIPT = """
    import os, pathlib, signal, sys, time
    import torch
    import torch.distributed as dist
    from lite import LightningLite

    strategy, form, culprit, ending, afterwards = sys.argv[1:]

    def note(name, text):
        with open(name, "a") as file:
            print(text, file=file)

    class Logger:
        log_metrics = print

        def finalize(self, status):
            time.sleep(float(os.environ.get("UPLOAD_SECONDS", 0)))
            note("status", status)

    def work(lite):
        if lite.is_global_zero:
            lite._lite_job.cleanup.push(lambda kind, error, trace: note("cleanup", "failed" if error else "well"))
        model = lite.setup(torch.nn.Linear(1, 1)) if "model" in afterwards + ending else None
        lite.barrier()
        if culprit in (str(lite.global_rank), "all"):
            time.sleep(0.2)  # the other rank gets to what follows
            exec(ending)
        exec(afterwards)

    if __name__ == "__main__":
        lite = LightningLite("cpu", strategy, devices=2, loggers=Logger())
        if form == "bare":
            lite.launch()
            work(lite)
        else:
            lite.launch(work)
"""
#: Each with the job's exit code, and the last line of its output.
FAILURES = {
    "raise ValueError('the cause')": (1, "ValueError: the cause"),
    "sys.exit(3)": (3, "Rank {} exited with code 3."),
    "raise SystemExit(3)": (3, "Rank {} exited with code 3."),
    "os._exit(3)": (3, "Rank {} exited with code 3."),
    "os.kill(os.getpid(), signal.SIGKILL)": (137, "SIGKILL"),
}
RAISES, EXITS, RAISES_EXIT, DIES, IS_KILLED = FAILURES
ENDS, MEETS, TRAINS, SLEEPS = "pass", "lite.barrier()", "model(torch.ones(1)).backward()", "time.sleep(600)"
QUICK = {CLOCK_SCALE: 0.25}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_job(folder, launcher, form, *arguments):
    strategy, command = ("ddp", ["-m", "lite", "run", "--devices=2"]) if launcher == "lite run" else (launcher, [])
    script = write_script(folder, SCRIPT)
    return run_python(*command, script, strategy, form, *arguments, cwd=folder, env=QUICK, check=False, timeout=90)


def noted(path):
    return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize(
    ("launcher", "form", "culprit", "ending", "afterwards"),
    [
        slow("ddp", "bare", 1, RAISES_EXIT, TRAINS),
        slow("ddp", "bare", 1, RAISES_EXIT, MEETS),
        slow("ddp", "bare", 1, RAISES_EXIT, ENDS),
        slow("ddp", "bare", 0, RAISES_EXIT, TRAINS),
        slow("ddp", "bare", 1, RAISES, SLEEPS),
        slow("ddp", "bare", 1, RAISES, ENDS),
        slow("ddp", "bare", 1, EXITS, TRAINS),
        slow("ddp", "bare", 1, EXITS, ENDS),
        slow("ddp", "bare", 0, EXITS, MEETS),
        slow("ddp", "bare", 1, DIES, ENDS),
        slow("ddp", "bare", 1, IS_KILLED, SLEEPS),
        slow("ddp", "function", 1, RAISES_EXIT, ENDS),
        slow("ddp", "function", 0, RAISES_EXIT, TRAINS),
        slow("ddp", "function", 1, RAISES, ENDS),
        ("ddp_fork", "function", 1, RAISES, ENDS),
        ("ddp_fork", "function", 0, EXITS, MEETS),
        slow("ddp_fork", "function", 1, DIES, SLEEPS),
        slow("ddp_spawn", "function", 1, EXITS, ENDS),
        slow("lite run", "bare", 1, RAISES, SLEEPS),
        slow("lite run", "bare", 1, EXITS, TRAINS),
        slow("lite run", "bare", 0, RAISES_EXIT, MEETS),
        slow("lite run", "function", 1, IS_KILLED, ENDS),
    ],
)
def test_a_rank_that_fails(launcher, form, culprit, ending, afterwards, tmp_path):
    result = run_job(tmp_path, launcher, form, culprit, ending, afterwards)
    code, last_line = FAILURES[ending]
    assert result.returncode == code and result.stdout.rstrip().endswith(last_line.format(culprit)), result.stdout
    assert noted(tmp_path / "status") == ["failed"] and "well" not in noted(tmp_path / "cleanup")


@pytest.mark.parametrize(
    ("launcher", "form", "culprit", "ending", "code", "status"),
    [
        slow("ddp", "bare", "all", "model(torch.ones(1)).backward(); dist.destroy_process_group()", 0, "success"),
        ("ddp_fork", "function", "all", "model(torch.ones(1)).backward(); dist.destroy_process_group()", 0, "success"),
        ("ddp_fork", "function", 1, "sys.exit()", 0, "success"),
        slow("ddp", "function", 0, "sys.exit(0)", 0, "success"),
        slow("ddp", "bare", "all", "sys.exit(0)", 0, "success"),
        slow("ddp", "bare", 1, "raise SystemExit(0)", 0, "success"),
        slow("lite run", "bare", "all", "dist.init_process_group('gloo'); dist.destroy_process_group()", 0, "success"),
    ],
)
def test_ranks_that_all_reach_their_end(launcher, form, culprit, ending, code, status, tmp_path):
    result = run_job(tmp_path, launcher, form, culprit, ending, ENDS)
    assert (result.returncode, result.stdout) == (code, f"Rank 1 exited with code {code}.\n" if code else "")
    assert noted(tmp_path / "status") == [status] and noted(tmp_path / "cleanup") == ["well"]


@pytest.mark.parametrize(("ending", "afterwards"), [(EXITS, ENDS), slow(RAISES_EXIT, TRAINS), slow(DIES, MEETS)])
def test_ranks_that_a_scheduler_started(ending, afterwards, tmp_path):
    command = [write_script(tmp_path, SCRIPT), "ddp", "bare", 1, ending, afterwards]
    job = QUICK | {"SLURM_NTASKS": 2, "SLURM_STEP_ID": 0, "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(*command, env=job | {"SLURM_PROCID": n}, cwd=tmp_path)) for n in range(2)]
        assert [rank.wait(90) for rank in ranks] == [1, 3], [rank.output() for rank in ranks]
    assert noted(tmp_path / "status") == ["failed"]


@pytest.mark.parametrize(
    ("strategy", "sharded"), [("ddp", False), ("fsdp", False), slow("ddp", True), slow("ddp_sharded", False)]
)
def test_the_last_step_is_saved_although_the_script_has_destroyed_the_groups(strategy, sharded, tmp_path):
    def train(lite, steps):
        model = torch.nn.Linear(4, 4)
        model, optimizer = lite.setup(model, torch.optim.AdamW(model.parameters()))
        saver = lite.autosave(tmp_path, {"model": model, "optimizer": optimizer}, every=100, sharded=sharded)
        for _ in range(steps):
            lite.backward(model(torch.ones(4)).sum())
            optimizer.step()
            optimizer.zero_grad()
            saver.step()
        weights = lite.full_state_dict(model)
        destroy_process_group()
        return saver.steps, weights

    torch.testing.assert_close(forked(strategy).launch(train, 2), forked(strategy).launch(train, 0), rtol=0, atol=0)


def test_a_failure_is_not_buried_by_destroying_the_groups_on_the_way_out(tmp_path):
    def train(lite):
        lite.autosave(tmp_path, {"epoch": 0}, every=100).step()
        try:
            assert lite.is_global_zero, "the cause"
        finally:
            destroy_process_group()

    with pytest.raises(AssertionError, match="the cause"):
        forked().launch(train)
    assert not list(tmp_path.glob("step-*"))


ALONE = """
    import atexit, os, sys, tempfile, types
    from lite import LightningLite

    def main():
        logger = types.SimpleNamespace(log_metrics=print, finalize=print)
        lite = LightningLite("cpu", loggers=logger)
        lite.launch()
        lite.autosave("saves", {"epoch": 0}, every=100).step()
        return int(sys.argv[1])

    buffered, file, folder = open("buffered", "w"), tempfile.NamedTemporaryFile(), tempfile.TemporaryDirectory()
    buffered.write("once")
    atexit.register(buffered.close)
    atexit.register(lambda: print(os.path.exists(file.name), os.path.exists(folder.name)))
    exec(sys.argv[2])
    sys.exit(main())
"""


@pytest.mark.parametrize(
    ("code", "before", "status", "is_saved"),
    [(0, "pass", "success", True), (3, "pass", "failed", False), (0, "sys.modules['mpi4py.MPI'] = os", "failed", True)],
)
def test_an_exit_code_that_python_hides(code, before, status, is_saved, tmp_path):
    """Reading it leaves the script's files alone. If it cannot be read, the work is kept but is called no success."""
    result = run_python("-m", write_script(tmp_path, ALONE).stem, code, before, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (code, f"{status}\nTrue True\n")
    assert bool(list(tmp_path.glob("saves/step-*"))) == is_saved
    assert (tmp_path / "buffered").read_text() == "once"


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "afterwards"), [(EXITS, MEETS), (RAISES, SLEEPS)])
def test_torchrun_names_the_rank_and_leaves_the_loggers_their_time(ending, afterwards, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*torchrun, write_script(tmp_path, SCRIPT), "ddp", "bare", 1, ending, afterwards]
    result = run_python(*command, cwd=tmp_path, env=QUICK | {"UPLOAD_SECONDS": 3}, check=False)
    root_cause = result.stdout.partition("Root Cause")[2]
    assert result.returncode != 0 and "rank      : 1" in root_cause, result.stdout
    assert noted(tmp_path / "status") == ["failed"]
