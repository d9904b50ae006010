"""Assembles the events of a stream into the response that the provider would have sent whole."""

import json
from typing import Any

from guardrail.trajectory.dialects import get, plain
from guardrail.trajectory.wire import Json

from .apis import Api


class StreamAssembler:
    """For a stream of `api`. With `awaits_usage`, a Chat stream has one more chunk after its stop reason."""

    def __init__(self, api: Api, awaits_usage: bool = False):
        self.api, self.awaits_usage = api, awaits_usage
        self.complete = False
        self._response: Any = {}
        self._text: list[str] = []
        self._calls: dict[int, Json] = {}

    def add(self, event: Any) -> bool:
        """Take the next `event`, and return whether it is the last."""
        if self.api == "chat":
            return self._add_chunk(event)
        if self.api == "anthropic":
            self._add_anthropic_event(event)
        elif event.type in ("response.completed", "response.incomplete"):
            self._response, self.complete = event.response, True
        return self.complete

    def _add_chunk(self, chunk: Any) -> bool:
        self._response.update(id=chunk.id, usage=chunk.usage or self._response.get("usage"))
        for choice in (choice for choice in chunk.choices or () if not choice.index):
            self._text.append(get(choice.delta, "content") or get(choice.delta, "refusal") or "")
            for part in get(choice.delta, "tool_calls") or ():
                call = self._calls.setdefault(part.index, {"id": part.id, "name": "", "pieces": []})
                call["name"] = call["name"] or get(part.function, "name")
                call["pieces"].append(get(part.function, "arguments") or "")
            if choice.finish_reason:
                self._response["ending"], self.complete = choice.finish_reason, True
        return self.complete and bool(self._response["usage"] or not self.awaits_usage)

    def _add_anthropic_event(self, event: Any) -> None:
        if event.type == "message_start":
            self._response.update(id=event.message.id, usage=plain(event.message.usage))
        elif event.type == "content_block_start" and (block := event.content_block).type == "tool_use":
            self._calls[event.index] = {"id": block.id, "name": block.name, "pieces": []}
        elif event.type == "content_block_delta":
            self._text.append(get(event.delta, "text") or "")
            if event.index in self._calls:
                self._calls[event.index]["pieces"].append(get(event.delta, "partial_json") or "")
        elif event.type == "message_delta":
            self._response["ending"] = event.delta.stop_reason
            self._response["usage"] |= {name: count for name, count in plain(event.usage).items() if count}
        self.complete = event.type == "message_stop"

    def response(self) -> Any:
        if self.api == "responses":
            return self._response
        text, ending = "".join(self._text), self._response.get("ending")
        calls = [(call["id"], call["name"], "".join(call["pieces"])) for call in self._calls.values()]
        if self.api == "chat":
            made = [
                {"id": own, "type": "function", "function": {"name": n, "arguments": a}}
                for own, n, a in calls
            ]
            message = {"role": "assistant", "content": text, "tool_calls": made}
            return {**self._response, "choices": [{"message": message, "finish_reason": ending}]}
        content = [
            {"type": "tool_use", "id": own, "name": name, "input": _parsed(a)} for own, name, a in calls
        ]
        said = [{"type": "text", "text": text}] if text else []
        return {**self._response, "content": [*said, *content], "stop_reason": ending}


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except ValueError:  # cut off
        return {}
