"""Models that torch's own styles split, in `ModelParallelStrategy`'s function or in a `tensor_plan`."""

import copy
import functools
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.strategies import MeshStrategy, ModelParallelStrategy
from tests.conformance.mesh_loops import prepare, train, train_plainly, trained
from tests.conformance.mesh_models import llama, loss_of, qwen, slow, slow_but, tokens
from tests.strategies.test_tensor import MLP, SEQUENCE_PLAN, Attention, Net, net_with
from tests.support import Cases, assert_close, on_ranks


def split_layers(model, mesh):
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("self_attn.[qkv]", "mlp.gate", "mlp.up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    return parallelize_module(model, mesh["tensor_parallel"], plan)


def split_and_shard(model, mesh, **options):
    layers = split_layers(model, mesh).model.layers
    for index, layer in enumerate(layers):
        layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh["data_parallel"], **options)
    return fully_shard(model, mesh=mesh["data_parallel"], **options)


def uncached_llama():
    return llama(use_cache=False)


def spread_by(function, lite):
    lite.strategy.parallelize_fn = function
    model, optimizer = prepare(lite, uncached_llama)
    result = train(lite, model, optimizer)
    with lite.whole_weights(model):
        expected = loss_of(copy.deepcopy(model), tokens(2))
    assert_close(loss_of(model, tokens(2)).item(), expected.item(), 0.05)
    return result


def loads_shards_with_assign(lite):
    lite.strategy.parallelize_fn = lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"])
    with lite.init_module(empty_init=True):
        model = nn.Linear(3, 5, bias=False)
    model = lite.setup(model)
    like = model.state_dict()["weight"]
    values = torch.arange(15.0).view(5, 3)
    shard = nn.Parameter(distribute_tensor(values, like.device_mesh, like.placements))
    model.load_state_dict({"weight": shard}, assign=True)
    assert_close(lite.full_state_dict(model)["weight"], values)


FUNCTIONS = {
    "only_split": (split_layers, 1e-5),
    "split_and_shard": (split_and_shard, 1e-5),
    "gathered_in_bf16": (
        functools.partial(split_and_shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
        0.1,
    ),
}
by_hand = Cases({name: functools.partial(spread_by, function) for name, (function, _) in FUNCTIONS.items()})
by_hand.add(loads_shards_with_assign)
two_tensor_ranks = functools.partial(ModelParallelStrategy, print, tensor_parallel_size=2)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("devices", slow_but([2, 4], 2))
def test_the_scripts_own_function_trains_as_one_process_does(name, devices):
    for result in by_hand.results(name, two_tensor_ranks, devices):
        assert_close(result, train_plainly(uncached_llama), FUNCTIONS[name][1])


@pytest.mark.parametrize("name", ["loads_shards_with_assign"])
def test_a_script_may_load_its_own_shards(name):
    by_hand.results(name, two_tensor_ranks, 2)


# The trial

MLP_STYLES = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
ATTENTION_STYLES = {"blocks.*.[qkv]": ColwiseParallel(), "blocks.*.out": RowwiseParallel()}


def with_styles(styles, build, lite):
    if isinstance(lite.strategy, ModelParallelStrategy):
        lite.strategy.parallelize_fn = lambda model, mesh: parallelize_module(model, mesh["tensor_parallel"], styles)
    else:
        lite.strategy.tensor_plan = styles
    return trained(build, lite)


class MixesPositions(MLP):
    def forward(self, hidden):
        return super().forward(hidden.cumsum(1))


class DropsWithAFunction(MLP):
    def forward(self, hidden):
        return nn.functional.dropout(super().forward(hidden), 0.3, self.training)


WRONG = {
    "one_mask_for_all_parts_of_the_sequence": (SEQUENCE_PLAN, functools.partial(Net, DropsWithAFunction)),
    "softmax": (MLP_STYLES, functools.partial(net_with, functools.partial(nn.Softmax, -1))),
    "heads_left_undivided": (ATTENTION_STYLES, functools.partial(Net, Attention)),
    "sum_over_a_part_of_the_sequence": (SEQUENCE_PLAN, functools.partial(Net, MixesPositions)),
}


def refusal(styles, build, lite):
    with pytest.raises(MisconfigurationException) as caught:
        with_styles(styles, build, lite)
    return str(caught.value)


refusals = Cases({name: functools.partial(refusal, *entry) for name, entry in WRONG.items()})


@pytest.mark.parametrize("name", WRONG)
def test_a_function_that_changes_the_output_is_refused(name):
    for message in refusals.results(name, two_tensor_ranks):
        assert re.search("`parallelize_fn` changes what Net computes", message), message


def test_torchs_styles_in_a_plan_are_tried_too():
    for message in on_ranks(
        lambda lite: refusal(*WRONG["sum_over_a_part_of_the_sequence"], lite), strategy="mesh:tensor=2"
    ):
        assert "`tensor_plan` changes what Net computes" in message


def test_a_whole_weight_whose_gradients_are_not_added_up_is_an_error():
    """Each rank computes the gradient of Qwen's norm for its own heads only."""
    with pytest.raises(CollectiveError, match=r"differ in the weight `.*[qk]_norm"):
        on_ranks(functools.partial(trained, qwen), strategy=ModelParallelStrategy(split_layers, tensor_parallel_size=2))


@slow
def test_a_pipeline_refuses_blocks_that_take_a_part_of_the_sequence():
    run = functools.partial(with_styles, SEQUENCE_PLAN, Net)
    with pytest.raises(MisconfigurationException, match=r"leaves the input or the output of blocks\.0 split"):
        on_ranks(run, strategy=MeshStrategy(tensor=2, pipeline=2), devices=4)


# Dropout


class Dropping(MLP):
    """On split features, and on what may be a part of the sequence."""

    def __init__(self):
        super().__init__(functools.partial(nn.Dropout, 0.3))
        self.dropout = nn.Dropout(0.3)

    def forward(self, hidden):
        return self.dropout(super().forward(hidden))


def attention_dropout(lite):
    lite.strategy.parallelize_fn = split_and_shard
    return trained(DROPPING["attention"], lite)


DROPPING = {
    "features": functools.partial(Net, Dropping),
    "sequence": functools.partial(Net, Dropping),
    "attention": functools.partial(llama, use_cache=False, attention_dropout=0.3),
}
dropping = Cases(
    {
        "features": functools.partial(with_styles, MLP_STYLES, DROPPING["features"]),
        "sequence": functools.partial(with_styles, SEQUENCE_PLAN, DROPPING["sequence"]),
        "attention": attention_dropout,
    }
)


@pytest.mark.parametrize("name", dropping)
def test_reproducible_dropout_is_that_of_one_process(name):
    expected = LightningLite(accelerator="cpu", reproducible=True).launch(functools.partial(trained, DROPPING[name]))
    for result in dropping.results(name, two_tensor_ranks, reproducible=True):
        assert_close(result, expected, 1e-5)


def test_each_part_gets_a_mask_of_its_own_also_in_a_recomputation():
    def run(lite):
        lite.strategy.tensor_plan = SEQUENCE_PLAN
        expected = trained(DROPPING["sequence"], lite)
        lite.strategy.activation_checkpointing_policy = (Dropping,)
        assert_close(trained(DROPPING["sequence"], lite), expected, 1e-6)
        model, _ = prepare(lite, DROPPING["sequence"])
        masks = []
        for layer in (model.blocks[0].between, model.blocks[0].dropout):
            layer.register_forward_hook(lambda layer, args, output: masks.append(output == 0))
        model(tokens(2)[:, :6])
        return masks

    first, second = on_ranks(run, strategy="mesh:tensor=2")
    assert [torch.equal(*masks) for masks in zip(first, second, strict=True)] == [False, False]
