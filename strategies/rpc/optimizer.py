"""One optimizer whose parameters live on several ranks.

It works as torch's DistributedOptimizer does: an optimizer on each rank steps with the context's gradients. That class
itself needs RRefs, hides its state, and steps a parameter that got no gradient with its last one.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.errors import MisconfigurationException
from lite.handles import group_settings

from .parts import RemotePart, Step
from .service import Service, ask

_RANDOM = "worker_random"
_RETURN_SECONDS = 5
_stepping = threading.Lock()  # several ranks may drive one part


class RemoteOptimizer(Optimizer):
    """Its one group holds empty stand-ins, so schedulers work and its state is that of a plain optimizer."""

    def __init__(
        self, cls: Callable[..., Optimizer], parts: Iterable[nn.Module | Tensor], options: dict[str, Any]
    ) -> None:
        if not callable(cls) or (isinstance(cls, type) and not issubclass(cls, Optimizer)):
            raise MisconfigurationException(
                f"`optimizer` takes an optimizer's class first, such as `torch.optim.Adam`, but got {cls!r}."
            )
        sources = _sources(parts)
        keys = {rank: [key for owner, key in sources if owner == rank] for rank, _ in sources}
        built = _on_each("optimizer", _build, {rank: (own, cls, options) for rank, own in keys.items()})
        self._keys = {rank: key for rank, (key, _, _) in built.items() if key is not None}
        if not self._keys:
            raise MisconfigurationException("`optimizer` got no parameters. Pass a list of parts or modules with some.")
        self._positions: dict[int, list[int]] = {rank: [] for rank in self._keys}
        stand_ins: list[Tensor] = []
        for rank, _ in sources:
            for shape in built[rank][1].pop(0):
                self._positions[rank].append(len(stand_ins))
                stand_ins.append(torch.empty(shape, device="meta"))
        self._sent: dict[str, Any] = built[next(iter(self._keys))][2]
        super().__init__(stand_ins, dict(self._sent))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise MisconfigurationException("A remote optimizer has one group. Make another optimizer for the others.")
        super().add_param_group(param_group)

    def step(self, closure: Any = None) -> Any:
        if closure is not None:
            raise MisconfigurationException("A remote optimizer takes no closure. Call `backward`, then `step()`.")
        step = Step.require("optimizer.step()")
        if not step.has_gradients:
            raise MisconfigurationException("Call `lite.backward(loss)` before `optimizer.step()`, in the same step.")
        changes = self._changes()
        _on_each("optimizer.step", _step, {rank: (key, step.context, changes) for rank, key in self._keys.items()})
        self._sent |= changes

    def zero_grad(self, set_to_none: bool = True) -> None:
        """There is nothing to clear: gradients end with their step."""

    def state_dict(self) -> dict[str, Any]:
        """A plain optimizer's state, and the random state of the ranks that only serve, for their dropout."""
        shares = _on_each("state_dict", _state, {rank: (key,) for rank, key in self._keys.items()})
        state = {self._positions[rank][n]: it for rank, (own, _) in shares.items() for n, it in own["state"].items()}
        group = next(iter(shares.values()))[0]["param_groups"][0] | self._changes()
        return {
            "state": dict(sorted(state.items())),
            "param_groups": [group | {"params": list(range(len(self.param_groups[0]["params"])))}],
            _RANDOM: {rank: random for rank, (_, random) in shares.items() if random is not None},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        sizes, count = [len(it["params"]) for it in state_dict["param_groups"]], len(self.param_groups[0]["params"])
        if sizes != [count]:
            raise ValueError(f"The state's parameter groups have sizes {sizes}, and the optimizer's have {[count]}.")
        (group,), saved = state_dict["param_groups"], state_dict["state"]
        arguments = {}
        for rank, positions in self._positions.items():
            indices = [group["params"][position] for position in positions]
            share = {
                "state": {n: saved[index] for n, index in enumerate(indices) if index in saved},
                "param_groups": [group_settings(group) | {"params": list(range(len(indices)))}],
            }
            arguments[rank] = (self._keys[rank], share, state_dict.get(_RANDOM, {}).get(rank))
        _on_each("load_state_dict", _load, arguments)
        self._sent = group_settings(group)
        self.param_groups[0].update(self._sent)

    def _changes(self) -> dict[str, Any]:
        """The settings that a scheduler or the script has changed since the ranks last heard of them."""
        return {
            name: value
            for name, value in group_settings(self.param_groups[0]).items()
            if name not in self._sent or isinstance(value, Tensor) or value is not self._sent[name]
        }


def _sources(parts: Iterable[nn.Module | Tensor]) -> list[tuple[int, str]]:
    """The rank and key of everything that has parameters, in the order of a plain model's `parameters()`."""
    service = Service.require("optimizer")
    listed = list(parts) if isinstance(parts, Iterable) and not isinstance(parts, Tensor) else [parts]
    sources = []
    for item in listed:
        if not isinstance(item, nn.Module | nn.Parameter):
            raise MisconfigurationException(
                f"`optimizer` takes a list of remote parts, modules or parameters, but got a {type(item).__name__}."
            )
        for layer in item.modules() if isinstance(item, nn.Module) else [item]:
            if isinstance(layer, RemotePart):
                sources.append((layer.rank, layer.key))
                service.accounted_parts.add(layer.key)
            else:
                own = list(layer.parameters(recurse=False)) if isinstance(layer, nn.Module) else [layer]
                sources.append((service.job.cluster.global_rank, service.host(own)))
    return sources


def _on_each(call: str, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
    """Run on all the ranks at once. An error is raised when none is at work any more."""
    answers = {rank: ask(call, rank, function, *own) for rank, own in arguments.items()}
    results, errors = {}, []
    for rank, answer in answers.items():
        try:
            results[rank] = answer.wait()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def _build(
    keys: list[str], cls: Callable[..., Optimizer], options: dict[str, Any]
) -> tuple[str | None, list[list[torch.Size]], dict[str, Any]]:
    """This rank's optimizer, the shapes that each source adds to it, and its settings."""
    parameters: dict[int, Tensor] = {}
    shapes = []
    for source in map(Service.hosted, keys):
        found = source.parameters() if isinstance(source, nn.Module) else source
        new = {id(it): it for it in found if id(it) not in parameters}
        parameters |= new
        shapes.append([it.shape for it in new.values()])
    if not parameters:
        return None, shapes, {}
    optimizer = cls(list(parameters.values()), **options)
    if not isinstance(optimizer, Optimizer) or len(optimizer.param_groups) != 1:
        raise MisconfigurationException(f"`optimizer` needs an optimizer with one group, but got {optimizer!r}.")
    return Service.require("optimizer").host(optimizer), shapes, group_settings(optimizer.param_groups[0])


def _step(key: str, context: int, changes: dict[str, Any]) -> None:
    optimizer, gradients = Service.hosted(key), dist_autograd.get_gradients(context)  # type: ignore[attr-defined]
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


def _state(key: str) -> tuple[dict[str, Any], Tensor | None]:
    """A rank that runs code of its own keeps its random state in its own checkpoint."""
    serves_only = Service.require("state_dict").returned.is_set()
    return Service.hosted(key).state_dict(), torch.get_rng_state() if serves_only else None


def _load(key: str, state: dict[str, Any], random: Tensor | None) -> None:
    Service.hosted(key).load_state_dict(state)
    # The wait is for this rank's own code, which may still be about to set a seed.
    if random is not None and Service.require("load_state_dict").returned.wait(_RETURN_SECONDS):
        torch.set_rng_state(random)
