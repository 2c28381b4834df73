"""One stage's weights of a model, and what is in the place of the others."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lite.adapters.nn import buffer_table, forward_hooks, parameter_table
from lite.adapters.patches import temporarily
from lite.adapters.tensors import gradient_hooks, without_subclass_overrides
from lite.collectives.packing import to_bytes
from lite.runtime.job import Job
from lite.tensors.pages import release_file_pages, release_freed_memory

from ...common.placeholders import drop_values, new_placeholder, seal, unseal
from ..axes import STAGE_AXES
from ..operations import ON_THE_GRADIENT
from ..subjobs import job_along
from .absent import absent_tensor, cannot_be_cut
from .links import broadcast
from .stages import Stages, Weight
from .state import StageState


class StageWeights:
    """The other stages' weights stay in the model as placeholders, so that all ranks have the same names and order.

    Args:
        stages: The model's cut.
        job: The job.
    """

    def __init__(self, stages: Stages, job: Job) -> None:
        self.stages = stages
        self.index = job.mesh.index("pipeline")
        self.job = job
        #: The script's own parameters, which the other axes may replace in the model.
        self._originals = {weight: weight.tensor for weight in stages.weights}
        self.absent = {weight: tensor for weight, tensor in self._originals.items() if self.index not in weight.stages}
        #: The weights that this stage holds together with others.
        self.tied = [weight for weight in stages.weights if self.index in weight.stages and len(weight.stages) > 1]
        inside = stages.inside_blocks
        self.outside_blocks = [
            weight for weight in stages.weights if any(slot.layer not in inside for slot in weight.slots)
        ]
        #: For each kind of window, the weights that its first one has used on a stage that does not hold them.
        self.used_elsewhere: dict[Any, list[Weight]] = {}
        #: Taken before the engines add theirs.
        self.has_hooks = any(forward_hooks(layer)[1] for layer in stages.parts)
        self.state = StageState(stages, job)
        self._absent_gradients: dict[Weight, Tensor] = {}

    def keep_own_weights(self) -> None:
        """Start from the first stage's values, and free the other stages' weights. All ranks call this together."""
        for weight in self.stages.weights:
            if weight.stages != (0,):
                self._take_from_first_stage(weight.tensor, is_kept=weight not in self.absent)
            if weight in self.absent:
                self._free(weight)
        for (layer, name), stage in self.stages.state.items():
            buffer = buffer_table(layer).get(name)
            if stage != 0 and buffer is not None:
                self._take_from_first_stage(buffer, is_kept=True)
        release_freed_memory()

    def gather_absent(self) -> None:
        """Fill the placeholders with the other stages' weights and gradients, which must be whole there."""
        call = "whole_weights"
        weights = self.stages.weights
        channel = job_along(self.job, "pipeline").channel
        has_gradient = channel.meet(call, [weight.tensor.grad is not None for weight in weights])
        self.state.share(call)
        for position, weight in enumerate(weights):
            parameter = weight.tensor
            source = weight.stages[0]
            sent: list[Tensor] = [parameter]
            if has_gradient[source][position]:
                sent.append(parameter if parameter.grad is None else parameter.grad)
            values = [broadcast([tensor], source, self.job)[0] for tensor in sent]
            if weight in self.absent:
                unseal(parameter)
                parameter.grad = None
                parameter.data = values[0].clone()  # in memory of its own, as `save_pretrained` expects
                parameter.grad = values[1] if len(values) > 1 else None

    def free_absent(self) -> None:
        for weight, parameter in self.absent.items():
            if isinstance(weight.tensor, nn.Parameter):  # the script may have put another in its place
                parameter.requires_grad = weight.tensor.requires_grad
            self._free(weight)

    def _free(self, weight: Weight) -> None:
        parameter = self.absent[weight]
        unseal(parameter)
        parameter.grad = None
        drop_values(parameter, self.job.device)
        where = f"{weight.name} is on pipeline stage {weight.stages[0]}, and not on rank {self.job.mesh.rank}."
        advice = (
            "Outside the model's forward, use it inside `with lite.whole_weights(model):` on all ranks. For a penalty "
            "on the weights, use the optimizer's `weight_decay`."
        )
        seal(parameter, f"{where} {advice}", allowed=ON_THE_GRADIENT)  # as in a loop over `model.parameters()`
        self._absent_gradients[weight] = new_placeholder(
            parameter,
            f"The gradient of {where} Clip with `lite.clip_gradients`, pass every optimizer to `setup`, and look at "
            "gradients inside `with lite.whole_weights(model):` on all ranks.",
        )
        for layer, name in weight.slots:
            parameter_table(layer)[name] = parameter

    def refuse_gradient_hooks(self, weights: Iterable[Weight]) -> None:
        """For weights that several stages use. A hook would see only one stage's part of the gradient."""
        for weight in weights:
            with without_subclass_overrides():
                tables = [*gradient_hooks(self._originals[weight]), *gradient_hooks(weight.tensor)]
            hooks = [getattr(hook, "func", hook) for table in tables for hook in table.values()]
            if not all(str(getattr(hook, "__module__", "")).startswith("lite.") for hook in hooks):
                raise cannot_be_cut(
                    f"{weight.name} has a gradient hook, but several stages each compute a part of its gradient",
                    "Read or change that gradient after `forward_backward`, inside `with lite.whole_weights(model):`.",
                )

    def after_window(self, has_gradients: bool) -> None:
        """Without a gradient in its place, a norm over all parameters would silently be that of one stage."""
        with without_subclass_overrides():
            for weight, parameter in self.absent.items():
                if has_gradients and parameter.requires_grad and parameter.grad is None:
                    parameter.grad = self._absent_gradients[weight]

    def replaced(self, replacements: Mapping[Weight, Any]) -> AbstractContextManager[None]:
        return temporarily(
            (parameter_table(layer), name, tensor)
            for weight, tensor in replacements.items()
            for layer, name in weight.slots
        )

    def hidden(self) -> AbstractContextManager[None]:
        """Inside, the model has only this stage's weights, which is how the other axes are to see it."""
        return self.replaced(dict.fromkeys(self.absent))

    def as_absent_tensors(self, weights: Iterable[Weight]) -> AbstractContextManager[None]:
        """Inside, the model's code can compute on these weights, which are absent."""
        tensors = {}
        with without_subclass_overrides():
            for weight in weights:
                absent = self.absent[weight]
                origin = f"the weight {weight.name} (which stage {weight.stages[0]} holds, by order of definition)"
                tensors[weight] = absent_tensor(absent.shape, absent.dtype, self.job.device, origin)
                vars(tensors[weight])["is_weight"] = True
        return self.replaced(tensors)

    # From the stage that has them to all

    def copies_of(self, tensors: Mapping[Weight, Tensor]) -> dict[Weight, Tensor]:
        """The whole values of those of these weights that this stage lacks. All stages call this together."""
        missed_somewhere = [weight for weight in tensors if len(weight.stages) < self.job.mesh.size("pipeline")]
        copies: dict[Weight, Tensor] = {}
        for source in sorted({weight.stages[0] for weight in missed_somewhere}):
            sent = [weight for weight in missed_somewhere if weight.stages[0] == source]
            values = broadcast([tensors[weight] for weight in sent], source, self.job)
            copies |= {weight: tensor for weight, tensor in zip(sent, values, strict=True) if weight in self.absent}
        return copies

    def _take_from_first_stage(self, tensor: Tensor, is_kept: bool) -> None:
        """Only the stages' first ranks need to: the others follow them later."""
        mesh = self.job.mesh
        if tensor.layout != torch.strided or mesh.index(*STAGE_AXES) != 0:
            return
        if self.index == 0:
            values = tensor.detach().to(self.job.device).contiguous()
        else:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.job.device)
        dist.broadcast(to_bytes(values), group=mesh.group("pipeline"), group_src=0)
        # A write would bring a weight into memory that lies in a file, or that has no values yet.
        if is_kept and not torch.equal(to_bytes(tensor), to_bytes(values).to(tensor.device)):
            tensor.data.copy_(values)
        release_file_pages(tensor.data_ptr(), tensor.nbytes)
