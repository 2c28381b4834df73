"""Reading a tensor on the host without waiting for the work that is queued after it."""

import torch
from torch import Tensor


class HostCopy:
    """A copy that begins now. A read after a forward has been queued leaves the GPU that forward to work on."""

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self._values = source.to("cpu", non_blocking=source.is_cuda)
        self._arrival = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._values
