import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lite import AllGatherGrad, CollectiveError, LightningLite, MisconfigurationException
from tests.support import assert_close, on_ranks, without_gloo_greeting

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.cfloat]


def message_of(call, kind=CollectiveError):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


@pytest.mark.parametrize("rows", [0, 3, 999])
def test_all_gather_keeps_every_dtype_of_tensors_that_are_not_contiguous(rows):
    def tensors(rank):
        return [(torch.arange(rows * 3).view(3, rows) % 7 + rank).to(dtype).T for dtype in DTYPES]

    expected = [torch.stack(column) for column in zip(tensors(0), tensors(1), tensors(2), strict=True)]
    assert_close(on_ranks(lambda lite: lite.all_gather(tensors(lite.global_rank)), devices=3), [expected] * 3)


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


@pytest.mark.parametrize("first", [2, 0])
def test_shapes_that_differ(first):
    """Case 18."""

    def run(lite):
        x = torch.full(([first, 5][lite.global_rank], 2), float(lite.global_rank))
        return lite.all_concat(x), lite.all_concat(x.T, dim=-1), message_of(lambda: lite.all_gather(x))

    for joined, transposed, message in on_ranks(run):
        assert_close(joined, torch.cat([torch.zeros(first, 2), torch.ones(5, 2)]))
        assert_close(transposed, joined.T)
        assert f"rank 0: data: float32 of shape ({first}, 2)" in message and "shape (5, 2)" in message


def test_all_concat_of_lists():
    """Case 19."""
    assert on_ranks(lambda lite: lite.all_concat([["a"], ["b", "c"]][lite.global_rank])) == [["a", "b", "c"]] * 2


def test_all_concat_gradients_are_exact():
    def run(lite):
        x = torch.ones([2, 0, 1][lite.global_rank], requires_grad=lite.global_rank != 1)
        (lite.all_concat(x, sync_grads=True) * torch.arange(3) * (lite.global_rank + 1)).sum().backward()
        return [] if x.grad is None else x.grad.tolist()

    assert on_ranks(run, devices=3) == [[0, 6], [], [12]]


@pytest.mark.parametrize("call", ["all_gather", "all_concat", "all_reduce"])
def test_disagreements_show_each_ranks_side_and_the_job_goes_on(call):
    def run(lite):
        x, rank = torch.ones(2, 2), lite.global_rank
        cases = [[{"a": x}, {"b": x}], [x, x.double()], [x, x[:, :1]], [x, "text"]]
        return [message_of(lambda case=case: getattr(lite, call)(case[rank])) for case in cases]

    first, second = on_ranks(run)
    assert first == second
    for message, sides in zip(
        first, [("['a']", "['b']"), ("float32", "float64"), ("2, 2", "2, 1"), ("32", "object")], strict=True
    ):
        assert all(side in line for side, line in zip(sides, message.splitlines()[1:3], strict=True))


@pytest.mark.parametrize("size", [1, 5000])
def test_all_reduce(size):
    """Case 20, for tensors that ride along in the meeting and those that do not."""

    def run(lite):
        number = lite.global_rank + 1
        data = {"int": torch.full((size,), number, dtype=torch.int16), "half": torch.full((size,), 2e4 * number).half()}
        data |= {"bool": torch.full((size,), True), "python": number}
        results = {op: lite.all_reduce(data, reduce_op=op) for op in ("mean", "SUM", "max", "min", "product")}
        assert_close(lite.all_reduce(data, reduce_op=dist.ReduceOp.MAX), results["max"])
        assert (data["int"] == number).all() and results["mean"]["half"].dtype == torch.float16
        return {op: [value.flatten()[-1].item() for value in result.values()] for op, result in results.items()}

    expected = {
        "mean": [1.5, 3e4, 1, 1.5],
        "SUM": [3, 6e4, 2, 3],
        "max": [2, 4e4, True, 2],
        "min": [1, 2e4, True, 1],
        "product": [2, float("inf"), 1, 2],
    }
    assert on_ranks(run) == [expected] * 2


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
