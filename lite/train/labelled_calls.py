"""The calls of transformers models with `labels`: what each one's loss is a mean of, and which of them a loss uses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lite.adapters.backward import Origin, origin_of, origins_since
from lite.adapters.tensors import in_backward
from lite.integrations.transformers_loss import LabelRule, UncopiedHook, label_rule, labels_in, loss_in


class LabelledCall(NamedTuple):
    """A call with `labels`."""

    labels: Any
    #: None if Lite does not know what the loss is a mean of, and then why not.
    rule: LabelRule | None
    doubt: str = ""
    #: `num_items_in_batch`, if the model has divided by it.
    divisor: Any = None
    #: Whether the labels are the very `input_ids`.
    is_input: bool = False
    #: The model's loss, if Lite has found it. The tensor is kept only where that keeps no logits alive.
    loss: Origin | Tensor | None = None

    @property
    def origin(self) -> Origin | None:
        return origin_of(self.loss) if isinstance(self.loss, Tensor) else self.loss

    def on_gradient(self, loss: Tensor, hook: Callable[[Tensor | None], None]) -> None:
        """Give `hook` the gradient of the model's own loss, when a backward from `loss` gets there."""
        origin = self.origin
        if origin is not None and (node := origins_since(loss, origin.clock).get(origin)):
            node.register_prehook(lambda gradients: hook(gradients[origin.output]))


class ModelCalls:
    """The hooks of one model. Its name and configuration suggest a rule, which its first call confirms or refutes.

    Args:
        model: A model of transformers.
        is_wanted: Whether a call counts just now.
        note: Is told of each call that counts, after it.
        expect: Is given its labels before it.
    """

    def __init__(
        self,
        model: nn.Module,
        is_wanted: Callable[[], bool],
        note: Callable[[LabelledCall], None],
        expect: Callable[[Any], None],
    ) -> None:
        self._rule = label_rule(model)
        self._is_wanted = is_wanted
        self._note = note
        self._expect = expect
        #: Whether the model follows the rule. None until a call has shown it.
        self._is_confirmed: bool | None = None
        self._watch: _CrossEntropies | None = None
        model.register_forward_pre_hook(UncopiedHook(self._before), with_kwargs=True)
        model.register_forward_hook(UncopiedHook(self._after), with_kwargs=True, prepend=True)
        model.register_forward_hook(UncopiedHook(self._stop_watching), prepend=True, always_call=True)

    def _labels(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, LabelRule | None]:
        """As `LabelRule.for_call`. There are none in a call that does not count."""
        labels = labels_in(model, args, kwargs)
        if labels is None or not self._is_wanted() or self._rule.is_by_sample(labels):
            return None, None
        if not torch.compiler.is_compiling() and in_backward():  # activation checkpointing repeats the call
            return None, None
        return self._rule.for_call(labels, kwargs)

    def _before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        labels, rule = self._labels(model, args, kwargs)
        if rule is None:
            return
        self._expect(labels)
        has_values = labels.untyped_storage().device.type != "meta"
        if self._is_confirmed is None and has_values and rule.needs_proof(labels):
            self._watch = _CrossEntropies(labels, rule, may_sum=kwargs.get("num_items_in_batch") is not None)
            self._watch.__enter__()  # type: ignore[no-untyped-call]

    def _stop_watching(self, model: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self._watch is None:
            return
        watch, self._watch = self._watch, None
        watch.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        if output is not None:  # the call has not raised
            self._is_confirmed = watch.verdict()

    def _after(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        labels, rule = self._labels(model, args, kwargs)
        if labels is None:
            return
        is_compiling = torch.compiler.is_compiling()
        own_loss = loss_in(output)
        loss = own_loss if is_compiling or own_loss is None or not own_loss.requires_grad else origin_of(own_loss)
        name = self._rule.model
        doubt = ""
        if rule is None:
            doubt = f"it does not know what the loss of {name} is a mean of"
        elif self._is_confirmed is False:
            doubt = f"the loss of {name} is not one mean cross-entropy over {rule.describe()}"
        elif is_compiling and not (self._is_confirmed or rule.is_stock) and rule.needs_proof(labels):
            doubt = f"{name} has a loss of its own, which cannot be watched in compiled code"
        if rule is None or doubt:
            self._note(LabelledCall(labels, None, doubt, loss=loss))
            return
        divisor = kwargs.get("num_items_in_batch") if rule.takes_divisor else None
        is_input = labels is (args[0] if args else kwargs.get("input_ids"))
        self._note(LabelledCall(labels, rule, "", divisor, is_input, loss))


class _CrossEntropies(TorchFunctionMode):
    """Notes the cross-entropies in a call. With `may_sum` the model was given a number to divide their sum by."""

    def __init__(self, labels: Tensor, rule: LabelRule, may_sum: bool) -> None:
        super().__init__()
        self._labels = labels
        self._rule = rule
        self._reductions = ("mean", "sum") if may_sum else ("mean",)
        self._seen: list[tuple[Tensor, dict[str, Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy or func is F.nll_loss:
            self._seen.append((args[1], kwargs))
        return func(*args, **kwargs or {})

    def verdict(self) -> bool | None:
        """Whether they were the one that the rule expects. A call in which no label counts shows nothing."""
        if not self._rule.counted(self._labels):
            return None
        if len(self._seen) != 1:
            return False
        target, options = self._seen[0]
        is_plain = options["weight"] is None and options["reduction"] in self._reductions
        return is_plain and self._rule.fits(self._labels, target != options["ignore_index"])


def call_behind(loss: Tensor, calls: Sequence[LabelledCall], trains_on_own_loss: bool) -> LabelledCall | None:
    """The call whose own loss is part of `loss`. None if the script has used only other outputs, such as the logits.

    An evaluation has no graph to tell by. Unless `loss` is a call's very own, it is taken to do as training did.
    """
    if loss.grad_fn is not None:
        used = _reached_from(loss, calls)
    else:
        used = [call for call in calls if call.loss is loss] or [call for call in calls if trains_on_own_loss]
    if any(call.labels is not used[0].labels for call in used):
        return LabelledCall(None, None, "it holds the losses of several calls with different `labels`")
    return next((call for call in used if call.rule is None), used[-1] if used else None)


def _reached_from(loss: Tensor, calls: Sequence[LabelledCall]) -> list[LabelledCall]:
    origins = [call.origin for call in calls]
    recorded = [origin.clock for origin in origins if origin is not None and origin.clock >= 0]
    reached = origins_since(loss, min(recorded)) if recorded else {}
    clocks = {origin.clock for origin in reached}
    used = []
    for call, origin in zip(calls, origins, strict=True):
        if origin is None or reached.get(origin):
            used.append(call)
        elif origin.clock in clocks:
            doubt = "compiled code or DDP has joined the model's outputs, which hides whether it holds the model's loss"
            used.append(LabelledCall(call.labels, None, doubt))
    return used
