"""Scripts that change parameters, hook gradients or step without Lite, where every rank holds the whole weights."""

import contextlib

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrize, prune

from lite import MisconfigurationException
from lite.strategies import BMUFStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, loader, prepare, sgd, train
from tests.strategies.sharding_cases import SAM, Sign
from tests.support import Cases, assert_close

cases = Cases()


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def fit(lite, model, optimizer, **options):
    train(lite, model, optimizer, epochs=1, **options)
    return weights(model)


def model_alone(lite):
    torch.manual_seed(0)
    return lite.setup(Net())


def own_seed(lite):
    """As in a script that seeds each rank differently. One process draws what rank 0 does."""
    torch.manual_seed(100 + getattr(lite, "global_rank", 0))


def losses(lite, model):
    torch.manual_seed(0)
    for x, y in loader(lite):
        yield F.mse_loss(model(x), y)


def fit_from_one_seed(lite, model, optimizer):
    for loss in losses(lite, model):
        lite.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


# Parameters that change after setup


def widen(net):
    """The head gets two more inputs, which a new layer before it feeds."""
    net.head.weight.data = torch.cat([net.head.weight.data, torch.randn(2, 2)], 1)
    net.blocks.append(nn.Linear(7, 9))


@cases.add
def resized_before_the_optimizer(lite):
    model = model_alone(lite)
    own_seed(lite)
    widen(model)
    return fit_from_one_seed(lite, model, lite.setup_optimizers(sgd(model)))


@cases.add
def resized_after_training(lite):
    model, optimizer = prepare(lite)
    fit(lite, model, optimizer)
    own_seed(lite)
    widen(model)
    return fit_from_one_seed(lite, model, lite.setup_optimizers(sgd(model)))


@cases.add
def layer_replaced_after_training(lite):
    model, optimizer = prepare(lite)
    fit(lite, model, optimizer)
    own_seed(lite)
    model.head = nn.Linear(7, 2)
    return fit_from_one_seed(lite, model, lite.setup_optimizers(sgd(model)))


@cases.add
def layer_removed(lite):
    model, optimizer = prepare(lite)
    fit(lite, model, optimizer)
    del model.blocks[0]
    return fit(lite, model, optimizer)


@cases.add
def frozen_and_thawed_again(lite):
    model, optimizer = prepare(lite)
    for trains in (True, False, True):
        model.stem.requires_grad_(trains)
        fit(lite, model, optimizer)
    return weights(model)


@cases.add
def pruned_and_parametrized(lite):
    model, optimizer = prepare(lite)
    prune.l1_unstructured(model.stem, "weight", 0.5)
    parametrize.register_parametrization(model.head, "weight", nn.Tanh())
    fit(lite, model, optimizer)
    prune.remove(model.stem, "weight")
    parametrize.remove_parametrizations(model.head, "weight")
    nn.utils.parametrizations.weight_norm(model.blocks[0].linear)
    return fit(lite, model, lite.setup_optimizers(sgd(model)))


@cases.add
def functional_call_through_the_wrapper(lite):
    model, optimizer = prepare(lite)
    for x, y in loader(lite):
        halved = {name: parameter / 2 for name, parameter in model.named_parameters()}
        lite.backward(F.mse_loss(torch.func.functional_call(model, halved, x), y))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@cases.add
def cast_and_cast_back(lite):
    model, optimizer = prepare(lite)
    fit(lite, model, optimizer)
    return fit(lite, model.double().float(), optimizer)


@cases.add
def one_layer_cast_and_cast_back(lite):
    model, optimizer = prepare(lite)
    model.head.double().float()
    return fit(lite, model, optimizer)


@cases.add
def gradients_assigned_by_the_script(lite):
    model, optimizer = prepare(lite)
    for loss in losses(lite, model):
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return weights(model)


@cases.add
def written_inside_whole_weights(lite):
    model, optimizer = prepare(lite)

    def shrink():
        with getattr(lite, "whole_weights", contextlib.nullcontext)(model):
            model.head.weight.data = model.head.weight.data * 0.9
            model.stem.weight.data.clamp_(-0.3, 0.3)

    return fit(lite, model, optimizer, after_step=shrink)


# Gradient hooks


@cases.add
def hook_that_masks(lite):
    calls = []

    def mask(gradient):
        calls.append(True)
        return gradient * torch.tensor([[0.0], [1.0]])

    torch.manual_seed(0)
    net = Net()
    net.head.weight.register_hook(mask)
    net.head.bias.register_post_accumulate_grad_hook(lambda parameter: calls.append(True))
    model, optimizer = lite.setup(net, sgd(net))
    calls_in_setup = len(calls)
    return fit(lite, model, optimizer), calls_in_setup, len(calls)


@cases.add
def hooks_that_clamp(lite):
    model, optimizer = prepare(lite)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    for x, y in loader(lite):
        lite.backward(F.mse_loss(model(x), y))
        lite.backward(F.l1_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return weights(model)


@cases.add
def hooks_that_clamp_without_an_exchange(lite):
    model, optimizer = prepare(lite)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    for x, y in loader(lite):
        with lite.no_backward_sync(model):
            lite.backward(F.mse_loss(model(x), y))
        lite.backward(F.l1_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@cases.add
def hook_that_adds_each_ranks_own_noise(lite):
    model, optimizer = prepare(lite)
    model.head.weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
    data = list(loader(lite))
    own_seed(lite)
    for x, y in data:
        lite.backward(F.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return model.head.weight.detach() - lite.broadcast(model.head.weight.detach().clone())


@cases.add
def hooks_that_log_on_one_rank(lite):
    model, optimizer = prepare(lite)
    if getattr(lite, "is_global_zero", True):
        norms = []
        model.head.weight.register_hook(lambda gradient: norms.append(gradient.norm()))
        model.head.bias.register_post_accumulate_grad_hook(lambda parameter: norms.append(parameter.grad.norm()))
    return fit(lite, model, optimizer)


def step_in_hooks(lite, model, optimizers, backward):
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for loss in losses(lite, model):
        backward(loss)
    return weights(model)


def adam_for_each(model):
    return {parameter: torch.optim.Adam([parameter], 0.01, eps=1e-4) for parameter in model.parameters()}


@cases.add
def steps_in_hooks(lite):
    model = model_alone(lite)
    return step_in_hooks(lite, model, adam_for_each(model), lite.backward)


@cases.add
def steps_in_hooks_of_a_plain_backward(lite):
    model = model_alone(lite)
    return step_in_hooks(lite, model, adam_for_each(model), torch.Tensor.backward)


@cases.add
def wrapped_steps_in_hooks(lite):
    model = model_alone(lite)
    optimizers = {parameter: lite.setup_optimizers(adam) for parameter, adam in adam_for_each(model).items()}
    return step_in_hooks(lite, model, optimizers, lite.backward)


@cases.add
def update_by_hand_in_hooks(lite):
    def update(parameter):
        parameter.data.sub_(parameter.grad.tanh(), alpha=0.05)
        parameter.grad = None

    model = model_alone(lite)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for loss in losses(lite, model):
        lite.backward(loss)
    return weights(model)


# Optimizers


@cases.add
def optimizer_that_is_not_set_up(lite):
    model = model_alone(lite)
    gain = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([*model.parameters(), gain], 0.05, momentum=0.9)
    for x, y in loader(lite):
        with lite.no_backward_sync(model):
            lite.backward(F.mse_loss(model(x) * gain, y))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), gain.detach()


@cases.add
def original_of_a_wrapped_optimizer(lite):
    torch.manual_seed(0)
    net = Net()
    original = sgd(net)
    model, _wrapped = lite.setup(net, original)
    return fit(lite, model, original)


@cases.add
def wrapper_dropped_before_the_backward(lite):
    torch.manual_seed(0)
    net = Net()
    x, y = next(iter(loader(lite)))
    lite.backward(F.mse_loss(lite.setup(net)(x), y))
    return [parameter.grad for parameter in net.parameters()]


@cases.add
def schedule_free(lite):
    model, optimizer = prepare(lite, lambda net: schedulefree.SGDScheduleFree(net.parameters(), 0.05))
    views = []
    for _ in range(2):
        optimizer.train()
        views.append(fit(lite, model, optimizer))
        optimizer.eval()
        views.append(weights(model))
    return views


class WithMethods(Sign):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                self.state[parameter]["offset"] = torch.ones(())
        super().step()

    def rate(self):
        return self.param_groups[0]["lr"] * self.param_groups[0]["params"][0].ndim

    def shift(self, sign=1):
        for parameter, state in self.state.items():
            parameter.data.add_(sign * state["offset"])

    @contextlib.contextmanager
    def shifted(self):
        self.shift()
        yield
        self.shift(-1)


@cases.add
def methods_of_the_optimizer(lite):
    model, optimizer = prepare(lite, lambda net: WithMethods(net.parameters()))
    fit(lite, model, optimizer, before_step=optimizer.rate if getattr(lite, "is_global_zero", True) else lambda: None)
    with optimizer.shifted():
        inside = weights(model)
    optimizer.shift()
    return inside, weights(model)


@cases.add
def sam_with_its_first_gradient_unsynced(lite):
    model, optimizer = prepare(lite, lambda net: SAM(net.parameters()))
    for x, y in loader(lite):
        with lite.no_backward_sync(model):
            lite.backward(F.mse_loss(model(x), y))
        optimizer.first_step()
        lite.backward(F.mse_loss(model(x), y))
        optimizer.second_step()
        optimizer.zero_grad()
    return weights(model)


# Gradients that torch's functions and the script use


@cases.add
def torch_clipping_with_thawed_and_loose_parameters(lite):
    gain = nn.Parameter(torch.ones(2))
    net = prepare(Plain())[0]
    net.stem.requires_grad_(False)
    parameters = [*net.parameters(), gain]
    model, optimizer = lite.setup(net, torch.optim.SGD(parameters, 0.5))
    net.stem.requires_grad_(True)
    norms = []
    for index, (x, y) in enumerate(loader(lite)):
        with lite.no_backward_sync(model, enabled=index % 2 == 1):
            lite.backward(F.mse_loss(model(x) * gain, y))
        if index < 2:
            clip_grad_value_(parameters, 0.05)
        norms.append(clip_grad_norm_(iter(parameters), 0.1, norm_type=(2, 1, "inf", 2)[index]))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), gain.detach(), norms


@cases.add
def torch_clipping_of_chosen_parameters(lite):
    model, optimizer = prepare(lite)

    def clip():
        with_gradients = [parameter for parameter in model.parameters() if parameter.grad is not None]
        for parameter in with_gradients:
            clip_grad_norm_(parameter, 0.2)
        clip_grad_norm_(model.blocks.parameters(), 0.1)
        clip_grad_norm_(with_gradients, 0.2)

    return fit(lite, model, optimizer, before_step=clip)


class TrainsItself(Net):
    def training_step(self, x, y, backward, optimizer):
        backward(self.loss(x, y))
        optimizer.step()
        optimizer.zero_grad()


@cases.add
def backward_and_step_inside_a_method(lite):
    model, optimizer = prepare(lite, model=TrainsItself)
    for backward in (lite.backward, torch.Tensor.backward):
        for x, y in loader(lite):
            model.training_step(x, y, backward, optimizer)
    return fit(lite, model, optimizer)


@cases.add
def two_plain_backward_passes(lite):
    model, optimizer = prepare(lite)
    for x, y in loader(lite):
        output = model(x)
        F.mse_loss(output, y).backward(retain_graph=True)
        F.l1_loss(output, y).backward()
        model(x).mean().backward()
        model.head(torch.ones(len(x), 7) * x[:, :1]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@cases.add
def saliency_on_one_rank(lite):
    net = prepare(Plain())[0]
    model = lite.setup(net)
    optimizer = sgd(model)

    def saliency():
        if getattr(lite, "is_global_zero", True):
            net(torch.ones(1, 5)).sum().backward()
            net.zero_grad()

    return fit(lite, model, optimizer, after_step=saliency)


# Code from elsewhere


def tiny_language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 10, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    )


def fit_on_tokens(lite, model, vocabulary):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = lite.setup_optimizers(torch.optim.SGD(trained, 0.1))
    tokens = torch.arange(24).view(6, 4) % vocabulary
    own = tokens[getattr(lite, "global_rank", 0) :: lite.world_size]
    for _ in range(2):
        lite.backward(model(input_ids=own, labels=own).loss)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@cases.add
def resize_token_embeddings(lite):
    model = lite.setup(tiny_language_model())
    own_seed(lite)
    model.resize_token_embeddings(13, mean_resizing=False)
    return fit_on_tokens(lite, model, 13)


@cases.add
def lora_added_merged_and_trained_on(lite):
    import peft

    net = tiny_language_model()
    model = lite.setup(net)
    own_seed(lite)
    adapted = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    fit_on_tokens(lite, model, 10)
    adapted.merge_and_unload().requires_grad_()
    return fit_on_tokens(lite, model, 10)


def warming_up():
    return BMUFStrategy(warmup_steps=99)


def run(name, configuration):
    if configuration == "ddp":  # three ranks, so that `setup` runs a backward of its own
        return cases.results(name, devices=3)
    if configuration == "bmuf":
        return bmuf_cases.results(name, strategy=warming_up)
    return cases.results(name, strategy=configuration)


REFUSED = {
    ("ddp", "one_layer_cast_and_cast_back"): "cast, moved or parametrized",
    ("ddp_sharded", "one_layer_cast_and_cast_back"): "cannot change its dtype",
    ("ddp_sharded", "resized_after_training"): "cannot change its dtype, device or shape",
    ("ddp_sharded", "wrapped_steps_in_hooks"): "inside the backward",
    ("ddp_sharded", "original_of_a_wrapped_optimizer"): "call `step` on the optimizer that comes back",
    ("ddp_sharded", "sam_with_its_first_gradient_unsynced"): "needs all gradients at once",
    ("bmuf", "optimizer_that_is_not_set_up"): "would never merge",
    ("bmuf", "original_of_a_wrapped_optimizer"): "would never merge",
    ("bmuf", "sam_with_its_first_gradient_unsynced"): "would never merge",
    ("bmuf", "steps_in_hooks"): "would never merge",
}
#: BMUF's warm-up equals one process wherever an optimizer that is set up takes the gradients.
UNDER_BMUF = [
    "layer_removed",
    "hooks_that_clamp",
    "hooks_that_log_on_one_rank",
    "schedule_free",
    "methods_of_the_optimizer",
    "torch_clipping_with_thawed_and_loose_parameters",
    *(name for configuration, name in REFUSED if configuration == "bmuf"),
]
bmuf_cases = Cases({name: cases.functions[name] for name in UNDER_BMUF})
CELLS = [(configuration, name) for configuration in ("ddp", "ddp_sharded") for name in cases]
CELLS += [("bmuf", name) for name in UNDER_BMUF]


@pytest.fixture(scope="module")
def expected():
    return {name: script(Plain()) for name, script in cases.functions.items()}


@pytest.mark.parametrize(("configuration", "name"), CELLS)
def test_the_result_is_that_of_one_process_or_a_refusal(configuration, name, expected):
    if (configuration, name) in REFUSED:
        with pytest.raises(MisconfigurationException, match=REFUSED[configuration, name]):
            run(name, configuration)
        return
    for result in run(name, configuration):
        assert_close(result, expected[name], 1e-5)
