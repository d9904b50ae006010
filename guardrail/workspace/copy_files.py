"""Where the files of a copy are, and their snapshots."""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from guardrail.workspace.disk import MAX_SAVED_FILE_SIZE, Disk, Operation, Scan, Stamp
from guardrail.workspace.files import FolderState, WorkingTree, read_state
from guardrail.workspace.ignore import IgnoreRules, OnlyPaths
from guardrail.workspace.tree import Changes, Contents, Tree, digest, has_content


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
        spellings = [os.path.normpath(whole)]
        if os.path.isabs(target):
            spellings.append(os.path.realpath(target))
        for spelling in map(PurePosixPath, spellings):
            if spelling.is_relative_to(self.origin):
                return str(self.top / spelling.relative_to(self.origin)) if os.path.isabs(target) else target
        return whole


class CopyDisk:
    """The folder of a copy. Its links point where they should for the copy, and read as in the original."""

    def __init__(self, disk: Disk, place: Place):
        self.path = disk.path
        self.machine = disk.machine
        self._disk = disk
        self._place = place
        self._targets: dict[tuple[str, bytes], bytes] = {}  # the original target of each changed link

    def scan(self, ignore: IgnoreRules) -> Scan:
        return self._disk.scan(ignore)

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        return self._disk.touched_since(paths, time)

    def in_use(self, files: dict[str, Stamp], by_others: bool) -> set[str]:
        return self._disk.in_use(files, by_others)

    def shell(self, script: str, data: bytes = b"") -> bytes:
        return self._disk.shell(script, data)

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

    def __init__(self, original: WorkingTree, disk: Disk, place: Place, base: str, left_out: set[str]):
        rules = original.ignore
        ignore = IgnoreRules(rules.patterns, rules.files, rules.paths | left_out, rules.own, rules.tracked)
        super().__init__(CopyDisk(disk, place), ignore, original.limit, original.store, FolderState(), True)
        self.base = base
        self._left_out = left_out
        self._made_at = 0

    def begin(self, view: FolderState, made_at: int) -> None:
        """Go on from a first view. What changed after the time `made_at` is the work of the copy's user."""
        self.view = view
        self._made_at = made_at

    def left_out_changes(self) -> set[str]:
        """The paths that were changed in this copy, and that its snapshots do not hold."""
        first = self.store.tree(self.base)
        now = self.capture().tree
        skipped = {
            path for path, entry in now.items() if entry.kind == "skipped" and first.get(path) != entry
        }
        return self.changed_left_out(self._left_out, self._made_at) | skipped

    def capture_left_out(self, paths: set[str]) -> tuple[Changes, Tree]:
        """Store the files written here at or under `paths`. Returns them, and a tree that has them."""
        stamps = self.disk.scan(OnlyPaths(paths, recursive=True)).stamps
        written = [path for path, stamp in stamps.items() if stamp.changed > self._made_at]
        with self.store.writing():
            keep = self.store.add_content
            tree = read_state(self.disk, OnlyPaths(written), MAX_SAVED_FILE_SIZE, FolderState(), keep)[0].tree
        return {path: entry for path, entry in tree.items() if has_content(entry)}, tree
