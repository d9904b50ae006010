"""One guarded request: the loop that `Exchange` asks of an adapter, over HTTP."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from multidict import CIMultiDict
from starlette.requests import Request

from guardrail.agent.model import is_retryable
from guardrail.errors import GuardrailError
from guardrail.server.bodies import EventSplitter, data_of, dumps, parse_object
from guardrail.server.errors import Refused
from guardrail.server.reply import ClientReply
from guardrail.server.upstream import Upstream, request_headers, response_headers
from guardrail.sessions.apis import parse_reply, with_changes
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.gate import StreamGate
from guardrail.trajectory.reasoning import with_drop_block
from guardrail.trajectory.wire import Json

T = TypeVar("T")
RETRY_DELAYS = (0.5, 1.0)  # as in the SDKs


class GuardedCall:
    """Answers `request`, whose `content` is the JSON `body`, by way of `exchange` and `upstream`."""

    def __init__(
        self,
        exchange: Exchange,
        upstream: Upstream,
        request: Request,
        content: bytes,
        body: Json,
        reply: ClientReply,
        keep_alive: float,
    ):
        self.exchange, self.reply = exchange, reply
        self.guard_seconds = 0.0
        self.is_delivered = False  # the client has the reply's last event, and may well hang up now
        self.answer: Json | None = None  # the response that the guard has accepted for the client
        self._upstream, self._request, self._content, self._body = upstream, request, content, body
        self._keep_alive = keep_alive if exchange.config.guard.policy.rules else None
        self._work: asyncio.Future[Any] | None = None

    async def run(self) -> None:
        exchange = self.exchange
        try:
            await self._in_guard(exchange.begin)
            while exchange.needs_request:
                if await self._ask_provider():
                    return
            assert exchange.replacement
            await self.reply.send_response(exchange.replacement)
        except Refused as refusal:
            await self._in_guard(exchange.fail)
            await self.reply.refuse(refusal)
        except GuardrailError as error:
            await self.reply.refuse(Refused(400, str(error)))

    async def after_hang_up(self) -> Json | None:
        """Finish what `run` was doing when it was cancelled. Returns the response that the client missed."""
        if self._work:
            await asyncio.wait([self._work])  # a check goes on, so that the client's retry has its result
        if self.exchange.needs_request:
            await asyncio.to_thread(self.exchange.fail)
            return None
        return self.exchange.replacement or self.answer

    async def _ask_provider(self) -> bool:
        """Make one request, and return whether the client has had its reply."""
        with self.reply.kept_alive(self._keep_alive if self.reply.started or self.reply.headers else None):
            response = await self._send()
        async with response:
            is_stream = self.reply.is_stream and response.content_type != "application/json"
            if response.status == 200 and is_stream:
                return await self._relay_stream(response)
            return await self._relay_whole(response)

    async def _send(self) -> aiohttp.ClientResponse:
        for delay in RETRY_DELAYS:
            response = await self._upstream.send(self._request, *self._outgoing(), decompress=True)
            # Once a ping has sent the status 200, the client cannot see that it should retry.
            if not (self.reply.started and is_retryable(response.status)):
                return response
            response.close()
            await asyncio.sleep(delay)
        return await self._upstream.send(self._request, *self._outgoing(), decompress=True)

    def _outgoing(self) -> tuple[CIMultiDict[str], bytes]:
        """The headers and the body to send: the client's own bytes, unless the guard has a change."""
        with self.exchange.config.catch_faults():
            return self._with_changes(request_headers(self._request))
        return request_headers(self._request), self._content

    def _with_changes(self, headers: CIMultiDict[str]) -> tuple[CIMultiDict[str], bytes]:
        exchange = self.exchange
        changes = exchange.changes
        if exchange.drop_block:
            betas = {"anthropic-beta": ",".join(headers.getall("anthropic-beta", []))}
            wanted = with_drop_block(
                {"thinking": (self._body | changes).get("thinking"), "extra_headers": betas}
            )
            changes["thinking"] = wanted["thinking"]
            headers.update({name: value for name, value in wanted["extra_headers"].items() if value})
        if not changes:
            return headers, self._content
        for outdated in ("content-length", "content-encoding", "idempotency-key"):
            headers.popall(outdated, None)
        return headers, dumps(with_changes(self._body, changes))

    async def _relay_whole(self, response: aiohttp.ClientResponse) -> bool:
        exchange, headers = self.exchange, response_headers(response, decompressed=True)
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
        self.reply.headers, splitter = response_headers(response, decompressed=True), EventSplitter()
        try:
            with self.reply.kept_alive(self._keep_alive if gate.is_holding else None):
                while not gate.has_ended and (chunk := await response.content.readany()):
                    passed = [item for event in splitter.feed(chunk) for item in _add(gate, event)]
                    if passed:
                        await self.reply.write(b"".join(passed))
        except aiohttp.ClientError as error:
            raise Refused(502, "the provider's stream broke off") from error
        if splitter.rest and not gate.has_ended:  # the last event lacks its empty line
            await self.reply.write(b"".join(_add(gate, bytes(splitter.rest))))
            splitter.rest.clear()
        with self.exchange.config.catch_faults():
            self.answer = gate.response
        rest = await self._in_guard(gate.finish)
        if rest is None:
            return False
        await self.reply.write(b"".join(rest) + splitter.rest)
        self.is_delivered = True
        with suppress(aiohttp.ClientError):  # the client has the whole reply
            while chunk := await response.content.readany():
                await self.reply.write(chunk)
        await self.reply.write(b"", last=True)
        return True

    async def _in_guard(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` in a thread, since it may wait for a snapshot, a check or a model."""
        started = time.perf_counter()
        work_done = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
        self._work = work_done
        try:
            with self.reply.kept_alive(self._keep_alive):
                return await asyncio.shield(work_done)
        finally:
            self.guard_seconds += time.perf_counter() - started


def _add(gate: StreamGate[bytes], event: bytes) -> list[bytes]:
    data = data_of(event)
    return list(gate.add(parse_object(data), event, is_last=data == b"[DONE]"))
