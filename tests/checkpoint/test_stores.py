"""Checkpoints in a bucket, through s3fs and an S3 server on loopback."""

import asyncio
import gc
import multiprocessing
import os
import sys
import uuid
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import fsspec.asyn
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from torch import nn

from lite import LightningLite, MisconfigurationException
from lite.checkpoint import lock
from lite.checkpoint.archive import DamagedCheckpoint
from lite.checkpoint.storage import Location, write_file
from lite.cli import main
from tests.checkpoint.test_autosave import train
from tests.checkpoint.test_format import FIXTURES
from tests.checkpoint.test_lock import kill, live_job, one_step
from tests.conformance.test_resume import plain_result, run
from tests.support import assert_close, on_ranks, run_python, started, write_script

s3fs = pytest.importorskip("s3fs")
both_forms = pytest.mark.parametrize("sharded", [False, True])


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    """Runs the server, and points s3fs at it alone, with dummy keys."""
    rules = tmp_path_factory.mktemp("s3") / "rules"
    rules.write_text("")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with started("-P", Path(__file__).with_name("s3_server.py"), rules) as server:
            port = int(server.stdout.readline())
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            s3fs.S3FileSystem.clear_instance_cache()
            yield rules
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def store(rules):
    """A client of its own, as another process would have."""
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def bucket(store):
    name = uuid.uuid4().hex
    store.mkdir(name)
    return f"s3://{name}"


@contextmanager
def denying(rules, pattern):
    rules.write_text(pattern)
    try:
        yield
    finally:
        rules.write_text("")


def names(store, folder):
    return sorted(path.rpartition("/")[2] for path in store.ls(folder))


def test_both_forms_reshard_export_and_inspect(bucket, store, tmp_path, capsys):
    paths = [f"{bucket}/run/file", f"{bucket}/run/folder"]
    on_ranks(lambda lite: run(lite, 3, save=[(3, paths[0], False), (3, paths[1], True)]), strategy="fsdp")
    resumed = on_ranks(lambda lite: [run(lite, 7, path) for path in paths], strategy="fsdp", devices=3)
    assert_close(resumed, [[plain_result()] * 2] * 3, 1e-5)
    assert main(["export", paths[1], f"{bucket}/weights.pt"]) == 0
    lite = LightningLite("cpu")
    assert_close(lite.load(f"{bucket}/weights.pt"), lite.load(paths[0])["model"])
    assert [main(["inspect", path]) for path in paths] == [0, 0]

    victim = store.glob(f"{paths[1]}/*/__1_0.distcp")[0]
    store.pipe_file(victim, bytes(4096) + store.cat_file(victim)[4096:])
    assert main(["inspect", paths[1]]) == 1
    with pytest.raises(DamagedCheckpoint, match="__1_0"):
        LightningLite("cpu").launch(run, 7, paths[1])


@pytest.mark.parametrize(("sharded", "blocking"), [(False, True), (True, False)])
def test_autosave_resumes_and_prunes(bucket, store, tmp_path, sharded, blocking):
    options = {"every": 6, "keep": 2, "sharded": sharded, "blocking": blocking}
    LightningLite("cpu").launch(train, bucket, epochs=1, **options)
    assert_close(LightningLite("cpu").launch(train, bucket, **options), LightningLite("cpu").launch(train, tmp_path))
    assert names(store, bucket) == ["step-000000018.ckpt", "step-000000020.ckpt"]


@both_forms
@pytest.mark.parametrize("prefix", ["", "filecache::"])
def test_no_cache_serves_an_old_checkpoint(bucket, store, sharded, prefix):
    lite = LightningLite("cpu")
    path = f"{prefix}{bucket}/c"
    lite.save({"model": nn.Linear(2, 2)}, path, sharded=sharded)
    lite.load(path)
    Location(path).fs.ls(bucket)
    newer = nn.Linear(20, 20)
    lite.save({"model": newer}, f"{bucket}/newer", sharded=sharded)
    for file in store.find(f"{bucket}/newer"):
        store.cp_file(file, file.replace("/newer", "/c"))
    assert_close(lite.load(path)["model"], newer.state_dict())


@pytest.mark.parametrize(("sharded", "denied"), [(False, "GET .*2.ckpt"), (False, "HEAD .*2.ckpt"), (True, "distcp")])
def test_a_denied_read_is_raised_and_no_older_step_resumes(bucket, rules, sharded, denied):
    def resume(lite):
        return lite.autosave(bucket, {"model": nn.Linear(2, 2)}, every=1, sharded=sharded)

    LightningLite("cpu").launch(lambda lite: [saver.step() for saver in [resume(lite)] * 2])
    with denying(rules, denied), pytest.raises(PermissionError, match=f"Could not read {bucket}/step-000000002"):
        LightningLite("cpu").launch(resume)


@both_forms
def test_a_mistyped_bucket_is_not_created(store, sharded):
    lite = LightningLite("cpu")
    with pytest.raises(FileNotFoundError, match="no bucket 'mistyped'"):
        lite.save({"model": nn.Linear(2, 2)}, "s3://mistyped/c", sharded=sharded)
    with pytest.raises(FileNotFoundError, match="no bucket 'mistyped'"):
        lite.load("s3://mistyped/c")
    assert not store.exists("mistyped")


def test_a_failed_upload_publishes_nothing(bucket):
    def fail_midway(content, file):
        file.write(b"half")
        raise OSError("gone")

    lite = LightningLite("cpu")
    lite.save({"step": 1}, f"{bucket}/c")
    with pytest.raises(OSError, match="gone"):
        write_file(None, Location(f"{bucket}/c"), fail_midway)
    gc.collect()
    assert lite.load(f"{bucket}/c") == {"step": 1}
    assert not Location(bucket).fs.transaction.files  # fsspec would keep them for good


@both_forms
def test_a_writer_killed_at_any_request_leaves_a_whole_checkpoint(bucket, store, sharded):
    """It is loaded before each request that changes the bucket, which shows what a kill there would leave."""
    lite = LightningLite("cpu")
    path = f"{bucket}/c"
    lite.save({"model": nn.Linear(2, 2), "step": 1}, path, sharded=sharded)
    steps = []
    fs = Location(path).fs
    call = fs._call_s3

    async def watched(method, *args, **kwargs):
        if not method.startswith(("get", "head", "list")):
            steps.append(await asyncio.to_thread(lambda: lite.load(path)["step"]))
        return await call(method, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fs, "_call_s3", watched)
        patch.setattr(fs, "call_s3", fsspec.asyn.sync_wrapper(watched, obj=fs))
        lite.save({"model": nn.Linear(2, 2), "step": 2}, path, sharded=sharded)
    steps.append(lite.load(path)["step"])
    assert len(steps) > (3 if sharded else 1) and steps == sorted(steps) and set(steps) == {1, 2}


def test_autosave_passes_over_a_save_that_did_not_finish(bucket, store):
    store.pipe_file(f"{bucket}/step-000000001.ckpt/shards-0123456789ab/__0_0.distcp", b"half")
    with pytest.raises(FileNotFoundError, match="did not finish"):
        LightningLite("cpu").load(f"{bucket}/step-000000001.ckpt")
    assert LightningLite("cpu").launch(one_step, bucket) == 1
    assert store.find(bucket) == [f"{bucket[5:]}/step-000000001.ckpt"]


def test_a_second_job_is_refused_until_the_first_is_killed(bucket):
    with live_job(bucket) as first:
        with pytest.raises(MisconfigurationException, match=f"in use by process {first.pid}"):
            LightningLite("cpu").launch(one_step, bucket)
        kill(first)
        assert LightningLite("cpu").launch(one_step, bucket) == 2


def test_of_two_jobs_that_start_together_one_gets_the_folder(bucket, monkeypatch):
    context = multiprocessing.get_context("fork")
    both_saw_it_free, both_have_tried, results = context.Barrier(2), context.Barrier(2), context.SimpleQueue()
    monkeypatch.setattr(lock._Lease, "_wait_until_free", lambda self, first_seen: both_saw_it_free.wait(60))

    def start():
        try:
            results.put(bool(lock.FolderLock(Location(bucket), "")))
        except MisconfigurationException:
            results.put(False)
        both_have_tried.wait(60)

    jobs = [context.Process(target=start) for _ in range(2)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(90)
    assert [job.exitcode for job in jobs] == [0, 0]
    assert sorted([results.get(), results.get()]) == [False, True]


class LikeAzure(MemoryFileSystem):
    """As adlfs: a rename may lose the file, and closing a file publishes it, whatever `autocommit` says."""

    class File(AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            if final:
                MemoryFileSystem().pipe_file(self.path, self.buffer.getvalue())
            return final

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode) if mode == "rb" else self.File(self, path, mode)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("az://"))

    def mv(self, source, target, **options):
        raise AssertionError("the source would be removed before the copy has ended")

    rename = mv


@both_forms
def test_azure_gets_no_rename_and_no_half_file(sharded, monkeypatch, tmp_path):
    def fail_midway(content, file):
        file.write(b"half")
        raise OSError("gone")

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "az", LikeAzure)
    monkeypatch.setattr(Location, "check_bucket", lambda self: None)
    lite, model, path = LightningLite("cpu"), nn.Linear(2, 2), f"az://{tmp_path.name}/c"
    lite.save({"model": model}, path, sharded=sharded)
    with pytest.raises(OSError, match="gone"):
        write_file(None, Location(f"{path}/index.pt" if sharded else path), fail_midway)
    gc.collect()
    assert_close(lite.load(path)["model"], model.state_dict())


def test_a_background_save_and_the_last_step_arrive_when_the_script_ends(bucket, store, tmp_path):
    source = f"""
        import torch
        from lite import LightningLite

        saver = LightningLite("cpu").autosave("{bucket}", {{"ones": torch.ones(999, 999)}}, 2, blocking=False)
        for _ in range(3):
            saver.step()
    """
    by_name = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")  # resolving a name needs a thread pool
    assert run_python(write_script(tmp_path, source), env={"AWS_ENDPOINT_URL": by_name}).stdout == ""
    assert names(store, bucket) == ["step-000000002.ckpt", "step-000000003.ckpt"]
    assert_close(LightningLite("cpu").load(f"{bucket}/step-000000002.ckpt"), {"ones": torch.ones(999, 999)})


def test_paths_keep_their_host_and_their_chain(bucket, store, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.ftp.FTPFileSystem._connect", lambda self: setattr(self, "ftp", Mock()))
    inner = Location("ftp://127.0.0.1:2121/run").child("a").child("b").parent
    assert (inner.url, Location(inner.url).fs.port) == ("ftp://127.0.0.1:2121/run/a", 2121)
    with store.open(f"{bucket}/all.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for stored in (FIXTURES / "version-2-sharded").rglob("*"):
            archive.write(stored, stored.relative_to(FIXTURES))
    weights = LightningLite("cpu").load(f"zip://version-2-sharded::{bucket}/all.zip")["model"]
    assert_close(weights["columns"], torch.arange(48.0).view(6, 8))
