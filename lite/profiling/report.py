"""The table that ends a profiled run, and the setting that is most likely to help."""

from statistics import fmean
from typing import NamedTuple

from lite.profiling.phases import Phase
from lite.runtime.job import Job

#: In the profile's folder.
TABLE_FILE = "table.txt"
#: A cost below this share of a step is not worth a change.
_WORTH_A_CHANGE = 0.15


class Measured(NamedTuple):
    """One rank's profile."""

    rank: int
    #: Per step.
    seconds: dict[Phase, float]
    peak_bytes: int
    #: The share of padding in its batches, where they have a mask.
    padding: float | None

    @property
    def busy(self) -> float:
        """The seconds of a step in which it neither waits nor saves."""
        return sum(self.seconds.values()) - self.seconds[Phase.WAITING] - self.seconds[Phase.CHECKPOINTS]


def table(ranks: list[Measured], job: Job) -> list[str]:
    """The lines to print. Times are means over the ranks."""
    seconds = {phase: fmean(rank.seconds[phase] for rank in ranks) for phase in ranks[0].seconds}
    step = sum(seconds.values())
    rows = {str(phase): f"{1000 * seconds[phase]:9.2f} ms {seconds[phase] / step:5.0%}" for phase in seconds}
    rows["step"] = f"{1000 * step:9.2f} ms"

    largest = max(ranks, key=lambda rank: rank.peak_bytes)
    rows["peak memory"] = f"{largest.peak_bytes / 2**30:9.2f} GiB on rank {largest.rank}"
    slowest = max(ranks, key=lambda rank: rank.busy)
    lag = slowest.busy - fmean(rank.busy for rank in ranks)
    if len(ranks) > 1:
        rows["slowest rank"] = f"{slowest.rank:9} works {1000 * lag:.2f} ms more than the mean"
    paddings = [rank.padding for rank in ranks if rank.padding is not None]
    padding = fmean(paddings) if paddings else 0.0
    if paddings:
        rows["padding"] = f"{padding:9.0%}"

    shares = {phase: seconds[phase] / step for phase in seconds}
    lines = [f"  {name:<24}{value}" for name, value in rows.items()]
    return [*lines, f"  Most likely to help: {_advice(shares, padding, lag / step, slowest.rank, job)}."]


def _advice(shares: dict[Phase, float], padding: float, lag: float, slowest: int, job: Job) -> str:
    """The cure for the largest cost that a setting can remove. All costs are shares of a step."""
    computing = shares[Phase.FORWARD] + shares[Phase.BACKWARD]
    # Ranks that wait for a slow one are cured with it.
    for_slowest = min(lag, shares[Phase.WAITING])
    costs = {
        "`accumulate(lengths=...)`, with each batch padded only to its longest": padding * (computing + for_slowest),
        "more `num_workers` in the DataLoader": shares[Phase.DATA],
        "`blocking=False` in `autosave` or `save`, or fewer saves": shares[Phase.CHECKPOINTS],
        f"an even load: the others wait for rank {slowest}": for_slowest,
        _less_communication(job): shares[Phase.WAITING] - for_slowest,
        "`fused=True` in the optimizer": shares[Phase.OPTIMIZER] / 2,
        "less work beside training, such as logging, or data from a loader that is not set up": shares[Phase.REST],
    }
    cure = max(costs, key=costs.__getitem__)
    if costs[cure] >= _WORTH_A_CHANGE:
        return cure
    if job.device.type == "cuda" and job.precision.precision == "32-true":
        return "`precision='bf16-mixed'`"
    return "`torch.compile(model)`, unless it is compiled already. The time goes into the model itself"


def _less_communication(job: Job) -> str:
    """Accumulating only saves what is sent once in a step, and fills a pipeline."""
    if job.mesh.size("tensor", "context") > 1:
        return "a smaller `tensor` or `context`, whose ranks communicate in every layer"
    if job.mesh.size("shard") > 1 and job.mesh.size("pipeline") == 1:
        return "a larger `batch_size`, or `ddp` if the model fits"
    return "more batches in each step, with a larger `steps` or `samples` in `accumulate`"
