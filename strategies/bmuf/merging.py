"""Finding the tensors that differ between the ranks, and merging buffers."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from lite.errors import CollectiveError, MisconfigurationException, invalid_choice
from lite.runtime.job import Job
from lite.tensors.checksums import checksums

from ..common.replicas import copy_from_rank_zero

Key = TypeVar("Key")


class BufferMerger:
    """Copies the buffers in `copied` from rank 0, and averages the other floating-point ones."""

    def __init__(self, copied: tuple[str, ...], job: Job) -> None:
        self._copied = copied
        self._job = job
        #: The buffers of all models that were set up.
        self.known_names: set[str] = set()

    def merge(self, buffers: dict[str, Tensor]) -> None:
        for name in sorted(set(self._copied) - self.known_names):  # only now are all the models known
            if not self.known_names:
                raise MisconfigurationException(f"`sync` names {name!r}, but no model has any buffer. Leave it out.")
            raise invalid_choice("sync", name, self.known_names)
        merged = {name: buffer for name, buffer in buffers.items() if name in self._copied or _is_float(buffer)}
        # Constant buffers are left alone: they can be large, and a mean would round them.
        changed = differing("the end of a BMUF block", merged, self._job)
        copy_from_rank_zero([buffer for name, buffer in changed.items() if name in self._copied], self._job)
        averaged = {name: buffer for name, buffer in changed.items() if name not in self._copied}
        if averaged:
            for name, mean in self._job.collectives().all_reduce(averaged).items():
                averaged[name].detach().copy_(mean)


def differing(call: str, tensors: Mapping[Key, Tensor], job: Job) -> dict[Key, Tensor]:
    """The tensors that are not the same on all ranks. Only checksums travel."""
    if not tensors or job.mesh.world_size == 1:
        return {}
    rows = job.channel.meet(call, {key: (tensors[key].shape, total) for key, total in checksums(tensors).items()})
    for key in dict.fromkeys(key for row in rows for key in row):
        shapes = [f"shape {tuple(row[key][0])}" if key in row else "absent" for row in rows]
        if len(set(shapes)) > 1:
            raise CollectiveError(f"BMUF cannot merge {key!r}, which differs:{job.channel.table(shapes)}")
    return {key: tensors[key] for key in rows[0] if any(row[key] != rows[0][key] for row in rows)}


def _is_float(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())
