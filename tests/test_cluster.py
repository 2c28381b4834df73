import json
import os
import pty
import subprocess
import sys
from contextlib import nullcontext

import pytest

from lite import LightningLite, MisconfigurationException
from lite.cli import main
from lite.runtime.cluster import Cluster
from lite.runtime.detection import detect_cluster, own_cluster
from lite.runtime.launch import Launcher, ScriptLauncher
from lite.runtime.launch.placement import RankInfo, place_ranks
from tests.cluster.jobs import RECORDED, expected_places

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_JOB_NODELIST": "a"}
SRUN = ALLOCATION | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "0"}
TORCHRUN = {"RANK": "2", "LOCAL_RANK": "2", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "GROUP_RANK": "0"}
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}.items()
}
POD = {"KUBERNETES_SERVICE_HOST": "k", "MASTER_ADDR": "a", "MASTER_PORT": "23456"}
#: `make cluster-test` saw these: for each launcher and rank, the host and then the variables.
REAL_JOBS = json.loads(RECORDED.read_text())


def under(variables, **options):
    os.environ.update(variables)
    lite = LightningLite("cpu", **options)
    return lite.global_rank, lite.world_size, type(lite._lite_runner.launcher)


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        (ALLOCATION, {"devices": 2}, (0, 2, ScriptLauncher)),
        (ALLOCATION | {"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, {"devices": 2}, (0, 2, ScriptLauncher)),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, {"devices": 2}, (0, 2, ScriptLauncher)),
        (SRUN, {"devices": 2}, (1, 2, Launcher)),
        (SRUN, {"strategy": "ddp_spawn"}, (1, 2, Launcher)),
        (SRUN | TORCHRUN, {}, (2, 3, Launcher)),
        (SRUN | {"LITE_DETECT_CLUSTER": "0"}, {"devices": 3}, (0, 3, ScriptLauncher)),
        (MPI | {"MASTER_ADDR": "a"}, {"num_nodes": 2}, (3, 4, Launcher)),
        ({"MASTER_ADDR": "a", "NODE_RANK": "1"}, {"num_nodes": 2, "devices": 2}, (2, 4, ScriptLauncher)),
        (
            SRUN | {"SLURM_PTY_PORT": "9", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"},
            {"devices": 2},
            (0, 2, ScriptLauncher),
        ),
        # A batch script has exported its own rank for all tasks.
        (SRUN | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}, {}, (1, 2, Launcher)),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a"}, {}, (1, 2, Launcher)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MASTER_ADDR": "a"}, {}, (1, 2, Launcher)),
        (POD | {"RANK": "1", "WORLD_SIZE": "3"}, {"devices": 2}, (2, 6, ScriptLauncher)),
        (POD | {"RANK": "1", "WORLD_SIZE": "8", "PET_NNODES": "2", "PET_NODE_RANK": "1"}, {}, (1, 2, ScriptLauncher)),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "a"}, {"devices": 4}, (4, 8, ScriptLauncher)),
        (POD | {"JOB_COMPLETION_INDEX": "2"}, {"num_nodes": 3}, (2, 3, ScriptLauncher)),
        ({"JOB_COMPLETION_INDEX": "2"}, {}, (0, 1, Launcher)),  # one of a sweep
        (POD | {"RANK": "0", "WORLD_SIZE": "1"}, {"devices": 2}, (0, 2, ScriptLauncher)),
    ],
)
def test_who_starts_the_processes(variables, options, expected):
    assert under(variables, **options) == expected


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (SRUN, {"devices": 3}, "asks for 3 .* SLURM started 2"),
        (SRUN, {"num_nodes": 2}, "SLURM started the job on 1"),
        (SRUN | {"SLURM_NTASKS": "3", "SLURM_NNODES": "2"}, {}, "do not fit together"),
        (TORCHRUN, {"devices": 1}, "torchrun started 3"),
        (TORCHRUN, {"strategy": "dp"}, "one process"),
        (TORCHRUN | {"RANK": "x"}, {}, "RANK='x'"),
        (MPI, {}, "needs MASTER_ADDR"),
        ({}, {"num_nodes": 2}, "MASTER_ADDR and NODE_RANK"),
        ({"MASTER_ADDR": "a", "NODE_RANK": "2"}, {"num_nodes": 2}, "contradicts"),
        ({"MASTER_ADDR": "a", "NODE_RANK": "0", "WORLD_SIZE": "7"}, {"num_nodes": 2}, "WORLD_SIZE=7"),
        ({"NODE_RANK": "1"}, {"devices": 2}, "num_nodes=1"),
        ({"NODE_RANK": "0", "WORLD_SIZE": "4"}, {"devices": 2}, "num_nodes=1"),
        ({"NODE_RANK": "0", "NNODES": "2"}, {"devices": 2}, "NNODES=2 makes this one of several"),
        (SRUN | {"SLURM_NTASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "5,3"}, {}, "machines have 5, 3"),
        (SRUN | {"SLURM_NTASKS": "7", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}, {}, "machines have 2, 2, 2, 1"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, {}, "needs MASTER_ADDR"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {}, "needs MASTER_ADDR"),
        ({"PMIX_RANK": "1"}, {}, "one of several"),
        (POD | {"JOB_COMPLETION_INDEX": "0"}, {}, "Set WORLD_SIZE"),
        (POD | {"WORLD_SIZE": "2"}, {}, "lacks its RANK"),
        (POD | {"PET_NNODES": "2:4"}, {}, "elastic"),
        (POD | {"RANK": "0", "WORLD_SIZE": "2"}, {"strategy": "dp"}, "one process"),
    ],
)
def test_contradictions_show_at_once(variables, options, message):
    with pytest.raises(MisconfigurationException, match=message):
        under(variables, **options)


@pytest.mark.parametrize(("hosts", "first"), [("gpu[07-09,12],cpu1", "gpu07"), ("a,b", "a"), ("r[1-2]n[3,4]", "r1n3")])
def test_slurm_names_the_first_host(hosts, first):
    assert (
        detect_cluster(SRUN | {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_JOB_NODELIST": hosts}).address == first
    )


def test_two_slurm_jobs_use_different_ports():
    assert detect_cluster(SRUN).port != detect_cluster(SRUN | {"SLURM_JOB_ID": "8"}).port


def test_one_machine_ignores_a_stale_address():
    assert own_cluster(2, 1, {"MASTER_ADDR": "a", "MASTER_PORT": "1"}) == Cluster(world_size=2, local_size=2)


def test_mpi_ranks_without_a_namespace_take_the_port_from_their_parent(monkeypatch):
    def port(rank, parent):
        monkeypatch.setattr(os, "getppid", lambda: parent)
        variables = {"PMI_SIZE": "2", "PMI_RANK": rank, "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": rank}
        return detect_cluster(variables).port

    assert port("0", parent=7) == port("1", parent=7) != port("0", parent=8)


def arrival(cluster, host, cores=(0,), address="10.0.0.9"):
    return RankInfo(cluster, host, host, address, frozenset(cores))


@pytest.mark.parametrize("launcher", REAL_JOBS)
def test_the_variables_of_a_real_launcher_give_one_job(launcher):
    arrivals = []
    for line in REAL_JOBS[launcher]:
        host, *pairs = line.split()
        arrivals.append(arrival(detect_cluster(dict(pair.split("=", 1) for pair in pairs)), host))
    clusters = [place.cluster for place in place_ranks(arrivals)]
    assert [cluster.global_rank for cluster in clusters] == list(range(len(clusters)))
    places = [[cluster.world_size, cluster.node_rank, cluster.local_rank] for cluster in clusters]
    assert places == expected_places([entry.host for entry in arrivals])
    assert len({(cluster.address, cluster.port) for cluster in clusters}) == 1 and clusters[0].num_nodes == 2


def test_containers_that_share_a_network_and_each_count_from_zero_are_machines():
    variables = {"WORLD_SIZE": "3", "LOCAL_RANK": "0", "MASTER_ADDR": "a"}
    arrivals = [arrival(detect_cluster(variables | {"RANK": str(rank)}), host) for rank, host in enumerate("aab")]
    assert [place.cluster.node_rank for place in place_ranks(arrivals)] == [0, 1, 2]


def test_ranks_share_only_the_cores_that_they_are_bound_to_together():
    ranks = Cluster(world_size=3, local_size=3).ranks_of_this_machine()
    arrivals = [arrival(rank, "a", cores) for rank, cores in zip(ranks, [(0, 1), (0, 1), (2, 3)], strict=True)]
    assert [place.ranks_on_cores for place in place_ranks(arrivals)] == [2, 2, 1]


def test_a_machine_whose_name_is_loopback_to_itself_takes_the_route_to_the_others():
    first, second = (Cluster(2, rank, num_nodes=2, node_rank=rank, address="a") for rank in range(2))
    places = place_ranks([arrival(first, "a", address="127.0.0.1"), arrival(second, "b", address="10.0.0.2")])
    assert [place.remote_address for place in places] == ["10.0.0.2", "10.0.0.2"]


@pytest.mark.parametrize(
    ("has_terminal", "command", "size"),
    [(False, ["cat"], 2), (True, ["cat"], 1), (True, ["sh", "-c", "cat; :"], None)],
    ids=["a task", "a shell", "a wrapper script under --pty"],
)
def test_the_first_task_of_a_step_with_an_inherited_pty_port(has_terminal, command, size, capsys):
    ours, theirs = pty.openpty()

    def take_terminal():
        if has_terminal:
            os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, preexec_fn=take_terminal) as task:
        first = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "9", "SLURM_TASK_PID": str(task.pid)}
        with nullcontext() if size else pytest.raises(MisconfigurationException, match="leave `--pty` out"):
            assert under(SRUN | first)[1] == size
    os.close(ours)
    os.close(theirs)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("outer", [SRUN, POD | {"PET_NNODES": "2", "PET_NODE_RANK": "0"}], ids=["tasks", "pods"])
def test_a_standalone_torchrun_in_each_of_several_places_must_be_confirmed(outer):
    variables = outer | TORCHRUN | {"RANK": "0", "LOCAL_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    with pytest.raises(MisconfigurationException, match=r"spans 1 of them.*NNODES=1"):
        under(variables)
    assert under(variables | {"NNODES": "1"}) == (0, 3, Launcher)


def test_an_elastic_job_may_span_fewer_machines_than_were_started(capsys):
    assert under(SRUN | TORCHRUN | {"RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "1"})[1] == 3
    assert "this job spans 1 of them" in capsys.readouterr().err


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ("NODE_RANK=0", "NODE_RANK=0"),
        ("NODE_RANK=1", "NODE_RANK=1"),
        ("NODE_RANK=0 RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "(NODE_RANK=0|WORLD_SIZE=2)"),  # machines, or devices?
        ("MACHINE_RANK=1", "MACHINE_RANK=1"),
        ("AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_NUM_NODES=4", "AWS_BATCH_JOB_NUM_NODES=4"),
    ],
)
def test_a_machine_among_several_does_not_train_alone(variables, sign, devices):
    with pytest.raises(MisconfigurationException, match=f"^{sign} makes this one of several machines"):
        under(dict(pair.split("=") for pair in variables.split()), devices=devices)
    assert under({"NNODES": "1"}, devices=devices)[:2] == (0, devices)


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ("WORLD_SIZE=8", "WORLD_SIZE=8"),
        ("RANK=1 MASTER_ADDR=a", "RANK=1"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1"),
        ("PMIX_RANK=0", "PMIX_RANK=0"),
        ("NODE_RANK=0 NNODES=1", None),
        ("NODE_RANK=0 WORLD_SIZE=1", None),
        ("NODE_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", None),
        ("NODE_RANK=0 LITE_DETECT_CLUSTER=0", None),
        ("RANK=16 NUM_NODES=2708 LOCAL_RANK=0", None),
    ],
)
def test_variables_that_speak_of_others_never_leave_a_job_alone_in_silence(variables, sign, capsys):
    assert under(dict(pair.split("=") for pair in variables.split()), devices=2) == (0, 2, ScriptLauncher)
    said = capsys.readouterr().err
    assert said.startswith(f"Lite: {sign} is set") if sign else not said


@pytest.mark.parametrize(
    ("variables", "flags", "code", "message"),
    [
        ("NODE_RANK=0", [], 2, "set NNODES=1"),
        ("LOCAL_RANK=1", [], 0, "LOCAL_RANK=1 is set"),
        ("NODE_RANK=0", ["--num-nodes=1"], 0, ""),
        ("NODE_RANK=1", [], 2, "`--num-nodes`"),
        ("NODE_RANK=0 NNODES=2", ["--devices=2"], 2, "NNODES=2 makes this one of several"),
    ],
)
def test_nor_do_they_under_lite_run(variables, flags, code, message, monkeypatch, capsys):
    monkeypatch.setattr(
        sys.modules["lite.cli.run"], "run_under_agent", lambda plan, listener: (listener.close(), False)
    )
    os.environ.update(pair.split("=") for pair in variables.split())
    assert main(["run", *flags, __file__]) == code
    said = capsys.readouterr().err
    assert message in said and bool(message) == bool(said)
