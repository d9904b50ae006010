"""Listens on a port, and decides who may come in to the proxy and the pages beside it."""

import base64
import hmac
import ipaddress
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail.errors import GuardrailError, InputError
from guardrail.server.errors import Refused

TOKEN_HEADER = "x-guardrail-token"
OPEN_PATHS = ("/health", "/healthz")  # a load balancer has no token, and asks by address
BACKLOG = 2048
IDLE_SECONDS = 120  # longer than clients keep an idle connection, so that none is closed as it is reused
SHUTDOWN_SECONDS = 5  # for the replies under way to end
_NO_SECRET = "open the address that guardrail printed when it started; it has a secret in it"
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20


@dataclass(frozen=True)
class Access:
    """The rules of access.

    Args:
        host: The address to listen on.
        token: What every request must carry. Any address but loopback needs one.
        allowed_hosts: Further names by which clients may reach the server.
    """

    host: str = "127.0.0.1"
    token: str | None = None
    allowed_hosts: Collection[str] = ()

    def __post_init__(self) -> None:
        if not (self.token or is_loopback(self.host)):
            raise InputError(f"other machines can reach {self.host!r}, so set GUARDRAIL_TOKEN or --token")

    def check(self, path: str, headers: Headers) -> None:
        """Raise `Refused` unless a request for `path` with `headers` may come in."""
        host = headers.get("host", "")
        origin = headers.get("origin")
        name = _name_in(host)
        is_own = is_loopback(name) or name in map(_name_in, self.allowed_hosts)
        if not (is_own or is_loopback(self.host)):
            # A page can make only its own name resolve to this machine, so a plain address is safe.
            is_own = _address(name) is not None or name in (self.host.lower(), socket.gethostname().lower())
        if not is_own:
            raise Refused(403, "this Host is not the server's own; name it with --allow-host")
        if origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower()):
            raise Refused(403, "a page of another origin may not use this server")
        given = (headers.get(TOKEN_HEADER, ""), _secret_in(headers.get("authorization", "")))
        if self.token and path not in OPEN_PATHS and not any(map(self.is_token, given)):
            raise Refused(401, f"this server needs its token, in the header {TOKEN_HEADER}")

    def is_token(self, text: str) -> bool:
        return bool(self.token) and hmac.compare_digest(text.encode(), str(self.token).encode())


class AccessMiddleware:
    """Lets in only what `access` allows, and takes the token out of what it lets in.

    The pages are under the secret `page_path`. The agent is never told it, so it cannot answer its own `ask`.

    Args:
        access: The rules of access.
        pages: Routes for a person.
        api: What agents call, if anything.
        private: Put `api` under a secret too, `api_path`, and let no other user of the machine call it.
    """

    def __init__(
        self, access: Access, pages: Sequence[BaseRoute], api: ASGIApp | None = None, private: bool = False
    ):
        self.access = access
        # With no agent around, the token is known only to people, and is enough.
        self.page_path = "" if access.token and api is None else f"/{secrets.token_hex(16)}"
        self.api_path = f"/{secrets.token_hex(16)}" if private else ""
        self._pages = Router(pages, redirect_slashes=False)
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await (self._api or self._pages)(scope, receive, send)
            return
        try:
            self.access.check(scope["path"], Headers(scope=scope))
            app = self._app_for(scope)
        except Refused as refusal:
            await refusal.send_early(receive, send)
            return
        kept = []
        for name, value in scope["headers"]:
            has_token = name == b"authorization" and self.access.is_token(_secret_in(value.decode("latin-1")))
            if not has_token and name != TOKEN_HEADER.encode():
                kept.append((name, value))
        scope["headers"] = kept
        await app(scope, receive, send)

    def _app_for(self, scope: Scope) -> ASGIApp:
        path = scope["path"]
        if _enter(scope, self.page_path):
            return self._pages
        if self._api is None:
            raise Refused(403, _NO_SECRET)
        if path in ("/", "/view") or path.startswith("/view/"):
            if self.access.token and path != "/view/answer":  # the agent has the token too
                return self._pages
            raise Refused(403, _NO_SECRET)
        if not _enter(scope, self.api_path):
            raise Refused(403, "this server answers only the agent that it was started for")
        # Some agents are given the address on their command line, which any user can read.
        if self.api_path and peer_of(scope).user not in (None, 0, os.geteuid()):
            raise Refused(403, "this server answers only the user who started it")
        return self._api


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
        family = socket.AF_INET
        name = host
        if ":" in host:
            family = socket.AF_INET6
            name = f"[{host}]"
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=BACKLOG)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        self._thread = threading.Thread(target=self.run, name="guardrail-server", daemon=True)
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://{name}:{self.port}"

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


class Peer(NamedTuple):
    """The client's end of a connection."""

    user: int | None = None
    inode: int | None = None  # of its socket


def peer_of(scope: Scope) -> Peer:
    """Who sent a request, if their program is on this machine and Linux tells."""
    if sys.platform != "linux" or not (scope.get("client") and is_loopback(scope["client"][0])):
        return Peer()
    client = ipaddress.ip_address(scope["client"][0])
    server = ipaddress.ip_address(scope["server"][0])
    family = socket.AF_INET if client.version == 4 else socket.AF_INET6

    # The layouts are nlmsghdr, inet_diag_req_v2 and inet_diag_msg, as in sock_diag(7).
    query = struct.pack("BBxxI", family, socket.IPPROTO_TCP, 0xFFFFFFFF)
    query += struct.pack("!HH16s16s", scope["client"][1], scope["server"][1], client.packed, server.packed)
    query += struct.pack("III", 0, 0xFFFFFFFF, 0xFFFFFFFF)
    header = struct.pack("IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, 1, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return Peer()
    if struct.unpack_from("H", answer, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return Peer()
    user, inode = struct.unpack_from("II", answer, 80)
    if not inode:  # a socket that was closed is reported as root's
        return Peer(-1)
    return Peer(user, inode)


def _enter(scope: Scope, prefix: str) -> bool:
    """If the request's path begins with `prefix`, remove that from it."""
    head = scope["raw_path"][: len(prefix)]
    if not hmac.compare_digest(head, prefix.encode()):
        return False
    scope["path"] = scope["path"][len(prefix) :] or "/"
    scope["raw_path"] = scope["raw_path"][len(prefix) :] or b"/"
    return True


def is_loopback(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback
    return name == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _name_in(host: str) -> str:
    if "@" not in host:
        with suppress(ValueError):
            return urlsplit(f"//{host}").hostname or ""
    return ""


def _secret_in(authorization: str) -> str:
    """A bearer token, as Prometheus sends it, or a password, which is all that a browser can send."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    return ""
