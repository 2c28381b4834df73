"""The patches that let batch normalization use the statistics of all ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from lite.adapters import PrivateNames
from lite.adapters.patches import patched

PRIVATE_NAMES: PrivateNames = (
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle",
)


def replaced_batch_norm(make: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Put `make(original)` in place of `F.batch_norm`, which every layer of this kind calls, subclasses included.

    Changing the layers instead would put Lite into the model's copies and pickles.
    """
    return patched(F, "batch_norm", make)


def replaced_sync_batch_norm(make: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """The same for `SyncBatchNorm.forward`, whose own kernels exist for GPUs only."""
    return patched(nn.SyncBatchNorm, "forward", make)


def ddp_accepting_sync_batch_norm() -> AbstractContextManager[None]:
    """All that this method of DDP does is to refuse a SyncBatchNorm on the CPU."""
    return patched(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda _: lambda *args: None)


def plain_batch_norm_forward(layer: nn.SyncBatchNorm, inputs: Tensor) -> Tensor:
    """The forward of an ordinary BatchNorm, which does the bookkeeping and then calls `F.batch_norm`."""
    return _BatchNorm.forward(layer, inputs)
