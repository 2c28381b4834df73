"""A backend on top of gloo that fails where NCCL would hang or give another result.

    with strict_nccl() as launches:
        results = on_ranks(train, strategy="mesh:pipeline=3", devices=3)

The ranks are forked inside the block. gloo moves their data, while `backend` notes what each would launch on NCCL. At
the block's end `replay` runs those launches strictly in order, so a fault shows in every run and needs no timeout.
`placement` says which tensors would be on a GPU. Streams are not modelled.
"""

import tempfile
from contextlib import ExitStack, contextmanager

import pytest
import torch

from tests.strict_nccl.backend import WITH_GLOO, acting_as_nccl, read_launches
from tests.strict_nccl.placement import on_host, tracking_placement
from tests.strict_nccl.replay import NCCLFault, replay
from tests.support import through_shared_memory

__all__ = ["WITH_GLOO", "NCCLFault", "on_host", "strict_nccl"]


@contextmanager
def strict_nccl(backend=WITH_GLOO):
    """Yields a dict, which holds each rank's launches after the block.

    Args:
        backend: What the job seems to run on: Lite's default for GPUs, or "nccl", which takes no CPU tensors at all.
    """
    if torch.__version__ < "2.13":
        pytest.skip("this torch's dispatcher does not tell which reduction a collective has")
    launches = {}
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            stack.enter_context(through_shared_memory(False))
            stack.enter_context(acting_as_nccl(backend, folder))
            stack.enter_context(tracking_placement())
            yield launches
        launches.update(read_launches(folder))
    replay(launches)
