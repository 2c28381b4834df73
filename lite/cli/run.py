"""`lite run`: start a script's ranks through torchrun's agent."""

import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lite.adapters.elastic import ELASTIC_VARIABLES, AgentPlan
from lite.adapters.environment import COMMAND_LINE, PROFILE_FOLDER, SWITCH
from lite.errors import MisconfigurationException, check_count, choice_name
from lite.precision import precision_name
from lite.profiling.report import TABLE_FILE
from lite.runtime.cluster import LOOPBACK, Cluster
from lite.runtime.detection import (
    DEFAULT_PORT,
    check_for_other_jobs,
    detect_cluster,
    detect_machine,
)
from lite.runtime.devices import choose_accelerator, choose_devices, device_count, parse_devices
from lite.runtime.launch.agent_monitor import run_under_agent
from lite.runtime.launch.network import address_towards, listen, own_addresses, route_to_host
from lite.runtime.processes import environment
from lite.runtime.variables import contradiction, read_number
from lite.strategy import STRATEGIES, make_strategy

_ELASTIC_RESTARTS = 10  # a lost machine uses one up


def run(
    script: str,
    arguments: list[str],
    num_nodes: str | None,
    node_rank: int | None,
    main_address: str | None,
    main_port: int | None,
    max_restarts: int | None,
    profile: bool,
    **flags: str | None,
) -> int:
    """Run this machine's part of the job, and return the exit code. The arguments are the command's flags.

    Those in `flags` fill in what the script's constructor leaves unset.
    """
    if not os.path.isfile(script):
        raise MisconfigurationException(f"There is no script at {script}.")
    machines = _Machines.from_flags(num_nodes, node_rank, main_address, main_port)
    if max_restarts is None:
        max_restarts = _ELASTIC_RESTARTS if machines.is_elastic else 0
    check_count("--max-restarts", max_restarts, least=0)
    processes = _process_count(machines.most, **flags)
    if num_nodes is None and machines.most == 1 and detect_cluster() is None:
        _check_for_other_machines(processes)
    this_machine, listener = machines.listen()
    plan = AgentPlan(
        arguments=["-u", script, *arguments],
        processes=processes,
        min_nodes=machines.fewest,
        max_nodes=machines.most,
        node_rank=this_machine.node_rank,
        address=this_machine.address,
        port=this_machine.port,
        run_id=uuid.uuid4().hex if machines.most == 1 else "lite",  # all machines must give the same
        max_restarts=max_restarts,
        # Any machine may get rank 0, and its name may mean nothing to the others.
        own_address=address_towards(this_machine.address) if machines.is_elastic else None,
    )
    variables = {COMMAND_LINE: json.dumps(flags)}
    if machines.is_elastic:
        variables |= ELASTIC_VARIABLES
    if num_nodes is not None and machines.most == 1:
        variables["NNODES"] = "1"  # the flag says that the job stands alone
    starts_script_once = processes * machines.most == 1
    if starts_script_once:
        variables[SWITCH] = "0"  # the script's own `devices` decides, and Lite starts the ranks
    with environment(**variables), _profiling() if profile else nullcontext():
        failure, was_told_to_stop = run_under_agent(plan, listener)
    if failure is None:
        return 0
    # A script that was started once has printed its own cause, which may lie in a rank that it started.
    has_said_why = starts_script_once and isinstance(failure.error, SystemExit) and not was_told_to_stop
    if not (has_said_why or failure.is_orderly_stop):
        failure.print_last()
    return failure.exit_code


@contextmanager
def _profiling() -> Iterator[None]:
    """Give the ranks a folder, and print the table that rank 0 has left there, however the run ends."""
    folder = Path(time.strftime(f"lite-profile/%Y-%m-%d_%H-%M-%S_{os.getpid()}")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    table = folder / TABLE_FILE
    try:
        with environment(**{PROFILE_FOLDER: str(folder)}):
            yield
    finally:
        missing = "Lite: there is no profile here. Rank 0 writes it on its machine, after a few optimizer steps."
        print(table.read_text() if table.exists() else missing, file=sys.stderr)


def _process_count(
    num_nodes: int, accelerator: str | None, strategy: str | None, devices: str | None, precision: str | None
) -> int:
    """Also checks the flags, so that a mistake shows before any process starts."""
    precision_name(precision)
    wanted = parse_devices(devices)
    kind = choose_accelerator(accelerator, num_nodes > 1 or (device_count(wanted) or 1) > 1)
    strategy = choice_name(strategy or "auto")
    # The script may register a name that is unknown here. If it does not, its ranks report the mistake.
    if strategy in STRATEGIES and not make_strategy(strategy).multi_process:
        if num_nodes > 1:
            raise MisconfigurationException(
                f"`--strategy {strategy}` runs in one process, and contradicts `--num-nodes`."
            )
        if strategy == "single_device" and devices is not None and len(choose_devices(kind, wanted)) > 1:
            raise MisconfigurationException(f"`--strategy {strategy}` contradicts `--devices {devices}`.")
        return 1
    if devices is None and num_nodes == 1:
        return 1
    if isinstance(wanted, int) and not accelerator:
        return wanted  # the script may choose the CPU itself, so the count is not held against this machine's GPUs
    return len(choose_devices(kind, wanted))


@dataclass(frozen=True)
class _Machines:
    """How many machines the job has, which of them this is, and where they meet."""

    fewest: int
    most: int
    #: None in an elastic job, unless it was given.
    node_rank: int | None
    address: str
    port: int

    @classmethod
    def from_flags(cls, sizes: str | None, node_rank: int | None, address: str | None, port: int | None) -> "_Machines":
        """A scheduler that runs this command on each machine fills in the flags that were left out."""
        if port is not None and not 0 < port < 65536:
            raise MisconfigurationException(f"`--main-port {port}` must be from 1 to 65535.")
        fewest, most = _parse_sizes(sizes or "1")
        is_spelled_out = sizes is not None and address is not None and (node_rank is not None or fewest < most)
        scheduled = None if is_spelled_out else _scheduled_machine(most)
        if scheduled is not None:
            if sizes is None:
                fewest = most = scheduled.num_nodes
            elif not fewest <= scheduled.num_nodes <= most:
                problem = f"`--num-nodes {sizes}`, but this command was started on {scheduled.num_nodes} machines"
                raise contradiction(problem, "Make the two agree, or leave `--num-nodes` out")
            node_rank = scheduled.node_rank if node_rank is None else node_rank
            address = address or scheduled.address
            port = port or scheduled.port
        if fewest < most and address is None:
            raise MisconfigurationException(f"`--num-nodes {sizes}` needs `--main-address`.")
        if fewest == most > 1 and (node_rank is None or address is None):
            raise MisconfigurationException(f"`--num-nodes {sizes}` needs `--node-rank` and `--main-address`.")
        if not 0 <= (node_rank or 0) < most:
            raise MisconfigurationException(f"`--node-rank {node_rank}` contradicts `--num-nodes {sizes or most}`.")
        return cls(fewest, most, node_rank, address or LOOPBACK, port or (0 if most == 1 else DEFAULT_PORT))

    @property
    def is_elastic(self) -> bool:
        return self.fewest < self.most

    def listen(self) -> tuple[Cluster, socket.socket | None]:
        """This machine's place, and the socket for the agents' store if this machine hosts it."""
        place = Cluster(num_nodes=self.most, node_rank=self.node_rank or 0, address=self.address, port=self.port)
        if not self.is_elastic or self.node_rank is not None:
            return listen(place)
        if own_addresses(self.address):
            with suppress(MisconfigurationException):  # another agent on this machine hosts it
                return listen(place)
        return replace(place, address=route_to_host(self.address)), None


def _parse_sizes(sizes: str) -> tuple[int, int]:
    """Of `2:4`, that is 2 and 4; of `3`, 3 and 3."""
    fewest, colon, most = sizes.partition(":")
    most = most if colon else fewest
    if not (fewest.strip().isdecimal() and most.strip().isdecimal() and 1 <= int(fewest) <= int(most)):
        raise MisconfigurationException(f"`--num-nodes {sizes}` must be 1 or more, or a range such as 2:4.")
    return int(fewest), int(most)


def _check_for_other_machines(processes: int) -> None:
    """No flag and no scheduler has given a number of machines."""
    # A script that is started once may start as many ranks as WORLD_SIZE says.
    possible = read_number(os.environ, "WORLD_SIZE", 1) if processes == 1 and "NODE_RANK" in os.environ else processes
    note = check_for_other_jobs(Cluster(world_size=possible, local_size=possible))
    if note is not None:
        print(f"Lite: {note}", file=sys.stderr, flush=True)


def _scheduled_machine(num_nodes: int) -> Cluster | None:
    """This machine's place, if srun, mpirun or Kubernetes has started this command on several."""
    running = detect_cluster()
    if running is None:
        return detect_machine(num_nodes)
    if running.world_size == 1:
        return None
    if running.num_nodes > 1 and running.local_size == 1:
        return running
    if running.provisional and "LOCAL_RANK" not in os.environ and running.num_nodes == 1:  # only RANK and WORLD_SIZE
        return replace(running, num_nodes=running.world_size, node_rank=running.global_rank)
    raise contradiction(
        f"{running.started_by} started `lite run` {running.local_size} times on each machine, and each would start "
        "ranks of its own",
        "Start it once on each, or start the script with `python`",
    )
