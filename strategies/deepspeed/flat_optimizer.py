"""The copy of the script's optimizer that steps the flat master weights."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lite.adapters.optim import is_hook_table, step_without_hooks
from lite.errors import MisconfigurationException
from lite.handles import group_settings
from lite.pieces import Piece, Stored, take, whole

from . import adapter
from .model import optimizer_parameters
from .shards import Shard

#: Each copy of an optimizer has its own. `step` may be a scheduler's wrapper, which would step the original.
_NOT_SHARED = ("param_groups", "state", "step", "zero_grad")
#: State that torch's optimizers keep once per tensor. Its shape does not tell, where a parameter is a scalar too.
_PER_TENSOR = ("step", "mu_product", "eta", "mu")


class FlatOptimizer:
    """The engine rewrites the groups of the optimizer that it gets, so it gets a copy.

    The script's own keeps its parameters, and its settings, which schedulers change. They go to the copy before it
    works, and back afterwards, since some optimizers count their steps there.
    """

    def __init__(self, original: Optimizer) -> None:
        self.original = original
        self.state: dict[Tensor, Any] = defaultdict(dict)
        #: Each of the copy's groups with the position of the original's. The engine takes no empty ones.
        self._groups: list[tuple[dict[str, Any], int]] = []
        for position, group in enumerate(original.param_groups):
            trained = [parameter for parameter in group["params"] if parameter.requires_grad and parameter.numel()]
            if trained:
                self._groups.append((group_settings(group) | {"params": trained}, position))
        self.optimizer = self.new_copy([group for group, _ in self._groups], step=self._step_one_master)
        #: Each shard as the optimizer's state is laid out, by its parameter.
        self.shards: dict[Tensor, Shard] = {}
        #: If each parameter is stepped by itself: the engine's shards in each flat master.
        self._shards_in: dict[Tensor, list[Shard]] = defaultdict(list)
        self._skipped: Collection[str] = ()
        self._settings_after: dict[int, dict[str, Any]] = {}

    def new_copy(self, groups: list[dict[str, Any]], **methods: Callable[..., Any]) -> Optimizer:
        """An optimizer with the flat state, and no hooks. The constructor may not take its own defaults back."""
        optimizer = object.__new__(type(self.original))
        hooks: dict[str, Any] = {name: OrderedDict() for name in vars(self.original) if is_hook_table(name)}
        vars(optimizer).update(hooks, param_groups=groups, state=self.state, **methods)
        copy_attributes(self.original, optimizer)
        return optimizer

    def lay_out(self, shards: Sequence[Shard], separately: bool) -> None:
        """With `separately`, each parameter has a state of its own, so that a step can leave it out."""
        for shard in shards:
            self.shards[shard.parameter] = shard.on_its_own() if separately else shard
            if separately:
                self._shards_in[shard.master].append(shard)

    # A step

    def step(self, engine_step: Callable[[], None], skipped: Collection[str]) -> None:
        """Let the engine step, without the parameters that have these names."""
        self._skipped = skipped
        engine_step()
        copy_attributes(self.optimizer, self.original)
        for position, settings in self._settings_after.items():
            self.original.param_groups[position].update(settings)

    def _step_one_master(self, **kwargs: Any) -> None:
        """The engine calls this once for each flat master. Each must start from the same counters."""
        optimizer = self.optimizer
        groups = optimizer.param_groups
        active = next(group for group in groups if group["params"])
        position = next(position for group, position in self._groups if group is active)
        (master,) = active["params"]
        tensors = list(self._parts_to_step(master)) if self._shards_in else [master]
        group = group_settings(self.original.param_groups[position]) | {"params": tensors}
        copy_attributes(self.original, optimizer)
        optimizer.param_groups = [group]
        try:
            with adapter.without_raw_access():
                step_without_hooks(type(optimizer))(optimizer, **kwargs)
        finally:
            optimizer.param_groups = groups
        self._settings_after[position] = group_settings(group)
        for part in tensors if self._shards_in else ():
            part.grad = None

    def _parts_to_step(self, master: Any) -> Iterator[Tensor]:
        for shard in self._shards_in[master]:
            if shard.name not in self._skipped:
                part = self.shards[shard.parameter].master
                part.grad = shard.of(master.grad)
                yield part

    # From the flat state to a plain optimizer's `state_dict`, and back

    def indexed_shards(self) -> list[tuple[int, Shard]]:
        """Each shard with its parameter's index in a `state_dict`."""
        parameters = enumerate(optimizer_parameters(self.original))
        return [(index, self.shards[parameter]) for index, parameter in parameters if parameter in self.shards]

    def describe(self) -> dict[str, Any]:
        """A plain optimizer's `state_dict`, with a `Piece` for each tensor that is spread out."""
        state = {
            index: {name: _described(shard, value) for name, value in self.state[shard.master].items()}
            for index, shard in self.indexed_shards()
            if self.state.get(shard.master)
        }
        indices = iter(range(len(optimizer_parameters(self.original))))
        groups = [group | {"params": [next(indices) for _ in group["params"]]} for group in self.original.param_groups]
        return {"state": state, "param_groups": groups}

    def match(self, state: dict[str, Any]) -> list[tuple[Shard, dict[str, Any], dict[str, Any]]]:
        """Each shard with its entries and its group in a loaded state. Raises if that does not fit."""
        saved_groups = whole(state["param_groups"])
        if group_sizes(self.original.param_groups) != group_sizes(saved_groups):
            raise ValueError("The loaded state's parameter groups differ in size from the optimizer's.")
        keys = [(key, group) for group in saved_groups for key in group["params"]]
        matches = []
        first_history: dict[Tensor, Any] = {}
        for index, shard in self.indexed_shards():
            key, group = keys[index]
            entries = state["state"].get(key, {})
            history = set(entries), float(whole(entries.get("step", 0)))
            if first_history.setdefault(shard.master, history) != history:
                raise MisconfigurationException(
                    f"DeepSpeed keeps one step count per parameter group, but in the loaded state {shard.name} took "
                    "another number of steps than its group. Load the model alone, pass "
                    "`ignore_unused_parameters=True` to `DeepSpeedStrategy`, or use `strategy='ddp'`."
                )
            matches.append((shard, entries, group))
        return matches

    def load(self, state: dict[str, Any]) -> None:
        matches = self.match(state)
        self.state.clear()
        for shard, entries, group in matches:
            for name, value in entries.items():
                _load_entry(self.state[shard.master], name, value, shard, group)
        copy_settings(whole(state["param_groups"]), self.original.param_groups)


def _described(shard: Shard, value: Any) -> Any:
    if isinstance(value, Tensor) and value.shape == shard.master.shape:
        return Piece(shard.of(value), adapter.full_shape(shard.parameter), shard.start)
    return whole(value)  # a copy, since a plain optimizer counts each parameter's steps in place


def _load_entry(own: dict[str, Any], name: str, value: Any, shard: Shard, group: dict[str, Any]) -> None:
    is_tensor = isinstance(value, (Tensor, Stored))
    if is_tensor and name not in _PER_TENSOR and value.shape == adapter.full_shape(shard.parameter):
        if name not in own:
            own[name] = torch.zeros_like(shard.master)
        shard.of(own[name]).copy_(take(value, shard.start, shard.stop))
    elif name not in own:
        own[name] = whole(value)
        stays_on_cpu = name == "step" and not group.get("fused") and not group.get("capturable")
        if is_tensor and not stays_on_cpu:
            own[name] = own[name].to(shard.master.device, torch.float32)


def group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def copy_settings(sources: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(group_settings(source))


def copy_attributes(source: Optimizer, target: Optimizer) -> None:
    """All but the groups, the state and the hooks."""
    vars(target).update({name: value for name, value in vars(source).items() if _is_shared(name)})


@cache
def _is_shared(attribute: str) -> bool:
    return attribute not in _NOT_SHARED and not is_hook_table(attribute)
