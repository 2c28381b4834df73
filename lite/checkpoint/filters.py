"""`autosave(filter=)`: a checkpoint leaves out only what a restarted script builds again."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from lite.checkpoint.capture import Captured, Filters, dotted
from lite.checkpoint.checks import state_checksum
from lite.pieces import Piece
from lite.train.training import Training


class ResumableFilters:
    """The script's filters, widened to each entry that has changed since `autosave` was called.

    Args:
        filters: For some of the state's models, which entries are saved.
        state: As the script has built it, before any resume.
        training: The job's models and optimizers.
    """

    def __init__(self, filters: Filters, state: dict[str, Any], training: Training) -> None:
        self._filters = filters
        self._training = training
        #: The dotted paths of the entries that the script's filters drop.
        self.dropped = Captured(self._models(state), training, filters).dropped_entries(filters)
        self._as_built = self._checksums(state)

    def for_saving(self, state: dict[str, Any]) -> Filters:
        """All ranks call this together."""
        job = self._training.job
        own = {path for path, number in self._checksums(state).items() if number != self._as_built.get(path)}
        changed = job.loop_channel.reduce("save", own, operator.or_)
        if changed:
            job.say_once(f"`filter` drops entries that have changed, such as {min(changed)}, so they are saved too.")
        return {key: partial(_keeps, keep, key, changed) for key, keep in self._filters.items()}

    def _models(self, state: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state.items() if key in self._filters}

    def _checksums(self, state: dict[str, Any]) -> dict[str, int]:
        """Of this rank's part of each dropped entry."""
        models = Captured(self._models(state), self._training).content
        entries = {dotted((key, name)): value for key, model in models.items() for name, value in model.items()}
        return {path: state_checksum(_contents(value)) for path, value in entries.items() if path in self.dropped}


def _contents(value: Any) -> Any:
    """The plain tensors in a sharded or a quantized one."""
    if isinstance(value, Piece):
        return [_contents(part) for part in value.parts.values()]
    if hasattr(value, "__tensor_flatten__"):
        return [_contents(getattr(value, name)) for name in value.__tensor_flatten__()[0]]
    return value


def _keeps(keep: Callable[[str, Any], bool], key: str, changed: set[str], name: str, value: Any) -> bool:
    return dotted((key, name)) in changed or keep(name, value)
