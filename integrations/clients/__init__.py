"""`guard.wrap(client)`, for the OpenAI and Anthropic SDKs.

Every way to ask for a reply (`create`, `parse`, `stream`, raw responses, tool runners) ends in the client's
`post`, once however often the SDK retries. So that is the method which is replaced.
"""

import inspect
import re
import sys
import warnings
from functools import partial
from types import ModuleType
from typing import Any, TypeVar, Unpack

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.sessions.apis import PATHS
from guardrail.sessions.models import require_api
from guardrail.sessions.table import ConversationIndex, OverlayOptions
from guardrail.util.threads import in_thread

from .call import ClientCall

Client = TypeVar("Client")
# A model is called through these too: batches, legacy completions, and agents that the provider runs.
_UNGUARDED_PATHS = re.compile(r"/(batches|completions|complete|sessions|runs)$")


def wrap(guard: Guard, client: Client, **options: Unpack[OverlayOptions]) -> Client:
    """Return a guarded copy of a client. The one passed in stays unguarded.

    Args:
        guard: The guard for every conversation that goes through the copy.
        client: A client of the `openai` or `anthropic` package.
        options: See `OverlayOptions`. Those that are functions are given the request's body.
    """
    sdk = _sdk_of(client)
    require_api(guard.policy.agent_models, sdk.__name__, f"this {type(client).__name__} client")
    if "/deployments/" in str(getattr(client, "base_url", "")):
        guard.require("a client for one Azure deployment", ["switch_model"], options.get("workspace"))
    guarded: Client = _guarded_copy(client, sdk, ConversationIndex(guard, "a wrapped client", options))
    return guarded


def _sdk_of(client: object) -> ModuleType:
    for name in ("openai", "anthropic"):
        # Anthropic's cloud clients have no public base class in common.
        if isinstance(client, getattr(sys.modules.get(f"{name}._base_client"), "BaseClient", ())):
            return sys.modules[name]
    kind = type(client)
    raise InputError(
        f"guard.wrap takes an OpenAI or Anthropic client, not a {kind.__module__}.{kind.__name__}; "
        "for another provider with the same API, wrap OpenAI(base_url=...)"
    )


def _guarded_copy(original: Any, sdk: ModuleType, index: ConversationIndex) -> Any:
    try:
        client = original.copy()
    except TypeError as error:  # a subclass that takes other arguments
        raise InputError(f"guard.wrap cannot copy this {type(original).__name__}: {error}") from error
    is_async = inspect.iscoroutinefunction(original.post)

    def post(path: str, **arguments: Any) -> Any:
        route = path.partition("?")[0]
        if route in PATHS and isinstance(arguments.get("body"), dict):
            call = ClientCall(index, sdk, original, path, arguments)
            return call.arun() if is_async else call.run()
        if route in PATHS or _UNGUARDED_PATHS.search(route):
            return _unguarded(f"this request to {route}", original.post, path, **arguments)
        return original.post(path, **arguments)

    async def apost(path: str, **arguments: Any) -> Any:
        return await post(path, **arguments)

    def close() -> None:
        index.close()
        original.close()

    async def aclose() -> None:
        await in_thread(index.close)
        await original.close()

    client.post, client.close = (apost, aclose) if is_async else (post, close)
    client.copy = client.with_options = lambda **changes: _guarded_copy(original.copy(**changes), sdk, index)
    _rebuild_resources(client)
    if hasattr(client, "responses"):
        client.responses.connect = partial(_unguarded, "a WebSocket connection", client.responses.connect)
    return client


def _rebuild_resources(client: Any) -> None:
    """A resource keeps the `post` that its client had. Cloud clients make theirs before it is replaced."""
    for name, resource in list(vars(client).items()):
        if not hasattr(resource, "_post"):
            continue
        if getattr(resource, "_client", None) is not client:
            raise InputError(f"guard.wrap cannot guard this client: its `{name}` belongs to another client")
        setattr(client, name, type(resource)(client))


def _unguarded(what: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    warnings.warn(f"guardrail: {what} is not guarded; use the original client for it", stacklevel=2)
    return call(*args, **kwargs)
