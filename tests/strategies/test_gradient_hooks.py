"""A hook on a parameter sees the mean over the ranks, and so does what it does on one process."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import CollectiveError, MisconfigurationException
from tests.conformance.plain import Plain
from tests.conformance.scenarios import loader, prepare
from tests.support import Cases, assert_close, on_ranks

LIMIT = 0.05
cases = Cases()


def train_with_hook(lite, register, backwards=(torch.Tensor.backward,)):
    model, optimizer = prepare(lite)
    for parameter in model.parameters():
        register(parameter)
    for step, (x, y) in enumerate(loader(lite)):
        backwards[step % len(backwards)](F.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


def clamping(parameter):
    parameter.register_hook(lambda gradient: gradient.clamp(-LIMIT, LIMIT))


def after_accumulation(hook):
    return lambda parameter: parameter.register_post_accumulate_grad_hook(hook)


@cases.add
def clamp(lite):
    return train_with_hook(lite, clamping)


@cases.add
def clamp_in_both_kinds_of_backward(lite):
    return train_with_hook(lite, clamping, (torch.Tensor.backward, lite.backward))


@cases.add
def clamp_in_place_after_accumulation(lite):
    def hook(parameter):
        parameter.grad.clamp_(-LIMIT, LIMIT)

    return train_with_hook(lite, after_accumulation(hook))


@cases.add
def new_gradient_after_accumulation(lite):
    def hook(parameter):
        parameter.grad = parameter.grad.tanh()

    return train_with_hook(lite, after_accumulation(hook))


@cases.add
def hook_that_looks_on_one_rank(lite):
    norms = []

    def register(parameter):
        if lite.is_global_zero:
            parameter.register_hook(lambda gradient: norms.append(gradient.norm()))
            parameter.register_post_accumulate_grad_hook(lambda parameter: norms.append(parameter.grad.norm()))

    weights = train_with_hook(lite, register)
    assert len(norms) == (2 * 8 * 4 if lite.is_global_zero else 0)
    return weights, lite.broadcast(norms)


@cases.add
def removed_hook(lite):
    def register(parameter):
        def hook(gradient):
            return gradient.clamp(-LIMIT, LIMIT)

        handle = parameter.register_hook(hook)
        parameter.register_post_accumulate_grad_hook(lambda _: handle.remove())

    return train_with_hook(lite, register)


@cases.add
def clipping_that_the_first_step_does_not_reach(lite):
    def clip(gradient):
        return gradient * 3 / gradient.norm() if gradient.norm() > 3 else gradient

    model, optimizer = prepare(lite)
    model.head.weight.register_hook(clip)
    for step, (x, y) in enumerate(loader(lite)):
        lite.backward(F.mse_loss(model(x), y * (1 + 20 * step)))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@cases.add
def in_windows_with_a_logger_on_one_rank(lite):
    def halve_large_entries(parameter):
        parameter.grad.copy_(parameter.grad.where(parameter.grad.abs() < LIMIT, parameter.grad / 2))

    model, optimizer = prepare(lite)
    norms = []
    if lite.is_global_zero:
        model.stem.weight.register_hook(lambda gradient: norms.append(gradient.norm()))
    clamping(model.head.weight)
    model.head.bias.register_post_accumulate_grad_hook(halve_large_entries)
    for index, (x, y) in enumerate(loader(lite)):
        with lite.no_backward_sync(model, enabled=index == 0):
            lite.backward(F.mse_loss(model(x), y))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return lite.full_state_dict(model), lite.broadcast(norms)


@cases.add
def registered_late_and_outside_the_model(lite):
    gain = nn.Parameter(torch.ones(2))
    net = prepare(Plain())[0]
    model, optimizer = lite.setup(net, torch.optim.SGD([*net.parameters(), gain], 0.1))
    clamping(gain)
    for index, (x, y) in enumerate(loader(lite)):
        loss = F.mse_loss(model(x) * gain, y)
        if index == 2:
            clamping(model.stem.weight)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model), gain.detach()


@cases.add
def in_a_gradient_that_is_differentiated_again(lite):
    model, optimizer = prepare(lite)
    model.head.weight.register_hook(torch.tanh)
    for x, y in loader(lite):
        loss = F.mse_loss(model(x), y)
        (slope,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
        lite.backward(loss + slope.square().sum())
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@cases.add
def none_but_one_rank_differentiates_before_training(lite):
    model, optimizer = prepare(lite)
    if lite.is_global_zero:
        torch.autograd.grad(model(torch.ones(1, 5)).sum(), model.head.weight)
        with warnings.catch_warnings(action="error"):
            pickle.dumps(model.head.weight.detach().clone()), pickle.dumps(model.head.weight)
    for x, y in loader(lite):
        lite.backward(F.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize("strategy", ["ddp", "ddp_find_unused_parameters_true", "ddp_sharded"])
def test_the_weights_are_those_of_one_process(strategy, name):
    expected = cases.functions[name](Plain())
    for weights in cases.results(name, strategy):
        assert_close(weights, expected, 1e-5 if name.startswith("clipping") else 1e-6)


#: FSDP refuses these: a gradient with respect to a shard, and a shard's norm on one rank alone.
ON_WHOLE_WEIGHTS = ("in_a_gradient_that", "none_but_one_rank", "hook_that_looks")
sharded_cases = Cases({name: case for name, case in cases.functions.items() if not name.startswith(ON_WHOLE_WEIGHTS)})


@pytest.mark.parametrize("name", sharded_cases)
def test_the_weights_under_fsdp_are_those_of_one_process(name):
    expected = cases.functions[name](Plain())
    assert_close(sharded_cases.results(name, "fsdp"), [expected] * 2, 1e-5 if name.startswith("clipping") else 1e-6)


@pytest.mark.slow
def test_a_compiled_step_with_hooks_buffers_and_clipping():
    def run(lite, compiled):
        model, optimizer = prepare(lite, model=lambda: nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2)))
        clamping(model[0].weight)

        def step(x, y):
            lite.backward(F.mse_loss(model(x), y))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        step = torch.compile(step, backend="eager") if compiled else step
        for x, y in loader(lite):
            step(x, y)
        return {name: parameter.detach() for name, parameter in model.named_parameters()}

    assert_close(on_ranks(run, True), on_ranks(run, False), 1e-6)


def test_ranks_that_use_different_experts_and_sparse_gradients():
    def run(lite):
        experts = lite.setup(nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3)))
        table = lite.setup(nn.Embedding(2, 1, sparse=True))
        seen = {}
        for name, parameter in (*experts.named_parameters(), *table.named_parameters()):
            parameter.register_hook(lambda gradient, name=name: seen.update({name: gradient.to_dense().tolist()}))
        lite.backward(experts[lite.global_rank](torch.tensor([1.0 + 2 * lite.global_rank])).sum())
        (2 * table(torch.tensor([lite.global_rank]))).sum().backward()
        return seen, experts[2].weight.grad

    expected = {"0.weight": [[0.5]], "1.weight": [[1.5]], "weight": [[1.0], [1.0]]}
    assert on_ranks(run, strategy="ddp_find_unused_parameters_true") == [(expected, None)] * 2


def test_a_hook_that_one_rank_adds_later_is_named():
    def run(lite):
        model, _ = prepare(lite)
        for x, _ in loader(lite):
            lite.backward(model(x).sum())
            if lite.is_global_zero:
                clamping(model.head.weight)

    with pytest.raises(CollectiveError, match=r"gradient hook of `head\.weight`.*every rank must register"):
        on_ranks(run, timeout=60)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded"])
def test_a_hook_that_lite_could_not_know_of_is_refused(strategy):
    def run(lite):
        model = lite.setup(nn.Linear(1, 1))
        temperature = nn.Parameter(torch.ones(()))
        clamping(temperature)
        optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1)
        lite.backward(model(torch.ones(1)).sum() * temperature)
        optimizer.step()

    with pytest.raises(MisconfigurationException, match="saw only this rank's gradient"):
        on_ranks(run, strategy=strategy)
