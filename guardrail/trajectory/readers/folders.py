"""The files to look at in a folder, in an order that is the same on every machine."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from guardrail.errors import InputError
from guardrail.trajectory.readers import harbor

_PASSED_OVER = ("node_modules", "__pycache__", "__MACOSX")
_EVENT_FILE = re.compile(r"(?:event-)?(\d{1,9})(?:-[\w-]+)?\.json")


def logs_in(folder: Path) -> Iterator[Path]:
    """The files, and the folders that hold one run between them: Harbor's trials and OpenHands' events."""
    return map(Path, log_names_in(folder))


def log_names_in(folder: Path) -> Iterator[str]:
    """`logs_in` as plain strings, which is several times faster in a folder of thousands."""
    pending, entered = [(str(folder), folder.is_file())], set()
    while pending:
        name, is_file = pending.pop()
        if is_file:
            yield name
        elif (path := Path(name)).is_dir() and (real := path.resolve()) not in entered:  # links may loop
            entered.add(real)
            if event_files(path) or harbor.is_trial(path):
                yield name
            elif real.name == "agent" and harbor.is_trial(real.parent):
                yield str(real.parent)
            else:
                pending += [(child.path, _is_file(child)) for child in reversed(_children(path))]


def event_files(folder: Path) -> list[Path]:
    """OpenHands keeps a conversation as a folder of numbered files, an event in each."""
    if folder.name != "events" or not folder.is_dir():
        return []
    numbers = {Path(file): _EVENT_FILE.fullmatch(file.name) for file in _children(folder)}
    numbered = sorted((int(found[1]), file) for file, found in numbers.items() if found and file.is_file())
    return [file for _, file in numbered] if len(numbered) == len(numbers) else []


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # a link that leads to itself
        return False


def _children(folder: Path) -> list[os.DirEntry[str]]:
    try:
        names = {child.name: child for child in os.scandir(folder)}
    except OSError as error:
        raise InputError(error.strerror or str(error), folder) from None
    # OpenHands writes each run again: beside `output.jsonl` call by call, beside `events` page by page.
    again = {"llm_completions": "output.jsonl", "event_cache": "events"}
    if folder.name == "storage":  # opencode's messages and parts are read by way of their session
        again |= {"message": "session", "part": "session"}
    kept = (name for name in sorted(names) if not name.startswith(".") and name not in _PASSED_OVER)
    return [names[name] for name in kept if not (name in again and again[name] in names)]
