"""The rule of `whole_weights`, which is the same under every synchronous strategy.

On leaving the block, all ranks keep rank 0's values. A weight that another rank changed and rank 0 did not raises.
The engines only gather the weights before the block and scatter them afterwards.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lite.adapters.nn import buffer_table, parameter_table, unsaved_buffer_names
from lite.collectives.channel import Channel
from lite.collectives.packing import to_bytes
from lite.errors import CollectiveError
from lite.integrations.bitsandbytes import scales_of
from lite.pieces import is_dense
from lite.tensors.checksums import checksums

_END = "the end of `whole_weights`"


class _Content(NamedTuple):
    form: str
    checksum: int


class _Report(NamedTuple):
    """One rank's view of one tensor."""

    #: None for a parameter that was added inside the block.
    before: _Content | None
    after: _Content


class WeightSync:
    """Gives all ranks the changes that rank 0 makes to one model inside `whole_weights`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        #: None outside the block.
        self._snapshot: _Snapshot | None = None

    @contextmanager
    def watching(self, channel: Channel, device: torch.device) -> Iterator[None]:
        """Around the script's block. After an exception the other ranks may be anywhere, so nothing is compared."""
        self._channel = channel
        self._device = device
        self._snapshot = _Snapshot(self._module)
        try:
            yield
            self._sync(self._snapshot)
        finally:
            self._snapshot = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For an engine that scatters the weights in the middle of the block and gathers them again, as for a step."""
        if self._snapshot is not None:
            self._sync(self._snapshot)
        yield
        if self._snapshot is not None:
            self._snapshot = _Snapshot(self._module)

    def sync_now(self) -> None:
        """Before a step in the middle of the block, which must start from the same weights on all ranks."""
        with self.paused():
            pass

    def _sync(self, snapshot: "_Snapshot") -> None:
        tensors = _with_scales(snapshot.current_tensors())
        own = {name: _Report(snapshot.contents.get(name), after) for name, after in _contents(tensors).items()}
        rows = self._channel.differences(_END, own) or [{}]
        problems = []
        for name in rows[0]:
            reports: list[_Report] = [row[name] for row in rows if name in row]
            # What differed before the block is each rank's own, as a tile of a grid is, or the replica check's affair.
            if len(reports) < len(rows) or len({report.before for report in reports}) > 1 or len(set(reports)) == 1:
                continue
            changed = [report.after != report.before for report in reports]
            forms = [report.after.form for report in reports]
            if name in snapshot.buffer_names:  # any forward may change a buffer, so only a lone change is passed on
                if changed[0] and not any(changed[1:]) and len(set(forms)) == 1:
                    self._copy_from_rank_zero(tensors[name])
            elif len(set(forms)) > 1:
                problems.append(f"the ranks resized or converted {name} differently:{self._channel.table(forms)}")
            else:
                self._copy_from_rank_zero(tensors[name])
                if not changed[0]:
                    rank = changed.index(True)
                    problems.append(f"rank {rank} changed {name} and rank 0 did not, so it has its earlier values.")
        if problems:
            raise CollectiveError(
                f"Inside `whole_weights`, {problems[0]}\nMake the same change on every rank. New values may also come "
                "from rank 0 alone."
            )

    def _copy_from_rank_zero(self, tensor: Tensor) -> None:
        values = tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        self._channel.broadcast_tensor(_END, to_bytes(values), 0)
        if self._channel.rank != 0:
            tensor.data.copy_(values)


class _Snapshot:
    """The checksums of a model's parameters and saved buffers.

    It remembers the layer of each, since one rank may rename them all, as by merging adapters.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors: dict[str, Tensor] = {}
        self._layers: dict[str, tuple[nn.Module, str]] = {}
        self.buffer_names = {name for name, _ in module.named_buffers(remove_duplicate=False)}
        for path, layer in module.named_modules():
            for key, tensor in (*parameter_table(layer).items(), *buffer_table(layer).items()):
                if tensor is not None and key not in unsaved_buffer_names(layer):
                    name = f"{path}.{key}".lstrip(".")
                    self._tensors[name] = tensor
                    self._layers[name] = layer, key
        self.contents = _contents(_with_scales(self._tensors))

    def current_tensors(self) -> dict[str, Tensor]:
        """What stands in each tensor's place now, and the parameters that are new."""
        tensors = {}
        for name, (layer, key) in self._layers.items():
            table = buffer_table(layer) if name in self.buffer_names else parameter_table(layer)
            successor = table.get(key)
            tensors[name] = self._tensors[name] if successor is None else successor  # pruning moves a weight
        known = set(map(id, tensors.values()))
        for name, parameter in self._module.named_parameters():
            if id(parameter) not in known:
                tensors[f"the new {name}"] = parameter
        return tensors


def _with_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A merge of adapters changes those of a 4-bit weight too."""
    scales = {f"{name}.{key}": value for name, tensor in tensors.items() for key, value in scales_of(tensor).items()}
    return tensors | scales


def _contents(tensors: dict[str, Tensor]) -> dict[str, _Content]:
    readable = {name: tensor for name, tensor in tensors.items() if _has_values(tensor)}
    return {
        name: _Content(f"{readable[name].dtype} of shape {tuple(readable[name].shape)}", number)
        for name, number in checksums(readable).items()
    }


def _has_values(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and is_dense(tensor.detach()) and not tensor.is_meta
