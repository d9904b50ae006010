"""Takes snapshots of one folder and restores them. A workspace, a copy and an undo all use this."""

import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace import disk as disks
from guardrail.workspace import tree as trees
from guardrail.workspace.disk import MAX_BYTES, Disk, Operation, Scan, Stamp
from guardrail.workspace.home import failing_as
from guardrail.workspace.ignore import ALWAYS, CACHES, IgnoreRules
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.tree import (
    EMPTY,
    Changes,
    Contents,
    Tree,
    TreeEntry,
    apply,
    difference,
    digest,
    id_after,
    is_folder,
    leaves,
    parents,
)


class FolderState(NamedTuple):
    """The files as last seen. Nothing in it is ever changed."""

    id: str = EMPTY
    tree: Tree = {}  # noqa: RUF012
    scan: Scan = Scan({}, frozenset(), {}, 0)
    reread: frozenset[str] = frozenset()  # their stamps may hide a change


def read_state(
    disk: Disk,
    ignore: IgnoreRules,
    limit: int,
    last: FolderState,
    keep: Callable[[str, bytes], None] | None = None,
    room: int = disks.MAX_BYTES,
) -> tuple[FolderState, Changes]:
    """The files now, and how they differ from `last`. `keep` is given each content that is new to a path."""
    scan = disk.scan(ignore)
    ignore.learning = False
    seen = set(map(id, last.scan.parts))
    unsure = (path for part in scan.parts or [scan.stamps] if id(part) not in seen for path in part)
    known, now = last.scan.stamps.get, scan.stamps.get
    stale = {path: stamp for path in unsure if (stamp := now(path)) and stamp != known(path)}
    stale |= {path: scan.stamps[path] for path in last.reread if path in scan.stamps}
    wanted = {path: stamp for path, stamp in stale.items() if _is_captured(stamp, limit)}
    if (size := sum(stamp[1] for stamp in wanted.values())) > disks.MAX_BYTES:
        raise disks.too_large(disk.path, f"the limit of {disks.MAX_BYTES / 1e9:g} GB")
    if size > room:
        raise disks.too_large(disk.path, f"the {room / 1e6:,.1f} MB that are free for snapshots")

    entries = {path: _without_content(stamp) for path, stamp in stale.items()}
    for path, data in disk.read(wanted, limit):
        mode, name = stale[path][0], digest(data)
        entries[path] = (
            TreeEntry("link", 0, name) if stat.S_ISLNK(mode) else TreeEntry("file", stat.S_IMODE(mode), name)
        )
        if keep and entries[path] != last.tree.get(path):
            keep(name, data)

    changes: Changes = {path: entry for path, entry in entries.items() if last.tree.get(path) != entry}
    if len(last.tree) + sum(path not in last.tree for path in changes) != len(scan.stamps):
        # A copy leaves out by path what its original skipped; its trees must still list that.
        changes |= dict.fromkeys(last.tree.keys() - scan.stamps.keys() - ignore.paths)
    reread = frozenset(
        path
        for path, stamp in stale.items()
        if not disks.settled(stamp[2], scan.time) or (path in wanted and entries[path].kind == "skipped")
    )
    tree = apply(dict(last.tree), changes) if changes else last.tree
    return FolderState(id_after(last.id, last.tree, changes), tree, scan, reread), changes


def _is_captured(stamp: Stamp, limit: int) -> bool:
    return stat.S_ISLNK(stamp[0]) or (stat.S_ISREG(stamp[0]) and stamp[1] <= limit)


def _without_content(stamp: Stamp) -> TreeEntry:
    if stat.S_ISDIR(stamp[0]):
        return TreeEntry("folder", stat.S_IMODE(stamp[0]))
    return TreeEntry("skipped", stamp[0], f"{stamp[1]} {stamp[3]}" if stat.S_ISREG(stamp[0]) else "")


_OPEN = 0o700


class WritePlan(NamedTuple):
    operations: list[Operation]
    before: Changes  # every path that the operations touch, as it is now
    changed: set[str]
    refused: set[str]  # no copy is held of what is there, or of what should be


def plan(view: FolderState, wanted: Changes) -> WritePlan:
    tree, stamps = view.tree, view.scan.stamps
    wanted = {path: entry for path, entry in wanted.items() if tree.get(path) != entry}
    refused = {
        path
        for path, entry in wanted.items()
        if any(each and each.kind == "skipped" for each in (entry, tree.get(path)))
    }
    changes = {
        path: entry
        for path, entry in sorted(wanted.items())
        if not refused or refused.isdisjoint((path, *parents(path)))
    }

    # A read-only folder is opened for the while. Each folder gets its mode last, from the inside out.
    above = {path.rpartition("/")[0] for path in changes}
    shut = sorted(path for path in above if is_folder(tree.get(path)) and tree[path].mode & _OPEN != _OPEN)
    opening = [
        Operation("chmod", path, tree[path]._replace(mode=tree[path].mode | _OPEN), None) for path in shut
    ]
    modes = {path: tree[path] for path in shut} | {
        path: new for path, new in changes.items() if is_folder(new)
    }
    closing = [
        Operation("chmod", path, entry, None)
        for path, entry in sorted(modes.items(), reverse=True)
        if entry and (path not in changes or changes[path] == entry)
    ]

    removing, putting = [], []
    for path, new in changes.items():
        old, seen = tree.get(path), stamps.get(path)
        if old and not (new and old.kind == new.kind != "link"):
            removing.append(Operation("remove", path, old, seen))
            old, seen = None, None
        if new and not is_folder(old):
            putting.append(Operation("put", path, new, seen))

    before: Changes = {path: tree.get(path) for path in (*changes, *shut)}
    return WritePlan([*opening, *reversed(removing), *putting, *closing], before, set(changes), refused)


class Restored(NamedTuple):
    changed: list[str]
    not_restored: list[str]
    head_moved: bool = False
    save: str | None = None  # the name that `guardrail undo` knows it by


class WorkingTree:
    def __init__(
        self,
        disk: Disk,
        ignore: IgnoreRules,
        limit: int,
        store: SnapshotStore,
        view: FolderState,
        is_copy: bool = False,
    ):
        self.disk, self.ignore, self.limit, self.store, self.view = disk, ignore, limit, store, view
        self.is_copy, self.closed = is_copy, False
        self._lock = threading.RLock()

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        with self._lock, failing_as(f"{what} {self.disk.path}"):
            if self.closed:
                raise WorkspaceError(f"the workspace {self.disk.path} is closed")
            yield

    def capture(self, room: int = MAX_BYTES) -> FolderState:
        with self.working("take a snapshot of"):
            last = self.view
            with self.store.writing():
                view, changes = read_state(
                    self.disk, self.ignore, self.limit, last, self.store.add_content, room
                )
                if changes or not last.scan.time:
                    self.store.add_tree(view.id, last.id, changes, view.scan.time)
                same = (view.scan.ignored, view.scan.heads) == (last.scan.ignored, last.scan.heads)
                if not same and not self.is_copy:
                    self.store.add_surroundings(view.scan)
            self.view = view
            return view

    def go_to(self, id: str, save: Callable[[Changes], str | None]) -> Restored:
        with self.working("restore"):
            if (view := self.capture()).id == id:
                return Restored([], [])
            return self.put(self.store.way(view.id, id), self.store.content, save)

    def put(self, wanted: Changes, contents: Contents, save: Callable[[Changes], str | None]) -> Restored:
        """Change the files that were just captured. `save` first holds what is about to be replaced."""
        steps = plan(self.view, wanted)
        name = save(steps.before) if steps.changed else None
        try:
            passed = self.disk.write(steps.operations, contents)
        except BaseException as error:
            try:
                self._take_back(steps.before, wanted)
            except (OSError, WorkspaceError):
                advice = f"; `guardrail undo {name}` brings the files back" if name else ""
                raise WorkspaceError(
                    f"a restore of {self.disk.path} stopped midway ({error}){advice}"
                ) from error
            raise
        stuck = (steps.refused | passed) - {parent for path in self.ignore.own for parent in parents(path)}
        return Restored(leaves(steps.changed - passed), leaves(stuck), save=name)

    def _take_back(self, before: Changes, wanted: Changes) -> None:
        """Reverse our own writes, and nobody else's."""
        now = self.capture().tree
        ours: Changes = {
            path: entry
            for path, entry in before.items()
            if path not in now or is_folder(now[path]) or now[path] == wanted.get(path)
        }
        self.disk.write(plan(self.view, ours).operations, self.store.content)

    def left_behind(self, time: int) -> tuple[set[str], bool]:
        """The left-out paths that have changed since `time`, and whether HEAD has moved."""
        then, now = self.store.surroundings(time), self.view.scan
        came_or_went = {path for path in then.ignored ^ now.ignored if _name(path) not in CACHES}
        stayed = {path for path in then.ignored & now.ignored if _name(path) not in ALWAYS}
        moved = any(now.heads.get(repository, head) != head for repository, head in then.heads.items())
        return (came_or_went | self.disk.touched_since(sorted(stayed), time)) - self.ignore.own, moved

    def graft(self, id: str, base: str, protected: Callable[[str], bool]) -> str:
        with self.working("combine snapshots of"), self.store.writing():
            tree = self.store.tree(id)
            changes = difference(tree, trees.grafted(tree, self.store.tree(base), protected))
            result = trees.id_after(id, tree, changes)
            self.store.add_tree(result, id, changes, self.store.first_seen(id))
            return result


def _name(path: str) -> str:
    return path.rpartition("/")[2]
