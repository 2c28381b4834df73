"""Forward and weights of a model that is cut into stages."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lite.adapters.nn import buffer_table
from lite.errors import MisconfigurationException
from lite.handles import ModelHandle, plain_name, uncompiled
from lite.pieces import Piece, is_dense
from lite.runtime.job import Job

from ...common.placeholders import Placeholder
from ..layout import WholeResult
from ..model import FSDPModel
from ..subjobs import job_along
from .evaluation import Evaluation
from .forward import StageEnd, StageForward
from .stages import Slot
from .weights import StageWeights


def _of_inner(name: str) -> Any:
    return property(lambda model: getattr(model.inner, name), lambda model, value: setattr(model.inner, name, value))


class PipelineModel(ModelHandle):
    """It surrounds the handle with which the other axes have spread this stage's weights.

    Args:
        inner: That handle. Its module is the script's whole model.
        stage: This stage's part of the model.
        job: The whole job.
    """

    sharded = True
    # The core sets these, and the inner handle reads them.
    window = _of_inner("window")
    sync_paused = _of_inner("sync_paused")
    accumulating = _of_inner("accumulating")
    # These methods concern only this stage.
    sum_over_tokens = _of_inner("sum_over_tokens")
    before_backward = _of_inner("before_backward")
    after_backward = _of_inner("after_backward")
    finish_sync = _of_inner("finish_sync")
    gradients = _of_inner("gradients")
    zero_grad = _of_inner("zero_grad")
    standalone = _of_inner("standalone")
    parameter_ids = _of_inner("parameter_ids")

    def __init__(self, inner: FSDPModel, stage: StageWeights, job: Job) -> None:
        self.inner = inner
        super().__init__(inner.module, job)
        self.stage = stage
        self._channel = job_along(job, "pipeline").channel
        #: Set while `forward_backward` runs the script's `step`.
        self.stage_forward: StageForward | None = None
        self.is_whole = False
        self._is_evaluating = False

    # Forward and backward

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = uncompiled(function)  # it would break at every block, and trace the absent tensors between them
        if self.inner.trial is not None and not self.is_whole:  # now, since the inner handle gets another function
            self.inner.trial.run_once(function, args, kwargs)
        if self.stage_forward is not None and not self.stage_forward.is_last:
            return self._call_until_next_stage(self.stage_forward, function, args, kwargs)
        if self.stage_forward is not None or self.is_whole or self._is_evaluating:
            return self.inner.call(function, args, kwargs)
        self.inner.reshard()
        self._is_evaluating = True
        try:
            with Evaluation(self.module, self.stage, self._channel, self.job).running():
                return self.inner.call(function, args, kwargs)
        finally:
            self._is_evaluating = False

    def _call_until_next_stage(
        self, stage_forward: StageForward, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """To the other axes the stage's end must look like that of any forward, with an output that has a backward."""

        def run(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except StageEnd:
                return stage_forward.link_to_next_stage()

        method = MethodType(run, self.module)
        output = self.inner.call(method if inspect.ismethod(function) else method.__call__, args, kwargs)
        if stage_forward.has_ended:
            raise StageEnd
        return output

    def before_outside_step(self, optimizer: Any) -> None:
        self.refuse_if_whole("An optimizer's step")
        with self.stage.hidden():
            self.inner.before_outside_step(optimizer)

    # Whole weights

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        if self.is_whole:
            yield
            return
        if self.stage_forward is not None:
            raise MisconfigurationException("Enter `whole_weights` outside the `step` of `forward_backward`.")
        # The inner handle sees only this stage's weights when it gathers them, and when it scatters them.
        with ExitStack() as hiding, ExitStack() as inner:
            with self.stage.hidden():
                inner.enter_context(self.inner.whole_weights())
            try:
                self.stage.gather_absent()
                self.is_whole = True
                yield
            finally:
                self.is_whole = False
                self.stage.free_absent()
                hiding.enter_context(self.stage.hidden())
            self._channel.together("the end of `whole_weights`", inner.close)

    def refuse_if_whole(self, action: str) -> None:
        if self.is_whole:
            raise MisconfigurationException(
                f"{action} cannot run inside `whole_weights` in a pipeline. Leave it first."
            )

    # State

    def weights(self) -> dict[str, Any]:
        if not self.is_whole:
            self.stage.state.share_extra_state("save")
        state = self.inner.weights()
        stale = self._other_stages_buffers()
        for key, value in state.items():
            if isinstance(value, Placeholder) or plain_name(key) in stale:
                state[key] = Piece.none_of(value)
            elif is_dense(value) or isinstance(value, WholeResult):
                state[key] = Piece.all_of(value.as_subclass(Tensor))
        return state

    def _other_stages_buffers(self) -> set[str]:
        stages = self.stage.stages.state
        own_stage = self.stage.index
        names = set()
        for path, layer in self.module.named_modules(remove_duplicate=False):
            for key, buffer in buffer_table(layer).items():
                if is_dense(buffer) and stages.get(Slot(layer, key), own_stage) != own_stage:
                    names.add(plain_name(f"{path}.{key}".lstrip(".")))
        return names

    def pieces(self) -> dict[str, Piece]:
        if self.is_whole:
            return {}
        pieces = self.inner.pieces()
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if isinstance(parameter, Placeholder):
                pieces[name] = Piece.none_of(parameter)
            elif name not in pieces:
                pieces[name] = Piece.all_of(parameter)
        return pieces

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        parameters = self.module.named_parameters(remove_duplicate=False)
        absent = {plain_name(name) for name, parameter in parameters if isinstance(parameter, Placeholder)}
        self.inner.load_weights({name: value for name, value in weights.items() if plain_name(name) not in absent})

    def replicated_weights(self) -> dict[str, Tensor]:
        """Only a weight that several stages hold is compared between them."""
        with self.stage.hidden():
            own = self.inner.replicated_weights()
        tied = {weight.name for weight in self.stage.stages.weights if len(weight.stages) > 1}
        stage = self.stage.index
        weights = {}
        for key, value in own.items():
            is_tied = key.partition("[")[0] in tied
            weights[key if is_tied else f"{key} (stage {stage})"] = value
        for slot in self.stage.stages.shared_state:
            buffer = buffer_table(slot.layer).get(slot.name)
            if buffer is not None:
                name = self.stage.stages.name_of(slot)
                weights[f"{name} (a buffer that several pipeline stages use, and none may change)"] = buffer
        return weights

    def private_state(self) -> dict[str, Any]:
        with self.stage.hidden():
            return self.inner.private_state()

    def load_private_state(self, state: dict[str, Any]) -> None:
        with self.stage.hidden():
            self.inner.load_private_state(state)
