"""Reads the files of one folder, and changes them. A workspace, a copy and an undo all use this."""

import os
import re
import stat
import threading
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace.disk import (
    MAX_BYTES,
    MAX_FILE_SIZE,
    Disk,
    LocalDisk,
    Operation,
    Scan,
    Stamp,
    settled,
    too_large,
)
from guardrail.workspace.git import GitChange, Repository
from guardrail.workspace.home import failing_as, home
from guardrail.workspace.ignore import ALWAYS, CACHES, IgnoreRules
from guardrail.workspace.remote import Remote, RemoteDisk, Where
from guardrail.workspace.snapshots import (
    EMPTY,
    Changes,
    Contents,
    SnapshotStore,
    Tree,
    TreeEntry,
    apply,
    digest,
    fingerprint,
    id_after,
    is_folder,
    leaves,
    parents,
)


class FolderState(NamedTuple):
    """The files as last seen. Nothing in it is ever changed."""

    id: str = EMPTY
    tree: Tree = {}  # noqa: RUF012
    scan: Scan = Scan({}, {}, {}, 0)
    reread: frozenset[str] = frozenset()  # to be read next time, even if their stamps stay the same
    mapped: frozenset[str] = frozenset()  # to be read every time: they may be written through a memory map


def read_state(
    disk: Disk,
    ignore: IgnoreRules,
    limit: int,
    last: FolderState,
    keep: Callable[[str, bytes], None] | None = None,
    room: int = MAX_BYTES,
) -> tuple[FolderState, Changes]:
    """The files now, and how they differ from `last`.

    Args:
        disk: The folder to scan.
        ignore: What to leave out.
        limit: The size of the largest file to read, in bytes.
        last: An earlier state. Files whose stamps are the same as in it are not read.
        keep: Is given the digest and bytes of each content that is new to its path.
        room: How many bytes `keep` can hold.
    """
    scan = disk.scan(ignore)
    known = last.scan.stamps
    stale = {path: stamp for path, stamp in scan.stamps.items() if stamp != known.get(path)}
    stale |= {path: scan.stamps[path] for path in last.reread | last.mapped if path in scan.stamps}
    wanted = {
        path: stamp
        for path, stamp in stale.items()
        if stat.S_ISLNK(stamp.mode) or (stat.S_ISREG(stamp.mode) and stamp.size <= limit)
    }
    size = sum(stamp.size for stamp in wanted.values())
    if size > MAX_BYTES:
        raise too_large(disk.path, f"the limit of {MAX_BYTES / 1e9:g} GB")
    if size > room:
        raise too_large(disk.path, f"the {room / 1e6:,.1f} MB that are free for snapshots")

    entries = {}
    for path, data in disk.read(wanted, limit):
        mode = stale[path].mode
        name = digest(data)
        if stat.S_ISLNK(mode):
            entries[path] = TreeEntry("link", 0, name)
        else:
            entries[path] = TreeEntry("file", stat.S_IMODE(mode), name)
        if keep and entries[path] != last.tree.get(path):
            keep(name, data)
    entries |= {path: _without_content(stamp) for path, stamp in stale.items() if path not in entries}

    changes: Changes = {path: entry for path, entry in entries.items() if last.tree.get(path) != entry}
    # A copy leaves out by path what its original skipped; its trees must still list that.
    changes |= dict.fromkeys(last.tree.keys() - scan.stamps.keys() - ignore.paths)
    unread = {path for path in wanted if entries[path].kind == "skipped"}
    fresh = {path for path, stamp in stale.items() if not settled(stamp.changed, scan.time)}
    # Only the first write through a memory map changes a file's times. It keeps the size and the inode.
    mapped = {
        path
        for path in wanted.keys() & changes.keys() & known.keys()
        if (wanted[path].size, wanted[path].inode) == (known[path].size, known[path].inode)
    }
    tree = apply(dict(last.tree), changes) if changes else last.tree
    id = id_after(last.id, last.tree, changes)
    return FolderState(id, tree, scan, frozenset(unread | fresh), last.mapped | mapped), changes


def _without_content(stamp: Stamp) -> TreeEntry:
    if stat.S_ISDIR(stamp.mode):
        return TreeEntry("folder", stat.S_IMODE(stamp.mode))
    if stat.S_ISREG(stamp.mode):
        return TreeEntry("skipped", stamp.mode, f"{stamp.size} {stamp.modified_text or stamp.modified}")
    return TreeEntry("skipped", stamp.mode)


_OPEN = 0o700  # the owner can list, enter and change a folder


class WritePlan(NamedTuple):
    operations: list[Operation]
    before: Changes  # every path that the operations touch, as it is now
    changed: set[str]
    refused: set[str]  # to be left alone, or no copy exists of what is there or of what should be


def plan(view: FolderState, wanted: Changes, leave: Container[str] = ()) -> WritePlan:
    """The writes that make the `wanted` changes to the files in `view`, except at the paths in `leave`."""
    tree = view.tree
    stamps = view.scan.stamps
    wanted = {path: entry for path, entry in wanted.items() if tree.get(path) != entry}
    refused = {
        path
        for path, entry in wanted.items()
        if path in leave or any(each and each.kind == "skipped" for each in (entry, tree.get(path)))
    }
    changes = {
        path: entry
        for path, entry in sorted(wanted.items())
        if not refused or refused.isdisjoint((path, *parents(path)))
    }

    # A read-only folder is made writable meanwhile. Each folder gets its mode last, from the inside out.
    above = sorted({path.rpartition("/")[0] for path in changes})
    read_only = [path for path in above if is_folder(tree.get(path)) and tree[path].mode & _OPEN != _OPEN]
    opening = []
    for path in read_only:
        opening.append(Operation("chmod", path, tree[path]._replace(mode=tree[path].mode | _OPEN), None))
    closing = []
    for path in sorted({*read_only, *changes}, reverse=True):
        final = changes.get(path, tree.get(path))
        if final and is_folder(final):
            closing.append(Operation("chmod", path, final, None))

    removing = []
    putting = []
    for path, new in changes.items():
        old = tree.get(path)
        seen = stamps.get(path)
        if old and not (new and old.kind == new.kind != "link"):
            removing.append(Operation("remove", path, old, seen))
            old = None
            seen = None
        if new and not is_folder(old):
            putting.append(Operation("put", path, new, seen))

    before: Changes = {path: tree.get(path) for path in (*changes, *read_only)}
    return WritePlan([*opening, *reversed(removing), *putting, *closing], before, set(changes), refused)


class Restored(NamedTuple):
    """What a restore did."""

    changed: list[str]
    not_restored: list[str]  # what changed too, and stays as it is: paths, and Git's refs in words
    save: str | None = None  # the name that `guardrail undo` knows it by
    git: Sequence[str] = ()  # what was done in Git, in words
    kept: Sequence[str] = ()  # the files whose edits by someone else were kept
    unsure: Sequence[str] = ()  # those of the changed files that someone else may have written


class WorkingTree:
    """A folder, with the store that holds its snapshots."""

    def __init__(
        self,
        disk: Disk,
        ignore: IgnoreRules,
        limit: int,
        store: SnapshotStore,
        view: FolderState,
        is_copy: bool = False,
    ):
        self.disk = disk
        self.ignore = ignore
        self.limit = limit
        self.store = store
        self.view = view
        self.is_copy = is_copy
        self.closed = False
        self._lock = threading.RLock()

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        """Take the lock. An error inside is raised as "could not <what> <folder>"."""
        with self._lock, failing_as(f"{what} {self.disk.path}"):
            if self.closed:
                raise WorkspaceError(f"the workspace {self.disk.path} is closed")
            yield

    def repository(self, name: str = ".git") -> Repository:
        return Repository(self.disk.shell, name)

    def capture(self, reread: Iterable[str] = (), room: int = MAX_BYTES) -> FolderState:
        """Take a snapshot. The paths in `reread` are read from the disk whatever their stamps say."""
        with self.working("take a snapshot of"):
            last = self.view._replace(reread=self.view.reread.union(reread))
            with self.store.writing():
                keep = self.store.add_content
                view, changes = read_state(self.disk, self.ignore, self.limit, last, keep, room)
                if changes or not last.scan.time:
                    self.store.add_tree(view.id, last.id, changes, view.scan.time)
                if view.scan.ignored.keys() != last.scan.ignored.keys() and not self.is_copy:
                    self.store.add_left_out(view.scan.time, view.scan.ignored)
            self.view = view
            return view

    def changed_left_out(self, earlier: set[str], time: int) -> set[str]:
        """The left-out paths that came, went or changed since `time`, when they were `earlier`."""
        now = set(self.view.scan.ignored)
        came_or_went = {path for path in earlier ^ now if path.rpartition("/")[2] not in CACHES}
        stayed = sorted(path for path in earlier & now if path.rpartition("/")[2] not in ALWAYS)
        return (came_or_went | self.disk.touched_since(stayed, time)) - self.ignore.own

    def in_use(self, paths: Collection[str], by_others: bool) -> set[str]:
        """The paths that a program has open for writing. Replacing one would lose its later writes."""
        owners = {path: re.sub(r"-(journal|wal|shm)$", "", path) for path in paths}  # SQLite's side files
        stamps = self.view.scan.stamps
        files = {path: stamps[path] for path in (*owners, *owners.values()) if path in stamps}
        used = self.disk.in_use(files, by_others) if files else set()
        return {path for path, owner in owners.items() if path in used or owner in used}

    def put(
        self,
        wanted: Changes,
        contents: Contents,
        save: Callable[[Changes], str | None],
        leave: Container[str] = (),
        git: Mapping[str, GitChange] = {},
    ) -> Restored:
        """Change the files that were just captured, and then Git. If this raises, nothing has changed.

        Args:
            wanted: The changes to the files.
            contents: Gives their bytes.
            save: Is called first, to keep what is about to be replaced. It returns the name of the save.
            leave: Paths that must stay as they are.
            git: The change to each repository.
        """
        steps = plan(self.view, wanted, leave)
        name = save(steps.before) if steps.changed or git else None
        in_git = []
        try:
            skipped = self.disk.write(steps.operations, contents)
            for key, change in git.items():
                self.repository(key).write(change.before, change.after)
                in_git += change.describe(self.repository(key))
        except BaseException as error:
            try:
                self._reverse(steps.before, wanted, git)
            except (OSError, WorkspaceError):
                advice = ""
                if name:
                    advice = f"; `guardrail undo {name}` brings the files back"
                raise WorkspaceError(
                    f"a restore of {self.disk.path} stopped midway ({error}){advice}"
                ) from error
            raise
        stuck = (steps.refused | skipped) - {parent for path in self.ignore.own for parent in parents(path)}
        return Restored(leaves(steps.changed - skipped), leaves(stuck), name, in_git)

    def _reverse(self, before: Changes, wanted: Changes, git: Mapping[str, GitChange]) -> None:
        """Reverse our own writes, and nobody else's."""
        for name, change in git.items():
            repository = self.repository(name)
            if repository.read() == change.after:
                repository.write(change.after, change.before)
        now = self.capture().tree
        ours: Changes = {
            path: entry
            for path, entry in before.items()
            if path not in now or is_folder(now[path]) or now[path] == wanted.get(path)
        }
        self.disk.write(plan(self.view, ours).operations, self.store.content)


def open_disk(where: Where) -> Disk:
    if isinstance(where, Remote):
        return RemoteDisk(where)
    return LocalDisk(where)


def ignore_rules(disk: Disk, patterns: Iterable[str], own: Iterable[str | os.PathLike[str]]) -> IgnoreRules:
    """Read the rules for a folder. `patterns` are the policy's, and `own` are paths that the guard writes."""
    state_folders = [home() / name for name in ("", "runs", "saves", "active", "last-sweep")]
    folders = [Path(folder).resolve() for folder in (*own, *state_folders)]
    inside = [folder for folder in folders if not disk.machine and Path(disk.path) in folder.parents]
    if isinstance(patterns, str):
        patterns = [patterns]
    lines = [_normalized(line, disk.path) for line in patterns]
    rules = IgnoreRules(lines, own=[os.path.relpath(folder, disk.path) for folder in inside])
    scan = disk.scan(rules)  # it finds the .gitignore files
    rules.learning = False

    files = {path for name in scan.repositories for path in Repository(disk.shell, name).tracked_files()}
    files -= scan.stamps.keys()
    above = {parent for path in files for parent in parents(path)}
    ignored = {path for path in files | above if rules(path, path in above)}
    if not ignored:
        return rules
    tracked = {path for path in files | above if not ignored.isdisjoint((path, *parents(path)))}
    return IgnoreRules(**rules.state(), tracked=tracked)


def _normalized(pattern: str, root: str) -> str:
    """Turn a Windows, absolute or `./` path into a pattern, since it would otherwise match nothing."""
    pattern = re.sub(r"\\(?=\w|$)", "/", pattern.strip())
    return re.sub(rf"^(!?)(?:\.|{re.escape(root)})/", r"\1/", pattern)


class Tracker:
    """Tells whether files changed, with no snapshot or lock. The arguments are those of `open_workspace`."""

    def __init__(
        self,
        where: Where,
        ignore: Iterable[str] = (),
        max_file_size: int | None = None,
        resume: dict[str, Any] | None = None,
        own: Iterable[str | os.PathLike[str]] = (),
    ):
        self._disk = open_disk(where)
        self._limit = max_file_size or MAX_FILE_SIZE
        self._view = FolderState()
        if resume:
            self._ignore = IgnoreRules(**resume["ignore"], tracked=resume.get("tracked", ()))
        else:
            with failing_as(f"read {self._disk.path}"):
                self._ignore = ignore_rules(self._disk, ignore, own)
        self._start: str = resume["start"] if resume else self._look()

    def fingerprint(self) -> str:
        return fingerprint(self._start, self._look())

    def state(self) -> dict[str, Any]:
        """JSON for `resume=`."""
        return {"start": self._start, "ignore": self._ignore.state(), "tracked": sorted(self._ignore.tracked)}

    def _look(self) -> str:
        with failing_as(f"read {self._disk.path}"):
            self._view, _ = read_state(self._disk, self._ignore, self._limit, self._view)
        return self._view.id
