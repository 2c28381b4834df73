"""A batch's samples on their way past the loader's `collate_fn`, for a rank that regroups its own samples."""

import io
import pickle
from typing import Any

import numpy as np
from torch import Tensor

from lite.errors import MisconfigurationException


class Uncollated:
    """Takes the place of the loader's `collate_fn`, and of the batch that it would make."""

    def __init__(self, samples: Any, lengths: np.ndarray | None = None) -> None:
        if not isinstance(samples, (list, tuple)):
            raise MisconfigurationException(
                f"The dataset's `__getitems__` returns a {type(samples).__name__}, whose samples cannot be regrouped "
                "after loading. Return a list of samples, or pass `lengths` as a sequence and let Lite deal the data."
            )
        self.samples = samples
        #: Set where they come from a sequence.
        self.lengths = lengths

    def __reduce__(self) -> tuple[Any, ...]:
        """As bytes. A worker would send each tensor in shared memory of its own, which keeps a file open."""
        buffer = io.BytesIO()
        _ViewsCopied(buffer, pickle.HIGHEST_PROTOCOL).dump(self.samples)
        return _unpickled, (buffer.getvalue(), self.lengths)

    def copy(self) -> "Uncollated":
        """One that shares nothing with this, since a `collate_fn` may change its samples."""
        try:
            return _unpickled(*self.__reduce__()[1])
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise MisconfigurationException(
                f"`lengths` copies a stream's samples, but they cannot be pickled: {error}. Yield tensors, lists and "
                "dicts, or objects of a class that is defined at a module's top level."
            ) from None


class _ViewsCopied(pickle.Pickler):
    """A row of a large tensor would be pickled with all of its storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _unpickled(samples: bytes, lengths: np.ndarray | None) -> Uncollated:
    return Uncollated(pickle.loads(samples), lengths)


def refuse_own_iteration(loader: Any) -> MisconfigurationException:
    return MisconfigurationException(
        f"`{type(loader).__name__}` has an `__iter__` of its own, so Lite cannot regroup its samples. Use a plain "
        "DataLoader and do that work in its `collate_fn`, or leave `lengths` out."
    )
