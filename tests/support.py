"""Starting real processes from a test."""

import atexit
import gc
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import types
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from lite import LightningLite
from lite.runtime.processes import release_thread_pools
from lite.strategies.common.transport import SWITCH
from lite.strategy import make_strategy

ROOT = Path(__file__).parent.parent
#: The string parameters of the tests that pytest has selected. conftest.py fills it.
SELECTED_PARAMETERS = set()

# The tests take the path that GPUs take, unless they ask for `through_shared_memory`.
os.environ.setdefault(SWITCH, "0")


def through_shared_memory(wanted=True):
    """For the jobs that start inside this context."""
    return mock.patch.dict(os.environ, {SWITCH: str(int(wanted))})


def forked(strategy="ddp", devices=2, timeout=120, accelerator="cpu", **options):
    """A LightningLite that forks its ranks, which is the quickest launcher."""
    strategy = make_strategy(strategy) if isinstance(strategy, str) else strategy
    strategy.start_method = "fork"
    return LightningLite(accelerator=accelerator, strategy=strategy, devices=devices, timeout=timeout, **options)


def on_ranks(function, *args, strategy="ddp", devices=2, **options):
    """Run `function(lite, *args)` on real processes, and return the ranks' results as a list."""

    def collect(lite):
        return lite.all_concat([function(lite, *args)], group=dist.group.WORLD)

    return forked(strategy, devices, **options).launch(collect)


class Cases:
    """Functions of `lite` that share one job per configuration, yet pass or fail as tests of their own.

        cases = Cases()

        @cases.add
        def tied_weights(lite): ...

        @pytest.mark.parametrize("name", cases)
        def test_it(name):
            first, second = cases.results(name, strategy="fsdp")

    A case that raises, on any rank, ends its job as it would end a user's. The later cases get a new job.
    """

    def __init__(self, functions=()):
        self.functions = dict(functions)
        self._outcomes = {}

    def add(self, function):
        self.functions[function.__name__] = function
        return function

    def __iter__(self):
        return iter(self.functions)

    def __len__(self):
        return len(self.functions)

    def __contains__(self, name):
        return name in self.functions

    def results(self, name, strategy="ddp", devices=2, label="", **options):
        """The case's result on each rank, or the error that ended its job, raised again.

        `strategy` is a name, or a function that makes a Strategy. `label` tells apart two configurations that differ
        in something else, such as a patch. The other arguments are those of `forked`.
        """
        outcomes = self._outcomes.setdefault((strategy, devices, label, repr(sorted(options.items()))), {})
        if name not in outcomes:
            others = [other for other in self.functions if other in SELECTED_PARAMETERS and other not in outcomes]
            pending = list(dict.fromkeys([name, *others]))
            lite = forked(strategy if isinstance(strategy, str) else strategy(), devices, **options)
            outcomes.update(self._run_in_one_job(lite, pending))
        if isinstance(outcomes[name], BaseException):
            raise outcomes[name]
        return outcomes[name]

    def _run_in_one_job(self, lite, names):
        """The outcomes of as many of the cases as the job gets through."""

        def run(lite, folder):
            for position, name in enumerate(names):
                Path(folder, f"{position}-begun").touch()
                result = self.functions[name](lite)
                Path(folder, f"{position}-{lite.global_rank}").write_bytes(pickle.dumps(result))
                del result
                gc.collect()
                lite.barrier(f"the end of {name}")
                if any(lite.all_concat([len(lite._lite_training.models)], group=dist.group.WORLD)):
                    return  # a model that is still alive would count as the next case's

        outcomes = {}
        failure = None
        last_begun = names[0]
        with tempfile.TemporaryDirectory() as folder:
            try:
                lite.launch(run, folder)
            except (Exception, SystemExit) as error:
                failure = error
            for position, name in enumerate(names):
                files = [Path(folder, f"{position}-{rank}") for rank in range(lite.world_size)]
                if Path(folder, f"{position}-begun").exists():
                    last_begun = name
                if all(file.exists() for file in files):
                    outcomes[name] = [pickle.loads(file.read_bytes()) for file in files]
        if failure is not None:
            outcomes[last_begun] = failure
        return outcomes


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


def run_script(path, *arguments, timeout=200, check=True, env=None, cwd=None):
    """Like `run_python(path, ...)`, but in a fork of this process, which saves the seconds that imports take.

    Use `run_python` where a fresh interpreter matters: for what is imported, for signals, and for how Python exits.
    Ranks that the script starts by running itself again are fresh, and begin in pytest's folder rather than in `cwd`.
    """
    command = [str(part) for part in (path, *arguments)]
    with tempfile.NamedTemporaryFile("r") as output:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_act_as_python, args=(command, env or {}, cwd, output.name))
        release_thread_pools()
        process.start()
        try:
            wait_until(lambda: process.exitcode is not None, timeout)
        finally:
            if process.exitcode is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        result = subprocess.CompletedProcess(command, process.exitcode, without_gloo_greeting(output.read()))
    result.ended = time.time()
    assert not check or result.returncode == 0, result.stdout
    return result


def _act_as_python(command, env, cwd, output):
    os.setsid()
    os.environ.update({"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in env.items()})
    os.chdir(cwd or ".")
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = os.fdopen(descriptor, "w", buffering=1)
    multiprocessing.set_start_method(None, force=True)
    atexit._clear()  # pytest's handlers
    warnings.resetwarnings()
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.showwarning = lambda *details: sys.stderr.write(warnings.formatwarning(*details[:4]))
    sys.argv = command
    sys.orig_argv = [sys.executable, *command]  # the script launcher starts its ranks with this
    sys.path[0] = str(Path(command[0]).resolve().parent)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(Path(command[0]).resolve())
    code = 0
    try:
        exec(compile(Path(command[0]).read_text(), main.__file__, "exec"), vars(main))
        del main.__file__  # as Python does after the last line
    except SystemExit as stop:
        sys.last_value = stop
        code = stop.code or 0
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    atexit._run_exitfuncs()
    sys.exit(code)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
