"""The signals that are computed only when a rule asks: the verdicts, the cost, and the count of attempts."""

from collections.abc import Mapping
from dataclasses import replace

from guardrail.rules.conditions import is_verdict, matching
from guardrail.state.agreement import agrees
from guardrail.state.run_state import RunState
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


def _verdict_signal(state: RunState, name: str) -> bool | None:
    """One verdict on the present work, computed once. None is unknown."""
    attempt = state.as_attempt()
    if state.history.last.final:  # work may be handed in by a call, such as `submit`
        attempt = replace(attempt, answer=state.history.last.step.answer)
    attempt = state.verifiers.verify(attempt, state.start, name)
    state.keep_verdict(attempt)
    return attempt.verdict.signals.get(name)
