"""From `accelerator=` and `devices=` to torch devices."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import torch

from lite.errors import (
    MisconfigurationException,
    MisconfigurationRuntimeError,
    MisconfigurationTypeError,
    MisconfigurationValueError,
    choice_name,
    import_extra,
    invalid_choice,
)

Devices = int | str | Sequence[int] | None
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps", "tpu")
_PREFERENCES = {"auto": ["cuda", "mps", "cpu"], "gpu": ["cuda", "mps"]}


def count_devices(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count()  # unlike `is_available`, this leaves the process able to fork
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    if kind == "tpu":
        return int(importlib.util.find_spec("torch_xla") is not None)
    return 1


def gpu_id(device: torch.device) -> str:
    """The same in every process, whichever GPUs each may see, unless NCCL is told that they are on different hosts."""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"


def choose_accelerator(accelerator: object, distributed: bool = False) -> str:
    """One of cpu, cuda, mps and tpu. For a `distributed` job, "auto" passes over MPS, which has no collectives."""
    name = "auto" if accelerator is None else choice_name(accelerator)
    if name not in ACCELERATORS:
        raise invalid_choice("accelerator", accelerator, ACCELERATORS)
    if name == "tpu":
        import_extra("torch_xla", "tpu")
    for kind in _PREFERENCES.get(name, [name]):
        if count_devices(kind) and not (distributed and name == "auto" and kind == "mps"):
            return kind
    raise MisconfigurationRuntimeError(
        f"`accelerator={accelerator!r}` needs hardware that torch {torch.__version__} does not find on this machine. "
        "Check the driver and CUDA_VISIBLE_DEVICES, or pass `accelerator='cpu'` or 'auto'."
    )


def parse_devices(devices: object) -> int | list[int] | None:
    """A count, a list of indices, or None for all that there are."""
    parsed: Any = _parse_text(devices) if isinstance(devices, str) else devices
    if parsed is None or parsed == -1:
        return None
    if type(parsed) is int and parsed > 0:
        return parsed
    is_list = isinstance(parsed, (list, tuple, range)) and all(type(index) is int for index in parsed)
    if is_list and parsed and min(parsed) >= 0 and len(set(parsed)) == len(parsed):
        return list(parsed)
    kind = MisconfigurationValueError if is_list or type(parsed) in (int, str) else MisconfigurationTypeError
    raise kind(
        f"`devices={devices!r}` is not a valid choice. Pass a count (2 or '2'), distinct indices ([0, 1] or '0,1'), "
        "or -1 or 'auto' for all."
    )


def device_count(wanted: int | list[int] | None) -> int | None:
    """How many devices the result of `parse_devices` stands for, if it says."""
    return len(wanted) if isinstance(wanted, list) else wanted


def _parse_text(devices: str) -> object:
    """The value that a flag or an environment variable spells. Text that spells none comes back as it is."""
    text = choice_name(devices).strip("[]")
    if text == "auto":
        return None
    try:
        if "," in text:
            return [int(part) for part in text.rstrip(", ").split(",")]
        return int(text)
    except ValueError:
        return devices


def choose_devices(kind: str, wanted: int | list[int] | None) -> list[torch.device]:
    """This machine's devices, in the order of the local ranks."""
    available = count_devices(kind)
    indices = wanted if isinstance(wanted, list) else list(range(wanted or available))
    if kind == "cpu":
        return [torch.device("cpu")] * len(indices)
    if kind == "tpu":
        if indices != [0]:
            raise MisconfigurationException("Lite supports one TPU device only. Pass `devices=1`.")
        return [torch.device("xla", 0)]
    if max(indices) >= available:
        raise MisconfigurationException(
            f"`devices={wanted!r}` asks for {kind}:{max(indices)}, but this machine has {available} {kind} device(s). "
            "Ask for fewer, or pass `accelerator='cpu'`."
        )
    return [torch.device(kind, index) for index in indices]
