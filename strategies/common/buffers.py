"""Buffers, such as running statistics and counters, which each rank updates from its own batches."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.adapters.nn import buffer_table, unsaved_buffer_names
from lite.adapters.tensors import in_backward, never_compiled, write_count
from lite.collectives.ops import Collectives
from lite.collectives.packing import to_bytes
from lite.handles import plain_name
from lite.nested import walk
from lite.runtime.job import Job
from lite.tensors.checksums import checksums

from .replicas import broadcast, buckets, describe, require_same, unflatten_into


class _Snapshot(NamedTuple):
    """Some buffers as they were after the last step."""

    buffers: list[Tensor]
    write_counts: list[int]
    #: Their values on this rank and on rank 0, each in one flat tensor.
    own: Tensor
    first: Tensor


class BufferSync:
    """Gives all ranks rank 0's persistent buffers in the first forward after a step, as torch's DDP does.

    Until then the script can read each rank's own values. A forward that evaluates may run on one rank alone, so it
    takes rank 0's values from a copy that was sent after the step. Where Lite sees no forward, since the loop
    calls only layers or has compiled the wrapper, they come with the next batch, and without a loader in the step.

    Args:
        module: The script's model.
        job: The run that it belongs to.
        skipped: The names of the buffers that stay each rank's own.
        ranks: Those that follow the first of them, by default all.
    """

    def __init__(
        self, module: nn.Module, job: Job, skipped: Collection[str] = (), ranks: Collectives | None = None
    ) -> None:
        self._module = module
        self._job = job
        self._ranks = ranks or job.collectives()
        self._skipped = set(map(plain_name, skipped))
        #: Whether there was a step since the last broadcast.
        self._is_due = False
        self._snapshots: list[_Snapshot] = []
        #: The model's methods that count as a forward, since they have returned something to differentiate.
        self._forwards = {"forward"}
        #: Whether Lite saw the forward of the last backward, and so expects to see the next.
        self._sees_forwards = False
        self._has_forward_since_step = False
        self.find_buffers()

    def find_buffers(self) -> None:
        """Called again when the model may have gained or lost some."""
        # Places rather than tensors, since a layer may assign a new tensor to its buffer.
        self._places = {
            plain_name(f"{prefix}.{key}" if prefix else key): (buffer_table(layer), key)
            for prefix, layer in self._module.named_modules()
            for key in buffer_table(layer)
            if key not in unsaved_buffer_names(layer) and self._job.mesh.world_size > 1
        }

    def _saved(self) -> dict[str, Tensor]:
        """The persistent buffers, by their names in a checkpoint. A job of one rank lists none."""
        found = {name: table.get(key) for name, (table, key) in self._places.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    def before_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Prepare for a call of the model or of its method, and return the function to call."""
        if not self._places:
            return function
        if torch.compiler.is_compiling():
            self._sees_forwards = False  # the compiled code repeats this assignment in each call
            return function
        name = getattr(function, "__name__", "forward")
        if name not in self._forwards:
            return partial(self._call_method, name, function) if torch.is_grad_enabled() else function
        if torch.is_grad_enabled():
            self._sees_forwards = self._has_forward_since_step = True
        if self._is_due and torch.is_grad_enabled() and self._module.training:
            self._is_due = False
            self._snapshots = []
            broadcast(self._matched("the first forward after a step"), self._ranks.group)
        self._take_snapshots()
        return function

    def _take_snapshots(self) -> None:
        while self._snapshots:
            _take_rank_zeros(self._snapshots.pop())

    def _call_method(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for _, leaf in walk(output)):
            self._forwards.add(name)
            self._sees_forwards = self._has_forward_since_step = True
        return output

    def before_backward(self) -> None:
        self._sees_forwards &= self._has_forward_since_step

    def after_step(self) -> None:
        """Called on all ranks when an optimizer steps the model."""
        if not self._places.keys() <= self._skipped and not in_backward():
            self._has_forward_since_step = False
            boundary = self._job.batch_boundary
            self._send_rank_zeros(for_later=self._sees_forwards or boundary.is_ahead)
            if boundary.is_ahead and not self._sees_forwards and self._take_snapshots not in boundary.actions:
                boundary.actions.append(self._take_snapshots)

    @never_compiled
    @torch.no_grad()
    def _send_rank_zeros(self, *, for_later: bool) -> None:
        self._is_due = True
        self._snapshots = []
        for bucket in buckets(self._matched("optimizer.step")):
            own = torch.cat([buffer.reshape(-1) for buffer in bucket])
            is_first = self._ranks.channel.rank == 0
            first = own if is_first else torch.empty_like(own)
            dist.broadcast(to_bytes(first), group=self._ranks.group, group_src=0)
            if is_first:
                continue
            if for_later:
                self._snapshots.append(_Snapshot(bucket, list(map(_write_count, bucket)), own, first))
            else:
                unflatten_into(bucket, first)

    def _matched(self, call: str) -> list[Tensor]:
        """The buffers to send, once the ranks have found that they have the same ones."""
        buffers = {name: buffer for name, buffer in self._saved().items() if name not in self._skipped}
        require_same(
            call,
            [describe(name, buffer) for name, buffer in buffers.items()],
            self._ranks.channel,
            "The ranks' models have different buffers",
            "Register a buffer that is each rank's own with `persistent=False`.",
        )
        return list(buffers.values())

    def private_state(self) -> dict[str, Any]:
        """This rank's part of a checkpoint, whose plain weights are rank 0's. All ranks call it."""
        self.find_buffers()
        if not self._places:
            return {}
        own = unlike_rank_zeros(self._saved(), self._job)
        return {"buffers": {"values": own, "is_due": self._is_due, "forwards": sorted(self._forwards)}}

    def load_private_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Called on all ranks, once they have loaded rank 0's buffers. Returns the rest of the state."""
        self.find_buffers()
        rest = dict(state)
        own = rest.pop("buffers", {})
        load_own(self._saved(), own.get("values", {}))
        self._forwards.update(own.get("forwards", ()))
        self._is_due = False
        self._snapshots = []
        if own.get("is_due"):
            self._send_rank_zeros(for_later=True)
        return rest


def unlike_rank_zeros(tensors: Mapping[str, Tensor], job: Job) -> dict[str, Tensor]:
    """Those of the tensors that have other values here than on rank 0. Only checksums travel."""
    own = checksums({name: tensor.detach() for name, tensor in tensors.items() if tensor.layout == torch.strided})
    first = job.channel.broadcast("save", own)
    return {name: tensors[name].detach() for name in own if own[name] != first.get(name)}


def load_own(tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Copy in what `unlike_rank_zeros` gave. After a load with `strict=False`, some of it may not fit the model."""
    for name, values in saved.items():
        if name in tensors and tensors[name].shape == values.shape:
            tensors[name].detach().copy_(values)


def _take_rank_zeros(snapshot: _Snapshot) -> None:
    """A buffer that the script has written to since the step, as by averaging it over the ranks, stays as it is."""
    sizes = [buffer.numel() for buffer in snapshot.buffers]
    parts = zip(snapshot.own.split(sizes), snapshot.first.split(sizes), strict=True)
    for buffer, count, (own, first) in zip(snapshot.buffers, snapshot.write_counts, parts, strict=True):
        # Collectives and writes through `.data` leave the count as it is.
        if _write_count(buffer) == count and torch.equal(buffer.reshape(-1), own.to(buffer.device)):
            buffer.data.copy_(first.view(buffer.shape))


def _write_count(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else write_count(buffer)
