"""Notices tell the person at an agent's screen what the guard took back, as lines in front of the next reply.

The agent keeps them in its transcript. They are taken out of every later request, so no model sees them.
"""

import re
from collections.abc import Sequence
from typing import Any

from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.verdict import Verdict
from guardrail.util.text import count, first_few, shorten

MARK = "↩ guardrail:"
_LINES = re.compile(rf"\A(?:\s*{MARK}[^\n]*)+\n*")
REASON_LIMIT = 200
VERDICT_LIMIT = 800  # enough for the names of several failing tests
FILES_SHOWN = 5
NEXT_BRANCH = "The attempt above is set aside, and its changes are undone. The next one starts."


def describe(made: Intervention) -> str:
    """What `made` did, and why."""
    details, reason = made.details, made.reason.removeprefix("the work was handed in; ")
    reason = shorten(reason, REASON_LIMIT).rstrip(".")
    undone = count(details.get("steps_undone", 0), "step")
    did = {
        "nudge": "Sent the agent a note",
        "edit_context": "Edited what the model sees",
        "rollback": f"Took back {undone}",
        "retry": f"Took back {undone}, and started again with {details.get('model') or 'the same model'}",
        "fork": "Began several attempts, to keep the best",
        "switch_model": f"Went on with {details.get('model')}",
        "stop": "Stopped the run",
        "deny": "Denied a call",
        "ask": "Asked before a call",
    }.get(made.action, made.action)
    restored = "" if made.action == "fork" else _files(details.get("files"))
    return f"{did} (rule {made.rule}: {reason}).{restored}"


def outcome_of(made: Intervention) -> str | None:
    """Which attempt stands, once the fork `made` is over, or if the retry `made` was itself taken back."""
    details = made.details
    if "kept_attempt" in details:
        restored = _files(details["kept"].get("files"))
        return f"Went back to attempt {details['kept_attempt']}, which was better.{restored}"
    if "winner" in details:
        kept = f"attempt {details['winner']}" if details["winner"] else "the work from before the attempts"
        return f"Kept {kept}, and took back the rest.{_files(details.get('files'))}"
    return None


def describe_held(held: Intervention) -> str:
    """Why the action `held` was not carried out."""
    return f"No {held.action} by rule {held.rule}, because {held.held}."


def describe_verdict(verdict: Verdict | None) -> str | None:
    """What is wrong with the work that stands, if `verdict` turns it down."""
    if verdict and verdict.reasons and not verdict.accepted:
        return f"The work stands, with a fault. {shorten(verdict.reasons[0], VERDICT_LIMIT)}"
    return None


def _files(paths: list[str] | None) -> str:
    return f" Files restored: {first_few(paths, FILES_SHOWN)}." if paths else ""


def without_notices(messages: Sequence[Message]) -> list[Message]:
    """`messages` as they would be had no notice been shown. Those without one are the same objects."""
    return [kept for message in messages if (kept := _without_notice(message)) is not None]


def _without_notice(message: Message) -> Message | None:
    content = get(message, "content")
    if get(message, "role") != "assistant" or not (content and isinstance(content, str | list)):
        return message
    text = content if isinstance(content, str) else get(content[0], "text")
    if not (isinstance(text, str) and text.lstrip().startswith(MARK)):
        return message
    rest: Any = _LINES.sub("", text)
    if not isinstance(content, str):
        rest = [{**content[0], "text": rest}, *content[1:]] if rest else content[1:]
    return {**message, "content": rest} if rest or message.get("tool_calls") else None
