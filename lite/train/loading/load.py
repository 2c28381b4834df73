"""A load of weights in two steps: the model's own loading code runs, and then the handles take the result."""

import gc
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lite.adapters.loading import EXTRA_STATE, reported_problems, without_engine_hooks
from lite.adapters.nn import incompatible_keys
from lite.adapters.patches import temporarily
from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, plain_name
from lite.integrations.bitsandbytes import take_scales
from lite.integrations.torchao import fit_nf4_weights
from lite.nested import map_leaves
from lite.pieces import Piece, Stored, assemble, is_dense, whole
from lite.runtime.job import Job
from lite.train.loading.layers import LayerBackup, accepting_plain_keys, tensor_slots, with_plain_keys
from lite.train.loading.weights import LocalWeight, ShardedWeight, Stage, Weight
from lite.train.loading.writes import WatchedWrites
from lite.train.lookup import models_in, named_tensors, sharded_tensors

_MOST_NAMED = 3


class Misfit(RuntimeError):
    """The model's `load_state_dict` found keys or shapes that do not fit."""

    def __init__(self, model_name: str, problems: str) -> None:
        super().__init__(model_name, problems)
        self.model_name = model_name
        self.problems = problems

    def __str__(self) -> str:
        return f"The state does not fit {self.model_name}: {self.problems}."


class WeightLoad:
    """Call `run` for each module, then `finish`, then `commit`. Up to the commit, `undo` takes everything back.

    Args:
        job: The job whose ranks hold the weights.
        handles: The set-up models. A module may be one of them, lie inside one, or hold several.
    """

    def __init__(self, job: Job, handles: Iterable[ModelHandle]) -> None:
        self._job = job
        self._handles = list(handles)
        self._reached: list[ModelHandle] = []
        self._writes = WatchedWrites()
        #: By the id of the tensor that the model holds outside the load.
        self._weights: dict[int, Weight] = {}
        self._sharded_names: dict[ShardedWeight, str] = {}
        self._layers: list[LayerBackup] = []
        self._at_commit: list[Callable[[], None]] = []

    def run(self, module: nn.Module, saved: Mapping[str, Any], strict: bool) -> Any:
        """Run the module's `load_state_dict`, with all its hooks, and return its result."""
        self._watch(module)
        state = self._readable(with_plain_keys(saved, module))
        with self._writes:  # it reads what is used
            self._at_commit += take_scales(module, state, plain_name)
            fit_nf4_weights(module, state)
        options = {"strict": strict} if _takes_strict(module) else {}
        with self._stand_ins(module), without_engine_hooks(module), accepting_plain_keys(module), self._writes:
            try:
                result = module.load_state_dict(state, **options)
            except RuntimeError as error:
                problems = reported_problems(error, plain_name)
                if problems is None:
                    raise
                raise Misfit(type(module).__name__, problems) from error
        if not isinstance(result, type(incompatible_keys([], []))):
            return result
        missing = [plain_name(key) for key in result.missing_keys]
        return incompatible_keys(missing, [plain_name(key) for key in result.unexpected_keys])

    def finish(self) -> None:
        """End the time in which the model's code may use the stand-ins and the unread tensors."""
        self._writes.forget_weights()
        storages = {}
        for weight in self._sharded_names:
            storages[weight] = weakref.ref(weight.tensor.untyped_storage())
            weight.drop_stand_in()
        if any(reference() is not None for reference in storages.values()):
            gc.collect()
        kept = {weight: reference() for weight, reference in storages.items() if reference() is not None}
        for weight, storage in kept.items():
            if storage is not None and weight.stage is not Stage.IN_USE:
                weight.fill(storage)
        if kept:
            self._job.say_once(
                f"the model's loading code kept {self._sharded_names[next(iter(kept))]}, or a graph computed from it. "
                "The weight is sharded, so that is a copy and will not follow the training."
            )
        self._writes.read_what_is_kept()

    def undo(self) -> None:
        self._writes.abandon()
        with torch.no_grad():
            for layer in reversed(self._layers):
                layer.restore()
            for weight in self._weights.values():
                weight.undo()

    def commit(self) -> None:
        """Hand the new values to the handles, which do not communicate for that."""
        values = {key: weight.new_value() for key, weight in self._weights.items()}
        values = {key: value for key, value in values.items() if value is not None}
        taken: set[int] = set()
        for handle in self._reached:
            named = [(name, id(tensor)) for name, tensor in named_tensors(handle.module) if id(tensor) in values]
            handle.load_weights(OrderedDict((name, values[key]) for name, key in named))
            taken.update(key for _, key in named)
        for key, weight in self._weights.items():
            if key not in taken and weight.stage is Stage.DEFERRED:  # no set-up model has it
                weight.start_use()
        for action in self._at_commit:
            action()
        for sharded in self._sharded_names:
            if sharded.requires_grad != sharded.original.requires_grad:  # a hook froze or thawed the stand-in
                sharded.original.requires_grad_(sharded.requires_grad)

    def _watch(self, module: nn.Module) -> None:
        handles = [handle for handle in models_in(module, self._handles) if handle not in self._reached]
        self._reached += handles
        for key, sharded in sharded_tensors(module, handles).items():
            weight = ShardedWeight(sharded.tensor, sharded.piece, self._job.device, self._gather)
            self._sharded_names[weight] = sharded.name
            self._add(key, weight)
        self._layers += [LayerBackup(layer) for layer in module.modules()]
        for _, _, tensor in tensor_slots(module):
            if id(tensor) not in self._weights and not (hasattr(tensor, "lite_placeholder") or tensor.is_meta):
                self._add(id(tensor), LocalWeight(tensor))

    def _add(self, key: int, weight: Weight) -> None:
        self._weights[key] = weight
        self._writes.watch(weight)

    def _gather(self, piece: Piece) -> Tensor:
        full: Tensor = assemble("a load hook that reads a sharded weight", piece, self._job.channel)
        return full

    def _readable(self, state: "OrderedDict[str, Any]") -> "OrderedDict[str, Any]":
        """The state with a tensor for each `Stored`. A sharded model's are left unread for now."""
        read: dict[int, Tensor] = {}  # tied weights are stored once
        for key, value in list(state.items()):
            if isinstance(value, Tensor):
                if message := getattr(value, "lite_placeholder", None):
                    raise MisconfigurationException(f"The state's {key} holds no values. {message}")
            elif not isinstance(value, Stored) or key.endswith(EXTRA_STATE):
                state[key] = map_leaves(lambda leaf: whole(leaf) if isinstance(leaf, Stored) else leaf, value)
            else:
                if id(value) not in read:
                    read[id(value)] = self._writes.unread(value) if self._sharded_names else whole(value)
                state[key] = read[id(value)]
        return state

    @contextmanager
    def _stand_ins(self, module: nn.Module) -> Iterator[None]:
        """Put the stand-ins where the sharded weights are. What the model's code puts there becomes their value."""
        slots = []
        for table, name, tensor in tensor_slots(module):
            weight = self._weights.get(id(tensor))
            if isinstance(weight, ShardedWeight):
                slots.append((table, name, weight))
        with temporarily((table, name, weight.tensor) for table, name, weight in slots):
            yield
            found = [table.get(name) for table, name, _ in slots]

        remaining_tables = {id(table) for table, _, _ in tensor_slots(module)}
        stand_ins = {id(weight.tensor) for weight in self._sharded_names}
        for (table, _, weight), occupant in zip(slots, found, strict=True):
            if id(table) not in remaining_tables or not isinstance(occupant, Tensor):
                raise self._refusal(weight, "removes")
            if occupant.shape != weight.piece.shape:
                raise self._refusal(weight, "resizes")
            if occupant is not weight.tensor:
                if id(occupant) in stand_ins:
                    raise self._refusal(weight, "ties")
                self._writes.replace(weight, occupant)
        memories = {weight.tensor.untyped_storage(): weight for weight in self._sharded_names}
        for _, name, tensor in tensor_slots(module):  # such a copy would not follow the training
            if is_dense(tensor) and not is_lazy(tensor) and tensor.untyped_storage() in memories:
                raise self._refusal(memories[tensor.untyped_storage()], f"makes `{name}` an alias of")

    def _refusal(self, weight: ShardedWeight, verb: str) -> MisconfigurationException:
        return MisconfigurationException(
            f"The model's loading code {verb} {self._sharded_names[weight]}, which is sharded already. "
            "Load these weights before `setup`, or use `strategy='ddp'`."
        )


def _takes_strict(module: nn.Module) -> bool:
    arguments = inspect.signature(module.load_state_dict).parameters.values()
    return any(argument.name == "strict" or argument.kind is argument.VAR_KEYWORD for argument in arguments)


def load_state_dict(handle: ModelHandle, state: Mapping[str, Any], strict: bool) -> Any:
    """What the wrapper's `load_state_dict` does. It communicates only if the model is sharded."""
    if not isinstance(state, Mapping):
        raise TypeError(f"`load_state_dict` takes a state dict, but got a {type(state).__name__}.")
    load = WeightLoad(handle.job, [handle])
    channel = handle.job.channel if handle.sharded else Channel()
    try:
        result = channel.together("load_state_dict", lambda: load.run(handle.module, state, strict))
        channel.together("load_state_dict", load.finish)
    except BaseException:
        load.undo()
        raise
    load.commit()
    if not strict and (skipped := left_out(result)):
        handle.job.say_once(f"`load_state_dict(strict=False)` of {type(handle.module).__name__} {skipped}.")
    return result


def left_out(result: Any) -> str:
    """What a load that was not strict left out, by the result of `load_state_dict`. Empty if nothing."""
    parts = []
    if missing := getattr(result, "missing_keys", None):
        parts.append(f"found no value for {_some_of(missing)}")
    if unexpected := getattr(result, "unexpected_keys", None):
        parts.append(f"did not use the saved {_some_of(unexpected)}")
    return " and ".join(parts)


def _some_of(keys: Sequence[str]) -> str:
    named = ", ".join(keys[:_MOST_NAMED])
    return named if len(keys) <= _MOST_NAMED else f"{named} and {len(keys) - _MOST_NAMED} more"
