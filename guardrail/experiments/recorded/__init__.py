"""Compare policies on runs that are already recorded, with no model."""

from guardrail.experiments.recorded.compare import CONTROL, compare_recorded

__all__ = ["CONTROL", "compare_recorded"]
