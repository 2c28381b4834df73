"""Things that scripts do because they work in Fabric, and that would go wrong in silence here."""

import dis
import functools
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from lite.errors import MisconfigurationException
from lite.nested import walk


def overwrite_if_dropped(caller: FrameType, data: Any, result: Any) -> None:
    """Fabric's `all_reduce` overwrites its tensors, so scripts such as litgpt's call it as a statement.

    Scripts that use the result rely on an unchanged argument, and only the caller's next instruction tells them apart.
    """
    if _next_instruction(caller.f_code, caller.f_lasti) != "POP_TOP":
        return
    results = dict(walk(result))
    for path, tensor in walk(data):
        if not isinstance(tensor, Tensor):
            continue
        if not torch.can_cast(results[path].dtype, tensor.dtype):
            raise MisconfigurationException(
                f"{caller.f_code.co_filename}:{caller.f_lineno} drops the result of `all_reduce`, which its argument "
                f"of {tensor.dtype} cannot hold. Write `value = all_reduce(value)`."
            )
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(results[path])


@functools.lru_cache(maxsize=256)
def _next_instruction(code: CodeType, offset: int) -> str:
    later = (instruction.opname for instruction in dis.get_instructions(code) if instruction.offset > offset)
    return next(later, "")
