"""Check what a log says about a run, so that nothing after the readers meets a malformed value."""

import logging
import math
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from types import NoneType
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.trajectory.messages import SETTINGS_ITEMS, Json, dig, parse_message, usage_of
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import printable, quote

DAMAGED: Json = {}  # stands for a line of a live log that could not be read

_NAMES = ("run_id", "task_id", "agent", "model", "benchmark", "condition")
MISSING = ("", "-", "null", "none", "nan", "na", "n/a", "#n/a", "unknown")  # how a sheet writes no value
_LABELS = {
    **dict.fromkeys(("true", "t", "yes", "y", "pass", "passed", "success", "resolved"), True),
    **dict.fromkeys(("false", "f", "no", "n", "fail", "failed", "failure", "unresolved"), False),
    **dict.fromkeys(MISSING),
}


def recorded(messages: Any, /, **given: Any) -> RecordedRun:
    """A run from a log's raw values. A count, cost or time that makes no sense is left unknown."""
    check_messages(messages)
    run = RecordedRun(messages, success=label_from(given.get("success")), started=_time(given.get("started")))
    for key in _NAMES:
        if name := name_from(given.get(key), key):
            setattr(run, key, name)
    run.patch = given.get("patch")
    run.tags = given.get("tags") or {}
    if not isinstance(run.patch, str | None):
        raise InputError("patch should be the text of a diff")
    if not isinstance(run.tags, dict):
        run.tags = {"tags": run.tags}
    if (trial := number(given.get("trial"))) is not None:
        run.trial = int(trial)
    usages = (usage_of(m["usage"]) for m in messages if "usage" in m and m.get("role") == "assistant")
    if tokens := number(given.get("tokens")) or total(used.input + used.output for used in usages if used):
        run.tokens = int(tokens)
    run.cost = number(given.get("cost"))
    return run


def label_from(value: Any) -> bool | None:
    """Pass, fail or no label. The text "false" is a failure, and a value in doubt is refused."""
    word = str(value).strip().lower()
    if word in _LABELS:
        return _LABELS[word]
    if (score := number(word.replace(",", "."))) in (0, 1):
        return score == 1
    raise InputError(f"{quote(str(value), 40)} is not a label; write true or false, or leave it empty")


def passed(reward: Any) -> bool | None:
    """Only a benchmark's full reward is a pass."""
    if (score := number(reward, least=-math.inf)) is None:
        return label_from(reward)
    return score >= 1 - 1e-6


def name_from(value: Any, key: str) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{key} should be text or a number")
    if isinstance(value, float):  # a data frame turns 7 into 7.0, and a gap into NaN
        return str(value).removesuffix(".0").removesuffix("nan")
    return "" if value is None else str(value).strip()


def number(value: Any, least: float = 0) -> float | None:
    try:
        found = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if found >= least and abs(found) < 1e15:
        return found
    return None


def total(values: Iterable[Any]) -> float | None:
    known = [found for value in values if (found := number(value)) is not None]
    return sum(known) if known else None


def first(holders: Iterable[Any], *keys: str | int) -> Any:
    return next((found for holder in holders if (found := dig(holder, *keys))), None)


def _time(value: Any) -> str | None:
    try:
        if isinstance(value, str):
            return datetime.fromisoformat(value.strip()).isoformat()
        seconds = value / 1000 if value > 1e11 else value  # so large a number is milliseconds
        return datetime.fromtimestamp(seconds, UTC).isoformat()
    except (TypeError, ValueError, OverflowError, OSError):
        return None


_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ITEMS = ("reasoning", "compaction", "item_reference", "mcp_list_tools", "program", *SETTINGS_ITEMS)
_ID = (str, int, NoneType)
_ITEM_ENDINGS = ("_call", "_output", "_request", "_response")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("role") is not None:
        return "content" in value or value["role"] in _ROLES
    kind = value.get("type")
    return isinstance(kind, str) and (kind in _ITEMS or kind.endswith(_ITEM_ENDINGS))


def check_messages(messages: Any, any_role: bool = False) -> None:
    if not isinstance(messages, list):
        raise InputError("messages should be a list")
    for number, message in enumerate(messages, 1):
        if fault := _fault(message, any_role):
            raise InputError(f"message {number}: {fault}")


def _fault(message: Any, any_role: bool) -> str | None:
    if not isinstance(message, dict):
        return f"should be an object, not {quote(str(message), 40)}"
    role = message.get("role")
    has_texts = isinstance(message.get("content"), str) and isinstance(message.get("tool_call_id"), str)
    if role == "tool" and has_texts and len(message) == 3:  # most results, which need not be parsed
        return None
    if not any_role and role is not None and role not in _ROLES:
        return unknown("role", str(role)[:40], _ROLES)
    if role is None and not (is_message(message) or (any_role and isinstance(message.get("type"), str))):
        return "has no role; write OpenAI Chat, OpenAI Responses or Anthropic messages"
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        return "tool_calls should be a list"
    for call in calls:
        # A call holds its name and arguments under `function`, or under the name of its own type.
        if not isinstance(call, dict) or call.keys().isdisjoint(
            ("function", "custom", str(call.get("type")))
        ):
            return "each of tool_calls should have a function, with its name and arguments"
    try:
        parsed = parse_message(message)
    except (TypeError, AttributeError):
        return "its content or usage has a part of the wrong type"
    for request in parsed.requests:
        if not isinstance(request.name, str):
            return "a call's name should be text"
    for call_id, _, _ in (*parsed.requests, *parsed.results):
        if not isinstance(call_id, _ID):
            return "a call's id should be text"
    if not isinstance(parsed.text, str):
        return "refusal should be text"
    if parsed.usage and not (_is_count(parsed.usage.input) and _is_count(parsed.usage.output)):
        return "usage should hold counts of tokens"
    return None


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e12


def warn(cause: str, file: str | os.PathLike[str] | None = None, line: int | None = None) -> None:
    """Goes to standard error, unless the application has set up logging."""
    logging.getLogger("guardrail.readers").warning("%s", printable(str(InputError(cause, file, line))))
