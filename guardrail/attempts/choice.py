"""Choose among attempts. Retries, forks, `to: best`, experiments and the commands all use `best`."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial

from guardrail import register
from guardrail.attempts.attempt import Attempt, Verifiers
from guardrail.trajectory.patches import canonical, changed_lines, source_lines
from guardrail.trajectory.verdict import CHECK_SIGNALS, VERDICT_SIGNALS, goes_against
from guardrail.util.log import logger
from guardrail.util.threads import in_background

Selector = Callable[[Sequence[Attempt], Attempt], Sequence[float]]  # of attempts and the start; higher wins


@dataclass
class Ranking:
    """Attempts in order, each with the verdict that it was given on the way."""

    leaders: list[Attempt]  # those that nothing has told apart yet
    losers: list[Attempt] = field(default_factory=list)  # the better first
    decided_by: str | None = None  # the last signal or selector that put an attempt behind the winner
    reasons: str = ""  # the judge's, if it compared them
    merged: list[list[Attempt]] = field(default_factory=list)  # groups that reached the same files

    @property
    def winner(self) -> Attempt:
        return self.leaders[0]

    @property
    def attempts(self) -> list[Attempt]:
        return [*self.leaders, *self.losers]

    def keep_highest(self, name: str, scores: Sequence[float]) -> None:
        scored = sorted(zip(scores, self.leaders, strict=True), key=lambda pair: -pair[0])
        behind = [attempt for score, attempt in scored if score < scored[0][0]]
        if behind:
            self.leaders = [attempt for _, attempt in scored[: -len(behind)]]
            self.losers = [*behind, *self.losers]
            self.decided_by = name

    def merge_equal_changes(self, start: Attempt) -> None:
        """Let the first of the attempts with the same change stand for all of them."""
        groups: dict[object, list[Attempt]] = {}
        for position, attempt in enumerate(self.leaders):
            change: object = None
            if (files := attempt.changed_files(start)) is not None:
                change = frozenset(files.items())
            elif attempt.files_key != start.files_key:
                change = attempt.files_key
            groups.setdefault(change or position, []).append(attempt)
        self.leaders = [replace(group[0], votes=len(group)) for group in groups.values()]
        self.losers = [*(attempt for group in groups.values() for attempt in group[1:]), *self.losers]
        self.merged = [group for group in groups.values() if len(group) > 1]


def best(
    attempts: Sequence[Attempt],
    start: Attempt,
    verifiers: Verifiers | None,
    selectors: Mapping[str, Selector],
) -> Ranking:
    """Rank attempts by the policy's own verdicts, then by each selector, then in the order given.

    Each of these only breaks the ties of those before it, and is not asked once one attempt leads.

    Args:
        attempts: At least one.
        start: What they all began from.
        verifiers: The policy's, or None to use no verdict.
        selectors: By name, in order.
    """
    ranking = Ranking(list(attempts))
    for name in _deciding_signals(verifiers):
        if verifiers and len(ranking.leaders) > 1:
            for position, attempt in enumerate(ranking.leaders):
                if _can_verify(attempt, name):
                    ranking.leaders[position] = verifiers.verify(attempt, start, name)
            ranking.keep_highest(name, [_score(attempt, name) for attempt in ranking.leaders])

    ranking.merge_equal_changes(start)
    for name, selector in selectors.items():
        if len(ranking.leaders) > 1:
            ranking.keep_highest(name, selector(ranking.leaders, start))
    return ranking


def verified(attempt: Attempt, start: Attempt, verifiers: Verifiers) -> Attempt:
    """The attempt with the verdicts by which `best` would rank it, as far as the first that rejects it."""
    signals = [name for name in _deciding_signals(verifiers) if _can_verify(attempt, name)]
    return verifiers.verify_all(attempt, start, signals)


def _deciding_signals(verifiers: Verifiers | None) -> list[str]:
    """A reviewer finds something in nearly all work, so its findings discard no attempt."""
    tested = verifiers.policy.verdict_names if verifiers else ()
    return [name for name, about in VERDICT_SIGNALS.items() if name in tested and about.key != "reviewer"]


def _can_verify(attempt: Attempt, signal: str) -> bool:
    """Files can be checked at any step, but a judge needs an answer."""
    return attempt.answered or signal in CHECK_SIGNALS


def _score(attempt: Attempt, signal: str) -> float:
    value = attempt.verdict.signals.get(signal)
    if goes_against(signal, value) or not _can_verify(attempt, signal):
        return 0
    return 0.5 if value is None else 1


def named_selectors(
    names: Sequence[str], judge: Selector | None = None, origin: int = 0, timeout: float | None = None
) -> dict[str, Selector]:
    """The selectors that a policy names.

    Args:
        names: Built-in or registered ones.
        judge: What the name `judge` stands for.
        origin: The depth from which a user's selector sees the steps.
        timeout: The seconds that a user's selector gets.
    """
    known = dict(_BUILT_IN)
    if judge:
        known["judge"] = judge
    for name in register.selector.named:
        known[name] = partial(_users_selector, name, origin, timeout)
    return {name: known[name] for name in names}


def _users_selector(
    name: str, origin: int, timeout: float | None, attempts: Sequence[Attempt], start: Attempt
) -> list[float]:
    """One that takes too long is passed over, as if all the attempts tied."""
    branches = [attempt.as_branch(start, origin) for attempt in attempts]
    selector = register.selector.named[name]
    scores = in_background(partial(copy_context().run, lambda: list(selector(branches))), BaseException)
    if wait([scores], timeout).done:
        return scores.result()
    logger().warning("guardrail.selector_timed_out", selector=name, seconds=timeout)
    return [0.0] * len(attempts)


def agreement(attempts: Sequence[Attempt], start: Attempt) -> list[float]:
    """Score by votes for the same change, then by overlap with the others. No change scores zero."""
    patches = [attempt.patch(start) or "" for attempt in attempts]
    parts: list[frozenset[object]]
    if any(patches):
        outcomes = [canonical(patch) for patch in patches]
        parts = [source_lines(patch) for patch in patches]
        if 2 * sum(map(bool, parts)) <= sum(map(bool, outcomes)):  # the task is one of tests, prose or data
            parts = [changed_lines(patch) for patch in patches]
    else:
        words = [answer_words(attempt.answer) for attempt in attempts]
        outcomes = [" ".join(each) for each in words]
        parts = [frozenset(each) for each in words]

    all_votes = sum(attempt.votes for attempt in attempts)
    scores = []
    for outcome, lines in zip(outcomes, parts, strict=True):
        if not outcome:
            scores.append(0.0)
            continue
        votes = 0
        likeness = 0.0
        for other, other_outcome, other_lines in zip(attempts, outcomes, parts, strict=True):
            if other_outcome == outcome:
                votes += other.votes
            likeness += other.votes * len(lines & other_lines) / (len(lines | other_lines) or 1)
        # Likeness adds less than one vote, so it only breaks ties.
        scores.append(round(votes + likeness / (all_votes + 1), 9))
    return scores


def _tests_score(attempt: Attempt) -> float:
    """All that pass are equal, so that adding tests wins nothing."""
    if attempt.passed:
        return math.inf
    return attempt.tests_passed


_BUILT_IN: dict[str, Selector] = {
    "check": lambda attempts, _: [_tests_score(each) for each in attempts],
    "agreement": agreement,
    "risk": lambda attempts, _: [-each.risk for each in attempts],
    "shortest": lambda attempts, _: [-len(each.steps) for each in attempts],
}


def answer_words(answer: str | None) -> list[str]:
    """The words and numbers by which two final answers are compared."""
    return re.findall(r"-?\w+(?:\.\d+)?", (answer or "").lower())
