"""Spawns or forks every rank. The calling process is only their supervisor, and gets rank 0's result."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lite.adapters.environment import fork_spoiled_cuda
from lite.adapters.exits import Outcome
from lite.adapters.interpreter import (
    handling_signals,
    is_importing_main_module,
    pickle_for_spawned_process,
    reset_signals,
)
from lite.collectives.packing import dumps
from lite.errors import MisconfigurationException, MisconfigurationRuntimeError, MisconfigurationTypeError
from lite.runtime.cluster import Cluster
from lite.runtime.launch.failures import Failure, after_stop_signal, report_path, write_report
from lite.runtime.launch.global_settings import GlobalSettings
from lite.runtime.launch.in_place import Body, Launcher
from lite.runtime.launch.network import listen
from lite.runtime.launch.script import is_interactive
from lite.runtime.launch.supervisor import Supervisor, follow_supervisor
from lite.runtime.processes import (
    STOP_CODES,
    STOP_SIGNALS,
    blocked_signals,
    environment,
    exit_now,
    flush_output,
    release_thread_pools,
    threads_per_rank,
    watch_forks,
)

_NO_MAIN_GUARD = 78  # the exit code of a spawned rank whose import of the script started the job again
_STDERR = 2  # in a notebook, `sys.stderr` is no file
_RESULT_FILE = "result"
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


@dataclass(frozen=True)
class _Start:
    """What one rank is told when it starts."""

    parent: int
    folder: Path
    cluster: Cluster
    listener: socket.socket | None
    threads: int
    settings: GlobalSettings

    @property
    def report_path(self) -> Path:
        return report_path(self.folder, self.cluster.global_rank)


class _ProcessLauncher(Launcher):
    method: str

    def join(self) -> None:
        if self.job.cluster.world_size == 1:
            super().join()
        elif not self._rejoin():
            raise MisconfigurationTypeError(
                f"To {self.method} its processes, Lite needs the code that they are to run. Pass a function, as in "
                "`launch(train)`, or override `run`. A bare `launch()` works with `strategy='ddp'` in a script."
            )

    def run(self, body: Body) -> Any:
        if self._rejoin():
            return body(True)
        threads = self._prepare(threads_per_rank(self.job.cluster.local_size))
        first, listener = listen(self.job.cluster)
        settings = GlobalSettings()
        context: Any = multiprocessing.get_context(self.method)
        flush_output()  # or each forked rank would print what is buffered again
        with Supervisor() as supervisor, handling_signals(STOP_SIGNALS, supervisor.forward):
            for cluster in first.ranks_of_this_machine():
                work = _Work(self, body, supervisor.folder / f"work-{cluster.local_rank}")
                start = _Start(os.getpid(), supervisor.folder, cluster, listener, threads, settings)
                process = context.Process(target=_run_rank, args=(work, start))
                # A forked rank would pass an early signal to the handler above. It unblocks them once that is gone.
                with blocked_signals(STOP_SIGNALS if self.method == "fork" else ()):
                    process.start()
                supervisor.add(cluster.global_rank, process)
                if listener is not None:  # it is the first rank's
                    listener.close()
                    listener = None
            failure = supervisor.supervise()
            if failure is not None:
                raise _error_for_caller(failure, supervisor) from None
            result = supervisor.folder / _RESULT_FILE
            return pickle.loads(result.read_bytes()) if result.exists() else None

    def _prepare(self, threads: int) -> int:
        """Check that this process can start ranks. Return the number of threads that each may use."""
        raise NotImplementedError

    def serve(self, body: Body, start: _Start) -> None:
        """A rank's whole life: connect, run the user's code, hand back the result, and leave."""
        self._prints_own_failure = False  # the caller raises it
        self._report_path = start.report_path
        self._connect(start.cluster, start.listener, start.threads)
        start.settings.apply()
        try:
            result = body(start.cluster.num_nodes > 1)  # each machine's caller is to get rank 0's result
        except SystemExit as stop:
            if stop.code:
                raise
            result = None
        if start.cluster.local_rank == 0:
            _write_result(start.folder, result)
        self._leave(Outcome.SUCCESS)


class SpawnLauncher(_ProcessLauncher):
    method = "spawn"

    def _prepare(self, threads: int) -> int:
        if is_importing_main_module():
            exit_now(_NO_MAIN_GUARD)  # this is a rank, still importing the script
        if is_interactive():
            raise MisconfigurationRuntimeError(
                "Spawned processes cannot import code from a notebook or prompt. Use `strategy='ddp_notebook'`, or "
                "`start_method='fork'` on the strategy's class."
            )
        return threads


class ForkLauncher(_ProcessLauncher):
    method = "fork"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.job.patches.hold(_asking_nvml)

    def _prepare(self, threads: int) -> int:
        if torch.cuda.is_initialized():
            raise MisconfigurationRuntimeError(
                "Lite cannot fork, because CUDA has already started in this process. Move all CUDA calls into `run` "
                "or the launched function and restart the kernel, or use `ddp` or `ddp_spawn` in a script."
            )
        return threads if release_thread_pools() else 1

    def serve(self, body: Body, start: _Start) -> None:
        if self.job.device.type == "cuda" and fork_spoiled_cuda():
            raise MisconfigurationRuntimeError(
                "The forked ranks cannot use CUDA, because a call such as `torch.cuda.is_available()` came before the "
                "fork. Set PYTORCH_NVML_BASED_CUDA_CHECK=1 before that call and restart the kernel, or use `ddp` or "
                "`ddp_spawn` in a script."
            )
        super().serve(body, start)


def _asking_nvml() -> AbstractContextManager[None]:
    """Unless torch asks NVML, a mere `torch.cuda.is_available()` keeps forked ranks from using CUDA."""
    return environment(PYTORCH_NVML_BASED_CUDA_CHECK=os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK", "1"))


class _Work:
    """The launcher and the user's code. For a spawned rank they travel in a file, so the ranks start in parallel."""

    def __init__(self, launcher: _ProcessLauncher, body: Body, path: Path) -> None:
        self.content = (launcher, body)
        self.path = path

    def __getstate__(self) -> dict[str, Any]:
        with self.path.open("wb") as file:
            try:
                pickle_for_spawned_process(self.content, file)
            except _PICKLING_ERRORS as error:
                raise MisconfigurationException(
                    f"Spawning pickles the Lite object, the function and its arguments, which failed: {error}. "
                    "Define them at the top level of a module, or use `ddp` or `ddp_fork`."
                ) from error
        return {"content": None, "path": self.path}

    def open(self) -> tuple[_ProcessLauncher, Body]:
        return self.content or pickle.loads(self.path.read_bytes())


def _run_rank(work: _Work, start: _Start) -> None:
    os.setpgid(0, 0)  # so that the supervisor can kill this rank together with its loader workers
    faulthandler.enable(_STDERR)  # a crash in native code then shows where each thread was
    follow_supervisor(start.parent, start.folder)
    watch_forks()
    reset_signals(STOP_SIGNALS)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        launcher, body = work.open()
        launcher.serve(body, start)
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            exit_now(error.code)
        write_report(start.report_path, error)
        exit_now(1)


def _write_result(folder: Path, result: Any) -> None:
    try:
        pickled = dumps(result, to_cpu=True)
    except _PICKLING_ERRORS as error:
        raise MisconfigurationException(
            f"The result cannot be sent back to the caller: {error}. Return something that can be pickled, "
            "such as `full_state_dict(model)`."
        ) from error
    (folder / _RESULT_FILE).write_bytes(pickled)


def _error_for_caller(failure: Failure, supervisor: Supervisor) -> BaseException:
    if _NO_MAIN_GUARD in supervisor.exit_codes().values():
        return MisconfigurationException(
            "A spawned process imports the script, and the import started the job again. Put the call to `run` or "
            "`launch` under `if __name__ == '__main__':`."
        )
    has_no_exception = isinstance(failure.error, SystemExit) or failure.died_of_stop_signal
    if supervisor.forwarded_signals and has_no_exception:  # it stopped because the caller was told to
        failure = after_stop_signal(failure, supervisor.forwarded_signals[0])
    if isinstance(failure.error, SystemExit) and failure.exit_code not in STOP_CODES:
        print(failure.text, file=sys.stderr)  # Python prints nothing for an exit
    return failure.error
