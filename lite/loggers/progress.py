"""One progress bar for the whole job."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property
from time import perf_counter
from typing import Any, Generic, TypeVar

from torch import Tensor
from tqdm import tqdm

from lite.data.loader import LiteDataLoader
from lite.loggers.workload import Workload
from lite.nested import count_samples
from lite.runtime.launch import is_interactive
from lite.train.accumulate import Window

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

    def __init__(self, total: int | None, latest: dict[str, Any], workload: Workload) -> None:
        live = sys.stderr.isatty() or is_interactive()
        self._bar = tqdm(total=total, dynamic_ncols=True, mininterval=0, miniters=0) if live else None
        self._interval = _BAR_SECONDS if live else _LINE_SECONDS
        self._total = total
        self._latest = latest
        self._began = perf_counter()
        self._shown_at = self._began
        self._items = 0
        self._samples = 0
        self._waited = 0.0
        #: The entries of the attention masks so far, and how many of them were padding.
        self._masked = self._padding = 0
        self._workload = workload
        self._earlier_tokens = workload.tokens

    def count(self, samples: int, waited: float) -> None:
        self._items += 1
        self._samples += samples
        self._waited += waited

    def count_padding(self, batch: Any) -> None:
        """Only a mask on the host counts, since reading one from a device would wait for it."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, Tensor) and mask.is_cpu and mask.ndim == 2:
            self._masked += mask.numel()
            self._padding += mask.numel() - int(mask.count_nonzero())

    def show_if_due(self, now: float) -> None:
        if now - self._shown_at >= self._interval:
            self._show(now)

    def close(self) -> None:
        self._show(perf_counter())
        if self._bar is not None:
            self._bar.close()

    def _show(self, now: float) -> None:
        self._shown_at = now
        elapsed = max(now - self._began, 1e-9)
        facts = [f"{name}={float(value):.4g}" for name, value in self._latest.items()]
        if self._samples:
            facts.append(f"{self._samples / elapsed:,.0f} samples/s")
        facts += self._token_rates(elapsed)
        if self._masked:
            facts.append(f"padding {self._padding / self._masked:.0%}")
        facts.append(f"data wait {self._waited / elapsed:.0%}")
        postfix = ", ".join(facts)
        if self._bar is None:
            line = tqdm.format_meter(self._items, self._total or 0, elapsed, ncols=0, postfix=postfix)
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update(self._items - self._bar.n)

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
        display = _Display(self._total(), self._latest, self._workload)
        if isinstance(self.iterable, LiteDataLoader):
            self.iterable._onlooker = display.count_padding
        asked_at = perf_counter()
        try:
            for item in items:
                waited = perf_counter() - asked_at
                display.count(self._samples(item), waited)
                if not isinstance(self.iterable, LiteDataLoader):
                    for batch in item._batches if isinstance(item, Window) else [item]:
                        display.count_padding(batch)
                yield item
                asked_at = perf_counter()
                display.show_if_due(asked_at)
        finally:
            if sys.meta_path is not None:  # not while Python shuts down, after a traceback
                display.close()

    def _total(self) -> int | None:
        try:
            return len(self.iterable) if isinstance(self.iterable, Sized) else None
        except TypeError:  # a loader of a stream
            return None

    def _samples(self, item: Any) -> int:
        """Over all ranks, taking theirs to be as large as this rank's."""
        current = self.iterable._pass if isinstance(self.iterable, LiteDataLoader) else None
        if current is not None:
            own = current.size(current.handed - 1)
        elif isinstance(item, Window):
            own = item.samples
        elif isinstance(item, int):  # a step or an epoch
            own = 0
        else:
            own = count_samples(item)
        return own * self._job.mesh.data_count
