"""Who changed what in a workspace, and so what a restore writes, what it leaves, and when it is held."""

import re
import sqlite3
import stat
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.errors import Held, WorkspaceError
from guardrail.util.text import first_few, quote
from guardrail.workspace.effects import ANYTHING, NOTHING, Writes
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
    states_from_json,
    with_keys_from,
)
from guardrail.workspace.home import others_writes
from guardrail.workspace.saves import add_agent_position
from guardrail.workspace.snapshots import (
    Changes,
    SnapshotStore,
    Tree,
    TreeEntry,
    apply,
    difference,
    digest,
    entry_from_json,
    has_content,
    is_folder,
    leaves,
    mend_folders,
)

# Left-out files within these limits are hashed at the start, so that a copy of one can be recognised.
_MAX_HASHED_FILES = 200
_MAX_HASHED_SIZE = 100_000


class Combined(NamedTuple):
    """A snapshot, with the edits that others have made since."""

    tree: Tree
    edited: set[str]  # the paths of those edits
    conflicts: set[str]  # those of them that could not be combined, and are as in the snapshot


class ChangeLog:
    """The records that go with a workspace's snapshots. Each has the time of the snapshot that saw it.

    git            the state of each repository, whenever it changed
    others' files  the paths that the agent cannot have written, each before and after
    others' git    the same for repositories
    unsure         the paths that the agent can have written, though no call named them
    copy           for a snapshot of a copy: when the copy was made, and its repositories
    """

    def __init__(self, store: SnapshotStore):
        self._store = store

    def git_at(self, time: int) -> GitStates:
        if copy := self._copy_at(time):
            return states_from_json(copy[1])
        return states_from_json(self._store.last_record("git", time) or {})

    def edits_known_at(self, time: int) -> int:
        """The snapshot taken at `time` has the others' edits up to the time that this returns."""
        copy = self._copy_at(time)
        return int(copy[0]) if copy else time

    def unsure_since(self, time: int) -> set[str]:
        records = self._store.records("unsure", self.edits_known_at(time))
        return {path for paths in records for path in paths}

    def with_others_edits(self, tree: Tree, since: int, until: int | None = None) -> Combined:
        """`tree`, which is of the snapshot at `since`, with the later edits that are not the agent's."""
        combined = dict(tree)
        edited: set[str] = set()
        conflicts: set[str] = set()
        until = until and self.edits_known_at(until)
        for files in self._store.records("others' files", self.edits_known_at(since), until):
            for path, entries in files.items():
                before, after = map(entry_from_json, entries)
                edited.add(path)
                onto = combined.get(path)
                if onto == after:  # as when a person edits a file that the agent made, and then deletes it
                    conflicts.discard(path)
                elif onto == before or all(is_folder(entry) for entry in (before, after, onto) if entry):
                    apply(combined, {path: after})
                elif merged := self._merged(before, after, onto):
                    combined[path] = merged
                else:
                    conflicts.add(path)
        if edited:
            conflicts |= mend_folders(combined, tree)
        return Combined(combined, edited, conflicts)

    def git_with_others_changes(self, time: int) -> GitStates:
        """The repositories at `time`, with what others did in them since. It may raise `Held`."""
        states = self.git_at(time)
        for repositories in self._store.records("others' git", self.edits_known_at(time)):
            for name in repositories.keys() & states.keys():
                before, after = (GitState(*state) for state in repositories[name])
                state = states[name]
                refs = changed_keys(before.refs, after.refs)
                if before.position != after.position or state.head in refs:
                    raise Held("someone else has made a commit or a checkout since that point")
                pushed = [after.refs.get(ref) for ref in refs if ref.startswith(REMOTE)]
                if after.commit != state.commit and after.commit in pushed:
                    raise Held("someone else has pushed the commits since that point")
                staged = changed_keys(before.staged, after.staged)
                states[name] = state._replace(
                    refs=with_keys_from(state.refs, after.refs, refs),
                    staged=with_keys_from(state.staged, after.staged, staged),
                )
        return states

    def _copy_at(self, time: int) -> Any:
        return next(iter(self._store.records("copy", time - 1, time)), None)

    def _merged(
        self, before: TreeEntry | None, after: TreeEntry | None, onto: TreeEntry | None
    ) -> TreeEntry | None:
        """`onto` with the edit from `before` to `after`, or None if both changed the same lines."""
        if any(entry and entry.kind == "skipped" for entry in (before, after, onto)):
            return after  # a restore leaves such a path alone anyway
        if not (before and after and onto and before.kind == after.kind == onto.kind == "file"):
            return None
        mode = onto.mode if after.mode == before.mode else after.mode
        if after.digest == before.digest:
            return onto._replace(mode=mode)
        data = _merge_lines(self._store.content(entry.digest) for entry in (onto, before, after))
        if data is None:
            return None
        with self._store.writing():
            self._store.add_content(digest(data), data)
        return TreeEntry("file", mode, digest(data))


class Timeline:
    """Writes those records, for the snapshots of one folder: the workspace, or a copy of it."""

    def __init__(self, files: WorkingTree, made_at: int = 0, git: GitStates | None = None):
        """A copy has the others' edits up to the time `made_at`, and starts from the states `git`."""
        self.files = files
        self.taken_at = 0
        self._store = files.store
        self._log = ChangeLog(files.store)
        self._made_at = made_at
        self._original = git or {}
        self.git = {} if made_at else self._log.git_at(sys.maxsize)
        self._versions: dict[str, str] = {}  # as the scan gave them when `git` was read
        # The files and repositories as they were when it was last known who had changed what.
        self._known_id = files.view.id
        self._known_tree = files.view.tree
        self._known_git = self.git
        self._crashed = False
        if files.view.scan.time:
            self.record(None)
            self._known_git = self.git
            if not made_at:
                self._store.set_note("known", [self._known_id, self.taken_at])
        else:
            self._resume()

    def _resume(self) -> None:
        versions = self._store.get_note("suspended")
        self._store.set_note("suspended", None)
        self._crashed = versions is None  # so steps may have run that no snapshot saw
        self._versions = versions or {}
        if known := self._store.get_note("known"):
            if known[0] != self._known_id:
                self._known_id = known[0]
                self._known_tree = self._store.tree(known[0])
            self._known_git = self._log.git_at(known[1])

    def suspend(self) -> None:
        if not self._crashed:
            self._store.set_note("suspended", self._versions)

    def record(self, writes: Writes | None) -> None:
        """Record the files that were just captured. With `writes`, also record who changed what."""
        view = self.files.view
        self.taken_at = self._store.unique_time(view.scan.time)
        earlier = self.git
        self._read_git()
        if self._made_at:
            self._store.add_record("copy", self.taken_at, [self._made_at, self._original | self.git])
            return
        if self.git != earlier:
            self._store.add_record("git", self.taken_at, self.git)
        if writes is None:
            return
        if self._crashed:
            writes = ANYTHING
            self._crashed = False
        if (view.id, self.git) != (self._known_id, self._known_git):
            self._record_files(writes)
            self._record_repositories(writes)
            self._known_id = view.id
            self._known_tree = view.tree
            self._known_git = self.git
            self._store.set_note("known", [view.id, self.taken_at])

    def _read_git(self) -> None:
        versions = self.files.view.scan.repositories
        states = {}
        for name, version in versions.items():
            state = self.git.get(name)
            if version != self._versions.get(name):
                state = self.files.repository(name).read()
            if state:
                states[name] = state
        self.git = states
        self._versions = versions

    def _record_files(self, writes: Writes) -> None:
        changes = difference(self._known_tree, self.files.view.tree)
        unnamed = changes.keys() - writes.paths_in(self.files.disk.path, changes)
        if unnamed and writes.any_file:
            self._store.add_record("unsure", self.taken_at, sorted(unnamed))
        elif unnamed:
            edits = {path: (self._known_tree.get(path), changes[path]) for path in unnamed}
            self._store.add_record("others' files", self.taken_at, edits)

    def _record_repositories(self, writes: Writes) -> None:
        by_others = {}
        for name in self._known_git.keys() & self.git.keys():
            old = self._known_git[name]
            after = _by_others(old, self.git[name], writes)
            if after != old:
                by_others[name] = (old, after)
            if after.position != old.position:
                self._store.set_note("saves with git", [])
            elif self.git[name].position != old.position:
                self._note_position(name, self.git[name])
        if by_others:
            self._store.add_record("others' git", self.taken_at, by_others)

    def keep_positions_for(self, save: str) -> None:
        """From now on, note beside the save where the run itself puts HEAD."""
        self._store.set_note("saves with git", [*(self._store.get_note("saves with git") or ()), save])

    def _note_position(self, name: str, state: GitState) -> None:
        first = self._log.git_at(self._store.first_seen(self._store.get_note("start"))).get(name)
        own = (self._store.get_note("own branches") or {}).get(name, ())
        if state.head in own or (first and state.head not in first.refs):
            for save in self._store.get_note("saves with git") or ():
                add_agent_position(save, name, state)

    @contextmanager
    def restoring(self, changes: Changes, git: dict[str, GitChange]) -> Iterator[None]:
        """Around a restore: these changes are the guard's own, and any other is someone else's."""
        if git and not self._made_at:  # for the save of a fork, in case the process dies
            self.git = self.git | {name: change.after for name, change in git.items()}
            self._store.add_record("git", self._store.unique_time(self.taken_at), self.git)
            self._versions = {}
        try:
            yield
        except BaseException:
            self._crashed = True
            with suppress(WorkspaceError, OSError, sqlite3.Error):
                self.files.capture()
                self.record(ANYTHING)
            raise
        self._crashed = True  # until the next lines succeed; the restore itself has
        with suppress(WorkspaceError, OSError, sqlite3.Error):
            now = self.files.capture().tree
            known = self._known_tree
            # Where the path is as it was, the write was skipped.
            written = {path: entry for path, entry in changes.items() if now.get(path) != known.get(path)}
            self._known_id = ""
            self._known_tree = apply(dict(known), written)
            self._known_git = self.git
            self._crashed = False
            self.record(NOTHING)
            for name in git.keys() & self.git.keys():
                self._note_position(name, self.git[name])


def _by_others(old: GitState, new: GitState, writes: Writes) -> GitState:
    """`old` with those of the changes in `new` that are not the agent's."""
    if not writes.git:
        return new
    if writes.commands is None:
        return old
    words = set(re.split(r"""[\s'";&|()=]+""", writes.commands))
    added = [ref for ref in new.refs.keys() - old.refs.keys() if ref.startswith(BRANCH)]
    unnamed = [ref for ref in added if ref != new.head and short_name(ref) not in words]
    return old._replace(refs=with_keys_from(old.refs, new.refs, unnamed))


def _merge_lines(versions: Iterable[bytes]) -> bytes | None:
    """The three-way merge of one side, the base and the other side. None on a conflict, or without Git."""
    with tempfile.TemporaryDirectory() as folder:
        for number, data in enumerate(versions):
            Path(folder, str(number)).write_bytes(data)
        try:
            done = subprocess.run(["git", "merge-file", "-p", "0", "1", "2"], cwd=folder, capture_output=True)
        except FileNotFoundError:
            return None
    return None if done.returncode else done.stdout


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
        repository = files.repository(name)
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
        repository = files.repository(name)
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
        change = changes.get(name, GitChange(state, state))
        moved = changed_keys(change.before.refs, change.after.refs)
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
    if ref.startswith(BRANCH):
        return f"the Git branch {short_name(ref)}"
    return f"the Git tag {short_name(ref)}"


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
