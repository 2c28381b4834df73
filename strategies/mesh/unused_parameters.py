"""Parameters that some ranks' losses do not depend on, such as the experts that none of a rank's tokens chose.

FSDP reduces the gradients that exist, by position. So a rank sends zeros for those that it lacks, and afterwards the
ranks find out which parameters none of them has used. Those have no gradient, as on one process.
"""

from collections.abc import Sequence
from itertools import zip_longest

from lite.adapters.tensors import in_backward, without_subclass_overrides
from lite.collectives.shared_memory import Topic
from lite.errors import CollectiveError
from lite.runtime.job import Job

from ..common.adapter import after_this_backward
from ..common.transport import differing_messages
from .parameters import ShardedParameter
from .shared_memory import ADVICE, RULE

_END_OF_BACKWARD = Topic("backward", "the end of a backward of a sharded model", RULE, ADVICE)


class UnusedParameters:
    """Those of one model that have had no gradient on this rank in the running backward.

    Args:
        job: That of the ranks which reduce gradients with each other.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        #: The units that have reduced gradients, in order. Each goes by its first parameter.
        self._reduced: list[str] = []
        #: The parameters that have only zeros from this rank, and had no gradient before.
        self._unused: dict[str, ShardedParameter] = {}

    def before_reduce(self, unit: Sequence[ShardedParameter], has_run_backward: bool) -> None:
        """Fill in the gradients that this rank lacks for one unit."""
        with without_subclass_overrides():
            trained = [parameter for parameter in unit if parameter.shard.requires_grad]
            used = [parameter for parameter in trained if parameter.gathered.grad is not None]
            if not (used or (has_run_backward and trained)):
                return
            for parameter in trained:
                if parameter.gathered.grad is not None:
                    self._unused.pop(parameter.name, None)
                    continue
                if parameter.shard.grad is None:
                    self._unused[parameter.name] = parameter
                parameter.give_zero_gradient()
        if not self._reduced and in_backward():
            after_this_backward(self.drop_gradients)
        self._reduced.append(unit[0].name)

    def drop_gradients(self) -> None:
        """Check that all ranks have reduced the same units, and take the zeros from parameters that none has used."""
        reduced, unused = self._reduced, self._unused
        self.forget()
        if not reduced:
            return
        own_report = (reduced, sorted(unused))
        reports = differing_messages(_END_OF_BACKWARD, own_report, self._job) or [own_report]
        for units in zip_longest(*(theirs for theirs, _ in reports), fillvalue="no more"):
            if len(set(units)) > 1:
                raise CollectiveError(
                    "In a sharded model the loss must depend on the same units on every rank, in the same order. They "
                    f"differ in those of:{self._job.channel.table(units)}\n{ADVICE}"
                )
        for name in set(unused).intersection(*(names for _, names in reports)):
            unused[name].set_gradient(None)

    def forget(self) -> None:
        self._reduced = []
        self._unused = {}
