"""One writer per autosave folder."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager

import pytest

from lite import LightningLite, MisconfigurationException
from lite.checkpoint import lock
from tests.support import forked


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "LOCK_PATIENCE", 0.2)


@pytest.fixture(params=["with locks", "without locks"])
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "without locks":
        monkeypatch.setattr(fcntl, "lockf", unsupported)


def one_step(lite, folder):
    saver = lite.autosave(folder, {"seen": 0}, every=1)
    saver.step()
    return saver.steps


@contextmanager
def live_job(folder):
    """A job that has saved once, with a forked child that will outlive it, as a loader's worker does."""
    context = multiprocessing.get_context("fork")
    worker = context.SimpleQueue()

    def run(lite):
        lock.RENEWAL = 0.5  # only here: a newcomer keeps its full patience, in case this process stalls
        one_step(lite, folder)
        if child := os.fork():
            worker.put(child)
        time.sleep(100)
        os._exit(0)

    process = context.Process(target=lambda: LightningLite("cpu").launch(run))
    process.start()
    worker_pid = worker.get()
    try:
        yield process
    finally:
        os.kill(worker_pid, signal.SIGKILL)
        process.kill()
        process.join()


def kill(process):
    process.kill()
    while process.exitcode is None:  # `join` would wait for the worker too
        time.sleep(0.01)


def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, file_system):
    with live_job(tmp_path) as first:
        with pytest.raises(MisconfigurationException, match=f"{tmp_path} is in use by process {first.pid} on "):
            forked().launch(one_step, tmp_path)
        kill(first)
        assert forked().launch(one_step, tmp_path) == 2
    assert sorted(os.listdir(tmp_path)) == ["step-000000001.ckpt", "step-000000002.ckpt"]


def test_a_restart_waits_for_a_holder_that_is_about_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LOCK_PATIENCE", 60)
    with live_job(tmp_path) as first:
        monkeypatch.setattr(time, "sleep", lambda seconds: first.kill())
        assert LightningLite("cpu").launch(one_step, tmp_path) == 2


def stranger():
    return json.dumps({"id": "x", "host": "node7", "pid": 1, "script": "other.py", "since": "noon"}).encode()


def test_a_lease_from_another_machine_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL", 0.05)
    file = lock.Location(f"memory://{tmp_path.name}/{lock.LOCK_NAME}")
    file.fs.pipe_file(file.path, stranger())
    assert LightningLite("cpu").launch(one_step, f"memory://{tmp_path.name}") == 1


def test_a_job_that_has_lost_its_folder_saves_no_more(tmp_path, file_system):
    def run(lite):
        saver = lite.autosave(tmp_path, {"seen": 0}, every=1)
        (tmp_path / lock.LOCK_NAME).unlink()
        (tmp_path / lock.LOCK_NAME).write_bytes(stranger())
        saver.step()

    with pytest.raises(MisconfigurationException, match="taken over by process 1 on node7"):
        LightningLite("cpu").launch(run)
    assert os.listdir(tmp_path) == [lock.LOCK_NAME]


def test_one_process_may_autosave_to_a_folder_again(tmp_path):
    assert LightningLite("cpu").launch(lambda lite: [one_step(lite, tmp_path) for _ in range(2)]) == [1, 2]
