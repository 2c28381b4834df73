"""Applying a plan to a model. The weights follow later, a few at a time, so that no rank holds them all."""

from collections.abc import Hashable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lite.adapters.nn import parameter_table
from lite.errors import MisconfigurationException
from lite.handles import plain_name

from ..modules import layers_in
from .axis import TensorAxis
from .copies import ModelCopy
from .model_trial import ModelTrial
from .plan import Plan, can_be_split
from .sublayers import SplitResults, Sublayer, find_sublayers, split_weights

#: For each weight that the plan splits, a DTensor without values that says how.
Templates = dict[nn.Parameter, DTensor]


def split_layers(model: nn.Module, plan: Plan, axis: TensorAxis) -> Templates:
    """Give the planned layers their hooks. They keep their whole weights for now.

    Args:
        model: The script's model. It may hold the weights of one pipeline stage only.
        plan: The plan for the entire model.
        axis: The tensor axis.
    """
    sublayers = find_sublayers(model, plan)
    inside = layers_in(sublayers)
    for layer, name in plan.divided:
        if layer not in inside and not plan.has_torchs_styles:
            raise MisconfigurationException(
                f"`tensor_plan` divides `{name}` of {plan.paths[layer] or 'the model'}, outside the smallest layer "
                "that holds both a colwise and a rowwise one. Name an attribute of that layer, or of one inside it."
            )
    # A layer whose weights lie on another pipeline stage is called here only with whole copies of them.
    elsewhere = layers_in(filter(_is_elsewhere, sublayers))
    plan = plan.for_layers({layer: layer for layer in plan.paths if not (layer in elsewhere or _is_elsewhere(layer))})
    passed: dict[Hashable, SplitResults] = {}
    for layer in sublayers:
        if layer not in elsewhere:
            Sublayer(layer, plan, axis, passed)

    places = [(layer, key, weight) for layer in model.modules() for key, weight in parameter_table(layer).items()]
    places = [(layer, key, weight) for layer, key, weight in places if weight is not None]
    for layer, key, weight in places:
        parameter_table(layer)[key] = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
    try:
        split_weights(plan, axis)
        return _templates(places, plan)
    finally:
        for layer, key, weight in places:
            parameter_table(layer)[key] = weight


def trial_of_plan(model: nn.Module, plan: Plan, axis: TensorAxis, has_pipeline: bool) -> ModelTrial | None:
    """A plan with torch's own styles needs a trial of the entire model. The model has not been cut or split yet."""
    if not plan.has_torchs_styles:
        return None
    split = ModelCopy(model)
    copied_plan = plan.for_layers({original: layer for layer, original in split.originals.items()})
    templates = split_layers(split.model, copied_plan, axis)
    weights = {plain_name(name): weight for name, weight in split.model.named_parameters()}
    placements = {name: templates[weight].placements[0] for name, weight in weights.items() if weight in templates}
    return ModelTrial(ModelCopy(model), split, placements, axis, "`tensor_plan`", has_pipeline)


def _is_elsewhere(layer: nn.Module) -> bool:
    owners = [inner for inner in layer.modules() if can_be_split(inner)]
    return bool(owners) and all(parameter_table(owner).get("weight") is None for owner in owners)


def _templates(places: list[tuple[nn.Module, str, nn.Parameter]], plan: Plan) -> Templates:
    """torch's styles untie weights, so all uses of one must have come out alike."""
    templates = {}
    first_uses: dict[nn.Parameter, tuple[str, object]] = {}
    for layer, key, weight in places:
        styled = parameter_table(layer)[key]
        name = f"{plan.paths.get(layer, '')}.{key}".lstrip(".")
        placements = styled.placements if isinstance(styled, DTensor) else None
        first_name, first_placements = first_uses.setdefault(weight, (name, placements))
        if placements != first_placements:
            raise MisconfigurationException(
                f"{name} is tied to {first_name}, but `tensor_plan` splits the two differently. For an embedding and "
                "its output layer give 'rowwise' and 'colwise_gather_output', or leave both out."
            )
        if placements is not None:
            templates[weight] = styled
    return templates
