"""Who changed what in a workspace, and so what going back to a snapshot should give."""

import re
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.errors import Held, WorkspaceError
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
from guardrail.workspace.saves import add_agent_position
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.tree import (
    FOLDER,
    Changes,
    Tree,
    TreeEntry,
    apply,
    difference,
    digest,
    is_folder,
    parents,
)
from guardrail.workspace.writes import ANYTHING, NOTHING, Writes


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

    def add_copy(self, time: int, made_at: int, git: GitStates) -> None:
        self._store.add_record("copy", time, [made_at, git])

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

    def has_others_edits(self, since: int, until: int) -> bool:
        return bool(
            self._store.records("others' files", self.edits_known_at(since), self.edits_known_at(until))
        )

    def with_others_edits(self, tree: Tree, since: int, until: int | None = None) -> Combined:
        """`tree`, which is of the snapshot at `since`, with the later edits that are not the agent's."""
        combined = dict(tree)
        edited: set[str] = set()
        conflicts: set[str] = set()
        until = until and self.edits_known_at(until)
        for files in self._store.records("others' files", self.edits_known_at(since), until):
            for path, entries in files.items():
                before, after = (TreeEntry(*entry) if entry else None for entry in entries)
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
        conflicts |= _mend_folders(combined, tree, edited)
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
            self._log.add_copy(self.taken_at, self._made_at, self._original | self.git)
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
                state = Repository(self.files.disk.shell, name).read()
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


def _mend_folders(tree: Tree, original: Tree, edited: Collection[str]) -> set[str]:
    """Give each path in `tree` the folders above it. Returns the files that are in the way of one."""
    in_the_way = set()
    for path in list(tree) if edited else ():
        for parent in parents(path):
            if parent not in tree:
                tree[parent] = original[parent] if is_folder(original.get(parent)) else FOLDER
            elif not is_folder(tree[parent]):
                in_the_way.add(parent)
                tree.pop(path, None)
    return in_the_way
