"""The JSON values in a plain or compressed file: JSON Lines, or documents that span many lines."""

import codecs
import gc
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import zstandard
from pydantic_core import from_json

from guardrail.errors import InputError
from guardrail.util.text import quote

MAX_BYTES = 256_000_000
MAX_DEPTH = 100
MAX_BLANK_LINES = 100_000
TOO_LARGE = f"larger than the limit of {MAX_BYTES // 1_000_000} MB"
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH}"
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
_BUFFER = 1 << 18  # a line is often a whole run
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    line: int  # 0 in an archive or a database
    value: Any = None
    size: int = 0
    fault: str | None = None  # why there is no value
    head: str = ""  # how the faulty text begins
    cut: bool = False  # the file ends inside it, as it does while it is written and after a crash


def records_in(path: Path) -> Iterator[Record]:
    """A fault is a record too, since whether it matters depends on the format."""
    try:
        with path.open("rb", _BUFFER) as file:
            yield from _records(unpacked(cast(io.BufferedReader, file)), path)
    except (OSError, EOFError) as error:
        raise InputError(getattr(error, "strerror", None) or str(error), path) from None


def value_in(file: Path) -> Any:
    """The value in a small file beside a log, or None if there is no such file."""
    if not file.is_file():
        return None
    record = next(records_in(file), Record(0))
    if record.fault:
        raise InputError(record.fault, file, record.line)
    return record.value


def _records(stream: io.BufferedReader, path: Path) -> Iterator[Record]:
    lines = _lines(stream, path)
    opening = list(islice(lines, 2))
    if len(opening) == 2 and _spans_lines(opening[0][1], opening[1][1]):
        (number, first), (next_number, second) = opening
        rest = stream.read(MAX_BYTES + 1)
        if len(first) + len(second) + len(rest) > MAX_BYTES:
            raise InputError(f"{TOO_LARGE} for one JSON document; write a run a line", path)
        yield from values_in(b"".join((first, b"\n" * (next_number - number - 1), second, rest)), number)
        return
    for number, line in chain(opening, lines):
        if not line:
            yield Record(number, fault="the compressed data is cut off", cut=True)
        for record in values_in(line, number):
            if record.fault:
                record = record._replace(line=number, cut=not line.endswith(b"\n"))
            yield record


def _lines(stream: io.BufferedReader, path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, and an empty one where compressed data breaks off."""
    number = 0
    filled = 0  # the number of the latest line that was not blank
    try:
        while line := stream.readline(MAX_BYTES + 1):
            number += 1
            if len(line) > MAX_BYTES:
                raise InputError(f"{TOO_LARGE} for one line", path, number)
            if not line.isspace():
                filled = number
                yield number, line
            elif number - filled > MAX_BLANK_LINES:
                raise InputError(f"more than the limit of {MAX_BLANK_LINES:,} blank lines", path, number)
    except EOFError:
        yield number + 1, b""


def _spans_lines(first: bytes, second: bytes) -> bool:
    """Whether a document begins here. A broken first line of JSON Lines has a whole object after it."""
    start = first.removeprefix(codecs.BOM_UTF8).strip()
    if not second or not start.startswith((b"{", b"[")):
        return False
    try:
        json.loads(start)
    except json.JSONDecodeError as error:
        if error.pos < len(error.doc):
            return False
        return start.startswith(b"[") or not isinstance(next(values_in(second), Record(0)).value, dict)
    except (ValueError, RecursionError):
        pass
    return False


def values_in(content: bytes, line: int = 1) -> Iterator[Record]:
    if record := _only_value(content, line):
        yield record
        return
    text = ""
    at = 0
    try:
        text = content.decode()
        while found := _NOT_SPACE.search(text, at):
            start = found.start()
            line += text.count("\n", at, start)
            value, at = _DECODER.raw_decode(text, start)
            if _too_deep(value):
                raise RecursionError
            yield Record(line, value, at - start)
            line += text.count("\n", start, at)
        return
    except UnicodeDecodeError as error:
        line += content.count(b"\n", 0, error.start)
        fault = "not UTF-8 text; save it as UTF-8"
    except json.JSONDecodeError as error:
        line += text.count("\n", start, min(error.pos, len(text.rstrip())))
        fault = f"broken JSON: {_cause(error)}"
    except RecursionError:
        fault = _TOO_DEEP
    except ValueError:
        fault = "broken JSON: a number has thousands of digits"
    yield Record(line, fault=fault, head=content[:100_000].decode("utf-8-sig", "ignore").lstrip())


def _only_value(content: bytes, line: int) -> Record | None:
    """The usual case, by a quicker decoder. Python's own takes what that refuses, and words the faults."""
    if content.startswith((b"{", b"[")):
        with suppress(ValueError):
            value = from_json(content, cache_strings="keys")
            if not _too_deep(value):
                return Record(line, value, len(content))
    return None


def _cause(error: json.JSONDecodeError) -> str:
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip():
        return "it breaks off before its end"
    if error.pos == 0:
        return f"it begins with {quote(error.doc, 24)}"
    if error.doc[error.pos] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma before a closing bracket"
    return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at column {error.colno}"


def _too_deep(value: Any) -> bool:
    level = [value]  # the values at one depth
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # what the lists and dicts among them hold, without a loop in Python
        if not level:
            return False
    return any(isinstance(part, dict | list) for part in level)


FREE_BYTES = 64_000_000
MAX_EXPANSION = 500
_PIECE = 1024  # so little at a time that no piece can unpack to more than about 32 MB
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),
    b"\x28\xb5\x2f\xfd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}


def unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """The content of a plain, gzip or zstd file. Reading raises EOFError at a cut, and OSError at damage."""
    for magic, decompressor in _DECOMPRESSORS.items():
        if file.peek(len(magic)).startswith(magic):
            return io.BufferedReader(_Blocks(_unpack(file, decompressor)), _BUFFER)
    return file


def _unpack(file: io.BufferedReader, decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Written out because zstandard's own reader takes a cut-off file for a whole one."""
    member = decompressor()
    packed = 0
    size = 0
    while piece := file.read(_PIECE):
        packed += len(piece)
        while piece:
            if member.eof:  # files may be joined end to end
                member = decompressor()
            try:
                block = member.decompress(piece)
            except (zlib.error, zstandard.ZstdError) as error:
                raise OSError(f"the compressed data is damaged ({error})") from None
            size += len(block)
            if size > max(FREE_BYTES, MAX_EXPANSION * packed):
                raise OSError(f"unpacks to more than the limit of {MAX_EXPANSION} times its size")
            if block:
                yield block
            piece = member.unused_data
    if not member.eof:
        raise EOFError("the compressed data is cut off")


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]):
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size] = rest[:size]
        self._rest = rest[size:]
        return size
