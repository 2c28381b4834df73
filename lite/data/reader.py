"""What the readers of map-style datasets and of streams have in common."""

from typing import Any

from lite.data.passes import Split
from lite.errors import MisconfigurationException
from lite.runtime.job import Job


class Reader:
    """Opens a loader's passes, and knows who splits its data."""

    job: Job
    split: Split

    @property
    def is_split(self) -> bool:
        """Whether the script has split the data by rank."""
        return self.split is Split.BY_SCRIPT

    def require_same_count(self, position: dict[str, Any]) -> None:
        count = self.job.mesh.data_count
        if position["shards"] != count:
            raise MisconfigurationException(
                f"The loader's data was split by the script for {position['shards']} process(es), so the rest of "
                f"its epoch cannot be shared among {count}. Resume on the same count."
            )
