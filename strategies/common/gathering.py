"""What the engines that gather weights share: FSDP and DeepSpeed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle
from lite.runtime.job import Job

from .replicas import require_same

_CALL = "a forward of a sharded model (outside `whole_weights` it needs all ranks)"


class GatheringModel(ModelHandle):
    """A model that its engine hands out as a plain one for `whole_weights`, and takes back afterwards."""

    #: True inside `whole_weights`. The two methods below set it.
    is_whole = False

    def become_whole(self) -> None:
        raise NotImplementedError

    def become_sharded(self, together: bool) -> None:
        """`together` is False after an exception, when the other ranks may be anywhere."""
        raise NotImplementedError

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        if self.is_whole:
            yield
            return
        self.become_whole()
        try:
            yield
        except BaseException:
            if self.is_whole:  # unless it has ended `on_shards`
                self.become_sharded(together=False)
            raise
        if self.is_whole:
            self.become_sharded(together=True)

    @contextmanager
    def on_shards(self) -> Iterator[None]:
        """Leave `whole_weights` for a while, for work that all ranks do on the shards, such as a step."""
        if not self.is_whole:
            yield
            return
        with self.weight_sync.paused():
            self.become_sharded(together=True)
            yield
            self.become_whole()


class EngineHooks:
    """The hooks that an engine adds to some of a model's hook tables, from now until `note_additions`."""

    def __init__(self, tables: Iterable[dict[int, Any]]) -> None:
        self._tables = list(tables)
        #: The keys of the hooks that stay on.
        self.script_keys = self._keys()

    def _keys(self) -> set[int]:
        return {key for table in self._tables for key in table}

    def note_additions(self) -> None:
        self._added = self._keys() - self.script_keys

    def take_off(self) -> None:
        self._full_tables = [dict(table) for table in self._tables]  # the order of the hooks matters
        for table in self._tables:
            for key in table.keys() & self._added:
                del table[key]

    def put_on(self) -> None:
        for table, full in zip(self._tables, self._full_tables, strict=True):
            kept = {key: hook for key, hook in full.items() if key in self._added or key in table}
            merged = kept | table  # the script's new hooks come last
            table.clear()
            table.update(merged)


def refuse_renormalizing(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None:
            raise MisconfigurationException(
                f"{name or 'The model'} has `max_norm`, which rewrites weights in the forward, and a sharded model "
                "would lose that. Normalize the layer's output instead."
            )


class GatherOrder:
    """The engines pair gathers by their order, so ranks in different layers of one size would mix the weights.

    With gradients, the backward finds that out. Without, the ranks meet at a call's first gather and at its end.

    Args:
        layers: The layers that the engine gathers, with their names.
        job: The job.
        gathers: Whether a call of this layer, at this moment, will gather its weights.
    """

    def __init__(self, layers: Mapping[nn.Module, str], job: Job, gathers: Callable[[nn.Module], bool]) -> None:
        self._job = job
        self._gathers = gathers
        #: The layers that the running call has gathered. None between calls.
        self._gathered: list[str] | None = None
        if job.cluster.world_size > 1:
            for layer, name in layers.items():
                layer.register_forward_pre_hook(partial(self._before_layer, name or "the model"), prepend=True)

    def call(self, root: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module that the engine wraps, and check that all ranks went through the same layers."""
        is_nested = self._gathered is not None  # a method has called the wrapper
        if torch.compiler.is_compiling() or is_nested:
            return root(*args, **kwargs)
        gathered: list[str] = []
        self._gathered = gathered
        try:
            output = root(*args, **kwargs)
        finally:
            self._gathered = None
        if gathered:
            require_same(
                "the end of a forward of a sharded model",
                gathered,
                self._job.channel,
                "The ranks ran different layers of a sharded model, which mixes up their weights",
                "Take the same path through the model on every rank, or use `strategy='ddp'`.",
            )
        return output

    def _before_layer(self, name: str, layer: nn.Module, args: Any) -> None:
        if not torch.is_grad_enabled():
            self._note(name, layer)

    @never_compiled
    def _note(self, name: str, layer: nn.Module) -> None:
        if self._gathered is not None and self._gathers(layer):
            if not self._gathered:
                self._job.channel.meet(_CALL)
            self._gathered.append(name)
