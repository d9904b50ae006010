"""Find the best policy from recorded results: `from guardrail.tuning import tune`."""

from guardrail.tuning.report import Tuning, tune

__all__ = ["Tuning", "tune"]
