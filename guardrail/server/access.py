"""Who may use the server. It is one ASGI middleware, for the proxy and for any page beside it."""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from guardrail.errors import InputError
from guardrail.server.errors import Refused

TOKEN_HEADER = "x-guardrail-token"
OPEN_PATHS = ("/health", "/healthz")  # a load balancer has no token, and asks by address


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
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own_name(_name_in(host)):
            raise Refused(403, "this Host is not the server's own; name it with --allow-host")
        if origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower()):
            raise Refused(403, "a page of another origin may not use this server")
        given = (headers.get(TOKEN_HEADER, ""), _secret_in(headers.get("authorization", "")))
        if self.token and path not in OPEN_PATHS and not any(map(self.is_token, given)):
            raise Refused(401, f"this server needs its token, in the header {TOKEN_HEADER}")

    def is_token(self, text: str) -> bool:
        return bool(self.token) and hmac.compare_digest(text.encode(), str(self.token).encode())

    def _is_own_name(self, name: str) -> bool:
        if is_loopback(name) or name in map(_name_in, self.allowed_hosts):
            return True
        if is_loopback(self.host):
            return False
        # A page can make only its own name resolve to this machine, so a plain address is safe.
        return _address(name) is not None or name in (self.host.lower(), socket.gethostname().lower())


class AccessMiddleware:
    """Lets into `app` only what `access` allows, and takes the token out of what it lets in."""

    def __init__(self, app: ASGIApp, access: Access):
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            try:
                self.access.check(scope["path"], Headers(scope=scope))
            except Refused as refusal:
                await refusal.response(scope, receive, send)
                return
            scope["headers"] = [header for header in scope["headers"] if not self._holds_token(*header)]
        await self.app(scope, receive, send)

    def _holds_token(self, name: bytes, value: bytes) -> bool:
        if name == b"authorization":
            return self.access.is_token(_secret_in(value.decode("latin-1")))
        return name == TOKEN_HEADER.encode()


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _name_in(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _secret_in(authorization: str) -> str:
    """A bearer token, as Prometheus sends it, or a password, which is all that a browser can send."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    return value if scheme.lower() == "bearer" else ""
