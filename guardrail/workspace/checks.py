"""Shows a snapshot in the workspace while a check runs, and then puts back only what that replaced.

A check's writes cannot be told from those of a person or a server, so they all stay. They are recorded, so
that they call for no new verdict and are not undone to show another snapshot.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace.files import WorkingTree
from guardrail.workspace.saves import remove_save, warn_saved
from guardrail.workspace.tree import (
    Changes,
    Tree,
    TreeEntry,
    apply,
    changes_from_json,
    difference,
    id_after,
    is_folder,
    leaves,
    parents,
)

WriteSave = Callable[[str, Changes, bool], str | None]  # takes a reason, the paths, and `Save.aside`
_TRIES = 3  # to put back a file that someone keeps writing


class Swap(NamedTuple):
    """The paths that were changed to show a snapshot."""

    original: Changes
    shown: Changes
    save: str | None  # holds the originals, in case the process dies


class CheckStage:
    """Prepares one folder for checks, and remembers what was written during them."""

    def __init__(self, files: WorkingTree):
        self._files, self._store = files, files.store
        self._swap: Swap | None = None
        self.expected: Tree | None = None  # if known, the files as the agent and the checks have left them
        # For a path and what was written there during a check: what was there before.
        self._origins: dict[tuple[str, TreeEntry | None], TreeEntry | None] = {}
        for path, *entries in self._store.get_note("check writes") or ():
            written, origin = (TreeEntry(*entry) if entry else None for entry in entries)
            self._origins[path, written] = origin

    @contextmanager
    def showing(self, id: str, write_save: WriteSave) -> Iterator[None]:
        with self._files.working("prepare a check in"):
            is_present = self.expected is self._files.view.tree and id == self._files.view.id
            changes = {} if is_present else self._files.changes_to(id)
            before, expected, self.expected = self._files.view.tree, self.expected, None
            if expected is not None:
                self._record(expected, difference(expected, before))
        try:
            with self._files.working("prepare a check in"):
                self._show(changes, write_save)
            yield
        finally:
            swapped = self._swap.original if self._swap else {}
            with self._files.working("end a check in"):
                after = self._put_back(self._swap, write_save) if self._swap else self._files.capture().tree
                changes = difference(before, after)
                written = {path: changes[path] for path in changes.keys() - swapped.keys()}
                self._record(before, written)
                if expected is not None:
                    self.expected = apply(dict(before), written)

    def _record(self, before: Tree, written: Changes) -> None:
        """Note that the changes `written`, made to the tree `before`, are not the agent's work."""
        if not written:
            return
        start = self._store.tree(self._store.get_note("start"))
        for path, entry in written.items():
            if entry != start.get(path):  # the start keeps a verdict of its own
                self._origins.setdefault((path, entry), self._origin(path, before.get(path)))
        if not self._files.is_copy:
            self._store.set_note("check writes", [(*key, origin) for key, origin in self._origins.items()])

    def verdict_key(self, id: str) -> str:
        if not self._origins:
            return id
        tree = self._store.tree(id)
        return id_after(id, tree, {path: self._origin(path, tree.get(path)) for path, _ in self._origins})

    def recover(self, write_save: WriteSave) -> None:
        """After the run died during a check, put back the paths that nobody has changed since."""
        if noted := self._store.get_note("swap"):
            original, shown, save = noted
            swap = Swap(changes_from_json(original), changes_from_json(shown), save)
            self._put_back(swap, write_save, overwrite=False)

    def _origin(self, path: str, entry: TreeEntry | None) -> TreeEntry | None:
        return self._origins.get((path, entry), entry)

    def _show(self, changes: Changes, write_save: WriteSave) -> None:
        tree = self._files.view.tree
        needed = {
            path: entry
            for path, entry in changes.items()
            if is_folder(entry) or self._origin(path, entry) != self._origin(path, tree.get(path))
        }
        if not needed:
            return

        def save(original: Changes) -> str | None:
            name = write_save("the files before an interrupted check", original, False)
            shown = {path: needed.get(path, entry) for path, entry in original.items()}
            self._set_swap(Swap(original, shown, name))
            return name

        in_use = self._files.in_use(needed, by_others=False)
        done = self._files.put(needed, self._store.content, save, leave=in_use)
        if self._swap:
            for path in done.not_restored:
                self._swap.original.pop(path, None)

    def _put_back(self, swap: Swap, write_save: WriteSave, overwrite: bool = True) -> Tree:
        """Returns the files as the check left them."""

        def save_writes(replaced: Changes) -> str | None:
            written: Changes = {
                path: entry
                for path, entry in replaced.items()
                if entry and not is_folder(entry) and entry != swap.shown.get(path)
            }
            name = write_save("written during a check", written, True) if written else None
            if name:
                warn_saved(
                    "these were written while a check had another version of them", leaves(written), name
                )
            return name

        try:
            after = now = self._files.capture(reread=swap.original).tree
            for _ in range(_TRIES):
                wanted = _with_room(swap.original, now) if overwrite else _untouched(swap, now)
                done = self._files.put(wanted, self._store.content, save_writes)
                missing = [path for path in done.not_restored if swap.original.get(path)]
                if not missing:
                    break
                now = self._files.capture(reread=missing).tree
        except (OSError, WorkspaceError) as error:
            self._swap = None
            advice = f"; `guardrail undo {swap.save}` brings them back" if swap.save else ""
            raise WorkspaceError(f"could not put the files back after a check ({error}){advice}") from error
        missing += [
            path for path in swap.original.keys() - wanted.keys() if now.get(path) != swap.original[path]
        ]
        if swap.save and missing:
            warn_saved("these could not be put back after a check", leaves(missing), swap.save)
        elif swap.save:
            remove_save(swap.save)
        self._set_swap(None)
        return after

    def _set_swap(self, swap: Swap | None) -> None:
        self._swap = swap
        if not self._files.is_copy:
            self._store.set_note("swap", swap)


def _untouched(swap: Swap, now: Tree) -> Changes:
    return {path: entry for path, entry in swap.original.items() if now.get(path) == swap.shown[path]}


def _with_room(original: Changes, now: Tree) -> Changes:
    """`original`, plus the folders that it needs, minus what is in a folder that took a file's place."""
    wanted = dict(original)
    files = {path for path, entry in original.items() if entry and not is_folder(entry)}
    if any(is_folder(now.get(path)) for path in files):
        wanted |= {path: None for path in now if not files.isdisjoint(parents(path))}
    for path, entry in original.items():
        for parent in parents(path) if entry else ():
            if parent not in original and not is_folder(now.get(parent)):
                wanted[parent] = TreeEntry("folder", 0o755)
    return wanted
