"""Saves hold what a restore replaced, and `undo` brings one back. Each is a self-contained ZIP file."""

import json
import os
import secrets
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from guardrail.errors import Held, InputError, WorkspaceError, unknown
from guardrail.util.files import atomic_path
from guardrail.util.log import logger
from guardrail.workspace.disk import MAX_SAVED_FILE_SIZE, Disk
from guardrail.workspace.files import FolderState, Restored, WorkingTree, open_disk
from guardrail.workspace.git import BRANCH, GitChange, GitState, Repository, changed_keys, with_keys_from
from guardrail.workspace.home import FORMAT, Owner, claim, failing_as, home, private, require_format
from guardrail.workspace.ignore import OnlyPaths
from guardrail.workspace.remote import Where
from guardrail.workspace.snapshots import (
    Changes,
    Contents,
    SnapshotStore,
    Tree,
    TreeEntry,
    changes_from_json,
    digest,
    has_content,
    is_folder,
    parents,
)


@dataclass(frozen=True)
class Save:
    file: Path
    owner: Owner
    why: str
    time: float
    aside: bool  # brought back only when asked for by name
    paths: Changes
    folders: Tree  # those above the paths, in case they are gone by then
    git: Mapping[str, tuple[GitState, GitState, str]]  # as it was, as it was left, and the digest of a pack

    @property
    def name(self) -> str:
        return self.file.stem

    @property
    def undone(self) -> bool:
        return self.file.with_suffix(".undone").exists()

    def mark_undone(self) -> None:
        self.file.with_suffix(".undone").touch()

    def agent_positions(self) -> list[str]:
        """Where the run itself has put HEAD since. An undo may move it from these, and from no other."""
        file = self.file.with_suffix(".heads")
        if not file.exists():
            return []
        return os.fsdecode(file.read_bytes()).splitlines()

    @contextmanager
    def contents(self) -> Iterator[Contents]:
        with _opened(self.file) as archive:

            def read(name: str) -> bytes:
                if digest(data := archive.read(name)) != name:
                    raise ValueError("a file does not match its checksum")
                return data

            yield read


def write_save(
    owner: Owner,
    why: str,
    paths: Changes,
    tree: Tree,
    contents: Contents,
    aside: bool,
    git: Mapping[str, GitChange] = {},
) -> str:
    """Save `paths`, which are part of `tree`, flush the save to disk, and return its name."""
    folder = private("saves")
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    about = {
        "format": FORMAT,
        "owner": owner,
        "why": why,
        "time": time.time(),
        "aside": aside,
        "paths": paths,
        "folders": {parent: tree[parent] for path in paths if paths[path] for parent in parents(path)},
        "git": {key: [change.before, change.after, digest(change.pack)] for key, change in git.items()},
    }
    with atomic_path(folder / f"{name}.zip", owner.folder / "save.part") as draft, open(draft, "wb") as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("save.json", json.dumps(about))
            written = {entry.digest for entry in paths.values() if entry and has_content(entry)}
            for each in written:
                archive.writestr(each, contents(each))
            for pack in {change.pack for change in git.values() if digest(change.pack) not in written}:
                archive.writestr(digest(pack), pack)
        file.flush()
        os.fsync(file.fileno())
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
    return name


def add_agent_position(save: str, repository: str, state: GitState) -> None:
    with open(private("saves") / f"{save}.heads", "ab") as file:
        file.write(os.fsencode(f"{repository} {state.position}\n"))


def warn_saved(why: str, paths: list[str], save: str) -> None:
    """Tell the user of files that are now only in a save."""
    logger().warning("guardrail.files_saved", why=why, paths=paths[:20], recover=f"guardrail undo {save}")


def save_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted((home() / "saves").glob("*.zip"))}


def read_save(file: Path) -> Save:
    with _opened(file) as archive:
        about = json.loads(archive.read("save.json"))
        require_format(about["format"], file)
        paths = changes_from_json(about["paths"])
        folders = {path: TreeEntry(*entry) for path, entry in about["folders"].items()}
        git = {
            name: (GitState(*before), GitState(*after), pack)
            for name, (before, after, pack) in about.get("git", {}).items()
        }
        for path in (*paths, *folders, *(name.removesuffix("/.git") for name in git if name != ".git")):
            if not {"", ".", "..", ".git"}.isdisjoint(path.split("/")):
                raise ValueError(f"it names {path!r}")
        owner = Owner(*about["owner"])
        return Save(file, owner, about["why"], about["time"], about["aside"], paths, folders, git)


def remove_save(name: str) -> None:
    for suffix in (".undone", ".heads", ".zip"):
        (home() / "saves" / f"{name}{suffix}").unlink(missing_ok=True)


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise WorkspaceError(f"{file}: this save is damaged ({error})") from error


def find_save(name: str) -> Save:
    if name not in (files := save_files()):
        if not files:
            raise InputError(f"there is no save {name!r}, nor any other")
        raise InputError(unknown("save", name, files))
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
