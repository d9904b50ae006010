"""The answer in words, the same for the terminal and the page."""

from collections.abc import Iterable, Iterator

from guardrail.experiments.results.figures import AnswerFigures, ArmSummary, Comparison
from guardrail.experiments.statistics import ALPHA
from guardrail.report.svg import points
from guardrail.util.text import count

NONE = "–"


def sentence(c: Comparison) -> str:
    if not (d := c.difference):
        return f"{c.arm}: cannot tell yet. No trial of it can be compared with one of {c.against}."
    size = f"{points(d.value)} points of success against {c.against} ({points(d.low)} to {points(d.high)})"
    if (tokens := c.token_change) and abs(tokens.value) >= 0.005:
        size += f", with {abs(tokens.value):.0%} {'more' if tokens.value > 0 else 'fewer'} tokens"
    if c.needed:
        idle = " No rule fired." if c.recovered == c.disrupted == c.fired == 0 else ""
        return (
            f"{c.arm}: cannot tell yet. {size}.{idle} To find a difference of"
            f" {c.needed.effect * 100:.1f} points would take about {c.needed.trials:,} trials of it,"
            f" on {c.needed.tasks:,} tasks."
        )
    if c.verdict == "helps" or not c.fired:
        return f"{c.arm} {c.verdict}: {size}."
    unless = ", unless the saving is worth that" if tokens and tokens.high < 0 else ""
    return f"{c.arm} hurts: {size}. Do not intervene this way{unless}."


def method(answer: AnswerFigures) -> str:
    design = {
        "paired": "Each trial and its control are one run until a rule first fires.",
        "independent": "The arms ran apart, and are compared task by task.",
        "holdout": "Each run was either guarded or held out.",
    }[answer.design]
    text = f"{design} Intervals are {1 - ALPHA:.0%}, clustered by task"
    if len(answer.comparisons) < 2:
        return f"{text}."
    text += f"; those of differences are widened for {len(answer.comparisons)} comparisons"
    return f"{text}, but for the primary one, {answer.primary}." if answer.primary else f"{text}."


def gaps(arms: Iterable[ArmSummary]) -> Iterator[str]:
    """Notes on the trials that the figures leave out."""
    for arm in arms:
        if arm.errors:
            yield f"{arm.name}: {count(arm.errors, 'trial')} left out for infrastructure errors."
        if arm.ungraded:
            yield f"{arm.name}: {count(arm.ungraded, 'trial')} left out for having no verdict."
        if arm.retried:
            yield f"{arm.name}: {count(arm.retried, 'infrastructure error')} retried."


def label(answer: AnswerFigures, c: Comparison) -> str:
    return c.arm if c.against == answer.control else f"{c.arm} against {c.against}"


def change(share: float) -> str:
    return f"{round(share * 100, 1 if abs(share) < 0.1 else None) + 0.0:+,g}%"


def amount(value: float | None) -> str:
    if value is None:
        return NONE
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= unit * 0.9995:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}" if value >= 1e-4 or not value else f"{value:.6f}"
