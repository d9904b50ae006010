"""`guard.wrap(client)`, for the OpenAI and Anthropic SDKs.

Every way to ask for a reply (`create`, `parse`, `stream`, raw responses, tool runners) ends in the client's
`post`, once however often the SDK retries. So that is the method which is replaced.
"""

import inspect
import json
from typing import Any, TypeVar, Unpack

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.trajectory import wire
from guardrail.trajectory.thinking import with_drop_block
from guardrail.trajectory.wire import Json
from guardrail.util.threads import in_thread

from ..common.config import Restriction
from ..common.results import keep_alive, link, link_id
from ..overlay.apis import PATHS, parse_reply, parse_request
from ..overlay.conversations import ConversationIndex, OverlayOptions
from ..overlay.exchange import Exchange
from .streams import StreamTap

Client = TypeVar("Client")
STREAM = Restriction("a wrapped stream", ("fork", "send_back"))


def wrap(guard: Guard, client: Client, **options: Unpack[OverlayOptions]) -> Client:
    """Return a guarded copy of a client. The one passed in stays unguarded.

    Args:
        guard: The guard for every conversation that goes through the copy.
        client: A client of the `openai` or `anthropic` package.
        options: See `OverlayOptions`. Those that are functions are given the request's body.
    """
    if not (hasattr(client, "with_options") and hasattr(client, "post")):
        raise InputError(f"guard.wrap takes an OpenAI or Anthropic client, not a {type(client).__name__}")
    guarded: Client = _guarded_copy(client, ConversationIndex(guard, "a wrapped client", options))
    return guarded


def _guarded_copy(original: Any, index: ConversationIndex) -> Any:
    client, is_async = original.copy(), inspect.iscoroutinefunction(original.post)

    def post(path: str, **arguments: Any) -> Any:
        if path.partition("?")[0] not in PATHS or not isinstance(arguments.get("body"), dict):
            return original.post(path, **arguments)
        call = ClientCall(index, original, path, arguments)
        return call.arun() if is_async else call.run()

    async def apost(path: str, **arguments: Any) -> Any:
        return await post(path, **arguments)

    def close() -> None:
        index.close()
        original.close()

    async def aclose() -> None:
        await in_thread(index.close)
        await original.close()

    client.post, client.close = (apost, aclose) if is_async else (post, close)
    client.copy = client.with_options = lambda **changes: _guarded_copy(original.copy(**changes), index)
    return client


class ClientCall:
    """One call of `client.post(path, **arguments)`. It makes another request if an answer is sent back."""

    def __init__(self, index: ConversationIndex, client: Any, path: str, arguments: Json):
        self.client, self.path, self.arguments = client, path, arguments
        self.api, self.is_stream = PATHS[path.partition("?")[0]], bool(arguments.get("stream"))
        self.body = {key: list(v) if inspect.isgenerator(v) else v for key, v in arguments["body"].items()}
        # The SDKs' markers for an argument that was left out are false, and are no JSON values.
        given = {
            key: v for key, v in self.body.items() if v or isinstance(v, str | int | float | list | dict)
        }
        self.exchange = Exchange(index, parse_request(self.api, given))
        if self.is_stream:
            self.exchange.request.restrictions.append(STREAM)

    def run(self) -> Any:
        self.exchange.begin()
        while True:
            try:
                result = self._post()
                response = result.parse() if hasattr(result, "http_response") else result
            except BaseException:
                self.exchange.fail()
                raise
            if self._accept(result, response):
                return result

    async def arun(self) -> Any:
        await in_thread(self.exchange.begin)
        while True:
            try:
                result = await self._post()
                response = result.parse() if hasattr(result, "http_response") else result
                response = await response if inspect.isawaitable(response) else response
            except BaseException:
                await in_thread(self.exchange.fail)
                raise
            if await in_thread(self._accept, result, response):
                return result

    def _post(self) -> Any:
        exchange, options = self.exchange, self.arguments.get("options", {})
        if exchange.conversation and exchange.conversation.drop_block and self.api == "anthropic":
            options = _with_drop_block(self.client, exchange.request.context, options)
        client = self._offline_client(exchange.replacement) if exchange.replacement else self.client
        body = self.body | exchange.changes
        return client.post(self.path, **{**self.arguments, "body": body, "options": options})

    def _accept(self, result: Any, response: Any) -> bool:
        """Show the guard a response, and return whether the caller gets it. `result` may be its raw form."""
        exchange, replacement = self.exchange, self.exchange.replacement
        link(result, exchange.run)
        link(response, exchange.run)
        link_id(replacement["id"] if replacement else getattr(response, "id", None), exchange.run)
        if "ToolRunner" in str(self.arguments.get("options", {}).get("headers")):
            keep_alive(exchange.run)  # Anthropic's tool runner returns only its own copy of the response
        if replacement:
            return True
        exchange.needs_request = False
        with exchange.config.catch_faults():
            if self.is_stream:
                StreamTap(exchange).attach(response)
            else:
                exchange.receive(parse_reply(self.api, response))
        return not (exchange.needs_request or exchange.replacement)

    def _offline_client(self, response: Json) -> Any:
        """A client that gets `response` with no network, so that the SDK parses it like any other."""
        import httpx2

        events = wire.events(self.api, response, self.body)
        content = b"".join(map(wire.sent_event, events)) if self.is_stream else json.dumps(response).encode()
        headers = {"content-type": "text/event-stream" if self.is_stream else "application/json"}
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=content))
        kind = httpx2.AsyncClient if inspect.iscoroutinefunction(self.client.post) else httpx2.Client
        return self.client.copy(http_client=kind(transport=transport))


def _with_drop_block(client: Any, body: Json, options: Json) -> Json:
    """The request's options, changed to let the server drop thinking that an edit has unbound."""
    headers, extra = dict(options.get("headers", {})), options.get("extra_json") or {}
    for name, value in {**client.default_headers, **headers}.items():
        if name.lower() == "anthropic-beta" and isinstance(value, str):
            headers.pop(name, None)
            headers["anthropic-beta"] = value
    thinking = extra.get("thinking", body.get("thinking"))
    wanted = with_drop_block({"thinking": thinking, "extra_headers": headers})
    extra = {**extra, "thinking": wanted["thinking"]}
    return {**options, "headers": wanted["extra_headers"], "extra_json": extra}
