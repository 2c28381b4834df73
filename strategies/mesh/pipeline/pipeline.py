"""The pipeline of one job: it cuts models, and runs windows through their stages."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.patches import temporarily
from lite.handles import ModelHandle, OptimizerHandle
from lite.runtime.job import Job
from lite.strategy import MicroBatches
from lite.train.registry import Registry

from ..model import FSDPModel
from .forward import StageForward, StageView
from .links import CALL, Link
from .model import PipelineModel
from .optimizer import PipelineOptimizer
from .schedule import Links, Schedule
from .shared_weights import Tied, Ties, WindowCopies
from .stages import cut_into_stages
from .weights import StageWeights

#: The first windows are checked in full, and after them one in each interval.
_FIRST_WINDOWS = 2
_INTERVAL = 64


class Pipeline:
    """All ranks make it together.

    Args:
        job: The whole job.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stage_count = job.mesh.size("pipeline")
        self._all_stages = tuple(range(self._stage_count))
        self._links = _connect(job)
        self._ties = Ties(job)
        self._ties.connect(self._all_stages)
        self._models: Registry[PipelineModel] = Registry()
        self._model_count = 0
        self._optimizers: Registry[PipelineOptimizer] = Registry()
        #: How many windows each `step` has had, in each mode of the models.
        self._windows: Counter[Any] = Counter()

    def setup_model(
        self, module: nn.Module, first_blocks: Sequence[str] | None, spread_stage: Callable[[nn.Module], ModelHandle]
    ) -> ModelHandle:
        """Cut the model, and have `spread_stage` apply the other axes to what this stage keeps."""
        job = self._job
        stages = job.channel.together("setup", lambda: cut_into_stages(module, self._stage_count, first_blocks))
        for holders in sorted({weight.stages for weight in stages.weights if len(weight.stages) > 1}):
            self._ties.connect(holders)
        stage = StageWeights(stages, job)
        stage.keep_own_weights()
        with stage.hidden():
            inner = spread_stage(module)
        assert isinstance(inner, FSDPModel)
        model = PipelineModel(inner, stage, job)
        self._models.add(model)
        self._model_count += 1
        self._windows.clear()
        return model

    def setup_optimizer(self, inner: OptimizerHandle) -> OptimizerHandle:
        optimizer = PipelineOptimizer(inner, self._job, self._models)
        self._optimizers.add(optimizer)
        return optimizer

    def forward_backward(self, batches: MicroBatches) -> Tensor:
        """As `Strategy.forward_backward`."""
        batches.initialize_models()
        models = self._common_models()
        for model in models:
            model.refuse_if_whole("`forward_backward`")
        trains = torch.is_grad_enabled()
        kind = (batches.code, trains, *(model.module.training for model in models))
        self._windows[kind] += 1
        count = self._windows[kind]
        checks = count <= _FIRST_WINDOWS or count % _INTERVAL == 0
        stages = [model.stage for model in models]
        copies = [WindowCopies(stage, kind, self._job) for stage in stages]
        tied = self._tied() if trains else {}
        with self._ties.summing(tied):
            with ExitStack() as stack:
                for stage, own in zip(stages, copies, strict=True):
                    stack.enter_context(stage.replaced(own.copies))
                    stack.enter_context(stage.state.during_window(checks))
                view = StageView(self._job, stages)
                loss = Schedule(batches, view, self._links, self._running, checks).run()
            if trains and (tied or any(own.weights for own in copies)):
                for model in models:
                    model.finish_sync()
                for optimizer in self._optimizers:
                    if optimizer.loose:
                        optimizer.finish_sync()
        for stage, own in zip(stages, copies, strict=True):
            own.return_gradients(view.checks)
            stage.refuse_gradient_hooks([*stage.tied, *own.weights] if trains else [])
            stage.after_window(trains)
        view.checks.run()
        return loss * self._stage_count  # the other stages' is 0

    def _common_models(self) -> list[PipelineModel]:
        """A model that the script has dropped may be freed on some ranks only, and must not start an exchange."""
        models = self._models.numbered()
        if self._model_count == 1 and self._windows:  # the usual case, once it has begun, needs no meeting
            return list(models.values())
        reports = self._job.channel.meet(CALL, set(models))
        return [model for number, model in models.items() if all(number in report for report in reports)]

    def _tied(self) -> Tied:
        tied: Tied = {}
        for number, model in self._models.numbered().items():
            for weight in model.stage.tied:
                tied.setdefault(weight.stages, {})[f"{weight.name} of model {number}"] = weight.tensor
        seen = set()
        for number, optimizer in self._optimizers.numbered().items():
            for position, parameter in enumerate(optimizer.loose):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    tied.setdefault(self._all_stages, {})[f"parameter {position} of optimizer {number}"] = parameter
        return tied

    def _running(self, stage_forward: StageForward) -> AbstractContextManager[None]:
        return temporarily((vars(model), "stage_forward", stage_forward) for model in self._models)


def _connect(job: Job) -> Links:
    after = {stage: Link.after_stage(job, stage) for stage in range(job.mesh.size("pipeline") - 1)}
    stage = job.mesh.index("pipeline")
    from_earlier, to_earlier = after.get(stage - 1, (None, None))
    to_later, from_later = after.get(stage, (None, None))
    return Links(from_earlier, to_later, from_later, to_earlier)
