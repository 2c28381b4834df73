"""Tensors that stand for values which an engine holds elsewhere."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from lite import MisconfigurationException
from lite.strategies.common.placeholders import drop_values, guarded_data_assignment, new_placeholder, seal, unseal

USES = {
    "sum": lambda tensor: tensor.sum(),
    "operand": lambda tensor: torch.ones(3, 2) + tensor,
    "in a list": lambda tensor: torch.cat([torch.ones(1, 2), tensor]),
    "index": lambda tensor: tensor[0],
    "copy from": lambda tensor: torch.ones(3, 2).copy_(tensor.data),
    "clone": lambda tensor: tensor.detach().clone(),
    "cast": lambda tensor: tensor.double(),
    "numpy": lambda tensor: tensor.detach().numpy(),
    "storage": lambda tensor: tensor.untyped_storage(),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "save": lambda tensor: torch.save({"weight": tensor.detach()}, io.BytesIO()),
    "new parameter": lambda tensor: nn.Parameter(tensor).sum(),
    "become another's data": lambda tensor: setattr(torch.ones(3, 2), "data", tensor.detach()),
    "clamp": lambda tensor: tensor.data.clamp_(0, 1),
    "init": nn.init.xavier_uniform_,
    "assign": lambda tensor: setattr(tensor, "data", torch.ones(3, 2)),
    "freeze": lambda tensor: tensor.requires_grad_(False),
    "hook": lambda tensor: tensor.register_hook(print),
    "gradient": lambda tensor: tensor.grad,
    "differentiate": lambda tensor: torch.autograd.grad(torch.ones((), requires_grad=True), [tensor]),
}


@pytest.fixture(params=["sealed", "new"])
def placeholder(request):
    if request.param == "new":
        return new_placeholder(torch.ones(3, 2), "it is elsewhere")
    parameter = nn.Parameter(torch.empty(0))
    seal(parameter, "it is elsewhere", shape=(3, 2))
    return parameter


@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_values_raises_the_message(placeholder, use):
    with pytest.raises(MisconfigurationException, match="it is elsewhere"), guarded_data_assignment():
        USES[use](placeholder)


def test_a_placeholder_describes_the_absent_tensor(placeholder):
    assert (placeholder.shape, placeholder.ndim, placeholder.numel(), len(placeholder)) == ((3, 2), 2, 6, 3)
    assert (placeholder.dtype, placeholder.device.type) == (torch.float32, "cpu")
    assert torch.equal(torch.zeros_like(placeholder), torch.zeros(3, 2))
    assert torch.ones(1).double().to(placeholder).dtype == torch.float32
    assert placeholder.to("cpu") is placeholder
    assert placeholder.detach().lite_placeholder == "it is elsewhere"
    assert "(3, 2)" in f"{placeholder}"


def test_a_sealed_parameter_stays_one_and_comes_back():
    layer = nn.Linear(2, 3)
    layer.weight.note = "kept"
    drop_values(layer.weight)
    seal(layer.weight, "it is elsewhere", allowed=("requires_grad=",))
    assert isinstance(layer.weight, nn.Parameter)
    assert layer.weight.requires_grad
    assert layer.state_dict()["weight"].shape == (3, 2)
    layer.weight.requires_grad = False
    unseal(layer.weight)
    assert type(layer.weight) is nn.Parameter
    assert vars(layer.weight) == {"note": "kept"}
    assert not layer.weight.requires_grad
    assert layer.weight.isnan().all()
