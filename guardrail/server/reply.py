"""Writes the reply to a client: with the guard's notices in front, and with pings while it has to wait."""

import asyncio
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from starlette.types import Send

from guardrail.server.errors import Refused
from guardrail.sessions.apis import Api, dumps, loads
from guardrail.sessions.overlay import NOTICE_MARK
from guardrail.trajectory import wire
from guardrail.trajectory.messages import Json, get
from guardrail.util.text import printable

RawHeaders = list[tuple[bytes, bytes]]
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_PING = wire.sent_event({"type": "ping"})  # Anthropic's own; OpenAI's APIs have none that every client takes
_COMMENT = b": keep-alive\n\n"
_END_OF_EVENT = re.compile(rb"\r?\n\r?\n")
_PARTS = {"chat": "choices", "responses": "output", "anthropic": "content"}  # of a response
_OPENING_EVENTS = ("message_start", "response.created", "response.queued", "response.in_progress")


class ClientReply:
    """The reply to one request.

    Args:
        send: The ASGI server's.
        api: The API that the request is for.
        body: The request's body.
        take_notices: Gives the sentences to put in front of the model's text, when that begins.
    """

    def __init__(self, send: Send, api: Api, body: Json, take_notices: Callable[[], list[str]]):
        self.api = api
        self.is_stream = bool(body.get("stream"))
        self.started = False  # the status is sent, and cannot change any more
        self.status: int | None = None
        self.headers: RawHeaders | None = None  # the provider's latest, for a reply that starts later
        self.take_notices = take_notices
        self._send = send
        self._body = body
        self._notices = NoticeWriter(api)
        self._has_content = False  # some of the model's reply has been written
        self._written_at = time.monotonic()

    async def write(self, data: bytes, last: bool = False) -> None:
        """Send `data`, whole events of the reply's stream."""
        if data and not self._has_content:
            self._has_content = True
            self._notices.add(self.take_notices())
        await self._write(self._notices.in_stream(data), last)

    async def show_progress(self, opening: bytes, sentence: str) -> None:
        """Send `sentence` ahead of a stream that is held back. `opening` is that stream's first event."""
        await self._write(self._notices.ahead_of(opening, sentence))

    async def send_whole(self, status: int, headers: RawHeaders, content: bytes) -> None:
        """Send a reply that is no stream. Once a stream has started, only an event can tell of an error."""
        if self.started:
            await self._write(self._error_event(status, content), last=True)
            return
        if status == 200:
            self._notices.add(self.take_notices())
            content = self._notices.in_body(content)
        await self._start(status, [*headers, (b"content-length", b"%d" % len(content))])
        await self._send({"type": "http.response.body", "body": content})

    async def send_response(self, response: Json) -> None:
        """Send the body `response` in the form that the client asked for."""
        if not self.is_stream:
            await self.send_whole(200, self.headers or _JSON_HEADERS, dumps(response))
            return
        events = b"".join(map(wire.sent_event, wire.events(self.api, response, self._body)))
        if self.api == "chat":
            events += b"data: [DONE]\n\n"
        await self.write(events, last=True)

    async def refuse(self, refusal: Refused) -> None:
        await self.send_whole(refusal.status, _JSON_HEADERS, dumps(refusal.body))

    async def ping(self, seconds: float) -> None:
        """Ping a stream if it has been silent for `seconds`."""
        if self.is_stream and time.monotonic() >= self._written_at + seconds:
            await self._write(_PING if self.api == "anthropic" else _COMMENT)

    @contextmanager
    def kept_alive(self, seconds: float | None) -> Iterator[None]:
        """Within the block, ping a stream whenever it has been silent for `seconds`. With None, do not."""

        async def ping_always(seconds: float) -> None:
            while True:
                await asyncio.sleep(self._written_at + seconds - time.monotonic())
                await self.ping(seconds)

        with ExitStack() as stack:
            if seconds and self.is_stream:
                stack.callback(asyncio.create_task(ping_always(seconds)).cancel)
            yield

    async def _write(self, data: bytes, last: bool = False) -> None:
        if not self.started:
            await self._start(200, self.headers or _STREAM_HEADERS)
        self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, headers: RawHeaders) -> None:
        self.started = True
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _error_event(self, status: int, content: bytes) -> bytes:
        error = (parse_object(content) or {}).get("error")
        if not isinstance(error, dict):
            error = Refused(status, f"the provider answered with status {status}").body["error"]
        # Within a stream, agents ask again only after errors of these kinds.
        if status >= 500 and self.api == "anthropic":
            error = {**error, "type": "overloaded_error"}
        elif status >= 500 and not error.get("code"):
            error = {**error, "code": "server_error"}
        elif status == 429 and not error.get("code"):
            error = {**error, "code": "rate_limit_exceeded"}

        if self.api == "responses":  # Codex reads only `response`, and the SDK raises only on `error`
            response: Json = {"object": "response", "status": "failed", "output": [], "error": error}
            return wire.sent_event({"type": "response.failed", "response": response, "error": error})
        if self.api == "chat":
            return wire.sent_event({"error": error})
        return wire.sent_event({"type": "error", "error": error})


class NoticeWriter:
    """Puts notices into one reply of `api`.

    Where the API allows it, they are blocks or items of their own, so the reply's last text stays the answer.
    """

    def __init__(self, api: Api):
        self._api = api
        self._index = "index" if api == "anthropic" else "output_index"
        self._parts: list[Json] = []  # a text block or a message for each time that notices were added
        self._sent = 0  # how many of them the stream has had
        self._has_opened = False  # the stream's opening was sent ahead
        self._usage: Json = {}  # of an opening that was left out

    def add(self, sentences: list[str]) -> None:
        text = "".join(f"{NOTICE_MARK} {printable(' '.join(sentence.split()))}\n\n" for sentence in sentences)
        if not text:
            return
        if self._api != "responses":
            self._parts.append({"type": "text", "text": text})
            return
        item = {"type": "message", "id": f"msg_guardrail_{uuid.uuid4().hex}", "role": "assistant"}
        content = [{"type": "output_text", "text": text, "annotations": []}]
        self._parts.append({**item, "status": "completed", "content": content})

    def in_body(self, content: bytes) -> bytes:
        """`content`, a whole response, with the notices."""
        if self._parts and (response := parse_object(content)) and _PARTS[self._api] in response:
            return dumps(self._in_response(response))
        return content

    def in_stream(self, data: bytes) -> bytes:
        """`data`, the next whole events of the reply's stream, with the notices."""
        if not self._parts:
            return data
        splitter = EventSplitter()
        written: list[bytes] = []
        for sent in splitter.feed(data):
            if event := parse_object(data_of(sent)):
                written += map(wire.sent_event, self._in_place_of(event))
            else:
                written.append(sent)
        return b"".join(written) + splitter.rest

    def ahead_of(self, opening: bytes, sentence: str) -> bytes:
        """The events that show `sentence` before the reply has begun."""
        event = parse_object(data_of(opening)) or {}
        if not (event.get("type") in _OPENING_EVENTS or event.get("choices")):
            return b""
        self.add([sentence])
        events = list(self._unsent(event))
        if self._api != "chat" and not self._has_opened:
            self._has_opened = True
            events.insert(0, event)
        return b"".join(map(wire.sent_event, events))

    def _in_response(self, response: Json) -> Json:
        name = _PARTS[self._api]
        if self._api != "chat":
            return {**response, name: [*self._parts, *response[name]]}
        for choice in response[name][:1]:
            text = "".join(part["text"] for part in self._parts)
            choice["message"]["content"] = text + (choice["message"].get("content") or "")
        return response

    def _in_place_of(self, event: Json) -> Iterator[Json]:
        if self._has_opened and event.get("type") in _OPENING_EVENTS:
            self._usage = get(event.get("message"), "usage") or {}
            return
        if event.get("choices"):
            yield from self._unsent(event)
        elif isinstance(event.get(self._index), int):
            yield from self._unsent(event)
            event[self._index] += self._sent
        elif event.get("type") == "message_delta":
            yield from self._unsent(event)
            counts = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
            event["usage"] = self._usage | counts
        elif self._sent and get(event.get("response"), "output"):
            event["response"] = self._in_response(event["response"])
        yield event

    def _unsent(self, next_event: Json) -> Iterator[Json]:
        """The events of the notices that the stream has not had yet."""
        for part in self._parts[self._sent :]:
            if self._api == "chat":
                delta = {"content": part["text"]}
                if not self._sent:
                    delta["role"] = "assistant"
                choice = {"index": 0, "delta": delta, "finish_reason": None}
                yield {**next_event, "choices": [choice], "usage": None}
            else:
                for event in wire.events(self._api, {_PARTS[self._api]: [part], "usage": {}}, {}):
                    if self._index in event:
                        yield {**event, self._index: self._sent}
            self._sent += 1


class EventSplitter:
    """Cuts the chunks of a stream of server-sent events into whole events, and loses no byte."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The events that `chunk` completes."""
        searched = max(len(self.rest) - 3, 0)
        self.rest += chunk
        while end := _END_OF_EVENT.search(self.rest, searched):
            event = bytes(self.rest[: end.end()])
            searched = 0
            del self.rest[: len(event)]
            yield event


def data_of(event: bytes) -> bytes:
    """The data in one server-sent `event`."""
    return b"\n".join(line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))


def parse_object(text: bytes) -> Json | None:
    """The JSON object in `text`, or None if it holds anything else."""
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict):
        return value
    return None
