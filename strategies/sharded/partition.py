"""A set of parameters, each of which has one rank for its owner."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor

from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, WindowPosition, plain_name
from lite.runtime.job import Job

from ..common.adapter import after_this_backward
from ..common.parameter_changes import has_new_node
from ..common.transport import shared_memory_of
from .adapter import FairscaleReducer, Owners
from .gradients import GRADIENT_ELSEWHERE, GradientElsewhere, gradient_elsewhere, is_elsewhere
from .memory import SharedMemoryReducer

NAME = "ddp_sharded"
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
        self, parameters: list[Tensor], job: Job, model: ModelHandle | None, window: WindowPosition, hooked: set[int]
    ) -> None:
        self.job = job
        #: The ids of the parameters whose gradients stay on all ranks until the step, for the script's hooks.
        self._hooked = hooked
        self._model = None if model is None else weakref.ref(model)
        self._window = window
        self._reducer = _reducer_for(parameters, job, model)
        self.owners = self._reducer.owners
        self.parameters = self._reducer.parameters
        self._views = [parameter.data for parameter in self.parameters]
        # Gradients by their index: those sent in this backward, those not waited for yet, and those not sent at all.
        self._sent: list[int] = []
        self._in_flight: set[int] = set()
        self._local = {index for index, parameter in enumerate(self.parameters) if parameter.grad is not None}
        #: Whether every gradient is known to be local or on its owner. A script may assign others after a step.
        self._accounted_for = bool(self._local)
        #: By index, one for each parameter that another rank owns.
        self._placeholders = {
            index: gradient_elsewhere(parameter)
            for index, parameter in enumerate(self.parameters)
            if self.owners[parameter] != job.mesh.data_index
        }
        self._waits_by_itself = True
        self._hook_nodes()
        _BY_PARAMETER.update(dict.fromkeys(map(id, parameters), self))

    def _hook_nodes(self) -> None:
        hooks = [
            node.register_prehook(partial(_arriving, weakref.ref(self), index))
            for index, node in enumerate(self._reducer.nodes)
        ]
        self._unhook = weakref.finalize(self, _unhook, hooks + self._reducer.hooks)

    def follow_new_nodes(self) -> None:
        if any(map(has_new_node, self.parameters, self._reducer.nodes)):
            self._unhook()
            self._reducer.hook_present_nodes()
            self._hook_nodes()

    def check_nothing_passed_by(self) -> None:
        """After a backward that sent only some gradients. A cast of a part of the model would look like that."""
        if self._sent:
            nodes = self._reducer.nodes
            unsent = set(range(len(nodes))) - set(self._sent)
            if any(has_new_node(self.parameters[index], nodes[index]) for index in unsent):
                raise changed_form()

    def trainable(self) -> int:
        return sum(map(attrgetter("requires_grad"), self.parameters))

    def local(self) -> list[Tensor]:
        return [self.parameters[index] for index in sorted(self._local)]

    def set_local(self, is_local: Callable[[Tensor], bool]) -> None:
        self._local = {index for index, parameter in enumerate(self.parameters) if is_local(parameter)}
        self._accounted_for = True

    def arriving(self, index: int, new: Tensor) -> Tensor:
        """Called just before autograd adds `new` to a parameter's gradient. Returns what is to be added."""
        self._accounted_for = True
        if index in self._in_flight:
            self._reducer.wait()
        gradient = self.parameters[index].grad
        if gradient is not None:
            if is_elsewhere(gradient):
                self._remove_placeholder(index)
            elif index not in self._local:
                gradient.detach().mul_(self.job.mesh.data_count)  # this average is about to be averaged again
        if self._syncs() and id(self.parameters[index]) not in self._hooked:
            if self._waits_by_itself and not self._sent:  # the script has called `loss.backward()`
                after_this_backward(self.wait_for_sent)
            self._reducer.mark_ready(index)
            self._in_flight.add(index)
            self._sent.append(index)
            self._local.discard(index)
        else:
            self._local.add(index)
        return self._reducer.safe_to_reduce(new)

    def _syncs(self) -> bool:
        model = None if self._model is None else self._model()
        return not self._window.continues if model is None else model.syncs

    def put_off_waiting(self) -> None:
        """Do not wait at the end of the next backward, so that the ranks can first compare what they have sent."""
        self._reducer.put_off_waiting()
        self._waits_by_itself = False

    def sent(self) -> list[Tensor]:
        return [self.parameters[index] for index in self._sent]

    def wait_for_sent(self) -> None:
        """Wait for the gradients that were sent."""
        if self._sent or not self._waits_by_itself:
            self._wait()
            self.mark_as_elsewhere(self._sent)
            self._sent.clear()
            self._waits_by_itself = True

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
            for index in unsent:
                self._reducer.mark_ready(index)
            self._reducer.send_ready()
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

    @property
    def checks_broadcast(self) -> bool:
        """Whether `broadcast` finds out by itself that a rank is in another collective."""
        return isinstance(self._reducer, SharedMemoryReducer)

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
        self._reducer.broadcast_weights()

    def _wait(self) -> None:
        self._reducer.wait()
        self._reducer.resume_waiting()
        self._in_flight.clear()


def _reducer_for(
    parameters: list[Tensor], job: Job, model: ModelHandle | None
) -> FairscaleReducer | SharedMemoryReducer:
    owners = Owners(parameters, job.mesh.group(*job.mesh.data_axes))
    memory = shared_memory_of(job) if all(parameter.is_cpu for parameter in parameters) else None
    if memory is None:
        return FairscaleReducer(owners)
    named = [] if model is None else model.module.named_parameters()
    return SharedMemoryReducer(owners, memory, {id(parameter): plain_name(name) for name, parameter in named})


@contextmanager
def without_placeholders(partitions: Iterable[Partition]) -> Iterator[None]:
    """For code that works on this rank's gradients and passes over those that are None, such as an optimizer's."""
    removed = [(partition, partition.remove_placeholders()) for partition in partitions]
    yield
    for partition, indices in removed:
        partition.mark_as_elsewhere(indices)


def _arriving(reference: "weakref.ref[Partition]", index: int, gradients: Any) -> tuple[Tensor] | None:
    partition = reference()
    (gradient,) = gradients
    if gradient is None or partition is None:
        return None
    return (partition.arriving(index, gradient),)


def _unhook(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
