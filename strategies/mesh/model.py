"""Forward, gradient reduction and weights of a model that is spread over the shard and tensor axes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lite.adapters.tensors import gradient_hooks, in_backward, never_compiled, without_subclass_overrides
from lite.handles import plain_name
from lite.nested import walk
from lite.pieces import Piece
from lite.runtime.job import Job
from lite.tensors.aliases import StaleViews
from lite.train.registry import Registry

from ..common.buffers import BufferSync
from ..common.gathering import GatheringModel, GatherOrder
from ..common.probe import StepScope, step_scope
from ..common.replicas import average_gradients
from ..common.sharding import refusal
from .axes import GRADIENT_AXES, PEER_AXES, SHARD_AXES, strategy_name
from .context import SplitSequences
from .half_weights import gather_in_half_precision
from .layout import as_piece, clear_gradients, fill, local_gradients
from .modules import layer_names
from .no_shard import NoShardUnit
from .references import Reference
from .sharding import refuse_copy
from .side_losses import NODE_OWNERS
from .subjobs import job_along
from .tensor import ModelTrial, Peers
from .unit import Unit
from .whole_weights import ModuleChanges, make_sharded, make_whole

#: Counts are compared modulo this, so that a difference of one never looks like rounding.
_WRITES_COMPARED = 1000


class FSDPModel(GatheringModel):
    """The root unit stays gathered from a forward to its backward, and goes stale if its shards change meanwhile.

    Args:
        module: The script's model.
        job: The job.
        units: Its units, the root last.
        changes: Made before the model was sharded.
        stale_views: Likewise.
        always_syncs: The strategy's `sync_every_backward`.
        trial: For a model that torch's own styles have split.
        sequences: On a mesh with a context axis.
    """

    sharded = True

    def __init__(
        self,
        module: nn.Module,
        job: Job,
        units: list[Unit],
        changes: ModuleChanges,
        stale_views: StaleViews,
        always_syncs: bool | None,
        trial: ModelTrial | None,
        sequences: SplitSequences | None = None,
    ) -> None:
        super().__init__(module, job)
        self.buffers = BufferSync(module, job)
        self.parameters = [parameter for unit in units for parameter in unit.parameters]
        #: The parameters that FSDP has not sharded, by name. That includes those which the script adds later.
        self.whole_parameters: dict[str, Tensor] = {}
        #: The ranks with which gradients are averaged. Those along the tensor axis have the same ones already.
        self._gradient_job = job_along(job, *GRADIENT_AXES)
        self._peers = Peers(job_along(job, *PEER_AXES)) if job.mesh.size(*PEER_AXES) > 1 else None
        self._sequences = sequences
        self.trial = trial
        self._stale_views = stale_views
        self._units = units
        self._root = units[-1]
        self._hooks = self._root.hooks
        self._watched: dict[str, int] = {}
        #: Whether only some ranks have post-accumulate hooks. None until they have compared.
        self._some_ranks_have_hooks: bool | None = None
        self._always_syncs = always_syncs
        #: Whether FSDP reduces a unit's gradients when its backward ends. Otherwise they stay whole on this rank.
        self._reduces = True
        self._has_second_order_graphs = False
        self._checked_optimizers: Registry[Optimizer] = Registry()

        paths = layer_names(module)
        sharded_units = {unit.module: unit.engine for unit in units if unit.parameters}
        names = {layer: paths.get(layer, "") for layer in sharded_units}
        self._order = GatherOrder(names, job, lambda layer: not sharded_units[layer].is_gathered)
        if trial is None:  # a trial runs in float32
            gather_in_half_precision(units, job)
        self._layer_changes = list(changes.layers.values())
        for layer in self._layer_changes:
            layer.note_additions()
        self.find_whole_parameters()

    def find_whole_parameters(self) -> None:
        forms = self.shards_by_id()
        self.whole_parameters = {
            plain_name(name): parameter
            for name, parameter in self.module.named_parameters()
            if id(parameter) not in forms and not isinstance(parameter, (DTensor, Reference))
        }
        hooked = self.whole_parameters | {parameter.name: parameter.original for parameter in self.parameters}
        ids = {name: id(tensor) for name, tensor in hooked.items()}
        if ids != self._watched:
            self._watched = ids
            self._hooks.watch(hooked)

    def shards_by_id(self) -> dict[int, Tensor]:
        """The shard that each form of a sharded parameter stands for."""
        return {
            id(form): parameter.shard
            for parameter in self.parameters
            for form in (parameter.shard, parameter.gathered, parameter.original)
        }

    def parameter_ids(self) -> set[int]:
        return super().parameter_ids().union(self.shards_by_id())

    # Forward

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        called = self.buffers.before_call(function)
        if self.is_whole:
            return super().call(called, args, kwargs)
        if self._peers is not None and not self._root.engine.is_in_forward:
            self._peers.before_call(args, kwargs)
            if self.trial is not None:
                self.trial.run_once(function, args, kwargs)
        if not torch.compiler.is_compiling():
            self._stale_views.check()
            if inspect.ismethod(function):
                self._root.expect_method()
        try:
            output = self._order.call(self._root.module, called, *args, **kwargs)
        except BaseException:
            self.forget_pass()
            raise
        if self._sequences is not None and not self._root.engine.is_in_forward:
            output = self._sequences.finish_call(output)
        self._after_call(function, output)
        return output

    def sum_over_tokens(self, loss_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
        if self._sequences is None or self.is_whole:
            return loss_of(hidden, labels)
        return self._sequences.sum_over_tokens(loss_of, hidden, labels)

    @never_compiled
    def _after_call(self, function: Callable[..., Any], output: Any) -> None:
        if inspect.ismethod(function):
            self._root.after_method()
        needs_backward = False
        for _, leaf in walk(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                needs_backward = True
                leaf.register_hook(self._notice_second_order)
        if not (torch.is_grad_enabled() and (needs_backward or self._is_trainable())):
            self.reshard()

    def _is_trainable(self) -> bool:
        with without_subclass_overrides():
            return any(parameter.shard.requires_grad for parameter in self.parameters)

    def _notice_second_order(self, gradient: Tensor) -> None:
        """A graph from `create_graph=True` uses the weights in places where FSDP has no hooks to gather them."""
        if torch.is_grad_enabled() and not self._has_second_order_graphs:
            self._has_second_order_graphs = True
            self._root.engine.stay_gathered_in_backward()
            name = type(self.module).__name__
            self.job.say_once(f"`create_graph=True` makes FSDP keep all of {name} gathered during each backward.")

    @never_compiled
    def reshard(self) -> None:
        for unit in self._units:
            unit.engine.release()
        self._stale_views.check()

    @never_compiled
    def forget_pass(self) -> None:
        """A forward or a backward has ended in an exception, and the script may go on."""
        if in_backward():  # activation checkpointing ends a recomputation in this way
            return
        NODE_OWNERS.leave_all()
        for unit in self._units:
            unit.forget_pass()

    # Gradients

    @never_compiled
    def before_backward(self, loss: Tensor) -> None:
        self._hooks.compare_once()
        if self.is_whole:
            return
        reduces = self.syncs or self._reduces_early() or self._has_post_accumulate_hooks()
        self._set_reduces(reduces and not self._has_second_order_graphs)
        if self._has_second_order_graphs:
            for unit in self._units:
                unit.gather()

    def _reduces_early(self) -> bool:
        """True if a backward reduces though more follow before the step, so that no rank holds whole gradients."""
        if self._always_syncs is None:
            return self.job.mesh.size(*SHARD_AXES) > 1 and not self.sync_paused
        return self._always_syncs

    def _has_post_accumulate_hooks(self) -> bool:
        """FSDP calls those after it has reduced a gradient, so it must reduce in every backward."""
        with without_subclass_overrides():
            has_hooks = any(gradient_hooks(parameter.shard)[1] for parameter in self.parameters)
        if self._some_ranks_have_hooks is None:
            self._some_ranks_have_hooks = len(set(self._gradient_job.channel.meet("backward", has_hooks))) > 1
        return has_hooks or self._some_ranks_have_hooks

    @never_compiled
    def after_backward(self) -> None:
        if self.is_whole:
            if self.syncs:
                self._average_whole_gradients()
            return
        if self._has_second_order_graphs or isinstance(self._root.engine, NoShardUnit):
            self.reshard()
        for unit in self._units:
            if isinstance(unit.engine, NoShardUnit):  # FSDP releases its own
                unit.engine.release()
        if self._reduces:
            self._average_whole_gradients()  # now, so that the script finds all gradients complete

    @property
    @never_compiled
    def has_local_gradients(self) -> bool:
        with without_subclass_overrides():
            return any(parameter.gathered.grad is not None for parameter in self.parameters)

    @never_compiled
    def finish_sync(self) -> None:
        if self.has_local_gradients:  # as when the model sat out the end of a window
            self._set_reduces(True)
            with torch.no_grad(), without_subclass_overrides():
                self._root.engine.finish_backward()
            self._root.unused.drop_gradients()
        self._average_whole_gradients()

    def _average_whole_gradients(self) -> None:
        if self.is_whole:
            average_gradients(dict(self.module.named_parameters()), self._gradient_job)
        elif self.whole_parameters:
            average_gradients(self.whole_parameters, self._gradient_job)

    def _set_reduces(self, reduces: bool) -> None:
        if reduces != self._reduces:
            self._reduces = reduces
            for unit in self._units:
                unit.engine.set_reduces(reduces)

    def gradients(self) -> list[Tensor]:
        return local_gradients(self._trained_tensors())

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._trained_tensors(), set_to_none)
        self.clear_other_gradients(None, set_to_none)

    @never_compiled
    def clear_other_gradients(self, shard_ids: set[int] | None, set_to_none: bool) -> None:
        """Clear the gradients that are not on the shards: the unreduced ones, and those inside `whole_weights`."""
        chosen = [parameter for parameter in self.parameters if shard_ids is None or id(parameter.shard) in shard_ids]
        if self.is_whole:
            clear_gradients([parameter.original for parameter in chosen], set_to_none)
        else:
            clear_gradients([parameter.gathered for parameter in chosen], set_to_none)

    def _trained_tensors(self) -> list[Tensor]:
        if self.is_whole:
            return list(self.module.parameters())
        return [*(parameter.shard for parameter in self.parameters), *self.whole_parameters.values()]

    # Optimizers

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._checked_optimizers:
            return
        # One that cannot be tried gets `Shard`s, which give plain PyTorch's result or refuse.
        if step_scope(optimizer, self.job.device) is StepScope.ALL_TENSORS:
            what = f"run {type(optimizer).__name__}: its step needs all gradients at once, and each rank has only parts"
            raise refusal(strategy_name(self.job), what)
        self._checked_optimizers.add(optimizer)

    def before_outside_step(self, optimizer: Optimizer) -> None:
        """Whichever form of the parameters it holds passes its operations on to the shards."""
        if not self.is_whole:
            self.check_optimizer(optimizer)
        if in_backward():  # from a hook, which FSDP calls once that parameter's gradient is complete
            return
        self.find_whole_parameters()
        self.finish_sync()
        self.reshard()
        self.buffers.after_step()

    # Whole weights

    def become_whole(self) -> None:
        if self._root.engine.is_in_forward:
            what = "enter `whole_weights` inside a method of the model. Enter it around that call"
            raise refusal(strategy_name(self.job), what)
        self.reshard()
        self.finish_sync()
        make_whole(self.parameters, self.job)
        for layer in self._layer_changes:
            layer.take_off()
        self.is_whole = True

    def become_sharded(self, together: bool) -> None:
        self.is_whole = False
        for layer in self._layer_changes:
            layer.put_on()
        try:
            make_sharded(self.parameters, self.module, self.job, together)
        finally:
            self.find_whole_parameters()

    def standalone(self) -> nn.Module:
        return self.module if self.is_whole else refuse_copy()

    # State

    def weights(self) -> dict[str, Any]:
        self.reshard()
        state = self.module.state_dict()
        state.update({key: as_piece(value) for key, value in state.items() if isinstance(value, DTensor)})
        return state

    def pieces(self) -> dict[str, Piece]:
        """The parameters that are spread, by their raw names."""
        self.reshard()
        parameters = self.module.named_parameters(remove_duplicate=False)
        return {name: as_piece(parameter) for name, parameter in parameters if isinstance(parameter, DTensor)}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self.reshard()
        named = self.module.named_parameters(remove_duplicate=False)
        shards = {plain_name(name): parameter for name, parameter in named if isinstance(parameter, DTensor)}
        for name, value in weights.items():
            if plain_name(name) in shards:
                fill(shards[plain_name(name)], value)
        super().load_weights({name: value for name, value in weights.items() if plain_name(name) not in shards})

    @never_compiled
    def replicated_weights(self) -> dict[str, Tensor]:
        self.find_whole_parameters()
        parts = dict(self.whole_parameters)
        for parameter in self.parameters:
            parts |= parameter.comparable_parts()
        writes = sum(parameter.shard_writes for parameter in self.parameters) % _WRITES_COMPARED
        return parts | {"the count of writes outside `whole_weights`": torch.tensor(writes, dtype=torch.float64)}

    def private_state(self) -> dict[str, Any]:
        if not self.accumulating:
            return self.buffers.private_state()
        with self.on_shards():
            whole = {name: (tensor.grad, None) for name, tensor in self.whole_parameters.items()}
            sharded = {parameter.name: parameter.pending_gradients() for parameter in self.parameters}
            return whole | sharded | self.buffers.private_state()

    def load_private_state(self, state: dict[str, Any]) -> None:
        state = self.buffers.load_private_state(state)
        self.accumulating = bool(state)
        if not state:
            return
        with self.on_shards():
            for name, tensor in self.whole_parameters.items():
                gradient, _ = state.get(name, (None, None))
                tensor.grad = None if gradient is None else gradient.to(tensor, copy=True)
            for parameter in self.parameters:
                parameter.load_pending_gradients(*state.get(parameter.name, (None, None)))
