"""Cutting a model into units, the sets of weights that FSDP gathers together."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from lite.integrations.bitsandbytes import is_4bit

from .modules import has_children, has_forward

#: The dtypes of quantized weights. An older FSDP asks for a gradient on each new shard, which these cannot have.
_PACKED = (torch.uint8, torch.int8) if torch.__version__ >= "2.13" else ()


@dataclass(frozen=True)
class Cut:
    """Where each of a model's parameters goes."""

    #: Each unit's sharded parameters. Inner units come first, and the root last.
    sharded: dict[nn.Module, list[nn.Parameter]]
    #: Those that several units use. The root has them, since its weights are gathered for the entire forward.
    tied: list[nn.Parameter]
    #: Those that FSDP cannot shard. They stay whole on every rank.
    whole: list[nn.Parameter]


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists, sequences and dicts whose class occurs in such places more than once."""
    # Each rank may run other experts, so they are gathered with the layer around them.
    parents = [layer for path, layer in module.named_modules() if not path.endswith("experts")]
    members = {child for parent in parents for child in parent.children() if _may_be_block(parent, child)}
    counts = Counter(type(member) for member in members)

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            inner_blocks = list(search(child))
            is_repeated = child in members and counts[type(child)] > 1
            # A sequence of blocks, such as a ResNet's stage, is too large for one unit.
            is_stage = isinstance(child, nn.Sequential) and any(has_children(block) for block in inner_blocks)
            if is_repeated and not is_stage:
                yield child
            else:
                yield from inner_blocks

    return list(search(module))


def cut_into_units(root: nn.Module, blocks: Collection[nn.Module]) -> Cut:
    """Give each parameter to the innermost of `blocks` around it, or else to the root."""
    held = _by_unit(root, set(blocks))
    uses = Counter(parameter for parameters in held.values() for parameter in parameters)
    tied = [parameter for parameter, count in uses.items() if count > 1]
    sharded = {}
    whole = []
    for unit, parameters in held.items():
        own = [parameter for parameter in parameters if uses[parameter] == 1]
        if unit is root:
            own += tied
        fitting = shardable(own)
        whole += [parameter for parameter in own if parameter not in fitting]
        if fitting or unit is root:
            sharded[unit] = [parameter for parameter in own if parameter in fitting]
    return Cut(sharded, tied, whole)


def _may_be_block(parent: nn.Module, child: nn.Module) -> bool:
    if isinstance(parent, ParametrizationList) or isinstance(child, ParametrizationList):
        return False
    is_listed = isinstance(parent, (nn.ModuleList, nn.Sequential))
    # A dict's plain layers are usually embeddings and heads, whose weights the model reads from outside.
    is_in_dict = isinstance(parent, nn.ModuleDict) and has_children(child)
    has_weights = next(child.parameters(), None) is not None
    return (is_listed or is_in_dict) and has_forward(child) and has_weights


def _by_unit(root: nn.Module, blocks: set[nn.Module]) -> dict[nn.Module, list[nn.Parameter]]:
    """Each unit's parameters, without those of the units inside it. Inner units come first."""
    held: dict[nn.Module, list[nn.Parameter]] = {}

    def collect(layer: nn.Module) -> list[nn.Parameter]:
        found = list(layer.parameters(recurse=False))
        for child in layer.children():
            found += collect(child)
        if layer is not root and layer not in blocks:
            return found
        held[layer] = list(dict.fromkeys(found))
        return []

    collect(root)
    return held


def _is_packed(parameter: nn.Parameter) -> bool:
    """Another class may keep its values in attributes too, as the int8 weights of bitsandbytes do."""
    return parameter.dtype in _PACKED and (type(parameter) is nn.Parameter or is_4bit(parameter))


def shardable(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP needs rows to split, real floats or packed bytes, and one dtype for all of a unit's gradients."""
    candidates = [
        parameter
        for parameter in parameters
        if parameter.ndim and parameter.numel() and (parameter.is_floating_point() or _is_packed(parameter))
    ]
    trained_sizes: Counter[torch.dtype] = Counter()
    for parameter in candidates:
        if parameter.requires_grad:
            trained_sizes[parameter.dtype] += parameter.numel()
    main_dtype = max(trained_sizes, key=trained_sizes.__getitem__, default=None)
    return {parameter for parameter in candidates if not parameter.requires_grad or parameter.dtype == main_dtype}
