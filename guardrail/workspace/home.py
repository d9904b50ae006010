"""The state folder, and the format of what is kept in it."""

import hashlib
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import zstandard

from guardrail.errors import WorkspaceError, too_new
from guardrail.util.atomic import write_atomically
from guardrail.util.home import state_folder

FORMAT = 2  # 2 added the state of Git, and who changed what
PATCH_DAYS = 30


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


def keep_patch(patch: str) -> Path:
    """Write a patch where a person can apply it for the next `PATCH_DAYS` days, and delete older ones."""
    folder = private("patches")
    for old in folder.glob("*.patch"):
        with suppress(OSError):  # another run may be deleting it
            if old.stat().st_mtime < time.time() - PATCH_DAYS * 86_400:
                old.unlink()
    data = patch.encode(errors="surrogateescape")
    file = folder / f"{hashlib.sha256(data).hexdigest()[:12]}.patch"
    write_atomically(file, data)
    return file
