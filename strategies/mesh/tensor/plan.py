"""From a `tensor_plan`, or a model's own, to the way in which each layer is split."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from lite.adapters.nn import parameter_table
from lite.errors import MisconfigurationException, invalid_choice
from lite.handles import plain_name
from lite.integrations import transformers_plans
from lite.integrations.transformers_plans import is_conv1d, layers_to_split

from ..modules import layer_names


class Way(Enum):
    """How a layer is split, and whether what it takes and returns is whole."""

    #: It takes a whole input and returns this rank's features.
    COLWISE = auto()
    #: It takes this rank's features and returns a whole output.
    ROWWISE = auto()
    #: These take and return whole tensors.
    COLWISE_GATHER_OUTPUT = auto()
    ROWWISE_SPLIT_INPUT = auto()
    HEADS = auto()

    @property
    def is_colwise(self) -> bool:
        return self in (Way.COLWISE, Way.COLWISE_GATHER_OUTPUT)


_WAYS = {
    "colwise": Way.COLWISE,
    "rowwise": Way.ROWWISE,
    "colwise_gather_output": Way.COLWISE_GATHER_OUTPUT,
    "rowwise_split_input": Way.ROWWISE_SPLIT_INPUT,
}
#: Hugging Face's other names for the same.
_SYNONYMS = {
    "colwise_rep": Way.COLWISE_GATHER_OUTPUT,
    "embedding_colwise": Way.COLWISE_GATHER_OUTPUT,
    "rowwise_rep": Way.ROWWISE_SPLIT_INPUT,
    "embedding_rowwise": Way.ROWWISE_SPLIT_INPUT,
}
#: Hugging Face's names for layers that stay whole.
_WHOLE = ("replicate", "keep_full_weight")
#: For whole weights that meet split features, such as a norm for each head. The ranks add up their gradients.
SUMMED = "replicated_with_grad_allreduce"
#: For an attribute, such as a number of heads, that is to describe this rank's part.
DIVIDED = "divide"
#: For a sublayer whose further results cover only this rank's heads: whether they are gathered, as attention weights
#: should be, or stay so, as a cache must that the layer gets back.
GATHERED_RESULTS = "gather_results"
SPLIT_RESULTS = "split_results"
#: These split nothing, and so may be added to a model's own plan.
_ADDITIONS = (SUMMED, DIVIDED, GATHERED_RESULTS, SPLIT_RESULTS)
_TORCH_LAYERS = {"self_attn": "colwise", "multihead_attn": "colwise", "linear1": "colwise", "linear2": "rowwise"}

#: The attributes in which attention layers keep the number of their heads, and the width of one. They serve for errors.
HEAD_COUNTS = (
    *("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads"),
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads"),
)
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head")

Style = Way | ParallelStyle
#: A layer, and the name of one of its parameters or attributes.
Member = tuple[nn.Module, str]


@dataclass(frozen=True)
class Plan:
    """The layers of one model that are split."""

    #: Each layer's name in the model.
    paths: dict[nn.Module, str]
    styles: dict[nn.Module, Style] = field(default_factory=dict)
    summed: list[Member] = field(default_factory=list)
    divided: list[Member] = field(default_factory=list)
    #: `GATHERED_RESULTS` or `SPLIT_RESULTS`, for the sublayers that have such an entry.
    results: dict[nn.Module, str] = field(default_factory=dict)
    #: The attention layers with fewer key-value heads than there are ranks, and how many ranks use each head.
    repeated: dict[nn.Module, int] = field(default_factory=dict)

    @property
    def has_torchs_styles(self) -> bool:
        return any(isinstance(style, ParallelStyle) for style in self.styles.values())

    def for_layers(self, counterparts: Mapping[nn.Module, nn.Module]) -> "Plan":
        """The plan for a copy or a part of the model. `counterparts` leads from the model's layers to those."""
        return Plan(
            {other: self.paths[layer] for layer, other in counterparts.items()},
            {counterparts[layer]: style for layer, style in self.styles.items() if layer in counterparts},
            [(counterparts[layer], name) for layer, name in self.summed if layer in counterparts],
            [(counterparts[layer], name) for layer, name in self.divided if layer in counterparts],
            {counterparts[layer]: entry for layer, entry in self.results.items() if layer in counterparts},
            {counterparts[layer]: copies for layer, copies in self.repeated.items() if layer in counterparts},
        )

    def add(self, root: nn.Module, pattern: str, style: Any) -> bool:
        """Add one entry, whose pattern begins at `root`. Return whether it matches anything."""
        owner_pattern, _, name = pattern.rpartition(".")
        layers = layers_matching(pattern, root)
        if style == DIVIDED:
            members = integers_matching(pattern, root)
            self.divided.extend(member for member in members if member not in self.divided)
            return bool(members)
        if style == SUMMED:
            members = [
                (owner, name) for owner in layers_matching(owner_pattern, root) if name in parameter_table(owner)
            ]
            self.summed.extend(members + _parameters_in(layers))
            return bool(members or layers)
        for layer in layers:
            if style in (GATHERED_RESULTS, SPLIT_RESULTS):
                self.results[layer] = style
            elif style in _WHOLE:
                self.styles.pop(layer, None)
            else:
                self.styles[layer] = _fitted(layer, (_WAYS | _SYNONYMS).get(style, style))
        return bool(layers)


def check_plan(given: Any) -> None:
    """What can be said without the model."""
    example = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    for pattern, style in entries_of("tensor_plan", given, example):
        if not (_is_name_of_a_style(style) or isinstance(style, ParallelStyle)):
            raise invalid_choice(f"tensor_plan[{pattern!r}]", style, [*_WAYS, *_ADDITIONS])


def entries_of(argument: str, given: Any, example: dict[str, str]) -> Iterable[tuple[str, Any]]:
    """The patterns and styles of a plan that the script has passed, if any."""
    if given is None:
        return ()
    if not isinstance(given, Mapping) or not all(isinstance(pattern, str) for pattern in given):
        raise MisconfigurationException(
            f"`{argument}={given!r}` must map patterns of layer names to styles, as in `{example}`."
        )
    return given.items()


def resolve_plan(model: nn.Module, given: Mapping[str, Any] | None, ranks: int, matched: set[str]) -> Plan:
    """Find the layers that the plan names, and refuse one that cannot be followed.

    Args:
        model: The script's model.
        given: The script's plan. If it is None, or splits no layer, the model's own applies.
        ranks: The size of the tensor axis.
        matched: The patterns that fitted one of the job's earlier models. It is added to.
    """
    plan = Plan(layer_names(model))
    if given is None or (given and all(style in _ADDITIONS for style in given.values())):
        _add_own_plan(model, plan)
    for pattern, style in (given or {}).items():
        if plan.add(model, pattern, style):
            matched.add(pattern)
        elif pattern not in matched:
            raise MisconfigurationException(
                f"The pattern {pattern!r} in `tensor_plan` matches no {'integer' if style == DIVIDED else 'layer'}. "
                f"A `*` stands for one level of a name. The layers that can be split are: {_splittable(plan)}."
            )
    _repeat_key_value_heads(plan, ranks)
    parents = {child: layer for layer in model.modules() for child in layer.children()}
    for layer, style in plan.styles.items():
        if isinstance(style, Way):
            _check_kind(layer, plan.paths[layer], style)
            _check_division(parents.get(layer, model), layer, plan, ranks)
        if style is Way.COLWISE:
            plan.summed.extend(_parameters_in(transformers_plans.layers_on_split_features(parents.get(layer, model))))
    for layer, name in plan.divided:
        _check_count(getattr(layer, name), f"`{name}` of {plan.paths[layer]}", ranks)
    return plan


def pattern_of(name: str) -> str:
    """What matches this name in every block."""
    return ".".join("*" if level.isdigit() else level for level in name.split(".") if level)


def can_be_split(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.Linear, nn.Embedding)) or is_conv1d(layer)


def widths(layer: Any) -> tuple[int, int]:
    """The numbers of a linear layer's input and output features."""
    inputs, outputs = layer.weight.shape if is_conv1d(layer) else (layer.in_features, layer.out_features)
    return inputs, outputs


def _is_name_of_a_style(style: Any) -> bool:
    return isinstance(style, str) and style in (*_WAYS, *_SYNONYMS, *_WHOLE, *_ADDITIONS)


def layers_matching(pattern: str, root: nn.Module) -> list[nn.Module]:
    """As in torch, a `*` stays within one level of the name."""
    wanted = pattern.split(".")
    found = {}
    for path, layer in root.named_modules():
        levels = plain_name(path).split(".")
        if len(levels) == len(wanted) and all(map(fnmatchcase, levels, wanted)):
            found[plain_name(path)] = layer  # the innermost, where a wrapper adds no level to the name
    return list(found.values())


def integers_matching(pattern: str, root: nn.Module) -> list[Member]:
    """The attributes that the style "divide" may name."""
    owners, _, name = pattern.rpartition(".")
    return [(owner, name) for owner in layers_matching(owners, root) if type(vars(owner).get(name)) is int]


def _parameters_in(layers: list[nn.Module]) -> list[Member]:
    return [(inner, name) for layer in layers for inner in layer.modules() for name in parameter_table(inner)]


def _splittable(plan: Plan) -> str:
    layers = [layer for layer in plan.paths if can_be_split(layer) or isinstance(layer, nn.MultiheadAttention)]
    return ", ".join(list(dict.fromkeys(pattern_of(plan.paths[layer]) for layer in layers))[:20]) or "none"


def _add_own_plan(model: nn.Module, plan: Plan) -> None:
    """Entries that Lite has no style for leave their layers whole. Experts have a plan of their own."""
    for root, entries in transformers_plans.plans_in(model):
        for pattern, style in entries.items():
            if _is_name_of_a_style(style):
                plan.add(root, pattern, style)
    for owner in transformers_plans.pretrained_models(model):
        if not plan.styles.keys().isdisjoint(owner.modules()):
            for layer, style in transformers_plans.vocabulary_styles(owner).items():
                plan.add(layer, "", style)
    for layer in model.modules():
        if isinstance(layer, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
            for pattern, style in _TORCH_LAYERS.items():
                plan.add(layer, pattern, style)
    if not plan.styles and not any(transformers_plans.expert_patterns(model)):
        raise MisconfigurationException(
            f"{type(model).__name__} has no plan of its own for the tensor axis. Pass `tensor_plan`, with 'colwise' "
            "for the layers that widen and 'rowwise' for those that narrow again, as in `{'blocks.*.up': 'colwise', "
            "'blocks.*.down': 'rowwise'}`, or use the shard axis. The layers that can be split are: "
            f"{_splittable(plan)}."
        )


def _repeat_key_value_heads(plan: Plan, ranks: int) -> None:
    """Their weights are still split evenly, so each is held once. A rank takes its head from the gathered output."""
    for attention in plan.paths:
        layers = transformers_plans.key_value_layers(attention)
        if not layers or any(plan.styles.get(layer) is not Way.COLWISE for layer in layers):
            continue
        heads = widths(layers[0])[1] // vars(attention)["head_dim"]
        if 0 < heads < ranks and ranks % heads == 0:
            plan.repeated[attention] = ranks // heads
            plan.styles.update(dict.fromkeys(layers, Way.COLWISE_GATHER_OUTPUT))


def _fitted(layer: nn.Module, style: Style) -> Style:
    """torch's two styles in their default form get the checks that the names get."""
    given: Any = style
    if type(style) is ColwiseParallel and given.use_local_output and given.input_layouts == (Replicate(),):
        style = {(Shard(-1),): Way.COLWISE, (Replicate(),): Way.COLWISE_GATHER_OUTPUT}.get(given.output_layouts, style)
    if type(style) is RowwiseParallel and given.use_local_output and given.output_layouts == (Replicate(),):
        style = {(Shard(-1),): Way.ROWWISE, (Replicate(),): Way.ROWWISE_SPLIT_INPUT}.get(given.input_layouts, style)
    if isinstance(layer, nn.MultiheadAttention) and style is Way.COLWISE:
        return Way.HEADS
    if isinstance(layer, nn.Embedding) and style is Way.ROWWISE:  # its input is indices, which are never split
        return Way.ROWWISE_SPLIT_INPUT
    if isinstance(layer, nn.Embedding) and style is Way.COLWISE:
        return Way.COLWISE_GATHER_OUTPUT
    return style


def _check_kind(layer: nn.Module, path: str, way: Way) -> None:
    if way is Way.HEADS:
        is_stock = type(layer).forward is nn.MultiheadAttention.forward
        if is_stock and layer.bias_k is None:
            return
    elif all(_is_plain(inner) for inner in layers_to_split(layer, way.is_colwise)):
        return
    raise MisconfigurationException(
        f"{path} is a {type(layer).__name__} that the tensor axis cannot split in this way. It splits `nn.Linear` and "
        "`nn.Embedding` with ordinary weights, their LoRA adapters, and as 'colwise' a stock `nn.MultiheadAttention`. "
        "Leave the layer out of `tensor_plan`, or use the shard axis."
    )


def _is_plain(layer: nn.Module) -> bool:
    weights = dict(layer.named_parameters())
    has_float_weight = "weight" in weights and weights["weight"].is_floating_point()  # not a quantized one
    return can_be_split(layer) and has_float_weight and weights.keys() <= {"weight", "bias"}


def _check_division(parent: nn.Module, layer: Any, plan: Plan, ranks: int) -> None:
    path = plan.paths[layer]
    way: Any = plan.styles[layer]
    if way is Way.HEADS:
        _check_count(layer.num_heads, f"heads of {path}", ranks)
        return
    base: Any = layers_to_split(layer, way.is_colwise)[0]
    outputs, inputs = reversed(base.weight.shape) if is_conv1d(base) else base.weight.shape
    if way is Way.COLWISE:
        for width in _numbers(parent, _HEAD_WIDTHS):
            if outputs % width == 0:
                _check_count(outputs // width, f"heads of {path}", ranks)
        for count in _numbers(parent, () if parent in plan.repeated else HEAD_COUNTS):
            _check_count(count, f"heads of {path}", ranks)
        _check_count(outputs, f"output features of {path}", ranks)
    elif way is not Way.COLWISE_GATHER_OUTPUT and not isinstance(layer, nn.Embedding):
        _check_count(inputs, f"input features of {path}", ranks)


def _numbers(layer: nn.Module, names: tuple[str, ...]) -> list[int]:
    values = [vars(layer).get(name) for name in names]
    return [value for value in values if type(value) is int and value > 0]


def _check_count(count: int, what: str, ranks: int) -> None:
    if count % ranks:
        fitting = [size for size in range(2, min(count, 16) + 1) if count % size == 0]
        other_size = f"Choose `tensor` from {fitting}, or leave" if fitting else "Leave"
        raise MisconfigurationException(
            f"The {count} {what} do not divide among `tensor={ranks}` ranks. {other_size} that layer and its partners "
            "out of `tensor_plan`. The shard axis takes any size."
        )
