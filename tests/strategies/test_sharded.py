"""fairscale, beyond the conformance suite."""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import LightningLite, MisconfigurationException
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, adamw, dataset, loader, prepare, sgd_with_momentum, train
from tests.strategies import sharding_cases as cases
from tests.support import assert_close, on_ranks


def sharded(function, *args, **options):
    return on_ranks(function, *args, strategy="ddp_sharded", **options)


def cleared_to_none(lite):
    """fairscale's default reduce buffer loses gradients that were set to None."""
    model, optimizer = prepare(lite)
    return train(lite, model, optimizer, after_step=lambda: model.zero_grad(set_to_none=True))


def adamw_keeps_its_hooks(lite):
    """OSS cannot rebuild AdamW from its defaults, and a rebuilt optimizer would have no hooks."""
    calls = []

    def hooked(model):
        optimizer = adamw(model)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    return train(lite, *prepare(lite, hooked), epochs=1), len(calls)


def optimizers_of_whole_tensors(lite):
    kinds = torch.optim.Adafactor, cases.NormalizedByTensor
    return [train(lite, *prepare(lite, lambda net, kind=kind: kind(net.parameters())), epochs=1) for kind in kinds]


def clipping_with_a_rank_that_owns_nothing(lite):
    model, optimizer = prepare(lite, model=lambda: nn.Linear(5, 2))
    return train(lite, model, optimizer, lambda: lite.clip_gradients(model, optimizer, max_norm=0.1), epochs=1)


def weights_replaced_through_data(lite):
    model, optimizer = prepare(lite)

    def shrink():
        model.head.weight.data = model.head.weight.data * 0.9

    return train(lite, model, optimizer, after_step=shrink, epochs=1)


OWN = (
    cleared_to_none,
    adamw_keeps_its_hooks,
    optimizers_of_whole_tensors,
    clipping_with_a_rank_that_owns_nothing,
    weights_replaced_through_data,
)
SCRIPTS = cases.CASES | {script.__name__: script for script in OWN}


@pytest.fixture(scope="module")
def expected():
    return {name: script(Plain()) for name, script in SCRIPTS.items()}


@pytest.fixture(scope="module")
def results(expected):
    """After `expected`, so that the ranks inherit the imports that it took."""
    return sharded(lambda lite: {name: script(lite) for name, script in SCRIPTS.items()}, devices=3)


@pytest.mark.parametrize("name", SCRIPTS)
def test_three_processes_match_one(name, results, expected):
    assert_close([result[name] for result in results], [expected[name]] * 3, 1e-5)


def test_each_gradient_and_its_state_live_on_one_rank():
    def run(lite):
        model, optimizer = prepare(lite, adamw)
        lite.backward(model(torch.ones(1, 5)).sum())
        gradients = {name for name, parameter in model.named_parameters() if type(parameter.grad) is torch.Tensor}
        optimizer.step()
        assert gradients == {name for name, parameter in model.named_parameters() if parameter in optimizer.state}
        with pytest.raises(MisconfigurationException, match=r"only part.*save\("):
            optimizer.state_dict()
        elsewhere = next(parameter for parameter in model.parameters() if parameter not in optimizer.state)
        with pytest.raises(MisconfigurationException, match="'exp_avg' is on another rank"):
            optimizer.state[elsewhere]["exp_avg"]
        return gradients

    first, second = sharded(run)
    assert first and second and sorted([*first, *second]) == sorted(Net().state_dict())


def test_a_window_sends_each_gradient_once():
    """A matrix travels by itself, and the biases together."""

    def run(lite):
        model, optimizer = prepare(lite)
        calls, reduce, all_reduce = [], torch.distributed.reduce, torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda *args, **kwargs: calls.append(1) or all_reduce(*args, **kwargs)
        torch.distributed.reduce = lambda **kwargs: calls.append(1) or reduce(**kwargs)
        for x, y in next(iter(lite.accumulate(loader(lite), steps=4))):
            lite.backward(F.mse_loss(model(x), y))
        optimizer.step()
        return len(calls)

    assert sharded(run) == [sum(weight.ndim > 1 for weight in Net().parameters()) + 1] * 2


def test_an_overflow_in_one_owners_gradient_skips_the_step_on_all():
    def run(lite):
        model, optimizer = prepare(lite)
        before = lite.full_state_dict(model)
        model.head.bias.register_hook(lambda gradient: gradient * float("inf"))
        lite.backward(model(torch.ones(1, 5)).sum() / 1000)
        optimizer.step()
        return before, lite.full_state_dict(model)

    for before, after in sharded(run, precision=16):
        assert_close(after, before)


def test_forward_passes_do_not_communicate_and_copies_are_independent():
    def run(lite):
        model, optimizer = prepare(lite)
        with torch.no_grad():
            for _ in range(2 + 3 * lite.global_rank):
                model(torch.ones(1, 5))
        before, copies = lite.full_state_dict(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        train(lite, model, optimizer, epochs=1)
        for twin in copies if lite.is_global_zero else ():
            twin(torch.ones(1, 5)).sum().backward()
            assert_close(twin.state_dict(), before)
            assert all(
                parameter.grad is not None and parameter.untyped_storage().nbytes() == parameter.nbytes
                for parameter in twin.parameters()
            )

    sharded(run)


def test_refusals_name_the_reason_and_ddp():
    def run(lite):
        with pytest.raises(MisconfigurationException, match=r"NormalizedByAll.*all gradients.*'ddp'"):
            prepare(lite, lambda model: cases.NormalizedByAll(model.parameters()))
        with pytest.raises(MisconfigurationException, match=r"sparse.*'ddp'"):
            lite.setup(nn.Embedding(3, 2, sparse=True))
        model, optimizer = prepare(lite)
        model.double()
        with pytest.raises(MisconfigurationException, match=r"dtype.*'ddp'"):
            optimizer.step()

    sharded(run)


def test_one_process_has_the_whole_optimizer_state():
    def run(lite):
        model, optimizer = prepare(lite, adamw)
        lite.backward(model.loss(*dataset()[:]))
        optimizer.step()
        return optimizer.state_dict()["state"]

    assert_close(LightningLite(accelerator="cpu", strategy="ddp_sharded").launch(run), run(Plain()))


def test_the_spawn_preset():
    lite = LightningLite(accelerator="cpu", strategy="ddp_sharded_spawn", devices=2)
    assert lite.strategy.start_method == "spawn"
    assert_close(lite.launch(sgd_with_momentum), sgd_with_momentum(Plain()), 1e-5)


def test_a_missing_engine_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    with pytest.raises(MisconfigurationException, match=r"lite-torch\[fairscale\]"):
        LightningLite(accelerator="cpu", strategy="ddp_sharded", devices=2)
