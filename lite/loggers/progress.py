"""One progress bar for the whole job."""

import math
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import length_hint
from time import perf_counter
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from lite.data.loader import LiteDataLoader
from lite.data.passes import Pass
from lite.loggers.padding import Padding
from lite.loggers.workload import Workload
from lite.nested import count_samples
from lite.runtime.launch import is_interactive
from lite.tensors.host_copy import HostCopy
from lite.train.window import Window

T = TypeVar("T")
_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0


def print_beside_bars(*args: Any, **kwargs: Any) -> None:
    """`print`, without tearing a progress bar."""
    kwargs.setdefault("flush", True)  # or a rank that is killed takes its last lines along
    with tqdm.external_write_mode(kwargs.get("file") or sys.stdout, nolock=True):
        print(*args, **kwargs)


class _Display:
    """One loop's figures, as a bar on a terminal or in a notebook, and otherwise as a plain line now and then."""

    def __init__(self, total: int, latest: dict[str, Any], workload: Workload) -> None:
        live = sys.stderr.isatty() or is_interactive()
        self._bar = tqdm(total=total or None, dynamic_ncols=True, mininterval=0, miniters=0) if live else None
        self._interval = _BAR_SECONDS if live else _LINE_SECONDS
        self._total = total
        self._latest = latest
        self._loss: HostCopy | None = None
        self._began = self._shown_at = perf_counter()
        self._initial = 0
        self._items = 0
        self._samples = 0
        self._waited = 0.0
        self.padding = Padding()
        self._workload = workload
        self._earlier_tokens = workload.tokens

    def count(self, samples: int, waited: float) -> None:
        self._items += 1
        self._samples += samples
        self._waited += waited

    def start_at(self, position: int) -> None:
        """A resumed loop has done so many items already. They do not count for the rates."""
        self._initial = position
        if self._bar is not None:
            self._bar.initial = self._bar.n = self._bar.last_print_n = position
            self._bar.refresh()

    def show_if_due(self, now: float) -> None:
        if now - self._shown_at >= self._interval:
            self._show(now)

    def close(self) -> None:
        self._loss = None  # the last line has the last loss
        self._show(perf_counter())
        if self._bar is not None:
            self._bar.close()

    def _show(self, now: float) -> None:
        self._shown_at = now
        elapsed = max(now - self._began, 1e-9)
        facts = [f"{name}={float(self._on_host(value)):.4g}" for name, value in self._latest.items()]
        if self._samples:
            facts.append(f"{self._samples / elapsed:,.0f} samples/s")
        facts += self._token_rates(elapsed)
        if self.padding.share is not None:
            facts.append(f"padding {self.padding.share:.0%}")
        facts.append(f"data wait {self._waited / elapsed:.0%}")
        postfix = ", ".join(facts)
        position = self._initial + self._items
        if self._bar is None:
            line = tqdm.format_meter(position, self._total, elapsed, 0, postfix=postfix, initial=self._initial)
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update(position - self._bar.n)

    def _on_host(self, value: Any) -> Any:
        """A bar draws too often to wait for a GPU's loss, so it shows the one that it asked for when it last drew."""
        if self._bar is None or not getattr(value, "is_cuda", False):
            return value
        earlier, self._loss = self._loss, HostCopy(value)
        return (earlier or self._loss).read()

    def _token_rates(self, elapsed: float) -> list[str]:
        tokens = self._workload.tokens - self._earlier_tokens
        if tokens <= self._samples:  # there is no `weight`, or it counts samples
            return []
        rates = [f"{tokens / elapsed:,.0f} tokens/s"]
        if self._tokens_at_peak is not None:
            rates.append(f"MFU ~{tokens / elapsed / self._tokens_at_peak:.0%}")
        return rates

    @cached_property
    def _tokens_at_peak(self) -> float | None:
        """Per second, if all devices ran at their peak."""
        peak = self._workload.peak_flops()
        if peak is None:
            return None
        flops = self._workload.flops_per_token()
        return peak * self._workload.job.cluster.world_size / flops if flops else None


class Progress(Generic[T]):
    """Yields what `iterable` yields, and shows the progress on rank 0.

    Args:
        iterable: A loader, its windows, or anything else.
        workload: The job, and what it has computed.
        latest: The last number logged under each name. The reporter keeps it up to date.
    """

    def __init__(self, iterable: Iterable[T], workload: Workload, latest: dict[str, Any]) -> None:
        self.iterable = iterable
        self._workload = workload
        self._job = workload.job
        self._latest = latest

    def around(self, iterable: Iterable[Any]) -> "Progress[Any]":
        """The same bar around something else, such as the windows made of this loader."""
        return Progress(iterable, self._workload, self._latest)

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        items = iter(self.iterable)  # at the same moment on all ranks, since a loader communicates here
        return self._shown(items) if self._job.cluster.global_rank == 0 else items

    def _shown(self, items: Iterator[T]) -> Iterator[T]:
        display = _Display(length_hint(self.iterable), self._latest, self._workload)
        loader = self.iterable if isinstance(self.iterable, LiteDataLoader) else None
        if loader is not None:
            loader._onlooker = display.padding.count
        asked_at = perf_counter()
        try:
            for number, item in enumerate(items):
                waited = perf_counter() - asked_at
                current = None if loader is None else loader._pass
                if number == 0:  # only now has a loader taken up its position
                    display.start_at(_items_before(item, current))
                # The other ranks' batches are taken to be as large as this one's.
                display.count(_samples(item, current) * self._job.mesh.data_count, waited)
                if loader is None:
                    display.padding.count(item)
                yield item
                asked_at = perf_counter()
                display.show_if_due(asked_at)
        finally:
            if sys.meta_path is not None:  # not while Python shuts down, after a traceback
                display.close()


def _items_before(first: Any, current: Pass | None) -> int:
    """How many batches or windows of this epoch came before the resume."""
    if isinstance(first, Window):
        return first.windows_before
    return 0 if current is None else math.ceil(current.rounds_before)


def _samples(item: Any, current: Pass | None) -> int:
    if current is not None:
        return current.size(current.handed - 1)
    if isinstance(item, Window):
        return item.samples
    return 0 if isinstance(item, int) else count_samples(item)  # an int is a step or an epoch
