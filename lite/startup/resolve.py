"""From the constructor's arguments to the four choices: cluster, launcher, precision and strategy."""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from lite.adapters.environment import COMMAND_LINE
from lite.errors import (
    MisconfigurationException,
    MisconfigurationTypeError,
    MisconfigurationValueError,
    check_count,
    choice_name,
)
from lite.precision import PrecisionPlugin, choose_precision, precision_name
from lite.runtime.cluster import Cluster
from lite.runtime.detection import (
    check_agreement,
    check_for_other_jobs,
    detect_cluster,
    detect_machine,
    is_pod,
    own_cluster,
)
from lite.runtime.devices import choose_accelerator, choose_devices, count_devices, device_count, parse_devices
from lite.runtime.job import Job, Membership
from lite.runtime.launch import ForkLauncher, Launcher, ScriptLauncher, SpawnLauncher, is_interactive
from lite.runtime.launch.agent import leave_to_lite_run
from lite.runtime.launch.script import own_rank
from lite.runtime.mesh import Axis
from lite.startup.spellings import is_unset
from lite.strategy import STRATEGIES, Strategy, make_strategy

#: Stands for an infinite timeout, which a `timedelta` cannot hold.
_LONGEST_TIMEOUT = 1e7
_LAUNCHERS: dict[str, type[Launcher]] = {"popen": ScriptLauncher, "spawn": SpawnLauncher, "fork": ForkLauncher}


@dataclass(frozen=True)
class Arguments:
    """The constructor's arguments, as the script gave them."""

    accelerator: Any
    strategy: Any
    devices: Any
    num_nodes: int
    precision: Any
    plugins: Any
    timeout: Any
    check_replicas: bool
    reproducible: bool


def resolve(arguments: Arguments) -> tuple[Job, Strategy, Launcher]:
    """Make the four choices, and refuse a job that cannot run, before any process starts."""
    arguments = _with_flags(arguments)
    _check_types(arguments)
    running = detect_cluster()
    num_nodes = _machine_count(arguments.num_nodes) if running is None else arguments.num_nodes
    wanted = parse_devices(arguments.devices)
    is_distributed = _has_peers(running) or num_nodes > 1 or (device_count(wanted) or 1) > 1
    kind = choose_accelerator(arguments.accelerator, is_distributed)
    devices = choose_devices(kind, _visible_share(kind, wanted, running))

    strategy = _strategy(arguments.strategy, several=is_distributed or len(devices) > 1)
    cluster = _cluster(strategy, running, len(devices), num_nodes)
    if kind in ("mps", "tpu") and (strategy.needs_group or cluster.world_size > 1):
        raise MisconfigurationValueError(
            f"{type(strategy).__name__} does not run on {kind}. Leave `strategy` out, or pass `accelerator='cpu'`."
        )
    devices = strategy.choose_devices(devices)  # before the precision, whose autocast is for their kind

    if cluster.started_by is not None and not cluster.provisional:  # before the strategy judges a job of the wrong size
        check_agreement(cluster, device_count(wanted), num_nodes)

    job = Job(
        membership=Membership(cluster),
        devices=tuple(devices),
        precision=_precision(arguments.precision, arguments.plugins, devices[0].type),
        timeout=_seconds(strategy.timeout or arguments.timeout),
        in_step=strategy.in_step,
        check_replicas=arguments.check_replicas,
        reproducible=arguments.reproducible,
    )
    strategy.job = job
    strategy.validate()  # first, so that `axes` may rely on sizes that fit
    axes_for = partial(_axes_for, strategy, device_count(wanted), num_nodes)
    job.membership.arrange(strategy.axes(cluster) if cluster.provisional else axes_for(cluster), job.timeout)
    if kind != choose_accelerator(arguments.accelerator):
        job.say_once("running on the CPU, since MPS serves one process only. Pass `devices=1` to use MPS.")
    note = check_for_other_jobs(running or cluster)
    if note is not None:
        job.say_once(note)
    launcher = _launcher_class(strategy, running, cluster)
    return job, strategy, launcher(job, strategy.process_group_backend, strategy.needs_group, axes_for)


def _with_flags(arguments: Arguments) -> Arguments:
    """`lite run`'s flags fill in what the script leaves unset."""
    flags = json.loads(os.environ.get(COMMAND_LINE, "{}"))
    _check_strategy_flag(flags.get("strategy"))
    accelerator = _merged("accelerator", arguments.accelerator, flags, choose_accelerator)

    def meaning_of_devices(devices: Any) -> Any:
        wanted = parse_devices(devices)
        return choose_devices(choose_accelerator(accelerator, (device_count(wanted) or 1) > 1), wanted)

    return replace(
        arguments,
        accelerator=accelerator,
        devices=_merged("devices", arguments.devices, flags, meaning_of_devices),
        precision=_merged("precision", arguments.precision, flags, precision_name),
        strategy=_merged("strategy", arguments.strategy, flags, _strategy_identity),
    )


def _check_types(arguments: Arguments) -> None:
    check_count("num_nodes", arguments.num_nodes)
    for name, value in (("check_replicas", arguments.check_replicas), ("reproducible", arguments.reproducible)):
        if not isinstance(value, bool):
            raise MisconfigurationException(f"`{name}={value!r}` must be True or False.")


def _machine_count(num_nodes: int) -> int:
    """The script's `num_nodes`, or the number of pods that Kubernetes has started."""
    machine = detect_machine(num_nodes)
    if machine is None and num_nodes == 1 and is_pod():
        machine = own_rank()  # Lite has overwritten the pod's variables with this rank's
    return num_nodes if machine is None else machine.num_nodes


def _has_peers(running: Cluster | None) -> bool:
    """Whether something else has started this process as one of several."""
    return running is not None and running.world_size > 1


def _visible_share(kind: str, wanted: int | list[int] | None, running: Cluster | None) -> int | list[int] | None:
    """The devices among which a rank chooses. A launcher may show each rank only its own GPUs."""
    if running is None:
        return wanted
    if kind == "cuda" and running.started_by == "SLURM" and count_devices(kind) == 1:
        return 1
    if running.world_size == 1 or isinstance(wanted, list):
        return wanted
    count = wanted or running.local_size
    return min(count, count_devices(kind)) if kind == "cuda" else count  # the rendezvous checks that none is shared


def _axes_for(strategy: Strategy, local_size: int | None, num_nodes: int, cluster: Cluster) -> tuple[Axis, ...]:
    """The mesh's axes, once it is certain who shares a machine. The sizes are those that the script asked for."""
    if cluster.started_by is not None:
        check_agreement(cluster, local_size, num_nodes)
    if cluster.started_by in ("SLURM", "MPI") and local_size is None and strategy.job.device.type == "cuda":
        gpus = count_devices("cuda")
        if gpus > cluster.local_size:
            strategy.job.say_once(
                f"{cluster.started_by} started {cluster.local_size} process(es) on a machine with {gpus} GPUs, so "
                f"{gpus - cluster.local_size} stay idle. Start one for each GPU, or pass "
                f"`devices={cluster.local_size}`."
            )
    return strategy.axes(cluster)


def _strategy(given: Any, several: bool) -> Strategy:
    if is_unset(given):
        return make_strategy("ddp" if several else "single_device")
    strategy = given if isinstance(given, Strategy) else make_strategy(given)
    serves_another_job = hasattr(strategy, "job")
    return copy.copy(strategy) if serves_another_job else strategy


def _launcher_class(strategy: Strategy, running: Cluster | None, cluster: Cluster) -> type[Launcher]:
    if running is not None or cluster.world_size == 1:
        return Launcher  # there is nothing to start
    default = "fork" if is_interactive() else "popen"  # a notebook has no script to run again
    return _LAUNCHERS[strategy.start_method or default]


def _check_strategy_flag(name: str | None) -> None:
    """`lite run` cannot check this flag itself, because the script may register the name."""
    if is_unset(name) or choice_name(name) in STRATEGIES:
        return
    try:
        make_strategy(name)
    except MisconfigurationException as mistake:
        leave_to_lite_run(mistake)
        raise


def _merged(name: str, value: Any, flags: dict[str, Any], meaning: Callable[[Any], Any]) -> Any:
    """The script's value or the flag's. If both are given, they must have the same `meaning`."""
    if is_unset(flags.get(name)):
        return value
    if is_unset(value):
        return flags[name]
    if meaning(value) != meaning(flags[name]):
        mistake = MisconfigurationValueError(
            f"`lite run --{name} {flags[name]}` contradicts `{name}={value!r}` in the script. Remove one of the two."
        )
        leave_to_lite_run(mistake)
        raise mistake
    return value


def _strategy_identity(strategy: Any) -> Any:
    """Equal for a name and an instance that mean the same. Under `lite run` the launcher does not matter."""
    made = strategy if isinstance(strategy, Strategy) else make_strategy(strategy)
    settings = {}
    for name, value in vars(made).items():
        equality: object = type(value).__eq__
        is_bookkeeping = name.startswith("_") and equality is object.__eq__  # it equals only itself
        if name not in ("job", "start_method") and not is_bookkeeping:
            settings[name] = value
    return type(made), settings


def _cluster(strategy: Strategy, running: Cluster | None, devices: int, num_nodes: int) -> Cluster:
    if not strategy.multi_process:
        if num_nodes > 1 or _has_peers(running):
            raise MisconfigurationException(
                f"{type(strategy).__name__} runs in one process, but this job has several. Use `strategy='ddp'`."
            )
        return Cluster()
    return own_cluster(devices, num_nodes) if running is None else running


def _precision(precision: Any, plugins: Any, device_type: str) -> PrecisionPlugin:
    given = list(plugins) if isinstance(plugins, (list, tuple)) else [plugins]
    if plugins is None or not given:
        return choose_precision(precision, device_type)
    rule = f"`plugins={plugins!r}` must hold one instance of a `lite.precision.PrecisionPlugin` subclass."
    if not all(isinstance(plugin, PrecisionPlugin) for plugin in given):
        raise MisconfigurationTypeError(rule)
    if len(given) > 1:
        raise MisconfigurationValueError(rule)
    plugin: PrecisionPlugin = given[0]
    if precision is not None and precision_name(precision) != plugin.precision:
        raise MisconfigurationValueError(
            f"`precision={precision!r}` contradicts the plugin in `plugins`. Pass only one."
        )
    return plugin


def _seconds(timeout: Any) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds > 0:
        raise MisconfigurationException(f"`timeout={timeout!r}` must be a positive number of seconds.")
    return min(float(seconds), _LONGEST_TIMEOUT)
