"""Finds saves and restores them."""

import os
from contextlib import closing, suppress

from guardrail.errors import InputError, WorkspaceError, unknown
from guardrail.workspace.claim import claim
from guardrail.workspace.disk import MAX_SAVED_FILE_SIZE
from guardrail.workspace.files import FolderState, Restored, WorkingTree
from guardrail.workspace.home import failing_as
from guardrail.workspace.ignore import OnlyPaths
from guardrail.workspace.remote import Where
from guardrail.workspace.saves import Save, read_save, save_files, write_save
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.sweep import sweep
from guardrail.workspace.tracker import open_disk
from guardrail.workspace.tree import Changes, is_folder


def list_saves() -> tuple[list[Save], list[WorkspaceError]]:
    """The saves, newest first, and an error for each that cannot be read. Recovers dead runs first."""
    with failing_as("list the saves"):
        saves, faults = [], sweep()
        for file in save_files().values():
            try:
                saves.append(read_save(file))
            except WorkspaceError as error:
                faults.append(error)
    return sorted(saves, key=lambda save: save.time, reverse=True), faults


def find_save(name: str) -> Save:
    if name not in (files := save_files()):
        raise InputError(
            unknown("save", name, files) if files else f"there is no save {name!r}, nor any other"
        )
    return read_save(files[name])


def undo(save: Save, where: Where | None = None) -> Restored:
    """Restore the paths of `save` in `where`, by default its own workspace. What they replace is saved."""
    if where is None and save.owner.machine:
        raise InputError(
            f"{save.name} is of {save.owner.path} in a container; give --to FOLDER or --through RUNNER"
        )
    where = save.owner.path if where is None else where
    with failing_as(f"bring back {save.name}"):
        if isinstance(where, str | os.PathLike):
            os.makedirs(os.path.expanduser(where), exist_ok=True)
        disk = open_disk(where)
        owner, lock = claim("undo", disk.path, disk.machine)
        try:
            with closing(SnapshotStore(owner.folder)) as store, save.contents() as contents:
                files = WorkingTree(disk, OnlyPaths(save.paths), MAX_SAVED_FILE_SIZE, store, FolderState())
                tree = files.capture().tree

                def keep(paths: Changes) -> str:
                    return write_save(owner, f"undo of {save.name}", paths, tree, store.content, aside=True)

                missing = {
                    path: entry for path, entry in save.folders.items() if not is_folder(tree.get(path))
                }
                restored = files.put({**missing, **save.paths}, contents, keep)
        finally:
            lock.remove()
    if (disk.path, disk.machine) == (save.owner.path, save.owner.machine):
        with suppress(OSError):
            save.mark_undone()
    return restored
