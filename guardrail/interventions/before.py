"""Apply the policy's `before` rules to the calls of a reply, before they run."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from guardrail.attempts import RuleStop
from guardrail.rules.match import Match
from guardrail.rules.rule import Action, Rule, is_about_call, matching
from guardrail.state.run_state import NO_READING, RunState
from guardrail.state.signals import Signals
from guardrail.trajectory.acts import describe
from guardrail.trajectory.acts.calls import UNKNOWN
from guardrail.trajectory.messages import Message, ToolRequest, arguments_of
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.split import Span, spans
from guardrail.trajectory.step import Call, Step
from guardrail.trajectory.transcript import NOT_RUN

Approve = Callable[[Intervention, float], bool | None]  # a question and a time limit in; None if unanswered
Record = Callable[[Intervention], None]

_FAILED = "A rule that must check it failed."


def review(state: RunState, messages: Sequence[Message], approve: Approve, record: Record) -> dict[str, str]:
    """For each call of the last reply that must not run, its id and the result to give in its place."""
    *earlier, last = spans(messages)
    requests = [request for part in last.parsed[: last.replies] for request in part.requests]
    state.calls_made.update(_key(request) for span in earlier for request in _calls_that_ran(span))
    denied: dict[str, str] = {}
    allowed: set[str] = set()
    for request in requests:
        # The same reply may be reviewed twice, and a person must not be asked twice.
        this_call = f"{state.branch} {state.spend.steps} {request.id} {_key(request)}"
        if this_call not in state.reviewed and not (state.stop or state.limit):
            why: str | None = _FAILED
            with state.log.catch("review") as fault:
                why = _why_denied(
                    state, request, _key(request) in state.calls_made | allowed, approve, record
                )
            if fault:
                record(
                    Intervention(state.spend.steps + 1, "deny", "", f"a `before` rule failed: {fault.error}")
                )
            state.reviewed[this_call] = why
        if why := state.reviewed.get(this_call):
            denied[request.id] = f"{NOT_RUN} {why}"
        else:
            allowed.add(_key(request))
    if state.stop or state.limit:
        return {request.id: denied.get(request.id, f"{NOT_RUN} The run was stopped.") for request in requests}
    state.calls_made |= allowed
    return denied


def after_step(state: RunState) -> None:
    """Forget the reviews of the step that has now run, and warn if its calls had none."""
    own = [call for call in state.reviewed if call.startswith(f"{state.branch} ")]
    if not (own or state.stop or state.limit or all(call.hosted for call in state.history.last.step.calls)):
        why = "a call ran unseen by the `before` rules; pass each reply to `run.review` first"
        state.log.warn_once("review", "guardrail.not_reviewed", why=why)
    for call in own:
        del state.reviewed[call]


def _why_denied(
    state: RunState, request: ToolRequest, repeated: bool, approve: Approve, record: Record
) -> str | None:
    """Why the call must not run, or None if it may."""
    call = describe(request.name, arguments_of(request), None, False, state.policy.tools)
    for rule in state.policy.rules:
        match = _match(state, rule, call, repeated)
        if match is None:
            continue
        stage = state.ledger.stage_of(rule)
        action = rule.do[stage]
        state.ledger.escalate(rule, stage)
        details: dict[str, Any] = {"tool": call.name, "call_id": request.id, "arguments": call.arguments}
        held = "the rule is a shadow" if rule.shadow else None
        made = Intervention(state.spend.steps + 1, action.name, rule.name, match.reason, details, held)
        why = None if held else _carry_out(state, match, action, made, approve)
        if action.ask and not held and not details.get("left_to_host"):
            details["approved"] = why is None
        record(made)
        if why:
            return why
    return None


def _match(state: RunState, rule: Rule, call: Call, repeated: bool) -> Match | None:
    if rule.before is None or not state.ledger.may_act(rule):
        return None
    about_call: dict[str, Any] = {
        "tool": call.name,
        "matches": "\n".join(
            [*_texts(call.arguments), json.dumps(call.arguments, ensure_ascii=False, default=str)]
        ),
        "irreversible": state.policy.is_irreversible(call.name) or call.side_effect not in (None, UNKNOWN),
        "repeated": repeated,
    }
    # The call's own tests come first, so that a broken monitor denies only calls that the rule is about.
    own = {name: test for name, test in rule.before.items() if is_about_call(name)}
    if matching(own, about_call.get) is None:
        return None
    reading = NO_READING if len(own) == len(rule.before) else state.history.read()
    signals = Signals(state, state.signals(reading))

    def value_of(name: str) -> Any:
        if is_about_call(name):
            return about_call[name]
        return signals.get(name)

    tests = matching(rule.before, value_of)
    if tests is None:
        return None
    findings = state.verdict.findings if state.verdict else {}
    return Match(rule, tests, reading, signals.values, Step(calls=(call,)), findings)


def _carry_out(
    state: RunState, match: Match, action: Action, made: Intervention, approve: Approve
) -> str | None:
    reason = f"Rule {match.rule.name}: {match.reason}."
    if action.deny:
        if action.deny.text:
            return match.fill(action.deny.text)
        return reason
    if action.ask:
        approved = approve(made, action.ask.timeout)
        if approved:
            return None
        if approved is None:
            return f"It needed approval, and nobody answered. {reason}"
        return f"It needed approval, and was refused. {reason}"
    state.stop = RuleStop(match.rule.name, match.reply(action))
    return f"The run was stopped. {reason}"


def _calls_that_ran(span: Span) -> Iterator[ToolRequest]:
    denied = {result.id for part in span.parsed for result in part.results if NOT_RUN in result.text[:200]}
    for part in span.parsed[: span.replies]:
        yield from (
            request for request in (*part.requests, *part.hosted_requests) if request.id not in denied
        )


def _key(request: ToolRequest) -> str:
    """Equal for calls of one tool with equal arguments, however their JSON was written."""
    text = json.dumps([request.name, _by_value(arguments_of(request))], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _by_value(value: Any) -> Any:
    """`value` with 40.0 written as 40, and without fields that are null, which mean the same as none."""
    if isinstance(value, dict):
        return {key: _by_value(part) for key, part in value.items() if part is not None}
    if isinstance(value, list):
        return [_by_value(part) for part in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _texts(value: Any) -> Iterator[str]:
    """The texts in a call's arguments. A list of words, such as a command's, also counts as one text."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for part in value.values():
            yield from _texts(part)
    elif isinstance(value, list):
        yield " ".join(text for part in value for text in _texts(part))
