"""Rank 0's order on every rank. All ranks draw, so that equal generators stay equal, and little has to be sent."""

import pickle
import zlib
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from lite.collectives.channel import Channel
from lite.collectives.packing import to_bytes
from lite.data.order import Order
from lite.data.passes import START


def whole_order(order: Order, channel: Channel) -> Tensor:
    """What iterating a plain RandomSampler or WeightedRandomSampler would give, without a Python list of it all."""
    source = order.source
    with order.seeded() if order.needs_seeding else nullcontext():
        generator = source.generator
        if type(source) is WeightedRandomSampler:
            indices = torch.multinomial(source.weights, len(source), source.replacement, generator=generator).cpu()
        else:
            if generator is None:
                own_seed = int(torch.empty((), dtype=torch.int64).random_())
                generator = torch.Generator().manual_seed(channel.broadcast(START, own_seed))
            dtype = torch.int32 if len(source) < 2**31 else torch.int64  # the same order in half the memory
            indices = torch.randperm(len(source), generator=generator, dtype=dtype)
    # Ranks that were seeded alike have drawn the same, and then nothing more needs to be sent.
    if channel.differences(START, zlib.crc32(indices.numpy().data)):
        channel.broadcast_tensor(START, to_bytes(indices), 0)
    return indices


def end_shuffle(order: Order) -> None:
    """RandomSampler draws a second permutation as it ends."""
    if order.source.generator is not None and not order.needs_seeding:
        torch.randperm(len(order.source), generator=order.source.generator)


def rank_zeros_chunk(chunk: list[Any], channel: Channel) -> list[Any]:
    """For a stretch of any other sampler's order."""
    differs = channel.differences(START, zlib.crc32(pickle.dumps(chunk)))
    return channel.broadcast(START, chunk) if differs else chunk
