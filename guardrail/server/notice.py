"""Puts the guard's notices for a person in front of a reply, whole or streamed."""

import uuid
from collections.abc import Iterator
from functools import cached_property

from guardrail.server.bodies import EventSplitter, data_of, dumps, parse_object
from guardrail.sessions.apis import Api
from guardrail.sessions.notices import MARK
from guardrail.trajectory import wire
from guardrail.trajectory.content import get
from guardrail.trajectory.wire import Json
from guardrail.util.text import printable

_PARTS = {"chat": "choices", "responses": "output", "anthropic": "content"}  # of a response


class Notice:
    """For one reply of `api`. It takes out of `sentences` those that are there when the reply begins."""

    def __init__(self, api: Api, sentences: list[str]):
        self.api, self.sentences = api, sentences
        self._id = f"msg_guardrail_{uuid.uuid4().hex}"
        self._is_sent = False

    @cached_property
    def text(self) -> str:
        text = "".join(f"{MARK} {printable(sentence)}\n\n" for sentence in self.sentences)
        self.sentences.clear()
        return text

    def in_body(self, content: bytes) -> bytes:
        """`content`, a whole response, with the notice."""
        response = parse_object(content) if self.text else None
        return dumps(self._in_response(response)) if response and _PARTS[self.api] in response else content

    def in_stream(self, data: bytes) -> bytes:
        """`data`, the next whole events of the reply's stream, with the notice."""
        if not (data and self.text):
            return data
        splitter, parts = EventSplitter(), list[bytes]()
        for sent in splitter.feed(data):
            event = parse_object(data_of(sent))
            parts += map(wire.sent_event, self._in_place_of(event)) if event else [sent]
        return b"".join(parts) + splitter.rest

    def _in_response(self, response: Json) -> Json:
        parts = response[_PARTS[self.api]]
        if self.api != "chat":
            return {**response, _PARTS[self.api]: [self._part, *parts]}
        for choice in parts[:1]:
            choice["message"]["content"] = self.text + (choice["message"].get("content") or "")
        return response

    def _in_place_of(self, event: Json) -> Iterator[Json]:
        if self.api == "chat":
            if event.get("choices") and not self._is_sent:
                self._is_sent = True
                choice = {
                    "index": 0,
                    "delta": {"role": "assistant", "content": self.text},
                    "finish_reason": None,
                }
                yield {**event, "choices": [choice], "usage": None}
            yield event
            return
        index = "index" if self.api == "anthropic" else "output_index"
        if isinstance(event.get(index), int):
            if not self._is_sent:
                self._is_sent = True
                alone = {_PARTS[self.api]: [self._part], "usage": {}}
                yield from (own for own in wire.events(self.api, alone, {}) if index in own)
            event[index] += 1
        elif self._is_sent and get(event.get("response"), "output"):
            event["response"] = self._in_response(event["response"])
        yield event

    @property
    def _part(self) -> Json:
        """The notice as a block or an item of its own, so that the reply's last text stays the answer."""
        if self.api == "anthropic":
            return {"type": "text", "text": self.text}
        content = [{"type": "output_text", "text": self.text, "annotations": []}]
        return {
            "type": "message",
            "id": self._id,
            "role": "assistant",
            "status": "completed",
            "content": content,
        }
