"""Finding out which gradients an optimizer reads to update one weight, which decides how a strategy may shard it."""

import copy
import enum
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from lite.adapters.optim import is_hook_table
from lite.errors import MisconfigurationException
from lite.integrations.bitsandbytes import is_8bit_optimizer
from lite.integrations.torchao import is_low_bit_optimizer
from lite.runtime.job import Job


class StepScope(enum.IntEnum):
    """The smallest part of the gradients from which a step can be computed. A larger value needs more."""

    #: Any flat run of elements will do, as for Adam.
    ELEMENT = 1
    #: A parameter's whole gradient or its shape, as for Muon.
    TENSOR = 2
    #: Other parameters' gradients too, as for LBFGS and SAM.
    ALL_TENSORS = 3


_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_KNOWN: dict[type, StepScope] = {getattr(optim, name): StepScope.ELEMENT for name in _ELEMENTWISE} | {
    optim.Adafactor: StepScope.TENSOR,
    optim.Muon: StepScope.TENSOR,
}
#: Their kernels keep state outside Python, which a copy would share.
_ELEMENTWISE_PACKAGES = ("deepspeed.ops.adam.", "deepspeed.ops.adagrad.", "deepspeed.ops.lion.")
_STEPS = 4
_SIDE = 4  # the length of each of a miniature's dimensions
_RATE = 0.1
_AMPLIFIED = 100.0


def step_scope(optimizer: Optimizer, device: torch.device) -> StepScope | None:
    """What the optimizer's step depends on, or None if that cannot be found out.

    Unless its class is known, a copy is tried on miniature parameters on `device`. The optimizer is not touched.
    """
    kind = type(optimizer)
    if isinstance(optimizer, optim.LBFGS):
        return StepScope.ALL_TENSORS
    if kind in _KNOWN:
        return _KNOWN[kind]
    if kind.__module__.startswith(_ELEMENTWISE_PACKAGES):
        return StepScope.ELEMENT
    if is_8bit_optimizer(optimizer) or is_low_bit_optimizer(optimizer):  # miniatures are too small to be quantized
        return StepScope.TENSOR
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            return _Trials(optimizer, device).scope()
    except Exception:  # the script's code, on input that it was not written for
        return None


def step_fits(optimizer: Optimizer, available: StepScope, job: Job, strategy: str) -> bool:
    """Whether a strategy that keeps `available` together on one rank may run the optimizer."""
    scope = step_scope(optimizer, job.device)
    if scope is None and job.cluster.world_size > 1:
        raise MisconfigurationException(
            f"Under {strategy!r} each rank has only a part of the gradients, and {type(optimizer).__name__} could not "
            "be tried on miniature parameters to see whether that is enough. Let its step take parameters whose every "
            f"dimension is {_SIDE}, or use `strategy='ddp'`."
        )
    return scope is None or scope <= available


class _Trials:
    """Each trial changes some gradients, and looks whether other weights then move differently."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        generator = torch.Generator().manual_seed(0)
        shapes = [[_SIDE] * max(parameter.ndim, 1) for parameter in self._parameters]
        self._weights = [
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device) for shape in shapes
        ]
        self._usual = self._updates(self._weights, self._unit_gains())

    def scope(self) -> StepScope:
        if self._reads_other_tensors():
            return StepScope.ALL_TENSORS
        if self._reads_other_rows() or not self._works_on_flat_runs():
            return StepScope.TENSOR
        return StepScope.ELEMENT

    def _reads_other_tensors(self) -> bool:
        gains = self._unit_gains()
        for gain in gains[1::2]:
            gain.fill_(_AMPLIFIED)
        updates = self._updates(self._weights, gains)
        return not all(map(torch.equal, updates[::2], self._usual[::2]))

    def _reads_other_rows(self) -> bool:
        # Many optimizers treat only matrices as a whole.
        watched = next((index for index, weight in enumerate(self._weights) if weight.ndim > 1), 0)
        gains = self._unit_gains()
        gains[watched][1:] = _AMPLIFIED
        updates = self._updates(self._weights, gains)
        return not torch.equal(updates[watched][0], self._usual[watched][0])

    def _works_on_flat_runs(self) -> bool:
        runs = [weight.flatten()[: _SIDE - 1] for weight in self._weights]
        try:
            updates = self._updates(runs, [torch.ones_like(run) for run in runs])
        except Exception:  # it needs matrices
            return False
        return all(
            torch.allclose(update, usual.flatten()[: _SIDE - 1], rtol=1e-3, atol=1e-6)
            for update, usual in zip(updates, self._usual, strict=True)
        )

    def _unit_gains(self) -> list[Tensor]:
        return [torch.ones_like(weight) for weight in self._weights]

    def _updates(self, weights: list[Tensor], gains: list[Tensor]) -> list[Tensor]:
        """How far a few steps move parameters that start at `weights`, if `gains` multiply their gradients."""
        torch.default_generator.manual_seed(0)  # an optimizer may add noise
        if self._device.type == "cuda":
            torch.cuda.manual_seed(0)
        miniatures = [nn.Parameter(weight.clone()) for weight in weights]
        stand_ins: dict[int, Any] = dict(zip(map(id, self._parameters), miniatures, strict=True))
        trial = _fresh_copy(self._optimizer, stand_ins)
        for group in trial.param_groups:
            if group.get("lr") is not None and group["lr"] < _RATE:  # it is 0 at the start of a warm-up
                group["lr"] = _RATE

        def set_gradients() -> Tensor:
            # They depend on the weights, so that a step which moves those before its closure shows that too.
            for miniature, gain in zip(miniatures, gains, strict=True):
                miniature.grad = gain * (3 * miniature.detach()).sin()
            return torch.ones((), device=self._device)

        _take_steps(trial, set_gradients)
        moved = zip(miniatures, weights, strict=True)
        return [(miniature.detach() - weight).nan_to_num() for miniature, weight in moved]


def _take_steps(optimizer: Any, closure: Callable[[], Tensor]) -> None:
    if inspect.ismethod(getattr(optimizer, "train", None)):  # a schedule-free optimizer steps only after this
        optimizer.train()
    for _ in range(_STEPS):
        closure()
        try:
            optimizer.step()
        except Exception:  # the signature does not tell whether a closure is needed
            optimizer.step(closure)


def _fresh_copy(optimizer: Optimizer, stand_ins: dict[int, Any]) -> Optimizer:
    """A copy without state or hooks. `stand_ins` is `deepcopy`'s memo: what replaces an object, by that object's id.

    `deepcopy` of the optimizer itself would keep only three of its attributes.
    """
    if id(optimizer) in stand_ins:
        known: Optimizer = stand_ins[id(optimizer)]
        return known
    duplicate = object.__new__(type(optimizer))
    stand_ins[id(optimizer)] = duplicate
    stand_ins.setdefault(id(optimizer.state), defaultdict(dict))
    for name, value in vars(optimizer).items():
        if name == "step":  # a scheduler's wrapper, which would step the original
            continue
        if is_hook_table(name):
            vars(duplicate)[name] = type(value)()
        elif isinstance(value, Optimizer):
            vars(duplicate)[name] = _fresh_copy(value, stand_ins)
        else:
            vars(duplicate)[name] = _copied_attribute(value, stand_ins)
    return duplicate


def _copied_attribute(value: Any, stand_ins: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, stand_ins)
    except Exception:
        if isinstance(value, nn.Module | Tensor | list | tuple | dict):  # a trial could change the real weights
            raise
        return value  # a lock, a file or a process group
