"""Snapshots. Each is a tree: a mapping from each path to what is there.

A run keeps them in one SQLite file, which holds each content once and each tree as a change to another.
"""

import hashlib
import json
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import zstandard

from guardrail.errors import WorkspaceError


class TreeEntry(NamedTuple):
    """What is at a path. `skipped` has no copy: it is too large, unreadable, or no ordinary file."""

    kind: Literal["file", "link", "folder", "skipped"]
    mode: int = 0
    digest: str = ""


Tree = dict[str, TreeEntry]  # by relative path, with forward slashes
Changes = dict[str, TreeEntry | None]  # None: nothing is there
Contents = Callable[[str], bytes]  # from a digest to a file's bytes, or a link's target

FOLDER = TreeEntry("folder", 0o755)  # for a folder that is needed, and whose mode is not known
EMPTY = "0" * 40
_MODULUS = 16 ** len(EMPTY)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def has_content(entry: TreeEntry) -> bool:
    return entry.kind in ("file", "link")


def is_folder(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def parents(path: str) -> Iterator[str]:
    """The folders above a path, nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def difference(old: Tree, new: Tree) -> Changes:
    changes: Changes = {path: entry for path, entry in new.items() if old.get(path) != entry}
    return changes | dict.fromkeys(old.keys() - new.keys())


def apply(tree: Tree, changes: Mapping[str, TreeEntry | None]) -> Tree:
    """Change `tree` in place."""
    for path, entry in changes.items():
        if entry:
            tree[path] = entry
        else:
            tree.pop(path, None)
    return tree


def entry_from_json(value: Any) -> TreeEntry | None:
    return TreeEntry(*value) if value else None


def changes_from_json(value: Mapping[str, Any]) -> Changes:
    return {path: entry_from_json(entry) for path, entry in value.items()}


def id_after(id: str, tree: Tree, changes: Changes) -> str:
    """A tree's id is the sum of its entries' hashes, so the next id costs only what changed."""
    gain = sum(_weight(path, entry) - _weight(path, tree.get(path)) for path, entry in changes.items())
    return f"{(int(id, 16) + gain) % _MODULUS:040x}"


def fingerprint(start: str, id: str) -> str:
    """A short hash of the change between two trees. For no change, it equals that of an empty patch."""
    change = (int(id, 16) - int(start, 16)) % _MODULUS
    return digest(str(change or "").encode())[:16]


def leaves(paths: Iterable[str]) -> list[str]:
    """The paths in order, without the folders above other listed paths."""
    named = set(paths)
    return sorted(named - {parent for path in named for parent in parents(path)})


def with_paths_from(tree: Tree, base: Tree, chosen: Callable[[str], bool]) -> Tree:
    """`tree` with the chosen paths as they are in `base`."""
    changes = {path: entry for path, entry in difference(tree, base).items() if chosen(path)}
    for path in [path for path, entry in changes.items() if entry]:
        changes |= {parent: base[parent] for parent in parents(path) if not is_folder(tree.get(parent))}
    result = apply(dict(tree), changes)
    mend_folders(result, tree)
    return result


def mend_folders(tree: Tree, original: Tree) -> set[str]:
    """Give each path the folders above it, or drop it if a file is in the way. Returns such files."""
    in_the_way = set()
    for path in [path for path in tree if "/" in path and not is_folder(tree.get(path.rpartition("/")[0]))]:
        for parent in parents(path):
            if parent not in tree:
                tree[parent] = original[parent] if is_folder(original.get(parent)) else FOLDER
            elif not is_folder(tree[parent]):
                in_the_way.add(parent)
    if in_the_way:
        for path in [path for path in tree if not in_the_way.isdisjoint(parents(path))]:
            del tree[path]
    return in_the_way


def _weight(path: str, entry: TreeEntry | None) -> int:
    if entry is None:
        return 0
    text = f"{path}\0{entry.kind}\0{entry.mode}\0{entry.digest}"
    return int(digest(text.encode(errors="surrogateescape")), 16)


# A killed process leaves the file whole. Only saves are flushed to survive a power cut.
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = TRUNCATE;
CREATE TABLE IF NOT EXISTS contents (digest TEXT PRIMARY KEY, data BLOB);
CREATE TABLE IF NOT EXISTS trees (id TEXT PRIMARY KEY, parent TEXT, time INTEGER, changes BLOB);
CREATE TABLE IF NOT EXISTS surroundings (time INTEGER PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS records (kind TEXT, time INTEGER, value BLOB, PRIMARY KEY (kind, time));
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value BLOB);
"""


class SnapshotStore:
    """Shared by a workspace and its copies, from any thread."""

    def __init__(self, folder: Path):
        self._db = sqlite3.connect(folder / "snapshots.db", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._lock = threading.RLock()
        self._packer = zstandard.ZstdCompressor(level=1)
        self._trees: dict[str, tuple[str, Changes]] = {}
        self._last_time: int = self._rows("SELECT coalesce(max(time), 0) FROM records")[0][0]
        self._left_out = set((self.get_note("ignore") or {}).get("paths", ()))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction."""
        with self._lock, self._db:
            yield

    def add_content(self, name: str, data: bytes) -> None:
        """Call it inside `writing`, as also `add_tree` and `add_left_out`."""
        self._db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", (name, self._packer.compress(data)))

    def content(self, name: str) -> bytes:
        rows = self._rows("SELECT data FROM contents WHERE digest = ?", name)
        if not rows or digest(data := zstandard.decompress(rows[0][0])) != name:
            raise WorkspaceError("the run's snapshots are damaged")
        return data

    def add_tree(self, id: str, parent: str, changes: Changes, time: int) -> None:
        if not self._rows("SELECT 1 FROM trees WHERE id = ?", id):
            self._rows("INSERT INTO trees VALUES (?, ?, ?, ?)", id, parent, time, self._pack(changes))
            self._trees[id] = parent, changes

    def add_derived(self, base: str, tree: Tree) -> str:
        """Store a tree that was made from the snapshot `base`, and return its id."""
        with self.writing():
            old = self.tree(base)
            changes = difference(old, tree)
            id = id_after(base, old, changes)
            self.add_tree(id, base, changes, self.first_seen(base))
            return id

    def tree(self, id: str) -> Tree:
        history = []
        while id != EMPTY:
            id, changes = self._step(id)
            history.append(changes)
        tree: Tree = {}
        for changes in reversed(history):
            apply(tree, changes)
        return tree

    def first_seen(self, id: str) -> int:
        return int(self._rows("SELECT coalesce(min(time), 0) FROM trees WHERE id = ?", id)[0][0])

    def ever_changed(self, start: str) -> set[str]:
        ids = self._rows("SELECT id FROM trees WHERE id != ?", start)
        return {path for (id,) in ids for path in self._step(id)[1]}

    def digests_until(self, time: int) -> set[str]:
        """The contents of all snapshots that were taken by that time."""
        ids = self._rows("SELECT id FROM trees WHERE time <= ?", time)
        return {entry.digest for (id,) in ids for entry in self._step(id)[1].values() if entry}

    def add_left_out(self, time: int, paths: Iterable[str]) -> None:
        self._rows("REPLACE INTO surroundings VALUES (?, ?)", time, self._pack([sorted(paths), {}]))

    def left_out_at(self, time: int) -> set[str]:
        return set(self._surroundings(time)[0])

    def unique_time(self, time: int) -> int:
        """`time`, or if need be a little more, so that each snapshot's time is later than the last one's."""
        with self._lock:
            self._last_time = max(time, self._last_time + 1)
            return self._last_time

    def add_record(self, kind: str, time: int, value: Any) -> None:
        with self.writing():
            self._rows("REPLACE INTO records VALUES (?, ?, ?)", kind, time, self._pack(value))

    def records(self, kind: str, after: int, until: int | None = None) -> list[Any]:
        """Oldest first."""
        query = "SELECT value FROM records WHERE kind = ? AND time > ? AND time <= ? ORDER BY time"
        return [_unpack(value) for (value,) in self._rows(query, kind, after, until or sys.maxsize)]

    def last_record(self, kind: str, time: int) -> Any:
        query = "SELECT value FROM records WHERE kind = ? AND time <= ? ORDER BY time DESC LIMIT 1"
        rows = self._rows(query, kind, time)
        return _unpack(rows[0][0]) if rows else None

    def heads_at(self, time: int) -> dict[str, str]:
        """Where HEAD was in each repository, which is all that format 1 knew of Git."""
        return dict(self._surroundings(time)[1])

    def _surroundings(self, time: int) -> Any:
        rows = self._rows("SELECT value FROM surroundings WHERE time <= ? ORDER BY time DESC LIMIT 1", time)
        return _unpack(rows[0][0]) if rows else [[], {}]

    def set_note(self, name: str, value: Any) -> None:
        with self.writing():
            self._rows("REPLACE INTO notes VALUES (?, ?)", name, self._pack(value))

    def get_note(self, name: str) -> Any:
        rows = self._rows("SELECT value FROM notes WHERE name = ?", name)
        return _unpack(rows[0][0]) if rows else None

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _step(self, id: str) -> tuple[str, Changes]:
        """A tree's parent, and the changes that made it from that."""
        if id not in self._trees:
            if not (rows := self._rows("SELECT parent, changes FROM trees WHERE id = ?", id)):
                raise WorkspaceError(f"this run has no snapshot {id}")
            changes = changes_from_json(_unpack(rows[0][1]))
            if self._left_out:  # the first release could capture files inside a left-out environment
                changes = {
                    path: changes[path] for path in changes if self._left_out.isdisjoint(parents(path))
                }
            self._trees[id] = rows[0][0], changes
        return self._trees[id]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def _pack(self, value: Any) -> bytes:
        return self._packer.compress(json.dumps(value).encode())


def _unpack(data: bytes) -> Any:
    return json.loads(zstandard.decompress(data))
