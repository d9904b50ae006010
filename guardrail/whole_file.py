"""Write a file all or nothing, so that neither a reader nor a crash finds half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def drafting(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """A path to write, which takes the place of `path` if the block ends well. Readers skip hidden names."""
    draft = draft or path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_bytes(content)
