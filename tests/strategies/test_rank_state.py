"""What each rank has of its own: buffers, a communication hook's state, and weights that differ on purpose."""

import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from lite import CollectiveError, MisconfigurationException
from lite.strategies import BMUFStrategy, DDPStrategy
from tests.support import ROOT, Cases, assert_close, on_ranks

COUNTS = [[3.0, 1.0], [0.0, 4.0]]
cases = Cases()


class Router(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(2, 2)
        self.register_buffer("counts", torch.zeros(2), persistent)

    def forward(self, x):
        if self.training:
            self.counts += x
        return self.linear(x * self.counts.clone())

    def loss(self, x):
        return self(x).sum()

    def read(self):
        return self.counts.tolist()


def set_up(lite, net):
    return lite.setup(net, torch.optim.SGD(net.parameters(), 0.01, momentum=0.9))


def own_counts(lite):
    return torch.tensor(COUNTS[lite.global_rank])


def step(lite, model, optimizer):
    lite.backward(model(own_counts(lite)).sum())
    optimizer.step()
    optimizer.zero_grad()


@cases.add
def summed_before_and_after_the_step(lite):
    for persistent in (True, False):
        model, optimizer = set_up(lite, Router(persistent))
        for _ in range(3):
            lite.backward(model(own_counts(lite)).sum())
            assert lite.all_reduce(model.counts, reduce_op="sum").tolist() == [3, 5]
            optimizer.step()
            assert model.read() == COUNTS[lite.global_rank]
            assert lite.all_reduce(model.counts, reduce_op="sum").tolist() == [3, 5]
            model.counts.zero_()
            optimizer.zero_grad()
        del model, optimizer


@cases.add
def counted_over_two_batches_of_a_step(lite):
    model, optimizer = set_up(lite, Router())
    for _ in range(2):
        model.counts.zero_()
        lite.backward(model(own_counts(lite)).sum())
        step(lite, model, optimizer)
        assert lite.all_reduce(model.counts, reduce_op="sum").tolist() == [6, 10]


@cases.add
def own_values_come_back_from_a_checkpoint(lite):
    folder = lite.broadcast(tempfile.mkdtemp() if lite.is_global_zero else None)
    for sharded in (False, True):
        model, optimizer = set_up(lite, Router())
        step(lite, model, optimizer)
        lite.save({"model": model, "optimizer": optimizer}, f"{folder}/{sharded}", sharded=sharded)
        step(lite, model, optimizer)
        straight = model.read(), lite.full_state_dict(model)
        del model, optimizer
        model, optimizer = set_up(lite, Router())
        lite.load(f"{folder}/{sharded}", {"model": model, "optimizer": optimizer})
        assert model.read() == COUNTS[lite.global_rank]
        step(lite, model, optimizer)
        assert_close((model.read(), lite.full_state_dict(model)), straight)
        del model, optimizer
    lite.barrier()
    shutil.rmtree(folder, ignore_errors=True)


@cases.add
def another_order_is_refused_with_the_names(lite):
    for make in (lambda: nn.Buffer(torch.ones(1)), lambda: nn.Linear(1, 1, bias=False)):
        net = nn.Linear(1, 1)
        for name in ("ab", "ba")[lite.global_rank]:
            setattr(net, name, make())
        with pytest.raises(CollectiveError, match=r"rank 0: (buffer )?a.*then.* b.*\n  rank 1: (buffer )?b.*\nOnly"):
            lite.setup(net)


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded", "fsdp", "deepspeed_stage_2", "bmuf"])
def test_buffers(strategy, name):
    cases.results(name, strategy)


following = Cases()


@following.add
def as_under_torchs_ddp(lite):
    """Through `forward` and through a method, and in an evaluation that is no collective."""
    reference = DistributedDataParallel(Router())
    expected = []
    for _ in range(3):
        reference(own_counts(lite)).sum().backward()
        expected.append(reference.module.read())
    for call in (lambda model, x: model(x).sum(), lambda model, x: model.loss(x)):
        model, optimizer = set_up(lite, Router())
        for counts in expected:
            lite.backward(call(model, own_counts(lite)))
            optimizer.step()
            assert model.read() == counts
        if lite.global_rank == 1 or model._lite_handle.sharded:
            with torch.no_grad():
                model.eval()(torch.ones(2))
        assert model.read() == [9, 3]


@following.add
def a_forward_that_trains_in_a_window_broadcasts_once(lite):
    model, optimizer = set_up(lite, Router())
    step(lite, model, optimizer)
    for _ in range(2):
        with lite.no_backward_sync(model):
            lite.backward(model(own_counts(lite)).sum())
    assert model.read() == [[9, 3], [3, 9]][lite.global_rank]


@following.add
def what_the_script_writes_outlasts_an_evaluation(lite):
    model, optimizer = set_up(lite, Router())
    step(lite, model, optimizer)
    dist.all_reduce(model.counts)
    model.eval()(torch.ones(2))
    assert model.read() == [3, 5]


@following.add
def a_buffer_that_one_rank_resizes_is_named(lite):
    model, optimizer = set_up(lite, Router())
    lite.backward(model(own_counts(lite)).sum())
    model.counts = torch.zeros(2 + lite.global_rank)
    with pytest.raises(CollectiveError, match=r"rank 0: counts \(2,\)\n  rank 1: counts \(3,\)"):
        optimizer.step()


@pytest.mark.parametrize("name", following)
@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded", "fsdp"])
def test_buffers_follow_rank_zeros_in_the_next_forward(strategy, name):
    following.results(name, strategy)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded"])
@pytest.mark.parametrize("form", ["layers", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_step_gives_rank_zeros_buffers_where_no_forward_is_seen(strategy, form):
    def run(lite):
        model, optimizer = set_up(lite, nn.Sequential(Router()))
        forward = model[0] if form == "layers" else torch.compile(model, backend="aot_eager", fullgraph=True)
        seen = []
        for call in (forward, model, forward, forward):
            lite.backward(call(own_counts(lite)).sum())
            seen.append(model[0].read())
            optimizer.step()
            optimizer.zero_grad()
        return seen, model[0].read()

    (_, first), (seen, second) = on_ranks(run, strategy=strategy)
    assert first == second == [12, 4]
    assert [seen[0], seen[1], seen[3]] == [[0, 4], [3, 5], [9, 7]]


@pytest.mark.parametrize("form", ["layers", pytest.param("compiled", marks=pytest.mark.slow)])
def test_own_buffers_stand_until_the_next_batch_where_no_forward_is_seen(form):
    def run(lite):
        model, optimizer = set_up(lite, nn.Sequential(Router()))
        forward = model[0] if form == "layers" else torch.compile(model, backend="aot_eager", fullgraph=True)
        seen = []
        for _ in lite.setup_dataloaders(torch.utils.data.DataLoader(range(4))):
            lite.backward(forward(own_counts(lite)).sum())
            optimizer.step()
            optimizer.zero_grad()
            seen.append(model[0].read())
        return [*seen, model[0].read()]

    assert on_ranks(run) == [[[3, 1], [6, 2], [6, 2]], [[0, 4], [3, 5], [6, 2]]]


def test_owners_need_the_optimizers_parameters_in_one_order():
    def run(lite):
        net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        lite.setup(net, torch.optim.SGD(list(net.parameters())[:: 1 - 2 * lite.global_rank], 0.1))

    with pytest.raises(CollectiveError, match=r"rank 1: 1\.weight \(1, 1\), then 0\.weight"):
        on_ranks(run, strategy="ddp_sharded")


def power_sgd(**options):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5, **options)
    return DDPStrategy(ddp_comm_hook=powerSGD_hook.powerSGD_hook, ddp_comm_state=state)


def remembering(state, bucket):
    state[bucket.index()] = bucket.buffer().clone()
    return default_hooks.allreduce_hook(None, bucket)


@pytest.mark.parametrize("name", ["power_sgd", "custom"])
def test_a_state_by_bucket_is_refused_where_the_buckets_change_after_a_resume(name):
    hook, state = (
        (remembering, {}) if name == "custom" else (powerSGD_hook.powerSGD_hook, powerSGD_hook.PowerSGDState(None))
    )
    strategy = DDPStrategy(ddp_comm_hook=hook, ddp_comm_state=state, static_graph=True)
    with pytest.raises(MisconfigurationException, match="static_graph"):
        on_ranks(lambda lite: step(lite, *set_up(lite, Router())), strategy=strategy)


def post_local_sgd():
    state = post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)
    return DDPStrategy(ddp_comm_hook=post_localSGD_hook.post_localSGD_hook, ddp_comm_state=state)


STATEFUL = {
    "power_sgd": power_sgd,
    "power_sgd_without_a_warm_start": lambda: power_sgd(warm_start=False),
    "post_local_sgd": post_local_sgd,
    "ignored_parameter": DDPStrategy,
    "bmuf": lambda: BMUFStrategy(block_steps=3),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_resume_is_exact(name, tmp_path):
    def run(lite, first_step):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))
        net._ddp_params_and_buffers_to_ignore = ["0.weight"] if name == "ignored_parameter" else []
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        if name == "post_local_sgd":
            optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period=4, warmup_steps=2))
        model, optimizer = lite.setup(net, optimizer)
        state = {"model": model, "optimizer": optimizer}
        if first_step:
            lite.load(tmp_path / "saved", state)
        for index in range(first_step, 9):
            if index == 5 and not first_step:
                lite.save(state, tmp_path / "saved")
            x = torch.randn(4, 6, generator=torch.Generator().manual_seed(2 * index + lite.global_rank))
            lite.backward(F.mse_loss(model(x), x))
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    straight = on_ranks(run, 0, strategy=STATEFUL[name]())
    assert_close(on_ranks(run, 5, strategy=STATEFUL[name]()), straight)
    assert torch.load(tmp_path / "saved", weights_only=True)["model"]


def test_a_checkpoint_that_has_only_rank_zeros_buffers_goes_on():
    def run(lite):
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        model, optimizer = set_up(lite, net)
        lite.load(ROOT / "tests/checkpoint/fixtures/ddp-inside-a-window.ckpt", {"model": model, "optimizer": optimizer})
        optimizer.step()
        return net[0].weight[1].tolist(), net[1].running_mean.tolist()

    assert_close(on_ranks(run), [([-0.5807745, -0.5217358], [-0.0394445, 0.0227216])] * 2, 1e-6)


def test_a_backward_through_a_model_whose_wrapper_is_dropped_is_averaged():
    def run(lite):
        net = nn.Linear(1, 1, bias=False)
        lite.setup(net)(torch.tensor([float(lite.global_rank)])).sum().backward()
        return net.weight.grad.item()

    assert on_ranks(run) == [0.5, 0.5]
