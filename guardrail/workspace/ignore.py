"""Which paths are left out. The rules are read once, so nothing that the agent writes can change them."""

import codecs
import fnmatch
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from guardrail.workspace.tree import parents

STAGING = ".guardrail-restore"  # exists only during a restore
CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", STAGING})
ALWAYS = CACHES | {".git"}
DEFAULTS = ("node_modules/", ".venv/", ".tox/", ".nox/")
RULE_FILE, VENV_MARK = ".gitignore", "pyvenv.cfg"


class _Pattern(NamedTuple):
    parts: list[str]  # an fnmatch pattern for each name in the path, or **
    folders_only: bool
    ignores: bool

    def matches(self, names: list[str]) -> bool:
        reached = {0}  # how many names the parts so far can account for; no backtracking
        for part in self.parts:
            if part == "**":
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(names) and fnmatch.fnmatchcase(names[n], part)}
            if not reached:
                return False
        return len(names) in reached


class _Patterns:
    """The lines of one .gitignore."""

    def __init__(self, lines: Iterable[str]):
        self._patterns = [pattern for line in lines if (pattern := _parse(line))][::-1]
        last_parts = {fnmatch.translate(pattern.parts[-1]) for pattern in self._patterns}
        self._may_match = re.compile("|".join(last_parts) or "(?!)").match  # rejects most names in one call

    def ignores(self, path: str, name: str, is_folder: bool) -> bool | None:
        if self._may_match(name):
            names = path.split("/")
            for pattern in self._patterns:
                if (is_folder or not pattern.folders_only) and pattern.matches(names):
                    return pattern.ignores
        return None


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
        self._own, self._defaults = _Patterns(self.patterns), _Patterns(DEFAULTS)
        self._in_folder: dict[str, _Patterns] = {}
        for folder, text in (files or {}).items():
            self.learn(folder, text)

    def learn(self, folder: str, text: str) -> None:
        self.files[folder] = text
        self._in_folder[folder] = _Patterns(text.split("\n"))

    def __call__(self, path: str, is_folder: bool) -> bool:
        """Whether to leave out a path whose own folder is captured."""
        parent, _, name = path.rpartition("/")
        if name in ALWAYS or path in self.paths:
            return True
        if self.patterns and (verdict := self._own.ignores(path, name, is_folder)) is not None:
            return verdict
        if path in self.tracked:
            return False
        if parent in self.tracked:
            return True
        for folder in (*parents(path), "") if self._in_folder else ():
            if patterns := self._in_folder.get(folder):
                verdict = patterns.ignores(path[len(folder) :].lstrip("/"), name, is_folder)
                if verdict is not None:
                    return verdict
        return is_folder and bool(self._defaults.ignores(path, name, is_folder))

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


def rule_text(data: bytes) -> str:
    return os.fsdecode(data.removeprefix(codecs.BOM_UTF8))  # as file names are decoded


def _parse(line: str) -> _Pattern | None:
    line = line.removesuffix("\r")
    text = line.rstrip(" ")
    text += " " if text.endswith("\\") and text != line else ""
    body = text.removeprefix("!")
    if not body.strip("/") or text.startswith("#"):
        return None
    parts = [re.sub(r"\\(.)|\[\^", _for_fnmatch, part) for part in body.strip("/").split("/")]
    if "/" not in body.rstrip("/"):
        parts.insert(0, "**")
    if parts[-1] == "**":
        parts.append("*")  # what is inside the folder, and not the folder itself
    return _Pattern(parts, body.endswith("/"), body == text)


def _for_fnmatch(found: re.Match[str]) -> str:
    return "[!" if found[1] is None else f"[{found[1]}]" if found[1] in "*?[" else found[1]
