"""The strict backend catches what only NCCL would show. Each of these programs runs well on plain gloo."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from lite.strategies.mesh.pipeline import links
from tests.conformance.test_strict_nccl import build, loss_of, samples
from tests.strict_nccl import NCCLFault, on_host, strict_nccl
from tests.strict_nccl.replay import Collective, Transfer, replay
from tests.support import assert_close, on_ranks


def one_window(lite):
    model, _ = lite.setup(*build())
    for window in lite.accumulate(lite.setup_dataloaders(DataLoader(TensorDataset(*samples(6)), 2)), 3):
        lite.forward_backward(window, functools.partial(loss_of, model))


def test_gloo_groups_for_a_pipelines_links_leave_a_split_incomplete(monkeypatch):
    def with_torchs_function(members, timeout, backend):
        return dist.new_subgroups_by_enumeration(members, backend=backend)[0]

    monkeypatch.setattr(links, "make_groups_of", with_torchs_function)
    with pytest.raises(NCCLFault, match=r"(?s)would hang.*a split"), strict_nccl():
        on_ranks(lambda lite: lite.setup(*build()) and None, strategy="mesh:pipeline=3", devices=3)


def test_neighbouring_stages_that_both_send_first(monkeypatch):
    def with_a_group_for_each_direction(job, stage):
        groups = [dist.new_group() for _ in range(2)]
        return [links.Link(job, group, dist.new_group(backend="gloo"), sender) for sender, group in enumerate(groups)]

    def send_at_once(link, *content, send=links.Link.send):
        send(link, *content)
        link.send_tensors()

    monkeypatch.setattr(links.Link, "after_stage", with_a_group_for_each_direction)
    monkeypatch.setattr(links.Link, "send", send_at_once)
    with pytest.raises(NCCLFault, match=r"(?s)would hang.*rank 0: broadcast_.*rank 1: broadcast_"), strict_nccl():
        on_ranks(one_window, strategy="mesh:pipeline=2")


def test_a_channel_that_meets_on_the_cpu_must_not_wait_in_slices_for_the_device():
    def run(lite):
        channel = lite.strategy.job.collectives(dist.new_group()).channel
        channel.broadcast_tensor("weights", torch.ones(1), 0)
        work = dist.broadcast(torch.ones(1), 0, channel.group, async_op=True)
        with pytest.raises(NCCLFault, match="A wait with a timeout"):
            channel.wait("weights", work)
        work.wait()

    with strict_nccl():
        on_ranks(run)


def test_a_mesh_splits_once_for_each_axis_and_never_for_a_single_rank():
    def run(lite):
        lite.strategy.job.mesh.device_mesh("cpu", "pipeline", "replicate", "shard")

    with strict_nccl() as launches:
        on_ranks(run, strategy="mesh:pipeline=2,replicate=2", devices=4)
    assert [[launch.name for launch in own] for own in launches.values()] == [["a split"] * 2] * 4


def test_the_extremes_keep_nan_though_nccl_drops_it():
    def run(lite):
        own = torch.tensor([[math.nan, 1.0, math.inf], [5.0, 2.0, -math.inf]])[lite.global_rank]
        kept = [lite.all_reduce(own, reduce_op=op) for op in ("min", "max")]
        dist.all_reduce(own, dist.ReduceOp.MAX)
        return kept, own

    with strict_nccl():
        results = on_ranks(run)
    for kept, dropped in results:
        assert_close(dropped, torch.tensor([5.0, 2.0, math.inf]))
        expected = torch.tensor([[math.nan, 1.0, -math.inf], [math.nan, 2.0, math.inf]])
        torch.testing.assert_close(torch.stack(kept), expected, equal_nan=True)


def test_tensors_that_nccl_refuses():
    def run(lite):
        for tensor, problem in (
            (links.room_for([links.Form(torch.Size([4]), torch.uint8)], "cpu"), "a CPU tensor"),
            (torch.ones(4, dtype=torch.int16), "int16"),
            (torch.ones(4)[::2], "not contiguous"),
        ):
            with pytest.raises(NCCLFault, match=problem):
                dist.broadcast(tensor, 0)

    with strict_nccl("nccl"):
        on_ranks(run)


def test_a_cpu_tensor_on_one_rank_only():
    def run(lite):
        dist.broadcast(on_host(torch.ones(1)) if lite.global_rank else torch.ones(1), 0)

    with pytest.raises(NCCLFault, match="would hang"), strict_nccl():
        on_ranks(run)


def test_sends_are_not_buffered_unless_fused_with_the_receives():
    def swap(lite, start):
        peer = 1 - lite.global_rank
        for work in start([dist.P2POp(op, torch.ones(1), peer) for op in (dist.isend, dist.irecv)]):
            work.wait()

    with strict_nccl():
        on_ranks(swap, lambda operations: dist.batch_isend_irecv(operations))
    with pytest.raises(NCCLFault, match="would hang"), strict_nccl():
        on_ranks(swap, lambda operations: [own.op(own.tensor, own.peer) for own in operations])


def test_sends_are_matched_by_order_alone():
    first, second = ([Transfer("0", 0, 1, tag, 4, "here")] for tag in (1, 2))
    replay({0: [first, second], 1: [first, second]})
    with pytest.raises(NCCLFault, match="NCCL has no tags"):
        replay({0: [first, second], 1: [second, first]})


def test_a_circle_over_three_communicators():
    a, b, c = (Collective("allreduce_", str(pair), pair, "here") for pair in ([0, 1], [1, 2], [0, 2]))
    replay({0: [a, c], 1: [a, b], 2: [b, c]})
    with pytest.raises(NCCLFault, match="would hang"):
        replay({0: [c, a], 1: [a, b], 2: [b, c]})
