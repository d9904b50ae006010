"""One guarded request: the loop that `Exchange` asks of an adapter, over HTTP."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import aiohttp
from multidict import CIMultiDict
from starlette.requests import Request

from guardrail.agent.model import is_retryable
from guardrail.agent.parameters import with_changes
from guardrail.errors import GuardrailError
from guardrail.server.errors import Refused
from guardrail.server.reply import ClientReply, EventSplitter, data_of, parse_object
from guardrail.server.upstream import Upstream, request_headers, response_headers
from guardrail.sessions.apis import dumps, parse_reply
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.streams import StreamGate
from guardrail.trajectory.content import get
from guardrail.trajectory.reasoning import BETA
from guardrail.trajectory.wire import Json
from guardrail.util.log import log_fault

T = TypeVar("T")
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)  # where the provider does not say how long to wait
LONGEST_RETRY_DELAY = 120  # the client is told of a longer one
PROGRESS_SECONDS = (3, 20, 60, 120, 300, 600, 1200)  # when the person is told that a check is still running


class GuardedCall:
    """Answers one request to the proxy.

    Args:
        exchange: The guard's side of it.
        upstream: The way to the provider.
        request: The client's request.
        content: Its body, as it was sent.
        reply: The way back to the client.
        keep_alive: As in `ServerSettings`.
    """

    def __init__(
        self,
        exchange: Exchange,
        upstream: Upstream,
        request: Request,
        content: bytes,
        reply: ClientReply,
        keep_alive: float,
    ):
        self.exchange = exchange
        self.reply = reply
        self.guard_seconds = 0.0
        self.is_delivered = False  # the client has the reply's last event, and may well hang up now
        self.answer: Json | None = None  # the response that the guard has accepted for the client
        self._upstream = upstream
        self._request = request
        self._content = content
        self._keep_alive = keep_alive if exchange.config.guard.policy.rules else None
        self._retry_delays = list(RETRY_DELAYS)
        self._has_passed_events = False
        self._work: asyncio.Future[Any] | None = None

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
        return None if exchange.needs_request else exchange.replacement or self.answer

    async def _ask_provider(self) -> bool:
        """Make one request, and return whether the client has had its reply."""
        try:
            response = await self._upstream.send(self._request, *self._outgoing(), decompress=True)
            async with response:
                is_stream = self.reply.is_stream and response.content_type != "application/json"
                if response.status == 200 and is_stream:
                    return await self._relay_stream(response)
                if _asks_for_retry(response) and await self._wait_to_retry(_retry_after(response.headers)):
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
        with self.reply.kept_alive(self._keep_alive):
            await asyncio.sleep(seconds or usual)
        return True

    def _outgoing(self) -> tuple[CIMultiDict[str], bytes]:
        """The headers and the body to send: the client's own bytes, unless the guard has a change."""
        with self.exchange.config.catch_faults():
            if changes := self.exchange.changes:
                content = dumps(with_changes(self.exchange.request.body, changes))
                headers = request_headers(self._request)
                for outdated in ("content-length", "content-encoding", "idempotency-key"):
                    headers.popall(outdated, None)
                betas = ",".join(headers.getall("anthropic-beta", []))
                if get(changes.get("thinking"), "block_binding") and BETA not in betas:
                    headers["anthropic-beta"] = f"{betas},{BETA}".lstrip(",")
                return headers, content
        return request_headers(self._request), self._content

    async def _relay_whole(self, response: aiohttp.ClientResponse) -> bool:
        exchange = self.exchange
        headers = response_headers(response, decompressed=True)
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
            await self._in_guard(self._receive, body)
            if exchange.needs_request or exchange.replacement:
                return False
            if self.reply.started:  # the provider ignored `stream`
                await self.reply.send_response(body)
                return True
        await self.reply.send_whole(response.status, headers, content)
        self.is_delivered = True
        return True

    def _receive(self, body: Json) -> None:
        self.exchange.needs_request = False
        with self.exchange.config.catch_faults():
            self.exchange.receive(parse_reply(self.exchange.request.api, body))

    async def _relay_stream(self, response: aiohttp.ClientResponse) -> bool:
        gate: StreamGate[bytes] = StreamGate(self.exchange)
        splitter = EventSplitter()
        self.reply.headers = response_headers(response, decompressed=True)
        try:
            while not gate.has_ended and (chunk := await response.content.readany()):
                passed = [item for event in splitter.feed(chunk) for item in _add(gate, event)]
                if gate.shows_first_call():
                    await self._in_guard(self.exchange.before_calls)
                if passed:
                    self._has_passed_events = True
                    await self.reply.write(b"".join(passed))
                elif self._keep_alive:  # only now, so that a silent provider is as silent to the client
                    await self.reply.ping(self._keep_alive)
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
            if run and self.exchange.is_checking:
                sentence = f"Checking the work ({seconds:g} s so far). {run.progress or ''}"
                await self.reply.show_progress(opening, sentence)

    async def _in_guard(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` in a thread, since it may wait for a snapshot, a check or a model."""
        started = time.perf_counter()
        work_done = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
        self._work = work_done
        # Only a real wait earns a ping, since after one the status can no longer tell of an error.
        try:
            if self._keep_alive and self.reply.is_stream:
                await asyncio.wait([work_done], timeout=self._keep_alive / 2)
            with self.reply.kept_alive(None if work_done.done() else self._keep_alive):
                return await asyncio.shield(work_done)
        finally:
            self.guard_seconds += time.perf_counter() - started


def _add(gate: StreamGate[bytes], event: bytes) -> list[bytes]:
    data = data_of(event)
    return gate.add(parse_object(data), event, is_last=data == b"[DONE]")


def _asks_for_retry(response: aiohttp.ClientResponse) -> bool:
    """As both providers' SDKs decide it."""
    stated = response.headers.get("x-should-retry")
    if response.status == 200 or stated == "false":
        return False
    return stated == "true" or is_retryable(response.status)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a provider asks to wait. It may also give milliseconds or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
