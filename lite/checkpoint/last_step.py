"""What autosave remembers of the last step, so that it can save that step later: at a stop, or at the job's end."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lite.adapters.tensors import never_compiled, write_count
from lite.checkpoint.capture import Frozen, is_live, leaves_of
from lite.checkpoint.checks import state_checksum
from lite.handles import ModelHandle, group_settings
from lite.nested import children, rebuilt, walk
from lite.pieces import is_dense
from lite.train.lookup import models_in, sharded_tensors
from lite.train.training import Training
from lite.wrappers import LiteDataLoader
from lite.wrappers.checks import find_model

#: About so many elements are taken of one tensor.
_SAMPLE_SIZE = 256
_LARGE_BYTES = 1 << 16
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightDigest:
    """A few numbers that show whether the script has rewritten some tensors. Taking them does not wait for the device.

    Version counters would not do: they miss a write through `.data`, and count one that puts the old values back.

    Args:
        sampled: Evenly spaced elements are taken of these.
        summed: The bits of these are added up, which shows a change of any single element.
    """

    def __init__(self, sampled: Iterable[Tensor], summed: Iterable[Tensor] = ()) -> None:
        with torch.no_grad():
            self._samples = _joined(map(_sample, sampled))
            self._sums = _joined(map(_sum_of_bits, summed))

    def matches(self, other: "WeightDigest") -> bool:
        """Sums count only if both have them. Checksums are compared, so that NaN equals NaN."""
        if self._sums and other._sums and state_checksum(self._sums) != state_checksum(other._sums):
            return False
        return state_checksum(self._samples) == state_checksum(other._samples)


class _Optimized(NamedTuple):
    """The weights as an optimizer has left them. To sum them twice in each step would cost too much."""

    digest: WeightDigest
    write_counts: list[int]
    updates: int


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    stride = (count // _SAMPLE_SIZE) | 1  # odd, or it would often hit one column only
    return tensor.as_strided((count // stride,), (stride,))


def _sum_of_bits(tensor: Tensor) -> Tensor:
    words = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    words = words.view(_INTEGER_OF_SIZE[words.itemsize])
    return words.sum(dtype=words.dtype).view(1)  # a wider sum would copy the tensor


def _joined(vectors: Iterable[Tensor]) -> list[Tensor]:
    groups = defaultdict(list)
    for vector in vectors:
        groups[vector.device, vector.dtype].append(vector)
    return [torch.cat(group) for group in groups.values()]


class LastStep:
    """Follows the optimizers and `saver.step`, to tell whether this rank's state is still that of a whole step."""

    def __init__(self, state: dict[str, Any], training: Training) -> None:
        self._state = state
        self._training = training
        self._loops = training.accumulation.loops
        #: The optimizer steps since the last `saver.step`.
        self._optimizer_steps = 0
        self._optimized: _Optimized | None = None
        self._rates: list[float] = []
        #: Set after each save, since the script may freeze or replace weights as it trains.
        self.needs_lookup = True
        self.note_saver_step()
        self.needs_lookup = True  # no model has been trained yet

    def modules(self) -> list[nn.Module]:
        return [leaf for leaf in leaves_of(self._state) if isinstance(leaf, nn.Module)]

    def _look_up_weights(self) -> None:
        """Find this rank's part of the trained weights. Others, such as a moving average, may change after a step."""
        setups = self._training.setups
        self._models = models_in(self._state, setups.models)
        self._trained = [model.module for model in self._models if setups.record(model).trained] or self.modules()
        self._names = self._parameter_names()
        self._not_summed = _rarely_written(self._trained)
        self._weights, self._summed = self._local_weights()
        self.needs_lookup = False

    def _local_weights(self) -> tuple[list[Tensor], list[Tensor]]:
        """All of them, and those to be summed. A sample holds the whole of a small one."""
        summed = local_parameters(self._trained, self._training, self._not_summed)
        large = [tensor for tensor in summed if tensor.numel() >= 2 * _SAMPLE_SIZE]
        return local_parameters(self._trained, self._training), large

    def _parameter_names(self) -> list[str]:
        return [name for module in self._trained for name, _ in module.named_parameters()]

    @never_compiled
    def note_optimizer_step(self, models: list[ModelHandle]) -> None:
        if any(model in self._models for model in models):
            self._optimizer_steps += 1
            if self._optimizer_steps >= self._usual_optimizer_steps:
                self._optimized = _Optimized(WeightDigest(self._weights), self._write_counts(), self._loops.updates)

    def note_saver_step(self) -> None:
        if self.needs_lookup:
            self._look_up_weights()
        self._digest = WeightDigest(self._weights, self._summed)
        self._updates = self._loops.updates
        self._counters = {key: _counter(value) for key, value in self._state.items()}
        self._usual_optimizer_steps, self._optimizer_steps = self._optimizer_steps, 0
        self._optimized_before, self._optimized = self._optimized, None
        self._rates_before, self._rates = self._rates, self._learning_rates()

    @property
    def has_trained_since(self) -> bool:
        """Whether a backward or an optimizer step has come since `saver.step`."""
        return self._loops.updates != self._updates

    @property
    def is_next_step_trained(self) -> bool:
        """Whether the optimizers have stepped as often since `saver.step` as in the step before it."""
        return self._optimized is not None and self._optimizer_steps == self._usual_optimizer_steps

    @property
    def is_inside_step(self) -> bool:
        """Whether the loop has trained since `saver.step`, and an optimizer may have yet to step."""
        if self._optimized is None or not self.is_next_step_trained:
            return self.has_trained_since
        return self._loops.updates != self._optimized.updates

    def has_its_weights(self) -> bool:
        """Whether the weights are as the optimizers have left them, if they are done, or else as at `saver.step`."""
        setups = self._training.setups
        if any(model.sharded and setups.record(model).weights_are_whole for model in setups.models):
            return False
        weights, summed = self._local_weights()  # an engine may have moved its shards
        if self._parameter_names() != self._names:
            return False
        if self._optimized is None or not self.is_next_step_trained:
            return self._digest.matches(WeightDigest(weights, summed))
        is_unwritten = self._optimized.write_counts == self._write_counts()
        return is_unwritten and self._optimized.digest.matches(WeightDigest(weights))

    def awaits_only_saver_step(self) -> bool:
        """Whether the script has nothing left to do to the state in this step, such as stepping a scheduler."""
        if self._optimized_before is None or not self._optimized_before.digest.matches(self._digest):
            return False  # it may write to the weights after the optimizers
        if self._rates != self._rates_before and self._rates == self._learning_rates():
            return False
        return all(self._is_up_to_date(key, value) for key, value in self._state.items())

    def _is_up_to_date(self, key: str, value: Any) -> bool:
        if isinstance(value, nn.Module):
            model = find_model(value, self._training)
            return model is not None and model.module in self._trained
        return isinstance(value, (Optimizer, LiteDataLoader)) or _counter(value) != self._counters.get(key)

    def _write_counts(self) -> list[int]:
        if any(model.sharded for model in self._models):  # an engine may write to its shards in any forward
            return []
        return [write_count(tensor) for tensor in self._weights]

    def _learning_rates(self) -> list[float]:
        groups = [group for handle in self._training.setups.optimizers for group in handle.optimizer.param_groups]
        return [group["lr"] for group in groups if isinstance(group.get("lr"), float)]


def _counter(value: Any) -> int | None:
    """How far an entry of the state has counted, where that is plain to see."""
    if isinstance(value, LRScheduler):
        return getattr(value, "last_epoch", None)
    return value if isinstance(value, int) else None


def _rarely_written(modules: list[nn.Module]) -> set[int]:
    """The ids of frozen weights and sparse tables. Reading them would cost more than the optimizer's work on them."""
    layers = [layer for module in modules for layer in module.modules()]
    sparse = {id(layer.weight) for layer in layers if isinstance(layer, _TABLES) and layer.sparse}
    return sparse | {id(weight) for module in modules for weight in module.parameters() if not weight.requires_grad}


def local_parameters(modules: Iterable[nn.Module], training: Training, skipped: Container[int] = ()) -> list[Tensor]:
    """The tensors in which this rank holds the modules' parameters, or its shards of them. `skipped` holds ids."""
    tensors: list[Tensor] = []
    for module in modules:
        shards = sharded_tensors(module, training.models)
        for parameter in module.parameters():
            if id(parameter) in skipped:
                continue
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
        self._digest = self._take_digest()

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

    def _take_digest(self) -> WeightDigest:
        tensors = local_parameters(self._modules, self._training) + self._large_tensors
        return WeightDigest(tensors, tensors)

    def is_intact(self) -> bool:
        """Whether all that was not copied is unchanged."""
        return self._digest.matches(self._take_digest())

    def rewind_optimizers(self) -> None:
        """Give them back their learning rates and other settings."""
        for group, settings in self._settings:
            group.update(settings)
