"""Choose among the branches of a fork. A selector scores each, and the highest go on to the next."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import wait
from contextvars import copy_context
from functools import partial

from guardrail import register
from guardrail.agent.ask import UNTRUSTED, digest
from guardrail.agent.model import ModelError
from guardrail.monitor.second_attempt import answer_words
from guardrail.register import Branch as Branch
from guardrail.rules.actions import Fork
from guardrail.state.run_state import RunState
from guardrail.trajectory.patches import canonical, changed_lines, source_lines
from guardrail.util.log import logger
from guardrail.util.text import quote
from guardrail.util.threads import in_background

_PROMPT = """Several attempts were made at one task. {untrusted}

The task: {task}

{attempts}

Which attempt is most likely to solve the task? Answer with its number alone."""


def choose(
    branches: Sequence[Branch],
    names: Sequence[str],
    judge: register.Selector | None = None,
    timeout: float | None = None,
) -> Branch:
    """Apply the selectors in order. Of branches that still tie, the first wins."""
    selectors = {**BUILT_IN, **({"judge": judge} if judge else {})}
    for name, own in register.selector.named.items():
        selectors[name] = partial(_within, timeout, name, own)
    for name in names:
        if len(branches) > 1:
            scores = list(selectors[name](branches))
            branches = [
                branch for branch, score in zip(branches, scores, strict=True) if score == max(scores)
            ]
    return branches[0]


def _within(
    timeout: float | None, name: str, selector: register.Selector, branches: Sequence[Branch]
) -> list[float]:
    """A user's selector that takes too long is passed over, as if all the branches tied."""
    scores = in_background(partial(copy_context().run, lambda: list(selector(branches))), BaseException)
    if wait([scores], timeout).done:
        return scores.result()
    logger().warning("guardrail.selector_timed_out", selector=name, seconds=timeout)
    return [0.0] * len(branches)


def agreement(branches: Sequence[Branch]) -> list[float]:
    """Score by votes for the same change, then by overlap with the others. No change scores zero."""
    if any(branch.patch for branch in branches):
        outcomes = [canonical(branch.patch or "") for branch in branches]
        parts: list[frozenset[object]] = [source_lines(branch.patch or "") for branch in branches]
        if 2 * sum(map(bool, parts)) <= sum(map(bool, outcomes)):  # the task is one of tests, prose or data
            parts = [changed_lines(branch.patch or "") for branch in branches]
    else:
        words = [answer_words(branch.answer) for branch in branches]
        outcomes, parts = [" ".join(each) for each in words], [frozenset(each) for each in words]
    total = sum(branch.votes for branch in branches)
    scores = []
    for outcome, own in zip(outcomes, parts, strict=True):
        votes = sum(b.votes for b, other in zip(branches, outcomes, strict=True) if other == outcome)
        alike = (b.votes * len(own & p) / (len(own | p) or 1) for b, p in zip(branches, parts, strict=True))
        scores.append(round(votes + sum(alike) / (total + 1), 9) if outcome else 0.0)
    return scores


def judge_selector(state: RunState, options: Fork) -> register.Selector:
    """A selector that asks the fork's `judge`. If that fails or names no attempt, they all tie."""

    def judge(branches: Sequence[Branch]) -> list[float]:
        attempts = "\n\n".join(_describe(number, branch) for number, branch in enumerate(branches, 1))
        prompt = _PROMPT.format(untrusted=UNTRUSTED, task=quote(state.task, 2000), attempts=attempts)
        try:
            reply = state.ask(options.judge or "", prompt, options.timeout)
        except ModelError:
            reply = ""
        named = re.findall(r"\d+", reply)[:1]
        return [float(named == [str(number)]) for number in range(1, len(branches) + 1)]

    return judge


def _describe(number: int, branch: Branch) -> str:
    changes = quote(canonical(branch.patch or ""), 2000)
    return f"Attempt {number}. Its changes: {changes}. Its last steps:\n{digest(branch.steps[-4:])}"


BUILT_IN: dict[str, register.Selector] = {
    "check": lambda branches: [math.inf if b.passed else b.tests_passed for b in branches],
    "agreement": agreement,
    "risk": lambda branches: [-branch.risk for branch in branches],
    "shortest": lambda branches: [-len(branch.steps) for branch in branches],
}
