"""One parameter of a sharded model, in its three forms."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from lite.adapters.nn import parameter_table
from lite.adapters.storage import weak_storage
from lite.adapters.tensors import gradient_hooks, in_backward, without_subclass_overrides
from lite.errors import MisconfigurationException
from lite.integrations.bitsandbytes import is_4bit
from lite.runtime.job import Job
from lite.tensors.aliases import StaleViews

from ..common.placeholders import drop_values, new_placeholder
from .adapter import FSDPParameter, FSDPUnit, local_tensor, spread_like
from .layout import gather, is_split, own_box, plain_part, split_like
from .no_shard import NoShardParameter, NoShardUnit
from .operations import HOOK_TABLES, ON_THE_GRADIENT, WITHOUT_VALUES
from .references import redirect, stop_redirecting
from .sharded_tensor import guard, stand_for
from .writes import GatheredWrites

Engine = FSDPUnit | NoShardUnit

#: The gathered parameter is freed before anything that these return would be used.
_NOT_ON_THE_GATHERED = {*ON_THE_GRADIENT, "deepcopy", "pickle", "repr"}
#: Nor would the script's alias follow the training, if it is taken between a forward and its backward.
_ALIASES = {"data", "detach"}
#: What layers do with a weight that is split along the tensor axis. For all else a bare DTensor is not to be trusted.
_ON_A_SPLIT_WEIGHT = {*WITHOUT_VALUES, "linear", "embedding", "matmul", "addmm", "view_as"}


class ShardedParameter:
    """Keeps a parameter's forms in step, so that the script can treat them as the one that it knows.

    - `shard` has this rank's rows. Optimizers step it, and it stands in the model between passes.
    - `gathered` stands in the model while its unit computes. Gradients wait on it until they are reduced.
      If the tensor axis splits the parameter, it is a DTensor that holds this rank's part.
    - `original` is the script's own from before `setup`. It keeps the hooks, and has values inside `whole_weights`.

    Args:
        name: Its name in the model.
        record: The engine's record of it.
        original: The script's parameter.
        engine: That of its unit.
        root: That of the model's outermost unit.
        stale_views: Those of the model.
        job: The job.
    """

    def __init__(
        self,
        name: str,
        record: FSDPParameter | NoShardParameter,
        original: nn.Parameter,
        engine: Engine,
        root: Engine,
        stale_views: StaleViews,
        job: Job,
    ) -> None:
        self.name = name
        self.record = record
        self.engine = engine
        self.root = root
        self.stale_views = stale_views
        self.shard = record.shard
        self.gathered = record.gathered
        self.shape = self.shard.shape
        self.dtype = self.shard.dtype
        #: Whether the gathered form is still split, along the tensor axis.
        self.stays_split = is_split(self.gathered)
        self.writes = GatheredWrites(name, self.gathered, self.shard)
        #: How often the script has written to the shard. A rank that differs here has changed only its own rows.
        self.shard_writes = 0
        #: Whether code other than a forward has had the gathered values.
        self.may_have_views = False
        self.job = job
        self._tables = [(parameter_table(layer), key) for layer, key in record.holders]
        self._relays_later_hooks = False

        vars(self.shard).update(vars(original))  # marks such as `no_weight_decay`
        guard(self.shard, job, self)
        stand_for(self.gathered, self.shard)
        if is_4bit(original):  # PEFT knows such a weight by its class
            self.gathered.__class__ = type(original)
        self.resolve_gathered = self._resolver(ShardedParameter._for_gathered)
        redirect(self.gathered, self.resolve_gathered)
        self.retire(original)

    # Which form is in use

    def retire(self, original: nn.Parameter) -> None:
        """Free a whole parameter, and let it stand for this one from now on."""
        self.original = original
        #: True inside `whole_weights`.
        self.is_whole = False
        if is_4bit(original):  # its scales are among its attributes, and a merge of adapters makes new ones
            vars(self.shard).update(vars(original))
            vars(self.gathered).update(vars(original))
        if original.requires_grad:  # this node outlives the call only if a pending graph holds it
            with torch.inference_mode(False):
                accumulator = get_gradient_edge(original).node
            accumulator.register_prehook(partial(_require_whole, weakref.ref(self)))
        original.grad = None
        drop_values(original)
        redirect(original, self._resolver(ShardedParameter._for_original))
        self._relay_later_hooks()

    def revive(self, values: Tensor, gradient: Tensor | None) -> None:
        """Put the original back into the model, with whole values."""
        stop_redirecting(self.original)
        self.original.data = values
        self.whole_storage = weak_storage(values.untyped_storage())
        self.original.requires_grad_(self.shard.requires_grad)
        self.original.grad = gradient
        self.is_whole = True
        self.put_in_model(self.original)

    def put_in_model(self, form: Tensor) -> None:
        for table, key in self._tables:
            table[key] = form

    def check_in_model(self, form: Tensor) -> None:
        """FSDP would overwrite another tensor in the parameter's place, and go on with the shard's old memory."""
        for table, key in self._tables:
            if table.get(key) is not form:
                raise MisconfigurationException(
                    f"{self.name} was replaced or removed after `setup`, which its shards cannot follow. For new "
                    "values, replace it inside `with lite.whole_weights(model):`. Make other changes before `setup`. "
                    "For `functional_call`, use `strategy='ddp'`."
                )
        rows = local_tensor(self.shard)
        if rows.untyped_storage() is not self.record.source.untyped_storage() or rows.dtype != self.dtype:
            raise MisconfigurationException(
                f"{self.name} was moved or converted after `setup`, which its shards cannot follow. Convert the model "
                "before `setup`, convert a copy made inside `whole_weights`, or use `strategy='ddp'`."
            )

    # Writes

    def before_free(self) -> None:
        """Keep what has been done to the gathered form."""
        if self.gathered.requires_grad != self.shard.requires_grad:
            self.set_requires_grad(self.gathered.requires_grad)
        try:
            self.writes.before_free()
        finally:
            if isinstance(self.record, FSDPParameter):
                self._renew_buffer(self.record)
        self.check_in_model(self.gathered)

    def _renew_buffer(self, record: FSDPParameter) -> None:
        """FSDP frees memory by resizing it. That would break the script's views, and NumPy forbids it."""
        is_replaced = self.writes.is_replaced
        if is_replaced or self.may_have_views or not self.writes.values.untyped_storage().resizable():
            earlier = weak_storage(self.writes.values.untyped_storage())
            record.renew_buffer(self.writes.values.shape)
            self.writes.follow_new_memory()
            self.may_have_views = False
            if not is_replaced:  # otherwise a view is a copy in plain PyTorch too
                self.stale_views.add(self.name, earlier)

    def before_write(self) -> None:
        """The script is about to change the shard's values."""
        if self.is_whole or (self._is_in_use and not isinstance(self.gathered, DTensor)):
            raise MisconfigurationException(
                f"{self.name} is gathered just now, so a write to its shard would be lost. Write to the parameter that "
                "the model holds at this moment, inside `whole_weights` or the model's method."
            )
        self.engine.release()
        self.shard_writes += 1

    def after_write(self) -> None:
        """A forward or another method has written to the shard of a weight on the tensor axis."""
        if self._is_in_use and isinstance(self.record, FSDPParameter):  # otherwise the two forms share their memory
            self.job.channel.meet(f"a write to {self.name} in a method of the model")
            with without_subclass_overrides():
                values = gather(self.shard, self.job.device)
                self.writes.values.data.copy_(own_box(self.gathered).of(values))

    @property
    def _is_in_use(self) -> bool:
        return self.engine.is_in_forward and self.engine.is_gathered

    def comparable_parts(self) -> dict[str, Tensor]:
        """For the replica check: ranks that use the same key must hold the same values."""
        with without_subclass_overrides():
            when = "as written in forward passes or in a `whole_weights` that raised"
            parts = {f"{self.name}{_own_slices(self.gathered)}, {when}": self.writes.changes}
            if self.job.mesh.size("replicate", "tensor") > 1:
                parts[f"{self.name}{_own_slices(self.shard)}"] = local_tensor(self.shard)
        return parts

    # References

    def _resolver(self, choose: Callable[["ShardedParameter", str], Tensor]) -> Callable[[str], Tensor]:
        """It holds this object weakly: a list of parameters must not keep a dropped model's other parts alive."""
        reference = weakref.ref(self)
        shard = self.shard

        def resolve(operation: str) -> Tensor:
            parameter = reference()
            return shard if parameter is None else choose(parameter, operation)

        return resolve

    def _for_original(self, operation: str) -> Tensor:
        if self.is_whole or operation in HOOK_TABLES:
            return self.original
        is_kept_alias = operation in _ALIASES and not self.engine.is_in_forward
        is_untrusted = self.stays_split and operation not in _ON_A_SPLIT_WEIGHT
        if not self.engine.is_gathered or operation in _NOT_ON_THE_GATHERED or is_kept_alias or is_untrusted:
            return self.shard  # type: ignore[no-any-return]
        if operation not in WITHOUT_VALUES:
            self.may_have_views = True
        return self.gathered

    def _for_gathered(self, operation: str) -> Tensor:
        return self.gathered if in_backward() else self._for_original(operation)  # FSDP itself asks in the backward

    # Gradients

    @property
    def gradient(self) -> Any:
        """This rank's rows of the gradient that has been reduced."""
        with without_subclass_overrides():
            return self.shard.grad

    @property
    def local_gradient(self) -> Tensor | None:
        """This rank's own whole gradient, from backward passes that did not reduce it."""
        with without_subclass_overrides():
            return self.gathered.grad

    def set_gradient(self, gradient: Tensor | None, unreduced: Tensor | None = None) -> None:
        """`gradient` may be whole or a shard."""
        sharded = None if gradient is None else split_like(self.shard, gradient, self.dtype)
        with without_subclass_overrides():
            self.shard.grad = sharded
            self.gathered.grad = unreduced

    def pending_gradients(self) -> tuple[Tensor | None, Tensor | None]:
        """For a checkpoint: this rank's values of the reduced and of the local gradient."""
        reduced, local = self.gradient, self.local_gradient
        return None if reduced is None else local_tensor(reduced), None if local is None else plain_part(local)

    def load_pending_gradients(self, rows: Tensor | None, local: Tensor | None) -> None:
        is_part = rows is not None and rows.shape != self.shape  # older checkpoints have whole experts under `tensor`
        self.set_gradient(
            spread_like(self.shard, rows) if rows is not None and is_part else rows,
            None if local is None else self.like_gathered(local.to(self.job.device, copy=True)),
        )

    def like_gathered(self, local: Tensor) -> Tensor:
        """A tensor that is laid out as the gathered form is, from this rank's values."""
        return spread_like(self.gathered, local) if isinstance(self.gathered, DTensor) else local

    def give_zero_gradient(self) -> None:
        """For a reduction in which other ranks may have a gradient."""
        if not self._relays_later_hooks:  # such a hook would take the zeros for a use
            self.gathered.grad = self._zero_gradient()

    def _zero_gradient(self) -> Tensor:
        dtype = getattr(self.gathered, "grad_dtype", None)  # float32 for a weight that is gathered in half precision
        return self.like_gathered(torch.zeros_like(self.writes.values, dtype=dtype))

    def set_requires_grad(self, requires_grad: bool) -> None:
        with without_subclass_overrides():
            self.shard.requires_grad = requires_grad
            self.gathered.requires_grad = requires_grad

    def run_on_gradient(self, operation: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of `ON_THE_GRADIENT`, which the script has called on the shard."""
        if operation == "grad":
            return self._visible_gradient()
        if operation == "grad=":
            return self._assign_gradient(*args)
        if operation in ("requires_grad=", "requires_grad_"):
            self.set_requires_grad(args[0] if args else kwargs.get("requires_grad", True))
            return self.shard
        with without_subclass_overrides():
            if operation == "register_post_accumulate_grad_hook":  # FSDP calls these after its reduction
                return self.shard.register_post_accumulate_grad_hook(*args, **kwargs)
            self.original.requires_grad = self.shard.requires_grad
            return self.original.register_hook(*args, **kwargs)

    def _visible_gradient(self) -> Tensor | None:
        if self.local_gradient is not None and not in_backward():
            message = (
                f"The gradient of {self.name} has not been exchanged yet, as after `no_backward_sync`. "
                "Clip with `lite.clip_gradients`, or use it inside `whole_weights`."
            )
            return new_placeholder(local_tensor(self.shard), message, self.shape)
        gradient: Tensor | None = self.gradient
        guard(gradient, self.job)
        return gradient

    def _assign_gradient(self, gradient: Tensor | None = None) -> None:
        if gradient is not None and gradient.shape != self.shape:
            raise RuntimeError(f"A gradient of shape {tuple(gradient.shape)} does not fit {self.name}.")
        if gradient is not None and not hasattr(gradient, "device_mesh"):
            gradient = split_like(self.shard, gradient.clone(), self.dtype)
        with without_subclass_overrides():
            self.shard.grad = gradient
            if not in_backward():
                self.gathered.grad = None

    # Hooks

    def run_hooks(self) -> None:
        """Autograd never sees the original, so its hooks run here. The first of them averages over the ranks."""
        with without_subclass_overrides():
            local = self.gathered.grad
            local = self._zero_gradient() if local is None else local
        gradient = gather(local, local.device) if isinstance(local, DTensor) else local
        for hook in list(gradient_hooks(self.original)[0].values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        with without_subclass_overrides():
            gathered: Any = self.gathered
            gathered.grad = split_like(gathered, gradient) if isinstance(local, DTensor) else gradient

    def _relay_later_hooks(self) -> None:
        """FSDP calls the shard's post-accumulate hooks after its reduction."""
        with without_subclass_overrides():
            if gradient_hooks(self.original)[1] and not self._relays_later_hooks:
                self._relays_later_hooks = True
                requires_grad = self.shard.requires_grad
                self.shard.requires_grad = True  # a frozen parameter takes no hooks, and this one may thaw
                self.shard.register_post_accumulate_grad_hook(partial(_run_later_hooks, weakref.ref(self)))
                self.shard.requires_grad = requires_grad


def _own_slices(tensor: Tensor) -> str:
    """This rank's part of a DTensor, as a script would index it."""
    if not isinstance(tensor, DTensor):
        return ""
    box = own_box(tensor)
    slices = [f"{start}:{stop}" for start, stop in zip(box.offsets, box.ends, strict=True)]
    has_whole_rows = box.sizes[1:] == tuple(tensor.shape[1:])
    return f"[{', '.join(slices[:1] if has_whole_rows else slices)}]"


def _run_later_hooks(reference: "weakref.ref[ShardedParameter]", shard: Tensor) -> None:
    parameter = reference()
    if parameter is None:
        return
    for hook in list(gradient_hooks(parameter.original)[1].values()):
        hook(parameter.original)  # a hook often looks up an optimizer by the parameter that it was registered on


def _require_whole(reference: "weakref.ref[ShardedParameter]", gradients: Any) -> None:
    parameter = reference()
    if parameter is not None and not parameter.is_whole:
        raise MisconfigurationException(
            f"This loss was computed from the whole {parameter.name}, before `setup` or inside `whole_weights`, and "
            "that has been sharded since. Run the forward and its backward both inside or both outside."
        )
