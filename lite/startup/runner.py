"""What happens on each rank around the user's code."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from lite.adapters.data import capturing_arguments
from lite.adapters.distributed import before_groups_are_destroyed, keeping_default_group
from lite.adapters.environment import PROFILE_FOLDER
from lite.adapters.exits import Outcome, ScriptEnd
from lite.collectives.packing import dumps
from lite.collectives.watchdog import FINISHED
from lite.errors import CollectiveError, MisconfigurationRuntimeError, is_success
from lite.integrations import hydra
from lite.loggers.reporter import Reporter
from lite.loggers.start_line import StartLine
from lite.nested import walk
from lite.profiling.profile import Profile
from lite.runtime.launch import ForkLauncher, Launcher, SpawnLauncher
from lite.runtime.launch.agent import report_unsaved_stops, started_by_lite_run
from lite.runtime.launch.connection import Connection
from lite.runtime.processes import STOP_SIGNALS
from lite.runtime.stops import UnsavedStopHandler
from lite.train.replica_check import Moment
from lite.train.training import Training
from lite.wrappers import is_wrapped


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
        self._is_watching = False

    def run(self, function: Callable[[], Any]) -> Any:
        """Run `function` on every rank, and return rank 0's result."""
        if self.running:
            return function()
        self._awaits_first_use = False
        if isinstance(self.launcher, (ForkLauncher, SpawnLauncher)):
            self._reporter.before_launch()
        report_unsaved_stops(self.job)
        try:
            result = self.launcher.run(partial(self._on_rank, function))
        finally:
            self.job.patches.release()
        if Connection.current is None:  # otherwise this process is a rank until the script ends
            UnsavedStopHandler.uninstall(STOP_SIGNALS)
        return result

    def run_to_the_end_of_the_script(self) -> None:
        """What `launch()` does without a function."""
        if not self.running:
            self.launcher.join()
            self._enter_until_exit()

    def join_under_lite_run(self) -> None:
        """Under `lite run` a script needs no launch. Its ranks connect at once, as it may use torch.distributed."""
        ranks_exist = self.job.cluster.world_size > 1 and self.job.cluster.started_by is not None
        has_group_alone = self.job.cluster.world_size == 1 and self.strategy.needs_group
        if not ((ranks_exist or has_group_alone) and started_by_lite_run()):
            return
        self.launcher.join()
        self._share_folders()
        for patch in (capturing_arguments, keeping_default_group):
            self.job.patches.hold(patch)
        self._awaits_first_use = True

    def _enter_until_exit(self) -> None:
        self._awaits_first_use = False
        run = ExitStack()
        run.enter_context(self._running())
        self.launcher.at_exit(partial(self._close_at_exit, run))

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

    def watch_training(self) -> None:
        """From the first `setup` on, a run says what it is doing."""
        if self._is_watching:
            return
        self._is_watching = True
        StartLine(self._training)
        if PROFILE_FOLDER in os.environ:
            self.clean_up_at_the_end()
            Profile(self._training, Path(os.environ[PROFILE_FOLDER]))

    def clean_up_at_the_end(self) -> None:
        """Make sure that the job's cleanup runs, also in a script of one process that never launches."""
        if not (self.running or self._closes_at_exit):
            self._closes_at_exit = True
            self.launcher.at_exit(partial(self._close_at_exit, self.job.cleanup))

    def _close_at_exit(self, stack: ExitStack, end: ScriptEnd) -> None:
        with self._finalizing_on_failure():
            stack.__exit__(None if end.error is None else type(end.error), end.error, None)
        if self._connection is None or end.outcome is Outcome.FAILED:  # otherwise the other ranks have a say
            self._finalize(end.outcome)

    @contextmanager
    def _running(self) -> Iterator[None]:
        job = self.job
        replicas = self._training.replicas
        job.ending.begin_run()
        job.patches.renew()
        job.patches.hold(capturing_arguments)
        self._reporter.hand_out()  # the script may call the loggers through references of its own
        self.running = True
        try:
            with self._finalizing_on_failure():
                self._check_same_settings()
                self._share_folders()
                with self.strategy.running(), job.cleanup:
                    with self._ending_together():
                        yield
                    report = replicas.report(replicas.steps) if replicas.enabled else None  # while the engines run
                if report is not None:
                    replicas.compare(report, Moment.END, FINISHED)
        finally:
            self.running = False

    @contextmanager
    def _ending_together(self) -> Iterator[None]:
        """The ranks meet before the job's cleanup, so that it is told of no error only if none of them has failed."""
        connection = self._connection
        if connection is None or not self.job.in_step:
            yield
            return
        meet_once = cache(connection.meet_at_end)

        def clean_up_now() -> None:
            """The script is destroying the groups, perhaps in a `finally`, and a last save needs them."""
            error = sys.exception()
            if is_success(error):
                meet_once()
            self.job.cleanup.__exit__(None if error is None else type(error), error, None)

        with before_groups_are_destroyed(clean_up_now):
            yield
        meet_once()

    @property
    def _connection(self) -> Connection | None:
        """That to the job's other ranks, if it has any."""
        return Connection.current if self.job.cluster.world_size > 1 and self.job.launched else None

    @contextmanager
    def _finalizing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit):
            self._finalize(Outcome.FAILED)
            raise

    def _finalize(self, outcome: Outcome) -> None:
        self._reporter.finalize(outcome.name.lower())

    def _share_folders(self) -> None:
        hydra.share_output_folder(self.job.channel)
        self._reporter.share_folders()
        if self._connection is not None and self._reporter.loggers:
            self._connection.end_listeners.append(self._finalize)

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
        result = None
        clean_exit = None
        with self._running():
            try:
                result = function()
            except SystemExit as stop:
                if stop.code:
                    raise
                clean_exit = stop  # this rank ends the job with the others, as if it had returned
        if self._connection is not None:
            is_first = self.job.cluster.global_rank == 0
            with self._finalizing_on_failure():
                pickled, *_ = self._connection.meet_at_end(
                    _pickled_result(result) if share_result and is_first else None
                )
            if pickled is not None and not is_first:
                result = pickle.loads(pickled)
        self._finalize(Outcome.SUCCESS)
        if clean_exit is not None:
            raise clean_exit
        return result


def _pickled_result(result: Any) -> bytes | None:
    """None where each rank has to keep its own result."""
    # Wrappers are each rank's own part in the job, and a copy of rank 0's could not take that part.
    if any(is_wrapped(leaf) for _, leaf in walk(result)):
        return None
    try:
        return dumps(result)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None
