"""The guard's own files: the folders that they belong to, and how one is written atomically.

The hook needs this before it imports anything else, so it imports little.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

TYPE_CHECKING = False  # as in `guardrail/__init__.py`
if TYPE_CHECKING:
    from pathlib import Path


def project_of(folder: str | os.PathLike[str]) -> str:
    """The top of the Git repository that `folder` is in, or else the folder itself."""
    start = above = os.path.realpath(folder)
    while not os.path.exists(os.path.join(above, ".git")):
        if above == os.path.dirname(above):
            return start
        above = os.path.dirname(above)
    return above


def state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.realpath(os.path.expanduser(os.environ.get("GUARDRAIL_HOME") or f"{state}/guardrail"))


@contextmanager
def atomic_path(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """A hidden temporary path, or `draft`, that is renamed to `path` if the block raises nothing."""
    draft = draft or path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Neither a reader nor a crash finds half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as draft:
        draft.write_bytes(content)
