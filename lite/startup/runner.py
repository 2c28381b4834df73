"""What happens on each rank around the user's code."""

import linecache
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from lite.adapters.data import capturing_arguments
from lite.adapters.exits import failed_exit, watch_exit_calls
from lite.collectives.packing import dumps
from lite.collectives.watchdog import FINISHED
from lite.errors import CollectiveError, MisconfigurationRuntimeError
from lite.loggers.reporter import Reporter
from lite.nested import walk
from lite.runtime.launch import ForkLauncher, Launcher, SpawnLauncher
from lite.runtime.launch.agent import started_by_lite_run
from lite.startup.hydra import share_output_folder
from lite.train.replica_check import Moment
from lite.train.training import Training
from lite.wrappers import is_wrapped

watch_exit_calls()


class Runner:
    """Starts the ranks through the launcher, and opens and closes the job around the script's code on each."""

    def __init__(self, training: Training, launcher: Launcher, reporter: Reporter) -> None:
        self.job = training.job
        self.strategy = training.strategy
        self.launcher = launcher
        self._training = training
        self._reporter = reporter
        self.running = False
        self._closes_at_exit = False
        #: Whether `lite run` stands in for the launch, unless the script turns out to call it.
        self._awaits_first_use = False

    def run(self, function: Callable[[], Any]) -> Any:
        """Run `function` on every rank, and return rank 0's result."""
        if self.running:
            return function()
        self._awaits_first_use = False
        if isinstance(self.launcher, (ForkLauncher, SpawnLauncher)):
            self._reporter.before_launch()
        return self.launcher.run(partial(self._on_rank, function))

    def run_to_the_end_of_the_script(self, owner: object) -> None:
        """What `launch()` does without a function. `owner` is the LightningLite."""
        if self.running:
            return
        self.launcher.join()
        _capture_arguments_while_alive(owner)
        self._enter_until_exit()

    def join_under_lite_run(self, owner: object) -> None:
        """Under `lite run` a script needs no launch. Its ranks connect at once, as it may use torch.distributed."""
        ranks_exist = self.job.cluster.world_size > 1 and self.job.cluster.started_by is not None
        has_group_alone = self.job.cluster.world_size == 1 and self.strategy.needs_group
        if not ((ranks_exist or has_group_alone) and started_by_lite_run()) or _script_starts_group_later():
            return
        self.launcher.join()
        self._share_folders()
        _capture_arguments_while_alive(owner)
        self._awaits_first_use = True

    def _enter_until_exit(self) -> None:
        self._awaits_first_use = False
        stack = ExitStack()
        # Only the logs hear of an exit code. A rank that exits still takes part in the job's last meetings.
        stack.enter_context(self._running(hidden_failure=failed_exit))

        def leave(error: BaseException | None) -> None:
            stack.__exit__(None if error is None else type(error), error, None)

        self.launcher.at_exit(leave)

    def require_launch(self, action: str) -> None:
        """Refuse `action` before the ranks exist. A job of one process needs no launch, and starts here."""
        if self._awaits_first_use:
            self._enter_until_exit()
        if self.job.cluster.world_size > 1 and not self.job.launched:
            raise MisconfigurationRuntimeError(
                f"`{action}` was called before the job's {self.job.cluster.world_size} processes were launched. Call "
                "`.launch()` first, or move the call into `run()` or into the function that you pass to `launch`."
            )
        if not self.running and (self.strategy.needs_group or self.job.device.type == "cuda"):
            self.launcher.join()

    def clean_up_at_the_end(self) -> None:
        """Make sure that the job's cleanup runs, also in a script of one process that never launches."""
        if not (self.running or self._closes_at_exit):
            self._closes_at_exit = True
            self.launcher.at_exit(self._close)

    def _close(self, error: BaseException | None) -> None:
        error = error or failed_exit()
        try:  # `autosave` saves the last step only if the script has ended well
            self.job.cleanup.__exit__(None if error is None else type(error), error, None)
        finally:
            self._reporter.finalize(error)

    @contextmanager
    def _running(self, hidden_failure: Callable[[], BaseException | None] = lambda: None) -> Iterator[None]:
        job = self.job
        replicas = self._training.replicas
        job.ending.begin_run()
        job.patches.renew()
        self.running = True
        try:
            self._check_same_settings()
            self._share_folders()
            with self.strategy.running(), self._reporter.finalizing(hidden_failure), job.cleanup:
                yield
                report = replicas.report(replicas.steps) if replicas.enabled else None  # while the engines still run
            if report is not None:
                replicas.compare(report, Moment.END, FINISHED)
        finally:
            self.running = False
            job.patches.release()

    def _share_folders(self) -> None:
        share_output_folder(self.job)
        self._reporter.share_folders()

    def _check_same_settings(self) -> None:
        channel = self.job.channel
        settings = f"{type(self.strategy).__name__}, precision {self.job.precision.precision}"
        if not self.job.check_replicas:
            settings += ", check_replicas=False"
        if self.job.reproducible:
            settings += ", reproducible=True"
        rows = channel.meet("launch", settings)
        if len(set(rows)) > 1:
            raise CollectiveError(f"The ranks were started with different settings:{channel.table(rows)}")

    def _on_rank(self, function: Callable[[], Any], share_result: bool) -> Any:
        with capturing_arguments(), self._running():
            result = function()
        channel = self.job.channel
        sends = share_result and channel.size > 1 and channel.rank == 0
        pickled = channel.broadcast(FINISHED, _pickled_result(result) if sends else None)
        return result if pickled is None or channel.rank == 0 else pickle.loads(pickled)


def _capture_arguments_while_alive(owner: object) -> None:
    """A script of one process may go through many Lite objects; each takes its capture along when it goes."""
    capture = ExitStack()
    capture.enter_context(capturing_arguments())
    weakref.finalize(owner, capture.close)


def _script_starts_group_later() -> bool:
    """torch refuses a second default group, so a script that makes its own has to call `launch` after that."""
    source = "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))
    return "init_process_group(" in source and not dist.is_initialized()


def _pickled_result(result: Any) -> bytes | None:
    """None where each rank has to keep its own result."""
    # Wrappers are each rank's own part in the job, and a copy of rank 0's could not take that part.
    if any(is_wrapped(leaf) for _, leaf in walk(result)):
        return None
    try:
        return dumps(result)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None
