"""The weights of an output layer that the tensor axis splits, for a script that computes its own loss from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import without_subclass_overrides, write_count
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

from .axis_group import with_backward
from .layout import gather, split_like
from .modules import layers_in
from .operations import ON_THE_GRADIENT, WITHOUT_VALUES
from .parameters import ShardedParameter
from .references import redirect
from .subjobs import job_along
from .tensor.layers import gathers_output
from .wrapping import repeated_blocks

_ON_THE_SHARD = {*ON_THE_GRADIENT, "data", "data=", "deepcopy", "pickle", "repr", "__setitem__"}


class OutputWeight:
    """While its unit is gathered, `layer.weight` or `layer.bias` is a stand-in that acts as the whole tensor.

    The first operation on its values joins the ranks' parts. All ranks then compute the same gradient, and each keeps
    its part. The layer's own forward takes this rank's part from the table of parameters, and joins nothing.
    """

    def __init__(self, parameter: ShardedParameter, layer: nn.Module, key: str, job: Job) -> None:
        self._parameter = parameter
        self._attributes = vars(layer)
        self._key = key
        self._job = job_along(job, "tensor")
        self._whole: Tensor | None = None

    def after_gather(self) -> None:
        gathered = self._parameter.gathered
        with torch.inference_mode(False):
            nothing = torch.zeros((), dtype=gathered.dtype, device=gathered.device)
            stand_in = self._linked(nothing.expand(gathered.shape))
        redirect(stand_in, self._resolve)
        self._attributes[self._key] = stand_in

    def before_free(self) -> None:
        self._attributes.pop(self._key, None)
        whole, self._whole = self._whole, None
        if whole is not None and write_count(whole):
            raise MisconfigurationException(
                f"The script wrote to a view of {self._parameter.name}, which the tensor axis splits, and that write "
                "is lost. Write through its `.data`, or after the backward."
            )

    def _resolve(self, operation: str) -> Tensor:
        parameter = self._parameter
        is_write = operation.endswith("_") and not operation.endswith("__")
        if operation in WITHOUT_VALUES or operation in _ON_THE_SHARD or is_write or not parameter.engine.is_gathered:
            return parameter.shard  # type: ignore[no-any-return]
        if self._whole is None:
            self._job.channel.meet(f"`{operation}` on {parameter.name} (it needs all ranks along the tensor axis)")
            part: Any = parameter.gathered
            with without_subclass_overrides(), torch.inference_mode(False):
                self._whole = self._linked(gather(part, self._job.device))
        return self._whole

    def _linked(self, values: Tensor) -> Tensor:
        """Whole values with the history of the split weight."""
        weight: Any = self._parameter.gathered

        def backward(gradient: Tensor) -> Tensor:
            with without_subclass_overrides():
                return split_like(weight, gradient)

        with torch.enable_grad():
            return with_backward(weight, lambda _: values.detach(), backward)


def output_weights(model: nn.Module, parameters: Sequence[ShardedParameter], job: Job) -> list[OutputWeight]:
    """Among the root unit's parameters."""
    inside_blocks = layers_in(repeated_blocks(model))
    return [
        OutputWeight(parameter, layer, key, job)
        for parameter in parameters
        for layer, key in parameter.record.holders
        if gathers_output(layer) and layer not in inside_blocks
    ]
