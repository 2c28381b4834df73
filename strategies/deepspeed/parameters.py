"""Stage 3's parameters, whose data is a placeholder while the values lie in each rank's `ds_tensor`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as registration
from torch.overrides import TorchFunctionMode

from lite.pieces import Piece, take, whole


def is_partitioned(parameter: Any) -> bool:
    return isinstance(parameter, nn.Parameter) and hasattr(parameter, "ds_tensor")


def is_absent(parameter: Any) -> bool:
    return is_partitioned(parameter) and parameter.ds_status.name == "NOT_AVAILABLE"


def needs_gather(layer: nn.Module) -> bool:
    own: Iterable[Any] = layer._parameters.values()
    return any(is_partitioned(it) and it.ds_status.name != "AVAILABLE" for it in own)


def full_shape(parameter: Any) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def own_range(parameter: Any) -> tuple[int, int]:
    """This rank's elements. Its partition may be longer, since the last ones are padded."""
    size, total = parameter.ds_tensor.numel(), parameter.ds_numel
    start = min(size * parameter.ds_process_group.rank(), total)
    return start, min(start + size, total)


def piece_of(parameter: Any) -> Piece:
    start, stop = own_range(parameter)
    return Piece(parameter.ds_tensor[: stop - start], parameter.ds_shape, start)


def show_shapes(parameters: Iterable[Any]) -> None:
    """Scripts sort parameters into optimizer groups by `ndim`, which is 1 for all of the engine's placeholders."""
    for parameter in filter(is_absent, parameters):
        filler = torch.nan if parameter.is_floating_point() else 0
        parameter.data = parameter.new_full((), filler).expand(parameter.ds_shape)


def hide_shapes(parameters: Iterable[Any]) -> None:
    for parameter in filter(is_absent, parameters):
        parameter.data = parameter.new_empty(0)


def load_partitions(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`. Each rank reads its own elements, with no communication."""
    parameter: Any
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if value is None or not is_partitioned(parameter) or getattr(value, "shape", None) != parameter.ds_shape:
            continue
        start, stop = own_range(parameter)
        own = take(value, start, stop)
        parameter.ds_tensor.data[: len(own)] = own
        parameter.ds_secondary_tensor = None
        if (slot := getattr(parameter, "_lite_slot", None)) is not None:
            slot.of(slot.master).copy_(own)
        # torch goes on to copy this entry into the parameter, which matters only if that is gathered just now.
        state[prefix + name] = whole(value) if parameter.ds_status.name == "AVAILABLE" else parameter


class _Partitioning(TorchFunctionMode):
    """Keeps whole only the parameters that were made or used last, and gathers any other that an operation needs.

    Inside the engine's own `zero.Init`, a model that initializes its layers' weights writes to empty placeholders.
    """

    _KEPT = 2
    _WITHOUT_VALUES = frozenset(("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "dtype", "device"))

    def __init__(self, partitioner: Any) -> None:
        super().__init__()
        self.partitioner = partitioner
        self.known: dict[int, Any] = {}
        self._whole: dict[int, Any] = {}

    def adopt(self, parameter: Any) -> None:
        with torch._C.DisableTorchFunction():
            plain = type(parameter) is nn.Parameter and not (parameter.is_meta or is_partitioned(parameter))
            if plain:
                self.known[id(parameter)] = parameter
                self._use([parameter])

    def adopt_copies(self, module: nn.Module | None) -> None:
        """`deepcopy` makes parameters without registering them."""
        for parameter in () if module is None else module.parameters():
            if id(parameter) not in self.known:
                self.adopt(parameter)

    def release(self, kept: int) -> None:
        while len(self._whole) > kept:
            parameter = self._whole.pop(next(iter(self._whole)))
            parameter.data = parameter.data.to(self.partitioner.local_device).contiguous()
            self.partitioner._zero_init_param(parameter)  # from rank 0's values, and anew in case the dtype changed

    def _use(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if is_absent(parameter):
                parameter.all_gather()
            self._whole[id(parameter)] = self._whole.pop(id(parameter), parameter)
        self.release(max(self._KEPT, len(parameters)))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name in ("__get__", "__set__") else name) not in self._WITHOUT_VALUES:
            given = [it for arg in (*args, *kwargs.values()) for it in (arg if type(arg) in (list, tuple) else [arg])]
            if used := [it for it in given if id(it) in self.known]:
                with torch._C.DisableTorchFunction():
                    self._use(used)
        return func(*args, **kwargs)


@contextmanager
def partitioning(partitioner: Any) -> Iterator[None]:
    """Partition the parameters of the modules made in here, as they are made."""
    mode = _Partitioning(partitioner)
    with (
        registration.register_module_parameter_registration_hook(lambda _, name, made: mode.adopt(made)),
        registration.register_module_module_registration_hook(lambda _, name, made: mode.adopt_copies(made)),
        mode,
    ):
        yield
    with torch._C.DisableTorchFunction():
        mode.release(0)
        show_shapes(mode.known.values())
