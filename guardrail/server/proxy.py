"""The ASGI application that guards requests for a model's reply, and passes all others through."""

import asyncio
import gzip
import hashlib
import io
import json
import os
import zlib
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

import aiohttp
import pydantic_core
import zstandard
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from guardrail.agent.programs import is_own_request
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.monitor.spend import price_of
from guardrail.server.access import peer_of
from guardrail.server.agents import Simulations, is_simulated_user, recognise
from guardrail.server.call import GuardedCall
from guardrail.server.errors import Refused
from guardrail.server.metrics import Metrics
from guardrail.server.reply import ClientReply
from guardrail.server.settings import ServerSettings
from guardrail.server.upstream import Upstream, request_headers, response_headers
from guardrail.sessions.apis import HostRequest, Route, calls_model, parse_request, route_of
from guardrail.sessions.config import HostConfig, Restriction
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.models import split_name
from guardrail.sessions.session import Sender
from guardrail.sessions.stores import open_store
from guardrail.sessions.table import SessionTable
from guardrail.trajectory.dialects import usage_in
from guardrail.trajectory.wire import Json
from guardrail.util.log import logger

RETRY_SECONDS = 60  # for which a reply is kept for the retry of a client that hung up
MAX_NAME = 200  # characters in the name of a run or a task
MAX_TAGS = 2000  # characters in all the tags
MAX_DEPTH = 200  # of a body's JSON, as in pydantic's parser
TOO_DEEP = f"the request's JSON is nested more than {MAX_DEPTH} deep, so it cannot be guarded"
_CREDENTIALS = ("authorization", "x-api-key", "api-key")


@dataclass
class RunOptions:
    """What a request says about its run. It is the context on which the config's options are resolved."""

    run_id: str | None = None
    task_id: str | None = None
    tags: dict[str, str | bool] = field(default_factory=dict)


class Missed(NamedTuple):
    """The reply to a request whose client hung up."""

    response: asyncio.Task[Json | None]
    exchange: Exchange


class Proxy:
    """Call `connect` within the event loop, before the first request.

    Args:
        settings: What to guard with, and where requests go.
        metrics: Where its runs and requests are counted.
        is_private: Only one agent knows the address, so every request is that agent's.
        has_token: Every client has shown the server's token.
    """

    def __init__(self, settings: ServerSettings, metrics: Metrics, is_private: bool, has_token: bool):
        self.notices: list[str] = []  # for the next reply to a known agent
        self._settings = settings
        self._metrics = metrics
        self._is_private = is_private
        self._has_token = has_token
        config = self._config_for(settings.guard)
        store = open_store(settings.store, _store_name(settings)) if settings.store else None
        self.table = SessionTable(config, store)
        self._simulations = Simulations()
        self._agent_has_called = False
        self._missed: dict[bytes, Missed] = {}  # by the digest of the request

    def connect(self) -> None:
        self._upstream = Upstream(self._settings)

    async def close(self) -> None:
        await self._upstream.close()
        await asyncio.to_thread(self.table.close, self._settings.close_runs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.headers.get("upgrade", "").lower() == "websocket":  # on 426, Codex goes on over HTTP
                raise Refused(426, "a WebSocket connection cannot be guarded; use HTTP")
            self._upstream.url_for(request)
            route = route_of(scope["path"]) if request.method == "POST" else None
            if route is None:
                self._refuse_if_unguarded(request)
                content = None
            else:
                content = await _read_body(request, self._settings.max_body)
        except Refused as refusal:
            await refusal.send_early(receive, send)
            return
        except ClientDisconnect:
            return

        try:
            if route and content:
                await self._guard(route, request, content, send)
            else:
                await self._pass_through(request, send, content)
        except Refused as refusal:
            await refusal.response(scope, receive, send)
        except (ClientDisconnect, asyncio.CancelledError):  # the latter when the server stops in mid-reply
            pass

    def _refuse_if_unguarded(self, request: Request) -> None:
        from_other_program = self._settings.one_agent and self._agent_has_called
        if request.method == "POST" and calls_model(request.scope["path"]) and not from_other_program:
            try:
                self.table.config.cannot_guard(f"a request to …/{request.scope['path'].split('/')[-1]:.20}")
            except InputError as error:
                raise Refused(400, f"{error}; send it straight to the provider") from None

    async def _guard(self, route: Route, request: Request, content: bytes, send: Send) -> None:
        text = _decompressed(content, request.headers.get("content-encoding"), self._settings.max_body)
        body = _parse_body(text)
        guarded = None
        if body and _has_transcript(route, body) and not is_own_request(text):
            with self.table.config.catch_faults():
                guarded = self._read_request(route, request, body)
        if guarded is None or self._is_from_other_program(guarded):
            await self._pass_through(request, send, content)
            return
        guarded.size = len(text)
        self._reload_policy()
        self._restrict_models(guarded)

        exchange = Exchange(self.table, guarded)
        reply = ClientReply(send, route.api, guarded.body, lambda: self._take_notices(exchange))
        call = GuardedCall(exchange, self._upstream, request, content, reply, self._settings.keep_alive)
        earlier = self._missed.pop(_digest(guarded, content), None) if self._missed else None
        metrics = self._metrics
        with metrics.in_flight.track_inprogress(), metrics.duration.time():
            answered = await _unless_hung_up(request, self._answer(call, earlier)) or call.is_delivered
        if guarded.side != "count":
            metrics.latency.observe(call.guard_seconds)
            metrics.requests.labels(route.api, reply.status if answered else "hung_up").inc()
        if guarded.side:
            self._count_side_request(guarded, call.answer)
        self._simulations.await_next_turn(exchange)
        if answered:
            exchange.finish()
        else:
            self._keep_for_retry(_digest(guarded, content), call, earlier)

    def _read_request(self, route: Route, request: Request, body: Json) -> HostRequest:
        headers = request.headers
        options = RunOptions(
            _header(headers, "x-guardrail-run", MAX_NAME),
            _header(headers, "x-guardrail-task", MAX_NAME),
            _tags(_header(headers, "x-guardrail-tags", MAX_TAGS) or ""),
        )
        guarded = parse_request(route, body)
        guarded.context = options
        guarded.name = options.run_id
        guarded.is_json = True
        guarded.is_proxied = True
        if not self._is_private:
            credential = hashlib.sha256(repr([headers.get(name) for name in _CREDENTIALS]).encode())
            peer = peer_of(request.scope)
            guarded.sender = Sender(credential.hexdigest()[:16], peer.user)
            guarded.socket = peer.inode if self._settings.journal else None
            guarded.may_use_workspace = self._may_use_workspace(guarded.sender.user)

        agent = recognise(headers, body, guarded.messages)
        if agent is None:
            options.run_id = options.run_id or self._simulations.run_id_for(guarded)
            return guarded
        guarded.from_known_agent = True
        guarded.side = guarded.side or agent.side
        guarded.awaits_tasks = agent.awaits_tasks
        guarded.name = guarded.name or f"{agent.name}/{agent.session}"
        if agent.subagent:
            options.tags["subagent_of"] = guarded.name
            options.run_id = None
            guarded.parent_name = guarded.name
            guarded.name = f"{guarded.name}/{agent.subagent}"
        return guarded

    def _may_use_workspace(self, user: int | None) -> bool:
        """Another user's run would read the check's output, and could roll back the owner's files."""
        folder = self._settings.workspace
        if self._has_token or user in (None, 0, os.geteuid()) or not isinstance(folder, str | os.PathLike):
            return True
        return os.stat(folder).st_uid == user

    def _is_from_other_program(self, request: HostRequest) -> bool:
        """Whether `request` is from a program that merely shares an agent's base URL."""
        self._agent_has_called |= request.from_known_agent
        started_by_agent = (
            self._settings.one_agent and self._agent_has_called and not request.from_known_agent
        )
        return started_by_agent or is_simulated_user(request)

    def _config_for(self, guard: Guard) -> HostConfig:
        settings = self._settings
        options: Any = {
            "workspace": settings.workspace,
            "journal": settings.journal,
            "run_id": lambda given: given.run_id,
            "task_id": lambda given: given.task_id or settings.task_id,
            "tags": lambda given: {**settings.tags, **given.tags},
        }
        return HostConfig(
            guard,
            "the server",
            options,
            within=settings.shared,
            observer=self._metrics,
            policy_id=hashlib.sha256(guard.policy.model_dump_json().encode()).hexdigest()[:16],
            cache=settings.cache,
        )

    def _reload_policy(self) -> None:
        try:
            if self._settings.reload and (guard := self._settings.reload()):
                self.table.use(self._config_for(guard))
                logger().warning("guardrail.policy_reloaded", policy=guard.policy.name)
        except (InputError, OSError) as error:
            logger().error("guardrail.policy_not_reloaded", error=str(error))

    def _restrict_models(self, request: HostRequest) -> None:
        """One policy serves both providers' APIs, but a model of the one cannot answer on the other."""
        policy = self.table.config.guard.policy
        provider = "anthropic" if request.api == "anthropic" else "openai"
        cause = f"a request to the {provider} API"
        if policy.model and split_name(policy.model)[0] not in (None, provider):
            raise Refused(400, f"the policy sets `model: {policy.model}`, which cannot answer {cause}")
        if any(split_name(name)[0] not in (None, provider) for name in policy.agent_models):
            request.restrictions.append(Restriction(cause, ("switch_model",)))

    def _take_notices(self, exchange: Exchange) -> list[str]:
        request = exchange.request
        if not request.from_known_agent or request.side or request.parent_name:
            return exchange.take_notices()
        waiting = [self.notices.pop(0) for _ in range(len(self.notices))]
        return waiting + exchange.take_notices()

    def _count_side_request(self, request: HostRequest, response: Json | None) -> None:
        usage = usage_in(response)
        if usage is None:
            return
        self._metrics.tokens.inc(usage.input + usage.output)
        self._metrics.cost.inc(price_of(request.model, usage, self.table.config.guard.policy.prices) or 0)
        if self._settings.on_side_call:
            self._settings.on_side_call(request.model, usage)

    async def _answer(self, call: GuardedCall, earlier: Missed | None) -> None:
        """Make `call`, unless it repeats an `earlier` request whose reply the client did not wait for."""
        if earlier:
            with call.reply.kept_alive(self._settings.keep_alive):
                response = await asyncio.shield(earlier.response)
            if response:
                call.reply.take_notices = earlier.exchange.take_notices
                await call.reply.send_response(response)
                return
        await call.run()

    def _keep_for_retry(self, digest: bytes, call: GuardedCall, earlier: Missed | None) -> None:
        async def missed_response() -> Json | None:
            return (earlier and await earlier.response) or await call.after_hang_up()

        def forget() -> None:
            if self._missed.get(digest) is missed:
                del self._missed[digest]

        task = asyncio.create_task(missed_response())
        missed = Missed(task, earlier.exchange if earlier else call.exchange)
        self._missed[digest] = missed
        task.add_done_callback(lambda _: task.get_loop().call_later(RETRY_SECONDS, forget))

    async def _pass_through(self, request: Request, send: Send, content: bytes | None = None) -> None:
        """Relay a request and its reply as they are. `content` is the body, if it has been read."""
        has_body = "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0))
        streams_body = content is None and has_body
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


async def _read_body(request: Request, limit: int) -> bytes:
    """The body of `request` as it was sent. It is refused as soon as it is known to pass `limit` bytes."""
    _require_size(int(request.headers.get("content-length", 0)), limit)
    chunks = []
    size = 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        _require_size(size, limit)
    return b"".join(chunks)


def _decompressed(body: bytes, encoding: str | None, limit: int) -> bytes:
    """`body` without its `Content-Encoding`. Codex sends zstd."""
    encoding = (encoding or "identity").lower()
    try:
        if encoding == "zstd":
            body = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
        elif encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        elif encoding != "identity":
            raise Refused(415, "a body in this Content-Encoding cannot be guarded; use gzip, zstd or none")
    except (zstandard.ZstdError, zlib.error, OSError, EOFError):
        raise Refused(400, f"the request's body is not valid {encoding}") from None
    _require_size(len(body), limit)
    return body


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(413, f"the request's body is larger than the limit of {limit:,} bytes; see --max-body")


def _parse_body(text: bytes) -> Json | None:
    """None if it is no JSON object. The provider will say what is wrong with that."""
    try:
        body = pydantic_core.from_json(text, cache_strings="keys")
    except ValueError:
        try:
            body = json.loads(text)  # it alone accepts half of a surrogate pair, or deeper nesting
        except RecursionError:
            if text.lstrip().startswith(b"{"):
                raise Refused(400, TOO_DEEP) from None
            return None
        except ValueError:
            return None
        if _depth(body) > MAX_DEPTH:
            raise Refused(400, TOO_DEEP) from None
    return body if isinstance(body, dict) else None


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [part for each in containers for part in (each.values() if isinstance(each, dict) else each)]
    return depth


def _has_transcript(route: Route, body: Json) -> bool:
    if route.api != "responses":
        return isinstance(body.get("messages"), list | str)
    is_stored = any(body.get(name) for name in ("previous_response_id", "conversation", "prompt"))
    return isinstance(body.get("input"), list | str) or (is_stored and body.get("input") is None)


def _header(headers: Headers, name: str, limit: int) -> str | None:
    value = unquote(headers.get(name, "").encode("latin-1")).strip()
    if len(value) > limit:
        raise Refused(400, f"the header {name} is longer than the limit of {limit} characters")
    return value or None


def _tags(text: str) -> dict[str, str | bool]:
    """Read `nightly, team=search`."""
    pairs = (tag.partition("=") for tag in text.split(","))
    return {name.strip(): value.strip() if equals else True for name, equals, value in pairs if name.strip()}


def _digest(request: HostRequest, content: bytes) -> bytes:
    """Equal for a request and its retry, and never for two senders."""
    return hashlib.sha256(repr([request.sender, request.name]).encode() + content).digest()


def _store_name(settings: ServerSettings) -> str:
    """Servers share conversations only if they have the same workspace, or none."""
    if not isinstance(settings.workspace, str | os.PathLike):
        return "conversations"
    path = os.fsencode(os.path.realpath(settings.workspace))
    return f"conversations-{hashlib.sha256(path).hexdigest()[:16]}"
