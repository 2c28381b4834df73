"""The line with which a run says what it is doing."""

import sys

import torch
from tqdm import tqdm

from lite.loggers.progress import print_beside_bars
from lite.loggers.workload import Workload
from lite.train.training import Training


class StartLine:
    """Prints device, precision, mesh, parameters and samples at the first optimizer step, when all are known."""

    def __init__(self, training: Training) -> None:
        self._training = training
        training.step_listeners.append(self._print)

    def _print(self, models: object) -> None:
        self._training.step_listeners.remove(self._print)
        workload = Workload(self._training)
        job = workload.job
        total, own = workload.parameter_counts()  # on all ranks, since FSDP frees its gathered weights for it
        if job.cluster.global_rank != 0:
            return
        device = torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else job.device.type
        mesh = self._training.strategy.describe_mesh()
        facts = [
            f"{job.cluster.world_size} x {device}",
            job.precision.precision,
            f"{type(self._training.strategy).__name__} {mesh}".strip(),
            f"{_rounded(total)} parameters, {_rounded(own)} on rank 0",
        ]
        if samples := workload.samples_so_far():
            facts.append(f"{samples:,} samples per step")
        print_beside_bars(f"Lite trains on {' | '.join(facts)}", file=sys.stderr)


def _rounded(count: int) -> str:
    return str(count) if count < 1000 else tqdm.format_sizeof(count).replace("G", "B")
