"""The state folder: the format of what is kept in it, and which run owns, or works in, which folder.

A run is live, and owns its workspace, while it holds the lock on its folder of snapshots.
"""

import hashlib
import json
import os
import secrets
import shutil
import sqlite3
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import zstandard

from guardrail.errors import SnapshotsGone, WorkspaceError, too_new
from guardrail.util.files import state_folder, write_atomically
from guardrail.workspace.disk import SECOND
from guardrail.workspace.effects import Writes

FORMAT = 2  # 2 added the state of Git, and who changed what
RESUMABLE = "resumable"  # a file in the folder of a run whose state was taken
_SHARES = "shares"  # and in that of one which does not lock its workspace
_REMOVED_AT_ONCE = 150  # files and folders
# Removes the folder $0. Files keep their modes, since they may be hard links into a package manager's store.
REMOVE = r'rm -rf "$0" || { find "$0" -type d ! -perm -700 -exec chmod u+rwx {} \; ; rm -rf "$0"; }'


def home() -> Path:
    return Path(state_folder())


def private(name: str) -> Path:
    """A folder in the state folder that only its owner can enter: it holds copies of their files."""
    folder = home() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def require_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise WorkspaceError(f"{what}: {too_new(version, FORMAT)}")


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Raise file system and database errors as `WorkspaceError`."""
    try:
        yield
    except (OSError, sqlite3.Error, zstandard.ZstdError) as error:
        raise WorkspaceError(f"could not {what}: {error}") from error


def keep_patch(patch: str) -> Path:
    """Write a patch where a person can apply it, for as long as saves last."""
    data = patch.encode(errors="surrogateescape")
    file = private("patches") / f"{hashlib.sha256(data).hexdigest()[:12]}.patch"
    write_atomically(file, data)
    return file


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

    fd: int | None = None

    def __init__(self, folder: Path, wait: bool = False):
        import fcntl  # Windows has none, and can still watch without a workspace

        self.folder = folder
        self.fd = os.open(folder, os.O_RDONLY)
        self._pid = os.getpid()
        self._unlock = partial(fcntl.flock, self.fd, fcntl.LOCK_UN)
        waiting = 0 if wait else fcntl.LOCK_NB
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | waiting)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        fd = self.fd
        self.fd = None
        if fd is not None:
            if self._pid == os.getpid():
                self._unlock()  # closing is not enough while a forked child has it open
            os.close(fd)

    def remove(self) -> None:
        """Remove the folder and release the lock."""
        if self.fd is not None and self._pid == os.getpid():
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
        for folder in active_runs():
            if idle := try_lock(folder):
                idle.release()
            elif exclusive and not (folder / _SHARES).exists():
                other = read_owner(folder)
                if other and (other.overlaps(owner) or other.name == name):
                    raise WorkspaceError(
                        f"{other.path} is held by the live run {other.run_id}; close that first"
                    )
        if name is None:
            owner.folder.mkdir()
        elif owner.folder.parent != runs or not read_owner(owner.folder):
            raise SnapshotsGone(f"the snapshots of run {run_id} are gone: it was closed, crashed or expired")
        lock = FolderLock(owner.folder)
        if not exclusive:
            (owner.folder / _SHARES).touch()
        mark_active(owner.folder, True)
        write_atomically(owner.folder / "run.json", json.dumps({"format": FORMAT, "owner": owner}).encode())
        return owner, lock


_LONGEST_CALL = 600 * SECOND  # a run that has been silent for longer is taken to have ended


class _StepNote(NamedTuple):
    """A line in a run's file in `agents`. From these, a run knows who else works in its folder."""

    time: int
    folder: str
    named: list[str]  # the files that the step's calls say they write
    wrote: bool  # whether they can have written any
    process: int  # its id while the agent goes on working, and otherwise 0


def note_step(run_id: str, folder: Path, writes: Writes, goes_on: bool) -> None:
    """Tell other runs what this one did in a folder, if any has snapshots with which it could undo that."""
    name = _file_name(run_id)
    if not (next((home() / "runs").glob("*"), None) or (home() / "agents" / name).exists()):
        return
    wrote = writes.any_file or bool(writes.named)
    process = os.getpid() if goes_on else 0
    entry = _StepNote(time.time_ns(), os.path.realpath(folder), sorted(writes.named), wrote, process)
    with suppress(OSError), open(private("agents") / name, "a") as file:
        file.write(json.dumps(entry) + "\n")


def others_writes(run_id: str, folder: str, since: int) -> Writes | None:
    """What other runs name as written in the folder since that time, or None if none can have written."""
    found = False
    named: set[str] = set()
    oldest = time.time_ns() - _LONGEST_CALL
    for file in (home() / "agents").glob("*.1.jsonl"):
        notes = []
        with suppress(FileNotFoundError, ValueError):  # it was just removed, or a full disk cut it short
            if file.name != _file_name(run_id) and file.stat().st_mtime_ns > min(since, oldest):
                notes = [_StepNote(*json.loads(line)) for line in file.read_text().split("\n")[:-1]]
        if not notes:
            continue
        last = notes[-1]
        if Path(last.folder).is_relative_to(folder) or Path(folder).is_relative_to(last.folder):
            steps = [note for note in notes if note.time > since and note.wrote]
            named.update(name for note in steps for name in note.named)
            found = found or bool(steps)
            if last.process and last.time > oldest:
                with suppress(OSError):
                    os.kill(last.process, 0)  # it is still alive, so a call may be under way
                    found = True
    if not found:
        return None
    return Writes(frozenset(named), any_file=True)


def _file_name(run_id: str) -> str:
    return hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:32] + ".1.jsonl"  # 1 is the format


def remove_tree(folder: Path) -> None:
    """Remove a folder of ours, with any read-only folders that a branch made in it."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def remove_copy(folder: Path) -> None:
    """Remove one of the `copy-` folders of a run. One that is a link stands for a temporary folder elsewhere.

    Neither a verdict nor the program's exit should wait for a large one, so `rm` gets it. It is put aside
    like the folder of a run, and `rm` holds its lock. If `rm` is killed, the next sweep removes the rest.
    """
    if folder.is_symlink():
        remove_tree(folder.readlink())
        folder.unlink()
        return
    names = (name for _, folders, files in os.walk(folder) for name in (*folders, *files))
    if next(islice(names, _REMOVED_AT_ONCE, None), None):
        with suppress(OSError, RuntimeError):  # no thread can start while Python exits
            lock = FolderLock(folder)
            assert lock.fd is not None
            folder = folder.rename(folder.parents[1] / f"removed-{folder.name}")
            mark_active(folder, True)
            process = subprocess.Popen(
                ["/bin/sh", "-c", REMOVE, folder],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=[lock.fd],
                start_new_session=True,
            )

            def wait() -> None:
                process.wait()
                lock.release()

            threading.Thread(target=wait, name="guardrail-removal", daemon=True).start()
            return
    remove_tree(folder)
