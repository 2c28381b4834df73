import functools
import os
from enum import Enum

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lite import AllGatherGrad, CollectiveError, LightningLite, MisconfigurationException
from tests.support import assert_close, on_ranks, without_gloo_greeting

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.cfloat]


def message_of(call, kind=CollectiveError):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


def test_all_gather_keeps_every_dtype_of_tensors_that_are_not_contiguous():
    def tensors(rank):
        tables = [torch.arange(rows * 3).view(3, rows) % 7 + rank for rows in (0, 3, 999)]
        return [[table.to(dtype).T for dtype in DTYPES] for table in tables]

    def run(lite):
        return [lite.all_gather(of_one_size) for of_one_size in tensors(lite.global_rank)]

    expected = [
        [torch.stack(column) for column in zip(*of_one_size, strict=True)]
        for of_one_size in zip(tensors(0), tensors(1), tensors(2), strict=True)
    ]
    assert_close(on_ranks(run, devices=3), [expected] * 3)


def sample(rank):
    data = {
        "bool": rank == 1,
        "int": rank,
        "long": rank * 2**40,
        "float": rank + 0.5,
        "either": [0, 0.5][rank],
        "array": np.array([rank, 2], dtype=np.int16)[::-1],
        "list": [rank, 5],
        "tuple": (torch.tensor(rank), {"deep": np.float64(rank)}),
    }
    return dict(reversed(data.items())) if rank else data


def test_all_gather_of_nested_python_values():
    int32 = lambda *values: torch.tensor(values, dtype=torch.int32)  # noqa: E731
    expected = {
        "bool": torch.tensor([0, 1], dtype=torch.uint8),
        "int": int32(0, 1),
        "long": torch.tensor([0, 2**40]),
        "float": torch.tensor([0.5, 1.5]),
        "either": torch.tensor([0, 0.5]),
        "array": torch.tensor([[2, 0], [2, 1]], dtype=torch.int16),
        "list": [int32(0, 1), int32(5, 5)],
        "tuple": (torch.tensor([0, 1]), {"deep": torch.tensor([0, 1], dtype=torch.float64)}),
    }
    results = on_ranks(lambda lite: lite.all_gather(sample(lite.global_rank)))
    assert_close(results, [expected] * 2)
    assert type(results[0]["tuple"]) is tuple and list(results[1]) == list(sample(1))


def test_one_process_adds_no_axis():
    lite, x = LightningLite("cpu"), torch.ones(2, 3, requires_grad=True)
    assert_close(lite.all_gather({"x": x, "n": 1}), {"x": x, "n": torch.tensor(1, dtype=torch.int32)})
    lite.all_gather(x, sync_grads=True).sum().backward()
    assert_close(x.grad, torch.ones(2, 3))
    assert lite.all_concat(["a"]) == ["a"] and lite.all_reduce(3) == 3 and lite.broadcast("a") == "a"
    assert lite.all_gather("a") == ["a"]


def test_all_gather_of_objects():
    results = on_ranks(lambda lite: lite.all_gather({"name": "ab"[lite.global_rank] * 5000, "none": None}))
    assert results == [{"name": ["a" * 5000, "b" * 5000], "none": [None, None]}] * 2


def test_gradients_are_summed_over_the_ranks_also_in_subgroups():
    def run(lite):
        pair, gradients = dist.new_group([1, 2]), []
        gathers = [lambda x, group: lite.all_gather(x, group, sync_grads=True), AllGatherGrad.apply]
        for group in [None, pair] if lite.global_rank else [None]:
            for gather in gathers:
                x = torch.ones(2, 3).T.requires_grad_()
                (gather(x, group) * lite.global_rank).sum().backward()
                gradients += x.grad.unique().tolist()
        if not lite.global_rank:
            assert "not a member" in message_of(lambda: lite.all_gather(1, pair), MisconfigurationException)
        return gradients, lite.all_gather(x).requires_grad

    assert on_ranks(run, devices=3) == [([3] * 2, False), ([3] * 4, False), ([3] * 4, False)]


def test_all_concat_joins_lists_and_shapes_that_differ_which_all_gather_refuses():
    def run(lite):
        assert lite.all_concat([["a"], ["b", "c"]][lite.global_rank]) == ["a", "b", "c"]
        for first in (2, 0):
            x = torch.full(([first, 5][lite.global_rank], 2), float(lite.global_rank))
            expected = torch.cat([torch.zeros(first, 2), torch.ones(5, 2)])
            assert_close(lite.all_concat(x), expected)
            assert_close(lite.all_concat(x.T, dim=-1), expected.T)
            message = message_of(functools.partial(lite.all_gather, x))
            assert f"rank 0: data: float32 of shape ({first}, 2)" in message and "shape (5, 2)" in message

    on_ranks(run)


def test_all_concat_gradients_are_exact():
    def run(lite):
        x = torch.ones([2, 0, 1][lite.global_rank], requires_grad=lite.global_rank != 1)
        (lite.all_concat(x, sync_grads=True) * torch.arange(3) * (lite.global_rank + 1)).sum().backward()
        return [] if x.grad is None else x.grad.tolist()

    assert on_ranks(run, devices=3) == [[0, 6], [], [12]]


def test_disagreements_show_each_ranks_side_and_the_job_goes_on():
    def run(lite):
        x = torch.ones(2, 2)
        cases = [[{"a": x}, {"b": x}], [x, x.double()], [x, x[:, :1]], [x, "text"]]
        calls = (lite.all_gather, lite.all_concat, lite.all_reduce)
        return [message_of(functools.partial(call, case[lite.global_rank])) for call in calls for case in cases]

    first, second = on_ranks(run)
    assert first == second
    expected = [("['a']", "['b']"), ("float32", "float64"), ("2, 2", "2, 1"), ("32", "object")]
    for message, sides in zip(first, expected * 3, strict=True):
        assert all(side in line for side, line in zip(sides, message.splitlines()[1:3], strict=True))


class Reduction(str, Enum):  # noqa: UP042  # unlike a StrEnum's, its `str` is not its value
    LARGEST = "max"


def test_all_reduce_of_tensors_that_ride_along_in_the_meeting_and_of_larger_ones():
    def run(lite, size):
        number = lite.global_rank + 1
        data = {"int": torch.full((size,), number, dtype=torch.int16), "half": torch.full((size,), 2e4 * number).half()}
        data |= {"bool": torch.full((size,), True), "python": number}
        results = {op: lite.all_reduce(data, reduce_op=op) for op in ("mean", "SUM", "max", "min", "product")}
        assert_close(lite.all_reduce(data, reduce_op=dist.ReduceOp.MAX), results["max"])
        assert_close(lite.all_reduce(data, reduce_op=Reduction.LARGEST), results["max"])
        assert (data["int"] == number).all() and results["mean"]["half"].dtype == torch.float16
        return {op: [value.flatten()[-1].item() for value in result.values()] for op, result in results.items()}

    expected = {
        "mean": [1.5, 3e4, 1, 1.5],
        "SUM": [3, 6e4, 2, 3],
        "max": [2, 4e4, True, 2],
        "min": [1, 2e4, True, 1],
        "product": [2, float("inf"), 1, 2],
    }
    assert on_ranks(lambda lite: [run(lite, size) for size in (1, 5000)]) == [[expected] * 2] * 2


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_python_numbers_are_not_rounded(devices):
    def run(lite):
        numbers = {"count": 2**24 + 1, "float": 2.0**24 + 1, "tiny": 2.0**-200}
        for op in ("max", "mean"):
            assert {name: value.item() for name, value in lite.all_reduce(numbers, reduce_op=op).items()} == numbers
        assert {name: value.max().item() for name, value in lite.all_gather(numbers).items()} == numbers

    on_ranks(run, devices=devices)


@pytest.mark.parametrize("mesh", ["tensor=2", "pipeline=2", "pipeline=2,shard=2", "replicate=2,tensor=2"])
def test_each_share_of_the_data_counts_once(mesh):
    def run(lite):
        net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
        model = lite.setup(net) if "pipeline" in mesh else net
        loader = lite.setup_dataloaders(DataLoader(torch.arange(6.0)[:, None], 3))
        seen, total = [], 0

        def step(batch):
            nonlocal total
            loss = model(batch).mean()
            seen.extend(batch.flatten().tolist())  # only a pipeline's last stage gets here
            total += batch.sum()
            return loss

        with torch.no_grad():
            for window in lite.accumulate(loader):
                lite.forward_backward(window, step)
        assert sorted(lite.all_concat(seen)) == list(range(6))
        assert lite.all_reduce({"total": total, "count": len(seen)}, reduce_op="sum") == {"total": 15, "count": 6}
        assert lite.all_reduce(total) == 15 / lite.data_parallel_size
        assert lite.all_concat([lite.data_parallel_rank]) == list(range(lite.world_size // 2))
        assert lite.all_reduce(1, dist.group.WORLD, "sum") == lite.world_size
        for voter in range(lite.world_size):
            assert lite.all_reduce(lite.global_rank == voter, reduce_op="max")
        assert "needs numbers" in message_of(lambda: lite.all_reduce("a"), MisconfigurationException)
        own = torch.ones(1, requires_grad=True)
        lite.all_concat(own, sync_grads=True).sum().backward()
        assert own.grad == lite.data_parallel_size

    on_ranks(run, strategy=f"mesh:{mesh}", devices=4 if "," in mesh else 2)


def test_bad_arguments():
    lite = LightningLite("cpu")
    for call, message in [
        (lambda: lite.all_reduce(1, reduce_op="median"), "reduce_op='median'"),
        (lambda: lite.all_reduce("a"), "needs numbers"),
        (lambda: lite.all_concat(torch.ones(())), "Use `all_gather`"),
        (lambda: lite.broadcast(1, src=1), "must be a rank"),
        (lambda: LightningLite("cpu", devices=2).barrier(), "not been launched"),
    ]:
        assert message in message_of(call, MisconfigurationException)


def test_broadcast():
    def run(lite):
        received = lite.broadcast({"rank": lite.global_rank, "x": torch.arange(10**5)}, src=1)
        return received["rank"], received["x"][-1].item(), message_of(lambda: lite.broadcast(lambda: 1))

    for rank, last, message in on_ranks(run, devices=3):
        assert (rank, last) == (1, 10**5 - 1) and "can be pickled" in message


def test_rank_zero_goes_first_and_alone_prints(tmp_path, capfd):
    def run(lite):
        with lite.rank_zero_first():
            found = os.path.exists(tmp_path / "data")
            (tmp_path / "data").touch()
        lite.print("hello from", lite.global_rank)
        return found

    assert on_ranks(run, devices=3) == [False, True, True]
    assert without_gloo_greeting(capfd.readouterr().out) == "hello from 0\n"
