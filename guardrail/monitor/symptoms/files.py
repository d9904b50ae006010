"""What a run has shown of each file, and the symptoms `edit_thrash` and `wrong_file`.

Nothing is read from disk, so a replay sees the same. Where a file's whole text is not known, its content is
a sum of hashes of lines. A replacement adds the new lines and takes away the old, so the sum can be followed
through edits without ever seeing the file.
"""

import re
from dataclasses import dataclass, field

from guardrail.monitor.reading import Symptom
from guardrail.trajectory.acts import Change, changes_of
from guardrail.trajectory.acts.paths import CODE, is_scratch_path, is_source_path
from guardrail.trajectory.step import TASK_LIMIT, Call

MOST_NAMES = 500
MOST_OF_ONE_NAME = 8
MOST_LINES = 2000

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
        file = self.find(path)
        name = path.rpartition("/")[2]
        same_name = self._by_name.pop(name, [])
        if not file:
            same_name = [*same_name[1 - MOST_OF_ONE_NAME :], file := File(path)]
        elif len(path) > len(file.path):
            file.path = path  # or a bare name would stand for every file of that name
        self._by_name[name] = same_name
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
            file.changed = True
            file.deleted = change.how == "delete"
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


REMEMBERED = 32  # contents of each file
LONGEST_TEXT = 20_000


def edit_thrash(changes: list[tuple[File, Change]], number: int) -> Symptom | None:
    found = None
    before = {file: file.content for file, _ in reversed(changes)}
    for file, change in changes:
        file.content = _after(file, change, number)
    for file, content in before.items():
        if file.content == content:
            continue
        left = file.earlier.pop(file.content, None)
        file.earlier[content] = number
        if len(file.earlier) > REMEMBERED:
            del file.earlier[next(iter(file.earlier))]
        if left and not is_scratch_path(file.path):
            found = Symptom(left, {"file": file.path})
    return found


def _after(file: File, change: Change, number: int) -> int:
    _, how, old, new = change
    text = file.text
    file.text = None
    if how == "write" or (how == "replace" and old and text and old in text):
        text = new if how == "write" else (text or "").replace(old, new, 1)
        file.text = text if len(text) <= LONGEST_TEXT else None
        content = hash(text.strip("\n"))
        return 0 if content == file.first_read else hash((content,))
    if how == "replace":
        moved = hash(new) - hash(old)  # for lines that only change places
        return file.content + (_sum(new) - _sum(old) or moved)
    if how == "undo":
        return next(reversed(file.earlier), file.content)
    return 0 if how == "restore" else hash((number, file.content))


def _sum(text: str) -> int:
    return sum(map(hash, text.splitlines()))


MOST_NAMED = 500

_WORD = re.compile(r"\w+")
_LIBRARY = re.compile(r"site-packages|dist-packages|node_modules|/lib/python|^/usr/|/\.cargo/|^//")


class WrongFile:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._task: set[str] = set()  # its words
        self._latest: set[str] = set()  # those of the latest thing that a person said
        self._names: set[str] = set()  # without folders: a traceback may come from another checkout
        self._named = ""
        self._on_target = False
        self._since = 0

    def read_prompt(self, prompt: str) -> None:
        self._latest = set(_WORD.findall(prompt[:TASK_LIMIT].lower()))
        self._task = self._task or self._latest
        self.read_paths(prompt[:TASK_LIMIT])

    def read_paths(self, text: str) -> None:
        """Take in the files that a task or a failure names."""
        for path in paths_in(text):
            if not _LIBRARY.search(path) and (file := self._files.get(path)).is_source:
                self._named = path
                self._on_target = self._on_target or file.changed
                if len(self._names) < MOST_NAMED:
                    self._names.add(path.rpartition("/")[2])

    def observe(self, changed: list[File], number: int) -> Symptom | None:
        sources = [file.path for file in changed if file.is_source]
        self._on_target = self._on_target or any(map(self._is_meant, sources))
        if not sources or self._on_target or not self._named:
            return None
        self._since = self._since or number
        return Symptom(self._since, {"file": sources[-1], "named_file": self._named})

    def _is_meant(self, path: str) -> bool:
        """A task often names a module or a class, and not its file."""
        folder, _, name = path.rpartition("/")
        stem = name.partition(".")[0].lower()
        module = folder.rpartition("/")[2] if stem in ("__init__", "index", "mod") else stem
        return name in self._names or module in self._task or module in self._latest
