"""Tensors that the ranks hold in boxes of any form."""

import random

import pytest
import torch
from torch import nn

from lite.checkpoint.checkpoints import read_checkpoint
from lite.checkpoint.storage import Location
from lite.errors import CollectiveError
from lite.pieces import Box, Piece, Stored, assemble, boxes_of_range, take
from tests.support import assert_close, on_ranks

FULL = torch.arange(48.0).view(6, 8)
#: The rows and columns of FULL on each of four ranks.
SPLITS = {
    "columns": [[range(6), range(0, 3)], [range(6), range(3, 6)], [range(6), range(6, 8)], [range(6), range(0)]],
    "blocks": [[rows, columns] for rows in (range(3), range(3, 6)) for columns in (range(4), range(4, 8))],
    "strided": [[rows, columns] for rows in ([0, 1, 4], [2, 3, 5]) for columns in ([0, 1, 4, 5], [2, 3, 6, 7])],
    "copies": [[range(6), range(4)], [range(6), range(4, 8)]] * 2,
}


def shard(indices):
    rows, columns = indices
    return FULL[list(rows)][:, list(columns)]


class Spread(nn.Linear):
    """A model whose state is in pieces, as a sharded model's handle gives it."""

    def __init__(self, rank, names=SPLITS):
        super().__init__(1, 1)
        self.pieces = {name: Piece(shard(SPLITS[name][rank]), FULL.shape, indices=SPLITS[name][rank]) for name in names}
        start, stop = [0, 3, 21, 21, 48][rank : rank + 2]
        self.pieces["flat"] = Piece(FULL.view(-1)[start:stop], FULL.shape, start)
        self.pieces["tied"] = Piece(FULL.view(-1)[start:stop], FULL.shape, start)

    def state_dict(self, **options):
        return dict(self.pieces)


def test_a_flat_range_is_covered_by_boxes_in_order():
    generator = random.Random(0)
    for _ in range(200):
        shape = [generator.randint(1, 4) for _ in range(generator.randint(0, 4))]
        full = torch.arange(torch.Size(shape).numel()).view(shape)
        start, stop = sorted(generator.randint(0, full.numel()) for _ in range(2))
        boxes = list(boxes_of_range(shape, start, stop))
        assert [value for box in boxes for value in box.of(full).reshape(-1).tolist()] == list(range(start, stop))
        assert [box.flat_start(shape) for box in boxes] == [box.of(full).min() for box in boxes]


def test_a_stored_tensor_reads_only_the_chunks_that_it_needs():
    read = []
    halves = [Box((0, 0), (6, 4)), Box((0, 4), (6, 4))]
    stored = Stored(FULL.shape, FULL.dtype, {box: lambda box=box: read.append(box) or box.of(FULL) for box in halves})
    assert_close(take(stored, Box((1, 5), (2, 2))), FULL[1:3, 5:7])
    assert read == halves[1:]
    assert_close(take(stored, 3, 99), FULL.view(-1)[3:])
    assert read == [halves[1], *halves]


def test_pieces_of_every_form_are_saved_and_read_back(tmp_path):
    def run(lite):
        state = {"model": Spread(lite.global_rank)}
        lite.save(state, tmp_path / "file")
        lite.save(state, tmp_path / "background", sharded=True, blocking=False)
        lite.save(state, tmp_path / "boxes", sharded=True)
        lite.save({"model": Spread(lite.global_rank, [])}, tmp_path / "ranges", sharded=True)
        joined = lite.full_state_dict(state["model"])

        channel = lite._lite_training.job.channel
        on_one = assemble("test", state["model"].pieces, channel, receiver=2)
        assert all((value is not None) == (lite.global_rank == 2) for value in on_one.values())
        with pytest.raises(CollectiveError, match="hold 24 of 48 elements"):
            assemble("test", Piece(FULL[:3], FULL.shape), channel)
        return joined, [lite.load(tmp_path / name)["model"] for name in ("file", "background", "boxes")]

    for joined, loaded in on_ranks(run, devices=4):
        for weights in (joined, *loaded):
            assert_close(dict(weights), dict.fromkeys([*SPLITS, "flat", "tied"], FULL))
            assert weights["tied"].data_ptr() == weights["flat"].data_ptr() != weights["blocks"].data_ptr()

    opened = {name: read_checkpoint(Location(tmp_path / name), True) for name in ("file", "ranges", "boxes")}
    versions = {name: checkpoint.own_entry["version"] for name, checkpoint in opened.items()}
    assert versions == {"file": 1, "ranges": 1, "boxes": 2}
    for stored in opened["boxes"][0]["model"].values():
        for indices in [*SPLITS["strided"], *SPLITS["columns"]]:
            local = torch.zeros_like(shard(indices))
            Piece(local, FULL.shape, indices=indices).fill(stored)
            assert_close(local, shard(indices))
