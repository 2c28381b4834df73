"""The state of a communication hook, such as PowerSGD's error feedback, in a checkpoint."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lite.nested import map_leaves, walk

_DATA = (Tensor, int, float, np.ndarray, np.random.RandomState, np.random.Generator, torch.Generator)


def hook_state_dict(state: Any) -> dict[Any, Any]:
    """Its own `state_dict`, or else its entries or attributes that hold data, and so no process group or function."""
    if hasattr(state, "state_dict"):
        return dict(state.state_dict())
    return {
        name: value
        for name, value in _entries(state).items()
        if all(isinstance(leaf, _DATA) for _, leaf in walk(value))
    }


def load_hook_state_dict(state: Any, saved: dict[Any, Any], device: torch.device) -> None:
    """Undo `hook_state_dict`, in place."""
    saved = map_leaves(lambda leaf: leaf.to(device, copy=True) if isinstance(leaf, Tensor) else copy.copy(leaf), saved)
    if hasattr(state, "load_state_dict"):
        state.load_state_dict(saved)
    elif isinstance(state, dict):
        state.update(saved)
    elif isinstance(state, list):
        state[: len(saved)] = saved.values()
    else:
        for name, value in saved.items():
            setattr(state, name, value)


def _entries(state: Any) -> dict[Any, Any]:
    if isinstance(state, dict):
        return state
    if isinstance(state, list):
        return dict(enumerate(state))
    slots = inspect.getmembers(type(state), inspect.ismemberdescriptor)
    return {name: getattr(state, name) for name, _ in slots if hasattr(state, name)} | getattr(state, "__dict__", {})
