"""How the models of transformers compute a loss from `labels`."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lite.integrations.transformers_plans import pretrained_models

#: The names of models whose loss is a mean over their labels, by transformers' conventions.
_PREDICTS_TOKENS = re.compile("ForCausalLM|LMHead|ForConditionalGeneration|Text2Text")
_CLASSIFIES = re.compile("Classification|ForMaskedLM")
#: These decoders take labels that are shifted already, as those do that are one half of an encoder-decoder.
_TAKE_SHIFTED_LABELS = {"cpmant", "flaubert", "trocr", "xlm", "xlnet"}


class LabelRule(NamedTuple):
    """Which of its labels a model's loss is a mean over."""

    model: str
    #: Whether it is known for labels that have a row for each sample, and for any others.
    knows_rows: bool
    classifies: bool
    #: Whether it leaves out the first label of a row, which no token predicts.
    shifts: bool
    #: Whether it divides a sum by `num_items_in_batch`. Other models pass over that argument.
    takes_divisor: bool
    #: Whether its forward and its loss function are transformers' own.
    is_stock: bool
    #: True for a CTC loss that is a mean over samples, however long their labels are.
    averages_samples: bool
    ignored: int = -100

    def is_by_sample(self, labels: Any) -> bool:
        """True for such a CTC loss, for a regression and for several classes at once, where no label can be ignored."""
        are_numbers = isinstance(labels, Tensor) and labels.is_floating_point()
        return self.averages_samples or (are_numbers and (self.classifies or labels.ndim == 1))

    def for_call(self, labels: Any, kwargs: dict[str, Any]) -> tuple[Any, "LabelRule | None"]:
        """The labels that the loss is computed from, and the rule for them if there is one."""
        if not isinstance(labels, Tensor) or not (labels.ndim == 1 or (labels.ndim == 2 and self.knows_rows)):
            return labels, None
        shifted = kwargs.get("shift_labels") if self.shifts else None
        shifts = self.shifts and shifted is None
        ignored = kwargs.get("ignore_index", self.ignored)
        rule = LabelRule(  # torch.compile cannot trace `_replace`
            self.model, self.knows_rows, self.classifies, shifts, self.takes_divisor, self.is_stock, False, ignored
        )
        return labels if shifted is None else shifted, rule

    def counted(self, labels: Tensor) -> float:
        targets = labels[..., 1:] if self.shifts else labels
        return int((targets != self.ignored).sum())

    def needs_proof(self, labels: Tensor) -> bool:
        """False for one label per sample, which counts once under any loss."""
        return labels.ndim > 1 or self.shifts

    def fits(self, labels: Tensor, counts: Tensor) -> bool:
        """Whether a cross-entropy has counted the labels that this rule does. `counts` has a flag for each target."""
        expected = (labels[..., 1:] if self.shifts else labels) != self.ignored
        if self.shifts and counts.numel() == labels.numel():  # each row is filled up at its end
            expected = F.pad(expected, (0, 1))
        elif counts.numel() != expected.numel():  # the model has picked the tokens, or has added some without labels
            return int(counts.sum()) == self.counted(labels)
        return torch.equal(counts.flatten(), expected.flatten().to(counts.device))

    def describe(self) -> str:
        return f"the labels that are not {self.ignored}" + (", less the first of each row" if self.shifts else "")


def label_rule(model: Any) -> LabelRule:
    names = " ".join(kind.__name__ for kind in type(model).__mro__)
    config = model.config
    has_encoder = any(getattr(owner, "is_encoder_decoder", False) for owner in (config, type(config)))
    predicts_tokens = bool(_PREDICTS_TOKENS.search(names))
    classifies = bool(_CLASSIFIES.search(names))
    shifts = predicts_tokens and not has_encoder and config.model_type not in _TAKE_SHIFTED_LABELS
    knows_rows = predicts_tokens or classifies or (has_encoder and model.can_generate())
    functions = [type(model).forward, *(value for name, value in vars(model).items() if name.endswith("loss_function"))]
    is_stock = all(getattr(function, "__module__", "").startswith("transformers.") for function in functions)
    takes_divisor = shifts and is_stock and "ForConditionalGeneration" not in names
    averages_samples = is_stock and "ForCTC" in names and getattr(config, "ctc_loss_reduction", None) == "mean"
    return LabelRule(type(model).__name__, knows_rows, classifies, shifts, takes_divisor, is_stock, averages_samples)


class UncopiedHook:
    """A forward hook that does nothing in a copy or a pickle of its model, which must open without Lite."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")  # it takes any arguments, and returns None


def labels_in(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `labels` of a call, or None."""
    if len(args) > 1:
        kwargs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    return kwargs.get("labels")


def loss_in(output: Any) -> Tensor | None:
    """The loss among a model's outputs, whether those have names or not."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named
    values = output if isinstance(output, (tuple, list)) else [output]
    numbers = [value for value in values if isinstance(value, Tensor) and value.ndim == 0]
    return numbers[0] if numbers else None


def output_layers(module: nn.Module) -> dict[nn.Module, list[Any]]:
    """Each language model's output layer. PEFT's `modules_to_save` adds a copy of it for each adapter."""
    heads = {}
    for model in pretrained_models(module):
        head = model.get_output_embeddings()
        if hasattr(head, "modules_to_save"):
            heads[model] = [head.original_module, *head.modules_to_save.values()]
        elif head is not None:
            heads[model] = [head]
    return heads
