"""What has been learned of one call while its parts are read, and the changes that a patch makes."""

import re
from dataclasses import dataclass, field
from itertools import islice

from guardrail.trajectory.acts.paths import is_file_name, tidy
from guardrail.trajectory.step import Change, How, Kind

TEXT_LIMIT = 100_000  # characters of one word, script or patch
EFFORT = 3000  # words in one call; a longer text uses up one for every hundred characters
MOST_FILES = 100
_RANKED: tuple[Kind, ...] = ("test", "run", "setup", "search", "read")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(slots=True)
class Act:
    """What one call does. The readers of its command, script or arguments each add to it."""

    kinds: set[Kind] = field(default_factory=set)
    files: dict[str, None] = field(default_factory=dict)  # in order, each once
    changes: list[Change] = field(default_factory=list)
    executed: set[str] = field(default_factory=set)  # the files that it runs
    command: str | None = None
    waits: bool = False
    submits: bool = False
    side_effect: str | None = None
    last: Kind | None = None  # of the program that sets the exit code; `search` if 1 only means "none"
    starts_job: bool = False
    tests_in_background: bool = False
    folder: str = ""  # where `cd` has led
    variables: dict[str, list[str]] = field(default_factory=dict)  # the shell's
    effort: int = EFFORT  # what is left

    @property
    def kind(self) -> Kind:
        """The most significant thing done. Writing a script in order to run it counts as running it."""
        if "edit" in self.kinds:
            return "edit"
        for change in self.changes:
            if change.path not in self.executed:
                return "edit"
        if not self.submits:
            for kind in _RANKED:
                if kind in self.kinds:
                    return kind
        return "other"

    def did(self, kind: Kind, *paths: str) -> None:
        self.kinds.add(kind)
        self.last = kind
        for path in paths:
            self.touch(path)

    def touch(self, path: str) -> str | None:
        if len(self.files) >= MOST_FILES or not is_file_name(path):
            return None
        path = tidy(path, self.folder)
        self.files[path] = None
        return path

    def change(self, path: str, how: How = "unknown", old: str = "", new: str = "") -> None:
        self.last = "edit"
        if len(self.changes) >= MOST_FILES or not (known := self.touch(path)):
            self.kinds.add("edit")
        elif len(old) + len(new) > TEXT_LIMIT:
            self.changes.append(Change(known, "unknown"))
        else:
            self.changes.append(Change(known, how, old, new))

    def execute(self, path: str) -> str | None:
        """Note that a file is run. Gives its text, if this very call wrote it."""
        if not (known := self.touch(path)):
            return None
        self.executed.add(known)
        return next((c.new for c in reversed(self.changes) if c.path == known and c.how == "write"), None)

    def can_read(self, effort: int) -> bool:
        """Whether this much more may be read. What is not read might do anything, so it is a barrier."""
        self.effort -= effort
        if self.effort < 0:
            self.side_effect = self.side_effect or "a command too long to read"
        return self.effort >= 0

    def can_read_text(self, length: int, per_word: int) -> bool:
        """As `can_read`, for a text in which `per_word` characters take the effort of one word."""
        if length >= TEXT_LIMIT:
            return self.can_read(length)
        return self.can_read(1 + length // per_word)


_HEADER = re.compile(
    r"^(?:\*\*\* (Add|Update|Delete) File: ([^\n]{1,300})"
    r"|--- ([^\t\n]{1,300})[^\n]{0,80}\n\+\+\+ ([^\t\n]{1,300}))",
    re.MULTILINE,
)
_HOW: dict[str, How] = {"Add": "write", "Update": "replace", "Delete": "delete"}


def read_patch(text: str, act: Act, reverse: bool = False) -> None:
    """Note the changes in `text`, a unified diff or a patch for `apply_patch`."""
    act.did("edit")
    whole = len(text) <= TEXT_LIMIT
    text = text[:TEXT_LIMIT]
    if not act.can_read(len(text) // 100):
        return
    removed, added = "+-" if reverse else "-+"
    headers = list(islice(_HEADER.finditer(text), MOST_FILES + 1))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    for header, end in zip(headers, ends, strict=False):
        verb, path, before, after = (part and part.strip() for part in header.groups())
        if after == "/dev/null":
            verb = "Delete"
            path = before.removeprefix("a/")
        elif not verb:
            verb = "Add" if before == "/dev/null" else "Update"
            path = after.removeprefix("b/")
        lines = text[header.end() : end].split("\n")
        old = "\n".join(line[1:] for line in lines if line.startswith(removed))
        new = "\n".join(line[1:] for line in lines if line.startswith(added))
        if whole and (verb == "Update" or not reverse):
            act.change(path, _HOW[verb], old, new)
        else:
            act.change(path, "unknown", old, new)
