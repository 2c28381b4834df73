"""From an `expert_plan`, or a model's own, to the layers whose experts are spread."""

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lite.errors import MisconfigurationException, invalid_choice
from lite.integrations.transformers_plans import expert_patterns
from lite.runtime.job import Job

from ..modules import has_forward, layer_names
from ..tensor.plan import DIVIDED, entries_of, integers_matching, layers_matching

EXPERTS = "experts"
CONTRACT = (
    "A layer of experts is called as `layer(tokens, indices, weights)`, with a row for each token, and returns the "
    "weighted sum of the chosen experts' results. Each of its parameters has one row for each expert."
)


@dataclass
class ExpertLayer:
    """One entry of the plan."""

    name: str
    #: The attributes that are to count this rank's experts.
    divided: set[str] = field(default_factory=set)
    #: Whether only the script says that it keeps to `CONTRACT`.
    needs_trial: bool = False


ExpertPlan = dict[nn.Module, ExpertLayer]


def check_expert_plan(given: Any) -> None:
    """What can be said without the model."""
    for pattern, style in entries_of("expert_plan", given, {"blocks.*.experts": EXPERTS}):
        if style not in (EXPERTS, DIVIDED):
            raise invalid_choice(f"expert_plan[{pattern!r}]", style, [EXPERTS, DIVIDED])


def resolve_expert_plan(
    model: nn.Module, given: Mapping[str, str] | None, expert: int, job: Job, matched: set[str]
) -> ExpertPlan:
    """Find the layers of experts, and refuse those that cannot be spread.

    Args:
        model: The script's model.
        given: The script's plan. If it is None, the model's own applies.
        expert: The strategy's argument.
        job: The job.
        matched: The patterns that fitted one of the job's earlier models. It is added to.
    """
    paths = layer_names(model)
    if given is None:
        own = [layer for root, pattern in expert_patterns(model) for layer in layers_matching(pattern, root)]
        plan = {layer: ExpertLayer(paths[layer]) for layer in own}
    else:
        plan = _given_plan(model, given, paths, matched)
    if not plan and expert > 1:  # not an error: the axis may be meant for another of the job's models
        job.say_once(f"{type(model).__name__} has no experts that Lite knows of. Name them in `expert_plan`.")
    elif not plan and any(path.endswith("experts") for path in paths.values()):
        job.say_once("the experts stay whole on the tensor axis. To spread them, use `expert` or an `expert_plan`.")

    tensor = job.mesh.size("tensor")
    uses = Counter(weight for layer in model.modules() for weight in layer.parameters(recurse=False))
    for layer, entry in plan.items():
        problem = _problem_with(layer, uses) or _problem_with_count(layer, expert, tensor)
        if problem and expert == 1 and given is None:
            job.say_once(f"the experts stay whole on the tensor axis, since {entry.name} {problem}")
            return {}
        if problem:
            raise MisconfigurationException(f"The experts cannot be spread: {entry.name} {problem}")
        if vars(layer).get("num_experts") == expert_count(layer):
            entry.divided.add("num_experts")
    return plan


def expert_count(layer: nn.Module) -> int:
    return len(next(layer.parameters()))


def _given_plan(
    model: nn.Module, given: Mapping[str, str], paths: dict[nn.Module, str], matched: set[str]
) -> ExpertPlan:
    plan: ExpertPlan = {}
    for pattern, style in sorted(given.items(), key=lambda entry: entry[1] == DIVIDED):
        if style == EXPERTS:
            found: list[Any] = layers_matching(pattern, model)
            plan |= {layer: ExpertLayer(paths[layer], needs_trial=True) for layer in found}
        else:
            found = [(layer, name) for layer, name in integers_matching(pattern, model) if layer in plan]
            for layer, name in found:
                plan[layer].divided.add(name)
        if found:
            matched.add(pattern)
        elif pattern not in matched:
            wanted = "layer" if style == EXPERTS else "integer of a layer of experts"
            raise MisconfigurationException(
                f"The pattern {pattern!r} in `expert_plan` matches no {wanted}. A `*` stands for one level of a name."
            )
    return plan


def _problem_with(layer: nn.Module, uses: Counter[nn.Parameter]) -> str:
    weights: dict[str, Tensor] = dict(layer.named_parameters())
    otherwise = "The shard axis takes any model."
    try:
        inspect.signature(layer.forward).bind("tokens", "indices", "weights")
    except TypeError:
        return f"takes other arguments. {CONTRACT} {otherwise}"
    if not weights or not has_forward(layer):
        return f"has no parameters, or no `forward`. {CONTRACT} {otherwise}"
    first = next(iter(weights))
    for name, weight in weights.items():
        if not weight.ndim or weight.shape[:1] != weights[first].shape[:1]:
            shapes = f"{first} of shape {tuple(weights[first].shape)} and {name} of shape {tuple(weight.shape)}"
            return f"has {shapes}. {CONTRACT} {otherwise}"
    for name, weight in layer.named_parameters():
        if uses[weight] > 1 or not weight.is_floating_point():
            return f"has {name}, which is tied or quantized. {otherwise}"
    for name, _ in layer.named_buffers():
        return f"has the buffer {name}, which would see other ranks' tokens. Keep it in the layer around this one."
    return ""


def _problem_with_count(layer: nn.Module, expert: int, tensor: int) -> str:
    count = expert_count(layer)
    if count % (expert * tensor) == 0:
        return ""
    ranks = " times ".join(f"`{name}={size}`" for name, size in (("expert", expert), ("tensor", tensor)) if size > 1)
    return f"has {count} experts, which do not divide among {ranks} ranks. Use `expert`, with sizes that divide them."
