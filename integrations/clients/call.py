"""One guarded request of an OpenAI or Anthropic client."""

import inspect
import json
from collections.abc import Iterator
from types import ModuleType, NoneType
from typing import Any

from guardrail.sessions.apis import PATHS, parse_reply, parse_request, with_changes
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.table import ConversationIndex
from guardrail.trajectory import wire
from guardrail.trajectory.reasoning import with_drop_block
from guardrail.trajectory.wire import Json
from guardrail.util.threads import in_thread

from ..results import keep_alive, link, link_id
from .streams import StreamTap


class ClientCall:
    """One call of `client.post(path, **arguments)`. It makes another request if an answer is sent back.

    `sdk` is the package that `client` comes from, and `index` holds the client's conversations.
    """

    def __init__(self, index: ConversationIndex, sdk: ModuleType, client: Any, path: str, arguments: Json):
        self.sdk, self.client, self.path, self.arguments = sdk, client, path, arguments
        self.api, self.is_stream = PATHS[path.partition("?")[0]], bool(arguments.get("stream"))
        self.body = {key: list(v) if isinstance(v, Iterator) else v for key, v in arguments["body"].items()}
        self.extra_body = arguments.get("options", {}).get("extra_json") or {}  # it overrides the body
        omitted = (NoneType, sdk.Omit, sdk.NotGiven)
        given = {key: v for key, v in {**self.body, **self.extra_body}.items() if not isinstance(v, omitted)}
        self.exchange = Exchange(index, parse_request(self.api, given))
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
                response = result.parse() if hasattr(result, "http_response") else result
            except BaseException as error:
                if not self._recover(error):
                    raise
            else:
                tap = self._tap(result, response)
                if tap.attach() if tap else self._accept(response):
                    return result

    async def arun(self) -> Any:
        await in_thread(self.exchange.begin)
        while True:
            try:
                result = await self._post()
                if self._must_load():
                    await result.read()
                response = result.parse() if hasattr(result, "http_response") else result
                response = await response if inspect.isawaitable(response) else response
            except BaseException as error:
                if not await in_thread(self._recover, error):
                    raise
            else:
                tap = self._tap(result, response)
                if await (tap.aattach() if tap else in_thread(self._accept, response)):
                    return result

    def _post(self) -> Any:
        exchange, options = self.exchange, self.arguments.get("options", {})
        body, changes = self.body, exchange.changes
        if changes:
            body = with_changes(body, changes)
            overridden = {key: value for key, value in changes.items() if key in self.extra_body}
            options = {**options, "extra_json": with_changes(self.extra_body, overridden)}
        if exchange.drop_block:
            options = _with_drop_block(self.client, exchange.request.context | changes, options)
        client = self._offline_client(exchange.replacement) if exchange.replacement else self.client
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

    def _tap(self, result: Any, response: Any) -> StreamTap | None:
        """Link `response` and its raw form `result` to the run. If it is a provider's stream, tap it."""
        exchange, replacement = self.exchange, self.exchange.replacement
        link(result, exchange.run)
        link(response, exchange.run)
        link_id(replacement["id"] if replacement else getattr(response, "id", None), exchange.run)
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
        exchange.needs_request = False
        with exchange.config.catch_faults():
            exchange.receive(parse_reply(self.api, response))
        return not (exchange.needs_request or exchange.replacement)

    def _offline_client(self, response: Json) -> Any:
        """A client that gets `response` with no network, so that the SDK parses it like any other."""
        import httpx2

        content = json.dumps(response).encode()
        if self.is_stream:
            events = wire.events(self.api, response, self.exchange.request.context)
            content = b"".join(map(wire.sent_event, events))
        headers = {"content-type": "text/event-stream" if self.is_stream else "application/json"}
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=content))
        # A cloud provider's client would ask for credentials, and expect its own framing of a stream.
        name = "Anthropic" if self.api == "anthropic" else "OpenAI"
        prefix = "Async" if inspect.iscoroutinefunction(self.client.post) else ""
        http_client = getattr(httpx2, f"{prefix}Client")(transport=transport)
        client_type = getattr(self.sdk, f"{prefix}{name}")
        return client_type(api_key="none", base_url=self.client.base_url, http_client=http_client)


def _with_drop_block(client: Any, body: Json, options: Json) -> Json:
    """The request's options, changed to let the server drop thinking that an edit has unbound."""
    headers, extra = dict(options.get("headers", {})), options.get("extra_json") or {}
    for name, value in {**client.default_headers, **headers}.items():
        if name.lower() == "anthropic-beta" and isinstance(value, str):
            headers.pop(name, None)
            headers["anthropic-beta"] = value
    wanted = with_drop_block({"thinking": body.get("thinking"), "extra_headers": headers})
    extra = {**extra, "thinking": wanted["thinking"]}
    return {**options, "headers": wanted["extra_headers"], "extra_json": extra}
