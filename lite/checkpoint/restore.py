"""From a checkpoint's content back into live objects. If anything does not fit, on any rank, nothing changes."""

import copy
import inspect
import operator
from collections.abc import Collection, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Adam, Adamax, AdamW, Optimizer, RAdam
from torch.optim.lr_scheduler import LRScheduler

from lite.checkpoint.archive import DamagedCheckpoint
from lite.checkpoint.capture import Path, dotted, handle_of, is_live, leaves_of
from lite.checkpoint.values import ValueRestore, is_frozen
from lite.errors import (
    CollectiveError,
    MisconfigurationException,
    MisconfigurationKeyError,
    MisconfigurationRuntimeError,
)
from lite.handles import ModelHandle, OptimizerHandle
from lite.integrations.torchao import quantize_state
from lite.nested import children, rebuilt, show_path
from lite.pieces import whole
from lite.train.loading import Misfit, WeightLoad, left_out
from lite.train.training import Training
from lite.wrappers import LiteDataLoader

_MOST_KEYS_SHOWN = 12
#: These have the same settings, so only their state tells Adamax from the others.
_SECOND_MOMENT = {Adam: "exp_avg_sq", AdamW: "exp_avg_sq", RAdam: "exp_avg_sq", Adamax: "exp_inf"}
#: What torch's optimizers keep in the shape of the parameter.
_PER_ELEMENT = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class Source(NamedTuple):
    """A checkpoint as one rank reads it."""

    #: The path, as the script gave it.
    shown: str
    #: With this rank's own values in the place of rank 0's.
    content: Any
    #: This rank's own parts, as in `Captured`. They are empty if the process count has changed.
    objects: dict[str, Any]
    values: dict[str, Any]
    #: Whether a handle may take what only the saving strategy knew.
    same_strategy: bool


class _Planned(NamedTuple):
    """An object or a handle, and what it will load."""

    path: Path
    target: Any
    saved: Any
    private: Any = None


class Restore:
    """One load into `state`.

    Args:
        training: The job's models and optimizers.
        state: The script's objects.
        source: The checkpoint.
        strict: Whether an absent or unused key is an error.
        unsaved: The dotted paths of the models' entries that may be absent nevertheless, since a filter drops them.
    """

    def __init__(
        self, training: Training, state: Any, source: Source, strict: bool, unsaved: Collection[str] = ()
    ) -> None:
        self._unsaved = unsaved
        self._training = training
        self._state = state
        self._source = source
        self._strict = strict
        self._objects: list[_Planned] = []
        self._models: list[_Planned] = []
        self._optimizers: list[_Planned] = []
        modules = [leaf for leaf in leaves_of(state) if isinstance(leaf, nn.Module)]
        self._values = ValueRestore(modules, self._plan_object)
        self._weights = WeightLoad(training.job, training.models)
        #: The objects that have been loaded, each with its state from before.
        self._backups: list[tuple[Any, Any]] = []
        self._left_out: list[str] = []

    def run(self) -> Any:
        """Called on all ranks together. Returns what the checkpoint holds beyond the state."""
        channel = self._training.job.loop_channel
        content = self._source.content
        rest = channel.together("load", lambda: whole(self._plan(self._state, content, ()), keep_ties=True))
        try:
            channel.together("load", self._try_loading)
            channel.together("load", self._weights.finish)
        except BaseException:
            self._undo()
            raise
        try:
            self._commit()
        except (DamagedCheckpoint, OSError) as error:  # nobody may take this for a load that changed nothing
            raise OSError(
                f"{self._source.shown} was verified, but reading it again failed, so the state is partly loaded. "
                f"Load it again. The cause: {error}"
            ) from error
        self._report()
        return rest

    # Check what can be checked beforehand

    def _plan(self, state: Any, saved: Any, path: Path) -> Any:
        """Match `saved` with `state`, and return what is left over."""
        if is_live(state):
            self._plan_object(state, saved, path)
            return {}
        wanted = children(state)
        given = children(saved)
        if wanted is None:
            raise MisconfigurationException(f"`load` restores a dict of objects, but got {type(state).__name__}.")
        if given is None:
            raise self._misfit(path, f"it holds a {type(saved).__name__} where a {type(state).__name__} is needed")
        rest = dict(given)
        for key, value in wanted:
            if key not in rest and show_path((*path, key)) in self._source.values:  # a key that rank 0 lacks
                rest[key] = self._source.values[show_path((*path, key))]
            if key not in rest and self._strict:
                found = list(dict(given))[:_MOST_KEYS_SHOWN]
                problem = f"it has no key {key!r}, only {found}. `strict=False` skips absent keys"
                raise self._misfit(path, problem, MisconfigurationKeyError)
            if key not in rest:
                self._left_out.append(f"found no value for state{show_path((*path, key))}")
            elif not any(map(is_live, leaves_of(value))):
                self._plan_value(state, value, whole(rest.pop(key)), (*path, key))
            elif left_over := self._plan(value, rest.pop(key), (*path, key)):
                rest[key] = left_over
        return rest

    def _plan_object(self, target: Any, saved: Any, path: Path) -> None:
        handle = handle_of(target, self._training)
        private = self._source.objects.get(show_path(path)) or {}
        if handle is None:
            if isinstance(target, LRScheduler) and (problem := _scheduler_problem(target, saved)):
                raise self._misfit(path, problem)
            if not hasattr(target, "load_state_dict"):
                raise self._misfit(path, f"{type(target).__name__} has no `load_state_dict`")
            has_own_place = private and isinstance(target, LiteDataLoader)
            self._objects.append(_Planned(path, target, whole(private if has_own_place else saved)))
            return

        if not isinstance(saved, Mapping):
            raise self._misfit(path, f"it holds a {type(saved).__name__}, not a state dict")
        private = whole(private) if self._source.same_strategy else {}
        if isinstance(handle, ModelHandle):
            self._models.append(_Planned(path, handle, saved, private))
            return
        if problem := _optimizer_problem(handle, saved):
            raise self._misfit(path, problem)
        handle.check_state(dict(saved))
        self._optimizers.append(_Planned(path, handle, dict(saved), private))

    def _plan_value(self, holder: Any, current: Any, saved: Any, path: Path) -> None:
        value = self._values.plan(current, saved, path)
        if value is current:
            return
        if isinstance(holder, tuple) or is_frozen(holder):
            kind = "tuple" if isinstance(holder, tuple) else "frozen dataclass"
            raise self._misfit(path[:-1], f"a plain value in a {kind} cannot be restored in place. Use a list")
        assign = operator.setitem if isinstance(holder, (MutableMapping, MutableSequence)) else setattr
        self._values.later(assign, holder, path[-1], value)

    # Run the objects' own loading code, which alone can tell whether the rest fits

    def _try_loading(self) -> None:
        for planned in (*self._objects, *self._models):
            try:
                self._try_one(planned)
            except (CollectiveError, DamagedCheckpoint, OSError):
                raise
            except Misfit as error:
                raise self._misfit(planned.path, error.problems) from error
            except Exception as error:
                raise self._misfit(planned.path, f"{type(error).__name__}: {error}") from error

    def _try_one(self, planned: _Planned) -> None:
        target = planned.target
        if not isinstance(target, ModelHandle):
            self._backups.append((target, copy.deepcopy(target.state_dict())))
            target.load_state_dict(planned.saved)
            return
        result = self._weights.run(target.module, planned.saved, self._strict and not self._unsaved)
        if self._unsaved and result is not None:
            missing = [key for key in result.missing_keys if dotted((*planned.path, key)) not in self._unsaved]
            if problem := left_out(result._replace(missing_keys=missing)):
                raise Misfit(type(target.module).__name__, f"the load {problem}")
        skipped = left_out(result)
        if skipped and not self._strict:
            self._left_out.append(f"{skipped} in state{show_path(planned.path)}" if planned.path else skipped)

    def _undo(self) -> None:
        self._weights.undo()
        for target, before in reversed(self._backups):
            target.load_state_dict(before)

    # Everything fits on every rank

    def _commit(self) -> None:
        """The weights come first: an engine's optimizer derives its own copy from them."""
        self._weights.commit()
        for planned in self._models:
            planned.target.load_private_state(planned.private)
        for planned in self._optimizers:
            handle: OptimizerHandle = planned.target
            handle.load_state(planned.saved)
            if not handle.sharded:
                quantize_state(handle.optimizer)
            handle.load_private_state(planned.private)
        self._values.commit()

    def _report(self) -> None:
        job = self._training.job
        if self._left_out:
            job.say_once(f"with `strict=False`, the load {'; '.join(self._left_out)}.")
        if left_behind := self._values.left_behind():
            names = ", ".join(f"state{show_path(path)}" for path in left_behind[:_MOST_KEYS_SHOWN])
            job.say_once(
                f"{names} could not be restored in place, because of the type or shape. The state now holds the "
                "saved value, but any other name for the object still has the old one."
            )

    def _misfit(
        self, path: Path, problem: str, kind: type[MisconfigurationException] = MisconfigurationRuntimeError
    ) -> MisconfigurationException:
        """The kinds are those that torch and Fabric raise."""
        return kind(
            f"{self._source.shown} does not fit state{show_path(path)}: {problem.rstrip('.')}. Nothing was loaded."
        )


def with_own_values(content: Any, values: dict[str, Any], path: Path = ()) -> Any:
    """The content with this rank's own values in the place of rank 0's."""
    shown = show_path(path)
    if shown in values:
        return values[shown]
    pairs = children(content)
    if pairs is None or not any(own_path.startswith(shown) for own_path in values):
        return content
    return rebuilt(content, [(key, with_own_values(value, values, (*path, key))) for key, value in pairs])


# Whether a saved state belongs to an optimizer or a scheduler. torch's own loading takes almost anything.


def _scheduler_problem(scheduler: LRScheduler, saved: Any) -> str | None:
    """One of torch's schedulers has the same settings in every state of its kind."""
    if not (_is_from_torch(scheduler) and isinstance(saved, Mapping)):
        return None
    settings = inspect.signature(type(scheduler)).parameters.keys() & scheduler.state_dict().keys()
    absent = sorted(settings - saved.keys())
    if absent:
        return f"it is from another kind of scheduler than {type(scheduler).__name__}, without {absent}"
    return None


def _optimizer_problem(handle: OptimizerHandle, saved: Mapping[str, Any]) -> str | None:
    if not {"state", "param_groups"} <= saved.keys():
        return "it is not an optimizer's state"
    optimizer = handle.optimizer
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        return f"its parameter groups have sizes {saved_sizes}, and the optimizer's have {sizes}"
    if absent := _absent_names(optimizer, saved):
        return f"it is from another kind of optimizer than {type(optimizer).__name__}, without {absent}"
    return _shape_problem(handle, saved) if _is_from_torch(optimizer) else None


def _absent_names(optimizer: Optimizer, saved: Mapping[str, Any]) -> list[str]:
    # Flags come and go with torch's versions, but another kind of optimizer has other numbers.
    defaults = getattr(optimizer, "defaults", {})  # a wrapper such as `PostLocalSGDOptimizer` has none
    numbers = {name for name, value in defaults.items() if type(value) in (int, float, tuple)}
    absent = sorted(numbers - saved["param_groups"][0].keys())
    moment = _SECOND_MOMENT.get(type(optimizer))
    if moment and any(state and moment not in state for state in saved["state"].values()):
        absent.append(moment)
    return absent


def _shape_problem(handle: OptimizerHandle, saved: Mapping[str, Any]) -> str | None:
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, shape in zip(indices, handle.shapes(), strict=True):
        state = saved["state"].get(index, {})
        for name in _PER_ELEMENT:
            found = getattr(state.get(name), "shape", shape)
            if found != shape:
                return f"{name} of parameter {index} has shape {tuple(found)} where {tuple(shape)} is needed"
    return None


def _is_from_torch(value: Any) -> bool:
    return type(value).__module__.startswith("torch.")
