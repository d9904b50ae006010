"""Lets the guarded agents that work in one folder know of each other, so that none undoes another's work.

Each run appends a line to a file of its own in the state folder, at every step.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guardrail.workspace.disk import SECOND
from guardrail.workspace.home import home, private
from guardrail.workspace.writes import Writes

_LONGEST_CALL = 600 * SECOND  # a run that has been silent for longer is taken to have ended


class _Entry(NamedTuple):
    time: int
    folder: str
    named: list[str]  # the files that the step's calls say they write
    wrote: bool  # whether they can have written any
    process: int  # its id while the agent goes on working, and otherwise 0


def note_step(run_id: str, folder: Path, writes: Writes, goes_on: bool) -> None:
    wrote = writes.any_file or bool(writes.named)
    process = os.getpid() if goes_on else 0
    entry = _Entry(time.time_ns(), os.path.realpath(folder), sorted(writes.named), wrote, process)
    with suppress(OSError), open(private("agents") / _file_name(run_id), "a") as file:
        file.write(json.dumps(entry) + "\n")


def others_writes(run_id: str, folder: str, since: int) -> Writes | None:
    """What other runs name as written in the folder since that time, or None if none can have written."""
    found = False
    named: set[str] = set()
    oldest = time.time_ns() - _LONGEST_CALL
    for entries in _entries_of_others(run_id, min(since, oldest)):
        last = entries[-1]
        if Path(last.folder).is_relative_to(folder) or Path(folder).is_relative_to(last.folder):
            steps = [entry for entry in entries if entry.time > since and entry.wrote]
            named.update(name for entry in steps for name in entry.named)
            found = found or bool(steps) or (last.time > oldest and _is_alive(last.process))
    return Writes(frozenset(named), any_file=True) if found else None


def files() -> Iterable[Path]:
    return (home() / "agents").glob("*.1.jsonl")


def _file_name(run_id: str) -> str:
    return hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:32] + ".1.jsonl"  # 1 is the format


def _entries_of_others(run_id: str, changed_since: int) -> Iterator[list[_Entry]]:
    for file in files():
        with suppress(FileNotFoundError, ValueError):  # it was just removed, or a full disk cut it short
            if file.name != _file_name(run_id) and file.stat().st_mtime_ns > changed_since:
                lines = file.read_text().split("\n")[:-1]
                if lines:
                    yield [_Entry(*json.loads(line)) for line in lines]


def _is_alive(process: int) -> bool:
    try:
        if process:
            os.kill(process, 0)
    except OSError:
        return False
    return bool(process)
