"""Bytes in and out of a command runner that speaks only text."""

import base64
import gzip
import os
import secrets
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from guardrail.errors import InputError, WorkspaceError
from guardrail.util.text import quote

T = TypeVar("T")
_SHORTEST_COMMAND = 4000


@dataclass(frozen=True)
class Remote:
    """A folder that only `execute` can reach. That runs a shell command, and returns (exit code, output)."""

    execute: Callable[[str], tuple[int, str]]
    path: str
    max_command: int = 30_000  # characters

    def __post_init__(self) -> None:
        if self.max_command < _SHORTEST_COMMAND:
            raise InputError(f"max_command must be at least {_SHORTEST_COMMAND}")


Where = str | os.PathLike[str] | Remote


def word(path: str) -> str:
    """A path in the workspace, as one word that no program takes for an option."""
    return shlex.quote(f"./{path}")


def call(remote: Remote, script: str) -> tuple[int, bytes]:
    """Run a script, and return its exit code and exact output, whatever else the runner prints."""
    mark = secrets.token_hex(6)
    encoded = base64.b64encode(os.fsencode(script)).decode()
    command = (
        f'echo; echo {mark}"<"; {{ sh -c "$(echo {encoded} | base64 -d)" </dev/null 2>/dev/null; '
        f'printf " %s" $?; }} | gzip -1 | base64 | sed s/^/{mark}:/; echo {mark}">"'
    )
    try:
        _, text = remote.execute(command)
        lines = [line.strip() for line in text.split("\n")]
    except Exception as error:
        raise WorkspaceError(f"the command runner failed: {quote(repr(error))}") from error
    try:
        packed = "".join(line[len(mark) + 1 :] for line in lines if line.startswith(f"{mark}:"))
        output, _, code = gzip.decompress(base64.b64decode(packed)).rpartition(b" ")
        return int(code), output
    except (ValueError, EOFError, OSError, zlib.error):
        said = quote(" ".join(line for line in lines if not line.startswith(mark)))
        cause = "it must return all of the output, and reach sh, base64, gzip and sed"
        raise WorkspaceError(f"the command runner's answer is incomplete ({cause}): {said}") from None


def batches(remote: Remote, items: Iterable[T], text: Callable[[T], str]) -> Iterator[list[T]]:
    """Split the items, so that each batch's words fit in one command beside a short script."""
    batch: list[T] = []
    used = 0
    for item in items:
        size = len(os.fsencode(text(item))) + 1
        if batch and used + size > room(remote):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size
    if batch:
        yield batch


def room(remote: Remote) -> int:
    return remote.max_command * 3 // 4 - 1500 - len(os.fsencode(remote.path))
