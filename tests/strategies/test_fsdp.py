"""FSDP2, beyond the conformance suite."""

import copy
import gc
import multiprocessing
import os
import pickle
import socket
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffload, FSDPModule, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy

from lite import LightningLite, MisconfigurationException
from lite.nested import map_leaves
from lite.strategies import FSDPStrategy
from lite.strategies.mesh.wrapping import repeated_blocks
from tests.conformance.plain import Plain
from tests.conformance.scenarios import SCENARIOS, Block, Net, adamw, loader, prepare, train
from tests.strategies import sharding_cases as cases
from tests.support import ROOT, Cases, assert_close, forked, on_ranks, run_python


def fsdp(function, *args, devices=2, **options):
    return on_ranks(function, *args, strategy=FSDPStrategy(**options), devices=devices)


def clipping_with_torchs_function(lite):
    model, optimizer = prepare(lite)
    return train(lite, model, optimizer, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.3), epochs=1)


def state_dicts_load_back(lite):
    """Asking a fresh optimizer for its state must not take a step, as torch's `get_state_dict` does."""
    model, optimizer = prepare(lite, adamw)
    assert optimizer.state_dict()["state"] == {}
    train(lite, model, optimizer, epochs=1)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(lite, model, optimizer, epochs=1)
    model(torch.ones(1, 5))
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return train(lite, model, optimizer, epochs=1)


def a_head_tied_to_a_block(lite):
    def model():
        net = nn.Sequential(nn.Linear(5, 7), Block(7), nn.LayerNorm(7), Block(7), nn.Linear(7, 2))
        net[2].bias = net[1].linear.bias
        return net

    return train(lite, *prepare(lite, model=model), epochs=1)


OWN = clipping_with_torchs_function, state_dicts_load_back, a_head_tied_to_a_block
SCRIPTS = Cases(cases.CASES | {script.__name__: script for script in OWN})


def clipped_windows(lite):
    return SCENARIOS["windows_with_a_filler_and_clipping"](lite), cases.odd_parameters_with_clipping(lite)


def units(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, FSDPModule)]


@pytest.fixture(scope="module")
def expected():
    """Before the fork, so that the ranks need not each import the compiler."""
    return {name: script(Plain()) for name, script in SCRIPTS.functions.items()}


@pytest.mark.parametrize("name", SCRIPTS)
def test_three_processes_match_one(name, expected):
    assert_close(SCRIPTS.results(name, "fsdp", 3), [expected[name]] * 3, 1e-5)


def test_a_rank_holds_only_its_rows_and_never_passes_them_off_as_the_whole(tmp_path):
    def run(lite):
        model, optimizer = prepare(lite, adamw)
        train(lite, model, optimizer, epochs=1)
        with torch.no_grad():
            model(torch.ones(1, 5))
        assert units(model) == ["blocks.0", "blocks.1"]
        for attempt in (copy.deepcopy, pickle.dumps):
            with pytest.raises(MisconfigurationException, match="full_state_dict"):
                attempt(model)
        for state in (model.state_dict(), optimizer.state_dict()):
            with pytest.raises(MisconfigurationException, match="only this rank's shard"):
                lite.save(state, tmp_path / "c")
        weight = model.stem.weight
        return [len(shard.to_local()) for shard in (weight, optimizer.state[weight]["exp_avg"])]

    assert fsdp(run) == [[4, 4], [3, 3]]


def test_the_default_units_are_the_outermost_repeated_blocks():
    def names(model):
        return [name for name, layer in model.named_modules() if layer in repeated_blocks(model)]

    def stage():
        return nn.Sequential(Block(2), Block(2))

    parts = {"words": nn.Embedding(2, 2), "places": nn.Embedding(2, 2), "body": nn.ModuleList([Net(), Net()])}
    assert names(nn.ModuleDict(parts)) == ["body.0", "body.1"]
    assert names(nn.Sequential(stage(), nn.ReLU(), nn.ReLU(), stage())) == ["0.0", "0.1", "3.0", "3.1"]
    assert names(nn.ModuleList([nn.ModuleList([Block(2)]), nn.ModuleList([Block(2)])])) == ["0.0", "1.0"]
    assert names(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.LayerNorm(2))) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"auto_wrap_policy": {Net, Block, nn.Linear}, "cpu_offload": CPUOffload(True)},
            ["stem", "blocks.0.linear", "blocks.1.linear", "head"],
        ),
        (
            {"auto_wrap_policy": partial(size_based_auto_wrap_policy, min_num_params=50)},
            ["blocks.0.linear", "blocks.1.linear"],
        ),
        ({"auto_wrap_policy": set(), "sync_every_backward": True}, []),
        (
            {
                "auto_wrap_policy": ModuleWrapPolicy({Block}),
                "activation_checkpointing_policy": {Block},
                "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP,
            },
            ["blocks.0", "blocks.1"],
        ),
    ],
)
def test_options_do_not_change_the_answer(options, expected):
    def run(lite):
        return clipped_windows(lite), units(prepare(lite)[0])

    for result, found in fsdp(run, **options):
        assert_close(result, clipped_windows(Plain()), 1e-5)
        assert found == expected


def test_activation_checkpointing_recomputes_with_the_same_dropout():
    def run(lite):
        def model():
            net = Net()
            for block in net.blocks:
                block.linear = nn.Sequential(block.linear, nn.Dropout(0.3))
            net.blocks[0].linear[0].register_forward_hook(lambda *_: calls.append(1))
            return net

        calls = []
        return train(lite, *prepare(lite, model=model), epochs=1), len(calls)

    def both(lite):
        without = run(lite)
        lite.strategy.activation_checkpointing_policy = (Block,)
        return without, run(lite)

    (weights, calls), (recomputed, more_calls) = fsdp(both)[0]
    assert_close(recomputed, weights)
    assert (calls, more_calls) == (4, 8)


@pytest.mark.parametrize("every_backward", [None, False])
def test_a_window_holds_only_shards_of_the_gradients_unless_told_otherwise(every_backward):
    def run(lite):
        model, _ = prepare(lite)
        exchanged = []
        for x, y in next(iter(lite.accumulate(loader(lite), steps=3))):
            lite.backward(F.mse_loss(model(x), y))
            exchanged.append(not hasattr(model.stem.weight.grad, "lite_placeholder"))
        return exchanged

    early = every_backward is None
    assert fsdp(run, sync_every_backward=every_backward) == [[early, early, True]] * 2


def test_hybrid_sharding_splits_within_a_node_and_replicates_across_nodes(tmp_path):
    def run(lite):
        weights = clipped_windows(lite)
        model, optimizer = prepare(lite, adamw)
        trained = train(lite, model, optimizer, epochs=1)
        lite.save({"model": model, "optimizer": optimizer}, tmp_path / "c", sharded=True)
        return weights, trained, lite.all_concat([model.stem.weight.to_local().detach()])

    def node(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK=str(rank))
        return forked(FSDPStrategy(sharding_strategy="HYBRID_SHARD"), 2, num_nodes=2).launch(run)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    other = multiprocessing.get_context("fork").Process(target=node, args=(1,))
    other.start()
    try:
        weights, trained, shards = node(0)
        other.join(60)
        assert other.exitcode == 0
    finally:
        other.kill()
    for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK"):
        del os.environ[name]
    assert_close(weights, clipped_windows(Plain()), 1e-5)
    assert_close(shards, [*trained["stem.weight"].split(4)] * 2)
    assert_close(LightningLite(accelerator="cpu").load(tmp_path / "c")["model"], trained)


def test_training_goes_on_during_a_background_save(tmp_path):
    """torch's `async_save` hangs on the training group."""

    def run(lite):
        model, optimizer = prepare(lite, adamw)
        state = {"model": model, "optimizer": optimizer}
        train(lite, model, optimizer, epochs=1)
        lite.save(state, tmp_path / "c", sharded=True, blocking=False)
        straight = train(lite, model, optimizer, epochs=1)
        lite.load(tmp_path / "c", state)
        return straight, train(lite, model, optimizer, epochs=1)

    for straight, resumed in fsdp(run, device_mesh=(2, 1)):
        assert_close(resumed, straight)


def test_refusals_name_the_reason_and_the_fix():
    class Reaching(Net):
        def forward(self, x):
            return x @ self.blocks[0].linear.weight

    def run(lite):
        with pytest.raises(MisconfigurationException, match=r"NormalizedByAll.*all gradients.*'ddp'"):
            prepare(lite, lambda model: cases.NormalizedByAll([model.stem.weight, model.head.weight]))
        with pytest.raises(MisconfigurationException, match=r"sparse.*'ddp'"):
            lite.setup(nn.Embedding(3, 2, sparse=True))
        with pytest.raises(MisconfigurationException, match=r"meta.*move_to_device"):
            lite.setup(nn.Linear(2, 2, device="meta"), move_to_device=False)
        net, tied = Net(), nn.Linear(5, 7)
        tied.weight = net.stem.weight
        model = lite.setup(net)
        for second in (tied, net.head):
            with pytest.raises(MisconfigurationException, match=r"a second time.*'ddp'"):
                lite.setup(second)
        with pytest.raises(MisconfigurationException, match=r"original model was called directly"):
            lite.setup(nn.Linear(5, 2)).module(torch.ones(1, 5))
        model.blocks[1](torch.ones(1, 7))
        with pytest.raises(MisconfigurationException, match=r"weight_decay.*'ddp'"):
            lite.backward(model(torch.ones(1, 5)).square().sum() + model.blocks[0].linear.weight.square().sum())
        with pytest.raises(MisconfigurationException, match=r"outside that block.*auto_wrap_policy"):
            lite.setup(Reaching())(torch.ones(1, 7))

    fsdp(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_wrap_policy": {Block(2)}}, "set of module classes"),
        ({"activation_checkpointing_policy": {nn.ModuleList}}, "has no forward"),
        ({"sharding_strategy": "HYBRID"}, "Did you mean|Choose one of"),
        ({"sharding_strategy": "NO_SHARD"}, "'ddp'"),
        ({"device_mesh": (2, 2)}, "product is the job's 2 processes"),
        ({"state_dict_type": "local"}, "Choose one of: full, sharded"),
        ({"mixed_precision": None}, "precision="),
    ],
)
def test_bad_arguments_are_refused_before_the_launch(options, message):
    with pytest.raises(MisconfigurationException, match=message):
        LightningLite(accelerator="cpu", strategy=FSDPStrategy(**options), devices=2)


def test_spawned_ranks():
    script, strategy = SCENARIOS["adamw_with_groups"], FSDPStrategy(auto_wrap_policy={Block}, start_method="spawn")
    assert_close(LightningLite(accelerator="cpu", strategy=strategy, devices=2).launch(script), script(Plain()), 1e-5)


def check_one_process(accelerator):
    for offload in (False, True):
        strategy = FSDPStrategy(cpu_offload=offload, activation_checkpointing_policy={Block})
        result = LightningLite(accelerator=accelerator, strategy=strategy, devices=1).launch(clipped_windows)
        assert_close(map_leaves(torch.Tensor.cpu, result), clipped_windows(Plain()), 1e-5)


def test_one_process():
    check_one_process("cpu")


@pytest.mark.gpu
def test_one_gpu():
    """In a process of its own, since this one could not fork after it has used CUDA."""
    run_python("-c", f"from {__name__} import check_one_process; check_one_process('cuda')", cwd=ROOT)


def test_forking_after_jobs_in_this_process():
    gc.disable()
    try:
        for _ in range(2):  # torch's caches keep the first job's mesh, and the second one's is garbage
            lite = LightningLite(accelerator="cpu", strategy="fsdp", devices=1)
            lite.launch(SCENARIOS["sgd_with_momentum"])
        del lite
        fsdp(lambda lite: gc.collect())
    finally:
        gc.enable()
