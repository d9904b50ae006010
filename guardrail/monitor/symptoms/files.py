"""What a run has shown of each file. Nothing is read from disk, so a replay sees the same."""

import re
from dataclasses import dataclass, field

from guardrail.trajectory.acts import Change, changes_of
from guardrail.trajectory.acts.paths import CODE, is_source_path
from guardrail.trajectory.step import Call

MOST_NAMES, MOST_NAMESAKES, MOST_LINES = 500, 8, 2000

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
    lines: set[int] = field(default_factory=set)  # hashes of the lines read since it last changed
    added: set[int] = field(default_factory=set)  # hashes of the lines that the agent put in a test
    checks: int = 0  # the most assertions seen in it
    exclusions: set[str] = field(default_factory=set)  # the settings seen in it that leave out tests

    @property
    def is_source(self) -> bool:
        """Code that was there before the agent, and is no test."""
        return not self.own and is_source_path(self.path)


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
        file, name = self.find(path), path.rpartition("/")[2]
        namesakes = self._by_name.pop(name, [])
        if not file:
            namesakes = [*namesakes[1 - MOST_NAMESAKES :], file := File(path)]
        elif len(path) > len(file.path):
            file.path = path  # or a bare name would stand for all its namesakes
        self._by_name[name] = namesakes
        if len(self._by_name) > MOST_NAMES:
            del self._by_name[next(iter(self._by_name))]
        return file

    def changed_by(self, call: Call) -> list[tuple[File, Change]]:
        changed = []
        for change in changes_of(call):
            new = not self.find(change.path) and (
                change.how == "write" or change == (change.path, "replace", "", "")
            )
            file = self.get(change.path)
            file.own = file.own or new
            file.changed, file.deleted = True, change.how == "delete"
            file.lines.clear()
            changed.append((file, change))
        return changed


def paths_in(text: str) -> list[str]:
    """The code files that a text names. Finding the extension first is much the faster way."""
    found: dict[str, None] = {}
    for extension in _EXTENSION.finditer(text):
        if stem := _PATH_BACKWARDS.match(text[max(extension.start() - 200, 0) : extension.start()][::-1]):
            found[stem[0][::-1].removeprefix("./") + extension[0]] = None
    return list(found)
