"""`save` and `load`: the steps that all ranks take together."""

import copy
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lite.checkpoint.background import BackgroundWriter, on_cpu
from lite.checkpoint.capture import (
    Captured,
    Filters,
    from_every_rank,
    generators_as_data,
    handle_of,
    is_live,
    leaves_of,
    plain_weights,
)
from lite.checkpoint.checks import names_with_nan
from lite.checkpoint.foreign import Writer, under_the_scripts_key
from lite.checkpoint.format import FIRST_VERSION, KEY, OWN_ENTRIES, OWN_STATE, PRETRAINED
from lite.checkpoint.generators import generator_for_shard, generators_from_data, is_generator_data
from lite.checkpoint.hub_weights import state_for
from lite.checkpoint.opening import Opened, read_checkpoint, read_together
from lite.checkpoint.pretrained import outlines_of, write_pretrained
from lite.checkpoint.restore import Restore, Source, with_own_values
from lite.checkpoint.safe_pickles import unsafe_values
from lite.checkpoint.shards import prepare_folder, write_folder
from lite.checkpoint.storage import Kind, Location, check_writable, reading, write_file, writing
from lite.checkpoint.streams import restore_generators
from lite.collectives.watchdog import group_timeout
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, uncompiled
from lite.integrations.torchao import fit_nf4_weights
from lite.nested import map_leaves, show_path
from lite.pieces import Piece, assemble, layouts, whole
from lite.train.training import Training
from lite.version import __version__


class SavedInsideStep(MisconfigurationException):
    """The checkpoint holds gradients that only the same strategy and process count can take."""


class Checkpoints:
    """Saves and loads for one job. `LightningLite`'s methods of the same names describe the arguments.

    Args:
        training: The job's models and optimizers.
        logs: The loggers' positions, as an object with `state_dict` and `load_state_dict`.
    """

    def __init__(self, training: Training, logs: Any) -> None:
        self.training = training
        self.job = training.job
        self._logs = logs
        self.background = BackgroundWriter()
        self._shard_writers: dist.ProcessGroup | None = None

    @property
    def rank_suffix(self) -> str:
        """Ranks that do not run the same loop each have a checkpoint of their own, whose name ends in this."""
        rank = self.job.cluster.global_rank
        return "" if self.job.in_step or rank == 0 else f".rank{rank}"

    def _locate(self, path: Any) -> Location:
        where = Location(path)
        return Location(where.shown.rstrip("/") + self.rank_suffix) if self.rank_suffix else where

    # Saving

    def save(self, state: Any, path: Any, sharded: bool, blocking: bool, filters: Filters | None) -> None:
        self.job.loop_channel.together("save(sharded=True)" if sharded else "save", self.background.finish)
        where = self.agree_on_path(path)
        content, with_nan = self.collect(state, sharded, filters)
        if with_nan:
            self.job.say_once(f"saving weights that hold NaN, such as `{with_nan[0]}`. The run may have diverged.")
        self.write(content, where, sharded, blocking)

    @torch.inference_mode(False)  # in that mode torch cannot detach a shard
    def collect(
        self,
        state: Any,
        sharded: bool,
        filters: Filters | None = None,
        expected_nan: Collection[str] = (),
        surroundings: dict[str, Any] | None = None,
    ) -> tuple[Any, list[str]]:
        """The first half of a save. Returns the content, and the names of the weights that hold NaN on any rank.

        Args:
            state: As in `save`, as `sharded` and `filters` are.
            expected_nan: The names of the weights that hold NaN on purpose.
            surroundings: An earlier result of `surroundings`, to be saved in place of the present one.
        """
        channel = self.job.loop_channel
        self.training.before_save(state)
        captured = Captured(state, self.training, filters)
        if channel.size > 1:
            captured.compare_ranks(channel)
        if sharded:
            captured.shard()
        content = generators_as_data(captured.content)
        with_nan = [name for name in self.names_with_nan(captured) if name not in expected_nan]
        if not any(channel.meet("save", bool(captured.objects or captured.values))):
            return content, with_nan

        own_part = {"objects": captured.objects, "values": captured.values, "buffers": captured.buffers}
        own_part |= surroundings or channel.together("save", self.surroundings)
        loss_scale = self.training.loss_scale
        own_entry = {
            "version": FIRST_VERSION,
            "strategy": self._strategy_name(),
            "mesh": self.training.strategy.gradient_layout(),
            "data_shards": self.job.mesh.data_count,
            "writer": f"lite {__version__}, torch {torch.__version__}",
            "nan": with_nan,
            "inside_step": self._is_inside_step(),
            "loss_scale": None if loss_scale is None else loss_scale.state_dict(),
            "ranks": from_every_rank(own_part, channel),
        }
        if channel.rank == 0 and (descriptions := captured.descriptions()):
            own_entry[PRETRAINED] = descriptions
        with_entry = copy.copy(content) if isinstance(content, OrderedDict) else dict(content)  # with layer versions
        with_entry[KEY] = own_entry
        return with_entry, with_nan

    def _is_inside_step(self) -> bool:
        """Whether gradients wait for their step. Those that a GAN's other loss leaves in the discriminator do not."""
        waiting = [any(model.accumulating for model in handle.models) for handle in self.training.setups.optimizers]
        return bool(waiting) and all(waiting)

    def names_with_nan(self, captured: Captured) -> list[str]:
        """Of the weights that hold NaN on any rank."""
        own = dict.fromkeys(names_with_nan(captured.weights, self.job.device))  # a set would lose their order
        return list(self.job.loop_channel.reduce("save", own, operator.or_))

    def surroundings(self) -> dict[str, Any]:
        """What a checkpoint holds of this rank without being asked: the global generators and the logs' positions."""
        return {
            "random": self.training.accumulation.loops.generators.state_dict(self.job.device),
            "logs": self._logs.state_dict(),
        }

    def write(
        self,
        content: Any,
        where: Location,
        sharded: bool,
        blocking: bool,
        warn: bool = True,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """The second half of a save. With `warn`, content that only `weights_only=False` could load draws a warning.

        `then` is called on rank 0 once the checkpoint is whole, in the thread that wrote it.
        """
        channel = self.job.loop_channel
        unsafe = channel.together("save", lambda: unsafe_values(content) if channel.rank == 0 else "")
        if unsafe and warn:
            warnings.warn(
                f"The state holds {unsafe}, so loading it will need `weights_only=False`. "
                "Store dicts, lists, numbers, strings and tensors instead.",
                stacklevel=5,
            )
        stage = on_cpu if blocking else self.background.stage
        prepare_write = self._prepare_folder_write if sharded else self._prepare_file_write
        write = writing(where)(prepare_write(content, where, stage))

        def write_and_go_on() -> None:
            write()
            if channel.rank == 0:
                then()

        if blocking:
            channel.together("save", write_and_go_on)
        else:
            self.background.start(write_and_go_on, where.shown, self.job)

    @torch.inference_mode(False)
    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        handle = self._model_handle(model, "full_state_dict")
        weights: dict[str, Any] = whole(plain_weights(handle, self.training), keep_ties=True)
        if any(isinstance(value, Piece) for value in weights.values()):
            weights = assemble("full_state_dict", weights, self.job.channel)
        fit_nf4_weights(handle.module, weights, unwrapped=False)
        return weights

    @torch.inference_mode(False)
    def save_pretrained(self, model: nn.Module, folder: Any) -> None:
        handle = self._model_handle(model, "save_pretrained")
        where = self.agree_on_path(folder)
        self.training.before_save(model)
        write_pretrained(uncompiled(handle.module), plain_weights(handle, self.training), where, self.job.loop_channel)

    def _model_handle(self, model: nn.Module, call: str) -> ModelHandle:
        handle = handle_of(model, self.training)
        if not isinstance(handle, ModelHandle):
            raise MisconfigurationException(f"`{call}` takes a model, but got a {type(model).__name__}.")
        return handle

    def agree_on_path(self, path: Any) -> Location:
        channel = self.job.loop_channel
        where = channel.together("save", lambda: self._locate(path))
        paths = channel.meet("save", where.shown)
        if len(set(paths)) > 1:
            where = Location(paths[0])
            self.job.say_once(f"the ranks gave `save` different paths, and rank 0's is used, as in {paths[0]}.")
        check_writable(where)
        return where

    def _strategy_name(self) -> str:
        """A preset with another launcher counts as the same strategy."""
        return type(self.training.strategy).__name__.replace("Spawn", "")

    def _prepare_file_write(self, content: Any, where: Location, stage: Callable[[Any], Any]) -> Callable[[], None]:
        """Bring the content to rank 0, and return the function that writes it there."""
        channel = self.job.loop_channel
        if channel.rank != 0:
            assemble("save", content, channel, receiver=0)
            return lambda: None
        content = assemble("save", stage(content), channel, receiver=0)

        def write() -> None:
            if where.kind() is Kind.FOLDER or where.shown.endswith("/"):
                raise IsADirectoryError("it is a folder. Choose a file name, or pass `sharded=True`")
            write_file(_loadable_as_state_dict(content), where)

        return write

    def _prepare_folder_write(self, content: Any, where: Location, stage: Callable[[Any], Any]) -> Callable[[], None]:
        """Agree on who writes what, and return the function that writes this rank's share."""
        channel = self.job.loop_channel
        if channel.watchdog is not None and self._shard_writers is None:
            # A write in the background would mix its exchanges with the training's, so it gets a group to itself.
            self._shard_writers = dist.new_group(backend="gloo", timeout=group_timeout(self.job.timeout))
            channel.watchdog.tracker.ignore(self._shard_writers)
        destination = channel.on_rank_zero("save", partial(prepare_folder, where))
        if channel.rank != 0:  # everything but the pieces is rank 0's to write
            content = map_leaves(lambda leaf: leaf if isinstance(leaf, Piece) else None, content)
        content = stage(content)
        return partial(
            write_folder, content, layouts("save", content, channel), where, destination, self._shard_writers
        )

    # Loading

    def load(self, path: Any, state: Any, strict: bool = True, weights_only: bool = True) -> Any:
        if state is not None:
            return self.restore(path, self.open(path, weights_only), state, strict)
        if self.background.is_pending:
            opened = self.open(path, weights_only)
        else:  # nothing to agree on, so this also works on one rank alone, and before the launch
            opened = read_checkpoint(self._to_read(path), weights_only)
        return whole(self._source(path, opened).content, keep_ties=True)

    def open(self, path: Any, weights_only: bool) -> Opened:
        """The first half of a load, which verifies the checkpoint and changes nothing."""
        self.job.loop_channel.together("load", self.background.finish)
        return read_together(self._to_read(path), weights_only, self.job.loop_channel, self.job.cluster.node_rank)

    @torch.inference_mode(False)  # or an optimizer could not update the state that it gets
    def restore(
        self,
        path: Any,
        opened: Opened,
        state: Any,
        strict: bool = True,
        resumes: bool = False,
        unsaved: Collection[str] = (),
    ) -> Any:
        """The second half. With `resumes`, the generators and loggers are restored even into a state of models."""
        if opened.foreign_writer is Writer.DEEPSPEED:
            opened = Opened(under_the_scripts_key(opened.content, state), {})
        elif opened.is_safetensors and isinstance(state, nn.Module):
            opened = Opened(self._state_for(state, opened.content, self._to_read(path)), {})
        source = self._source(path, opened)
        has_optimizer = any(isinstance(leaf, Optimizer) for leaf in leaves_of(state))
        if opened.own_entry.get("inside_step") and has_optimizer and not (source.same_strategy and source.objects):
            self._refuse_or_drop_gradients(source.shown, opened.own_entry, strict)
        rest = Restore(self.training, state, source, strict, unsaved).run()
        self._restore_surroundings(state, opened.own_entry, resumes)
        return rest

    def _state_for(self, model: nn.Module, saved: dict[str, Any], where: Location) -> dict[str, Any]:
        handle = self._model_handle(model, "load_raw")
        channel = self.job.loop_channel
        outlines = outlines_of(plain_weights(handle, self.training), "load", channel)
        files = self.training.setups.weight_files
        try:
            return channel.together("load", lambda: state_for(uncompiled(handle.module), outlines, saved, where, files))
        finally:
            files.finish()

    def _refuse_or_drop_gradients(self, shown: str, own_entry: dict[str, Any], strict: bool) -> None:
        problem = (
            f"{shown} was saved between a backward and its `optimizer.step()`, and only {own_entry['strategy']} "
            f"on {len(own_entry['ranks'])} process(es) can take its gradients."
        )
        if own_entry.get("mesh"):
            problem += f" Its mesh was {own_entry['mesh']}."
        if strict:
            raise SavedInsideStep(f"{problem} Finish the step there, or drop them with `load(..., strict=False)`.")
        self.job.say_once(f"{problem} With `strict=False`, they are dropped.")

    def _to_read(self, path: Any) -> Location:
        own = self._locate(path)
        with reading(own):
            return own if self.job.in_step or own.kind() is not Kind.NOTHING else Location(path)

    def _source(self, path: Any, opened: Opened) -> Source:
        own_entry = opened.own_entry
        ranks = own_entry.get("ranks", [])
        has_own_part = self.job.launched and len(ranks) == self.job.loop_channel.size
        own_part = generators_from_data(ranks[self.job.loop_channel.rank]) if has_own_part else {}
        values = _own_values(own_part) if has_own_part else self._stand_ins(ranks)
        same_strategy = own_entry.get("strategy") == self._strategy_name()
        # Ranks that now work on the same samples must not get different buffers.
        if same_strategy and own_entry.get("data_shards") == self.job.mesh.data_count:
            values |= own_part.get("buffers", {})
        objects = {
            shown: {key: value for key, value in private.items() if key not in (OWN_STATE, OWN_ENTRIES)}
            for shown, private in own_part.get("objects", {}).items()
        }
        mesh = self.training.strategy.gradient_layout()
        same_strategy &= own_entry.get("mesh", mesh) == mesh  # on another, a rank has other parts of the gradients
        return Source(Location(path).shown, with_own_values(opened.content, values), objects, values, same_strategy)

    def _stand_ins(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """On another process count: what this rank gets in place of rank 0's values, by their paths.

        Only the script knows whether a number was a count to add up or a last loss to drop, so those are just named.
        """
        differing = {path: value for part in ranks for path, value in _own_values(part).items()}
        generators = {path: value for path, value in differing.items() if is_generator_data(value)}
        if lost := sorted(differing.keys() - generators.keys()):
            self.job.say_once(
                f"{', '.join(f'state{path}' for path in lost)} differed between the {len(ranks)} ranks that saved. On "
                "another process count, or before the launch, every rank gets rank 0's. To keep a total, save its "
                "`all_reduce`."
            )
        shard = self.job.mesh.data_index
        if shard == 0:
            return {}
        # Or all shards would draw rank 0's numbers.
        return {path: generator_for_shard(whole(value), shard) for path, value in generators.items()}

    def _restore_surroundings(self, state: Any, own_entry: dict[str, Any], resumes: bool) -> None:
        """The global generators, the loss scale and the loggers' positions."""
        ranks = own_entry.get("ranks")
        leaves = leaves_of(state)
        if not (ranks and any(map(is_live, leaves))):
            return
        # Weights alone are loaded to evaluate or to fine-tune, with the script's own seed and a log of its own.
        resumes = resumes or not all(isinstance(leaf, nn.Module) for leaf in leaves)
        loads_all_objects = len(leaves) >= len(ranks[0]["objects"])
        if resumes or loads_all_objects:
            of_training = restore_generators([whole(part["random"]) for part in ranks], self.job)
            self.training.accumulation.loops.note_restored(of_training, self.job.device)
            if self.training.loss_scale is not None and own_entry["loss_scale"] is not None:
                self.training.loss_scale.load_state_dict(own_entry["loss_scale"])
        if resumes:
            self._logs.load_state_dict(whole(ranks[0]["logs"]))


def _loadable_as_state_dict(content: Any) -> Any:
    """A dict of nothing but tensors may go to a plain `load_state_dict`, so Lite's entry becomes an attribute of it."""
    if not (isinstance(content, dict) and KEY in content):
        return content
    if not all(torch.is_tensor(value) for key, value in content.items() if key != KEY):
        return content
    plain = copy.copy(content) if isinstance(content, OrderedDict) else OrderedDict(content)
    vars(plain)[KEY] = plain.pop(KEY)
    return plain


def _own_values(part: dict[str, Any]) -> dict[str, Any]:
    """A rank's values that are not rank 0's, by their paths. Older checkpoints hold some among the objects."""
    values = dict(part.get("values", {}))
    for shown, private in part.get("objects", {}).items():
        if OWN_STATE in private:
            values[shown] = private[OWN_STATE]
        for key, value in private.get(OWN_ENTRIES, {}).items():
            values[shown + show_path((key,))] = value
    return values
