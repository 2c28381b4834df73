"""Importing torch_xla puts its own `clip_grad_norm_` in place of torch's. PEFT imports it wherever it is installed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from lite.adapters.patches import patched


def clipping_through_torch() -> AbstractContextManager[None]:
    """Make torch_xla's function call torch's, which Lite gives unscaled and complete gradients."""
    function = nn.utils.clip_grad_norm_
    if not function.__module__.startswith("torch_xla."):
        return nullcontext()
    # Scripts import functions by name, so replacing the name would come too late.
    return patched(function, "__code__", lambda _: _call_torch.__code__)


def _call_torch(*args: Any, **kwargs: Any) -> Any:
    from torch.nn.utils.clip_grad import clip_grad_norm_  # this code runs with torch_xla's globals

    return clip_grad_norm_(*args, **kwargs)
