"""Which meshes are worth planning, and which of them is the cheapest that fits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import NamedTuple

import torch
from tqdm import tqdm

from lite.errors import MisconfigurationException
from lite.integrations.transformers_configs import is_plain_transformer_block
from lite.integrations.transformers_plans import expert_patterns
from lite.precision import choose_precision, compute_dtype
from lite.strategies.mesh.expert.plan import expert_count
from lite.strategies.mesh.tensor.plan import layers_matching

from .adapter import forget_meshes
from .estimate import Needs, Setting, estimate
from .fake_tensors import ValuesNeeded

Sizes = Mapping[str, int]
AXES = ("replicate", "shard", "context", "expert", "tensor", "pipeline")
#: The share of a device's memory that tensors may take. The rest is for what a plan leaves out.
USABLE = 0.9
# Rough rates of a cluster of today, per second and device. They only put the meshes in order.
_HALF_FLOPS = 400e12
_FULL_FLOPS = 50e12
_BYTES_WITHIN = 300e9
_BYTES_BETWEEN = 40e9
_FEWEST_TOKENS_PER_RANK = 2048
_FEWEST_BLOCKS_PER_STAGE = 4
_MOST_STAGES = 8


class Choice(NamedTuple):
    """A mesh with its options, and what it needs."""

    sizes: Sizes
    checkpointing: bool
    keep_logits: bool
    #: The memory of the stage with the highest peak, and the traffic of the one that sends most.
    needs: Needs
    seconds: float


@dataclass
class Search:
    """Plans meshes, and keeps what it has found."""

    setting: Setting
    #: Of one device, in bytes.
    memory: int
    #: The cheapest comes first.
    choices: list[Choice] = field(default_factory=list)
    #: The meshes that the model cannot run on, with the reasons.
    refused: dict[str, str] = field(default_factory=dict)

    def fits(self, choice: Choice) -> bool:
        return choice.needs.peak <= USABLE * self.memory

    def cost(self, choice: Choice) -> float:
        """Its step's time, against that of the cheapest."""
        least = min(other.seconds for other in self.choices)
        return round(choice.seconds / least, 2) if least else 1.0

    @property
    def best(self) -> Choice | None:
        """The cheapest that fits. One that a real run may well refuse comes only after all others."""
        return min(filter(self.fits, self.choices), key=self._is_doubtful, default=None)

    def _is_doubtful(self, choice: Choice) -> bool:
        """`context` needs blocks that take positions as arguments and mix tokens only in attention."""
        blocks = self.setting.example.blocks
        return choice.sizes.get("context", 1) > 1 and not all(map(is_plain_transformer_block, blocks))

    def try_sensible_meshes(self) -> None:
        """Those with one of the model's axes at most, then each pair of axes once. More only until one fits."""
        setting = self.setting
        axes = _model_axes(setting)
        first = [*_meshes(setting, axes, 0), *_meshes(setting, axes, 1)]
        self.try_meshes(first)
        unfit = {entry for sizes in first if mesh_name(sizes) in self.refused for entry in sizes.items()}
        axes = {name: [size for size in sizes if (name, size) not in unfit] for name, sizes in axes.items()}
        axes["tensor"] = axes["tensor"][-1:]
        usual = list(_meshes(setting, {name: sizes[:1] for name, sizes in axes.items()}, 2))
        self.try_meshes(usual)
        for count in range(2, len(axes) + 1):
            states = [choice.needs.state for choice in self.choices]
            if self.best is None and min(states, default=0) < USABLE * self.memory:
                others = [sizes for sizes in _meshes(setting, axes, count) if sizes not in usual]
                self.try_meshes(others, only_checkpointed=True)

    def try_meshes(self, meshes: list[Sizes], only_checkpointed: bool = False) -> None:
        options = (True,) if only_checkpointed else (False, True)
        progress = tqdm(meshes, unit="mesh", leave=False, disable=None)
        for sizes in progress:
            progress.set_description(mesh_name(sizes))
            for checkpointing in options if self.setting.example.blocks else (False,):
                try:
                    by_logits = estimate(self.setting, sizes, checkpointing)
                except ValuesNeeded:
                    raise
                except Exception as error:  # the model's own code may fail when it is split
                    kind = "" if isinstance(error, MisconfigurationException) else f"{type(error).__name__}: "
                    self.refused[mesh_name(sizes) + (" with checkpointing" if checkpointing else "")] = f"{kind}{error}"
                    break
                self.choices += [self._choice(sizes, checkpointing, *entry) for entry in by_logits.items()]
            forget_meshes()
        # Within a hundredth, the one that asks least of the script wins.
        self.choices = sorted(self.choices, key=lambda each: (self.cost(each), not each.keep_logits, each.needs.peak))

    def _choice(self, sizes: Sizes, checkpointing: bool, keep_logits: bool, stages: list[Needs]) -> Choice:
        is_half = compute_dtype(choose_precision(self.setting.precision, "cpu")) in (torch.bfloat16, torch.float16)
        flops = _HALF_FLOPS if is_half else _FULL_FLOPS
        slowest = max(
            each.flops / flops + each.within / _BYTES_WITHIN + each.between / _BYTES_BETWEEN for each in stages
        )
        # A stage of a pipeline idles for as many micro-batches as there are other stages.
        idle = (sizes.get("pipeline", 1) - 1) / self.setting.micro_batches_per_rank(sizes)
        fullest = max(stages)  # by their first field, the peak
        most = Needs(*map(max, zip(*stages, strict=True)))
        needs = fullest._replace(within=most.within, between=most.between)
        return Choice(sizes, checkpointing, keep_logits, needs, slowest * (1 + idle))


def spelled(sizes: Sizes, separator: str) -> str:
    """The sizes as arguments. `shard` is always among them, since by default it takes the rest."""
    return separator.join(f"{name}={sizes.get(name, 1)}" for name in AXES if sizes.get(name, 1) > 1 or name == "shard")


def mesh_name(sizes: Sizes) -> str:
    return f"mesh:{spelled(sizes, ',')}"


def _meshes(setting: Setting, model_axes: dict[str, list[int]], axes: int) -> Iterator[Sizes]:
    """Those that use so many of the model's axes. The other ranks shard, either all together or within a machine."""
    for names in combinations(model_axes, axes):
        for chosen in product(*(model_axes[name] for name in names)):
            sizes = dict(zip(names, chosen, strict=True))
            if "expert" in sizes:  # the tensor axis spreads the experts too
                sizes["expert"] //= math.gcd(sizes["expert"], sizes.get("tensor", 1))
            inner = sizes.get("context", 1) * sizes.get("tensor", 1)
            data_ranks, left_over = divmod(setting.devices, inner * sizes.get("pipeline", 1))
            if left_over or 1 in sizes.values() or setting.micro_batches % data_ranks:
                continue
            shards = [data_ranks]
            if axes <= 1 and "pipeline" not in sizes and setting.devices_per_machine % inner == 0:
                shards.append(math.gcd(data_ranks, setting.devices_per_machine // inner))
            if axes == 0:
                shards.append(1)
            for shard in dict.fromkeys(shards):
                if shard * sizes.get("context", 1) % sizes.get("expert", 1) == 0:
                    yield {"replicate": data_ranks // shard, "shard": shard, **sizes}


def _model_axes(setting: Setting) -> dict[str, list[int]]:
    """The axes that split a sample's work, with the sizes that are worth trying."""
    example = setting.example
    per_machine = setting.devices_per_machine
    counts = [count for count in range(2, setting.devices + 1) if setting.devices % count == 0]
    tokens = example.batch_shape[1] if len(example.batch_shape) in (2, 3) else 0
    layers = [layer for root, pattern in expert_patterns(example.model) for layer in layers_matching(pattern, root)]
    experts = expert_count(layers[0]) if layers else 1
    most_stages = min(_MOST_STAGES, len(example.blocks) // _FEWEST_BLOCKS_PER_STAGE)
    return {
        "expert": sorted({math.gcd(experts, per_machine), math.gcd(experts, setting.devices)} - {1}),
        "tensor": [count for count in counts if per_machine % count == 0],
        "context": [count for count in counts if tokens // count >= _FEWEST_TOKENS_PER_RANK],
        "pipeline": [count for count in counts if count <= most_stages],
    }
