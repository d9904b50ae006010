"""Relays a request to its provider, and the reply to the client, with the guard's notices and with pings."""

import asyncio
import re
import time
import urllib.request
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
from multidict import CIMultiDict
from starlette.requests import Request
from starlette.types import Send
from yarl import URL

from guardrail.agent.model import is_retryable, retry_after
from guardrail.errors import GuardrailError
from guardrail.server.errors import Refused
from guardrail.server.settings import ServerSettings
from guardrail.sessions.apis import Api, dumps, loads
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.overlay import NOTICE_MARK
from guardrail.sessions.streams import StreamGate
from guardrail.trajectory import wire
from guardrail.trajectory.messages import Json, get, with_changes
from guardrail.trajectory.reasoning import BETA
from guardrail.util.log import log_fault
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
            if event := parse_object(_data_of(sent)):
                written += map(wire.sent_event, self._in_place_of(event))
            else:
                written.append(sent)
        return b"".join(written) + splitter.rest

    def ahead_of(self, opening: bytes, sentence: str) -> bytes:
        """The events that show `sentence` before the reply has begun."""
        event = parse_object(_data_of(opening)) or {}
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


def _data_of(event: bytes) -> bytes:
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


T = TypeVar("T")
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)  # where the provider does not say how long to wait
LONGEST_RETRY_DELAY = 120  # the client is told of a longer one
OWN_PREFIX = "x-guardrail-"
CONNECT_SECONDS = 30  # there is no other time limit: the client has its own, and hangs up
# These describe one connection, so a proxy does not pass them on.
_CONNECTION_HEADERS = frozenset(
    (
        *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"),
        *("proxy-authorization", "proxy-authenticate", "proxy-connection"),
    )
)
_READABLE_ENCODINGS = ("gzip", "deflate", "identity")
PROGRESS_SECONDS = (3, 20, 60, 120, 300, 600, 1200)  # when the person is told that a check is still running


class Upstream:
    """The connections to the providers in `settings`. Make it within the event loop."""

    def __init__(self, settings: ServerSettings):
        given = {"openai": settings.openai_url, "anthropic": settings.anthropic_url}
        self._urls = {provider: URL(url) for provider, url in given.items() if url}
        self._proxies = {  # aiohttp would look them up again for each request
            provider: urllib.request.getproxies().get(url.scheme)
            for provider, url in self._urls.items()
            if not urllib.request.proxy_bypass(url.host or "")
        }
        self._keys = settings.keys
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies must not reach another
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        )

    async def close(self) -> None:
        await self._session.close()

    def url_for(self, request: Request) -> tuple[URL, str | None]:
        """Where `request` goes, and through which proxy. Only the end of the path and the query are its."""
        path = request.scope["raw_path"].decode("latin-1")
        decoded = request.scope["path"]
        if not path.startswith("/") or ".." in decoded.replace("\\", "/").split("/"):
            raise Refused(400, "the path leads out of the provider's base URL")
        # Both providers have routes such as `/v1/models`, so there the headers decide.
        only_openai = decoded.removeprefix("/v1").startswith(("/chat/", "/responses"))
        has_headers = "anthropic-version" in request.headers or "x-api-key" in request.headers
        provider = "openai"
        if (has_headers and not only_openai) or "/v1/messages" in decoded or decoded.startswith("/api/"):
            provider = "anthropic"
        if provider not in self._urls:
            raise Refused(404, f"this server has no address for that API; start it with --{provider}-url")
        if provider == "openai" and path.startswith("/v1/"):  # its SDK's base URL ends with the version
            path = path.removeprefix("/v1")
        base = self._urls[provider]
        query = "&".join(
            filter(None, [base.raw_query_string, request.scope["query_string"].decode("latin-1")])
        )
        address = str(base.with_query(None).with_fragment(None)).rstrip("/") + path
        if query:
            address += f"?{query}"
        return URL(address, encoded=True), self._proxies.get(provider)

    async def send(
        self,
        request: Request,
        headers: CIMultiDict[str],
        body: bytes | AsyncIterable[bytes] | None,
        decompress: bool = False,
    ) -> aiohttp.ClientResponse:
        """Send `request` on with `headers` and `body`. With `decompress`, the reply is readable."""
        url, proxy = self.url_for(request)
        if decompress and "accept-encoding" in headers:
            accepted = [each.strip() for each in headers["accept-encoding"].split(",")]
            readable = [each for each in accepted if each.startswith(_READABLE_ENCODINGS)]
            headers["accept-encoding"] = ", ".join(readable) or "identity"
        for name in ("authorization", "x-api-key"):
            given = headers.get(name, "").rpartition(" ")[2]
            if given in self._keys:
                headers[name] = headers[name].replace(given, self._keys[given])
        if url.user is not None and "authorization" in headers:
            url = url.with_user(None)
        try:
            return await self._session.request(
                request.method,
                url,
                headers=headers,
                data=body,
                proxy=proxy,
                allow_redirects=False,
                auto_decompress=decompress,
            )
        except (aiohttp.ClientError, TimeoutError) as error:  # its text may hold the URL, and so a key
            raise Refused(502, f"no reply from {url.host}:{url.port} ({type(error).__name__})") from error

    async def pass_through(self, request: Request, send: Send, content: bytes | None = None) -> None:
        """Relay a request and its reply as they are. `content` is the body, if it has been read."""
        has_body = "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0))
        is_read = asyncio.Event()

        async def upload() -> AsyncIterator[bytes]:
            async for chunk in request.stream():
                yield chunk
            is_read.set()

        body: bytes | AsyncIterable[bytes] | None = content
        if content is None and has_body:
            body = upload()
        else:
            is_read.set()

        async def relay() -> None:
            async with await self.send(request, _request_headers(request), body) as response:
                headers = _end_to_end(response.raw_headers)
                await send({"type": "http.response.start", "status": response.status, "headers": headers})
                with suppress(aiohttp.ClientError):  # the connection is then closed in mid-reply, as it was
                    async for chunk in response.content.iter_any():
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    await send({"type": "http.response.body", "body": b""})

        await unless_hung_up(request, relay(), is_read)


@dataclass
class GuardedCall:
    """Answers one `request` to the proxy, whose body was sent as `content`."""

    exchange: Exchange
    upstream: Upstream
    request: Request
    content: bytes
    reply: ClientReply
    keep_alive: float | None = None  # as in `ServerSettings`
    shows_progress: bool = True
    guard_seconds: float = 0.0
    is_delivered: bool = False  # the client has the reply's last event, and may well hang up now
    answer: Json | None = None  # the response that the guard has accepted for the client
    _retry_delays: list[float] = field(default_factory=lambda: list(RETRY_DELAYS))
    _has_passed_events: bool = False
    _work: asyncio.Future[Any] | None = None

    async def run(self) -> None:
        exchange = self.exchange
        try:
            await self._in_guard(exchange.begin)
            while exchange.needs_request:
                if exchange.config.has_limits:
                    await self._in_guard(exchange.wait_for_room)
                if exchange.needs_request and await self._ask_provider():
                    return
            assert exchange.replacement
            await self.reply.send_response(exchange.replacement)
        except Refused as refusal:
            await self._in_guard(exchange.fail)
            await self.reply.refuse(refusal)
        except GuardrailError as error:
            await self.reply.refuse(Refused(400, str(error)))
        except Exception as error:
            log_fault("the server", error)
            await self.reply.refuse(Refused(500, f"the guard failed ({type(error).__name__}); see its log"))

    async def after_hang_up(self) -> Json | None:
        """Finish what `run` was doing when it was cancelled. Returns the response that the client missed."""
        exchange = self.exchange
        if self._work:
            await asyncio.wait([self._work])  # a check goes on, so that the client's retry has its result
        if exchange.needs_request:
            await asyncio.to_thread(exchange.fail)
        exchange.finish()
        if exchange.needs_request:
            return None
        return exchange.replacement or self.answer

    async def _ask_provider(self) -> bool:
        """Make one request, and return whether the client has had its reply."""
        try:
            response = await self.upstream.send(self.request, *self._outgoing(), decompress=True)
            async with response:
                is_stream = self.reply.is_stream and response.content_type != "application/json"
                if response.status == 200 and is_stream:
                    return await self._relay_stream(response)
                stated = response.headers.get("x-should-retry")  # both providers' SDKs go by this first
                has_failed = response.status != 200 and stated != "false"
                asks_for_retry = has_failed and (stated == "true" or is_retryable(response.status))
                if asks_for_retry and await self._wait_to_retry(retry_after(response.headers)):
                    return False
                return await self._relay_whole(response)
        except Refused as refusal:
            if refusal.status == 502 and await self._wait_to_retry(None):
                return False
            raise

    async def _wait_to_retry(self, seconds: float | None) -> bool:
        """Once a ping has sent the status 200, no SDK will retry, so the server does it in their place."""
        if not (self.reply.started and self._retry_delays) or self._has_passed_events:
            return False
        usual = self._retry_delays.pop(0)
        if seconds and seconds > LONGEST_RETRY_DELAY:
            return False
        with self.reply.kept_alive(self.keep_alive):
            await asyncio.sleep(seconds or usual)
        return True

    def _outgoing(self) -> tuple[CIMultiDict[str], bytes]:
        """The headers and the body to send: the client's own bytes, unless the guard has a change."""
        with self.exchange.config.catch_faults():
            if changes := self.exchange.changes:
                content = dumps(with_changes(self.exchange.request.body, changes))
                headers = _request_headers(self.request)
                for outdated in ("content-length", "content-encoding", "idempotency-key"):
                    headers.popall(outdated, None)
                betas = ",".join(headers.getall("anthropic-beta", []))
                if get(changes.get("thinking"), "block_binding") and BETA not in betas:
                    headers["anthropic-beta"] = f"{betas},{BETA}".lstrip(",")
                return headers, content
        return _request_headers(self.request), self.content

    async def _relay_whole(self, response: aiohttp.ClientResponse) -> bool:
        exchange = self.exchange
        headers = _decompressed_headers(response)
        try:
            content = await response.read()
        except aiohttp.ClientError as error:
            raise Refused(502, "the provider's reply broke off") from error
        body = parse_object(content) or {}
        if response.status != 200 or not body or body.get("error"):
            if await self._in_guard(exchange.fail, response.status, body.get("error") or body):
                return False
        else:
            self.answer = body
            if not self.reply.is_stream:
                self.reply.headers = headers
            await self._in_guard(exchange.receive, body)
            if exchange.needs_request or exchange.replacement:
                return False
            if self.reply.started:  # the provider ignored `stream`
                await self.reply.send_response(body)
                return True
        await self.reply.send_whole(response.status, headers, content)
        self.is_delivered = True
        return True

    async def _relay_stream(self, response: aiohttp.ClientResponse) -> bool:
        gate: StreamGate[bytes] = StreamGate(self.exchange)
        splitter = EventSplitter()
        self.reply.headers = _decompressed_headers(response)
        try:
            while not gate.has_ended and (chunk := await response.content.readany()):
                passed = [item for event in splitter.feed(chunk) for item in _add(gate, event)]
                if gate.shows_first_call():
                    await self._in_guard(self.exchange.before_calls)
                if passed:
                    self._has_passed_events = True
                    await self.reply.write(b"".join(passed))
                elif self.keep_alive:  # only now, so that a silent provider is as silent to the client
                    await self.reply.ping(self.keep_alive)
        except aiohttp.ClientError as error:
            raise Refused(502, "the provider's stream broke off") from error
        if splitter.rest and not gate.has_ended:  # the last event lacks its empty line
            await self.reply.write(b"".join(_add(gate, bytes(splitter.rest))))
            splitter.rest.clear()

        with self.exchange.config.catch_faults():
            self.answer = gate.response
        progress = asyncio.create_task(self._show_progress(gate.first_held))
        try:
            rest = await self._in_guard(gate.finish)
        finally:
            progress.cancel()
        if rest is None:
            return False

        await self.reply.write(b"".join(rest) + splitter.rest)
        self.is_delivered = True
        with suppress(aiohttp.ClientError):  # the client has the whole reply
            while chunk := await response.content.readany():
                await self.reply.write(chunk)
        await self.reply.write(b"", last=True)
        return True

    async def _show_progress(self, opening: bytes | None) -> None:
        request = self.exchange.request
        # The opening has the response's id, which must not change where a later request will name it.
        if opening is None or not request.from_known_agent or request.parent_name or request.on_server:
            return
        started = time.monotonic()
        for seconds in PROGRESS_SECONDS:
            await asyncio.sleep(started + seconds - time.monotonic())
            run = self.exchange.run
            if run and self.exchange.is_checking and self.shows_progress:
                sentence = f"Checking the work ({seconds:g} s so far). {run.progress or ''}"
                await self.reply.show_progress(opening, sentence)

    async def _in_guard(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` in a thread, since it may wait for a snapshot, a check or a model."""
        started = time.perf_counter()
        work_done = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
        self._work = work_done
        # Only a real wait earns a ping, since after one the status can no longer tell of an error.
        try:
            if self.keep_alive and self.reply.is_stream:
                await asyncio.wait([work_done], timeout=self.keep_alive / 2)
            if work_done.done():
                return work_done.result()
            with self.reply.kept_alive(self.keep_alive):
                return await asyncio.shield(work_done)
        finally:
            self.guard_seconds += time.perf_counter() - started


def _add(gate: StreamGate[bytes], event: bytes) -> list[bytes]:
    data = _data_of(event)
    return gate.add(parse_object(data), event, is_last=data == b"[DONE]")


async def unless_hung_up(
    request: Request, work: Coroutine[Any, Any, None], is_read: asyncio.Event | None = None
) -> bool:
    """Do `work`, and cancel it if the client hangs up. Returns whether it was done.

    If `work` reads the request's body, it sets `is_read` after that.
    """

    async def hang_up() -> None:
        if is_read:
            await is_read.wait()
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if not working.done():
        await asyncio.wait([working])
    if working.cancelled():
        return False
    working.result()
    return True


def _request_headers(request: Request) -> CIMultiDict[str]:
    """The headers of `request` that go on to the provider."""
    kept = _end_to_end(request.headers.raw)
    decoded = ((name.decode(), value.decode(errors="replace")) for name, value in kept)
    return CIMultiDict((name, value) for name, value in decoded if not name.startswith(OWN_PREFIX))


def _decompressed_headers(response: aiohttp.ClientResponse) -> RawHeaders:
    """The headers of `response` that go on to the client with its decompressed body."""
    outdated = (b"content-length", b"content-encoding")
    return [(name, value) for name, value in _end_to_end(response.raw_headers) if name not in outdated]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name.decode("latin-1") not in _CONNECTION_HEADERS]
