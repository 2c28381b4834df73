"""Who am I, and where are the others? Read from the variables of torchrun, SLURM, MPI or Kubernetes.

A launcher starts either every rank (`detect_cluster`), or one process on each machine (`detect_machine`), which then
starts that machine's ranks. What the variables leave open, the ranks find out at the rendezvous.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lite.adapters.environment import COMMAND_LINE, OWN_LAUNCH, detection_is_off
from lite.errors import MisconfigurationException
from lite.runtime import slurm
from lite.runtime.cluster import LOOPBACK, Cluster
from lite.runtime.other_machines import (
    RANKS_WITHOUT_SIZE,
    machines_implied,
    sign_of_other_machines,
    stray_rank_variable,
)
from lite.runtime.variables import (
    Variables,
    contradiction,
    first_number,
    port_for,
    read_number,
    read_port,
    uneven_machines,
)

DEFAULT_PORT = 29500
_IF_ALONE = "If it is meant to stand alone, set NNODES=1."


class _MpiNames(NamedTuple):
    size: str
    rank: str
    local_size: str
    local_rank: str


_MPI_VARIABLES = (
    _MpiNames(*(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _MpiNames(*(f"MV2_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _MpiNames("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # MPICH and Intel MPI
)


def detect_cluster(env: Variables = os.environ) -> Cluster | None:
    """The job that something else started this process in, if there is one."""
    if _ignores_variables(env):
        return None
    if not _has_torch_variables(env):
        return _from_scheduler(env)
    # A container's hook or a wrapper script may have copied these from the scheduler, whose own say more.
    is_copy = "LOCAL_WORLD_SIZE" not in env and _scheduler_size(env) == read_number(env, "WORLD_SIZE") > 1
    if is_copy:
        return _from_scheduler(env)
    return _from_torch_variables(env)


def detect_machine(num_nodes: int = 1, env: Variables = os.environ) -> Cluster | None:
    """This machine's place, as if it had one rank, where Kubernetes has started one process on each of several.

    Args:
        num_nodes: The script's. It counts where the variables give no number.
        env: The variables.
    """
    if _ignores_variables(env) or not is_pod(env):
        return None
    # No operator sets NODE_RANK, and beside it WORLD_SIZE may count processes. So the script gives `num_nodes`.
    if "NODE_RANK" in env and (num_nodes > 1 or "PET_NNODES" not in env):
        return None
    address = env.get("MASTER_ADDR", env.get("PET_MASTER_ADDR", "")).strip()
    if ":" in env.get("PET_NNODES", ""):
        sizes = env["PET_NNODES"]
        raise contradiction(f"PET_NNODES={sizes} asks for an elastic job", "Start the script with torchrun")
    # Kubeflow's WORLD_SIZE counts pods, unless it sets PET_NNODES as well.
    count = first_number(env, "PET_NNODES", "WORLD_SIZE")
    index = first_number(env, "PET_NODE_RANK", "RANK", "JOB_COMPLETION_INDEX")
    if count is None and num_nodes > 1:
        count = num_nodes
    if count is None and address and "JOB_COMPLETION_INDEX" in env:
        raise contradiction("This pod is one of an indexed job, but not of how many", "Set WORLD_SIZE to their number")
    if count is None or count == 1 or (index is None and not address):
        return None
    if index is None or not address:
        raise contradiction(f"This pod is one of {count}, but lacks its RANK or MASTER_ADDR", "Set both on every pod")
    if index >= count or num_nodes not in (1, count):
        raise contradiction(f"This is pod {index} of {count}, with `num_nodes={num_nodes}`", "Make them agree")
    port = read_port(env, read_port(env, DEFAULT_PORT, "PET_MASTER_PORT"))
    return Cluster(count, index, num_nodes=count, node_rank=index, address=address, port=port)


def own_cluster(local_size: int, num_nodes: int, env: Variables = os.environ) -> Cluster:
    """The place of this machine's first rank, in a job whose processes Lite starts."""
    machine = detect_machine(num_nodes, env) or _machine_by_hand(local_size, num_nodes, env)
    return replace(
        machine,
        world_size=machine.num_nodes * local_size,
        global_rank=machine.node_rank * local_size,
        local_size=local_size,
    )


def check_agreement(cluster: Cluster, local_size: int | None, num_nodes: int) -> None:
    """Refuse arguments that contradict the job that is already running."""
    if local_size not in (None, cluster.local_size):
        raise contradiction(
            f"`devices` asks for {local_size} process(es) per machine, but {cluster.started_by} started "
            f"{cluster.local_size}",
            "Make the two agree, or leave `devices` out",
        )
    if num_nodes not in (1, cluster.num_nodes):
        raise contradiction(
            f"`num_nodes={num_nodes}`, but {cluster.started_by} started the job on {cluster.num_nodes}",
            "Make the two agree, or leave `num_nodes` out",
        )


def check_for_other_jobs(cluster: Cluster, env: Variables = os.environ) -> str | None:
    """Refuse a job that would train apart from the other machines or tasks that the variables speak of.

    Return a note about a variable that may as well be a stray one, or about a job that may have shrunk.
    """
    if _ignores_variables(env) or env.get("NNODES") == "1":
        return None
    if cluster.started_by is not None:
        started = max(_scheduler_size(env), machines_implied(env)[0])
        parts = first_number(env, "GROUP_WORLD_SIZE", "CROSS_SIZE") or cluster.world_size
        if parts >= started or not _has_torch_variables(env) or COMMAND_LINE in env:  # `lite run` has checked
            return None
        problem = f"The variables speak of {started} tasks or machines, but this job spans {parts} of them"
        if parts > 1 or env.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":  # as an elastic job may
            return f"{problem.lower()}."
        raise _trains_apart(problem, "start it with `lite run`, or give torchrun `--nnodes` and a common address")
    if slurm.may_have_left_its_step(env):
        problem = f"`srun --pty` has started {slurm.task_count(env) - 1} more task(s), which cannot join this one"
        raise _trains_apart(problem, "leave `--pty` out")
    if cluster.num_nodes > 1:
        return None
    fix = "pass `num_nodes`, or `--num-nodes`, `--node-rank` and `--main-address` to `lite run`"
    if sign := sign_of_other_machines(env, cluster.world_size):
        raise _trains_apart(f"{sign} makes this one of several machines, but the job has `num_nodes=1`", fix)
    if stray := stray_rank_variable(env, cluster.world_size):
        return f"{stray} is set, but this job stands alone. For one job on several machines, {fix}. {_IF_ALONE}"
    return None


def _trains_apart(problem: str, fix: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{problem}, so each would train a model of its own. For one job, {fix}. {_IF_ALONE}"
    )


# Who started this process


def _ignores_variables(env: Variables) -> bool:
    return detection_is_off(env) or OWN_LAUNCH in env


def is_pod(env: Variables = os.environ) -> bool:
    return any(name in env for name in ("KUBERNETES_SERVICE_HOST", "PET_NNODES", "JOB_COMPLETION_INDEX"))


def _has_torch_variables(env: Variables) -> bool:
    """Whether RANK and WORLD_SIZE count processes. Without LOCAL_RANK they may count machines."""
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return False
    if "LOCAL_RANK" in env:
        return True
    counts_machines = is_pod(env) or "NODE_RANK" in env
    return not counts_machines and read_number(env, "WORLD_SIZE") > 1


def _mpi_names(env: Variables) -> _MpiNames | None:
    for names in _MPI_VARIABLES:
        # `srun --mpi=pmi2` sets PMI's size and rank too, but not MPICH's local ones.
        if names.size in env and names.rank in env and (names.local_size in env or not slurm.is_task(env)):
            return names
    return None


def _scheduler_size(env: Variables) -> int:
    """How many processes MPI or SLURM has started, or 0."""
    names = _mpi_names(env)
    if names is not None:
        return read_number(env, names.size)
    return slurm.task_count(env) if slurm.is_task(env) else 0


# Each launcher's variables


def _machine_by_hand(local_size: int, num_nodes: int, env: Variables) -> Cluster:
    if num_nodes == 1:
        return Cluster()
    missing = [name for name in ("MASTER_ADDR", "NODE_RANK") if name not in env]
    if missing:
        raise MisconfigurationException(
            f"`num_nodes={num_nodes}` needs {' and '.join(missing)} in the environment of each machine. "
            "Set MASTER_ADDR to node 0's address and NODE_RANK to 0, 1, ..., or start with torchrun or srun."
        )
    node_rank = read_number(env, "NODE_RANK")
    size = local_size * num_nodes
    if node_rank >= num_nodes:
        raise MisconfigurationException(f"NODE_RANK={node_rank} contradicts `num_nodes={num_nodes}`. Count from 0.")
    # Kubernetes operators count nodes.
    if not detection_is_off(env) and read_number(env, "WORLD_SIZE", size) not in (size, num_nodes):
        raise contradiction(
            f"WORLD_SIZE={env['WORLD_SIZE']} contradicts {num_nodes} nodes of {local_size} devices", "Unset it"
        )
    address = env["MASTER_ADDR"].strip()
    return Cluster(num_nodes=num_nodes, node_rank=node_rank, address=address, port=read_port(env, DEFAULT_PORT))


def _from_torch_variables(env: Variables) -> Cluster:
    """torchrun's, which Accelerate's launcher runs, and which DeepSpeed's and many wrapper scripts imitate."""
    size = read_number(env, "WORLD_SIZE")
    local_size = first_number(env, "LOCAL_WORLD_SIZE")
    starter = "the launcher" if local_size is None else "torchrun"
    machines = first_number(env, "GROUP_WORLD_SIZE")
    layout_adds_up = local_size is not None and machines in (None, size / max(local_size, 1))
    return _checked_cluster(
        starter,
        env,
        size=size,
        rank=read_number(env, "RANK"),
        local_size=local_size if layout_adds_up else None,
        local_rank=first_number(env, "LOCAL_RANK"),
        node_rank=first_number(env, "GROUP_RANK"),
        first_host=LOOPBACK if local_size is None and "LOCAL_RANK" in env else None,
    )


def _from_scheduler(env: Variables) -> Cluster | None:
    # mpirun inside an allocation runs under a SLURM step of its own, so its variables come first.
    names = _mpi_names(env)
    if names is not None:
        return _from_mpi(env, names)
    if slurm.is_task(env):
        return _from_slurm(env)
    for name in RANKS_WITHOUT_SIZE:
        if name in env and (read_number(env, name) > 0 or read_number(env, "MPI_LOCALNRANKS") > 1):
            raise contradiction(
                f"{name}={env[name]} says that this process is one of several, but no variable says of how many",
                "Set RANK, WORLD_SIZE and MASTER_ADDR for each",
            )
    return None


def _from_mpi(env: Variables, names: _MpiNames) -> Cluster | None:
    size = read_number(env, names.size)
    local_size = first_number(env, names.local_size)
    if size == 1 and local_size is None:
        return None
    port = DEFAULT_PORT
    if size == local_size:
        port = port_for(env.get("PMIX_NAMESPACE") or str(_starting_process(names.rank)))
    return _checked_cluster(
        "MPI",
        env,
        size=size,
        rank=read_number(env, names.rank),
        local_size=local_size,
        local_rank=first_number(env, names.local_rank),
        default_port=port,
    )


def _starting_process(rank_variable: str) -> int:
    """The nearest ancestor that has no rank itself. Wrapper scripts may lie between it and this process."""
    ancestor = os.getppid()
    with suppress(OSError):
        while f"\0{rank_variable}=".encode() in b"\0" + Path(f"/proc/{ancestor}/environ").read_bytes():
            fields_after_name = Path(f"/proc/{ancestor}/stat").read_text().rpartition(")")[2].split()
            ancestor = int(fields_after_name[1])
    return ancestor


def _from_slurm(env: Variables) -> Cluster:
    counts = slurm.tasks_per_node(env)
    if len(set(counts)) > 1:
        raise uneven_machines("SLURM", f"{', '.join(map(str, counts))} (see `--ntasks-per-node`)")
    return _checked_cluster(
        "SLURM",
        env,
        size=slurm.task_count(env),
        rank=read_number(env, "SLURM_PROCID"),
        local_size=counts[0],
        local_rank=first_number(env, "SLURM_LOCALID"),
        node_rank=first_number(env, "SLURM_NODEID"),
        first_host=slurm.first_host(env),
        default_port=port_for(slurm.step_name(env)),
    )


def _checked_cluster(
    starter: str,
    env: Variables,
    *,
    size: int,
    rank: int,
    local_size: int | None,
    local_rank: int | None,
    node_rank: int | None = None,
    first_host: str | None = None,
    default_port: int = DEFAULT_PORT,
) -> Cluster:
    """Check what `starter` says, and fill in what it leaves open. MASTER_ADDR and MASTER_PORT come first."""
    is_one_machine = size in (1, local_size)
    is_complete = None not in (local_size, local_rank, node_rank)
    if not local_size or size % local_size:
        # If the machines differ, some ranks cannot tell. At the rendezvous all of them raise together.
        is_complete = False
        local_size = size
    if local_rank is None:
        local_rank = rank % max(local_size, 1)
    if not (rank < size and local_rank < local_size):
        raise contradiction(
            f"{starter}'s variables do not fit together: rank {rank} of {size}, local rank {local_rank} of "
            f"{local_size}",
            "Count from 0",
        )
    address = env.get("MASTER_ADDR", "").strip() or (LOOPBACK if is_one_machine else first_host)
    if not address:
        raise contradiction(
            f"A job of {size} processes under {starter} needs MASTER_ADDR", "Set it to the address of rank 0's machine"
        )
    return Cluster(
        world_size=size,
        global_rank=rank,
        local_size=local_size,
        local_rank=local_rank,
        num_nodes=size // local_size,
        node_rank=node_rank if is_complete and node_rank is not None else rank // local_size,
        address=address,
        port=read_port(env, default_port),
        started_by=starter,
        provisional=not (is_complete or is_one_machine),
    )
