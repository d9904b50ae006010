"""Plans a restore: what to write in the files and in Git, what has to stay, and when it is not safe."""

import stat
from collections.abc import Collection
from typing import NamedTuple

from guardrail.errors import Held
from guardrail.util.text import first_few, quote
from guardrail.workspace.change_log import ChangeLog
from guardrail.workspace.claim import others_writes
from guardrail.workspace.files import WorkingTree
from guardrail.workspace.git import (
    BRANCH,
    REMOTE,
    GitChange,
    GitState,
    GitStates,
    Repository,
    changed_keys,
    short_name,
    with_keys_from,
)
from guardrail.workspace.tree import Changes, difference, digest, has_content, leaves

# Left-out files within these limits are hashed at the start, so that a copy of one can be recognised.
_MAX_HASHED_FILES = 200
_MAX_HASHED_SIZE = 100_000


class RestorePlan(NamedTuple):
    changes: Changes
    leave: set[str]  # those of the changes that must not be written
    git: dict[str, GitChange]
    not_restored: set[str]  # what changed too, and stays as it is: left-out paths, and refs in words
    kept: set[str]  # the paths that others have edited


def plan_restore(
    files: WorkingTree, run_id: str, git: GitStates, id: str, time: int, from_copy: bool
) -> RestorePlan:
    """The way from the files just captured, and from `git`, to the snapshot `id` that was taken at `time`.

    The edits that others have made since then stay. Raises `Held` if they cannot.
    """
    log = ChangeLog(files.store)
    since = log.edits_known_at(time)
    combined = log.with_others_edits(files.store.tree(id), time)
    changes = difference(files.view.tree, combined.tree)
    leave = files.in_use(changes, by_others=True)
    if conflicts := sorted(combined.conflicts.intersection(changes) - leave):
        names = first_few(conflicts, 3, quote)
        raise Held(f"someone else changed {names} too, and the two changes cannot be separated")

    if not from_copy:
        _require_no_other_agent(files, run_id, changes, log.unsure_since(time), since)

    if not log.git_at(time):
        for name, head in files.store.heads_at(time).items():
            if name in git and git[name].commit not in head:
                raise Held("HEAD has moved since that point, at which an older guardrail took the snapshot")
    git_changes, not_restored = plan_git(files, git, log.git_with_others_changes(time))
    for name, change in git_changes.items():
        repository = Repository(files.disk.shell, name)
        if not from_copy:  # whose objects are still to be fetched
            repository.require_objects(change.after, change.before)
            repository.require_only_agents_commits(change.before, change.after)
        repository.require_safe(change.before, change.after)

    ignored = files.store.left_out_at(since)
    left_out = files.changed_left_out(ignored, since)
    leave |= _only_copies(files, changes, left_out & ignored, since)
    return RestorePlan(changes, leave, git_changes, not_restored | left_out, combined.edited)


def _require_no_other_agent(
    files: WorkingTree, run_id: str, changes: Changes, unsure: set[str], since: int
) -> None:
    """Where another agent has worked too, only the changes that are surely this one's may be taken back."""
    root = files.disk.path
    if not changes or files.disk.machine or files.is_copy:
        return
    theirs = others_writes(run_id, root, since)
    if theirs is None:
        return
    if contested := leaves((unsure | theirs.paths_in(root, changes)).intersection(changes)):
        raise Held(
            f"another agent works in this folder, and may have changed {first_few(contested, 3, quote)}"
        )


def plan_git(files: WorkingTree, git: GitStates, wanted: GitStates) -> tuple[dict[str, GitChange], set[str]]:
    """The change to each repository that needs one, and in words the refs that differ and have to stay."""
    changes = {}
    stay = wanted.keys() - git.keys()
    own_branches = files.store.get_note("own branches") or {}
    for name in sorted(wanted.keys() & git.keys()):
        now = git[name]
        repository = Repository(files.disk.shell, name)
        target = _within_reach(repository, now, wanted[name], own_branches.get(name, ()))
        if target != now:
            changes[name] = GitChange(now, target)
        for ref in changed_keys(target.refs, wanted[name].refs):
            if not ref.startswith(REMOTE):
                stay.add(_in_words(ref) + repository.place)
    return changes, stay


def note_own_branches(files: WorkingTree, changes: dict[str, GitChange], git: GitStates) -> None:
    """Attempts take turns on the branch they start from and on those they make, so these may move."""
    own = files.store.get_note("own branches") or {}
    for name, state in git.items():
        moved = changed_keys(changes[name].before.refs, changes[name].after.refs) if name in changes else []
        own[name] = sorted({*own.get(name, ()), state.head, *moved})
    files.store.set_note("own branches", own)


def _within_reach(repository: Repository, now: GitState, wanted: GitState, own: Collection[str]) -> GitState:
    """As much of `wanted` as the guard may write: no other branch, tag or stash, and nothing outside."""
    refs = []
    for ref in changed_keys(now.refs, wanted.refs):
        made_or_deleted = (ref in now.refs) != (ref in wanted.refs)
        if ref.startswith(BRANCH) and (made_or_deleted or ref == wanted.head or ref in own):
            refs.append(ref)
    if refs:
        in_use = repository.branches_in_other_worktrees(now)
        refs = [ref for ref in refs if ref not in in_use or ref == wanted.head]
    paths = [path for path in changed_keys(now.staged, wanted.staged) if path.startswith(now.prefix)]
    return wanted._replace(
        refs=with_keys_from(now.refs, wanted.refs, refs),
        staged=with_keys_from(now.staged, wanted.staged, paths),
        prefix=now.prefix,
    )


def _in_words(ref: str) -> str:
    if ref == "refs/stash":
        return "the Git stash"
    return f"the Git {'branch' if ref.startswith(BRANCH) else 'tag'} {short_name(ref)}"


def hash_left_out_files(files: WorkingTree) -> None:
    """At the start: note the contents of small left-out files, such as `.env`."""
    ignored = files.view.scan.ignored
    small = [
        path
        for path, stamp in ignored.items()
        if stat.S_ISREG(stamp.mode) and 0 < stamp.size <= _MAX_HASHED_SIZE
    ]
    nearest = sorted(small, key=lambda path: (path.count("/"), path))[:_MAX_HASHED_FILES]
    contents = files.disk.read({path: ignored[path] for path in nearest}, _MAX_HASHED_SIZE)
    files.store.set_note("left out", {path: digest(data) for path, data in contents})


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
