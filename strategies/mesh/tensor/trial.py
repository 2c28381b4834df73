"""The trial of a split: a whole and a split copy of a module run in float32 on its first input, and must agree.

Between a colwise and a rowwise layer the model's own code sees only some of the features, and nothing tells it so.
Code that takes them for all, as a normalization or the slicing of packed projections does, often runs without error.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Placement
from torch.overrides import TorchFunctionMode

from lite.adapters.random import not_intercepted
from lite.integrations.transformers_plans import without_flash_attention
from lite.nested import walk
from lite.tensors.operators import tensors_in

from ..axis_group import AxisGroup
from ..draws import OwnDraws
from ..generators import forked_generators, torch_states
from ..layout import plain_part, whole_of
from .copies import MadeUp, ModelCopy, widened

_CALL = "the trial of a model that is split along the tensor or the context axis"
#: Relative to a tensor's norm. Rounding in float32 stays far below it.
_TOLERANCE = 1e-3


class Difference(Exception):
    """The trial has failed, on all ranks. The caller words the refusal, since it knows what has made the split.

    Args:
        problem: What was found.
        weights: The names of the whole weights whose gradients differ, if nothing else does.
    """

    def __init__(self, problem: str, weights: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.weights = weights


class _Draw(NamedTuple):
    """An operation that has drawn random numbers."""

    shape: torch.Size
    #: Whether the rank drew from a generator of its own.
    is_own: bool


@dataclass
class Run:
    """What one forward of a copy has computed."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor] = field(default_factory=dict)
    #: For each layer that was called, the shapes of this rank's first input and first output.
    inputs_of: dict[str, torch.Size] = field(default_factory=dict)
    outputs_of: dict[str, torch.Size] = field(default_factory=dict)
    draws: list[_Draw] = field(default_factory=list)


class Trial:
    """It accepts or refuses. All ranks of the axis make it together, and use it inside `trial_settings`.

    Args:
        whole: A copy from before the module was split.
        split: A copy that is split as the module is.
        placements: How the split weights lie along the axis, by their names.
        axis: The axis along which it is split.
        call: The name of the method to try, and its arguments and keywords.
    """

    def __init__(
        self,
        whole: ModelCopy,
        split: ModelCopy,
        placements: Mapping[str, Placement],
        axis: AxisGroup,
        call: tuple[str, tuple[Any, ...], dict[str, Any]],
    ) -> None:
        self._whole = whole
        self._split = split
        self._placements = placements
        self._axis = axis
        self._method, self._args, kwargs = call
        made: MadeUp = {}
        for each, own_placements in ((whole, {}), (split, placements)):
            each.fill(made, own_placements, axis.mesh, axis.job.device)
            self._kwargs = without_flash_attention(each.model, kwargs)

    def compare_outputs(self) -> tuple[Run, Run]:
        """Return the split run and the whole one. An output may be this rank's part, as attention weights are."""
        expected = self._together("it cannot be tried, since in float32 a whole copy", partial(self._run, self._whole))
        found = self._together("when it is split, it", partial(self._run, self._split))
        own_parts = {}
        for path, whole in expected.outputs.items():
            dimension = split_dimension(found.outputs.get(path, whole).shape, whole.shape)
            if dimension is not None:
                whole = whole.narrow(dimension, *self._axis.bounds(whole.shape[dimension], self._axis.index))
            own_parts[path] = whole
        if self._differing(found.outputs, own_parts):
            raise Difference("when it is split, its output is another")
        return found, expected

    def compare_gradients(self, found: Run, expected: Run, outputs: Sequence[str]) -> None:
        """Those of the inputs and the weights, from a backward of these outputs."""
        whole = self._backward(self._whole, expected, outputs)
        split = self._together("when it is split, its backward", partial(self._backward, self._split, found, outputs))
        names = self._differing(split, whole)
        if any(name in found.inputs or name in self._placements for name in names):
            raise Difference(f"when it is split, the gradient of {names[0]} is another")
        if names:
            raise Difference(f"each rank has only a part of the gradient of {names[0]}", names)

    def compare_draws(self) -> None:
        """Random numbers for split activations must differ between the ranks, and those for whole ones must not."""
        draws = self._axis.draws
        was_needed, draws.is_needed = draws.is_needed, True
        try:
            expected = self._together("it", partial(self._run, self._whole, training=True)).draws
        except Difference:  # the input is for evaluation only, as one sample is for a batch norm
            return
        found = self._together("it", partial(self._run, self._split, training=True)).draws if expected else []
        draws.is_needed = was_needed or any(draw.is_own for draw in found)
        # A model that skips layers at random may take another way in each copy.
        pairs = list(zip(found, expected, strict=True)) if len(found) == len(expected) else []
        if self._on_any_rank(any(draw.is_own and draw.shape == whole.shape for draw, whole in pairs)):
            raise Difference(
                "it draws random numbers for whole activations between a colwise and a rowwise layer, where each rank "
                "draws its own. Move that draw before or after those layers"
            )
        if self._on_any_rank(any(not draw.is_own and draw.shape != whole.shape for draw, whole in pairs)):
            raise Difference(
                "all ranks would use the same random numbers for their different parts of an activation. On a part of "
                "the sequence, use an `nn.Dropout` layer in place of the function"
            )

    def _run(self, module: ModelCopy, training: bool = False) -> Run:
        """A forward on copies of the arguments, to which it may add, as to a cache."""
        with _FreshLeaves():
            args, kwargs = copy.deepcopy((self._args, self._kwargs))
        leaves = walk(dict(enumerate(args)) | kwargs)
        run = Run({f"its input {path}": leaf for path, leaf in leaves if _is_float(leaf) and leaf.requires_grad})

        def note_shapes(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            for shapes, values in ((run.inputs_of, inputs), (run.outputs_of, output)):
                for tensor in tensors_in(values):
                    shapes.setdefault(name, plain_part(tensor).shape)

        device = self._axis.job.device
        with ExitStack() as stack:
            for name, layer in module.layers.items():
                stack.enter_context(layer.register_forward_hook(partial(note_shapes, name)))
            stack.enter_context(forked_generators(device))
            with _DrawRecorder(run.draws, self._axis.draws, device) if training else nullcontext():
                output = getattr(module.model.train(training), self._method)(*args, **kwargs)
        run.outputs = {str(path): whole_of(leaf) for path, leaf in walk(output) if _is_float(leaf)}
        return run

    def _backward(self, module: ModelCopy, run: Run, paths: Sequence[str]) -> dict[str, Tensor]:
        outputs = [run.outputs[path] for path in paths if run.outputs[path].requires_grad]
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(output.shape, generator=generator, device="cpu").to(output) for output in outputs]
        sources = run.inputs | {name: weight for name, weight in module.model.named_parameters() if _is_float(weight)}
        gradients = torch.autograd.grad(outputs, list(sources.values()), directions, allow_unused=True)
        return {name: whole_of(each) for name, each in zip(sources, gradients, strict=True) if each is not None}

    def _differing(self, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
        """The tensors that differ by more than rounding on any rank. One that should be zero is rounding alone."""
        norms = {name: _norm(tensor) for name, tensor in expected.items()}
        floor = max(norms.values(), default=0.0) / 100
        names = []
        for name, tensor in expected.items():
            fits = name in found and found[name].shape == tensor.shape
            if not fits or _norm(found[name] - tensor) > _TOLERANCE * (norms[name] + floor):
                names.append(name)
        return sorted({name for theirs in self._axis.job.channel.meet(_CALL, names) for name in theirs})

    def _on_any_rank(self, condition: bool) -> bool:
        return any(self._axis.job.channel.meet(_CALL, condition))

    def _together(self, subject: str, action: Callable[[], Any]) -> Any:
        result = error = None
        try:
            result = action()
        except Exception as raised:  # the script's code, without its hooks and on made-up weights
            error = raised
        for problem in filter(None, self._axis.job.channel.meet(_CALL, error and repr(error))):
            raise Difference(f"{subject} raises {problem}") from error
        return result


@contextmanager
def trial_settings(device: torch.device, with_gradients: bool) -> Iterator[None]:
    """Full float32 whatever the job's precision, unseen by an activation checkpoint and by `reproducible=True`."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # torch refuses to tell if the script has used the backends' own setting
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(not_intercepted())
        yield


def split_dimension(part: torch.Size, whole: torch.Size) -> int | None:
    if len(part) != len(whole):
        return None
    return next((dimension for dimension in range(len(whole)) if part[dimension] != whole[dimension]), None)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().float().nan_to_num(0.0, 0.0, 0.0)))


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


class _FreshLeaves(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history. This gives one without, in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        # The second copy is no leaf, so that the forward may change it in place.
        return widened(tensor.detach().clone()).requires_grad_(tensor.requires_grad).clone()


class _DrawRecorder(TorchFunctionMode):
    """Lists the operations that move a generator."""

    def __init__(self, found: list[_Draw], draws: OwnDraws, device: torch.device) -> None:
        super().__init__()
        self._found = found
        self._draws = draws
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        before = torch_states(self._device)
        result = func(*args, **(kwargs or {}))
        drew = torch_states(self._device) != before
        if drew and func is not F.multi_head_attention_forward:  # `split_heads` takes care of that one
            self._found.append(_Draw(plain_part(next(tensors_in(result))).shape, self._draws.is_running))
        return result
