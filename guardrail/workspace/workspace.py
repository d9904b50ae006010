"""The workspace of a run: its snapshots, restores, checks and copies."""

import os
import shlex
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from guardrail.errors import WorkspaceError
from guardrail.util.log import logger
from guardrail.workspace.checks import CheckStage
from guardrail.workspace.claim import RESUMABLE, FolderLock, Owner, claim
from guardrail.workspace.commands import Commands, Ran
from guardrail.workspace.copies import WorkingCopy, make_copy
from guardrail.workspace.disk import MAX_FILE_SIZE, Scan, Stamp
from guardrail.workspace.files import FolderState, Restored, WorkingTree
from guardrail.workspace.home import FORMAT, failing_as, require_format
from guardrail.workspace.left_out import LeftBehind, left_behind, record_start
from guardrail.workspace.private import PrivateCopy
from guardrail.workspace.remote import Remote, Where
from guardrail.workspace.sandbox import Sandbox
from guardrail.workspace.saves import warn_saved, write_save
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.sweep import (
    Anchor,
    begin_anchor,
    mark_alive,
    note_fork_changes,
    read_anchor,
    resume_anchor,
    sweep,
    write_anchor,
)
from guardrail.workspace.tracker import ignore_rules, open_disk
from guardrail.workspace.tree import Changes, Tree, TreeEntry, difference, fingerprint, is_folder, leaves
from guardrail.workspace.unified import unified


class Workspace:
    """Made by `open_workspace`, or by `copy`. A copy has no lock, and makes no saves."""

    def __init__(
        self,
        where: Where,
        files: WorkingTree,
        owner: Owner,
        remove: Callable[[], None],
        lock: FolderLock | None,
    ):
        self.where, self._files, self._store = where, files, files.store
        self._owner, self._lock, self._remove = owner, lock, remove
        self._start: str = self._store.get_note("start")
        self._anchor = read_anchor(owner) if lock else None
        self._commands, self._checks = Commands(), CheckStage(files)
        self._agent_idle = False
        self._copies: dict[Workspace, WorkingCopy] = {}
        self._taken: set[tuple[str, int]] = set()  # the id and moment of each snapshot
        self._dropped = weakref.finalize(self, _remove_unless_needed, owner, remove) if lock else None
        if lock:
            self._checks.recover(self._save)

    @property
    def moment(self) -> int:
        """When the last snapshot was taken. Equal trees share an id; this tells their snapshots apart."""
        return self._files.view.scan.time

    @property
    def closed(self) -> bool:
        return self._files.closed

    def snapshot(self) -> str:
        """Capture the files, and return the snapshot's id."""
        self._mark_alive()
        view = self._files.capture()
        self._checks.expected = view.tree if self._agent_idle else None
        self._taken.add((view.id, view.scan.time))
        if self._anchor:
            with self._files.working("take a snapshot of"):
                note_fork_changes(self._store, difference(view.tree, self._store.tree(self._anchor.id)))
        return view.id

    def took(self, id: str, moment: int | None) -> bool:
        """Whether the snapshot `id` was taken here, at `moment` if that is given."""
        return any(taken == id and moment in (None, time) for taken, time in self._taken)

    def fingerprint(self, id: str | None = None) -> str:
        """A short hash of the change from the start to snapshot `id`, by default to the files now."""
        return fingerprint(self._start, id or self.snapshot())

    def restore(self, id: str, why: str, moment: int | None = None) -> Restored:
        """Bring back a snapshot, after saving what it replaces. If this raises, nothing has changed.

        Args:
            id: The snapshot, which may be one of a copy.
            why: The reason, as `guardrail undo --list` shows it.
            moment: When the snapshot was taken; by default, when its files were first seen.
        """
        self._mark_alive()
        self._checks.expected = None
        with self._files.working("restore"):
            time, stranded = moment or self._store.first_seen(id), set()
            if copy := self._copy_that_took(id, moment):
                time, stranded = self._store.first_seen(copy.base), self._save_left_out(copy)
            changes = self._files.changes_to(id)
            left = left_behind(self._files, changes, time) if self._lock else LeftBehind(set(), False, set())
            leave = left.only_copies | self._files.in_use(changes, by_others=True)
            done = self._files.put(changes, self._store.content, partial(self._save, why), leave)
            if copy and done.save:
                self._warn_of_replaced_writes(done.changed, done.save)
            not_restored = leaves({*done.not_restored, *left.paths, *stranded})
            return done._replace(not_restored=not_restored, head_moved=left.head_moved)

    def visiting(self, id: str) -> AbstractContextManager[None]:
        """Show snapshot `id` inside the block, for a check. What is written meanwhile stays."""
        self._mark_alive()
        return self._checks.showing(id, self._save)

    @contextmanager
    def agent_idle(self) -> Iterator[None]:
        """Inside the block, what is written after a snapshot is not the agent's work, and checks leave it."""
        self._agent_idle = True
        try:
            yield
        finally:
            self._agent_idle, self._checks.expected = False, None

    def verdict_key(self, id: str) -> str:
        """A key that is equal for snapshots that differ from `id` only in what was written during checks."""
        with self._files.working("compare snapshots of"):
            return self._checks.verdict_key(id)

    def anchor(self, why: str) -> str:
        """Begin a series of restores that `guardrail undo` takes back as one, even after a crash."""
        id = self.snapshot()
        if self._lock and not self._anchor:
            with self._files.working("mark the files of"):
                self._anchor = begin_anchor(self._owner, self._store, Anchor(id, why))
        return id

    def settle(self) -> str | None:
        """End the series of restores, and return the name of its save."""
        if not self._anchor:
            return None
        self._mark_alive()
        with self._files.working("save the files of"):
            tree, name = self._store.tree(self._anchor.id), None
            if paths := difference(self._files.capture().tree, tree):
                why = self._anchor.why
                name = write_save(self._owner, why, paths, tree, self._store.content, aside=False)
            write_anchor(self._owner, None)
            self._anchor = None
            return name

    def graft(self, id: str, base: str, protected: Callable[[str], bool]) -> str:
        """A snapshot like `id`, with the protected paths as they are in `base`."""
        return self._files.graft(id, base, protected)

    def tree(self, id: str) -> Tree:
        with self._files.working("read a snapshot of"):
            return self._store.tree(id)

    def content(self, entry: TreeEntry) -> bytes:
        with self._files.working("read a snapshot of"):
            return self._store.content(entry.digest)

    def diff(self, a: str, b: str) -> str:
        """The patch from snapshot `a` to snapshot `b`."""
        with self._files.working("compare snapshots of"):
            return unified(self._store.tree(a), self._store.tree(b), self._store.content)

    def run(self, command: str, timeout: float) -> Ran:
        """Run a shell command in the workspace, for at most `timeout` seconds."""
        tree = self._files.view.tree
        if self._files.is_copy and is_folder(tree.get("src")) and "src/__init__.py" not in tree:
            # An editable install would import the original's code.
            source = shlex.quote(f"{self._files.disk.path}/src")
            command = f"export PYTHONPATH={source}${{PYTHONPATH:+:$PYTHONPATH}}; {command}"
        return self._commands.run(self.where, command, timeout)

    def cancel(self) -> None:
        """Kill the commands that `run` has going, here and in the copies."""
        self._commands.cancel()
        for copy in list(self._copies):
            copy.cancel()

    def copy(self, id: str) -> "Workspace":
        """An isolated copy at a snapshot. Its own snapshots can be restored here."""
        with self._files.working("copy"):
            self.snapshot()  # to learn what is left out just now
            files = make_copy(self._files, id, self._owner.folder)
            path = files.disk.path
            where = replace(self.where, path=path) if isinstance(self.where, Remote) else path
            copy = Workspace(where, files, self._owner, files.remove, None)
            still_open = {other: its for other, its in self._copies.items() if not other.closed}
            self._copies = {**still_open, copy: files}
            return copy

    @contextmanager
    def private_copy(self, snapshot: str, sandbox: Sandbox | None = None) -> Iterator[PrivateCopy]:
        """A copy at a snapshot, in which to run commands. It is removed at the end of the block."""
        with self._files.working("copy"):
            files = make_copy(self._files, snapshot, self._owner.folder)
        try:
            yield PrivateCopy(files, sandbox, self._files.disk.path)
        finally:
            files.remove()

    def state(self) -> dict[str, Any]:
        """JSON for `open_workspace(resume=...)`."""
        if not self._files.closed:
            with self._files.working("keep the snapshots of"):
                (self._owner.folder / RESUMABLE).touch()
        return {"format": FORMAT, "name": self._owner.name}

    def suspend(self) -> None:
        """Release the lock, and keep the snapshots for a resume."""
        if self._lock and not self._files.closed:
            with self._files.working("suspend"):
                view = self._files.view
                unsure = view.reread | view.mapped
                stamps = {path: stamp for path, stamp in view.scan.stamps.items() if path not in unsure}
                self._store.set_note("view", [view.id, stamps])
                self.state()
                self._end(keep=True)

    def close(self) -> None:
        """Release the lock, and delete the snapshots and copies. Saves stay."""
        if not self._files.closed:
            self.cancel()
            with suppress(WorkspaceError):
                self.settle()
            self._end(keep=bool(self._anchor and self._lock))  # the next sweep makes the save that failed

    def _end(self, keep: bool) -> None:
        for copy in self._copies:
            copy.close()
        with self._files.working("close"):
            self._files.closed = True
            if self._dropped:
                self._dropped.detach()
                self._store.close()
            if not keep:
                self._remove()
            elif self._lock:
                self._lock.release()

    def _mark_alive(self) -> None:
        if self._anchor:
            mark_alive(self._owner)

    def _save(self, why: str, paths: Changes, aside: bool = False) -> str | None:
        if not self._lock:
            return None
        if self._anchor:
            note_fork_changes(self._store, paths)
        aside = aside or bool(self._anchor)
        return write_save(self._owner, why, paths, self._files.view.tree, self._store.content, aside)

    def _copy_that_took(self, id: str, moment: int | None) -> WorkingCopy | None:
        copies = (files for copy, files in self._copies.items() if not copy.closed and copy.took(id, moment))
        return None if self.took(id, moment) else next(copies, None)

    def _warn_of_replaced_writes(self, changed: list[str], save: str) -> None:
        """While branches run in copies, a person, or a command with an absolute path, may write here."""
        before = self._store.tree(self._anchor.id) if self._anchor else self._files.view.tree
        written = difference(before, self._files.view.tree)
        if replaced := [path for path in changed if written.get(path)]:
            warn_saved("written during a parallel fork, and replaced by the winner's files", replaced, save)

    def _save_left_out(self, copy: WorkingCopy) -> set[str]:
        """Save the changes in a copy that its snapshots do not hold, and return their paths."""
        paths, why = copy.left_out_changes(), "left-out files of the winning branch"
        try:
            files, tree = copy.capture_left_out(paths) if paths else ({}, {})
        except WorkspaceError as error:  # too many to save, which must not cost the winner its other files
            logger().warning("guardrail.files_not_saved", why=why, paths=sorted(paths)[:20], error=str(error))
            return paths
        if files:
            name = write_save(self._owner, why, files, tree, self._store.content, aside=True)
            warn_saved(why, leaves(files), name)
        return paths


def _remove_unless_needed(owner: Owner, remove: Callable[[], None]) -> None:
    """Clean up after a workspace that was never closed, unless a resume or an undo needs its snapshots."""
    if not (owner.folder / RESUMABLE).exists() and not read_anchor(owner):
        remove()


_live: WeakValueDictionary[str, Workspace] = WeakValueDictionary()  # by the name of the run's folder


def open_workspace(
    where: Where,
    run_id: str,
    *,
    ignore: Iterable[str] = (),
    max_file_size: int | None = None,
    resume: dict[str, Any] | None = None,
    own: Iterable[str | os.PathLike[str]] = (),
) -> Workspace:
    """Lock a folder and take its first snapshot.

    Args:
        where: The folder.
        run_id: Names the run in saves and errors.
        ignore: Patterns to leave out, in the syntax of .gitignore.
        max_file_size: The size of the largest file to capture, in bytes.
        resume: The `state()` of an earlier workspace, to go on with its snapshots and rules.
        own: Paths that the guard itself writes, such as journals. They are left out and not reported.
    """
    disk = open_disk(where)
    if resume:
        require_format(resume["format"], f"the state of run {run_id}")
    with failing_as(f"open the workspace {disk.path}"):
        name = resume["name"] if resume else None
        if name and (earlier := _live.get(name)):
            earlier.suspend()
        sweep(spare=name, quick=True)
        owner, lock = claim(run_id, disk.path, disk.machine, name)
        try:
            store = SnapshotStore(owner.folder)
            if resume:
                files = WorkingTree(disk, store.rules(), store.get_note("limit"), store, _last_view(store))
                resume_anchor(owner)
            else:
                rules = ignore_rules(disk, ignore, own)
                files = WorkingTree(disk, rules, max_file_size or MAX_FILE_SIZE, store, FolderState())
                store.set_note("start", files.capture(room=shutil.disk_usage(owner.folder).free).id)
                store.set_note("limit", files.limit)
                store.set_rules(rules)
                record_start(files)
            given = where if isinstance(where, Remote) else disk.path
            workspace = _live[owner.name] = Workspace(given, files, owner, lock.remove, lock)
            return workspace
        except BaseException:
            lock.release() if resume else lock.remove()
            raise


def _last_view(store: SnapshotStore) -> FolderState:
    """With the stamps of the last suspend, a resumed run reads only the files that changed."""
    id, stamps = store.get_note("view") or (store.get_note("start"), {})
    known = {path: Stamp(*stamp) for path, stamp in stamps.items()}
    return FolderState(id, store.tree(id), Scan(known, {}, {}, 0))
