"""Several machines, and jobs that something else starts."""

import os
import random
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest
import torch

from lite.collectives.watchdog import CLOCK_SCALE
from tests.checkpoint.test_autosave import train
from tests.launch.preloaded import run_python, started
from tests.support import ROOT, assert_close, forked, wait_until, write_script

SCRIPT = """
    import os, pathlib, sys
    import torch
    from lite import LightningLite

    def work(lite):
        model = lite.setup(torch.nn.Linear(1, 1, bias=False))
        while True:
            model.zero_grad()
            lite.backward(model(torch.tensor([float(lite.global_rank)])).sum())
            if "FOREVER" not in os.environ:
                return lite.all_gather(lite.node_rank).tolist(), model.weight.grad.item()
            pathlib.Path(os.environ["FOREVER"]).touch()

    lite = LightningLite("cpu", **eval(sys.argv[1]))
    sys.stdout.write(f"result {lite.launch(work)}\\n")
"""
RESTARTED = """
    import os, signal, sys
    import torch
    from lite import LightningLite
    from tests.checkpoint.test_autosave import train

    def at_step(lite, step):
        if step == 6 and lite.global_rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    lite = LightningLite("cpu")
    lite.save(lite.launch(train, "saves", every=4, at_step=at_step), "weights.pt")
"""


def free_port():
    """Below the range from which the kernel hands ports out, so that no connection takes it before the job does."""
    while True:
        port = random.SystemRandom().randrange(10_000, 15_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def run_side_by_side(script, options, environments, namespaces=(None, None), meanwhile=lambda: None):
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(started(script, repr(option), env=env, namespace=namespace))
            for option, env, namespace in zip(options, environments, namespaces, strict=True)
        ]
        meanwhile()
        return [(job.output(), job.returncode) for job in jobs]


def by_hand(address="127.0.0.1", **more):
    port = free_port()
    return [{"MASTER_ADDR": address, "MASTER_PORT": port, "NODE_RANK": node} | more for node in range(2)]


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a veth pair. Yields their names."""
    names = [f"lite{os.getpid()}{side}" for side in "ab"]

    def ip(command):
        return subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=30).stdout

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {error}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.99.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        # Until a link has its carrier, RPC does not find its address.
        wait_until(lambda: all(b"state UP" in ip(f"-n {name} link show wire") for name in names))
        yield names


def test_two_hosts_by_hand(two_hosts, tmp_path):
    options = [{"num_nodes": 2, "devices": 2, "strategy": "ddp_fork"}] * 2
    results = run_side_by_side(write_script(tmp_path, SCRIPT), options, by_hand("10.99.0.1"), two_hosts)
    # Before it, torch may warn that the hosts have no names.
    assert [(output.splitlines()[-1], code) for output, code in results] == [("result ([0, 0, 1, 1], 1.5)", 0)] * 2


def test_two_hosts_under_lite_run(two_hosts, tmp_path):
    source = """
        from lite import LightningLite

        lite = LightningLite("cpu")
        lite.launch()
        print("result", (lite.all_gather(lite.node_rank).tolist(), float(lite.all_reduce(lite.global_rank))))
    """
    flags = ["--num-nodes=2", "--devices=1", "--main-address=10.99.0.1", write_script(tmp_path, source)]
    with started("-m", "lite", "run", "--node-rank=1", *flags, namespace=two_hosts[1]) as other:
        first = run_python("-m", "lite", "run", "--node-rank=0", *flags, namespace=two_hosts[0])
        assert "result ([0, 1], 0.5)" in first.stdout
        assert "result ([0, 1], 0.5)" in other.output()


def test_a_cut_link_ends_both_sides(two_hosts, tmp_path):
    timeout = 8
    cut = []

    def cut_the_link():
        wait_until((tmp_path / "training").exists)
        subprocess.run(["ip", "-n", two_hosts[0], "link", "set", "wire", "down"], check=True, timeout=30)
        cut.append(time.monotonic())

    options = [{"num_nodes": 2, "timeout": timeout}] * 2
    environments = by_hand("10.99.0.1", FOREVER=tmp_path / "training")
    results = run_side_by_side(write_script(tmp_path, SCRIPT), options, environments, two_hosts, cut_the_link)
    assert time.monotonic() - cut[0] < timeout + 2  # the processes take a moment to exit
    for output, code in results:
        assert code != 0 and "CollectiveError" in output and "backward at" in output, output


def test_machines_that_disagree_about_the_job(tmp_path):
    options = [{"num_nodes": 2}, {"num_nodes": 3}]
    for output, code in run_side_by_side(write_script(tmp_path, SCRIPT), options, by_hand()):
        assert code != 0 and "Rank 0 expects 2 x 1 processes (machines x devices), but rank 1 expects 3 x 1" in output


@pytest.mark.parametrize(("node", "message"), [(0, r"Rank\(s\) \[1\] did not join"), (1, "could not reach rank 0")])
def test_a_machine_that_never_comes(node, message):
    os.environ.update({name: str(value) for name, value in by_hand()[node].items()})
    with pytest.raises(RuntimeError, match=message):
        forked(devices=1, num_nodes=2, timeout=1).launch(print)


@pytest.mark.parametrize("starter", ["slurm", "mpi"])
def test_ranks_that_a_scheduler_started(starter, tmp_path):
    def variables(rank):
        if starter == "mpi":
            values = {"SIZE": 2, "RANK": rank, "LOCAL_SIZE": 2, "LOCAL_RANK": rank}
            job = {"PMIX_NAMESPACE": os.getpid()}
            return job | {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}
        values = {"JOB_ID": os.getpid(), "STEP_ID": 0, "NTASKS": 2, "PROCID": rank, "LOCALID": rank}
        return {f"SLURM_{name}": value for name, value in values.items()}

    results = run_side_by_side(write_script(tmp_path, SCRIPT), [{"devices": 2}] * 2, map(variables, range(2)))
    assert results == [("result ([0, 0], 0.5)\n", 0)] * 2


def test_a_killed_rank_comes_back_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    torchrun += ["--run-path", "--start-method=fork"]  # four ranks start in all, and these need not import torch
    script = write_script(tmp_path, RESTARTED)
    output = run_python(*torchrun, "--max-restarts=1", script, cwd=tmp_path, env={"PYTHONPATH": ROOT}).stdout
    assert "resumed from" in output and "step-000000004" in output
    assert_close(torch.load(tmp_path / "weights.pt"), forked().launch(train, tmp_path / "undisturbed"))


LIGHT = """
    import os, sys, time
    import torch
    from lite import LightningLite

    lite = LightningLite("cpu", **eval(sys.argv[1]))
    lite.launch()
    sys.stdout.write(f"place {lite.strategy.job.mesh.world_size} {lite.node_rank} {lite.local_rank}\\n")
    if "DIES" in os.environ:
        os._exit(7)
    if "WAITS" in os.environ:  # as over NCCL, which does not notice that a peer is gone
        with lite._lite_job.channel.watchdog.tracker.waiting("backward"):
            time.sleep(600)
"""


def test_ranks_find_out_who_shares_a_machine(two_hosts, tmp_path):
    script = write_script(tmp_path, LIGHT)
    job = {"WORLD_SIZE": 4, "MASTER_ADDR": "10.99.0.1"}
    results = run_side_by_side(script, [{"devices": 2}] * 4, [job | {"RANK": rank} for rank in range(4)], two_hosts * 2)
    expected = [(f"place 4 {rank % 2} {rank // 2}", 0) for rank in range(4)]
    assert [(output.splitlines()[-1], code) for output, code in results] == expected


def test_what_only_the_rendezvous_can_refuse_is_refused_on_every_rank(tmp_path):
    job = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environments = [job | {"RANK": rank} for rank in range(3)]
    for output, code in run_side_by_side(write_script(tmp_path, LIGHT), [{"devices": 2}] * 3, environments, [None] * 3):
        assert code == 1 and "asks for 2 process(es) per machine, but the launcher started 3" in output, output


def test_a_wait_that_the_backend_would_not_end_ends_when_a_rank_is_gone(tmp_path):
    job = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), CLOCK_SCALE: 0.1}
    environments = [job | {"RANK": rank, "DIES" if rank == 2 else "WAITS": 1} for rank in range(3)]
    results = run_side_by_side(write_script(tmp_path, LIGHT), [{}] * 3, environments, [None] * 3)
    for output, code in results[:2]:
        assert code == 1 and f"Rank 2 on {socket.gethostname()} has ended or cannot be reached" in output, output


def test_each_pod_starts_its_own_ranks(tmp_path):
    pod = {"KUBERNETES_SERVICE_HOST": "k", "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    script = write_script(tmp_path, LIGHT)
    results = run_side_by_side(script, [{"devices": 2}] * 2, [pod | {"RANK": index} for index in range(2)])
    for index, (output, code) in enumerate(results):
        assert code == 0 and all(f"place 4 {index} {local_rank}" in output for local_rank in range(2)), output
