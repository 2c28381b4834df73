"""The handle of a module on another rank, and what that rank does for it."""

import pickle
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.futures import Future

from lite.errors import MisconfigurationException
from lite.handles import graph_nodes
from lite.nested import map_leaves, walk

from .service import Service, ask

_DEFINITION_SECONDS = 30
_thread = threading.local()


class Step:
    """The remote calls that a thread has made in one distributed autograd context."""

    def __init__(self, context: int) -> None:
        self.context, self.has_gradients = context, False
        self.calls: list[tuple[int, list[Tensor], Future[Any]]] = []  # rank, inputs that need a gradient, result
        self.parts: dict[str, int] = {}  # the rank of each part that was called
        self._after_unrecorded_call, _thread.unrecorded = getattr(_thread, "unrecorded", False), False

    @staticmethod
    def current() -> "Step | None":
        return getattr(_thread, "step", None)

    @staticmethod
    def require(call: str) -> "Step":
        if (step := Step.current()) is None:
            raise MisconfigurationException(
                f"Under the RPC strategy, `{call}` and the forward before it belong in `with lite.strategy.step():`."
            )
        return step

    @contextmanager
    def active(self) -> Iterator[None]:
        _thread.step = self
        try:
            yield
        finally:
            _thread.step = None

    def check_parts_train(self) -> None:
        if self._after_unrecorded_call and not self.calls:
            raise MisconfigurationException(
                "A part was called before this `with lite.strategy.step():` and none inside it, so no part would get "
                "gradients. Move the forward into the step, or make it under `torch.no_grad()`."
            )
        accounted = Service.require("backward").accounted_parts
        for key in self.parts.keys() - accounted:
            accounted.add(key)
            if ask("backward", self.parts[key], _is_trainable, key).wait():
                warnings.warn(
                    f"A part on rank {self.parts[key]} gets gradients, but is in none of this rank's optimizers. "
                    "`model.parameters()` leaves parts out: write `lite.strategy.optimizer(cls, [model], ...)`.",
                    stacklevel=5,
                )

    def trace(self, roots: Sequence[Tensor], subject: str) -> set[Any]:
        """The local graph behind `roots`. Distributed autograd needs every recorded call to be in it."""
        nodes = {node for root in roots for node in graph_nodes(root)}
        for rank, inputs, result in reversed(self.calls):
            outputs = _tracked(result.wait())
            if any(output.grad_fn in nodes for output in outputs):
                nodes.update(node for tensor in inputs for node in graph_nodes(tensor))
            elif inputs or outputs:
                raise MisconfigurationException(
                    f"{subject} does not depend on one of this step's calls to a part on rank {rank}, so gradients "
                    "would be lost. Make that call under `torch.no_grad()`."
                )
        return nodes


class RemotePart(nn.Module):
    """Stands in for a module on rank `rank`. It can be a layer of a local module, and be sent to other ranks."""

    def __init__(self, rank: int, key: str) -> None:
        super().__init__()
        self.rank, self.key = rank, key

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_async(*args, **kwargs).wait()

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start the call and return at once. `wait()` on the result gives the output."""
        step = Step.current() if torch.is_grad_enabled() else None
        if step is None:
            _thread.unrecorded = torch.is_grad_enabled() or getattr(_thread, "unrecorded", False)
            args, kwargs = map_leaves(lambda it: it.detach() if isinstance(it, Tensor) else it, (args, kwargs))
        result = ask("forward", self.rank, _forward, self.key, step and step.context, args, kwargs)
        if step is not None:
            step.calls.append((self.rank, _tracked((args, kwargs)), result))
            step.parts[self.key] = self.rank
        return result

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        ask("train", self.rank, _call_method, self.key, "train", mode).wait()
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        ask("requires_grad_", self.rank, _call_method, self.key, "requires_grad_", requires_grad).wait()
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        try:
            pickle.dumps(fn)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise MisconfigurationException(
                f"`apply` sends its function to the part's rank: {error}. Define it at the top level of a module."
            ) from error
        ask("apply", self.rank, _call_method, self.key, "apply", fn).wait()
        return self

    def extra_repr(self) -> str:
        return f"rank={self.rank}"

    def __deepcopy__(self, memo: object) -> Self:
        raise MisconfigurationException(
            "A copy of a remote part would share its weights. Build another with `remote`, and load the `state_dict`."
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state = ask("state_dict", self.rank, _state, self.key).wait()
        destination.update((prefix + name, value) for name, value in state.items())
        if hasattr(destination, "_metadata"):
            for name, versions in getattr(state, "_metadata", {}).items():
                destination._metadata[(prefix + name).rstrip(".")] = versions

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = OrderedDict((name[len(prefix) :], it) for name, it in state_dict.items() if name.startswith(prefix))
        missing, unexpected = ask("load_state_dict", self.rank, _load, self.key, own).wait()
        missing_keys += [prefix + name for name in missing]
        unexpected_keys += [prefix + name for name in unexpected]


def build_part(recipe: bytes) -> str:
    service = Service.require("remote")
    deadline = time.monotonic() + _DEFINITION_SECONDS
    while True:  # after a bare `launch()`, this rank may not have come to the class's definition yet
        last_try = service.returned.is_set() or time.monotonic() > deadline
        try:
            cls, args, kwargs = pickle.loads(recipe)
            break
        except AttributeError as error:
            if last_try:
                raise MisconfigurationException(f"{error}. Every rank must define the part's class.") from None
            service.returned.wait(0.05)
    module = cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise MisconfigurationException(f"`remote` builds a torch Module, but got a {type(module).__name__}.")
    return service.host(service.job.precision.convert_module(module))


def _forward(key: str, context: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module, precision = Service.hosted(key), Service.require("forward").job.precision
    received, step = _tracked((args, kwargs)), None if context is None else Step(context)
    args, kwargs = precision.convert_input((args, kwargs))
    # The context of a true precision sets the default dtype, which all of this rank's threads share.
    casting = precision.forward_context() if precision.weight_dtype is None else nullcontext()
    with torch.set_grad_enabled(step is not None), step.active() if step else nullcontext(), casting:
        output = module(*args, **kwargs)
    output = precision.convert_output(output)
    if step is None:
        return map_leaves(lambda it: it.detach() if isinstance(it, Tensor) else it, output)
    nodes = step.trace(_tracked(output), f"The output of {type(module).__name__}")
    if received and not any(tensor.grad_fn in nodes for tensor in received):
        raise MisconfigurationException(
            f"The output of {type(module).__name__} has no gradient for its input, so the gradients of the layers "
            "before it would be lost. Pass the input with `.detach()`."
        )
    return output


def _tracked(data: Any) -> list[Tensor]:
    return [leaf for _, leaf in walk(data) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _call_method(key: str, name: str, argument: Any) -> None:
    getattr(Service.hosted(key), name)(argument)


def _is_trainable(key: str) -> bool:
    return any(parameter.requires_grad for parameter in Service.hosted(key).parameters())


def _state(key: str) -> Any:
    return Service.hosted(key).state_dict()


def _load(key: str, state: Any) -> tuple[list[str], list[str]]:
    module = Service.hosted(key)
    state._metadata = getattr(module.state_dict(), "_metadata", None)
    missing, unexpected = module.load_state_dict(state, strict=False)
    return missing, unexpected
