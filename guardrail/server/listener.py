"""Serves an ASGI application on a port, in this thread or in one of its own."""

import socket
import threading
import time
from collections.abc import Sequence
from typing import Self

import uvicorn
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from guardrail.errors import GuardrailError, InputError
from guardrail.server.access import Access, AccessMiddleware

BACKLOG = 2048
IDLE_SECONDS = 120  # longer than clients keep an idle connection, so that none is closed as it is reused
SHUTDOWN_SECONDS = 5  # for the replies under way to end


class Listener:
    """Listens at `url` from the moment it is made. In a `with` block it serves in a thread.

    Args:
        app: The application to serve.
        host: The address to listen on.
        port: The port to listen on. With 0, a free one.
    """

    def __init__(self, app: ASGIApp, host: str, port: int):
        config = uvicorn.Config(
            app,
            lifespan="on",
            loop="asyncio",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,  # a query may hold a key
            server_header=False,
            date_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._socket = _listen(host, port)
        self._thread = threading.Thread(target=self.run, name="guardrail-server", daemon=True)
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def run(self) -> None:
        """Serve until `stop`, or in the main thread until SIGINT or SIGTERM."""
        with self._socket:
            self._server.run([self._socket])

    def start(self) -> None:
        """Serve in a thread, which leaves signals alone."""
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise GuardrailError("the server could not start")
            time.sleep(0.005)

    def stop(self) -> None:
        """Stop the thread, and wait until the application has shut down."""
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def page_server(pages: Sequence[BaseRoute], port: int = 0, access: Access | None = None) -> Listener:
    """A listener for `pages` alone. Unless `access` has a token, its `url` has a secret in it."""
    app = AccessMiddleware(access or Access(), pages)
    listener = Listener(app, app.access.host, port)
    listener.url += app.page_path
    return listener


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit it
    return listener
