"""Check a log's messages, so that nothing after the readers meets a malformed one."""

from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.trajectory.dialects import SETTINGS_ITEMS, ParsedMessage, parse_message
from guardrail.util.text import quote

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
