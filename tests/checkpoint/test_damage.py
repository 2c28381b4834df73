"""A damaged checkpoint never loads. `make crash-test` tries 10,000 faults."""

import argparse
import collections
import copy
import errno
import os
import random
import re
import shutil
import zipfile
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from lite import LightningLite, MisconfigurationException
from lite.checkpoint import byte_range
from lite.checkpoint.archive import DamagedCheckpoint
from lite.cli import main
from tests.checkpoint.test_format import FIXTURES
from tests.conformance.scenarios import adamw, prepare
from tests.support import assert_close, on_ranks

FAULTS = int(os.environ.get("LITE_TEST_FAULTS", "200"))
STORED = ["version-1.ckpt", "version-1-sharded", "version-2-sharded"]
both_forms = pytest.mark.parametrize("sharded", [False, True])


def flip_a_bit(raw, chance):
    raw[chance.randrange(len(raw))] ^= 1 << chance.randrange(8)


def flip_a_bit_in_a_header(raw, chance):
    """Most bytes are a tensor's, so chance alone would seldom hit one."""
    start = max(raw.rfind(b"PK", 0, chance.randrange(len(raw))), 0)
    raw[min(start + chance.randrange(64), len(raw) - 1)] ^= 1 << chance.randrange(8)


def zero_a_block(raw, chance):
    size = chance.choice([16, 512, 4096])
    start = chance.randrange(len(raw)) // size * size
    raw[start : start + size] = bytes(len(raw[start : start + size]))


def cut(raw, chance):
    del raw[chance.randrange(len(raw)) :]


def data_files(path):
    return [path] if path.is_file() else sorted([path / "index.pt", *path.glob("*/*.distcp")])


def flip_in(path, values):
    """Flip a bit in the first stored copy of these values."""
    needle = values.detach().numpy().tobytes()
    victim = next(file for file in data_files(path) if needle in file.read_bytes())
    raw = bytearray(victim.read_bytes())
    raw[raw.index(needle) + 3] ^= 0x40
    victim.write_bytes(raw)


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(30, 40), nn.BatchNorm1d(40))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 30)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": seed}


def values_of(state):
    return copy.deepcopy([state["model"].state_dict(), state["optimizer"].state_dict()["state"], state["step"]])


@pytest.mark.parametrize("source", ["file", "sharded", *STORED])
def test_any_fault_gives_the_right_state_or_is_named(tmp_path, source):
    lite = LightningLite("cpu")
    path = tmp_path / "c"
    state = trained(2)
    before = values_of(state)
    if source in STORED:
        (shutil.copytree if (FIXTURES / source).is_dir() else shutil.copy)(FIXTURES / source, path)
    else:
        lite.save(trained(1), path, sharded=source == "sharded")

    def load():
        if source in STORED:
            content = lite.load(path)
            return [content["model"], content.get("optimizer", {}).get("state", {}), content.get("step", 0)]
        fresh = copy.deepcopy(state)
        try:
            lite.load(path, fresh)
        except DamagedCheckpoint:
            assert_close(values_of(fresh), before)
            raise
        return values_of(fresh)

    right = load()
    chance = random.Random(source)
    outcomes = collections.Counter()
    for _ in range(FAULTS // 5):
        victim = chance.choice(data_files(path))
        original = victim.read_bytes()
        raw = bytearray(original)
        chance.choice([flip_a_bit, flip_a_bit_in_a_header, zero_a_block, cut])(raw, chance)
        victim.write_bytes(raw)
        try:
            assert_close(load(), right)
            outcomes["right"] += 1
        except DamagedCheckpoint as error:
            assert str(path) in str(error) and "damaged" in str(error) and "weights_only" not in str(error)
            outcomes["named"] += 1
        victim.write_bytes(original)
    print(f"{source}: {dict(outcomes)}")
    assert outcomes["named"] > outcomes["right"]


@pytest.mark.skipif(FAULTS < 10_000, reason="part of `make crash-test`")
def test_every_bit_of_a_small_file(tmp_path):
    lite = LightningLite("cpu")
    content = {"a": torch.arange(5.0), "b": torch.ones(3), "step": 7}
    lite.save(content, tmp_path / "c")
    original = (tmp_path / "c").read_bytes()
    for bit in range(8 * len(original)):
        raw = bytearray(original)
        raw[bit // 8] ^= 1 << bit % 8
        (tmp_path / "c").write_bytes(raw)
        try:
            loaded = lite.load(tmp_path / "c")
        except DamagedCheckpoint:
            continue
        assert_close(loaded, content)


def test_a_header_that_only_torch_reads_is_verified_before_the_commit(tmp_path):
    lite = LightningLite("cpu")
    lite.save(trained(1), tmp_path / "c", sharded=True)
    (shard,) = tmp_path.glob("c/*/*.distcp")
    raw = bytearray(shard.read_bytes())
    raw[raw.rindex(b"PK\x01\x02") + 35] ^= 1  # the number of the disk on which a record starts
    shard.write_bytes(raw)
    state = trained(2)
    with pytest.raises(DamagedCheckpoint):
        lite.load(tmp_path / "c", state)
    assert_close(values_of(state), values_of(trained(2)))


@both_forms
def test_a_record_whose_size_and_checksum_are_zeroed_is_not_taken_for_an_empty_one(tmp_path, sharded):
    lite = LightningLite("cpu")
    lite.save({"model": nn.Linear(2, 2, bias=False)}, tmp_path / "c", sharded=sharded)
    for victim in data_files(tmp_path / "c"):
        original = victim.read_bytes()
        for entry in re.finditer(b"PK\x01\x02", original):
            raw = bytearray(original)
            raw[entry.start() + 16 : entry.start() + 28] = bytes(12)
            victim.write_bytes(raw)
            with pytest.raises(DamagedCheckpoint):
                lite.load(tmp_path / "c")
        victim.write_bytes(original)


@both_forms
@pytest.mark.parametrize("is_restricted", [False, True])
def test_every_block_of_a_large_tensor_is_verified(tmp_path, sharded, is_restricted, monkeypatch):
    monkeypatch.setattr(byte_range, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(byte_range, "_BYTES_PER_THREAD", 10_000)
    monkeypatch.setattr(byte_range, "_READ_BYTES", 3_000)
    monkeypatch.setattr(byte_range, "_HUGE_PAGE_BYTES", 8192)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if is_restricted:
        monkeypatch.setattr(byte_range, "ThreadPoolExecutor", Mock(side_effect=RuntimeError("can't start new thread")))
        monkeypatch.setattr(byte_range, "_MADV_POPULATE_READ", -1)  # as on an older kernel
    lite = LightningLite("cpu")
    model = nn.Linear(100, 110)
    model.weight.data = torch.arange(11_000.0).reshape(110, 100)
    lite.save({"model": model}, tmp_path / "c", sharded=sharded)
    assert_close(lite.load(tmp_path / "c")["model"], model.state_dict())
    for row in (0, 30, 60, 90, 109):
        lite.save({"model": model}, tmp_path / "c", sharded=sharded)
        flip_in(tmp_path / "c", model.weight[row, -2:])
        with pytest.raises(DamagedCheckpoint, match="Bad CRC"):
            lite.load(tmp_path / "c")


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_damage_in_one_ranks_optimizer_state_changes_nothing_on_any(tmp_path, strategy):
    def run(lite):
        model, optimizer = prepare(lite, adamw)
        state = {"model": model, "optimizer": optimizer}

        def step():
            lite.backward(model(torch.randn(2, 5)).sum())
            optimizer.step()
            optimizer.zero_grad()

        for sharded in (False, True):
            path = tmp_path / str(sharded)
            step()
            lite.save(state, path, sharded=sharded)
            if lite.is_global_zero:
                moments = [entry["exp_avg"] for entry in lite.load(path)["optimizer"]["state"].values()]
                flip_in(path, moments[-1].flatten()[-1:])
            step()
            before = lite.full_state_dict(model)
            with pytest.raises(DamagedCheckpoint, match="Bad CRC"):
                lite.load(path, state)
            assert_close(lite.full_state_dict(model), before)

    on_ranks(run, strategy=strategy)


@both_forms
def test_a_failure_to_read_is_not_damage(tmp_path, sharded, monkeypatch):
    lite = LightningLite("cpu")
    lite.save(trained(1), tmp_path / "c", sharded=sharded)
    pread = os.pread

    def fails_past_the_start(descriptor, size, offset):
        if offset > 100:
            raise OSError(errno.EIO, "Input/output error")
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", fails_past_the_start)
    with pytest.raises(OSError, match=f"Could not read {tmp_path}/c.*Input/output error") as failure:
        lite.load(tmp_path / "c", trained(2))
    assert failure.value.errno == errno.EIO


def test_a_missing_class_is_not_damage(tmp_path, monkeypatch):
    torch.save({"args": argparse.Namespace()}, tmp_path / "c")
    monkeypatch.delattr(argparse, "Namespace")
    with pytest.raises(MisconfigurationException, match=r"is whole, but .*Namespace"):
        LightningLite("cpu").load(tmp_path / "c", weights_only=False)


@both_forms
def test_checksums_are_written_even_if_the_script_turned_them_off(tmp_path, sharded):
    lite = LightningLite("cpu")
    state = trained(1)
    torch.serialization.set_crc32_options(False)
    try:
        lite.save(state, tmp_path / "c", sharded=sharded)
        torch.save({"a": torch.ones(2)}, tmp_path / "plain")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_close(lite.load(tmp_path / "plain"), {"a": torch.ones(2)})
    flip_in(tmp_path / "c", state["model"][0].weight)
    with pytest.raises(DamagedCheckpoint):
        lite.load(tmp_path / "c")


def test_torchs_old_format_loads_and_a_repacked_file_is_refused(tmp_path):
    lite = LightningLite("cpu")
    content = {"a": torch.ones(200)}
    torch.save(content, tmp_path / "old", _use_new_zipfile_serialization=False)
    assert_close(lite.load(tmp_path / "old"), content)
    torch.save(content, tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "new") as new, zipfile.ZipFile(tmp_path / "packed", "w", 8) as packed:
        for name in new.namelist():
            packed.writestr(name, new.read(name))
    with pytest.raises(MisconfigurationException, match="is compressed"):
        lite.load(tmp_path / "packed")


@both_forms
def test_autosave_takes_the_one_before_and_keeps_its_last_good_one(tmp_path, sharded, capfd):
    def run(lite, every, until):
        state = trained(0)
        saver = lite.autosave(tmp_path, state, every, keep=2, sharded=sharded)
        resumed = saver.steps
        while saver.steps < until:
            saver.step()
        return resumed

    def saved():
        return sorted(int(path.stem[5:]) for path in tmp_path.glob("step-*"))

    LightningLite("cpu").launch(run, every=4, until=8)
    flip_in(tmp_path / "step-000000008.ckpt", trained(0)["model"][0].weight)
    assert main(["export", str(tmp_path / "step-000000008.ckpt"), str(tmp_path / "out.pt")]) == 2
    assert LightningLite("cpu").launch(run, every=10, until=10) == 4
    assert "step-000000008.ckpt is not a whole checkpoint. It is damaged" in capfd.readouterr().err
    assert saved() == [4, 8, 10]
    assert LightningLite("cpu").launch(run, every=1, until=12) == 10
    assert saved() == [11, 12]
