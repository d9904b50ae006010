"""Writes a snapshot's files in a local folder.

`cp` copies the workspace's present files, since it is quick, clones where the file system can, and keeps the
times that build tools and bytecode rely on. Only what differs from the snapshot is written from the store.
"""

import glob
import os
import re
import stat
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace.claim import remove_tree
from guardrail.workspace.files import FolderState, WorkingTree, read_state
from guardrail.workspace.local import LocalDisk, create, open_folder
from guardrail.workspace.tree import Contents, Tree, difference, is_folder, parents

_OPTIONS = ["-cRPp", "-RPp"] if sys.platform == "darwin" else ["-RPp"]  # -c clones, or fails
_AT_ONCE = min(os.cpu_count() or 1, 4)
# The agent may delete what is being copied, and what the guard cannot read no check could read.
_HARMLESS = re.compile("No such file|Permission denied|not permitted|not supported|socket")


class Layout(NamedTuple):
    """A folder with the files that a workspace had at one time."""

    folder: Path
    tree: Tree
    times: dict[str, int]  # the time of modification, for each file that is known to be as in `tree`


class Period(NamedTuple):
    began: int
    ended: int


def look(files: WorkingTree) -> FolderState:
    """The files now. Unlike a snapshot, this changes nothing that the workspace remembers."""
    return read_state(files.disk, files.ignore, files.limit, files.view)[0]


def lay_out(files: WorkingTree, before: FolderState, folder: Path) -> Layout:
    """Copy the files that snapshots hold, with their bytecode. `before` is a recent look at them."""
    tree = {path: entry for path, entry in before.tree.items() if entry.kind != "skipped"}
    bytecode = {path for path in before.scan.ignored if os.path.basename(path) == "__pycache__"}
    left_out = (before.scan.ignored.keys() - bytecode) | (before.tree.keys() - tree.keys())
    mixed = {parent for path in left_out for parent in parents(path)} | {""}
    for path in mixed:
        (folder / path).mkdir(parents=True, exist_ok=True)
    whole = [path for path in (*tree, *bytecode) if path not in mixed and os.path.dirname(path) in mixed]
    copy_paths(files.disk.path, whole, folder)
    for path in mixed & tree.keys():
        (folder / path).chmod(tree[path].mode | stat.S_IRWXU)
        tree[path] = tree[path]._replace(mode=tree[path].mode | stat.S_IRWXU)

    stamps = before.scan.stamps
    after = look(files)
    if after.id != before.id or any(
        after.scan.stamps.get(path) != stamps[path] for path in tree if path not in mixed
    ):
        # Someone wrote meanwhile, so only reading tells what was copied.
        before = read_state(LocalDisk(folder), files.ignore, files.limit, FolderState())[0]
        tree = before.tree
        stamps = before.scan.stamps
    return Layout(folder, tree, {path: stamp.modified for path, stamp in stamps.items()})


def copy_paths(source: str, paths: Iterable[str], target: Path) -> None:
    """Copy paths, with all that is in them, from one folder to the same places in another."""
    groups = defaultdict(list)
    for path in paths:
        groups[os.path.dirname(path)].append(f"{source}/{path}")
    commands = []
    for folder, sources in groups.items():
        (target / folder).mkdir(parents=True, exist_ok=True)
        count = max(_AT_ONCE, len(sources) // 200)
        commands += [[*sources[n::count], f"{target / folder}/"] for n in range(min(count, len(sources)))]

    def run(command: list[str]) -> None:
        for options in _OPTIONS:
            env = os.environ | {"LC_ALL": "C"}
            done = subprocess.run(["cp", options, *command], capture_output=True, env=env)
            if done.returncode == 0:
                return
        errors = [line for line in os.fsdecode(done.stderr).splitlines() if not _HARMLESS.search(line)]
        if done.returncode < 0 or errors:
            raise WorkspaceError(errors[0].rpartition(": ")[2] if errors else "cp was interrupted")

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(run, commands))


def outdated(source: str, path: str, target: Path, copied: Period) -> Iterator[str]:
    """Bring an earlier copy of a folder up to date: remove what differs, and list what is to be copied again.

    A file that either side has written since it was `copied` differs, whatever its size and time say.
    """
    try:
        wanted = {entry.name: entry.stat(follow_symlinks=False) for entry in os.scandir(f"{source}/{path}")}
    except OSError:
        remove_tree(target / path)
        yield path
        return
    for entry in list(os.scandir(target / path)):
        has = entry.stat(follow_symlinks=False)
        want = wanted.get(entry.name)
        if want and want.st_mode == has.st_mode:
            if stat.S_ISDIR(has.st_mode):
                del wanted[entry.name]
                yield from outdated(source, f"{path}/{entry.name}", target, copied)
                continue
            untouched = want.st_ctime_ns < copied.began and has.st_ctime_ns < copied.ended
            if untouched and (want.st_size, want.st_mtime_ns) == (has.st_size, has.st_mtime_ns):
                del wanted[entry.name]
                continue
        if stat.S_ISDIR(has.st_mode):
            remove_tree(Path(entry.path))
        else:
            os.unlink(entry.path)
    yield from (f"{path}/{name}" for name in wanted)


def rewrite(folder: Path, layout: Layout, tree: Tree, now: FolderState, contents: Contents) -> None:
    """Turn a folder that shows `layout` into one that shows `tree`.

    A file keeps its time only if the workspace has it `now` with that content and time. Otherwise the
    workspace's build folders may hold something newer that was built from another version of it.
    """
    tree = {path: entry for path, entry in tree.items() if entry.kind != "skipped"}
    changes = difference(layout.tree, tree)
    for path, entry in tree.items():
        if entry.kind == "file" and not (
            now.tree.get(path) == entry and now.scan.stamps[path].modified == layout.times.get(path)
        ):
            changes[path] = entry
    folders = {parent for path in changes for parent in parents(path) if is_folder(layout.tree.get(parent))}
    read_only = {path for path in folders if layout.tree[path].mode & stat.S_IRWXU != stat.S_IRWXU}
    for path in sorted(read_only):
        (folder / path).chmod(stat.S_IRWXU)

    for path in sorted(changes, reverse=True):
        if not is_folder(layout.tree.get(path)):
            if path in layout.tree:
                (folder / path).unlink(missing_ok=True)
                _remove_bytecode(folder / path)
        elif not is_folder(changes[path]):
            remove_tree(folder / path)
    root = open_folder(str(folder))
    try:
        for path in sorted(changes):
            if path in tree:
                with suppress(FileExistsError):  # a folder that stays, or that was made for a mount
                    create(root, path, tree[path], contents)
    finally:
        os.close(root)
    for path in sorted(changes.keys() | read_only, reverse=True):
        if is_folder(tree.get(path)):
            (folder / path).chmod(tree[path].mode)


def _remove_bytecode(source: Path) -> None:
    """Python trusts bytecode whose source has the same size and second, as another version may."""
    cache = source.parent / "__pycache__"
    if source.suffix == ".py" and not cache.is_symlink():
        for file in cache.glob(f"{glob.escape(source.stem)}.*.pyc"):
            file.unlink()
