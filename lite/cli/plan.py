"""`lite plan`: which meshes fit a model, found without a GPU."""

import gc
import json
import re
import signal
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import torch

from lite.errors import MisconfigurationException, check_count, invalid_choice
from lite.precision import precision_name
from lite.runtime.cluster import Cluster
from lite.strategy import make_strategy

_UNITS = {"mi": 1 << 20, "gi": 1 << 30, "m": 10**6, "g": 10**9}


def plan(
    model: str,
    devices: int,
    memory: str,
    tokens: int | None,
    batch_size: int | None,
    samples: int | None,
    precision: str,
    optimizer: str,
    devices_per_machine: int | None,
    strategies: list[str] | None,
    as_json: bool,
) -> int:
    """Print what each mesh needs, and return the exit code: 1 if none fits. The arguments are the command's flags."""
    # There is nothing to clean up, and the tracker's many finalizers would swallow a `KeyboardInterrupt`.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The other commands start without these, which import all of FSDP.
    from lite.planning.estimate import OPTIMIZERS, Setting
    from lite.planning.models import load_example
    from lite.planning.report import as_data, as_text
    from lite.planning.search import Search

    counts = {
        "devices": devices,
        "devices-per-machine": devices_per_machine,
        "tokens": tokens,
        "batch-size": batch_size,
        "samples": samples,
    }
    for flag, count in counts.items():
        if count is not None:
            check_count(f"--{flag}", count)
    per_machine = min(devices_per_machine or 8, devices)
    if devices % per_machine:
        raise MisconfigurationException(
            f"{devices} devices do not fill machines of {per_machine}. Pass `--devices-per-machine`."
        )
    if optimizer not in OPTIMIZERS:
        raise invalid_choice("--optimizer", optimizer, OPTIMIZERS)
    precision = precision_name(precision)
    available = _bytes_in(memory)
    meshes = [_sizes_of(name, devices) for name in strategies or []]

    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):  # the model's code runs many times
        example = load_example(model, tokens, batch_size)
        torch.set_num_threads(1)  # only small tensors are computed
        gc.freeze()  # each run leaves garbage, and the collector need not search the libraries for it
        micro_batches, left_over = divmod(samples, example.batch_shape[0]) if samples else (devices, 0)
        if left_over:
            raise MisconfigurationException(f"`--samples {samples}` must be a multiple of the batch size.")
        search = Search(Setting(example, devices, per_machine, precision, optimizer, micro_batches), available)
        if meshes:
            search.try_meshes(meshes)
        else:
            search.try_sensible_meshes()
    if not search.choices:
        reasons = [f"On {name}: {reason}" for name, reason in search.refused.items()]
        reasons.append(f"`--samples {samples}` does not divide among the data-parallel ranks of any.")
        raise MisconfigurationException(f"No mesh could be planned. {reasons[0]}")
    print(json.dumps(as_data(search), indent=2) if as_json else as_text(search))
    return 0 if search.best else 1


def token_count(text: str) -> int:
    """As in 8192 or 8k, which are the same."""
    return int(float(text[:-1]) * 1024) if text.lower().endswith("k") else int(text)


def _bytes_in(memory: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([mg]i?)b?", memory.strip().lower())
    if match is None or not float(match[1]):
        raise MisconfigurationException(f"`--memory {memory}` must be a size with its unit, such as 80GiB or 24GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def _sizes_of(name: str, devices: int) -> Any:
    if name != "fsdp" and not name.startswith("mesh:"):
        raise MisconfigurationException(f"`--strategy {name}` must be fsdp or a mesh, such as mesh:tensor=2.")
    strategy: Any = make_strategy(name)
    return {axis.name: axis.size for axis in strategy.axes(Cluster(devices))} | {"expert": strategy.expert}
