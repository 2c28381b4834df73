"""In which dtype, and with which loss scale?"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.tensors import multiply_all
from lite.errors import choice_name, invalid_choice
from lite.nested import cast_floats

_DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
_SHORT_NAMES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_NAMES = (*_SHORT_NAMES.values(), "16-true", "bf16-true")


class PrecisionPlugin:
    """Full precision, which casts nothing. Subclass it, override the hooks you need, and pass it in `plugins=`."""

    precision = "32-true"
    #: The dtype of the weights, where the plugin changes it.
    weight_dtype: torch.dtype | None = None
    #: Whether Lite scales the loss, and skips steps whose gradients overflowed.
    scales_loss = False

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Called once in `setup`. Returns `module` with its weights in the plugin's dtype."""
        return module

    def init_context(self) -> AbstractContextManager[Any]:
        """Surrounds `init_module` and `init_tensor`."""
        return nullcontext()

    def forward_context(self) -> AbstractContextManager[Any]:
        """Surrounds the model's methods and `autocast`."""
        return nullcontext()

    def convert_input(self, data: Any) -> Any:
        """Maps `data`, the tuple or dict of a method's arguments, on the way in."""
        return data

    def convert_output(self, data: Any) -> Any:
        """Maps `data`, a method's result, on the way out."""
        return data


class _Casting(PrecisionPlugin):
    """Users' pickles of wrapped models refer to its two subclasses, so they keep their names and place."""

    def __init__(self, precision: str, device_type: str) -> None:
        self.precision = precision
        self.device_type = device_type
        self.dtype = _DTYPES[precision.partition("-")[0]]

    def convert_output(self, data: Any) -> Any:
        return cast_floats(data, _default_dtype(), keep=torch.float64)


class _Mixed(_Casting):
    """Autocast picks each operation's dtype. Inputs stay as they are, and weights train in float32."""

    def __init__(self, precision: str, device_type: str) -> None:
        super().__init__(precision, device_type)
        self.scales_loss = self.dtype == torch.float16

    def convert_module(self, module: nn.Module) -> nn.Module:
        """An update is often smaller than half precision's last bit, so the weight would never move."""
        layers = [layer for layer in module.modules() if any(map(_trains_in_half, layer.parameters(recurse=False)))]
        for layer in layers:
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                # A norm's kernel wants its scale, bias and running statistics in one dtype.
                if is_half(tensor) and (tensor.requires_grad or tensor.ndim <= 1):
                    _convert(tensor, torch.float32)
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device_type, self.dtype)


class _True(_Casting):
    """Weights and operations share one dtype."""

    def __init__(self, precision: str, device_type: str) -> None:
        super().__init__(precision, device_type)
        self.weight_dtype = self.dtype

    def convert_input(self, data: Any) -> Any:
        return cast_floats(data, self.dtype)

    def convert_module(self, module: nn.Module) -> nn.Module:
        # Unlike `to`, these leave complex weights alone.
        conversions = {torch.float64: module.double, torch.float16: module.half, torch.bfloat16: module.bfloat16}
        return conversions[self.dtype]()

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def init_context(self) -> AbstractContextManager[Any]:
        return self.forward_context()


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _trains_in_half(parameter: Tensor) -> bool:
    return parameter.requires_grad and is_half(parameter)


def _convert(tensor: Tensor, dtype: torch.dtype) -> None:
    """In place, since optimizers and tied layers hold the tensor itself."""
    gradient = tensor.grad
    tensor.data = tensor.to(dtype)
    if gradient is not None:
        tensor.grad = gradient.to(dtype)


def _default_dtype() -> torch.dtype:
    # torch.compile cannot trace `get_default_dtype` in every supported torch version.
    return torch.empty(0).dtype if torch.compiler.is_compiling() else torch.get_default_dtype()


def precision_name(precision: object) -> str:
    name = "32" if precision is None else choice_name(precision)
    name = _SHORT_NAMES.get(name, name)
    if name not in _NAMES:
        like = name.removeprefix("torch.").removeprefix("fp").removeprefix("float")  # "fp16" is not "bf16"
        raise invalid_choice("precision", precision, [*_SHORT_NAMES, *_NAMES], like)
    return name


def choose_precision(precision: object, device_type: str) -> PrecisionPlugin:
    name = precision_name(precision)
    if name == "32-true":
        return PrecisionPlugin()
    plugin_class = _Mixed if name.endswith("mixed") else _True
    return plugin_class(name, device_type)


def input_dtype(plugin: PrecisionPlugin) -> torch.dtype | None:
    """The dtype that one of Lite's own plugins casts a model's inputs to."""
    return plugin.dtype if isinstance(plugin, _True) else None


def compute_dtype(plugin: PrecisionPlugin) -> torch.dtype:
    """The dtype of matrix products, as far as Lite knows it."""
    return plugin.dtype if isinstance(plugin, _Casting) else torch.float32


def is_mixed(plugin: PrecisionPlugin) -> bool:
    return isinstance(plugin, _Mixed)


def call_with(plugin: PrecisionPlugin, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call one of the model's methods under the plugin's hooks."""
    if type(plugin) is PrecisionPlugin:
        return function(*args, **kwargs)
    args = plugin.convert_input(args)
    if kwargs:
        kwargs = plugin.convert_input(kwargs)
    with plugin.forward_context():
        output = function(*args, **kwargs)
    return plugin.convert_output(output)


class _Verdict(Enum):
    """What the steps have found since the last backward. Several optimizers move the scale only once."""

    PENDING = auto()
    CLEAN = auto()
    OVERFLOWED = auto()


class LossScale:
    """Dynamic loss scaling with GradScaler's constants, for any number of optimizers.

    GradScaler needs to be told when the last optimizer of an iteration has stepped. Here all gradients are unscaled
    together when the first one is needed, and scaled again if they are still there at the next backward.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.scale = 65536.0
        self.clean_steps = 0
        self._carried: float | None = None  # the factor that the gradients carry now
        self._verdict = _Verdict.CLEAN

    @property
    def applied(self) -> bool:
        """Whether the gradients carry a factor at this moment."""
        return self._carried is not None

    @property
    def judged(self) -> bool:
        """Whether a step has unscaled the present gradients and looked for an overflow."""
        return self._carried is None and self._verdict is not _Verdict.PENDING

    def begin_backward(self, gradients: Callable[[], list[Tensor]]) -> float:
        """Return the factor for the loss."""
        if self._carried is None:
            _multiply(gradients(), self.scale)
            self._carried = self.scale
            self._verdict = _Verdict.PENDING
        return self._carried

    def unscale(self, gradients: Callable[[], list[Tensor]]) -> None:
        if self._carried is not None:
            _multiply(gradients(), 1 / self._carried)
            self._carried = None

    def record(self, overflowed: bool) -> None:
        """Called by each optimizer's step."""
        if overflowed and self._verdict is not _Verdict.OVERFLOWED:
            self._verdict = _Verdict.OVERFLOWED
            self.scale /= 2
            self.clean_steps = 0
        elif self._verdict is _Verdict.PENDING:
            self._verdict = _Verdict.CLEAN
            self.clean_steps += 1
            if self.clean_steps == self.GROWTH_INTERVAL:
                self.scale = min(self.scale * 2, 2.0**100)
                self.clean_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self.clean_steps, "carried": self._carried}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = state["scale"]
        self.clean_steps = state["clean_steps"]
        self._carried = state["carried"]
        self._verdict = _Verdict.CLEAN if self._carried is None else _Verdict.PENDING


def _multiply(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        with torch.no_grad():
            multiply_all(tensors, factor)
