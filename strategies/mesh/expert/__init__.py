"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to theirs."""

from .axis import ExpertAxis, check_expert_size
from .layer import SpreadExperts
from .plan import ExpertPlan, check_expert_plan, resolve_expert_plan

__all__ = ["ExpertAxis", "ExpertPlan", "SpreadExperts", "check_expert_plan", "check_expert_size", "resolve_expert_plan"]
