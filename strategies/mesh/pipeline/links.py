"""Messages between neighbouring stages. Each describes its own tensors, so that batches may differ in shape."""

import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lite.adapters.tensors import without_subclass_overrides
from lite.collectives.channel import Channel
from lite.collectives.packing import from_bytes, to_bytes
from lite.runtime.groups import make_groups_of
from lite.runtime.job import Job

from ...common.transport import SWITCH
from ..layout import gather

CALL = "forward_backward"
#: What a letter begins with: its own length, and that of the pickled message in it.
_LENGTHS = struct.Struct("<QQ")
#: A letter may be this much longer than the one before, and still arrive in one piece.
_SPARE_BYTES = 16384
#: A tensor's bytes begin at a multiple of this, as fast kernels want.
_ALIGNMENT = 64


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        return self.nbytes + -self.nbytes % _ALIGNMENT


def forms_of(tensors: Sequence[Tensor]) -> list[Form]:
    return [Form(tensor.shape, tensor.dtype) for tensor in tensors]


def group_of_stages(job: Job, stages: Sequence[int], backend: str | None = None) -> dist.ProcessGroup | None:
    """A group of this rank's counterparts on these stages, if it is on one. All ranks call this together."""
    mesh = job.mesh
    if backend is None and len(stages) == mesh.size("pipeline"):
        return mesh.group("pipeline")
    first_stage = mesh.seen_from(0).ranks_along(*(axis.name for axis in mesh.axes if axis.name != "pipeline"))
    pipelines = [mesh.seen_from(rank).ranks_along("pipeline") for rank in first_stage]
    return make_groups_of([[ranks[stage] for stage in stages] for ranks in pipelines], job.timeout, backend)


def broadcast(tensors: Sequence[Tensor], source: int, job: Job) -> list[Tensor]:
    """The whole values of one stage's tensors. The other stages pass any tensors of the same shapes and dtypes."""
    with without_subclass_overrides():
        forms = forms_of(tensors)
    if job.mesh.index("pipeline") == source:
        packed = pack([gather(own, job.device) if isinstance(own, DTensor) else own for own in tensors], job.device)
    else:
        packed = room_for(forms, job.device)
    if len(packed):
        dist.broadcast(packed, group=job.mesh.group("pipeline"), group_src=source)
    return unpack(packed, forms)


def pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The tensors' bytes in one tensor, as `unpack` reads them."""
    forms = forms_of(tensors)
    if len(tensors) == 1 and forms[0].nbytes == forms[0].padded_bytes:
        return to_bytes(tensors[0]).to(device)
    packed = room_for(forms, device)
    pack_into(packed, tensors)
    return packed


def pack_into(packed: Tensor, tensors: Sequence[Tensor]) -> None:
    forms = forms_of(tensors)
    for tensor, place in zip(tensors, unpack(packed, forms), strict=True):
        place.copy_(tensor.detach())


def room_for(forms: Sequence[Form], device: torch.device) -> Tensor:
    return torch.empty(sum(form.padded_bytes for form in forms), dtype=torch.uint8, device=device)


def unpack(packed: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    tensors = []
    start = 0
    for form in forms:
        tensors.append(from_bytes(packed[start : start + form.nbytes], form.dtype, form.shape))
        start += form.padded_bytes
    return tensors


class Link:
    """One direction between two stages.

    It is a group of two in which one broadcasts. Unlike gloo's `send`, that can be waited for in slices, and the
    watchdog sees it. So a rank that never sends leads to an error.

    A message travels as a letter of bytes over gloo, so reading it needs no wait for a GPU. Both ends take a letter to
    be about as long as the one before, so the receiver can ask for it early. Whatever does not fit follows in a second
    piece. On the CPU the letter holds the tensors too. Otherwise they follow in a group that both directions share.

    Args:
        job: The job.
        group: For the tensors.
        letter_group: For this direction's letters.
        sender: The sender's position in the groups.
    """

    def __init__(self, job: Job, group: dist.ProcessGroup, letter_group: dist.ProcessGroup, sender: int) -> None:
        self._device = job.device
        self._tensors = Channel(group, job.channel.watchdog, job.device)
        self._letters = Channel(letter_group, job.channel.watchdog)
        self._sender = sender
        self._encloses_tensors = job.device.type == "cpu" and os.environ.get(SWITCH) != "0"
        self._expected_bytes = _SPARE_BYTES
        self._arriving: tuple[Tensor, Any] | None = None
        self._unsent: list[Tensor] = []
        self._sending: list[tuple[Channel, Any]] = []

    @classmethod
    def after_stage(cls, job: Job, stage: int) -> "tuple[Link, Link] | tuple[None, None]":
        """The links to the next stage and back. All ranks call this together. Those on other stages get None."""
        pair = (stage, stage + 1)
        group = group_of_stages(job, pair)
        onward = group_of_stages(job, pair, "gloo")
        back = group_of_stages(job, pair, "gloo")
        if group is None or onward is None or back is None:
            return None, None
        return cls(job, group, onward, sender=0), cls(job, group, back, sender=1)

    def send(self, message: Any, tensors: Sequence[Tensor]) -> None:
        """Start to send the letter. `send_tensors` must follow, and they stay as they are until `finish_sending`."""
        forms = forms_of(tensors)
        pickled = pickle.dumps((message, forms, self._encloses_tensors))
        header = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
        parts = [header, *tensors] if self._encloses_tensors else [header]
        length = _ALIGNMENT + sum(form.padded_bytes for form in forms_of(parts))
        letter = torch.empty(max(length, self._expected_bytes), dtype=torch.uint8, device="cpu")
        letter[: _LENGTHS.size] = torch.frombuffer(bytearray(_LENGTHS.pack(length, len(pickled))), dtype=torch.uint8)
        pack_into(letter[_ALIGNMENT:], parts)
        self._start_sending(self._letters, letter[: self._expected_bytes])
        self._start_sending(self._letters, letter[self._expected_bytes :])
        self._expected_bytes = length + _SPARE_BYTES
        if not self._encloses_tensors:
            self._unsent.append(pack(tensors, self._device))

    def send_tensors(self) -> None:
        """NCCL buffers nothing, so this must have the same place among the transfers as the neighbour's `receive`."""
        while self._unsent:
            self._start_sending(self._tensors, self._unsent.pop(0))

    def finish_sending(self) -> None:
        while self._sending:
            channel, work = self._sending.pop(0)
            channel.wait(CALL, work)

    def expect(self) -> None:
        """Let the next message arrive while this rank computes. `receive` must follow.

        The watchdog takes this for a wait. So the sender must need nothing more from this rank in order to send, or a
        long computation here would look like a deadlock. That is true of the next batch, but not of gradients.
        """
        if self._arriving is None:
            letter = torch.empty(self._expected_bytes, dtype=torch.uint8, device="cpu")
            work = dist.broadcast(letter, group=self._letters.group, async_op=True, group_src=self._sender)
            self._arriving = letter, work

    def receive(self) -> tuple[Any, list[Tensor]]:
        self.expect()
        assert self._arriving is not None
        letter, work = self._arriving
        self._arriving = None
        self._letters.wait(CALL, work)
        length, header_length = _LENGTHS.unpack_from(letter.numpy().data)
        if length > len(letter):
            rest = letter.new_empty(length - len(letter))
            self._letters.broadcast_tensor(CALL, rest, self._sender)
            letter = torch.cat([letter, rest])
        self._expected_bytes = length + _SPARE_BYTES

        header = Form(torch.Size([header_length]), torch.uint8)
        message, forms, encloses_tensors = pickle.loads(letter[_ALIGNMENT : _ALIGNMENT + header_length].numpy().data)
        if encloses_tensors:
            return message, unpack(letter[_ALIGNMENT + header.padded_bytes :], forms)
        packed = room_for(forms, self._device)
        self._tensors.broadcast_tensor(CALL, packed, self._sender)
        return message, unpack(packed, forms)

    def _start_sending(self, channel: Channel, content: Tensor) -> None:
        if len(content):
            work = dist.broadcast(content, group=channel.group, async_op=True, group_src=self._sender)
            self._sending.append((channel, work))
