"""A private copy of a workspace: where checks, reviewers, branches and parallel attempts run."""

import os
import re
import stat
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from shlex import join, quote
from typing import IO, Any

from guardrail.errors import WorkspaceError
from guardrail.workspace import repoint
from guardrail.workspace import sandbox as sandboxes
from guardrail.workspace.commands import CannotCheck, Commands, Process, Ran, shell_words
from guardrail.workspace.disk import (
    MAX_SAVED_FILE_SIZE,
    Disk,
    LocalDisk,
    Operation,
    Stamp,
    inside,
    is_about_the_path,
)
from guardrail.workspace.files import FolderState, WorkingTree, read_state
from guardrail.workspace.home import REMOVE, failing_as, home, remove_copy
from guardrail.workspace.ignore import IgnoreRules, OnlyPaths
from guardrail.workspace.remote import Remote, RemoteDisk, Where, call
from guardrail.workspace.sandbox import (
    Sandbox,
    credential_files,
    editable_folders,
    is_toolchain_variable,
    named_programs,
    python_environments,
    toolchain_locations,
    toolchains_for_command,
    user_home,
)
from guardrail.workspace.snapshots import Changes, Contents, Tree, digest, has_content
from guardrail.workspace.supervisor import Plan

_SCRIPT_TIMEOUT = 120
_IGNORES_PYTHONPATH = re.compile(r"python[\d.]*['\"]? +(-\w+ +)*-[A-Za-z]*[IE]\b|\benv +-i\b")


@dataclass
class Place:
    """The paths of a workspace, or of a copy.

    A copy of a folder inside a repository has the rest of that repository around it. So each path here is of
    the top: the repository's folder, or else the workspace's.
    """

    origin: str  # the person's own
    inner: str  # the workspace, from the top
    top: str  # as commands see it
    stored: str  # where the files are. Any overlays are mounted there, in the copy's own namespace.
    reach: str  # how this process gets to them
    folder: str = ""  # holds all of a copy
    earlier: list[str] = field(default_factory=list)  # the other paths of the tops that it was copied from
    open_files: list[int] = field(default_factory=list)  # with overlays: two namespaces, and `folder` in them
    objects: list[str] = field(default_factory=list)  # the folders of Git objects that it borrows
    borrowed: str = ""  # the folder of links through which it does

    @property
    def moved(self) -> bool:
        return self.top != self.origin

    @property
    def root(self) -> Path:
        """The person's workspace."""
        return Path(self.origin, self.inner)

    def link_target(self, path: str, target: str) -> str:
        """A link into the original leads into the copy. A relative link to the outside still gets there."""
        if not self.moved:
            return target
        whole = os.path.join(self.origin, self.inner, os.path.dirname(path), target)
        if not os.path.isabs(target):
            stays_inside = PurePosixPath(os.path.normpath(whole)).is_relative_to(self.origin)
            return target if stays_inside else whole
        for spelling in map(PurePosixPath, (os.path.normpath(target), os.path.realpath(target))):
            if spelling.is_relative_to(self.origin):
                return str(self.top / spelling.relative_to(self.origin))
        return target


class CopyDisk:
    """The folder of a copy. Its links point where they should for the copy, and read as in the original."""

    def __init__(self, disk: Disk, place: Place):
        self.path = disk.path
        self.machine = disk.machine
        self.scan = disk.scan
        self.touched_since = disk.touched_since
        self.in_use = disk.in_use
        self.shell = disk.shell
        self._disk = disk
        self._place = place
        self._targets: dict[tuple[str, bytes], bytes] = {}  # the original target of each changed link

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        top = os.fsencode(self._place.top)
        for path, data in self._disk.read(files, limit):
            if stat.S_ISLNK(files[path].mode):
                if (path, data) in self._targets:
                    data = self._targets[path, data]
                elif (data + b"/").startswith(top + b"/"):
                    data = os.fsencode(self._place.origin) + data.removeprefix(top)
            yield path, data

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        targets: dict[str, bytes] = {}

        def for_copy(operation: Operation) -> Operation:
            if operation.verb != "put" or operation.entry.kind != "link":
                return operation
            original = contents(operation.entry.digest)
            target = os.fsencode(self._place.link_target(operation.path, os.fsdecode(original)))
            self._targets[operation.path, target] = original
            targets[digest(target)] = target
            return operation._replace(entry=operation.entry._replace(digest=digest(target)))

        return self._disk.write(
            list(map(for_copy, operations)), lambda name: targets.get(name) or contents(name)
        )


class WorkingCopy(WorkingTree):
    """The working tree of a copy, which was made from the snapshot `base`."""

    def __init__(self, original: WorkingTree, disk: Disk, base: str, left_out: set[str]):
        rules = original.ignore
        ignore = IgnoreRules(rules.patterns, rules.files, rules.paths | left_out, rules.own, rules.tracked)
        super().__init__(disk, ignore, original.limit, original.store, FolderState(), is_copy=True)
        self.base = base
        self.made_at = 0  # what changed later is the work of the copy's user
        self._left_out = left_out

    def left_out_changes(self) -> set[str]:
        """The paths that were changed in this copy, and that its snapshots do not hold."""
        first = self.store.tree(self.base)
        now = self.capture().tree
        skipped = {
            path for path, entry in now.items() if entry.kind == "skipped" and first.get(path) != entry
        }
        return self.changed_left_out(self._left_out, self.made_at) | skipped

    def capture_left_out(self, paths: set[str]) -> tuple[Changes, Tree]:
        """Store the files written here at or under `paths`. Returns them, and a tree that has them."""
        stamps = self.disk.scan(OnlyPaths(paths, recursive=True)).stamps
        written = [path for path, stamp in stamps.items() if stamp.changed > self.made_at]
        with self.store.writing():
            keep = self.store.add_content
            tree = read_state(self.disk, OnlyPaths(written), MAX_SAVED_FILE_SIZE, FolderState(), keep)[0].tree
        return {path: entry for path, entry in tree.items() if has_content(entry)}, tree


@dataclass
class PrivateCopy:
    """A snapshot's files, with what snapshots leave out. Writes last until the copy is closed.

    A `Copier` makes it. Several threads may use it at once.
    """

    place: Place
    sandbox: Sandbox | None
    remote: Remote | None
    open_files: Callable[[], WorkingCopy] = field(init=False)
    project_tools: Iterable[Path] = ()  # those that the project's own environments lead to
    caches: dict[str, str] = field(default_factory=dict)  # those that its tools may write, by variable
    frozen: dict[str, str] = field(default_factory=dict)  # what to show in place of environments outside
    is_outdated: Callable[[], bool] = lambda: False  # whether what was too large to freeze has changed since
    before_removal: list[Callable[[], None]] = field(default_factory=list)
    closed: bool = False
    _commands: Commands = field(default_factory=Commands)
    _processes: list[Process] = field(default_factory=list)
    _plans: dict[Hashable, Plan] = field(default_factory=dict)  # by the variables and programs that they show
    _planning: threading.Lock = field(default_factory=threading.Lock)

    @property
    def path(self) -> Path:
        """The project's root, as a command in the copy sees it. To this process it may be the original."""
        return Path(self.place.top, self.place.inner)

    @property
    def scratch(self) -> Path:
        """A folder outside the project that commands can write in."""
        return Path(self.place.folder, "scratch")

    @property
    def where(self) -> Where:
        """Where this process finds the files. With an overlay, no program can be started there."""
        path = str(Path(self.place.reach, self.place.inner))
        if self.remote:
            return replace(self.remote, path=path)
        return path

    @property
    def sandboxed(self) -> bool:
        return bool(self.sandbox and not self.remote and sandboxes.method())

    @property
    def hidden_variables(self) -> list[str]:
        """The names of the user's variables that commands do not get."""
        if self.remote:
            return []
        return sorted(os.environ.keys() - self._environment({}).keys())

    @cached_property
    def disk(self) -> Disk:
        if isinstance(self.where, Remote):
            return CopyDisk(RemoteDisk(self.where), self.place)
        disk = CopyDisk(LocalDisk(self.where, is_copy=True), self.place)
        if self.sandbox or self.place.open_files or not self.place.moved:
            disk.shell = self.shell
        return disk

    @cached_property
    def files(self) -> WorkingCopy:
        """Opened when first needed, since a check takes no snapshot of its copy."""
        return self.open_files()

    def run(self, command: str, timeout: float, env: Mapping[str, str | None] = {}) -> Ran:
        """Run a shell command in the project's root, with the variables `env` added, or removed if None."""
        self._require_open()
        if self.place.moved:
            command = re.sub(r"\bPYTHONPATH=", lambda found: f"{found[0]}{quote(self._hook)}:", command)
        if isinstance(self.where, Remote):
            return self._commands.run(self.where, self._for_remote(command, env), timeout)
        plan = self._plan(shell_words(command), env)
        if self.place.moved and not plan.isolated and _IGNORES_PYTHONPATH.search(command):
            self._require_no_install_outside(command, plan.env)
        return self._commands.run_plan(plan, timeout)

    def start(self, words: Sequence[str], env: Mapping[str, str | None] = {}, **options: Any) -> Process:
        """Start a program in the project's root. `options` are those of `Popen`, such as `stdout`.

        Its `kill` ends all that it started. So do the end of the copy and the death of this process.
        """
        if self.remote:
            raise CannotCheck(f"{words[0]} runs on this machine, and so cannot work in a Remote workspace")
        with failing_as(f"start {words[0]}"):
            process = Process(self._plan(list(words), env), **options)
        self._processes.append(process)
        return process

    def shell(self, script: str, data: bytes = b"") -> bytes:
        """The output of a script of the guard's own. It is confined, since it reads what commands wrote."""
        if self.remote:
            return self.disk.shell(script, data)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = self.start(["/bin/sh", "-c", script], {}, **pipes)
        try:
            return bytes(process.communicate(data, _SCRIPT_TIMEOUT)[0])
        except subprocess.TimeoutExpired:
            raise WorkspaceError(f"a script did not end in a copy within {_SCRIPT_TIMEOUT} s") from None
        finally:
            if failure := process.close():
                raise CannotCheck(f"the sandbox did not start ({failure})")

    def read(self, path: str | os.PathLike[str]) -> bytes | None:
        """The file at a path in the project or in `scratch`, or None if there is none."""
        with failing_as(f"read {path} in a copy"), suppress(FileNotFoundError):
            if file := self._open(path, os.O_RDONLY):
                with file:
                    return file.read()
            name = quote(str(self.path / path))
            if output := self.shell(f"[ -f {name} ] && cat {name} && printf ."):
                return output[:-1]
        return None

    def write(self, path: str | os.PathLike[str], data: bytes) -> None:
        """Write a file in the project or in `scratch`, and the folders above it."""
        with failing_as(f"write {path} in a copy"):
            if file := self._open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
                with file:
                    file.write(data)
                return
            name = self.path / path
            script = f"mkdir -p {quote(str(name.parent))} && cat > {quote(str(name))} && echo"
            if not self.shell(script, data):
                raise OSError("it is a folder, or is not in the copy")

    def snapshot(self) -> str:
        """Capture the copy's files. The id is valid in the workspace."""
        return self.files.capture().id

    def cancel(self) -> None:
        """From any thread: end the commands and programs that are running."""
        self._commands.cancel()
        for process in self._processes.copy():
            process.kill()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.cancel()
        for process in self._processes:
            process.close()
        if files := vars(self).get("files"):
            files.closed = True
        for file in self.place.open_files:
            os.close(file)
        for keep in self.before_removal:
            keep()
        if self.remote:
            call(self.remote, join(["sh", "-c", REMOVE, self.place.folder]))
        else:
            remove_copy(Path(f"{self.place.folder}.tmp"))
            remove_copy(Path(self.place.folder))

    def _require_open(self) -> None:
        if self.closed:
            raise WorkspaceError(f"the copy of {self.place.origin} is closed")

    @property
    def _temporary(self) -> str:
        return os.path.realpath(f"{self.place.folder}.tmp")

    @property
    def _hook(self) -> str:
        return f"{self.place.folder}/python"

    def _repointed(self, text: str) -> str:
        for old in self.place.earlier:
            text = repoint.in_text(text, old, self.place.top, keep=str(home()))
        return text

    def _for_remote(self, command: str, env: Mapping[str, str | None]) -> str:
        lines = [f"unset {name}" for name, value in env.items() if value is None]
        lines += [join(["export", f"{name}={value}"]) for name, value in env.items() if value is not None]
        setup = repoint.shell_variables(self.place.earlier, self.place.top, self._hook)
        return "\n".join([*map(self._repointed, lines), setup, self._repointed(command)])

    def _environment(self, added: Mapping[str, str | None]) -> dict[str, str]:
        env = dict(os.environ)
        if self.sandbox:
            for name in os.environ.keys() - set(self.sandbox.env):
                if sandboxes.is_secret(name) or (self.sandboxed and not is_toolchain_variable(name)):
                    del env[name]
        if self.sandbox and self.sandboxed:
            env = self._sandbox_variables(self.sandbox) | env
            programs = filter(os.path.isdir, (f"{path}/bin" for path in self.sandbox.mounts))
            env["PATH"] = os.pathsep.join([*programs, env["PATH"]])
        elif sandboxes.method() == "landlock":  # which may not let it make files in /tmp itself
            env["TMPDIR"] = self._temporary
        # A Git hook is started with these, and they lead to the original's repository.
        for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "OLDPWD"):
            env.pop(name, None)
        if self.place.inner and self.place.open_files:  # its repository is above its overlay
            env["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
        merged = {**env, "PWD": str(self.path), **added}
        env = {name: self._repointed(value) for name, value in merged.items() if value is not None}
        if self.place.moved:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [self._hook, env.get("PYTHONPATH")]))
        return env

    def _sandbox_variables(self, sandbox: Sandbox) -> dict[str, str]:
        user = str(user_home())
        own_home = user
        temporary = "/tmp"
        if sandboxes.method() != "namespaces":
            temporary = self._temporary
        if sandboxes.method() != "namespaces" or user in ("/", "/tmp"):
            own_home = f"{self.place.folder}/home"
        env = {"HOME": own_home, "TMPDIR": temporary, "LANG": "C.UTF-8", "PATH": sandboxes.SYSTEM_PATH}
        for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            if os.environ.get(name, "").startswith(f"{user}/"):
                env[name] = own_home + os.environ[name].removeprefix(user)
        if not sandbox.network:  # or these would try to bring the environment up to date first
            env |= {"UV_NO_SYNC": "1", "UV_OFFLINE": "1", "CARGO_NET_OFFLINE": "true"}
        return env | toolchain_locations() | self.caches

    def _plan(self, words: list[str], added: Mapping[str, str | None]) -> Plan:
        """Finding the toolchains is slow, so commands that need the same ones share the answer."""
        self._require_open()
        words = list(map(self._repointed, words))
        env = self._environment(added)
        programs = named_programs(" ".join(words), env, self.place.root)
        key = frozenset(env.items()), frozenset(programs)
        with self._planning:
            if key not in self._plans:
                self._plans[key] = self._new_plan(words, env)
        plan = copy(self._plans[key])
        plan.words = words
        return plan

    def _new_plan(self, words: list[str], env: dict[str, str]) -> Plan:
        place = self.place
        plan = Plan(words, env, str(self.path))
        plan.namespaces = place.open_files[:2]
        writable = {place.top: place.stored, str(self.scratch): str(self.scratch)}
        if self.sandbox and self.sandboxed:
            found = toolchains_for_command(" ".join(plan.words), plan.env, place.root)
            self._isolate(plan, self.sandbox, writable, found)
        else:
            repositories = [str(objects.parent) for objects in self._outside(place.objects)]
            writable[self._temporary] = self._temporary
            sandboxes.protect(plan, writable, [*place.earlier, *repositories])
        if plan.method == "namespaces" and place.borrowed:
            # The copy may cover the objects that its repositories borrow, so the links become mounts.
            plan.mounts[place.borrowed] = "", True
            for link in Path(place.borrowed).iterdir():
                plan.mounts[str(link)] = os.readlink(link), False
        return plan

    def _isolate(self, plan: Plan, sandbox: Sandbox, writable: dict[str, str], found: set[Path]) -> None:
        place = self.place
        tops = [place.top, *place.earlier]
        readable = []
        hidden = [user_home(), home(), *map(Path, place.earlier)]
        for path in {*found, *self.project_tools}:
            real = os.path.realpath(path)
            if any(sandboxes.is_within(real, top) for top in tops):
                if not place.moved:  # an install may know the project by another name
                    plan.links |= sandboxes.links_on_the_way(path)
            else:
                readable.append(path)
                hidden += credential_files(path)
        readable += self._outside([*sandbox.mounts, self._hook, *place.objects])
        writable[plan.env["HOME"]] = f"{place.folder}/home"
        writable["/tmp"] = self._temporary
        writable |= {folder: folder for folder in self.caches.values()}
        if sandboxes.method() != "namespaces":  # the tools must find their folders from the other home
            user = user_home()
            for path in readable:
                if path.is_relative_to(user) and not path.is_relative_to(home()):
                    plan.links[f"{place.folder}/home/{path.relative_to(user)}"] = str(path)
        sandboxes.isolate(plan, writable, readable, hidden, sandbox.network)
        for environment in self.frozen.keys() & plan.mounts.keys():
            plan.mounts[environment] = self.frozen[environment], False
        plan.links = {link: to for link, to in plan.links.items() if not Path(link).is_relative_to(place.top)}

    def _outside(self, paths: Iterable[str | Path]) -> list[Path]:
        """Those of the paths that the copy does not cover."""
        whole = [Path(path).expanduser().absolute() for path in paths]
        return [path for path in whole if not path.resolve().is_relative_to(self.place.top)]

    def _require_no_install_outside(self, command: str, env: Mapping[str, str]) -> None:
        for environment in python_environments(command, env, self.place.root):
            for project in editable_folders(environment):
                if project.resolve().is_relative_to(self.place.origin):
                    raise CannotCheck(
                        f"the check would import the original files, through {environment}, since it makes "
                        "Python ignore PYTHONPATH; run it without -I, -E or `env -i`"
                    )

    def _open(self, path: str | os.PathLike[str], flags: int) -> IO[bytes] | None:
        """Open an ordinary file without following links, which a command could have aimed at anything.

        Returns None where only a command in the copy can safely reach the path.
        """
        self._require_open()
        whole = self.path / path
        roots = {self.place.top: self.place.reach, str(self.scratch): str(self.scratch)}
        root = next(filter(whole.is_relative_to, reversed(roots)), None)
        if self.remote or not root or ".." in whole.parts or whole == Path(root):
            return None
        *folders, name = whole.relative_to(root).parts
        try:
            with inside(roots[root], folders, make=bool(flags & os.O_CREAT)) as folder:
                file = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or not is_about_the_path(error):
                raise
            return None
        if not stat.S_ISREG(os.fstat(file).st_mode):
            os.close(file)
            return None
        mode = "wb" if flags & os.O_WRONLY else "rb"
        return open(file, mode)


def borrowed_objects(root: Path) -> list[Path]:
    """The links through which the copy at `root` reaches the original's Git objects."""
    folders = [folder for folder in root.parents if folder.parent.parent == home() / "runs"]
    return [link for folder in folders for link in folder.glob("objects/*")]
