"""The meeting that begins every Lite collective.

To *meet* is to exchange a small object, and to check on the way that all ranks are in the same call. So ranks in
different calls raise where gloo would hang or abort.

What a rank sends does not grow with the number of ranks as long as the ranks' messages are equal, or are merged with
`reduce`. Only messages that differ all have to reach every rank.
"""

import functools
import hashlib
import inspect
import os
import pickle
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lite.collectives.meetings import (
    Caller,
    DirectExchange,
    Mismatch,
    Pickled,
    list_along_tree,
    merge_along_tree,
    open_envelopes,
)
from lite.collectives.order import CollectiveOrder, Topic
from lite.collectives.packing import dumps, exchange_bytes
from lite.collectives.stack import user_line
from lite.collectives.status import Progress, explain_skipped_step, peer_ended_error
from lite.collectives.tree import Tree, TreeThread, neighbours
from lite.collectives.watchdog import FINISHED, Watchdog
from lite.errors import CollectiveError, MisconfigurationException

T = TypeVar("T")


class Channel:
    """Checked exchanges within a group of ranks.

    Every method that communicates takes a `call`: the name under which the user knows it, the same on all ranks.

    Args:
        group: The ranks. Without a group it is a channel of one, which never communicates.
        watchdog: Is told of the waits, and may end them with an error.
        device: Where the group's backend wants its tensors. The default is the CPU.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        watchdog: Watchdog | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.group = group
        self.watchdog = watchdog
        self.device = device or torch.device("cpu")
        #: The members' ranks in the job.
        self.ranks = [0] if group is None else dist.get_process_group_ranks(group)
        #: This rank's position among the members.
        self.rank = 0 if group is None else group.rank()
        self.size = len(self.ranks)
        self.order = CollectiveOrder()
        self._collect_posted: Callable[[], Any] | None = None
        self._process_id = os.getpid()
        self._tree_thread: TreeThread | None = None
        # Two ranks need one hop, where a tree takes two. And only the watchdog can end a wait for that thread.
        if self.size > 2 and watchdog is not None and self.device.type == "cpu":
            self._tree_thread = TreeThread(self.rank, self.size)
            weakref.finalize(self, self._tree_thread.retire).atexit = False  # exit handlers still meet

    def meet(self, call: str, message: Any = None) -> list[Any]:
        """Wait for every rank to make this call, and return their messages in rank order.

        Args:
            call: The name of the call.
            message: Anything that can be pickled.
        """
        return self.post(call, message)()

    def announce(self, topic: Topic) -> None:
        """Call this before a collective on tensors. Ranks that come to different ones get an error.

        In a loop that repeats itself it soon stops communicating: see `lite.collectives.order`.

        Args:
            topic: What the collective is about.
        """
        self.order.check(topic, self.meet)

    def broadcast(self, call: str, message: T | None, source: int = 0) -> T:
        """Return one rank's message on all ranks.

        Args:
            call: The name of the call.
            message: Anything that can be pickled. Only the source's is sent.
            source: The sender's position among the members.
        """
        result: T = self.meet(call, message if self.rank == source else None)[source]
        return result

    def differences(self, call: str, message: Any) -> list[Any] | None:
        """None if all ranks have the same message, of which only a digest travels then. Otherwise as `meet`.

        Args:
            call: The name of the call.
            message: Anything that can be pickled. Equal objects that pickle differently count as different.
        """
        if self.size == 1:
            return None
        pickled, failure = _try_to_pickle(message)
        digests = self.meet(call, hashlib.sha256(pickled).digest()[:16])
        return None if len(set(digests)) == 1 and not failure else self.meet(call, message)

    def reduce(self, call: str, message: T, merge: Callable[[T, T], T]) -> T:
        """Merge the ranks' messages, and return the same result on all ranks.

        Args:
            call: The name of the call.
            message: Plain data: numbers, text, arrays and containers of them.
            merge: Makes one message of two, the earlier ranks' first: `max`, `operator.add`, ... It is associative,
                does not raise, and may run in another thread.
        """
        return self.post_reduce(call, message, merge)()

    def gather(self, call: str, message: Any) -> list[Any] | None:
        """Return all messages, in rank order, on the first member. The others receive none, and return None.

        Args:
            call: The name of the call.
            message: Anything that can be pickled.
        """
        if self.size == 1:
            return [message]
        pickled, failure = _try_to_pickle(message)
        longest = self._post(call, dumps(len(pickled)), failure, max)()
        own = self._as_tensor(pickled.ljust(longest))  # unpickling stops at the pickle's end
        parts = [torch.empty_like(own) for _ in self.ranks] if self.rank == 0 else None
        self.wait(call, dist.gather(own, parts, group=self.group, async_op=True, group_dst=0))
        return None if parts is None else [pickle.loads(part.cpu().numpy().data) for part in parts]

    def post(self, call: str, message: Any = None) -> Callable[[], list[Any]]:
        """Start a meeting, and return the function that waits for it. Work done in between overlaps with it.

        Args:
            call: The name of the call.
            message: Anything that can be pickled.
        """
        if self.size == 1:
            return lambda: [message]
        return self._post(call, *_try_to_pickle(message))

    def post_reduce(self, call: str, message: T, merge: Callable[[T, T], T]) -> Callable[[], T]:
        """Start a `reduce`, and return the function that waits for it.

        Args:
            call: The name of the call.
            message: As for `reduce`.
            merge: As for `reduce`.
        """
        if self.size == 1:
            return lambda: message
        return self._post(call, *_try_to_pickle(message), merge)

    def wait(self, call: str, work: Any, *, is_meeting: bool = False) -> None:
        """Wait for a collective in slices, so that signals and the watchdog's verdict get through.

        Args:
            call: The name of the call.
            work: What torch returns for `async_op=True`.
            is_meeting: For the channel's own use.
        """
        if self.device.type != "cpu" or self.watchdog is None:
            work.wait()
            return
        one_slice = timedelta(seconds=self.watchdog.clocks.tick)
        with self.watchdog.tracker.waiting(call, meeting_in=self.group if is_meeting else None):
            while True:
                try:
                    work.wait(one_slice)
                    return
                except RuntimeError:  # the same for the slice's end and for a failure
                    if work.is_completed():
                        break
                self.watchdog.check()
            try:
                work.wait()  # it may have succeeded just after the slice's end
            except RuntimeError as error:
                raise self.watchdog.lost_peer(call) from error

    def together(self, call: str, action: Callable[[], T]) -> T:
        """Run `action` and return its result. If it fails on any rank, raise on all.

        Args:
            call: The name of the call.
            action: A function that does not communicate.
        """
        try:
            result = action()
        except Exception as error:
            self.meet(call, portable(error))
            raise
        for rank, failure in zip(self.ranks, self.meet(call), strict=True):
            if failure is not None:
                failure.add_note(f"This happened on rank {rank}.")
                raise failure
        return result

    def on_rank_zero(self, call: str, action: Callable[[], T]) -> T:
        """Run `action` on the first member only. All ranks get its result, or its error.

        Args:
            call: The name of the call.
            action: A function that does not communicate.
        """
        return self.broadcast(call, self.together(call, lambda: action() if self.rank == 0 else None))

    def broadcast_tensor(self, call: str, tensor: Tensor, source: int) -> None:
        """Fill a tensor from one rank's.

        Args:
            call: The name of the call.
            tensor: The ranks have agreed on its size, in a meeting.
            source: The sender's position among the members.
        """
        if self.size == 1 or not tensor.numel():
            return
        if tensor.is_cpu:
            self.wait(call, dist.broadcast(tensor, group=self.group, async_op=True, group_src=source))
        else:  # also in a channel that meets on the CPU: NCCL would take the end of a slice for a failure
            dist.broadcast(tensor, group=self.group, group_src=source)

    def disconnect(self) -> None:
        """End a meeting that will never be complete, on all ranks. The channel is of no use afterwards."""
        assert self.group is not None
        Tree(self.group, *neighbours(self.rank, self.size)).disconnect()

    def table(self, lines: Sequence[str]) -> str:
        """For an error message: each of `lines` after its member's rank."""
        return "".join(f"\n  rank {rank}: {line}" for rank, line in zip(self.ranks, lines, strict=True))

    def _post(
        self, call: str, pickled: bytes, failure: str | None, merge: Callable[[Any, Any], Any] | None = None
    ) -> Callable[[], Any]:
        """The returned function gives the list of the messages or, with `merge`, the one that they make."""
        if os.getpid() != self._process_id:
            raise MisconfigurationException(f"`{call}` was called in a forked process. Call it in the training loop.")
        if self._collect_posted is not None:
            self._collect_posted()  # it may need a second exchange, which must come first on all ranks
        steps = None if self.watchdog is None or self.watchdog.serves else self.watchdog.tracker.steps
        merge_name = "" if merge is None else getattr(merge, "__name__", "unnamed")
        caller = Caller(call, user_line(inspect.currentframe()), steps, merge_name, failure)
        if self._tree_thread is None:
            finish = self._start_direct(caller, pickled, merge)
        elif merge is None:
            finish = self._start_listing(caller, pickled)
        else:
            finish = self._start_merging(caller, pickled, merge)
        results: list[Any] = []

        def collect() -> Any:
            if not results:
                self._collect_posted = None
                results.append(finish())
            return results[0]

        self._collect_posted = collect
        return collect

    def _start_direct(
        self, caller: Caller, pickled: bytes, merge: Callable[[Any, Any], Any] | None
    ) -> Callable[[], Any]:
        assert self.group is not None
        exchange = DirectExchange(self.group, self.device, caller, pickled)
        if self.watchdog is not None and self.device.type == "cpu":
            self.watchdog.tracker.begin_meeting(self.group, "gloo")

        def finish() -> Any:
            self.wait(caller.call, exchange.work, is_meeting=True)
            envelopes = self._with_long_ones(caller.call, exchange.envelopes(), exchange.envelope)
            messages = [pickle.loads(message) for message in self._checked(open_envelopes(envelopes))]
            return messages if merge is None else functools.reduce(merge, messages)

        return finish

    def _start_listing(self, caller: Caller, pickled: bytes) -> Callable[[], list[Any]]:
        outcome = self._start_in_tree(functools.partial(list_along_tree, caller, pickled))

        def finish() -> list[Any]:
            contents: list[Pickled | int] = []
            for run in self._checked(self._wait_for_tree(caller.call, outcome)):
                contents += [run.content] * run.ranks
            return [pickle.loads(message) for message in self._with_long_ones(caller.call, contents, pickled)]

        return finish

    def _start_merging(self, caller: Caller, pickled: bytes, merge: Callable[[Any, Any], Any]) -> Callable[[], Any]:
        def merge_pickled(earlier: bytes, later: bytes) -> bytes:
            return dumps(merge(pickle.loads(earlier), pickle.loads(later)))

        outcome = self._start_in_tree(functools.partial(merge_along_tree, caller, pickled, merge_pickled))
        return lambda: pickle.loads(self._checked(self._wait_for_tree(caller.call, outcome)))

    def _start_in_tree(self, task: Callable[[Tree], T]) -> futures.Future[T]:
        assert self.group is not None and self.watchdog is not None and self._tree_thread is not None
        self.watchdog.tracker.begin_meeting(self.group)
        return self._tree_thread.start(self.group, task)

    def _wait_for_tree(self, call: str, outcome: futures.Future[T]) -> T:
        assert self.watchdog is not None
        with self.watchdog.tracker.waiting(call, meeting_in=self.group):
            while futures.wait([outcome], self.watchdog.clocks.tick).not_done:
                self.watchdog.check()
            try:
                return outcome.result()
            except RuntimeError as error:
                raise self.watchdog.lost_peer(call) from error

    def _with_long_ones(self, call: str, contents: list[Pickled | int], own: bytes | bytearray) -> list[Pickled]:
        """A second exchange, for the messages of which the first has only brought the length."""
        lengths = {rank: content for rank, content in enumerate(contents) if isinstance(content, int)}
        parts: dict[int, Tensor] = {}
        if len(lengths) == 1:
            ((sender, length),) = lengths.items()
            if sender == self.rank:
                parts[sender] = self._as_tensor(own)
            else:
                parts[sender] = torch.empty(length, dtype=torch.uint8, device=self.device)
            self.broadcast_tensor(call, parts[sender], sender)
        elif lengths:
            sizes = [content if isinstance(content, int) else len(content) for content in contents]
            parts = dict(enumerate(exchange_bytes(self._as_tensor(own), sizes, self.group)))
        return [
            parts[rank].cpu().numpy().data if isinstance(content, int) else content
            for rank, content in enumerate(contents)
        ]

    def _as_tensor(self, pickled: bytes | bytearray) -> Tensor:
        writable = pickled if isinstance(pickled, bytearray) else bytearray(pickled)
        return torch.frombuffer(writable, dtype=torch.uint8).to(self.device)

    def _checked(self, outcome: T | Mismatch) -> T:
        if not isinstance(outcome, Mismatch):
            return outcome
        callers = outcome.callers
        if len({caller.purpose for caller in callers}) > 1:
            raise self._different_calls(callers)
        lines = [caller.failure or "fine" for caller in callers]
        raise CollectiveError(f"`{callers[0].call}` needs data that can be pickled:{self.table(lines)}")

    def _different_calls(self, callers: list[Caller]) -> CollectiveError:
        lines = []
        progress = {}
        for rank, caller in zip(self.ranks, callers, strict=True):
            lines.append(f"{caller.call} at {caller.line}" if caller.line else caller.call)
            if caller.steps is not None:
                progress[rank] = Progress(caller.steps, caller.call)
        message = (
            f"The ranks are in different calls:{self.table(lines)}\n"
            "Every rank must make the same Lite calls in the same order. Look for a call inside an `if` on the "
            f"rank, or for a loop that runs longer on one rank.{explain_skipped_step(progress)}"
        )
        if any(caller.call is FINISHED for caller in callers):
            return peer_ended_error(message)
        return CollectiveError(message)


def portable(error: BaseException) -> BaseException:
    """A copy of the exception that survives pickling; a RuntimeError with its text if it does not."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy


def _try_to_pickle(message: Any) -> tuple[bytes, str | None]:
    """The pickle, or why there is none. The other ranks must hear of that, or they would wait."""
    try:
        return dumps(message), None
    except Exception as error:
        return b"", f"{type(error).__name__}: {error}"
