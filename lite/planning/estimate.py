"""What one mesh needs, from a step of each of its stages.

A run of alike blocks is cut short, to two and to three on each stage. At each place in a step, memory and traffic grow
by the same amount with every further block, so the two runs give the figures for any depth.
"""

import copy
import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lite.errors import MisconfigurationException
from lite.runtime.cluster import Cluster
from lite.strategies.common.placeholders import Placeholder
from lite.strategies.mesh import MeshStrategy
from lite.strategies.mesh.layout import local_gradients, plain_part
from lite.strategies.mesh.pipeline.stages import cut_into_stages
from lite.tensors.operators import tensors_in
from lite.train.deferred_logits import defer_logits

from .fake_job import Neighbours, fake_job
from .fake_tensors import refusing_reads
from .meter import Meter, Segment
from .models import Example, loss_of

#: With `foreach`, as on a GPU by default.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, foreach=True),
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, foreach=True),
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9, foreach=True),
}
_SHORT = 2


class Setting(NamedTuple):
    """What all meshes are planned for."""

    example: Example
    devices: int
    devices_per_machine: int
    precision: str
    optimizer: str
    #: The micro-batches of a step, over all data-parallel ranks.
    micro_batches: int

    def micro_batches_per_rank(self, sizes: Mapping[str, int]) -> int:
        return math.ceil(self.micro_batches / sizes.get("replicate", 1) / sizes.get("shard", 1))


class Needs(NamedTuple):
    """One rank's step. All but `flops` are bytes."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    within: int
    between: int
    flops: int

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def activations(self) -> int:
        """All that the peak adds to the state, which includes gathered weights and the optimizer's temporaries."""
        return self.peak - self.state


class _Step(NamedTuple):
    needs: Needs
    peaks: dict[Segment, int]


def estimate(setting: Setting, sizes: Mapping[str, int], checkpointing: bool) -> dict[bool, list[Needs]]:
    """For each value of `keep_logits` that the model takes, the needs of the stages that may be the fullest."""
    mesh = _Mesh(setting, sizes, checkpointing)
    longest = max(map(len, mesh.alike))
    kept = longest if longest <= 2 * _SHORT + 1 else _SHORT + 1
    try:
        longer = mesh.run(mesh.blocks_beyond(kept))
        shorter = mesh.run(mesh.blocks_beyond(_SHORT)) if kept < longest else longer
    except IndexError:  # the model counts on having all its blocks
        shorter = longer = mesh.run(dropped=[])
    further = [len(mesh.alike[stage][kept:]) for stage in mesh.measured]
    return {keeps: list(map(_extrapolated, shorter[keeps], longer[keeps], further)) for keeps in longer}


def _extrapolated(shorter: _Step, longer: _Step, further: int) -> Needs:
    peaks = [longer.needs.peak]
    for segment, peak in shorter.peaks.items():
        # The last block is compared with the last. A middle block stands for the second, and for the last but one.
        place = segment._replace(block=_SHORT) if segment.block == _SHORT - 1 else segment
        if place in longer.peaks:
            middle = longer.peaks.get(place._replace(block=1), 0) if segment.block >= 0 else 0
            peaks.append(max(longer.peaks[place], middle) + (longer.peaks[place] - peak) * further)
    totals = [second + (second - first) * further for first, second in zip(shorter.needs, longer.needs, strict=True)]
    return Needs(*totals)._replace(peak=max(peaks))


@contextmanager
def _without_collections() -> Iterator[None]:
    """Tensors in reference cycles count to the step's end. Otherwise chance would decide, differently at each depth."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _Mesh:
    """Runs the first rank of each stage. Where parts are uneven, it has the largest."""

    def __init__(self, setting: Setting, sizes: Mapping[str, int], checkpointing: bool) -> None:
        self._setting = setting
        self._sizes = sizes
        example = setting.example
        self._policy = set(map(type, example.blocks)) if checkpointing else None
        #: The blocks of each stage.
        self._stages = [example.blocks]
        if (count := sizes.get("pipeline", 1)) > 1:
            parts = cut_into_stages(example.model, count, None).parts
            self._stages = [[block for block in parts if parts[block].block_stage == stage] for stage in range(count)]
        self.alike = [[block for block in blocks if block in example.alike_blocks] for blocks in self._stages]
        #: The other stages only have to pass a message on.
        self.measured = [stage for stage in range(count) if not self._is_outdone(stage)]

    def _is_outdone(self, stage: int) -> bool:
        """True for a middle stage after one with as many such blocks, which has more micro-batches in flight."""
        blocks = self._stages[stage]
        is_plain_middle = stage < len(self._stages) - 1 and blocks == self.alike[stage]
        return is_plain_middle and any(len(earlier) >= len(blocks) for earlier in self.alike[1:stage])

    def blocks_beyond(self, kept: int) -> list[nn.Module]:
        return [block for stage, own in enumerate(self.alike) for block in own[kept if stage in self.measured else 1 :]]

    def run(self, dropped: list[nn.Module]) -> dict[bool, list[_Step]]:
        earlier: list[_Step] = []
        letter = None
        for stage in range(len(self._stages)):
            neighbours = Neighbours(Meter(self._setting.devices_per_machine), letter)
            steps = self._run_stage(stage, neighbours, dropped)
            letter = neighbours.outgoing
            if stage in self.measured:
                earlier.append(steps[True])
        return {keeps: [*earlier[:-1], step] for keeps, step in steps.items()}  # only the last stage has logits

    @_without_collections()
    def _run_stage(self, stage: int, neighbours: Neighbours, dropped: list[nn.Module]) -> dict[bool, _Step]:
        """Set the model up, and take a step with each value of `keep_logits`."""
        setting = self._setting
        example = setting.example
        stages = self._stages
        meter = neighbours.meter
        with meter:
            model, copies = example.copy_without(dropped)
        names = {layer: name for name, layer in model.named_modules()}
        strategy = MeshStrategy(
            **{"shard": 1, **self._sizes},
            pipeline_cuts=[names[copies[blocks[0]]] for blocks in stages[1:]] or None,
            activation_checkpointing_policy=self._policy,
        )
        cluster = Cluster(setting.devices, stage * setting.devices // len(stages))
        job = fake_job(strategy, setting.precision, cluster, neighbours)
        with job as lite, meter, meter.memory.following_resizes(), refusing_reads():
            optimizer = OPTIMIZERS[setting.optimizer](weight for weight in model.parameters() if weight.requires_grad)
            wrapped, optimizer = lite.setup(model, optimizer)
            for position, block in enumerate(block for block in self.alike[stage] if block in copies):
                copies[block].register_forward_pre_hook(partial(meter.enter_block, position), prepend=True)
            in_flight = len(stages) - stage if stage in self.measured else 0
            step = partial(self._step, meter, lite, wrapped, optimizer, meter.memory.total, in_flight)
            steps = {True: step()}
            if stage == len(stages) - 1 and isinstance(example.batch, Mapping) and "labels" in example.batch:
                with suppress(MisconfigurationException):  # not every model can do without its logits
                    defer_logits(lite._lite_training.find_model(model))
                    steps[False] = step()
        return steps

    def _step(self, meter: Meter, lite: Any, model: Any, optimizer: Any, weights: int, in_flight: int) -> _Step:
        wanted = self._setting.micro_batches_per_rank(self._sizes)
        count = min(wanted, in_flight + 1)  # the last of these meets the gradients of the first
        numbers = iter(range(count))

        def forward(batch: Any) -> Tensor:
            meter.enter(Segment("forward", next(numbers), -1))
            return loss_of(model, batch)

        batch = copy.deepcopy(self._setting.example.batch)
        state_before = _bytes(tensors_in(optimizer.state))
        gc.collect(0)  # all that this rank has made is still in the youngest generation
        meter.begin_step()
        for window in lite.accumulate([batch] * count, count, weight=lambda batch: 1):
            lite.forward_backward(window, forward)
            own_weights = [weight for weight in model.parameters() if not isinstance(weight, Placeholder)]
            gradients = _bytes(local_gradients(own_weights))
            peaks = dict(meter.peaks)
            meter.enter(Segment("optimizer", count - 1, -1))
            optimizer.step()
            optimizer.zero_grad()
        # A first step makes the optimizer's state, which all later ones hold from their start.
        state = _bytes(tensors_in(optimizer.state))
        peaks = meter.peaks | {segment: peak + state - state_before for segment, peak in peaks.items()}
        costs = sum(meter.costs.values(), Counter[str]())
        costs.update({name: cost * (wanted - count) for name, cost in meter.costs[0].items()})
        needs = Needs(max(peaks.values()), weights, gradients, state, costs["within"], costs["between"], costs["flops"])
        return _Step(needs, peaks)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(plain_part(tensor).nbytes for tensor in tensors)
