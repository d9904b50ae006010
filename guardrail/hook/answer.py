"""Answers Claude Code's hook events."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from guardrail.guard import Guard
from guardrail.hook.events import STOP_EVENTS, TOOL_EVENTS, Event, latest_model, messages_of, proposed_call
from guardrail.hook.sessions import HookSession, SessionStore
from guardrail.run import Run
from guardrail.sessions.config import HostConfig, HostOptions
from guardrail.sessions.session import deny_all, is_stopped
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.wire import Json

CANNOT = ("rollback", "edit_context", "fork", "switch_model")
EVENTS = ("UserPromptSubmit", "PreToolUse", *TOOL_EVENTS, *STOP_EVENTS, "SessionEnd")
NOT_REVIEWED = "guardrail: the policy's `before` rules are off; name `guardrail hook` for PreToolUse too"


def answer(guard: Guard, event: Event, options: HostOptions, store: SessionStore | None = None) -> Json:
    """The hook's output for one event.

    Args:
        guard: The guard to apply.
        event: The hook's payload.
        options: Arguments for `Guard.watch`.
        store: Where sessions wait between events. By default each is read from its file and written back.
    """
    store, name = store or SessionStore(), event.hook_event_name
    config = _config(guard, event, options, event.session)
    if name not in EVENTS or (name == "PreToolUse" and not guard.policy.reviews_calls):
        return {}
    with config.catch_faults(), _sessions(store, config, event, options) as (session, main):
        run = None if session.finished else session.resume_run(event)
        if name == "SessionEnd":
            session.close()
            session.turn = 0
            return {}
        if name == "UserPromptSubmit" and not (event.is_notification and (run or session.stop_reason)):
            _on_prompt(session, run, event)
            return {}
        if session.stop_reason:  # calls that were under way still report
            return _stop(session, event)
        if run is None and name in STOP_EVENTS:
            return {}
        run = run or session.start_turn(event, [])
        if name == "PreToolUse":
            return _on_proposed_call(session, run, event)
        with _shared_limits(run, main, event.agent_id or ""):
            return _on_step(session, run, event)
    return _permission("deny", deny_all([""])[""]) if name == "PreToolUse" else {}


def _config(guard: Guard, event: Event, options: HostOptions, run_id: str) -> HostConfig:
    uses_files = guard.policy.check or guard.policy.takes_snapshots
    options = {"workspace": event.cwd if uses_files else None, "run_id": run_id, **options}
    return HostConfig(guard, "Claude Code", options, CANNOT)


@contextmanager
def _sessions(
    store: SessionStore, config: HostConfig, event: Event, options: HostOptions
) -> Iterator[tuple[HookSession, HookSession]]:
    """The event's own session, and the main agent's, which has what every agent has spent."""
    with store.open(config, event.session) as session:
        if event.agent_id and config.guard.policy.limits.any:
            main_config = _config(config.guard, event, options, event.session_id)
            with store.open(main_config, event.session_id) as main:
                yield session, main
        else:
            yield session, session


@contextmanager
def _shared_limits(run: Run, main: HookSession, agent: str) -> Iterator[None]:
    """The limits on tokens and cost hold for the main agent and its subagents together."""
    limits = run.guard.policy.limits
    others = [spent for name, spent in main.spent.items() if name != agent]
    run.share_limits(sum(tokens for tokens, _ in others), sum(cost for _, cost in others))
    yield
    if limits.any:
        main.spent[agent] = run.tokens, (run.cost or 0.0) if limits.cost else 0.0


def _on_prompt(session: HookSession, run: Run | None, event: Event) -> None:
    prompt = {"role": "user", "content": event.prompt}
    session.stop_reason = None
    if run and run.guard.policy.turns == "many":
        run.step([*run.messages, prompt], final=False)
        return
    if run:  # the person interrupted it, or wrote while it waited for a background task
        run.close()
    session.start_turn(event, [prompt])


def _on_proposed_call(session: HookSession, run: Run, event: Event) -> Json:
    questions: list[Intervention] = []

    def leave_to_claude_code(question: Intervention) -> bool:
        cast(Json, question.details)["left_to_host"] = True  # so the journal does not call it approved
        questions.append(question)
        return True

    session.reviews_known = True
    denied = run.review([*run.messages, proposed_call(event)], approve=leave_to_claude_code)
    if run.stopped_by:
        run.close()
        return _stop(session, event, run)
    if denied:
        return _permission("deny", denied[event.tool_use_id])
    if questions:
        return _permission("ask", f"guardrail, rule {questions[0].rule}: {questions[0].reason}")
    return {}  # not "allow", which would skip Claude Code's own permission prompts


def _on_step(session: HookSession, run: Run, event: Event) -> Json:
    new = messages_of(event, session.seen_calls)
    given = [*run.messages, *new]
    run.host_model = latest_model(event) or run.host_model
    wanted = run.step(given, final=event.is_final) if new else given
    if is_stopped(run):
        return _stop(session, event, run)
    output: Json = {}
    if run.guard.policy.reviews_calls and event.hook_event_name in TOOL_EVENTS and not session.reviews_known:
        session.reviews_known, output["systemMessage"] = True, NOT_REVIEWED
    if wanted == given:
        return output
    if event.hook_event_name in STOP_EVENTS:
        return {"decision": "block", "reason": wanted[-1]["content"]}
    added = {"hookEventName": event.hook_event_name, "additionalContext": wanted[-1]["content"]}
    return {**output, "hookSpecificOutput": added}


def _stop(session: HookSession, event: Event, run: Run | None = None) -> Json:
    """End the turn: because `run` has just stopped, or else again."""
    if run:
        session.stop_reason = run.reply or f"guardrail: {run.outcome}"
    denial = _permission("deny", str(session.stop_reason)) if event.hook_event_name == "PreToolUse" else {}
    return {"continue": False, "stopReason": session.stop_reason, **denial}


def _permission(decision: str, reason: str) -> Json:
    output = {"permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}}
