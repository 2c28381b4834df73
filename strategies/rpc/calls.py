"""Running a function on another rank, with errors that keep their type and name that rank."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.distributed import rpc
from torch.futures import Future

from lite.collectives.channel import portable
from lite.collectives.status import peer_ended_error
from lite.errors import CollectiveError

from .adapter import is_lost_connection, is_timeout, worker_name
from .service import Service
from .unused import Message, unpack


def call_on(call: str, rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Start `function(*args)` on `rank`. `call` is the name under which the user knows it."""
    Service.require(call)
    answer: Future[Any] = Future()

    def settle(raw: Future[Any]) -> None:
        try:
            with explained(call, rank):
                result, failure = raw.wait()
        except Exception as error:
            answer.set_exception(error)
            return
        if failure is None:
            answer.set_result(unpack(result) if isinstance(result, Message) else result)
        else:
            answer.set_exception(failure)

    with explained(call, rank):
        raw = rpc.rpc_async(worker_name(rank), _answer, (rank, function, args))
        raw.add_done_callback(settle)
    return answer


def call_on_each(call: str, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
    """Run on several ranks at once, with `arguments` by rank. An error is raised when none is at work any more."""
    answers = {rank: call_on(call, rank, function, *own) for rank, own in arguments.items()}
    results = {}
    errors = []
    for rank, answer in answers.items():
        try:
            results[rank] = answer.wait()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


@contextmanager
def explained(call: str, rank: int | None = None) -> Iterator[None]:
    """Turns torch's errors for a worker that is gone or silent into Lite's."""
    peer = "another rank" if rank is None else f"rank {rank}"
    try:
        yield
    except RuntimeError as error:
        if is_lost_connection(error):
            raise peer_ended_error(
                f"RPC lost the connection to {peer} in `{call}`. That rank has ended or cannot be reached; its own "
                "output gives the cause."
            ) from error
        if is_timeout(error):
            raise CollectiveError(
                f"`{call}` got no answer from {peer} within `timeout`. If that rank is merely slow, raise `timeout`."
            ) from error
        raise


def _answer(rank: int, function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, BaseException | None]:
    """An exception travels as a value, since torch's futures can lose its type."""
    try:
        return function(*args), None
    except Exception as error:
        failure = portable(error)
        remote_traceback = "".join(traceback.format_exception(error)).rstrip()
        failure.add_note(f"This happened on rank {rank}:\n{remote_traceback}")
        return None, failure
