"""torch's random operators, with numbers that follow the sample rather than the rank.

Each draw takes one number, its salt, from torch's global generator, whatever its size. That generator is seeded alike
on all ranks for each batch, so they agree on the salts. And whatever saves and restores it, as activation
checkpointing and `fork_rng` do, gets the same draws again.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lite.adapters import random as operators
from lite.adapters.patches import patched, temporarily
from lite.adapters.tensors import in_backward
from lite.data.listeners import BatchIdentity
from lite.runtime.job import Job
from lite.train.reproducible import counter
from lite.train.reproducible.layouts import Layout, Layouts

_SALT_LIMIT = 1 << 62


class Drawer(Enum):
    """Whose code is running on a thread."""

    SCRIPT = auto()
    LITE = auto()  # a loader's work, or the operators inside a draw that is being handled
    OPTIMIZER = auto()
    SHARDED_OPTIMIZER = auto()


class _ThreadState(threading.local):
    drawer = Drawer.SCRIPT
    #: The tensor that the running `dropout` or `randn_like` takes its shape from.
    template: Tensor | None = None


class Draws:
    """Handles the operators that `lite.adapters.random` intercepts.

    Args:
        job: For notes.
        batches: Gives the batches that the script is working on, the latest first.
        is_weight: Whether a tensor is a parameter or its gradient.
    """

    def __init__(
        self, job: Job, batches: Callable[[], list[BatchIdentity]], is_weight: Callable[[Tensor], bool]
    ) -> None:
        self._job = job
        self._batches = batches
        self._is_weight = is_weight
        self.layouts = Layouts()
        #: Between two tensor-parallel layers, which part of the heads or features this rank holds.
        self.split: int | None = None
        #: In a block that has a part of the sequence, the position of its first token.
        self._first_token = 0
        self._thread = _ThreadState()
        self._owner = (os.getpid(), threading.get_ident())
        self._noted_lines: set[str] = set()

    @contextmanager
    def made_by(self, drawer: Drawer) -> Iterator[None]:
        before = self._thread.drawer
        self._thread.drawer = drawer
        try:
            yield
        finally:
            self._thread.drawer = before

    def for_part(self, part: int) -> AbstractContextManager[None]:
        """Inside, the activations are this part of the heads or features."""
        return temporarily([(vars(self), "split", part)])

    def from_token(self, position: int) -> AbstractContextManager[None]:
        """Inside, the activations are those of the tokens from this position on."""
        return temporarily([(vars(self), "_first_token", position)])

    def take_over(self) -> None:
        """From now until the job ends, torch's random operators come here."""
        self._owner = (os.getpid(), threading.get_ident())
        if _kernels.serve(self, on_cuda=self._job.device.type == "cuda"):
            self._job.cleanup.callback(_kernels.remove)

    def handle(self, name: str, original: operators.Original, arguments: dict[str, Any]) -> Any:
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        if not self._concerns_the_script(tensors[0]):
            return original(**arguments)
        if name in operators.SHAPED_LIKE or name in operators.DROPOUT:
            with temporarily([(vars(self._thread), "template", tensors[0])]):
                return original(**arguments)
        if name == operators.ATTENTION:  # the fused kernels draw for themselves
            with sdpa_kernel(SDPBackend.MATH) if arguments["dropout_p"] else nullcontext():
                return original(**arguments)
        with self.made_by(Drawer.LITE):
            if name == operators.FUSED_DROPOUT:
                return self._fused_dropout(original, arguments)
            return self._draw(name, original, arguments, tensors[0])

    def _concerns_the_script(self, tensor: Tensor) -> bool:
        process, thread = self._owner
        # Loader workers inherit the kernels. On a GPU, autograd has threads of its own.
        if os.getpid() != process or (threading.get_ident() != thread and not in_backward()):
            return False
        if self._thread.drawer is Drawer.SHARDED_OPTIMIZER:
            self._note("is made for a sharded optimizer's own part, so it depends on the process count")
        ordinary = type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
        return self._thread.drawer is Drawer.SCRIPT and ordinary and tensor.numel() > 0

    def _draw(self, name: str, original: operators.Original, arguments: dict[str, Any], tensor: Tensor) -> Any:
        batches = self._batches()
        if not batches:
            if self._thread.template is not None and self._thread.template.grad_fn is not None:
                self._note("is made outside a loop over a loader from `setup_dataloaders`, for unknown samples")
            return original(**arguments)
        batch = _batch_for(tensor, batches)
        samples = len(batch.sample_keys)
        layout, doubt = self._layout(name, tensor, samples)
        if arguments.get("generator") is not None:
            if layout is not Layout.COMMON:
                self._note("uses a generator of its own, so its numbers do not follow the samples")
            return original(**arguments)
        self._note(doubt)
        salt = int(torch.empty((), dtype=torch.int64, device="cpu").random_(_SALT_LIMIT))
        if layout is Layout.COMMON:
            return original(**arguments | {"generator": _generator(salt, tensor.device)})
        view = layout.samples_first(tensor, samples)
        stream = counter.Stream(counter.key_words(batch.sample_keys, tensor.device), salt, self._offsets(view))
        values = _hashed(name, arguments, stream, layout, view)
        if values is None:
            return _sample_by_sample(name, original, arguments, layout, [key ^ salt for key in batch.sample_keys])
        view.copy_(values)
        return tensor

    def _layout(self, name: str, tensor: Tensor, samples: int) -> tuple[Layout, str]:
        if name == operators.PERMUTATION:
            pairs_samples = len(tensor) == samples
            return Layout.COMMON, "permutes this rank's batch, which depends on the count" if pairs_samples else ""
        template = self._thread.template
        if template is not None and template.grad_fn is None and self._is_weight(template):
            return Layout.COMMON, ""
        of_activations = template is not None or name in ("bernoulli_.float", "multinomial")
        shape = tensor.shape[:-1] if name in operators.OVER_LAST_DIMENSION else tensor.shape
        return self.layouts.choose((name, torch.is_grad_enabled()), shape, samples, of_activations)

    def _offsets(self, view: Tensor) -> list[int]:
        offsets = [0] * (view.ndim - 1)
        if self.split is not None and offsets:
            dimension = 1 if view.ndim == 4 else view.ndim - 1  # attention weights are split by head
            offsets[dimension - 1] = self.split * view.shape[dimension]
        if self._first_token and len(offsets) > 1:  # tokens come before the features, or before the keys
            offsets[-2] += self._first_token
        return offsets

    def _fused_dropout(self, original: operators.Original, arguments: dict[str, Any]) -> Any:
        inputs, keep = arguments["input"], 1 - arguments["p"]
        if arguments["train"] is False or keep == 0:
            return original(**arguments)
        mask = torch.empty_like(inputs, dtype=torch.bool)
        with self.made_by(Drawer.SCRIPT):
            mask.bernoulli_(keep)
        return (inputs * mask).div_(keep), mask

    def _note(self, problem: str) -> None:
        if not problem or self._job.cluster.world_size == 1:
            return
        line = _script_line()
        if line not in self._noted_lines:
            self._noted_lines.add(line)
            self._job.say_once(f"despite `reproducible=True`, the random draw at {line} {problem}.")


def _script_line() -> str:
    """The file and line that a note names: the script's or its library's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "lite.")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _marking_attention(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def attention(*args: Any, **kwargs: Any) -> Any:
        draws = None if torch.compiler.is_compiling() else _kernels.served
        if draws is None:
            return original(*args, **kwargs)
        with temporarily([(vars(draws.layouts), "in_attention", True)]):
            return original(*args, **kwargs)

    return attention


class _Kernels:
    """torch's operators are the whole process's, so its jobs share one set of kernels, which serves the latest."""

    def __init__(self) -> None:
        self._registration = ExitStack()
        self._draws: weakref.ref[Draws] | None = None

    def serve(self, draws: Draws, on_cuda: bool) -> bool:
        """Return whether `draws` was not being served before."""
        if self.served is draws:
            return False
        self.remove()
        self._draws = weakref.ref(draws)
        self._registration.enter_context(operators.intercepted(self._handle, on_cuda))
        self._registration.enter_context(patched(nn.functional, "multi_head_attention_forward", _marking_attention))
        return True

    @property
    def served(self) -> Draws | None:
        return None if self._draws is None else self._draws()

    def remove(self) -> None:
        self._registration.close()
        self._draws = None

    def _handle(self, name: str, original: operators.Original, arguments: dict[str, Any]) -> Any:
        draws = self.served
        return original(**arguments) if draws is None else draws.handle(name, original, arguments)


_kernels = _Kernels()


def active_draws() -> Draws | None:
    """What handles torch's random operators at the moment. None without `reproducible=True`."""
    return _kernels.served


def _batch_for(tensor: Tensor, batches: list[BatchIdentity]) -> BatchIdentity:
    """With two loaders side by side, the one whose size the draw has."""
    return next((batch for batch in batches if len(batch.sample_keys) in tensor.shape[:2]), batches[0])


def _generator(seed: int, device: torch.device) -> torch.Generator:
    # The CPU's generator reads only the low 32 bits.
    return torch.Generator(device).manual_seed(seed ^ (seed >> 32))


def _hashed(
    name: str, arguments: dict[str, Any], stream: counter.Stream, layout: Layout, view: Tensor
) -> Tensor | None:
    """The values of the common draws, in a few operations for the whole batch. None for any other draw."""
    if view.is_complex():
        return None
    if name == "bernoulli_.float" and 0 <= arguments["p"] <= 1:
        return counter.below(stream, view.shape, arguments["p"])
    if name == "bernoulli_.Tensor":
        probabilities = layout.samples_first(arguments["p"].expand_as(arguments["self"]), len(view))
        return counter.uniform(stream, view.shape, torch.float32) < probabilities.to(view.device)
    if name == "uniform_" and view.is_floating_point():
        span = arguments["to"] - arguments["from"]
        return counter.uniform(stream, view.shape, view.dtype).mul_(span).add_(arguments["from"])
    if name == "normal_" and view.is_floating_point() and arguments["std"] >= 0:
        return counter.normal(stream, view.shape, view.dtype).mul_(arguments["std"]).add_(arguments["mean"])
    if name in ("random_.from", "random_.to") and arguments["to"] is not None:
        lowest: int = arguments.get("from", 0)
        choices: int = arguments["to"] - lowest
        if 0 < choices < 1 << 40:  # far below the hash's range, so that no value is favoured
            return counter.integers(stream, view.shape) % choices + lowest
    return None


def _sample_by_sample(
    name: str, original: operators.Original, arguments: dict[str, Any], layout: Layout, seeds: list[int]
) -> Any:
    """Run torch's own kernel on each sample's slice, with a generator of that sample's."""
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    first = next(iter(tensors.values()))
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors.values()))
    dimension = 1 if layout is Layout.SECOND else 0
    slices = {key: tensor.expand(shape).chunk(len(seeds), dimension) for key, tensor in tensors.items()}
    in_place = name.partition(".")[0].endswith("_")
    results = []
    for index, seed in enumerate(seeds):
        own = {key: chunks[index].contiguous() for key, chunks in slices.items()}
        results.append(original(**arguments | own | {"generator": _generator(seed, first.device)}))
        for key in own.keys() & ({"self"} if in_place else {"noise"}):  # `rrelu` keeps its slopes in `noise`
            slices[key][index].copy_(own[key])
    return first if in_place else torch.cat(results, dimension)
