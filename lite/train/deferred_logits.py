"""`keep_logits=False`: in a call with labels, the output layer returns a stand-in for the logits.

The model's own code goes on with that. It may cast, reshape, shift, scale and soft-cap it, and then take a
cross-entropy, which is computed in chunks. Any other use raises. So the loss is the model's own, or there is none.
"""

import copy
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lite.adapters.nn import parameter_table
from lite.adapters.tensors import assert_on_device, never_compiled
from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException, MisconfigurationValueError
from lite.handles import ModelHandle
from lite.integrations.transformers_loss import LabelRule, UncopiedHook, label_rule, labels_in, output_layers
from lite.nested import walk
from lite.tensors.host_copy import HostCopy
from lite.train.chunked_loss import IGNORED, SPLIT_VOCABULARY, ChunkedLoss, Transform

_WHOLE = slice(None)


class _NoLogitsError(MisconfigurationException, AttributeError):
    """Libraries that look through a model's output with `hasattr` must be able to pass over the stand-in."""


def _cannot(model: str, reason: str) -> Exception:
    return _NoLogitsError(
        f"Lite cannot compute the loss of {model} without its logits: {reason}. Leave out `keep_logits=False`."
    )


def defer_logits(handle: ModelHandle) -> None:
    """Give the language models in a model that is set up the hooks for `keep_logits=False`."""
    heads = output_layers(handle.module)
    if not heads:
        reason = "it holds no transformers model with an output layer over a vocabulary"
        raise _cannot(type(handle.module).__name__, reason)
    for model, layers in heads.items():
        calls = _Calls(label_rule(model), weakref.ref(handle))
        for layer in layers:
            has_own_forward = "forward" in vars(layer) and not hasattr(layer.weight, "device_mesh")
            if type(layer).forward is not nn.Linear.forward or has_own_forward:
                kind = f"{type(layer).__module__}.{type(layer).__name__}"
                raise _cannot(calls.name, f"its output layer, a {kind}, is more than a plain `nn.Linear`")
            layer.register_forward_pre_hook(UncopiedHook(calls.before_layer), with_kwargs=True)
            layer.register_forward_hook(UncopiedHook(calls.after_layer), prepend=True)
        model.register_forward_pre_hook(UncopiedHook(calls.before_model), with_kwargs=True)
        model.register_forward_hook(UncopiedHook(calls.after_model), always_call=True)


class _LabelCounter:
    """Counts the tokens that have a label, whose number decides the work.

    Once a call has confirmed the model's rule, a copy of the labels from before the forward serves for that.
    """

    def __init__(self, rule: LabelRule) -> None:
        self._rule = rule
        self._is_confirmed = False
        self._expected: tuple[HostCopy, LabelRule] | None = None

    def begin_call(self, labels: Any, kwargs: dict[str, Any]) -> None:
        labels, rule = self._rule.for_call(labels, kwargs)
        self._expected = None if rule is None else (HostCopy(labels), rule)

    def count(self, target: Tensor, ignored: int, vocabulary: int) -> int:
        """For the arguments of the model's cross-entropy."""
        if target.untyped_storage().device.type == "meta":  # fake tensors have no values, so plan for the most work
            return target.numel()
        expected, self._expected = self._expected, None
        if expected is not None:
            labels, rule = expected[0].read(), expected[1]
            count = int(rule.counted(labels))
            if not self._is_confirmed:
                self._is_confirmed = count > 0 and rule.fits(labels, target != ignored)
            if self._is_confirmed and not _are_outside(labels, ignored, vocabulary).any():
                is_as_expected = ((target != ignored).sum() <= count) & ~_are_outside(target, ignored, vocabulary).any()
                assert_on_device(is_as_expected, "The model's loss has other labels than the call: keep the logits.")
                return count
        target = target.cpu()
        wrong = target[_are_outside(target, ignored, vocabulary)]
        if len(wrong):
            raise MisconfigurationValueError(
                f"The label {wrong[0].item()} is outside the model's vocabulary of {vocabulary} tokens. "
                f"Give the label {ignored} to tokens that do not count."
            )
        return int((target != ignored).sum())


def _are_outside(labels: Tensor, ignored: int, vocabulary: int) -> Tensor:
    return (labels != ignored) & ((labels < 0) | (labels >= vocabulary))


class _Calls(threading.local):
    """The hooks of one language model. The output layer still runs, on no tokens, which shows its dtype and width."""

    def __init__(self, rule: LabelRule, handle: "weakref.ref[ModelHandle]") -> None:
        self.name = rule.model
        self.counter = _LabelCounter(rule)
        self.handle = handle
        #: True inside a call with labels.
        self.is_deferring = False
        self._has_deferred = False
        self._hidden: Tensor | None = None

    @never_compiled
    def before_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        labels = labels_in(model, args, kwargs)
        self.is_deferring = labels is not None
        self.counter.begin_call(labels, kwargs)
        self._has_deferred = False

    @never_compiled
    def after_model(self, model: nn.Module, args: Any, output: Any) -> None:
        was_deferring, self.is_deferring = self.is_deferring, False
        if was_deferring and output is not None and not self._has_deferred:
            raise _cannot(self.name, "it does not call its output layer")

    @never_compiled
    def before_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_deferring:
            return None
        hidden = args[0] if args else kwargs["input"]
        self._hidden = hidden
        return (hidden.new_empty(0, hidden.shape[-1]),), {}

    @never_compiled
    def after_layer(self, layer: nn.Linear, args: Any, output: Tensor) -> Any:
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            return None
        if hasattr(output, "device_mesh") or output.shape[-1] != layer.out_features:
            raise _cannot(self.name, "`tensor_plan` gives its output layer another style than 'colwise_gather_output'")
        self._has_deferred = True
        return DeferredLogits(self, layer, hidden, output.dtype)


def _elementwise(operation: Callable[[Any, Any], Tensor]) -> Callable[..., "DeferredLogits"]:
    """An arithmetic method, for a number or for a constant with one value for each word."""

    def method(logits: "DeferredLogits", other: Any) -> "DeferredLogits":
        is_constant = isinstance(other, Tensor) and not other.requires_grad
        if isinstance(other, Real) or (is_constant and other.ndim == 0):
            return logits._then(lambda values, words: operation(values, other))
        if is_constant and other.numel() == other.shape[-1] == logits.shape[-1]:
            return logits._then(lambda values, words: operation(values, other.flatten()[words]))
        logits._refuse(f"`{operation.__name__}` with a tensor that is trained, or that depends on the token")

    return method


class DeferredLogits:
    """What an output layer would have returned for `hidden`, and what the model has done to that since.

    It is no tensor, so the engines and the precision pass over it in a model's output.
    """

    def __init__(self, calls: _Calls, layer: nn.Linear, hidden: Tensor, dtype: torch.dtype) -> None:
        self._calls = calls
        self._layer = layer
        self._hidden = hidden
        self._product_dtype = self.dtype = dtype
        self.device = hidden.device
        #: The token of `hidden` that each row of logits belongs to.
        self._positions = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(hidden.shape[:-1])
        self._transforms: tuple[Transform, ...] = ()

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self._positions.shape, self._layer.out_features])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __repr__(self) -> str:
        return f"<logits of shape {tuple(self.shape)}, not computed because of keep_logits=False>"

    def contiguous(self) -> "DeferredLogits":
        return self._changed()

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        return self._changed(dtype=self._hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs).dtype)

    def float(self) -> "DeferredLogits":
        return self._changed(dtype=torch.float32)

    def view(self, *shape: Any) -> "DeferredLogits":
        *rows, words = torch.empty(self.shape, device="meta").view(*shape).shape
        if words != self.shape[-1]:
            self._refuse("a reshape of the vocabulary")
        return self._changed(_positions=self._positions.reshape(rows))

    reshape = view

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = index if isinstance(index, tuple) else (index,)
        is_mask = [isinstance(part, Tensor) and part.dtype == torch.bool for part in parts]
        dimensions = sum(part.ndim if mask else 1 for part, mask in zip(parts, is_mask, strict=True))
        if dimensions >= self.ndim or any(part is Ellipsis for part in parts):
            if not isinstance(parts[-1], slice) or parts[-1] != _WHOLE:
                self._refuse("an index into the vocabulary")
            parts = parts[:-1]
        for part, mask in zip(parts, is_mask, strict=False):
            if not (mask or part is Ellipsis or isinstance(part, (slice, int))):
                self._refuse("an index that may repeat tokens")
        return self._changed(_positions=self._positions[parts])

    __mul__ = __rmul__ = _elementwise(operator.mul)
    __add__ = __radd__ = _elementwise(operator.add)
    __sub__ = _elementwise(operator.sub)
    __truediv__ = _elementwise(operator.truediv)

    def tanh(self) -> "DeferredLogits":
        return self._then(lambda values, words: values.tanh())

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.tanh:
            return args[0].tanh()
        if func is F.cross_entropy and isinstance(args[0], cls):
            return args[0]._cross_entropy(*args[1:], **kwargs)
        logits = next(leaf for _, leaf in walk((args, kwargs)) if isinstance(leaf, cls))
        logits._refuse(f"`{func.__name__}`")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and name != "__array__":
            raise AttributeError(name)
        self._refuse(f"`{name}`")

    def _refuse(self, use: str) -> NoReturn:
        if self._calls.is_deferring:
            raise _cannot(self._calls.name, f"it uses them for {use}")
        raise _NoLogitsError(
            f"{self._calls.name} was set up with `keep_logits=False`, so a call with `labels` computes no logits. "
            "For the logits, call it without `labels`, or leave out `keep_logits=False`."
        )

    def _then(self, transform: Transform) -> "DeferredLogits":
        return self._changed(_transforms=(*self._transforms, transform))

    def _changed(self, **fields: Any) -> "DeferredLogits":
        if not self._calls.is_deferring:
            self._refuse("a computation")
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _cross_entropy(
        self, target: Tensor, ignore_index: int = IGNORED, reduction: str = "mean", **others: Any
    ) -> Tensor:
        is_plain = all(value is None or (isinstance(value, Real) and not value) for value in others.values())
        has_classes = self.ndim == 2 and target.shape == self._positions.shape
        if not (self._calls.is_deferring and is_plain and has_classes and reduction in ("mean", "sum")):
            self._refuse("a cross-entropy that is no plain mean or sum over labels")
        handle = self._calls.handle()
        assert handle is not None
        counts = target != ignore_index
        labels = target.new_full(self._hidden.shape[:-1], IGNORED)
        labels.view(-1)[self._positions] = target.where(counts, IGNORED)
        most = self._calls.counter.count(target, ignore_index, self.shape[-1])
        total = handle.sum_over_tokens(self._chunked_loss(handle, most), self._hidden, labels)
        if reduction == "sum":
            return total
        count = counts.sum()
        return (total / count.clamp(min=1)).where(count > 0, torch.nan)  # as in torch: NaN, with gradients of 0

    def _chunked_loss(self, handle: ModelHandle, count: int) -> ChunkedLoss:
        # They are read only now, so that ZeRO's stage 3 gathers them again. The table has the tensor axis's parts.
        table = parameter_table(self._layer)
        weight, bias = (table[key] if key in table else getattr(self._layer, key) for key in ("weight", "bias"))
        channel = Channel()
        if hasattr(weight, "device_mesh"):
            if weight.device_mesh.mesh_dim_names != ("tensor",) or not weight.placements[0].is_shard(0):
                reason = "its output layer is an FSDP unit of its own, or is not split by vocabulary"
                raise _cannot(self._calls.name, reason)
            group = weight.device_mesh.get_group()
            handle.job.collectives(group).channel.announce(SPLIT_VOCABULARY)
            channel = Channel(group, handle.job.channel.watchdog, handle.job.device)
            weight = weight.to_local()
            bias = None if bias is None else bias.to_local()
        return ChunkedLoss(weight, bias, self.shape[-1], channel, self._product_dtype, self._transforms, count)
