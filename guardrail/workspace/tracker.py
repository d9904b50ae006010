"""Tells whether files changed, without taking snapshots or a lock."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from guardrail.workspace.disk import MAX_FILE_SIZE, Disk
from guardrail.workspace.files import FolderState, read_state
from guardrail.workspace.git import Repository
from guardrail.workspace.home import failing_as, home
from guardrail.workspace.ignore import IgnoreRules
from guardrail.workspace.local import LocalDisk
from guardrail.workspace.remote import Remote, RemoteDisk, Where
from guardrail.workspace.tree import fingerprint, parents


def open_disk(where: Where) -> Disk:
    return RemoteDisk(where) if isinstance(where, Remote) else LocalDisk(where)


def ignore_rules(disk: Disk, patterns: Iterable[str], own: Iterable[str | os.PathLike[str]]) -> IgnoreRules:
    """Read the rules for a folder. `patterns` are the policy's, and `own` are paths that the guard writes."""
    state_folders = [home() / name for name in ("", "runs", "saves", "active", "last-sweep")]
    folders = [Path(folder).resolve() for folder in (*own, *state_folders)]
    inside = [folder for folder in folders if not disk.machine and Path(disk.path) in folder.parents]
    lines = [_normalized(line, disk.path) for line in ([patterns] if isinstance(patterns, str) else patterns)]
    rules = IgnoreRules(lines, own=[os.path.relpath(folder, disk.path) for folder in inside])
    repositories = disk.scan(rules).repositories  # this scan finds the .gitignore files
    files = {path for name in repositories for path in Repository(disk.shell, name).tracked_files()}
    rules.learning = False

    above = {parent for path in files for parent in parents(path)}
    ignored = {path for path in files | above if rules(path, path in above)}
    if not ignored:
        return rules
    tracked = {path for path in files | above if not ignored.isdisjoint((path, *parents(path)))}
    return IgnoreRules(**rules.state(), tracked=tracked)


def _normalized(pattern: str, root: str) -> str:
    """Turn a Windows, absolute or `./` path into a pattern, since it would otherwise match nothing."""
    pattern = re.sub(r"\\(?=\w|$)", "/", pattern.strip())
    return re.sub(rf"^(!?)(?:\.|{re.escape(root)})/", r"\1/", pattern)


class Tracker:
    """Fingerprints the changes to a folder. The arguments are those of `open_workspace`."""

    def __init__(
        self,
        where: Where,
        ignore: Iterable[str] = (),
        max_file_size: int | None = None,
        resume: dict[str, Any] | None = None,
        own: Iterable[str | os.PathLike[str]] = (),
    ):
        self._disk = open_disk(where)
        self._limit = max_file_size or MAX_FILE_SIZE
        self._view = FolderState()
        if resume:
            self._ignore = IgnoreRules(**resume["ignore"], tracked=resume.get("tracked", ()))
        else:
            with failing_as(f"read {self._disk.path}"):
                self._ignore = ignore_rules(self._disk, ignore, own)
        self._start: str = resume["start"] if resume else self._look()

    def fingerprint(self) -> str:
        return fingerprint(self._start, self._look())

    def state(self) -> dict[str, Any]:
        """JSON for `resume=`."""
        return {"start": self._start, "ignore": self._ignore.state(), "tracked": sorted(self._ignore.tracked)}

    def _look(self) -> str:
        with failing_as(f"read {self._disk.path}"):
            self._view, _ = read_state(self._disk, self._ignore, self._limit, self._view)
        return self._view.id
