"""A trace of some steps by torch's profiler, and the waits that it shows.

DDP, FSDP and DeepSpeed wait for the other ranks inside torch, where no stopwatch reaches. In a trace, that is the time
in which a collective runs and nothing computes.
"""

import gzip
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from lite.profiling.phases import Phase

_COMMUNICATION = "communication"
_COMPUTATION = "computation"


class Trace:
    """Records from the moment that it is made."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._on_gpu else [ProfilerActivity.CPU]
        if not self._on_gpu:  # two lines from each rank. Hiding them hides errors too, as of a GPU's driver
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._profiler = torch.profiler.profile(activities=activities)
        self._profiler.start()

    def stop(self) -> None:
        self._profiler.stop()

    def write(self, path: Path) -> dict[Phase, float]:
        """Write it in Chrome's format. Returns the seconds of each phase that went into waiting."""
        self._profiler.export_chrome_trace(str(path))
        with gzip.open(path) as file:
            return exposed_communication(json.load(file)["traceEvents"], self._on_gpu)


def exposed_communication(events: list[dict[str, Any]], on_gpu: bool) -> dict[Phase, float]:
    """For each phase, the seconds in which a collective ran and nothing computed."""
    edges = []
    for event in events:
        if event.get("ph") == "X" and (kind := _kind(event, on_gpu)) is not None:
            edges += [(event["ts"], 1, kind), (event["ts"] + event["dur"], -1, kind)]
    edges.sort(key=lambda edge: edge[0])

    exposed = dict.fromkeys(Phase, 0.0)
    phases = [Phase.REST]
    running: Counter[str] = Counter()
    previous = 0.0
    for microseconds, change, kind in edges:
        if running[_COMMUNICATION] and not running[_COMPUTATION]:
            exposed[phases[-1]] += (microseconds - previous) / 1e6
        previous = microseconds
        if not isinstance(kind, Phase):
            running[kind] += change
        elif change > 0:
            phases.append(kind)
        else:
            phases.pop()
    return exposed


def _kind(event: dict[str, Any], on_gpu: bool) -> Phase | str | None:
    name, category = event["name"], event.get("cat")
    if category == "user_annotation" and name in list(Phase):
        return Phase(name)
    if on_gpu and category == "kernel":
        return _COMMUNICATION if name.startswith("nccl") else _COMPUTATION
    if name.startswith("gloo:"):
        return _COMMUNICATION
    if not on_gpu and name.startswith("aten::"):
        return _COMPUTATION
    return None
