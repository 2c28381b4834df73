"""The stand-in for a module on another rank, and what that rank does for it."""

import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.futures import Future

from lite.adapters.nn import layer_versions, set_layer_versions
from lite.errors import MisconfigurationException
from lite.nested import map_leaves

from .adapter import StateElsewhere
from .calls import call_on
from .service import Service
from .step import RemoteCall, Step
from .unused import Message, needing_gradients, pack, unpack

PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)
#: How long a rank may take to come to the definition of a part's class.
_DEFINITION_SECONDS = 30


class RemotePart(StateElsewhere):
    """Stands in for a module on another rank. It can be a layer of a local module, and be sent to other ranks.

    Args:
        rank: The rank that holds the module.
        key: Its name in that rank's `Service`.
    """

    def __init__(self, rank: int, key: str) -> None:
        super().__init__()
        self.rank = rank
        self.key = key

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_async(*args, **kwargs).wait()

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start the module's forward and return at once. `wait()` on the result gives the output.

        Args:
            *args: The forward's arguments, which must be picklable.
            **kwargs: Likewise.
        """
        step = Step.current()
        if step is not None and torch.is_grad_enabled():
            result = call_on("forward", self.rank, _forward, self.key, step.context, pack((args, kwargs)))
            step.calls.append(RemoteCall(self.rank, self.key, needing_gradients((args, kwargs)), result))
            return result
        if torch.is_grad_enabled():
            Step.note_unrecorded_call()
        return call_on("forward", self.rank, _forward, self.key, None, pack(_detached((args, kwargs))))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._call_method("train", mode)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._call_method("requires_grad_", requires_grad)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        try:
            pickle.dumps(fn)
        except PICKLING_ERRORS as error:
            raise MisconfigurationException(
                f"`apply` sends its function to the part's rank: {error}. Define it at the top level of a module."
            ) from error
        self._call_method("apply", fn)
        return self

    def extra_repr(self) -> str:
        return f"rank={self.rank}"

    def __deepcopy__(self, memo: object) -> Self:
        raise MisconfigurationException(
            "A copy of a remote part would share its weights. Build another with `remote`, and load the `state_dict`."
        )

    def _call_method(self, name: str, argument: Any) -> None:
        call_on(name, self.rank, _call_method, self.key, name, argument).wait()

    def _fetch_state(self) -> dict[str, Any]:
        state: dict[str, Any] = call_on("state_dict", self.rank, _state, self.key).wait()
        return state

    def _store_state(self, state: dict[str, Any]) -> tuple[list[str], list[str]]:
        missing, unexpected = call_on("load_state_dict", self.rank, _load, self.key, state).wait()
        return missing, unexpected


def _detached(data: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, data)


# The functions below run on the rank that holds the part.


def build_part(recipe: bytes) -> str:
    """Build a module from a pickled class and its arguments, and return its key."""
    service = Service.require("remote")
    cls, args, kwargs = _unpickle_once_defined(recipe, service)
    module = cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise MisconfigurationException(f"`remote` builds a torch Module, but got a {type(module).__name__}.")
    service.has_parts = True
    return service.host(service.job.precision.convert_module(module))


def _unpickle_once_defined(recipe: bytes, service: Service) -> Any:
    """After a bare `launch()`, this rank's script may not have come to the class's definition yet."""
    deadline = time.monotonic() + _DEFINITION_SECONDS
    while True:
        last_try = service.returned.is_set() or time.monotonic() > deadline
        try:
            return pickle.loads(recipe)
        except AttributeError as error:
            if last_try:
                raise MisconfigurationException(f"{error}. Every rank must define the part's class.") from None
        service.returned.wait(0.05)


def _forward(key: str, context: int | None, arguments: Message) -> Message:
    args, kwargs = unpack(arguments)
    module = Service.hosted(key)
    precision = Service.require("forward").job.precision
    step = None if context is None else Step(context)  # the part may call parts of its own
    received = needing_gradients((args, kwargs))
    args, kwargs = precision.convert_input((args, kwargs))
    with ExitStack() as contexts:
        contexts.enter_context(torch.set_grad_enabled(step is not None))
        if step is not None:
            contexts.enter_context(step.active())
        # The context of a true precision sets the default dtype, which all of this rank's threads share.
        if precision.weight_dtype is None:
            contexts.enter_context(precision.forward_context())
        output = module(*args, **kwargs)
    output = precision.convert_output(output)
    if step is None:
        return pack(_detached(output))
    nodes = step.trace(needing_gradients(output), f"The output of {type(module).__name__}")
    if received and not any(tensor.grad_fn in nodes for tensor in received):
        raise MisconfigurationException(
            f"The output of {type(module).__name__} has no gradient for its input, so the gradients of the layers "
            "before it would be lost. Pass the input with `.detach()`."
        )
    return pack(output)


def _call_method(key: str, name: str, argument: Any) -> None:
    getattr(Service.hosted(key), name)(argument)


def _state(key: str) -> Any:
    return Service.hosted(key).state_dict()


def _load(key: str, state: Any) -> tuple[list[str], list[str]]:
    module = Service.hosted(key)
    # A parent hands a child only the child's own version. Without any, layers would take the state for an old one.
    set_layer_versions(state, layer_versions(module.state_dict()))
    missing, unexpected = module.load_state_dict(state, strict=False)
    return missing, unexpected
