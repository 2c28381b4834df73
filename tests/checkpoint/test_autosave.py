import argparse
import os
import signal
import time
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lite import LightningLite, MisconfigurationException
from tests.conformance.scenarios import adamw, dataset, prepare
from tests.conformance.test_resume import with_dropout
from tests.support import assert_close, forked, wait_until


def train(lite, folder, every=100, keep=3, workers=0, at_step=lambda lite, step: None, epochs=2, **options):
    model, optimizer = prepare(lite, adamw, with_dropout)
    data = lite.setup_dataloaders(DataLoader(dataset(29), 3, shuffle=True, num_workers=workers))
    saver = lite.autosave(folder, {"model": model, "optimizer": optimizer, "data": data}, every, keep, **options)
    while data.epoch < epochs:
        for window in lite.accumulate(data):
            at_step(lite, saver.steps + 1)
            for x, y in window:
                lite.backward(F.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            saver.step()
    return lite.full_state_dict(model)


def steps_in(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.glob("step-*.ckpt"))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_new_process_goes_on_bit_identically(tmp_path, workers):
    def crash(lite, step):
        assert step != 4

    with pytest.raises(AssertionError):
        forked().launch(train, tmp_path / "a", every=3, workers=workers, at_step=crash)
    assert steps_in(tmp_path / "a") == [3]
    assert_close(*(forked().launch(train, tmp_path / name, workers=workers) for name in "ab"))


def test_it_prunes_only_its_own_files(tmp_path):
    others = ["best.ckpt", "step-1.ckpt.bak", "notes.txt"]
    for name in [*others, ".step-000000001.ckpt.0123456789ab.lite-draft"]:
        (tmp_path / name).touch()
    forked().launch(train, tmp_path, every=3, keep=2)
    assert sorted(os.listdir(tmp_path)) == sorted([*others, "step-000000009.ckpt", "step-000000010.ckpt"])


def test_it_passes_over_a_damaged_checkpoint_but_not_over_all(tmp_path, capfd):
    straight = forked().launch(train, tmp_path, every=4)
    (tmp_path / "step-000000010.ckpt").write_bytes(b"PK")
    assert_close(forked().launch(train, tmp_path), straight)
    assert f"resumed from {tmp_path}/step-000000008.ckpt" in capfd.readouterr().err
    for path in tmp_path.glob("step-*"):
        path.write_bytes(b"PK")
    with pytest.raises(MisconfigurationException, match="truncated"):
        forked().launch(train, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("target", ["rank 1", "rank 1 and its workers", "launcher"])
def test_a_signal_stops_all_ranks_at_one_step(tmp_path, number, target):
    def send(lite, step):
        (tmp_path / f"reached-{lite.global_rank}").write_text(str(step))
        if step == 3 and lite.global_rank == 1:
            if target == "rank 1":
                os.kill(os.getpid(), number)
            elif target == "launcher":
                arrived = []
                savers_handler = signal.getsignal(number)
                signal.signal(number, lambda *details: arrived.append(savers_handler(*details)))
                os.kill(os.getppid(), number)
                wait_until(lambda: arrived)
            elif (helper := os.fork()) == 0:  # workers do obey their own parent
                group = os.getpgid(0)
                os.setpgid(0, 0)
                os.killpg(group, number)
                os._exit(0)
            else:
                os.waitpid(helper, 0)

    workers = int("workers" in target)
    with pytest.raises(SystemExit) as stop:
        forked().launch(train, tmp_path / "a", at_step=send, workers=workers)
    (step,) = steps_in(tmp_path / "a")
    assert stop.value.code == 128 + number and step in (3, 4)
    assert [int((tmp_path / f"reached-{rank}").read_text()) for rank in range(2)] == [step] * 2
    assert_close(*(forked().launch(train, tmp_path / name) for name in "ab"))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_signal_waits_for_the_background_save(tmp_path, sharded, monkeypatch):
    def send(lite, step):
        if step == 3 and lite.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    options = {"every": 2, "keep": 1, "sharded": sharded, "blocking": False}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "fsync", lambda descriptor: time.sleep(0.1))
        forked("fsdp").launch(train, tmp_path / "a", at_step=send, **options)
    (step,) = steps_in(tmp_path / "a")
    assert step in (3, 4) and (tmp_path / "a" / f"step-{step:09}.ckpt").is_dir() == sharded
    assert_close(forked("fsdp").launch(train, tmp_path / "a", **options), forked("fsdp").launch(train, tmp_path / "b"))
    assert os.listdir(tmp_path / "a") == ["step-000000010.ckpt"]


def test_a_background_save_is_finished_or_reported_when_the_job_fails(tmp_path, monkeypatch, capfd):
    def run(lite, path):
        lite.save({"step": 1}, path, blocking=False)
        raise ZeroDivisionError

    (tmp_path / "file").touch()
    monkeypatch.setattr("lite.checkpoint.background._PATIENCE_ON_ERROR", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.1))
    for path in (tmp_path / "c", tmp_path / "file" / "c"):
        with pytest.raises(ZeroDivisionError):
            LightningLite("cpu").launch(run, path)
    assert (tmp_path / "c").exists() and f"failed too: [Errno 17] Could not save {path}" in capfd.readouterr().err


def test_one_process_stops_at_once_and_gives_the_signals_back(tmp_path):
    lite = LightningLite("cpu")
    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(SystemExit):
        lite.launch(train, tmp_path, at_step=lambda _, step: step == 3 and signal.raise_signal(signal.SIGUSR1))
    assert steps_in(tmp_path) == [3] and type(signal.getsignal(signal.SIGUSR1)) is type(before)


def test_a_remote_folder(tmp_path):
    runs = [LightningLite("cpu").launch(train, f"memory://{tmp_path.name}", every=2, epochs=n) for n in (1, 2)]
    assert_close(runs[1], LightningLite("cpu").launch(train, tmp_path))


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1, "keep": 0}])
def test_bad_arguments(tmp_path, options):
    with pytest.raises(MisconfigurationException, match="at least 1"):
        LightningLite("cpu").autosave(tmp_path, {"x": torch.ones(1)}, **options)


def test_pruning_a_link_keeps_what_it_points_to(tmp_path):
    lite, kept = LightningLite("cpu"), tmp_path / "kept.ckpt"
    lite.save({"seen": 1}, kept)
    (tmp_path / "step-000000001.ckpt").symlink_to(kept)
    lite.launch(lambda lite: lite.autosave(tmp_path, {"seen": 0}, every=1, keep=1).step())
    assert steps_in(tmp_path) == [2] and lite.load(kept) == {"seen": 1}


@pytest.mark.parametrize("value", [deque([1]), argparse.Namespace(), np.array([{}])])
def test_a_state_that_could_not_be_resumed_is_refused_at_once(tmp_path, value):
    def run(lite, **options):
        saver = lite.autosave(tmp_path, {"value": value}, every=1, **options)
        saver.step()
        return saver.steps

    with pytest.raises(MisconfigurationException, match="could save but not resume"):
        LightningLite("cpu").launch(run)
    assert [LightningLite("cpu").launch(run, weights_only=False) for _ in range(2)] == [1, 2]


def test_a_file_in_place_of_the_folder_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Could not save .*file"):
        LightningLite("cpu").autosave(tmp_path / "file", {}, every=100)
