"""Converts LangChain's messages to the dicts that the guard reads, and back with nothing lost."""

import json
import uuid
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from guardrail.monitor.spend import STATED_COST
from guardrail.sessions.session import OUTPUT_TOOL
from guardrail.trajectory.messages import (
    CALLER_LIMIT,
    Json,
    Message,
    blocks_of,
    ending_of,
    get,
    parse_message,
    stop_reason_of,
    to_json,
)

from .. import needs

with needs("langgraph"):
    from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages, messages_from_dict

# In the `additional_kwargs` of a reply that stands in for the error with which a provider refused a request.
REFUSED = "guardrail_refused"
_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_PRICED_BY = ("service_tier", "speed", "inference_geo", "server_tool_use", "iterations")
_CALL_BLOCKS = ("tool_use", "tool_call", "tool_call_chunk", "invalid_tool_call")  # `tool_calls` has them too
_READ_ELSEWHERE = ("tool_calls", "parsed", "reasoning", "reasoning_content")  # of `additional_kwargs`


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
        self.output_tools: Collection[str] = ()
        self.limits_tokens = True  # whether a reply that is cut off met the caller's own limit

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
        entry = self._cache.get(id(message))
        content = get(message, "content")
        if entry is None or entry.content is not content:
            (typed,) = convert_to_messages([message])
            converted = _as_dict(typed, self.limits_tokens)
            for call in converted.get("tool_calls", ()):
                if call["function"]["name"] in self.output_tools:
                    call["function"]["name"] = OUTPUT_TOOL
            entry = self._cache[id(message)] = ConvertedMessage(message, content, converted)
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


def _as_dict(message: BaseMessage, limits_tokens: bool) -> Message:
    """A Chat Completions message, with the rest of LangChain's fields under `langchain`."""
    fields = to_json(message.model_dump(exclude={"content", "artifact"}))
    role = "tool" if message.type in ("tool", "function") else _ROLES.get(message.type, "system")
    converted = {"role": fields.get("role") or role, "content": to_json(message.content)}
    if message.type == "tool":
        converted.update(tool_call_id=fields["tool_call_id"], status=fields["status"])
    elif isinstance(message, AIMessage):
        if isinstance(message.content, list):  # the guard is shown other blocks than these
            fields["content"] = converted["content"]
        converted.update(_reply_fields(message, fields, limits_tokens))
    return {**converted, "langchain": fields}


def _reply_fields(message: AIMessage, fields: Json, limits_tokens: bool) -> Json:
    calls = [
        _chat_call(c["id"], c["name"], c["args"]) for c in (*message.tool_calls, *message.invalid_tool_calls)
    ]
    listed = {call["id"] for call in calls}
    blocks: list[Any] = []
    for block in blocks_of(fields.get("content")):
        if get(block, "type") == "non_standard":
            block = block["value"]
        blocks += _readable_blocks(block)
        if get(block, "type"):  # `tool_calls` lacks some, such as a request for approval
            requests = parse_message(block).requests
            calls += [_chat_call(*request) for request in requests if request.id not in listed]
    if message.response_metadata.get("object") == "response" and not (blocks or calls):
        blocks.append({"type": "dropped"})  # LangChain drops the items that it does not know
    thoughts = [part.get("reasoning", "") for part in message.content_blocks if part["type"] == "reasoning"]
    if any(get(block, "type") == "thinking" for block in blocks):  # the blocks hold them already
        thoughts = []
    reason = message.response_metadata.get("finish_reason") or stop_reason_of(message.response_metadata)
    if limits_tokens and not calls and ending_of(reason) == "cut_off":
        reason = CALLER_LIMIT
    content = blocks if "content" in fields else message.content
    other_fields = {  # such as `audio`, `refusal` and `function_call`
        key: value
        for key, value in fields["additional_kwargs"].items()
        if key not in _READ_ELSEWHERE and not key.startswith("_")
    }
    return {
        **other_fields,
        "content": content,
        "tool_calls": calls,
        "reasoning": "".join(map(str, thoughts)),
        "usage": _usage_of(message),
        "finish_reason": reason,
    }


def _usage_of(message: AIMessage) -> Json | None:
    """LangChain's counts, with what else in the response bears on the price."""
    if not message.usage_metadata:
        return None
    metadata = message.response_metadata
    own = metadata.get("usage") or metadata.get("token_usage")  # Anthropic's or OpenAI's record
    usage: Json = to_json(message.usage_metadata)
    for name in (*_PRICED_BY, *STATED_COST):
        value = metadata.get(name, get(own, name))
        if value is not None:
            usage[name] = to_json(value)
    return usage


def _readable_blocks(block: Any) -> list[Any]:
    """A block, which may be LangChain's own, Anthropic's or a Responses item, in Anthropic's form."""
    kind = get(block, "type")
    extras = get(block, "extras") or {}
    if kind == "reasoning" and "signature" in extras:
        return [{"type": "thinking", "thinking": block.get("reasoning", "")}]
    if kind == "server_tool_call":
        return [_hosted_call(block.get("id"), extras.get("tool_name") or block["name"], block.get("args"))]
    if kind == "server_tool_result":
        return [_hosted_result(block["tool_call_id"], block.get("output"), block.get("status") == "error")]
    if not kind:
        return [block]
    if kind == "reasoning" or kind in _CALL_BLOCKS:
        return []
    item = parse_message(block)
    hosted = [_hosted_call(*request) for request in item.hosted_requests]
    hosted += [_hosted_result(*result) for result in (*item.hosted_results, *item.results)]
    if item.opaque:
        hosted.append(block)
    return hosted


def _hosted_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments}


def _hosted_result(call_id: str, output: Any, failed: bool) -> Json:
    return {"type": "server_tool_result", "tool_use_id": call_id, "content": output, "is_error": failed}


def _chat_call(call_id: str | None, name: str | None, arguments: Any) -> Json:
    if not isinstance(arguments, str):
        arguments = json.dumps(to_json(arguments))
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}
