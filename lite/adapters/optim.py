"""The private side of `torch.optim.Optimizer`, and its global hooks."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from lite.adapters import PrivateNames
from lite.adapters.tensors import is_profiling

PRIVATE_NAMES: PrivateNames = (
    "torch.optim.Optimizer.profile_hook_step",
    "torch.optim.optimizer._global_optimizer_post_hooks",
    "torch.optim.optimizer._global_optimizer_pre_hooks",
    ("torch.optim.Optimizer", "_optimizer_step_pre_hooks"),
    ("torch.optim.Optimizer", "_optimizer_step_post_hooks"),
    ("torch.optim.lr_scheduler.LRScheduler", "_opt_called"),
    "torch.nn.utils.clip_grad._no_grad",
)

#: The code that torch puts around every optimizer's `step`: a profiler range and the hooks.
_AROUND_STEP = Optimizer.profile_hook_step(lambda: None).__code__
#: The global hooks that have nothing to do in a step that Lite makes itself.
_outside_hooks: list[RemovableHandle] = []


def around_outside_steps(before: Callable[..., Any], after: Callable[..., Any]) -> ExitStack:
    """Call both with `(optimizer, args, kwargs)` around every step: nothing else sees one that is not set up."""
    _outside_hooks[:] = register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)
    undo = ExitStack()
    for handle in _outside_hooks:
        undo.enter_context(handle)
    undo.callback(_outside_hooks.clear)
    return undo


def step(optimizer: Optimizer, kwargs: dict[str, Any]) -> Any:
    """`optimizer.step(**kwargs)`. If nobody listens, it leaves out the profiler range, as it is costly."""
    if torch.compiler.is_compiling():
        return optimizer.step(**kwargs)
    method: Any = type(optimizer).step
    is_stock = getattr(method, "__code__", None) is _AROUND_STEP and "step" not in vars(optimizer)
    if not is_stock or is_profiling():
        return optimizer.step(**kwargs)
    has_global_hooks = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > len(_outside_hooks)
    if has_global_hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return optimizer.step(**kwargs)
    return method.__wrapped__(optimizer, **kwargs)


def after_any_step(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` after every optimizer's step."""
    return register_optimizer_step_post_hook(hook)


def step_hooks(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The script's hooks before and after the step, for an engine that steps in the optimizer's place."""
    own = {handle.id for handle in _outside_hooks}
    before = _global_optimizer_pre_hooks | optimizer._optimizer_step_pre_hooks
    after = optimizer._optimizer_step_post_hooks | _global_optimizer_post_hooks
    return [before[key] for key in before if key not in own], [after[key] for key in after if key not in own]


def step_without_hooks(kind: Any) -> Any:
    """An optimizer class's `step`, as it was before torch put the hooks around it."""
    return kind.step.__wrapped__ if getattr(kind.step, "__code__", None) is _AROUND_STEP else kind.step


def is_hook_table(attribute: str) -> bool:
    """Whether an optimizer keeps hooks under this name. A copy that Lite steps must not fire them."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def mark_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns unless it sees this mark, and a step may be skipped or be an engine's."""
    vars(optimizer)["_opt_called"] = True
