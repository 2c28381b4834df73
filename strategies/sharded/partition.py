"""A set of parameters, each of which has one rank for its owner."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lite.collectives.order import Topic
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, WindowPosition
from lite.runtime.job import Job
from lite.train.registry import weakly

from ..common.adapter import after_this_backward
from ..common.parameter_changes import has_new_node
from ..common.sharding import refusal
from ..common.transport import shared_memory_of
from .adapter import FairscaleReducer, Owners, all_trainable
from .gradients import GRADIENT_ELSEWHERE, GradientElsewhere, gradient_elsewhere, is_elsewhere
from .memory import SharedMemoryReducer

NAME = "ddp_sharded"
#: Gradients wait until there are this many bytes. Within a bucket, the order of their arrival does not matter.
_BUCKET_BYTES = 4 << 20
_ADVICE = (
    f"Under {NAME!r} the loss must depend on the same parameters on every rank, in the same order. Let no rank skip a "
    "`backward` or a step, or use `strategy='ddp_find_unused_parameters_true'`."
)
#: An index by the parameter's id. A partition keeps its parameters alive, so an id is not used twice.
_BY_PARAMETER: "weakref.WeakValueDictionary[int, Partition]" = weakref.WeakValueDictionary()


def partition_of(parameter: Tensor) -> "Partition | None":
    return _BY_PARAMETER.get(id(parameter))


def owner_of(parameter: Tensor) -> int | None:
    partition = partition_of(parameter)
    return None if partition is None else partition.owners[parameter]


def changed_form() -> MisconfigurationException:
    return MisconfigurationException(
        f"Under {NAME!r} a parameter cannot change its dtype, device or shape once its optimizer is set up. "
        "Convert or resize the model first, or use `strategy='ddp'`."
    )


class Partition:
    """Parameters of one dtype and one model. A gradient is either local to each rank, or averaged and on its owner.

    Each gradient is marked ready as it arrives, so any number of forward and backward passes may come in any order,
    in training or evaluation mode. Once it has gone to its owner, the other ranks have a placeholder in `.grad`.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        names: list[str],
        job: Job,
        model: ModelHandle | None,
        window: WindowPosition,
        hooked: set[int],
    ) -> None:
        self.job = job
        #: The ids of the parameters whose gradients stay on all ranks until the step, for the script's hooks.
        self._hooked = hooked
        self._model = None if model is None else weakref.ref(model)
        self._window = window
        owners = Owners(parameters, job.mesh.group(*job.mesh.data_axes))
        memory = shared_memory_of(job) if all(parameter.is_cpu for parameter in parameters) else None
        self._reducer = FairscaleReducer(owners) if memory is None else SharedMemoryReducer(owners, memory)
        self.owners = owners.by_parameter
        self.parameters = parameters
        self._names = names
        self._model_name = job.channel.order.name_model()
        self._views = [parameter.data for parameter in self.parameters]
        # Gradients by their index: those sent in this backward, those not waited for yet, and those not sent at all.
        self._sent: list[int] = []
        self._in_flight: set[int] = set()
        self._local = {index for index, parameter in enumerate(self.parameters) if parameter.grad is not None}
        #: Those of the sent ones that wait for their bucket to fill.
        self._bucket: list[int] = []
        self._bucket_bytes = 0
        # In shared memory each owner adds up its own gradients, so all should get some at once.
        self._full_bucket_bytes = _BUCKET_BYTES * (1 if memory is None else memory.size)
        #: Whether every gradient is known to be local or on its owner. A script may assign others after a step.
        self._accounted_for = bool(self._local)
        #: By index, one for each parameter that another rank owns.
        self._placeholders = {
            index: gradient_elsewhere(parameter)
            for index, parameter in enumerate(self.parameters)
            if self.owners[parameter] != job.mesh.data_index
        }
        #: False inside `lite.backward`, which knows the outermost backward from those of reentrant checkpoints.
        self.waits_by_itself = True
        self._hook_nodes()
        _BY_PARAMETER.update(dict.fromkeys(map(id, parameters), self))

    def _hook_nodes(self) -> None:
        with all_trainable(self.parameters):
            self._nodes = [get_gradient_edge(parameter).node for parameter in self.parameters]
        hooks = ExitStack()
        for index, node in enumerate(self._nodes):
            hooks.enter_context(node.register_prehook(partial(weakly(self._arriving), index)))
            hooks.enter_context(node.register_hook(weakly(self._arrived)))
        self._unhook = weakref.finalize(self, hooks.close)

    def follow_new_nodes(self) -> None:
        if any(map(has_new_node, self.parameters, self._nodes)):
            self._unhook()
            self._hook_nodes()

    def local(self) -> list[Tensor]:
        return [self.parameters[index] for index in sorted(self._local)]

    def set_local(self, is_local: Callable[[Tensor], bool]) -> None:
        self._local = {index for index, parameter in enumerate(self.parameters) if is_local(parameter)}
        self._accounted_for = True

    def _arriving(self, index: int, gradients: Any) -> tuple[Tensor] | None:
        """Called just before autograd adds to a parameter's gradient. Returns what is to be added."""
        (new,) = gradients
        if new is None:
            return None
        self._accounted_for = True
        if index in self._in_flight:
            self._wait()
        gradient = self.parameters[index].grad
        if gradient is not None:
            if is_elsewhere(gradient):
                self._remove_placeholder(index)
            elif index not in self._local:
                gradient.detach().mul_(self.job.mesh.data_count)  # this average is about to be averaged again
        if self._syncs() and id(self.parameters[index]) not in self._hooked:
            if self.waits_by_itself and not self._sent:
                after_this_backward(self.end_backward)
            self._add_to_bucket(index)
            self._in_flight.add(index)
            self._sent.append(index)
            self._local.discard(index)
        else:
            self._local.add(index)
        return (self._reducer.safe_to_reduce(new),)

    def _syncs(self) -> bool:
        model = None if self._model is None else self._model()
        return not self._window.continues if model is None else model.syncs

    def _add_to_bucket(self, index: int) -> None:
        self._bucket.append(index)
        self._bucket_bytes += self.parameters[index].nbytes

    def _arrived(self, *_: Any) -> None:
        """Called just after autograd has added to a parameter's gradient."""
        if self._bucket_bytes >= self._full_bucket_bytes:
            self._send_bucket()

    def _send_bucket(self) -> None:
        # An exception may have ended the backward before a gradient was there.
        indices = sorted(index for index in self._bucket if self.parameters[index].grad is not None)
        self._bucket = []
        self._bucket_bytes = 0
        if not indices:
            return
        parameters = [self.parameters[index] for index in indices]
        if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters):
            raise refusal(NAME, "reduce sparse gradients")
        names = ", ".join(self._names[index] for index in indices)
        self.job.channel.announce(Topic("backward", f"the gradients of {self._model_name}: {names}", _ADVICE))
        self._reducer.send(parameters)

    def end_backward(self) -> None:
        if 0 < len(self._sent) < len(self.parameters):  # a cast of a part of the model would look like this
            unsent = set(range(len(self.parameters))) - set(self._sent)
            if any(has_new_node(self.parameters[index], self._nodes[index]) for index in unsent):
                raise changed_form()
        self.wait_for_sent()

    def wait_for_sent(self) -> None:
        """Wait for the gradients that were sent."""
        self.waits_by_itself = True
        if self._sent:
            self._wait()
            self.mark_as_elsewhere(self._sent)
            self._sent.clear()

    def mark_as_elsewhere(self, indices: Iterable[int]) -> None:
        """These gradients have been averaged, and lie on their owners."""
        for index in indices:
            placeholder = self._placeholders.get(index)
            if placeholder is not None and self.parameters[index].grad is None:
                try:
                    self.parameters[index].grad = placeholder
                except RuntimeError as error:  # torch checks the dtype, the device and the shape
                    raise changed_form() from error

    def remove_placeholders(self) -> list[int]:
        """Set the gradients that lie elsewhere to None, and return their indices."""
        indices = [index for index, weight in enumerate(self.parameters) if type(weight.grad) is GradientElsewhere]
        for index in indices:
            self._remove_placeholder(index)
        return indices

    def _remove_placeholder(self, index: int) -> None:
        if index not in self._placeholders:  # the script has computed this rank's gradient from another rank's
            raise MisconfigurationException(GRADIENT_ELSEWHERE)
        self.parameters[index].grad = None

    @property
    def has_local_gradients(self) -> bool:
        return bool(self._local) or not self._accounted_for

    def finish(self) -> None:
        """Leave every gradient averaged and on its owner only."""
        self.wait_for_sent()
        if self.has_local_gradients:
            with without_placeholders([self]):
                self._send_the_rest()

    def _send_the_rest(self) -> None:
        if not self._accounted_for:
            self._find_assigned_gradients()
        unsent = [index for index in self._local if self.parameters[index].grad is not None]
        self._local.clear()
        if unsent:
            for index in sorted(unsent):
                self._add_to_bucket(index)
            self._wait()
            self.mark_as_elsewhere(unsent)

    def _find_assigned_gradients(self) -> None:
        """No backward has reached the reducer. A gradient on another rank than its owner then came another way.

        The script assigned it, as from `autograd.grad`, or a cast of the model has replaced autograd's nodes.
        """
        rank = self.job.mesh.data_index
        misplaced = [
            index
            for index, parameter in enumerate(self.parameters)
            if parameter.grad is not None and self.owners[parameter] != rank
        ]
        self._local = self.job.channel.reduce("the reduction of assigned gradients", set(misplaced), or_)
        for index in self._local:
            if self.parameters[index].grad is None:
                self.parameters[index].grad = torch.zeros_like(self.parameters[index])
        self._accounted_for = bool(self._local)

    def gradients_used(self) -> None:
        """Called after a step."""
        self._accounted_for = False

    def broadcast(self) -> None:
        """Send each owner's new weights to the other ranks."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() == view.data_ptr():
                continue
            # `parameter.data = ...` took it out of the flat buffer.
            if (parameter.dtype, parameter.device, parameter.shape) != (view.dtype, view.device, view.shape):
                raise changed_form()
            parameter.data = view.copy_(parameter.data)
        self.job.channel.announce(Topic("optimizer.step", f"the weights of {self._model_name}", _ADVICE))
        self._reducer.broadcast_weights()

    def _wait(self) -> None:
        self._send_bucket()
        self._reducer.wait()
        self._in_flight.clear()


@contextmanager
def without_placeholders(partitions: Iterable[Partition]) -> Iterator[None]:
    """For code that works on this rank's gradients and passes over those that are None, such as an optimizer's."""
    removed = [(partition, partition.remove_placeholders()) for partition in partitions]
    yield
    for partition, indices in removed:
        partition.mark_as_elsewhere(indices)
