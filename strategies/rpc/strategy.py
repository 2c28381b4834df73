"""`RPCStrategy`."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.optim import after_any_step
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, OptimizerHandle
from lite.strategy import Strategy

from ..common.placeholders import guarded_data_assignment
from .calls import call_on
from .optimizer import RemoteOptimizer
from .parts import PICKLING_ERRORS, RemotePart, build_part
from .service import Service
from .step import Step, forget_last_backward, refuse_clipping_of_parts, refuse_step_without_gradients


class RPCStrategy(Strategy):
    """Every rank runs the user's code, and one that returns serves the others until all are done.

    Args:
        start_method: As for `Strategy`.
        process_group_backend: For Lite's collectives. RPC has its own transport.
        timeout: Replaces the job's. It also limits each remote call.
    """

    needs_group = True
    in_step = False

    def validate(self) -> None:
        if not dist.rpc.is_available():
            raise MisconfigurationException("This build of torch has no RPC. Use another build, or another strategy.")
        if self.job.devices[0].type != "cpu":
            raise MisconfigurationException("The RPC strategy runs on CPUs only. Pass `accelerator='cpu'`.")
        if self.job.precision.scales_loss:
            raise MisconfigurationException(
                "The RPC strategy cannot scale the loss, as fp16 needs. Use `precision='bf16'`."
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        self.job.patches.hold(guarded_data_assignment)
        # `before_outside_step` would not do: a local module can train here without having been set up.
        with after_any_step(refuse_step_without_gradients), Service(self.job):
            try:
                yield
            finally:
                forget_last_backward()

    def remote(self, rank: int, cls: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> RemotePart:
        """Build a module on another rank, where it lives until the run ends, and return its stand-in.

        Args:
            rank: Where to build it. It may be this rank.
            cls: The module's class, or a function that returns one. It must be picklable, as must its arguments.
            *args: For `cls`.
            **kwargs: For `cls`.
        """
        size = self.job.cluster.world_size
        if isinstance(rank, bool) or not isinstance(rank, int) or not 0 <= rank < size:
            raise MisconfigurationException(f"`remote` takes a rank from 0 to {size - 1} first, but got {rank!r}.")
        if isinstance(cls, nn.Module) or not callable(cls):
            raise MisconfigurationException(
                f"`remote` takes a module's class and its arguments, as in `remote(1, nn.Linear, 4, 2)`, but got an "
                f"instance of {type(cls).__name__}."
            )
        try:
            recipe = pickle.dumps((cls, args, kwargs))
        except PICKLING_ERRORS as error:
            raise MisconfigurationException(
                f"`remote` pickles the class and its arguments, which failed: {error}. Define them at the top level of "
                "a module."
            ) from error
        key = call_on("remote", rank, build_part, recipe).wait()
        return RemotePart(rank, key)

    def optimizer(
        self, optimizer_cls: Callable[..., Optimizer], parts: Iterable[nn.Module | Tensor], /, **kwargs: Any
    ) -> RemoteOptimizer:
        """One optimizer for weights on any ranks. Each rank steps those that it holds.

        Args:
            optimizer_cls: Such as `torch.optim.Adam`.
            parts: Remote parts, local modules and local parameters. Parts inside a local module are found.
            **kwargs: For `optimizer_cls`.
        """
        return RemoteOptimizer(optimizer_cls, parts, kwargs)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds one forward, `backward` and `optimizer.step()`. Its gradients end with it."""
        Service.require("step")
        if Step.current() is not None:
            raise MisconfigurationException("`with lite.strategy.step():` cannot be nested. End the outer one first.")
        with dist_autograd.context() as context, Step(context).active():
            yield

    def backward(
        self, loss: Tensor, models: Sequence[ModelHandle], chosen: ModelHandle | None, *args: Any, **kwargs: Any
    ) -> None:
        step = Step.require("lite.backward")
        if args or kwargs:
            raise MisconfigurationException("Under the RPC strategy, `backward` takes the loss and nothing else.")
        step.backward(loss)

    def torch_clipping(
        self, function: Any, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        refuse_clipping_of_parts(tensors)
        return original(tensors, *args, **kwargs)

    def setup_model(self, module: nn.Module, move_to_device: bool) -> ModelHandle:
        return ModelWithParts(self.place(module, move_to_device), self.job)

    def whole_weights(self, module: nn.Module) -> AbstractContextManager[Any]:
        _refuse_remote_weights(module)
        return super().whole_weights(module)

    def setup_optimizer(self, optimizer: Optimizer) -> OptimizerHandle:
        raise MisconfigurationException(
            "Under the RPC strategy the gradients are not in `.grad`, so optimizers do not go through `setup`. Make "
            "one with `lite.strategy.optimizer(optimizer_cls, [parts or modules], ...)`, and use it as it is."
        )


class ModelWithParts(ModelHandle):
    """A local model, some of whose layers may be remote parts."""

    def whole_weights(self) -> AbstractContextManager[Any]:
        _refuse_remote_weights(self.module)
        return super().whole_weights()

    def private_state(self) -> dict[str, Any]:
        return {}  # gradients end with their step, so there are none to keep


def _refuse_remote_weights(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, RemotePart):
            which = f"the part {name!r}" if name else "this part"
            raise MisconfigurationException(
                f"`whole_weights` cannot bring the parameters of {which} here from rank {layer.rank}. Use its "
                "`state_dict` and `load_state_dict`, or run a function there with `apply`."
            )
