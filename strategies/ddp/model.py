"""Forward and gradient all-reduce of a model that every rank holds whole."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lite.adapters.tensors import in_backward
from lite.collectives.order import Topic
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, plain_name
from lite.precision import call_with
from lite.runtime.job import Job
from lite.train.registry import Registry

from ..common.buffers import BufferSync, load_own, unlike_rank_zeros
from ..common.hooks import GradientHooks, graph_leaves, refuse_unwatched_hooks
from ..common.parameter_changes import ParameterSnapshot, renew_autograd_node
from ..common.replicas import (
    average_gradients,
    broadcast_state,
    by_position,
    check_same_model,
    copy_from_rank_zero,
    local_gradients,
    mark_averaged,
)
from . import adapter
from .buckets import BucketViews
from .factory import DDPFactory
from .hook_state import hook_state_dict, load_hook_state_dict
from .tracker import GradientTracker

_ADVICE = "Every rank must call `backward` for the same models in the same order."
_requires_grad = attrgetter("requires_grad")


class DDPModel(ModelHandle):
    """A model under torch's DDP, which prepares the all-reduce in its forward. If that was skipped, `backward` does.

    DDP's buckets have the parameters that trained at `setup`, and DDP is made again when one of them is resized,
    removed or frozen. Those that are added or thawed later are all-reduced after each backward.

    Args:
        module: The script's model, on its device.
        job: The run that it belongs to.
        factory: Makes its DDP.
        models: All of the job's models, to which this one adds itself.
        ignored: The names of the parameters and buffers that stay each rank's own.
    """

    def __init__(
        self, module: nn.Module, job: Job, factory: DDPFactory, models: "Registry[DDPModel]", ignored: list[str]
    ) -> None:
        super().__init__(module, job)
        self._factory = factory
        self._models = models
        self._ignored_names = ignored
        #: Whether the running backward reaches only a part of the model, for whose rest DDP would wait.
        self._is_partial_backward = False
        self._retired: DistributedDataParallel | None = None
        self.hooks = GradientHooks(factory.ranks)
        channel = factory.ranks.channel
        topic = Topic("backward", f"the gradients of {channel.order.name_model()}", _ADVICE)
        self._announce = partial(channel.announce, topic)

        # A parameter can be in one DDP only, so one that is shared with an earlier model stays in that model's.
        own = set(map(id, module.parameters()))
        self._lenders = [earlier for earlier in models if own & earlier.trained.keys()]
        for lender in self._lenders:
            lender._follow_resizes()
        borrowed = {key for lender in self._lenders for key in lender.trained}
        self._start_ddp(parameter for parameter in module.parameters() if id(parameter) not in borrowed)
        keeps_all_local = self.ddp is not None and adapter.keeps_buffers_local(self.ddp)
        local_buffers = dict(module.named_buffers()) if keeps_all_local else self._ignored_names
        self.buffers = BufferSync(module, job, local_buffers, factory.ranks)
        models.add(self)
        self._list_parameters()

    # Which parameter goes which way

    def _start_ddp(self, candidates: Iterable[Tensor], *, again: bool = False) -> None:
        offered = {id(parameter): parameter for parameter in candidates}
        #: By id, the parameters that DDP all-reduces or was told to ignore.
        self.trained = {key: parameter for key, parameter in offered.items() if parameter.requires_grad}
        named = list(self.module.named_parameters(remove_duplicate=False))
        left_out = [*self._ignored_names, *(name for name, parameter in named if id(parameter) not in offered)]
        self.ddp: DistributedDataParallel | None = None  # torch's DDP refuses a model that has nothing to train
        self._bucketed: list[Tensor] = []
        if any(id(parameter) in self.trained and name not in left_out for name, parameter in named):
            self.ddp = self._factory.build(self.module, left_out, again=again)
            self._bucketed = adapter.bucketed_parameters(self.ddp)
        elif not again:
            broadcast_state(self.module, self.job, left_out)
        self.finds_unused_parameters = self.ddp is not None and self.ddp.find_unused_parameters
        has_views = self.ddp is not None and self.ddp.gradient_as_bucket_view and self._factory.may_free_buckets
        self._views = BucketViews(self._bucketed) if has_views else None
        self.tracker = GradientTracker(self.ddp, self._bucketed, self._views, self._announce)

    def _restart_ddp(self) -> None:
        assert self.ddp is not None
        adapter.retire(self.ddp)
        self._retired = self.ddp  # the graph of the coming backward may refer to it
        has_local = self.tracker.has_local
        present = self.module.parameters()
        self._start_ddp((parameter for parameter in present if id(parameter) in self.trained), again=True)
        self.tracker.has_local = has_local
        self._list_parameters()

    def _list_parameters(self) -> None:
        for model in self._models:
            model._find_unbucketed()
        self._snapshot = ParameterSnapshot(self.module)
        self.buffers.find_buffers()
        if self._factory.keeps_ranks_alike:
            named = self._snapshot.named.items()
            self.hooks.watch({plain_name(name): tensor for name, tensor in named if id(tensor) not in self.ignored})

    def _find_unbucketed(self) -> None:
        named = self.module.named_parameters(remove_duplicate=False)
        #: The ids of the parameters that the script told DDP to ignore.
        self.ignored = {id(parameter) for name, parameter in named if name in self._ignored_names}
        taken = self.ignored.union(*(model.trained for model in self._models))
        self._unbucketed: dict[str, Tensor] = {
            plain_name(name): parameter
            for name, parameter in self.module.named_parameters()
            if id(parameter) not in taken
        }

    def _resized(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._snapshot.resized().items() if id(tensor) not in self.ignored}

    def _follow_resizes(self) -> None:
        resized = self._resized()
        if not resized:
            return
        check_same_model(self.module, self.job, own_buffers=dict(self.module.named_buffers()))
        known = set(map(id, self._snapshot.parameters))
        added = [parameter for parameter in self.module.parameters() if id(parameter) not in known]
        copy_from_rank_zero([*resized.values(), *added], self.job)  # each rank drew its own new rows
        for parameter in resized.values():
            renew_autograd_node(parameter)
        if self.ddp is not None and any(id(parameter) in self.trained for parameter in resized.values()):
            self._restart_ddp()
        else:
            self._list_parameters()

    def follow_changes(self, loss: Tensor) -> None:
        """Before each backward. In the forward, `functional_call` may have other tensors in the parameters' places."""
        if not self.tracker.is_prepared:
            self._refuse_stale_graph(loss)
        if self._snapshot.is_outdated():
            self._follow_resizes()  # a new snapshot would hide them
            present = set(map(id, self.module.parameters()))
            if all(id(parameter) in present for parameter in self._bucketed) and not self.tracker.is_cut_off():
                self._list_parameters()
            else:
                self._restart_ddp()
        if self.finds_unused_parameters or all(map(_requires_grad, self._bucketed)):
            return
        if any(map(_requires_grad, self._bucketed)):  # a GAN freezes all of a model in turn, which needs nothing
            self._restart_ddp()

    def _refuse_stale_graph(self, loss: Tensor) -> None:
        resized = self._resized()
        if resized and graph_leaves(loss) & set(map(id, resized.values())):
            raise MisconfigurationException(
                f"{[*map(plain_name, resized)][:8]} changed shape after `setup`, and were then used without a call of "
                "the model that `setup` returned. Resize before `setup`, or call that model once, uncompiled."
            )

    # Forward and backward

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.buffers.before_call(function)
        # Without gradients nothing is sent, so each rank may evaluate for as long as it likes.
        if not torch.is_grad_enabled():
            return super().call(function, args, kwargs)
        if torch.compiler.is_compiling():
            return self._call_compiled(function, args, kwargs)
        self._follow_resizes()
        self.hooks.expects_backward = True
        if self.ddp is None:
            return super().call(function, args, kwargs)
        return self._call_ddp(self.ddp, function, *args, **kwargs)

    def _call_compiled(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a compiled wrapper. DDP's forward cannot be traced, so `before_backward` makes up for it."""
        if not (torch.compiler.is_dynamo_compiling() and adapter.may_end_graph()):
            return call_with(self.job.precision, function, args, kwargs)
        adapter.set_active(self.ddp)
        output = call_with(self.job.precision, function, args, kwargs)
        adapter.set_active(None)
        return output

    def _call_ddp(
        self, ddp: DistributedDataParallel, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """DDP prepares only as it returns, and a method of the model may run its own backward before that."""
        arrived_before = self.tracker.count
        views = self._views if self._views is not None and adapter.may_rebuild_buckets(ddp) else None
        gradients = [] if views is None else [parameter.grad for parameter in self._bucketed]

        def run(*args: Any, **kwargs: Any) -> Any:
            if views is not None and not adapter.may_rebuild_buckets(ddp):
                views.after_rebuild(gradients)
            output = function(*args, **kwargs)
            if self.tracker.count != arrived_before:
                adapter.set_next_forward(ddp, syncs=False)
            return output

        adapter.set_next_forward(ddp, syncs=self.syncs)
        output = adapter.forward(ddp, run, *args, **kwargs)
        self.tracker.after_forward(has_prepared=adapter.forward_has_prepared(ddp))
        return output

    def before_backward(self, loss: Tensor) -> None:
        self.hooks.expects_backward = True
        self.buffers.before_backward()
        self._is_partial_backward = False
        # A compiled wrapper or a submodule was called, or the search for unused parameters needs the real loss.
        if self.ddp is not None and self.syncs and (self.finds_unused_parameters or not self.tracker.is_prepared):
            reached = self.trained.keys() & graph_leaves(loss)
            if reached and (self.finds_unused_parameters or len(reached) == len(self.trained)):
                self._call_ddp(self.ddp, lambda: loss)
            else:
                self._is_partial_backward = bool(reached)

    def after_backward(self) -> None:
        self._retired = None
        if self._is_partial_backward:
            self._average_bucketed()
        if self._unbucketed and self.syncs:
            average_gradients(self._unbucketed, self.job)

    # Before the gradients are used

    @property
    def has_local_gradients(self) -> bool:
        """Whether `finish_sync` would communicate."""
        if self._are_bucketed_local() and local_gradients(by_position(self._bucketed)):
            return True
        return bool(self._unbucketed and local_gradients(self._unbucketed))

    def finish_sync(self) -> None:
        if self.ddp is not None and adapter.is_waiting_for_gradients(self.ddp):
            self._refuse_unused_parameters()
        self._factory.check_hook_state()
        if self._are_bucketed_local():
            self._average_bucketed()
        if self._unbucketed:
            average_gradients(self._unbucketed, self.job)

    def before_clipping(self, parameters: list[Tensor]) -> None:
        if self.has_local_gradients and not in_backward():
            own = set(map(id, self._snapshot.parameters))
            if any(id(parameter) in own for parameter in parameters):
                self.finish_sync()

    def before_outside_step(self, optimizer: Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if adapter.ddp_takes_steps(parameters):  # after its own all-reduce
            return
        self.finish_sync_of(parameters)
        taken = set[int]().union(*(model.trained.keys() | model.ignored for model in self._models))
        others = [parameter for parameter in parameters if id(parameter) not in taken]
        if self._factory.keeps_ranks_alike and self._factory.ranks.channel.size > 1:
            refuse_unwatched_hooks(others)
        average_gradients(by_position(others), self.job)
        self.buffers.after_step()

    def finish_sync_of(self, parameters: list[Tensor]) -> None:
        """As `finish_sync`, but also for a step in the backward, when only these parameters have their gradients."""
        if not in_backward():
            self.finish_sync()
            return
        pending = self.trained.keys() - self.ignored - self.hooks.averaged
        average_gradients(by_position(parameter for parameter in parameters if id(parameter) in pending), self.job)

    def _are_bucketed_local(self) -> bool:
        return self.tracker.were_assigned() or self.tracker.has_local

    def _average_bucketed(self) -> None:
        self.tracker.has_local = False
        average_gradients(by_position(self._bucketed), self.job)

    def _refuse_unused_parameters(self) -> None:
        if self.tracker.is_cut_off():
            raise MisconfigurationException(
                "A part of the model was cast, moved or parametrized after `setup`, so DDP did not get its gradients. "
                "Do that before `setup`."
            )
        unused = [
            plain_name(name)
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad and parameter.grad is None
        ]
        what = f"every parameter ({unused[:8]})" if unused else "every parameter that trained at `setup`"
        raise MisconfigurationException(
            f"On rank {self.job.mesh.rank} the loss did not depend on {what}, so DDP could not all-reduce the "
            "gradients. Use `strategy='ddp_find_unused_parameters_true'`, or freeze those parameters before `setup`."
        )

    # State

    def own_parameters(self) -> dict[str, Tensor]:
        """The parameters that the script lets differ between the job's ranks, as post-local SGD does."""
        all_differ = not self._factory.keeps_ranks_alike or self._factory.ranks.channel.size < self.job.mesh.world_size
        named = self._snapshot.named.items()
        return {plain_name(name): tensor for name, tensor in named if all_differ or id(tensor) in self.ignored}

    def replicated_weights(self) -> dict[str, Tensor]:
        if not self._factory.keeps_ranks_alike:
            return {}
        # With a process group of the script's own, only the ranks in it have the same weights, and so the same keys.
        ranks = self._factory.ranks.channel.ranks
        suffix = f" of ranks {ranks}" if len(ranks) < self.job.mesh.world_size else ""
        weights = super().replicated_weights()
        return {name + suffix: weight for name, weight in weights.items() if id(weight) not in self.ignored}

    def private_state(self) -> dict[str, Any]:
        state = super().private_state()
        local = self._unbucketed | (by_position(self._bucketed) if self.tracker.has_local else {})
        if state and not local_gradients(local):
            state["averaged"] = True
        if own := self.own_parameters():
            state["weights"] = unlike_rank_zeros(own, self.job)
        if self._factory.comm_state is not None:
            state["comm_state"] = hook_state_dict(self._factory.comm_state)
        return state | self.buffers.private_state()

    def load_private_state(self, state: dict[str, Any]) -> None:
        super().load_private_state(state)
        self.tracker.has_local = self.accumulating and not state.get("averaged")
        if state.get("averaged"):
            mark_averaged(local_gradients(self._unbucketed).values())
        load_own(self.own_parameters(), state.get("weights", {}))
        if "comm_state" in state and self._factory.comm_state is not None:
            load_hook_state_dict(self._factory.comm_state, state["comm_state"], self.job.device)
        self.buffers.load_private_state(state)
