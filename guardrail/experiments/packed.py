"""A workspace's tree as JSON with the contents inline: the form that workers get and results store."""

import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace import LocalDisk
from guardrail.workspace.files import FolderState, plan, read_state
from guardrail.workspace.ignore import CACHES, IgnoreRules
from guardrail.workspace.snapshots import Tree, TreeEntry, digest, is_folder, parents
from guardrail.workspace.unified import unified

MAX_BYTES = 200_000_000
MAX_FILES = 50_000
_TYPES = {"file": stat.S_IFREG, "link": stat.S_IFLNK | 0o777, "folder": stat.S_IFDIR}


class PackedFile(NamedTuple):
    mode: int = stat.S_IFREG | 0o644  # its type and permissions
    text: str = ""  # a file's bytes, escaped where they are not UTF-8, or a link's target

    @property
    def content(self) -> bytes:
        return self.text.encode(errors="surrogateescape")


PackedFiles = Mapping[str, PackedFile]
PackedChanges = Mapping[str, PackedFile | None]  # None deletes


class _IgnoreCaches(IgnoreRules):
    def __call__(self, path: str, is_folder: bool) -> bool:
        return path.rpartition("/")[2] in CACHES


def read(folder: Path) -> PackedFiles:
    """Every file, folder and link in `folder`, except caches."""
    contents: dict[str, bytes] = {}
    tree = _read_state(folder, contents).tree
    return {
        path: PackedFile(
            _TYPES[entry.kind] | entry.mode & 0o777,
            contents.get(entry.digest, b"").decode(errors="surrogateescape"),
        )
        for path, entry in sorted(tree.items())
        if entry.kind in _TYPES
    }


def write(folder: Path, changes: PackedChanges) -> None:
    """Apply `changes` to `folder`. Nothing is written through a link."""
    if outside := [path for path in changes if path.startswith("/") or ".." in PurePosixPath(path).parts]:
        raise WorkspaceError(f"{outside[0]!r} lies outside the workspace")
    contents: dict[str, bytes] = {}
    state = _read_state(folder, {})
    new = _unpack(changes, contents)
    removed = {path for path in changes if not is_folder(new.get(path))}
    inside = [path for path in state.tree if removed.intersection(parents(path))]
    operations = plan(state, {**dict.fromkeys([*inside, *changes]), **new}).operations
    LocalDisk(folder).write(operations, contents.__getitem__)


def changes(before: PackedFiles, after: PackedFiles) -> PackedChanges:
    """What turns `before` into `after`."""
    return {
        path: after.get(path) for path in sorted({*before, *after}) if before.get(path) != after.get(path)
    }


def patch(before: PackedFiles, made: PackedChanges) -> str:
    """The changes `made` to `before` as a unified diff, without git's own files."""
    contents: dict[str, bytes] = {}
    shown = [path for path in made if ".git" not in path.split("/")]
    old, new = (_unpack({path: side.get(path) for path in shown}, contents) for side in (before, made))
    return unified(old, new, contents.__getitem__)


def from_json(files: Mapping[str, Any]) -> dict[str, PackedFile | None]:
    return {path: entry and PackedFile(*entry) for path, entry in files.items()}


def _read_state(folder: Path, contents: dict[str, bytes]) -> FolderState:
    disk = LocalDisk(folder)
    ignore = _IgnoreCaches(files={})
    stamps = disk.scan(ignore).stamps
    if len(stamps) > MAX_FILES or sum(stamp.size for stamp in stamps.values()) > MAX_BYTES:
        raise WorkspaceError(f"{folder} is past the limit of {MAX_BYTES:,} bytes or {MAX_FILES:,} files")
    return read_state(disk, ignore, MAX_BYTES, FolderState(), keep=contents.__setitem__)[0]


def _unpack(files: PackedChanges, contents: dict[str, bytes]) -> Tree:
    tree: Tree = {}
    for path, file in files.items():
        if file and stat.S_ISDIR(file.mode):
            tree[path] = TreeEntry("folder", stat.S_IMODE(file.mode) | 0o700)
        elif file:
            name = digest(file.content)
            contents[name] = file.content
            if stat.S_ISLNK(file.mode):
                tree[path] = TreeEntry("link", 0, name)
            else:
                tree[path] = TreeEntry("file", stat.S_IMODE(file.mode), name)
    return tree
