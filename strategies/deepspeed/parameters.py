"""A parameter that the engine holds.

The engine keeps the script's parameter objects, but their gradients lie in its own buffers. So each gets a subclass of
its class, whose `.grad` is a placeholder wherever plain PyTorch would have a gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import in_backward, without_subclass_overrides
from lite.collectives.packing import to_bytes
from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.tensors.checksums import checksum

from ..common.placeholders import new_placeholder
from . import adapter
from .gradients import Gradients

#: torch's own descriptor, which goes past the subclass's property.
_RAW_GRAD: Any = vars(Tensor.__base__)["grad"]


class GradientGuard:
    """Comes before a parameter's own class. It has no `__torch_function__`, so operations cost what they did."""

    _lite_managed: "ManagedParameter"

    @property
    def grad(self) -> Any:
        if torch.compiler.is_compiling() or adapter.has_raw_access() or not self._lite_managed.has_hidden_gradient():
            return _RAW_GRAD.__get__(self)
        return self._lite_managed.gradient_placeholder()

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if adapter.has_raw_access():
            _RAW_GRAD.__set__(self, gradient)
        else:
            self._lite_managed.set_gradient(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __repr__(self) -> str:
        with self._lite_managed.unguarded():
            return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with self._lite_managed.unguarded():  # so that the copy has the parameter's own class
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        duplicate = self.__deepcopy__({})  # the parameter may be a view of the engine's memory for a whole group
        vars(duplicate).update(self._lite_managed.script_attributes())
        return duplicate.__reduce_ex__(protocol)


@cache
def with_mixin(mixin: type, own_class: type) -> Any:
    return type(own_class.__name__, (mixin, own_class), {})


def managed_of(parameter: Any) -> Any:
    """The parameter's `ManagedParameter`, or None."""
    return getattr(parameter, "_lite_managed", None)


def is_trained(parameter: Tensor) -> bool:
    """Whether an engine steps this parameter."""
    return getattr(managed_of(parameter), "gradients", None) is not None


class ManagedParameter:
    """Lite's record of one parameter. The parameter has the subclass between `guard` and `unguard`."""

    def __init__(self, parameter: nn.Parameter, name: str, job: Job) -> None:
        self.parameter = parameter
        self.name = name
        self._job = job
        self._own_class = type(parameter)
        #: Set while an optimizer trains the parameter.
        self.gradients: Gradients | None = None
        #: The shape, dtype and device for which the engine has laid it out, if it has.
        self.layout: tuple[Any, ...] | None = None
        vars(parameter).update(_lite_managed=self, __getstate__=self.script_attributes)

    # The parameter's class

    def guard(self) -> None:
        self.parameter.__class__ = with_mixin(GradientGuard, self._own_class)

    def unguard(self) -> None:
        self.parameter.__class__ = self._own_class

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        self.unguard()
        try:
            yield
        finally:
            self.guard()

    def remove(self) -> None:
        """Leave an ordinary parameter, of which the engine knows nothing. Its values must be there."""
        self.unguard()
        self.parameter.__dict__ = self.script_attributes()

    def script_attributes(self) -> dict[str, Any]:
        """All that a pickle of the parameter takes along."""
        return {
            name: value
            for name, value in vars(self.parameter).items()
            if name not in ("_lite_managed", "__getstate__") and not adapter.is_parameter_attribute(name)
        }

    # Values

    def fits_engine(self) -> bool:
        """False after a resize, a cast or a move."""
        return self.layout is None or self.layout == layout_of(self.parameter)

    def require_fit(self) -> None:
        if not self.fits_engine():
            raise MisconfigurationException(
                f"DeepSpeed has laid out {self.name} with the shape, dtype and device that it had at `setup`. Resize "
                "or convert it before `setup`, or inside `lite.whole_weights(model)` and then set up a new optimizer, "
                "or use `strategy='ddp'`."
            )

    # Gradients

    def has_hidden_gradient(self) -> bool:
        """Whether plain PyTorch's `.grad` would be a tensor that this rank does not have."""
        if self.gradients is None:
            return self._job.cluster.world_size > 1 and _RAW_GRAD.__get__(self.parameter) is not None
        return self.gradients.holds(self.name) or (in_backward() and _RAW_GRAD.__get__(self.parameter) is not None)

    def gradient_placeholder(self) -> Tensor:
        if self.gradients is None:
            message = (
                f"`.grad` of {self.name} comes from this rank's samples alone, since DeepSpeed averages only the "
                "gradients of an optimizer that is set up. Pass that to `setup`, or use `strategy='ddp'`."
            )
        else:
            message = (
                f"Under DeepSpeed each rank holds only part of the gradients, so `.grad` of {self.name} has no values, "
                "even inside `whole_weights`. To clip, or for the norm, call `lite.clip_gradients(model, optimizer, "
                "max_norm=...)` in place of torch's functions. A hook from `register_hook` gets the whole gradient. "
                "For anything else use `strategy='ddp'`."
            )
        placeholder = new_placeholder(self.parameter, message)
        # These two are all that `zero_grad(set_to_none=False)` needs.
        vars(placeholder).update(requires_grad_=lambda *_: None, zero_=lambda: self.set_gradient(None))
        return placeholder

    def set_gradient(self, gradient: Tensor | None) -> None:
        if self.gradients is not None:
            is_held = self.gradients.holds(self.name)
            if gradient is None:
                self.gradients.drop(self.name)
            else:
                self.gradients.assign(self.name)
            if is_held:  # the engine may still need it
                return
        with without_subclass_overrides():
            _RAW_GRAD.__set__(self.parameter, gradient)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


class WeightHistory:
    """A checksum of all the values that a whole weight had when the rank took its shard of it, for the replica check.

    The shards alone would not show that the ranks wrote different values.
    """

    def __init__(self, job: Job) -> None:
        self._is_needed = job.check_replicas and job.cluster.world_size > 1
        self._total = torch.zeros((), dtype=torch.int64, device=job.device)

    def add(self, values: Tensor) -> None:
        if self._is_needed:
            self._total += checksum(values).to(self._total.device)

    def clear(self) -> None:
        self._total.zero_()

    def summary(self) -> Tensor:
        return to_bytes(self._total).float()
