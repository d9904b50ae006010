"""The signals that are computed only when a rule asks: the verdicts, the cost, and the count of attempts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from guardrail.agent.model import ModelError
from guardrail.errors import Held
from guardrail.rules.conditions import is_verdict, matching
from guardrail.state.agreement import agrees
from guardrail.state.run_state import RunState
from guardrail.trajectory.recorded import Verdict
from guardrail.trajectory.transcript import Checkpoint
from guardrail.util.text import quote
from guardrail.verdicts.check import describe
from guardrail.verdicts.judge import judge

Finding = tuple[bool | None, str]  # a verdict's value, and why it turns the work down if it does


class Signals:
    """The signals at the last step. `values` holds those that cost nothing, and those looked up so far."""

    def __init__(self, state: RunState, values: Mapping[str, float]):
        self.state, self.values = state, dict(values)

    def get(self, name: str) -> float | None:
        if name not in self.values and (value := self._compute(name)) is not None:
            self.values[name] = value
        return self.values.get(name)

    def _compute(self, name: str) -> float | None:
        state = self.state
        if is_verdict(name):
            return verdict_signal(state, state.history.last, name)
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
    """Judge a final answer that stands, also by the rules that are cooling down or used up."""
    signals = Signals(state, values)
    for rule in state.policy.rules:
        verdict = state.verdict
        if verdict and not verdict.accepted:
            return
        if rule.when and rule.tests_a_verdict:
            matching(rule.when, signals.get)


def verdict_signal(state: RunState, checkpoint: Checkpoint, name: str) -> bool | None:
    """One verdict on the work at a checkpoint, computed once. None is unknown."""
    verdict = state.verdicts.get(checkpoint.number, Verdict())
    if name in verdict.signals or not state.computes_verdicts:
        return verdict.signals.get(name)
    value, why = None, ""
    with state.log.catch(name), suppress(Held):
        value, why = _FINDERS[name](state, checkpoint)
    findings = {**verdict.findings, name: why} if why else verdict.findings
    state.set_verdict(
        checkpoint, replace(verdict, signals={**verdict.signals, name: value}, findings=findings)
    )
    return value


def _check_passes(state: RunState, checkpoint: Checkpoint) -> Finding:
    result = state.check_result(checkpoint)
    if result.passes is not False:
        return result.passes, ""
    return False, f"The check {quote(state.checker.command or '')} fails:\n{result.failure}"


def _regression(state: RunState, checkpoint: Checkpoint) -> Finding:
    regressed = state.check_result(checkpoint).regressed
    if not regressed:
        return None if regressed is None else False, ""
    return True, f"These tests passed at the start and fail now:\n{describe(dict(regressed))}"


def _rejected(state: RunState, checkpoint: Checkpoint) -> Finding:
    history, config = state.history, state.policy.judge
    assert config and checkpoint is history.last
    known = state.verdicts.get(checkpoint.number, Verdict())
    tests = "The check passes." if known.signals.get("check_passes") else "\n".join(known.reasons)
    task = "\n\n".join(text for each in history.path for text in each.person_texts)
    attempt = state.describe(state.as_attempt("finished"))
    try:
        judgement = judge(
            config, replace(attempt, passed=known.signals.get("check_passes")), task, tests, state.ask
        )
    except ModelError as error:
        state.log.warn_once("judge", "guardrail.judge_unknown", error=str(error))
        return None, ""
    if not judgement.rejected:
        return False, ""
    return True, f"A review found that the work does not do what was asked. {judgement.reasons}".strip()


_FINDERS = {"check_passes": _check_passes, "regression": _regression, "rejected": _rejected}
