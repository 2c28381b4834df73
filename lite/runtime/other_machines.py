"""Variables that speak of other machines or processes, although no launcher that Lite knows has set them."""

from lite.runtime.variables import Variables, read_number

#: What launch scripts and cloud services call the number of machines.
_MACHINE_COUNTS = ("NNODES", "NUM_NODES", "NODE_COUNT", "PET_NNODES", "GROUP_WORLD_SIZE", "AWS_BATCH_JOB_NUM_NODES")
_MACHINE_NUMBERS = ("NODE_RANK", "GROUP_RANK", "PET_NODE_RANK", "MACHINE_RANK", "AWS_BATCH_JOB_NODE_INDEX")
#: Some launchers give one of these, and leave the size to an MPI library.
RANKS_WITHOUT_SIZE = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")


def _numbers(env: Variables, *names: str) -> dict[str, int]:
    """These names may mean something else here, so a value that is no number is no mistake."""
    return {name: int(env[name]) for name in names if env.get(name, "").strip().isdecimal()}


def machines_implied(env: Variables) -> tuple[int, str]:
    """The fewest machines that the variables allow, and the assignment that says so."""
    numbers = _numbers(env, *_MACHINE_NUMBERS)
    if not numbers:  # a count alone, such as NUM_NODES, may be a graph's
        return 1, ""
    fewest = {name: number + 1 for name, number in numbers.items()} | _numbers(env, *_MACHINE_COUNTS)
    name = max(fewest, key=fewest.__getitem__)
    return fewest[name], f"{name}={env[name]}"


def sign_of_other_machines(env: Variables, processes: int) -> str | None:
    """An assignment which makes this machine, with a job of so many processes, one of several."""
    machines, assignment = machines_implied(env)
    if machines > 1:
        return assignment
    if "NODE_RANK" not in env:
        return None
    read_number(env, "NODE_RANK")
    world_size = read_number(env, "WORLD_SIZE", 1)
    if world_size not in (1, processes):
        return f"WORLD_SIZE={world_size}"
    # The first machine of several cannot be told from an only one, unless some variable gives their number.
    is_only_machine = 1 in _numbers(env, *_MACHINE_COUNTS, "SLURM_NNODES", "WORLD_SIZE").values()
    if is_only_machine or env.get("LOCAL_WORLD_SIZE") == str(world_size):
        return None
    return "NODE_RANK=0"


def stray_rank_variable(env: Variables, processes: int) -> str | None:
    """An assignment that belongs to a rank of some job, though no other variable bears that out."""
    world_size = _numbers(env, "WORLD_SIZE").get("WORLD_SIZE")
    if world_size not in (None, 1, processes):
        return f"WORLD_SIZE={world_size}"
    suspects: dict[str, int] = {}
    if "SLURM_PROCID" not in env and "PMI_SIZE" not in env:
        suspects |= _numbers(env, *RANKS_WITHOUT_SIZE)
    if "MASTER_ADDR" in env and world_size != 1:  # without an address, RANK may be a matrix's
        suspects |= _numbers(env, "RANK")
    suspects |= {name: number for name, number in _numbers(env, "LOCAL_RANK").items() if number > 0}
    return next((f"{name}={number}" for name, number in suspects.items()), None)
