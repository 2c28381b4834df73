"""The forward of one micro-batch on one stage."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lite.adapters.nn import forward_hooks
from lite.adapters.patches import temporarily
from lite.errors import CollectiveError
from lite.integrations.transformers_balancing import recorded_router_logits
from lite.nested import walk
from lite.runtime.job import Job

from ...common.adapter import next_node_number
from ..generators import States, set_torch_states, torch_states
from ..modules import tensors_among
from .absent import AbsentTensor, ValuesNeeded, absent_results, cannot_be_cut, fill_in, without_values
from .adapter import intercepted
from .deferred_checks import DeferredChecks
from .side_effects import (
    BlockGraphs,
    Change,
    KeptGraphs,
    Path,
    Snapshot,
    attribute_absent,
    nodes_of,
    shared_state_unchanged,
)
from .stages import Part
from .state import digest
from .weights import StageWeights

_IN_ORDER = "Define a layer that only some windows use next to the blocks that run beside it."
_ONE_CALL = (
    "The stages run in the order in which the blocks are defined, and once for each batch. Call one model once in "
    "`step`, and compute a teacher's or a reference's output before `forward_backward`. Otherwise use the mesh's "
    "`shard` axis in place of `pipeline`."
)
_AFTER_A_CUT = (
    "What `step` and the model do after a stage's last block happens only on later stages. Make such a change outside "
    "`step`, or before the model's first layer runs."
)


class StageEnd(BaseException):
    """Ends the script's `step` where the next stage takes over. No `except Exception` in a model catches it."""


class Call(NamedTuple):
    """What the later stages need in order to skip a layer."""

    name: str
    #: The numbers among its arguments.
    numbers: dict[Any, str]
    #: Its output, and the changes to its arguments, without the tensors' values.
    results: tuple[Any, dict[Path, Change]]
    #: The attributes that it has changed in this or an earlier call, each with its module's name.
    changed_attributes: set[tuple[str, str]]
    #: torch's generators afterwards, if they have moved.
    generators: States | None


@dataclass
class Handover:
    """What goes to the next stage, beside the tensors."""

    #: The layers that have run, on all stages so far.
    calls: list[Call] = field(default_factory=list)
    block: str = ""
    numbers: dict[Any, str] = field(default_factory=dict)
    #: For each tensor that the block is called with, whether it needs a gradient.
    arguments: dict[Path, bool] = field(default_factory=dict)
    #: The logits of all routers so far travel after the arguments. For each, whether it needs a gradient.
    router_logits: list[bool] = field(default_factory=list)
    #: With a window's first batch: the state in which the first stage's generators began it.
    generators: States | None = None
    batch_digest: list[Any] | None = None


class _Phase(Enum):
    SKIPPING = auto()
    COMPUTING = auto()
    ENDED = auto()


class StageView:
    """The job's models, as one stage sees them during a window."""

    def __init__(self, job: Job, models: list[StageWeights]) -> None:
        self.job = job
        self.models = models
        self.parts = {layer: (part, model) for model in models for layer, part in model.stages.parts.items()}
        #: The weights that this stage neither holds nor has a copy of.
        self.missing = {
            weight for model in models for weight, absent in model.absent.items() if weight.tensor is absent
        }
        self.checks = DeferredChecks(job.device)
        self.kept_graphs = KeptGraphs()
        self.kept_graphs.are_expected = any(model.has_hooks for model in models)


class StageForward:
    """Runs `step` from the call of this stage's first block up to that of the next stage's.

    Args:
        view: The models.
        incoming: From the stage before. It is empty on the first stage.
        received: The tensors that came with it.
        checks: Whether the batch is compared with the stage before's.
    """

    def __init__(self, view: StageView, incoming: Handover, received: list[Tensor], checks: bool) -> None:
        self._view = view
        self._device = view.job.device
        self._stage = view.job.mesh.index("pipeline")
        self.is_last = self._stage == view.job.mesh.size("pipeline") - 1
        self._incoming = incoming
        self._checks = checks
        self._phase = _Phase.COMPUTING if self._stage == 0 else _Phase.SKIPPING
        self._skipped = 0
        #: On the last stage, the skipped layers as they were when this stage had passed them.
        self._skipped_layers: dict[str, Snapshot] = {}
        self._graphs = BlockGraphs()
        self._until_the_end = ExitStack()
        self._inside_a_layer = False
        self._with_gradients = torch.is_grad_enabled()
        self._generators = {} if self.is_last else torch_states(self._device)
        #: Leaves, whose gradients go back to the stage before.
        self.received = received
        self.outgoing = Handover(list(incoming.calls), generators=incoming.generators)
        #: For the next stage. The schedule takes them away, so that they are freed once they are sent.
        self.sent: list[Tensor] = []
        #: The schedule puts the next stage's gradients for them in here.
        self.gradients: list[Tensor | None] = []
        self._loss: Tensor | None = None

    @property
    def has_ended(self) -> bool:
        return self._phase is _Phase.ENDED

    def run(self, loss_of: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Return the batch's loss, or before the last stage an empty tensor whose backward uses `gradients`."""
        if self._checks:
            self._check_same_batch(batch)
        view = self._view
        with self._until_the_end as stack:
            stack.enter_context(intercepted(view.parts, self._call_layer))
            for model in view.models:
                stack.enter_context(model.as_absent_tensors(view.missing.intersection(model.outside_blocks)))
            try:
                loss = loss_of(batch)
            except StageEnd:
                return self.link_to_next_stage()
            if not self.is_last or self._phase is _Phase.SKIPPING:
                raise cannot_be_cut("`step` has ended without calling a block of every stage", _ONE_CALL)
            if isinstance(loss, AbsentTensor):
                raise cannot_be_cut(f"the loss needs {loss.origin}")
            self._graphs.check(loss)
            self._refuse_late_settings()
        return loss

    def link_to_next_stage(self) -> Tensor:
        """What stands for the loss on this stage."""
        if self._loss is None:
            anchor = torch.zeros(0, device=self._device, requires_grad=True)  # even a frozen stage has a backward
            self._loss = _Departure.apply(self.gradients, anchor, *self.sent)  # type: ignore[no-untyped-call]
        return self._loss

    def _call_layer(self, layer: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if self._inside_a_layer:
            return call(*args, **kwargs)
        part, _ = self._view.parts[layer]
        if self._phase is _Phase.SKIPPING:
            if self._skipped < len(self._incoming.calls):
                return self._skip(layer, call, args, kwargs)
            self._expect(part, self._incoming.block, self._incoming.numbers, args, kwargs)
            self._take_arguments(part, args, kwargs)
            self._phase = _Phase.COMPUTING
        if part.block_stage == self._stage + 1:
            self._hand_over(part, args, kwargs)
            raise StageEnd
        missing = self._view.missing.intersection(part.weights)
        if missing or part.block_stage not in (None, self._stage):
            stage = missing.pop().stages[0] if missing else part.block_stage
            advice = _ONE_CALL if part.block_stage is not None else f"{_IN_ORDER} {_ONE_CALL}"
            raise cannot_be_cut(f"{part.name} is on stage {stage}, but is called during stage {self._stage}", advice)
        _real_tensors(part, args, kwargs)
        return self._compute(layer, call, args, kwargs)

    def _call(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        self._inside_a_layer = True
        try:
            return call(*args, **kwargs)
        finally:
            self._inside_a_layer = False

    def _compute(self, layer: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        part, model = self._view.parts[layer]
        leaves = _leaves(args, kwargs)
        arguments = Snapshot({0: args, 1: kwargs})
        attributes = Snapshot(part.modules)
        inputs = nodes_of(leaves)
        first_node = next_node_number()
        with nullcontext() if self.is_last else shared_state_unchanged(layer, part.name):
            output = self._call(call, args, kwargs)
        numbers = range(first_node, next_node_number())
        results = output, arguments.changes()
        changed = model.state.note_changes(part, attributes.changed_attributes())
        if self.is_last:
            if part.block_stage is not None:
                self._graphs.add(part.name, numbers, inputs, nodes_of((results, leaves, recorded_router_logits())))
            return output

        kept = self._view.kept_graphs
        kept.add(part.name, inputs + nodes_of(output))
        kept.are_expected |= bool(nodes_of([vars(part.modules[module]).get(name) for module, name in changed]))
        generators = torch_states(self._device)
        moved = generators if generators != self._generators else None
        self._generators = generators
        described = without_values(results, leaves)
        self.outgoing.calls.append(Call(part.name, _numbers(args, kwargs), described, set(changed), moved))
        return output

    # Before this stage

    def _skip(self, layer: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        part, model = self._view.parts[layer]
        recorded = self._incoming.calls[self._skipped]
        self._skipped += 1
        self._expect(part, recorded.name, recorded.numbers, args, kwargs)
        origin = f"the output of {part.name} (which an earlier stage runs)"
        output, changes = absent_results(recorded.results, _leaves(args, kwargs), self._device, origin)
        if changes:
            Snapshot({0: args, 1: kwargs}).apply(changes, origin)
        if forward_hooks(layer)[1] and all(weight in model.absent for weight in part.weights):
            # Its hooks may collect the outputs, so none may be missing. One that logs values works on its own stage.
            weights = self._view.missing.intersection(part.weights)
            only_hooks = temporarily([(vars(layer), "forward", lambda *args, **kwargs: output)])
            with suppress(ValuesNeeded), only_hooks, model.as_absent_tensors(weights):
                self._call(call, args, kwargs)
        for module, name in recorded.changed_attributes:
            self._until_the_end.enter_context(attribute_absent(part.modules[module], name, f"{module}.{name}"))
        if self.is_last and self._view.missing.issuperset(part.weights):
            self._skipped_layers[part.name] = Snapshot({name: part.modules[name] for name in part.unshared}, depth=1)
        if recorded.generators is not None:
            set_torch_states(recorded.generators, self._device)
            self._generators = recorded.generators
        return output

    def _expect(self, part: Part, name: str, numbers: dict[Any, str], args: tuple[Any, ...], kwargs: Any) -> None:
        if part.name != name:
            raise cannot_be_cut(
                f"`step` calls {part.name} where the stage before called {name}",
                "Every stage runs `step`, and all must take the same way through the model.",
            )
        own = _numbers(args, kwargs)
        if own != numbers:
            raise cannot_be_cut(f"{name} gets the arguments {own}, but got {numbers} on the stage before", _AFTER_A_CUT)

    def _refuse_late_settings(self) -> None:
        """The stages that run these layers have stopped before the code that has changed them."""
        for before in self._skipped_layers.values():
            for module, name in before.changed_attributes():
                raise cannot_be_cut(f"{module}.{name} is changed after that layer's stage has ended", _AFTER_A_CUT)

    def _take_arguments(self, part: Part, args: tuple[Any, ...], kwargs: Any) -> None:
        own = {path: leaf for path, leaf in walk((args, kwargs)) if isinstance(leaf, Tensor)}
        if list(own) != list(self._incoming.arguments):
            raise cannot_be_cut(f"an earlier layer has put tensors among the arguments of {part.name}")
        absent = {path for path, tensor in own.items() if isinstance(tensor, AbsentTensor)}
        count = len(own)
        logits = zip(self.received[count:], self._incoming.router_logits, strict=True)
        recorded_router_logits().extend(values.requires_grad_(requires_grad) for values, requires_grad in logits)
        for (path, requires_grad), values in zip(self._incoming.arguments.items(), self.received[:count], strict=True):
            tensor = own[path]
            same_form = (tensor.shape, tensor.dtype) == (values.shape, values.dtype)
            if same_form and isinstance(tensor, AbsentTensor):
                if requires_grad and self._with_gradients and not torch.is_grad_enabled():
                    raise cannot_be_cut(
                        f"{part.name} is called without gradients, but its input needs them",
                        "For activation checkpointing, pass `use_reentrant=False`.",
                    )
                fill_in(tensor, values.requires_grad_(requires_grad).to(tensor.device))
                continue
            if not same_form:
                raise _other_argument(part.name, path)
            if path not in absent:  # otherwise it has just been filled in, under another name
                # The stage before has computed it too, as both do a mask.
                self._view.checks.add(_are_close(tensor, values), partial(_other_argument, part.name, path))
        if self._checks:
            self._view.checks.run()

    def _check_same_batch(self, batch: Any) -> None:
        """The first stage uses its inputs, and the last stage its labels."""
        self.outgoing.batch_digest = digest(tensors_among(batch))
        if self._incoming.batch_digest not in (None, self.outgoing.batch_digest):
            raise CollectiveError(
                f"Rank {self._view.job.mesh.rank} has another batch than the pipeline stage before it. Take the "
                "batches from a loader that went through `setup_dataloaders`, or else give all stages the same ones."
            )

    # After this stage

    def _hand_over(self, part: Part, args: tuple[Any, ...], kwargs: Any) -> None:
        tensors = _real_tensors(part, args, kwargs)
        for tensor in tensors.values():
            if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, "device_mesh"):
                raise cannot_be_cut(
                    f"{part.name} gets a tensor that is sparse, nested or split over ranks",
                    "Only ordinary tensors pass between stages.",
                )
        self.outgoing.block = part.name
        self.outgoing.numbers = _numbers(args, kwargs)
        self.outgoing.arguments = {path: tensor.requires_grad for path, tensor in tensors.items()}
        self.outgoing.router_logits = [logits.requires_grad for logits in recorded_router_logits()]
        self.sent = [*tensors.values(), *recorded_router_logits()]
        self._phase = _Phase.ENDED


class _Departure(torch.autograd.Function):
    """Joins the tensors that are sent into one without elements, whose backward hands them the gradients from there."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor | None], anchor: Tensor, *sent: Tensor) -> Tensor:
        context.gradients = gradients
        context.devices = [tensor.device for tensor in sent]
        return anchor.clone()

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(context.gradients, context.devices, strict=True)
        return None, None, *(None if gradient is None else gradient.to(device) for gradient, device in pairs)


def _numbers(args: tuple[Any, ...], kwargs: Any) -> dict[Any, str]:
    """As text, in which NaN equals itself."""
    return {name: repr(value) for name, value in (*enumerate(args), *kwargs.items()) if isinstance(value, Number)}


def _real_tensors(part: Part, args: tuple[Any, ...], kwargs: Any) -> dict[Path, Tensor]:
    tensors = {path: leaf for path, leaf in walk((args, kwargs)) if isinstance(leaf, Tensor)}
    for tensor in tensors.values():
        if isinstance(tensor, AbsentTensor):
            raise cannot_be_cut(f"{part.name} needs {tensor.origin}")
    return tensors


def _leaves(args: tuple[Any, ...], kwargs: Any) -> list[Any]:
    return [leaf for _, leaf in walk((args, kwargs))]


def _other_argument(block: str, path: Path) -> Exception:
    return cannot_be_cut(
        f"the argument {path[1]!r} of {block} is not what the stage before has computed",
        "Every stage runs the code outside the model's layers, which must give the same on all. Draw random numbers "
        f"from the global generators, and let no layer write into its arguments. {_AFTER_A_CUT}",
    )


def _are_close(own: Tensor, received: Tensor) -> Tensor:
    """GPUs may round differently from each other."""
    received = received.to(own.device)
    if not own.is_floating_point():
        return own.eq(received).all()
    tolerance = max(1e-5, 4 * torch.finfo(own.dtype).eps)
    return own.detach().isclose(received, rtol=tolerance, atol=tolerance, equal_nan=True).all()
