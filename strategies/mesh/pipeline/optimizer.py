"""Step, clipping and state of an optimizer whose parameters are on several stages."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, OptimizerHandle
from lite.runtime.job import Job
from lite.train.registry import Registry

from ...common.placeholders import new_placeholder
from ...common.probe import StepScope, step_fits
from ...common.replicas import copy_from_rank_zero
from ...common.sharding import entries_of_all_ranks
from ..layout import local_gradients
from ..subjobs import job_along
from .model import PipelineModel

_ABSENT_STATE = (
    "This is the optimizer state of a weight on another pipeline stage. Save the optimizer itself, as in "
    "`save({'optimizer': optimizer}, path)`."
)


class PipelineOptimizer(OptimizerHandle):
    """The groups keep all stages' parameters, as in one process. The other axes' handle sees only this stage's.

    Args:
        inner: That handle, of the same optimizer.
        job: The whole job.
        job_models: All of its models.
    """

    sharded = True

    def __init__(self, inner: OptimizerHandle, job: Job, job_models: Registry[PipelineModel]) -> None:
        super().__init__(inner.optimizer, job)
        self._inner = inner
        self._job_models = job_models
        self._channel = job_along(job, "pipeline").channel
        self._absent_ids: set[int] = set()
        #: The parameters that are in no stage, such as a loss's temperature. All stages hold them.
        self.loose: list[Tensor] = []
        if not step_fits(self.optimizer, StepScope.TENSOR, job, "mesh"):
            raise MisconfigurationException(
                f"A pipeline cannot run {type(self.optimizer).__name__}: its step needs all gradients, and each stage "
                "has only its own. Use another optimizer, or `strategy='ddp'`."
            )

    @property
    def copies(self) -> int:
        return self._inner.copies

    # Parameters

    def attach(self, model: ModelHandle) -> None:
        assert isinstance(model, PipelineModel)
        self.models.append(model)
        self._find_absent()
        with self._own_parameters():
            self._inner.attach(model.inner)

    def add_param_group(self, group: dict[str, Any]) -> None:
        self._inner.add_param_group(group)

    def after_linking(self) -> None:
        self._find_absent()
        self._inner.window = self.window
        with self._own_parameters(), ExitStack() as stack:
            for model in self._job_models:
                stack.enter_context(model.stage.hidden())
            self._inner.after_linking()
        placed = {id(weight.tensor) for model in self._job_models for weight in model.stage.stages.weights}
        known = set(map(id, self.loose))
        self.loose = [parameter for parameter in self.parameters() if id(parameter) not in placed]
        if self.models:  # before that, they may belong to a model that is about to be set up
            new = [parameter for parameter in self.loose if id(parameter) not in known]
            copy_from_rank_zero(new, self.job, along=["pipeline"])

    def _find_absent(self) -> None:
        absent = [parameter for model in self._job_models for parameter in model.stage.absent.values()]
        self._absent_ids = set(map(id, absent))
        for parameter in absent:
            self.optimizer.state.pop(parameter, None)  # Adagrad has state from the start

    @contextmanager
    def _own_parameters(self) -> Iterator[None]:
        """Inside, the other stages' parameters are not in the groups."""
        absent = self._absent_ids
        removed = []
        for group in self.optimizer.param_groups:
            parameters = group["params"]
            removed.append([(position, given) for position, given in enumerate(parameters) if id(given) in absent])
            parameters[:] = [parameter for parameter in parameters if id(parameter) not in absent]
        try:
            yield
        finally:
            for group, entries in zip(self.optimizer.param_groups, removed, strict=False):  # a load makes new groups
                for position, parameter in entries:
                    group["params"].insert(position, parameter)

    # Gradients and the step

    def finish_sync(self) -> None:
        self._refuse_if_whole("An optimizer's step, or clipping,")
        with self._own_parameters():
            if self._inner.exchanges_in_step:  # this differs between stages, so the core cannot have all ranks meet
                self._inner.job.channel.meet("optimizer.step")
            self._inner.finish_sync()

    def gradients(self) -> list[Tensor]:
        with self._own_parameters():
            return self._inner.gradients()

    def counted_gradients(self) -> list[Tensor]:
        """Of the stages that hold a weight, the first counts it."""
        stage = self.job.mesh.index("pipeline")
        repeated = list(self.loose) if stage != 0 else []
        for model in self._job_models:
            repeated += [weight.tensor for weight in model.stage.tied if weight.stages[0] != stage]
        addresses = {gradient.data_ptr() for gradient in local_gradients(repeated)}
        with self._own_parameters():
            return [gradient for gradient in self._inner.counted_gradients() if gradient.data_ptr() not in addresses]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        with self._own_parameters():
            self._inner.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        with self._own_parameters():
            return self._inner.step(closure, **kwargs)

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._refuse_if_whole("A method of an optimizer")
        with self._own_parameters():
            return self._inner.call(method, args, kwargs)

    def _refuse_if_whole(self, action: str) -> None:
        for model in self._job_models:
            if model in self.models:
                model.refuse_if_whole(action)

    # State

    def state_dict(self) -> dict[str, Any]:
        """The other stages' entries cannot be saved, so that nobody takes this for the whole state."""
        state = self._inner.state_dict()
        for index, parameter in enumerate(self.parameters()):
            if id(parameter) in self._absent_ids:
                state["state"][index] = {"absent": new_placeholder(parameter, _ABSENT_STATE)}
        return state

    def state(self) -> dict[str, Any]:
        state = self._inner.state()
        entries = entries_of_all_ranks(state["state"], self._channel)
        return state | {"state": dict(sorted(entries.items()))}

    def load_state(self, state: dict[str, Any]) -> None:
        indices = [index for group in state["param_groups"] for index in group["params"]]
        pairs = zip(indices, self.parameters(), strict=False)
        absent = {index for index, parameter in pairs if id(parameter) in self._absent_ids}
        entries = {index: entry for index, entry in state["state"].items() if index not in absent}
        groups = []
        for group in state["param_groups"]:
            groups.append(group | {"params": [index for index in group["params"] if index not in absent]})
        with self._own_parameters():
            self._inner.load_state(state | {"param_groups": groups, "state": entries})
