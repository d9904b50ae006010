"""Converts LangChain's messages to the dicts that the guard reads, and back with nothing lost."""

import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from guardrail.trajectory.dialects import Message, get, plain

from ..common.extras import needs

with needs("langgraph"):
    from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages, messages_from_dict

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}


class ConvertedMessage(NamedTuple):
    original: Any
    content: Any  # as it was then, to notice a message that is changed in place
    converted: Message


class LangChainMessages:
    """Remembers what it has read, so that a message which the guard keeps comes back as the same object."""

    def __init__(self) -> None:
        self._cache: dict[int, ConvertedMessage] = {}  # by the identity of the original
        self._by_message_id: dict[str, BaseMessage] = {}
        self._uses_dicts = False

    def read(self, messages: Sequence[Any]) -> list[Message]:
        """The graph's `messages` as dicts."""
        self._uses_dicts = bool(messages) and all(isinstance(message, dict) for message in messages[-2:])
        return [self._convert(message) for message in messages]

    def write(self, messages: Sequence[Message]) -> list[Any]:
        """The guard's `messages` in the graph's form."""
        originals = {id(entry.converted): entry.original for entry in self._cache.values()}
        return [originals.get(id(message)) or self._rebuild(message) for message in messages]

    def _convert(self, message: Any) -> Message:
        if isinstance(message, dict) and "role" in message:
            return message
        entry, content = self._cache.get(id(message)), get(message, "content")
        if entry is None or entry.content is not content:
            (typed,) = convert_to_messages([message])
            entry = self._cache[id(message)] = ConvertedMessage(message, content, _as_dict(typed))
            if typed.id:
                self._by_message_id[typed.id] = typed
        return entry.converted

    def _rebuild(self, converted: Message) -> Any:
        fields = converted.get("langchain")
        if fields is None and (self._uses_dicts or converted.keys() != {"role", "content"}):
            return converted
        if fields is None:  # the guard wrote it
            message = convert_to_messages([{**converted, "id": str(uuid.uuid4())}])[0]
        elif original := self._by_message_id.get(fields["id"]):
            message = original.model_copy(update={"content": fields.get("content", converted["content"])})
        else:
            data = {"content": converted["content"], **fields}
            message = messages_from_dict([{"type": data["type"], "data": data}])[0]
        self._cache[id(message)] = ConvertedMessage(message, message.content, converted)
        return message


def _as_dict(message: BaseMessage) -> Message:
    """A Chat Completions message, with the rest of LangChain's fields under `langchain`."""
    fields = plain(message.model_dump(exclude={"content", "artifact"}))
    role = "tool" if message.type in ("tool", "function") else _ROLES.get(message.type, "system")
    converted = {"role": fields.get("role") or role, "content": plain(message.content)}
    if message.type == "tool":
        converted.update(tool_call_id=fields["tool_call_id"], status=fields["status"])
    elif isinstance(message, AIMessage):
        converted.update(_reply_fields(message))
        if isinstance(blocks := converted["content"], list):  # a streamed call's block lacks its arguments
            fields["content"] = blocks
            converted["content"] = [block for block in blocks if get(block, "type") != "tool_use"]
    return {**converted, "langchain": fields}


def _reply_fields(message: AIMessage) -> dict[str, Any]:
    calls = [
        {"id": call["id"], "function": {"name": call["name"], "arguments": _as_text(call["args"])}}
        for call in (*message.tool_calls, *message.invalid_tool_calls)
    ]
    metadata = message.response_metadata
    thoughts = [part.get("reasoning", "") for part in message.content_blocks if part["type"] == "reasoning"]
    signed = any(get(block, "type") == "thinking" for block in message.content)
    return {
        "tool_calls": calls,
        "reasoning": "" if signed else "".join(map(str, thoughts)),
        "usage": plain(message.usage_metadata),
        "finish_reason": metadata.get("finish_reason")
        or metadata.get("stop_reason")
        or metadata.get("status"),
    }


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(plain(arguments))
