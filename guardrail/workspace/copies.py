"""Isolated copies of a workspace, for branches that run at once."""

import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from guardrail.errors import WorkspaceError
from guardrail.workspace import git
from guardrail.workspace.claim import remove_tree
from guardrail.workspace.disk import settled
from guardrail.workspace.files import FolderState, WorkingTree
from guardrail.workspace.ignore import CACHES, IgnoreRules
from guardrail.workspace.local import LocalDisk, create, open_folder, walk
from guardrail.workspace.remote import Remote, RemoteDisk, call
from guardrail.workspace.tree import is_folder

# A left-out path within both limits is copied. A larger one is shared through a link.
MAX_COPIED_PATHS = 1000
MAX_COPIED_BYTES = 100_000_000


def make_copy(original: WorkingTree, id: str, folder: Path) -> tuple[WorkingTree, Callable[[], None]]:
    """The copy, and the way to remove it. A local one is made in `folder`."""
    if isinstance(original.disk, RemoteDisk):
        return _remote_copy(original, original.disk.remote, id)
    holder = Path(tempfile.mkdtemp(prefix="copy-", dir=folder))
    try:
        return _local_copy(original, id, holder / Path(original.disk.path).name), lambda: remove_tree(holder)
    except BaseException:
        remove_tree(holder)
        raise


def _local_copy(original: WorkingTree, id: str, root: Path) -> WorkingTree:
    root.mkdir()
    tree, fd = original.store.tree(id), open_folder(str(root))
    try:
        for path, entry in sorted(tree.items()):
            if entry.kind != "skipped":
                create(fd, path, entry, original.store.content)
    finally:
        os.close(fd)
    skipped = {path for path, entry in tree.items() if entry.kind == "skipped"}
    ignored = original.view.scan.ignored - original.ignore.own - tree.keys()
    for path in skipped | ignored:
        folder, _, name = path.rpartition("/")
        if name not in CACHES and (not folder or is_folder(tree.get(folder))):
            _copy_left_out(Path(original.disk.path, path), root / path, root)
    for path in sorted((path for path in tree if is_folder(tree[path])), reverse=True):
        (root / path).chmod(tree[path].mode)
    rules = original.ignore
    ignore = IgnoreRules(rules.patterns, rules.files, rules.paths | skipped | ignored)
    scan = (disk := LocalDisk(root)).scan(ignore)  # we wrote these files, so there is no need to read them
    fresh = frozenset(path for path, stamp in scan.stamps.items() if not settled(stamp[2], scan.time))
    return WorkingTree(
        disk, ignore, original.limit, original.store, FolderState(id, tree, scan, fresh), is_copy=True
    )


def _copy_left_out(source: Path, target: Path, root: Path) -> None:
    found = list(islice(walk(str(source)), MAX_COPIED_PATHS + 1))
    if source.name == ".git":
        with suppress(FileNotFoundError):
            git.copy_repository(source, target, root)
    elif len(found) > MAX_COPIED_PATHS or sum(each.st_size for each in found) > MAX_COPIED_BYTES:
        target.symlink_to(source)
    elif source.is_dir() and not source.is_symlink():
        if os.access(source, os.R_OK | os.X_OK):
            skip = shutil.ignore_patterns(*CACHES)
            shutil.copytree(source, target, symlinks=True, ignore=skip, copy_function=_copy_file)
    else:
        _copy_file(str(source), str(target))


def _copy_file(source: str, target: str) -> None:
    with suppress(FileNotFoundError, PermissionError):
        if stat.S_IFMT(os.lstat(source).st_mode) in (stat.S_IFREG, stat.S_IFLNK):
            shutil.copy2(source, target, follow_symlinks=False)


def _remote_copy(original: WorkingTree, remote: Remote, id: str) -> tuple[WorkingTree, Callable[[], None]]:
    code, output = call(remote, "mktemp -d")
    if code or not (holder := os.fsdecode(output).strip()):
        raise WorkspaceError("a copy needs a temporary folder that the command runner can write to")

    def remove() -> None:
        call(remote, f"chmod -R u+rwx {shlex.quote(holder)}; rm -rf {shlex.quote(holder)}")

    try:
        root = f"{holder}/{PurePosixPath(remote.path).name}"
        if call(remote, f"cp -a {shlex.quote(remote.path)} {shlex.quote(root)}")[0]:
            raise WorkspaceError(
                f"could not copy {remote.path} to {holder}, which must last between commands"
            )
        view = FolderState(original.view.id, original.view.tree)
        disk = RemoteDisk(replace(remote, path=root))
        files = WorkingTree(disk, original.ignore, original.limit, original.store, view, is_copy=True)
        files.go_to(id, lambda _: None)
    except BaseException:
        remove()
        raise
    return files, remove
