"""`save` and `load`: the steps that all ranks take together."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lite.checkpoint.background import BackgroundWriter
from lite.checkpoint.capture import Filters, capture, from_every_rank, handle_of, plain_weights
from lite.checkpoint.files import unsafe_values, write_file
from lite.checkpoint.foreign import Writer, under_the_scripts_key
from lite.checkpoint.format import FIRST_VERSION, KEY
from lite.checkpoint.generators import generators_from_data
from lite.checkpoint.location import Kind, Location, check_writable, reading, writing
from lite.checkpoint.opening import Opened, read_checkpoint, read_together
from lite.checkpoint.restore import Restore, Source
from lite.checkpoint.shards import Destination, prepare_folder, write_folder
from lite.checkpoint.staging import on_cpu
from lite.checkpoint.streams import restore_generators
from lite.checkpoint.values import is_live
from lite.collectives.watchdog import group_timeout
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle
from lite.nested import map_leaves, show_path, walk
from lite.pieces import Piece, assemble, layouts, whole
from lite.seed import random_state
from lite.train.training import Training
from lite.version import __version__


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

    def save(
        self,
        state: Any,
        path: Any,
        sharded: bool = False,
        blocking: bool = True,
        filters: Filters | None = None,
        warn: bool = True,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """With `warn`, a state that only `weights_only=False` could load draws a warning.

        `then` is called on rank 0 once the checkpoint is whole, in the thread that wrote it.
        """
        channel = self.job.loop_channel
        channel.together("save(sharded=True)" if sharded else "save", self.background.finish)
        where = self._agree_on_path(path)
        self.training.before_save(state)
        content = self._content(state, filters, sharded)
        unsafe = channel.together("save", lambda: unsafe_values(content) if channel.rank == 0 else "")
        if unsafe and warn:
            warnings.warn(
                f"The state holds {unsafe}, so loading it will need `weights_only=False`. "
                "Store dicts, lists, numbers, strings and tensors instead.",
                stacklevel=4,
            )
        stage = on_cpu if blocking else self.background.snapshot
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

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        handle = handle_of(model, self.training)
        if not isinstance(handle, ModelHandle):
            raise MisconfigurationException(f"`full_state_dict` takes a model, but got a {type(model).__name__}.")
        weights: dict[str, Any] = whole(plain_weights(handle, self.training), keep_ties=True)
        if any(isinstance(value, Piece) for value in weights.values()):
            weights = assemble("full_state_dict", weights, self.job.channel)
        return weights

    def _agree_on_path(self, path: Any) -> Location:
        channel = self.job.loop_channel
        where = channel.together("save", lambda: self._locate(path))
        paths = channel.meet("save", where.shown)
        if len(set(paths)) > 1:
            where = Location(paths[0])
            self.job.say_once(f"the ranks gave `save` different paths, and rank 0's is used, as in {paths[0]}.")
        check_writable(where)
        return where

    def _content(self, state: Any, filters: Filters | None, sharded: bool) -> Any:
        """The state's content, with Lite's own entry if any rank has something for it."""
        channel = self.job.loop_channel
        captured = capture(state, self.training, sharded, filters)
        if not any(channel.meet("save", bool(captured.objects or captured.values))):
            return captured.content
        logs = channel.together("save", self._logs.state_dict)
        own_part = {"random": random_state(self.job.device), "objects": captured.objects, "logs": logs}
        if captured.values:
            own_part["values"] = captured.values
        loss_scale = self.training.loss_scale
        own_entry = {
            "version": FIRST_VERSION,
            "strategy": self._strategy_name(),
            "writer": f"lite {__version__}, torch {torch.__version__}",
            "loss_scale": None if loss_scale is None else loss_scale.state_dict(),
            "ranks": from_every_rank(own_part, channel),
        }
        return {**captured.content, KEY: own_entry}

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
            write_file(content, where)

        return write

    def _prepare_folder_write(self, content: Any, where: Location, stage: Callable[[Any], Any]) -> Callable[[], None]:
        """Agree on who writes what, and return the function that writes this rank's share."""
        channel = self.job.loop_channel
        if channel.watchdog is not None and self._shard_writers is None:
            # A write in the background would mix its exchanges with the training's, so it gets a group to itself.
            self._shard_writers = dist.new_group(backend="gloo", timeout=group_timeout(self.job.timeout))
            channel.watchdog.tracker.ignore(self._shard_writers)

        def prepare() -> Destination | None:
            with writing(where):
                return prepare_folder(where) if channel.rank == 0 else None

        destination = channel.broadcast("save", channel.together("save", prepare))
        if channel.rank != 0:  # everything but the pieces is rank 0's to write
            content = map_leaves(lambda leaf: leaf if isinstance(leaf, Piece) else None, content)
        content = stage(content)
        return partial(
            write_folder, content, layouts("save", content, channel), where, destination, self._shard_writers
        )

    # Loading

    def load(self, path: Any, state: Any, strict: bool = True, weights_only: bool = True, resumes: bool = False) -> Any:
        """With `resumes`, the generators and loggers are restored even if the state holds only models."""
        if state is None and not self.background.is_pending:
            # Nothing to agree on, so this also works on one rank alone, and before the launch.
            return whole(read_checkpoint(self._to_read(path), weights_only).content, keep_ties=True)
        self.job.loop_channel.together("load", self.background.finish)
        opened = read_together(self._to_read(path), weights_only, self.job.loop_channel, self.job.cluster.node_rank)
        if state is None:
            return whole(opened.content, keep_ties=True)
        if opened.foreign_writer is Writer.DEEPSPEED:
            opened = Opened(under_the_scripts_key(opened.content, state), {})
        rest = Restore(self.training, state, self._source(path, opened), strict).run()
        self._report_lost_values(state, opened.own_entry)
        self._restore_surroundings(state, opened.own_entry, resumes)
        return rest

    def _to_read(self, path: Any) -> Location:
        own = self._locate(path)
        with reading(own):
            return own if self.job.in_step or own.kind() is not Kind.NOTHING else Location(path)

    def _source(self, path: Any, opened: Opened) -> Source:
        channel = self.job.loop_channel
        ranks = opened.own_entry.get("ranks", [])
        own_part = ranks[channel.rank] if len(ranks) == channel.size else {}
        return Source(
            shown=Location(path).shown,
            content=opened.content,
            objects=generators_from_data(own_part.get("objects", {})),
            values=generators_from_data(own_part.get("values", {})),
            same_strategy=opened.own_entry.get("strategy") == self._strategy_name(),
        )

    def _report_lost_values(self, state: Any, own_entry: dict[str, Any]) -> None:
        ranks = own_entry.get("ranks", [])
        if len(ranks) == self.job.loop_channel.size or not isinstance(state, Mapping):
            return
        loaded = tuple(show_path((key,)) for key in state)
        paths = sorted({f"state{path}" for part in ranks for path in part.get("values", ()) if path.startswith(loaded)})
        if paths:
            self.job.say_once(
                f"{', '.join(paths)} differed between the {len(ranks)} ranks that saved. On another process count, "
                "every rank gets rank 0's."
            )

    def _restore_surroundings(self, state: Any, own_entry: dict[str, Any], resumes: bool) -> None:
        """The global generators, the loss scale and the loggers' positions."""
        ranks = own_entry.get("ranks")
        leaves = [leaf for _, leaf in walk(state, is_live)]
        if not (ranks and any(map(is_live, leaves))):
            return
        # Weights alone are loaded to evaluate or to fine-tune, with the script's own seed and a log of its own.
        resumes = resumes or not all(isinstance(leaf, nn.Module) for leaf in leaves)
        loads_all_objects = len(leaves) >= len(ranks[0]["objects"])
        if resumes or loads_all_objects:
            restore_generators([whole(part["random"]) for part in ranks], self.job)
            self.training.accumulation.loops.after_load(self.job.device)
            if self.training.loss_scale is not None and own_entry["loss_scale"] is not None:
                self.training.loss_scale.load_state_dict(own_entry["loss_scale"])
        if resumes:
            self._logs.load_state_dict(whole(ranks[0]["logs"]))
