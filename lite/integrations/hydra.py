"""Under Hydra, all ranks work in rank 0's output folder. Left alone, it gives each process a folder of its own."""

import logging
import os
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lite.collectives.channel import Channel
from lite.errors import CollectiveError


class HydraJob(NamedTuple):
    """What Hydra has set up for one call of the script's main function."""

    output_folder: str
    #: Whether Hydra has made the output folder the working directory.
    changed_directory: bool
    #: The settings from the command line, which differ between the jobs of a multirun.
    overrides: tuple[str, ...]


def _config() -> Any:
    """None outside a function under `hydra.main`. A script that uses Hydra has imported it."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    return module.HydraConfig.get()


def _current_job() -> HydraJob | None:
    config = _config()
    if config is None or config.runtime.get("output_dir") is None:
        return None
    folder = os.path.realpath(config.runtime.output_dir)
    return HydraJob(folder, folder == os.getcwd(), tuple(config.overrides.task))


def _move_to(job: HydraJob) -> None:
    """Take over another process's output folder. Hydra marks its record read-only, and has no call to change it."""
    from omegaconf import read_write

    os.makedirs(job.output_folder, exist_ok=True)  # machines need not share a disk
    with read_write(_config().runtime) as runtime:
        runtime.output_dir = job.output_folder
    if job.changed_directory:
        os.chdir(job.output_folder)


def _sweep_folder(job: HydraJob) -> Path | None:
    """The folder around those of a multirun's jobs. `sweep.dir` may hold the time, so it is found from the result."""
    config = _config()
    if config.mode.name != "MULTIRUN":
        return None
    parts = Path(job.output_folder).parts
    depth = len(Path(str(config.sweep.subdir)).parts)
    return Path(*parts[: len(parts) - depth])


# Ranks that Lite starts


def start_folder() -> str | None:
    """The working directory before Hydra changed it. None without Hydra."""
    config = _config()
    return None if config is None else str(config.runtime.cwd)


def with_same_folders(command: list[str]) -> list[str]:
    """This process's command line, changed so that another process that runs it uses the same output folders."""
    job = _current_job()
    if job is None:
        return command
    sweep = _sweep_folder(job)
    if sweep is not None:  # the others go through the same jobs
        setting = f"hydra.sweep.dir={_quoted(sweep)}"
    else:
        setting = f"hydra.run.dir={_quoted(Path(job.output_folder))}"
    # Hydra takes its overrides only in one unbroken row, and the last one for a key counts.
    first_of_script = len(command) - len(sys.argv) + 1
    overrides = [position for position in range(first_of_script, len(command)) if _is_override(command[position])]
    end = overrides[-1] + 1 if overrides else len(command)
    return [*command[:end], setting, "hydra.output_subdir=null", *command[end:]]  # only this process writes `.hydra`


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def _quoted(folder: Path) -> str:
    escaped = str(folder).replace('"', '\\"')
    return f'"{escaped}"'


# Ranks that another launcher has started


def share_output_folder(channel: Channel) -> None:
    """Move to rank 0's output folder, unless this rank has had it from the beginning."""
    own = _current_job()
    if own is None:
        return
    first = channel.broadcast("launch", own)
    if not all(channel.meet("launch", own.overrides == first.overrides)):
        rows = channel.meet("launch", " ".join(own.overrides))
        raise CollectiveError(
            f"The ranks are in different Hydra jobs:{channel.table(rows)}\nEvery rank runs the whole sweep, so "
            "give the sweeper a seed, or use `strategy='ddp_spawn'`."
        )
    has_other_folder = own.output_folder != first.output_folder
    if own != first:
        _move_to(first)
    logs = _move_logs(own.output_folder, first.output_folder) if has_other_folder else set()
    channel.meet("launch")  # several ranks may have had the same folder, and none is in it now
    if has_other_folder:
        _remove_folder(own, first, logs)


def _move_logs(old_folder: str, new_folder: str) -> set[str]:
    """Go on with this process's logs in the new folder. Return the files' names."""
    names = set()
    for handler in logging.root.handlers:
        if not isinstance(handler, logging.FileHandler):
            continue
        folder, name = os.path.split(os.path.realpath(handler.baseFilename))
        if folder != old_folder:
            continue
        names.add(name)
        handler.baseFilename = os.path.join(new_folder, name)
        stream = handler.setStream(open(handler.baseFilename, "a", encoding=handler.encoding))  # noqa: SIM115
        if stream is not None:
            stream.close()
    return names


def _remove_folder(own: HydraJob, first: HydraJob, logs: set[str]) -> None:
    """Join this rank's first folder to rank 0's, unless the script has put files of its own there."""
    folder = Path(own.output_folder)
    taken = folder.with_name(f".{folder.name}-{uuid.uuid4().hex}")
    try:
        if not set(os.listdir(folder)) <= {*logs, str(_config().output_subdir)}:
            return
        folder.rename(taken)
    except FileNotFoundError:  # another rank was quicker
        return
    for entry in taken.iterdir():
        target = Path(first.output_folder, entry.name)
        if entry.name in logs:
            with target.open("ab") as log:
                log.write(entry.read_bytes())
        elif not target.exists():  # this machine does not share rank 0's disk
            shutil.copytree(entry, target, dirs_exist_ok=True)
    shutil.rmtree(taken)
    sweep = _sweep_folder(own)
    if sweep is not None and sweep != _sweep_folder(first):
        with suppress(OSError):  # another rank was quicker, or the script has files there
            (sweep / "multirun.yaml").unlink(missing_ok=True)
            sweep.rmdir()
