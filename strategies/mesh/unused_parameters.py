"""Parameters that some ranks' losses do not depend on, such as the experts that none of a rank's tokens chose.

FSDP reduces the gradients that exist, by position. So a rank sends zeros for those that it lacks, and afterwards the
ranks find out which parameters none of them has used. Those have no gradient, as on one process.
"""

from collections.abc import Sequence

from lite.adapters.tensors import without_subclass_overrides
from lite.collectives.shared_memory import Topic
from lite.errors import CollectiveError
from lite.runtime.job import Job

from ..common.transport import differing_messages
from .parameters import ShardedParameter
from .shared_memory import ADVICE, RULE

_END_OF_BACKWARD = Topic("backward", "the end of a backward of a sharded model", RULE, ADVICE)


class UnusedParameters:
    """Those of one unit that have had no gradient on this rank in the running backward."""

    def __init__(self, parameters: Sequence[ShardedParameter]) -> None:
        self.parameters = parameters
        #: How often the unit has reduced gradients. None outside a backward that `drop_unused_gradients` will follow.
        self.reductions: int | None = None
        #: The parameters that have only zeros from this rank, and had no gradient before.
        self.unused: set[ShardedParameter] = set()
        self.has_run_backward = False

    def start(self) -> None:
        self.reductions = 0
        self.unused = set()

    def before_reduce(self) -> None:
        has_run, self.has_run_backward = self.has_run_backward, False
        if self.reductions is None:
            return
        with without_subclass_overrides():
            trained = [parameter for parameter in self.parameters if parameter.shard.requires_grad]
            missing = [parameter for parameter in trained if parameter.gathered.grad is None]
            if len(missing) == len(trained) and not (has_run and trained):
                return
            self.reductions += 1
            self.unused.intersection_update(missing)
            for parameter in missing:
                if parameter.shard.grad is None:
                    self.unused.add(parameter)
                parameter.give_zero_gradient()


def drop_unused_gradients(units: Sequence[UnusedParameters], job: Job) -> None:
    """Called on all ranks that have reduced gradients with each other."""
    reduced = [(unit.parameters[0].name, unit.reductions) for unit in units if unit.reductions]
    unused = {parameter.name: parameter for unit in units for parameter in unit.unused}
    for unit in units:
        unit.reductions = None
    if not reduced:
        return
    own_report = (reduced, sorted(unused))
    reports = differing_messages(_END_OF_BACKWARD, own_report, job) or [own_report]
    if any(theirs != reduced for theirs, _ in reports):
        common = set(reduced).intersection(*(theirs for theirs, _ in reports))
        lines = [", ".join(name for name, count in theirs if (name, count) not in common) for theirs, _ in reports]
        raise CollectiveError(
            "In a sharded model the loss must depend on the same units on every rank. They differ in those of:"
            f"{job.channel.table([line or 'nothing else' for line in lines])}\nName only layers that every rank runs "
            "in `auto_wrap_policy`, or use `strategy='ddp_find_unused_parameters_true'`."
        )
    for name in set(unused).intersection(*(names for _, names in reports)):
        unused[name].set_gradient(None)
