"""Sends requests on to the providers."""

import urllib.request
from collections.abc import AsyncIterable, Iterable

import aiohttp
from multidict import CIMultiDict
from starlette.requests import Request
from yarl import URL

from guardrail.server.errors import Refused
from guardrail.server.settings import ServerSettings

RawHeaders = list[tuple[bytes, bytes]]
OWN_PREFIX = "x-guardrail-"
CONNECT_SECONDS = 30  # there is no other time limit: the client has its own, and hangs up
# These describe one connection, so a proxy does not pass them on.
_CONNECTION_HEADERS = frozenset(
    (
        *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host"),
        *("proxy-authorization", "proxy-authenticate", "proxy-connection"),
    )
)
_READABLE_ENCODINGS = ("gzip", "deflate", "identity")


class Upstream:
    """The connections to the providers in `settings`. Make it within the event loop."""

    def __init__(self, settings: ServerSettings):
        given = {"openai": settings.openai_url, "anthropic": settings.anthropic_url}
        self._urls = {provider: URL(url) for provider, url in given.items() if url}
        self._proxies = {provider: _proxy_for(url) for provider, url in self._urls.items()}
        self._keys = settings.keys
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies must not reach another
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        )

    async def close(self) -> None:
        await self._session.close()

    def url_for(self, request: Request) -> tuple[URL, str | None]:
        """Where `request` goes, and through which proxy. Only the end of the path and the query are its."""
        provider = provider_of(request)
        path = request.scope["raw_path"].decode("latin-1")
        if not path.startswith("/") or ".." in request.scope["path"].replace("\\", "/").split("/"):
            raise Refused(400, "the path leads out of the provider's base URL")
        if provider not in self._urls:
            raise Refused(404, f"this server has no address for that API; start it with --{provider}-url")
        if provider == "openai" and path.startswith("/v1/"):  # its SDK's base URL ends with the version
            path = path.removeprefix("/v1")
        base = self._urls[provider]
        query = "&".join(
            filter(None, [base.raw_query_string, request.scope["query_string"].decode("latin-1")])
        )
        address = str(base.with_query(None).with_fragment(None)).rstrip("/") + path
        return URL(f"{address}?{query}" if query else address, encoded=True), self._proxies[provider]

    async def send(
        self,
        request: Request,
        headers: CIMultiDict[str],
        body: bytes | AsyncIterable[bytes] | None,
        decompress: bool = False,
    ) -> aiohttp.ClientResponse:
        """Send `request` on with `headers` and `body`. With `decompress`, the reply is readable."""
        url, proxy = self.url_for(request)
        if decompress and "accept-encoding" in headers:
            accepted = [each.strip() for each in headers["accept-encoding"].split(",")]
            readable = [each for each in accepted if each.startswith(_READABLE_ENCODINGS)]
            headers["accept-encoding"] = ", ".join(readable) or "identity"
        for name in ("authorization", "x-api-key"):
            given = headers.get(name, "").rpartition(" ")[2]
            if given in self._keys:
                headers[name] = headers[name].replace(given, self._keys[given])
        if url.user is not None and "authorization" in headers:
            url = url.with_user(None)
        try:
            return await self._session.request(
                request.method,
                url,
                headers=headers,
                data=body,
                proxy=proxy,
                allow_redirects=False,
                auto_decompress=decompress,
            )
        except (aiohttp.ClientError, TimeoutError) as error:  # its text may hold the URL, and so a key
            raise Refused(502, f"no reply from {url.host}:{url.port} ({type(error).__name__})") from error


def provider_of(request: Request) -> str:
    """Whose API `request` is for. Both have routes such as `/v1/models`, so there the headers decide."""
    path = request.scope["path"]
    headers = request.headers
    if "/v1/messages" in path:
        return "anthropic"
    if path.removeprefix("/v1").startswith(("/chat/", "/responses")):
        return "openai"
    is_anthropic = "anthropic-version" in headers or "x-api-key" in headers or path.startswith("/api/")
    return "anthropic" if is_anthropic else "openai"


def request_headers(request: Request) -> CIMultiDict[str]:
    """The headers of `request` that go on to the provider."""
    kept = _end_to_end(request.headers.raw)
    decoded = ((name.decode(), value.decode(errors="replace")) for name, value in kept)
    return CIMultiDict((name, value) for name, value in decoded if not name.startswith(OWN_PREFIX))


def response_headers(response: aiohttp.ClientResponse, decompressed: bool = False) -> RawHeaders:
    """The headers of `response` that go on to the client."""
    outdated = (b"content-length", b"content-encoding") if decompressed else ()
    return [(name, value) for name, value in _end_to_end(response.raw_headers) if name not in outdated]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name.decode("latin-1") not in _CONNECTION_HEADERS]


def _proxy_for(url: URL) -> str | None:
    """The proxy that the environment names for `url`. aiohttp would look it up again for each request."""
    if urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)
