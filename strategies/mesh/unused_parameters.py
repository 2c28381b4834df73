"""Parameters that some ranks' losses do not depend on, such as the experts that none of a rank's tokens chose.

FSDP reduces the gradients that exist, by position. So a rank sends zeros for those that it lacks, and afterwards the
ranks find out which parameters none of them has used. Those have no gradient, as on one process.
"""

import operator
from collections.abc import Sequence

from lite.adapters.tensors import in_backward, without_subclass_overrides
from lite.runtime.job import Job

from ..common.adapter import after_this_backward
from .parameters import ShardedParameter


class UnusedParameters:
    """Those of one model that have had no gradient on this rank in the running backward.

    Args:
        job: That of the ranks which reduce gradients with each other.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._has_reduced = False
        #: The parameters that have only zeros from this rank, and had no gradient before.
        self._unused: dict[str, ShardedParameter] = {}

    def before_reduce(self, unit: Sequence[ShardedParameter], has_run_backward: bool) -> bool:
        """Fill in the gradients that this rank lacks for one unit. Return whether FSDP has any to reduce."""
        with without_subclass_overrides():
            trained = [parameter for parameter in unit if parameter.shard.requires_grad]
            used = [parameter for parameter in trained if parameter.gathered.grad is not None]
            if not (used or (has_run_backward and trained)):
                return False
            for parameter in trained:
                if parameter.gathered.grad is not None:
                    self._unused.pop(parameter.name, None)
                    continue
                if parameter.shard.grad is None:
                    self._unused[parameter.name] = parameter
                parameter.give_zero_gradient()
        if not self._has_reduced and in_backward():
            after_this_backward(self.drop_gradients)
        self._has_reduced = True
        return True

    def drop_gradients(self) -> None:
        """Take the zeros from the parameters that no rank has used."""
        has_reduced, unused = self._has_reduced, self._unused
        self.forget()
        if not has_reduced:
            return
        collect = self._job.channel.post_reduce("the end of a backward of a sharded model", set(unused), operator.and_)
        if unused:  # otherwise this rank knows the answer, and need not wait for the others
            for name in collect():
                unused[name].set_gradient(None)

    def forget(self) -> None:
        self._has_reduced = False
        self._unused = {}
