"""Copying a checkpoint's content to the CPU, and the thread that writes it while the training goes on."""

import copy
import mmap
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lite.adapters.threads import before_thread_pools_close
from lite.nested import map_leaves, walk
from lite.pieces import Piece, keeping_ties
from lite.runtime.job import Job
from lite.train.registry import weakly

_HUGE_PAGE = 2 << 20
#: Seconds. A job that has failed may have lost the peers that the write waits for.
_PATIENCE_ON_ERROR = 2.0


class BackgroundWriter:
    """Runs one write at a time. Its error is raised by the next `finish`, at the latest when the job ends."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._finishes_at_end = False
        self._path = ""
        self._has_peers = False
        #: Page faults cost over ten times the copy itself, so one save's memory serves the next.
        self._blocks: list[mmap.mmap] = []

    @property
    def is_pending(self) -> bool:
        """Whether a write was started since the last `finish`. The ranks agree on that, however far each one is."""
        return self._thread is not None

    def stage(self, content: Any) -> Any:
        """A copy on the CPU that training cannot change. Call `finish` first: it takes over the last one's memory."""
        spare_by_size = defaultdict(list)
        for block in self._blocks:
            spare_by_size[len(block)].append(block)
        self._blocks = []

        def allocate(size: int) -> mmap.mmap:
            spare = spare_by_size[size]
            self._blocks.append(spare.pop() if spare else _huge_pages(size))
            return self._blocks[-1]

        copy_tensor = keeping_ties(lambda tensor: _copy_to_cpu(tensor, allocate))

        def copy_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Piece):
                return leaf.converted(copy_tensor)
            return copy_tensor(leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

        copied = map_leaves(copy_leaf, content)
        # A container in which nothing changed is still the script's own.
        already_copied = {id(leaf): leaf for _, leaf in walk(copied)}
        return copy.deepcopy(copied, already_copied)

    def start(self, write: Callable[[], None], path: str, job: Job) -> None:
        """Run `write`, which saves to `path`. It is finished or reported when the job ends."""

        def run() -> None:
            try:
                write()
            except Exception as error:
                error.add_note("This was a save with `blocking=False`.")
                self._failure = error

        self._path = path
        self._has_peers = job.cluster.world_size > 1
        self._thread = threading.Thread(target=run, name="lite-checkpoint")
        self._thread.start()
        if not self._finishes_at_end:
            self._finishes_at_end = True
            job.cleanup.push(self.at_end)
            before_thread_pools_close(weakly(self.wait))

    def wait(self) -> None:
        """Wait for the write, and leave its error for `finish`."""
        if self._thread is not None:
            self._thread.join()

    def finish(self) -> None:
        self.wait()
        failure = self._failure
        self._thread = None
        self._failure = None
        if failure is not None:
            raise failure

    def at_end(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        """The job ends, perhaps with `error`. That stays the one that is raised."""
        self._finishes_at_end = False
        self._blocks = []  # lets go of the memory
        if error is None or isinstance(error, SystemExit):
            self.finish()
            return
        if self._thread is None:
            return
        is_in_a_hurry = self._has_peers or isinstance(error, KeyboardInterrupt)
        self._thread.join(_PATIENCE_ON_ERROR if is_in_a_hurry else None)
        if self._thread.is_alive():
            _report(f"the job ends while {self._path} is being saved. It may hold the earlier checkpoint, or none.")
        elif self._failure is not None:
            _report(f"a save in the background failed too: {self._failure}")
        self._thread = None
        self._failure = None


def _report(message: str) -> None:
    print(f"Lite: {message}", file=sys.stderr, flush=True)


def on_cpu(content: Any) -> Any:
    """The content with its tensors on the CPU. Pieces stay where they are: they are written one at a time."""

    def move(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else _copy_to_cpu(tensor, _huge_pages)

    move_once = keeping_ties(move)
    return map_leaves(lambda leaf: move_once(leaf) if isinstance(leaf, Tensor) else leaf, content)


def _copy_to_cpu(tensor: Tensor, allocate: Callable[[int], mmap.mmap]) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.nbytes < _HUGE_PAGE:
        return tensor.detach().to("cpu", copy=True)
    room = torch.frombuffer(allocate(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
    return room.copy_(tensor.detach())


def _huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
