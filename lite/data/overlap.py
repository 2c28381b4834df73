"""Whether streams that differ between the ranks are parts of the data, or shuffles of all of it.

No first stretch can tell, so all samples are hashed. Each rank keeps those with the lowest hashes, which picks the same
samples on all of them, in bounded memory.
"""

import operator
from collections.abc import Iterable

from lite.data.passes import STEP
from lite.data.splits import unclear_split
from lite.runtime.job import Job

#: With so many, a shuffle shows once about one in 500 of a rank's samples is also one of rank 0's.
_KEPT_SAMPLES = 16_384
#: So many samples may be in common by chance. On many ranks the first bound can stop a correct job whose data has a few
#: duplicates, so it holds only at the start, where that costs little.
_SHARED_AT_THE_START = 8
_SHARED_LATER = 32


class Overlap:
    """A sketch of this rank's samples in one pass."""

    def __init__(self) -> None:
        self._count = 0
        #: Each sample's fingerprint, and its place in the pass.
        self._samples: list[tuple[bytes, int]] = []

    def add(self, fingerprints: Iterable[bytes | None]) -> None:
        for fingerprint in filter(None, fingerprints):
            self._samples.append((fingerprint, self._count))
            self._count += 1
        if len(self._samples) > 2 * _KEPT_SAMPLES:
            self._samples = sorted(self._samples)[:_KEPT_SAMPLES]

    def refuse_if_shared(self, job: Job) -> None:
        """Every rank calls this."""
        samples = sorted(self._samples)[:_KEPT_SAMPLES]
        own = dict(samples)
        of_rank_zero = job.channel.broadcast(STEP, own)
        # Duplicates that are neighbours in the data go to different ranks at about the same place.
        nearby = len(own) // 64
        shared = sum(abs(own[mark] - of_rank_zero[mark]) >= nearby for mark in own.keys() & of_rank_zero.keys())
        # Data has duplicates, but then each part has some too. A split may also be padded with one sample.
        bound = _SHARED_AT_THE_START if self._count < 2 * _KEPT_SAMPLES else _SHARED_LATER
        by_chance = 8 * (len(samples) - len(own)) + min(bound, 1 + len(own) // 2)
        if job.channel.reduce(STEP, job.mesh.data_index > 0 and shared > by_chance, operator.or_):
            raise unclear_split("The ranks' streams differ, but have samples in common")
