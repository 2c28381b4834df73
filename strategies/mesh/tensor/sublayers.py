"""Sublayers, such as an attention or an MLP, which take and return whole tensors and inside which they are split."""

from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lite.adapters.nn import parameter_table
from lite.adapters.tensors import never_compiled
from lite.errors import MisconfigurationException
from lite.integrations.transformers_checkpointing import also_in_recomputation
from lite.integrations.transformers_plans import (
    asks_for_attention_weights,
    is_from_transformers,
    passes_position_bias,
)
from lite.nested import map_leaves, walk

from ..modules import has_forward, tensors_among
from .axis import TensorAxis
from .copies import ModelCopy, placements_of
from .dropout import draw_apart_after
from .heads import repeat_key_value_heads, with_whole_position_bias
from .layers import apply_styles
from .plan import DIVIDED, GATHERED_RESULTS, HEAD_COUNTS, SPLIT_RESULTS, SUMMED, Member, Plan, Way, pattern_of
from .trial import Difference, Trial, split_dimension, trial_settings

#: The attributes in which attention layers keep the width of all their heads together. They serve for errors.
_WIDTHS = ("embed_dim", "all_head_size", "hidden_size", "inner_dim", "d_model", "dim", "n_embd")

#: The paths of a sublayer's further results that cover only this rank's heads. Each comes with the dimension
#: along which it is gathered, or None if it stays split.
SplitResults = dict[str, int | None]


def find_sublayers(model: nn.Module, plan: Plan) -> list[nn.Module]:
    """The outermost of the smallest layers that hold a colwise layer together with a rowwise one."""

    def search(layer: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
        """The sublayers in `layer`, and its planned layers that lie in none."""
        if plan.styles.get(layer) in (Way.COLWISE, Way.ROWWISE):
            return [], [layer]
        results = [search(child) for child in layer.children()]
        sublayers = [sublayer for found, _ in results for sublayer in found]
        unpaired = [inner for _, left in results for inner in left]
        ways = {plan.styles[inner] for inner in unpaired}
        if ways and not all(isinstance(plan.styles.get(inner, Way.HEADS), Way) for inner in layer.modules()):
            return sublayers, []  # with torch's own styles the script arranges the activations itself
        return ([layer], []) if has_forward(layer) and len(ways) == 2 else (sublayers, unpaired)

    sublayers, unpaired = search(model)
    for layer in unpaired:
        is_colwise = plan.styles[layer] is Way.COLWISE
        fix = "colwise_gather_output" if is_colwise else "rowwise_split_input"
        raise MisconfigurationException(
            f"`tensor_plan` makes {plan.paths[layer]} {'colwise' if is_colwise else 'rowwise'}, but no "
            f"{'rowwise layer takes its split output' if is_colwise else 'colwise layer splits its input'}. Add that "
            f"layer to the plan, or give this one the style {fix!r}."
        )
    return list(dict.fromkeys(sublayers))


class Sublayer:
    """Takes over a layer's forward, and tries the split at its first call. Made before anything is split.

    Args:
        layer: The layer.
        plan: The model's plan.
        axis: The tensor axis.
        passed: The kinds of the model's sublayers that have passed the trial.
    """

    def __init__(self, layer: nn.Module, plan: Plan, axis: TensorAxis, passed: dict[Hashable, SplitResults]) -> None:
        self._layer = layer
        self._name = plan.paths[layer] or type(layer).__name__
        self._plan = plan = plan.for_layers({inner: inner for inner in layer.modules()})
        self._axis = axis
        self._passed = passed
        self._copy = ModelCopy(layer)
        shapes = [(name, weight.shape) for name, weight in layer.named_parameters()]
        members = [(pattern_of(plan.paths[owner]), name) for owner, name in plan.summed + plan.divided]
        #: What becomes of split results. Those of transformers' layers are a cache, or weights that nobody asked for.
        self._results = plan.results.get(layer, SPLIT_RESULTS if is_from_transformers(layer) else None)
        styles = [plan.styles.get(inner) for inner in layer.modules()]
        self._kind = f"{layer!r} {shapes} {styles} {members} {self._results}"
        #: Set after a call with gradients. One without does not show which inputs need them.
        self._split_results: SplitResults | None = None
        own_forward = _prepare(layer, plan, axis)

        @wraps(own_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            paths = self._try_once(args, kwargs) if self._split_results is None else self._split_results
            output = own_forward(*args, **kwargs)
            return self._finished(output, paths) if paths else output

        layer.forward = forward
        for inner in filter(is_from_transformers, layer.modules()):
            if any(plan.styles.get(child) is Way.COLWISE for child in inner.children()):
                inner.register_forward_hook(partial(_join_if_asked, axis), with_kwargs=True, prepend=True)

    def _finished(self, output: Any, split: SplitResults) -> Any:
        if torch.compiler.is_compiling() and set(split.values()) == {None}:  # it would break the graph in every call
            return output
        paths = (str(path) for path, _ in walk(output))

        def finish(leaf: Any) -> Any:
            path = next(paths)
            if path not in split or not isinstance(leaf, Tensor):
                return leaf
            dimension = split[path]
            if dimension is None:
                return _refusing_gradients(leaf, self._name)
            return self._axis.joined(leaf, dimension, leaf.shape[dimension] * self._axis.size)

        return map_leaves(finish, output)

    @never_compiled
    def _try_once(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SplitResults:
        tensors = tensors_among((args, kwargs))
        kind = (self._kind, tuple(position for position, tensor in enumerate(tensors) if tensor.requires_grad))
        if kind not in self._passed:
            if tensors and not tensors[0].numel():  # an expert without tokens shows nothing
                return {}
            try:
                with trial_settings(self._axis.job.device, with_gradients=True):
                    self._passed[kind] = self._try(args, kwargs)
            except Difference as difference:
                raise self._refusal(difference) from difference.__cause__
        if torch.is_grad_enabled():
            self._split_results = self._passed[kind]
        return self._passed[kind]

    def _try(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SplitResults:
        split = self._copy.again()
        plan = self._plan.for_layers({original: layer for layer, original in split.originals.items()})
        split.model.forward = _prepare(split.model, plan, self._axis)
        split_weights(plan, self._axis)
        trial = Trial(self._copy.again(), split, placements_of(split.model), self._axis, ("__call__", args, kwargs))
        found, expected = trial.compare_outputs()
        whole = [path for path, output in expected.outputs.items() if found.outputs[path].shape == output.shape]
        if whole[:1] != list(expected.outputs)[:1]:
            raise Difference("its output stays split")
        trial.compare_gradients(found, expected, whole)
        with torch.no_grad():
            trial.compare_draws()
        results: SplitResults = {}
        for path, output in expected.outputs.items():
            if path not in whole:
                dimension = split_dimension(found.outputs[path].shape, output.shape)
                results[path] = dimension if self._results == GATHERED_RESULTS else None
        if results and self._results is None:
            pattern = pattern_of(self._plan.paths[self._layer])
            raise MisconfigurationException(
                f"{self._name} returns a further result that covers only this rank's heads or features. Add "
                f"{ {pattern: GATHERED_RESULTS} } to `tensor_plan` if the script needs all, as of attention weights, "
                f"or { {pattern: SPLIT_RESULTS} } if only this layer gets it back, as it does a cache."
            )
        return results

    def _refusal(self, difference: Difference) -> MisconfigurationException:
        plan = self._plan
        start = f"`tensor_plan` would change what {self._name} computes: {difference}."
        if difference.weights:
            entries = {pattern_of(f"{plan.paths[self._layer]}.{name}"): SUMMED for name in difference.weights}
            return MisconfigurationException(
                f"{start} To have the ranks add up their parts, add {entries} to the plan."
            )
        members = [(layer, name) for layer in plan.paths for name in (*HEAD_COUNTS, *_WIDTHS) if name in vars(layer)]
        entries = {pattern_of(f"{plan.paths[layer]}.{name}"): DIVIDED for layer, name in members}
        return MisconfigurationException(
            f"{start} Between a colwise and a rowwise layer each rank has only some heads or features. Reshape with -1 "
            "for the number of heads, or add to the plan those attributes by which the layer reshapes, as in "
            f"{entries or {'blocks.*.num_heads': DIVIDED}}. For code that needs all features, as a norm over them or "
            "the slicing of a packed projection does, use 'colwise_gather_output' and 'rowwise_split_input', or leave "
            "these layers out of the plan."
        )


def split_weights(plan: Plan, axis: TensorAxis) -> None:
    """Give the layers their styles, and make the attributes that the plan names describe this rank's part."""
    apply_styles(plan.styles, axis)
    for layer, name in plan.divided:
        vars(layer)[name] //= axis.size
    for attention, copies in plan.repeated.items():
        repeat_key_value_heads(attention, copies, axis)


def _prepare(layer: nn.Module, plan: Plan, axis: TensorAxis) -> Callable[..., Any]:
    """Arrange the dropout in a sublayer or its copy. Return a forward whose backward adds up the partial gradients."""
    linears = [inner for inner, style in plan.styles.items() if style in (Way.COLWISE, Way.ROWWISE)]
    draw_apart_after(linears, layer, axis.draws)
    forward = with_whole_position_bias(layer, axis) if passes_position_bias(layer) else layer.forward
    summed: list[Member] = list(dict.fromkeys(plan.summed))
    return also_in_recomputation(layer, partial(_with_summed_gradients, summed, axis), forward) if summed else forward


def _with_summed_gradients(summed: list[Member], axis: TensorAxis, forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        weights = [(parameter_table(owner), name, parameter_table(owner)[name]) for owner, name in summed]
        for table, name, weight in weights:
            if weight is not None and not hasattr(weight, "device_mesh"):
                table[name] = axis.used_in_parts(weight)
        try:
            return forward(*args, **kwargs)
        finally:
            for table, name, weight in weights:
                table[name] = weight

    return run


def _join_if_asked(axis: TensorAxis, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """transformers collects attention weights with a hook on the innermost layer, which comes after this one."""
    if not (isinstance(output, tuple) and asks_for_attention_weights(layer, kwargs)):
        return output
    position = 2 if passes_position_bias(layer) else 1
    weights = output[position]
    if not (isinstance(weights, Tensor) and weights.ndim == 4):
        return output
    return *output[:position], axis.joined(weights, 1, weights.shape[1] * axis.size), *output[position + 1 :]


def _refusing_gradients(result: Tensor, layer_name: str) -> Tensor:
    """A loss on one rank's heads would be another on each rank, and their gradients would be added up."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is None:  # an engine's hooks around the block pass one on for each of its outputs
            return
        raise MisconfigurationException(
            f"The loss depends on a further result of {layer_name}, such as its attention weights, of which each rank "
            "along the tensor axis has only some heads. Give a layer of your own the style "
            f"{GATHERED_RESULTS!r}, leave it out of `tensor_plan`, or use the shard axis."
        )

    if not result.requires_grad:
        return result
    alias = result.view_as(result)
    alias.register_hook(refuse)
    return alias
