"""What autosave remembers of the last step, so that it can save that step later: at a stop, or at the job's end."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.checkpoint.capture import Frozen, is_live
from lite.handles import group_settings
from lite.nested import children, rebuilt, walk
from lite.pieces import is_dense
from lite.train.lookup import sharded_tensors
from lite.train.training import Training

#: The most elements that are taken of one tensor.
_SAMPLE_SIZE = 256
_LARGE_BYTES = 1 << 16


class WeightSample:
    """A few evenly spaced elements of each tensor, which show whether the script has rewritten them since.

    A checksum after each step would read all weights, and version counters miss a write through `.data`.
    Taking a sample does not wait for the device.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups = defaultdict(list)
        with torch.no_grad():
            for tensor in tensors:
                count = tensor.numel()
                stride = (count // _SAMPLE_SIZE) | 1  # odd, or it would often hit one column only
                groups[tensor.device, tensor.dtype].append(tensor.as_strided((count // stride,), (stride,)))
            self._values = [torch.cat(views) for views in groups.values()]

    def matches(self, other: "WeightSample") -> bool:
        return self._bytes() == other._bytes()

    def _bytes(self) -> list[bytes]:
        return [values.cpu().view(torch.uint8).numpy().tobytes() for values in self._values]


def local_parameters(modules: Iterable[nn.Module], training: Training) -> list[Tensor]:
    """The tensors in which this rank holds the modules' parameters, or its shards of them."""
    tensors: list[Tensor] = []
    for module in modules:
        shards = sharded_tensors(module, training.models)
        for parameter in module.parameters():
            tensors += shards[id(parameter)].piece.parts.values() if id(parameter) in shards else [parameter]
    return list(filter(_can_be_sampled, tensors))


def _can_be_sampled(value: Any) -> bool:
    return is_dense(value) and not value.is_meta and value.numel() > 0 and 0 not in value.stride()


class EpochEnd:
    """The state as it was when the training loader ran out.

    A stop in the evaluation that follows saves this. The resumed run then does all that the script does between two
    epochs exactly once, whether it steps its scheduler before the evaluation or after it.

    Args:
        state: The script's. Its models, optimizers and other large tensors are not copied, but watched.
        surroundings: As in `Checkpoints.collect`.
        training: The job's models and optimizers.
    """

    def __init__(self, state: dict[str, Any], surroundings: dict[str, Any], training: Training) -> None:
        self.surroundings = surroundings
        self._training = training
        self._modules: list[nn.Module] = []
        self._large_tensors: list[Tensor] = []
        self._settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.state = self._freeze(state)
        self._sample = self._take_sample()

    def _freeze(self, leaf: Any) -> Any:
        pairs = None if is_live(leaf) else children(leaf)
        if pairs is not None:
            return rebuilt(leaf, [(key, self._freeze(value)) for key, value in pairs])
        if isinstance(leaf, Optimizer):
            self._settings += [(group, copy.deepcopy(group_settings(group))) for group in leaf.param_groups]
            return leaf
        if isinstance(leaf, nn.Module) and next(leaf.parameters(), None) is not None:
            self._modules.append(leaf)
            return leaf
        saved = leaf.state_dict() if is_live(leaf) else leaf
        tensors = [value for _, value in walk(saved) if _can_be_sampled(value)]
        self._large_tensors += [value for value in tensors if value.nbytes > _LARGE_BYTES]
        copies = {id(value): value.detach().clone() for value in tensors if value.nbytes <= _LARGE_BYTES}
        copied = copy.deepcopy(saved, {id(value): value for value in tensors} | copies)
        return Frozen(leaf, copied) if is_live(leaf) else copied

    def _take_sample(self) -> WeightSample:
        return WeightSample(local_parameters(self._modules, self._training) + self._large_tensors)

    def is_intact(self) -> bool:
        """Whether all that was not copied is unchanged."""
        return self._sample.matches(self._take_sample())

    def rewind_optimizers(self) -> None:
        """Give them back their learning rates and other settings."""
        for group, settings in self._settings:
            group.update(settings)
