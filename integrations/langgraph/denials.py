"""Keeps denied calls from a graph's tool node, which runs every call of the last reply.

The reply is replaced by a copy without them while the tools run. Then it is put back, with their results.
"""

from typing import Any, TypedDict

from guardrail.sessions.apis import tool_results
from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import parse_message

from ..extras import needs

with needs("langgraph"):
    from langchain_core.messages import ToolMessage


class WithheldCalls(TypedDict):
    reply: Any  # as the model gave it
    denied: dict[str, str]  # a result for each call's id


def call_ids(message: Any) -> list[str]:
    """The ids of the calls in `message`, which is LangChain's or a dict."""
    if isinstance(message, dict):
        return [request.id for request in parse_message(message).requests]
    return [call["id"] for call in get(message, "tool_calls") or ()]


def without_denied(withheld: WithheldCalls) -> Any:
    """The reply of `withheld` with only its allowed calls."""
    reply, denied = withheld["reply"], withheld["denied"]
    changes = {
        field: [part for part in parts if (get(part, "call_id") or get(part, "id")) not in denied]
        for field in ("tool_calls", "content")
        if isinstance(parts := get(reply, field), list)
    }
    return {**reply, **changes} if isinstance(reply, dict) else reply.model_copy(update=changes)


def with_denied(messages: list[Any], withheld: WithheldCalls) -> list[Any]:
    """`messages` with the whole reply of `withheld` again, and the results of its denied calls after it."""
    allowed = call_ids(without_denied(withheld))
    for at in reversed(range(len(messages))):
        if call_ids(messages[at]) == allowed:
            return [*messages[:at], withheld["reply"], *denied_results(withheld), *messages[at + 1 :]]
    return messages


def denied_results(withheld: WithheldCalls) -> list[Any]:
    """The messages that answer the denied calls of `withheld`, in the form of its reply."""
    reply, denied = withheld["reply"], withheld["denied"]
    if isinstance(reply, dict):
        return tool_results("chat" if reply.get("tool_calls") else "anthropic", denied)
    return [ToolMessage(text, tool_call_id=call_id, status="error") for call_id, text in denied.items()]
