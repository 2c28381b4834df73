"""A job listens only on the address that it uses, and reads no pickles from its store."""

import json
import pickle
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from lite import MisconfigurationException
from lite.adapters import elastic
from lite.runtime.cluster import Cluster
from lite.runtime.launch import network, rendezvous
from lite.runtime.launch.placement import RankInfo
from tests.launch.preloaded import started
from tests.launch.test_machines import free_port, two_hosts  # noqa: F401
from tests.support import write_script

SCRIPT = """
    import contextlib, json, os, pathlib, socket, sys
    from lite import LightningLite

    def listening_addresses(processes):
        files = set()
        for link in (link for pid in processes for link in pathlib.Path(f"/proc/{pid}/fd").iterdir()):
            with contextlib.suppress(OSError):
                files.add(os.readlink(link))
        for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
            for row in map(str.split, open(f"/proc/self/net/{table}")):
                if row[3] == "0A" and f"socket:[{row[9]}]" in files:
                    packed = bytes.fromhex(row[1].partition(":")[0])
                    words = [packed[start : start + 4][::-1] for start in range(0, len(packed), 4)]
                    yield socket.inet_ntop(family, b"".join(words))

    def work(lite):
        lite.barrier()
        has_starter = "LITE_RUN_OPTIONS" in os.environ or lite.strategy.start_method in ("fork", "spawn")
        found = sorted(set(listening_addresses([os.getpid(), os.getppid()] if has_starter else [os.getpid()])))
        pathlib.Path(f"rank-{lite.global_rank}").write_text(json.dumps(found))
        lite.barrier()

    if __name__ == "__main__":
        LightningLite("cpu", **eval(sys.argv[1])).launch(work)
"""
NODES = range(2)


def by_hand(address, port, strategy="ddp_fork"):
    variables = {"MASTER_ADDR": address, "MASTER_PORT": port}
    return [([], {"strategy": strategy, "num_nodes": 2}, variables | {"NODE_RANK": node}) for node in NODES]


def under_lite_run(address, port, sizes="2"):
    flags = ["-m", "lite", "run", f"--num-nodes={sizes}", f"--main-address={address}", f"--main-port={port}"]
    return [(flags if ":" in sizes else [*flags, f"--node-rank={node}"], {}, {}) for node in NODES]


def under_slurm(address, port):
    job = {
        "SLURM_NTASKS": 2,
        "SLURM_NNODES": 2,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NODELIST": address,
        "MASTER_PORT": port,
    }
    return [([], {}, job | {"SLURM_PROCID": node, "SLURM_NODEID": node, "SLURM_LOCALID": 0}) for node in NODES]


def under_mpi(address, port):
    job = {"PMI_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": port}
    return [([], {}, job | {"PMI_RANK": node}) for node in NODES]


#: Each gives the command, the constructor's arguments and the variables of two machines.
LAUNCHERS = {
    "fork": by_hand,
    "script": lambda address, port: by_hand(address, port, "ddp"),
    "spawn": lambda address, port: by_hand(address, port, "ddp_spawn"),
    "rpc": lambda address, port: by_hand(address, port, "rpc"),
    "static": under_lite_run,
    "elastic": lambda address, port: under_lite_run(address, port, "2:3"),
    "slurm": under_slurm,
    "mpi": under_mpi,
}


def listeners_by_rank(machines, folder, namespaces=(None, None)):
    script = write_script(folder, SCRIPT)
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(started(*command, script, repr(options), env=env, cwd=folder, namespace=namespace))
            for (command, options, env), namespace in zip(machines, namespaces, strict=False)
        ]
        outputs = [job.output(120) for job in jobs]
        assert not any(job.returncode for job in jobs), "\n".join(outputs)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*"))]


@pytest.mark.parametrize("launcher", ["fork", "mpi", "static"])
def test_two_machines_on_loopback(launcher, tmp_path):
    assert listeners_by_rank(LAUNCHERS[launcher]("127.0.0.1", free_port()), tmp_path) == [["127.0.0.1"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork", "rpc"])
def test_one_machine_keeps_off_its_network(strategy, two_hosts, tmp_path):  # noqa: F811
    machine = ([], {"strategy": strategy, "devices": 2}, {"MASTER_ADDR": "10.99.0.1"})
    assert listeners_by_rank([machine], tmp_path, two_hosts) == [["127.0.0.1"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_machines_on_a_network(launcher, two_hosts, tmp_path):  # noqa: F811
    found = listeners_by_rank(LAUNCHERS[launcher]("10.99.0.1", 29500), tmp_path, two_hosts)
    assert sorted(found) == [["10.99.0.1"], ["10.99.0.2"]]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["fork", "static"])
def test_an_address_that_does_not_say_where_to_listen(launcher, two_hosts, tmp_path):  # noqa: F811
    first, _ = LAUNCHERS[launcher]("0.0.0.0", 29500)
    _, second = LAUNCHERS[launcher]("10.99.0.1", 29500)
    assert listeners_by_rank([first, second], tmp_path, two_hosts) == [["10.99.0.1"], ["10.99.0.2"]]


def test_a_name_that_is_loopback_to_its_own_machine(monkeypatch):
    monkeypatch.setattr(network, "own_addresses", lambda name: ["127.0.1.1"])
    monkeypatch.setattr(network, "_interfaces", lambda: {"lo": "127.0.0.1", "eth": "10.0.0.1", "ib": "10.1.0.1"})
    monkeypatch.setattr(network, "_default_interfaces", lambda: ["eth"])
    assert network.listening_address("node0") == "10.0.0.1"
    monkeypatch.setattr(network, "_default_interfaces", list)
    with pytest.raises(MisconfigurationException, match="cannot tell where to listen"):
        network.listening_address("node0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib")
    assert network.listening_address("node0") == "10.1.0.1"


def test_a_pickle_in_the_store_is_not_read():
    cluster = Cluster(world_size=2, local_size=2)
    store = dist.HashStore()
    own = RankInfo.of_this_process(cluster, "127.0.0.1", ())
    handshake = rendezvous._Handshake(store, own, rendezvous._Clock(cluster, timeout=0), print)
    store.set(f"{handshake._token}/here/1", pickle.dumps(own))
    store.set(f"{handshake._token}/told/1", "")
    with pytest.raises(MisconfigurationException, match="has not written"):
        handshake.run()


def test_the_elastic_agents_state_holds_only_plain_records():
    loads = elastic._AgentStateUnpickler.in_place_of(pickle).loads
    state = dynamic_rendezvous._RendezvousState()
    state.last_heartbeats[dynamic_rendezvous._NodeDesc("a", 1, 0)] = datetime.now(UTC)
    assert vars(loads(pickle.dumps(state))) == vars(state)
    with pytest.raises(pickle.UnpicklingError, match="no part of the agents' state"):
        loads(pickle.dumps(print))
