"""The states of torch's generators, which ranks that compute on the same samples keep alike."""

from contextlib import AbstractContextManager
from typing import Any

import torch

#: The state of each global generator, without tensors, so that it is quick to compare and to pickle.
States = dict[str, Any]


def torch_states(device: torch.device) -> States:
    """Those that a model on this device draws from."""
    states = {"torch": torch.get_rng_state().numpy().tobytes()}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device).numpy().tobytes()
    return states


def set_torch_states(states: States, device: torch.device) -> None:
    torch.set_rng_state(_as_tensor(states["torch"]))
    if "cuda" in states:
        torch.cuda.set_rng_state(_as_tensor(states["cuda"]), device)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards they are where they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
