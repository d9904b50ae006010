"""`guard.wrap(client)`, for the OpenAI and Anthropic SDKs.

Every way to ask for a reply (`create`, `parse`, `stream`, raw responses, tool runners) ends in the client's
`post`, once however often the SDK retries. That is the one method that changes.
"""

import inspect
import json
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from guardrail.errors import InputError
from guardrail.trajectory import wire
from guardrail.trajectory.thinking import with_drop_block
from guardrail.util.threads import in_thread

from ._apis import PATHS, Json, body_for, heard_in, request_of, response_for
from ._directory import ClientOptions, Directory
from ._exchange import Exchange
from ._runs import bind, bind_id
from ._streams import Listener

if TYPE_CHECKING:
    from guardrail.guard import Guard

Client = TypeVar("Client")
STREAM = ("a wrapped stream", ("fork", "send_back"))


def wrap(guard: "Guard", client: Client, **options: Unpack[ClientOptions]) -> Client:
    """A copy of the client that is guarded. The one passed in is not."""
    given: Any = client
    if not (hasattr(given, "with_options") and hasattr(given, "post")):
        raise InputError(f"guard.wrap takes an OpenAI or Anthropic client, not a {type(client).__name__}")
    guarded: Client = _guarded(given, Directory(guard, "a wrapped client", options))
    return guarded


def _guarded(original: Any, directory: Directory) -> Any:
    client, is_async = original.copy(), inspect.iscoroutinefunction(original.post)

    def post(path: str, **arguments: Any) -> Any:
        if path.partition("?")[0] not in PATHS or not isinstance(arguments.get("body"), dict):
            return original.post(path, **arguments)
        call = _Call(directory, original, path, arguments)
        return call.amake() if is_async else call.make()

    def close() -> None:
        directory.close()
        original.close()

    async def aclose() -> None:
        await in_thread(directory.close)
        await original.close()

    async def apost(path: str, **arguments: Any) -> Any:
        return await post(path, **arguments)

    client.post, client.close = (apost, aclose) if is_async else (post, close)
    client.copy = client.with_options = lambda **changes: _guarded(original.copy(**changes), directory)
    return client


class _Call:
    def __init__(self, directory: Directory, client: Any, path: str, arguments: Json):
        self.client, self.path, self.arguments = client, path, arguments
        self.api, self.streams = PATHS[path.partition("?")[0]], bool(arguments.get("stream"))
        self.body = {key: list(v) if inspect.isgenerator(v) else v for key, v in arguments["body"].items()}
        given = {
            key: v for key, v in self.body.items() if type(v).__name__ not in ("Omit", "NotGiven", "NoneType")
        }
        self.exchange = Exchange(directory, request_of(self.api, given))
        self.exchange.request.limits += [STREAM] * self.streams

    def make(self) -> Any:
        self.exchange.begin()
        while True:
            try:
                result = self._post()
                response = result.parse() if hasattr(result, "http_response") else result
            except BaseException:
                self.exchange.fail()
                raise
            if self._settles(result, response):
                return result

    async def amake(self) -> Any:
        await in_thread(self.exchange.begin)
        while True:
            try:
                result = await self._post()
                response = result.parse() if hasattr(result, "http_response") else result
                response = await response if inspect.isawaitable(response) else response
            except BaseException:
                await in_thread(self.exchange.fail)
                raise
            if await in_thread(self._settles, result, response):
                return result

    def _post(self) -> Any:
        exchange, options = self.exchange, self.arguments.get("options", {})
        body = body_for(self.api, self.body, exchange)
        if exchange.conversation and exchange.conversation.drop_block and self.api == "anthropic":
            options = _unbinding(self.client, exchange.request.context, options)
        client = self._stand_in() if exchange.answer else self.client
        return client.post(self.path, **{**self.arguments, "body": body, "options": options})

    def _settles(self, result: Any, response: Any) -> bool:
        """Whether this is the result for the caller."""
        exchange, made_up = self.exchange, self.exchange.answer
        bind(result, exchange.run)
        bind(response, exchange.run)
        by_runner = "ToolRunner" in str(self.arguments.get("options", {}).get("headers"))
        bind_id(made_up.id if made_up else getattr(response, "id", None), exchange.run, outlives=by_runner)
        if made_up:
            return True
        exchange.again = False
        with exchange.directory.setup.shield():
            if self.streams:
                Listener(self.api, exchange).tap(response)
            else:
                exchange.hear(heard_in(self.api, response))
        return not (exchange.again or exchange.answer)

    def _stand_in(self) -> Any:
        """A client that gets the guard's answer with no network, so that the SDK parses it like any other."""
        import httpx2

        assert self.exchange.answer
        response = response_for(self.api, self.exchange.answer, self.exchange.request.model)
        events = wire.events(self.api, response, self.body)
        content = b"".join(map(wire.sent_event, events)) if self.streams else json.dumps(response).encode()
        headers = {"content-type": "text/event-stream" if self.streams else "application/json"}
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=content))
        kind = httpx2.AsyncClient if inspect.iscoroutinefunction(self.client.post) else httpx2.Client
        return self.client.copy(http_client=kind(transport=transport))


def _unbinding(client: Any, body: Json, options: Json) -> Json:
    """The request's options, with leave for the server to drop thinking that an edit has unbound."""
    headers, extra = dict(options.get("headers", {})), options.get("extra_json") or {}
    for name, value in {**client.default_headers, **headers}.items():
        if name.lower() == "anthropic-beta" and isinstance(value, str):
            headers.pop(name, None)
            headers["anthropic-beta"] = value
    wanted = with_drop_block(
        {"thinking": extra.get("thinking", body.get("thinking")), "extra_headers": headers}
    )
    return {
        **options,
        "headers": wanted["extra_headers"],
        "extra_json": {**extra, "thinking": wanted["thinking"]},
    }
