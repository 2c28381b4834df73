"""Sets torch's generators apart by data-parallel shard, and makes them common again, without any communication."""

import torch

from lite.data.keys import mixed
from lite.seed import (
    RandomState,
    changed_generators,
    random_state,
    seeded_since,
    set_random_state,
    shard_of_seed,
    shard_seed,
    torch_state,
)


class ShardSeeds:
    """One per LightningLite. Shard 0 goes on from the common state, and the others are seeded from it."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        #: While the shards draw their own numbers, the state that they had in common before.
        self.common: RandomState | None = None
        #: After a pass that drew: this rank's state at that moment, and the common one that has replaced it.
        self._left: tuple[RandomState, RandomState] | None = None

    def separate(self, shard: int) -> None:
        """Give this shard numbers of its own, unless it has them."""
        self.take_back()
        if self.common is None:
            self.common = torch_state(self.device)
        if shard and shard_of_seed(torch.initial_seed()) != shard:
            self._seed(shard, torch_state(self.device))

    def notice_seeding(self) -> None:
        """A seed from the script replaces the common state."""
        if self.common is not None:
            now = random_state(self.device)
            if "torch" in seeded_since(now | self.common, now):
                self.common = None

    def rejoin(self, shard: int) -> None:
        """Go back to the common state. If the pass has drawn, those numbers must not come again: seed all alike."""
        if self._left is not None:
            return
        self.notice_seeding()
        if self.common is None or (shard and shard_of_seed(torch.initial_seed()) != shard):
            self.common = None
            return
        own = torch_state(self.device)
        set_random_state(self.common, self.device)
        if shard:
            self._seed(shard, self.common)
        if changed_generators(own, torch_state(self.device)):
            self.replace(own)
        else:
            set_random_state(self.common, self.device)
            self.common = None

    def replace(self, own: RandomState) -> None:
        """Seed all ranks alike, and keep `own` for `take_back`."""
        assert self.common is not None
        self._seed(0, self.common)
        self._left = (own, torch_state(self.device))

    def replaced_state(self) -> RandomState:
        """What `rejoin` has replaced, if nothing has been drawn since. Otherwise empty."""
        if self._left is None:
            return {}
        own, replacement = self._left
        if changed_generators(replacement, torch_state(self.device)):
            self.restore(None)
            return {}
        return own

    def take_back(self) -> None:
        """Undo an unused `rejoin`, so that it makes no difference whether or when the script drops an iterator."""
        if self._left is not None:
            set_random_state(self.replaced_state(), self.device)
            self._left = None

    def restore(self, common: RandomState | None) -> None:
        """The generators have been set to an earlier state, to which this belongs."""
        self.common = common
        self._left = None

    def _seed(self, shard: int, state: RandomState) -> None:
        seed = shard_seed(shard, mixed(shard, *(words.numpy().tobytes() for words in state.values())))
        torch.default_generator.manual_seed(seed)
        if self.device is not None and self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
