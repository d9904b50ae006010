"""A folder as a value, to send to a worker, to store, and to compare."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace import tree as stored
from guardrail.workspace.unified import unified

MAX_BYTES, MAX_FILES = 200_000_000, 50_000
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


class Entry(NamedTuple):
    mode: int  # its type and permissions
    text: str = ""  # a file's bytes, escaped where they are not UTF-8, or a link's target

    @property
    def content(self) -> bytes:
        return self.text.encode(errors="surrogateescape")


Tree = dict[str, Entry]
Changes = Mapping[str, Entry | None]  # None deletes


def file(text: str) -> Entry:
    return Entry(stat.S_IFREG | 0o644, text)


def read(folder: Path) -> Tree:
    """Every file, folder and link, caches aside. Links are never followed."""
    tree: Tree = {}
    size = 0
    for found in walk(folder):
        status = found.stat(follow_symlinks=False)
        size += status.st_size
        if size > MAX_BYTES or len(tree) >= MAX_FILES:
            raise WorkspaceError(f"{folder} is past the limit of {MAX_BYTES:,} bytes or {MAX_FILES:,} files")
        path, mode = os.path.relpath(found.path, folder), status.st_mode & ~0o7000
        if stat.S_ISREG(mode):
            tree[path] = Entry(mode, Path(found).read_bytes().decode(errors="surrogateescape"))
        elif stat.S_ISLNK(mode) or stat.S_ISDIR(mode):
            tree[path] = Entry(mode, os.readlink(found) if stat.S_ISLNK(mode) else "")
    return dict(sorted(tree.items()))


def walk(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in _CACHES]
    for entry in entries:
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path)


def write(folder: Path, changes: Changes) -> None:
    """Apply changes to a folder. Nothing is written through a link."""
    root = folder.resolve()
    for name, entry in sorted(changes.items()):
        path = root / name
        if ".." in path.parts or not path.is_relative_to(root):
            raise WorkspaceError(f"{name!r} lies outside the workspace")
        if path.parent.resolve() != path.parent or not path.parent.is_dir():
            continue  # what held it is gone, or is no longer a folder
        if path.is_symlink() or path.is_file():
            path.unlink()
        elif path.exists() and not (entry and stat.S_ISDIR(entry.mode)):
            shutil.rmtree(path)
        if entry:
            _create(path, entry)


def changes(before: Tree, after: Tree) -> dict[str, Entry | None]:
    return {
        path: after.get(path) for path in sorted({*before, *after}) if before.get(path) != after.get(path)
    }


def patch(before: Tree, made: Changes) -> str:
    """A unified diff, for people and for comparing attempts."""
    contents: dict[str, bytes] = {}

    def side(entries: Changes) -> stored.Tree:
        tree: stored.Tree = {}
        for path in made:
            if (
                (entry := entries.get(path))
                and not stat.S_ISDIR(entry.mode)
                and ".git" not in path.split("/")
            ):
                contents[name := stored.digest(entry.content)] = entry.content
                tree[path] = stored.TreeEntry(
                    "link" if stat.S_ISLNK(entry.mode) else "file", entry.mode, name
                )
        return tree

    return unified(side(before), side(made), contents.__getitem__)


def _create(path: Path, entry: Entry) -> None:
    if stat.S_ISLNK(entry.mode):
        path.symlink_to(entry.text)
    elif stat.S_ISDIR(entry.mode):
        path.mkdir(exist_ok=True)
        path.chmod(stat.S_IMODE(entry.mode) | 0o700)
    else:
        path.write_bytes(entry.content)
        path.chmod(stat.S_IMODE(entry.mode))
