"""The server's ASGI application: its own routes, and the proxy for all others."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp

from guardrail.errors import InputError
from guardrail.server.access import Access, AccessMiddleware, is_loopback
from guardrail.server.conversations import ServerIndex
from guardrail.server.listener import Listener
from guardrail.server.metrics import Metrics
from guardrail.server.proxy import Proxy
from guardrail.server.settings import ServerSettings
from guardrail.server.upstream import Upstream

THREADS = 256  # a run that waits for a check or a judge takes one


class Server(Listener):
    """The proxy, listening at `openai_url` and `anthropic_url`. In a `with` block it serves in a thread.

    Args:
        settings: What to guard with, and where requests go.
        port: The port to listen on. With 0, a free one.
        access: The address to listen on, and who may come in. By default, only this machine.
        routes: Starlette routes to serve beside the proxy, under the same rules of access.
    """

    def __init__(
        self,
        settings: ServerSettings,
        port: int = 0,
        access: Access | None = None,
        routes: Sequence[BaseRoute] = (),
    ):
        access = access or Access()
        for parts in map(urlsplit, settings.urls):
            if parts.port == port and is_loopback(parts.hostname or ""):
                advice = "give the provider's with --openai-url or --anthropic-url"
                raise InputError(f"a provider's URL is this server's own address, port {port}; {advice}")
        super().__init__(build_app(settings, access, routes), access.host, port)
        self.openai_url, self.anthropic_url = f"{self.url}/v1", self.url


def build_app(settings: ServerSettings, access: Access, routes: Sequence[BaseRoute] = ()) -> ASGIApp:
    """The application for `settings`, open to what `access` allows. `routes` are served beside the proxy."""
    metrics = Metrics()
    index = ServerIndex(settings, metrics)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS, "guardrail"))
        upstream = Upstream(settings)
        router.default = Proxy(settings, index, upstream)
        try:
            yield
        finally:
            await upstream.close()
            await asyncio.to_thread(index.close)

    async def health(_: Request) -> JSONResponse:
        return JSONResponse({"status": "ok", "store": "ok" if index.store_works else "failing"})

    async def prometheus(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    own = [Route("/health", health), Route("/healthz", health), Route("/metrics", prometheus)]
    router = Router([*own, *routes], redirect_slashes=False, lifespan=lifespan)
    return AccessMiddleware(router, access)
