"""The mesh's axes and their sizes."""

import math
from collections.abc import Mapping
from dataclasses import replace

from lite.errors import MisconfigurationException
from lite.runtime.job import Job
from lite.runtime.mesh import Axis, replicate_axis, shard_axis

#: The axes along which the samples differ.
DATA_AXES = ("replicate", "shard")
#: The axes over which FSDP splits the weights. To torch they are one dimension, named "shard".
SHARD_AXES = ("shard", "context")
#: The axes along which gradients are averaged. Along the others, ranks that hold one weight have one gradient.
GRADIENT_AXES = ("replicate", *SHARD_AXES)
#: The axes along which the ranks call a stage's layers with the same arguments.
PEER_AXES = ("context", "tensor")
#: The axes within one pipeline stage.
STAGE_AXES = (*GRADIENT_AXES, "tensor")
#: The names that `ModelParallelStrategy` gives to two of them.
FABRIC_AXES = {"data_parallel": "shard", "tensor_parallel": "tensor"}


def strategy_name(job: Job) -> str:
    """For an error. `job` may be that of one pipeline stage."""
    return "fsdp" if job.mesh.size(*DATA_AXES) == job.cluster.world_size else "mesh"


def check_sizes(sizes: Mapping[str, int]) -> None:
    """What can be said without the process count."""
    for name, size in sizes.items():
        if type(size) is not int or not (size > 0 or size == -1):
            raise MisconfigurationException(
                f"`{name}={size!r}` must be a positive number of ranks, or -1 for the rest."
            )


def fit_sizes(sizes: Mapping[str, int], world_size: int) -> dict[str, int]:
    """The sizes with -1 replaced. They must multiply to the process count."""
    spelled = ", ".join(f"{name}={size}" for name, size in sizes.items() if size != 1) or "with every size 1"
    open_axes = [name for name, size in sizes.items() if size == -1]
    if len(open_axes) > 1:
        raise MisconfigurationException(
            f"The mesh {spelled} leaves {' and '.join(open_axes)} open, but only one size may be -1. Give the others."
        )
    fixed = math.prod(size for size in sizes.values() if size != -1)
    if open_axes and world_size % fixed == 0:
        return {**sizes, open_axes[0]: world_size // fixed}
    if fixed == world_size:
        return dict(sizes)
    needed = f"a multiple of {fixed}" if open_axes else fixed
    raise MisconfigurationException(
        f"The mesh {spelled} needs {needed} processes, but the job has {world_size}. Change the sizes or `devices`."
    )


def arrange(sizes: Mapping[str, int]) -> tuple[Axis, ...]:
    """From the outermost axis to the innermost. The more an axis talks, the closer together its ranks are."""
    axes = (
        Axis("pipeline", sizes.get("pipeline", 1), splits_data=False, splits_weights=True),
        replicate_axis(sizes.get("replicate", 1)),
        replace(shard_axis(sizes.get("shard", 1)), has_dtensors=True),
        Axis("context", sizes.get("context", 1), splits_data=False, splits_weights=True, has_dtensors=True),
        Axis("tensor", sizes.get("tensor", 1), splits_data=False, splits_weights=True, has_dtensors=True),
    )
    return tuple(axis for axis in axes if axis.size > 1 or axis.name in DATA_AXES)
