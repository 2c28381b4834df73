"""A call without gradients. Every stage runs all of it, and receives the weights that it lacks, one block at a time.

That costs what it costs under FSDP. In return the output is true on every rank, for any model, and so is all that the
call leaves behind, such as the cache from which `generate` goes on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import without_subclass_overrides
from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

from .adapter import intercepted
from .generators import all_states, set_all_states
from .stages import Weight
from .weights import StageWeights

_CALL = "a forward of a model in a pipeline (outside `whole_weights` it needs all ranks)"


class Evaluation:
    """One call of one of the model's methods. One that calls no layer does not communicate.

    Args:
        module: The model.
        weights: This stage's part of it.
        channel: The ranks along the pipeline.
        job: The job.
    """

    def __init__(self, module: nn.Module, weights: StageWeights, channel: Channel, job: Job) -> None:
        self._module = module
        self._weights = weights
        self._channel = channel
        self._job = job
        #: Taken now, since inside the call the model may hold other forms of them.
        self._tensors: dict[Weight, Tensor] = {weight: weight.tensor for weight in weights.stages.weights}
        self._whole_call = ExitStack()
        self._has_begun = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with intercepted([self._module, *self._weights.stages.parts], self._call_layer), self._whole_call:
            yield

    def _call_layer(self, layer: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._refuse_training()
        if not self._has_begun:
            self._begin()
        part = self._weights.stages.parts.get(layer)
        if part is None or part.block_stage is None:
            return call(*args, **kwargs)
        self._channel.meet(f"{_CALL}, at {part.name}")
        with self._received(part.weights):
            return call(*args, **kwargs)

    def _refuse_training(self) -> None:
        with without_subclass_overrides():
            is_trainable = any(tensor.requires_grad for tensor in self._tensors.values())
        if is_trainable:
            raise MisconfigurationException(
                f"{type(self._module).__name__} is cut into pipeline stages, so a forward with gradients runs only "
                "inside `lite.forward_backward(window, step)`. To evaluate, call it under `torch.no_grad()`."
            )

    def _begin(self) -> None:
        self._has_begun = True
        device = self._job.device
        set_all_states(self._channel.broadcast(_CALL, all_states(device)), device)  # so that all sample alike
        self._weights.state.share(_CALL)
        # The model may use these anywhere, also without calling their layers.
        self._whole_call.enter_context(self._received(self._weights.outside_blocks))

    def _received(self, weights: Sequence[Weight]) -> AbstractContextManager[None]:
        copies = self._weights.copies_of({weight: self._tensors[weight] for weight in weights})
        return self._weights.replaced({weight: nn.Parameter(copy, False) for weight, copy in copies.items()})
