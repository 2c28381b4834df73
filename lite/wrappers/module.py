"""The wrapper around a model."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from lite.adapters.nn import CALLED_BY_PARENTS, TABLES, layer_versions, set_layer_versions
from lite.errors import MisconfigurationException, MisconfigurationTypeError
from lite.handles import ModelHandle, plain_name, uncompiled
from lite.precision import PrecisionPlugin
from lite.runtime.job import Job
from lite.train.loading import load_state_dict
from lite.train.setups import ModelRecord


class LiteModule(nn.Module):
    """What `setup` returns for a model. It runs the model's methods with the job's precision and strategy.

    Attributes read and write through, and names are the plain model's.
    """

    _lite_handle: ModelHandle
    _lite_record: ModelRecord
    _lite_target: nn.Module

    def __init__(self, module: nn.Module, handle: ModelHandle, record: ModelRecord | None = None) -> None:
        # `__setattr__` writes through to the model, so the wrapper's own attributes go straight into its dict.
        attributes = vars(self)
        attributes.update(vars(nn.Module()))
        del attributes["training"]  # the model's is read instead
        # The wrapper shares the model's tables, and so adds no level to any name.
        attributes.update({name: vars(handle.module)[name] for name in TABLES})
        attributes["_lite_handle"] = handle
        attributes["_lite_record"] = record or ModelRecord()
        attributes["_lite_target"] = module if uncompiled(module) is handle.module else handle.module
        self._lite_record.add_wrapper(self)

    @property
    def module(self) -> nn.Module:
        """The model that was passed to `setup`."""
        return self._lite_target

    @property
    def device(self) -> Any:
        """The model's own `device`, or else this rank's."""
        return getattr(self._lite_handle.module, "device", self._lite_handle.job.device)

    @property
    def dtype(self) -> Any:
        """The model's own `dtype`, or else that of its first floating-point parameter."""
        module = self._lite_handle.module
        if hasattr(module, "dtype"):
            return module.dtype
        dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        return next(dtypes, torch.get_default_dtype())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model with these arguments."""
        if not is_compiling():
            record = self._lite_record
            if record.unset is not None:
                record.require_initialized(self._lite_handle)
            if record.inputs is not None:
                record.inputs.before_call(args, kwargs)
            if "labels" in kwargs:  # a compiled model's own hook cannot do this
                self._lite_handle.window.expect_labels(kwargs["labels"])
            if kwargs and kwargs.get("num_items_in_batch") is not None:  # transformers' name
                call = self._lite_handle.call
                if record.balancing is not None:
                    call = functools.partial(record.balancing.call, self._lite_handle)
                output = call(self._lite_target, args, kwargs)
                self._lite_handle.window.note_divisor("num_items_in_batch")
                return output
        if self._lite_record.balancing is not None:
            return self._lite_record.balancing.call(self._lite_handle, self._lite_target, args, kwargs)
        return self._lite_handle.call(self._lite_target, args, kwargs)

    # Hooks are registered on the model itself, so nn.Module's own dispatch would only cost time.
    __call__ = forward

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's state under its plain keys, with torch's arguments. A sharded strategy gives its local view."""
        handle = self._lite_handle
        if not handle.sharded:
            self._lite_record.initialize(handle)
        state = handle.state_dict(*args, **kwargs)
        fills_a_parent = args or kwargs.get("destination") is not None
        if fills_a_parent or all(plain_name(key) == key for key in state):
            return state
        plain = OrderedDict((plain_name(key), value) for key, value in state.items())
        versions = layer_versions(state) or {}
        set_layer_versions(plain, {plain_name(path): version for path, version in versions.items()})
        return plain

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Copy in full weights, through the model's own loading logic. Under a sharded strategy every rank calls this.

        Args:
            state_dict: Whole tensors under the plain model's keys.
            strict: Whether a missing or an unexpected key is an error.
            assign: Must be False, unless the values are DTensors laid out as the model's. They are copied even so.

        Returns:
            The missing and the unexpected keys, as torch's method does.
        """
        if assign and not all(hasattr(value, "device_mesh") for value in state_dict.values()):
            raise MisconfigurationException(
                "`assign=True` would replace the parameters that the optimizer and the strategy hold. "
                "Load before `setup`, or leave `assign` out."
            )
        self._lite_record.note_rewrite()
        return load_state_dict(self._lite_handle, state_dict, strict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, wherever the strategy keeps them. Without `set_to_none` they become zeros."""
        self._lite_handle.zero_grad(set_to_none)
        self._lite_handle.accumulating = False

    def mark_forward_method(self, method: Callable[..., Any] | str) -> None:
        """For Fabric scripts: every method already runs as `forward` does. This only checks that `method` exists."""
        if not (isinstance(method, str) or callable(method)):
            raise MisconfigurationTypeError(f"`mark_forward_method` takes a method or its name, not {method!r}.")
        getattr(self, method if isinstance(method, str) else method.__name__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_lite_") or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        handle = self._lite_handle
        value = getattr(handle.module, name)
        if not inspect.ismethod(value) or value.__self__ is not handle.module:
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                self._lite_record.before_method(handle, name, args, kwargs)
            balancing = self._lite_record.balancing
            result = (
                handle.call(value, args, kwargs) if balancing is None else balancing.call(handle, value, args, kwargs)
            )
            return self if result is handle.module else result

        return method if is_compiling() else functools.wraps(value)(method)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":  # a replacement usually calls the old `wrapper.forward`, which would then recurse
            raise MisconfigurationException("Replace `forward` on the model itself: `model.module.forward = ...`.")
        setattr(self._lite_handle.module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._lite_handle.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._lite_handle.module), "module"})

    def __repr__(self) -> str:
        return f"LiteModule({self._lite_target!r})"

    # Python looks these up on the class, so `__getattr__` cannot pass them on to a Sequential or a ModuleDict.

    def __getitem__(self, key: Any) -> Any:
        return _container(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        _container(self)[key] = value

    def __delitem__(self, key: Any) -> None:
        del _container(self)[key]

    def __contains__(self, key: Any) -> bool:
        return key in _container(self)

    def __iter__(self) -> Any:
        return iter(_container(self))

    def __len__(self) -> int:
        return len(_container(self))

    def __bool__(self) -> bool:
        return bool(self._lite_handle.module)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or pickle keeps the precision, and needs no process group."""
        handle = self._lite_handle
        if not handle.sharded:
            self._lite_record.initialize(handle)
        return _on_its_own, (handle.standalone(), handle.job.precision)


def _container(wrapper: LiteModule) -> Any:
    return wrapper._lite_handle.module


def _on_its_own(module: nn.Module, precision: PrecisionPlugin) -> LiteModule:
    """Users' pickles refer to this function, so it keeps its name and place."""
    device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
    return LiteModule(module, ModelHandle(module, Job.alone(device, precision)))


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: LiteModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._lite_handle.module, name)(*args, **kwargs)
        return self if result is self._lite_handle.module else result

    method.__name__ = name
    return method


def _pass_on_torchs_methods() -> None:
    """The model may override any of nn.Module's methods, and it owns the hooks."""
    for name, member in vars(nn.Module).items():
        inherited = inspect.isfunction(member) and not name.startswith("_") and name not in vars(LiteModule)
        if inherited or name in CALLED_BY_PARENTS:
            setattr(LiteModule, name, _passed_on(name))


_pass_on_torchs_methods()
