"""How the checked runs differ from the script as it is written. A verdict holds only under these assumptions."""

import zlib

from lite.check.plan import Plan


def note_assumption(plan: Plan, assumption: str) -> None:
    """Called in any process of a run."""
    (plan.folder / f"assumed-{zlib.crc32(assumption.encode())}").write_text(assumption)


def assumptions_of(*plans: Plan) -> list[str]:
    paths = [path for plan in plans for path in plan.folder.glob("assumed-*")]
    return sorted({path.read_text() for path in paths} - {""})
