"""One view of OpenAI Chat, OpenAI Responses and Anthropic messages, as dicts or SDK objects."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from guardrail.trajectory.step import Usage

Message = Any  # a dict, or an SDK object with the same fields

THINKING = ("thinking", "redacted_thinking")
_CUT_OFF = ("length", "max_tokens", "incomplete")
_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
_CACHED = (
    *("cached_tokens", "cache_read_input_tokens", "cache_read_tokens", "cached_input_tokens"),
    *("prompt_cache_hit_tokens", "cache_read", "priority_cache_read", "flex_cache_read"),
)
_CACHE_WRITE = (
    *("cache_write_tokens", "cache_creation_input_tokens"),
    *("cache_creation", "priority_cache_creation", "flex_cache_creation"),
)
_CACHE_LIFETIMES = ("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
_ANSWERED_BY_CALLER = {
    "function_call",
    "custom_tool_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
}


class ToolRequest(NamedTuple):
    id: str
    name: str
    arguments: Any  # as sent: JSON text, free text or a mapping


class ToolResult(NamedTuple):
    id: str
    text: str
    is_error: bool = False


@dataclass(slots=True)
class ParsedMessage:
    """What one message holds. `role` is `tool` for anything that carries results."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    requests: list[ToolRequest] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    item: str | None = None  # the type of a Responses item: several of them make one reply
    signed: bool = False  # holds an Anthropic thinking block
    cut_off: bool = False
    usage: Usage | None = None

    @property
    def size(self) -> int:
        """Characters that the model reads."""
        sent = sum(len(r.name) + _length(r.arguments) for r in self.requests)
        return len(self.text) + len(self.reasoning) + sent + sum(len(r.text) for r in self.results)


def get(holder: Any, name: str) -> Any:
    """A field of a dict or of an SDK object; None where it has none."""
    if isinstance(holder, dict | Mapping):
        return holder.get(name)
    return getattr(holder, name, None)


def plain(value: Any) -> Any:
    """The JSON form of a message, or of any part of one."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
    return plain(vars(value)) if hasattr(value, "__dict__") else str(value)


def view(message: Message) -> ParsedMessage:
    role, kind = get(message, "role"), get(message, "type")
    if role is None:
        if not isinstance(kind, str):
            raise TypeError(f"not a message: a {type(message).__name__} with neither a role nor a type")
        return _responses_item(message, kind)
    if role == "assistant":
        return _reply(message, kind)
    content = get(message, "content")
    if role in ("tool", "function"):
        failed = get(message, "status") == "error" or get(message, "is_error") is True
        return ParsedMessage(
            "tool", results=[ToolResult(get(message, "tool_call_id") or "", text_of(content), failed)]
        )
    if role != "user":
        return ParsedMessage("system", text_of(content))
    results = [
        ToolResult(get(block, "tool_use_id"), text_of(get(block, "content")), bool(get(block, "is_error")))
        for block in _blocks(content)
        if get(block, "type") == "tool_result"
    ]
    return ParsedMessage("tool" if results else "user", text_of(content), results=results)


def text_of(content: Any) -> str:
    """The words in a message's content, which is a string or a list of blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        return json.dumps(plain(content))
    return "\n".join(text for block in content if (text := _block_text(block)))


def usage_of(usage: Any) -> Usage | None:
    """Token counts from `usage`, a provider's or a framework's usage record. None if it counts nothing."""
    if usage is None or isinstance(usage, Usage):
        return usage
    # Anthropic counts cached tokens apart from its input tokens; the others count them within.
    parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    read = get(usage, "prompt_tokens") or sum(get(usage, part) or 0 for part in parts)
    written = get(usage, "completion_tokens") or get(usage, "output_tokens") or 0
    if not (read or written):
        return None
    records = [usage, *(details for key in _INPUT_DETAILS if (details := get(usage, key)))]
    # LangChain gives Anthropic's cache writes by lifetime in place of their total.
    by_lifetime = sum(_count(records, [key]) for key in _CACHE_LIFETIMES)
    return Usage(read, written, _count(records, _CACHED), _count(records, _CACHE_WRITE) or by_lifetime)


def _count(records: Sequence[Any], keys: Sequence[str]) -> int:
    """The first count that is not zero under any of these keys."""
    counts = (get(record, key) for record in records for key in keys)
    return next((count for count in counts if count and isinstance(count, int)), 0)


def arguments_of(request: ToolRequest) -> Mapping[str, Any]:
    """A call's arguments as a mapping. Free text, and JSON that does not parse, go under `input`."""
    arguments = request.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            return {"input": request.arguments}
    if arguments is None or isinstance(arguments, dict):
        return arguments or {}
    return {"input": request.arguments}


def _reply(message: Message, kind: Any) -> ParsedMessage:
    content = get(message, "content")
    reasoning = get(message, "reasoning_content") or get(message, "reasoning")
    seen = ParsedMessage("assistant", text_of(content) or get(message, "refusal") or "")
    seen.reasoning = reasoning if isinstance(reasoning, str) else ""
    seen.signed = bool(get(message, "thinking_blocks"))  # where LiteLLM keeps Anthropic's
    seen.usage = usage_of(get(message, "usage"))
    seen.cut_off = any(get(message, key) in _CUT_OFF for key in ("finish_reason", "stop_reason", "status"))
    if kind == "message" and get(message, "model") is None:  # Anthropic's Message has this type too
        seen.item = kind
    for call in get(message, "tool_calls") or ():
        tool = get(call, "function") or get(call, "custom")
        arguments = get(tool, "arguments") or get(tool, "input")
        seen.requests.append(ToolRequest(get(call, "id") or "", get(tool, "name") or "", arguments))
    for block in _blocks(content):
        block_type = get(block, "type")
        if block_type == "tool_use":
            seen.requests.append(ToolRequest(get(block, "id"), get(block, "name"), get(block, "input")))
        elif block_type in THINKING:
            seen.reasoning += get(block, "thinking") or ""
            seen.signed = True
    return seen


def _responses_item(item: Message, kind: str) -> ParsedMessage:
    call_id = get(item, "call_id") or get(item, "id") or ""
    if kind.endswith("_output"):
        result = ToolResult(call_id, text_of(get(item, "output")), get(item, "status") == "failed")
        return ParsedMessage("tool", results=[result], item=kind)
    if kind == "mcp_approval_response":
        return ParsedMessage("system", item=kind)
    seen = ParsedMessage("assistant", item=kind, cut_off=get(item, "status") in _CUT_OFF)
    if kind == "reasoning":
        seen.reasoning = text_of(get(item, "summary")) or text_of(get(item, "content"))
        # Where the Agents SDK keeps Anthropic's, by way of LiteLLM.
        seen.signed = bool(get(get(item, "provider_data"), "thinking_blocks"))
    elif kind in _ANSWERED_BY_CALLER:
        sent = get(item, "arguments") or get(item, "input")
        arguments = sent or plain(get(item, "action") or get(item, "operation"))
        seen.requests.append(ToolRequest(call_id, get(item, "name") or kind.removesuffix("_call"), arguments))
    return seen


def _blocks(content: Any) -> list[Any] | tuple[Any, ...]:
    return content if isinstance(content, list | tuple) else ()


def _block_text(block: Any) -> str:
    if isinstance(block, str):
        return block
    text = get(block, "text") or get(block, "refusal") or get(block, "stdout") or get(block, "stderr")
    return text if isinstance(text, str) else ""


def _length(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(key) + _length(part) for key, part in value.items())
    return len(value) if isinstance(value, str) else len(str(value or ""))
