"""Safe writing of output files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from guardrail.errors import InputError
from guardrail.trajectory.readers import read_runs
from guardrail.util.atomic import atomic_path

Inputs = Iterable[str | Path | None]  # what a command reads, and so must not write over


def require_output(path: Path | None, inputs: Inputs) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs`."""
    if path is None:
        return
    target = path.resolve()
    used = [Path(other).resolve() for other in inputs if other]
    if target in used or (any(map(target.is_relative_to, used)) and _holds_runs(target)):
        raise InputError("this command already uses that file; name another for the output", path)
    if path.is_dir() or not target.parent.is_dir():
        raise InputError("is a folder" if path.is_dir() else "its folder does not exist", path)


@contextmanager
def replacing(path: Path | None, inputs: Inputs) -> Iterator[TextIO | None]:
    """Open a file that replaces `path` once complete. A bad path, or one of `inputs`, fails at once."""
    if path is None:
        yield None
        return
    require_output(path, inputs)
    is_device = path.exists() and not path.is_file()  # such as /dev/stdout, which is never replaced
    with (
        nullcontext(path) if is_device else atomic_path(path.resolve()) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def _holds_runs(path: Path) -> bool:
    try:
        return path.is_file() and next(read_runs([path]), None) is not None
    except InputError:
        return False
