"""A run's files: the workspace with its snapshots, restores and copies, as far as the policy needs one."""

import os
import shutil
import stat
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from guardrail.errors import InputError, WorkspaceError
from guardrail.trajectory.transcript import Checkpoint
from guardrail.util.log import logger
from guardrail.workspace import derived
from guardrail.workspace.copies import Copier, ToolCaches
from guardrail.workspace.disk import MAX_FILE_SIZE, SECOND, Scan, Stamp
from guardrail.workspace.effects import ANYTHING, NOTHING, Writes, between_calls, writes_of
from guardrail.workspace.files import FolderState, Restored, Tracker, WorkingTree, ignore_rules, open_disk
from guardrail.workspace.git import GitChange, GitStates, Repository
from guardrail.workspace.home import (
    FORMAT,
    RESUMABLE,
    FolderLock,
    Owner,
    claim,
    failing_as,
    note_step,
    require_format,
)
from guardrail.workspace.ignore import IgnoreRules, OnlyPaths
from guardrail.workspace.private import PrivateCopy, WorkingCopy
from guardrail.workspace.remote import Remote, Where
from guardrail.workspace.restore import (
    ChangeLog,
    Timeline,
    hash_left_out_files,
    note_own_branches,
    plan_git,
    plan_restore,
)
from guardrail.workspace.sandbox import Sandbox
from guardrail.workspace.saves import warn_saved, write_save
from guardrail.workspace.snapshots import (
    Changes,
    SnapshotStore,
    Tree,
    TreeEntry,
    difference,
    fingerprint,
    is_folder,
    leaves,
    with_paths_from,
)
from guardrail.workspace.sweep import (
    ForkStart,
    before_fork,
    mark_alive,
    note_fork_changes,
    read_fork_start,
    resume_fork,
    sweep,
    write_fork_start,
)
from guardrail.workspace.unified import unified

_FILES_NAMED = 5


class Workspace:
    """Made by `open_workspace`, or by `copy`. A copy has no lock, and makes no saves.

    A snapshot's id stands for its files. The time at which it was taken stands for the rest: the state of
    Git, what was left out, and which edits by others it has.
    """

    def __init__(
        self,
        where: Where,
        timeline: Timeline,
        owner: Owner,
        remove: Callable[[], None],
        lock: FolderLock | None,
        parent: tuple[Copier, PrivateCopy] | None = None,
    ):
        self.where = where
        self.original = parent[1].place.root if parent else None  # the person's folder, if this is a copy
        self.agent_writes = ANYTHING  # what the agent can have written since the last snapshot that said so
        self._timeline = timeline
        self._files = timeline.files
        self._store = timeline.files.store
        self._log = ChangeLog(self._store)
        self._owner = owner
        self._lock = lock
        self._remove = remove
        self.start: str = self._store.get_note("start")  # the first snapshot
        self._fork_start = read_fork_start(owner) if lock else None
        self._copier = Copier(self._files, owner.folder, parent)
        self._copies: dict[Workspace, WorkingCopy] = {}
        self.taken: dict[int, str] = {}  # the id of each snapshot, by its time
        self._baselines: dict[tuple[int, int], str] = {}
        self._dropped = weakref.finalize(self, _remove_unless_needed, owner, remove) if lock else None

    @property
    def taken_at(self) -> int:
        """When the last snapshot was taken. Equal trees share an id; this tells their snapshots apart."""
        return self._timeline.taken_at

    @property
    def closed(self) -> bool:
        return self._files.closed

    @property
    def left_out(self) -> dict[str, bool]:
        """The topmost paths that the last snapshot left out, each with whether it is a folder."""
        return {path: stat.S_ISDIR(stamp.mode) for path, stamp in self._files.view.scan.ignored.items()}

    def stranded(self, paths: Collection[str]) -> list[str]:
        """Those of these left-out files that are there, and that a commit or a copy's snapshot would lack."""
        stamps = self._files.disk.scan(OnlyPaths(paths)).stamps
        present = sorted(path for path in paths if path in stamps)
        if self._files.is_copy or not present:
            return present
        return Repository(self._files.disk.shell, ".git").ignored(present)

    @property
    def _unseen_writes(self) -> Writes:
        """While branches run in copies, no agent works here."""
        if all(copy.closed for copy in self._copies):
            return self.agent_writes
        return NOTHING

    # Snapshots

    def snapshot(self, writes: Writes | None = None) -> str:
        """Capture the files and the state of Git, and return the snapshot's id.

        Args:
            writes: What the agent can have written since that was last said. Restores keep all other changes.
        """
        if self._fork_start and writes and writes.any_file:
            mark_alive(self._owner)
        with self._files.working("take a snapshot of"):
            view = self._files.capture()
            self._timeline.record(writes)
            self.taken[self.taken_at] = view.id
            if self._fork_start:
                note_fork_changes(self._store, difference(view.tree, self._store.tree(self._fork_start.id)))
        return view.id

    def snapshot_of_ref(self, ref: str) -> str:
        """A snapshot of the files as a clean checkout of a Git commit, branch or tag would leave them."""
        with self._files.working("read a commit of"):
            now = self._files.capture().id
            return self._store.add_derived(now, derived.tree_of_ref(self._files, ref))

    def branch_point(self, ref: str, attempts: Sequence[str]) -> str:
        """Where `attempts`, or else HEAD, branched from `ref`. They did not break what it gained since.

        It is `ref` itself if an attempt is a folder, a patch or an older commit, which goes back on purpose.
        """
        with self._files.working("read a commit of"):
            repository = self._files.repository()
            commits = [repository.commit_named(name) for name in (ref, *(attempts or ["HEAD"]))]
            if not all(commits):
                return ref
            base = repository.merge_base(filter(None, commits))
        if not base or (attempts and base in commits):
            return ref
        return base

    def snapshot_of(self, name: str, base: str) -> str:
        """A snapshot of a Git ref, of another folder, or of a patch file applied to `base`."""
        path = Path(name).expanduser()
        with self._files.working(f"read {name} for"):
            is_ref = self._files.repository().commit_named(name)
            if is_ref and path.exists():
                raise InputError(f"{name!r} is both a path and a Git ref; write ./{name} or {name}^0")
            if is_ref:
                return self.snapshot_of_ref(name)
            repository = self._timeline.git.get(".git")
            prefix = repository.prefix if repository else ""
            if not name or not path.exists():
                raise InputError(f"{name!r} is no Git ref, folder or patch file")
            if path.is_dir():
                tree = derived.tree_of_folder(self._files, path, prefix)
            else:
                tree = derived.tree_of_patch(self._files, self._store.tree(base), path, prefix)
            return self._store.add_derived(base, tree)

    def with_paths_from(self, id: str, base: str, chosen: Callable[[str], bool]) -> str:
        """A snapshot like `id`, with the chosen paths as they are in `base`."""
        with self._files.working("combine snapshots of"):
            tree = with_paths_from(self._store.tree(id), self._store.tree(base), chosen)
            return self._store.add_derived(id, tree)

    def baseline(self, start: str, start_time: int, work: str, work_time: int) -> str:
        """The snapshot from which `work` differs only by the agent's own edits.

        That is `start`, with what others have changed since, and on any older commit that was checked out.
        """
        with self._files.working("compare snapshots of"):
            if (start_time, work_time) not in self._baselines:
                old = self._log.git_at(start_time)
                new = self._log.git_at(work_time)
                tree = self._store.tree(start)
                seconds = start_time // SECOND
                for name in sorted(old.keys() & new.keys()):
                    if old[name].commit != new[name].commit:
                        sides = (tree, old[name]), (self._store.tree(work), new[name])
                        with suppress(WorkspaceError):  # the commits may be in a copy, or gone
                            if not derived.moves_submodule(self._files, name, old, new, seconds):
                                tree = derived.after_checkout(self._files, name, *sides, seconds)
                tree = self._log.with_others_edits(tree, start_time, work_time).tree
                self._baselines[start_time, work_time] = self._store.add_derived(start, tree)
            return self._baselines[start_time, work_time]

    def fingerprint(self, id: str | None = None) -> str:
        """A short hash of the change from the start to snapshot `id`, by default to the files now."""
        return fingerprint(self.start, id or self.snapshot())

    def tree(self, id: str) -> Tree:
        with self._files.working("read a snapshot of"):
            return self._store.tree(id)

    def content(self, entry: TreeEntry) -> bytes:
        with self._files.working("read a snapshot of"):
            return self._store.content(entry.digest)

    def file_changes(self, a: str, b: str) -> Changes:
        """The files and links that differ between two snapshots. A folder that came or went is no change."""
        if a == b:
            return {}
        old = self.tree(a)
        changes = difference(old, self.tree(b))
        return {
            path: changes[path]
            for path in sorted(changes)
            if any(side and not is_folder(side) for side in (changes[path], old.get(path)))
        }

    def changed_files(self, a: str, b: str) -> list[str]:
        """The paths of `file_changes`, in order."""
        return list(self.file_changes(a, b))

    def diff(self, a: str, b: str) -> str:
        """The changes from snapshot `a` to snapshot `b`, to be read. Binary files are only named."""
        with self._files.working("compare snapshots of"):
            return unified(self._store.tree(a), self._store.tree(b), self._store.content)

    def file_diffs(self, a: str, b: str, paths: Iterable[str]) -> dict[str, str]:
        """The same, for each of the `paths` by itself."""
        with self._files.working("compare snapshots of"):
            old = self._store.tree(a)
            new = self._store.tree(b)
            return {path: unified(old, new, self._store.content, only=[path]) for path in paths}

    def patch(self, a: str, b: str) -> str:
        """The same changes in full, for `git apply`."""
        with self._files.working("compare snapshots of"):
            return unified(self._store.tree(a), self._store.tree(b), self._store.content, binary=True)

    # Going back

    def require_restorable(self, id: str, taken_at: int | None = None) -> None:
        """Raise `Held` if `restore` would. It changes nothing."""
        with self._files.working("plan a restore of"):
            time, copy = self._find(id, taken_at)
            self.snapshot(self._unseen_writes)
            plan_restore(
                self._files, self._owner.run_id, self._timeline.git, id, time, from_copy=copy is not None
            )

    def restore(self, id: str, why: str, taken_at: int | None = None) -> Restored:
        """Bring back a snapshot's files and Git's state, after saving what they replace.

        What others have changed since then stays. If that is not possible, this raises `Held`. If it raises
        anything, nothing has changed.

        Args:
            id: The snapshot, which may be one of a copy.
            why: The reason, as `guardrail undo --list` shows it.
            taken_at: When the snapshot was taken; by default, when its files were first seen.
        """
        with self._files.working("restore"):
            time, copy = self._find(id, taken_at)
            if self._fork_start:
                mark_alive(self._owner)
            files = self._files
            timeline = self._timeline
            # What is about to be replaced is read afresh, whatever its stamps say.
            files.capture(reread=difference(files.view.tree, self._store.tree(id)))
            timeline.record(self._unseen_writes)
            plan = plan_restore(files, self._owner.run_id, timeline.git, id, time, from_copy=copy is not None)
            stranded: set[str] = set()
            if copy:
                stranded = self._save_left_out(copy)
                for name, change in plan.git.items():
                    pack = copy.repository(name).pack(change.after, change.before)
                    files.repository(name).unpack(pack)
            git = {name: change.packed(files.repository(name)) for name, change in plan.git.items()}
            note_own_branches(files, git, timeline.git)

            with timeline.restoring(plan.changes, git):
                done = files.put(
                    plan.changes,
                    self._store.content,
                    lambda paths: self._save(why, paths, git=git),
                    plan.leave,
                    git,
                )
            if git and done.save:
                timeline.keep_positions_for(done.save)
            return done._replace(
                not_restored=leaves({*done.not_restored, *plan.not_restored, *stranded}),
                kept=leaves(plan.kept),
                unsure=sorted(self._log.unsure_since(time).intersection(done.changed)),
            )

    def _find(self, id: str, taken_at: int | None) -> tuple[int, WorkingCopy | None]:
        """When a snapshot was taken, and the open copy in which that was, if it was not here."""
        if taken_at or id not in self.taken.values():
            for copy, files in self._copies.items():
                times = [
                    time for time, taken in copy.taken.items() if taken == id and taken_at in (None, time)
                ]
                if times and not copy.closed:
                    return times[-1], files
        return taken_at or self._store.first_seen(id), None

    def _save_left_out(self, copy: WorkingCopy) -> set[str]:
        """Save the changes in a copy that its snapshots do not hold, and return their paths."""
        paths = copy.left_out_changes()
        if not paths:
            return paths
        why = "left-out files of the winning branch"
        try:
            files, tree = copy.capture_left_out(paths)
        except WorkspaceError as error:  # too many to save, which must not cost the winner its other files
            logger().warning("guardrail.files_not_saved", why=why, paths=sorted(paths)[:20], error=str(error))
            return paths
        if files:
            name = write_save(self._owner, why, files, tree, self._store.content, aside=True)
            named = leaves(files)
            if len(named) > _FILES_NAMED:  # as after a build
                named = sorted(paths)
            warn_saved(why, named, name)
        return paths

    def _save(
        self, why: str, paths: Changes, aside: bool = False, git: Mapping[str, GitChange] = {}
    ) -> str | None:
        if not self._lock:
            return None
        if self._fork_start:
            note_fork_changes(self._store, paths)
        aside = aside or bool(self._fork_start)
        return write_save(self._owner, why, paths, self._files.view.tree, self._store.content, aside, git)

    def begin_fork(self, why: str) -> str:
        """Begin a series of restores that `guardrail undo` takes back as one, even after a crash."""
        id = self.snapshot(self._unseen_writes)
        if self._lock and not self._fork_start:
            with self._files.working("mark the files of"):
                start = ForkStart(id, why, None, self.taken_at)
                self._store.set_note("fork changes", [])
                write_fork_start(self._owner, start)
                self._fork_start = start
        return id

    def end_fork(self) -> str | None:
        """End the series of restores, and return the name of its save."""
        if not self._fork_start:
            return None
        with self._files.working("save the files of"):
            self.snapshot(self._unseen_writes)
            tree, git = before_fork(self._store, self._fork_start, self._files.disk)
            paths = difference(self._files.view.tree, tree)
            name = None
            if paths or git:
                name = write_save(
                    self._owner, self._fork_start.why, paths, tree, self._store.content, False, git
                )
            if name and git:
                self._timeline.keep_positions_for(name)
            write_fork_start(self._owner, None)
            self._fork_start = None
            return name

    # Copies

    def cancel(self) -> None:
        """Kill the commands that are running, here and in the copies."""
        self._copier.cancel()
        for copy in list(self._copies):
            copy.cancel()

    def private_copy(
        self,
        snapshot: str,
        sandbox: Sandbox | None = None,
        frozen: bool = False,
        caches: ToolCaches | None = None,
    ) -> AbstractContextManager[PrivateCopy]:
        """A copy at a snapshot, in which to run commands. It is removed at the end of the block.

        Args:
            snapshot: The files to show.
            sandbox: With none, commands have the user's rights, except to write in this folder. Such a copy
                suits an agent, since none of the snapshot's folders is an overlay.
            frozen: Take the time to copy large left-out folders, because the agent may change them meanwhile.
            caches: Those that its tools start from, or leave.
        """
        return closing(self._copier.copy(snapshot, sandbox, frozen, caches=caches))

    def prepare_copies(self, count: int) -> None:
        """Begin, in the background, on the files for so many calls of `copy`."""
        self._copier.prepare(count)

    def copy(self, id: str, taken_at: int | None = None) -> "Workspace":
        """A copy in an ordinary folder, as `restore` would leave the files. Closing it removes it."""
        with self._files.working("copy"):
            self.snapshot(self._unseen_writes)
            made_at = self.taken_at
            time = taken_at or self._store.first_seen(id)
            combined = self._log.with_others_edits(self._store.tree(id), time)
            git = self._log.git_with_others_changes(time)
            id = self._store.add_derived(id, combined.tree)
        copy = self._copier.copy(id, direct=True)
        try:
            return self._open_copy(copy, made_at, git, copy.close)
        except BaseException:
            copy.close()
            raise

    def of_copy(self, copy: PrivateCopy) -> "Workspace":
        """A workspace for an agent that works in an open copy. Its snapshots can be restored here."""
        return self._open_copy(copy, self.taken_at, self._timeline.git, remove=lambda: None)

    def _open_copy(
        self, copy: PrivateCopy, made_at: int, git: GitStates, remove: Callable[[], None]
    ) -> "Workspace":
        files = copy.files
        with files.working("open"):
            timeline = Timeline(files, made_at, git)
            changes, _ = plan_git(files, timeline.git, git)
            note_own_branches(files, changes, git)
            for name, change in changes.items():
                files.repository(name).write(change.before, change.after)
            opened = Workspace(copy.where, timeline, self._owner, remove, None, (self._copier, copy))
        with self._files.working("copy"):
            still_open = {other: its for other, its in self._copies.items() if not other.closed}
            self._copies = {**still_open, opened: files}
        return opened

    # Ending and resuming

    def state(self) -> dict[str, Any]:
        """JSON for `open_workspace(resume=...)`."""
        if not self._files.closed:
            with self._files.working("keep the snapshots of"):
                (self._owner.folder / RESUMABLE).touch()
        return {"format": FORMAT, "name": self._owner.name}

    def suspend(self) -> None:
        """Release the lock, and keep the snapshots for a resume."""
        if self._lock and not self._files.closed:
            with self._files.working("suspend"):
                view = self._files.view
                unsure = view.reread | view.mapped
                stamps = {path: stamp for path, stamp in view.scan.stamps.items() if path not in unsure}
                self._store.set_note("view", [view.id, stamps])
                self._timeline.suspend()
                self.state()
                self._end(keep=True)

    def close(self) -> None:
        """Release the lock, and delete the snapshots and copies. Saves stay."""
        if not self._files.closed:
            self.cancel()
            with suppress(WorkspaceError):
                self.end_fork()
            self._end(keep=bool(self._fork_start and self._lock))  # the next sweep makes the save that failed

    def _end(self, keep: bool) -> None:
        for copy in self._copies:
            copy.close()
        self._copier.close()
        with self._files.working("close"):
            self._files.closed = True
            if self._dropped:
                self._dropped.detach()
                self._store.close()
            if not keep:
                self._remove()
            elif self._lock:
                self._lock.release()


def _remove_unless_needed(owner: Owner, remove: Callable[[], None]) -> None:
    """Clean up after a workspace that was never closed, unless a resume or an undo needs its snapshots."""
    if not (owner.folder / RESUMABLE).exists() and not read_fork_start(owner):
        remove()


_live: WeakValueDictionary[str, Workspace] = WeakValueDictionary()  # by the name of the run's folder


def open_workspace(
    where: Where,
    run_id: str,
    *,
    ignore: Iterable[str] = (),
    max_file_size: int | None = None,
    resume: dict[str, Any] | None = None,
    own: Iterable[str | os.PathLike[str]] = (),
    lock: bool = True,
) -> Workspace:
    """Lock a folder and take its first snapshot.

    Args:
        where: The folder.
        run_id: Names the run in saves and errors.
        ignore: Patterns to leave out, in the syntax of .gitignore.
        max_file_size: The size of the largest file to capture, in bytes.
        resume: The `state()` of an earlier workspace, to go on with its snapshots and rules.
        own: Paths that the guard itself writes, such as journals. They are left out and not reported.
        lock: Whether to keep other runs out of the folder.
    """
    disk = open_disk(where)
    if resume:
        require_format(resume["format"], f"the state of run {run_id}")
    with failing_as(f"open the workspace {disk.path}"):
        name = resume["name"] if resume else None
        if name and (earlier := _live.get(name)):
            earlier.suspend()
        sweep(spare=name, quick=True)
        owner, held = claim(run_id, disk.path, disk.machine, name, exclusive=lock)
        try:
            store = SnapshotStore(owner.folder)
            if resume:
                # With the stamps of the last suspend, a resumed run reads only the files that changed.
                id, stamps = store.get_note("view") or (store.get_note("start"), {})
                scan = Scan({path: Stamp(*stamp) for path, stamp in stamps.items()}, {}, {}, 0)
                view = FolderState(id, store.tree(id), scan)
                files = WorkingTree(disk, IgnoreRules.load(store), store.get_note("limit"), store, view)
                resume_fork(owner)
            else:
                rules = ignore_rules(disk, ignore, own)
                files = WorkingTree(disk, rules, max_file_size or MAX_FILE_SIZE, store, FolderState())
                store.set_note("start", files.capture(room=shutil.disk_usage(owner.folder).free).id)
                store.set_note("limit", files.limit)
                rules.save(store)
                hash_left_out_files(files)
            given = where if isinstance(where, Remote) else disk.path
            workspace = _live[owner.name] = Workspace(given, Timeline(files), owner, held.remove, held)
            return workspace
        except BaseException:
            if resume:
                held.release()
            else:
                held.remove()
            raise


_TIME_TO_EDIT = 0.05  # seconds; after a step that took longer, the files are scanned once more


@dataclass
class RunFiles:
    """A run has a workspace, or only fingerprints for its journal, or neither."""

    where: Where | None = None
    ignore: Sequence[str] = ()
    max_file_size: int | None = None
    workspace: Workspace | None = None  # only where the policy takes snapshots
    tracker: Tracker | None = None  # only where a journal wants fingerprints and there is no workspace
    suspended: Any = None  # the workspace's state, while it is suspended
    interrupted: threading.Event = field(default_factory=threading.Event)
    borrowed: bool = False  # the workspace is the caller's to close
    run_id: str = ""
    folder: Path | None = None  # where other agents may work too, even if this run was refused the workspace
    has_tools: bool = False  # the agent has made a call, so it writes only during its calls
    _calls_began: bool = False  # since the last step
    _subagents_finished: bool = False  # at the last step
    _captured_at: float = 0.0

    def attach(self, run_id: str, snapshots: bool, own: Sequence[Path]) -> None:
        """Lock the workspace, or else only track it. `own` is the journal, which no rollback may touch."""
        if self.borrowed:
            return
        assert self.where is not None
        limits: dict[str, Any] = {"ignore": self.ignore, "max_file_size": self.max_file_size}
        if snapshots:
            self.workspace = open_workspace(self.where, run_id, resume=self.suspended, own=own, **limits)
            self.suspended = None
        else:
            self.tracker = Tracker(self.where, own=own, **limits)

    def reopen(self, run_id: str) -> None:
        """Lock the workspace again, if it was suspended."""
        if self.suspended:
            self.attach(run_id, snapshots=True, own=())

    @property
    def root(self) -> Path:
        """The folder as an absolute path. It means something only if the folder is on this machine."""
        return Path(str(self.where or ".")).expanduser().absolute()

    @property
    def original(self) -> Path | None:
        """The person's folder, if the files are a copy of it on this machine."""
        if not self.workspace or isinstance(self.where, Remote):
            return None
        return self.workspace.original

    @property
    def can_restore(self) -> bool:
        return self.workspace is not None

    def captured(self, path: Sequence[Checkpoint], subagents_finished: bool = False) -> Checkpoint:
        """The last checkpoint of `path`, with the files as they are now. Call it inside `agent_idle`.

        Args:
            path: The steps so far.
            subagents_finished: Whether each subagent that they started is known to have finished.
        """
        last = path[-1]
        try:
            if not self.workspace:
                return last
            first = len(path) - 1
            while first > 0 and (path[first - 1].files is None or path[first - 1].open):
                first -= 1
            steps = [checkpoint.step for checkpoint in path[first:]]
            snapshot = self.workspace.snapshot(writes_of(steps, besides=self._while_idle(path)))
        finally:
            # After the snapshot, since a kill before that makes the step's files pass for later work.
            if self.folder:
                note_step(self.run_id, self.folder, writes_of([last.step]), not last.is_answer)
        self._subagents_finished = subagents_finished
        self.workspace.agent_writes = self._while_idle(path)
        self._calls_began = False
        self._captured_at = time.monotonic()
        return replace(last, files=snapshot, taken_at=self.workspace.taken_at)

    def before_calls(self, path: Sequence[Checkpoint]) -> None:
        """The model has replied to `path`, and none of its calls has begun. So far the agent was idle."""
        self.has_tools = True
        if self.folder:
            note_step(self.run_id, self.folder, NOTHING, goes_on=True)
        if self.workspace and not (path[-1].open or self._calls_began):
            self._calls_began = True  # if the host repeats its request, some may have run
            self.workspace.snapshot(self._while_idle(path))

    def _while_idle(self, path: Sequence[Checkpoint]) -> Writes:
        if not (self.has_tools or path[-1].style):
            return ANYTHING  # it has made no call, so its program may apply the text of its replies
        return between_calls(path, self._subagents_finished)

    @contextmanager
    def agent_idle(self) -> Iterator[None]:
        """Around the guard's handling of a step. After its snapshot, any write is someone else's."""
        workspace = self.workspace
        if not workspace:
            yield
            return
        try:
            yield
        finally:
            idle = workspace.agent_writes
            workspace.agent_writes = ANYTHING
            if idle != ANYTHING and time.monotonic() - self._captured_at > _TIME_TO_EDIT:
                with suppress(WorkspaceError):  # the run may have ended
                    workspace.snapshot(idle)

    def baseline(self, start: Checkpoint, work: Checkpoint) -> str | None:
        """The snapshot to compare `work` with: that of `start`, with all that is not the agent's own edit."""
        if self.workspace and start.files and start.taken_at and work.files and work.taken_at:
            return self.workspace.baseline(start.files, start.taken_at, work.files, work.taken_at)
        return start.files

    def require_restorable(self, checkpoint: Checkpoint) -> None:
        """Raise `Held` if going to the checkpoint would harm someone else's work, or the repository."""
        if self.workspace and checkpoint.files:
            self.workspace.require_restorable(checkpoint.files, checkpoint.taken_at)

    def restore(self, checkpoint: Checkpoint, why: str) -> Restored | None:
        if not self.workspace:
            return None
        if checkpoint.files is None:
            raise WorkspaceError(f"the files after step {checkpoint.number} were not captured")
        return self.workspace.restore(checkpoint.files, why, checkpoint.taken_at)

    def begin_fork(self, why: str) -> None:
        """Until `end_fork`, `guardrail undo` takes back all restores as one, even after a crash."""
        if self.workspace:
            self.workspace.begin_fork(why)

    def end_fork(self) -> str | None:
        if not self.workspace:
            return None
        return self.workspace.end_fork()

    def fingerprint(self, snapshot: str | None) -> str | None:
        if self.workspace:
            return self.workspace.fingerprint(snapshot)
        if not self.tracker:
            return None
        return self.tracker.fingerprint()

    def diff(self, old: str | None, new: str | None) -> str | None:
        if self.workspace and old and new:
            return self.workspace.diff(old, new)
        return None

    def file_diffs(self, start: str, before: str, after: str) -> dict[str, str]:
        """For each file that differs between the snapshots `before` and `after`, its diff from `start`."""
        if not self.workspace:
            return {}
        return self.workspace.file_diffs(start, after, self.workspace.changed_files(before, after))

    def copy(self, checkpoint: Checkpoint) -> "RunFiles":
        """Files of its own for a parallel branch."""
        if not (self.workspace and checkpoint.files):
            return self
        copy = self.workspace.copy(checkpoint.files, checkpoint.taken_at)
        return replace(self, where=copy.where, workspace=copy, borrowed=False, folder=None)

    def release(self, keep: bool) -> None:
        """Unlock the workspace. With `keep`, its snapshots stay for a resume."""
        if self.folder:
            note_step(self.run_id, self.folder, NOTHING, goes_on=False)
        if self.borrowed:
            return
        workspace = self.workspace
        self.workspace = None
        if not keep:
            self.suspended = None
            self.tracker = None
        if workspace and keep:
            self.suspended = workspace.state()
            workspace.suspend()
        elif workspace:
            workspace.close()

    def interrupt(self) -> None:
        """Kill the checks that are running, here and in copies, and start no more."""
        self.interrupted.set()
        if workspace := self.workspace:
            workspace.cancel()
