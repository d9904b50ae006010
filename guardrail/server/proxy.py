"""The ASGI application that guards requests for a model's reply, and passes all others through."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from guardrail.server.bodies import decompressed, parse_object, read_body
from guardrail.server.call import GuardedCall
from guardrail.server.classify import api_of, classify
from guardrail.server.conversations import ServerIndex
from guardrail.server.errors import Refused
from guardrail.server.reply import ClientReply
from guardrail.server.sessions import AgentSessions
from guardrail.server.settings import ServerSettings
from guardrail.server.upstream import Upstream, request_headers, response_headers
from guardrail.sessions.apis import Api, HostRequest
from guardrail.sessions.config import Restriction
from guardrail.sessions.models import split_name
from guardrail.trajectory.wire import Json

RETRY_SECONDS = 60  # for which a reply is kept for the retry of a client that hung up


class Proxy:
    def __init__(self, settings: ServerSettings, index: ServerIndex, upstream: Upstream):
        self._settings, self._index, self._upstream = settings, index, upstream
        self._sessions = AgentSessions(settings, index)
        self._missed: dict[bytes, asyncio.Task[Json | None]] = {}  # by the digest of the request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.headers.get("upgrade", "").lower() == "websocket":  # on 426, Codex goes on over HTTP
                raise Refused(426, "a WebSocket connection cannot be guarded; use HTTP")
            self._upstream.url_for(request)
            if api := api_of(request.method, scope["path"]):
                await self._guard(api, request, send)
            else:
                await self._pass_through(request, send)
        except Refused as refusal:
            await refusal.response(scope, receive, send)
        except (ClientDisconnect, asyncio.CancelledError):  # the latter when the server stops in mid-reply
            pass

    async def _guard(self, api: Api, request: Request, send: Send) -> None:
        limit = self._settings.max_body
        content = await read_body(request, limit)
        body = parse_object(decompressed(content, request.headers.get("content-encoding"), limit))
        guarded = None
        with self._index.config.catch_faults():
            guarded = classify(api, request.headers, body) if body else None
        if not (body and guarded) or self._sessions.is_from_other_program(guarded):
            await self._pass_through(request, send, content)
            return

        guarded.context.size, guarded.is_json = len(content), True
        self._restrict_models(guarded)
        reply = ClientReply(send, api, body)
        exchange = self._sessions.exchange_for(guarded, reply)
        call = GuardedCall(exchange, self._upstream, request, content, body, reply, self._settings.keep_alive)
        earlier = self._missed.pop(_digest(request, content), None) if self._missed else None
        metrics = self._index.metrics
        with metrics.in_flight.track_inprogress(), metrics.duration.time():
            answered = await _unless_hung_up(request, self._answer(call, earlier)) or call.is_delivered
        metrics.latency.observe(call.guard_seconds)
        metrics.requests.labels(api, reply.status if answered else "hung_up").inc()
        self._sessions.finish(call, hung_up=not answered)
        if not answered:
            self._keep_for_retry(_digest(request, content), self._missed_reply(call, earlier))

    def _restrict_models(self, request: HostRequest) -> None:
        """One policy serves both providers' APIs, but a model of the one cannot answer on the other."""
        policy = self._index.config.guard.policy
        provider = "anthropic" if request.api == "anthropic" else "openai"
        cause = f"a request to the {provider} API"
        if policy.model and split_name(policy.model)[0] not in (None, provider):
            raise Refused(400, f"the policy sets `model: {policy.model}`, which cannot answer {cause}")
        if any(split_name(name)[0] not in (None, provider) for name in policy.agent_models):
            request.restrictions.append(Restriction(cause, ("switch_model",)))

    async def _answer(self, call: GuardedCall, earlier: asyncio.Task[Json | None] | None) -> None:
        """Make `call`, unless it repeats an `earlier` request whose reply the client did not wait for."""
        with call.reply.kept_alive(self._settings.keep_alive if earlier else None):
            missed = await asyncio.shield(earlier) if earlier else None
        await (call.reply.send_response(missed) if missed else call.run())

    async def _missed_reply(
        self, call: GuardedCall, earlier: asyncio.Task[Json | None] | None
    ) -> Json | None:
        return (earlier and await earlier) or await call.after_hang_up()

    def _keep_for_retry(self, digest: bytes, missed: Coroutine[Any, Any, Json | None]) -> None:
        def forget() -> None:
            if self._missed.get(digest) is task:
                del self._missed[digest]

        task = self._missed[digest] = asyncio.create_task(missed)
        task.add_done_callback(lambda _: task.get_loop().call_later(RETRY_SECONDS, forget))

    async def _pass_through(self, request: Request, send: Send, content: bytes | None = None) -> None:
        """Relay a request and its reply as they are. `content` is the body, if it has been read."""
        is_read = asyncio.Event()

        async def upload() -> AsyncIterator[bytes]:
            async for chunk in request.stream():
                yield chunk
            is_read.set()

        async def relay() -> None:
            body = upload() if streams_body else content
            async with await self._upstream.send(request, request_headers(request), body) as response:
                headers = response_headers(response)
                await send({"type": "http.response.start", "status": response.status, "headers": headers})
                with suppress(aiohttp.ClientError):  # the connection is then closed in mid-reply, as it was
                    async for chunk in response.content.iter_any():
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    await send({"type": "http.response.body", "body": b""})

        has_body = "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0))
        streams_body = content is None and has_body
        await _unless_hung_up(request, relay(), is_read if streams_body else None)


async def _unless_hung_up(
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

    working, watching = asyncio.create_task(work), asyncio.create_task(hang_up())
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


def _digest(request: Request, content: bytes) -> bytes:
    """Equal for a request and its retry, and never for two clients with different keys."""
    sender = [request.headers.get(name) for name in ("authorization", "x-api-key", "x-guardrail-run")]
    return hashlib.sha256(repr(sender).encode() + content).digest()
