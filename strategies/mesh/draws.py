"""Random numbers for activations of which each rank holds a part."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lite.adapters.tensors import never_compiled, without_function_overrides
from lite.train.reproducible.draws import active_draws

from .generators import forked_generators, torch_states

_SEEDS = 1 << 31


def _next_seed() -> int:
    with without_function_overrides():  # the trial lists only the model's draws
        return int(torch.randint(_SEEDS, (), device="cpu"))


class OwnDraws:
    """The ranks' generators agree, so that whole activations get one mask. Their parts must each get another.

    The seed comes from the common generator, so a recomputation, which restores that, draws the same again.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._running: ExitStack | None = None
        #: Whether a trial has seen the model draw for split activations. Otherwise its steps are spared all this.
        self.is_needed = False
        #: The layers inside which `begin` and `end` are called.
        self.covered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: How many layers are in their forward that will call `end`, also after an exception.
        self.depth = 0

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @never_compiled
    def begin(self) -> None:
        if self._running is not None:
            return
        self._running = ExitStack()
        part = self._mesh.get_local_rank()
        draws = active_draws()
        if draws is not None:  # `reproducible=True`, which numbers the elements of the whole activation
            self._running.enter_context(draws.for_part(part))
            return
        self._running.enter_context(self._own_generators(part))

    @contextmanager
    def _own_generators(self, part: int) -> Iterator[None]:
        device = torch.device(self._mesh.device_type)
        with forked_generators(device):
            seed = _next_seed() + part
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)
            before = torch_states(device)
            yield
            drew = torch_states(device) != before
        if drew:  # otherwise the common generator stays where one process would have it
            _next_seed()

    @never_compiled
    def end(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            self.end()
