"""Cleans up the state folder: saves what a dead run's fork replaced, and removes what has expired."""

import hashlib
import json
import os
import re
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import Held, WorkspaceError
from guardrail.util.files import write_atomically
from guardrail.workspace.disk import Disk, LocalDisk, walk
from guardrail.workspace.files import FolderState, read_state
from guardrail.workspace.git import GitChange, GitState, Repository
from guardrail.workspace.home import (
    RESUMABLE,
    Owner,
    active_runs,
    failing_as,
    home,
    mark_active,
    read_owner,
    registry,
    remove_copy,
    try_lock,
)
from guardrail.workspace.ignore import IgnoreRules
from guardrail.workspace.restore import ChangeLog
from guardrail.workspace.saves import Save, read_save, remove_save, save_files, warn_saved, write_save
from guardrail.workspace.snapshots import Changes, SnapshotStore, Tree, difference

HOUR = 3600
DAY = 24 * HOUR
SAVES_LAST = 30 * DAY
RESUMABLE_FOR = 7 * DAY
_FORK_FILE = "anchor.json"  # in the folder of a run that is in a fork
_FEW = 20  # up to this many runs and saves, every sweep looks at them all


class ForkStart(NamedTuple):
    """The snapshot that `guardrail undo` returns to after a fork."""

    id: str
    why: str
    save: str | None = None  # made while the run was not live
    taken_at: int = 0


def read_fork_start(owner: Owner) -> ForkStart | None:
    try:
        return ForkStart(*json.loads((owner.folder / _FORK_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def write_fork_start(owner: Owner, start: ForkStart | None) -> None:
    if start:
        write_atomically(owner.folder / _FORK_FILE, json.dumps(start).encode())
    else:
        (owner.folder / _FORK_FILE).unlink(missing_ok=True)


def note_fork_changes(store: SnapshotStore, paths: Iterable[str]) -> None:
    """Record that the fork, by a restore or in a branch, changed these paths."""
    known = set(store.get_note("fork changes") or ())
    if not known.issuperset(paths):
        store.set_note("fork changes", sorted(known.union(paths)))


def mark_alive(owner: Owner) -> None:
    """If the run dies, what changed until now was the fork's doing."""
    with suppress(OSError):
        os.utime(owner.folder / _FORK_FILE)


def resume_fork(owner: Owner) -> None:
    """A resumed run goes on with its fork, and will make the save itself."""
    if (start := read_fork_start(owner)) and start.save:
        write_fork_start(owner, start._replace(save=None))
        remove_save(start.save)


def before_fork(
    store: SnapshotStore, start: ForkStart, disk: Disk | None
) -> tuple[Tree, dict[str, GitChange]]:
    """The files and Git's state that an undo of the fork should give. What others did stays."""
    log = ChangeLog(store)
    tree = log.with_others_edits(store.tree(start.id), start.taken_at).tree
    last = log.git_at(sys.maxsize)
    try:
        first = log.git_with_others_changes(start.taken_at)
    except Held:  # an undo then finds that HEAD has moved, and puts the commits on a new branch
        first = log.git_at(start.taken_at)
        last = {name: GitState("", {}, {}) for name in last}
    git = {}
    for name in first.keys() & last.keys():
        if first[name] != last[name]:
            git[name] = GitChange(first[name], last[name])
            if disk:
                with suppress(WorkspaceError):
                    git[name] = git[name].packed(Repository(disk.shell, name))
    return tree, git


def save_dead_fork(owner: Owner) -> None:
    """Write the save for a run that died or was suspended during a fork. It leaves later work alone."""
    start = read_fork_start(owner)
    if not start or start.save:
        return
    try:
        with closing(SnapshotStore(owner.folder)) as store:
            disk = None
            if not owner.machine and os.path.isdir(owner.path):
                disk = LocalDisk(owner.path)
            tree, git = before_fork(store, start, disk)
            by_fork, later = _changes_since(owner, store, tree)
            if later:  # a person may have changed these, or the step that was under way
                why = f"{start.why}: earlier versions of files changed after the run ended"
                write_save(owner, why, later, tree, store.content, aside=True)
            name = write_save(owner, start.why, by_fork, tree, store.content, aside=False, git=git)
        write_fork_start(owner, start._replace(save=name))
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError):  # worth trying again, unlike a damaged file
            raise


def _changes_since(owner: Owner, store: SnapshotStore, tree: Tree) -> tuple[Changes, Changes]:
    """From `tree`: the paths that the fork changed, and the other files that have changed since."""
    noted = store.get_note("fork changes")  # the first release kept no such note
    if noted is None:
        noted = store.ever_changed(store.get_note("start"))
    paths = set(noted)
    if not owner.machine:
        with suppress(WorkspaceError):
            now, _ = read_state(
                LocalDisk(owner.path), IgnoreRules.load(store), store.get_note("limit"), FolderState()
            )
            last_alive = os.stat(owner.folder / _FORK_FILE).st_mtime_ns
            paths |= {path for path, stamp in now.scan.stamps.items() if stamp.changed <= last_alive}
            changes = difference(now.tree, tree)
            later: Changes = {path: entry for path, entry in changes.items() if entry and path not in paths}
            return {path: entry for path, entry in changes.items() if path in paths}, later
    return {path: tree.get(path) for path in paths}, {}


def sweep(spare: str | None = None, quick: bool = False) -> list[WorkspaceError]:
    """Clean up after dead runs and remove what has expired. Returns an error for each run that had to stay.

    Args:
        spare: The name of a run's folder to leave alone.
        quick: Where much is kept, look for what has expired only once an hour.
    """
    faults = []
    with registry() as runs:
        folders = active_runs()
        last_sweep = home() / "last-sweep"
        if not quick or _age(last_sweep) > HOUR:
            saves = save_files()
            for name, file in saves.items():
                if _age(file) > SAVES_LAST:
                    remove_save(name)
            _unlink([file for file in home().glob("agents/*.jsonl") if _age(file) > RESUMABLE_FOR])
            _unlink([file for file in home().glob("patches/*.patch") if _age(file) > SAVES_LAST])
            folders = list({*folders, *runs.iterdir()})
            if len(saves) + len(folders) > _FEW:
                last_sweep.touch()
        for folder in folders:
            try:
                if folder.name != spare:
                    _clean_up_run(folder, keep=_age(folder / RESUMABLE) < RESUMABLE_FOR)
            except WorkspaceError as error:
                faults.append(error)
    return faults


def list_saves() -> tuple[list[Save], list[WorkspaceError]]:
    """The saves, newest first, and an error for each that cannot be read. Recovers dead runs first."""
    with failing_as("list the saves"):
        faults = sweep()
        saves = []
        for file in save_files().values():
            try:
                saves.append(read_save(file))
            except WorkspaceError as error:
                faults.append(error)
    return sorted(saves, key=lambda save: save.time, reverse=True), faults


class _Prunable(NamedTuple):
    """A save, a suspended run or a hook's session."""

    name: str
    age: float
    size: int
    is_of_run: bool  # of the one that is to be pruned
    remove: Callable[[], None]


def prune(
    older_than: float | None, max_bytes: int | None, run_id: str | None, dry_run: bool = False
) -> list[tuple[str, int]]:
    """Remove saves, suspended runs and the hook's sessions. Returns the name and size of each.

    Args:
        older_than: Remove what is older than this many seconds.
        max_bytes: Then remove the oldest until the rest fit in this size.
        run_id: Remove what this run left.
        dry_run: Only list them.
    """
    with failing_as(f"prune {home()}"):
        if not dry_run:
            sweep()
        with registry() as runs:
            items = sorted(_prunable(runs, run_id), key=lambda item: item.age, reverse=True)
            chosen = []
            rest = []
            for item in items:
                too_old = item.age > SAVES_LAST or (older_than is not None and item.age > older_than)
                if too_old or item.is_of_run:
                    chosen.append(item)
                else:
                    rest.append(item)
            excess = 0 if max_bytes is None else sum(item.size for item in rest) - max_bytes
            for item in rest:
                if excess > 0:
                    chosen.append(item)
                    excess -= item.size
            if not dry_run:
                for item in chosen:
                    item.remove()
    return [(item.name, item.size) for item in chosen]


def _prunable(runs: Path, run_id: str | None) -> Iterator[_Prunable]:
    """All that is kept and not locked."""
    for name, file in save_files().items():
        is_of_run = False
        with suppress(WorkspaceError):
            is_of_run = bool(run_id) and read_save(file).owner.run_id == run_id
        yield _Prunable(name, _age(file), _size(file), is_of_run, partial(remove_save, name))

    for mark in runs.glob(f"*/{RESUMABLE}"):
        if try_lock(mark.parent):
            owner = None
            with suppress(WorkspaceError):
                owner = read_owner(mark.parent)
            name = f"snapshots of {owner and owner.run_id}"
            is_of_run = bool(owner and owner.run_id == run_id)
            yield _Prunable(
                name, _age(mark), _size(mark.parent), is_of_run, partial(_clean_up_run, mark.parent)
            )

    # A session's files are named by a hash of its id. Its first run has that id, and later ones add -2, -3...
    ids = [run_id, re.sub(r"-\d+$", "", run_id)] if run_id else []
    hashes = [hashlib.sha256(id.encode(errors="replace")).hexdigest() for id in ids]
    hooks = home() / "hooks"
    for name in sorted({file.stem for file in hooks.glob("[!.]*")}):
        files = [file for file in (hooks / f"{name}.json", hooks / f"{name}.lock") if file.exists()]
        if files and try_lock(files[-1]):
            is_of_run = any(each.startswith(name) for each in hashes)
            age = min(map(_age, files))
            yield _Prunable(
                f"hook session {name}", age, sum(map(_size, files)), is_of_run, partial(_unlink, files)
            )


def _unlink(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _clean_up_run(folder: Path, keep: bool = False) -> None:
    """Unless the run is live, write the save of its fork, and remove its copies and perhaps its snapshots."""
    lock = try_lock(folder)
    if not lock:
        mark_active(folder, folder.is_dir())
        return
    try:
        with failing_as(f"recover the files of a dead run from {folder}"):
            if owner := read_owner(folder):
                save_dead_fork(owner)
                _warn_of_interrupted_check(owner)
            for copy in folder.glob("copy-*"):
                remove_copy(copy)
            if not keep:
                lock.remove()
            mark_active(folder, False)
    finally:
        lock.release()


def _warn_of_interrupted_check(owner: Owner) -> None:
    """Release 0.1 swapped files in place for a check, so a run that was killed then left old ones there."""
    with suppress(sqlite3.DatabaseError), closing(SnapshotStore(owner.folder)) as store:
        original, _, save = store.get_note("swap") or ({}, {}, None)
        if save and save in save_files():
            why = f"run {owner.run_id} was killed in a check that had replaced these files in {owner.path}"
            warn_saved(why, sorted(original), save)


def _age(path: Path) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return float("inf")


def _size(path: Path) -> int:
    return sum(each.st_size for each in walk(str(path)))
