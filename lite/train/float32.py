"""Tensors that half precision would ruin: trained weights, times and frequencies."""

from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.nn import buffer_table
from lite.adapters.tensors import has_storage
from lite.errors import MisconfigurationException
from lite.nested import keeps_dtype, show_path, walk
from lite.precision import input_dtype, is_half, is_mixed
from lite.runtime.job import Job

_FIRST_CALLS = 4
#: Attention masks use a negative number at least this large, whose exact value does not matter.
_MASKED = -1e4


class InputWatch:
    """Looks at a model's inputs in its first calls and then ever more rarely."""

    def __init__(self, job: Job, dtype: torch.dtype) -> None:
        self._job = job
        self._dtype = dtype
        self._calls = 0
        self._next_look: float = 1

    @classmethod
    def for_job(cls, job: Job) -> "InputWatch | None":
        dtype = input_dtype(job.precision)
        return cls(job, dtype) if dtype is not None and dtype.itemsize < 4 else None

    def before_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._calls < self._next_look:
            return
        self._next_look = self._calls + 1 if self._calls < _FIRST_CALLS else 2 * self._calls
        for (argument, *inner), value in walk(dict(enumerate(args)) | kwargs):
            if self._loses_whole_numbers(value):
                self._next_look = float("inf")
                name = f"`{argument}`" if isinstance(argument, str) else f"number {argument + 1}"
                self._job.say_once(
                    f"{self._job.precision.precision} rounds the model's argument {name}{show_path(tuple(inner))}, "
                    "whose values are so large that neighbouring whole numbers become one. To keep it float32, pass "
                    "`lite.keep_float32(tensor)` in its place."
                )
                return

    def _loses_whole_numbers(self, value: Any) -> bool:
        """Rounding is the point of half precision. It does harm where a value counts something, as a time does."""
        if not _is_rounded(value):
            return False
        if not value.is_cpu and self._calls > _FIRST_CALLS:  # looking waits for the device, which a step must not
            return False
        if value.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        values = value.detach()
        error = (values.to(self._dtype).to(values.dtype) - values).abs()
        is_mask = values <= _MASKED
        return bool(((error >= 1) & values.isfinite() & ~is_mask).any())


def convert_model(module: nn.Module, job: Job) -> nn.Module:
    """Give a model the precision's dtypes. Under a true precision, buffers that were meant to be wider stay so."""
    dtype = job.precision.weight_dtype
    if dtype is None or dtype.itemsize >= 4:
        return job.precision.convert_module(module)
    # Whoever has put a model into this dtype has left its other buffers as they are on purpose.
    is_converted = any(weight.dtype == dtype for weight in module.parameters())
    kept = []
    rounded = []
    for path, layer in module.named_modules():
        weights_change = any(weight.is_floating_point() and weight.dtype != dtype for weight in layer.parameters(False))
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
            has_statistics = hasattr(layer, "track_running_stats")  # they must follow the layer's weights
            if keeps_dtype(buffer) or (is_converted and not (has_statistics and weights_change)):
                kept.append((layer, name, buffer))
            elif not has_statistics and _is_rounded(buffer) and _is_inexact(buffer, dtype):
                rounded.append(f"{path}.{name}".lstrip("."))
    converted = job.precision.convert_module(module)
    for layer, name, buffer in kept:
        buffer_table(layer)[name] = buffer
    if rounded:
        others = f", and {len(rounded) - 1} more" if len(rounded) > 1 else ""
        job.say_once(
            f"{job.precision.precision} rounds the buffer `{rounded[0]}`{others}, which does harm if it holds "
            f"frequencies or times. To keep it float32, call `lite.keep_float32(model.get_buffer({rounded[0]!r}))` "
            "before `setup`."
        )
    return converted


def frozen_half_weights(module: nn.Module, job: Job) -> dict[str, Tensor]:
    """The weights that a mixed precision has left in half precision, because they did not train at `setup`."""
    if not is_mixed(job.precision):
        return {}
    return {name: weight for name, weight in module.named_parameters() if is_half(weight)}


def refuse_training_in_half(weights: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        if weight.requires_grad:
            raise MisconfigurationException(
                f"`{name}` would train in {weight.dtype}, which rounds most updates away. A mixed precision converts "
                "only the weights that train at `setup`. Call `.float()` before `setup` on layers that you unfreeze."
            )


def _is_rounded(value: Any) -> bool:
    """Whether this is an ordinary tensor that half precision takes bits from."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_meta:
        return False
    return has_storage(value) and value.is_floating_point() and value.itemsize >= 4 and not keeps_dtype(value)


def _is_inexact(tensor: Tensor, dtype: torch.dtype) -> bool:
    changed = tensor.to(dtype).to(tensor.dtype) != tensor
    return bool((changed & (tensor > _MASKED)).any())
