"""The private side of torch's DistributedDataParallel."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lite.adapters import PrivateNames
from lite.adapters.tensors import gradient_hooks, is_profiling, never_compiled, run_while_tracing

PRIVATE_NAMES: PrivateNames = (
    "torch._C._current_graph_task_id",
    "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    ("torch._dynamo.symbolic_convert.InstructionTranslatorBase", "one_graph"),
    "torch.nn.parallel.DistributedDataParallel._active_ddp_module",
    ("torch.nn.parallel.DistributedDataParallel", "_has_rebuilt_buckets"),
    "torch.nn.parallel.DistributedDataParallel._check_reducer_finalized",
    "torch.nn.parallel.DistributedDataParallel._post_forward",
    "torch.nn.parallel.DistributedDataParallel._pre_forward",
    "torch.nn.parallel.DistributedDataParallel._run_ddp_forward",
    "torch.nn.parallel.DistributedDataParallel._remove_autograd_hooks",
    "torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",
    ("torch.nn.parallel.DistributedDataParallel", "_ddp_params_and_buffers_to_ignore"),
    ("torch.nn.parallel.DistributedDataParallel", "_in_backward_optimizers"),
    ("torch.nn.parallel.DistributedDataParallel", "_lazy_init_ran"),
    ("torch.nn.parallel.DistributedDataParallel", "_module_parameters"),
    ("torch.nn.parallel.DistributedDataParallel", "require_backward_grad_sync"),
    ("torch.nn.parallel.DistributedDataParallel", "require_forward_param_sync"),
)

#: Makes two storages trade their memory. Older versions of torch cannot.
swap_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
if swap_memory is not None:
    PRIVATE_NAMES = (*PRIVATE_NAMES, "torch.UntypedStorage._swap_data_ptr_")

#: The attribute in which a model names the tensors that DDP is to leave alone.
IGNORED = "_ddp_params_and_buffers_to_ignore"

#: The id of the backward that is running. The inner one of a reentrant checkpoint has its own.
backward_id = torch._C._current_graph_task_id


def ignore(module: nn.Module, names: list[str]) -> None:
    """Keep tensors out of the DDP that is about to wrap the module. There is no argument for it."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def bucketed_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """The parameters in the buckets of a DDP that was just made."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def steps_in_backward(parameters: Iterable[Tensor]) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` was used."""
    return any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters)


def ddp_takes_steps(parameters: list[Tensor]) -> bool:
    """DDP moves such steps into a communication hook of its own, which works on accelerators only."""
    return steps_in_backward(parameter for parameter in parameters if not parameter.is_cpu)


def leave_steps_in_backward(ddp: DistributedDataParallel) -> None:
    """Skip the part of the first forward that would move them."""
    ddp._lazy_init_ran = True


def set_next_forward(ddp: DistributedDataParallel, *, syncs: bool) -> None:
    """Whether the next forward prepares an all-reduce, as outside `no_sync`. It never broadcasts buffers."""
    vars(ddp).update(require_backward_grad_sync=syncs, require_forward_param_sync=False)  # `setattr` is slow


def forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call DDP without its profiler range, which costs more than a small model's all-reduce."""
    if is_profiling():
        return ddp(*args, **kwargs)
    args, kwargs = ddp._pre_forward(*args, **kwargs)
    return ddp._post_forward(ddp._run_ddp_forward(*args, **kwargs))


@never_compiled
def set_active(ddp: DistributedDataParallel | None) -> None:
    """While a DDP is active, the compiler cuts graphs at its buckets, so that their all-reduce overlaps the backward.

    It looks as a graph begins. A call of this function ends the one before.
    """
    DistributedDataParallel._active_ddp_module = ddp


@run_while_tracing
def may_end_graph() -> bool:
    """For code that the compiler is tracing: False under `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().one_graph


def forward_has_prepared(ddp: DistributedDataParallel) -> bool:
    return ddp.require_backward_grad_sync


def may_rebuild_buckets(ddp: DistributedDataParallel) -> bool:
    """DDP rearranges them once, in the forward after its first all-reduce."""
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)


def is_waiting_for_gradients(ddp: DistributedDataParallel) -> bool:
    """Whether the last backward left parameters out. Otherwise DDP says so only in its next forward."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def keeps_buffers_local(ddp: DistributedDataParallel) -> bool:
    """Whether the script's keywords forbid a broadcast of the buffers. Their names depend on torch's version."""
    return not getattr(ddp, "forward_sync_buffers" if hasattr(ddp, "forward_sync_buffers") else "broadcast_buffers")


@contextmanager
def without_gradient_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """For a backward of Lite's own."""
    tables = [(table, dict(table)) for parameter in parameters for table in gradient_hooks(parameter)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def retire(ddp: DistributedDataParallel) -> None:
    """Take DDP's hooks off the parameters now, rather than when it is collected."""
    ddp._remove_autograd_hooks()
