"""What a second attempt at a task says about the first. Attempts that agree are right more often."""

import math
import re
from typing import NamedTuple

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


def answer_words(answer: str | None) -> list[str]:
    """The words and numbers by which two final answers are compared."""
    return re.findall(r"-?\w+(?:\.\d+)?", (answer or "").lower())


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
