"""One optimizer whose parameters live on several ranks.

It works as torch's DistributedOptimizer does: an optimizer on each rank steps with the context's gradients. That class
itself needs RRefs, hides its state, and steps a parameter that got no gradient with its last one.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.errors import MisconfigurationException
from lite.handles import group_settings
from lite.seed import random_state, set_random_state

from .adapter import gradients_in
from .calls import call_on, call_on_each
from .parts import RemotePart
from .service import Service
from .step import Step

_RANDOM = "worker_random"
#: How long a load waits to see whether a rank only serves.
_RETURN_SECONDS = 5
_stepping = threading.Lock()  # several ranks may drive one part


class _Source(NamedTuple):
    """A part, or a list of local parameters, by its key on the rank that holds it."""

    rank: int
    key: str


class _Built(NamedTuple):
    """One rank's own optimizer."""

    #: None if that rank's sources have no parameters.
    key: str | None
    #: For each of its sources, the shapes of the parameters that it adds.
    shapes: list[list[torch.Size]]
    settings: dict[str, Any]


class RemoteOptimizer(Optimizer):
    """Its one group holds empty stand-ins, so schedulers work and its state is that of a plain optimizer.

    Args:
        cls: Makes each rank's optimizer from a list of parameters and the options.
        parts: Remote parts, local modules and local parameters.
        options: Keyword arguments for `cls`.
    """

    def __init__(
        self, cls: Callable[..., Optimizer], parts: Iterable[nn.Module | Tensor], options: dict[str, Any]
    ) -> None:
        if not callable(cls) or (isinstance(cls, type) and not issubclass(cls, Optimizer)):
            raise MisconfigurationException(
                f"`optimizer` takes an optimizer's class first, such as `torch.optim.Adam`, but got {cls!r}."
            )
        sources = _sources(parts)
        keys_by_rank: dict[int, list[str]] = {}
        for source in sources:
            keys_by_rank.setdefault(source.rank, []).append(source.key)
        arguments = {rank: (keys, cls, options) for rank, keys in keys_by_rank.items()}
        built: dict[int, _Built] = call_on_each("optimizer", _build, arguments)

        #: The key of each rank's own optimizer.
        self._keys = {rank: own.key for rank, own in built.items() if own.key is not None}
        if not self._keys:
            raise MisconfigurationException("`optimizer` got no parameters. Pass a list of parts or modules with some.")
        #: For each rank, where its parameters stand in this optimizer's group.
        self._positions: dict[int, list[int]] = {rank: [] for rank in self._keys}
        stand_ins: list[Tensor] = []
        for source in sources:
            for shape in built[source.rank].shapes.pop(0):
                self._positions[source.rank].append(len(stand_ins))
                stand_ins.append(torch.empty(shape, device="meta"))
        #: The settings as the ranks know them.
        self._sent = built[next(iter(self._keys))].settings
        super().__init__(stand_ins, dict(self._sent))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise MisconfigurationException("A remote optimizer has one group. Make another optimizer for the others.")
        super().add_param_group(param_group)

    def step(self, closure: Any = None) -> Any:
        """Step on every rank, with the gradients of the `with lite.strategy.step():` that this is in.

        Args:
            closure: Must be None.
        """
        if closure is not None:
            raise MisconfigurationException("A remote optimizer takes no closure. Call `backward`, then `step()`.")
        step = Step.require("optimizer.step()")
        if not step.has_gradients:
            raise MisconfigurationException("Call `lite.backward(loss)` before `optimizer.step()`, in the same step.")
        _refuse_parts_without_optimizer(step)
        changes = self._changes()
        call_on_each("optimizer.step", _step, {rank: (key, step.context, changes) for rank, key in self._keys.items()})
        self._sent |= changes

    def zero_grad(self, set_to_none: bool = True) -> None:
        """There is nothing to clear: gradients end with their step."""

    def state_dict(self) -> dict[str, Any]:
        """A plain optimizer's state, and the random state of the ranks that only serve, for their dropout."""
        shares = call_on_each("state_dict", _state, {rank: (key,) for rank, key in self._keys.items()})
        state = {
            self._positions[rank][index]: entry
            for rank, share in shares.items()
            for index, entry in share["state"].items()
        }
        everywhere = call_on_each("state_dict", _random_state, dict.fromkeys(_all_ranks(), ()))
        random_states = {rank: own for rank, own in everywhere.items() if own is not None}
        group = next(iter(shares.values()))["param_groups"][0] | self._changes()
        group["params"] = list(range(self._count()))
        return {"state": dict(sorted(state.items())), "param_groups": [group], _RANDOM: random_states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Hand each rank its share.

        Args:
            state_dict: From this class, or from a plain optimizer with one group.
        """
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != [self._count()]:
            raise ValueError(
                f"The state's parameter groups have sizes {sizes}, and the optimizer's have {[self._count()]}."
            )
        (group,) = state_dict["param_groups"]
        saved = state_dict["state"]
        arguments = {}
        for rank, positions in self._positions.items():
            saved_ids = [group["params"][position] for position in positions]
            share = {
                "state": {index: saved[saved_id] for index, saved_id in enumerate(saved_ids) if saved_id in saved},
                "param_groups": [group_settings(group) | {"params": list(range(len(positions)))}],
            }
            arguments[rank] = (self._keys[rank], share)
        call_on_each("load_state_dict", _load, arguments)
        random_states = {rank: (own,) for rank, own in state_dict.get(_RANDOM, {}).items() if rank in _all_ranks()}
        call_on_each("load_state_dict", _load_random_state, random_states)
        self._sent = group_settings(group)
        self.param_groups[0].update(self._sent)

    def _count(self) -> int:
        return len(self.param_groups[0]["params"])

    def _changes(self) -> dict[str, Any]:
        """The settings that a scheduler or the script has changed since the ranks last heard of them."""
        changes = {}
        for name, value in group_settings(self.param_groups[0]).items():
            may_change_in_place = isinstance(value, Tensor)
            if name not in self._sent or may_change_in_place or value is not self._sent[name]:
                changes[name] = value
        return changes


def _refuse_parts_without_optimizer(step: Step) -> None:
    """Each part's own rank knows whether any driver has made one. It is asked once."""
    accounted = Service.require("optimizer.step").accounted_parts
    for call in step.calls:
        if call.key not in accounted and call_on("optimizer.step", call.rank, _lacks_optimizer, call.key).wait():
            raise MisconfigurationException(
                f"A part on rank {call.rank} gets gradients, but is in no optimizer. `model.parameters()` leaves parts "
                "out: write `lite.strategy.optimizer(cls, [model], ...)`, or freeze it with `requires_grad_(False)`."
            )
        accounted.add(call.key)


def _all_ranks() -> range:
    return range(Service.require("optimizer").job.cluster.world_size)


def _sources(parts: Iterable[nn.Module | Tensor]) -> list[_Source]:
    """Everything that has parameters, in the order of a plain model's `parameters()`."""
    service = Service.require("optimizer")
    own_rank = service.job.cluster.global_rank
    is_list = isinstance(parts, Iterable) and not isinstance(parts, Tensor)
    items: Iterable[object] = parts if is_list else [parts]
    sources = []
    for item in items:
        if isinstance(item, nn.Parameter):
            sources.append(_Source(own_rank, service.host([item])))
            continue
        if not isinstance(item, nn.Module):
            raise MisconfigurationException(
                f"`optimizer` takes a list of remote parts, modules or parameters, but got a {type(item).__name__}."
            )
        for layer in item.modules():
            if isinstance(layer, RemotePart):
                sources.append(_Source(layer.rank, layer.key))
            else:
                sources.append(_Source(own_rank, service.host(list(layer.parameters(recurse=False)))))
    return sources


# The functions below run on the ranks that hold the parameters.


def _build(keys: list[str], cls: Callable[..., Optimizer], options: dict[str, Any]) -> _Built:
    parameters: dict[int, Tensor] = {}  # by id, so that a tied one counts once
    shapes = []
    for key in keys:
        source = Service.hosted(key)
        Service.require("optimizer").accounted_parts.add(key)
        found = source.parameters() if isinstance(source, nn.Module) else source
        new = {id(parameter): parameter for parameter in found if id(parameter) not in parameters}
        parameters |= new
        shapes.append([parameter.shape for parameter in new.values()])
    if not parameters:
        return _Built(None, shapes, {})
    optimizer = cls(list(parameters.values()), **options)
    if not isinstance(optimizer, Optimizer) or len(optimizer.param_groups) != 1:
        raise MisconfigurationException(f"`optimizer` needs an optimizer with one group, but got {optimizer!r}.")
    return _Built(Service.require("optimizer").host(optimizer), shapes, group_settings(optimizer.param_groups[0]))


def _lacks_optimizer(key: str) -> bool:
    trains = any(parameter.requires_grad for parameter in Service.hosted(key).parameters())
    return trains and key not in Service.require("optimizer.step").accounted_parts


def _step(key: str, context: int, changes: dict[str, Any]) -> None:
    optimizer = Service.hosted(key)
    gradients = gradients_in(context)
    (group,) = optimizer.param_groups
    with _stepping:
        group.update(changes)
        for parameter in group["params"]:
            parameter.grad = gradients.get(parameter)
        try:
            optimizer.step()
        finally:
            for parameter in group["params"]:
                parameter.grad = None


def _state(key: str) -> Any:
    return Service.hosted(key).state_dict()


def _load(key: str, state: dict[str, Any]) -> None:
    Service.hosted(key).load_state_dict(state)


def _random_state() -> dict[str, Any] | None:
    """A rank that runs code of its own keeps its random state in its own checkpoint."""
    service = Service.require("state_dict")
    return random_state() if service.has_parts and service.returned.is_set() else None


def _load_random_state(state: dict[str, Any] | Tensor) -> None:
    # The wait is for this rank's own code, which may still be about to set a seed.
    if Service.require("load_state_dict").returned.wait(_RETURN_SECONDS):
        # Earlier checkpoints have torch's generator only.
        set_random_state(random_state() | {"torch": state} if isinstance(state, Tensor) else state)
