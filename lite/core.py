"""LightningLite: the one object that a script talks to."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import methodcaller
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lite.check import checked_run, path_to_read
from lite.checkpoint import AutoSaver, Checkpoints
from lite.collectives.ops import is_vote, op_name
from lite.errors import MisconfigurationException, MisconfigurationTypeError, check_count
from lite.fabric.habits import overwrite_if_dropped
from lite.fabric.lightning_module import link_module, link_optimizers
from lite.fabric.members import LiteMembers
from lite.loggers.progress import Progress, print_beside_bars
from lite.loggers.reporter import Reporter
from lite.loggers.workload import Workload
from lite.nested import keep_dtype, move
from lite.precision import PrecisionPlugin
from lite.runtime.devices import Devices
from lite.runtime.once_per_shard import once_per_shard
from lite.seed import seed_everything
from lite.startup.resolve import Arguments, resolve
from lite.startup.runner import Runner
from lite.startup.spellings import also_spelled, legacy_devices
from lite.strategy import Strategy
from lite.train.accumulate import Windows
from lite.train.deferred_logits import defer_logits
from lite.train.forward_backward import forward_backward
from lite.train.lookup import models_in
from lite.train.training import Training
from lite.train.window import Window
from lite.wrappers import LiteDataLoader, LiteModule
from lite.wrappers.checks import check_unwrapped, model_handle, optimizer_handle
from lite.wrappers.optimizer import wrap_optimizer

T = TypeVar("T")
Path = str | os.PathLike[str]


class LightningLite(LiteMembers):
    """Runs your own training loop on any device, precision and strategy.

    Args:
        accelerator: 'cpu', 'cuda', 'mps', 'gpu' (CUDA, else MPS) or 'tpu' (one device). Absent hardware is an error.
            The default, 'auto', is CUDA, else MPS, else the CPU; several processes never run on MPS.
        strategy: A name such as 'ddp', 'fsdp', 'deepspeed_stage_3' or 'mesh:shard=2,tensor=2', or a `Strategy`. The
            default is 'single_device' for one device and 'ddp' for several.
        devices: Per machine: a count, a list of indices, or -1 or 'auto' for all. The default is all GPUs, or one
            process on the CPU.
        num_nodes: The number of machines.
        precision: '32-true' (the default), 'bf16-mixed', '16-mixed', 'bf16-true', '16-true' or '64-true'. 32, 'bf16',
            16 and 64 are short for the first three and the last.
        plugins: One `PrecisionPlugin`, in place of `precision`.
        gpus: LightningLite 1.7's spelling of `accelerator='gpu'` with `devices`.
        tpu_cores: The same for 'tpu'.
        loggers: One logger or a list, for `log` and `log_dict`.
        callbacks: One object or a list, whose methods `call` runs.
        timeout: How long a rank may wait for the others, in seconds or as a `timedelta`.
        check_replicas: Whether ranks that should hold the same weights and optimizer settings are compared now and
            then.
        reproducible: Whether dropout, noise, augmentation, the shuffle and BatchNorm are kept independent of the
            process count and of the loader's workers.
    """

    seed_everything = staticmethod(seed_everything)

    def __init__(
        self,
        accelerator: str | None = None,
        strategy: str | Strategy | None = None,
        devices: Devices = None,
        num_nodes: int = 1,
        precision: int | str | None = None,
        plugins: PrecisionPlugin | Sequence[PrecisionPlugin] | None = None,
        gpus: Devices = None,
        tpu_cores: Devices = None,
        *,
        loggers: Any = None,
        callbacks: Any = None,
        timeout: float = 1800,
        check_replicas: bool = True,
        reproducible: bool = False,
    ) -> None:
        accelerator, devices = legacy_devices(accelerator, devices, gpus, tpu_cores)
        arguments = Arguments(
            accelerator, strategy, devices, num_nodes, precision, plugins, timeout, check_replicas, reproducible
        )
        check = checked_run()
        job, chosen, launcher = resolve(arguments) if check is None else check.resolve(arguments)
        # The prefix keeps these apart from the attributes of the script's subclass.
        self._lite_job = job
        self._lite_reporter = Reporter(job, loggers if check is None else check.loggers(loggers), callbacks)
        self._lite_training = Training(job, chosen)
        self._lite_runner = Runner(self._lite_training, launcher, self._lite_reporter)
        self._lite_checkpoints = Checkpoints(self._lite_training, self._lite_reporter)
        if check is not None:
            self._lite_recorder = check.recorder(self._lite_training)
        if self._lite_reporter.loggers:
            self._lite_runner.clean_up_at_the_end()
        if type(self).run is LightningLite.run:  # an overridden `run` launches when it is called
            self._lite_runner.join_under_lite_run()

    # Start

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make a subclass's `run` start the ranks when it is called from outside the job."""
        super().__init_subclass__(**kwargs)
        run = cls.run
        if run is LightningLite.run or hasattr(run, "_lite_launches"):
            return

        @functools.wraps(run)
        def launching(self: LightningLite, /, *args: Any, **kwargs: Any) -> Any:
            if not hasattr(self, "_lite_runner"):
                raise MisconfigurationException(f"`{type(self).__name__}.__init__` must call `super().__init__(...)`.")
            if self._lite_runner.running:
                return run(self, *args, **kwargs)
            return self._lite_runner.run(functools.partial(launching, self, *args, **kwargs))

        vars(launching)["_lite_launches"] = True
        # Spawned ranks get the method by pickle, which looks it up under these names.
        launching.__module__ = cls.__module__
        launching.__qualname__ = f"{cls.__qualname__}.run"
        cls.run = launching  # type: ignore[assignment, method-assign]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Override this with your training code. Calling it runs it on every rank, and returns rank 0's result."""
        raise MisconfigurationException("Override `run` in a subclass, or call `launch(function)` or `launch()`.")

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Run `function(self, *args, **kwargs)` on every rank; without a function, the rest of the script.

        Args:
            function: Gets this object first. Rank 0's result is returned.
            args: Passed on to `function`, as `kwargs` are.
        """
        if function is None:
            return self._lite_runner.run_to_the_end_of_the_script()
        try:
            inspect.signature(function).bind(self, *args, **kwargs)
        except TypeError as error:
            raise MisconfigurationTypeError(
                f"`launch` calls its function with the Lite object first, then the other arguments: {error}."
            ) from None
        return self._lite_runner.run(functools.partial(function, self, *args, **kwargs))

    # Where am I

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self._lite_job.device

    @property
    def global_rank(self) -> int:
        """This process's number in the job, from 0."""
        return self._lite_job.cluster.global_rank

    @property
    def local_rank(self) -> int:
        """This process's number on its machine, from 0."""
        return self._lite_job.cluster.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's number, from 0."""
        return self._lite_job.cluster.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes on all machines."""
        return self._lite_job.cluster.world_size

    @property
    def data_parallel_rank(self) -> int:
        """Which shard of the data this rank gets, from 0. Tensor, context, pipeline and grid ranks share one."""
        return self._lite_job.mesh.data_index if self._lite_job.in_step else 0

    @property
    def data_parallel_size(self) -> int:
        """The number of shards into which the data is split. Divide a global batch size by this."""
        return self._lite_job.mesh.data_count if self._lite_job.in_step else 1

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0 of the job."""
        return self.global_rank == 0

    @property
    def strategy(self) -> Any:
        """The `Strategy` in use. Some have methods of their own, such as BMUF's `synchronize`."""
        return self._lite_training.strategy

    # Wrap

    @also_spelled(module="model")
    def setup(
        self,
        model: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        keep_logits: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """Prepare a model and its optimizers for the device, precision and strategy.

        Returns the wrapped model, or with optimizers a tuple: the model, each optimizer, and the scheduler if given.

        Args:
            model: A plain or compiled module. Every rank passes the same architecture, and starts from rank 0's
                weights.
            optimizers: The model's optimizers. Use the returned ones from now on.
            scheduler: Returned as it is, for Fabric scripts. Schedulers need no setup.
            move_to_device: Whether to move the model to this rank's device. FSDP and DeepSpeed always do.
            keep_logits: If False, a transformers model that is called with `labels` computes its loss in chunks, for
                the tokens that have a label, and using `.logits` raises. The loss and the gradients stay the same.
            _reapply_compile: Accepted for Fabric scripts. A compiled model stays compiled either way.
        """
        check_unwrapped(optimizers, Optimizer, "setup")
        wrapped = self.setup_module(model, move_to_device, keep_logits=keep_logits)
        others: list[Any] = [self._wrap_optimizer(optimizer) for optimizer in optimizers]
        link_optimizers(wrapped, others)
        if scheduler is not None:
            others.append(scheduler)
        self.call("on_after_setup", fabric=self, module=wrapped)
        return (wrapped, *others) if optimizers else wrapped

    def setup_module(
        self, module: nn.Module, move_to_device: bool = True, _reapply_compile: bool = True, keep_logits: bool = True
    ) -> LiteModule:
        """Return the wrapped model, as `setup` does without optimizers.

        Args:
            module: A plain or compiled module.
            move_to_device: Whether to move the model to this rank's device. FSDP and DeepSpeed always do.
            _reapply_compile: Accepted for Fabric scripts. A compiled model stays compiled either way.
            keep_logits: As in `setup`.
        """
        check_unwrapped([module], nn.Module, "setup")
        self._lite_runner.require_launch("setup")
        self._lite_runner.watch_training()
        self._lite_job.loop_channel.meet("setup")
        handle = self._lite_training.add_model(module, move_to_device)
        if not keep_logits:
            defer_logits(handle)
        link_module(handle.module, self, self._lite_reporter.callbacks, self.device if move_to_device else None)
        return LiteModule(module, handle, self._lite_training.setups.record(handle))

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Prepare optimizers apart from their model. Returns one wrapped optimizer, or a tuple of them.

        Args:
            optimizers: Made before or after their model was set up.
        """
        check_unwrapped(optimizers, Optimizer, "setup_optimizers", at_least_one=True)
        self._lite_runner.require_launch("setup_optimizers")
        wrapped = tuple(map(self._wrap_optimizer, optimizers))
        return wrapped[0] if len(wrapped) == 1 else wrapped

    def _wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        wrapped = wrap_optimizer(self._lite_training.add_optimizer(optimizer), self._lite_training)

        def step(own: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            result = type(own).step(own, *args, **kwargs)
            self.call("on_after_optimizer_step", strategy=self.strategy, optimizer=optimizer)
            return result

        if any(hasattr(callback, "on_after_optimizer_step") for callback in self._lite_reporter.callbacks):
            vars(wrapped)["step"] = MethodType(step, wrapped)  # schedulers expect a bound method
        return wrapped

    def setup_dataloaders(
        self,
        *loaders: DataLoader[Any],
        replace_sampler: bool = True,
        move_to_device: bool = True,
        shard: bool | None = None,
        use_distributed_sampler: bool = True,
    ) -> Any:
        """Make loaders yield this rank's samples, on its device. Returns one wrapped loader, or a list of them.

        Args:
            loaders: torch `DataLoader`s, as one process would use them.
            replace_sampler: Whether Lite may give each rank its share of the data.
            move_to_device: Whether batches arrive on this rank's device.
            shard: True if Lite is to split the data among the ranks, False if the script has. None detects it.
            use_distributed_sampler: Fabric's name for `replace_sampler`.
        """
        check_unwrapped(loaders, DataLoader, "setup_dataloaders", at_least_one=True)
        replace = replace_sampler and use_distributed_sampler
        check = checked_run()
        if check is not None:
            loaders = tuple(check.loader(loader, self._lite_job) for loader in loaders)
        wrapped = [
            LiteDataLoader(
                loader, self._lite_job, self._lite_training.accumulation.loops, replace, move_to_device, shard
            )
            for loader in loaders
        ]
        if check is not None:
            self._lite_recorder.note_loaders(wrapped)
        return wrapped[0] if len(wrapped) == 1 else wrapped

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """A context that builds a model on its device and in its dtype. Under FSDP and ZeRO-3, no rank holds it all.

        Args:
            empty_init: Whether to skip the random initializers, for a model that is about to be loaded. Weights that
                are still unset at their first use get their layer's `reset_parameters`, or are refused.
        """
        self._lite_runner.require_launch("init_module")
        setups = self._lite_training.setups
        in_files = setups.weight_files.building(bool(empty_init))
        skipping = setups.skipped_initializers.skipping() if empty_init else nullcontext()
        with self._lite_job.precision.init_context(), self.strategy.init_module(empty_init), in_files, skipping:
            yield

    @contextmanager
    def whole_weights(self, model: nn.Module) -> Iterator[None]:
        """A context that gathers a sharded model's parameters into ordinary tensors, and keeps changes to them.

        Every rank enters it. On leaving, all keep rank 0's values, and a weight that only other ranks changed raises.

        Args:
            model: A model. One that is not set up is whole already. For a part of a model, all of it becomes whole.
        """
        if not isinstance(model, nn.Module):
            raise MisconfigurationException(f"`whole_weights` takes a model, but got a {type(model).__name__}.")
        training = self._lite_training
        handles = models_in(model, training.models)
        with ExitStack() as stack:
            for handle in handles:
                stack.enter_context(training.whole_weights(handle))
            if not handles:
                stack.enter_context(training.strategy.whole_weights(model))
            yield

    def sharded_model(self) -> AbstractContextManager[None]:
        """Fabric's older name for `init_module`."""
        return self.init_module()

    @contextmanager
    def init_tensor(self) -> Iterator[None]:
        """A context that creates tensors on this rank's device and in the precision's dtype."""
        with self._lite_job.precision.init_context(), self.device:
            yield

    @staticmethod
    def keep_float32(tensor: Tensor) -> Tensor:
        """Exempt a tensor from the precision's casts, for values such as times that half precision would ruin.

        Args:
            tensor: An argument for the model, or one of its buffers before `setup`. It is marked and returned.
        """
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.Parameter):
            raise MisconfigurationException(
                f"`keep_float32` takes an input or a buffer, not a {type(tensor).__name__}."
            )
        keep_dtype(tensor)
        return tensor

    def to_device(self, obj: T) -> T:
        """Move a module, a tensor, or any nesting of them.

        Args:
            obj: It is returned on this rank's device. A module is moved in place.
        """
        moved: T = move(obj, self.device)
        return moved

    # Step

    def backward(
        self,
        loss: Tensor | None = None,
        *args: Any,
        model: nn.Module | None = None,
        rescale: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Use this in place of `loss.backward(*args, **kwargs)`.

        Args:
            loss: The mean over this rank's batch.
            args: Passed on to `Tensor.backward`, as `kwargs` are.
            model: The model that is being trained. DeepSpeed needs it when there are several.
            rescale: True if the loss is a mean over its batch: Lite multiplies it by the batch's fraction of the step.
                False if the script has weighted it. Unset means True, but raises if the script may have weighted it.
        """
        if loss is None:
            loss = kwargs.pop("tensor", None)  # Fabric's keyword, without a decorator's cost on every step
        if loss is None:
            raise MisconfigurationException("`backward` needs a loss, but got None. Was the model given its labels?")
        chosen = None if model is None else model_handle(model, self._lite_training, "backward")
        self._lite_training.backward(loss, chosen, args, kwargs, rescale)

    def autocast(self) -> AbstractContextManager[Any]:
        """A context that applies the precision to code outside the model's methods."""
        return self._lite_job.precision.forward_context()

    @also_spelled(module="model")
    def clip_gradients(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor | None:
        """Clip the optimizer's gradients, unscaled and over all ranks. With `max_norm`, return their norm.

        Args:
            model: The model that `setup` returned.
            optimizer: The optimizer whose parameters are clipped.
            clip_val: Clamp each element to plus or minus this. Give either this or `max_norm`.
            max_norm: Scale the gradients down to at most this norm.
            norm_type: The order of the norm. It may be infinite.
            error_if_nonfinite: Whether a norm that is not finite raises a `RuntimeError`.
        """
        model_handle(model, self._lite_training, "clip_gradients")
        handle = optimizer_handle(optimizer, self._lite_training)
        norm = self._lite_training.clip(handle, clip_val, max_norm, norm_type)
        if error_if_nonfinite and norm is not None and not norm.isfinite():
            raise RuntimeError(f"The gradients' norm is {norm.item()}, which is non-finite.")
        return norm

    @also_spelled(module="model")
    @contextmanager
    def no_backward_sync(self, model: nn.Module, enabled: bool = True) -> Iterator[None]:
        """A context that skips the gradient all-reduce, like DDP's `no_sync`, if the strategy allows it.

        Args:
            model: The model that `setup` returned.
            enabled: With False, the block changes nothing.
        """
        handle = model_handle(model, self._lite_training, "no_backward_sync")
        before = handle.sync_paused
        handle.sync_paused = before or enabled
        try:
            yield
        finally:
            handle.sync_paused = before

    def accumulate(
        self,
        loader: Iterable[Any],
        steps: int | None = None,
        weight: Callable[[Any], Any] | None = None,
        *,
        samples: int | None = None,
        lengths: Iterable[float] | Callable[[Any], float] | None = None,
        max_tokens: int | None = None,
    ) -> Iterable[Window]:
        """Group batches into windows for gradient accumulation: a window is the micro-batches of one optimizer step.

        Lite scales each batch's mean loss, so that the window's gradient is that of one large batch over all ranks.

        Args:
            loader: A loader that is set up, or any iterable of this rank's batches.
            steps: The number of batches per window on each rank, by default 1. Step the optimizer after each window.
            weight: A function that counts what a batch's loss is a mean over, such as its tokens. The default is its
                samples, or for a transformers model's own loss, its labels other than -100.
            samples: In place of `steps`, the number of samples per window over all ranks, on any process count.
            lengths: With `samples`, regroups each window into batches of like length, which saves their padding. A
                length for each sample of the dataset, in tokens or frames, or a function of a sample. With a sequence
                the ranks also get even work. The loss must not depend on which samples share a batch.
            max_tokens: The most tokens in a regrouped batch, padding included. The default is the largest batch that
                the loader could have made. A longer sample gets a batch to itself.
        """
        if samples is not None:
            check_count("samples", samples)
            if steps is not None:
                raise MisconfigurationException("`accumulate` takes `steps` or `samples`, not both.")
        steps = 1 if steps is None else steps
        check_count("steps", steps)
        if weight is not None and not callable(weight):
            raise MisconfigurationException(f"`weight={weight!r}` must be a function from a batch to a number.")
        accumulation = self._lite_training.accumulation
        batches = loader.iterable if isinstance(loader, Progress) else loader
        windows = Windows(batches, steps, weight, accumulation, samples, lengths, max_tokens)
        return loader.around(windows) if isinstance(loader, Progress) else windows

    def forward_backward(
        self, window: Window, step: Callable[[Any], Tensor], *, model: nn.Module | None = None
    ) -> Tensor:
        """Run a window's forward and backward passes, and return its loss, the mean over all ranks' samples.

        This is the only way to train under a pipeline. Under `torch.no_grad()` it runs only the forward passes.

        Args:
            window: An item of `accumulate`.
            step: Takes a batch and returns its mean loss.
            model: The model that is being trained. DeepSpeed needs it when there are several.
        """
        chosen = None if model is None else model_handle(model, self._lite_training, "forward_backward")
        loss = forward_backward(window, step, self._lite_training, chosen)
        self._lite_reporter.latest["loss"] = loss  # the bar reads its value only when it draws
        return loss

    # Talk

    def all_gather(self, data: Any, group: ProcessGroup | None = None, sync_grads: bool = False) -> Any:
        """Stack the ranks' tensors along a new first dimension, which is left out on one process.

        Numbers count as tensors. Any other object becomes a list with an item per rank.

        Args:
            data: Tensors, numbers and objects in any nesting, of the same structure and shapes on all ranks.
            group: A process group that this rank belongs to. The default is all ranks.
            sync_grads: Whether gradients flow back to each rank's own part.
        """
        self._lite_training.accumulation.note_exchange(None if sync_grads else data)
        return self._lite_job.collectives(group).all_gather(data, sync_grads)

    def all_concat(self, data: Any, dim: int = 0, group: ProcessGroup | None = None, sync_grads: bool = False) -> Any:
        """Join tensors whose size differs along `dim`, and lists, in rank order.

        Args:
            data: Tensors and lists, in any nesting of dicts and tuples.
            dim: The dimension along which tensors are joined.
            group: A process group that this rank belongs to. By default, one rank of each data shard counts.
            sync_grads: Whether gradients flow back to each rank's own part.
        """
        self._lite_training.accumulation.note_exchange(None if sync_grads else data)
        concat = methodcaller("all_concat", data, dim, sync_grads)
        return once_per_shard(self._lite_job, "all_concat", concat, group, needs_gradients=sync_grads)

    def all_reduce(self, data: Any, group: ProcessGroup | None = None, reduce_op: Any = "mean") -> Any:
        """Reduce tensors and numbers over the ranks, into new tensors. If the result is unused, it works in place.

        Args:
            data: Tensors and numbers in any nesting, of the same structure and shapes on all ranks.
            group: A process group that this rank belongs to. By default, one rank of each data shard counts.
            reduce_op: 'mean', 'sum', 'min', 'max', 'product', or torch's `ReduceOp`.
        """
        job = self._lite_job
        self._lite_training.accumulation.note_exchange(data, op_name(reduce_op))
        if group is None and job.mesh.model_axes and is_vote(data, reduce_op):
            group = torch.distributed.group.WORLD
        reduce = methodcaller("all_reduce", data, reduce_op)
        result = once_per_shard(job, "all_reduce", reduce, group, needs_gradients=False)
        if job.cluster.world_size > 1:
            overwrite_if_dropped(sys._getframe(1), data, result)
        return result

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank `src`'s object on every rank.

        Args:
            obj: Anything that can be pickled. The other ranks' is ignored.
            src: The rank that sends.
        """
        if src not in range(self.world_size):
            raise MisconfigurationException(f"`src={src!r}` must be a rank from 0 to {self.world_size - 1}.")
        call = f"broadcast(src={src})" if src else "broadcast"  # so that ranks which name different sources find out
        received = self._lite_job.channel.broadcast(call, obj, src)
        return obj if self.global_rank == src else received

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks.

        Args:
            name: If given, it must be the same on all ranks.
        """
        self._lite_job.channel.meet("barrier" if name is None else f"barrier({name!r})")

    @contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """Run the block on rank 0, and then on the others.

        Args:
            local: Whether each machine's first rank goes first, as for a download to a disk of its own.
        """
        first = (self.local_rank if local else self.global_rank) == 0
        if not first:
            self._lite_job.channel.meet("rank_zero_first")
        yield
        if first:
            self._lite_job.channel.meet("rank_zero_first")
        self._lite_job.channel.meet("the end of rank_zero_first")

    # Keep

    @also_spelled(content="state", filepath="path", path_first=True)
    def save(
        self,
        state: Any,
        path: Any,
        *,
        sharded: bool | None = None,
        blocking: bool = True,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """Write a checkpoint atomically. Every rank calls this. The path may also come first, as in Fabric.

        Args:
            state: A dict of models, optimizers, loaders, other objects with a `state_dict`, and plain values.
            path: A local path, or a URL that fsspec knows.
            sharded: Whether to write a folder to which each rank adds its own part, in place of one file. The default
                is one file, unless the strategy was given `state_dict_type="sharded"`.
            blocking: With False, the state is copied and then written in the background.
            filter: For keys of `state`, a function of an entry's name and value that says whether to keep it.
        """
        if isinstance(state, (str, os.PathLike)) and not isinstance(path, (str, os.PathLike)):  # Fabric's order
            state, path = path, state
        if sharded is None:
            sharded = self.strategy.saves_sharded
        if not blocking:
            self._lite_runner.clean_up_at_the_end()
        if check := checked_run():
            path = check.path_to_write(path)
        self._lite_checkpoints.save(state, path, sharded, blocking, filter)

    @also_spelled(filepath="path")
    def load(
        self, path: Path, state: dict[str, Any] | None = None, strict: bool = True, *, weights_only: bool | None = True
    ) -> Any:
        """Restore `state` in place and return the rest of the checkpoint; without `state`, return all of it.

        Args:
            path: A checkpoint of either form, from any strategy and process count.
            state: The dict that was given to `save`, or a part of it.
            strict: Whether a missing or unexpected key is an error.
            weights_only: Whether to refuse pickled objects, which could run code. Pass False only for a file that you
                trust.
        """
        return self._lite_checkpoints.load(path_to_read(path), state, strict, weights_only is not False)

    def load_raw(self, path: Path, obj: Any, strict: bool = True, *, weights_only: bool | None = True) -> None:
        """Load a file that holds one model's or optimizer's `state_dict` and nothing else.

        Args:
            path: A torch file, a safetensors file, or a hub folder of safetensors files.
            obj: The model or optimizer to load it into.
            strict: Whether a missing or unexpected key is an error.
            weights_only: Whether to refuse pickled objects, which could run code. Pass False only for a file that you
                trust.
        """
        self._lite_checkpoints.load(path_to_read(path), obj, strict, weights_only is not False)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A CPU copy of the plain model's weights, on every rank. Every rank calls this.

        Args:
            model: A model that is set up, or a part of one.
        """
        for handle in models_in(model, self._lite_training.models):
            self._lite_training.setups.record(handle).require_initialized(handle)
        return self._lite_checkpoints.full_state_dict(model)

    def save_pretrained(self, model: nn.Module, folder: Path) -> None:
        """Write a folder that `from_pretrained` opens, with no rank holding the model whole. Every rank calls this.

        Args:
            model: A model of transformers, set up or part of one that is. If it has PEFT adapters, they are written.
            folder: A local folder, which rank 0 writes. A model in it is replaced, and other files stay.
        """
        if check := checked_run():
            folder = check.path_to_write(folder)
        self._lite_checkpoints.save_pretrained(model, folder)

    def autosave(
        self,
        folder: Path,
        state: dict[str, Any],
        every: int,
        keep: int = 3,
        *,
        weights_only: bool = True,
        sharded: bool = False,
        blocking: bool = True,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> AutoSaver:
        """Load `state` from the newest checkpoint in `folder`, if there is one, and return an `AutoSaver`.

        Its `step()` saves at an interval. On SIGTERM or SIGUSR1 it saves and exits.

        Args:
            folder: Holds this run's checkpoints and nothing else. A second live job there is refused.
            state: As in `save`.
            every: The number of steps between saves.
            keep: How many checkpoints stay in the folder.
            weights_only: Whether to refuse pickled objects, which could run code. Pass False only for a file that you
                trust.
            sharded: Whether each checkpoint is a folder, to which every rank writes its own part.
            blocking: Whether `step()` waits for the write. If not, it copies the state and a thread writes it.
            filter: As in `save`, for models: `{"model": lambda name, _: "lora_" in name}` keeps only the adapters. It
                must keep all weights that train. A resume leaves the other entries as the script has built them.
        """
        self._lite_runner.clean_up_at_the_end()
        if check := checked_run():
            folder = check.autosave_folder(folder)
        return AutoSaver(self._lite_checkpoints, folder, state, every, keep, weights_only, sharded, blocking, filter)

    # Report

    @property
    def loggers(self) -> list[Any]:
        """The loggers that the constructor was given."""
        return self._lite_reporter.hand_out()

    @property
    def logger(self) -> Any:
        """The first logger."""
        if not self.loggers:
            raise AttributeError("There is no logger. Pass `loggers=` to the constructor.")
        return self.loggers[0]

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on each machine's first rank, without tearing a progress bar."""
        if self.local_rank == 0:
            print_beside_bars(*args, **kwargs)

    def progress(self, iterable: Iterable[T]) -> Progress[T]:
        """Iterate with a progress bar on rank 0, which shows the loss, logged values, throughput and data wait.

        Args:
            iterable: A loader, the result of `accumulate`, or anything else.
        """
        return Progress(iterable, Workload(self._lite_training), self._lite_reporter.latest)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Send one of rank 0's values to every logger.

        Args:
            name: The metric's name.
            value: A number, or a tensor of one element.
            step: Its place on the x axis.
        """
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Send rank 0's values to every logger.

        Args:
            metrics: Numbers, or tensors of one element, by name.
            step: Their place on the x axis.
        """
        self._lite_runner.clean_up_at_the_end()
        self._lite_reporter.log(metrics, step)

    @also_spelled(hook_name="hook")
    def call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        """Call the method named `hook` on each callback that has it.

        Args:
            hook: The method's name.
            args: Passed on to it, as `kwargs` are.
        """
        self._lite_reporter.call(hook, args, kwargs)
