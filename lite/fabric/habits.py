"""Things that scripts do because they work in Fabric, and that would go wrong in silence here."""

import dis
import functools
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from lite.errors import MisconfigurationException
from lite.nested import walk


def refuse_dropped_result(caller: FrameType, data: Any) -> None:
    """Fabric's `all_reduce` overwrites its tensors, so scripts call it as a statement. Lite's returns new ones."""
    is_statement = _next_instruction(caller.f_code, caller.f_lasti) == "POP_TOP"
    if is_statement and any(isinstance(leaf, Tensor) for _, leaf in walk(data)):
        raise MisconfigurationException(
            f"{caller.f_code.co_filename}:{caller.f_lineno} drops the result of `all_reduce`, and its argument would "
            "still hold this rank's own value. Write `value = all_reduce(value)`."
        )


@functools.lru_cache(maxsize=256)
def _next_instruction(code: CodeType, offset: int) -> str:
    later = (instruction.opname for instruction in dis.get_instructions(code) if instruction.offset > offset)
    return next(later, "")
