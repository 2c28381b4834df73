"""From live objects to a checkpoint's content."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lite.adapters.nn import layer_versions, set_layer_versions
from lite.checkpoint.checks import state_checksum
from lite.checkpoint.format import KEY
from lite.checkpoint.generators import GENERATOR_TYPES, generator_as_data
from lite.collectives.channel import Channel
from lite.errors import MisconfigurationException, MisconfigurationTypeError, MisconfigurationValueError
from lite.fabric.data import AttributeDict
from lite.handles import ModelHandle, OptimizerHandle, plain_name, uncompiled
from lite.integrations.peft_adapters import describe
from lite.nested import children, map_leaves, show_path, walk
from lite.pieces import Piece, is_dense
from lite.train.lookup import plain_path, sharded_tensors
from lite.train.training import Training
from lite.train.unset_weights import not_loaded
from lite.wrappers import LiteDataLoader
from lite.wrappers.checks import find_model, find_optimizer

Path = tuple[Any, ...]
Filters = Mapping[str, Callable[[str, Any], bool]]

#: A rank's own tensor up to this size travels inside a message.
_INLINE_BYTES = 1 << 16


def is_live(value: Any) -> bool:
    """Whether it is an object that is saved through its `state_dict`."""
    return not isinstance(value, type) and callable(getattr(type(value), "state_dict", None))


def leaves_of(state: Any) -> list[Any]:
    """The live objects and plain values in a state."""
    return [leaf for _, leaf in walk(state, is_live)]


def dotted(path: Path) -> str:
    """Such as `model.head.weight`."""
    return ".".join(map(str, path))


@dataclass
class Frozen:
    """Stands in a state for a live object as it was earlier."""

    original: Any
    saved: Any

    def state_dict(self) -> Any:
        return self.saved


def handle_of(value: Any, training: Training) -> ModelHandle | OptimizerHandle | None:
    """Models and optimizers that were never set up get a plain handle."""
    if isinstance(value, nn.Module):
        return find_model(value, training) or ModelHandle(value, training.job)
    if isinstance(value, Optimizer):
        return find_optimizer(value, training) or OptimizerHandle(value, training.job)
    return None


def plain_weights(handle: ModelHandle, training: Training) -> dict[str, Any]:
    """The model's state under a plain model's keys, with a `Piece` for each tensor that is sharded."""
    own = _own_weights(handle, training)
    weights = OrderedDict((plain_name(key), value) for key, value in own.items())
    versions = layer_versions(own)
    if versions is not None:
        set_layer_versions(weights, {plain_path(path): version for path, version in versions.items()})
    return weights


def _own_weights(handle: ModelHandle, training: Training) -> dict[str, Any]:
    """A module that is not set up itself may lie inside a sharded model, or hold one."""
    shards = {} if handle.sharded else sharded_tensors(handle.module, training.models)
    if not shards:
        return handle.weights()
    state = handle.module.state_dict(keep_vars=True)
    for key, value in list(state.items()):
        if id(value) in shards:
            state[key] = shards[id(value)].piece
        elif is_dense(value):
            state[key] = value.detach()
    return state


class Captured:
    """A state as this rank sees it. Making one never communicates.

    Args:
        state: The script's objects and values.
        training: The job's models and optimizers.
        filters: As in `save`.
    """

    def __init__(self, state: Any, training: Training, filters: Filters | None = None) -> None:
        self._training = training
        #: What only this rank knows about each live object, by its path.
        self.objects: dict[str, Any] = {}
        #: By their paths, this rank's values and its set-up models' buffers, where they differ from rank 0's.
        self.values: dict[str, Any] = {}
        self.buffers: dict[str, Any] = {}
        #: The tensors that training updates: parameters, buffers and the optimizers' state. By dotted paths.
        self.weights: dict[str, Any] = {}
        self._handles: dict[Path, ModelHandle | OptimizerHandle | None] = {}
        #: What the ranks need not compare, since the strategy or `objects` looks after it.
        self._not_compared: set[Path] = set()
        self._buffer_paths: set[Path] = set()
        self._differing: set[Path] = set()

        paths = (path for path, _ in walk(state, is_live))
        content = as_data(map_leaves(lambda leaf: self._convert(leaf, next(paths)), state, is_live))
        self._takes_own_entry = isinstance(state, Mapping) and not is_live(state) and KEY not in state
        if self.objects and not self._takes_own_entry:
            raise MisconfigurationException(
                f"Put live objects in a dict, as in `save({{'model': model}}, path)`, under any key but {KEY!r}."
            )
        #: The state with each live object replaced by its state dict. Rank 0's is saved.
        self.content = content if filters is None else _filtered(content, filters)
        self._unfiltered = content

    def _convert(self, leaf: Any, path: Path) -> Any:
        if not is_live(leaf):
            _refuse_shard(leaf, path, self._training)
            if isinstance(leaf, nn.Parameter):
                self.weights[dotted(path)] = leaf
            return leaf
        handle = self._handles[path] = handle_of(leaf, self._training)
        if isinstance(handle, ModelHandle):
            saved = plain_weights(handle, self._training)
            self._sort_entries(handle, saved, path)
        elif handle is not None:
            saved = handle.state()
            self.weights |= {dotted(inner): value for inner, value in walk(saved.get("state"), path=(*path, "state"))}
            if self._is_kept_equal(handle):
                self._not_compared.add(path)
        else:
            saved = leaf.state_dict()
        for inner_path, value in walk(saved, path=path):
            _refuse_shard(value, inner_path, self._training)
        self.objects[show_path(path)] = {} if handle is None else handle.private_state()
        if isinstance(leaf.original if isinstance(leaf, Frozen) else leaf, LiteDataLoader):
            self.objects[show_path(path)] = saved  # each rank has its own position in the data
            self._not_compared.add(path)
        return saved

    def _sort_entries(self, handle: ModelHandle, saved: dict[str, Any], path: Path) -> None:
        """Tell parameters and buffers from what else a model saves, such as the counts of a metric inside it."""
        parameters = {plain_name(name) for name, _ in handle.module.named_parameters(remove_duplicate=False)}
        buffers = {plain_name(name) for name, _ in handle.module.named_buffers(remove_duplicate=False)}
        if parameters:
            self.weights |= {dotted((*path, key)): saved[key] for key in saved if key in parameters or key in buffers}
        if self._is_kept_equal(handle):
            self._not_compared.update((*path, name) for name in parameters)
            self._buffer_paths.update((*path, name) for name in buffers)

    def _is_kept_equal(self, handle: ModelHandle | OptimizerHandle) -> bool:
        """False for one that is not set up, and where the script has said that the replicas may differ."""
        training = self._training
        is_set_up = handle in [*training.models, *training.setups.optimizers]
        return is_set_up and (training.job.check_replicas or handle.sharded)

    def dropped_entries(self, filters: Filters) -> set[str]:
        """The dotted paths of what the filters have dropped. It refuses to drop what a resume would miss."""
        dropped = set()
        for key in filters:
            handle = self._handles.get((key,))
            if not isinstance(handle, ModelHandle):
                raise MisconfigurationValueError(
                    f"`autosave` resumes all of state[{key!r}], which is no model. Leave it out of `filter`."
                )
            names = self._unfiltered[key].keys() - self.content[key].keys()
            for name, parameter in handle.module.named_parameters():
                if parameter.requires_grad and plain_name(name) in names:
                    raise MisconfigurationValueError(
                        f"`filter` drops {key}.{plain_name(name)}, which trains, so a resume would lose its progress. "
                        "Keep it by its name, or freeze it."
                    )
            dropped |= {dotted((key, name)) for name in names}
        return dropped

    def unset_weights(self) -> set[str]:
        """The names of the `weights` that `empty_init=True` has left without values, and that so read as NaN."""
        names = set()
        for path, handle in self._handles.items():
            layers = handle.module.named_modules(remove_duplicate=False) if isinstance(handle, ModelHandle) else ()
            for prefix, layer in layers:
                names |= {dotted((*path, plain_name(f"{prefix}.{key}".lstrip(".")))) for key in not_loaded(layer)}
        return names

    def descriptions(self) -> dict[str, Any]:
        """By their dotted paths, what `lite export` needs to know about the models of transformers and PEFT."""
        models = {path: handle.module for path, handle in self._handles.items() if isinstance(handle, ModelHandle)}
        return {dotted(path): found for path, model in models.items() if (found := describe(uncompiled(model)))}

    def compare_ranks(self, channel: Channel) -> None:
        """Fill `values` and `buffers`: rank 0's content is saved for all, and each rank adds where its own differs."""
        skeleton = {path[:length] for path in self._handles for length in range(len(path))} | {()}
        skeleton |= {path for path, handle in self._handles.items() if isinstance(handle, ModelHandle)}
        entries = dict(self._entries(self.content, (), skeleton))
        own = {}
        for path, value in entries.items():
            own[path] = state_checksum(list(value) if isinstance(value, dict) else value)
        first = channel.broadcast("save", own)
        differing: set[Path] = set()
        for path, value in entries.items():
            if first.get(path) != own[path] and not _lies_within(path, differing):
                differing.add(path)
                (self.buffers if path in self._buffer_paths else self.values)[show_path(path)] = value
        self._differing = channel.reduce("save", differing, operator.or_)
        if self._differing and not self._takes_own_entry:
            raise MisconfigurationException(
                "The state differs between the ranks, and only rank 0's would be saved. Put it in a dict, as in "
                "`save({'results': results}, path)`, and each rank gets its own back. Or join them with `all_concat`."
            )

    def _entries(self, value: Any, path: Path, skeleton: set[Path]) -> Iterator[tuple[Path, Any]]:
        """What is compared, outermost first: a dict by its keys and then entry by entry, and all else as a whole.

        The `skeleton` is the containers that hold live objects. They are never replaced as a whole.
        """
        if path in self._not_compared:
            return
        pairs = children(value) if path in skeleton or isinstance(value, dict) else None
        if pairs is None or path not in skeleton or not self._takes_own_entry:
            yield path, value
        for key, inner in pairs or ():
            yield from self._entries(inner, (*path, key), skeleton)

    def shard(self) -> None:
        """Have the models' and optimizers' replicated tensors go into the shards too. The lowest rank supplies each."""
        owners = {path for path, handle in self._handles.items() if handle is not None}
        paths = (path for path, _ in walk(self.content))

        def convert(leaf: Any) -> Any:
            path = next(paths)
            is_shared = _lies_within(path, owners) and not _lies_within(path, self._differing)
            return Piece.all_of(leaf) if is_shared and type(leaf) is Tensor and is_dense(leaf) and leaf.ndim else leaf

        self.content = map_leaves(convert, self.content)


def _lies_within(path: Path, others: set[Path]) -> bool:
    return any(path[:length] in others for length in range(len(path) + 1))


def as_data(content: Any) -> Any:
    """The content in types that open without Lite and without running pickled code, where there are such."""

    def convert(leaf: Any) -> Any:
        if type(leaf) is AttributeDict:
            return as_data(dict(leaf))
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return map_leaves(convert, content, lambda value: type(value) is AttributeDict)


def generators_as_data(content: Any) -> Any:
    """It comes after the comparison of the ranks, for which a generator is one value."""
    return map_leaves(lambda leaf: generator_as_data(leaf) if isinstance(leaf, GENERATOR_TYPES) else leaf, content)


def _filtered(content: Any, filters: Filters) -> Any:
    rule = "`filter` must map keys of the state to functions of a name and a value."
    if not isinstance(filters, Mapping) or not all(map(callable, filters.values())):
        raise MisconfigurationTypeError(rule)
    if not all(key in content for key in filters):
        raise MisconfigurationValueError(rule)
    return {key: _kept(value, filters[key]) if key in filters else value for key, value in content.items()}


def _kept(entries: Any, keep: Callable[[str, Any], bool]) -> Any:
    if not isinstance(entries, Mapping):  # a plain value has no entries to choose from
        return entries

    def shown(value: Any) -> Any:
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Piece) else value

    kept = {name: value for name, value in entries.items() if keep(name, shown(value))}
    versions = layer_versions(entries)
    if versions is not None:  # without them, a layer would take its keys for those of its oldest version
        kept = OrderedDict(kept)
        set_layer_versions(kept, versions)
    return kept


def from_every_rank(own: Any, channel: Channel) -> list[Any]:
    """Each rank's data, in which a large tensor becomes a piece that only its own rank holds.

    Only rank 0, which writes it, receives the others' data. The rest learn just where the pieces are.
    """

    def is_large(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.nbytes > _INLINE_BYTES

    def outline(leaf: Any) -> Any:
        if is_large(leaf):
            return Piece.none_of(leaf)
        return leaf.detach().cpu().clone() if isinstance(leaf, Tensor) else leaf

    own = generators_as_data(own)
    outlined = map_leaves(outline, own)
    pieces = channel.meet("save", _only_pieces(outlined))
    outlines = channel.gather("save", outlined) or pieces
    outlines[channel.rank] = map_leaves(lambda leaf: Piece.all_of(leaf) if is_large(leaf) else leaf, own)
    return outlines


def _only_pieces(data: Any) -> dict[Any, Any]:
    """Nested dicts that have the pieces of `data` under the same paths, and nothing else."""
    root: dict[Any, Any] = {}
    for path, leaf in walk(data):
        if isinstance(leaf, Piece):
            branch = root
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            branch[path[-1]] = leaf
    return root


def _refuse_shard(leaf: Any, path: Path, training: Training) -> None:
    if not isinstance(leaf, Tensor):
        return
    is_placeholder = hasattr(leaf, "lite_placeholder") or leaf.is_meta or _is_emptied(leaf, path, training)
    if is_placeholder or hasattr(leaf, "device_mesh"):
        raise MisconfigurationException(
            f"state{show_path(path)} is only this rank's shard or an empty placeholder, not the weights. Save the "
            "object itself, as in `save({'model': model}, path)`, or save `full_state_dict(model)`."
        )


def _is_emptied(tensor: Tensor, path: Path, training: Training) -> bool:
    """Whether it has no elements and the name of a sharded weight, which is what DeepSpeed leaves in a model."""
    if not path or nn.parameter.is_lazy(tensor) or tensor.shape != (0,):
        return False
    key = str(path[-1])
    return any(key.endswith(name) or name.endswith(f".{key}") for name in training.sharded_names)
