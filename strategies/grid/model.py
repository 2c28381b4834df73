"""A model under DDP whose gradients must all come from `lite.backward`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lite.errors import MisconfigurationException

from ..ddp.model import DDPModel
from .tile_check import TileCheck


class GridModel(DDPModel):
    """Only `lite.backward` sums the tiles' shares and counts whole terms once, so any other gradient is refused."""

    #: Set by the strategy.
    tile_check: TileCheck
    _arrivals_after_backward = 0

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.tile_check.backwards_left:
            self.tile_check.start()
        return super().call(function, args, kwargs)

    def follow_changes(self, loss: Tensor) -> None:
        self._refuse_other_gradients()
        super().follow_changes(loss)

    def after_backward(self) -> None:
        super().after_backward()
        self._arrivals_after_backward = self.tracker.count

    def finish_sync(self) -> None:
        self._refuse_other_gradients()
        if self.tracker.were_assigned() and not self.accumulating:
            raise self._refusal("gradients that the script has assigned")
        super().finish_sync()

    def before_outside_step(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            if not all(isinstance(tensor, nn.Parameter) for tensor in group["params"]):
                raise MisconfigurationException(
                    f"This {type(optimizer).__name__} steps a plain tensor, which the grid takes for an input and so "
                    "does not sum over the tiles. Make it an `nn.Parameter`, or pass the optimizer to `setup`."
                )
        super().before_outside_step(optimizer)

    def private_state(self) -> dict[str, Any]:
        """A checked step is never compiled, so an exact resume must check the same steps."""
        return super().private_state() | {"backwards_to_check": self.tile_check.backwards_left}

    def load_private_state(self, state: dict[str, Any]) -> None:
        super().load_private_state(state)
        self.tile_check.stop()
        self.tile_check.backwards_left = state.get("backwards_to_check", self.tile_check.backwards_left)

    def _refuse_other_gradients(self) -> None:
        if self.tracker.count not in (0, self._arrivals_after_backward):  # a new DDP counts from 0 again
            raise self._refusal("the gradients of a plain `loss.backward()`")

    def _refusal(self, what: str) -> MisconfigurationException:
        return MisconfigurationException(
            f"On rank {self.job.mesh.rank}, the grid cannot sum {what} over the tiles. Call `lite.backward(loss)`."
        )
