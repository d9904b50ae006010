"""What a run has shown of each file. Nothing is read from disk, so a replay sees the same.

Where a file's whole text is not known, its content is a sum of hashes of lines. A replacement adds the new
lines and takes away the old, so the sum can be followed through edits without ever seeing the file.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from guardrail.trajectory.acts.paths import CODE, is_source_path
from guardrail.trajectory.step import Change

MOST_NAMES = 500
MOST_OF_ONE_NAME = 8
MOST_LINES = 2000
MOST_CONTENTS = 32  # of each file
LONGEST_TEXT = 20_000

_EXTENSION = re.compile(rf"\.(?:{CODE})\b(?![.(]\w)")
_PATH_BACKWARDS = re.compile(r"[\w./-]{1,200}")


@dataclass(slots=True, eq=False)
class File:
    path: str
    own: bool = False  # the agent made it
    changed: bool = False
    deleted: bool = False
    content: int = 0  # a hash, relative to the content at the start
    text: str | None = None  # the content itself, where the agent wrote all of it
    first_read: int | None = None  # a hash of what reading it gave, before any change
    earlier: dict[int, int] = field(default_factory=dict)  # each content, and the step that left it
    shown: str = ""  # by the first read since it last changed, whose lines are hashed only if another comes
    lines: set[int] = field(default_factory=set)  # hashes of the lines read since it last changed
    added: set[int] = field(default_factory=set)  # hashes of the lines that the agent put in a test
    checks: int = 0  # the most assertions seen in it
    exclusions: set[str] = field(default_factory=set)  # the settings seen in it that leave out tests

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_source(self) -> bool:
        """Code that was there before the agent, and is no test."""
        return not self.own and is_source_path(self.path)

    def read(self, output: str) -> bool:
        """Note the lines that a read showed, and say whether all had been seen."""
        if not self.shown:
            self.shown = output
            return False
        self.lines = self.lines or set(map(hash, self.shown.splitlines()))
        lines = set(map(hash, output.splitlines()))
        seen = bool(lines) and lines <= self.lines
        if len(self.lines) < MOST_LINES:
            self.lines |= lines
        return seen

    def apply(self, change: Change, number: int) -> None:
        """Follow the content through `change`, which step `number` made."""
        text = self.text
        self.text = None
        if change.how == "write":
            self._set_text(change.new)
        elif change.how == "replace" and change.old and text and change.old in text:
            self._set_text(text.replace(change.old, change.new, 1))
        elif change.how == "replace":
            added = sum(map(hash, change.new.splitlines())) - sum(map(hash, change.old.splitlines()))
            self.content += added or hash(change.new) - hash(change.old)  # lines may only change places
        elif change.how == "undo":
            self.content = next(reversed(self.earlier), self.content)
        elif change.how == "restore":
            self.content = 0
        else:  # unlike any other content
            self.content = hash((number, self.content))

    def _set_text(self, text: str) -> None:
        if len(text) <= LONGEST_TEXT:
            self.text = text
        whole = hash(text.strip("\n"))
        # Hashed again, or a text of one line would equal the start with that line added.
        self.content = 0 if whole == self.first_read else hash((whole,))


class SeenFiles:
    """Files by path. Two paths name one file if one is the end of the other."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[File]] = {}  # the latest used last

    def find(self, path: str) -> File | None:
        for file in self._by_name.get(path.rpartition("/")[2], ()):
            if file.path == path or file.path.endswith(f"/{path}") or path.endswith(f"/{file.path}"):
                return file
        return None

    def get(self, path: str) -> File:
        file = self.find(path)
        name = path.rpartition("/")[2]
        same_name = self._by_name.pop(name, [])
        if not file:
            file = File(path)
            same_name = [*same_name[1 - MOST_OF_ONE_NAME :], file]
        elif len(path) > len(file.path):
            file.path = path  # or a bare name would stand for every file of that name
        self._by_name[name] = same_name
        keep_latest(self._by_name, MOST_NAMES)
        return file

    def changed_by(self, change: Change) -> File:
        """The file that `change` is to, now marked as changed."""
        may_create = change.how == "write" or change == Change(change.path, "replace")  # as `touch` does
        is_new = may_create and not self.find(change.path)
        file = self.get(change.path)
        file.own = file.own or is_new
        file.changed = True
        file.deleted = change.how == "delete"
        file.shown = ""
        file.lines.clear()
        return file


def keep_latest(table: dict[Any, Any], most: int) -> None:
    """Drop the oldest entry of `table`, if it has one more than `most`."""
    if len(table) > most:
        del table[next(iter(table))]


@lru_cache(maxsize=256)  # runs of one task share its text, and many of its failures
def paths_in(text: str) -> tuple[str, ...]:
    """The code files that a text names. Finding the extension first is much the faster way."""
    found: dict[str, None] = {}
    for extension in _EXTENSION.finditer(text):
        before = text[max(extension.start() - 200, 0) : extension.start()]
        if stem := _PATH_BACKWARDS.match(before[::-1]):
            found[stem[0][::-1].removeprefix("./") + extension[0]] = None
    return tuple(found)
