"""Trying, at its first call, whether a script's own layer of experts gives the same when it is spread."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from lite.adapters.nn import parameter_table
from lite.errors import MisconfigurationException

from ..adapter import bare_copy
from ..generators import forked_generators
from ..tensor.trial import trial_settings
from .axis import ExpertAxis
from .plan import CONTRACT, ExpertLayer, expert_count

_TOKENS = 64
_TOLERANCE = 1e-3


class ExpertTrial:
    """Runs a whole copy of the layer, and copies with each rank's experts, on made-up weights and tokens in float32.

    It does not communicate, and comes out alike on all ranks.

    Args:
        layer: It still has its whole weights.
        entry: Its part of the plan.
        axis: The expert axis.
        tried: The kinds of layers that have passed, which all trials of a model share.
    """

    def __init__(self, layer: nn.Module, entry: ExpertLayer, axis: ExpertAxis, tried: set[object]) -> None:
        self._layer = layer
        self._entry = entry
        self._axis = axis
        self._tried = tried
        self._count = expert_count(layer)
        self._shapes = {name: weight.shape for name, weight in layer.named_parameters()}

    def run_once(self, tokens: Tensor, indices: Tensor) -> None:
        """Of the call's arguments it takes only the widths."""
        kind = (type(self._layer), self._layer.training, *self._shapes.values())
        if kind in self._tried:
            return
        device = tokens.device
        with trial_settings(device, with_gradients=False), forked_generators(device):
            self._compare(tokens.shape[1], indices, device)
        self._tried.add(kind)

    def _compare(self, width: int, like: Tensor, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)

        def made_up(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

        stacks = {name: made_up(*shape) / shape[-1] ** 0.5 for name, shape in self._shapes.items()}
        tokens = made_up(_TOKENS, width)
        weights, indices = made_up(_TOKENS, self._count).softmax(1).topk(like.shape[1])
        indices = indices.to(like.dtype)
        whole = self._copy(stacks, ranks=1)
        in_own_mode = whole(tokens, indices, weights)
        expected = whole.eval()(tokens, indices, weights)
        needs_same_draws = self._axis.tensor is not None or self._axis.job.reproducible
        if needs_same_draws and not _are_close(in_own_mode, expected):
            self._refuse(
                "draws random numbers, for the tokens of other ranks. With `tensor` or `reproducible=True`, draw "
                "before or after this layer."
            )

        actual = torch.zeros_like(expected)
        ranks = self._axis.size
        per_rank = self._count // ranks
        for rank in range(ranks):
            part = self._copy({name: stack.chunk(ranks)[rank] for name, stack in stacks.items()}, ranks).eval()
            rows, slots = torch.where(indices // per_rank == rank)
            if len(rows):
                results = self._call_part(part, tokens[rows], indices[rows, slots, None] % per_rank)
                actual.index_add_(0, rows, torch.einsum("r...,r->r...", results, weights[rows, slots]))
        if not _are_close(actual, expected):
            self._refuse(
                "gives other results when each rank runs its own experts, as with a limit on an expert's tokens, a "
                f"weight that scales an expert's input, or a setting for each expert outside its parameters. {CONTRACT}"
            )

    def _call_part(self, part: nn.Module, tokens: Tensor, indices: Tensor) -> Tensor:
        try:
            results: Tensor = part(tokens, indices, torch.ones_like(indices, dtype=tokens.dtype))
        except (RuntimeError, IndexError, ValueError) as error:
            counts = [name for name, value in vars(part).items() if type(value) is int and value == self._count]
            self._refuse(
                f"fails with one rank's experts and one choice for each token: {error}\nTake the number of choices "
                "from `indices`. Give an attribute that counts the experts the style 'divide' in `expert_plan`"
                + (f", such as `{counts[0]}`." if counts else ".")
            )
        return results

    def _copy(self, stacks: dict[str, Tensor], ranks: int) -> nn.Module:
        duplicate = bare_copy(self._layer)
        for name, stack in stacks.items():
            path, _, key = name.rpartition(".")
            parameter_table(duplicate.get_submodule(path))[key] = nn.Parameter(stack, requires_grad=False)
        for name in self._entry.divided:
            vars(duplicate)[name] //= ranks
        return duplicate

    def _refuse(self, cause: str) -> NoReturn:
        rank = self._axis.job.cluster.global_rank
        raise MisconfigurationException(f"The experts cannot be spread: on rank {rank}, {self._entry.name} {cause}")


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())
