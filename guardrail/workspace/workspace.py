"""The workspace of a run: its snapshots, restores, checks and copies."""

import os
import shlex
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from guardrail.errors import WorkspaceError
from guardrail.workspace.claim import RESUMABLE, FolderLock, Owner, claim
from guardrail.workspace.commands import Commands, Ran
from guardrail.workspace.copies import make_copy
from guardrail.workspace.disk import MAX_FILE_SIZE, Scan
from guardrail.workspace.files import FolderState, Restored, WorkingTree
from guardrail.workspace.home import FORMAT, failing_as, require_format
from guardrail.workspace.ignore import IgnoreRules
from guardrail.workspace.remote import Remote, Where
from guardrail.workspace.saves import remove_save, write_save
from guardrail.workspace.store import SnapshotStore
from guardrail.workspace.sweep import Anchor, read_anchor, resume_anchor, sweep, write_anchor
from guardrail.workspace.tracker import ignore_rules, open_disk
from guardrail.workspace.tree import Changes, difference, fingerprint, is_folder, leaves
from guardrail.workspace.unified import unified


class Workspace:
    """Made by `open_workspace`, or by `copy`. A copy has no lock, and makes no saves."""

    def __init__(
        self,
        where: Where,
        files: WorkingTree,
        owner: Owner,
        remove: Callable[[], None],
        lock: FolderLock | None,
    ):
        self.where, self._files, self._store = where, files, files.store
        self._owner, self._lock, self._remove = owner, lock, remove
        self._start: str = self._store.get_note("start")
        self._anchor = read_anchor(owner) if lock else None
        self._commands, self._copies = Commands(), list[Workspace]()
        self._dropped = weakref.finalize(self, _remove_unless_needed, owner, remove) if lock else None

    @property
    def moment(self) -> int:
        """When the last snapshot was taken. Equal trees share an id; this tells their snapshots apart."""
        return self._files.view.scan.time

    @property
    def closed(self) -> bool:
        return self._files.closed

    def snapshot(self) -> str:
        return self._files.capture().id

    def fingerprint(self, id: str | None = None) -> str:
        """Names the change from the start to a snapshot, by default to the files now."""
        return fingerprint(self._start, id or self.snapshot())

    def restore(self, id: str, why: str, moment: int | None = None) -> Restored:
        """Bring back a snapshot, after saving what it replaces. If this raises, nothing has changed."""
        with self._files.working("restore"):
            way = self._store.way(self.snapshot(), id)
            time = moment or self._store.first_seen(id)
            left, moved = self._files.left_behind(time) if self._lock else (set(), False)
            done = self._files.put(way, self._store.content, self._saver(why))
            return done._replace(not_restored=leaves({*done.not_restored, *left}), head_moved=moved)

    @contextmanager
    def visiting(self, id: str) -> Iterator[None]:
        """The files are `id` inside the block, and as they were after it."""
        outermost, before = not self._anchor, self.anchor("an interrupted check")
        entered, visited = None, self._files.view.tree
        try:
            if id != before:
                entered = self._files.go_to(id, self._saver("the files before a check"))
                visited = self._store.tree(id)
            yield
        finally:
            keep = self._saver("what was written during a check")

            def keep_new(paths: Changes) -> str | None:
                new = {path: entry for path, entry in paths.items() if entry and entry != visited.get(path)}
                return keep(dict(new)) if new else None

            try:
                left = self._files.go_to(before, keep_new)
            except WorkspaceError:
                if outermost:
                    with suppress(WorkspaceError):
                        self.settle()
                raise
            if entered and entered.save and not left.not_restored:
                remove_save(entered.save)
            if outermost:
                self._set_anchor(None)

    def anchor(self, why: str) -> str:
        """Begin a series of restores that `guardrail undo` takes back as one, even after a crash."""
        id = self.snapshot()
        if not self._anchor:
            self._set_anchor(Anchor(id, why))
        return id

    def settle(self) -> str | None:
        """End the series, and name its save."""
        if not self._anchor:
            return None
        with self._files.working("save the files of"):
            tree, name = self._store.tree(self._anchor.id), None
            if paths := difference(self._files.capture().tree, tree):
                name = write_save(
                    self._owner, self._anchor.why, paths, tree, self._store.content, aside=False
                )
            self._set_anchor(None)
            return name

    def graft(self, id: str, base: str, protected: Callable[[str], bool]) -> str:
        """A snapshot like `id`, with the protected paths as they are in `base`."""
        return self._files.graft(id, base, protected)

    def diff(self, a: str, b: str) -> str:
        with self._files.working("compare snapshots of"):
            return unified(self._store.tree(a), self._store.tree(b), self._store.content)

    def run(self, command: str, timeout: float) -> Ran:
        tree = self._files.view.tree
        if self._files.is_copy and is_folder(tree.get("src")) and "src/__init__.py" not in tree:
            # An editable install would import the original's code.
            source = shlex.quote(f"{self._files.disk.path}/src")
            command = f"export PYTHONPATH={source}${{PYTHONPATH:+:$PYTHONPATH}}; {command}"
        return self._commands.run(self.where, command, timeout)

    def cancel(self) -> None:
        """Kill the commands that `run` has going, here and in the copies."""
        self._commands.cancel()
        for copy in list(self._copies):
            copy.cancel()

    def copy(self, id: str) -> "Workspace":
        """An isolated copy at a snapshot. Its own snapshots can be restored here."""
        with self._files.working("copy"):
            self.snapshot()  # to learn what is left out just now
            files, remove = make_copy(self._files, id, self._owner.folder)
            path = files.disk.path
            where = replace(self.where, path=path) if isinstance(self.where, Remote) else path
            self._copies = [copy for copy in self._copies if not copy.closed]
            self._copies.append(Workspace(where, files, self._owner, remove, None))
            return self._copies[-1]

    def state(self) -> dict[str, Any]:
        """JSON for `open_workspace(resume=...)`."""
        if not self._files.closed:
            with self._files.working("keep the snapshots of"):
                (self._owner.folder / RESUMABLE).touch()
        return {"format": FORMAT, "name": self._owner.name}

    def suspend(self) -> None:
        """Let go of the lock, and keep the snapshots for a resume."""
        if self._lock and not self._files.closed:
            with self._files.working("suspend"):
                view = self._files.view
                stamps = {path: stamp for path, stamp in view.scan.stamps.items() if path not in view.reread}
                self._store.set_note("view", [view.id, stamps])
                self.state()
                self._end(keep=True)

    def close(self) -> None:
        """Leave only the saves."""
        if not self._files.closed:
            self.cancel()
            with suppress(WorkspaceError):
                self.settle()
            self._end(keep=bool(self._anchor and self._lock))  # the next sweep makes the save that failed

    def _end(self, keep: bool) -> None:
        for copy in self._copies:
            copy.close()
        with self._files.working("close"):
            self._files.closed = True
            self._files.disk.close()
            if self._dropped:
                self._dropped.detach()
                self._store.close()
            if not keep:
                self._remove()
            elif self._lock:
                self._lock.release()

    def _set_anchor(self, anchor: Anchor | None) -> None:
        if self._lock:
            with self._files.working("mark the files of"):
                write_anchor(self._owner, anchor)
                self._anchor = anchor

    def _saver(self, why: str) -> Callable[[Changes], str | None]:
        def save(paths: Changes) -> str | None:
            tree, aside = self._files.view.tree, bool(self._anchor)
            return (
                write_save(self._owner, why, paths, tree, self._store.content, aside) if self._lock else None
            )

        return save


def _remove_unless_needed(owner: Owner, remove: Callable[[], None]) -> None:
    """After a workspace that was never closed; unless a resume or an undo needs its snapshots."""
    if not (owner.folder / RESUMABLE).exists() and not read_anchor(owner):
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
) -> Workspace:
    """FolderLock a folder and take its first snapshot; or go on from the `state()` of an earlier workspace.

    `own` names paths that the guard itself writes, such as a journal's folder. They are left out in silence.
    """
    disk = open_disk(where)
    if resume:
        require_format(resume["format"], f"the state of run {run_id}")
    with failing_as(f"open the workspace {disk.path}"):
        name = resume["name"] if resume else None
        if name and (earlier := _live.get(name)):
            earlier.suspend()
        sweep(spare=name)
        owner, lock = claim(run_id, disk.path, disk.machine, name)
        try:
            store = SnapshotStore(owner.folder)
            if resume:
                files = WorkingTree(
                    disk,
                    IgnoreRules(**store.get_note("ignore")),
                    store.get_note("limit"),
                    store,
                    _last_view(store),
                )
                resume_anchor(owner)
            else:
                files = WorkingTree(
                    disk,
                    ignore_rules(disk, ignore, own),
                    max_file_size or MAX_FILE_SIZE,
                    store,
                    FolderState(),
                )
                store.set_note("start", files.capture(room=shutil.disk_usage(owner.folder).free).id)
                store.set_note("ignore", files.ignore.state())
                store.set_note("limit", files.limit)
            given = where if isinstance(where, Remote) else disk.path
            workspace = _live[owner.name] = Workspace(given, files, owner, lock.remove, lock)
            return workspace
        except BaseException:
            lock.release() if resume else lock.remove()
            raise


def _last_view(store: SnapshotStore) -> FolderState:
    """With the stamps of the last suspend, a resumed run reads only the files that changed."""
    id, stamps = store.get_note("view") or (store.get_note("start"), {})
    known = {path: tuple(stamp) for path, stamp in stamps.items()}
    return FolderState(id, store.tree(id), Scan(known, frozenset(), {}, 0))
