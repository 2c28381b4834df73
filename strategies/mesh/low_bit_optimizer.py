"""torchao's low-bit optimizers on shards."""

from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lite.integrations.torchao import dequantized, inner_tensors, is_quantized, quantize_state
from lite.nested import map_leaves
from lite.runtime.job import Job
from lite.train.registry import Registry

from .adapter import spread_like
from .layout import as_piece, own_box, plain_part
from .model import FSDPModel
from .optimizer import FSDPOptimizer


class LowBitOptimizer(FSDPOptimizer):
    """Each rank quantizes the moments of its own rows, in blocks that fit no other mesh.

    So a checkpoint holds the moments as floats, which open anywhere, and each rank's codes for an exact resume.
    """

    def __init__(self, optimizer: Optimizer, job: Job, job_models: Registry[FSDPModel]) -> None:
        super().__init__(optimizer, job, job_models)
        self._is_elementwise = True  # it is written for bare DTensors

    def state(self) -> dict[str, Any]:
        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, DTensor):
                return leaf
            return as_piece(spread_like(leaf, dequantized(plain_part(leaf)).to(leaf.dtype)))

        state: dict[str, Any] = map_leaves(describe, self.optimizer.state_dict())
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(map_leaves(dequantized, state))
        with self._bare_tensors():
            quantize_state(self.optimizer)

    def private_state(self) -> dict[str, Any]:
        return {key: inner_tensors(moment) for key, moment in self._quantized_moments()}

    def load_private_state(self, state: dict[str, Any]) -> None:
        """Quantizing the floats again gives slightly other codes."""
        for key, moment in self._quantized_moments():
            for name, saved in state.get(key, {}).items():
                inner_tensors(moment)[name].copy_(saved)

    def _quantized_moments(self) -> Iterator[tuple[str, Any]]:
        """This rank's parts. The key names the rows, so it fits only where they are spread in the same way."""
        for position, parameter in enumerate(self.parameters()):
            for name, value in self.optimizer.state.get(parameter, {}).items():
                if is_quantized(plain_part(value)):
                    box = own_box(value)
                    yield f"{name} of parameter {position} from {box.offsets} to {box.ends}", plain_part(value)
