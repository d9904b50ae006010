"""Which paths are left out. The rules are read once, so nothing that the agent writes can change them.

`.git/info/exclude` and ignore files outside the workspace are not read.
"""

import codecs
import os
import re
from collections.abc import Iterable
from typing import Any, Self

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from guardrail.workspace.snapshots import SnapshotStore, parents

STAGING = ".guardrail-restore"  # exists only during a restore
CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", STAGING})
ALWAYS = CACHES | {".git"}
DEFAULTS = ("node_modules/", ".venv/", ".tox/", ".nox/")
RULE_FILE = ".gitignore"
VENV_MARK = "pyvenv.cfg"
_MAX_WILDCARDS = 5  # in one pattern; with more, matching a long name can take hours


class _Patterns:
    """The lines of one .gitignore.

    Like Git, it is asked about one path at a time, from the top down. So a pattern has to match the whole
    path, where pathspec's own search would also take a match of a folder above it.
    """

    def __init__(self, lines: Iterable[str]):
        self._patterns: list[tuple[re.Pattern[str], bool]] = []  # last line first, with whether it ignores
        names = set()
        for line in map(_naming_the_last_part, lines):
            if regex := _regex(line):
                self._patterns.insert(0, (re.compile(regex, re.DOTALL), not line.startswith("!")))
                name = line.removeprefix("!").rstrip("/").rpartition("/")[2]
                names.add(_regex(f"/{name}") or "")
        self._may_match = re.compile("|".join(names) or "(?!)").match  # rejects most names in one call

    def ignores(self, path: str, name: str, is_folder: bool) -> bool | None:
        """None if no pattern matches."""
        if self._may_match(name):
            if is_folder:
                path += "/"
            for regex, ignores in self._patterns:
                if regex.fullmatch(path):
                    return ignores
        return None


def _naming_the_last_part(line: str) -> str:
    """The same pattern without a bare `*` or `**` at its end, for which pathspec matches only a prefix."""
    line = re.sub(r"(?<!\\) +$", "", line.removesuffix("\r"))
    line = re.sub(r"(^!?|/)\*\*(/?)$", r"\1**/*\2", line)
    return re.sub(r"(^!?|/)\*(/?)$", r"\1?*\2", line)


def _regex(line: str) -> str | None:
    """None for a comment, and for a line that is no usable pattern."""
    if len(re.findall(r"\*+", line)) > _MAX_WILDCARDS:
        return None
    try:
        regex, _ = GitIgnoreSpecPattern.pattern_to_regex(line)
    except ValueError:
        return None
    return regex and re.sub(r"\(\?P<\w+>", "(?:", regex)  # named groups could not be joined


class IgnoreRules:
    """In order of rank: the policy's patterns, Git's list of tracked files, each .gitignore, the defaults."""

    def __init__(
        self,
        patterns: Iterable[str] = (),
        files: dict[str, str] | None = None,
        paths: Iterable[str] = (),
        own: Iterable[str] = (),
        tracked: Iterable[str] = (),
    ):
        self.patterns = list(patterns)
        self.own = set(own)  # the guard's own files, whose changes are not reported
        self.paths = {*paths, *own}  # left out by their exact path
        self.tracked = set(tracked)  # ignored files that Git tracks, and the ignored folders above them
        self.learning = files is None  # until the first scan ends
        self.files: dict[str, str] = {}
        self._policy = _Patterns(self.patterns)
        self._defaults = _Patterns(DEFAULTS)
        self._in_folder: dict[str, _Patterns] = {}
        for folder, text in (files or {}).items():
            self.learn(folder, os.fsencode(text))

    def learn(self, folder: str, data: bytes) -> None:
        """Take in a folder's .gitignore."""
        self.files[folder] = os.fsdecode(data.removeprefix(codecs.BOM_UTF8))  # as file names are decoded
        self._in_folder[folder] = _Patterns(self.files[folder].split("\n"))

    def __call__(self, path: str, is_folder: bool) -> bool:
        """Whether to leave out a path whose own folder is captured."""
        parent, _, name = path.rpartition("/")
        if name in ALWAYS or path in self.paths:
            return True
        if self.patterns and (ignored := self._policy.ignores(path, name, is_folder)) is not None:
            return ignored
        if path in self.tracked:
            return False
        if parent in self.tracked:
            return True
        for folder in (*parents(path), ""):
            if patterns := self._in_folder.get(folder):
                ignored = patterns.ignores(path[len(folder) :].lstrip("/"), name, is_folder)
                if ignored is not None:
                    return ignored
        return is_folder and bool(self._defaults.ignores(path, name, is_folder))

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether a path, or a folder above it, is left out."""
        return self(path, is_folder) or any(self(parent, True) for parent in parents(path))

    def save(self, store: SnapshotStore) -> None:
        store.set_note("ignore", self.state())
        store.set_note("tracked", sorted(self.tracked))

    @classmethod
    def load(cls, store: SnapshotStore) -> Self:
        return cls(**store.get_note("ignore"), tracked=store.get_note("tracked") or ())

    def state(self) -> dict[str, Any]:
        """The arguments that make these rules again, except `tracked`, which the first release lacks."""
        return {
            "patterns": self.patterns,
            "files": self.files,
            "paths": sorted(self.paths),
            "own": sorted(self.own),
        }


class OnlyPaths(IgnoreRules):
    """Ignores all but the given paths, the folders above them and, if `recursive`, what is inside them."""

    def __init__(self, paths: Iterable[str], recursive: bool = False):
        super().__init__(files={})
        given = set(paths)
        self._wanted = {each for path in given for each in (path, *parents(path))}
        self._whole = given if recursive else set()

    def __call__(self, path: str, is_folder: bool) -> bool:
        if path.rpartition("/")[2] in ALWAYS:
            return True
        return path not in self._wanted and self._whole.isdisjoint(parents(path))
