"""What the command tells the processes of one run, and the files through which they answer."""

import json
import os
import zlib
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

#: Holds the plan. `lite/__init__.py` looks for it, since a rank may be a fresh interpreter.
VARIABLE = "LITE_CHECK"


class Role(StrEnum):
    """What a run is for."""

    #: On several processes. The others are compared with it.
    PARALLEL = auto()
    #: On one process, with the batches of all the parallel run's ranks.
    REFERENCE = auto()
    #: On one process with the script's own batch size, for a script that adapts its accumulation instead.
    UNSCALED_REFERENCE = auto()
    #: As the parallel run, until it is told to stop.
    STOPPED = auto()
    #: Goes on from the stopped run's files.
    RESUMED = auto()

    @property
    def is_reference(self) -> bool:
        return self in (Role.REFERENCE, Role.UNSCALED_REFERENCE)


@dataclass(frozen=True)
class Plan:
    """One run of the script."""

    role: Role
    #: The temporary folder of all the runs for one strategy.
    root: str
    #: The run ends after this many optimizer steps.
    steps: int
    #: These replace the script's arguments, unless they are None.
    accelerator: str | None
    strategy: str | None
    devices: int | None
    precision: str | None
    #: The step after which the ranks get SIGTERM.
    signal_after: int | None = None
    #: Whether `lite run` starts the ranks, for a script that does not start them itself.
    uses_lite_run: bool = False

    @classmethod
    def from_environment(cls) -> "Plan":
        fields = json.loads(os.environ[VARIABLE])
        return cls(**fields | {"role": Role(fields["role"])})

    def note_assumption(self, assumption: str) -> None:
        """Record a way in which this run differs from the script as it is written. Any of its processes may."""
        (self.folder / f"assumed-{zlib.crc32(assumption.encode())}").write_text(assumption)

    def assumptions(self) -> set[str]:
        return {path.read_text() for path in self.folder.glob("assumed-*")} - {""}

    @property
    def folder(self) -> Path:
        """Where this run's records go."""
        return Path(self.root, self.role)

    @property
    def parallel_folder(self) -> Path:
        return Path(self.root, Role.PARALLEL)

    @property
    def files(self) -> Path:
        """Takes the place of the file system's root for all that the script writes."""
        owner = Role.STOPPED if self.role is Role.RESUMED else self.role
        return Path(self.root, owner, "files")

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def autosave_marker(self) -> Path:
        """Exists if the script has called `autosave`."""
        return self.folder / "uses-autosave"

    @property
    def count_file(self) -> Path:
        """Holds the job's number of processes, once the script has made its `LightningLite`."""
        return self.folder / "processes"

    @property
    def own_start_marker(self) -> Path:
        """Exists if `lite run` would change nothing: the script has started its ranks, or its arguments are refused."""
        return self.folder / "starts-itself"

    @property
    def unbatched_marker(self) -> Path:
        """Exists if the script has a loader whose dataset yields whole batches."""
        return self.parallel_folder / "has-unbatched-loader"
