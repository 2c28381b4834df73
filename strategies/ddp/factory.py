"""Making torch's DistributedDataParallel for a model, with the way in which its buckets are reduced."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from lite.collectives.ops import Collectives
from lite.collectives.shared_memory import SharedMemory
from lite.errors import MisconfigurationException
from lite.handles import Entry
from lite.nested import walk
from lite.runtime.job import Job

from ..common.transport import shared_memory_of
from . import adapter
from .hook_state import hook_state_dict

#: The modules whose communication hooks leave all ranks with the same gradients.
_AVERAGING_HOOKS = (default_hooks.__name__, powerSGD_hook.__name__)
#: Below this mean number of elements, copying the gradients out of the buckets is quicker than making views.
_WORTH_A_VIEW = 1 << 14


class DDPFactory:
    """Makes each `DistributedDataParallel` of one job."""

    def __init__(
        self, job: Job, options: dict[str, Any], comm_hook: Callable[..., Any] | None, comm_state: object
    ) -> None:
        self._job = job
        # A hook may hold on to a bucket, and these two options make DDP use one at moments that Lite does not see.
        hides_buckets = comm_hook is not None or options.get("static_graph") or options.get("mixed_precision")
        #: Whether the gradients may take the buckets' memory, as `BucketViews` describes.
        self.may_free_buckets = adapter.swap_memory is not None and not hides_buckets
        self._options = options
        self._comm_hook = comm_hook
        self.comm_state = comm_state
        mesh = options.get("device_mesh")
        self._group = options.get("process_group") if mesh is None else mesh.get_group()

    @property
    def ranks(self) -> Collectives:
        """Those whose gradients are averaged with this rank's."""
        return self._job.collectives(self._group)

    @property
    def keeps_ranks_alike(self) -> bool:
        """False where the script's choices may make the weights differ on purpose, as post-local SGD does."""
        averages = self._comm_hook is None or getattr(self._comm_hook, "__module__", None) in _AVERAGING_HOOKS
        return averages and bool(self._options.get("init_sync", True))

    def check_hook_state(self) -> None:
        """Called before each step, since a hook fills its state as it meets the buckets."""
        state = self.comm_state
        if state is None or not self._options.get("static_graph"):
            return
        has_tensors = any(isinstance(leaf, Tensor) for _, leaf in walk(hook_state_dict(state)))
        if has_tensors or isinstance(state, powerSGD_hook.PowerSGDState):
            raise MisconfigurationException(
                "With `static_graph=True` DDP rearranges its buckets after each start, so the tensors in "
                "`ddp_comm_state` would not fit them after a resume. Leave it out, and pass "
                "`find_unused_parameters=True` if some parameters are unused."
            )

    def build(self, module: nn.Module, ignored: Collection[str], *, again: bool = False) -> DistributedDataParallel:
        """A DDP for all tensors but the named ones. Unless it is made `again`, they take rank 0's values."""
        if self._comm_hook is None and self._group is None:  # either may know another way
            _refuse_sparse_over_nccl(module, self._job)
        entry = Entry(module, self._job)
        adapter.ignore(entry, [f"module.{name}" for name in ignored])
        options = self._options | {"init_sync": False} if again else self._options
        sizes = [parameter.numel() for parameter in module.parameters() if parameter.requires_grad]
        if self.may_free_buckets and sum(sizes) >= _WORTH_A_VIEW * len(sizes):
            options = {"gradient_as_bucket_view": True} | options
        # `_fix_bucket_layout` would overwrite them.
        gradients = {parameter: parameter.grad for parameter in module.parameters() if parameter.grad is not None}
        for parameter in gradients:
            parameter.grad = None
        ddp = DistributedDataParallel(entry, **options)
        if not adapter.steps_in_backward(module.parameters()):
            self._choose_reduction(ddp, module)
        elif not adapter.ddp_takes_steps(list(module.parameters())):
            adapter.leave_steps_in_backward(ddp)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return ddp

    def _choose_reduction(self, ddp: DistributedDataParallel, module: nn.Module) -> None:
        if self._comm_hook is not None:
            if self.comm_state is not None:
                _fix_bucket_layout(ddp, module)
            ddp.register_comm_hook(self.comm_state, self._comm_hook)
            return
        may_share = self._group is None and next(module.parameters()).is_cpu
        memory = shared_memory_of(self._job, explains=True) if may_share else None
        if memory is not None:
            ddp.register_comm_hook(memory, _average_in_memory)
        elif self._job.mesh.world_size > 2:
            _fix_bucket_layout(ddp, module)


def _refuse_sparse_over_nccl(module: nn.Module, job: Job) -> None:
    if job.mesh.world_size == 1 or "nccl" not in dist.get_backend():
        return
    for name, layer in module.named_modules():
        is_sparse = isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse
        if is_sparse and layer.weight.requires_grad and layer.weight.is_cuda:
            raise MisconfigurationException(
                f"NCCL cannot all-reduce the sparse gradients of {name or 'the model'}. Build it with `sparse=False`, "
                "or pass `DDPStrategy(process_group_backend='gloo')`."
            )


def _fix_bucket_layout(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Run a first backward now, after which DDP rearranges its buckets.

    A communication hook keeps its state by bucket, and with three or more ranks the order of a ring's additions
    depends on the buckets too. A resumed run has the same bits only if their layout is there from the start.
    """
    is_sparse = any(getattr(layer, "sparse", False) for layer in module.modules())
    if is_sparse or ddp.static_graph or ddp.find_unused_parameters:
        return
    parameters = adapter.bucketed_parameters(ddp)
    adapter.set_next_forward(ddp, syncs=True)
    with torch.enable_grad(), adapter.without_gradient_hooks(parameters):
        ddp(lambda: sum(parameter.sum().real for parameter in parameters)).backward()
    for parameter in parameters:
        parameter.grad = None


def _average_in_memory(memory: SharedMemory, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    flat = bucket.buffer()
    if flat.is_sparse:
        return default_hooks.allreduce_hook(None, bucket)  # type: ignore[arg-type]
    memory.sum_("backward", flat, 1 / memory.size)
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(flat)
    return future
