"""An error, never a hang."""

import inspect
import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lite import CollectiveError
from lite.collectives import peers, wait_tracker
from lite.collectives.status import Progress, Status, caused_by_ended_peer, deadlocked, explain_skipped_step
from lite.collectives.watchdog import CLOCK_SCALE
from lite.runtime.mesh import Axis, replicate_axis
from lite.strategies import DDPStrategy
from tests.support import forked, on_ranks

#: With the fixture's clocks, this is three times as long as it takes to find a deadlock.
A_LONG_WHILE = 1.2
SKIPPED = "probably skipped an `optimizer.step()`"


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setenv(CLOCK_SCALE, "0.1")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if text in line)}"


def past_its_first_steps(lite):
    """A model whose next backward waits in its engine. In the first two, the ranks also meet to set it up."""
    model = lite.setup(nn.Linear(1, 1))
    for _ in range(2):
        lite.backward(model(torch.ones(1)).sum())
    return model


def failure_of(function, *args, within=10, **options):
    began = time.monotonic()
    with pytest.raises(CollectiveError) as caught:
        forked(**options).launch(function, *args)
    assert time.monotonic() - began < within
    return str(caught.value)


def test_ranks_in_different_calls(tmp_path):
    def run(lite):
        with pytest.raises(CollectiveError, match=r"rank 1: barrier\('1'\)") as caught:
            lite.barrier(str(lite.global_rank))
        assert not caused_by_ended_peer(caught.value)
        if lite.is_global_zero:
            lite.save({"a": 1}, tmp_path / "c")
        lite.barrier()

    message = failure_of(run)
    assert f"rank 0: save at {line_of(run, 'lite.save')}" in message
    assert f"rank 1: barrier at {line_of(run, 'lite.barrier()')}" in message
    assert SKIPPED not in message
    assert not list(tmp_path.iterdir())


def test_a_rank_that_finishes_while_others_meet():
    def run(lite):
        if lite.global_rank != 1:
            try:
                lite.all_reduce(1)
            except CollectiveError as error:
                assert caused_by_ended_peer(pickle.loads(pickle.dumps(error)))
                raise

    message = failure_of(run, devices=3)
    assert "rank 1: finished" in message and f"rank 2: all_reduce at {line_of(run, 'all_reduce')}" in message


@pytest.mark.parametrize("shares_memory", ["0", "1"])
def test_a_rank_that_finishes_while_another_is_in_backward(shares_memory, monkeypatch):
    monkeypatch.setenv("LITE_SHARED_MEMORY", shares_memory)

    def run(lite):
        model = past_its_first_steps(lite)
        if lite.is_global_zero:
            lite.backward(model(torch.ones(1)).sum())

    message = failure_of(run)
    assert "rank 1: finished" in message and f"rank 0: backward at {line_of(run, 'lite.backward')}" in message


def test_a_slow_rank_is_reported_but_no_error(monkeypatch, capfd):
    monkeypatch.setenv(CLOCK_SCALE, "0.02")

    def run(lite):
        lite.barrier()
        time.sleep(2.5 * lite.global_rank)
        dist.all_reduce(torch.ones(1))
        return "done"

    assert on_ranks(run) == ["done"] * 2
    report = capfd.readouterr().err
    assert report.count("rank 0 has waited") == 1
    assert f"rank 0: all_reduce at {line_of(run, 'all_reduce')}, waiting" in report
    assert f"rank 1: running at {line_of(run, 'sleep')}" in report


def shorten_timeout(lite, seconds):
    """From here on. A job with so short a `timeout` might not even start on a busy machine."""
    lite.barrier()
    lite._lite_job.channel.watchdog.timeout = seconds


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", None])
def test_the_timeout_ends_the_job_with_the_report(strategy):
    def run(lite):
        model = past_its_first_steps(lite)
        loss = model(torch.ones(1)).sum()
        if strategy:
            shorten_timeout(lite, 1)
        time.sleep(600 * lite.global_rank)
        lite.backward(loss) if strategy else lite.barrier()

    message = failure_of(run, within=30, strategy=strategy or "ddp", timeout=120 if strategy else 3)
    assert "which is the `timeout`" in message and f"rank 1: running at {line_of(run, 'sleep')}" in message
    assert f"rank 0: {'backward' if strategy else 'barrier'} at {line_of(run, 'lite.backward')}" in message
    assert SKIPPED not in message


def test_neither_collectives_that_ended_out_of_order_nor_a_finished_rank_time_out():
    def run(lite):
        works = [dist.all_reduce(torch.ones(size), async_op=True) for size in (20_000_000, 1)]
        for work in works:
            work.wait()
        shorten_timeout(lite, 1)
        time.sleep(1.5)
        time.sleep(1.5 if lite.is_global_zero else 0)
        return "worked on"

    assert forked().launch(run) == "worked on"


def test_a_slow_background_write_beside_a_slow_rank_is_no_deadlock(tmp_path):
    def run(lite):
        if lite.global_rank == 1:
            os.fsync = lambda descriptor: time.sleep(A_LONG_WHILE)
        lite.save({"model": lite.setup(nn.Linear(4, 4))}, tmp_path / "c", sharded=True, blocking=False)
        time.sleep(A_LONG_WHILE if lite.is_global_zero else 0)
        lite.barrier()

    forked("fsdp").launch(run)
    assert (tmp_path / "c" / "index.pt").exists()


def test_waits_in_subgroups_are_a_deadlock_only_if_they_form_a_circle(tmp_path):
    def run(lite):
        rank = lite.global_rank
        pairs = [dist.new_group(sorted([first, (first + 1) % 3])) for first in range(3)]
        for reduce in (dist.all_reduce, lambda data, group: lite.all_reduce(data, group)):
            if rank != 2:
                time.sleep(A_LONG_WHILE * rank)
                reduce(torch.ones(1), group=pairs[0])
            lite.barrier()
        # A chain: rank 0 waits for rank 1, which waits for rank 2, which is late.
        time.sleep(A_LONG_WHILE if rank == 2 else 0)
        if rank != 0:
            dist.all_reduce(torch.ones(1), group=pairs[1])
        if rank != 2:
            dist.all_reduce(torch.ones(1), group=pairs[0])
        lite.barrier()
        (tmp_path / "healthy so far").touch()
        dist.all_reduce(torch.ones(1), group=pairs[rank])

    message = failure_of(run, within=30, devices=3)
    assert (tmp_path / "healthy so far").exists()
    assert "wait for each other" in message
    assert message.count(f"all_reduce at {line_of(run, 'pairs[rank]')}, waiting") == 3


def leave_groups_in_the_recorder():
    """As an earlier job in this process does. A forked rank inherits them, and its own groups get the same names."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(6):
        dist.all_reduce(torch.ones(1), group=dist.new_group())
    dist.destroy_process_group()


def test_a_slow_rank_on_each_axis_of_the_mesh_is_no_deadlock(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
    leave_groups_in_the_recorder()

    class Square(DDPStrategy):
        def axes(self, cluster):
            return replicate_axis(2), Axis("tensor", 2, splits_data=False, splits_weights=False)

    def run(lite):
        mesh = lite.strategy.job.mesh
        groups = {name: mesh.group(name) for name in ("replicate", "tensor")}
        total = torch.ones(1)
        # The slow rank holds up its neighbour on one axis, who holds up the next on the other, while one goes ahead.
        for slow_rank, order in ((1, ["tensor", "replicate"]), (2, ["replicate", "tensor"]), (3, ["tensor"])):
            time.sleep(A_LONG_WHILE if lite.global_rank == slow_rank else 0)
            for name in order:
                dist.all_reduce(total, group=groups[name])
            lite.barrier()
        return total.item()

    assert forked(Square(), 4).launch(run) == 2**5


def test_a_rank_that_moves_on_while_its_recorder_is_read_is_no_deadlock(monkeypatch):
    """Rank 0's old entries say that it holds up rank 1. Its new wait, in the barrier, is for rank 1."""
    read = wait_tracker.recent_collectives

    def run(lite):
        rank = lite.global_rank
        first, second = dist.new_group([0, 2]), dist.new_group([0, 1])
        lite.barrier()
        began = time.monotonic()

        def read_slowly():
            records = read()
            if A_LONG_WHILE / 2 < time.monotonic() - began < A_LONG_WHILE:
                time.sleep(A_LONG_WHILE * (0.75 + rank))
            return records

        monkeypatch.setattr(wait_tracker, "recent_collectives", read_slowly)
        total = torch.ones(1)
        time.sleep(A_LONG_WHILE if rank == 2 else 0)
        if rank != 1:
            dist.all_reduce(total, group=first)
        if rank != 2:
            dist.all_reduce(total, group=second)
        time.sleep(A_LONG_WHILE if rank == 1 else 0)
        lite.barrier()
        return total.item()

    assert forked(devices=3).launch(run) == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rank_that_is_stuck_in_a_loader_is_reported_at_the_users_line(workers):
    def run(lite):
        def collate(samples):
            time.sleep(600 if lite.global_rank == 1 and samples[0] > 3 else 0)
            return torch.ones(1)

        batches = lite.setup_dataloaders(DataLoader(range(8), num_workers=workers, collate_fn=collate))
        for _ in batches:
            shorten_timeout(lite, 1)

    message = failure_of(run, within=30)
    (line,) = [line for line in message.splitlines() if line.startswith("  rank 1:")]
    assert line.endswith(line_of(run, "for _ in batches" if workers else "time.sleep")), message


def test_only_a_circle_of_waits_is_a_deadlock():
    statuses = {
        0: Status(begun={"pair": 1, "all": 0}, waits_on=["pair"]),
        1: Status(begun={"pair": 0, "all": 1}, waits_on=["all"]),
        2: Status(begun={"all": 1}, waits_on=["all"]),
    }
    assert deadlocked(statuses) == [0, 1, 2]
    for running in (0, 1):
        assert not deadlocked({rank: status for rank, status in statuses.items() if rank != running})
    assert not deadlocked(statuses | {1: Status(begun={"pair": 1, "all": 1}, waits_on=["all"])})


def set_steps(lite, steps):
    lite._lite_job.channel.watchdog.tracker.steps = steps


def test_ranks_in_different_calls_are_told_of_a_skipped_step():
    def run(lite):
        channel = lite._lite_job.channel
        set_steps(lite, 5 - lite.global_rank)
        with pytest.raises(CollectiveError, match=r"(?s)rank 0: 5 optimizer step.*rank 1: 4 .*skipped.*all_reduce"):
            lite.barrier(str(lite.global_rank))
        set_steps(lite, 5)
        with pytest.raises(CollectiveError, match=r"(?s)rank 0: 5 .*inside step 6\n  rank 1: 5 .*skipped"):
            channel.meet("optimizer.step" if lite.is_global_zero else "barrier")
        channel.watchdog.serves = True  # ranks with loops of their own may take any number of steps
        set_steps(lite, lite.global_rank)
        with pytest.raises(CollectiveError) as caught:
            lite.barrier(str(lite.global_rank))
        assert SKIPPED not in str(caught.value)

    on_ranks(run)


def test_a_timeout_is_told_of_a_skipped_step():
    def run(lite):
        set_steps(lite, 3 - lite.global_rank)
        shorten_timeout(lite, 1)
        time.sleep(600 * lite.global_rank)
        lite.barrier()

    message = failure_of(run)
    assert "which is the `timeout`" in message and "rank 1: 2 optimizer step(s)" in message and SKIPPED in message


def test_a_rank_that_is_merely_late_for_a_step_has_not_skipped_it():
    assert not explain_skipped_step({0: Progress(3, "optimizer.step"), 1: Progress(3, None)})
    assert not explain_skipped_step({0: Progress(3, "barrier"), 1: Progress(3, "backward")})
    assert SKIPPED in explain_skipped_step({0: Progress(3, "the replica check"), 1: Progress(3, "backward")})


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_wait_inside_a_step_that_another_rank_skipped_ends(strategy):
    def run(lite):
        model = lite.setup(nn.Linear(1, 1))
        for _ in range(2):  # from now on a backward does not meet the other rank first
            lite.backward(model(torch.ones(1)).sum())
        if lite.is_global_zero:
            lite._lite_job.channel.meet("optimizer.step")
        lite.backward(model(torch.ones(1)).sum())

    message = failure_of(run, strategy=strategy)
    assert "wait for each other" in message and "inside step 1" in message and SKIPPED in message


@pytest.fixture
def one_leader(monkeypatch):
    """Three ranks behave as those of a large job, of which only one reads all statuses."""
    monkeypatch.setattr(peers, "SMALL_JOB", 1)


def test_the_leader_of_a_large_job_is_replaced_and_finds_a_deadlock(one_leader):
    def run(lite):
        rank = lite.global_rank
        pair = dist.new_group([1, 2])
        time.sleep(A_LONG_WHILE if rank else 0)  # rank 0 waits, and so becomes the leader
        lite.barrier()
        time.sleep(600 if rank == 0 else 0)
        dist.barrier(pair) if rank == 1 else lite.barrier("alone")

    message = failure_of(run, within=30, devices=3)
    assert "wait for each other" in message and f"rank 0: running at {line_of(run, '600')}" in message


def test_any_rank_of_a_large_job_explains_its_timeout(one_leader):
    def run(lite):
        shorten_timeout(lite, 2 if lite.global_rank == 1 else 600)
        time.sleep([0, 0.5, 600][lite.global_rank])
        lite.barrier()

    message = failure_of(run, within=30, devices=3)
    assert "Rank 1 has waited" in message and f"rank 2: running at {line_of(run, 'sleep')}" in message


def test_finished_ranks_of_a_large_job_wait_for_a_slow_one(one_leader):
    def run(lite):
        shorten_timeout(lite, 1.5)
        time.sleep(3 if lite.is_global_zero else 0)
        return "worked on"

    assert forked(devices=3).launch(run) == "worked on"
