"""Resuming, and saving at intervals, on a stop signal and at the job's end."""

import importlib
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NoReturn

import torch

from lite.adapters.exits import script_end
from lite.adapters.threads import before_thread_pools_close
from lite.checkpoint.archive import DamagedCheckpoint
from lite.checkpoint.capture import Captured, Filters, generators_as_data, leaves_of
from lite.checkpoint.checkpoints import Checkpoints, SavedInsideStep
from lite.checkpoint.filters import ResumableFilters
from lite.checkpoint.last_step import EpochEnd, LastStep
from lite.checkpoint.lock import FolderLock
from lite.checkpoint.safe_pickles import unsafe_values
from lite.checkpoint.shards import UnfinishedCheckpoint, remove_checkpoint
from lite.checkpoint.stop_signal import StopSignal
from lite.checkpoint.storage import Kind, Location, check_writable, final_name, reading, writing
from lite.errors import MisconfigurationException, check_count, is_success
from lite.train.registry import weakly


def checkpoint_name(steps: int) -> str:
    return f"step-{steps:09}.ckpt"


def steps_of(name: str | None, suffix: str = "") -> int | None:
    """The step count in the name of an autosave. None for any other name."""
    match = re.fullmatch(rf"step-(\d{{9,}})\.ckpt{re.escape(suffix)}", name or "")
    return int(match[1]) if match else None


def saved_steps(folder: Location, suffix: str = "") -> list[int]:
    """The step counts of the autosaves in the folder, oldest first."""
    with reading(folder):
        found = [steps_of(name, suffix) for name in folder.names()]
    return sorted(steps for steps in found if steps is not None)


class AutoSaver:
    """What `autosave` returns. It saves at an interval and on a stop signal, and resumes when it is created.

    Args:
        checkpoints: The job's saves and loads.
        folder: Where the checkpoints lie.
        state: The objects to save and to restore.
        every: The number of steps from one save to the next.
        keep: How many of the newest checkpoints are kept.
        weights_only: Whether pickled objects are refused.
        sharded: Whether each checkpoint is a folder, to which every rank writes its part.
        blocking: Whether `step` waits for the write.
        filters: For some of the state's models, which entries are saved.

    Attributes:
        steps: The calls to `step` so far, those before the resume included.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        folder: str | os.PathLike[str],
        state: dict[str, Any],
        every: int,
        keep: int,
        weights_only: bool,
        sharded: bool = False,
        blocking: bool = True,
        filters: Filters | None = None,
    ) -> None:
        check_count("every", every)
        check_count("keep", keep)
        if not isinstance(state, dict):
            raise MisconfigurationException("`autosave` takes a dict, such as `{'model': model}`.")
        self._checkpoints = checkpoints
        self._training = checkpoints.training
        self._job = checkpoints.job
        self._channel = self._job.loop_channel
        self._folder = Location(folder)
        self._state = state
        self._every = every
        self._keep = keep
        self._suffix = checkpoints.rank_suffix
        self._weights_only = weights_only
        self._sharded = sharded
        self._blocking = blocking
        self._filters: ResumableFilters | None = None
        self._thread = threading.current_thread()
        self.steps = 0
        #: The step count of the checkpoint that a restart would resume from.
        self._saved_steps: int | None = None
        #: The step counts of the checkpoints that a resume has passed over, or that hold NaN.
        self._unusable: set[int] = set()
        #: The weights that hold NaN before any training, and so on purpose.
        self._expected_nan: set[str] = set()
        #: Only rank 0 has one.
        self._lock: FolderLock | None = None
        self._epoch_end: EpochEnd | None = None
        #: False once it is clear that only the next step can be saved.
        self._may_stop_between_batches = True
        self._has_ended = False
        self._failure_at_exit: Exception | None = None

        weight_names = self._check(filters)
        self._signal = StopSignal(self._job)
        self._job.cleanup.push(self._at_end)  # after the signals are taken, so that none cuts the last write short
        if not self._folder.local:
            before_thread_pools_close(weakly(self._end_before_exit))
        try:
            self._resume(weight_names)
        except BaseException:
            self._release()
            raise
        self._last_step = LastStep(state, self._training)
        self._job.ending.watch_pass = self._watch_pass
        self._training.step_listeners.append(self._last_step.note_optimizer_step)
        self._job.cleanup.callback(self._training.step_listeners.remove, self._last_step.note_optimizer_step)

    def step(self) -> None:
        """Call this on every rank at the end of each training step."""
        self.steps += 1
        stop = self._signal.after_step()
        if stop or self.steps % self._every == 0:
            self._save(self._state, self._blocking)
            stop = stop or self._signal.now()  # one that came during the save need not cost another save
        if stop:
            self._stop(stop)
        self._last_step.note_saver_step()
        self._epoch_end = None
        self._may_stop_between_batches = True

    def save(self) -> None:
        """Save now, under the present step count. Every rank calls this."""
        self._save(self._state, self._blocking)

    # Resuming

    def _check(self, filters: Filters | None) -> set[str]:
        """Fail now, rather than at the first save or at the resume. Returns the names of the state's weights."""
        captured = Captured({}, self._training)
        with suppress(AttributeError):  # an object may have no state before its first update
            captured = Captured(self._state, self._training, filters)
        if filters:
            self._filters = ResumableFilters(filters, self._state, self._training)
        self._expected_nan = set(self._checkpoints.names_with_nan(captured)) - captured.unset_weights()
        if self._sharded:  # the first save may come when Python is shutting down, and can import it no more
            importlib.import_module("lite.adapters.checkpoint")

        def check() -> None:
            check_writable(self._folder)
            with writing(self._folder):
                self._folder.make_folder()
            unsafe = unsafe_values(generators_as_data(captured.content))
            if unsafe and self._weights_only:
                raise MisconfigurationException(
                    f"The state holds {unsafe}, which `autosave` could save but not resume. Store dicts, lists, "
                    "numbers, strings and tensors, or pass `weights_only=False` if you trust the folder."
                )
            with writing(self._folder):
                self._lock = FolderLock(self._folder, self._suffix)

        self._channel.on_rank_zero("autosave", check)
        return set(captured.weights)

    def _resume(self, weight_names: set[str]) -> None:
        damage = None
        for steps in reversed(self._channel.on_rank_zero("autosave", self._saved)):
            path = self._path(steps)
            try:
                opened = self._checkpoints.open(path.url, self._weights_only)
                with_nan = opened.names_with_nan(among=weight_names - self._expected_nan)
                if not with_nan:
                    unsaved = () if self._filters is None else self._filters.dropped
                    self._checkpoints.restore(path.url, opened, self._state, resumes=True, unsaved=unsaved)
                    self.steps = self._saved_steps = steps
                    self._job.say_once(f"resumed from {path.shown}.")
                    return
                self._job.say_once(f"{path.shown} holds NaN in `{with_nan[0]}`. Passing over it.")
            except (DamagedCheckpoint, SavedInsideStep) as error:
                damage = error
                self._job.say_once(f"{error} Trying the one before it.")
            except UnfinishedCheckpoint as error:
                self._job.say_once(f"{error} Passing over it.")
            self._unusable.add(steps)
        if damage is not None:  # starting afresh would go on to overwrite what might be repaired
            raise damage

    # Saving

    def _path(self, steps: int) -> Location:
        """As `Checkpoints` takes it, which adds the rank's suffix."""
        return self._folder.child(checkpoint_name(steps))

    def _saved(self) -> list[int]:
        return saved_steps(self._folder, self._suffix)

    def _save(self, state: dict[str, Any], blocking: bool, surroundings: dict[str, Any] | None = None) -> None:
        checkpoints = self._checkpoints
        self._last_step.needs_lookup = True
        self._channel.together("saver.step", self._make_way)
        where = checkpoints.agree_on_path(self._path(self.steps).url)
        filters = None if self._filters is None else self._filters.for_saving(state)
        content, with_nan = checkpoints.collect(state, self._sharded, filters, self._expected_nan, surroundings)
        if not with_nan:
            prune = partial(self._prune, self.steps)
            checkpoints.write(content, where, self._sharded, blocking, self._weights_only, prune)
            self._saved_steps = self.steps
            return
        if self.steps != self._saved_steps:  # it is written for a look at what went wrong, but replaces nothing
            self._unusable.add(self.steps)
            checkpoints.write(content, where, self._sharded, blocking=True, warn=False)
        self._has_ended = True
        restart = "begins afresh, since there is no checkpoint without NaN"
        if self._saved_steps is not None:
            restart = f"resumes from {self._path(self._saved_steps).shown}"
        raise FloatingPointError(
            f"The run has diverged: after step {self.steps}, `{with_nan[0]}` holds NaN. A restart {restart}. Look for "
            "a batch with a loss that is not finite, or lower the learning rate."
        )

    def _make_way(self) -> None:
        self._checkpoints.background.finish()
        if self._lock is None:
            return
        with writing(self._path(self.steps)):
            self._lock.check()
            if self.steps in self._unusable:  # it may have the other form, which a save does not replace
                self._remove(self.steps)
                self._unusable.remove(self.steps)

    def _prune(self, newest: int) -> None:
        """Remove all before the last `keep` good checkpoints, and what killed saves have left."""
        saved = self._saved()
        good = [steps for steps in saved if steps <= newest and steps not in self._unusable]
        oldest_kept = min(good[-self._keep :], default=0)
        for steps in saved:
            if steps < oldest_kept:
                self._remove(steps)
        for name in self._folder.names():
            if steps_of(final_name(name), self._suffix) is not None:
                self._folder.child(name).remove()

    def _remove(self, steps: int) -> None:
        remove_checkpoint(self._folder.child(checkpoint_name(steps) + self._suffix))

    # Saving a step some time after it

    def _watch_pass(self, loader: Any, batches: Any, on_all_ranks: bool) -> Iterator[Any]:
        """Hand out a pass's batches, and act on a stop signal between them unless the pass trains."""
        loops = self._training.accumulation.loops
        steps, updates = self.steps, loops.updates
        is_saved = any(leaf is loader for leaf in leaves_of(self._state))
        modules = self._last_step.modules()
        # Lite may not see the backward passes of a loop that accumulates by itself.
        may_train = is_saved and torch.is_grad_enabled() and any(module.training for module in modules)

        def evaluates() -> bool:
            return not may_train and (self.steps, loops.updates) == (steps, updates)

        with closing(batches):
            began = time.monotonic()
            seconds = 0.0
            for batch in batches:
                yield batch
                if evaluates():
                    seconds = time.monotonic() - began
                    self._between_batches(seconds, is_end_for_all=False)
                    began = time.monotonic()
        if evaluates():
            self._between_batches(seconds, on_all_ranks)
        elif is_saved and self.steps not in (steps, self._saved_steps):
            self._remember_epoch_end()

    def _remember_epoch_end(self) -> None:
        if self._epoch_end or self._last_step.has_trained_since or threading.current_thread() is not self._thread:
            return
        try:
            self._epoch_end = EpochEnd(self._state, self._checkpoints.surroundings(), self._training)
        except Exception:  # a save will say what is wrong with the state
            self._may_stop_between_batches = False

    def _between_batches(self, batch_seconds: float, is_end_for_all: bool) -> None:
        is_own_thread = threading.current_thread() is self._thread
        if self._last_step.is_inside_step or not (is_own_thread and self._may_stop_between_batches):
            return
        if stop := self._signal.between_batches(self.steps, batch_seconds, is_end_for_all):
            if self._save_whole_step():
                self._stop(stop)
            self._may_stop_between_batches = False

    @torch.inference_mode(False)
    def _save_whole_step(self) -> bool:
        """False if no exact checkpoint can be made now, as while the script evaluates a moving average."""
        last_step = self._last_step
        epoch_end = None
        if last_step.is_next_step_trained:
            if not self._on_all_ranks(last_step.has_its_weights() and last_step.awaits_only_saver_step()):
                return False
            self.steps += 1
        elif self.steps == self._saved_steps:
            return True
        else:
            epoch_end = self._epoch_end
            if not self._on_all_ranks(last_step.has_its_weights() and (epoch_end is None or epoch_end.is_intact())):
                return False
        if epoch_end is None:
            self._save(self._state, blocking=True)
        else:
            epoch_end.rewind_optimizers()
            self._save(epoch_end.state, blocking=True, surroundings=epoch_end.surroundings)
        return True

    def _on_all_ranks(self, condition: bool) -> bool:
        return all(self._channel.meet("autosave", condition))

    def _stop(self, number: int) -> NoReturn:
        self._channel.together("saver.step", self._checkpoints.background.finish)
        saved = "nothing" if self._saved_steps is None else self._path(self._saved_steps).shown
        self._job.say_once(f"saved {saved} on {signal.Signals(number).name}, and stopping.")
        self._job.ending.stop_on(number)
        raise SystemExit(128 + number)

    def _save_last_step(self) -> None:
        if self._has_ended or self._job.ending.stop_signal:
            return
        self._has_ended = True
        # The loop may have been left between `optimizer.step()` and `saver.step()`.
        steps = self.steps + 1 if self._on_all_ranks(self._last_step.is_next_step_trained) else self.steps
        if steps in (0, self._saved_steps):
            return
        if self._channel.on_rank_zero("autosave", reading(self._folder)(self._folder.kind)) is Kind.NOTHING:
            return  # it was removed, as a temporary folder is
        if not self._on_all_ranks(self._last_step.has_its_weights()):
            self._job.say_once(
                f"the model has changed since its last step, so step {steps} is not saved. "
                "To keep it, call `saver.save()` before the change."
            )
            return
        self.steps = steps
        try:
            self._save(self._state, blocking=True)
        except MisconfigurationException as refusal:
            if not self._last_step.has_trained_since:
                raise
            self._job.say_once(f"the script ended inside a step, so step {self.steps} is not saved. {refusal}")

    def _at_end(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        try:
            self._checkpoints.background.at_end(kind, error, trace)
            if self._failure_at_exit is not None:
                raise self._failure_at_exit
            if is_success(error) and not self._job.ending.stop_signal:
                self._save_last_step()
                if stop := self._signal.now():
                    self._stop(stop)
        finally:
            self._release()

    def _release(self) -> None:
        self._has_ended = True
        self._job.ending.watch_pass = None
        if self._lock is not None:
            self._lock.release()

    def _end_before_exit(self) -> None:
        """A script without a launched function cleans up at its exit, when a store can no longer be reached."""
        try:
            self._checkpoints.background.wait()
            if script_end().error is None:
                self._save_last_step()
        except Exception as error:  # here it would leave the exit code at 0
            self._failure_at_exit = error
        self._release()
