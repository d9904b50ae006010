"""Writes the reply to a client, and keeps its connection alive while the guard makes it wait."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Send

from guardrail.server.bodies import dumps, parse_object
from guardrail.server.errors import Refused
from guardrail.server.notice import Notice
from guardrail.server.upstream import RawHeaders
from guardrail.sessions.apis import Api
from guardrail.trajectory import wire
from guardrail.trajectory.wire import Json

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_PING = wire.sent_event({"type": "ping"})  # Anthropic's own; OpenAI's APIs have none that every client takes
_COMMENT = b": keep-alive\n\n"


class ClientReply:
    """The reply to the request to `api` that has `body`. `send` is the ASGI server's."""

    def __init__(self, send: Send, api: Api, body: Json):
        self.api, self.is_stream = api, bool(body.get("stream"))
        self.started = False  # the status is sent, and cannot change any more
        self.status: int | None = None
        self.headers: RawHeaders | None = None  # the provider's latest, for a reply that starts later
        self.notice: Notice | None = None  # text for the person, in front of the model's
        self._send, self._body = send, body
        self._written_at = time.monotonic()

    async def write(self, data: bytes, last: bool = False) -> None:
        """Send `data`, whole events of a stream."""
        await self._write(self.notice.in_stream(data) if self.notice else data, last)

    async def _write(self, data: bytes, last: bool = False) -> None:
        if not self.started:
            await self._start(200, self.headers or _STREAM_HEADERS)
        self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def send_whole(self, status: int, headers: RawHeaders, content: bytes) -> None:
        """Send a reply that is no stream. Once a stream has started, only an event can tell of an error."""
        if self.started:
            await self._write(self._error_event(status, content), last=True)
            return
        if self.notice and status == 200:
            content = self.notice.in_body(content)
        await self._start(status, [*headers, (b"content-length", b"%d" % len(content))])
        await self._send({"type": "http.response.body", "body": content})

    async def send_response(self, response: Json) -> None:
        """Send the body `response` in the form that the client asked for."""
        if not self.is_stream:
            await self.send_whole(200, self.headers or _JSON_HEADERS, dumps(response))
            return
        events = b"".join(map(wire.sent_event, wire.events(self.api, response, self._body)))
        await self.write(events + (b"data: [DONE]\n\n" if self.api == "chat" else b""), last=True)

    async def refuse(self, refusal: Refused) -> None:
        await self.send_whole(refusal.status, _JSON_HEADERS, dumps(refusal.body))

    @contextmanager
    def kept_alive(self, seconds: float | None) -> Iterator[None]:
        """Within the block, ping a stream that has been silent for `seconds`. With None, do not."""
        pings = asyncio.create_task(self._ping(seconds)) if seconds and self.is_stream else None
        try:
            yield
        finally:
            if pings:
                pings.cancel()

    async def _ping(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(self._written_at + seconds - time.monotonic())
            if time.monotonic() >= self._written_at + seconds:
                await self._write(_PING if self.api == "anthropic" else _COMMENT)

    async def _start(self, status: int, headers: RawHeaders) -> None:
        self.started, self.status = True, status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _error_event(self, status: int, content: bytes) -> bytes:
        error = (parse_object(content) or {}).get("error")
        if not isinstance(error, dict):
            error = Refused(status, f"the provider answered with status {status}").body["error"]
        if self.api == "responses":  # Codex reads only `response`, and the SDK raises only on `error`
            response: Json = {"object": "response", "status": "failed", "output": [], "error": error}
            return wire.sent_event({"type": "response.failed", "response": response, "error": error})
        return wire.sent_event({"error": error} if self.api == "chat" else {"type": "error", "error": error})
