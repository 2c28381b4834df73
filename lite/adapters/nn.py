"""The private side of `torch.nn.Module`, and its global hooks."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as module_system
from torch.utils.hooks import RemovableHandle

from lite.adapters import PrivateNames
from lite.adapters.patches import patched

PRIVATE_NAMES: PrivateNames = (
    "torch.nn.Module._compiled_call_impl",
    ("torch.nn.Module", "_parameters"),
    ("torch.nn.Module", "_buffers"),
    ("torch.nn.Module", "_modules"),
    ("torch.nn.Module", "_forward_pre_hooks"),
    ("torch.nn.Module", "_forward_hooks"),
    ("torch.nn.Module", "_non_persistent_buffers_set"),
    ("torch.nn.Module", "_load_state_dict_pre_hooks"),
    ("torch.nn.Module", "_load_state_dict_post_hooks"),
    ("torch.nn.Module", "_metadata"),
    "torch.nn.Module._apply",
    "torch.nn.MultiheadAttention._reset_parameters",
    "torch.nn.Module._load_from_state_dict",
    "torch.nn.modules.module._IncompatibleKeys",
    ("torch._dynamo.eval_frame.OptimizedModule", "_orig_mod"),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper._CHECKPOINT_WRAPPED_MODULE",
)

#: The children in which `torch.compile` and torch's activation checkpointing keep the module that they wrap.
WRAPPER_LEVELS = ("_orig_mod", "_checkpoint_wrapped_module")
#: The dicts that hold a module's tensors and children. Two modules that share them have the same names.
TABLES = ("_parameters", "_buffers", "_modules")
#: Private methods that a parent calls on its child, so a wrapper has to pass them on.
CALLED_BY_PARENTS = ("_apply", "_load_from_state_dict")
#: The methods in which torch's layers initialize their weights. The attention layers keep theirs private.
RESET_METHODS = ("reset_parameters", "_reset_parameters")
#: The attribute in which `layer.compile()`, or an engine, puts what runs in place of a call of the layer.
OWN_CALL = "_compiled_call_impl"


def parameter_table(layer: nn.Module) -> dict[str, Any]:
    """The layer's own parameters. Unlike `setattr`, a write here runs no hook and takes any tensor."""
    return layer._parameters


def buffer_table(layer: nn.Module) -> dict[str, Tensor | None]:
    """The layer's own buffers, as `parameter_table` gives its parameters."""
    return layer._buffers


def unsaved_buffer_names(layer: nn.Module) -> set[str]:
    """The buffers registered with `persistent=False`. `state_dict` would tell too, but it runs the model's hooks."""
    return layer._non_persistent_buffers_set


def load_hooks(layer: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks before and after `load_state_dict`. Nothing public lists them, or removes one from a copy."""
    return layer._load_state_dict_pre_hooks, layer._load_state_dict_post_hooks


def forward_hooks(layer: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks before and after `forward`. Nothing public sets them aside for a while."""
    return layer._forward_pre_hooks, layer._forward_hooks


def uncompiled(module: Any) -> Any:
    """The module inside the wrapper that `torch.compile` returns. Anything else comes back as it is."""
    children = getattr(module, "__dict__", {}).get("_modules", {})
    return children["_orig_mod"] if "_orig_mod" in children else module  # noqa: SIM401  # a scripted one's has no `get`


def layer_versions(state: Any) -> dict[str, Any] | None:
    """What a state dict records about each layer's version, which decides how old keys are read."""
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Any, versions: dict[str, Any] | None) -> None:
    vars(state)["_metadata"] = versions


def incompatible_keys(missing: list[str], unexpected: list[str]) -> Any:
    """The result of `load_state_dict`, which scripts unpack and print."""
    return module_system._IncompatibleKeys(missing, unexpected)


def before_any_load(hook: Callable[[nn.Module], None]) -> AbstractContextManager[None]:
    """Call `hook(module)` before every `load_state_dict`. A module's own hook would go into its pickles."""

    def announcing(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            hook(self)
            return load(self, *args, **kwargs)

        return load_state_dict

    return patched(nn.Module, "load_state_dict", announcing)


def after_own_load(layer: nn.Module, hook: Callable[[nn.Module, Any, str], None] | None) -> None:
    """Call `hook(layer, state, prefix)` once the layer has loaded its own tensors. None removes the hook.

    torch's own load hooks cannot be removed while they run.
    """
    if hook is None:
        vars(layer).pop("_load_from_state_dict", None)
    else:
        vars(layer)["_load_from_state_dict"] = functools.partial(_load_and_tell, layer, hook)


def _load_and_tell(layer: nn.Module, hook: Callable[..., None], state: Any, prefix: str, *others: Any) -> None:
    type(layer)._load_from_state_dict(layer, state, prefix, *others)
    hook(layer, state, prefix)


def on_new_parameter(hook: Callable[[nn.Module, str, Any], Any]) -> RemovableHandle:
    """Call `hook` whenever any module gets a parameter. A constructor offers no other moment to step in."""
    return module_system.register_module_parameter_registration_hook(hook)


def on_new_child(hook: Callable[[nn.Module, str, Any], Any]) -> RemovableHandle:
    """Call `hook` whenever any module gets a child, which may bring parameters that were copied, not registered."""
    return module_system.register_module_module_registration_hook(hook)
