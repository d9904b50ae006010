"""The signals that are computed only when asked for: verdicts, cost, and how far attempts agree."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from guardrail.attempts import Attempt
from guardrail.attempts.choice import answer_words
from guardrail.rules.rule import is_verdict, matching
from guardrail.state.run_state import RunState
from guardrail.trajectory.patches import changed_lines, source_lines
from guardrail.trajectory.transcript import requests_in
from guardrail.trajectory.verdict import CHECK_SIGNALS


class Signals:
    """The signals at the last step. `values` holds those that cost nothing, and those looked up so far."""

    def __init__(self, state: RunState, values: Mapping[str, float]):
        self.state = state
        self.values = dict(values)

    def get(self, name: str) -> float | None:
        if name not in self.values and (value := self._compute(name)) is not None:
            self.values[name] = value
        return self.values.get(name)

    def _compute(self, name: str) -> float | None:
        state = self.state
        if is_verdict(name):
            return _verdict_signal(state, name)
        if name == "agrees":
            return agrees(state, state.as_attempt(), state.retried, state.attempt_origin)
        if name == "cost":
            if state.cost is None:
                why = "a model's name or price is unknown, so no rule on `cost` can match; see `prices`"
                state.log.warn_once("cost", "guardrail.cost_unknown", model=state.model, why=why)
            return state.cost
        return {
            "attempt": state.ledger.retries + 1,
            "attempt_step": len(state.history.steps) - state.attempt_origin,
            "sent_back": state.ledger.sent_back,
        }.get(name)


def complete_verdict(state: RunState, values: Mapping[str, float]) -> None:
    """Verify a final answer that stands, also by the rules that are cooling down or used up."""
    signals = Signals(state, values)
    for rule in state.policy.rules:
        if state.verdict and not state.verdict.accepted:
            return
        if rule.when and rule.tests_a_verdict:
            matching(rule.when, signals.get)
    # A revision answers to the findings even if the rule's other conditions, such as `alarm`, hold no more.
    if state.retried and state.retried[-1].ending == "revised":
        signals.get("review_passes")


def run_checks(state: RunState) -> None:
    """Give the present work the verdict of the policy's `check`, though no rule has asked for it."""
    for name in CHECK_SIGNALS & state.policy.counted_verdicts:
        _verdict_signal(state, name)


def check_all_turns(state: RunState) -> None:
    """Unless the last turn was rejected, check all turns as one, since the run's diff holds them all."""
    if not state.evidence or state.evidence.status == "rejected" or len(state.start.path) == 1:
        return
    start = state.start_at(0)
    task = requests_in(state.history.path)
    # The judge and the reviewer are not asked again, so what they said stays.
    others = {name: value for name, value in state.evidence.signals.items() if name not in CHECK_SIGNALS}
    attempt = replace(state.as_attempt(), task=task, verdict=replace(state.evidence, signals=others))
    for name in CHECK_SIGNALS & state.policy.counted_verdicts:
        attempt = state.verifiers.verify(attempt, start, name)
    state.keep_verdict(attempt)


def _verdict_signal(state: RunState, name: str) -> bool | None:
    """One verdict on the present work, computed once. None is unknown."""
    attempt = state.as_attempt()
    if state.history.last.final:  # work may be handed in by a call, such as `submit`
        attempt = replace(attempt, answer=state.history.last.step.answer)
    attempt = state.verifiers.verify(attempt, state.start, name)
    state.keep_verdict(attempt)
    return attempt.verdict.signals.get(name)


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
