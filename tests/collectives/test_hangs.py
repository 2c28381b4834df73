"""An error, never a hang."""

import inspect
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lite import CollectiveError
from lite.collectives import watchdog
from tests.support import forked, on_ranks


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if text in line)}"


def failure_of(function, *args, within=10, **options):
    began = time.monotonic()
    with pytest.raises(CollectiveError) as caught:
        forked(**options).launch(function, *args)
    assert time.monotonic() - began < within
    return str(caught.value)


def test_ranks_in_different_calls(tmp_path):
    """Case 21."""

    def run(lite):
        if lite.is_global_zero:
            lite.save({"a": 1}, tmp_path / "c")
        lite.barrier()

    message = failure_of(run)
    assert f"rank 0: save at {line_of(run, 'lite.save')}" in message
    assert f"rank 1: barrier at {line_of(run, 'lite.barrier')}" in message
    assert not list(tmp_path.iterdir())


def test_barriers_with_different_names():
    assert "rank 1: barrier('1')" in failure_of(lambda lite: lite.barrier(str(lite.global_rank)))


def test_a_rank_that_finishes_while_others_meet():
    def run(lite):
        if lite.global_rank != 1:
            lite.all_reduce(1)

    message = failure_of(run, devices=3)
    assert "rank 1: finished" in message and f"rank 2: all_reduce at {line_of(run, 'all_reduce')}" in message


@pytest.mark.parametrize("transport", ["shared memory", "gloo"])
def test_a_rank_that_finishes_while_another_is_in_backward(transport):
    def run(lite):
        model = lite.setup(nn.Linear(1, 1))
        if lite.is_global_zero:
            lite.backward(model(torch.ones(1)).sum()) if transport != "gloo" else dist.all_reduce(torch.ones(1))

    message = failure_of(run)
    call = "all_reduce" if transport == "gloo" else "backward"
    assert "rank 1: finished" in message and f"rank 0: {call} at {line_of(run, 'lite.backward')}" in message


def test_a_slow_rank_is_reported_but_no_error(monkeypatch, capfd):
    monkeypatch.setattr(watchdog, "REPORT_AFTER", 2.0)

    def run(lite):
        time.sleep(6 * lite.global_rank)
        dist.all_reduce(torch.ones(1))
        return "done"

    assert on_ranks(run) == ["done"] * 2
    report = capfd.readouterr().err
    assert report.count("rank 0 has waited") == 1
    assert f"rank 0: all_reduce at {line_of(run, 'all_reduce')}, waiting" in report
    assert f"rank 1: running at {line_of(run, 'sleep')}" in report


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", None])
def test_the_timeout_ends_the_job_with_the_report(strategy):
    def run(lite):
        model = lite.setup(nn.Linear(1, 1))
        loss = model(torch.ones(1)).sum()
        time.sleep(600 * lite.global_rank)
        lite.backward(loss) if strategy else lite.barrier()

    message = failure_of(run, within=30, strategy=strategy or "ddp", timeout=5)
    assert "which is the `timeout`" in message and f"rank 1: running at {line_of(run, 'sleep')}" in message
    assert f"rank 0: {'backward' if strategy else 'barrier'} at {line_of(run, 'lite.backward')}" in message


def test_a_finished_rank_waits_past_the_timeout_for_one_that_works_on():
    def run(lite):
        time.sleep(6 if lite.is_global_zero else 0)
        return "evaluated"

    assert forked(timeout=4).launch(run) == "evaluated"


def test_collectives_that_ended_out_of_order_are_no_wait():
    def run(lite):
        works = [dist.all_reduce(torch.ones(size), async_op=True) for size in (20_000_000, 1)]
        for work in works:
            work.wait()
        time.sleep(6)
        return "worked on"

    assert forked(timeout=4).launch(run) == "worked on"


def test_a_slow_background_write_beside_a_slow_rank_is_no_deadlock(tmp_path):
    def run(lite):
        if lite.global_rank == 1:
            os.fsync = lambda descriptor: time.sleep(7)
        lite.save({"model": lite.setup(nn.Linear(4, 4))}, tmp_path / "c", sharded=True, blocking=False)
        time.sleep(7 if lite.is_global_zero else 0)
        lite.barrier()

    forked("fsdp").launch(run)
    assert (tmp_path / "c" / "index.pt").exists()
