"""Locks. A run is live, and owns its workspace, while it holds the lock on its folder of snapshots."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from guardrail.errors import SnapshotsGone, WorkspaceError
from guardrail.util.atomic import atomic_path
from guardrail.workspace.home import FORMAT, home, private, require_format

RESUMABLE = "resumable"  # a file in the folder of a run whose state was taken
_SHARES = "shares"  # and in that of one which does not lock its workspace


class Owner(NamedTuple):
    run_id: str
    path: str
    machine: str
    name: str  # of the run's folder

    @property
    def folder(self) -> Path:
        return home() / "runs" / self.name

    def overlaps(self, other: "Owner") -> bool:
        mine = PurePosixPath(self.path)
        theirs = PurePosixPath(other.path)
        if self.machine or other.machine:
            return self.machine == other.machine
        return mine.is_relative_to(theirs) or theirs.is_relative_to(mine)


class FolderLock:
    """A lock on a folder. It excludes other threads and processes, and ends with its process."""

    _fd: int | None = None

    def __init__(self, folder: Path, wait: bool = False):
        import fcntl  # Windows has none, and can still watch without a workspace

        self.folder = folder
        self._fd = os.open(folder, os.O_RDONLY)
        self._pid = os.getpid()
        self._unlock = partial(fcntl.flock, self._fd, fcntl.LOCK_UN)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        fd = self._fd
        self._fd = None
        if fd is not None:
            if self._pid == os.getpid():
                self._unlock()  # closing is not enough while a forked child has it open
            os.close(fd)

    def remove(self) -> None:
        """Remove the folder and release the lock."""
        if self._fd is not None and self._pid == os.getpid():
            remove_tree(self.folder)
        self.release()

    __del__ = release


@contextmanager
def registry() -> Iterator[Path]:
    """Lock the folder of all runs, in order to add a run or to test which are live."""
    lock = FolderLock(private("runs"), wait=True)
    try:
        yield lock.folder
    finally:
        lock.release()


def active_runs() -> list[Path]:
    """The folders of the runs that were live since the last sweep. Suspended ones may be far more."""
    return [home() / "runs" / name for name in os.listdir(private("active"))]


def mark_active(folder: Path, active: bool) -> None:
    mark = private("active") / folder.name
    if active:
        mark.touch()
    else:
        mark.unlink(missing_ok=True)


def try_lock(folder: Path) -> FolderLock | None:
    try:
        return FolderLock(folder)
    except (BlockingIOError, FileNotFoundError, NotADirectoryError):
        return None


def read_owner(folder: Path) -> Owner | None:
    """The run that a folder belongs to, or None if the run died while making it."""
    try:
        about = json.loads((folder / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    require_format(about["format"], folder)
    return Owner(*about["owner"])


def claim(
    run_id: str, path: str, machine: str, name: str | None = None, exclusive: bool = True
) -> tuple[Owner, FolderLock]:
    """Lock the workspace for a new run, or for the earlier one whose folder is `name`.

    Without `exclusive`, only the run's own folder is locked, and other runs can have the workspace too.
    """
    owner = Owner(run_id, path, machine, name or secrets.token_hex(8))
    with registry() as runs:
        for folder in active_runs() if exclusive else ():
            if (folder / _SHARES).exists():
                continue
            if idle := try_lock(folder):
                idle.release()
            elif (other := read_owner(folder)) and (other.overlaps(owner) or other.name == name):
                raise WorkspaceError(f"{other.path} is held by the live run {other.run_id}; close that first")
        if name is None:
            owner.folder.mkdir()
        elif owner.folder.parent != runs or not read_owner(owner.folder):
            raise SnapshotsGone(f"the snapshots of run {run_id} are gone: it was closed, crashed or expired")
        lock = FolderLock(owner.folder)
        if not exclusive:
            (owner.folder / _SHARES).touch()
        mark_active(owner.folder, True)
        write_json(owner.folder / "run.json", {"format": FORMAT, "owner": owner})
        return owner, lock


def write_json(file: Path, value: object) -> None:
    with atomic_path(file) as draft:
        draft.write_text(json.dumps(value))


def remove_tree(folder: Path) -> None:
    """Remove a folder of ours, with any read-only folders that a branch made in it."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
