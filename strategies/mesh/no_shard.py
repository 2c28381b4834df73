"""What takes FSDP's place where all ranks have the same samples: no weight is gathered, and no gradient is reduced."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lite.adapters.nn import parameter_table
from lite.adapters.tensors import gradient_hooks, never_compiled, without_subclass_overrides

from .adapter import Holder, UnitEvents, local_tensor, spread_like


def holders_of(root: nn.Module) -> dict[Any, list[Holder]]:
    """For each parameter, the layers that hold it."""
    holders: dict[Any, list[Holder]] = {}
    for layer in root.modules():
        for key, parameter in parameter_table(layer).items():
            holders.setdefault(parameter, []).append((layer, key))
    return holders


class NoShardParameter:
    """As `FSDPParameter`, for one that only the tensor axis splits. Its two forms share their memory."""

    def __init__(self, shard: Any, holders: list[Holder]) -> None:
        self.shard = shard
        self.holders = holders
        self.source = local_tensor(shard).detach()
        self.gathered = nn.Parameter(spread_like(shard, self.source))


def _hand_over(reference: "weakref.ref[Any]", position: int, shard: Any, gathered: Tensor) -> None:
    """The gradient belongs on the form that optimizers step."""
    events = reference()
    if events is not None:
        events.after_gradient(position)
    with without_subclass_overrides(), torch.no_grad():
        gradient: Any = gathered.grad
        gathered.grad = None
        if gradient.placements != shard.placements:
            gradient = gradient.redistribute(placements=shard.placements)
        if shard.grad is None:
            shard.grad = gradient
        else:
            local_tensor(shard.grad).add_(local_tensor(gradient))
        hooks = list(gradient_hooks(shard)[1].values())
    for hook in hooks:
        hook(shard)


class NoShardUnit:
    """As `FSDPUnit`, for split parameters that no other rank has: all of a model's, or a layer's experts."""

    _events: UnitEvents

    def __init__(self, root: nn.Module) -> None:
        self.parameters = [NoShardParameter(*item) for item in holders_of(root).items() if isinstance(item[0], DTensor)]
        self.is_gathered = False
        self._calls = 0
        self._root = root

    @property
    def is_in_forward(self) -> bool:
        return self._calls > 0

    def report_to(self, events: UnitEvents) -> None:
        self._events = events
        with without_subclass_overrides():
            for position, parameter in enumerate(self.parameters):
                hook = partial(_hand_over, weakref.ref(events), position, parameter.shard)
                parameter.gathered.register_post_accumulate_grad_hook(hook)
                parameter.gathered.requires_grad = parameter.shard.requires_grad  # a frozen one takes no hooks
        if self.parameters:
            self._root.register_forward_pre_hook(self._before_forward)
            self._root.register_forward_hook(self._after_forward, always_call=True)  # a recomputation ends by raising

    def gather(self) -> None:
        if self.parameters and not self.is_gathered:
            self._set_gathered(True)
            with without_subclass_overrides():
                self._events.after_gather()

    def release(self) -> None:
        if self.is_gathered and not self.is_in_forward:
            try:
                self._events.before_free()
            finally:
                self._set_gathered(False)

    def begin_backward(self) -> None:
        """A recomputation looks the weights up in the model."""
        self._events.before_backward()
        self.gather()

    def finish_backward(self) -> None:
        """Each gradient has been handed over already."""

    def after_write(self) -> None:
        """No other stream reads the weights."""

    def set_reduces(self, reduces: bool) -> None:
        """There is nothing to reduce."""

    def stay_gathered_in_backward(self) -> None:
        """It always does."""

    def forget_pass(self) -> None:
        self._calls = 0

    @never_compiled
    def _before_forward(self, *_: Any) -> None:
        self._events.before_forward()
        self.gather()
        self._calls += 1
        self._events.forward_begins()

    @never_compiled
    def _after_forward(self, *_: Any) -> None:
        self._calls = max(self._calls - 1, 0)
        self._events.after_forward()

    def _set_gathered(self, is_gathered: bool) -> None:
        self.is_gathered = is_gathered
        for parameter in self.parameters:
            for layer, key in parameter.holders:
                parameter_table(layer)[key] = parameter.gathered if is_gathered else parameter.shard
