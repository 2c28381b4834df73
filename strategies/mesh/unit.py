"""One of FSDP's units while the job runs: the weights that are gathered and freed together."""

import operator
from collections.abc import Sequence

from torch import Tensor, nn

from lite.adapters.tensors import in_backward, without_subclass_overrides
from lite.collectives.order import Topic
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

from ..common.hooks import GradientHooks
from .adapter import FSDPUnit
from .layout import clear_gradients
from .output_weights import OutputWeight
from .parameters import Engine, ShardedParameter
from .references import redirect, stop_redirecting
from .side_losses import NODE_OWNERS
from .unused_parameters import UnusedParameters

_ADVICE = (
    "A sharded model must run the same units on every rank, in the same order. Name only layers that every rank runs "
    "in `auto_wrap_policy`, let no rank skip a batch or a `backward`, or use "
    "`strategy='ddp_find_unused_parameters_true'`."
)


class Unit:
    """Passes the events in a unit's life on to its parameters.

    Args:
        name: For errors. It is the same on all ranks.
        module: The module that holds the unit's weights.
        engine: What gathers them.
        parameters: The weights.
        hooks: Those of the whole model.
        unused: Likewise.
        job: The job.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        engine: Engine,
        parameters: Sequence[ShardedParameter],
        hooks: GradientHooks,
        unused: UnusedParameters,
        job: Job,
    ) -> None:
        self._name = name
        self.module = module
        self.engine = engine
        self.parameters = parameters
        self.unused = unused
        self.hooks = hooks
        self._job = job
        #: In a backward: each hooked parameter, with the unreduced gradient of earlier passes, which no hook may see.
        self._hooked: dict[ShardedParameter, Tensor | None] | None = None
        self.output_weights: list[OutputWeight] = []
        self._method_follows = False
        self._has_run_backward = False
        self._shard_writes = 0
        engine.report_to(self)

    def gather(self) -> None:
        self._use_gathered()
        self.engine.gather()

    def expect_method(self) -> None:
        """The next call is of a method other than `forward`, which may clear or clip the gradients on the shards."""
        self._method_follows = any(
            parameter.stays_split or parameter.gradient is not None for parameter in self.parameters
        )

    def after_method(self) -> None:
        """It may have returned views of the weights. If it has resized one, the error should come now."""
        for parameter in self.parameters:
            parameter.may_have_views = self.engine.is_gathered
        with without_subclass_overrides():
            is_replaced = any(parameter.writes.is_replaced for parameter in self.parameters)
        if is_replaced:
            self.engine.release()

    def forget_pass(self) -> None:
        """A forward or a backward has ended in an exception."""
        self.engine.forget_pass()
        self.unused.forget()
        self._restore_earlier_gradients()
        self._redirect_gathered()

    # The engine's events, for which FSDP offers no hooks

    def before_forward(self) -> None:
        """The weights may not be gathered yet."""
        is_gathered = self.engine.is_gathered
        for parameter in self.parameters:
            parameter.check_in_model(parameter.gathered if is_gathered else parameter.shard)
        self._use_gathered()

    def before_gather(self) -> None:
        """The all-gather is about to be launched, perhaps ahead of its time."""
        self._announce("weights")
        shard_writes = sum(parameter.shard_writes for parameter in self.parameters)
        if shard_writes != self._shard_writes:
            self._shard_writes = shard_writes
            self.engine.after_write()

    def after_gather(self) -> None:
        """Called without the overrides of tensor subclasses, in a forward or a backward."""
        for parameter in self.parameters:
            parameter.writes.after_gather()
        for weight in self.output_weights:
            weight.after_gather()

    def forward_begins(self) -> None:
        """The weights are gathered."""
        if self._method_follows:
            self._method_follows = False
            self._redirect_gathered()
        NODE_OWNERS.enter(self.engine)

    def after_forward(self) -> None:
        NODE_OWNERS.leave()
        if self.engine.is_gathered:  # otherwise `before_free` has done it
            self._redirect_gathered()

    def before_backward(self) -> None:
        if self.parameters[0].is_whole:
            raise MisconfigurationException(
                "This loss was computed from the sharded model, and its backward runs inside `whole_weights`. Run the "
                "forward and its backward both inside or both outside."
            )
        self._has_run_backward = True
        self._use_gathered()
        if self._hooked is None and isinstance(self.engine, FSDPUnit):
            self.hooks.compare_once()
            with without_subclass_overrides():
                hooked = [parameter for parameter in self.parameters if self.hooks.is_hooked(parameter.name)]
            self._hooked = {parameter: parameter.local_gradient for parameter in hooked}
            clear_gradients([parameter.gathered for parameter in hooked], set_to_none=True)

    def after_gradient(self, position: int) -> None:
        """In place of `after_backward`, from an engine that hands on each parameter's gradient as it arrives."""
        parameter = self.parameters[position]
        self.hooks.compare_once()
        with without_subclass_overrides():
            is_hooked = self.hooks.is_hooked(parameter.name)
        if is_hooked:
            parameter.run_hooks()

    def after_backward(self) -> None:
        """Hooks run now, in one order on all ranks, since the ranks may have used different parameters."""
        if self._hooked:
            used = {parameter.name for parameter in self._hooked if parameter.local_gradient is not None}
            used = self._job.channel.reduce("the gradient hooks of a sharded model", used, operator.or_)
            for parameter in self._hooked:
                if parameter.name in used:
                    parameter.run_hooks()
        self._restore_earlier_gradients()

    def _restore_earlier_gradients(self) -> None:
        hooked, self._hooked = self._hooked, None
        for parameter, earlier in (hooked or {}).items():
            if earlier is not None:
                new = parameter.local_gradient
                with without_subclass_overrides():
                    parameter.gathered.grad = earlier if new is None else earlier + new

    def before_reduce(self) -> None:
        """The unit's gradients are complete, and about to be reduced."""
        if self.unused.before_reduce(self.parameters, self._has_run_backward):
            self._announce("gradients")
        self._has_run_backward = False

    def before_free(self) -> None:
        """The gathered weights are about to be dropped."""
        refusals = []
        weights: list[ShardedParameter | OutputWeight] = [*self.parameters, *self.output_weights]
        with without_subclass_overrides():
            for parameter in weights:
                try:
                    parameter.before_free()
                except MisconfigurationException as refusal:  # the script may go on, so the others are freed properly
                    refusals.append(refusal)
        if any(parameter.writes.has_written_back for parameter in self.parameters):
            self.engine.after_write()
        self._redirect_gathered()
        if refusals:
            raise refusals[0]

    def _announce(self, what: str) -> None:
        call = "backward" if in_backward() else "forward"
        self._job.channel.announce(Topic(call, f"the {what} of {self._name}", _ADVICE))

    def _use_gathered(self) -> None:
        for parameter in self.parameters:
            stop_redirecting(parameter.gathered)

    def _redirect_gathered(self) -> None:
        for parameter in self.parameters:
            redirect(parameter.gathered, parameter.resolve_gathered)
