"""Cleans up the state folder: recovers what dead runs left, and removes what has expired."""

import json
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace.claim import (
    RESUMABLE,
    Owner,
    read_owner,
    registry,
    remove_tree,
    try_lock,
    write_json,
)
from guardrail.workspace.files import FolderState, read_state
from guardrail.workspace.home import failing_as, home
from guardrail.workspace.ignore import IgnoreRules
from guardrail.workspace.local import LocalDisk, walk
from guardrail.workspace.saves import read_save, remove_save, save_files, write_save
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.tree import difference


class Anchor(NamedTuple):
    """The snapshot that `guardrail undo` returns to after a fork."""

    id: str
    why: str
    save: str | None = None  # made while the run was not live


def read_anchor(owner: Owner) -> Anchor | None:
    try:
        return Anchor(*json.loads((owner.folder / "anchor.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def write_anchor(owner: Owner, anchor: Anchor | None) -> None:
    if anchor:
        write_json(owner.folder / "anchor.json", anchor)
    else:
        (owner.folder / "anchor.json").unlink(missing_ok=True)


def resume_anchor(owner: Owner) -> None:
    """A resumed run goes on with its fork, and will make the save itself."""
    if (anchor := read_anchor(owner)) and anchor.save:
        write_anchor(owner, anchor._replace(save=None))
        remove_save(anchor.save)


def save_anchor(owner: Owner) -> None:
    """Write the save for a run that died or was suspended during a fork."""
    if not (anchor := read_anchor(owner)) or anchor.save:
        return
    try:
        with closing(SnapshotStore(owner.folder)) as store:
            tree = store.tree(anchor.id)
            # Where the files are out of reach, only the changes that a snapshot saw are known.
            paths = {path: tree.get(path) for path in store.ever_changed(store.get_note("start"))}
            if not owner.machine:
                with suppress(WorkspaceError):
                    disk, ignore = LocalDisk(owner.path), IgnoreRules(**store.get_note("ignore"))
                    paths = difference(
                        read_state(disk, ignore, store.get_note("limit"), FolderState())[0].tree, tree
                    )
            name = write_save(owner, anchor.why, paths, tree, store.content, aside=False)
        write_anchor(owner, anchor._replace(save=name))
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError):  # worth trying again, unlike a damaged file
            raise


DAY = 24 * 3600
SAVES_LAST = 30 * DAY
RESUMABLE_FOR = 7 * DAY


def sweep(spare: str | None = None) -> list[WorkspaceError]:
    """Remove expired saves and the snapshots of dead runs. Returns why any had to stay."""
    faults = []
    with registry() as runs:
        for name, file in save_files().items():
            if _age(file) > SAVES_LAST:
                remove_save(name)
        for folder in runs.iterdir():
            try:
                if folder.name != spare:
                    _clean_up_run(folder, keep=_age(folder / RESUMABLE) < RESUMABLE_FOR)
            except WorkspaceError as error:
                faults.append(error)
    return faults


def prune(
    older_than: float | None, max_bytes: int | None, run_id: str | None, dry_run: bool = False
) -> list[tuple[str, int]]:
    """Remove saves and resumable runs: those past an age or of one run, then the oldest until all fit."""
    removed = []
    with failing_as(f"prune {home()}"):
        if not dry_run:
            sweep()
        with registry() as runs:
            marks = [
                *save_files().values(),
                *(mark for mark in runs.glob(f"*/{RESUMABLE}") if try_lock(mark.parent)),
            ]
            sizes = {mark: _size(mark) for mark in sorted(marks, key=_age, reverse=True)}
            chosen = [
                mark
                for mark in sizes
                if (older_than is not None and _age(mark) > older_than)
                or (run_id and _run_id(mark) == run_id)
            ]
            rest = [mark for mark in sizes if mark not in chosen]
            excess = sum(sizes[mark] for mark in rest) - max_bytes if max_bytes is not None else 0
            for mark in rest:
                if excess > 0:
                    chosen.append(mark)
                    excess -= sizes[mark]
            for mark in chosen:
                is_save = mark.name != RESUMABLE
                removed.append((mark.stem if is_save else f"snapshots of {_run_id(mark)}", sizes[mark]))
                if not dry_run:
                    remove_save(mark.stem) if is_save else _clean_up_run(mark.parent)
    return removed


def _clean_up_run(folder: Path, keep: bool = False) -> None:
    """Clear up after a run unless it is live, first saving the files from before a fork that it was in."""
    if lock := try_lock(folder):
        try:
            with failing_as(f"recover the files of a dead run from {folder}"):
                if owner := read_owner(folder):
                    save_anchor(owner)
                for copy in folder.glob("copy-*"):
                    remove_tree(copy)
                if not keep:
                    lock.remove()
        finally:
            lock.release()


def _age(path: Path) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return float("inf")


def _size(mark: Path) -> int:
    return sum(each.st_size for each in walk(str(mark.parent if mark.name == RESUMABLE else mark)))


def _run_id(mark: Path) -> str | None:
    with suppress(WorkspaceError):
        owner = read_owner(mark.parent) if mark.name == RESUMABLE else read_save(mark).owner
        return owner.run_id if owner else None
    return None
