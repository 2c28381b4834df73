import argparse
import errno
import os
import resource
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.checkpoint.storage import Location
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, adamw, dataset, loader, prepare, sgd
from tests.support import assert_close, forked, on_ranks

both_forms = pytest.mark.parametrize("sharded", [False, True])


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Explosive:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def lite():
    return LightningLite("cpu")


@both_forms
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("remote", [False, True])
def test_everything_comes_back_in_place(lite, tmp_path, sharded, blocking, remote):
    def make(value):
        torch.manual_seed(value)
        return {
            "nets": {"a": lite.setup(Net()), "b": [nn.BatchNorm1d(2), value]},
            "counter": Counter(value),
            "tensor": torch.full((2,), value),
            "history": [value] * value,
            "best": np.float64(value),
            "array": np.arange(value),
        }

    path = f"memory://{tmp_path.name}/deep/c" if remote else tmp_path / "deep" / "c"
    saved, state = make(1), make(2)
    tensor, history = state["tensor"], state["history"]
    lite.save({"old": 1}, path, sharded=sharded)
    lite.save(saved | {"extra": "left over"}, path, sharded=sharded, blocking=blocking)
    draw = torch.rand(())
    assert lite.load(path, state) == {"extra": "left over"}
    assert torch.rand(()) == draw
    assert_close(state["nets"]["a"].state_dict(), saved["nets"]["a"].state_dict())
    assert (state["nets"]["b"][1], state["counter"].count, state["best"], list(state["array"])) == (1, 1, 1.0, [0])
    assert (tensor.tolist(), history) == ([1, 1], [1])
    assert lite.load(path).keys() == {*saved, "extra"}
    assert len(Location(path).parent.names()) == 1 and len(Location(path).names()) == 2 * sharded


def test_a_plain_dict_gains_no_keys_and_fabrics_order_works(lite, tmp_path):
    model = lite.setup(Net())
    lite.save(model.state_dict(), tmp_path / "a")
    lite.save(str(tmp_path / "b"), {"model": model}, filter={"model": lambda name, value: "head" in name})
    assert_close(torch.load(tmp_path / "a", weights_only=True), model.module.state_dict())
    assert list(lite.load(tmp_path / "b")["model"]) == ["head.weight", "head.bias"]
    other = lite.setup(Net())
    lite.load_raw(tmp_path / "a", other)
    assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_a_dict_of_shards_is_refused(strategy, tmp_path):
    with pytest.raises(MisconfigurationException, match="full_state_dict"):
        on_ranks(lambda lite: lite.save(prepare(lite)[0].state_dict(), tmp_path / "c"), strategy=strategy)
    assert not list(tmp_path.iterdir())


def test_compiled_and_plain_models_load_each_other(lite, tmp_path):
    def inner_compiled():
        net = Net()
        net.stem = torch.compile(net.stem)
        return lite.setup(net)

    makers = [Net, inner_compiled, lambda: torch.compile(Net()), lambda: lite.setup(torch.compile(Net()))]
    makers.append(lambda: torch.compile(lite.setup(Net())))
    for source in (make() for make in makers):
        lite.save({"model": source}, tmp_path / "c")
        assert list(torch.load(tmp_path / "c")["model"]) == list(Net().state_dict())
        for target in (make() for make in makers):
            nn.init.zeros_(target.head.weight)
            lite.load(tmp_path / "c", {"model": target})
            assert_close(lite.full_state_dict(target), lite.full_state_dict(source))


def test_each_rank_gets_its_random_state_and_the_loss_scale_back(tmp_path):
    def run(lite):
        torch.manual_seed(lite.global_rank)
        state, scale = {"counter": Counter(0)}, lite._lite_training.loss_scale
        scale.scale = 4.0
        lite.save(state, tmp_path / "c")
        draw, scale.scale = torch.rand(()), 8.0
        lite.load(tmp_path / "c", state)
        assert (torch.rand(()), scale.scale) == (draw, 4.0)
        return draw.item()

    assert len(set(on_ranks(run, precision=16))) == 2
    assert torch.load(tmp_path / "c")["_lite"]["version"] == 1


@both_forms
@pytest.mark.parametrize("precision", [32, 16])
def test_a_save_between_two_accumulated_batches(tmp_path, sharded, precision):
    def run(lite, resume):
        model, optimizer = prepare(lite, model=lambda: nn.Sequential(nn.Linear(5, 9999), nn.Linear(9999, 1)))
        state = {"model": model, "optimizer": optimizer, "data": loader(lite, 24), "step": 0}
        if resume:
            lite.load(tmp_path / "c", state)
        for x, _ in state["data"]:
            state["step"] += 1
            with lite.no_backward_sync(model, state["step"] == 1):
                lite.backward(model(x).mean() / 16)
            if state["step"] == 1:
                lite.save(state, tmp_path / "c", sharded=sharded)
        optimizer.step()
        return model.state_dict()

    assert_close(on_ranks(run, False, precision=precision), on_ranks(run, True, precision=precision))


@both_forms
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_background_save_holds_the_state_of_its_call(tmp_path, sharded, strategy, monkeypatch):
    trained_on, save = threading.Event(), torch.serialization._save

    def late(*args):
        assert threading.current_thread() is threading.main_thread() or trained_on.wait(60)
        save(*args)

    def run(lite):
        model, optimizer = prepare(lite, model=lambda: nn.Linear(5, 200_000))
        before, history = lite.full_state_dict(model), [1]
        lite.save({"model": model, "history": history}, tmp_path / "c", sharded=sharded, blocking=False)
        lite.backward(model(torch.ones(1, 5)).sum())
        optimizer.step()
        history.append(2)
        trained_on.set()
        return before

    monkeypatch.setattr(torch.serialization, "_save", late)
    before = forked(strategy).launch(run)
    assert_close(LightningLite("cpu").load(tmp_path / "c"), {"model": before, "history": [1]})


def test_background_saves_in_a_row_keep_their_own_values(lite, tmp_path):
    model = nn.Sequential(nn.Linear(999, 999), nn.Linear(999, 999))
    for value in range(3):
        nn.init.constant_(model[0].weight, value)
        nn.init.constant_(model[1].weight, -value)
        lite.save(model.state_dict(), tmp_path / str(value), blocking=False)
    for value in range(3):
        saved = lite.load(tmp_path / str(value))
        assert (saved["0.weight"] == value).all() and (saved["1.weight"] == -value).all()


@contextmanager
def full_disk():
    """Files cannot grow past 100 kB."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@both_forms
def test_a_failed_write_raises_on_every_rank(tmp_path, sharded):
    (tmp_path / "file").touch()

    def run(lite):
        lite.save({"step": 1}, tmp_path / "c", sharded=sharded)
        large = {"model": nn.Linear(500, 500)}
        with full_disk(), pytest.raises(OSError, match=f"{tmp_path}/c.*{os.strerror(errno.EFBIG)}"):
            lite.save(large, tmp_path / "c", sharded=sharded)
        with pytest.raises(OSError, match=f"{tmp_path}/file/c"):
            lite.save(large, tmp_path / "file" / "c", sharded=sharded)
        with full_disk():
            lite.save(large, tmp_path / "c", sharded=sharded, blocking=False)
            with pytest.raises(OSError, match=f"{tmp_path}/c"):
                lite.save({"step": 2}, tmp_path / "other")
        return lite.load(tmp_path / "c")

    assert on_ranks(run) == [{"step": 1}] * 2
    assert sorted(os.listdir(tmp_path)) == ["c", "file"]


def test_a_background_error_surfaces_when_the_job_ends(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file/c"):
        forked().launch(lambda lite: lite.save({"a": 1}, tmp_path / "file" / "c", blocking=False))


@both_forms
@pytest.mark.parametrize("first_save", [False, True])
def test_a_writer_killed_at_any_file_operation(tmp_path, sharded, first_save):
    def run(lite, path, survived):
        calls = iter(range(survived))

        def deadly(function):
            return lambda *args, **kwargs: (
                function(*args, **kwargs) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
            )

        if lite.is_global_zero:
            os.fsync, os.replace, os.rmdir = map(deadly, (os.fsync, os.replace, os.rmdir))
        lite.save({"model": nn.Linear(9, 9), "step": 2}, path, sharded=sharded)

    lite, outcomes = LightningLite("cpu"), []
    for survived in range(30):
        path = tmp_path / str(survived) / "c"
        if not first_save:
            lite.save({"model": nn.Linear(9, 9), "step": 1}, path, sharded=sharded)
        try:
            forked().launch(run, path, survived)
            break
        except CollectiveError:
            outcomes.append(lite.load(path)["step"] if path.exists() else None)
        lite.save({"step": 3}, path, sharded=sharded)
        assert os.listdir(path.parent) == ["c"] and (not sharded or len(os.listdir(path)) == 2)
    assert set(outcomes) == {None if first_save else 1, 2} and outcomes[-1] == lite.load(path)["step"] == 2


def test_one_form_does_not_replace_the_other_or_a_foreign_folder(lite, tmp_path):
    lite.save({"a": 1}, tmp_path / "file")
    lite.save({"a": 2}, tmp_path / "folder", sharded=True)
    for path in (tmp_path / "file", tmp_path):
        with pytest.raises(MisconfigurationException, match="not a sharded checkpoint"):
            lite.save({}, path, sharded=True)
    with pytest.raises(OSError, match="it is a folder"):
        lite.save({}, tmp_path / "folder")
    assert [lite.load(tmp_path / name)["a"] for name in ("file", "folder")] == [1, 2]


@both_forms
def test_truncated_and_foreign_files(lite, tmp_path, sharded):
    path, model = tmp_path / "c", Net()
    lite.save({"model": Net()}, path, sharded=sharded)
    victim = next(path.glob("*/*.distcp")) if sharded else path
    before, whole = Plain().full_state_dict(model), victim.read_bytes()
    for content, cause in [(whole[:-50], "truncated"), (b"", "truncated"), (b"a,b\n1,2", "did not write|truncated")]:
        victim.write_bytes(content)
        with pytest.raises(MisconfigurationException, match=f"{path} is not a whole checkpoint.*({cause})"):
            lite.load(path, {"model": model})
    with pytest.raises(FileNotFoundError, match="absent"):
        lite.load(tmp_path / "absent")
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": Net(outputs=3)}, r"\['model'\]: head.weight has shape \(2, 7\) where \(3, 7\)"),
        ({"model": nn.Linear(1, 1)}, "missing keys.*unexpected keys"),
        ({"optimizer": adamw(Net())}, "parameter groups have sizes"),
        ({"optimizer": torch.optim.Adam(Net().parameters())}, "another kind of optimizer"),
        ({"other": Counter(0)}, "KeyError"),
        ({"absent": 0}, "no key 'absent'"),
    ],
)
def test_a_misfit_changes_nothing(lite, tmp_path, change, cause):
    lite.save(
        {"first": Net(), "count": Counter(1), "step": 1, "model": Net(), "optimizer": sgd(Net()), "other": {}},
        tmp_path / "c",
    )
    state = {"first": Net(), "count": Counter(2), "step": 2} | change
    before = Plain().full_state_dict(state["first"])
    with pytest.raises(MisconfigurationException, match=f"{tmp_path}/c does not fit.*{cause}"):
        lite.load(tmp_path / "c", state)
    assert_close(state["first"].state_dict(), before)
    assert (state["count"].count, state["step"]) == (2, 2)


def test_errors_have_the_types_of_torch_and_fabric(lite, tmp_path):
    lite.save({"model": Net(), "step": 1}, tmp_path / "c", filter={"step": lambda name, value: False})
    assert lite.load(tmp_path / "c")["step"] == 1
    with pytest.raises(RuntimeError, match="missing keys"):
        lite.load(tmp_path / "c", {"model": nn.Linear(1, 1)})
    with pytest.raises(KeyError, match="absent"):
        lite.load(tmp_path / "c", {"absent": 0})
    for filters, kind in [({"step": 1}, TypeError), ({"absent": print}, ValueError)]:
        with pytest.raises(kind, match="`filter` must map"):
            lite.save({"step": 1}, tmp_path / "c", filter=filters)


def test_not_strict(lite, tmp_path):
    source, state = Net(), {"model": Net(), "absent": 5}
    lite.save({"model": {"head.bias": source.head.bias, "other": 1}}, tmp_path / "c")
    lite.load(tmp_path / "c", state, strict=False)
    assert torch.equal(state["model"].head.bias, source.head.bias) and state["absent"] == 5


@both_forms
def test_pickled_code_runs_only_when_asked(lite, tmp_path, sharded):
    with pytest.warns(UserWarning, match="weights_only=False"):
        lite.save({"args": argparse.Namespace(), "x": Explosive(tmp_path / "ran")}, tmp_path / "c", sharded=sharded)
    with pytest.raises(MisconfigurationException, match="weights_only=False"):
        lite.load(tmp_path / "c")
    assert not (tmp_path / "ran").exists()
    lite.load(tmp_path / "c", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(lite, tmp_path):
    torch.save({"_lite": {"version": 99}}, tmp_path / "c")
    with pytest.raises(MisconfigurationException, match="Upgrade Lite"):
        lite.load(tmp_path / "c")


def test_a_sharded_save_is_not_taken_for_the_scripts_own_exchange(tmp_path):
    def run(lite):
        model, optimizer = prepare(lite)
        for step, window in enumerate(lite.accumulate(lite.setup_dataloaders(DataLoader(dataset(12), 2)))):
            for x, y in window:
                lite.save({"model": model}, tmp_path / str(step), sharded=True, blocking=bool(step))
                lite._lite_checkpoints.background.wait()
                lite.backward((model(x) - y).square().mean())
            optimizer.step()
        return step

    assert on_ranks(run) == [2, 2]


def test_ranks_that_cannot_see_the_file_get_it_from_rank_zero():
    def run(lite):
        state = {"step": lite.global_rank + 5}
        lite.save(state, "memory://only-on-rank-zero")
        lite.load("memory://only-on-rank-zero", state)
        return state["step"]

    assert on_ranks(run) == [5, 6]


def test_each_rank_writes_its_own_shards_and_torch_reads_them(tmp_path):
    def run(lite):
        model, _ = prepare(lite, model=lambda: nn.Linear(500, 500))
        lite.save({"model": model}, tmp_path / "c", sharded=True)
        return lite.full_state_dict(model)

    weights = forked("fsdp").launch(run)
    sizes = [file.stat().st_size for file in (tmp_path / "c").glob("*/*.distcp")]
    assert len(sizes) == 2 and max(sizes) < 0.6 * weights["weight"].nbytes
    read = {"model.weight": torch.empty(500, 500)}
    dcp.load(read, checkpoint_id=next((tmp_path / "c").glob("shards-*")), no_dist=True)
    assert_close(read["model.weight"], weights["weight"])
