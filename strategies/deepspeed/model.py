"""One model and its engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.tensors import in_backward
from lite.errors import MisconfigurationException
from lite.handles import Entry, OptimizerHandle, plain_name
from lite.pieces import take
from lite.runtime.job import Job
from lite.tensors.aliases import StaleViews
from lite.train.registry import Registry, weakly

from ..common.buffers import BufferSync
from ..common.gathering import GatheringModel
from . import adapter
from .gradients import Gradients
from .parameters import ManagedParameter, WeightHistory, layout_of, managed_of
from .runtime import starting
from .shards import Shard


class DeepSpeedModel(GatheringModel):
    """Stages 1 and 2: whole weights, which need an engine only once there is an optimizer.

    Before each step the master weights take over whatever differs in the model's, so no write is lost.
    """

    def __init__(self, module: nn.Module, job: Job, make_config: Callable[[nn.Module], dict[str, Any]]) -> None:
        super().__init__(module, job)
        self._make_config = make_config
        #: The handle of the engine's optimizer, for as long as the script keeps it.
        self.optimizers: Registry[OptimizerHandle] = Registry()
        self.buffers = BufferSync(module, job)
        self._stale_views = StaleViews()
        self._managed: list[Any] = []
        self._has_ended = False
        #: What takes the engine off the model again.
        self._undo = ExitStack()
        self._drop_engine()
        self._go_on_without_optimizer()
        job.cleanup.push(weakly(self._end_with_job))

    # The engine's life

    def _drop_engine(self) -> None:
        self._undo.close()
        self.engine: Any = None
        #: The rest is set while the engine has an optimizer.
        self.zero: Any = None
        self.trained: Gradients | None = None
        self.shards: list[Shard] = []
        #: Each trained parameter's view of the engine's flat weights, and the history of each of those.
        self._flat_views: dict[Tensor, Tensor] = {}
        self._histories: list[tuple[Tensor, WeightHistory]] = []

    def _end_with_job(self, failure: type[BaseException] | None, *_: Any) -> None:
        if failure is not None:  # stopping waits for the device, which may then be waiting for another rank
            return
        self._undo.close()
        self._has_ended = self.engine is not None
        if not self.sharded:
            self._managed = []

    def refuse_if_ended(self) -> None:
        if self._has_ended:
            raise MisconfigurationException(
                "This model's DeepSpeed engine ended with its job. Train and evaluate inside one `run` or `launch`, "
                "and take the weights out with `lite.full_state_dict(model)`."
            )

    def _manage_parameters(self) -> None:
        self._managed = []
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and issubclass(type(parameter), nn.Parameter):
                # Another model, without an optimizer, may have been the first to have it.
                managed = managed_of(parameter) or ManagedParameter(parameter, plain_name(name), self.job)
                managed.guard()
                self._managed.append(managed)
                self._undo.callback(managed.remove)

    def _start_engine(self, optimizer: Optimizer | None) -> None:
        with starting(self.job) as deepspeed:
            entry = Entry(self.module, self.job)
            config = self._make_config(self.module)
            initialize = adapter.with_raw_access(deepspeed.initialize)
            self.engine, *_ = initialize(model=entry, optimizer=optimizer, config=config)
        self._undo.callback(_destroy, self.engine)

    def _make_contiguous(self) -> None:
        """The engine cannot view a channels-last weight flat."""
        with self._stale_views.watching(self.module, self.job.device):
            for parameter in self.module.parameters():
                if not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()

    def _restart(self, optimizer: Optimizer) -> None:
        self._manage_parameters()  # some may have been added or thawed
        self._make_contiguous()
        views = {parameter: adapter.weak_view(parameter) for parameter in optimizer_parameters(optimizer)}
        self._start_engine(optimizer)
        self.zero = adapter.GroupedZero(self.engine)
        self._histories = [(flat, WeightHistory(self.job)) for flat in self.zero.flat_weights]
        for trained, view in views.items():
            self._flat_views[trained] = trained.data
            if (earlier := view()) is not None:  # the script has a view of it from before `setup`
                trained.data = earlier

    def train_with(self, optimizer: Optimizer, expects_unused: bool) -> Gradients:
        """Start an engine that steps this optimizer."""
        with self.on_shards():
            self._restart(optimizer)
            self.buffers.find_buffers()
            names = {parameter: plain_name(name) for name, parameter in self.module.named_parameters()}
            self.shards = [Shard.at(names[position[0]], *position) for position in self.zero.positions()]
            parameters = {shard.name: shard.parameter for shard in self.shards}
            self.trained = Gradients(self.zero, parameters, self.job, expects_unused)
            self._undo.callback(self.trained.close)
            for name, parameter in parameters.items():
                if managed := managed_of(parameter):
                    managed.name = name
                    managed.layout = layout_of(parameter)
                    managed.gradients = self.trained
                    self._undo.callback(setattr, managed, "gradients", None)
            return self.trained

    @property
    def is_in_training(self) -> bool:
        return self.trained is not None and bool(list(self.optimizers))

    def free_unused_engine(self) -> None:
        """The parameters refer to the engine, and it to the model. If a layer keeps an output, whose graph refers to
        the parameters, the garbage collector cannot see that cycle.
        """
        if self.trained is not None and not (self.is_in_training or self.is_whole or self._has_ended):
            self._go_on_without_optimizer()

    def _go_on_without_optimizer(self) -> None:
        self._become_plain()

    def _become_plain(self) -> None:
        """The model stays whole, and still computes."""
        for managed in self._managed:
            managed.remove()
        self._drop_engine()
        self._manage_parameters()

    # Forward and backward

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.buffers.before_call(function)
        if not torch.compiler.is_compiling():
            self._stale_views.check()
        if self.engine is None or self.is_whole or (torch.compiler.is_compiling() and not self.sharded):
            return super().call(function, args, kwargs)
        if self.trained is not None and not in_backward():
            self.trained.script_hooks.expects_backward |= torch.is_grad_enabled()
            self.after_backward()  # the script may have called `loss.backward()` itself
        return self._run(function, args, kwargs)

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The engine's hooks sit on its module. Its own `forward` only adds a backward protocol, and turns autocast off.
        return self.engine.module(function, *args, **kwargs)

    @contextmanager
    def around_backward(self, loss: Tensor, retains_graph: bool) -> Iterator[None]:
        self._require_fit()
        yield
        if self.is_whole:
            self._make_ordinary()

    def after_backward(self) -> None:
        if self.trained is not None and self.trained.unsettled:
            self.trained.settle(self.syncs)

    def finish_sync(self) -> None:
        if self.trained is not None:
            self.trained.settle()

    def gradients(self) -> list[Tensor]:
        return [] if self.trained is None else self.trained.tensors()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.trained is not None:
            self.trained.clear()
        self.module.zero_grad()

    def before_outside_step(self, optimizer: Optimizer) -> None:
        stepped = filter(None, map(managed_of, optimizer_parameters(optimizer)))
        names = [managed.name for managed in stepped if managed.has_hidden_gradient()]
        if names or in_backward():
            raise MisconfigurationException(
                f"This {type(optimizer).__name__} would step {names[:4] or 'the model'} without the gradients that "
                "DeepSpeed averages over the ranks. Pass it to `setup`, and call `step` after the backward on the "
                "optimizer that comes back, or use `strategy='ddp'`."
            )

    # Master weights

    @contextmanager
    def changing_masters(self) -> Iterator[None]:
        """On all ranks, around code that changes the master weights and then copies them to the model's."""
        self._require_fit()
        with ExitStack() as stack:
            for parameter, flat_view in self._flat_views.items():
                if not parameter.is_set_to(flat_view):
                    stack.enter_context(_in_flat_weights(parameter, flat_view))
            for flat, history in self._histories:
                history.add(flat)
            self._update_masters()
            yield

    def _update_masters(self) -> None:
        """Take over the weights that have changed. The others keep the bits that only the master has."""
        for master, weights in self.zero.copies:
            weights = weights.to(master.device)
            master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))

    # Whole weights

    def become_whole(self) -> None:
        self.after_backward()
        self.is_whole = True
        self._make_ordinary()

    def _make_ordinary(self) -> None:
        """A parameter with a gradient keeps the subclass, or its `.grad` would look as if it had none."""
        for managed in self._managed:
            if managed.has_hidden_gradient():
                managed.guard()
            else:
                managed.unguard()

    def become_sharded(self, together: bool) -> None:
        self.is_whole = False
        fits_engine = self._fits_engine()
        if together:
            fits_engine = all(self.job.channel.meet("the end of `whole_weights`", fits_engine))
        if fits_engine:
            self._hand_back()
        else:
            self._become_plain()

    def _hand_back(self) -> None:
        for managed in self._managed:
            managed.guard()

    def _fits_engine(self) -> bool:
        return all(managed.fits_engine() for managed in self._managed)

    def _require_fit(self) -> None:
        for managed in self._managed:
            managed.require_fit()

    # Saving and loading

    def weights(self) -> dict[str, Any]:
        self._stale_views.check()
        return super().weights()

    def replicated_weights(self) -> dict[str, Tensor]:
        weights = {name: weight.detach() for name, weight in super().replicated_weights().items()}
        for group, (_, history) in enumerate(self._histories):
            weights[f"what was written to parameter group {group} outside `whole_weights`"] = history.summary()
        return weights

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        values = {plain_name(name): value for name, value in weights.items()}
        self._load_values(values)
        for shard in self.shards:  # unlike a write, a load leaves none of the master's finer bits
            if self.zero.copies and shard.name in values:
                shard.of(shard.master).copy_(
                    take(values[shard.name], shard.start, shard.stop).to(shard.parameter.dtype)
                )

    def _load_values(self, values: dict[str, Any]) -> None:
        super().load_weights(values)

    def private_state(self) -> dict[str, Any]:
        state = self.buffers.private_state()
        if self.trained is not None and self.trained.pending:
            state["pending"] = self.trained.state()
        return state

    def load_private_state(self, state: dict[str, Any]) -> None:
        if "buffers" in state and "is_due" not in state["buffers"]:  # as earlier versions stored them
            state = {"buffers": {"values": state["buffers"]}}
        self.buffers.load_private_state(state)
        self.accumulating = "pending" in state
        if self.trained is not None:
            self.trained.clear()
            if self.accumulating:
                self.trained.load_state(state["pending"])


def optimizer_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def _in_flat_weights(parameter: Tensor, flat_view: Tensor) -> Iterator[None]:
    """Lend the flat weights to a parameter that lies elsewhere, as after `.data = ...`.

    It stays there, and the flat view gets its values back, since the script may have a view of either.
    """
    own = parameter.data
    earlier = flat_view.clone()
    flat_view.copy_(own)
    try:
        yield
    finally:
        own.copy_(flat_view)
        flat_view.copy_(earlier)
        parameter.data = own


def _destroy(engine: Any) -> None:
    if dist.is_initialized():  # the engine asks for its rank, even here
        adapter.with_raw_access(engine.destroy)()
