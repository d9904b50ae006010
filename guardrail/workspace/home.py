"""The state folder, and the format of what is kept in it."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from guardrail.errors import WorkspaceError, too_new
from guardrail.util.home import state_folder

FORMAT = 2  # 2 added the state of Git, and who changed what


def home() -> Path:
    return Path(state_folder())


def private(name: str) -> Path:
    """A folder in the state folder that only its owner can enter: it holds copies of their files."""
    folder = home() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def require_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise WorkspaceError(f"{what}: {too_new(version, FORMAT)}")


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Raise file system and database errors as `WorkspaceError`."""
    try:
        yield
    except (OSError, sqlite3.Error, zstandard.ZstdError) as error:
        raise WorkspaceError(f"could not {what}: {error}") from error
