"""Listen to a stream on its way to the caller, and hold nothing back."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any

from guardrail.errors import Stopped
from guardrail.trajectory.dialects import get, plain
from guardrail.util.threads import in_thread

from ._apis import Api, Json, heard_in
from ._exchange import Exchange
from ._runs import bind_id


class Listener:
    """Gathers events into the response that the provider would have sent whole."""

    def __init__(self, api: Api, exchange: Exchange):
        self.api, self.exchange = api, exchange
        self._response: Any = {}
        self._text: list[str] = []
        self._calls: dict[int, Json] = {}
        self._whole = self._told = False
        self._awaits_usage = bool(get(exchange.request.context.get("stream_options"), "include_usage"))

    def tap(self, stream: Any) -> None:
        events = stream._iterator
        stream._iterator = self._passing(events) if isinstance(events, Iterator) else self._apassing(events)

    def _passing(self, events: Any) -> Iterator[Any]:
        try:
            with closing(events):
                for event in events:
                    if self._is_last(event):  # many callers read no further
                        self._tell()
                    yield event
        except Exception:  # not `finally`: the garbage collector may end a stream while our locks are held
            self._tell()
            raise
        self._tell()

    async def _apassing(self, events: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(events):
                async for event in events:
                    if self._is_last(event):
                        await in_thread(self._tell)
                    yield event
        except Exception:
            await in_thread(self._tell)
            raise
        await in_thread(self._tell)

    def _tell(self) -> None:
        told, self._told = self._told, True
        if not told and not self._whole:
            self.exchange.fail()
        elif not told:
            # A stop raises nothing here, since the caller has the answer already.
            with self.exchange.directory.setup.shield(), suppress(Stopped):
                heard = heard_in(self.api, self._gathered())
                bind_id(heard.id, self.exchange.run)
                self.exchange.hear(heard)

    def _is_last(self, event: Any) -> bool:
        with self.exchange.directory.setup.shield():
            if self.api == "chat":
                return self._chunk(event)
            if self.api == "anthropic":
                self._event(event)
            elif event.type in ("response.completed", "response.incomplete"):
                self._response, self._whole = event.response, True
        return self._whole

    def _chunk(self, chunk: Any) -> bool:
        self._response.update(id=chunk.id, usage=chunk.usage or self._response.get("usage"))
        for choice in (choice for choice in chunk.choices or () if not choice.index):
            self._text.append(get(choice.delta, "content") or get(choice.delta, "refusal") or "")
            for part in get(choice.delta, "tool_calls") or ():
                call = self._calls.setdefault(part.index, {"id": part.id, "name": "", "pieces": []})
                call["name"] = call["name"] or get(part.function, "name")
                call["pieces"].append(get(part.function, "arguments") or "")
            if choice.finish_reason:
                self._response["ending"], self._whole = choice.finish_reason, True
        return self._whole and bool(self._response["usage"] or not self._awaits_usage)

    def _event(self, event: Any) -> None:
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
        self._whole = event.type == "message_stop"

    def _gathered(self) -> Any:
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
