"""Seeing what a script does to a job's models without Lite: other optimizers' steps, torch's clipping, and loads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.nn.utils.clip_grad import clip_grad_norm_  # torch_xla replaces the shorter name
from torch.optim import Optimizer

from lite.adapters.nn import before_any_load
from lite.adapters.optim import around_outside_steps
from lite.adapters.patches import patched_inside
from lite.integrations.torch_xla import clipping_through_torch
from lite.runtime.job import Job
from lite.train.registry import Registry


class Listener(Protocol):
    def before_any_step(self, optimizer: Optimizer, closure: Any) -> Any:
        """Return the closure that the step is to use."""

    def after_any_step(self, optimizer: Optimizer) -> None: ...

    def torch_clipping(
        self, function: Any, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `original`, which is the code of torch's `function`, on a tensor or a list of them."""

    def before_any_load(self, module: nn.Module) -> None: ...


# torch's hooks are global, so one set serves all jobs of the process.
_listeners: Registry[Listener] = Registry()


def listen(job: Job, listener: Listener) -> None:
    """Call the listener's methods while its job runs."""
    job.patches.hold(_hooks)
    if listener not in _listeners:
        _listeners.add(listener)


@contextmanager
def _hooks() -> Iterator[None]:
    with around_outside_steps(_before_step, _after_step), before_any_load(_before_load), ExitStack() as patches:
        for function in (clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm):
            patches.enter_context(patched_inside(function, partial(_clip, function)))
        patches.enter_context(clipping_through_torch())
        yield


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    by_position = len(args) > 1  # the first is the optimizer itself
    given = closure = args[1] if by_position else kwargs.get("closure")
    for listener in _listeners:
        closure = listener.before_any_step(optimizer, closure)
    if closure is given:
        return None
    return ((args[0], closure, *args[2:]), kwargs) if by_position else (args, kwargs | {"closure": closure})


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for listener in _listeners:
        listener.after_any_step(optimizer)


def _before_load(module: nn.Module) -> None:
    for listener in _listeners:
        listener.before_any_load(module)


def _clip(function: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for listener in _listeners:
        original = partial(listener.torch_clipping, function, original)
    tensors, *rest = args or [kwargs.pop("tensors" if function is get_total_norm else "parameters")]
    return original(tensors if isinstance(tensors, Tensor) else list(tensors), *rest, **kwargs)
