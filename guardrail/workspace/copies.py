"""Isolated copies of a workspace, for branches that run at once."""

import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from guardrail.errors import WorkspaceError
from guardrail.workspace.claim import remove_tree
from guardrail.workspace.disk import MAX_SAVED_FILE_SIZE, Disk, Operation, Scan, Stamp, settled
from guardrail.workspace.files import FolderState, WorkingTree, plan, read_state
from guardrail.workspace.ignore import CACHES, IgnoreRules, OnlyPaths
from guardrail.workspace.local import LocalDisk, create, open_folder, walk
from guardrail.workspace.remote import Remote, RemoteDisk, call
from guardrail.workspace.tree import Changes, Contents, Tree, digest, has_content, is_folder

# A left-out path within both limits is copied. A larger one is shared through a link.
MAX_COPIED_PATHS = 1000
MAX_COPIED_BYTES = 100_000_000


# Run in a copy. The `.git` file above it ends Git's search for a repository. A `.git` inside it is removed if
# it leads out of the copy, and otherwise loses its pointers to other working trees.
_ISOLATE = r"""echo 'gitdir: /guardrail/this-copy-has-no-repository' > ../.git || exit 0
top=$(pwd -P)
find . -name .git -prune | while IFS= read -r dot; do
  case $dot in ./.git | ./*/.git) ;; *) continue ;; esac
  target=.git
  [ -f "$dot" ] && target=$(sed -n 's/^gitdir: //p' "$dot")
  folder=$(cd "${dot%/*}" && cd "$target" && pwd -P)
  case $folder in "$top"/*) ;; *) rm -f "$dot"; continue ;; esac
  if [ -e "$folder/commondir" ] || [ -L "$folder/refs" ]; then rm -rf "$dot"; continue; fi
  rm -rf "$folder/worktrees"
  for file in "$folder/config" "$folder/config.worktree"; do
    [ -f "$file" ] && grep -iv '^[[:space:]]*worktree *=' "$file" > "$file.new" && mv "$file.new" "$file"
  done
done
echo isolated"""


def isolate(copy: Disk) -> None:
    """Keep Git commands that run in a copy from reaching any repository outside it."""
    if not copy.shell(_ISOLATE).endswith(b"isolated\n"):
        raise WorkspaceError(f"could not separate the copy {copy.path} from other repositories")


def copy_repository(dot_git: Path, copy: Path) -> None:
    """Give a copy a repository of its own, which borrows the original's objects and cannot change it."""
    if not dot_git.is_dir():
        shutil.copyfile(dot_git, copy)
        return

    def shared(folder: str, names: list[str]) -> list[str]:
        if "HEAD" not in names or "objects" not in names:
            return [name for name in names if name.endswith((".lock", ".ipc"))]
        info = copy / Path(folder).relative_to(dot_git) / "objects" / "info"
        info.mkdir(parents=True)
        (info / "alternates").write_bytes(os.fsencode(Path(folder, "objects")) + b"\n")
        return ["objects", "lfs", "worktrees", *(name for name in names if name.endswith((".lock", ".ipc")))]

    shutil.copytree(dot_git, copy, ignore=shared, ignore_dangling_symlinks=True, dirs_exist_ok=True)


class CopyDisk:
    """The folder of a copy. Its links point where they should for the copy, and read as in the original."""

    def __init__(self, disk: Disk, original: str):
        self._disk, self._original = disk, original
        self.path, self.machine = disk.path, disk.machine
        self.remote = disk.remote if isinstance(disk, RemoteDisk) else None
        self._targets: dict[tuple[str, bytes], bytes] = {}  # the original target of each changed link

    def scan(self, ignore: IgnoreRules) -> Scan:
        return self._disk.scan(ignore)

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        return self._disk.touched_since(paths, time)

    def in_use(self, files: dict[str, Stamp], by_others: bool) -> set[str]:
        return self._disk.in_use(files, by_others)

    def shell(self, script: str, data: bytes = b"") -> bytes:
        return self._disk.shell(script, data)

    def link_target(self, path: str, target: str) -> str:
        """A link into the original leads into the copy. A relative link to the outside still gets there."""
        place = os.path.join(self._original, os.path.dirname(path), target)
        spellings = [os.path.normpath(place)]
        if os.path.isabs(target) and not self.machine:
            spellings.append(os.path.realpath(target))
        for spelling in map(PurePosixPath, spellings):
            if spelling.is_relative_to(self._original):
                inside = self.path / spelling.relative_to(self._original)
                return str(inside) if os.path.isabs(target) else target
        return place

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        root = os.fsencode(self.path)
        for path, data in self._disk.read(files, limit):
            if stat.S_ISLNK(files[path].mode):
                if (path, data) in self._targets:
                    data = self._targets[path, data]
                elif (data + b"/").startswith(root + b"/"):
                    data = os.fsencode(self._original) + data.removeprefix(root)
            yield path, data

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        targets: dict[str, bytes] = {}

        def for_copy(operation: Operation) -> Operation:
            if operation.verb != "put" or operation.entry.kind != "link":
                return operation
            original = contents(operation.entry.digest)
            target = os.fsencode(self.link_target(operation.path, os.fsdecode(original)))
            self._targets[operation.path, target], targets[digest(target)] = original, target
            return operation._replace(entry=operation.entry._replace(digest=digest(target)))

        return self._disk.write(
            list(map(for_copy, operations)), lambda name: targets.get(name) or contents(name)
        )


class WorkingCopy(WorkingTree):
    """A copy of a working tree at the snapshot `base`. `remove` deletes it."""

    def __init__(
        self, original: WorkingTree, disk: Disk, ignore: IgnoreRules, base: str, remove: Callable[[], None]
    ):
        self.links = CopyDisk(disk, original.disk.path)
        super().__init__(self.links, ignore, original.limit, original.store, FolderState(), is_copy=True)
        self.base, self.remove = base, remove
        self._first = self.view

    def finish(self) -> None:
        """Once the files are there, change the links and repositories that would lead to the original."""
        isolate(self.disk)
        view, content = self.view, self.store.content
        links: Tree = {}
        for path, entry in view.tree.items():
            target = os.fsdecode(content(entry.digest)) if entry.kind == "link" else ""
            if target and self.links.link_target(path, target) != target:
                links[path] = entry
        outdated = {path: entry._replace(digest="") for path, entry in links.items()}
        self.disk.write(plan(view._replace(tree=view.tree | outdated), dict(links)).operations, content)
        self._first = view._replace(scan=self.disk.scan(self.ignore))

    def left_out_changes(self) -> set[str]:
        """The paths that were changed in this copy, and that its snapshots do not hold."""
        first, now = self._first, self.capture()
        paths = self.changed_left_out(set(first.scan.ignored), first.scan.time)
        skipped = {path: entry for path, entry in now.tree.items() if entry.kind == "skipped"}
        return paths | {path for path, entry in skipped.items() if first.tree.get(path) != entry}

    def capture_left_out(self, paths: set[str]) -> tuple[Changes, Tree]:
        """Store the files written here at or under `paths`. Returns them, and a tree that has them."""
        stamps = self.disk.scan(OnlyPaths(paths, recursive=True)).stamps
        written = [path for path, stamp in stamps.items() if stamp.changed > self._first.scan.time]
        with self.store.writing():
            keep = self.store.add_content
            tree = read_state(self.disk, OnlyPaths(written), MAX_SAVED_FILE_SIZE, FolderState(), keep)[0].tree
        return {path: entry for path, entry in tree.items() if has_content(entry)}, tree


def make_copy(original: WorkingTree, id: str, folder: Path) -> WorkingCopy:
    """A copy of `original` at snapshot `id`. A local one is made in `folder`."""
    disk = original.disk
    holder = (
        _remote_folder(disk.remote) if isinstance(disk, RemoteDisk) else tempfile.mkdtemp("", "copy-", folder)
    )
    root = f"{holder}/{PurePosixPath(disk.path).name}"

    def remove() -> None:
        if isinstance(disk, RemoteDisk):
            call(disk.remote, f"chmod -R u+rwx {shlex.quote(holder)}; rm -rf {shlex.quote(holder)}")
        else:
            remove_tree(Path(holder))

    try:
        if isinstance(disk, RemoteDisk):
            copy = _remote_copy(original, disk.remote, id, root, remove)
        else:
            copy = _local_copy(original, id, Path(root), remove)
        copy.finish()
    except BaseException:
        remove()
        raise
    return copy


def _local_copy(original: WorkingTree, id: str, root: Path, remove: Callable[[], None]) -> WorkingCopy:
    root.mkdir()
    tree, fd = original.store.tree(id), open_folder(str(root))
    try:
        for path, entry in sorted(tree.items()):
            if entry.kind != "skipped":
                create(fd, path, entry, original.store.content)
    finally:
        os.close(fd)
    rules = original.ignore
    left_out = {path for path, entry in tree.items() if entry.kind == "skipped"}
    left_out |= original.view.scan.ignored.keys() - rules.own - tree.keys()
    ignore = IgnoreRules(rules.patterns, rules.files, rules.paths | left_out, tracked=rules.tracked)
    copy = WorkingCopy(original, LocalDisk(root), ignore, id, remove)
    for path in left_out:
        folder, _, name = path.rpartition("/")
        if name not in CACHES and (not folder or is_folder(tree.get(folder))):
            _copy_left_out(Path(original.disk.path, path), root / path, copy.links)
    for path in sorted((path for path in tree if is_folder(tree[path])), reverse=True):
        (root / path).chmod(tree[path].mode)
    scan = copy.disk.scan(ignore)  # we wrote these files, so there is no need to read them
    fresh = frozenset(path for path, stamp in scan.stamps.items() if not settled(stamp.changed, scan.time))
    copy.view = FolderState(id, tree, scan, fresh)
    return copy


def _copy_left_out(source: Path, target: Path, copy: CopyDisk) -> None:
    found = list(islice(walk(str(source)), MAX_COPIED_PATHS + 1))
    if source.name == ".git":
        with suppress(FileNotFoundError):
            copy_repository(source, target)
    elif len(found) > MAX_COPIED_PATHS or sum(each.st_size for each in found) > MAX_COPIED_BYTES:
        target.symlink_to(source)
    else:
        _copy_path(source, target, copy)


def _copy_path(source: Path, target: Path, copy: CopyDisk) -> None:
    with suppress(FileNotFoundError, PermissionError):
        if source.is_symlink():
            target.symlink_to(copy.link_target(os.path.relpath(target, copy.path), os.readlink(source)))
        elif source.is_file():
            shutil.copy2(source, target)
        elif source.is_dir():
            names = set(os.listdir(source)) - CACHES
            target.mkdir()
            for name in names:
                _copy_path(source / name, target / name, copy)
            shutil.copystat(source, target)


def _remote_folder(remote: Remote) -> str:
    code, output = call(remote, "mktemp -d")
    if code or not output.strip():
        raise WorkspaceError("a copy needs a temporary folder that the command runner can write to")
    return os.fsdecode(output).strip()


def _remote_copy(
    original: WorkingTree, remote: Remote, id: str, root: str, remove: Callable[[], None]
) -> WorkingCopy:
    if call(remote, f"cp -a {shlex.quote(remote.path)} {shlex.quote(root)}")[0]:
        raise WorkspaceError(f"could not copy {remote.path} to {root}, which must last between commands")
    copy = WorkingCopy(original, RemoteDisk(replace(remote, path=root)), original.ignore, id, remove)
    copy.view = FolderState(original.view.id, original.view.tree)
    if copy.put(copy.changes_to(id), copy.store.content, lambda _: None).changed:
        copy.capture()
    return copy
