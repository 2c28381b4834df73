"""Random numbers that are a hash of their sample and their index in it, and so need no generator.

An element gets the same number whichever rank holds its sample, wherever the sample stands in the batch, and however
far the batch is padded.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_INT32 = 1 << 32
#: Odd constants with well-mixed bits: the golden ratio's, and the two multipliers of MurmurHash3's finalizer.
_STEP, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x9E3779B1 - _INT32, 0x85EBCA6B - _INT32, 0xC2B2AE35 - _INT32


class Stream(NamedTuple):
    """What one draw's numbers follow from."""

    #: Each sample's key, as a column of its low 32 bits and one of its high ones.
    keys: Tensor
    #: Tells this draw from the others on the same samples.
    salt: int
    #: For each dimension of a sample, the index at which this rank's part begins.
    offsets: Sequence[int]


def key_words(keys: Sequence[int], device: torch.device) -> Tensor:
    """For `Stream.keys`. From pinned memory the copy to a GPU does not make the host wait."""
    on_host = torch.tensor(keys, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return on_host.view(torch.int32).view(-1, 2).to(device, non_blocking=True)


def words(stream: Stream, shape: Sequence[int], lane: int = 0) -> Tensor:
    """Uniform int32 numbers of a shape whose first dimension counts the samples. Each lane gives other ones."""
    low_salt = _signed(stream.salt + lane * _STEP)
    high_salt = _signed(stream.salt >> 32)
    state = _mix(_mix(stream.keys[:, 0] + low_salt) + stream.keys[:, 1] + high_salt)
    # Only the last round works on the full size.
    for dimension, (length, offset) in enumerate(zip(shape[1:], stream.offsets, strict=True), 1):
        indices = torch.arange(offset, offset + length, dtype=torch.int32, device=state.device)
        scattered = _mix(indices * _STEP + _signed(high_salt + dimension))
        state = _mix(state.unsqueeze(-1) + scattered)
    return state


def below(stream: Stream, shape: Sequence[int], probability: float) -> Tensor:
    """Booleans that are true with this probability."""
    if probability >= 1:
        return torch.ones(shape, dtype=torch.bool, device=stream.keys.device)
    return words(stream, shape) < int(probability * _INT32) - _INT32 // 2


def uniform(stream: Stream, shape: Sequence[int], dtype: torch.dtype, centred: bool = False) -> Tensor:
    """Numbers from 0 up to 1, spaced so that `dtype` holds each exactly. If `centred`, none is 0."""
    bits = min(52, 1 - int(math.log2(torch.finfo(dtype).eps))) - centred
    steps = integers(stream, shape) if bits > 31 else words(stream, shape)
    steps &= (1 << bits) - 1
    values = steps.to(torch.promote_types(dtype, torch.float32))
    return values.add_(0.5 * centred).mul_(2.0**-bits)


def normal(stream: Stream, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Standard normal numbers, by the inverse of their distribution function."""
    values = uniform(stream, shape, torch.promote_types(dtype, torch.float32), centred=True)
    return values.mul_(2).sub_(1).erfinv_().mul_(2**0.5)


def integers(stream: Stream, shape: Sequence[int]) -> Tensor:
    """Uniform int64 numbers from 0 up to 2**62."""
    high, low = (words(stream, shape, lane).long() & 0x7FFFFFFF for lane in (0, 1))
    return (high << 31) | low


def _mix(state: Tensor) -> Tensor:
    """Scramble in place. Each step can be undone, so different inputs stay different."""
    for shift, multiplier in ((16, _FIRST_MULTIPLIER), (13, _SECOND_MULTIPLIER)):
        state ^= _shifted(state, shift)
        state *= multiplier
    return state


def _shifted(state: Tensor, shift: int) -> Tensor:
    shifted = state >> shift
    shifted &= (1 << (32 - shift)) - 1  # torch has no unsigned shift, so the copies of the sign are cleared
    return shifted


def _signed(number: int) -> int:
    return (number + _INT32 // 2) % _INT32 - _INT32 // 2
