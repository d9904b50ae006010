"""Attempts at a task: verifying them, and choosing among them."""

from guardrail.attempts.attempt import Attempt, Cache, Context, Ending, RuleStop, Verifier, Verifiers
from guardrail.attempts.choice import Ranking, Selector, best, named_selectors
from guardrail.trajectory.verdict import Result, Verdict

__all__ = [
    "Attempt",
    "Cache",
    "Context",
    "Ending",
    "Ranking",
    "Result",
    "RuleStop",
    "Selector",
    "Verdict",
    "Verifier",
    "Verifiers",
    "best",
    "named_selectors",
]
