"""Starting real processes from a test."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from lite import LightningLite
from lite.strategy import make_strategy

ROOT = Path(__file__).parent.parent


def forked(strategy="ddp", devices=2, timeout=120, accelerator="cpu", **options):
    """A LightningLite that forks its ranks, which is the quickest launcher."""
    strategy = make_strategy(strategy) if isinstance(strategy, str) else strategy
    strategy.start_method = "fork"
    return LightningLite(accelerator=accelerator, strategy=strategy, devices=devices, timeout=timeout, **options)


def on_ranks(function, *args, strategy="ddp", devices=2, **options):
    """Run `function(lite, *args)` on real processes, and return the ranks' results as a list."""

    def collect(lite):
        return lite.all_concat([function(lite, *args)])

    return forked(strategy, devices, **options).launch(collect)


def assert_close(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def without_gloo_greeting(output):
    """torch 2.9 prints a line for each group that a rank joins, in pieces that the ranks interleave."""
    return re.sub(r"(?m)^.*(\[Gloo\]|peer ranks).*\n(\d*\n)*", "", output)


def write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


@contextmanager
def started(*arguments, env=None, cwd=None, prefix=()):
    """Python in a session of its own, with stdout and stderr in one pipe. It is killed on the way out."""
    process = subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def run_python(*arguments, timeout=200, check=True, **options):
    """Run Python to its end. The result has `returncode`, `stdout` (with stderr) and `ended`, a wall-clock time."""
    with started(*arguments, **options) as process:
        output, _ = process.communicate(timeout=timeout)
    result = subprocess.CompletedProcess(arguments, process.returncode, without_gloo_greeting(output))
    result.ended = time.time()
    assert not check or result.returncode == 0, output
    return result


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
