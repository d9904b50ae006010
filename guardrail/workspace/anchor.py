"""An anchor: the snapshot that `guardrail undo` returns to, should a run die in a fork or a check."""

import json
import sqlite3
from contextlib import closing, suppress
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.workspace.claim import Owner, write_json
from guardrail.workspace.ignore import Ignore
from guardrail.workspace.local import LocalDisk
from guardrail.workspace.saves import remove_save, write_save
from guardrail.workspace.store import Store
from guardrail.workspace.tree import difference
from guardrail.workspace.view import View, look


class Anchor(NamedTuple):
    id: str
    why: str
    save: str | None = None  # made while the run was not live


def read_anchor(owner: Owner) -> Anchor | None:
    try:
        return Anchor(*json.loads((owner.folder / "anchor.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def write_anchor(owner: Owner, anchor: Anchor | None) -> None:
    if anchor:
        write_json(owner.folder / "anchor.json", anchor)
    else:
        (owner.folder / "anchor.json").unlink(missing_ok=True)


def take_up_anchor(owner: Owner) -> None:
    """A resumed run goes on with its fork, and will make the save itself."""
    if (anchor := read_anchor(owner)) and anchor.save:
        write_anchor(owner, anchor._replace(save=None))
        remove_save(anchor.save)


def save_anchor(owner: Owner) -> None:
    """Make the save that a run which is not live still owes."""
    if not (anchor := read_anchor(owner)) or anchor.save:
        return
    try:
        with closing(Store(owner.folder)) as store:
            tree = store.tree(anchor.id)
            # Where the files are out of reach, only the changes that a snapshot saw are known.
            paths = {path: tree.get(path) for path in store.ever_changed(store.noted("start"))}
            if not owner.machine:
                with suppress(WorkspaceError):
                    disk, ignore = LocalDisk(owner.path), Ignore(**store.noted("ignore"))
                    paths = difference(look(disk, ignore, store.noted("limit"), View())[0].tree, tree)
            name = write_save(owner, anchor.why, paths, tree, store.content, aside=False)
        write_anchor(owner, anchor._replace(save=name))
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError):  # a full disk passes; damage from a power cut stays
            raise
