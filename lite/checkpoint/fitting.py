"""Whether a saved state belongs to an optimizer or a scheduler. torch's own loading takes almost anything."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.optim import Adam, Adamax, AdamW, Optimizer, RAdam
from torch.optim.lr_scheduler import LRScheduler

from lite.handles import OptimizerHandle

#: These have the same settings, so only their state tells Adamax from the others.
_SECOND_MOMENT = {Adam: "exp_avg_sq", AdamW: "exp_avg_sq", RAdam: "exp_avg_sq", Adamax: "exp_inf"}
#: What torch's optimizers keep in the shape of the parameter.
_PER_ELEMENT = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def scheduler_problem(scheduler: LRScheduler, saved: Any) -> str | None:
    """One of torch's schedulers has the same settings in every state of its kind."""
    if not (_is_from_torch(scheduler) and isinstance(saved, Mapping)):
        return None
    settings = inspect.signature(type(scheduler)).parameters.keys() & scheduler.state_dict().keys()
    absent = sorted(settings - saved.keys())
    if absent:
        return f"it is from another kind of scheduler than {type(scheduler).__name__}, without {absent}"
    return None


def optimizer_problem(handle: OptimizerHandle, saved: Mapping[str, Any]) -> str | None:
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
