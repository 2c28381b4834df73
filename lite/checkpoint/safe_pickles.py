"""Which values `torch.load` opens without running pickled code."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lite.errors import MisconfigurationException
from lite.nested import map_leaves
from lite.pieces import Piece


def unsafe_values(content: Any) -> str:
    """What in the content would need `weights_only=False` to load, if anything."""

    def outline(leaf: Any) -> Any:
        """Only the types matter, so large data is left out."""
        if isinstance(leaf, np.ndarray):
            return leaf.reshape(-1)[:1]
        return None if isinstance(leaf, (Tensor, Piece)) else leaf

    buffer = io.BytesIO()
    try:
        torch.save(map_leaves(outline, content), buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise MisconfigurationException(f"The state cannot be pickled: {error}. Nothing was saved.") from error
    with torch.serialization.safe_globals(numpy_types()):
        try:
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except Exception:
            buffer.seek(0)
            return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(buffer))) or "Python objects"
    return ""


def numpy_types() -> list[Any]:
    """NumPy's numeric arrays, which are data and not code. Those that the user has allowed are left alone."""
    makers = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]  # the functions that their pickles call
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"]
    types = {*makers, *dtypes, np.ndarray, np.dtype}
    return [kind for kind in types if kind not in torch.serialization.get_safe_globals()]
