"""What the script finds in `optimizer.state`, while the real state is flat and spread over the ranks."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from lite.errors import MisconfigurationException

from ..common.placeholders import new_placeholder
from . import adapter
from .flat_optimizer import FlatOptimizer

_ONLY_FLAT_PARTS = (
    "Under DeepSpeed each rank holds only flat parts of the optimizer's state, so there is no `state[parameter]` to "
    "read or change. Call the optimizer's methods on the one that `setup` returned, save it with `lite.save`, reset it "
    "with `optimizer.state.clear()`, or use `strategy='ddp'`."
)


def _refuse_change(*_: Any, **options: Any) -> NoReturn:
    raise MisconfigurationException(_ONLY_FLAT_PARTS)


def refuse_state_dict(*_: Any) -> NoReturn:
    raise MisconfigurationException(
        "Under DeepSpeed each rank holds only part of the optimizer's state, so there is no `state_dict()`. "
        "Save the object itself on every rank, as in `lite.save({'optimizer': optimizer}, path)`."
    )


class _Entries(dict[str, Any]):
    """One parameter's state, with placeholders for its tensors. A loop may move it to the device that it is on."""

    def __setitem__(self, name: str, value: Any) -> None:
        present = self.get(name)
        is_same_count = type(present) is Tensor and type(value) is Tensor and present.tolist() == value.tolist()
        if value is not present and not is_same_count:
            _refuse_change()

    __delitem__ = clear = pop = setdefault = update = _refuse_change


class StateView(MutableMapping[Tensor, Any]):
    """The `state` of the script's optimizer. An empty dict would look as if no step had been taken."""

    def __init__(self, flat: FlatOptimizer) -> None:
        self._flat = flat

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._flat.shards and bool(self._flat.state.get(self._flat.shards[parameter].master))

    def __iter__(self) -> Iterator[Tensor]:
        return filter(self.__contains__, self._flat.shards)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, parameter: Tensor) -> _Entries:
        if parameter not in self:
            return _Entries()
        master = self._flat.shards[parameter].master
        entries = dict(self._flat.state[master])
        for name, value in entries.items():
            if isinstance(value, Tensor) and value.shape == master.shape:
                like = torch.empty(0, dtype=value.dtype, device=parameter.device)
                entries[name] = new_placeholder(
                    like, _ONLY_FLAT_PARTS, adapter.full_shape(parameter), ("grad", "_grad")
                )
        return _Entries(entries)

    def __delitem__(self, parameter: Tensor) -> None:
        if parameter in self:
            _refuse_change()

    def clear(self) -> None:
        self._flat.state.clear()

    __setitem__ = _refuse_change
    __reduce__ = refuse_state_dict
