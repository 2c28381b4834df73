"""Code that reads, copies, writes or replaces the weights of a model that is set up."""

import copy
import io
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.optim.swa_utils import AveragedModel

from tests.conformance.scenarios import Net
from tests.conformance.techniques.common import PROBE, batches, inside_and_outside, mse, set_up, technique, train


@inside_and_outside
def reading_weights(lite, whole):
    """Logging each weight's norm and shape"""
    model, optimizer = set_up(lite, Net())
    log = []

    def read():
        with whole(model):
            log.extend((weight.norm().item(), list(weight.shape)) for weight in model.parameters())

    return train(lite, model, optimizer, after_step=read), log


@technique
def counting_parameters(lite):
    """Counting parameters with `numel`"""
    model, _optimizer = set_up(lite, Net())
    return sum(parameter.numel() for parameter in model.parameters())


@inside_and_outside
def clamping(lite, whole):
    """`parameter.clamp_` after each step"""
    model, optimizer = set_up(lite, Net())

    def clamp():
        with whole(model), torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.2, 0.2)

    return train(lite, model, optimizer, after_step=clamp)


@inside_and_outside
def writing_into_data(lite, whole):
    """`parameter.data.mul_`"""
    model, optimizer = set_up(lite, Net())

    def shrink():
        with whole(model):
            for parameter in model.parameters():
                parameter.data.mul_(0.9)

    return train(lite, model, optimizer, after_step=shrink)


@inside_and_outside
def assigning_data(lite, whole):
    """`parameter.data = ...`"""
    model, optimizer = set_up(lite, Net())

    def normalize():
        with whole(model):
            weight = model.blocks[0].linear.weight
            weight.data = F.normalize(weight.data, dim=0)

    return train(lite, model, optimizer, after_step=normalize)


@inside_and_outside
def resetting_a_layer(lite, whole):
    """`reset_parameters` on a layer"""
    model, optimizer = set_up(lite, Net())
    train(lite, model, optimizer)
    torch.manual_seed(1 if whole is nullcontext else 1 + lite.global_rank)  # `whole_weights` keeps rank 0's draws
    with whole(model):
        model.blocks[1].linear.reset_parameters()
    return train(lite, model, optimizer)


@inside_and_outside
def flat_vector(lite, whole):
    """`parameters_to_vector` and back"""
    model, optimizer = set_up(lite, Net())
    with whole(model):
        vector = parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(vector.flip(0), model.parameters())
    return train(lite, model, optimizer)


@inside_and_outside
def moving_average(lite, whole):
    """A moving average in a copy made before `setup`"""
    model = Net()
    average = copy.deepcopy(model)
    model, optimizer = set_up(lite, model)

    def update():
        with whole(model), torch.no_grad():
            for averaged, current in zip(average.parameters(), model.parameters(), strict=True):
                averaged.lerp_(current, 0.5)

    return train(lite, model, optimizer, after_step=update), average.state_dict()


@inside_and_outside
def target_network(lite, whole):
    """A moving average in a second model that is set up"""
    model, optimizer = set_up(lite, Net())
    target = lite.setup(Net().requires_grad_(False))

    def update():
        with whole(model), whole(target):
            for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
                slow.data.copy_(0.5 * slow.data + 0.5 * fast.data)

    weights = train(lite, model, optimizer, lambda model, x, y: mse(model, x, y + target(x)), after_step=update)
    return weights, lite.full_state_dict(target)


@inside_and_outside
def averaged_model(lite, whole):
    """`swa_utils.AveragedModel`"""
    model, optimizer = set_up(lite, Net())
    with whole(model):
        average = AveragedModel(model)

    def update():
        with whole(model):
            average.update_parameters(model)

    weights = train(lite, model, optimizer, after_step=update)
    with torch.no_grad():
        return weights, average(PROBE)


@inside_and_outside
def keeping_the_best(lite, whole):
    """Keeping a copy of `state_dict()`, and loading it later"""
    model, optimizer = set_up(lite, Net())
    with whole(model):
        best = copy.deepcopy(model.state_dict())
    train(lite, model, optimizer)
    model.load_state_dict(best)
    return lite.full_state_dict(model)


@inside_and_outside
def saving_with_torch(lite, whole):
    """`torch.save(model.state_dict())`"""
    model, optimizer = set_up(lite, Net())
    train(lite, model, optimizer)
    file = io.BytesIO()
    with whole(model):
        torch.save(model.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=False)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(7, 3, bias=False)
        self.up = nn.Linear(3, 7, bias=False)
        self.merged = False

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + self.up(self.down(x))

    def merge(self):
        self.base.weight.data += self.up.weight @ self.down.weight
        self.merged = True


class Adapted(Net):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.linear = LowRank(block.linear)

    def merge_adapters(self):
        for block in self.blocks:
            block.linear.merge()


@inside_and_outside
def merging_adapters(lite, whole):
    """A method that merges LoRA adapters into frozen weights"""
    model, optimizer = set_up(lite, Adapted())
    train(lite, model, optimizer)
    with whole(model):
        model.merge_adapters()
    with torch.no_grad():
        return model(PROBE), lite.full_state_dict(model)


@inside_and_outside
def pruning(lite, whole):
    """`nn.utils.prune` after `setup`"""
    model, optimizer = set_up(lite, Net())
    with whole(model):
        prune.l1_unstructured(model.blocks[0].linear, "weight", 0.4)
    return dict(train(lite, model, optimizer))


@inside_and_outside
def resizing(lite, whole):
    """Growing a weight in place, as `resize_token_embeddings` does"""
    model, optimizer = set_up(lite, Net())
    with whole(model):
        for parameter in model.head.parameters():
            parameter.data = torch.cat([parameter.data, parameter.data[:1]])
    return train(lite, model, optimizer, lambda model, x, y: mse(model, x, y[:, [0, 1, 1]]))


@technique
def replacing_a_layer(lite):
    """Replacing a layer after `setup`"""
    model = lite.setup_module(Net(5, 4))
    model.head = nn.Linear(7, 2)
    return train(lite, model, lite.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.05)))


@inside_and_outside
def perturbing(lite, whole):
    """Perturbing the weights between two backward passes"""
    model, optimizer = set_up(lite, Net())

    def shift(amount):
        with whole(model), torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(amount)

    for x, y in batches(lite):
        optimizer.zero_grad()
        lite.backward(mse(model, x, y))
        shift(0.05)
        lite.backward(mse(model, x, y))
        shift(-0.05)
        optimizer.step()
    return lite.full_state_dict(model)


@technique
def copying_into_a_target(lite):
    """`target.load_state_dict(model.state_dict())` between two models"""
    model, optimizer = set_up(lite, Net())
    target = lite.setup(Net().requires_grad_(False))
    train(lite, model, optimizer)
    target.load_state_dict(model.state_dict())
    return lite.full_state_dict(target)


@technique
def earlier_reference(lite):
    """Reading a parameter through a name bound before `setup`"""
    model = Net()
    weight = model.head.weight
    model, optimizer = set_up(lite, model)
    return train(lite, model, optimizer), weight.sum().item()


@technique
def tying_after_setup(lite):
    """Tying two weights after `setup`"""
    model, optimizer = set_up(lite, Net())
    model.blocks[1].linear.weight = model.blocks[0].linear.weight
    return train(lite, model, optimizer)


@technique
def casting_after_setup(lite):
    """`model.double()` after `setup`"""
    model, optimizer = set_up(lite, Net())
    model.double()
    return train(lite, model, optimizer, lambda model, x, y: mse(model, x.double(), y.double()))
