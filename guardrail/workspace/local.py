"""Reads and writes a folder on this machine. Links are never followed."""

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
from pathlib import Path

from guardrail.errors import WorkspaceError
from guardrail.workspace import disk
from guardrail.workspace.disk import UNREADABLE, Operation, Scan, Stamp
from guardrail.workspace.git import OPERATIONS
from guardrail.workspace.ignore import ALWAYS, RULE_FILE, STAGING, VENV_MARK, IgnoreRules, rule_text
from guardrail.workspace.tree import Contents, TreeEntry

_SCRIPT_TIMEOUT = 120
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

    def scan(self, ignore: IgnoreRules) -> Scan:
        now = time.time_ns()
        scan = _scan(self.path, ignore, now)
        if sys.platform == "linux" and any(path.rpartition("/")[2] not in ALWAYS for path in scan.ignored):
            while 0 <= now - time.clock_gettime_ns(_COARSE_CLOCK) < disk.SECOND // 50:
                time.sleep(0.001)  # so that `touched_since` can tell before from after
        return scan._replace(repositories=_repositories(self.path, scan))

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
        return _write(self.path, operations, contents)

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        return {
            path
            for path in paths
            if any(each.st_ctime_ns > time for each in islice(walk(f"{self.path}/{path}"), disk.MAX_PATHS))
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
    paths += [
        place for place, _, _ in os.walk(common / "refs")
    ]  # Git replaces a ref, which changes its folder
    times = []
    for path in paths:
        try:
            times.append(os.lstat(path).st_ctime_ns)
        except OSError:
            times.append(0)
    return str(times if disk.settled(max(times), now) else now)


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


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_mode, status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)


def _scan(root: str, ignore: IgnoreRules, now: int) -> Scan:
    scan = Scan({}, {}, {}, now)
    waiting = [""]
    while waiting:
        folder = waiting.pop()
        prefix = f"{folder}/" if folder else ""
        try:
            found = _list(root, folder)
        except FileNotFoundError:
            scan.stamps.pop(folder, None)
            continue
        except OSError as error:
            if not folder or not is_about_the_path(error):
                raise
            scan.stamps[folder] = UNREADABLE
            continue
        if ignore.learning and folder and VENV_MARK in found:
            ignore.paths.add(folder)
            scan.ignored[folder] = scan.stamps.pop(folder)
            continue
        if ignore.learning and stat.S_ISREG(found.get(RULE_FILE, UNREADABLE).mode):
            with suppress(OSError):
                ignore.learn(folder, rule_text(Path(root, folder, RULE_FILE).read_bytes()))
        for name, stamp in found.items():
            path = prefix + name
            is_folder = stat.S_ISDIR(stamp.mode)
            if ignore(path, is_folder):
                scan.ignored[path] = stamp
                continue
            scan.stamps[path] = stamp
            if is_folder:
                waiting.append(path)
        if len(scan.stamps) + len(scan.ignored) > disk.MAX_PATHS:
            raise disk.too_many_paths(root)
    return scan


def _list(root: str, folder: str) -> dict[str, Stamp]:
    fd = open_folder(f"{root}/{folder}" if folder else root)
    found = {}
    try:
        for name in os.listdir(fd)[: disk.MAX_PATHS + 1]:
            try:  # noqa: SIM105 (`suppress` would cost as much as the call)
                found[name] = stamp_of(os.lstat(name, dir_fd=fd))
            except FileNotFoundError:
                pass
    finally:
        os.close(fd)
    return found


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


def _is_as_seen(found: os.stat_result | None, seen: Stamp | None) -> bool:
    if not (found and seen):
        return not (found or seen)
    return (found.st_size, found.st_mtime_ns, found.st_ino) == (seen.size, seen.modified, seen.inode)


@contextmanager
def _inside(root: str, folders: list[str]) -> Iterator[int]:
    fd = open_folder(root)
    try:
        for name in folders:
            outer = fd
            fd = open_folder(name, outer)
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
