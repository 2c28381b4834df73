"""Starting one run of the script, in a fork of the command's process."""

import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lite.adapters.environment import COMMAND_LINE, SWITCH
from lite.adapters.main_module import run_in_fork
from lite.check import checked_run
from lite.check.plan import VARIABLE, Plan
from lite.check.records import Step, read_steps
from lite.runtime.processes import exit_now, flush_output, kill_group, parent_death_signal, release_thread_pools

_SHOWN_LINES = 25
_RANK_PROGRAM = str(Path(__file__).with_name("__main__.py"))


@dataclass(frozen=True)
class Run:
    """A run that has ended."""

    plan: Plan
    steps: list[Step]
    exit_code: int
    #: What the script printed.
    output: str

    @property
    def has_loader(self) -> bool:
        return self.steps[-1].ranks[0].has_loader

    @property
    def failed(self) -> bool:
        """Whether it ended with an error before its last step."""
        return len(self.steps) < self.plan.steps and self.exit_code != 0

    @property
    def last_lines(self) -> str:
        return "\n".join(f"    {line}" for line in self.output.rstrip().splitlines()[-_SHOWN_LINES:])

    @property
    def notes(self) -> list[str]:
        """What Lite has told the user."""
        return list(dict.fromkeys(re.findall(r"Lite: (.*)", self.output)))


@dataclass(frozen=True)
class Script:
    """The user's script with its arguments."""

    path: str
    arguments: list[str]

    def run(self, plan: Plan) -> Run:
        plan.folder.mkdir(parents=True)
        process = multiprocessing.get_context("fork").Process(target=self._become_run, args=(plan,))
        flush_output()
        release_thread_pools()
        process.start()
        assert process.pid is not None
        try:
            process.join()
        finally:
            kill_group(process.pid)  # after Ctrl-C, and whatever the script has left running
            process.join()
        output = plan.output.read_text(errors="replace")
        return Run(plan, read_steps(plan.folder), process.exitcode or 0, output)

    def _become_run(self, plan: Plan) -> None:
        os.setsid()
        parent_death_signal(signal.SIGKILL)()
        _send_output_to(plan.output)
        _set_environment(plan)
        multiprocessing.set_start_method(None, force=True)
        if plan.uses_lite_run:
            devices = 1 if plan.role.is_reference else plan.devices
            run = [sys.executable, "-m", "lite", "run", f"--devices={devices}"]
            os.execv(sys.executable, [*run, _RANK_PROGRAM, self.path, *self.arguments])
        os.environ[SWITCH] = "0"  # the check runs on this machine alone, also inside a cluster's job
        seed_globally()
        sys.orig_argv = [sys.executable, "-m", "lite.check", self.path, *self.arguments]
        checked_run()
        exit_now(run_in_fork(self.path, self.arguments))


def seed_globally() -> None:
    """A script that does not seed must still start all runs from the same weights."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def preload() -> None:
    """The first optimizer makes torch import its compiler, which takes seconds. After this, no run has to."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def _send_output_to(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)


def _set_environment(plan: Plan) -> None:
    temporary_files = plan.files.with_name("tmp")
    temporary_files.mkdir(exist_ok=True)
    tempfile.tempdir = None  # it has remembered the old folder
    os.environ[VARIABLE] = json.dumps(vars(plan))
    os.environ.update(TMPDIR=str(temporary_files), WANDB_MODE="disabled", PYTHONUNBUFFERED="1")
    os.environ.pop(COMMAND_LINE, None)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
