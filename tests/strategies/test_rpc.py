import copy
import functools
import ipaddress
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from examples import rpc_parts
from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.collectives.watchdog import CLOCK_SCALE
from lite.strategies import RPCStrategy
from lite.strategies.rpc.service import Service
from tests.support import ROOT, assert_close, forked, run_python, run_script, wait_until, write_script

OPTIMIZERS = [
    (optim.Adagrad, {"lr": 0.05}),
    (optim.Adam, {"lr": 0.01, "amsgrad": True}),
    (optim.AdamW, {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.05}),
    (optim.SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adadelta, {"rho": 0.95}),
    (optim.RMSprop, {"lr": 0.01}),
]


def layer(inputs, outputs, dropout=0.0):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh(), nn.Dropout(dropout))


def chain(lite, dropout=0.0):
    """Two parts on the two other ranks and a local head, and a plain model with the same weights."""
    first, second = ((lite.global_rank + offset) % 3 for offset in (1, 2))
    remote = lite.strategy.remote
    model = nn.Sequential(remote(first, layer, 4, 5, dropout=dropout), remote(second, layer, 5, 3), nn.Linear(3, 2))
    plain = nn.Sequential(layer(4, 5), layer(5, 3), nn.Linear(3, 2))
    plain.load_state_dict(model.state_dict())
    return model, plain


def mse(model, step):
    generator = torch.Generator().manual_seed(step)
    return F.mse_loss(model(torch.randn(6, 4, generator=generator)), torch.randn(6, 2, generator=generator))


def remote_step(lite, model, optimizer, step, loss=mse):
    with lite.strategy.step():
        lite.backward(loss(model, step))
        optimizer.step()


def plain_step(model, optimizer, step, loss=mse):
    optimizer.zero_grad()
    loss(model, step).backward()
    optimizer.step()


@pytest.mark.parametrize("drivers", [1, 3])
def test_every_optimizer_equals_local_training(drivers):
    def run(lite):
        if lite.global_rank >= drivers:
            return None
        for cls, options in OPTIMIZERS:
            model, plain = chain(lite)
            optimizer, reference = (
                lite.strategy.optimizer(cls, list(model), **options),
                cls(plain.parameters(), **options),
            )
            for step in range(4):
                remote_step(lite, model, optimizer, 10 * lite.global_rank + step)
                plain_step(plain, reference, 10 * lite.global_rank + step)
            assert_close(model.state_dict(), plain.state_dict(), 1e-6)
            assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], 1e-6)
        return "compared"

    assert forked("rpc", 3).launch(run) == "compared"


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(2, 2)
        self.right = nn.Linear(2, 2)

    def forward(self, x, y):
        return {"left": self.left(x), "right": self.right(y)}


def test_an_unused_output_leaves_the_weights_behind_it_alone():
    def loss(model, step):
        x = torch.full((2,), step + 1.0)
        return model[2](*model[1](model[0](x), x).values())["right" if step % 2 else "left"].relu_().sum()

    def run(lite):
        if lite.global_rank:
            return None
        model = nn.ModuleList([nn.Linear(2, 2), lite.strategy.remote(1, TwoHeads), lite.strategy.remote(1, TwoHeads)])
        plain = nn.ModuleList([nn.Linear(2, 2), TwoHeads(), TwoHeads()])
        plain.load_state_dict(model.state_dict())
        optimizer = lite.strategy.optimizer(optim.AdamW, [model], lr=0.1)
        reference = optim.AdamW(plain.parameters(), lr=0.1)
        for step in range(4):
            remote_step(lite, model, optimizer, step, loss)
            plain_step(plain, reference, step, loss)
        return dict(model.state_dict()), dict(plain.state_dict())

    assert_close(*forked("rpc", 2).launch(run), 1e-6)


class BadConstructor(optim.SGD):
    def __init__(self, parameters):
        raise ValueError("no such optimizer today")


class BadStep(optim.SGD):
    def step(self):
        raise KeyError("no step today")


class Detaching(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach())


class Gate(nn.Module):
    def forward(self, x, path):
        while not path.exists():
            time.sleep(0.01)
        return {"twice": 2 * x}


def check_branches_schedulers_and_nesting(lite, folder):
    def loss(model, step):  # micro-batches in flight together; on odd steps the second part gets no gradient
        x = torch.arange(24.0).view(2, 3, 4).sin()
        if isinstance(model[0], nn.Sequential):
            hidden = [model[0](batch) for batch in x]
        else:
            hidden = torch.futures.wait_all([model[0].forward_async(batch) for batch in x])
        with torch.no_grad():
            target = model[1](hidden[0]).mean()
        return sum(((output if step % 2 else model[1](output)) - target).square().mean() for output in hidden)

    model, plain = chain(lite)
    optimizer, reference = lite.strategy.optimizer(optim.AdamW, [model], lr=0.1), optim.AdamW(plain.parameters(), 0.1)
    schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (optimizer, reference)]
    for step in range(4):
        remote_step(lite, model, optimizer, step, loss)
        plain_step(plain, reference, step, loss)
        for scheduler in schedulers:
            scheduler.step()
    assert_close(model.state_dict(), plain.state_dict(), 1e-6)

    model, plain = chain(lite)
    outer = lite.strategy.remote(0, nn.Sequential, model[0], model[1])
    model[1].requires_grad_(False), plain[1].requires_grad_(False)
    remote_step(lite, nn.Sequential(outer, model[2]), lite.strategy.optimizer(optim.SGD, [model], lr=0.1), 0)
    plain_step(plain, optim.SGD(plain.parameters(), lr=0.1), 0)
    assert_close(model.state_dict(), plain.state_dict(), 1e-6)


def check_calls(lite, folder):
    pending = lite.strategy.remote(1, Gate).forward_async(torch.ones(2), path=folder / "open")
    assert not pending.done()
    (folder / "open").touch()
    assert_close(pending.wait(), {"twice": torch.full((2,), 2.0)})
    dropout = lite.strategy.remote(2, nn.Dropout, 1.0)
    assert dropout(torch.ones(3)).sum() == 0
    assert dropout.eval()(torch.ones(3)).sum() == 3


def check_remote_exceptions(lite, folder):
    model, _ = chain(lite)
    with pytest.raises(ValueError, match="no such optimizer today"):
        lite.strategy.optimizer(BadConstructor, model[:2])
    with pytest.raises(KeyError, match="no step today"):
        remote_step(lite, model, lite.strategy.optimizer(BadStep, model[:2]), 0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(9))
    with pytest.raises(TypeError, match="out_features"):
        lite.strategy.remote(1, nn.Linear, 3)


def check_refusals(lite, folder):
    strategy, (model, plain) = lite.strategy, chain(lite)
    optimizer = strategy.optimizer(optim.SGD, [model], lr=0.1)
    detaching = strategy.remote(1, Detaching, 2, 2)
    outside = {
        "rank from 0 to 2": lambda: strategy.remote(3, nn.ReLU),
        "instance of ReLU": lambda: strategy.remote(1, nn.ReLU()),
        "top level": lambda: strategy.remote(1, lambda: nn.ReLU()),
        "builds a torch Module": lambda: strategy.remote(1, dict),
        "class first": lambda: strategy.optimizer(nn.ReLU, [model]),
        "but got a str": lambda: strategy.optimizer(optim.SGD, ["model"]),
        "no parameters": lambda: strategy.optimizer(optim.SGD, [nn.ReLU()]),
        "one group": lambda: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
        "`lite.backward` and the forward": lambda: lite.backward(mse(model, 0)),
        "belong in": optimizer.step,
        "do not go through `setup`": lambda: lite.setup(plain, optim.SGD(plain.parameters())),
        "share its weights": lambda: copy.deepcopy(model),
    }
    inside = {
        "nested": lambda: strategy.step().__enter__(),
        "before `optimizer.step": optimizer.step,
        "no closure": lambda: optimizer.step(lambda: 0),
        "nothing else": lambda: lite.backward(mse(model, 0), retain_graph=True),
        "once in each": lambda: [lite.backward(mse(model, step)) for step in range(2)],
        "torch.no_grad": lambda: lite.backward((mse(model, 0), mse(model, 1))[0]),
        "no gradient for its input": lambda: detaching(model(torch.ones(4))),
    }
    for message, action in outside.items():
        with pytest.raises(MisconfigurationException, match=message):
            action()
    for message, action in inside.items():
        with pytest.raises(MisconfigurationException, match=message), strategy.step():
            action()


def check_checkpoints(lite, folder):
    def fresh():
        model, plain = chain(lite, dropout=0.5)
        return {"model": model, "optimizer": lite.strategy.optimizer(optim.Adam, [model], lr=0.01)}, plain

    def train(state, steps):
        for step in steps:
            remote_step(lite, state["model"], state["optimizer"], step)
        return state["model"].state_dict()

    state, plain = fresh()
    saved = copy.deepcopy(train(state, range(2)))
    lite.save(state, folder / "file")
    lite.save(state, folder / "shards", sharded=True)
    expected = train(state, range(2, 5))
    for name in ("file", "shards"):
        state, _ = fresh()
        lite.load(folder / name, state)
        assert_close(train(state, range(2, 5)), expected)
    content = torch.load(folder / "file", weights_only=True)
    plain.load_state_dict(content["model"])
    optim.Adam(plain.parameters()).load_state_dict(content["optimizer"])
    assert_close(plain.state_dict(), saved)
    with pytest.raises(MisconfigurationException, match="missing keys"):
        lite.load(folder / "file", {"model": state["model"][0]})


def check_a_checkpoint_that_has_only_torchs_generators(lite, folder):
    model, _ = chain(lite, dropout=0.5)
    optimizer = lite.strategy.optimizer(optim.Adam, [model], lr=0.01)
    lite.load(ROOT / "tests/checkpoint/fixtures/rpc-torch-generators.ckpt", {"model": model, "optimizer": optimizer})
    for step in range(2, 4):
        remote_step(lite, model, optimizer, step)
    assert_close(model.state_dict()["2.bias"], torch.tensor([0.0155948, 0.4183300]), 1e-6)


class Noise(nn.Module):
    def forward(self, x):
        return x * random.random() + torch.rand(())


def check_a_rank_that_serves_no_weights_gets_its_generators_back(lite, folder):
    model = nn.Sequential(nn.Linear(4, 2), lite.strategy.remote(2, Noise))
    state = {"model": model, "optimizer": lite.strategy.optimizer(optim.SGD, model.parameters(), lr=0.1)}
    lite.save(state, folder / "noise")
    expected = mse(model, 0)
    lite.load(folder / "noise", state)
    assert_close(mse(model, 0), expected)


def zero_biases(module):
    if isinstance(module, nn.Linear):
        nn.init.zeros_(module.bias)


def check_parts_are_not_passed_over_in_silence(lite, folder):
    model, _ = chain(lite)
    assert not model.apply(zero_biases).state_dict()["0.0.bias"].any()
    optimizer = lite.strategy.optimizer(optim.SGD, model.parameters(), lr=0.1)
    with pytest.raises(MisconfigurationException, match="is in no optimizer"):
        remote_step(lite, model, optimizer, 0)
    loss = mse(model, 1)
    with lite.strategy.step(), pytest.raises(MisconfigurationException, match="Move the forward into the step"):
        lite.backward(loss)


def check_plain_optimizers_and_clipping_are_right_or_refused(lite, folder):
    refused = functools.partial(pytest.raises, MisconfigurationException, match=r"lite\.strategy\.optimizer")
    for prepare in (lambda module: module, lite.setup):
        model, plain = chain(lite)
        model = prepare(model)
        head = model[2]
        remote = lite.strategy.optimizer(optim.SGD, [model[0], model[1]], lr=0.1)
        local = optim.SGD(head.parameters(), lr=0.1)
        with lite.strategy.step():
            lite.backward(mse(model, 0))
            remote.step()
            lite.save({"model": model}, folder / "inside a step")
            with refused():
                nn.utils.clip_grad_norm_(head.parameters(), 0.1)
            with refused():
                nn.utils.clip_grad_norm_(model[0].parameters(), 0.1)
            with refused():
                nn.utils.clip_grad_value_(model[0].parameters(), 0.1)
            with refused():
                local.step()
        with refused():
            local.step()
        # Plain autograd fills `.grad` as ever.
        for layer, optimizer in ((head, local), (plain[2], optim.SGD(plain[2].parameters(), lr=0.1))):
            plain_step(layer, optimizer, 0, lambda layer, _: layer(torch.ones(3)).square().sum())
        assert_close(head.state_dict(), plain[2].state_dict())


def check_whole_weights(lite, folder):
    model, plain = chain(lite)
    for prepare in (lambda module: module, lite.setup):
        with pytest.raises(MisconfigurationException, match="the part '0' here from rank 1"):
            lite.whole_weights(prepare(model)).__enter__()
    local = lite.setup(plain)
    with lite.whole_weights(local), torch.no_grad():
        plain[2].bias.fill_(3)
    assert local.state_dict()["2.bias"].tolist() == [3, 3]


class Renaming(nn.Linear):
    def __init__(self):
        super().__init__(2, 1, bias=False)
        self.register_load_state_dict_pre_hook(rename_kernel)


def rename_kernel(module, state, prefix, *_):
    if prefix + "kernel" in state:
        state[prefix + "weight"] = state.pop(prefix + "kernel")


def check_a_parts_own_loading_logic_decides(lite, folder):
    for prepare in (lambda module: module, lite.setup):
        model = prepare(nn.Sequential(lite.strategy.remote(1, Renaming)))
        model.load_state_dict({"0.kernel": torch.tensor([[1.0, 2.0]])})
        assert model.state_dict()["0.weight"].tolist() == [[1, 2]]
        lite.save({"model": {"0.kernel": torch.tensor([[3.0, 4.0]])}}, folder / "old")
        lite.load(folder / "old", {"model": model})
        assert model.state_dict()["0.weight"].tolist() == [[3, 4]]


def check_a_load_that_fails_changes_no_part(lite, folder):
    for prepare in (lambda module: module, lite.setup):
        model, plain = chain(lite)
        model = prepare(model)
        zeros = {name: torch.zeros_like(value) for name, value in plain.state_dict().items()}
        for fault in ({"1.0.bias": torch.zeros(9)}, {"2.bias": torch.zeros(9)}, {"1.surplus": torch.zeros(1)}):
            lite.save({"model": zeros | fault}, folder / "faulty")
            with pytest.raises(MisconfigurationException, match=next(iter(fault)).rpartition(".")[2]):
                lite.load(folder / "faulty", {"model": model})
            assert_close(dict(model.state_dict()), dict(plain.state_dict()))


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}


@functools.cache
def failures_of_one_driver():
    def run(lite):
        if lite.global_rank != 0:
            return None  # and serve
        failures = {}
        for name, check in CHECKS.items():
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(lite, Path(folder))
                    failures[name] = None
                except (Exception, pytest.fail.Exception):
                    failures[name] = traceback.format_exc()
        return failures

    return forked("rpc", 3).launch(run)


@pytest.mark.parametrize("name", CHECKS)
def test_one_driver(name):
    failure = failures_of_one_driver()[name]
    assert failure is None, failure


def test_refusals_before_the_launch():
    with pytest.raises(MisconfigurationException, match="bf16"):
        LightningLite(accelerator="cpu", strategy="rpc", devices=2, precision=16)
    with pytest.raises(MisconfigurationException, match="only while the job runs"):
        forked("rpc").strategy.remote(1, nn.ReLU)
    strategy = forked("rpc").strategy
    vars(strategy.job)["devices"] = (torch.device("cuda", 0),)
    with pytest.raises(MisconfigurationException, match="CPUs only"):
        strategy.validate()


def test_one_process_runs_twice_and_cannot_fork_afterwards():
    def script():
        lite = forked("rpc", 1, precision="bf16-true")
        part = lite.launch(lambda lite: lite.strategy.remote(0, nn.Identity))
        with pytest.raises(MisconfigurationException, match="earlier run"):
            lite.launch(lambda lite: part(0))
        output = lite.launch(lambda lite: lite.strategy.remote(0, nn.Linear, 1, 8)(torch.tensor([1.001])))
        assert output.dtype is torch.float32 and torch.equal(output, output.bfloat16().float())
        with pytest.raises(MisconfigurationException, match="spawn"):
            forked("rpc").launch(lambda lite: None)

    process = multiprocessing.get_context("fork").Process(target=script)  # pytest's own process must stay free of RPC
    process.start()
    process.join()
    assert process.exitcode == 0


def listening_addresses():
    links = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    raw = [bytes.fromhex(row[1].partition(":")[0]) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    return [ipaddress.ip_address(b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))) for words in raw]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loopback_only_and_precision_and_a_shared_part(capfd):
    os.environ["TP_SOCKET_IFNAME"] = "absent0"  # if it were obeyed, RPC would warn that it cannot find it

    def run(lite):
        addresses = listening_addresses()
        assert len(addresses) >= 3  # two gloo groups, and RPC
        assert all(address.is_loopback for address in addresses), addresses
        part = lite.broadcast(lite.strategy.remote(1, nn.Linear, 2, 2) if lite.global_rank == 0 else None)
        return lite.all_gather(part(torch.ones(2)))

    outputs = forked("rpc", precision=64).launch(run)
    assert "absent0" not in capfd.readouterr().err
    assert outputs.dtype == torch.float64
    assert_close(outputs[0], outputs[1])


def test_the_timeout_ends_a_call_but_not_the_serving_which_is_not_reported(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv(CLOCK_SCALE, "0.03")  # a wait is reported after 1.8 s

    def run(lite):
        if lite.global_rank == 0:
            with pytest.raises(CollectiveError, match="no answer from rank 1"):
                lite.strategy.remote(1, Gate)(0, tmp_path / "open")
            (tmp_path / "open").touch()
            time.sleep(0.5)
            return lite.strategy.remote(1, nn.Identity)(5)

    assert forked("rpc", timeout=3).launch(run) == 5
    assert "has waited" not in capfd.readouterr().err


class Dying(nn.Module):
    def forward(self):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_worker_is_an_error():
    def run(lite):
        if lite.global_rank == 0:
            lite.strategy.remote(1, Dying)()

    with pytest.raises(CollectiveError, match="Rank 1 was killed by signal 9"):
        forked("rpc").launch(run)


def test_a_call_to_a_rank_that_is_gone_names_it():
    def run(lite):
        part = lite.strategy.remote(1, nn.Identity)
        lite.barrier()
        if lite.global_rank == 1:  # the launcher would notice a death before the caller does
            torch.distributed.rpc.shutdown(graceful=False)
        lite.barrier()
        return part(0) if lite.global_rank == 0 else signal.pause()

    with pytest.raises(CollectiveError, match="lost the connection to rank 1 in `forward`"):
        forked("rpc").launch(run)


def test_a_signal_without_autosave_stops_the_job_and_says_that_nothing_was_saved(capfd):
    def run(lite):
        lite.barrier()  # a rank that is still starting would simply be killed by the signal
        if lite.global_rank == 0:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1000)

    with pytest.raises(SystemExit, match=r"^1$"):
        forked("rpc").launch(run)
    assert capfd.readouterr().err.endswith("told to stop by SIGTERM, and ended without saving.\n")


def test_a_driver_that_finishes_in_spite_of_a_signal_ends_the_job_as_usual(tmp_path):
    def run(lite):
        pids = lite.all_concat([os.getpid()])
        if lite.global_rank == 0:
            noticed = []
            signal.signal(signal.SIGTERM, lambda *details: noticed.append(True))
            (tmp_path / "handles").touch()
            wait_until(lambda: noticed)
            return "finished"
        wait_until((tmp_path / "handles").exists)
        Service.current.returned.set()  # as if it served already
        os.kill(pids[1], signal.SIGTERM)

    assert forked("rpc").launch(run) == "finished"


def test_a_driver_that_raises_ends_the_job_with_its_error():
    def run(lite):
        part = lite.strategy.remote(1, nn.Identity)
        part(0)
        lite.barrier()
        if lite.global_rank == 1:
            raise ZeroDivisionError("the true cause")
        while True:
            part(0)

    with pytest.raises(ZeroDivisionError, match="the true cause"):
        forked("rpc").launch(run)


def test_a_collective_after_the_others_have_returned():
    with pytest.raises(CollectiveError, match=r"(?s)rank 0: barrier.*rank 1: finished"):
        forked("rpc").launch(lambda lite: lite.barrier() if lite.global_rank == 0 else None)


@pytest.mark.parametrize("target", ["launcher", "server", "driver"])
def test_a_signal_lets_every_driver_save_its_remote_parts(target, tmp_path):
    def run(lite):
        pids = lite.all_concat([os.getpid()])
        if lite.global_rank < 2:
            model, _ = chain(lite)
            optimizer = lite.strategy.optimizer(optim.SGD, [model], lr=0.01)
            saver = lite.autosave(tmp_path / "run", {"model": model, "optimizer": optimizer}, every=10**6)
        lite.barrier()
        while lite.global_rank < 2:
            remote_step(lite, model, optimizer, saver.steps)
            if lite.global_rank == 0 and saver.steps == 2:
                os.kill({"launcher": os.getppid(), "server": pids[2], "driver": pids[0]}[target], signal.SIGTERM)
            torch.save(model.state_dict(), tmp_path / f"last{lite.global_rank}")
            saver.step()

    with pytest.raises(SystemExit) as stop:
        forked("rpc", 3).launch(run)
    assert stop.value.code == 143
    for rank, pattern in enumerate(["*.ckpt", "*.ckpt.rank1"]):
        (path,) = (tmp_path / "run").glob(pattern)
        assert_close(torch.load(path)["model"], torch.load(tmp_path / f"last{rank}"))


def test_the_example_learns_and_resumes(tmp_path):
    def run(epochs):
        return rpc_parts.Train(accelerator="cpu", strategy=RPCStrategy(start_method="fork"), devices=3).run(
            epochs, tmp_path
        )

    accuracy = run(5)
    assert accuracy > 0.95
    assert run(0) == accuracy


SCRIPT = """
    import os, signal, sys, time, torch
    from lite import LightningLite
    from lite.strategies import RPCStrategy

    def train(lite, cls, driver=0):
        if lite.global_rank == driver:
            part = lite.strategy.remote(1 - driver, cls, 1, 1, bias=False)
            part.load_state_dict({"weight": torch.ones(1, 1)})
            optimizer = lite.strategy.optimizer(torch.optim.SGD, [part], lr=0.25)
            with lite.strategy.step():
                lite.backward(part(torch.ones(1)).sum())
                optimizer.step()
            print("weight", part.state_dict()["weight"].item())
            if "fail" in sys.argv:
                raise ZeroDivisionError("the true cause")
            return part

    if __name__ == "__main__":
        lite = LightningLite(accelerator="cpu", devices=2, strategy=RPCStrategy(start_method=sys.argv[1]))
        for _ in range(2 if sys.argv[1] == "popen" else 1):
            lite.launch(train, torch.nn.Linear)
        if "bare" in sys.argv:
            lite.launch()

            class Late(torch.nn.Linear):
                pass

            part = train(lite, Late, driver=1)
            if lite.global_rank == 1:  # the signal goes to the process that was started, which only serves
                if "unsaved" in sys.argv:
                    os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(600)
                saver = lite.autosave(sys.argv[-1], {"part": part}, every=10**12)
                os.kill(os.getppid(), signal.SIGTERM)
                while True:
                    saver.step()
"""


def test_script_launch_twice_and_then_bare_with_a_signal(tmp_path):
    result = run_python(write_script(tmp_path, SCRIPT), "popen", "bare", tmp_path / "run", check=False)
    assert (result.returncode, result.stdout.count("weight 0.75")) == (143, 3), result.stdout
    assert not re.search("Traceback|rror|Warning", result.stdout), result.stdout
    assert torch.load(next((tmp_path / "run").iterdir()))["part"]["weight"] == 0.75


@pytest.mark.slow
def test_a_bare_launch_that_a_signal_stops_unsaved(tmp_path):
    result = run_python(write_script(tmp_path, SCRIPT), "popen", "bare", "unsaved", check=False)
    assert result.returncode == 1 and "by SIGTERM, and ended without saving" in result.stdout, result.stdout


def test_a_script_whose_first_process_raises_ends_with_that_error(tmp_path):
    result = run_python(write_script(tmp_path, SCRIPT), "popen", "fail", check=False)
    assert result.returncode == 1, result.stdout
    assert "ZeroDivisionError: the true cause" in result.stdout and "CollectiveError" not in result.stdout


def test_spawned_ranks(tmp_path):
    output = run_script(write_script(tmp_path, SCRIPT), "spawn").stdout
    assert output.count("weight 0.75") == 1, output


def test_ranks_that_torchrun_starts(tmp_path):
    torchrun = write_script(tmp_path, "from torch.distributed.run import main; main()", "torchrun.py")
    options = ["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    output = run_script(torchrun, *options, write_script(tmp_path, SCRIPT), "popen").stdout
    assert output.count("weight 0.75") == 2, output
