"""The environment variables through which a launcher tells a process its rank, and when they can be believed."""

import os
from collections.abc import Mapping

import torch
import torch.distributed as dist

from lite.adapters import PrivateNames

PRIVATE_NAMES: PrivateNames = ("torch.cuda._is_in_bad_fork",)

#: The user sets this to 0 where the cluster's variables belong to something else.
SWITCH = "LITE_DETECT_CLUSTER"
#: Set where Lite itself exported the rank variables.
OWN_LAUNCH = "LITE_LAUNCH"
#: How `lite run` hands its flags to the script.
COMMAND_LINE = "LITE_RUN_OPTIONS"
#: Set by `lite run --profile`.
PROFILE_FOLDER = "LITE_RUN_PROFILE"


def detection_is_off(env: Mapping[str, str]) -> bool:
    return env.get(SWITCH, "1").strip().lower() in ("0", "false", "no", "off")


def fork_spoiled_cuda() -> bool:
    """Whether this process's parent had touched CUDA, which `torch.cuda.is_initialized` does not always tell."""
    return bool(torch.cuda._is_in_bad_fork())


def group_rank() -> int | None:
    """This process's rank in torch's default group, if one of several processes is running."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank()
    return None


def process_rank() -> int:
    """This process's rank, for code that has no job to ask. A RANK that is left over from elsewhere does not count."""
    rank = group_rank()
    if rank is not None:
        return rank
    if "WORLD_SIZE" not in os.environ:
        return 0
    if detection_is_off(os.environ) and OWN_LAUNCH not in os.environ:
        return 0
    text = os.environ.get("RANK", "").strip()
    return int(text) if text.isdecimal() else 0
