"""Gradient hooks on parameters, for every strategy: each hook sees the mean over the ranks, on all ranks.

Autograd would call a hook on this rank's own gradient. So Lite puts a hook of its own in front of the script's, which
all-reduces the gradient if any rank has a hook on that parameter. Autograd then calls the script's hooks as it does on
one process, and the strategy's own all-reduce leaves the equal results as they are.
"""

import operator
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor

from lite.adapters.tensors import gradient_hooks, in_backward, never_compiled
from lite.collectives.ops import Collectives
from lite.errors import MisconfigurationException
from lite.tensors.graphs import graph_nodes

from .adapter import is_accumulating, register_first_hook, run_last

_LATE_HOOK = "the gradient hook of `{}` (after the first backward, every rank must register the same hooks)"


class GradientHooks:
    """Averages the gradients of hooked parameters as they arrive, for as long as this object lives.

    The ranks tell each other about their hooks in the first backward, so one that was registered by then may exist on
    some ranks only, as a logger's does.

    Args:
        ranks: Those that have the same parameters and different data.
        has_hooks: Whether the script has hooked the parameter of this name. By default every hook on the watched
            tensor counts, from `register_hook` or `register_post_accumulate_grad_hook`.
    """

    def __init__(self, ranks: Collectives, has_hooks: Callable[[str], bool] | None = None) -> None:
        self._ranks = ranks
        self._has_hooks = has_hooks
        #: Set it once all ranks are sure to run a backward. Before that, one may use the plain model by itself.
        self.expects_backward = False
        #: The ids of the parameters whose gradient has ever been averaged here.
        self.averaged: set[int] = set()
        self._parameters: dict[str, Tensor] = {}
        #: The parameters that only some ranks have hooked. None until the ranks have compared.
        self._hooked_by_some: set[str] | None = None
        self._handles = ExitStack()
        weakref.finalize(self, self._handles.close)

    def watch(self, parameters: Mapping[str, Tensor]) -> None:
        """Replace the watched tensors: those that autograd sees, under the same names on all ranks."""
        self._parameters = dict(parameters)
        if self._ranks.channel.size == 1:
            return
        self._handles.close()
        self._hooked_by_some = None
        for name, tensor in parameters.items():
            self._handles.enter_context(register_first_hook(tensor, _Averaging(self, name)))

    def reaching_the_same_hooks(self, loss: Tensor) -> Tensor:
        """The loss plus zero, for ranks that may use different parameters.

        Its backward ends with every hooked parameter that any rank has used, in the same order on all ranks.
        """
        self.compare_once()
        hooked = {name: parameter for name, parameter in self._parameters.items() if self.is_hooked(name)}
        if not hooked:
            return loss
        leaves = graph_leaves(loss)
        used = {name for name, parameter in hooked.items() if id(parameter) in leaves}
        used = self._ranks.channel.reduce(_LATE_HOOK.format(next(iter(hooked))), used, operator.or_)
        if not used:
            return loss
        with torch.enable_grad():
            nothing = torch.cat([hooked[name].flatten()[:0].real for name in sorted(used)])
            run_last(nothing.grad_fn)
            return loss + nothing.sum().to(loss)

    def mean_if_hooked(self, name: str, gradient: Tensor) -> Tensor | None:
        """The mean over the ranks of a gradient that has just arrived, or None if no rank has a hook for it."""
        if self._hooked_by_some is None and self.expects_backward and is_accumulating():
            self.compare_once()
        return self._mean(name, gradient) if self.is_hooked(name) else None

    @never_compiled
    def _mean(self, name: str, gradient: Tensor) -> Tensor:
        key = id(self._parameters[name])
        if key not in self.averaged:
            self.averaged.add(key)
            self._ranks.channel.meet(_LATE_HOOK.format(name))
        own = {f"the hooked gradient of {name}": gradient.detach().to_dense()}
        (mean,) = self._ranks.all_reduce(own).values()
        mean = mean.to(gradient.device)
        if gradient.is_sparse:
            return mean.to_sparse(gradient.sparse_dim())  # type: ignore[no-any-return]
        # With `create_graph`, each rank differentiates its own term of the mean.
        return mean + (gradient - gradient.detach()) if gradient.requires_grad else mean  # type: ignore[no-any-return]

    @never_compiled
    def compare_once(self) -> None:
        """Find out which parameters only some ranks have hooked. All ranks call this together."""
        if self._hooked_by_some is None:
            own = set(filter(self.is_hooked, self._parameters))
            on_any, on_all = self._ranks.channel.reduce("backward", (own, own), _union_and_intersection)
            self._hooked_by_some = on_any - on_all

    def is_hooked(self, name: str) -> bool:
        """Whether any rank has a hook on the parameter."""
        if self._hooked_by_some and name in self._hooked_by_some:
            return True
        if self._has_hooks is not None:
            return self._has_hooks(name)
        before, after = gradient_hooks(self._parameters[name])
        return bool(after) or not {_Averaging}.issuperset(map(type, before.values()))


class _Averaging:
    """Lite's own hook on a parameter. It must not keep a dropped model alive."""

    __torch_unserializable__ = True  # or pickling the parameter would warn that its hook is left out

    def __init__(self, hooks: GradientHooks, name: str) -> None:
        self._hooks = weakref.ref(hooks)
        self._name = name

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        hooks = self._hooks()
        return None if hooks is None or gradient is None else hooks.mean_if_hooked(self._name, gradient)


def refuse_unwatched_hooks(parameters: list[Tensor]) -> None:
    """For an optimizer that is not set up. Its step is the first that Lite hears of a parameter in no model."""
    for parameter in parameters:
        before, after = gradient_hooks(parameter)
        steps_in_its_hook = in_backward() and not before  # and gets the mean in that step
        if (before or after) and not steps_in_its_hook and _Averaging not in map(type, before.values()):
            raise MisconfigurationException(
                f"On rank {dist.get_rank()}, a parameter of shape {tuple(parameter.shape)} has a gradient hook, which "
                "saw only this rank's gradient, since the parameter is in no model or optimizer that was set up. Pass "
                "its optimizer to `setup`."
            )


def graph_leaves(loss: Tensor) -> set[int]:
    """The ids of the tensors in which the loss's backward will leave gradients."""
    return {id(getattr(node, "variable", None)) for node in graph_nodes(loss)}


def _union_and_intersection(*pairs: tuple[set[str], set[str]]) -> tuple[set[str], set[str]]:
    unions, intersections = zip(*pairs, strict=True)
    return set.union(*unions), set.intersection(*intersections)
