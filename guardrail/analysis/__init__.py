"""Where recorded runs diverge, and whether it matters."""

from guardrail.analysis.difference import Difference, diff
from guardrail.analysis.export import export_dpo, export_rewards
from guardrail.analysis.report import Analysis, analyze

__all__ = ["Analysis", "Difference", "analyze", "diff", "export_dpo", "export_rewards"]
