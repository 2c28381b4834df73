"""The ranks of the tensor and context axes join their parts, which is right only if they get the same values."""

import zlib
from typing import Any

from torch import Tensor

from lite.adapters.tensors import in_backward, never_compiled
from lite.errors import CollectiveError
from lite.nested import show_path, walk
from lite.pieces import is_dense
from lite.runtime.job import Job
from lite.train.fingerprints import Fingerprint, fingerprints

from ..axes import PEER_AXES
from ..generators import set_torch_states, torch_states

_CALL = "a forward of a model that is split along the {} axis (outside `whole_weights` it needs all of its ranks)"
#: The calls whose inputs are all compared by value. After them, each power of two is.
_FIRST_CALLS = 8


class Peers:
    """Meets the other ranks at the start of each call of one model.

    Args:
        job: The job along those axes.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._calls = 0
        self._axis = " and ".join(name for name in PEER_AXES if job.mesh.size(name) > 1)
        self._call = _CALL.format(self._axis)

    @never_compiled
    def before_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check that the inputs are the same, and give all ranks the first one's random state, for dropout."""
        if in_backward():  # a recomputation, whose state has been restored
            return
        self._calls += 1
        leaves = walk(dict(enumerate(args)) | kwargs)
        inputs = {show_path(path): leaf for path, leaf in leaves if is_dense(leaf)}
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        compares = self._calls <= _FIRST_CALLS or self._calls.bit_count() == 1
        values = fingerprints({name: _as_floats(tensor) for name, tensor in inputs.items()}) if compares else {}
        states = torch_states(self._job.device)
        checksums = list(map(zlib.crc32, states.values()))
        reports = self._job.channel.meet(self._call, (shapes, values, checksums))
        self._check_inputs([(shapes, values) for shapes, values, _ in reports])
        if any(theirs != checksums for _, _, theirs in reports):
            set_torch_states(self._job.channel.broadcast(self._call, states), self._job.device)

    def _check_inputs(self, reports: list[tuple[dict[str, Any], dict[str, Fingerprint]]]) -> None:
        first_shapes, first_values = reports[0]
        for shapes, values in reports[1:]:
            differing = [name for name in first_shapes | shapes if shapes.get(name) != first_shapes.get(name)]
            differing += [name for name in values.keys() & first_values if not values[name].matches(first_values[name])]
            if differing:
                name = differing[0]
                lines = [str(values.get(name, shapes.get(name))) for shapes, values in reports]
                raise CollectiveError(
                    f"Ranks along the {self._axis} axis compute on the same samples, but gave the model different "
                    f"values for its argument {name}:{self._job.channel.table(lines)}\nTake the batches from a "
                    "loader of `setup_dataloaders`, and do not seed or choose data by `global_rank`."
                )


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
