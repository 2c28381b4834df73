"""`lite doctor` under a launcher: form the job that a script would get, and measure it."""

import importlib.metadata
import os
import platform
import socket
import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import lite
from lite.core import LightningLite
from lite.runtime.processes import usable_cores

PACKAGES = ("torch", "numpy", "deepspeed", "fairscale", "torch-harmonics", "tensorboard", "safetensors", "torch_xla")
_TIMEOUT_SECONDS = 300
#: By the kind of device: the bytes in the all-reduce, and the side of the matrices that are multiplied.
_EXCHANGED_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_MATRIX_SIDE = {"cpu": 512, "cuda": 4096}
_REPEATS = 5
#: A network file system may show a new file late.
_FOLDER_SECONDS = 5


@dataclass(frozen=True)
class _Findings:
    """One rank's."""

    rank: int
    node_rank: int
    host: str
    device: str
    cores: str
    interface: str
    versions: dict[str, str]
    multiply_seconds: float
    #: Why it cannot use the folder, or "".
    folder_problem: str


def check_allocation(folder: str | None) -> bool:
    """Print the findings from rank 0. Return, on every rank, whether all is well."""
    return bool(LightningLite(timeout=_TIMEOUT_SECONDS).launch(_check, folder))


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _check(job: LightningLite, folder: str | None) -> bool:
    exchange_seconds, sum_is_right = _try_all_reduce(job)
    ranks: list[_Findings] = job.all_concat([_own_findings(job, folder)])
    different_versions = _different_versions(ranks)
    folder_problems = _ranks_by_value(found.folder_problem for found in ranks)
    folder_problems.pop("", None)
    if job.is_global_zero:
        lines = _describe_places(ranks)
        lines += different_versions or [f"Versions: the same on all ranks (torch {torch.__version__})"]
        lines.append(_describe_exchange(job, exchange_seconds) if sum_is_right else "All-reduce: FAILED (wrong sum)")
        lines.append(_describe_slowest(ranks))
        for problem, numbers in folder_problems.items():
            lines.append(f"Folder {folder}: FAILED on rank(s) {numbers} ({problem})")
        if folder is not None and not folder_problems:
            lines.append(f"Folder {folder}: shared by all ranks")
        print("\n".join(lines), flush=True)
    return sum_is_right and not different_versions and not folder_problems


# Measuring


def _own_findings(job: LightningLite, folder: str | None) -> _Findings:
    device = str(job.device)
    if job.device.type == "cuda":
        device += f" ({torch.cuda.get_device_name(job.device)}; {torch.cuda.device_count()} visible)"
    versions = {"lite": lite.__version__, "Python": platform.python_version()}
    versions |= {package: version_of(package) or "none" for package in PACKAGES}
    matrix = torch.ones(_MATRIX_SIDE[job.device.type], _MATRIX_SIDE[job.device.type], device=job.device)
    return _Findings(
        rank=job.global_rank,
        node_rank=job.node_rank,
        host=socket.gethostname(),
        device=device,
        cores=f"{_ranges(usable_cores())}, {torch.get_num_threads()} thread(s)",
        interface=os.environ.get("GLOO_SOCKET_IFNAME", "gloo's choice"),
        versions=versions,
        multiply_seconds=_median_seconds(lambda: matrix @ matrix, job.device),
        folder_problem="" if folder is None else _try_folder(job, Path(folder)),
    )


def _try_all_reduce(job: LightningLite) -> tuple[float, bool]:
    """The time for one, and whether it adds up."""
    values = torch.ones(_EXCHANGED_BYTES[job.device.type] // 4, device=job.device)
    dist.all_reduce(values)
    sum_is_right = bool((values == job.world_size).all())
    values.zero_()
    seconds = _median_seconds(lambda: dist.all_reduce(values), job.device)
    return seconds, all(job.all_concat([sum_is_right]))


def _median_seconds(action: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _try_folder(job: LightningLite, folder: Path) -> str:
    """Each rank writes a file, and must see rank 0's. Return what went wrong on this rank, or ""."""
    name = job.broadcast(f".lite-doctor-{uuid.uuid4().hex}")
    own_file = folder / f"{name}-{job.global_rank}"
    problem = ""
    try:
        own_file.touch()
    except OSError as error:
        problem = f"cannot write there: {error.strerror}"
    first_rank_has_written = job.broadcast(not problem)
    if first_rank_has_written and not problem and not _appears(folder / f"{name}-0"):
        problem = "not shared with rank 0"
    job.barrier()
    with suppress(OSError):
        own_file.unlink()
    return problem


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _FOLDER_SECONDS
    while file.name not in os.listdir(file.parent):  # unlike a lookup, a listing is not answered from NFS's cache
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


# Reporting


def _describe_places(ranks: Sequence[_Findings]) -> list[str]:
    machines = len({found.node_rank for found in ranks})
    lines = [f"One job of {len(ranks)} processes on {machines} machine(s):"]
    for found in ranks:
        lines.append(
            f"  rank {found.rank}: machine {found.node_rank} ({found.host}), {found.device}, cores {found.cores}, "
            f"interface {found.interface}"
        )
    return lines


def _different_versions(ranks: Sequence[_Findings]) -> list[str]:
    lines = []
    for package in ranks[0].versions:
        users = _ranks_by_value(found.versions.get(package, "unknown") for found in ranks)
        if len(users) > 1:
            details = "; ".join(f"{version} on rank(s) {numbers}" for version, numbers in users.items())
            lines.append(f"Versions: FAILED, {package} differs ({details})")
    return lines


def _describe_exchange(job: LightningLite, seconds: float) -> str:
    size = _EXCHANGED_BYTES[job.device.type]
    sent_by_each = 2 * size * (job.world_size - 1) / job.world_size  # as NCCL's own tests count bus bandwidth
    return f"All-reduce of {size >> 20} MiB: {seconds * 1e3:.1f} ms, {sent_by_each / seconds / 1e9:.2f} GB/s per rank"


def _describe_slowest(ranks: Sequence[_Findings]) -> str:
    slowest = max(ranks, key=lambda found: found.multiply_seconds)
    ratio = slowest.multiply_seconds / statistics.median_low(found.multiply_seconds for found in ranks)
    return f"Slowest: rank {slowest.rank} on {slowest.host}, {ratio:.2f} times the median for a matrix product"


def _ranks_by_value(values: Iterable[str]) -> dict[str, str]:
    """For each value, the ranks that have it."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, value in enumerate(values):
        groups[value].append(rank)
    return {value: _ranges(numbers) for value, numbers in groups.items()}


def _ranges(numbers: Iterable[int]) -> str:
    """Of 0, 1, 2 and 5, that is `0-2,5`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
