"""Compare the finished attempts of a fork or of retries. Attempts that agree are right more often."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from guardrail.attempts import Attempt
from guardrail.attempts.choice import answer_words
from guardrail.state.run_state import RunState
from guardrail.trajectory.patches import changed_lines, source_lines

AGREEMENT = 0.8  # the overlap from which two attempts count as agreeing


class PairWeights(NamedTuple):
    """A logistic model of failure. `benchmarks/second_attempt.py` fits it to the training runs."""

    bias: float
    own_risk: float  # both risks enter as log odds
    other_risk: float
    overlap: float


WEIGHTS = PairWeights(bias=0.46, own_risk=1.89, other_risk=1.49, overlap=-2.01)


class Work(NamedTuple):
    """What one attempt handed in."""

    patch: str | None
    answer: str | None
    risk: float  # at its last step


def agrees(state: RunState, attempt: Attempt, others: Iterable[Attempt], origin: int) -> bool:
    """Whether `attempt` did the same as one of the `others`, since the depth `origin` where all began."""
    rivals = _comparable(state, attempt, others)
    if not rivals:
        return False
    work = _work(state, attempt, origin)
    return any(overlap(work, _work(state, other, origin)) >= AGREEMENT for other in rivals)


def update_confidence(state: RunState, kept: Attempt, others: Iterable[Attempt], origin: int) -> None:
    """Set the confidence in the `kept` attempt from the `others`. All began at depth `origin`."""
    with state.log.catch("confidence"):
        if rivals := _comparable(state, kept, others):
            work = _work(state, kept, origin)
            risk = fmean(risk_given(work, _work(state, other, origin)) for other in rivals)
            state.confidences[kept.path[-1].number] = 1 - risk


def _comparable(state: RunState, attempt: Attempt, others: Iterable[Attempt]) -> list[Attempt]:
    """Only finished work is compared. Agreement with work that was turned down proves nothing."""

    def stands(each: Attempt) -> bool:
        verdict = state.verdicts.get(each.path[-1].number)
        turned_down = each.passed is False or bool(verdict and verdict.status == "rejected")
        return each.ending == "finished" and not turned_down

    if not stands(attempt):
        return []
    return [other for other in others if other.path[-1].number != attempt.path[-1].number and stands(other)]


def _work(state: RunState, attempt: Attempt, origin: int) -> Work:
    patch = attempt.patch(state.attempt_at(attempt.path[: origin + 1]))
    return Work(patch, attempt.answer, attempt.path[-1].risk)


def overlap(one: Work, other: Work) -> float:
    """From 0 to 1: the share of their changed lines that two attempts have in common.

    Only lines of the program count, if either changed any. If neither changed a file, their answers must
    have the same words. Doing nothing is no agreement.
    """
    for lines_of in (source_lines, changed_lines):
        ours = lines_of(one.patch or "")
        theirs = lines_of(other.patch or "")
        if ours or theirs:
            return len(ours & theirs) / len(ours | theirs)
    words = answer_words(one.answer)
    return float(bool(words) and words == answer_words(other.answer))


def inputs(work: Work, other: Work) -> tuple[float, float, float]:
    """What the model sees of `work` and the `other` attempt, in the order of its weights."""
    return _log_odds(work.risk), _log_odds(other.risk), overlap(work, other)


def risk_given(work: Work, other: Work) -> float:
    """The risk that `work` fails, given one `other` attempt at the same task."""
    bias, *slopes = WEIGHTS
    odds = bias + sum(slope * value for slope, value in zip(slopes, inputs(work, other), strict=True))
    return 1 / (1 + math.exp(-odds))


def _log_odds(risk: float) -> float:
    risk = min(max(risk, 0.001), 0.999)
    return math.log(risk / (1 - risk))
