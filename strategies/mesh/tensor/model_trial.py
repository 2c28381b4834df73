"""The trial of an entire model, for a split that torch's own styles make, whose layouts Lite cannot know beforehand.

It runs without gradients, whose graph would be that of the unsplit model. A fault that is only in the gradients makes
the ranks' weights differ, which the replica check finds.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Placement

from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException
from lite.handles import plain_name

from ..modules import layers_in, tensors_among
from ..wrapping import repeated_blocks
from .axis import TensorAxis
from .copies import ModelCopy
from .dropout import DROPOUTS, SequenceDropout, draw_apart_after
from .trial import Difference, Run, Trial, split_dimension, trial_settings


class ModelTrial:
    """Made in `setup`, and run at the model's first call.

    Args:
        whole: A copy from before the model was split.
        split: A copy that is split as the model is.
        placements: How the split weights lie along the axis, by their names.
        axis: The tensor axis.
        culprit: What has split the model, in the words of an error.
        has_pipeline: Whether the model is also cut into stages.
    """

    def __init__(
        self,
        whole: ModelCopy,
        split: ModelCopy,
        placements: Mapping[str, Placement],
        axis: TensorAxis,
        culprit: str,
        has_pipeline: bool = False,
    ) -> None:
        self._copies: tuple[ModelCopy, ModelCopy] | None = whole, split
        self._placements = placements
        self._axis = axis
        self._culprit = culprit
        self._has_pipeline = has_pipeline
        self._dropout = SequenceDropout(axis)
        self.take_over_dropout(split.model)

    def take_over_dropout(self, model: nn.Module) -> None:
        """Call this before the model is given Lite's activation checkpointing."""
        covered = layers_in(self._axis.draws.covered)
        layers = {plain_name(path): layer for path, layer in model.named_modules() if layer not in covered}
        split = [layer for name, layer in layers.items() if f"{name}.weight" in self._placements]
        draw_apart_after([layer for layer in split if isinstance(layer, nn.Linear)], model, self._axis.draws)
        self._dropout.attach(layers)

    @never_compiled
    def run_once(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called before each call of the model, or of one of its methods."""
        is_method = inspect.ismethod(function)
        if self._copies is None or (is_method and not torch.is_grad_enabled()):  # such as `generate`
            return
        if not tensors_among((args, kwargs)):  # such as `init_weights`
            return
        whole, split = self._copies
        call = function.__name__ if is_method else "__call__", args, kwargs
        try:
            with trial_settings(self._axis.job.device, with_gradients=False):
                trial = Trial(whole, split, self._placements, self._axis, call)
                found, expected = trial.compare_outputs()
                self._note_parts(found, expected, split)
                trial.compare_draws()
        except Difference as difference:
            raise MisconfigurationException(
                f"{self._culprit} changes what {type(whole.model).__name__} computes: {difference}. Between a colwise "
                "and a rowwise layer each rank has only some heads or features, so reshape with -1 for the number of "
                "heads, or divide that number. Code that needs all features or the whole sequence, as a norm, a "
                "softmax or the slicing of a packed projection does, needs whole tensors: give the layer before it "
                "`output_layouts=Replicate()`."
            ) from difference.__cause__
        self._copies = None

    def _note_parts(self, found: Run, expected: Run, split: ModelCopy) -> None:
        """Which layers get a part of an activation."""
        blocks = set(repeated_blocks(split.model)) if self._has_pipeline else set()
        for name, layer in split.layers.items():
            if isinstance(layer, DROPOUTS) and name in found.inputs_of and name in expected.inputs_of:
                self._dropout.split_inputs[name] = split_dimension(found.inputs_of[name], expected.inputs_of[name])
            shapes = [(run.inputs_of.get(name), run.outputs_of.get(name)) for run in (found, expected)]
            if layer in blocks and any(self._axis.job.channel.meet("forward", shapes[0] != shapes[1])):
                raise MisconfigurationException(
                    f"{self._culprit} leaves the input or the output of {name} split, but in a pipeline the blocks "
                    "must take and return whole tensors. Use 'colwise' and 'rowwise', or leave out `pipeline`."
                )
