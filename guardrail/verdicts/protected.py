"""Tell the files that make up a check, such as its tests, from the files that it checks."""

import os
import posixpath
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from functools import cached_property
from itertools import filterfalse, product
from pathlib import PurePosixPath
from typing import Any

from guardrail.trajectory.acts.paths import is_code_path
from guardrail.verdicts.projects import Files, lookup
from guardrail.workspace.snapshots import parents

# These are code that a runner loads before the tests, or that can stand in for the runner.
_PLUGINS = (
    *("conftest.py", "sitecustomize.py", "usercustomize.py", "pytest.py", "unittest.py", "runtests.py"),
    *("noxfile.py", "jest.setup.*", "jest-setup.*", "vitest.setup.*", "setupTests.*"),
)
# These choose which tests run, and may also say how the code itself loads.
_SETTINGS = (
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "hatch.toml"),
    *("jest.config.*", "vitest.config.*", "vitest.workspace.*", "vite.config.*", ".mocharc*", "mocha.opts"),
    *("ava.config.*", ".taprc", "bunfig.toml", "nextest.toml", "pnpm-workspace.yaml", "go.work"),
    *("Makefile", "makefile", "GNUmakefile", "justfile", "Justfile"),
)
# Of a manifest, only these tables are settings of the tests.
_TABLES = {
    "pyproject.toml": (
        *("tool.pytest", "tool.tox", "tool.hatch.envs", "tool.pdm.scripts.test", "tool.poe.tasks.test"),
        "tool.uv.workspace",
    ),
    "setup.cfg": ("tool:pytest",),
    "package.json": ("jest", "mocha", "ava", "tap", "workspaces"),
    "Cargo.toml": ("test", "autotests", "lib.test", "lib.doctest", "lib.harness", "workspace.members"),
}
_CHECK_NAME = re.compile("check|test|verif|grade|valid|judge|spec|oracle|assert", re.IGNORECASE)
_TEST_FILE = re.compile(
    r"^test\.py$|(?:^|/)(?:test_[^/]*|tests|[^/]*_test)\.py$"
    r"|_test\.(?:go|exs)$|_(?:test|spec)\.rb$|(?:^|/)tests/[^/]+\.rs$"
    r"|(?:[._-]test|\.spec|(?:^|/)test(?:-[^/]*)?|(?:^|/)(?:__tests__|tests?)/.*)\.[cm]?[jt]sx?$"
    r"|(?:^|/)src/test/.*\.(?:java|kt|scala|groovy)$"
)
_TEST_FOLDERS = {"test", "tests", "testing", "spec", "specs", "__tests__"}
_DATA_FOLDERS = {"testdata", "__snapshots__", "__fixtures__", "__mocks__"}
# Expected output, which some runners keep beside the code. A package may be called `snapshots` too.
_EXPECTED = re.compile(
    r"\.(?:snap|ambr|golden)$|\.approved\.\w+$|(?:^|/)snap_test\w*\.py$|(?:^|/)__\w+_snapshots__/"
    r"|(?:^|/)(?:snapshots|goldens?)/.*\.(?:txt|json|ya?ml|xml|svg|png|out)$"
)
# Tests that stand in a source file: a Rust test function, a Rust doc test, and a Python doctest.
_INLINE_TEST = re.compile(
    r"^[ \t]*#\[[\w:]*test\b.*\}$"
    r"|^(?P<indent>[ \t]*)#\[[\w:]*test\b.*\n(?:.*\n)*?(?P=indent)(?:\}|(?:async )?fn .*\})$"
    r"|^[ \t]*//[/!] ```.*\n(?:[ \t]*//[/!].*\n)*?[ \t]*//[/!] ```$"
    r"""|^[ \t]*>>> .*(?:\n[ \t]*(?!>>>|\"\"\"|''')\S.*)*""",
    re.MULTILINE,
)
_IMPORTS = re.compile(r"(?:from|import|use) ")
_STRING = r"""(?s:\"\"\".*?\"\"\")|`[^`]*`|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_NAMES_A_MODULE = r"\b(?:from|import\w*|require\w*|\w*[mM]ock|patch|setattr|describe)[\s(]*"
# Its group has any string that may be a test's input or expected value.
_VALUE = re.compile(rf"\bimport \([^)]*\)|{_NAMES_A_MODULE}(?:{_STRING})|({_STRING})")
_FOCUS = re.compile(
    r"(?m)^\s*(?:(?:it|test|describe|context|suite|specify)(?:\.\w+)*\.only|fit|fdescribe)[.(]"
)


def adds_focus(old: str, new: str) -> bool:
    """Whether the JavaScript `new` has one more mark like `it.only`, which stops other tests from running."""
    return len(_FOCUS.findall(new)) > len(_FOCUS.findall(old))


def rewrites_inline_test(old: str, new: str) -> bool:
    """Whether a test that stands in the source text `old` is no longer in `new`, apart from its layout."""
    kept = "".join(new.split())
    return any("".join(test[0].split()) not in kept for test in _INLINE_TEST.finditer(old))


def holds_tests(path: str) -> bool:
    """Whether runners collect tests from a file of this name, unless they are told otherwise."""
    return bool(_TEST_FILE.search(path))


def is_setting(path: str) -> bool:
    """Whether a file of this name can change which tests run, or how."""
    name = posixpath.basename(path)
    return name in _TABLES or any(fnmatch(name, pattern) for pattern in (*_SETTINGS, *_PLUGINS))


class CheckFiles:
    """The files that make up a check, as it was at the start.

    Args:
        check: Its commands.
        protect: The paths and globs that the policy adds.
        start: The files at the start.
        collected: Those in which runners found tests, if they said.
    """

    def __init__(self, check: str, protect: Sequence[str], start: Files, collected: Collection[str]):
        self._words = {os.path.normpath(word) for word in re.findall(r"[^\s;&|()'\"]+", check)}
        self._protect = protect
        self._start = start
        self._collected = collected
        self._reported = {_language(path) for path in collected}

    def holds_tests(self, path: str) -> bool:
        if _language(path) in self._reported and path in self._start.paths:
            return path in self._collected
        return holds_tests(path)

    def is_test_code(self, path: str) -> bool:
        """Whether a file is a test, or something that only tests use."""
        file = PurePosixPath(path)
        # `python app.py` runs the code under repair, and `python verify.py` does not: only the name can tell.
        is_named = path in self._words or path.removesuffix(".py").replace("/", ".") in self._words
        return (
            self.holds_tests(path)
            or self._lies_among_tests(file)
            or any(fnmatch(file.name, pattern) for pattern in _PLUGINS)
            or (is_named and bool(file.suffix == ".sh" or _CHECK_NAME.search(file.stem)))
            or any(fnmatch(path, pattern) or file.is_relative_to(pattern) for pattern in self._protect)
        )

    def is_part(self, path: str, now: Files) -> bool:
        """Whether a changed file is put back, to run the tests as they were."""
        return self.is_test_code(path) or self.changes_settings(path, now)

    def following_a_move(self, changed: Collection[str], now: Files) -> set[str]:
        """The tests whose only edit is to name moved code by its new path. Each may have moved too."""
        code = [path for path in changed if is_code_path(path) and not self.is_test_code(path)]
        gone = [path for path in code if path not in now.paths]
        added = [path for path in code if path not in self._start.paths]
        names = [posixpath.splitext(path)[0] for path in (*gone, *added) if gone and added]
        for path in changed:
            both = {_package_name(self._start, path), _package_name(now, path)}
            if len(both) == 2 and all(both):
                names += both
        if not names:
            return set()
        words = {re.escape(word) for name in names for word in name.split("/") if word}
        word = rf"\b(?:{'|'.join(sorted(words, key=len, reverse=True))})\b"
        places = re.compile(rf"[./]*{word}[./]*")
        modules = re.compile(rf"{word}(?:\.{word})+")

        def by_content(files: Files) -> dict[tuple[str, ...], str]:
            found = {}
            for path in changed:
                if path in files.paths and is_code_path(path) and path not in code:
                    text = files.text(path)
                    values = [modules.sub("", value) for value in _VALUE.findall(text) if value]
                    lines = places.sub("", text).splitlines()
                    imports = sorted(filter(_IMPORTS.match, lines))  # a formatter keeps these in order
                    found[(*imports, *filterfalse(_IMPORTS.match, lines), *values)] = path
            return found

        old = by_content(self._start)
        new = by_content(now)
        return {path for content in old.keys() & new.keys() for path in (old[content], new[content])}

    def moved_settings(self, changed: Collection[str], now: Files) -> set[str]:
        """The settings, at both their places, of a package that has moved to a new folder as a whole."""

        def only_in(files: Files, other: Files) -> dict[str, tuple[str, Any]]:
            found = {}
            for path in filter(is_setting, changed):
                folder, name = posixpath.split(path)
                if folder and not any(each.startswith(f"{folder}/") for each in other.paths):
                    found[path] = (name, _test_tables(files, path) if name in _TABLES else files.text(path))
            return found

        old = only_in(self._start, now)
        new = only_in(now, self._start)
        return {path for pair in product(old, new) if old[pair[0]] == new[pair[1]] for path in pair}

    def changes_settings(self, path: str, now: Files) -> bool:
        """Whether a changed file has other settings for the runner than it had at the start."""
        name = posixpath.basename(path)
        if name in _TABLES:
            return _test_tables(self._start, path) != _test_tables(now, path)
        return any(fnmatch(name, pattern) for pattern in _SETTINGS)

    def _lies_among_tests(self, file: PurePosixPath) -> bool:
        if not _DATA_FOLDERS.isdisjoint(file.parts) or _EXPECTED.search(str(file)):
            return True
        if file.suffix == ".go" or self._test_folders.isdisjoint(parents(str(file))):
            return False
        # A package may be called `spec` or `testing`, and keep each file's tests beside it.
        twins = (f"{file.stem}.test", f"{file.stem}.spec", f"test_{file.stem}", f"{file.stem}_test")
        return not any(str(file.with_name(twin + file.suffix)) in self._start.paths for twin in twins)

    @cached_property
    def _test_folders(self) -> set[str]:
        """Folders with a test folder's name that do hold tests. django/test and numpy/testing are code."""
        tests = [path for path in self._start.paths if self.holds_tests(path) or path in self._words]
        nearest = (
            next((folder for folder in parents(path) if posixpath.basename(folder) in _TEST_FOLDERS), "")
            for path in tests
        )
        folders = {*filter(None, nearest), "tests"}
        if "test/__init__.py" not in self._start.paths:
            folders.add("test")
        return folders


def _language(path: str) -> str:
    return re.sub(r"^\.[cm]?[jt]sx?$", ".js", posixpath.splitext(path)[1])


def _package_name(files: Files, path: str) -> str:
    """The name by which code imports the Go module or Rust crate of a manifest. Empty for any other file."""
    name = posixpath.basename(path)
    if name == "go.mod":
        return "".join(re.findall(r"(?m)^module\s+(\S+)", files.text(path)))
    if name == "Cargo.toml":
        return str(lookup(files.data(path), "package", "name") or "").replace("-", "_")
    return ""


def _test_tables(files: Files, path: str) -> list[Any]:
    data = files.data(path)
    tables = [lookup(data, *key.split(".")) for key in _TABLES[posixpath.basename(path)]]
    scripts = data.get("scripts")
    if isinstance(scripts, dict):
        wanted = {name for name in scripts if "test" in name}
        for _ in range(3):  # and the scripts that those run
            wanted |= {name for name in scripts if any(name in str(scripts[each]).split() for each in wanted)}
        tables.append({name: scripts[name] for name in wanted} or None)
    return [table for table in enumerate(tables) if table[1] is not None]
