"""Reads and writes a folder on this machine. Links are never followed."""

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace import disk, git
from guardrail.workspace.disk import UNREADABLE, Operation, Scan, Stamp
from guardrail.workspace.ignore import ALWAYS, RULE_FILE, STAGING, VENV_MARK, IgnoreRules, rule_text
from guardrail.workspace.notices import Notices
from guardrail.workspace.tree import Contents, TreeEntry

_COARSE_CLOCK = 5  # Linux stamps files by this clock, which runs up to a tick behind


class LocalDisk:
    machine = ""

    def __init__(self, path: str | os.PathLike[str]):
        if os.name != "posix":
            raise WorkspaceError("a local workspace needs Linux, macOS or WSL")
        self.path = os.path.realpath(os.path.expanduser(path))
        if not os.path.isdir(self.path):
            raise WorkspaceError(f"the workspace {os.fspath(path)} is not a folder")
        disk.refuse_home(self.path, os.path.realpath(os.path.expanduser("~")))
        self._scanner = Scanner(self.path)

    def scan(self, ignore: IgnoreRules) -> Scan:
        now = time.time_ns()
        scan = self._scanner.scan(ignore, now)
        if sys.platform == "linux" and any(path.rpartition("/")[2] not in ALWAYS for path in scan.ignored):
            while 0 <= now - time.clock_gettime_ns(_COARSE_CLOCK) < disk.SECOND // 50:
                time.sleep(0.001)  # so that `touched_since` can tell before from after
        return scan._replace(heads=git.heads(self.path, scan.ignored))

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        for path, stamp in files.items():
            place = f"{self.path}/{path}"
            try:
                data = os.readlink(os.fsencode(place)) if stat.S_ISLNK(stamp[0]) else _read_file(place, limit)
            except OSError as error:
                if not is_about_the_path(error):
                    raise
            else:
                if data is not None:
                    yield path, data

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        return _write(self.path, operations, contents)

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        return {
            path
            for path in paths
            if any(each.st_ctime_ns > time for each in islice(walk(f"{self.path}/{path}"), disk.MAX_PATHS))
        }

    def close(self) -> None:
        self._scanner.close()


def walk(path: str) -> Iterator[os.stat_result]:
    """The status of a path and of all under it, except bytecode and the folders that hold some."""
    waiting = [path]
    while waiting:
        with suppress(OSError):
            status = os.lstat(place := waiting.pop())
            names = os.listdir(place) if stat.S_ISDIR(status.st_mode) else []
            waiting += (f"{place}/{name}" for name in names if name != "__pycache__")
            if "__pycache__" not in names:  # an import alone changes such a folder
                yield status


def _read_file(path: str, limit: int) -> bytes | None:
    """A file's bytes, or None if it changed during each of three reads."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        for _ in range(3):
            before = os.fstat(file.fileno())
            if not stat.S_ISREG(before.st_mode) or before.st_size > limit:
                break
            data = os.pread(file.fileno(), before.st_size + 1, 0)
            if len(data) == before.st_size and stamp_of(os.fstat(file.fileno())) == stamp_of(before):
                return data
    return None


LARGE = 2000  # paths; a smaller tree is always scanned whole
WHOLE_EVERY = 20  # scans; a few kinds of write are never announced

stamp_of = attrgetter("st_mode", "st_size", "st_ctime_ns", "st_mtime_ns", "st_ino", "st_nlink")


class _Names(NamedTuple):
    """What is in a folder. It stays true until the folder's own stamp changes."""

    stamp: Stamp | None
    names: list[bytes]
    paths: list[str]
    folders: list[str]
    ignored: list[str]


class _ScannedFolder(NamedTuple):
    names: _Names
    stamps: dict[str, Stamp]
    linked: bool  # a file in it has another name, through which it can change unannounced
    watched: bool


class Scanner:
    def __init__(self, root: str):
        self._root = root
        self._folders: dict[str, _ScannedFolder] = {}
        self._notices: Notices | None = None
        self._quick_scans = WHOLE_EVERY
        self._inode = 0

    def scan(self, ignore: IgnoreRules, now: int) -> Scan:
        written = self._written()
        count, self._quick_scans = self._quick_scans, WHOLE_EVERY  # if this one fails, the next is whole
        stamps: dict[str, Stamp] = {}
        unreadable: dict[str, Stamp] = {}
        ignored: list[str] = []
        folders: dict[str, _ScannedFolder] = {}
        earlier, waiting = self._folders, [""]
        while waiting:
            path = waiting.pop()
            folder = earlier.get(path)
            try:
                if written is None or not folder or not folder.watched or folder.linked or path in written:
                    folder = self._visit(path, folder, ignore, now)
            except FileNotFoundError:
                stamps.pop(path, None)
                continue
            except OSError as error:
                if not path or not is_about_the_path(error):
                    raise
                stamps[path] = unreadable[path] = UNREADABLE
                continue
            if path in ignore.paths:  # found just now to be a virtual environment
                del stamps[path]
            if written and path in written and folder.linked:
                return self.scan(ignore, now)  # a new hard link's other name could be anywhere
            folders[path] = folder
            stamps |= folder.stamps
            waiting += folder.names.folders
            ignored += folder.names.ignored
            if len(stamps) + len(ignored) > disk.MAX_PATHS:
                raise disk.too_many_paths(self._root)
        self._folders, self._quick_scans = folders, 1 if written is None else count + 1
        if len(stamps) >= LARGE and not self._notices:
            self._notices = Notices()
        # A folder that was unreadable, or gone, can come back with the stamp it had before.
        changing = {path: stamps[path] for path in folders.keys() - earlier.keys() if path in stamps}
        parts = (unreadable | changing, *(each.stamps for each in folders.values()))
        return Scan(stamps, frozenset(ignored), {}, now, parts)

    def close(self) -> None:
        if self._notices:
            self._notices.close()

    def _written(self) -> set[str] | None:
        if not self._notices:
            return None
        written, inode, self._inode = self._notices.written(), self._inode, 0
        with suppress(OSError):
            self._inode = os.lstat(self._root).st_ino  # a folder above it may have been moved
        return written if inode == self._inode != 0 and self._quick_scans < WHOLE_EVERY else None

    def _visit(self, path: str, last: _ScannedFolder | None, ignore: IgnoreRules, now: int) -> _ScannedFolder:
        fd = open_folder(f"{self._root}/{path}" if path else self._root)
        try:
            watched = bool(self._notices and self._notices.watch(fd, path))
            stamp = stamp_of(os.fstat(fd))
            if last and last.names.stamp == stamp:
                names = last.names
            else:
                names = self._list(fd, path, ignore, stamp if disk.settled(stamp[2], now) else None)
            lstat, stamps = os.lstat, {}
            for name, inner in zip(names.names, names.paths, strict=True):
                try:  # noqa: SIM105 (the hot loop; `suppress` would cost as much as the call)
                    stamps[inner] = stamp_of(lstat(name, dir_fd=fd))
                except FileNotFoundError:
                    pass
        finally:
            os.close(fd)
        if last and last.stamps == stamps:
            return _ScannedFolder(names, last.stamps, last.linked, watched)
        linked = any(each[5] > 1 and not stat.S_ISDIR(each[0]) for each in stamps.values())
        return _ScannedFolder(names, stamps, linked, watched)

    def _list(self, fd: int, folder: str, ignore: IgnoreRules, stamp: Stamp | None) -> _Names:
        with os.scandir(fd) as entries:
            first = islice(entries, disk.MAX_PATHS + 1)
            found = {each.name: each.is_dir(follow_symlinks=False) for each in first}
        if len(found) > disk.MAX_PATHS:
            raise disk.too_many_paths(self._root)
        prefix = f"{folder}/" if folder else ""
        if ignore.learning and folder and VENV_MARK in found:
            ignore.paths.add(folder)
            return _Names(None, [], [], [], [folder])
        if ignore.learning and RULE_FILE in found:
            with suppress(OSError):
                if stat.S_ISREG(os.lstat(rules := f"{self._root}/{prefix}{RULE_FILE}").st_mode):
                    ignore.learn(folder, rule_text(Path(rules).read_bytes()))
        listing = _Names(stamp, [], [], [], [])
        for name, is_folder in found.items():
            if ignore(path := prefix + name, is_folder):
                listing.ignored.append(path)
                continue
            listing.names.append(os.fsencode(name))
            listing.paths.append(path)
            if is_folder:
                listing.folders.append(path)
        return listing


_MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_OF_THE_PATH = (
    *_MOVED,
    errno.EACCES,
    errno.EPERM,
    errno.EINVAL,
    errno.EISDIR,
    errno.ENXIO,
    errno.ENAMETOOLONG,
)


def is_about_the_path(error: OSError) -> bool:
    """Whether an error concerns one path, and not the whole disk or process."""
    return error.errno in _OF_THE_PATH


def open_folder(path: str, dir_fd: int | None = None) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=dir_fd)


def _write(root: str, operations: list[Operation], contents: Contents) -> set[str]:
    """Make everything new in a staging folder first, so that a full disk changes nothing."""
    os.makedirs(root, exist_ok=True)
    with _inside(root, []) as top:
        shutil.rmtree(STAGING, ignore_errors=True, dir_fd=top)
        if not operations:
            return set()
        os.mkdir(STAGING, 0o700, dir_fd=top)
        try:
            with _inside(root, [STAGING]) as staging:
                for number, operation in enumerate(operations):
                    if operation.verb == "put":
                        create(staging, str(number), operation.entry, contents)
                return {
                    operation.path
                    for number, operation in enumerate(operations)
                    if not _apply(root, operation, staging, str(number), contents)
                }
        finally:
            shutil.rmtree(STAGING, ignore_errors=True, dir_fd=top)


def _apply(root: str, operation: Operation, staging: int, staged: str, contents: Contents) -> bool:
    verb, path, entry, seen = operation
    *folders, name = path.split("/")
    try:
        with _inside(root, folders) as folder:
            found = None
            with suppress(FileNotFoundError):
                found = os.lstat(name, dir_fd=folder)
            if verb != "put" and entry.kind == "folder":
                if not found or not stat.S_ISDIR(found.st_mode):
                    return False
            elif (found and (found.st_size, found.st_mtime_ns, found.st_ino)) != (
                seen and (seen[1], *seen[3:5])
            ):
                return False  # it changed after its copy was made
            if name.endswith(".py"):
                _remove_bytecode(folder, name)
            if verb == "chmod":
                os.chmod(name, entry.mode, dir_fd=folder)
            elif verb == "remove":
                (os.rmdir if entry.kind == "folder" else os.unlink)(name, dir_fd=folder)
            else:
                _keep_owner(staging, staged, entry, found or os.fstat(folder))
                try:
                    os.rename(staged, name, src_dir_fd=staging, dst_dir_fd=folder)
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                    if found:  # another disk is mounted inside the workspace
                        os.unlink(name, dir_fd=folder)
                    create(folder, name, entry, contents)
    except OSError as error:
        if error.errno in (*_MOVED, errno.ENOTEMPTY, errno.EBUSY):
            return False
        error.filename = f"{root}/{path}"
        raise
    return True


@contextmanager
def _inside(root: str, folders: list[str]) -> Iterator[int]:
    fd = open_folder(root)
    try:
        for name in folders:
            fd, outer = open_folder(name, fd), fd
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


def create(folder: int, name: str, entry: TreeEntry, contents: Contents) -> None:
    if entry.kind == "folder":
        os.mkdir(name, 0o700, dir_fd=folder)
    elif entry.kind == "link":
        os.symlink(contents(entry.digest), name, dir_fd=folder)
    else:
        rest = memoryview(contents(entry.digest))
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            while rest:
                rest = rest[os.write(fd, rest) :]
            os.fchmod(fd, entry.mode)
        finally:
            os.close(fd)


def _keep_owner(staging: int, name: str, entry: TreeEntry, like: os.stat_result) -> None:
    """A guard that runs as root must not take the user's files away from them."""
    if (like.st_uid, like.st_gid) != (os.geteuid(), os.getegid()):
        with suppress(OSError):
            os.chown(name, like.st_uid, like.st_gid, dir_fd=staging, follow_symlinks=False)
            if entry.kind == "file":
                os.chmod(name, entry.mode, dir_fd=staging)  # chown clears the set-id bits


def _remove_bytecode(folder: int, source: str) -> None:
    """Python trusts bytecode whose source has the same size and second, as two branches' files may."""
    with suppress(OSError):
        cache = open_folder("__pycache__", folder)
        try:
            for name in os.listdir(cache):
                if name.startswith(source.removesuffix("py")) and name.endswith(".pyc"):
                    os.unlink(name, dir_fd=cache)
        finally:
            os.close(cache)
        os.rmdir("__pycache__", dir_fd=folder)
