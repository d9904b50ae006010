"""Converts pydantic-ai's messages to the dicts that the guard reads, and back with nothing lost."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from guardrail.monitor.spend import STATED_COST
from guardrail.sessions.session import OUTPUT_TOOL
from guardrail.trajectory.messages import CALLER_LIMIT, Json, Message, ending_of, get, text_of, to_json

from .. import needs

with needs("pydantic-ai"):
    from pydantic_ai import messages as types

SOURCE = "pydantic_ai"  # the key of a dict's index among the originals; an edited copy keeps it


class PydanticAIMessages:
    """A response becomes one dict, and a request one for each of its parts."""

    def __init__(self) -> None:
        self.limits_tokens = False  # whether the latest request had a limit on its reply's length
        self.output_tools: set[str] = set()
        self._originals: list[tuple[Any, Any, Message]] = []  # a response or a part, its message, its dict
        self._cache: dict[int, Message] = {}  # by the identity of the response or the part

    def read(self, messages: Sequence[Any]) -> list[Message]:
        """The agent's `messages` as dicts."""
        converted = []
        convert: Callable[[Any], Json]
        for message in messages:
            if isinstance(message, types.ModelResponse):
                parts = [message]
                convert = self._reply
            else:
                parts = message.parts
                convert = _request_part
            for part in parts:
                if id(part) not in self._cache:
                    self._cache[id(part)] = {**convert(part), SOURCE: len(self._originals)}
                    self._originals.append((part, message, self._cache[id(part)]))
                converted.append(self._cache[id(part)])
        return converted

    def write(self, converted: Sequence[Message]) -> list[Any]:
        """The guard's `converted` messages in the agent's form."""
        messages: list[Any] = []
        for one in converted:
            part, message = self._original(one)
            if isinstance(part, types.ModelResponse):
                messages.append(part)
            elif messages and isinstance(messages[-1], types.ModelRequest):
                messages[-1] = replace(messages[-1], parts=[*messages[-1].parts, part])
            else:
                messages.append(replace(message, parts=[part]))
        return messages

    def _original(self, converted: Message) -> tuple[Any, Any]:
        if SOURCE in converted:
            part, message, before = self._originals[converted[SOURCE]]
            if converted == before or part is message:  # the guard edits no reply
                return part, message
            part = replace(part, content=text_of(converted["content"]))  # a masked output
        elif converted["role"] == "assistant":
            part = message = types.ModelResponse([types.TextPart(converted["content"])])
        else:
            part = types.UserPromptPart(converted["content"])
            message = types.ModelRequest([])
        self._cache[id(part)] = converted
        self._originals.append((part, message, converted))  # which also keeps its identity from being reused
        return part, message

    def _reply(self, response: Any) -> Json:
        reason = get(response.provider_details, "finish_reason") or response.finish_reason
        if self.limits_tokens and ending_of(reason) == "cut_off" and not response.tool_calls:
            reason = CALLER_LIMIT
        elif reason == "tool_call":
            reason = "tool_use"
        blocks = []
        reasoning = ""
        for part in response.parts:
            is_thinking = isinstance(part, types.ThinkingPart)
            if is_thinking and (not part.signature or part.provider_name == "openai"):
                reasoning += part.content
                continue
            block = _reply_block(part)
            if block.get("name") in self.output_tools:
                block["name"] = OUTPUT_TOOL
            blocks.append(block)
        details = response.provider_details or {}
        usage = {**vars(response.usage), "service_tier": details.get("service_tier"), "cost": None}
        if details.keys() & STATED_COST:  # otherwise `cost` is pydantic-ai's own estimate
            usage["cost"] = float(response.usage.cost or 0)
        return {
            "role": "assistant",
            # pydantic-ai drops items that it does not know, and itself asks again after an empty reply.
            "content": blocks or [{"type": "dropped"}],
            "reasoning": reasoning,
            "usage": to_json(usage),
            "finish_reason": reason,
        }


def _reply_block(part: Any) -> Json:
    if isinstance(part, types.TextPart):
        return {"type": "text", "text": part.content}
    if isinstance(part, types.ThinkingPart):
        return {"type": "thinking", "thinking": part.content, "signature": part.signature}
    if isinstance(part, types.BaseToolCallPart):
        kind = "tool_use" if isinstance(part, types.ToolCallPart) else "server_tool_use"
        return {"type": kind, "id": part.tool_call_id, "name": part.tool_name, "input": part.args}
    if isinstance(part, types.BaseToolReturnPart):
        return {"type": "server_tool_result", "tool_use_id": part.tool_call_id, "content": _result(part)}
    return {"type": part.part_kind}  # such as a compaction or a file, which the guard leaves alone


def _request_part(part: Any) -> Json:
    if isinstance(part, types.BaseToolReturnPart):
        status = "success" if part.outcome == "success" else "error"
        return {"role": "tool", "tool_call_id": part.tool_call_id, "content": _result(part), "status": status}
    if isinstance(part, types.UserPromptPart):
        return {"role": "user", "content": _blocks(part.content)}
    if isinstance(part, types.SystemPromptPart):
        return {"role": "system", "content": part.content}
    if isinstance(part, types.RetryFeedbackPart):  # the framework's words, and not a person's
        return {"role": "user", "content": f"<system-reminder>{to_json(part.content)}</system-reminder>"}
    return {"role": "system", "content": [{"type": part.part_kind}]}


def _result(part: Any) -> Any:
    return _blocks([part.model_response_str(wrap_if_error=False), *part.files])


def _blocks(items: Sequence[Any]) -> Any:
    if isinstance(items, str):
        return items
    if len(items) == 1 and isinstance(items[0], str):
        return items[0]
    return [_block(item) for item in items if not isinstance(item, types.CachePoint)]


def _block(item: Any) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, types.ImageUrl):
        return {"type": "image", "url": item.url}
    if isinstance(item, types.BinaryContent) and item.is_image:
        return {"type": "image", "data": item.base64}
    return {"type": "file", "file_id": get(item, "identifier") or get(item, "content")}
