"""What Lite does for several GPUs, as far as it can be checked without any. tests/test_multi_gpu.py needs real ones."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import filesystem

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.adapters import distributed
from lite.runtime.cluster import Cluster
from lite.runtime.devices import gpu_id
from lite.runtime.launch import multiprocess
from lite.runtime.launch.connection import Connection, backend_for
from lite.runtime.launch.placement import Placement, RankInfo, place_ranks
from lite.runtime.launch.rendezvous import Rendezvous
from lite.runtime.mesh import Mesh, replicate_axis
from tests.launch.preloaded import run_python
from tests.shared_gpu import share_the_gpu
from tests.support import forked, on_ranks, write_script
from tests.test_resolve import gpus  # noqa: F401

SRUN = {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "0"}
MPI = {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}
TORCHRUN = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}


@pytest.fixture
def have_gpus(request):
    return request.getfixturevalue("gpus")


@pytest.mark.parametrize("variables", [SRUN, MPI, TORCHRUN])
@pytest.mark.parametrize("devices", [None, 2])
@pytest.mark.parametrize(("visible", "index"), [(1, 0), (2, 1)])
def test_a_rank_sees_its_own_gpu_or_all(variables, devices, visible, index, have_gpus):
    have_gpus(visible)
    os.environ.update(variables)
    lite = LightningLite(devices=devices)
    assert (lite.world_size, lite.device) == (2, torch.device("cuda", index))


def test_two_ranks_on_one_gpu_are_refused_at_the_rendezvous():
    def arrivals(*visible):
        ranks = Cluster(world_size=2, local_size=2).ranks_of_this_machine()
        return [RankInfo(rank, "a", "a", "127.0.0.1", frozenset([0]), visible[rank.local_rank]) for rank in ranks]

    assert place_ranks(arrivals(("x",), ("y",))) and place_ranks(arrivals(("x", "y"), ("x", "y")))
    with pytest.raises(MisconfigurationException, match="Ranks 0 and 1 would share one GPU on a"):
        place_ranks(arrivals(("x",), ("x",)))


def test_the_gpu_tests_put_four_nccl_ranks_on_one_gpu(have_gpus, monkeypatch):
    have_gpus(1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="the only one"))
    share_the_gpu(monkeypatch)
    job = LightningLite("cuda", "ddp_spawn", devices=4).strategy.job
    assert job.devices == (torch.device("cuda", 0),) * 4

    def arrival(cluster):
        show = [sys.executable, "-c", "import os; print(os.environ.get('NCCL_HOSTID'))"]
        os.environ["NCCL_HOSTID"] = subprocess.check_output(show, text=True, timeout=60).strip()  # as in a new rank
        return RankInfo(cluster, "a", "a", "127.0.0.1", [0], tuple(map(gpu_id, job.devices)))

    ranks = job.cluster.ranks_of_this_machine()
    assert [place.cluster.num_nodes for place in place_ranks(list(map(arrival, ranks)))] == [1] * 4
    monkeypatch.delenv("LITE_TEST_SHARED_GPU")
    with pytest.raises(MisconfigurationException, match="would share one GPU"):
        place_ranks(list(map(arrival, ranks)))


def test_idle_gpus_get_a_note_unless_the_script_asked_for_so_few(have_gpus, capsys):
    have_gpus(8)
    os.environ.update(SRUN | {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"})
    LightningLite(devices=1)
    assert not capsys.readouterr().err
    assert LightningLite().world_size == 1 and "7 stay idle" in capsys.readouterr().err


def connect_over_nccl(monkeypatch, start_group, timeout, abort=None):
    monkeypatch.setattr(dist, "init_process_group", start_group)
    place = Placement(Cluster(2, 1, 2, 1, started_by="SLURM"), ranks_on_cores=1, remote_address="127.0.0.1")
    device = torch.device("cuda", 3)
    mesh = Mesh((replicate_axis(place.cluster.world_size),))
    Connection(Rendezvous(dist.HashStore(), place), mesh, device, backend_for(device, None), timeout, abort)


def test_nccl_connects_at_the_launch_and_within_the_timeout(monkeypatch):
    aborted = threading.Event()
    errors = []

    def hang(backend, device_id, **options):
        assert "cuda:nccl" in backend and device_id == torch.device("cuda", 3)
        assert aborted.wait(60)
        raise SystemExit

    with pytest.raises(SystemExit):
        connect_over_nccl(monkeypatch, hang, 0.01, lambda error: (errors.append(error), aborted.set()))
    assert "Rank 1 could not start NCCL within `timeout`" in str(errors[0])


@pytest.mark.parametrize("visible", [1, 2])
def test_a_failure_of_nccl_among_isolated_gpus_names_the_flag(visible, have_gpus, monkeypatch):
    def fail(*arguments, **options):
        raise dist.DistBackendError("invalid device ordinal")

    have_gpus(visible)
    with pytest.raises(CollectiveError, match="invalid device ordinal") as caught:
        connect_over_nccl(monkeypatch, fail, 60)
    assert ("--gpu-bind=none" in str(caught.value)) == (visible == 1)


def test_the_watchdog_ends_a_first_collective_that_cannot_connect():
    """While NCCL connects, torch's recorder has the collective's entry, but has not counted it."""

    def recorder(backend, with_entries, only_active=False, read=distributed._read_recorder):
        if backend != "nccl":
            return read(backend, with_entries, only_active)
        entry = {"pg_id": 0, "process_group": ["0", ""], "collective_seq_id": 1, "retired": False, "is_p2p": False}
        status = {"last_enqueued_collective": "-1", "last_completed_collective": "-1"}
        return {"pg_status": {"0": status}, "entries": [entry] if with_entries else []}

    def run(lite):
        if lite.global_rank == 0:
            distributed._read_recorder = recorder
            lite.strategy.job.channel.watchdog.timeout = 1
        time.sleep(100)

    with pytest.raises(CollectiveError, match="Rank 0 has waited 1 s, which is the `timeout`"):
        on_ranks(run)


def test_the_watchdog_ends_a_wait_for_a_new_groups_ranks():
    def run(lite):
        if lite.global_rank == 0:
            lite.strategy.job.channel.watchdog.timeout = 1
            dist.new_group()
        time.sleep(100)

    with pytest.raises(CollectiveError, match=r"(?s)which is the `timeout`.*rank 0: new_group at"):
        on_ranks(run)


def test_a_dtensors_first_draw_needs_no_other_rank_and_no_other_gpu(monkeypatch):
    from torch.distributed.tensor import _random

    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 8)
    monkeypatch.setattr(_random, "_get_device_handle", lambda kind: cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)
    with distributed.local_dtensor_generators():  # there is no process group, so a broadcast would raise
        assert _random._rng_tracker._device == torch.device("cuda", 5)
    assert _random._rng_tracker is None


def test_sparse_gradients_over_nccl_are_refused_with_a_way_out():
    def run(lite):
        dist.get_backend = lambda group=None: "cpu:gloo,cuda:nccl"
        embedding = nn.Embedding(4, 2, sparse=True)
        lite.setup(nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2)))  # on the CPU it goes through gloo
        nn.Parameter.is_cuda = True
        with pytest.raises(MisconfigurationException, match="process_group_backend='gloo'"):
            lite.setup(embedding)

    on_ranks(run)


def test_deepspeed_takes_the_devices_index_and_the_script_still_sees_its_local_rank():
    """A CPU counts as device 0, so rank 1 is as a task that sees only its own GPU."""

    def run(lite):
        from deepspeed.accelerator import get_accelerator
        from deepspeed.runtime.zero.utils import assert_ints_same_as_other_ranks

        from lite.strategies.deepspeed.adapter import pin_device_index

        asked_for = []
        get_accelerator().device_name = lambda index=None: (asked_for.append(index), "cpu")[1]

        def indices_used_by(action):
            asked_for.clear()
            action()
            return {int(index) for index in asked_for if index is not None}

        net = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        used = [indices_used_by(lambda: lite.setup(net, optimizer))]
        used.append(indices_used_by(lambda: assert_ints_same_as_other_ranks([1])))  # stage 3 calls it as it trains
        with ExitStack() as cleanup:
            pin_device_index(3, cleanup)  # as for `devices=[2, 3]`
            used.append(indices_used_by(lambda: assert_ints_same_as_other_ranks([1])))
        used.append(indices_used_by(lambda: assert_ints_same_as_other_ranks([1])))
        return used, os.environ["LOCAL_RANK"]

    assert on_ranks(run, strategy="deepspeed_stage_3") == [([{0}, {0}, {3}, {0}], rank) for rank in "01"]


def test_a_background_save_does_not_synchronise_the_threads_current_gpu(monkeypatch, tmp_path):
    def synchronise(*arguments, **options):
        raise AssertionError("torch's writer has copied ahead")

    lite = LightningLite("cpu")
    state = {"model": lite.setup(nn.Linear(64, 64))}
    monkeypatch.setattr(filesystem, "_OverlappingCpuLoader", synchronise)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    lite.save(state, tmp_path / "c", sharded=True, blocking=False)
    assert lite.load(tmp_path / "c", state) == {}


def test_a_fork_after_cuda_was_asked_about(have_gpus, monkeypatch):
    have_gpus(2)
    monkeypatch.setattr(multiprocess, "fork_spoiled_cuda", lambda: True)
    with pytest.raises(MisconfigurationException, match="PYTORCH_NVML_BASED_CUDA_CHECK=1"):
        forked(accelerator="cuda").launch(print)


def test_in_a_notebook_asking_about_cuda_leaves_forks_possible(tmp_path):
    source = "import os, sys; sys.ps1 = ''; import lite; lite.LightningLite('cpu', devices=2); "
    source += "print(os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'])"
    assert run_python(write_script(tmp_path, source)).stdout == "1\n"


@pytest.mark.parametrize("strategy", [None, "ddp", "fsdp", "bmuf"])
def test_several_devices_on_a_machine_with_mps_only_are_cpu_processes(strategy, have_gpus, capsys):
    have_gpus(0, mps=True)
    lite = LightningLite(strategy=strategy, devices=2)
    assert (lite.world_size, lite.device.type) == (2, "cpu") and "running on the CPU" in capsys.readouterr().err
    assert LightningLite().device.type == "mps"
    with pytest.raises(MisconfigurationException, match="has 1 mps"):
        LightningLite("mps", strategy, devices=2)
