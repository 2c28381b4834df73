"""What holds over the process group, which the other tests use, holds through shared memory too."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lite import CollectiveError, MisconfigurationException
from lite.collectives import shared_memory
from lite.collectives.shared_memory import SharedMemory
from lite.collectives.watchdog import CLOCK_SCALE
from lite.strategies.common import transport
from lite.strategies.sharded import partition
from tests.conformance.plain import Plain
from tests.conformance.scenarios import SCENARIOS, Net, adamw, prepare, train
from tests.strategies.test_sharding import Alternatives
from tests.support import Cases, assert_close, on_ranks, through_shared_memory

STRATEGIES = ["ddp", "ddp_sharded", "fsdp"]
QUICK = ("adamw_with_groups", "accumulation", "clipping_by_norm", "gan", "windows_with_a_filler_and_clipping")
quick = Cases({name: SCENARIOS[name] for name in QUICK})
slow = Cases({name: scenario for name, scenario in SCENARIOS.items() if name not in (*QUICK, "lbfgs")})


@pytest.fixture
def in_shared_memory():
    with through_shared_memory():
        yield


@pytest.fixture(params=["group", "memory"])
def either_way(request, monkeypatch):
    monkeypatch.setenv(CLOCK_SCALE, "0.1")
    with through_shared_memory(request.param == "memory"):
        yield


@functools.cache
def reference(name):
    return SCENARIOS[name](Plain())


@pytest.mark.parametrize("name", [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_shared_memory_trains_as_one_process_does(strategy, name, in_shared_memory):
    cases = quick if name in quick else slow
    for result in cases.results(name, strategy):
        assert_close(result, reference(name), 1e-5)


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp"])
def test_both_ways_give_the_same_bits_on_two_ranks(strategy, in_shared_memory, monkeypatch):
    """The slots and buckets are so small that every exchange takes several rounds, as a real model's does."""
    monkeypatch.setattr(shared_memory, "_SLOT_BYTES", 128)
    monkeypatch.setattr(partition, "_BUCKET_BYTES", 100)

    def weights(lite, dtype):
        model, optimizer = prepare(lite, adamw, lambda: Net().to(dtype))
        inputs = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(lite.global_rank)).to(dtype)
        for x in inputs:
            lite.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return lite.full_state_dict(model)

    def run(lite):
        dtypes = [torch.float32, torch.bfloat16, torch.float64]
        with mock.patch.object(SharedMemory, "gather_", autospec=True, side_effect=SharedMemory.gather_) as gather:
            through_memory = [weights(lite, dtype) for dtype in dtypes]
            assert gather.called
            gather.reset_mock()
            transport._memories[lite._lite_job.channel] = None
            assert_close([weights(lite, dtype) for dtype in dtypes], through_memory)
            assert not gather.called

    on_ranks(run, strategy=strategy)


@pytest.mark.parametrize(("settings", "shares"), [("11", True), ("00", False), ("10", False)])
def test_any_rank_can_turn_shared_memory_off(settings, shares):
    def run(lite):
        os.environ[transport.SWITCH] = settings[lite.global_rank]
        return transport.shared_memory_of(lite._lite_job) is not None

    assert on_ranks(run) == [shares] * 2


def test_another_value_of_the_switch_is_refused(monkeypatch):
    monkeypatch.setenv(transport.SWITCH, "off")
    with pytest.raises(MisconfigurationException, match="LITE_SHARED_MEMORY"):
        on_ranks(prepare)


@pytest.mark.parametrize(("first_swap", "width"), [(0, 4), (3, 4), pytest.param(3, 9, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_models_are_not_mixed_up(strategy, first_swap, width, either_way):
    """After a few steps a rank knows what to expect, and only the one that departs from it asks the others."""

    def run(lite):
        pairs = [prepare(lite, model=lambda: nn.Linear(4, 4)), prepare(lite, model=lambda: nn.Linear(4, width))]
        for step in range(first_swap + 1):
            swaps = step == first_swap and lite.global_rank == 1
            for model, _ in pairs[::-1] if swaps else pairs:
                lite.backward(model(torch.ones(4)).sum())
            for _, optimizer in pairs:
                optimizer.step()

    with pytest.raises(CollectiveError, match=r"(?s)different calls.*rank 1: .*model 2"):
        on_ranks(run, strategy=strategy)


class TwoOrders(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x, swaps):
        first, second = reversed(self.layers) if swaps else self.layers
        return second(first(x).tanh()).square().sum()


def train_in_orders(lite, swaps):
    model, optimizer = prepare(lite, model=TwoOrders)
    for swapped in swaps:
        lite.backward(model(torch.arange(4.0), swapped))
        optimizer.step()
        optimizer.zero_grad()
    return lite.full_state_dict(model)


@pytest.mark.parametrize("first_swap", [0, 3])
@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp"])
def test_blocks_are_not_mixed_up(strategy, first_swap, either_way, monkeypatch):
    monkeypatch.setattr(partition, "_BUCKET_BYTES", 1)  # as for large blocks

    def run(lite):
        train_in_orders(lite, [False] * first_swap + [lite.global_rank == 1])

    with pytest.raises(CollectiveError, match=r"(?s)different calls.*rank 1: .*layers\."):
        on_ranks(run, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_order_may_change_on_all_ranks_alike(strategy, monkeypatch):
    monkeypatch.setattr(partition, "_BUCKET_BYTES", 1)
    run = functools.partial(train_in_orders, swaps=[False, False, False, True, False, True, True])
    assert_close(on_ranks(run, strategy=strategy), [run(Plain())] * 2, 1e-5)


def test_a_rank_that_asks_is_noticed_in_the_group_that_carries_the_tensors(monkeypatch):
    monkeypatch.setenv(CLOCK_SCALE, "0.1")

    def run(lite):
        group = torch.distributed.new_group()
        channel = lite._lite_job.collectives(group).channel
        channel.meet("first")
        channel.meet("second") if lite.global_rank else torch.distributed.all_reduce(torch.ones(1), group=group)

    with pytest.raises(CollectiveError, match=r"(?s)different calls.*rank 0: all_reduce.*rank 1: second"):
        on_ranks(run)


def test_gradients_that_arrive_in_another_order_on_each_rank_go_to_the_right_parameters(either_way):
    def loss(model, rank):
        x = torch.arange(4.0) + rank
        return model(model(x, rank), 1 - rank).square().sum()

    def run(lite):
        model, optimizer = prepare(lite, model=Alternatives)
        lite.backward(loss(model, lite.global_rank))
        optimizer.step()
        return lite.full_state_dict(model)

    model, optimizer = prepare(Plain(), model=Alternatives)
    ((loss(model, 0) + loss(model, 1)) / 2).backward()
    optimizer.step()
    assert_close(on_ranks(run, strategy="ddp_sharded"), [model.state_dict()] * 2, 1e-6)


def test_different_parameters_in_a_plain_backward_are_named():
    def run(lite):
        model, _ = prepare(lite, model=Alternatives)
        model(torch.ones(4), lite.global_rank).sum().backward()

    with pytest.raises(CollectiveError, match=r"(?s)layers\.0\.weight.*layers\.1\.weight.*same parameters"):
        on_ranks(run, strategy="ddp_sharded")


@pytest.mark.parametrize("with_gradients", [False, True])
def test_different_units_are_an_error(with_gradients):
    def run(lite):
        model = lite.setup(Alternatives())
        with torch.set_grad_enabled(with_gradients):
            output = model(torch.ones(4), lite.global_rank)
        lite.backward(output.sum())

    with pytest.raises(CollectiveError, match=r"(?s)layers\.0.*layers\.1"):
        on_ranks(run, strategy="fsdp")


@pytest.mark.parametrize("skipped", [0, 2])
def test_a_sharded_step_that_one_rank_skips_is_named(skipped, either_way):
    """After the last step that rank does not come to another exchange, but to the end of the job."""

    def run(lite):
        model, optimizer = prepare(lite)
        for step in range(3):
            lite.backward(model(torch.ones(5)).sum())
            if lite.is_global_zero or step != skipped:
                optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(CollectiveError, match="probably skipped"):
        on_ranks(run, strategy="ddp_sharded")


def test_sparse_gradients_of_a_plain_parameter_are_refused():
    def run(lite):
        model, _ = prepare(lite, model=lambda: nn.Linear(4, 4, bias=False))
        lite.backward(F.embedding(torch.tensor([1]), model.weight, sparse=True).sum())

    with pytest.raises(MisconfigurationException, match=r"sparse gradients\. Use `strategy='ddp'`"):
        on_ranks(run, strategy="ddp_sharded")


def test_only_the_shard_groups_within_one_machine_share_memory(in_shared_memory):
    """Ranks 0 and 1 say that they are on one machine, and ranks 2 and 3 on two others."""

    def run(lite):
        cluster = lite._lite_job.cluster
        elsewhere = {"num_nodes": 3, "local_size": 2, "node_rank": max(0, lite.global_rank - 1)}
        with mock.patch.dict(vars(cluster), elsewhere):
            model, optimizer = prepare(lite)
        weights = train(lite, model, optimizer, samples=24)
        job = lite._lite_job
        memory = transport._memories[job.collectives(job.mesh.group("shard")).channel]
        return weights, memory is not None

    weights, shares = zip(*on_ranks(run, strategy="mesh:replicate=2,shard=2", devices=4), strict=True)
    assert shares == (True, True, False, False)
    assert_close(weights, [reference("sgd_with_momentum")] * 4, 1e-5)
