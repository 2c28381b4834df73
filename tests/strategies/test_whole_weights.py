"""The one rule of `whole_weights`, under every synchronous strategy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import CollectiveError
from lite.strategies import MeshStrategy
from tests.conformance.mesh_models import slow_but
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, dataset, sgd
from tests.support import Cases, assert_close

DATA_PARALLEL = ("ddp", "ddp_sharded", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3")
STRATEGIES = {
    **{name: name for name in DATA_PARALLEL},
    "tensor": lambda: MeshStrategy(tensor=2, tensor_plan={"blocks.*.linear": "colwise_gather_output"}),
    "pipeline": lambda: MeshStrategy(pipeline=2),
}
cases = Cases()


def prepare(lite):
    torch.manual_seed(0)
    net = Net()
    net.blocks[1].register_buffer("count", torch.zeros(2))
    return lite.setup(net, sgd(net))


def train(lite, model, optimizer):
    """Every rank has the same batch, so the mean gradient is one process's."""

    def step(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    if isinstance(lite, Plain):
        step(dataset()[:4]).backward()
    else:
        for window in lite.accumulate([dataset()[:4]], 1):
            lite.forward_backward(window, step)
    optimizer.step()
    with lite.whole_weights(model):
        return {name: value.clone() for name, value in model.state_dict().items()}


@cases.add
def rank_zero_alone_writes(lite):
    model, optimizer = prepare(lite)
    with lite.whole_weights(model):
        if lite.is_global_zero:
            for block in model.blocks:  # the sum stays the same
                block.linear.weight.data.copy_(block.linear.weight.flip(0))
            model.head.bias.data = torch.ones(2)
            model.blocks[1].count.fill_(3)
    return model.blocks[1].count.clone(), train(lite, model, optimizer)


@cases.add
def each_rank_writes_other_values(lite):
    model, optimizer = prepare(lite)
    with lite.whole_weights(model), torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 + lite.global_rank)
    return train(lite, model, optimizer)


@cases.add
def another_rank_alone_writes(lite):
    model, optimizer = prepare(lite)
    if lite.world_size > 1:
        message = r"rank 1 changed blocks.1.linear.weight and rank 0 did not"
        with pytest.raises(CollectiveError, match=message), lite.whole_weights(model):
            if lite.global_rank == 1:
                model.blocks[1].linear.weight.data.neg_()
    return train(lite, model, optimizer)


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_keep_rank_zeros_values(strategy, name):
    assert_close(cases.results(name, STRATEGIES[strategy]), [cases.functions[name](Plain())] * 2, 1e-6)


others = Cases()


@others.add
def a_new_layer_starts_from_rank_zeros_values(lite):
    model, _ = prepare(lite)
    with lite.whole_weights(model):
        torch.manual_seed(lite.global_rank)
        model.blocks[0].extra = nn.Linear(2, 2)
    return model.blocks[0].extra.weight.detach()


@others.add
def rank_zero_writes_before_a_step_inside(lite):
    model, optimizer = prepare(lite)
    with lite.whole_weights(model):
        loss = F.mse_loss(model(dataset()[:4][0]), dataset()[:4][1])
        lite.backward(loss)
        if lite.is_global_zero:
            model.stem.weight.data.mul_(2)
        optimizer.step()
    return lite.full_state_dict(model)


@pytest.mark.parametrize("name", others)
@pytest.mark.parametrize("strategy", slow_but(DATA_PARALLEL, "fsdp"))
def test_new_layers_and_steps_inside(strategy, name):
    assert_close(others.results(name, strategy), [others.functions[name](Plain())] * 2, 1e-6)
