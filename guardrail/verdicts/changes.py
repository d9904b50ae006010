"""Notice changes to what snapshots leave out: installed packages, built files and local settings."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from guardrail.verdicts.environments import path_packages
from guardrail.verdicts.projects import Member

# What running tests or tools leaves behind, and no test reads.
_LEFT_BEHIND = re.compile(
    r"\.git|__pycache__|\.\w+_cache|\.cache|\.coverage.*|coverage|htmlcov|\.nyc_output|\.hypothesis|\.vite.*"
    r"|target|\.guardrail.*|\.claude|.*\.(?:log|jsonl|tsbuildinfo)"
)


def installed(root: Path, members: Sequence[Member]) -> str:
    """A quick hash that differs once a package manager has installed, upgraded or removed something."""
    folders = {root / member.folder / "node_modules" for member in members if member.kind == "node"}
    for member in members:
        if member.environment:
            folders.update((root / member.environment).glob("lib/*/site-packages"))
        elif member.kind == "python":
            folders.update(path_packages(root))
    return _hash(entry for folder in sorted(folders) for entry in _entries(folder, "", (), depth=2))


def left_out(root: Path, members: Sequence[Member], captured: Collection[str]) -> str:
    """A hash of those packages, the variables, and all files under `root` but the `captured` ones."""
    variables = [f"{name}={value}" for name, value in sorted(os.environ.items())]
    return _hash(iter([installed(root, members), *variables, *_entries(root, "", captured, depth=40)]))


def _entries(folder: Path | str, prefix: str, captured: Collection[str], depth: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in sorted(listing, key=lambda entry: entry.name):
            path = prefix + entry.name
            if path in captured or _LEFT_BEHIND.fullmatch(entry.name):
                continue
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ino}"
            elif depth > 1:
                yield from _entries(entry.path, f"{path}/", captured, depth - 1)


def _hash(lines: Iterator[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:16]
