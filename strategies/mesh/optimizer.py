"""Step, clipping and state of an optimizer whose parameters FSDP has sharded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lite.adapters.tensors import never_compiled, without_subclass_overrides
from lite.handles import ModelHandle, OptimizerHandle
from lite.nested import map_leaves, walk
from lite.pieces import Stored, whole
from lite.runtime.job import Job
from lite.train.registry import Registry

from ..common.probe import StepScope, step_scope
from ..common.replicas import ExtraParameters, average_gradients
from ..common.sharding import is_from_torch
from .adapter import keep_strided
from .axes import GRADIENT_AXES, SHARD_AXES
from .layout import WholeResult, as_piece, gather, is_split, local_gradients, split_axes, split_like
from .model import FSDPModel
from .sharded_tensor import guard, unguarded
from .subjobs import job_along


class FSDPOptimizer(OptimizerHandle):
    """The script's own optimizer steps the shards. Some of its parameters may be whole on every rank.

    Args:
        optimizer: The script's optimizer.
        job: The job.
        job_models: All sharded models of the job.
    """

    sharded = True

    def __init__(self, optimizer: Optimizer, job: Job, job_models: Registry[FSDPModel]) -> None:
        super().__init__(optimizer, job)
        self._job_models = job_models
        self._extra = ExtraParameters(job)
        self._gradient_job = job_along(job, *GRADIENT_AXES)
        #: Any other optimizer gets `Shard`s, which gather a tensor for each operation that needs all of it.
        self._is_elementwise = is_from_torch(optimizer) and step_scope(optimizer, job.device) is StepScope.ELEMENT
        self._follow_shards()

    @property
    def copies(self) -> int:
        return self.job.mesh.size("replicate")

    @property
    def exchanges_in_step(self) -> bool:  # type: ignore[override]
        if not self.models:
            return True
        if self._gradient_job.mesh.world_size == 1 and self.job.mesh.world_size > 1:
            return False
        has_local_gradients = any(model.whole_parameters or model.has_local_gradients for model in self._models)
        return has_local_gradients or bool(self._extra.parameters)

    @property
    def _models(self) -> list[FSDPModel]:
        return cast(list[FSDPModel], self.models)

    # Parameters

    def attach(self, model: ModelHandle) -> None:
        assert isinstance(model, FSDPModel)
        self._follow_shards()
        model.check_optimizer(self.optimizer)
        super().attach(model)

    def add_param_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)
        self._follow_shards()

    def after_linking(self) -> None:
        for model in self._models:
            model.find_whole_parameters()
        if self.models:  # before that, all parameters are whole
            self._find_extra_parameters()

    def _find_extra_parameters(self) -> None:
        self._extra.update(self, lambda parameter: not isinstance(parameter, DTensor))

    def _follow_shards(self) -> None:
        """An optimizer that was made after a forward or inside `whole_weights` has been given other forms of them."""
        shards: dict[int, Any] = {}
        for model in self._job_models:
            model.reshard()
            shards |= model.shards_by_id()
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for position, given in enumerate(group["params"]):
                shard = shards.get(id(given), given)
                group["params"][position] = shard
                if shard is not given and given in state:
                    state[shard] = self._state_like(shard, state.pop(given))
                    for _, leaf in walk(state[shard]):
                        guard(leaf, self.job)
        self._parameter_ids = {id(parameter) for parameter in self.parameters()}
        self._has_several_meshes = len(_split_by_kind({"params": self.parameters()})) > 1

    # Gradients

    def finish_sync(self) -> None:
        super().finish_sync()
        if not self.models:
            self._find_extra_parameters()
        average_gradients(self._extra.parameters, self._gradient_job)

    def gradients(self) -> list[Tensor]:
        return local_gradients(self.parameters())

    def counted_gradients(self) -> list[Tensor]:
        """Each element counts once in each copy of the model, however many of its ranks hold it."""
        positions = {"shard": self.job.mesh.index(*SHARD_AXES), "tensor": self.job.mesh.index("tensor")}
        later_along = {name for name, position in positions.items() if position > 0}
        with without_subclass_overrides():
            axes = [(parameter, split_axes(parameter)) for parameter in self.parameters()]
        # Within a copy, no two ranks have the same part of an expert.
        counted = [parameter for parameter, names in axes if "expert" in names or later_along.issubset(names)]
        return local_gradients(counted)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._bare_tensors() if not set_to_none else without_subclass_overrides():
            self.optimizer.zero_grad(set_to_none)
        for model in self._models:
            model.clear_other_gradients(self._parameter_ids, set_to_none)

    def clip_norm(self, max_norm: float, norm_type: float) -> Tensor:
        with self._on_shards():
            return super().clip_norm(max_norm, norm_type)

    def clip_value(self, limit: float) -> None:
        with self._on_shards():
            super().clip_value(limit)

    def overflowed(self) -> bool:
        with self._on_shards():
            return super().overflowed()

    # Step

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        with self._on_shards():
            for model in self._models:
                model.reshard()  # a forward since the last backward has left the old weights gathered
            if closure is None and self._is_elementwise:
                with self._bare_tensors(), self._groups_of_one_kind():
                    result = super().step(**kwargs)
            else:
                result = super().step(closure, **kwargs)
            for model in self._models:
                model.buffers.after_step()
        return result

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._on_shards():
            if any(model.has_local_gradients for model in self._models):
                self.finish_sync()
            return super().call(method, args, kwargs)

    @contextmanager
    def _on_shards(self) -> Iterator[None]:
        """The optimizer's state is sharded also inside `whole_weights`."""
        with ExitStack() as stack:
            for model in self._models:
                if model.is_whole:
                    stack.enter_context(model.on_shards())
            yield

    @contextmanager
    def _bare_tensors(self, others: Iterable[Any] = ()) -> Iterator[None]:
        """torch's elementwise optimizers are right on bare DTensors, and quicker."""
        parameters = self.parameters()
        with without_subclass_overrides():
            gradients = [parameter.grad for parameter in parameters]
        try:
            with unguarded([*parameters, *gradients, *self._state_values(), *others]):
                yield
        finally:
            self._guard_state()

    def _guard_state(self) -> None:
        """The first step or a load makes the state."""
        for parameter, entry in self.optimizer.state.items():
            for _, value in walk(entry):
                if isinstance(value, DTensor) and isinstance(parameter, DTensor):
                    keep_strided(value, parameter)
                guard(value, self.job)

    def _state_values(self) -> list[Any]:
        return [value for entry in self.optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]

    @contextmanager
    def _groups_of_one_kind(self) -> Iterator[None]:
        """torch's foreach and fused kernels take plain tensors or the shards of one mesh, but no mixture."""
        groups = self.optimizer.param_groups
        if self._extra.parameters or self._has_several_meshes:
            self.optimizer.param_groups = [part for group in groups for part in _split_by_kind(group)]
        try:
            yield
        finally:
            self.optimizer.param_groups = groups

    # State

    def state(self) -> dict[str, Any]:
        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, DTensor):
                return leaf.full_tensor() if isinstance(leaf, WholeResult) else leaf
            return as_piece(leaf) if is_split(leaf) else gather(leaf, self.job.device)

        state: dict[str, Any] = map_leaves(describe, self.optimizer.state_dict())
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        indices = [index for group in state["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, self.parameters(), strict=False))
        entries = {index: self._state_like(parameters.get(index), entry) for index, entry in state["state"].items()}
        settings = whole({**state, "state": {}})
        with self._bare_tensors(leaf for _, leaf in walk(entries)):  # or torch's copies would come out whole
            self.optimizer.load_state_dict(settings | {"state": entries})

    def _state_like(self, parameter: Tensor | None, entry: Any) -> Any:
        """A copy of a parameter's optimizer state, in which each tensor of its shape is sharded as it is."""

        def convert(leaf: Any) -> Any:
            has_values = isinstance(leaf, (Tensor, Stored))
            if not (isinstance(parameter, DTensor) and has_values and leaf.shape == parameter.shape):
                return leaf.clone() if isinstance(leaf, DTensor) else whole(leaf)
            return split_like(parameter, leaf)

        return map_leaves(convert, entry)


def _split_by_kind(group: dict[str, Any]) -> list[dict[str, Any]]:
    by_mesh: dict[object, list[Tensor]] = {}
    for parameter in group["params"]:
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        by_mesh.setdefault(mesh, []).append(parameter)
    return [group | {"params": parameters} for parameters in by_mesh.values()]
