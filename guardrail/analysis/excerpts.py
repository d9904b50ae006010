"""Excerpts of a step, for display."""

from guardrail.rules.match import show_call
from guardrail.trajectory.step import Step


def action(step: Step) -> str:
    """Its calls, or else its reply."""
    return "\n".join(map(show_call, step.calls)) or step.text


def ends(text: str, limit: int) -> str:
    """About `limit` characters from the two ends of a text, with a count of those between."""
    if len(text) <= limit + 40:
        return text
    head, tail = limit * 2 // 3, limit // 3
    return f"{text[:head]}\n[… {len(text) - head - tail:,} characters left out …]\n{text[-tail:]}"
