"""What a restore cannot bring back: changes to left-out paths, and to the state of Git."""

import stat
from typing import NamedTuple

from guardrail.workspace import git
from guardrail.workspace.files import WorkingTree
from guardrail.workspace.ignore import ALWAYS, CACHES
from guardrail.workspace.tree import Changes, digest, has_content

# Left-out files within these limits are hashed at the start, so that a copy of one can be recognised.
_MAX_HASHED_FILES = 200
_MAX_HASHED_SIZE = 100_000


class LeftBehind(NamedTuple):
    paths: set[str]  # changed since the checkpoint, and cannot be restored
    head_moved: bool
    only_copies: set[str]  # captured files that may be all that is left of a left-out file


def record_start(files: WorkingTree) -> None:
    """Note what `left_behind` compares with."""
    scan = files.view.scan
    small = [
        path
        for path, stamp in scan.ignored.items()
        if stat.S_ISREG(stamp.mode) and 0 < stamp.size <= _MAX_HASHED_SIZE
    ]
    nearest = sorted(small, key=lambda path: (path.count("/"), path))[:_MAX_HASHED_FILES]
    contents = files.disk.read({path: scan.ignored[path] for path in nearest}, _MAX_HASHED_SIZE)
    files.store.set_note("left out", {path: digest(data) for path, data in contents})
    files.store.set_note("git", git.pending(files.disk, scan))


def left_behind(files: WorkingTree, changes: Changes, time: int) -> LeftBehind:
    """What stays if `changes` take the files that were just captured back to their state at `time`."""
    ignored, heads = files.store.surroundings(time)
    scan = files.view.scan
    changed = changed_left_out(files, ignored, time)
    head_moved = any(scan.heads.get(repository, head) != head for repository, head in heads.items())
    at_start, now = files.store.get_note("git") or {}, git.pending(files.disk, scan)
    in_git = {path for path in now if now[path] != at_start.get(path)}
    in_git |= {path for path in at_start.keys() - now.keys() if _name(path) == git.INDEX}
    return LeftBehind(changed | in_git, head_moved, _only_copies(files, changes, changed & ignored, time))


def changed_left_out(files: WorkingTree, earlier: set[str], time: int) -> set[str]:
    """The left-out paths that came, went or changed since `time`, when they were `earlier`."""
    now = set(files.view.scan.ignored)
    came_or_went = {path for path in earlier ^ now if _name(path) not in CACHES}
    stayed = sorted(path for path in earlier & now if _name(path) not in ALWAYS)
    return (came_or_went | files.disk.touched_since(stayed, time)) - files.ignore.own


def _only_copies(files: WorkingTree, changes: Changes, damaged: set[str], time: int) -> set[str]:
    """The files among `changes` that were copied or moved from the `damaged` left-out paths."""
    if not damaged:
        return set()
    hashes = files.store.get_note("left out") or {}
    lost = {hashes[path] for path in damaged if path in hashes}
    known = files.store.digests_until(time)
    found = set()
    for path in changes:
        entry = files.view.tree.get(path)
        if entry and has_content(entry):
            # Content that is older than the checkpoint, yet in no snapshot until then, was moved here.
            moved = entry.digest not in known and files.view.scan.stamps[path].modified < time
            if moved or entry.digest in lost:
                found.add(path)
    return found


def _name(path: str) -> str:
    return path.rpartition("/")[2]
