"""Which runs work in a folder.

A run is live, and owns its workspace, while it holds the lock on its folder of snapshots.
"""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from guardrail.errors import SnapshotsGone, WorkspaceError
from guardrail.util.atomic import atomic_path
from guardrail.workspace.disk import SECOND
from guardrail.workspace.home import FORMAT, home, private, require_format
from guardrail.workspace.writes import Writes

RESUMABLE = "resumable"  # a file in the folder of a run whose state was taken
_SHARES = "shares"  # and in that of one which does not lock its workspace
_LONGEST_CALL = 600 * SECOND  # a run that has been silent for longer is taken to have ended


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
    for entries in _entries_of_others(run_id, min(since, oldest)):
        last = entries[-1]
        if Path(last.folder).is_relative_to(folder) or Path(folder).is_relative_to(last.folder):
            steps = [entry for entry in entries if entry.time > since and entry.wrote]
            named.update(name for entry in steps for name in entry.named)
            found = found or bool(steps) or (last.time > oldest and _is_alive(last.process))
    return Writes(frozenset(named), any_file=True) if found else None


def step_notes() -> Iterable[Path]:
    return (home() / "agents").glob("*.1.jsonl")


def _file_name(run_id: str) -> str:
    return hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:32] + ".1.jsonl"  # 1 is the format


def _entries_of_others(run_id: str, changed_since: int) -> Iterator[list[_StepNote]]:
    for file in step_notes():
        with suppress(FileNotFoundError, ValueError):  # it was just removed, or a full disk cut it short
            if file.name != _file_name(run_id) and file.stat().st_mtime_ns > changed_since:
                lines = file.read_text().split("\n")[:-1]
                if lines:
                    yield [_StepNote(*json.loads(line)) for line in lines]


def _is_alive(process: int) -> bool:
    try:
        if process:
            os.kill(process, 0)
    except OSError:
        return False
    return bool(process)
