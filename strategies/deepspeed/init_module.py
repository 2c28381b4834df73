"""Stage 3 before `setup`: building a model that no rank ever holds whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from lite.adapters.nn import on_new_child, on_new_parameter
from lite.adapters.tensors import without_function_overrides
from lite.errors import CollectiveError
from lite.handles import plain_name
from lite.runtime.job import Job
from lite.tensors.operators import DESCRIPTIONS, operation_name, tensors_in
from lite.tensors.whole_weights import WeightSync

from ..common.replicas import check_same_model, differences
from . import adapter
from .parameters import managed_of
from .partitioned_parameters import PartitionedParameter, before_release, drop_unreferenced
from .runtime import starting

_UNNAMED = "a parameter that `init_module` made"
_KEPT_WHOLE = 2  # a layer's weight and bias
_WITHOUT_VALUES = {*DESCRIPTIONS, "requires_grad=", "requires_grad_", "grad", "grad="}


class _Partitioning(TorchFunctionMode):
    """Keeps whole only the parameters that were made or used last, and gathers any other that an operation needs.

    Inside the engine's own `zero.Init`, a model that initializes its layers' weights writes to empty placeholders.
    """

    def __init__(self, config: dict[str, Any], job: Job) -> None:
        super().__init__()
        self._partitioner = _new_partitioner(config, job)
        self._job = job
        #: All that were made, by their ids.
        self.made: dict[int, nn.Parameter] = {}
        #: From the one that was used longest ago.
        self._whole: dict[int, nn.Parameter] = {}
        self._kept: list[PartitionedParameter] = []

    def adopt(self, parameters: Iterable[Any]) -> None:
        with without_function_overrides():
            for parameter in parameters:
                is_new = type(parameter) is nn.Parameter and id(parameter) not in self.made
                if is_new and not parameter.is_meta and not adapter.is_partitioned(parameter):
                    self.made[id(parameter)] = parameter
                    self._use([parameter])

    def partition_all_but(self, count: int) -> None:
        while len(self._whole) > count:
            oldest = self._whole.pop(next(iter(self._whole)))
            self._kept = [managed for managed in self._kept if managed.kept is not None]
            self._kept.append(PartitionedParameter(oldest, _UNNAMED, self._job, self._partitioner))
            self._kept[-1].unguard()  # a placeholder would refuse `deepcopy` before this mode could gather it
            drop_unreferenced(self._kept)

    def _use(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if adapter.is_partitioned(parameter):
                managed_of(parameter).guard()
                _make_whole([parameter])
            self._whole.pop(id(parameter), None)
            self._whole[id(parameter)] = parameter
        self.partition_all_but(max(_KEPT_WHOLE, len(parameters)))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation_name(func) not in _WITHOUT_VALUES:
            used = [tensor for tensor in tensors_in([args, kwargs]) if id(tensor) in self.made]
            if used:
                with without_function_overrides():
                    self._use(used)
        return func(*args, **kwargs)


@contextmanager
def partitioning(config: dict[str, Any], job: Job) -> Iterator[None]:
    """Partition the parameters of the modules made in here, as they are made."""
    mode = _Partitioning(config, job)
    with (
        on_new_parameter(lambda _, name, parameter: mode.adopt([parameter])),
        # `deepcopy` makes parameters without registering them.
        on_new_child(lambda _, name, child: mode.adopt(() if child is None else child.parameters())),
        mode,
    ):
        yield
    mode.partition_all_but(0)
    for parameter in mode.made.values():
        managed_of(parameter).guard()


def partition_all(module: nn.Module, config: dict[str, Any], job: Job) -> list[PartitionedParameter]:
    """Partition the parameters that are still whole, and give all their names."""
    partitioner = _new_partitioner(config, job)
    partitioned = []
    for name, parameter in module.named_parameters():
        managed = managed_of(parameter) or PartitionedParameter(parameter, name, job, partitioner)
        managed.rename(plain_name(name))
        partitioned.append(managed)
    drop_unreferenced(partitioned)
    return partitioned


def _new_partitioner(config: dict[str, Any], job: Job) -> Any:
    with starting(job) as deepspeed:
        return adapter.new_partitioner(deepspeed, config, before_release)


def _make_whole(parameters: list[nn.Parameter]) -> None:
    adapter.gather(parameters)
    for parameter in parameters:
        managed_of(parameter).remove()


def check_same_writes(module: nn.Module, job: Job) -> None:
    """`setup` gives every rank rank 0's weights, but of a partitioned one rank 0 has kept only its part."""
    histories = [
        f"{name} with checksum {managed_of(parameter).history.summary().tolist()}"
        for name, parameter in module.named_parameters()
        if adapter.is_partitioned(parameter)
    ]
    if table := differences("setup", histories, job):
        raise CollectiveError(
            f"The ranks loaded different weights into a model that `init_module` had partitioned:{table}\n"
            "Load on every rank, or inside `with lite.whole_weights(model):`."
        )


@contextmanager
def whole_before_setup(module: nn.Module, config: dict[str, Any], job: Job) -> Iterator[None]:
    """No engine has the model yet, so it becomes a plain one and is partitioned anew, whatever was done to it."""
    check_same_writes(module, job)
    partitioned = list(filter(adapter.is_partitioned, module.parameters()))
    _make_whole(partitioned)
    with WeightSync(module).watching(job.channel, job.device):
        yield  # after an exception the other ranks may be elsewhere, so the model stays whole until `setup`
    if partitioned:
        check_same_model(module, job)
        partition_all(module, config, job)
