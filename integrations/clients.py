"""`guard.wrap(client)`, for the OpenAI and Anthropic SDKs.

Every way to ask for a reply (`create`, `parse`, `stream`, raw responses, tool runners) ends in the client's
`post`, once however often the SDK retries. So that is the method which is replaced.
"""

import inspect
import json
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from itertools import islice
from types import ModuleType, NoneType
from typing import Any, TypeVar, Unpack

from guardrail.errors import InputError, Stopped
from guardrail.guard import Guard
from guardrail.sessions.apis import Route, calls_model, parse_request, route_of
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.models import require_api
from guardrail.sessions.session import OverlayOptions
from guardrail.sessions.streams import StreamGate
from guardrail.sessions.table import SessionTable
from guardrail.trajectory import wire
from guardrail.trajectory.messages import Json, get, with_changes
from guardrail.trajectory.reasoning import BETA
from guardrail.util.threads import in_thread

from . import keep_alive, link, link_id

Client = TypeVar("Client")


def wrap(guard: Guard, client: Client, **options: Unpack[OverlayOptions]) -> Client:
    """Return a guarded copy of a client. The one passed in stays unguarded.

    Args:
        guard: The guard for every conversation that goes through the copy.
        client: A client of the `openai` or `anthropic` package.
        options: See `OverlayOptions`. Those that are functions are given the request's body.
    """
    for name in ("openai", "anthropic"):
        # Anthropic's cloud clients have no public base class in common.
        if isinstance(client, getattr(sys.modules.get(f"{name}._base_client"), "BaseClient", ())):
            sdk = sys.modules[name]
            break
    else:
        kind = type(client)
        raise InputError(
            f"guard.wrap takes an OpenAI or Anthropic client, not a {kind.__module__}.{kind.__name__}; "
            "for another provider with the same API, wrap OpenAI(base_url=...)"
        )
    require_api(guard.policy.agent_models, sdk.__name__, f"this {type(client).__name__} client")
    if "/deployments/" in str(getattr(client, "base_url", "")):
        guard.require("a client for one Azure deployment", ["switch_model"], options.get("workspace"))
    guarded: Client = _guarded_copy(client, sdk, SessionTable.for_options(guard, "a wrapped client", options))
    return guarded


def _guarded_copy(original: Any, sdk: ModuleType, table: SessionTable) -> Any:
    try:
        client = original.copy()
    except TypeError as error:  # a subclass that takes other arguments
        raise InputError(f"guard.wrap cannot copy this {type(original).__name__}: {error}") from error
    is_async = inspect.iscoroutinefunction(original.post)

    def post(path: str, **arguments: Any) -> Any:
        bare_path = path.partition("?")[0]
        route = route_of(bare_path)
        if route and isinstance(arguments.get("body"), dict):
            call = ClientCall(table, sdk, original, route, path, arguments)
            if is_async:
                return call.arun()
            return call.run()
        if route or calls_model(bare_path):
            table.config.cannot_guard(f"a request to {bare_path}")
        return original.post(path, **arguments)

    async def apost(path: str, **arguments: Any) -> Any:
        return await post(path, **arguments)

    def close() -> None:
        table.close()
        original.close()

    async def aclose() -> None:
        await in_thread(table.close)
        await original.close()

    def copy(**changes: Any) -> Any:
        return _guarded_copy(original.copy(**changes), sdk, table)

    def connect(*args: Any, **kwargs: Any) -> Any:
        table.config.cannot_guard("a WebSocket connection")
        return original.responses.connect(*args, **kwargs)

    if is_async:
        client.post = apost
        client.close = aclose
    else:
        client.post = post
        client.close = close
    client.copy = copy
    client.with_options = copy
    # A resource keeps the `post` that its client had. Cloud clients make theirs before it is replaced.
    for name, resource in list(vars(client).items()):
        if not hasattr(resource, "_post"):
            continue
        if getattr(resource, "_client", None) is not client:
            raise InputError(f"guard.wrap cannot guard this client: its `{name}` belongs to another client")
        setattr(client, name, type(resource)(client))
    if hasattr(client, "responses"):
        client.responses.connect = connect
    return client


class ClientCall:
    """One call of `client.post(path, **arguments)`. It makes another request if an answer is sent back.

    `sdk` is the package that `client` comes from, and `table` holds the client's conversations.
    """

    def __init__(
        self, table: SessionTable, sdk: ModuleType, client: Any, route: Route, path: str, arguments: Json
    ):
        self.sdk = sdk
        self.client = client
        self.path = path
        self.arguments = arguments
        self.api = route.api
        self.is_stream = bool(arguments.get("stream"))
        self.body = {key: list(v) if isinstance(v, Iterator) else v for key, v in arguments["body"].items()}
        self.extra_body = arguments.get("options", {}).get("extra_json") or {}  # it overrides the body
        omitted = (NoneType, sdk.Omit, sdk.NotGiven)
        given = {key: v for key, v in {**self.body, **self.extra_body}.items() if not isinstance(v, omitted)}
        self.exchange = Exchange(table, parse_request(route, given))
        # The caller may read such a stream's bytes, so it can be held back only by loading all of it first.
        headers = arguments.get("options", {}).get("headers") or {}
        self.is_raw_stream = self.is_stream and headers.get("X-Stainless-Raw-Response") == "stream"

    def run(self) -> Any:
        self.exchange.begin()
        while True:
            try:
                result = self._post()
                if self._must_load():
                    result.read()
                response = _parsed(result)
            except BaseException as error:
                if not self._recover(error):
                    raise
            else:
                if tap := self._tap(result, response):
                    stands = tap.attach()
                else:
                    stands = self._accept(response)
                if stands:
                    return result

    async def arun(self) -> Any:
        await in_thread(self.exchange.begin)
        while True:
            try:
                result = await self._post()
                if self._must_load():
                    await result.read()
                response = _parsed(result)
                if inspect.isawaitable(response):
                    response = await response
            except BaseException as error:
                if not await in_thread(self._recover, error):
                    raise
            else:
                if tap := self._tap(result, response):
                    stands = await tap.aattach()
                else:
                    stands = await in_thread(self._accept, response)
                if stands:
                    return result

    def _post(self) -> Any:
        exchange = self.exchange
        options = self.arguments.get("options", {})
        body = self.body
        changes = exchange.changes
        if changes:
            body = with_changes(body, changes)
            overridden = {key: value for key, value in changes.items() if key in self.extra_body}
            options = {**options, "extra_json": with_changes(self.extra_body, overridden)}
        if get(changes.get("thinking"), "block_binding"):
            options = {**options, "headers": _with_beta(self.client, options.get("headers", {}))}
        client = self.client
        if exchange.replacement:
            client = self._offline_client(exchange.replacement)
        return client.post(self.path, **{**self.arguments, "body": body, "options": options})

    def _recover(self, error: BaseException) -> bool:
        """Tell the guard that the request failed, and return whether to go on."""
        if self.exchange.replacement:  # the SDK could not parse it
            return False
        return self.exchange.fail(getattr(error, "status_code", None), error)

    def _must_load(self) -> bool:
        exchange = self.exchange
        if not self.is_raw_stream or exchange.replacement:
            return False
        return exchange.reviews_calls or exchange.could_act_on_answer()

    def _tap(self, result: Any, response: Any) -> "StreamTap | None":
        """Link `response` and its raw form `result` to the run. If it is a provider's stream, tap it."""
        exchange = self.exchange
        replacement = self.exchange.replacement
        link(result, exchange.run)
        link(response, exchange.run)
        link_id(get(replacement or response, "id"), exchange.run)
        # Anthropic's tool runner, and LiteLLM with its raw responses, return only a copy of their own.
        if result is not response or "ToolRunner" in str(self.arguments.get("options", {}).get("headers")):
            keep_alive(exchange.run)
        with exchange.config.catch_faults():
            if self.is_stream and not replacement:
                return StreamTap(exchange, response, may_hold=not self.is_raw_stream or self._must_load())
        return None

    def _accept(self, response: Any) -> bool:
        """Show the guard a whole response, and return whether the caller gets it."""
        exchange = self.exchange
        if exchange.replacement or self.is_stream:
            return True
        exchange.receive(response)
        return not (exchange.needs_request or exchange.replacement)

    def _offline_client(self, response: Json) -> Any:
        """A client that gets `response` with no network, so that the SDK parses it like any other."""
        import httpx2

        content = json.dumps(response).encode()
        headers = {"content-type": "application/json"}
        if self.is_stream:
            events = wire.events(self.api, response, self.exchange.request.context)
            content = b"".join(map(wire.sent_event, events))
            headers = {"content-type": "text/event-stream"}
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=content))
        # A cloud provider's client would ask for credentials, and expect its own framing of a stream.
        name = "Anthropic" if self.api == "anthropic" else "OpenAI"
        prefix = "Async" if inspect.iscoroutinefunction(self.client.post) else ""
        http_client = getattr(httpx2, f"{prefix}Client")(transport=transport)
        client_type = getattr(self.sdk, f"{prefix}{name}")
        return client_type(api_key="none", base_url=self.client.base_url, http_client=http_client)


def _parsed(result: Any) -> Any:
    """The response in `result`, which is a raw one if the caller asked for that."""
    if hasattr(result, "http_response"):
        return result.parse()
    return result


def _with_beta(client: Any, headers: Json) -> Json:
    """A request's `headers`, with the beta that lets the server drop thinking which an edit has unbound."""
    betas = ""
    for name, value in {**client.default_headers, **headers}.items():
        if name.lower() == "anthropic-beta" and isinstance(value, str):
            betas = value
    if BETA not in betas:
        betas = f"{betas},{BETA}".lstrip(",")
    others = {name: value for name, value in headers.items() if name.lower() != "anthropic-beta"}
    return {**others, "anthropic-beta": betas}


class StreamTap:
    """Changes `stream` in place, so that the caller still gets the SDK's own object.

    `attach` reads ahead for as long as the gate holds events back. It returns whether the reply stands.
    """

    def __init__(self, exchange: Exchange, stream: Any, may_hold: bool):
        self._gate: StreamGate[Any] = StreamGate(exchange, may_hold)
        self._stream = stream
        self._finished = False
        self._stands = True
        self._source = stream._iterator  # noqa: SLF001 (the SDKs have no public hook on a stream's events)

    def attach(self) -> bool:
        events = self._events()
        try:
            first = list(islice(events, 1)) if self._gate.is_holding else []
        except Stopped:
            self._stream.close()
            raise
        self._stream._iterator = _joined(first, events)  # noqa: SLF001 (as above)
        if not self._stands:
            self._stream.close()
        return self._stands

    async def aattach(self) -> bool:
        events = self._async_events()
        try:
            first = await anext(events, None) if self._gate.is_holding else None
        except Stopped:
            await self._stream.close()
            raise
        self._stream._iterator = _async_joined(first, events)  # noqa: SLF001 (as above)
        if not self._stands:
            await self._stream.close()
        return self._stands

    def _events(self) -> Iterator[Any]:
        try:
            with closing(self._source) as events:
                for event in events:
                    passed = self._passed(event)
                    if self._gate.shows_first_call():
                        self._gate.exchange.before_calls()
                    yield from passed
                    if self._gate.has_ended:
                        yield from self._finish()
        except Exception:  # not `finally`: the garbage collector may end a stream while our locks are held
            yield from self._finish()
            raise
        yield from self._finish()

    async def _async_events(self) -> AsyncIterator[Any]:
        try:
            async with aclosing(self._source) as events:
                async for event in events:
                    passed = self._passed(event)
                    if self._gate.shows_first_call():
                        await in_thread(self._gate.exchange.before_calls)
                    if self._gate.has_ended:
                        passed += await in_thread(self._finish)
                    for each in passed:
                        yield each
        except Exception:
            for each in await in_thread(self._finish):
                yield each
            raise
        for each in await in_thread(self._finish):
            yield each

    def _passed(self, event: Any) -> list[Any]:
        if self._finished:
            return [event]
        return self._gate.add(event, event)

    def _finish(self) -> list[Any]:
        """Give the guard the reply, once, and return the events that were held back."""
        if self._finished:
            return []
        self._finished = True
        with self._gate.exchange.config.catch_faults():
            link_id((self._gate.response or {}).get("id"), self._gate.exchange.run)
        rest = self._gate.finish()
        self._stands = rest is not None
        return rest or []


def _joined(first: list[Any], rest: Any) -> Iterator[Any]:
    with closing(rest):
        yield from first
        yield from rest


async def _async_joined(first: Any, rest: Any) -> AsyncIterator[Any]:
    async with aclosing(rest):
        if first is not None:
            yield first
        async for event in rest:
            yield event
