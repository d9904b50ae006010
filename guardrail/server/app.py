"""The server: its own routes, and the proxy for all others."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router

from guardrail.errors import InputError
from guardrail.server.access import Access, AccessMiddleware, is_loopback
from guardrail.server.listener import Listener
from guardrail.server.metrics import Metrics
from guardrail.server.proxy import Proxy
from guardrail.server.settings import ServerSettings

THREADS = 256  # a run that waits for a check or a judge takes one


class Server(Listener):
    """The proxy, listening at `openai_url` and `anthropic_url`. In a `with` block it serves in a thread.

    Args:
        settings: What to guard with, and where requests go.
        port: The port to listen on. With 0, a free one.
        access: The address to listen on, and who may come in. By default, only this machine.
        routes: Starlette routes to serve under `page_url`, which has a secret in it.
        private: Put a secret in the agent's URLs too, and answer no other user of the machine.
    """

    def __init__(
        self,
        settings: ServerSettings,
        port: int = 0,
        access: Access | None = None,
        routes: Sequence[BaseRoute] = (),
        private: bool = False,
    ):
        access = access or Access()
        for parts in map(urlsplit, settings.urls):
            if parts.port == port and is_loopback(parts.hostname or ""):
                advice = "give the provider's with --openai-url or --anthropic-url"
                raise InputError(f"a provider's URL is this server's own address, port {port}; {advice}")

        self._metrics = Metrics(settings.on_run)
        self._proxy = Proxy(settings, self._metrics, private, has_token=bool(access.token))
        own = [
            Route("/health", self._health),
            Route("/healthz", self._health),
            Route("/metrics", self._scrape),
        ]
        api = Router(own, redirect_slashes=False, default=self._proxy, lifespan=self._lifespan)
        app = AccessMiddleware(access, routes, api, private)
        super().__init__(app, access.host, port)

        self.page_url = self.url + app.page_path
        self.url += app.api_path
        self.openai_url = f"{self.url}/v1"
        self.anthropic_url = self.url

    def notify(self, sentence: str) -> None:
        """Show `sentence` on the screen of Claude Code, Codex or opencode, in front of its next reply."""
        self._proxy.notices.append(sentence)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS, "guardrail"))
        self._proxy.connect()
        try:
            yield
        finally:
            await self._proxy.close()

    async def _health(self, _: Request) -> JSONResponse:
        return JSONResponse({"status": "ok", "store": "ok" if self._proxy.table.store_works else "failing"})

    async def _scrape(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
