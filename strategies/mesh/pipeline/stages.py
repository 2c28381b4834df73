"""Cutting a model into stages: which of them runs each layer, and which hold each weight."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

from torch import nn

from lite.adapters.nn import buffer_table, parameter_table, unsaved_buffer_names
from lite.errors import MisconfigurationException
from lite.handles import plain_name

from ..modules import has_children, has_forward, layer_names, layers_in
from ..wrapping import repeated_blocks

#: In a slot, this stands for what the layer's `get_extra_state` gives.
EXTRA_STATE = "_extra_state"


class Slot(NamedTuple):
    """Where a layer keeps a parameter, a buffer or its extra state."""

    layer: nn.Module
    name: str


Member = nn.Module | Slot


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter. An engine may replace its tensor, so it is known by its places."""

    name: str
    slots: tuple[Slot, ...]
    #: The stages that hold it, in ascending order. There are several for a tied embedding.
    stages: tuple[int, ...]

    @property
    def tensor(self) -> nn.Parameter:
        layer, name = self.slots[0]
        return cast(nn.Parameter, parameter_table(layer).get(name))


@dataclass(frozen=True, eq=False)
class Part:
    """A layer that a stage runs or skips as a whole: a block, or an outermost layer with weights beside them."""

    name: str
    weights: tuple[Weight, ...]
    #: For a block, the stage that runs it.
    block_stage: int | None
    #: Its modules by their names in the model, and the names of those that are in no other part.
    modules: dict[str, nn.Module]
    unshared: list[str]


@dataclass(frozen=True)
class Stages:
    """One model's cut. It is the same on all ranks."""

    weights: list[Weight]
    parts: dict[nn.Module, Part]
    #: For each buffer and extra state in the model's state, the stage that has its true value. All keep a copy.
    state: dict[Slot, int]
    #: Those of them in layers that several stages hold. That is right only while they stay the same on all.
    shared_state: list[Slot]
    #: The layers in the blocks.
    inside_blocks: set[nn.Module]
    names: dict[nn.Module, str]

    def name_of(self, slot: Slot) -> str:
        return f"{self.names[slot.layer]}.{slot.name}".lstrip(".")


def check_block_names(names: Any, count: int) -> None:
    """What can be said about `pipeline_cuts` without the model."""
    if names is None:
        return
    are_names = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
    if not are_names or (count != -1 and len(names) != count - 1):
        raise MisconfigurationException(
            f"`pipeline_cuts={names!r}` must list the name of the first block of each stage but the first, as in "
            f"`['model.layers.16']` for 2 stages. The mesh has `pipeline={count}`."
        )


def cut_into_stages(model: nn.Module, count: int, first_blocks: Sequence[str] | None) -> Stages:
    """Cut the model at the named blocks, or else so that the largest stage is as small as it can be."""
    names = layer_names(model)
    blocks = _find_blocks(model, count)
    positions = _positions(model, blocks)
    if first_blocks is None:
        starts = _balanced_starts(_sizes(positions, len(blocks)), count)
    else:
        check_block_names(first_blocks, count)
        starts = _named_starts(first_blocks, [names[block] for block in blocks])
    stage_at = [sum(start <= position for start in starts) for position in range(len(blocks))]

    slot_stages: dict[Slot, set[int]] = defaultdict(set)
    for member, used in positions.items():
        for slot in _slots(member):
            slot_stages[slot].update(stage_at[position] for position in used)
    weights = _weights(model, slot_stages)
    block_stages = dict(zip(blocks, stage_at, strict=True))
    layers = dict.fromkeys(layer for member in positions for layer in _outermost_with_weights(member))
    uses = Counter(inner for layer in layers for inner in layer.modules())
    parts = {}
    for layer in layers:
        own = tuple(weights[parameter] for parameter in layer.parameters())
        modules = {names[inner]: inner for inner in layer.modules()}
        unshared = [name for name, inner in modules.items() if uses[inner] == 1]
        parts[layer] = Part(names[layer], own, block_stages.get(layer), modules, unshared)
    state = {slot: min(stages) for slot, stages in slot_stages.items() if slot.name not in parameter_table(slot.layer)}
    shared = [slot for slot in state if len(slot_stages[slot]) > 1]
    inside = layers_in(blocks)
    return Stages(list(weights.values()), parts, state, shared, inside, names)


def _positions(model: nn.Module, blocks: list[nn.Module]) -> dict[Member, set[int]]:
    """The block that each layer and tensor goes with: the last that is defined before it, or else the first."""
    numbers = {block: number for number, block in enumerate(blocks)}
    positions: dict[Member, set[int]] = defaultdict(set)

    def place(layer: nn.Module, latest: int) -> int:
        if layer in numbers or numbers.keys().isdisjoint(layer.modules()):
            latest = numbers.get(layer, latest)
            positions[layer].add(latest)
            return latest
        for slot in _own_slots(layer):
            positions[slot].add(latest)
        for child in layer.children():
            latest = place(child, latest)
        return latest

    place(model, 0)
    return positions


def _find_blocks(model: nn.Module, count: int) -> list[nn.Module]:
    blocks = list(dict.fromkeys(repeated_blocks(model)))
    # Beside real blocks, the layers of a small `Sequential`, such as a head, are none.
    composite = [block for block in blocks if has_children(block)]
    if len(composite) >= count:
        return composite
    if len(blocks) < count:
        raise MisconfigurationException(
            f"A pipeline of {count} stages needs as many repeated blocks in a `ModuleList` or a `Sequential`, but "
            f"{type(model).__name__} has {len(blocks)}. Use fewer stages, or the mesh's `shard` axis."
        )
    return blocks


def _slots(member: Member) -> list[Slot]:
    return [member] if isinstance(member, Slot) else [slot for layer in member.modules() for slot in _own_slots(layer)]


def _own_slots(layer: nn.Module) -> list[Slot]:
    """What the layer itself puts into a `state_dict`."""
    tensors = parameter_table(layer) | buffer_table(layer)
    names = [name for name in tensors if tensors[name] is not None and name not in unsaved_buffer_names(layer)]
    if type(layer).get_extra_state is not nn.Module.get_extra_state:
        names.append(EXTRA_STATE)
    return [Slot(layer, name) for name in names]


def _outermost_with_weights(member: Member) -> Iterator[nn.Module]:
    if isinstance(member, Slot) or next(member.parameters(), None) is None:
        return
    if has_forward(member):
        yield member
        return
    for child in member.children():
        yield from _outermost_with_weights(child)


def _weights(model: nn.Module, slot_stages: dict[Slot, set[int]]) -> dict[nn.Parameter, Weight]:
    slots: dict[nn.Parameter, list[Slot]] = defaultdict(list)
    for slot in _slots(model):
        if slot.name in parameter_table(slot.layer):
            slots[parameter_table(slot.layer)[slot.name]].append(slot)
    weights = {}
    for name, parameter in model.named_parameters():
        stages = {stage for slot in slots[parameter] for stage in slot_stages[slot]}
        weights[parameter] = Weight(plain_name(name), tuple(slots[parameter]), tuple(sorted(stages)))
    return weights


def _sizes(positions: dict[Member, set[int]], block_count: int) -> list[int]:
    """For each block, the elements of its weights and of those that go with it."""
    held: list[set[nn.Parameter]] = [set() for _ in range(block_count)]
    for member, used in positions.items():
        parameters = [parameter_table(layer).get(name) for layer, name in _slots(member)]
        for position in used:
            held[position].update(parameter for parameter in parameters if parameter is not None)
    return [sum(parameter.numel() for parameter in parameters) for parameters in held]


def _balanced_starts(sizes: list[int], count: int) -> list[int]:
    """The position at which each stage but the first begins."""
    totals = [0, *accumulate(sizes)]
    # For each number of leading blocks, the best cut into the stages so far: their sizes, largest first, and starts.
    best = {end: ([totals[end]], list[int]()) for end in range(1, len(sizes) + 1)}
    for stages in range(2, count + 1):
        longer = {}
        for end in range(stages, len(sizes) + 1):
            candidates = []
            for start in range(stages - 1, end):
                stage_sizes, starts = best[start]
                candidates.append((sorted([*stage_sizes, totals[end] - totals[start]], reverse=True), [*starts, start]))
            longer[end] = min(candidates)
        best = longer
    return best[len(sizes)][1]


def _named_starts(first_blocks: Sequence[str], block_names: list[str]) -> list[int]:
    starts = [block_names.index(name) if name in block_names else 0 for name in first_blocks]
    if any(earlier >= later for earlier, later in pairwise([0, *starts])):
        raise MisconfigurationException(
            f"`pipeline_cuts={list(first_blocks)}` must name blocks of the model in their order, and not the first. "
            f"Its blocks go from {block_names[0]!r} to {block_names[-1]!r}."
        )
    return starts
