"""The gradients of one engine, from a backward to the step."""

import enum
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from lite.adapters.tensors import gradient_hooks, in_backward, without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.runtime.job import Job

from ..common.hooks import GradientHooks
from ..common.replicas import require_same
from . import adapter

_CALL = "a backward under DeepSpeed (its loss must depend on the same parameters on every rank)"


class Phase(enum.Enum):
    """Where the gradients of the settled backward passes are."""

    CLEARED = enum.auto()
    #: On the ranks that computed them.
    LOCAL = enum.auto()
    #: Averaged, and partitioned as the master weights are.
    REDUCED = enum.auto()
    #: The step has used and cleared them. In plain PyTorch they would be there until `zero_grad`.
    CONSUMED = enum.auto()


def _has_script_hook(parameters: Mapping[str, Tensor], name: str) -> bool:
    """The first hook is Lite's. Those that follow the accumulation find a placeholder, so they need no mean."""
    with without_subclass_overrides():
        return len(gradient_hooks(parameters[name])[0]) > 1


class Gradients:
    """`engine.backward` finishes one engine only, and a GAN's loss passes through two. So the engine's hooks reduce the
    gradients during a plain backward, and `settle` then finishes each engine that was reached.

    Args:
        zero: The engine's optimizer.
        parameters: The trained parameters by their names.
        job: Its ranks compare which parameters they used.
        expects_unused: Whether the script has said that some parameters get no gradient.
    """

    def __init__(self, zero: adapter.Zero, parameters: Mapping[str, Tensor], job: Job, expects_unused: bool) -> None:
        self._zero = zero
        self._job = job
        self._parameters = parameters
        self._in_leaf_modules = {name for name, value in parameters.items() if adapter.is_in_leaf_module(value)}
        self.phase = Phase.CLEARED
        #: The names of the parameters that have a gradient, or had one in the last step.
        self.reached: set[str] = set()
        #: Those of a backward that is not settled yet, in the order of their arrival.
        self.unsettled: dict[str, None] = {}
        #: Those whose `.grad` the script has set, to None or to a tensor, without the engine's following it.
        self._dropped: set[str] = set()
        self._assigned: set[str] = set()
        #: Whether plain PyTorch would have added to the gradients that the last step cleared.
        self._lacks_earlier = False
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._arrival(name)) for name, parameter in parameters.items()
        ]
        #: Gives the script's hooks the mean over the ranks.
        self.script_hooks = GradientHooks(job.collectives(), partial(_has_script_hook, parameters))
        with without_subclass_overrides():
            self.script_hooks.watch(parameters)
        self._expects_unused = expects_unused
        #: The order of the last backward that the ranks compared, if it used all parameters.
        self._agreed_order: list[str] | None = None
        self._bucket_checks = ExitStack()
        self._bucket_checks.enter_context(zero.before_each_bucket(self._check_bucket))

    def _arrival(self, name: str) -> Callable[[Tensor], None]:
        unsettled = self.unsettled
        return lambda _: unsettled.setdefault(name)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.script_hooks.watch({})

    @property
    def pending(self) -> bool:
        """Whether there are gradients that no step has used."""
        return bool(self.unsettled) or self.phase in (Phase.LOCAL, Phase.REDUCED)

    def tensors(self) -> list[Tensor]:
        """This rank's part of the gradients."""
        return self._zero.gradients() if self.phase in (Phase.LOCAL, Phase.REDUCED) else []

    def unused(self) -> list[str]:
        return [name for name in self._parameters if name not in self.reached]

    # From backward to step

    def settle(self, reduce: bool = True) -> None:
        """Finish the last backward. Without `reduce`, the gradients stay local if the stage allows it."""
        order = self._take_arrivals()
        if self.phase is Phase.LOCAL and (reduce or not self._zero.can_wait):
            self.phase = Phase.REDUCED
            self._reduce(sorted(self.reached) if self._zero.can_wait else order)

    def _take_arrivals(self) -> list[str]:
        names = list(self.unsettled)
        if not names:
            return names
        if self.phase is Phase.CONSUMED:
            self._lacks_earlier = not self.reached.isdisjoint(names)
            self.reached.clear()
        self.reached.update(names)
        if self._expects_unused:  # other ranks may have used other experts
            self.reached |= self._in_leaf_modules
        self._assigned.difference_update(names)  # the backward has added to it, so the engine has it now
        self.unsettled.clear()
        self.phase = Phase.LOCAL
        return names

    def _reduce(self, used: list[str]) -> None:
        # A meeting before each bucket costs time, so it goes on past the first backward only where use may vary.
        if not self._expects_unused:
            self._bucket_checks.close()
        # If only some ranks depart from the agreed order, they are alone in the meeting, which is an error too.
        if used != self._agreed_order:
            self._compare(used)
            may_vary = self._expects_unused or self._in_leaf_modules or len(used) < len(self._parameters)
            self._agreed_order = None if may_vary else used
        self._zero.finish_backward()

    def step(self) -> None:
        self._zero.step()
        self.phase = Phase.CONSUMED

    def clear(self) -> None:
        self._take_arrivals()
        if self.phase is Phase.LOCAL and not self._zero.can_wait:
            self._zero.finish_backward()  # empties its buckets
        if self.pending:
            self._zero.discard_gradients()
        self.reached.clear()
        self._dropped.clear()
        self._assigned.clear()
        self._lacks_earlier = False
        self.phase = Phase.CLEARED

    # Checkpoints

    def state(self) -> dict[str, Any]:
        """On all ranks: the pending gradients."""
        self.settle()
        return {"names": sorted(self.reached), "shards": self.tensors()}

    def load_state(self, state: dict[str, Any]) -> None:
        """On all ranks, after `clear`."""
        self._zero.finish_backward()  # without a backward, this leaves zeros
        self.reached.update(state["names"])
        self.phase = Phase.REDUCED
        if [own.shape for own in self.tensors()] != [saved.shape for saved in state["shards"]]:
            self.clear()
            raise MisconfigurationException(
                "The checkpoint holds gradients that no step had used, in the layout of another DeepSpeed stage or "
                "optimizer. Resume with the same ones, or load the weights alone with `lite.load_raw`."
            )
        for own, saved in zip(self.tensors(), state["shards"], strict=True):
            own.copy_(saved)

    # What the script does with `.grad`

    def holds(self, name: str) -> bool:
        """Whether plain PyTorch would have a `.grad` for this parameter."""
        return (name in self.reached or name in self.unsettled) and name not in self._dropped

    def drop(self, name: str) -> None:
        """The script has set `.grad` to None, as `zero_grad` of the original module or optimizer does."""
        self._assigned.discard(name)
        if not self.holds(name):
            return
        if not self.pending:
            self.reached.remove(name)
            if not self.reached:
                self.clear()
            return
        self._dropped.add(name)
        if len(self._dropped) >= len(self.reached) and self._dropped >= self.reached | self.unsettled.keys():
            self.clear()

    def assign(self, name: str) -> None:
        """The script has set `.grad` to a tensor. The engine can take that only as the start of the next backward."""
        self._assigned.add(name)
        if self.holds(name) or adapter.is_partitioned(self._parameters[name]):
            self.refuse_differences()

    def refuse_differences(self) -> None:
        """Raise unless the engine's gradients are those that plain PyTorch would step on."""
        if self._dropped or self._assigned:
            raise MisconfigurationException(
                f"DeepSpeed keeps the gradients in its own buffers, so the step cannot follow what the script did to "
                f"`.grad` of {sorted(self._dropped | self._assigned)[:8]}. Clear all gradients with `zero_grad`, and "
                "compute them with `lite.backward`, or use `strategy='ddp'`."
            )
        if self._lacks_earlier or self.phase is Phase.CONSUMED:
            raise MisconfigurationException(
                "DeepSpeed clears the gradients in each step, so it can neither step twice on the same ones nor add to "
                "them. Call `optimizer.zero_grad()` between a step and the next backward, or use `strategy='ddp'`."
            )

    # The engine pairs the ranks' gradients by the order of their arrival, whatever parameters they belong to.

    def _check_bucket(self) -> None:
        if in_backward():
            self._compare(list(self.unsettled))

    def _compare(self, used: list[str]) -> None:
        require_same(
            _CALL,
            [name for name in used if name not in self._in_leaf_modules],
            self._job.channel,
            "Under DeepSpeed the loss must depend on the same parameters, in the same order, on every rank",
            "Use `strategy='ddp_find_unused_parameters_true'`.",
        )
