"""Who shares a machine, its cores and its GPUs, worked out from what each rank says of itself. Nothing here talks."""

import os
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lite.errors import MisconfigurationException
from lite.runtime.cluster import LOOPBACK, Cluster
from lite.runtime.launch.network import address_towards, is_loopback
from lite.runtime.processes import usable_cores
from lite.runtime.variables import uneven_machines


@dataclass(frozen=True)
class RankInfo:
    """What a rank tells rank 0 at the rendezvous."""

    #: Its place, as far as its launcher has told it.
    cluster: Cluster
    host: str
    #: The same for all processes that can reach each other on loopback.
    machine: str
    #: The address from which it reaches rank 0.
    address: str
    #: The cores that it may run on.
    cores: Sequence[int]
    #: The ids of the GPUs among which its local rank chooses, where each rank needs one of its own.
    gpus: Sequence[str] = ()

    @classmethod
    def of_this_process(cls, cluster: Cluster, address: str, gpus: tuple[str, ...]) -> "RankInfo":
        return cls(cluster, socket.gethostname(), _machine_id(), address, sorted(usable_cores()), gpus)


@dataclass(frozen=True)
class Placement:
    """What rank 0 answers."""

    cluster: Cluster
    #: How many ranks, this one included, may run on this one's cores.
    ranks_on_cores: int
    #: An address on the network between the machines, which this rank must be able to reach.
    remote_address: str

    def own_address(self) -> str:
        """Where this rank listens for the others. A host's name often resolves to neither loopback nor the network."""
        if self.cluster.num_nodes == 1:
            return LOOPBACK
        return address_towards(self.remote_address) or self.remote_address


def check_same_job(first: Cluster, other: Cluster) -> None:
    """Refuse a rank that describes another job than rank 0 does."""
    if first.provisional or other.provisional:
        if first.world_size != other.world_size:
            raise MisconfigurationException(
                f"Rank 0 expects {first.world_size} processes, but rank {other.global_rank} expects "
                f"{other.world_size}. Give all the same WORLD_SIZE, and each job a MASTER_PORT of its own."
            )
    elif (first.num_nodes, first.local_size) != (other.num_nodes, other.local_size):
        raise MisconfigurationException(
            f"Rank 0 expects {first.num_nodes} x {first.local_size} processes (machines x devices), but rank "
            f"{other.global_rank} expects {other.num_nodes} x {other.local_size}. Pass the same `num_nodes` and "
            "`devices` on every machine."
        )


def place_ranks(arrivals: Sequence[RankInfo]) -> list[Placement]:
    """Every rank's place, by rank, given every rank's arrival. Raises if they cannot form one job."""
    if any(arrival.cluster.provisional for arrival in arrivals):
        arrivals = _with_observed_layout(arrivals)
    _check_own_gpus(arrivals)
    bindings: dict[tuple[str, int], Counter[frozenset[int]]] = defaultdict(Counter)
    for arrival in arrivals:
        bindings[arrival.machine, arrival.cluster.node_rank][frozenset(arrival.cores)] += 1
    # On rank 0's machine its own name may resolve to loopback, so the way to rank 0 says nothing there.
    on_network = [arrival.address for arrival in arrivals if not is_loopback(arrival.address)]
    places = []
    for arrival in arrivals:
        neighbours = bindings[arrival.machine, arrival.cluster.node_rank]
        ranks_on_cores = sum(count for cores, count in neighbours.items() if cores.intersection(arrival.cores))
        needs_other_way = is_loopback(arrival.address) and on_network
        remote_address = on_network[0] if needs_other_way else arrival.address
        places.append(Placement(arrival.cluster, ranks_on_cores, remote_address))
    return places


def _with_observed_layout(arrivals: Sequence[RankInfo]) -> list[RankInfo]:
    """Machines are numbered by their first rank, and a machine's ranks keep the order of the launcher's local ranks."""
    machines: dict[tuple[str, int], list[RankInfo]] = defaultdict(list)
    seen: Counter[tuple[str, int]] = Counter()
    for arrival in arrivals:
        # Containers on the host's network look alike. Each counts its local ranks from 0, and is a machine.
        slot = (arrival.machine, arrival.cluster.local_rank)
        machines[arrival.machine, seen[slot]].append(arrival)
        seen[slot] += 1
    if len({len(members) for members in machines.values()}) > 1:
        counts = ", ".join(f"{len(members)} ({members[0].host})" for members in machines.values())
        raise uneven_machines(arrivals[0].cluster.started_by, counts)
    placed = []
    for node_rank, members in enumerate(machines.values()):
        members.sort(key=lambda member: member.cluster.local_rank)
        for local_rank, member in enumerate(members):
            cluster = replace(
                member.cluster,
                local_size=len(members),
                local_rank=local_rank,
                num_nodes=len(machines),
                node_rank=node_rank,
                provisional=False,
            )
            placed.append(replace(member, cluster=cluster))
    return sorted(placed, key=lambda arrival: arrival.cluster.global_rank)


def _check_own_gpus(arrivals: Sequence[RankInfo]) -> None:
    """A rank that sees one GPU cannot tell by itself whether the launcher bound it to that, or there is no other."""
    users: dict[tuple[str, str], int] = {}
    for arrival in arrivals:
        if not arrival.gpus:
            continue
        rank = arrival.cluster.global_rank
        gpu = arrival.gpus[arrival.cluster.local_rank % len(arrival.gpus)]
        first_user = users.setdefault((arrival.machine, gpu), rank)
        if first_user != rank:
            raise MisconfigurationException(
                f"Ranks {first_user} and {rank} would share one GPU on {arrival.host}, where rank {rank} sees "
                f"{len(arrival.gpus)}, and NCCL needs one for each. Start fewer processes per machine, check "
                "CUDA_VISIBLE_DEVICES, or pass `accelerator='cpu'`."
            )


def _machine_id() -> str:
    """Names can repeat, and containers on one kernel can each have a network of their own."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # Linux only
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)
