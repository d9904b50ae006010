"""Check what a log says about a run, so that nothing after the readers meets a malformed value."""

import logging
import math
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.trajectory.content import dig
from guardrail.trajectory.dialects import SETTINGS_ITEMS, ParsedMessage, parse_message, usage_of
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import printable, quote

Json = dict[str, Any]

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
    trial = number(given.get("trial"))
    run.trial = None if trial is None else int(trial)
    run.tokens = int(number(given.get("tokens")) or _tokens_in(messages) or 0) or None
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
    score = number(reward, least=-math.inf)
    return label_from(reward) if score is None else score >= 1 - 1e-6


def name_from(value: Any, key: str) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{key} should be text or a number")
    if isinstance(value, float):  # a data frame turns 7 into 7.0, and a gap into NaN
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()


def number(value: Any, least: float = 0) -> float | None:
    try:
        found = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found >= least and abs(found) < 1e15 else None


def total(values: Iterable[Any]) -> float | None:
    known = [found for value in values if (found := number(value)) is not None]
    return sum(known) if known else None


def first(holders: Iterable[Any], *keys: str | int) -> Any:
    return next((found for holder in holders if (found := dig(holder, *keys))), None)


def _tokens_in(messages: list[Json]) -> float | None:
    used = (usage_of(m.get("usage")) for m in messages if m.get("role") == "assistant")
    return total(usage.input + usage.output for usage in used if usage)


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
    if not any_role and role is not None and role not in _ROLES:
        return unknown("role", str(role)[:40], _ROLES)
    if role is None and not (is_message(message) or (any_role and isinstance(message.get("type"), str))):
        return "has no role; write OpenAI Chat, OpenAI Responses or Anthropic messages"
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        return "tool_calls should be a list"
    if not all(map(_is_call, calls)):
        return "each of tool_calls should have a function, with its name and arguments"
    try:
        return _fault_in(parse_message(message))
    except (TypeError, AttributeError):
        return "its content or usage has a part of the wrong type"


def _is_call(call: Any) -> bool:
    """A call holds its name and arguments under `function`, or under the name of its own type."""
    return isinstance(call, dict) and any(
        key in call for key in ("function", "custom", str(call.get("type")))
    )


def _fault_in(seen: ParsedMessage) -> str | None:
    if not all(isinstance(request.name, str) for request in seen.requests):
        return "a call's name should be text"
    ids = [request.id for request in seen.requests] + [result.id for result in seen.results]
    if not all(isinstance(call_id, str | int | None) for call_id in ids):
        return "a call's id should be text"
    if not isinstance(seen.text, str):
        return "refusal should be text"
    counts = (seen.usage.input, seen.usage.output) if seen.usage else ()
    if not all(isinstance(count, int | float) and 0 <= count < 1e12 for count in counts):
        return "usage should hold counts of tokens"
    return None


def warn(cause: str, file: str | os.PathLike[str] | None = None, line: int | None = None) -> None:
    """Goes to standard error, unless the application has set up logging."""
    logging.getLogger("guardrail.readers").warning("%s", printable(str(InputError(cause, file, line))))
