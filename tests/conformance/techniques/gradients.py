"""Losses beyond the plain one, and code that reads or changes gradients."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.data import DataLoader

from tests.conformance.scenarios import Block, Net, dataset
from tests.conformance.techniques.common import PROBE, batches, inside_and_outside, mse, set_up, technique, train


@technique
def gradient_penalty(lite):
    """A penalty on the input's gradient (WGAN-GP, R1, physics losses)"""

    def loss(model, x, y):
        output = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + (slope.norm(dim=1) - 1).square().mean()

    return train(lite, *set_up(lite, Net()), loss)


@technique
def adversarial_examples(lite):
    """Adversarial training, with `autograd.grad` for the input"""

    def loss(model, x, y):
        (slope,) = torch.autograd.grad(mse(model, x.requires_grad_(), y), x)
        return mse(model, x.detach() + 0.1 * slope.sign(), y)

    return train(lite, *set_up(lite, Net()), loss)


@technique
def two_views(lite):
    """Two forward passes for one loss"""
    return train(lite, *set_up(lite, Net()), lambda model, x, y: mse(model, x, y) + mse(model, x, model(x.flip(1))))


@technique
def two_backward_passes(lite):
    """Two backward passes through one graph"""
    model, optimizer = set_up(lite, Net())
    for x, y in batches(lite):
        optimizer.zero_grad()
        output = model(x)
        lite.backward(F.mse_loss(output, y), retain_graph=True)
        lite.backward(output.abs().mean())
        optimizer.step()
    return lite.full_state_dict(model)


@technique
def plain_backward(lite):
    """`loss.backward()` in place of `lite.backward(loss)`"""
    model, optimizer = set_up(lite, Net())
    for x, y in batches(lite):
        optimizer.zero_grad()
        mse(model, x, y).backward()
        optimizer.step()
    return lite.full_state_dict(model)


@technique
def dropped_wrapper(lite):
    """A wrapper that is dropped before the backward"""
    model = Net()
    x, y = next(iter(batches(lite)))
    lite.backward(mse(lite.setup(model), x, y))
    return model.head.weight.grad.sum().item()


def _squares(model):
    return 0.1 * sum(parameter.square().sum() for parameter in model.parameters())


@inside_and_outside
def l2_term(lite, whole):
    """A loss term over `model.parameters()`, in the loop"""

    def loss(model, x, y):
        with whole(model):
            penalty = _squares(model)
        return mse(model, x, y) + penalty

    return train(lite, *set_up(lite, Net()), loss)


class Regularized(Net):
    def loss(self, x, y):
        return super().loss(x, y) + _squares(self)


@technique
def l2_term_in_a_method(lite):
    """A loss term over `self.parameters()`, in a method"""
    return train(lite, *set_up(lite, Regularized()), lambda model, x, y: model.loss(x, y))


@technique
def weight_in_the_loss(lite):
    """A loss that takes `model.head.weight`, as fused cross-entropy does"""

    def loss(model, x, y):
        return mse(model, x, y) + F.linear(x.repeat(1, 2)[:, :7], model.head.weight).square().mean()

    return train(lite, *set_up(lite, Net()), loss)


class BlockWithSideLoss(Block):
    def forward(self, x):
        self.side_loss = self.linear(x).square().mean()
        return super().forward(x)


@technique
def side_losses(lite):
    """Side losses that blocks keep on themselves"""
    model = Net()
    model.blocks = nn.ModuleList(BlockWithSideLoss(7) for _ in range(2))

    def loss(model, x, y):
        return mse(model, x, y) + sum(block.side_loss for block in model.blocks)

    return train(lite, *set_up(lite, model), loss)


class BlockWithShift(Block):
    def __init__(self, width):
        super().__init__(width)
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return super().forward(x) + self.shift.view(1, -1)


@technique
def batches_of_one(lite):
    """One sample per rank, where a gradient is a view of the one that flows on"""
    model = Net()
    model.blocks = nn.ModuleList(BlockWithShift(7) for _ in range(2))
    model, optimizer = set_up(lite, model)
    for x, y in lite.setup_dataloaders(DataLoader(dataset(6), 2 // lite.world_size)):
        optimizer.zero_grad()
        lite.backward(mse(model, x, y))
        optimizer.step()
    return lite.full_state_dict(model)


@technique
def features_from_a_hook(lite):
    """A loss on features that a forward hook has caught"""
    model, optimizer = set_up(lite, Net())
    features = []
    model.blocks[0].linear.register_forward_hook(lambda layer, inputs, output: features.append(output))
    return train(lite, model, optimizer, lambda model, x, y: mse(model, x, y) + features.pop().square().mean())


@technique
def maml(lite):
    """MAML with `torch.func.functional_call`"""

    def loss(model, x, y):
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(model(PROBE).square().mean(), list(weights.values()), create_graph=True)
        adapted = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
        return F.mse_loss(functional_call(model, adapted, (x,)), y)

    return train(lite, *set_up(lite, Net()), loss)


@technique
def gradients_of_the_weights(lite):
    """`autograd.grad` for the weights (EWC, GradNorm)"""
    model, optimizer = set_up(lite, Net())
    slopes = torch.autograd.grad(model(PROBE).square().mean(), list(model.parameters()))
    return [slope.square().sum().item() for slope in slopes], train(lite, model, optimizer)


def _hook_the_weight(model):
    """Neither hook is linear, so each must see the mean. The second leaves the first step's gradient as it is."""
    model.blocks[0].linear.weight.register_hook(lambda gradient: gradient.tril() / gradient.norm())
    calls = itertools.count()
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02) if next(calls) else gradient)


@technique
def gradient_hook_before_setup(lite):
    """`weight.register_hook` before `setup`"""
    model = Net()
    _hook_the_weight(model)
    return train(lite, *set_up(lite, model))


@technique
def gradient_hook_after_setup(lite):
    """`weight.register_hook` after `setup`"""
    model, optimizer = set_up(lite, Net())
    _hook_the_weight(model)
    return train(lite, model, optimizer)


@technique
def backward_hook(lite):
    """`register_full_backward_hook` on a block"""
    model, optimizer = set_up(lite, Net())
    model.blocks[1].register_full_backward_hook(lambda block, inputs, outputs: (-inputs[0],))
    return train(lite, model, optimizer)


@technique
def reading_gradient_norms(lite):
    """Logging the norm of each `parameter.grad`"""
    model, optimizer = set_up(lite, Net())
    norms = []

    def log():
        norms.extend(parameter.grad.norm().item() for parameter in model.parameters() if parameter.grad is not None)

    return train(lite, model, optimizer, before_step=log), norms


@technique
def scaling_gradients(lite):
    """Changing `parameter.grad` in place"""
    model, optimizer = set_up(lite, Net())

    def scale():
        for parameter in model.blocks.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(0.1)

    return train(lite, model, optimizer, before_step=scale)


@technique
def dropping_gradients(lite):
    """Setting a layer's `parameter.grad` to None, as DINO does"""
    model, optimizer = set_up(lite, Net())

    def drop():
        for parameter in model.head.parameters():
            parameter.grad = None

    return train(lite, model, optimizer, before_step=drop)


@technique
def assigning_gradients(lite):
    """Assigning a mix of two losses' gradients to `parameter.grad`"""
    model, optimizer = set_up(lite, Net())
    for x, y in batches(lite):
        optimizer.zero_grad()
        lite.backward(model(x).square().mean())
        first = [parameter.grad.clone() for parameter in model.parameters()]
        optimizer.zero_grad()
        lite.backward(mse(model, x, y))
        for parameter, gradient in zip(model.parameters(), first, strict=True):
            parameter.grad = parameter.grad - 0.5 * gradient
        optimizer.step()
    return lite.full_state_dict(model)


@technique
def clearing_by_hand(lite):
    """`parameter.grad = None` in place of `zero_grad`"""
    model, optimizer = set_up(lite, Net())
    for x, y in batches(lite):
        lite.backward(model(x).square().mean())
        for parameter in model.parameters():
            parameter.grad = None
        lite.backward(mse(model, x, y))
        optimizer.step()
    return lite.full_state_dict(model)


@technique
def torch_clipping_by_norm(lite):
    """torch's `clip_grad_norm_`"""
    model, optimizer = set_up(lite, Net())
    norms = []

    def clip():
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2).item())

    return train(lite, model, optimizer, before_step=clip), norms


@technique
def torch_clipping_by_value(lite):
    """torch's `clip_grad_value_`"""
    model, optimizer = set_up(lite, Net())
    return train(lite, model, optimizer, before_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 0.02))
