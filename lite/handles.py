"""One handle per model and one per optimizer. The wrappers and the core talk to these, never to an engine.

The classes here run plain PyTorch on one device. A strategy overrides what its engine does differently.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lite.adapters import optim
from lite.adapters.nn import WRAPPER_LEVELS
from lite.adapters.nn import uncompiled as uncompiled
from lite.adapters.tensors import is_profiling, multiply_all, sparse_values
from lite.pieces import Piece, whole
from lite.precision import call_with
from lite.runtime.job import Job
from lite.tensors.whole_weights import WeightSync


def plain_name(name: str) -> str:
    """A state key without the levels that torch.compile and activation checkpointing add."""
    return ".".join(level for level in name.split(".") if level not in WRAPPER_LEVELS)


class WindowPosition(Protocol):
    """What a handle may know about the `accumulate` window that the script is in."""

    @property
    def continues(self) -> bool:
        """Whether more batches follow before the step, so that gradients may stay local for now."""

    @property
    def is_filler(self) -> bool:
        """Whether the current batch only repeats a sample, since none was left for this rank."""

    @property
    def is_evaluating(self) -> bool:
        """Whether all ranks are in a `forward_backward` without gradients."""

    def expect_labels(self, labels: Any) -> None:
        """The script is about to give its model these `labels`."""

    def note_divisor(self, name: str) -> None:
        """The script gives its model, under this name, the number to divide the loss by."""


class _NoWindow:
    continues = False
    is_filler = False
    is_evaluating = False

    def expect_labels(self, labels: Any) -> None:
        pass

    def note_divisor(self, name: str) -> None:
        pass


class Entry(nn.Module):
    """The module that an engine wraps. Its forward runs any of the model's methods, so all get the engine's hooks."""

    def __init__(self, module: nn.Module, job: Job) -> None:
        super().__init__()
        self.module = module
        self.precision = job.precision

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call_with(self.precision, function, args, kwargs)


class ModelHandle:
    """A strategy's object for one model: its forward, its gradient reduction and its weights.

    Args:
        module: The script's own model, on its device.
        job: The run that the model belongs to.
    """

    #: Whether each rank holds only part of the weights.
    sharded = False
    #: Set when the job takes the handle on.
    window: WindowPosition = _NoWindow()

    def __init__(self, module: nn.Module, job: Job) -> None:
        self.module = module
        self.job = job
        #: Set inside `no_backward_sync`.
        self.sync_paused = False
        #: Whether a backward has run since an optimizer of this model last stepped or cleared its gradients.
        self.accumulating = False
        #: Applies the rule of `whole_weights`.
        self.weight_sync = WeightSync(module)

    # Forward and backward

    @property
    def syncs(self) -> bool:
        """Whether a backward at this moment should reduce gradients over the ranks."""
        return not (self.sync_paused or self.window.continues)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the module, or one of its bound methods."""
        return call_with(self.job.precision, function, args, kwargs)

    def sum_over_tokens(self, loss_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
        """The summed loss under `keep_logits=False`. Ranks that share a sequence may each compute a part of it.

        `hidden` is the output layer's input, and `labels` has the label that each of its tokens predicts, or -100.
        """
        return loss_of(hidden, labels)

    def before_backward(self, loss: Tensor) -> None:
        """Called on every model, whether or not the loss depends on it."""

    def after_backward(self) -> None:
        """Called on every model, whether or not the loss depends on it."""

    def finish_sync(self) -> None:
        """Reduce gradients that are still local. Called on all ranks before gradients are used."""

    def before_clipping(self, parameters: list[Tensor]) -> None:
        """One of torch's functions is about to clip these parameters' gradients. All-reduce those that are local."""

    def gradients(self) -> list[Tensor]:
        """The plain tensors that hold this rank's gradients, for scaling in place."""
        return gradients_of(self.module.parameters())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, wherever the engine keeps them."""
        self.module.zero_grad(set_to_none)

    # Weights outside the forward

    def whole_weights(self) -> AbstractContextManager[Any]:
        """Gather the parameters into ordinary tensors, and on leaving keep this rank's part of what they hold then.

        All ranks enter it. Unless an exception ends it, the core has given them all the same values by its end.
        """
        return nullcontext()

    def replicated_weights(self) -> dict[str, Tensor]:
        """The plain tensors that the replica check compares. Ranks that use the same key must hold the same values."""
        if self.sharded:
            return {}
        return {plain_name(name): parameter for name, parameter in self.module.named_parameters()}

    def parameter_ids(self) -> set[int]:
        """The ids of all tensors that stand, or once stood, for this model's parameters."""
        return {id(parameter) for parameter in self.module.parameters()}

    def before_outside_step(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step this model's weights without Lite. Make that right, or refuse it.

        It was never set up, or the script holds the original in place of the wrapper.
        """

    def standalone(self) -> nn.Module:
        """The module in a form that can be copied or pickled and then needs no process group."""
        return self.module

    # Saving and loading

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's `state_dict`, which may hold shards. It never communicates."""
        return self.module.state_dict(*args, **kwargs)

    def weights(self) -> dict[str, Any]:
        """The module's state with a `Piece` for each tensor that is spread out. It never communicates."""
        return self.module.state_dict()

    def pieces(self) -> dict[str, Piece]:
        """The parameters that are spread out, by their names in `named_parameters`. It never communicates."""
        if not self.sharded:
            return {}
        return {name: value for name, value in self.weights().items() if isinstance(value, Piece)}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Copy in full tensors or `Stored` ones, by the names of parameters and buffers. Some names may be absent.

        The model's own loading logic has run already, so this calls none of its hooks.
        """
        parameters = self.module.named_parameters(remove_duplicate=False)
        buffers = self.module.named_buffers(remove_duplicate=False)
        targets: dict[str, Tensor] = {plain_name(name): tensor for name, tensor in (*parameters, *buffers)}
        for name, value in weights.items():
            _copy_into(targets[plain_name(name)], value if isinstance(value, Tensor) else whole(value))

    def private_state(self) -> dict[str, Any]:
        """What only this rank knows and an exact resume needs."""
        if not self.accumulating or self.sharded:
            return {}
        gradients = {plain_name(name): parameter.grad for name, parameter in self.module.named_parameters()}
        return {"gradients": gradients}

    def load_private_state(self, state: dict[str, Any]) -> None:
        """Called after the weights have loaded: with {} unless strategy and process count are the saved ones."""
        self.accumulating = "gradients" in state
        if not self.accumulating:
            return
        for name, parameter in self.module.named_parameters():
            saved = state["gradients"].get(plain_name(name))
            parameter.grad = None if saved is None else saved.to(parameter, copy=True)


class OptimizerHandle:
    """A strategy's object for one optimizer: its step, its clipping and its state.

    Args:
        optimizer: The script's own optimizer.
        job: The run that it belongs to.
    """

    #: Whether each rank holds only part of the gradients.
    sharded = False
    #: Whether `finish_sync` or `step` talks to other ranks. The ranks then meet first, so that one which skips the
    #: step cannot take that exchange for its next backward's.
    exchanges_in_step = False
    #: Set when the job takes the handle on.
    window: WindowPosition = _NoWindow()

    def __init__(self, optimizer: Optimizer, job: Job) -> None:
        self.optimizer = optimizer
        self.job = job
        #: The models that have parameters in this optimizer.
        self.models: list[ModelHandle] = []

    # Parameters

    def attach(self, model: ModelHandle) -> None:
        """Called once for each model with parameters in this optimizer, whichever of the two was set up first."""
        self.models.append(model)
        if self.optimizer.state:  # Adagrad has state from the start; loading gives it the weights' device and dtype
            self.load_state(self.optimizer.state_dict())

    def after_linking(self) -> None:
        """Called on all ranks when its parameters, or the models that hold them, may have changed."""

    def parameters(self) -> list[Tensor]:
        """The parameters of all groups, in order."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def shapes(self) -> list[torch.Size]:
        """The parameters' full shapes."""
        return [parameter.shape for parameter in self.parameters()]

    def add_param_group(self, group: dict[str, Any]) -> None:
        """As torch's method of this name. `after_linking` follows."""
        self.optimizer.add_param_group(group)

    # The step

    def finish_sync(self) -> None:
        """Reduce gradients that are still local. Called on all ranks before gradients are used."""
        for model in self.models:
            model.finish_sync()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the weights. The closure's loss and gradients are the same on all ranks."""
        if closure is None:
            return optim.step(self.optimizer, kwargs)
        return self.optimizer.step(closure, **kwargs)

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a method that the optimizer's class adds to torch's, such as `eval`. It may change the weights."""
        return method(*args, **kwargs)

    def skip_step(self) -> None:
        """Called in place of `step` when fp16 gradients overflowed."""

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, wherever the engine keeps them."""
        optimizer = self.optimizer
        stock = type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer)
        if args or kwargs or not stock or is_profiling():
            optimizer.zero_grad(*args, **kwargs)
            return
        # The same without torch's profiler range, which shows in a small model's step.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    # Gradients

    def gradients(self) -> list[Tensor]:
        """This rank's gradients as plain tensors. If `sharded`, the ranks' lists hold every element `copies` times."""
        return gradients_of(self.parameters())

    @property
    def copies(self) -> int:
        """On how many ranks each element of a sharded gradient lies."""
        return 1

    def counted_gradients(self) -> list[Tensor]:
        """The gradients that this rank adds to the norm."""
        return self.gradients()

    def overflowed(self) -> bool:
        """Whether any rank has a gradient that is not finite."""
        largest = _norm(self.gradients(), math.inf, self.job.device).item()
        return any(self.job.loop_channel.meet("optimizer.step", not math.isfinite(largest)))

    def before_clipping(self, parameters: list[Tensor]) -> None:
        """One of torch's functions is about to clip these parameters' gradients. All-reduce those that are local."""

    def clip_value(self, limit: float) -> None:
        """Clamp the gradients as `clip_grad_value_` does."""
        for gradient in self.gradients():
            gradient.detach().clamp_(-limit, limit)

    def clip_norm(self, max_norm: float, norm_type: float) -> Tensor:
        """Scale the gradients as `clip_grad_norm_` does, and return their norm over all ranks."""
        norm = _norm(self.counted_gradients(), norm_type, self.job.device)
        if self.sharded:
            norm = self._norm_over_ranks(norm, norm_type)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        gradients = self.gradients()
        with torch.no_grad():
            for device in {gradient.device for gradient in gradients}:
                multiply_all([gradient for gradient in gradients if gradient.device == device], factor.to(device))
        return norm

    def _norm_over_ranks(self, own: Tensor, norm_type: float) -> Tensor:
        # A rank may hold no gradients, or those of another dtype, so all send float64.
        norms = self.job.collectives().all_gather(own.double())
        total: Tensor = torch.linalg.vector_norm(norms, norm_type) / self.copies ** (1 / norm_type)
        return total.to(torch.promote_types(self.parameters()[0].dtype.to_real(), torch.float32))

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """This rank's `state_dict`, which may hold shards. It never communicates."""
        return self.optimizer.state_dict()

    def state(self) -> dict[str, Any]:
        """A plain optimizer's `state_dict`, of the same structure on all ranks, with `Piece`s where it is spread."""
        return self.optimizer.state_dict()

    def check_state(self, state: dict[str, Any]) -> None:
        """Refuse a state that the engine cannot hold. Called before anything is loaded."""

    def load_state(self, state: dict[str, Any]) -> None:
        """Load a plain optimizer's `state_dict` of full or `Stored` tensors. Keep no reference to them."""
        self.optimizer.load_state_dict(whole(state))

    def private_state(self) -> dict[str, Any]:
        """What only this rank knows and an exact resume needs."""
        return {}

    def load_private_state(self, state: dict[str, Any]) -> None:
        """Called after `load_state`: with {} unless strategy and process count are the saved ones."""


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients that exist, as dense tensors that can be scaled in place."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # or an index that occurs twice would spoil the norm
            gradients.append(sparse_values(parameter.grad))
        else:
            gradients.append(parameter.grad)
    return gradients


def _copy_into(target: Any, value: Tensor) -> None:
    if is_lazy(target):
        target.materialize(value.shape)
    with torch.no_grad():
        target.copy_(value)


def _norm(gradients: list[Tensor], norm_type: float, device: torch.device) -> Tensor:
    filled = [gradient for gradient in gradients if gradient.numel()]
    return torch.nn.utils.get_total_norm(filled, norm_type).to(device)
