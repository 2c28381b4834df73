"""How the ranks find each other: at a store that rank 0, or the agent that started them, hosts.

Whatever reaches the store's port can write to it, so Lite's records there are JSON, and never pickles.
"""

import json
import socket
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch.distributed as dist

from lite.adapters import elastic
from lite.adapters.distributed import default_store
from lite.collectives.status import peer_ended_error
from lite.errors import CollectiveError, MisconfigurationException
from lite.runtime.cluster import LOOPBACK, Cluster
from lite.runtime.launch.network import address_towards, listen, route_to_host
from lite.runtime.launch.placement import Placement, RankInfo, check_same_job, place_ranks

_POLL_SECONDS = 0.003
#: How long rank 0 keeps the store open after a refusal, for the ranks that have not read it yet.
_LINGER_SECONDS = 5
_REPORT_AFTER_SECONDS = 60


class Rendezvous(NamedTuple):
    """What a rank has once all have come."""

    #: Its keys are this job's alone.
    store: dist.Store
    place: Placement


def find_other_ranks(
    cluster: Cluster,
    timeout: float,
    listener: socket.socket | None,
    gpus: tuple[str, ...],
    check: Callable[[Cluster], object],
) -> Rendezvous:
    """Wait until every rank has come. If they do not form one job, all of them raise.

    Args:
        cluster: This rank's place, as far as it is known.
        timeout: How long to wait, in seconds.
        listener: The socket that Lite's launcher bound for this rank to host the store on.
        gpus: As in `RankInfo`.
        check: Rank 0 calls it with its final place. It raises if the script cannot run on that layout.
    """
    if dist.is_initialized():
        return _find_ranks_of_own_group(cluster, timeout, check)
    if cluster.world_size == 1:
        return Rendezvous(dist.HashStore(), Placement(cluster, ranks_on_cores=1, remote_address=LOOPBACK))
    address = cluster.address
    if not elastic.agent_hosts_store():
        if cluster.started_by is not None and cluster.global_rank == 0:
            _, listener = listen(replace(cluster, node_rank=0))
        if listener is not None:
            address = listener.getsockname()[0]
        else:
            address = LOOPBACK if cluster.needs_no_network else route_to_host(address)
    clock = _Clock(cluster, timeout)
    own_address = _await_host(cluster, address, clock)
    store = elastic.open_store(address, cluster.port, timeout, listener)
    return _Handshake(store, RankInfo.of_this_process(cluster, own_address, gpus), clock, check).run()


def _find_ranks_of_own_group(cluster: Cluster, timeout: float, check: Callable[[Cluster], object]) -> Rendezvous:
    """The script has called `init_process_group` itself."""
    if (dist.get_rank(), dist.get_world_size()) != (cluster.global_rank, cluster.world_size):
        raise MisconfigurationException(
            f"torch.distributed is already running with {dist.get_world_size()} process(es), but this job "
            f"has {cluster.world_size}. Leave `init_process_group` to Lite."
        )
    arrival = RankInfo.of_this_process(cluster, address_towards(cluster.address) or LOOPBACK, gpus=())
    return _Handshake(default_store(), arrival, _Clock(cluster, timeout), check).run()


class _Clock:
    """Keeps the `timeout` of the rendezvous, and says once what a long wait is for."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._rank = cluster.global_rank
        self._deadline = time.monotonic() + timeout
        self._report_at = time.monotonic() + _REPORT_AFTER_SECONDS

    def is_up(self) -> bool:
        return time.monotonic() > self._deadline

    def report_if_long(self, awaited: str) -> None:
        if time.monotonic() > self._report_at:
            self._report_at = float("inf")
            print(f"Lite: rank {self._rank} has waited {_REPORT_AFTER_SECONDS} s for {awaited}.", file=sys.stderr)


def _await_host(cluster: Cluster, address: str, clock: _Clock) -> str:
    """Return this end's address. TCPStore's own retries overshoot the timeout, and cannot be interrupted."""
    while True:
        try:
            with socket.create_connection((address, cluster.port), timeout=1) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if clock.is_up():
                raise CollectiveError(
                    f"Rank {cluster.global_rank} could not reach rank 0 at {address}:{cluster.port} within "
                    f"`timeout`: {error}. Check MASTER_ADDR, MASTER_PORT and the firewall."
                ) from None
            if cluster.local_rank == 0 or cluster.global_rank == 1:
                clock.report_if_long(f"rank 0 to listen at {address}:{cluster.port}")
            time.sleep(0.05)


class _Handshake:
    """Each rank tells rank 0 about itself, and gets its place or the reason why there is no job.

    torchrun's store outlives a restart, and its restart count can differ between machines. So each rank says hello
    with a random token, and believes only an answer to that token. Rank 0's token becomes the prefix of all keys.
    """

    def __init__(self, store: dist.Store, arrival: RankInfo, clock: _Clock, check: Callable[[Cluster], object]) -> None:
        self._check = check
        self._store = store
        self._arrival = arrival
        self._cluster = arrival.cluster
        self._other_ranks = list(range(1, arrival.cluster.world_size))
        self._clock = clock
        self._token = uuid.uuid4().hex

    def run(self) -> Rendezvous:
        try:
            return self._lead() if self._cluster.global_rank == 0 else self._follow()
        except dist.DistError as error:
            raise peer_ended_error(
                f"Rank {self._cluster.global_rank} lost the connection to rank 0 before the job had started. That "
                "rank has ended or cannot be reached; its own output gives the cause."
            ) from error

    # Rank 0

    def _lead(self) -> Rendezvous:
        try:
            places = place_ranks(self._collect_arrivals())
            self._check(places[0].cluster)
        except (MisconfigurationException, CollectiveError) as refusal:
            self._announce(refusal)
            raise
        for rank in self._other_ranks:
            self._put(f"{self._token}/place/{rank}", asdict(places[rank]))
        self._put(f"{self._token}/refusal", None)
        return Rendezvous(dist.PrefixStore(self._token, self._store), places[0])

    def _collect_arrivals(self) -> list[RankInfo]:
        arrivals = {0: self._arrival}
        missing = self._other_ranks
        while True:
            for rank in missing:
                if self._store.check([f"{self._token}/here/{rank}"]):
                    arrivals[rank] = RankInfo(**self._get_record(f"{self._token}/here/{rank}"))
                    check_same_job(self._cluster, arrivals[rank].cluster)
                else:
                    self._answer(rank)
            missing = [rank for rank in missing if rank not in arrivals]
            if not missing:
                return [arrivals[rank] for rank in sorted(arrivals)]
            if self._clock.is_up():
                raise self._did_not_join(missing)
            self._clock.report_if_long(f"rank(s) {missing} to join")
            time.sleep(_pause_among(len(missing)))

    def _answer(self, rank: int) -> None:
        if self._store.check([f"lite/hello/{rank}"]):
            token = self._store.get(f"lite/hello/{rank}").decode()
            self._store.set(f"lite/answer/{token}", self._token)

    def _announce(self, refusal: Exception) -> None:
        """The store may end with this process, so wait until the others have read why."""
        self._put(f"{self._token}/refusal", [isinstance(refusal, CollectiveError), str(refusal)])
        awaited = self._other_ranks
        if self._clock.is_up():
            awaited = [rank for rank in awaited if self._store.check([f"{self._token}/here/{rank}"])]
        deadline = time.monotonic() + _LINGER_SECONDS
        while awaited and time.monotonic() < deadline:
            for rank in awaited:
                self._answer(rank)
            awaited = [rank for rank in awaited if not self._store.check([f"{self._token}/told/{rank}"])]
            time.sleep(_POLL_SECONDS)

    # The other ranks

    def _follow(self) -> Rendezvous:
        rank = self._cluster.global_rank
        self._store.set(f"lite/hello/{rank}", self._token)
        if not self._await_key(f"lite/answer/{self._token}"):
            raise self._did_not_join([0])
        prefix = self._store.get(f"lite/answer/{self._token}").decode()
        self._put(f"{prefix}/here/{rank}", asdict(self._arrival))
        if not self._await_key(f"{prefix}/refusal"):
            missing = [other for other in self._other_ranks if not self._store.check([f"{prefix}/here/{other}"])]
            raise self._did_not_join(missing or [0])
        refusal = self._get(f"{prefix}/refusal")
        if refusal is not None:
            self._store.set(f"{prefix}/told/{rank}", "")
            is_collective, reason = refusal
            raise CollectiveError(reason) if is_collective else MisconfigurationException(reason)
        place = Placement(**self._get_record(f"{prefix}/place/{rank}"))
        return Rendezvous(dist.PrefixStore(prefix, self._store), place)

    def _await_key(self, key: str) -> bool:
        """The store's own wait cannot be interrupted. The pauses grow, so that many ranks do not flood rank 0."""
        pause = _POLL_SECONDS
        longest_pause = _pause_among(self._cluster.world_size)
        while not self._store.check([key]):
            if self._clock.is_up():
                return False
            time.sleep(pause)
            pause = min(2 * pause, longest_pause)
        return True

    # All ranks

    def _put(self, key: str, content: object) -> None:
        self._store.set(key, json.dumps(content))

    def _get(self, key: str) -> Any:
        try:
            return json.loads(self._store.get(key))
        except ValueError:
            raise MisconfigurationException(
                f"Rank {self._cluster.global_rank} found a record in the job's store that this version of Lite has not "
                "written. Install the same version on every machine, and give each job a MASTER_PORT of its own."
            ) from None

    def _get_record(self, key: str) -> dict[str, Any]:
        """The fields of a `RankInfo` or a `Placement`."""
        fields: dict[str, Any] = self._get(key)
        return fields | {"cluster": Cluster(**fields["cluster"])}

    def _did_not_join(self, ranks: list[int]) -> CollectiveError:
        return CollectiveError(
            f"Rank(s) {ranks} did not join the job at {self._cluster.address}:{self._cluster.port} within `timeout`. "
            "Check that every machine started the script, each with its own NODE_RANK."
        )


def _pause_among(ranks: int) -> float:
    """Between two polls by or about each of these ranks. The store then has as much to do for many as for few."""
    return min(1.0, _POLL_SECONDS * ranks)
