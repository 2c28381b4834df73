"""The forward of a layer of experts, of which this rank holds only some."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lite.adapters.nn import parameter_table
from lite.adapters.patches import temporarily
from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException
from lite.train.rescale import note_work_for_other_ranks

from ..tensor import Templates
from .axis import ExpertAxis
from .plan import CONTRACT, ExpertLayer, ExpertPlan, expert_count
from .trial import ExpertTrial


class SpreadExperts:
    """Gives the planned layers of one model their forward. They keep their whole weights for now.

    Args:
        plan: For the entire model, which may hold the weights of one pipeline stage only.
        axis: The expert axis.
    """

    def __init__(self, plan: ExpertPlan, axis: ExpertAxis) -> None:
        self.axis = axis
        self.layers = [layer for layer in plan if list(layer.parameters())]
        weights = [weight for layer in self.layers for weight in layer.parameters()]
        self.templates: Templates = {weight: axis.template(weight) for weight in weights}
        tried: set[object] = set()
        for layer in self.layers:
            trial = ExpertTrial(layer, plan[layer], axis, tried) if plan[layer].needs_trial else None
            layer.forward = _Dispatch(layer, plan[layer], axis, trial).forward


class _Dispatch:
    """Sends a copy of each token to the rank of each of its experts. There the layer's own forward gets it as top-1."""

    def __init__(self, layer: nn.Module, entry: ExpertLayer, axis: ExpertAxis, trial: ExpertTrial | None) -> None:
        self._layer = layer
        self._own_forward: Callable[..., Tensor] = layer.forward
        self._signature = signature(layer.forward)
        self._entry = entry
        self._axis = axis
        self._trial = trial
        self._expert_count = expert_count(layer)
        self._places = [(parameter_table(inner), key) for inner in layer.modules() for key in parameter_table(inner)]

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens, indices, weights = self._arguments(args, kwargs)
        if self._trial is not None:
            self._trial.run_once(tokens, indices)
        tensor = self._axis.tensor
        if tensor is None:
            return self._on_their_ranks(tokens, indices, weights)
        # These ranks have the same tokens, so each sends a part of them.
        parts = [tensor.own_part(whole, 0) for whole in (tokens, indices, weights)]
        return tensor.joined(self._on_their_ranks(*parts), 0, len(tokens))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        given = tuple(self._signature.bind(*args, **kwargs).arguments.values()) if kwargs else args
        shapes = [tuple(value.shape) if isinstance(value, Tensor) else () for value in given]
        are_matrices = list(map(len, shapes)) == [2, 2, 2]
        if not (are_matrices and shapes[1] == shapes[2] and shapes[0][0] == shapes[1][0]):
            rank = self._axis.job.cluster.global_rank
            raise MisconfigurationException(f"On rank {rank}, {self._entry.name} got the shapes {shapes}. {CONTRACT}")
        return given

    def _on_their_ranks(self, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        axis = self._axis
        name = self._entry.name
        top_k = indices.shape[1]
        choices = indices.flatten().long()
        by_expert = choices.argsort(stable=True)
        counts = choices.new_zeros(self._expert_count).scatter_add_(0, choices, torch.ones_like(choices))
        counts = counts.view(axis.size, -1)
        one_each = [1] * axis.size
        arriving = axis.send(counts, one_each, one_each, f"the counts of {name}")  # by sender, and then by expert
        sent, received = torch.stack([counts.sum(1), arriving.sum(1)]).tolist()  # the host reads values only here

        copies = tokens.index_select(0, by_expert // top_k)
        rows = axis.all_to_all(copies, sent, received, f"the tokens of {name}")
        own_experts = torch.arange(self._expert_count // axis.size, device=rows.device).repeat(axis.size)
        row_experts = own_experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
        results = self._run_own_experts(rows, row_experts.to(indices.dtype), weights.dtype)
        results = axis.all_to_all(results, received, sent, f"the results of {name}")
        note_work_for_other_ranks(copies, results)

        by_token = results.index_select(0, by_expert.argsort()).unflatten(0, (len(tokens), top_k))
        spread_weights = weights.view(*weights.shape, *[1] * (results.ndim - 1))
        return torch.sum(by_token * spread_weights, dim=1).to(results.dtype)

    def _run_own_experts(self, rows: Tensor, experts: Tensor, weight_dtype: torch.dtype) -> Tensor:
        is_idle = len(rows) == 0
        if is_idle:  # without a row the backward would not come here, and the other ranks would wait for this one
            rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
            experts = experts.new_zeros(1)
        with self._as_own_experts():
            results = self._own_forward(rows, experts[:, None], rows.new_ones(len(rows), 1, dtype=weight_dtype))
        return results[:0] if is_idle else results

    def _as_own_experts(self) -> AbstractContextManager[None]:
        """Inside, it is an ordinary layer with fewer experts."""
        attributes = vars(self._layer)
        counts = [(attributes, name, attributes[name] // self._axis.size) for name in self._entry.divided]
        spread = [(table, key) for table, key in self._places if isinstance(table[key], DTensor)]
        return temporarily([*counts, *((table, key, self._own_part(table[key])) for table, key in spread)])

    def _own_part(self, weight: Any) -> Tensor:
        """An expert's gradient is the sum of what all senders' tokens give, and a step takes the mean over ranks."""
        part: Tensor = weight.to_local()
        if part.requires_grad and torch.is_grad_enabled() and self._axis.senders > 1:
            part.register_hook(partial(torch.div, other=self._axis.senders))
        return part
