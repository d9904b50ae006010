"""A folder that is reached through a command runner, with only the tools that a small container has."""

import base64
import gzip
import io
import os
import re
import secrets
import shlex
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from guardrail.errors import InputError, WorkspaceError
from guardrail.util.text import quote
from guardrail.workspace import disk
from guardrail.workspace.disk import UNREADABLE, Operation, Scan, Stamp
from guardrail.workspace.ignore import ALWAYS, RULE_FILE, STAGING, VENV_MARK, IgnoreRules
from guardrail.workspace.snapshots import Contents, digest, has_content, parents

T = TypeVar("T")
_SHORTEST_COMMAND = 4000


@dataclass(frozen=True)
class Remote:
    """A workspace in a container or on another machine.

    Args:
        execute: Runs a shell command there, and returns its exit code and output. It may print banners,
            but must not cut the output short. Its time limit must be longer than `check_timeout`.
        path: The workspace's folder there.
        max_command: The length of the longest command that `execute` accepts. Files are uploaded in pieces
            of this size, so restoring large ones is slow.
    """

    execute: Callable[[str], tuple[int, str]]
    path: str
    max_command: int = 30_000  # characters

    def __post_init__(self) -> None:
        if self.max_command < _SHORTEST_COMMAND:
            raise InputError(f"max_command must be at least {_SHORTEST_COMMAND}")


Where = str | os.PathLike[str] | Remote


def word(path: str) -> str:
    """A path in the workspace, as one word that no program takes for an option."""
    return shlex.quote(f"./{path}")


def call(remote: Remote, script: str) -> tuple[int, bytes]:
    """Run a script, and return its exit code and exact output, whatever else the runner prints."""
    mark = secrets.token_hex(6)
    encoded = base64.b64encode(os.fsencode(script)).decode()
    command = (
        f'echo; echo {mark}"<"; {{ sh -c "$(echo {encoded} | base64 -d)" </dev/null 2>/dev/null; '
        f'printf " %s" $?; }} | gzip -1 | base64 | sed s/^/{mark}:/; echo {mark}">"'
    )
    try:
        _, text = remote.execute(command)
        lines = [line.strip() for line in text.split("\n")]
    except Exception as error:
        raise WorkspaceError(f"the command runner failed: {quote(repr(error))}") from error
    try:
        packed = "".join(line[len(mark) + 1 :] for line in lines if line.startswith(f"{mark}:"))
        output, _, code = gzip.decompress(base64.b64decode(packed)).rpartition(b" ")
        return int(code), output
    except (ValueError, EOFError, OSError, zlib.error):
        said = quote(" ".join(line for line in lines if not line.startswith(mark)))
        cause = "it must return all of the output, and reach sh, base64, gzip and sed"
        raise WorkspaceError(f"the command runner's answer is incomplete ({cause}): {said}") from None


def batches(remote: Remote, items: Iterable[T], text: Callable[[T], str]) -> Iterator[list[T]]:
    """Split the items, so that each batch's words fit in one command beside a short script."""
    batch: list[T] = []
    used = 0
    for item in items:
        size = len(os.fsencode(text(item))) + 1
        if batch and used + size > room(remote):
            yield batch
            batch = []
            used = 0
        batch.append(item)
        used += size
    if batch:
        yield batch


def room(remote: Remote) -> int:
    return remote.max_command * 3 // 4 - 1500 - len(os.fsencode(remote.path))


_TOOLS = "find stat tar head tail sort timeout"
_BYTES_A_CALL = 8_000_000

_IDENTIFY = """for tool in {tools}; do
command -v $tool >/dev/null || {{ echo "it has no $tool"; exit 1; }}; done
cd {path} || {{ echo 'it is not a folder'; exit 1; }}
printf '%s\\0' "$(pwd -P)" "$(cd "${{HOME:-/root}}" && pwd -P)" "$(uname -n) $(stat -c %d:%i .)" """

# No path holds two slashes in a row, so they separate the records whatever the names are.
_SCAN = """stat -c '%Z %z' /proc/self/stat || date +%s; id -u
for folder in . {repositories}; do (cd "$folder" && git=$(git rev-parse --git-dir) && cat "$git/HEAD" &&
git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/tags refs/stash &&
stat -c '%i %z' "$git" "$git/index"); printf '\\0'; done; echo
{{ find . \\( \\( {pruned} \\) -prune -o -name '*' \\) -exec stat -c "$format" {{}} +
echo "//end $?"; }} | head -n {lines}"""
_FORMAT = "format='//%f|%s|%Z %z|%Y %y|%i|%u|%n'\n"

_NEWEST = """for path in {paths}; do
find "$path" \\( -name __pycache__ -prune -o -name '*' \\) -exec stat -c '%Z %z|%n' {{}} + |
sort -r | head -n 1000; printf '\\0'; done"""

_UNPACK = "(base64 -d | gzip -d)"
_OPEN_FOR_WRITING = "stat -c %d .; find /proc/[0-9]*/fd -type l -perm -200 -exec stat -L -c %d:%i {} +"


class RemoteDisk:
    def __init__(self, remote: Remote):
        code, output = call(remote, _IDENTIFY.format(tools=_TOOLS, path=shlex.quote(remote.path)))
        if code:
            raise WorkspaceError(
                f"the remote workspace {remote.path} is refused: {os.fsdecode(output).strip()}"
            )
        self.path, home, self.machine, _ = os.fsdecode(output).split("\0")
        disk.refuse_home(self.path, home)
        self.remote = Remote(remote.execute, self.path, remote.max_command)
        self._pruned: list[str] = []
        self._pruned_by: IgnoreRules | None = None
        self._repositories: list[str] = []

    def scan(self, ignore: IgnoreRules) -> Scan:
        if ignore is not self._pruned_by:
            self._pruned = []
            self._pruned_by = ignore
        while True:
            # A scan that finds new ignored folders or repositories changes what the next one asks for.
            pruned = self._pruned
            asked_about = self._repositories
            found, repositories, time, whole = self._find()
            if ignore.learning:
                self._learn(ignore, found)
            stamps: dict[str, Stamp] = {}
            ignored: dict[str, Stamp] = {}
            for path, stamp in found.items():  # a folder comes before what is in it
                folder = path.rpartition("/")[0]
                if not folder or stamps.get(folder, UNREADABLE) != UNREADABLE:
                    if ignore(path, stat.S_ISDIR(stamp.mode)):
                        ignored[path] = stamp
                    else:
                        stamps[path] = stamp
            self._remember(ignored)
            if len(stamps) + len(ignored) > disk.MAX_PATHS or (not whole and self._pruned == pruned):
                raise disk.too_many_paths(self.path)
            if whole and self._repositories == asked_about:
                return Scan(stamps, ignored, repositories, time)

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        def weight(path: str) -> str:  # large files take up a command sooner, which bounds its output
            return word(path) + " " * (files[path].size * self.remote.max_command // _BYTES_A_CALL)

        for batch in batches(self.remote, files, weight):
            output = self.shell(f"TAR_OPTIONS=--no-unquote tar -cf - {' '.join(map(word, batch))}")
            try:
                with tarfile.open(fileobj=io.BytesIO(output), mode="r:") as archive:
                    for member in archive:
                        path = member.name.removeprefix("./")
                        if path not in files or member.size > limit:
                            continue
                        if member.issym():
                            yield path, os.fsencode(member.linkname)
                        elif (member.isfile() or member.islnk()) and (file := archive.extractfile(member)):
                            data = file.read()
                            if files[path] == UNREADABLE or len(data) == files[path].size:
                                yield path, data
            except tarfile.TarError as error:
                if output:
                    raise WorkspaceError(f"could not read files in {self.path}: {error}") from error

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        remote = self.remote
        if not operations:
            _run(remote, f"rm -rf {STAGING}")
            return set()
        bundle = _bundle(operations, contents)
        try:
            _upload(remote, bundle, f"{STAGING}/upload", first=f"rm -rf {STAGING} && mkdir -m 700 {STAGING}")
            unpack = f"(cd {STAGING} && {_UNPACK} < upload | tar -xmf - && rm upload)"
            output = _run(remote, f"{unpack} && sh {STAGING}/script && rm -rf {STAGING}")
        except (OSError, WorkspaceError):
            call(remote, f"cd {shlex.quote(remote.path)} && rm -rf {STAGING}")
            raise
        skipped = (
            line.removeprefix("skipped ") for line in output.split("\n") if line.startswith("skipped ")
        )
        return {operations[int(number)].path for number in skipped}

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        touched = set()
        for batch in batches(self.remote, paths, word):
            output = os.fsdecode(self.shell(_NEWEST.format(paths=" ".join(map(word, batch)))))
            for path, lines in zip(batch, output.split("\0"), strict=False):
                records = (line.partition("|") for line in lines.split("\n"))
                names = {name for changed, _, name in records if _time(changed) > time}
                imports = {name for name in names if name.endswith("/__pycache__")}
                if names - imports - {name.rpartition("/")[0] for name in imports}:
                    touched.add(path)
        return touched

    def in_use(self, files: dict[str, Stamp], by_others: bool) -> set[str]:
        device, *lines = os.fsdecode(self.shell(_OPEN_FOR_WRITING)).split("\n")
        opened = set(lines)
        return {path for path, stamp in files.items() if f"{device}:{stamp.inode}" in opened}

    def shell(self, script: str, data: bytes = b"") -> bytes:
        encoded = base64.b64encode(data).decode()
        if len(encoded) + len(script) > room(self.remote):
            file = shlex.quote(os.fsdecode(call(self.remote, "mktemp")[1]).strip())
            _upload(self.remote, gzip.compress(os.fsencode(script)), file)
            _upload(self.remote, gzip.compress(data), f"{file}.input")
            script = f'{_UNPACK} < {file}.input | sh -c "$( {_UNPACK} < {file})"; rm -f {file} {file}.input'
        elif data:
            script = f"echo {encoded} | base64 -d | {{\n{script}\n}}"
        code, output = call(
            self.remote, f"cd {shlex.quote(self.path)} || exit 97\nexport TZ=UTC0 LC_ALL=C\n{script}"
        )
        if code == 97:
            raise WorkspaceError(f"the remote workspace {self.path} is gone")
        return output

    def _find(self) -> tuple[dict[str, Stamp], dict[str, str], int, bool]:
        pruned = " -o ".join([*(f"-name {name}" for name in sorted(ALWAYS)), *self._pruned])
        repositories = " ".join(word(path.removesuffix("/.git")) for path in self._repositories)
        lines = 2 * disk.MAX_PATHS
        output = self.shell(_FORMAT + _SCAN.format(pruned=pruned, repositories=repositories, lines=lines))
        preamble, *records = os.fsdecode(output.removesuffix(b"\n")).split("\n//")
        end = None
        if records and records[-1].startswith("end "):
            end = records.pop()
        if not records or end not in (None, "end 0", "end 1"):  # 1 is for a path that was unreadable, or went
            raise WorkspaceError(f"could not list {self.path}: `find` or `stat` failed")
        time, user, versions = preamble.split("\n", 2)
        found = {}
        for record in records[1:]:  # the first is the workspace itself
            mode, size, changed, modified, inode, owner, path = record.split("|", 6)
            text = modified.partition(" ")[2]
            stamp = Stamp(int(mode, 16), int(size), _time(changed), _time(modified), int(inode), text)
            needed = 0o500 if owner == user else 0o005
            unreadable = user != "0" and stat.S_ISDIR(stamp.mode) and stamp.mode & needed != needed
            found[path.removeprefix("./")] = UNREADABLE if unreadable else stamp
        pairs = zip([".git", *self._repositories], versions.split("\0"), strict=False)
        named = {name: digest(os.fsencode(version)) for name, version in pairs if version}
        return found, named, _time(time), end is not None

    def _learn(self, ignore: IgnoreRules, found: dict[str, Stamp]) -> None:
        ignore.paths |= {path.rpartition("/")[0] for path in found if path.endswith(f"/{VENV_MARK}")}
        files = [RULE_FILE, *(path for path in found if path.endswith(f"/{RULE_FILE}"))]
        for path, data in self.read(dict.fromkeys(files, UNREADABLE), disk.MAX_FILE_SIZE):
            ignore.learn(path.rpartition("/")[0], data)

    def _remember(self, ignored: dict[str, Stamp]) -> None:
        """The next scan stays out of as many ignored folders as its command has room to name."""
        repositories = sorted(path for path in ignored if path.endswith("/.git"))
        folders = [path for path in ignored if stat.S_ISDIR(ignored[path].mode)]
        tests = [
            "-path " + word(re.sub(r"[*?[\\]", r"\\\g<0>", path))
            for path in sorted(folders, key=lambda path: (path.count("/"), path))
            if path.rpartition("/")[2] not in ALWAYS
        ]
        self._repositories = next(batches(self.remote, repositories, lambda path: word(path) * 4), [])
        self._pruned = next(batches(self.remote, tests, lambda test: f"{test} -o" * 2), [])


def _time(text: str) -> int:
    """Nanoseconds from stat's `%Z %z`: the first gives the seconds, and the second their fraction."""
    found = re.match(r"(\d+)(?: [^.]{19}\.(\d{9}))?", text)
    if not found:
        return 0
    return int(found[1]) * disk.SECOND + int(found[2] or 0)


_PRELUDE = """export TZ=UTC0 LC_ALL=C
folder() { [ -d "$1" ] && [ ! -L "$1" ]; }
absent() { [ ! -e "$1" ] && [ ! -L "$1" ]; }
same() { [ "$(stat -c '%s %y %i' "$1" 2>/dev/null)" = "$2" ]; }
own() { chown -h "$(stat -c %u:%g "$2")" "$1" 2>/dev/null; :; }
forget() { if folder "$1"; then rm -f "$1/$2"*.pyc; rmdir "$1"; fi 2>/dev/null; :; }
"""


def _run(remote: Remote, script: str) -> str:
    code, output = call(remote, f"exec 2>&1; cd {shlex.quote(remote.path)} && {{\n{script}\n}}")
    if code:
        raise OSError(f"in {remote.path}: {quote(os.fsdecode(output))}")
    return os.fsdecode(output)


def _upload(remote: Remote, data: bytes, file: str, first: str = ":") -> None:
    """Append `data` to a file as base64, in pieces that fit in a command, after running `first`."""
    encoded = base64.b64encode(data).decode()
    size = room(remote)
    for at in range(0, len(encoded), size):
        _run(remote, f"{first} && echo {encoded[at : at + size]} >> {file}")
        first = ":"


def _bundle(operations: list[Operation], contents: Contents) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tarfile.GNU_FORMAT, compresslevel=6) as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))

        for number, (verb, _, entry, _) in enumerate(operations):
            if verb == "put" and entry.kind == "file":
                add(str(number), contents(entry.digest))
        lines = (_line(number, operation, contents) for number, operation in enumerate(operations))
        add("script", os.fsencode(_PRELUDE + "\n".join(lines)))
    return buffer.getvalue()


def _line(number: int, operation: Operation, contents: Contents) -> str:
    verb, path, entry, seen = operation
    folder, _, name = path.rpartition("/")
    target = word(path)
    staged = f"{STAGING}/{number}"
    skipped = f"echo skipped {number}"
    tests = [f"folder {word(parent)}" for parent in parents(path)]
    if verb != "put" and entry.kind == "folder":
        tests.append(f"folder {target}")
    elif seen:
        tests.append(f"same {target} '{seen.size} {seen.modified_text} {seen.inode}'")
    else:
        tests.append(f"absent {target}")

    steps = []
    if name.endswith(".py"):
        steps.append(f"forget {word(f'{folder}/__pycache__')} {shlex.quote(name.removesuffix('py'))}")
    if verb == "chmod":
        steps.append(f"chmod 0{entry.mode:04o} {target}")  # five digits, or a folder keeps its set-id bits
    elif verb == "remove" and has_content(entry):
        steps.append(f"rm -f {target}")
    elif verb == "remove":
        steps.append(f"{{ rmdir {target} 2>/dev/null || {skipped}; }}")
    else:
        if entry.kind == "link":
            steps.append(f"ln -s -- {shlex.quote(os.fsdecode(contents(entry.digest)))} {staged}")
        elif entry.kind == "folder":
            steps.append(f"mkdir -m 700 {staged}")
        like = target if seen else word(folder)
        steps.append(f"own {staged} {like}")
        if entry.kind == "file":
            steps.append(f"chmod 0{entry.mode:04o} {staged}")
        steps.append(f"mv -f {staged} {target}")
    return f"if {' && '.join(tests)}; then {' && '.join(steps)} || exit; else {skipped}; fi"
