"""What a workspace needs from the place where its files are, and how a folder on this machine gives it."""

import errno
import glob
import os
import shlex
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from guardrail.errors import WorkspaceError
from guardrail.workspace.git import OPERATIONS
from guardrail.workspace.ignore import ALWAYS, RULE_FILE, STAGING, VENV_MARK, IgnoreRules
from guardrail.workspace.snapshots import Contents, TreeEntry

MAX_PATHS = 200_000
MAX_BYTES = 2_000_000_000
MAX_FILE_SIZE = 25_000_000
MAX_SAVED_FILE_SIZE = 500_000_000  # for a file that is read only to be put in a save
SECOND = 10**9
_SCRIPT_TIMEOUT = 120
_COARSE_CLOCK = 5  # Linux stamps files by this clock, which runs up to a tick behind
_MOVED = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}
_OF_THE_PATH = _MOVED | {
    errno.EACCES,
    errno.EPERM,
    errno.EINVAL,
    errno.EISDIR,
    errno.ENXIO,
    errno.ENAMETOOLONG,
}


class Stamp(NamedTuple):
    """What a scan learns about a path without reading it. Times are in nanoseconds."""

    mode: int
    size: int
    changed: int
    modified: int
    inode: int
    modified_text: str = ""  # as a remote `stat` prints it


UNREADABLE = Stamp(0, 0, 0, 0, 0)


class Scan(NamedTuple):
    stamps: dict[str, Stamp]
    ignored: dict[str, Stamp]  # the topmost paths that the rules leave out
    repositories: dict[str, str]  # by the path of `.git`: a text that changes whenever its state may have
    time: int  # when the scan began, by the disk's own clock


class Operation(NamedTuple):
    """One write. It is skipped unless the path is still as `seen`, where None means absent."""

    verb: Literal["remove", "put", "chmod"]
    path: str
    entry: TreeEntry
    seen: Stamp | None


class Disk(Protocol):
    path: str
    machine: str  # empty for this one; else it tells this folder from one at the same path elsewhere

    def scan(self, ignore: IgnoreRules) -> Scan: ...

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        """The bytes of files and the targets of links. One that cannot be read is left out."""

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        """Carry out the operations in order, and return the paths that were skipped."""

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        """Those of the left-out paths in which something changed after a scan's `time`."""

    def in_use(self, files: dict[str, Stamp], by_others: bool) -> set[str]:
        """Those of the files that are open for writing, as far as /proc shows.

        With `by_others`, a file that only this process has open counts only if it is write-only, as a log is.
        """

    def shell(self, script: str, data: bytes = b"") -> bytes:
        """The output of one of the guard's own scripts, run in the folder with `data` as its input."""


def settled(changed: int, now: int) -> bool:
    """Whether any later edit must get a new change time. Within one tick of the clock, it need not."""
    if changed % SECOND == 0:  # the file system may keep only whole seconds, or even ones
        return now - changed > 2 * SECOND
    return now - changed > SECOND // 20


def refuse_home(path: str, home: str) -> None:
    folder = PurePosixPath(path)
    if not folder.name:
        raise WorkspaceError(f"{path} is the root folder; give the project's own folder as the workspace")
    homes = path in ("/root", "/home", "/Users") or str(folder.parent) in ("/home", "/Users")
    if homes or PurePosixPath(home).is_relative_to(folder):
        raise WorkspaceError(
            f"{path} is or holds a home folder; give the project's own folder as the workspace"
        )


def too_large(path: str, limit: str) -> WorkspaceError:
    advice = "give a smaller folder, or list the large parts under `ignore` in the policy"
    return WorkspaceError(f"{path} holds more than {limit}; {advice}")


def too_many_paths(path: str) -> WorkspaceError:
    return too_large(path, f"the limit of {MAX_PATHS:,} files and folders")


class _Listing(NamedTuple):
    """What is in a folder. It holds for as long as the folder's own stamp stays the same."""

    stamp: Stamp | None
    captured: list[str]
    ignored: list[str]


class LocalDisk:
    """A folder on this machine. Links in it are never followed."""

    machine = ""

    def __init__(self, path: str | os.PathLike[str], is_copy: bool = False):
        if os.name != "posix":
            raise WorkspaceError("a local workspace needs Linux, macOS or WSL")
        self._listings: WeakKeyDictionary[IgnoreRules, dict[str, _Listing]] = WeakKeyDictionary()
        self.path = os.fspath(path)
        if is_copy:  # its path may lead through /proc into another namespace, and so cannot be resolved
            return
        self.path = os.path.realpath(os.path.expanduser(path))
        if not os.path.isdir(self.path):
            raise WorkspaceError(f"the workspace {os.fspath(path)} is not a folder")
        refuse_home(self.path, os.path.realpath(os.path.expanduser("~")))

    def scan(self, ignore: IgnoreRules) -> Scan:
        scan = Scan({}, {}, {}, time.time_ns())
        with suppress(FileNotFoundError), inside(self.path, []) as root:  # the agent may have deleted it
            self._scan(root, ignore, scan)
        if sys.platform == "linux" and any(path.rpartition("/")[2] not in ALWAYS for path in scan.ignored):
            while 0 <= scan.time - time.clock_gettime_ns(_COARSE_CLOCK) < SECOND // 50:
                time.sleep(0.001)  # so that `touched_since` can tell before from after
        return scan._replace(repositories=_repositories(self.path, scan))

    def _scan(self, root: int, ignore: IgnoreRules, scan: Scan) -> None:
        listings = self._listings.setdefault(ignore, {})
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            stamp = scan.stamps.get(folder)
            listing = listings.get(folder)
            try:
                if not listing or listing.stamp != stamp:
                    listing = _Listing(stamp, *self._list(folder, ignore))
                    if stamp and settled(stamp.changed, scan.time):
                        listings[folder] = listing
                captured = stamps_in(root, listing.captured)
                if listing.ignored:
                    scan.ignored.update(stamps_in(root, listing.ignored))
            except FileNotFoundError:
                scan.stamps.pop(folder, None)
                continue
            except OSError as error:
                if not folder or not is_about_the_path(error):
                    raise
                scan.stamps[folder] = UNREADABLE
                continue
            if ignore.learning and folder in ignore.paths:  # it has just turned out to be an environment
                scan.ignored[folder] = scan.stamps.pop(folder)
                listings.pop(folder.rpartition("/")[0], None)
            scan.stamps.update(captured)
            waiting += [path for path, each in captured.items() if stat.S_ISDIR(each.mode)]
            if len(scan.stamps) + len(scan.ignored) > MAX_PATHS:
                raise too_many_paths(self.path)

    def _list(self, folder: str, ignore: IgnoreRules) -> tuple[list[str], list[str]]:
        """The paths in a folder that are captured, and those that are left out."""
        with inside(os.path.join(self.path, folder).rstrip("/"), []) as fd, os.scandir(fd) as found:
            entries = {entry.name: entry for entry in islice(found, MAX_PATHS + 1)}
            if ignore.learning and folder and VENV_MARK in entries:
                ignore.paths.add(folder)
                return [], []
            if ignore.learning and RULE_FILE in entries and entries[RULE_FILE].is_file(follow_symlinks=False):
                with suppress(OSError):
                    ignore.learn(folder, Path(self.path, folder, RULE_FILE).read_bytes())
            prefix = folder and f"{folder}/"
            captured = []
            ignored = []
            for name, entry in entries.items():
                if ignore(prefix + name, entry.is_dir(follow_symlinks=False)):
                    ignored.append(prefix + name)
                else:
                    captured.append(prefix + name)
        return captured, ignored

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        for path, stamp in files.items():
            place = f"{self.path}/{path}"
            try:
                if stat.S_ISLNK(stamp.mode):
                    yield path, os.readlink(os.fsencode(place))
                elif (data := _read_file(place, limit)) is not None:
                    yield path, data
            except OSError as error:
                if not is_about_the_path(error):
                    raise

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        """Make everything new in a staging folder first, so that a full disk changes nothing."""
        os.makedirs(self.path, exist_ok=True)
        with inside(self.path, []) as top:
            shutil.rmtree(STAGING, ignore_errors=True, dir_fd=top)
            if not operations:
                return set()
            os.mkdir(STAGING, 0o700, dir_fd=top)
            try:
                with inside(self.path, [STAGING]) as staging:
                    for number, operation in enumerate(operations):
                        if operation.verb == "put":
                            _create(staging, str(number), operation.entry, contents)
                    return {
                        operation.path
                        for number, operation in enumerate(operations)
                        if not _apply(self.path, operation, staging, str(number), contents)
                    }
            finally:
                shutil.rmtree(STAGING, ignore_errors=True, dir_fd=top)

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        return {
            path
            for path in paths
            if any(each.st_ctime_ns > time for each in islice(walk(f"{self.path}/{path}"), MAX_PATHS))
        }

    def in_use(self, files: dict[str, Stamp], by_others: bool) -> set[str]:
        names = {f"{self.path}/{path}": path for path in files}
        found = set()
        for link in glob.iglob("/proc/[0-9]*/fd/*"):
            with suppress(OSError):
                path = names.get(os.readlink(link))
                # A process in a private copy may have its own file open under the same name.
                if path and os.path.samefile(link, f"{self.path}/{path}"):
                    mode = os.lstat(link).st_mode  # it shows how the file was opened
                    exempt = by_others and link.startswith(f"/proc/{os.getpid()}/") and mode & stat.S_IRUSR
                    if mode & stat.S_IWUSR and not exempt:
                        found.add(path)
        return found

    def shell(self, script: str, data: bytes = b"") -> bytes:
        command = ["/bin/sh", "-c", f"cd {shlex.quote(self.path)} || exit\n{script}"]
        try:
            # In a session of its own, it outlives a kill of the guard, and so leaves no lock in a repository.
            return subprocess.run(
                command, input=data, capture_output=True, timeout=_SCRIPT_TIMEOUT, start_new_session=True
            ).stdout
        except subprocess.TimeoutExpired:
            raise WorkspaceError(f"Git did not answer in {self.path} within {_SCRIPT_TIMEOUT} s") from None


def _repositories(root: str, scan: Scan) -> dict[str, str]:
    """The repository that the workspace is part of, and each one inside it."""
    found = {path: Path(root, path) for path in scan.ignored if path.endswith("/.git")}
    for folder in (Path(root), *Path(root).parents):
        if os.path.exists(folder / ".git"):
            found[".git"] = folder / ".git"
            break
    return {name: _repository_version(dot_git, scan.time) for name, dot_git in found.items()}


def _repository_version(folder: Path, now: int) -> str:
    """The times of what holds a repository's state. They tell, with no call to Git, that it is the same."""
    with suppress(OSError):  # a submodule or a linked worktree has a file that says where its repository is
        folder = folder.parent / os.fsdecode(folder.read_bytes()).removeprefix("gitdir: ").strip()
    common = folder
    with suppress(OSError):
        common = folder / os.fsdecode((folder / "commondir").read_bytes()).strip()
    paths = [f"{folder}/{name}" for name in ("HEAD", "index", "reftable", *OPERATIONS)]
    paths += [f"{common}/packed-refs", f"{common}/reftable"]
    # Git replaces a ref, which changes its folder.
    paths += [place for place, _, _ in os.walk(common / "refs")]
    times = []
    for path in paths:
        try:
            times.append(os.lstat(path).st_ctime_ns)
        except OSError:
            times.append(0)
    if not settled(max(times), now):
        return str(now)
    return str(times)


def walk(path: str) -> Iterator[os.stat_result]:
    """The status of a path and of all under it, except bytecode and the folders that hold some."""
    waiting = [path]
    while waiting:
        with suppress(OSError):
            status = os.lstat(place := waiting.pop())
            if stat.S_ISDIR(status.st_mode):
                names = os.listdir(place)
                waiting += (f"{place}/{name}" for name in names if name != "__pycache__")
                if "__pycache__" in names:  # an import alone changes such a folder
                    continue
            yield status


def _read_file(path: str, limit: int) -> bytes | None:
    """A file's bytes, or None if it changed during each of three reads."""
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        for _ in range(3):
            before = stamp_of(os.fstat(file))
            if not stat.S_ISREG(before.mode) or before.size > limit:
                break
            data = os.pread(file, before.size + 1, 0)
            if len(data) == before.size and stamp_of(os.fstat(file)) == before:
                return data
    finally:
        os.close(file)
    return None


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_mode, status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)


def stamps_in(folder: int, paths: Iterable[str]) -> dict[str, Stamp]:
    """The stamps of those of the paths that exist in an open folder."""
    stamps = {}
    for path in paths:
        try:  # noqa: SIM105 (`suppress` would cost as much as the call)
            stamps[path] = stamp_of(os.lstat(path, dir_fd=folder))
        except FileNotFoundError:
            pass
    return stamps


def is_about_the_path(error: OSError) -> bool:
    """Whether an error concerns one path, and not the whole disk or process."""
    return error.errno in _OF_THE_PATH


def _open_folder(path: str, dir_fd: int | None = None) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=dir_fd)


def _apply(root: str, operation: Operation, staging: int, staged: str, contents: Contents) -> bool:
    verb, path, entry, seen = operation
    *folders, name = path.split("/")
    try:
        with inside(root, folders) as folder:
            found = None
            with suppress(FileNotFoundError):
                found = os.lstat(name, dir_fd=folder)
            if verb != "put" and entry.kind == "folder":
                if not found or not stat.S_ISDIR(found.st_mode):
                    return False
            elif not _is_as_seen(found, seen):  # it changed after its copy was made
                return False
            if name.endswith(".py"):
                _remove_bytecode(folder, name)
            if verb == "chmod":
                os.chmod(name, entry.mode, dir_fd=folder)
            elif verb == "remove" and entry.kind == "folder":
                os.rmdir(name, dir_fd=folder)
            elif verb == "remove":
                os.unlink(name, dir_fd=folder)
            else:
                _keep_owner(staging, staged, entry, found or os.fstat(folder))
                if found and entry.kind == "file":
                    _keep_attributes(f"{root}/{path}", f"{root}/{STAGING}/{staged}", entry.mode)
                try:
                    os.rename(staged, name, src_dir_fd=staging, dst_dir_fd=folder)
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                    if found:  # another disk is mounted inside the workspace
                        os.unlink(name, dir_fd=folder)
                    _create(folder, name, entry, contents)
    except OSError as error:
        if error.errno in (*_MOVED, errno.ENOTEMPTY, errno.EBUSY):
            return False
        error.filename = f"{root}/{path}"
        raise
    return True


def _is_as_seen(found: os.stat_result | None, seen: Stamp | None) -> bool:
    if not (found and seen):
        return not (found or seen)
    return (found.st_size, found.st_mtime_ns, found.st_ino) == (seen.size, seen.modified, seen.inode)


@contextmanager
def inside(root: str, folders: list[str], make: bool = False) -> Iterator[int]:
    """Open a folder under `root`, following no link on the way. With `make`, missing folders are made."""
    fd = _open_folder(root)
    try:
        for name in folders:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            outer = fd
            fd = _open_folder(name, outer)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


def _create(folder: int, name: str, entry: TreeEntry, contents: Contents) -> None:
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


def _keep_attributes(old: str, new: str, mode: int) -> None:
    """Give a file the ACL and the user's extended attributes of the one that it replaces."""
    if sys.platform == "linux":
        with suppress(OSError):
            for name in os.listxattr(old, follow_symlinks=False):
                if name.startswith(("user.", "system.posix_acl")):
                    os.setxattr(
                        new, name, os.getxattr(old, name, follow_symlinks=False), follow_symlinks=False
                    )
                    os.chmod(new, mode)  # an ACL sets the mode too


def _remove_bytecode(folder: int, source: str) -> None:
    """Python trusts bytecode whose source has the same size and second, as two branches' files may."""
    with suppress(OSError):
        cache = _open_folder("__pycache__", folder)
        try:
            for name in os.listdir(cache):
                if name.startswith(source.removesuffix("py")) and name.endswith(".pyc"):
                    os.unlink(name, dir_fd=cache)
        finally:
            os.close(cache)
        os.rmdir("__pycache__", dir_fd=folder)
