"""The strategy itself: it arranges the ranks, and applies the parallelisms to a model in order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.distributed import local_dtensor_generators
from lite.errors import MisconfigurationException, check_count, choice_name, invalid_choice
from lite.fabric.policies import layers_chosen_by
from lite.handles import Entry, ModelHandle, OptimizerHandle, plain_name
from lite.integrations.torchao import is_low_bit_optimizer
from lite.runtime.cluster import Cluster
from lite.runtime.mesh import Axis
from lite.strategy import MicroBatches, Strategy
from lite.tensors.aliases import StaleViews
from lite.train.registry import Registry

from ..common.placeholders import guarded_data_assignment
from ..common.replicas import check_same_model
from ..common.sharding import refusal
from .activation_checkpointing import recompute_in_backward
from .adapter import policy_classes
from .axes import GRADIENT_AXES, STAGE_AXES, arrange, check_sizes, fit_sizes, strategy_name
from .connections import Connections
from .context import ContextAxis, SplitSequences
from .direct_calls import route_direct_calls
from .expert import ExpertPlan, SpreadExperts, check_expert_plan, check_expert_size, resolve_expert_plan
from .low_bit_optimizer import LowBitOptimizer
from .model import FSDPModel
from .no_shard import NoShardUnit
from .optimizer import FSDPOptimizer
from .parameters import Engine
from .pipeline import check_block_names
from .sharding import ShardOptions, apply_sharding, check_shardable, make_units, split_without_fsdp
from .side_losses import NODE_OWNERS
from .subjobs import job_along
from .tensor import ModelTrial, Plan, TensorAxis, check_plan, resolve_plan, split_layers, trial_of_plan
from .whole_weights import ModuleChanges
from .wrapping import repeated_blocks

Policy = Collection[type[nn.Module]] | type[nn.Module] | Callable[..., bool]


class _TensorSetup(NamedTuple):
    """How one model is split along the tensor axis."""

    plan: Plan
    axis: TensorAxis
    trial: ModelTrial | None


_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
#: Fabric's arguments that have another place here.
_ELSEWHERE = {
    "mixed_precision": "Pass `precision=` to LightningLite",
    "activation_checkpointing": "Pass the classes as `activation_checkpointing_policy`",
}


class MeshStrategy(Strategy):
    """Arranges the ranks along six axes. All sizes but `expert` multiply to the process count, and one may be -1.

    Args:
        replicate: The number of copies of the model, each with samples of its own.
        shard: Over how many ranks, each with samples of its own, the rows of every weight are split, as by FSDP.
        tensor: Over how many ranks the layers in `tensor_plan` are split. These ranks compute on the same samples.
        pipeline: Into how many stages the model's blocks are cut.
        context: Over how many ranks the tokens of each sequence are split. They get the same samples, and shard the
            weights too.
        expert: Over how many of the ranks that shard the weights each layer's experts are spread. It adds no processes.
        expert_plan: From patterns of names to "experts", for a layer that is called with tokens, their experts' indices
            and their weights, or to "divide", for its attribute that counts them. The default is the model's own plan.
        tensor_plan: From patterns of layer names to "colwise", "rowwise" or torch's styles. The default is the
            model's own plan.
        pipeline_cuts: The name of the first block of each stage but the first. By default the stages are balanced by
            size.
        auto_wrap_policy: The classes of the layers that are gathered one at a time. By default, the repeated blocks.
            Both policies may also be functions, such as torch's `size_based_auto_wrap_policy`.
        activation_checkpointing_policy: The classes of the layers whose forward runs again in the backward.
        cpu_offload: Whether shards, gradients and the optimizer's step stay on the CPU.
        sharding_strategy: "FULL_SHARD"; "SHARD_GRAD_OP", which keeps the weights gathered from forward to backward;
            "HYBRID_SHARD", which keeps a copy of the model on each machine; or "_HYBRID_SHARD_ZERO2", which does both.
        device_mesh: The number of copies of the model, and the number of ranks per copy.
        sync_every_backward: By default gradients are reduced to their shards in each backward of a window, but not
            inside `no_backward_sync`. True reduces there too. False holds whole gradients until the window ends.
        state_dict_type: "full" or "sharded": the form that `save` writes where the script does not say.
        limit_all_gathers: Accepted for Fabric scripts. FSDP2 always limits them.
        start_method: "popen", "spawn" or "fork".
        process_group_backend: By default NCCL on CUDA, and gloo elsewhere.
        timeout: Replaces the job's.
    """

    needs_group = True
    synchronous = True

    def __init__(
        self,
        replicate: int = 1,
        shard: int = -1,
        tensor: int = 1,
        pipeline: int = 1,
        *,
        context: int = 1,
        expert: int = 1,
        expert_plan: Mapping[str, str] | None = None,
        tensor_plan: Mapping[str, Any] | None = None,
        pipeline_cuts: Sequence[str] | None = None,
        auto_wrap_policy: Policy | None = None,
        activation_checkpointing_policy: Policy | None = None,
        cpu_offload: Any = False,
        sharding_strategy: Any = "FULL_SHARD",
        device_mesh: tuple[int, int] | None = None,
        sync_every_backward: bool | None = None,
        state_dict_type: str = "full",
        limit_all_gathers: bool = True,
        start_method: str | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(start_method=start_method, process_group_backend=process_group_backend, timeout=timeout)
        for name in unknown:
            advice = _ELSEWHERE.get(name, "docs/fsdp.md lists the ones it has")
            raise MisconfigurationException(f"{type(self).__name__} has no argument `{name}`. {advice}.")
        self.sizes = {
            "replicate": replicate,
            "shard": shard,
            "tensor": tensor,
            "pipeline": pipeline,
            "context": context,
        }
        check_sizes(self.sizes)
        check_count("expert", expert)
        self.expert = expert
        check_expert_plan(expert_plan)
        self.expert_plan = expert_plan
        check_plan(tensor_plan)
        self.tensor_plan = tensor_plan
        check_block_names(pipeline_cuts, pipeline)
        self.pipeline_cuts = pipeline_cuts
        self.auto_wrap_policy = _checked_policy("auto_wrap_policy", auto_wrap_policy)
        self.activation_checkpointing_policy = _checked_policy(
            "activation_checkpointing_policy", activation_checkpointing_policy
        )
        # torch's `CPUOffload` is accepted too.
        self.cpu_offload = bool(getattr(cpu_offload, "offload_params", cpu_offload))
        self.sharding_strategy = _sharding_name(sharding_strategy)
        if self.sharding_strategy == "NO_SHARD":
            raise MisconfigurationException("`sharding_strategy='NO_SHARD'` is DDP. Use `strategy='ddp'`.")
        if self.sharding_strategy not in _SHARDING:
            raise invalid_choice("sharding_strategy", sharding_strategy, _SHARDING)
        if choice_name(state_dict_type) not in ("full", "sharded"):
            raise invalid_choice("state_dict_type", state_dict_type, ("full", "sharded"))
        self.saves_sharded = choice_name(state_dict_type) == "sharded"
        self.copies_and_shards = device_mesh
        self.sync_every_backward = sync_every_backward
        self._models: Registry[FSDPModel] = Registry()
        self._connections: Connections | None = None
        #: The patterns of the plans that have matched a layer of some model.
        self._matched: set[str] = set()

    @property
    def device_mesh(self) -> Any:
        """The argument of this name."""
        return self.copies_and_shards

    def validate(self) -> None:
        self._connections = None
        self._matched = set()
        self.axes(self.job.cluster)

    def axes(self, cluster: Cluster) -> tuple[Axis, ...]:
        sizes = dict(self.sizes)
        if self.copies_and_shards is not None:
            sizes |= self._sizes_from_pair(cluster)
        elif "HYBRID" in self.sharding_strategy and sizes["replicate"] == 1 and sizes["shard"] == -1:
            sizes["replicate"] = cluster.num_nodes
        sizes = fit_sizes(sizes, cluster.world_size)
        check_expert_size(self.expert, sizes)
        return arrange(sizes)

    def describe_mesh(self) -> str:
        return super().describe_mesh() + (f",expert={self.expert}" if self.expert > 1 else "")

    def gradient_layout(self) -> str:
        return self.describe_mesh()

    def _sizes_from_pair(self, cluster: Cluster) -> dict[str, int]:
        pair: Any = self.copies_and_shards
        if (self.sizes["replicate"], self.sizes["shard"]) != (1, -1):
            raise MisconfigurationException("`device_mesh` is another way to give `replicate` and `shard`. Pass one.")
        is_alone = self.sizes["tensor"] == self.sizes["pipeline"] == self.sizes["context"] == 1
        is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
        are_counts = is_pair and all(type(size) is int and size > 0 for size in pair)
        if are_counts and (pair[0] * pair[1] == cluster.world_size or not is_alone):
            return {"replicate": pair[0], "shard": pair[1]}
        raise MisconfigurationException(
            f"`device_mesh={pair!r}` must be a pair (copies of the model, ranks per copy) whose product is the "
            f"job's {cluster.world_size} processes."
        )

    @property
    def shards_weights(self) -> bool:
        return True

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        job = self.job
        job.patches.hold(guarded_data_assignment)
        if job.device.type == "cuda":
            job.patches.hold(local_dtensor_generators)
        check_same_model(module, job)
        job.channel.together("setup", lambda: check_shardable(module, job))
        pipeline = self._connected().pipeline
        if pipeline is not None or job.mesh.size("tensor") > 1:
            _without_nested_tensors(module)
        sequences = SplitSequences(module, ContextAxis(job)) if job.mesh.size("context") > 1 else None
        tensor = self._plan_for(module)
        spread_stage = partial(self._spread_stage, tensor=tensor, experts=self._experts_of(module), sequences=sequences)
        if pipeline is not None:
            return pipeline.setup_model(module, self.pipeline_cuts, spread_stage)
        return spread_stage(module)

    def _spread_stage(
        self, module: nn.Module, tensor: _TensorSetup | None, experts: ExpertPlan, sequences: SplitSequences | None
    ) -> ModelHandle:
        """Spread the weights that `module` holds over the ranks of this rank's pipeline stage."""
        job = job_along(self.job, *STAGE_AXES)
        originals = {plain_name(name): parameter for name, parameter in module.named_parameters()}
        changes = ModuleChanges(module)
        stale_views = StaleViews()
        with stale_views.watching(module, job.device):
            engines, trial = self._parallelize(module, tensor, experts, sequences)
        changes.include_new_layers(module)
        units = make_units(module, engines, originals, stale_views, job)
        fsdp_units = [engine for engine in engines.values() if not isinstance(engine, NoShardUnit)]
        cannot_wait = not fsdp_units or any(engine.converts_dtypes for engine in fsdp_units)
        always_syncs = cannot_wait or self.sync_every_backward
        model = FSDPModel(module, job, units, changes, stale_views, always_syncs, trial, sequences)
        if self.job.mesh.size("pipeline") == 1:
            route_direct_calls(model, units[-1])
        self._models.add(model)
        return model

    def _parallelize(
        self, module: nn.Module, tensor: _TensorSetup | None, expert_plan: ExpertPlan, sequences: SplitSequences | None
    ) -> tuple[dict[nn.Module, Engine], ModelTrial | None]:
        """Apply the axes in order. Return the engines of the units, the root's last, and the trial, if one is due."""
        job = job_along(self.job, *STAGE_AXES)
        blocks = repeated_blocks(module) if self.auto_wrap_policy is None else self._layers(module, "auto_wrap_policy")
        split = {} if tensor is None else split_layers(module, tensor.plan, tensor.axis)
        trial = None if tensor is None else tensor.trial
        if trial is not None:
            trial.take_over_dropout(module)
        experts = SpreadExperts(expert_plan, self._connected().expert_axis) if expert_plan else None
        if experts is not None:
            split |= experts.templates
        for layer in self._layers(module, "activation_checkpointing_policy"):
            recompute_in_backward(layer, job.precision)
        if sequences is not None:
            sequences.take_over_blocks()
        # Sharding comes last. Its hooks must surround a recomputation, and it splits whatever weights remain.
        root = Entry(module, job)
        if self._needs_fsdp():
            mesh = self._connected().data_mesh
            return apply_sharding(root, blocks, mesh, self._shard_options(), split, experts, job), trial
        return split_without_fsdp(root, split, job), trial

    def _plan_for(self, module: nn.Module) -> _TensorSetup | None:
        """It takes the model before a pipeline's cut, so that the plan is checked against all layers."""
        mesh = self.job.mesh
        if mesh.size("tensor") == 1:
            return None
        plan = resolve_plan(module, self.tensor_plan, mesh.size("tensor"), self._matched)
        axis = self._connected().tensor_axis()
        assert axis is not None
        return _TensorSetup(plan, axis, trial_of_plan(module, plan, axis, has_pipeline=mesh.size("pipeline") > 1))

    def _experts_of(self, module: nn.Module) -> ExpertPlan:
        """The tensor axis spreads experts too, unless the script has said which layers it is to split."""
        if self.expert == self.job.mesh.size("tensor") == 1:
            return {}
        takes_own_plan = self.expert > 1 or self.tensor_plan is None
        given = self.expert_plan if takes_own_plan else self.expert_plan or {}
        return resolve_expert_plan(module, given, self.expert, self.job, self._matched)

    def _needs_fsdp(self) -> bool:
        """Without other samples FSDP would only copy. A job of one process keeps it, to behave as a larger one does."""
        mesh = self.job.mesh
        return mesh.size(*GRADIENT_AXES) > 1 or mesh.world_size == 1 or self.cpu_offload

    def _shard_options(self) -> ShardOptions:
        return ShardOptions(self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"), self.cpu_offload)

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        pipeline = self._connected().pipeline
        kind = LowBitOptimizer if is_low_bit_optimizer(optimizer) else FSDPOptimizer
        handle = kind(optimizer, job_along(self.job, *STAGE_AXES), self._models)
        return handle if pipeline is None else pipeline.setup_optimizer(handle)

    def forward_backward(self, batches: MicroBatches) -> Tensor:
        pipeline = self._connected().pipeline
        return super().forward_backward(batches) if pipeline is None else pipeline.forward_backward(batches)

    def _connected(self) -> Connections:
        if self._connections is None or not self._connections.are_current(self.job):
            self._connections = Connections(self.job, self.expert, self.cpu_offload)
        return self._connections

    def backward(
        self, loss: Tensor, models: Sequence[ModelHandle], chosen: ModelHandle | None, *args: Any, **kwargs: Any
    ) -> None:
        inputs = kwargs.get("inputs")
        if inputs is not None:
            kwargs["inputs"] = [inputs] if isinstance(inputs, Tensor) else list(inputs)
            self._refuse_sharded_inputs(kwargs["inputs"])
        NODE_OWNERS.gather_on_every_way_in(loss)
        try:
            super().backward(loss, models, chosen, *args, **kwargs)
        except BaseException:
            for model in self._models:
                model.forget_pass()
            raise

    def _layers(self, module: nn.Module, argument: str) -> list[nn.Module]:
        """The layers that the policy in this argument chooses."""
        policy = getattr(self, argument) or ()
        if isinstance(policy, tuple):
            found = [layer for layer in module.modules() if isinstance(layer, policy)]
        else:
            found = layers_chosen_by(policy, module)
        if policy and not found:  # not an error: the policy may be meant for another of the job's models
            self.job.say_once(f"no module of {type(module).__name__} matches `{argument}`.")
        return found

    def _refuse_sharded_inputs(self, inputs: Sequence[Any]) -> None:
        """The graph holds the gathered parameters, so no gradient would reach a shard."""
        for model in self._models:
            if not model.is_whole and not model.shards_by_id().keys().isdisjoint(map(id, inputs)):
                what = "limit a backward to some parameters (`inputs=`). Freeze the others"
                raise refusal(strategy_name(self.job), what)


class FSDPStrategy(MeshStrategy):
    """Splits the rows of every weight, gradient and optimizer state over the ranks: a mesh with only `shard`.

    Args:
        options: `MeshStrategy`'s keywords, from `auto_wrap_policy` on.
    """

    def __init__(self, **options: Any) -> None:
        axes = ("replicate", "shard", "tensor", "pipeline", "context", "expert")
        for name in (*axes, "tensor_plan", "pipeline_cuts", "expert_plan"):
            if name in options:
                raise MisconfigurationException(f"FSDPStrategy has no argument `{name}`. Use `MeshStrategy`.")
        super().__init__(**options)


def _without_nested_tensors(module: nn.Module) -> None:
    """They have no DTensor form. And torch decides on them by the first layer's weights, so stages would differ."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False


def _sharding_name(given: Any) -> str:
    """A member of torch's `ShardingStrategy` goes by its name, and one of a script's string enum by its value."""
    return choice_name(given if isinstance(given, str) else getattr(given, "name", given)).upper()


def _checked_policy(argument: str, given: Any) -> tuple[type[nn.Module], ...] | Callable[..., bool] | None:
    if given is None:
        return None
    named = policy_classes(given)
    if callable(named) and not isinstance(named, (type, nn.Module)):
        return cast(Callable[..., bool], named)
    classes = tuple(named) if isinstance(named, (set, frozenset, list, tuple)) else (named,)
    for kind in classes:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise MisconfigurationException(
                f"`{argument}={given!r}` must be a set of module classes, as in `{{Block}}`."
            )
        if issubclass(kind, (nn.ModuleList, nn.ModuleDict)) and kind.forward is nn.Module.forward:
            raise MisconfigurationException(
                f"`{argument}` names {kind.__name__}, which has no forward. Name the class of the modules inside it."
            )
    return classes
