import errno
import functools
import gc
import os
import signal
import time

import pytest
import torch

from lite import CollectiveError
from lite.collectives import shared_memory
from lite.collectives.shared_memory import SharedMemory
from tests.support import assert_close, forked, on_ranks

#: With slots of `SLOT_BYTES`: the small sum, the sum in slices, and many rounds.
SIZES = [1, 2, 31, 1001, 20_007]
SLOT_BYTES = 4096
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64]
CALL = "backward"


def values(seed, size, dtype):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(dtype)


def mean_in_rank_order(seeds, size, dtype):
    return functools.reduce(torch.add, [values(seed, size, dtype) for seed in seeds]) * (1 / len(seeds))


def check_sums(memory, dtype):
    for size in SIZES:
        flat = values(memory.rank, size, dtype)
        memory.sum_(CALL, flat, 1 / memory.size)
        assert_close(flat, mean_in_rank_order(range(memory.size), size, dtype))


def check_sums_for_owners(memory, dtype):
    """Rank 0 owns nothing, and each later rank one tensor more. The results take the place of the terms."""
    sizes = [[0, *SIZES[::-1][:owner]] for owner in range(memory.size)]
    terms = [[values(memory.rank, size, dtype) for size in owned] for owned in sizes]
    memory.sum_for_owners(CALL, terms, terms[memory.rank], 1 / memory.size)
    for owner, owned in enumerate(sizes):
        seeds = range(memory.size) if owner == memory.rank else [memory.rank]
        assert_close(terms[owner], [mean_in_rank_order(seeds, size, dtype) for size in owned])


def check_gathers(memory, dtype):
    expected = [values(rank, rank * 1501, dtype) for rank in range(memory.size)]
    parts = [torch.zeros_like(part) for part in expected]
    parts[memory.rank].copy_(expected[memory.rank])
    memory.gather_(CALL, parts)
    assert_close(parts, expected)


@pytest.mark.parametrize("devices", [2, 3, 5])
def test_all_ranks_get_the_bits_of_a_sum_in_rank_order(devices, monkeypatch):
    monkeypatch.setattr(shared_memory, "_SLOT_BYTES", SLOT_BYTES)
    monkeypatch.setattr(shared_memory, "_SMALL_BYTES", SLOT_BYTES)

    def run(lite):
        before = set(os.listdir("/dev/shm"))
        with torch.inference_mode():
            memory = SharedMemory(lite._lite_job.channel)
            check_sums(memory, torch.float32)
        for dtype in DTYPES:
            check_sums(memory, dtype)
            check_sums_for_owners(memory, dtype)
            check_gathers(memory, dtype)
        return [name for name in set(os.listdir("/dev/shm")) - before if "lite" in name]

    assert on_ranks(run, devices=devices) == [[]] * devices


def test_a_half_precision_mean_is_finite_where_the_sum_is_not():
    def run(lite):
        memory = SharedMemory(lite._lite_job.channel)
        small, large, owned = (torch.full([size], 60000, dtype=torch.float16) for size in (3, 1_300_007, 3))
        memory.sum_(CALL, small, 0.5)
        memory.sum_(CALL, large, 0.5)
        memory.sum_for_owners(CALL, [[owned], [owned]], [owned], 0.5)
        return torch.cat([small, large, owned]).unique().tolist()

    assert on_ranks(run) == [[60000]] * 2


def test_a_waiting_rank_sleeps():
    def run(lite):
        memory = SharedMemory(lite._lite_job.channel)
        time.sleep(0.5 * lite.global_rank)
        before = time.thread_time()
        memory.sum_(CALL, torch.ones(4))
        return time.thread_time() - before

    assert on_ranks(run)[0] < 0.15


def test_a_dead_peer_is_noticed(tmp_path):
    def run(lite):
        memory = SharedMemory(lite._lite_job.channel)
        if lite.global_rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            memory.sum_(CALL, torch.ones(4))
        except CollectiveError as error:
            (tmp_path / "seen").write_text(str(error))

    with pytest.raises(CollectiveError, match="Rank 1 was killed"):
        forked().launch(run)
    assert "lost the connection" in (tmp_path / "seen").read_text()


def test_different_sizes_are_an_error_on_all_ranks():
    def run(lite):
        memory = SharedMemory(lite._lite_job.channel)
        is_last = lite.global_rank == 2
        with pytest.raises(CollectiveError, match=r"(?s)different sizes.*rank 1: 16 bytes.*rank 2: .*20 bytes"):
            memory.sum_(CALL, torch.ones(5 if is_last else 4))
        check_sums(memory, torch.float32)

    on_ranks(run, devices=3)


def test_a_rank_that_was_interrupted_in_its_wait_does_not_read_old_values():
    def interrupt(*_):
        raise TimeoutError

    def run(lite):
        memory = SharedMemory(lite._lite_job.channel)
        if lite.is_global_zero:
            memory._barrier._wait_until_readable = interrupt
            with pytest.raises(TimeoutError):
                memory.sum_(CALL, torch.ones(4))
            del memory._barrier._wait_until_readable
        lite.barrier()
        if lite.is_global_zero:
            with pytest.raises(CollectiveError, match="interrupted"):
                memory.sum_(CALL, torch.ones(4))
        else:
            memory.sum_(CALL, torch.ones(4))
        lite.barrier()

    on_ranks(run)


def test_a_full_file_system_is_an_error_on_all_ranks_and_leaves_nothing_open(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_pipes_and_memory():
        with os.scandir("/proc/self/fd") as entries:
            targets = [os.path.realpath(entry.path) for entry in entries]
        return {target for target in targets if "pipe:" in target or "/dev/shm" in target}

    def run(lite):
        before = open_pipes_and_memory()
        with pytest.raises(OSError, match="No space"):
            SharedMemory(lite._lite_job.channel)
        gc.collect()
        return open_pipes_and_memory() - before

    monkeypatch.setattr(os, "posix_fallocate", no_space)
    assert on_ranks(run) == [set(), set()]
