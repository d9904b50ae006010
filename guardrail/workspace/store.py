"""A run's snapshots: one SQLite file, which holds each content once and each tree as a change to another."""

import json
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zstandard

from guardrail.errors import WorkspaceError
from guardrail.workspace.disk import Scan
from guardrail.workspace.ignore import IgnoreRules
from guardrail.workspace.tree import (
    EMPTY,
    Changes,
    Tree,
    apply,
    changes_from_json,
    difference,
    digest,
    id_after,
    parents,
)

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

    def add_left_out(self, scan: Scan) -> None:
        self._rows(
            "REPLACE INTO surroundings VALUES (?, ?)", scan.time, self._pack([sorted(scan.ignored), {}])
        )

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

    def set_rules(self, rules: IgnoreRules) -> None:
        self.set_note("ignore", rules.state())
        self.set_note("tracked", sorted(rules.tracked))

    def rules(self) -> IgnoreRules:
        return IgnoreRules(**self.get_note("ignore"), tracked=self.get_note("tracked") or ())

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
