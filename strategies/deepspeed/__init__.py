"""ZeRO stages 1 to 3, on DeepSpeed's engine."""

from .strategy import DeepSpeedStrategy

__all__ = ["DeepSpeedStrategy"]
