"""The batch sampler that a loader gets in place of its own."""

import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from lite.data.augmentation import Keyed
from lite.data.dealer import Deal, Dealer
from lite.data.keys import sample_keys


class Batcher(BatchSampler):
    """What a loader's iterator takes each batch's indices from. Persistent workers keep it from pass to pass."""

    def __init__(self, dealer: Dealer) -> None:
        super().__init__(dealer, dealer.per_step, dealer.drops)
        self._dealer = dealer

    def __len__(self) -> int:
        return math.ceil(len(self._dealer) / self._dealer.per_step)

    def __iter__(self) -> Iterator[Any]:
        dealer = self._dealer
        deal = dealer.next_deal
        batches: Iterator[Any]
        if dealer.batches or dealer.unbatched:
            batches = iter(dealer)
        elif deal is not None and not deal.empty and (deal.window is not None or dealer.deals):
            batches = dealer.cut_batches(deal)
        else:
            batches = iter(BatchSampler(dealer, dealer.per_step, dealer.drops))
        if deal is None:
            return batches
        return _fed(batches, deal) if deal.key is None else self._with_keys(batches, deal, deal.key)

    def _with_keys(self, batches: Iterator[Any], deal: Deal, key: int) -> Iterator[Keyed]:
        for step, indices in enumerate(batches):
            size = 1 if self._dealer.unbatched else len(indices)
            yield Keyed(indices, sample_keys(key, self._dealer.place(deal, step), size))


def _fed(batches: Iterator[Any], deal: Deal) -> Iterator[Any]:
    yield from deal.feed(batches)  # it may be set between `iter` and the first `next`
