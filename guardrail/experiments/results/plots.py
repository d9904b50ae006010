"""The answer's plots. Each is empty where there is nothing to draw."""

from collections.abc import Callable, Mapping
from itertools import accumulate

from guardrail.experiments.results import sentences
from guardrail.experiments.results.figures import AnswerFigures, ArmSummary
from guardrail.experiments.statistics import Interval
from guardrail.report import svg

TONES: dict[str, svg.Tone] = {"helps": "good", "hurts": "bad", "cannot tell yet": "plain"}


def differences(answer: AnswerFigures) -> str:
    rows = [
        _row(sentences.label(answer, c), c.difference, TONES[c.verdict])
        for c in answer.comparisons
        if c.difference
    ]
    return svg.interval_plot(rows, "difference in success, in points: right is better") if rows else ""


def token_changes(answer: AnswerFigures) -> str:
    rows = [_row(sentences.label(answer, c), c.token_change) for c in answer.comparisons if c.token_change]
    return (
        svg.interval_plot(rows, f"change in tokens{_estimated(answer)}: left is cheaper", sentences.change)
        if rows
        else ""
    )


def per_solved(answer: AnswerFigures) -> str:
    priced = any(arm.cost_per_solved for arm in answer.arms.values())
    spent = {
        name: arm.cost_per_solved if priced else arm.tokens_per_solved for name, arm in answer.arms.items()
    }
    rows = [svg.Row(name, value) for name, value in spent.items() if value]
    title = f"{'cost' if priced else 'tokens'} per solved task, failed runs included"
    title += _estimated(answer)
    return svg.bar_plot(rows, title, sentences.amount) if rows else ""


def repeats(answer: AnswerFigures, every: bool) -> str:
    """pass^k if `every` trial must pass, and otherwise pass@k."""
    curves = {name: arm.pass_hat_k if every else arm.pass_at_k for name, arm in answer.arms.items()}
    curves = {name: curve if len(curve) > 1 else {} for name, curve in curves.items()}
    return svg.line_plot(curves, "k") if any(curves.values()) else ""


def troubled(answer: AnswerFigures) -> str:
    return _by_step(answer, lambda arm: arm.failures.by_trouble_step) if answer.troubles_compare else ""


def ended(answer: AnswerFigures) -> str:
    return _by_step(answer, lambda arm: arm.failures.by_last_step)


def _by_step(answer: AnswerFigures, counts: Callable[[ArmSummary], Mapping[int, int]]) -> str:
    curves: dict[str, dict[int, float]] = {name: {} for name in answer.arms}  # an arm keeps its colour
    for arm in answer.arms.values():
        if steps := counts(arm):
            shares = (total / (arm.trials - arm.passes) for total in accumulate(steps.values()))
            reached = dict(zip(steps, shares, strict=True))
            # The step before each rise is a corner too, or the curve would climb where nothing happened.
            before = {
                step - 1: share for step, share in zip(steps, [0, *reached.values()], strict=False) if step
            }
            curves[arm.name] = {0: 0.0} | before | reached
    return svg.line_plot(curves, "step") if any(curves.values()) else ""


def _estimated(answer: AnswerFigures) -> str:
    return " (estimated)" if any(arm.estimated for arm in answer.arms.values()) else ""


def _row(label: str, interval: Interval, tone: svg.Tone = "plain") -> svg.Row:
    return svg.Row(label, interval.value, interval.low, interval.high, tone)
