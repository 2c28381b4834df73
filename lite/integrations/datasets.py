"""What the ranks need in order to compare their Hugging Face datasets."""

from typing import Any

import numpy as np

from lite.adapters import PrivateNames
from lite.integrations.classes import has_class

PRIVATE_NAMES: PrivateNames = (("datasets.IterableDataset", "_ex_iterable"),)

#: Up to these sizes, reading all rows takes a few seconds.
_FEW_ROWS = 20_000
_FEW_BYTES = 50_000_000


class ArrowRows:
    """A `Dataset`'s rows, each as one text, as it is stored: no transform runs, and no image is decoded."""

    def __init__(self, dataset: Any) -> None:
        self._rows = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> str:
        return repr(self._rows[index].to_pylist())

    @property
    def is_small(self) -> bool:
        return len(self) <= _FEW_ROWS and self._rows.data.nbytes <= _FEW_BYTES


def is_arrow_dataset(value: Any) -> bool:
    return has_class(value, "datasets.arrow_dataset", "Dataset")


def shuffle_states(stream: Any) -> list[str]:
    """The generators with which an `IterableDataset` shuffles or interleaves, also inside a dataset of the script's."""
    candidates = [stream, *getattr(stream, "__dict__", {}).values()]
    stages = [one._ex_iterable for one in candidates if has_class(one, "datasets.iterable_dataset", "IterableDataset")]
    states = []
    while stages:
        stage = vars(stages.pop())
        if isinstance(stage.get("generator"), np.random.Generator):
            states.append(repr(stage["generator"].bit_generator.state))
        stages += [stage["ex_iterable"]] if "ex_iterable" in stage else stage.get("ex_iterables", [])
    return states
