"""Reads the body of a request, and the events of a stream."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pydantic_core
import zstandard
from starlette.requests import Request

from guardrail.server.errors import Refused
from guardrail.trajectory.wire import Json

_END_OF_EVENT = re.compile(rb"\r?\n\r?\n")


async def read_body(request: Request, limit: int) -> bytes:
    """The body of `request` as it was sent. It is refused as soon as it is known to pass `limit` bytes."""
    _require_size(int(request.headers.get("content-length", 0)), limit)
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        _require_size(size, limit)
    return b"".join(chunks)


def decompressed(body: bytes, encoding: str | None, limit: int) -> bytes:
    """`body` without its `Content-Encoding`, if that is one that agents use. Codex sends zstd."""
    try:
        if encoding == "zstd":
            body = zstandard.ZstdDecompressor().stream_reader(body).read(limit + 1)
        elif encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (zstandard.ZstdError, zlib.error, OSError, EOFError):
        return body  # the provider will say what is wrong with it
    _require_size(len(body), limit)
    return body


def parse_object(text: bytes) -> Json | None:
    """The JSON object in `text`, or None if it holds anything else."""
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def loads(text: bytes) -> Any:
    """A faster `json.loads`. It falls back on that one, which alone accepts half of a surrogate pair."""
    try:
        return pydantic_core.from_json(text, cache_strings="keys")
    except ValueError:
        return json.loads(text)


def dumps(value: Any) -> bytes:
    """The reverse of `loads`. JavaScript agents cut emoji in half, which leaves such a surrogate."""
    try:
        return pydantic_core.to_json(value)
    except ValueError:
        return json.dumps(value).encode()


class EventSplitter:
    """Cuts the chunks of a stream of server-sent events into whole events, and loses no byte."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The events that `chunk` completes."""
        searched = max(len(self.rest) - 3, 0)
        self.rest += chunk
        while end := _END_OF_EVENT.search(self.rest, searched):
            event, searched = bytes(self.rest[: end.end()]), 0
            del self.rest[: len(event)]
            yield event


def data_of(event: bytes) -> bytes:
    """The data in one server-sent `event`."""
    return b"\n".join(line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(413, f"the request's body is larger than the limit of {limit:,} bytes; see --max-body")
