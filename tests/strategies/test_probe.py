"""Finding out what an optimizer's step depends on."""

import threading

import pytest
import schedulefree
import torch
from torch import nn

from lite import MisconfigurationException
from lite.strategies.common.probe import StepScope, step_scope
from tests.strategies.sharding_cases import SAM, NormalizedByAll, NormalizedByTensor, Sign
from tests.support import on_ranks


class NormalizedByRow(Sign):
    def direction(self, gradient):
        return gradient / gradient.norm(dim=-1, keepdim=True)


class FasterOnMatrices(Sign):
    def direction(self, gradient):
        return gradient * gradient.ndim


class WithALock(Sign):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.lock = threading.Lock()


class OnlyForItsOwnShapes(Sign):
    def direction(self, gradient):
        return gradient.view(-1, 3)


class OwnAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("make", "scope"),
    [
        (torch.optim.AdamW, StepScope.ELEMENT),
        (lambda parameters: OwnAdam(parameters, lr=0), StepScope.ELEMENT),
        (Sign, StepScope.ELEMENT),
        (WithALock, StepScope.ELEMENT),
        (schedulefree.AdamWScheduleFree, StepScope.ELEMENT),
        (NormalizedByRow, StepScope.TENSOR),
        (FasterOnMatrices, StepScope.TENSOR),
        (NormalizedByTensor, StepScope.TENSOR),
        (torch.optim.Adafactor, StepScope.TENSOR),
        (NormalizedByAll, StepScope.ALL_TENSORS),
        (SAM, StepScope.ALL_TENSORS),
        (torch.optim.LBFGS, StepScope.ALL_TENSORS),
        (OnlyForItsOwnShapes, None),
    ],
)
def test_the_scope_is_found_and_nothing_changes(make, scope):
    model = nn.Linear(3, 3)
    optimizer = make(model.parameters())
    fired = []
    optimizer.register_step_pre_hook(lambda *_: fired.append(True))
    weight = model.weight.detach().clone()
    rate = optimizer.param_groups[0]["lr"]
    random_state = torch.get_rng_state()

    assert step_scope(optimizer, torch.device("cpu")) is scope

    assert torch.equal(model.weight, weight)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert optimizer.param_groups[0]["lr"] == rate
    assert not optimizer.state
    assert not fired


def test_an_optimizer_that_cannot_be_tried_is_refused():
    def run(lite):
        net = torch.nn.Linear(3, 5)
        optimizer = OnlyForItsOwnShapes(net.parameters())
        with pytest.raises(MisconfigurationException, match="could not be tried"):
            lite.setup_optimizers(optimizer)
        optimizer = Sign(net.parameters())
        return lite.setup(net, optimizer)[1].optimizer is optimizer

    assert on_ranks(run, strategy="ddp_sharded") == [True, True]
