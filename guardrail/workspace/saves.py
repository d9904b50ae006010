"""Saves: what a restore replaced. Each is one ZIP file that needs nothing else."""

import json
import os
import secrets
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from guardrail.errors import WorkspaceError
from guardrail.util.atomic import atomic_path
from guardrail.util.log import logger
from guardrail.workspace.claim import Owner
from guardrail.workspace.git import GitChange, GitState
from guardrail.workspace.home import FORMAT, home, private, require_format
from guardrail.workspace.tree import (
    Changes,
    Contents,
    Tree,
    TreeEntry,
    changes_from_json,
    digest,
    has_content,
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
        return os.fsdecode(file.read_bytes()).splitlines() if file.exists() else []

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
