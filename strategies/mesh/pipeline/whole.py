"""Giving every stage the other stages' weights and taking them away again, for `whole_weights`."""

import zlib

import torch
from torch import Tensor, nn

from lite.adapters.nn import parameter_table
from lite.collectives.channel import Channel
from lite.collectives.packing import to_bytes
from lite.errors import MisconfigurationException

from ...common.placeholders import unseal
from .links import broadcast
from .stages import Weight
from .weights import StageWeights

_CALL = "whole_weights"
_END = "the end of whole_weights"


class WholeModel:
    """The other axes have made this stage's own weights whole before it is made, and shard them after `close`.

    Args:
        module: The model.
        stage_weights: This stage's part of it.
        channel: The ranks along the pipeline.
    """

    def __init__(self, module: nn.Module, stage_weights: StageWeights, channel: Channel) -> None:
        self._module = module
        self._stage_weights = stage_weights
        self._channel = channel
        self._checksums: dict[Weight, int] = {}
        self._forms = {weight: _form(weight.tensor) for weight in stage_weights.stages.weights}

    def open(self) -> None:
        stage_weights = self._stage_weights
        weights = stage_weights.stages.weights
        has_gradient = self._channel.meet(_CALL, [weight.tensor.grad is not None for weight in weights])
        stage_weights.state.share(_CALL)
        for position, weight in enumerate(weights):
            parameter = weight.tensor
            source = weight.stages[0]
            sent: list[Tensor] = [parameter]
            if has_gradient[source][position]:
                sent.append(parameter if parameter.grad is None else parameter.grad)
            values = [broadcast(_CALL, [tensor], source, stage_weights.job)[0] for tensor in sent]
            if weight in stage_weights.absent:
                unseal(parameter)
                parameter.grad = None
                parameter.data = values[0].clone()  # in memory of its own, as `save_pretrained` expects
                parameter.grad = values[1] if len(values) > 1 else None
            self._checksums[weight] = _checksum(parameter)

    def close(self, together: bool) -> None:
        """After an exception the ranks may not be `together`, and each stage keeps its own values."""
        try:
            if together:
                self._agree()
        finally:
            for weight, parameter in self._stage_weights.absent.items():
                if isinstance(weight.tensor, nn.Parameter) and weight.tensor is not parameter:
                    parameter.requires_grad = weight.tensor.requires_grad
                self._stage_weights.free(weight)

    def _agree(self) -> None:
        """What one stage alone has written is kept. If several have, the first one's values are."""
        layers = set(self._module.modules())
        # A layer that has left the model, as an adapter does when it is merged, is simply not used any more.
        used = [weight for weight in self._checksums if any(slot.layer in layers for slot in weight.slots)]
        reports = self._channel.meet(_END, {weight.name: self._report(weight) for weight in used})
        for weight in used:
            checksums = [report.get(weight.name) for report in reports]
            if None in checksums:
                raise MisconfigurationException(
                    f"Inside `whole_weights`, {weight.name} was removed, resized, converted or untied. A pipeline "
                    "cannot keep that. Make this change before `setup` or on a `deepcopy` of the model."
                )
            if len(set(checksums)) > 1:
                writer = next(stage for stage, checksum in enumerate(checksums) if checksum != self._checksums[weight])
                (values,) = broadcast(_END, [weight.tensor], writer, self._stage_weights.job)
                weight.tensor.data.copy_(values)

    def _report(self, weight: Weight) -> int | None:
        """The checksum of its values, or None if it no longer fits its place."""
        held = [parameter_table(layer).get(name) for layer, name in weight.slots]
        if any(tensor is None or _form(tensor) != self._forms[weight] for tensor in held):
            return None
        checksums = {_checksum(tensor) for tensor in set(held) if tensor is not None}
        return checksums.pop() if len(checksums) == 1 else None


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(to_bytes(tensor).cpu().numpy().data)
