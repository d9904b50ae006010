"""Finds saves and restores them."""

import os
from collections.abc import Collection
from contextlib import closing, suppress

from guardrail.errors import Held, InputError, WorkspaceError, unknown
from guardrail.workspace.claim import claim
from guardrail.workspace.disk import MAX_SAVED_FILE_SIZE, Disk
from guardrail.workspace.files import FolderState, Restored, WorkingTree, open_disk
from guardrail.workspace.git import BRANCH, GitChange, Repository, changed_keys, with_keys_from
from guardrail.workspace.home import failing_as
from guardrail.workspace.ignore import OnlyPaths
from guardrail.workspace.remote import Where
from guardrail.workspace.saves import Save, read_save, save_files, write_save
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.sweep import sweep
from guardrail.workspace.tree import Changes, Contents, is_folder, parents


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


def find_save(name: str) -> Save:
    if name not in (files := save_files()):
        raise InputError(
            unknown("save", name, files) if files else f"there is no save {name!r}, nor any other"
        )
    return read_save(files[name])


def paths_under(save: Save, chosen: Collection[str]) -> Changes:
    """Those of the save's paths that are chosen, or are in a chosen folder."""
    return {
        path: entry
        for path, entry in save.paths.items()
        if any(each in chosen for each in (path, *parents(path), "."))
    }


def undo(save: Save, where: Where | None = None, only: Collection[str] = ()) -> Restored:
    """Bring back a save. What it replaces is saved in turn.

    Args:
        save: The save.
        where: Where to write, by default in the save's own workspace. Git is restored only there.
        only: Bring back only these files and folders, and leave Git alone.
    """
    if where is None and save.owner.machine:
        raise InputError(
            f"{save.name} is of {save.owner.path} in a container; give --to FOLDER or --through RUNNER"
        )
    if where is None:
        where = save.owner.path
    paths = paths_under(save, only) if only else save.paths
    with failing_as(f"bring back {save.name}"):
        if isinstance(where, str | os.PathLike):
            os.makedirs(os.path.expanduser(where), exist_ok=True)
        disk = open_disk(where)
        whole = not only and (disk.path, disk.machine) == (save.owner.path, save.owner.machine)
        owner, lock = claim("undo", disk.path, disk.machine)
        try:
            with closing(SnapshotStore(owner.folder)) as store, save.contents() as contents:
                git, stay = _git_changes(save, disk, contents) if whole else ({}, [])
                files = WorkingTree(disk, OnlyPaths(paths), MAX_SAVED_FILE_SIZE, store, FolderState())
                tree = files.capture().tree

                def keep(replaced: Changes) -> str:
                    why = f"undo of {save.name}"
                    return write_save(owner, why, replaced, tree, store.content, aside=True, git=git)

                above = {parent for path in paths if paths[path] for parent in parents(path)}
                missing = {path: save.folders[path] for path in above if not is_folder(tree.get(path))}
                restored = files.put({**missing, **paths}, contents, keep, git=git)
        finally:
            lock.remove()
    if whole:
        with suppress(OSError):
            save.mark_undone()
    return restored._replace(not_restored=[*restored.not_restored, *stay])


def _git_changes(save: Save, disk: Disk, contents: Contents) -> tuple[dict[str, GitChange], list[str]]:
    """The changes that bring back the save's commits, branches and index, and in words what has to stay."""
    changes = {}
    stay = []
    for name, (saved, left, pack) in save.git.items():
        repository = Repository(disk.shell, name)
        now = repository.read()
        if now is None:
            stay.append(f"{name}, which Git cannot read")
            continue
        repository.unpack(contents(pack))
        refs = [ref for ref in changed_keys(saved.refs, left.refs) if ref.startswith(BRANCH)]
        positions = {f"{name} {saved.position}", f"{name} {left.position}", *save.agent_positions()}
        # Commits that someone made since must not leave their branch.
        untouched = f"{name} {now.position}" in positions and all(
            now.refs.get(ref) in (saved.refs.get(ref), left.refs.get(ref))
            or f"{name} {ref} {now.refs.get(ref)}" in positions
            for ref in (*refs, saved.head)
        )
        target = saved._replace(
            refs=with_keys_from(now.refs, saved.refs, [*refs, saved.head]),
            staged=with_keys_from(now.staged, saved.staged, changed_keys(saved.staged, left.staged)),
        )
        try:
            if not untouched:
                raise Held("it has moved since the save")
            if target != now:
                repository.require_safe(now, target)
        except Held as held:
            stay.append(f"Git's HEAD and index ({held})")
            added = {ref: saved.refs[ref] for ref in refs if ref in saved.refs and ref not in now.refs}
            if saved.commit and saved.commit not in (left.commit, *added.values(), *now.refs.values()):
                added[f"{BRANCH}guardrail/{save.name}"] = saved.commit
            target = now._replace(refs={**added, **now.refs})
        if target != now:
            changes[name] = GitChange(now, target).packed(repository)
    return changes, stay
