"""The balancing loss of transformers' mixtures of experts, over the tokens of all data-parallel ranks.

It is the product of two means over tokens, so the mean of the ranks' own losses is another number than one process's.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters import PrivateNames
from lite.adapters.patches import patched
from lite.adapters.tensors import never_compiled
from lite.collectives.autograd import Joined
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, WindowPosition
from lite.runtime.job import Job

PRIVATE_NAMES: PrivateNames = ("transformers.utils.output_capturing._active_collector",)

#: Each family's file has a function of this name. Switch Transformers' takes other arguments, and is a mean of samples.
_FUNCTION = "load_balancing_loss_func"
_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]
PER_ROUND = (
    "in a window of several batches, the router's balancing loss is taken over one batch of each rank at a time, and "
    "these losses are averaged. So it depends on the batch size times `data_parallel_size`."
)
PER_RANK = (
    "under `torch.no_grad()`, the router's balancing loss in `.loss` is that of one rank's batch. To get that of all "
    "ranks' batches, as in training, evaluate with `forward_backward`."
)


def recorded_router_logits() -> list[Tensor]:
    """The list to which the running forward's routers add their logits. Empty without `output_router_logits`."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    recorded = None if capturing is None else capturing._active_collector.get()
    logits: list[Tensor] = (recorded or {}).get("router_logits", [])
    return logits


class BalancingLoss:
    """Takes the place of a model's own function in the calls that all ranks make together.

    Those are the calls with gradients, and those in `forward_backward`. Any other keeps the loss of its own batch,
    since a rank may evaluate by itself or skip a filler.

    Args:
        files: The Python modules that define the model's classes and such a function.
        job: The job.
        window: Where the script stands in its data.
    """

    def __init__(self, files: set[ModuleType], job: Job, window: WindowPosition) -> None:
        # The same function in every call, or a compiled model would be compiled anew.
        self._replacements = {file: self._replacement(getattr(file, _FUNCTION)) for file in files}
        self._job = job
        self._window = window
        self._has_divisor = False
        self._group = job.mesh.group(*job.mesh.data_axes)

    @classmethod
    def of(cls, model: nn.Module, job: Job, window: WindowPosition) -> "BalancingLoss | None":
        """None if the model has no such loss, or if this rank has all tokens."""
        names = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
        files = {sys.modules[name] for name in names if name.startswith("transformers.")}
        files = {file for file in files if _argument_names(file)[:1] == _ARGUMENTS[:1]}
        return cls(files, job, window) if files and job.mesh.data_count > 1 else None

    def call(self, model: ModelHandle, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """As `model.call`."""
        self._has_divisor = kwargs.get("num_items_in_batch") is not None
        with ExitStack() as patches:
            for file in self._replacements:
                patches.enter_context(patched(file, _FUNCTION, partial(self._replacement_in, file)))
            return model.call(function, args, kwargs)

    def _replacement_in(self, file: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
        return self._replacements[file]

    def _replacement(self, original: Callable[..., Any]) -> Callable[..., Any]:
        is_known = list(inspect.signature(original).parameters) == _ARGUMENTS

        @never_compiled
        def replacement(gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(gate_logits, tuple):
                return original(gate_logits, *args, **kwargs)
            if not (torch.is_grad_enabled() or self._window.is_evaluating):
                self._job.say_once(PER_RANK)
                return original(gate_logits, *args, **kwargs)
            if not is_known:
                raise MisconfigurationException(
                    f"Lite cannot take the balancing loss of {original.__module__} over all ranks, and that of rank "
                    f"{self._job.mesh.rank}'s batch would give other gradients than one process. Pass "
                    "`output_router_logits=False`, or use a mesh without `replicate` and `shard`."
                )
            if self._has_divisor:
                raise MisconfigurationException(
                    f"On rank {self._job.mesh.rank} the model was given `num_items_in_batch`, by which it does not "
                    "divide its balancing loss, so that would count once for each rank. Leave the argument out: Lite "
                    "weights the loss by its labels."
                )
            return self._over_all_ranks(gate_logits, *args, **kwargs)

        return replacement

    def _over_all_ranks(
        self, gate_logits: tuple[Tensor, ...], num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None
    ) -> Tensor:
        """Every rank gets the whole loss. The backward adds up their shares of it, whatever those are."""
        mesh = self._job.mesh
        if self._window.continues and mesh.rank == mesh.counted_ranks[0]:  # in a pipeline rank 0 never gets here
            self._job.notes.say_once(PER_ROUND)
        own = torch.stack([_sums(logits, top_k, attention_mask) for logits in gate_logits]).sum(0)
        if self._window.is_filler:
            own = own * 0
        (total,) = self._job.collectives(self._group).all_reduce({"the balancing loss": own.detach()}, "sum").values()
        choices, probabilities = Joined.apply(own, total, self._group, 0, 0)  # type: ignore[no-untyped-call]
        tokens = (choices.detach().sum() / top_k).clamp(min=1)
        loss: Tensor = num_experts * torch.sum(choices.detach() / tokens * probabilities / tokens)
        return loss


def _sums(logits: Tensor, top_k: int, attention_mask: Tensor | None) -> Tensor:
    """For each expert of one layer: how many real tokens have chosen it, and the sum of their probabilities for it."""
    probabilities = logits.softmax(-1).flatten(0, -2)
    chosen = probabilities.topk(top_k).indices
    probabilities = probabilities.float()
    choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
    is_real = 1 if attention_mask is None else attention_mask.reshape(-1, 1).to(probabilities)
    return torch.stack([(choices * is_real).sum(0), (probabilities * is_real).sum(0)])


def _argument_names(file: ModuleType) -> list[str]:
    function = vars(file).get(_FUNCTION)
    return [] if function is None else list(inspect.signature(function).parameters)
