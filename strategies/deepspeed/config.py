"""From Lite's arguments and the user's JSON to the engine's config."""

import copy
import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from lite.errors import MisconfigurationException, invalid_choice
from lite.runtime.job import Job

ZERO = "zero_optimization"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_OFFLOADS = {"offload_optimizer": f"{ZERO}.offload_optimizer", "offload_parameters": f"{ZERO}.offload_param"}
_ZERO_NAMES = (
    "stage",
    "allgather_bucket_size",
    "allgather_partitions",
    "contiguous_gradients",
    "ignore_unused_parameters",
    "max_live_parameters",
    "max_reuse_distance",
    "overlap_comm",
    "param_persistence_threshold",
    "prefetch_bucket_size",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
    "sub_group_size",
)
#: Where each plain keyword goes in the config.
_KEYS = {name: f"{ZERO}.{name}" for name in _ZERO_NAMES} | {
    "logging_batch_size_per_gpu": _MICRO_BATCH,
    "zero_allow_untested_optimizer": "zero_allow_untested_optimizer",
}
_OFFLOAD_DEVICES = {"offload_optimizer": "offload_optimizer_device", "offload_parameters": "offload_params_device"}
#: The engine ignores a top-level key that it does not know, so a slip in one of these would go unnoticed.
_DECISIVE = (ZERO, _MICRO_BATCH, "train_batch_size", "gradient_clipping", "gradient_accumulation_steps", "optimizer")
_OFFLOAD_KEYS = ("device", "nvme_path", "buffer_count", "pin_memory")
_MASTER_KEYS = ("bf16_master_weights_and_grads", "bf16_optimizer_states")
#: The sections that the engine may never see, and so cannot check, with their keys.
_SECTION_KEYS = {
    "optimizer": ("type", "params", "legacy_fusion"),
    "bf16": ("enabled", "immediate_grad_update", "check_grad_overflow", "check_overflow", *_MASTER_KEYS),
    "fp16": (
        *("enabled", "auto_cast", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis"),
        *("consecutive_hysteresis", "min_loss_scale", "fp16_master_weights_and_grads"),
    ),
    f"{ZERO}.offload_param": (*_OFFLOAD_KEYS, "buffer_size", "max_in_cpu"),
    f"{ZERO}.offload_optimizer": (
        *(*_OFFLOAD_KEYS, "pipeline_read", "pipeline_write", "fast_init"),
        *("ratio", "super_offload", "cpuadam_cores_perc"),
    ),
}
_OWN_ENGINE = "needs a script written for DeepSpeed itself"
_APPROXIMATE = "changes the result"
#: Keys that take one value only (or are left out), and why.
_FIXED: dict[str, tuple[Any, str]] = {
    "gradient_accumulation_steps": (1, "is up to the script's loop: use `lite.accumulate(loader, steps)`"),
    "gradient_allreduce_op": ("mean", _APPROXIMATE),
    "managed_gradient_accumulation": (True, "is up to Lite"),
    "scheduler": (None, "would not run. Make the scheduler in the script"),
    "data_types.buffer_dtype": (None, "is up to Lite's `precision`"),
    "data_types.param_dtype": (None, "is up to Lite's `precision`"),
    "amp.enabled": (False, "is up to Lite's `precision`"),
    "torch_autocast.enabled": (False, "is up to Lite's `precision`"),
    "sparse_gradients": (False, "does not work with ZeRO"),
    "compile.deepcompile": (False, _OWN_ENGINE),
    "hybrid_engine.enabled": (False, _OWN_ENGINE),
    "sequence_parallel_size": (1, _OWN_ENGINE),
    "tensor_parallel.autotp_size": (0, _OWN_ENGINE),
    f"{ZERO}.offload_optimizer.ratio": (1, _OWN_ENGINE),
    f"{ZERO}.offload_optimizer.super_offload": (False, _OWN_ENGINE),
    f"{ZERO}.reflow": (None, _OWN_ENGINE),
    f"{ZERO}.zero_hpz_partition_size": (1, _OWN_ENGINE),
    f"{ZERO}.zenflow": (None, _APPROXIMATE),
    f"{ZERO}.zero_quantized_gradients": (False, _APPROXIMATE),
    f"{ZERO}.zero_quantized_nontrainable_weights": (False, _APPROXIMATE),
    f"{ZERO}.zero_quantized_weights": (False, _APPROXIMATE),
}


def get(config: Any, key: str, default: Any = None) -> Any:
    """The value under a dotted key."""
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return default if config is None else config


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    for name in filter(None, key.split(".")):
        if config.get(name) is None:
            config[name] = {}
        if not isinstance(config[name], dict):
            raise _refused(name, config[name], "must be a section, as in {...}")
        config = config[name]
    return config


def _refused(key: str, value: Any, reason: str) -> MisconfigurationException:
    return MisconfigurationException(f"`{key}` = {value!r} in the DeepSpeed config {reason}.")


def _agree(config: dict[str, Any], key: str, value: Any, source: str) -> None:
    if get(config, key, value) != value:
        raise _refused(key, get(config, key), f"contradicts {source}. Remove one of the two")
    section, _, name = key.rpartition(".")
    _section(config, section)[name] = value


def _read(config: Any) -> dict[str, Any]:
    if isinstance(config, (str, os.PathLike)):
        path = Path(config).expanduser()
        try:
            # From bytes, json works out the encoding and skips a BOM.
            config = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise MisconfigurationException(
                f"The DeepSpeed config {path} is not valid JSON at line {error.lineno}, column {error.colno}: "
                f"{error.msg}."
            ) from None
        except (OSError, UnicodeError) as error:
            raise MisconfigurationException(f"Cannot read the DeepSpeed config {path}: {error}.") from None
    if not isinstance(config, Mapping):
        raise MisconfigurationException(
            f"`config` must be a dict, or the path of a JSON file that holds one, but is a {type(config).__name__}."
        )
    return _without_auto(config)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """json would keep the last value of a key, where DeepSpeed itself refuses the file."""
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise MisconfigurationException(f"`{key}` is in the DeepSpeed config twice. Merge the two into one.")
        section[key] = value
    return section


def _without_auto(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for key, value in config.items()
        if not (isinstance(value, str) and value == "auto")
    }


def merge(given: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """One config from the user's and the strategy's keywords. None and "auto" mean unset."""
    known = [*_KEYS, *_OFFLOADS, *_OFFLOAD_DEVICES.values(), "pin_memory"]
    for name in keywords.keys() - known:
        raise invalid_choice("DeepSpeedStrategy keyword", name, known)
    config = _read({} if given is None else given)
    _use_current_names(config)
    _refuse_ignored_keys(config)
    _add_keywords(config, _without_auto(keywords))
    config[ZERO].setdefault("stage", 2)
    return config


def _use_current_names(config: dict[str, Any]) -> None:
    """The engine takes two spellings of some keys."""
    zero = _section(config, ZERO)
    for name in _ZERO_NAMES:
        if f"stage3_{name}" in zero:
            _agree(config, f"{ZERO}.{name}", zero.pop(f"stage3_{name}"), f"`stage3_{name}`")
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if zero.pop(old, False):
            _section(zero, new).setdefault("device", "cpu")
    if "bfloat16" in config:
        _agree(config, "bf16", config.pop("bfloat16"), "`bfloat16`")


def _refuse_ignored_keys(config: dict[str, Any]) -> None:
    for key in config.keys() - _DECISIVE:
        for meant in difflib.get_close_matches(str(key).lower(), _DECISIVE, n=1, cutoff=0.88):
            raise _refused(key, config[key], f"would be ignored. Did you mean `{meant}`? If not, remove it")
        if str(key).removeprefix("stage3_") in (*_ZERO_NAMES, "offload_optimizer", "offload_param"):
            raise _refused(key, config[key], f"would be ignored. Move it into `{ZERO}`")
    for key in (*_FIXED, *_SECTION_KEYS, "data_types.grad_accum_dtype"):
        _refuse_wrong_case(config, key)
    for key, names in _SECTION_KEYS.items():
        if get(config, key) is None:
            continue
        for name, value in _section(config, key).items():
            if name not in names:
                closest = difflib.get_close_matches(str(name).lower(), names, n=1)
                fix = f"Did you mean `{closest[0]}`?" if closest else f"That section takes {', '.join(names)}."
                raise _refused(f"{key}.{name}", value, f"would be ignored. {fix} Correct or remove it")


def _refuse_wrong_case(config: Any, key: str) -> None:
    for name in key.split("."):
        if not isinstance(config, Mapping):
            return
        for given, value in config.items():
            if given != name and str(given).lower() == name:
                raise _refused(given, value, f"would be ignored. Write it as `{name}`")
        config = config.get(name)


def _add_keywords(config: dict[str, Any], keywords: dict[str, Any]) -> None:
    given = {name: value for name, value in keywords.items() if value is not None}
    for name, key in _KEYS.items():
        if name in given:
            _agree(config, key, given[name], f"`{name}={given[name]!r}`")
    for name, key in _OFFLOADS.items():
        if name in given:
            device = given.get(_OFFLOAD_DEVICES[name], "cpu") if given[name] else "none"
            _agree(config, f"{key}.device", device, f"`{name}={given[name]!r}`")
        if get(config, f"{key}.device", "none") == "none":
            config[ZERO].pop(key.removeprefix(f"{ZERO}."), None)
        elif "pin_memory" in given:
            _agree(config, f"{key}.pin_memory", given["pin_memory"], f"`pin_memory={given['pin_memory']!r}`")


def check(config: dict[str, Any], job: Job) -> None:
    """Refuse what contradicts the job, and what Lite cannot run exactly."""
    stage = get(config, f"{ZERO}.stage")
    if type(stage) is not int or stage not in (1, 2, 3):
        raise _refused(f"{ZERO}.stage", stage, "must be 1, 2 or 3. Without ZeRO, use `strategy='ddp'`")
    for key in _OFFLOADS.values():
        device = get(config, f"{key}.device", "cpu")
        if device != "cpu":
            raise _refused(f"{key}.device", device, "must be 'cpu': Lite's checkpoints need the state in memory")
    if stage < 3 and get(config, f"{ZERO}.offload_param"):
        raise _refused(f"{ZERO}.offload_param.device", "cpu", "(`offload_parameters=True`) needs `stage=3`")
    for key, (only, reason) in _FIXED.items():
        if get(config, key, only) != only:
            raise _refused(key, get(config, key), f"{reason}. Remove it")
    limit = get(config, "gradient_clipping", 0)
    if type(limit) not in (int, float) or not limit >= 0:
        raise _refused("gradient_clipping", limit, "must be a number of at least 0")
    for key in (_MICRO_BATCH, "train_batch_size"):
        if type(get(config, key, 1)) is not int or get(config, key, 1) < 1:
            raise _refused(key, config[key], "must be a whole number of at least 1")
    total = get(config, "train_batch_size")
    ranks = job.mesh.data_count
    if total is not None and total != get(config, _MICRO_BATCH, total // ranks) * ranks:
        raise _refused("train_batch_size", total, f"is not {ranks} processes times `{_MICRO_BATCH}`")
    _check_precision(config, job)


def _check_precision(config: dict[str, Any], job: Job) -> None:
    name = job.precision.precision
    dtype = job.precision.weight_dtype
    if dtype == torch.float64 or (dtype == torch.float16 and job.device.type == "cpu"):
        raise MisconfigurationException(
            f"DeepSpeed does not run `precision={name!r}` on {job.device.type}. Choose 32, 16, 'bf16' or 'bf16-true', "
            "or use `strategy='ddp'`."
        )
    for section, prefix in (("fp16", "16"), ("bf16", "bf16")):
        enabled = get(config, f"{section}.enabled", name.startswith(prefix))
        if enabled != name.startswith(prefix):
            raise _refused(f"{section}.enabled", enabled, f"contradicts `precision={name!r}`. Remove one of the two")
    own = {None: "fp32", torch.float32: "fp32", torch.bfloat16: "bf16"}.get(dtype, "fp16")
    other = get(config, "data_types.grad_accum_dtype", own)
    if other != own and get(config, f"{ZERO}.stage") < 3:
        raise _refused("data_types.grad_accum_dtype", other, f"needs `stage=3` under `precision={name!r}`")


def check_optimizer(config: dict[str, Any], optimizer: Optimizer) -> None:
    """The script's optimizer is the one that runs, so the config may only describe it."""
    kind = type(optimizer).__name__
    named = str(get(config, "optimizer.type", kind))
    if named.lower().removesuffix("w") not in kind.lower():
        raise _refused("optimizer.type", named, f"contradicts the script's {kind}. Remove one of the two")
    for name, value in get(config, "optimizer.params", {}).items():
        own = optimizer.defaults.get(name, value)
        if _as_in_json(own) != _as_in_json(value):
            raise _refused(f"optimizer.params.{name}", value, f"contradicts the script's {own!r}. Remove one of them")


def _as_in_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def for_engine(given: dict[str, Any], job: Job, elements: int) -> dict[str, Any]:
    """What the engine gets for a model of this size."""
    config = copy.deepcopy(given)
    config.pop("optimizer", None)
    zero = config[ZERO]
    dtype = job.precision.weight_dtype
    config.setdefault(_MICRO_BATCH, max(1, config.get("train_batch_size", 1) // job.mesh.data_count))
    config.setdefault("timers", {"throughput": {"enabled": False}})  # this timer synchronizes the device
    config |= {
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # unset means 1.0
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
    }
    _section(config, "data_types")["keep_in_fp32_modules"] = []  # Lite has given each tensor its dtype
    # The engine's own sizes suit billions of parameters. They would hold a smaller model whole on every rank.
    share = max(elements // 32, 1 << 20)
    sizes = {"reduce_bucket_size": min(share, max(elements, 1), 500_000_000)}
    if zero["stage"] == 3:
        sizes |= {"prefetch_bucket_size": min(share, 50_000_000), "sub_group_size": min(share, 1_000_000_000)}
        sizes |= dict.fromkeys(("max_live_parameters", "max_reuse_distance"), min(4 * share, 1_000_000_000))
        # Weights that are gathered into one buffer could not be freed one by one.
        zero["stage3_use_all_reduce_for_fetch_params"] = False
    for key in _OFFLOADS.values():
        if job.device.type == "cpu" and get(config, key):
            _section(config, key)["pin_memory"] = False
    config[ZERO] = sizes | zero | {"ignore_unused_parameters": True}
    return config
