"""ZeRO steps an optimizer on flat runs of elements. That is right only if it treats each element by itself."""

from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lite.handles import group_settings

_KNOWN = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_KNOWN_PACKAGES = ("deepspeed.ops.adam.", "deepspeed.ops.adagrad.", "deepspeed.ops.lion.")


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """The same optimizer with other groups and no state. Its constructor may not take its own defaults back."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    vars(twin).pop("step", None)  # a scheduler's wrapper, which steps the original
    for name in vars(twin):
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            setattr(twin, name, OrderedDict())
    return twin


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """An unknown optimizer is tried out: on a small matrix, and on the same numbers in two flat runs."""
    kind = type(optimizer)
    if any(kind is getattr(optim, name) for name in _KNOWN) or kind.__module__.startswith(_KNOWN_PACKAGES):
        return True
    values = torch.arange(24, dtype=torch.float32, device=device).sin()
    try:
        matrix, runs = _try_out(optimizer, [values.view(4, 6)]), _try_out(optimizer, list(values.split([7, 17])))
    except Exception:  # it needs a closure, matrices or sparse gradients
        return False
    return torch.allclose(matrix, runs, rtol=1e-3, atol=1e-6)


def _try_out(optimizer: Optimizer, values: list[Tensor]) -> Tensor:
    parameters = [value.clone().requires_grad_() for value in values]
    # The rate may be 0 at the start of a warm-up.
    groups = [group_settings(optimizer.param_groups[0]) | {"params": [it], "lr": 0.1} for it in parameters]
    twin = twin_of(optimizer, groups)
    for step in range(1, 4):
        for group, parameter, value in zip(groups, parameters, values, strict=True):
            twin.param_groups, parameter.grad = [group], (value * step).exp() - 0.9
            twin.step()
    return torch.cat([(it.detach() - value).flatten() for it, value in zip(parameters, values, strict=True)])
