"""What scripts do to a loader besides iterating it once."""

import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from lite import LightningLite, MisconfigurationException
from lite.wrappers import LiteDataLoader
from tests.support import on_ranks


def test_a_peek_from_inside_the_loop_leaves_that_loop_alone():
    def run(lite):
        loader, found = lite.setup_dataloaders(DataLoader(range(5), 2)), []
        for batch in loader:
            next(iter(loader))
            found.append((loader.gather(batch).tolist(), loader.is_filler, loader.state_dict()["position"]["units"]))
        return found

    assert on_ranks(run) == [[([0, 1, 2, 3], False, 4), ([4], filler, 8)] for filler in (False, True)]


def test_a_peek_moves_the_loaders_generator_as_in_plain_pytorch():
    def orders(size, prepare, join):
        loader = prepare(DataLoader(range(12), size, shuffle=True, generator=torch.Generator().manual_seed(0)))
        next(iter(loader))
        return [join(loader, torch.cat(list(loader))).tolist() for _ in range(2)]

    plain = orders(4, lambda loader: loader, lambda _, items: items)
    assert on_ranks(lambda lite: orders(2, lite.setup_dataloaders, LiteDataLoader.gather)) == [plain] * 2


@pytest.mark.parametrize("devices", [1, 2])
def test_settings_that_change_after_setup_take_effect(devices):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(range(9)))
        loader.batch_sampler.batch_size = 4 // devices
        loader.collate_fn = lambda items: [-item for item in items]
        return len(loader), [loader.gather(batch) for batch in loader]

    assert on_ranks(run, devices=devices) == [(3, [[0, -1, -2, -3], [-4, -5, -6, -7], [-8]])] * devices


class SlowStart:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        time.sleep(0.3 * (index < 2))
        return index


def test_workers_keep_the_order_of_dealt_batches(capfd):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(SlowStart(), num_workers=2, in_order=False))
        return loader.gather(torch.cat(list(loader))).tolist()

    assert on_ranks(run) == [list(range(7))] * 2
    assert "`in_order=False` is ignored" in capfd.readouterr().err


def test_results_that_are_as_long_as_the_batch():
    def run(lite):
        pairs, boxes = lite.setup_dataloaders(DataLoader(range(4), 2), DataLoader(range(8), 4))
        for ids in pairs:
            assert pairs.gather([(n, f"guess {n}") for n in ids.tolist()]) == [(n, f"guess {n}") for n in range(4)]
            assert [column.tolist() for column in pairs.gather([ids, -ids])] == [[0, 1, 2, 3], [0, -1, -2, -3]]
        for ids in boxes:
            with pytest.raises(MisconfigurationException, match="samples or columns"):
                boxes.gather([torch.full((4,), n) for n in ids.tolist()])
            assert [column.tolist() for column in boxes.gather((ids,) * 4)] == [list(range(8))] * 4

    on_ranks(run)


def test_shard_is_a_bool():
    with pytest.raises(MisconfigurationException, match="True, False or None"):
        LightningLite("cpu").setup_dataloaders(DataLoader(range(4)), shard="false")


@pytest.mark.parametrize("keeps", [False, True])
def test_gather_after_a_break_does_not_depend_on_who_holds_the_iterator(keeps):
    loader = LightningLite("cpu").setup_dataloaders(DataLoader(range(9), 3))
    kept = [iter(loader)]
    batches = list(islice(kept[0], 2))
    if not keeps:
        kept.clear()
    assert loader.gather(torch.cat(batches)).tolist() == [0, 1, 2, 3, 4, 5]
    assert loader.gather(batches[-1]).tolist() == [3, 4, 5]


def test_a_kept_peek_is_no_loop():
    loader = LightningLite("cpu").setup_dataloaders(DataLoader(range(9), 2))
    peek = iter(loader)
    next(peek)
    assert loader.gather(torch.cat(list(islice(loader, 3)))).tolist() == list(range(6))
    assert loader.state_dict()["position"]["units"] == 6


@pytest.mark.parametrize(("count", "form"), [(2, torch.Tensor.tolist), (3, torch.clone)])
def test_a_short_last_batch_is_gathered_as_the_earlier_ones(count, form):
    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(range(8 + 2 * count), 4))
        return [[list(map(int, column)) for column in loader.gather([form(ids)] * count)] for ids in loader][-1]

    assert on_ranks(run) == [[list(range(8, 8 + 2 * count))] * count] * 2
