"""Compare the finished attempts of a fork or of retries with each other."""

from collections.abc import Iterable
from statistics import fmean

from guardrail.attempts import Attempt
from guardrail.monitor.second_attempt import AGREEMENT, Work, overlap, risk_given
from guardrail.state.run_state import RunState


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
