"""The parallelism along the mesh's "tensor" axis: ranks with the same samples each compute a part of a layer."""

from .axis import TensorAxis
from .copies import ModelCopy
from .model_trial import ModelTrial
from .peers import Peers
from .plan import Plan, check_plan, resolve_plan
from .split import Templates, split_layers, trial_of_plan

__all__ = [
    "ModelCopy",
    "ModelTrial",
    "Peers",
    "Plan",
    "Templates",
    "TensorAxis",
    "check_plan",
    "resolve_plan",
    "split_layers",
    "trial_of_plan",
]
