"""What a change can reach: the tests near it, and whether any check reads it at all."""

import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from guardrail.trajectory.acts.paths import is_code_path, is_prose
from guardrail.verdicts.detect import Project
from guardrail.verdicts.projects import MANIFESTS, Files, Kind, lookup
from guardrail.verdicts.protected import holds_tests, is_setting

PACKAGE_FILES = ("__init__", "index", "mod", "lib", "main")  # imported by their folder's name
_GENERIC = {"src", "test", "tests", "index", "py", "js"}  # in a test's path these say nothing of its subject
CODE: dict[Kind, re.Pattern[str]] = {
    "python": re.compile(r"\.py$"),
    "node": re.compile(r"\.(?:[cm]?[jt]sx?|vue|svelte)$"),
    "go": re.compile(r"\.go$"),
    "rust": re.compile(r"\.rs$"),
}
_IMPORT = re.compile(
    r"""^[ \t]*(?:from[ \t]+\S+[ \t]+)?import[ \t]+(?:\([^)]*\)|.*)|^[ \t]*(?:pub )?(?:use|mod) .*"""
    r"""|\b(?:from|require|import|import_module|importorskip)\b[ (]*["'][^"'\n]+["']""",
    re.MULTILINE,
)
_READS_PROSE = "doctest-glob|sybil|markdown|mdx|remark|prettier"
_READS_ANY_FILE = re.compile(
    r"\b(?:os\.walk|listdir|scandir|iterdir|r?glob|readdir|ls-files|read_dir|WalkDir)"
)
_COMPILER_SETTINGS = re.compile(r"(?i)package\.json$|jest|babel|swcrc|transform|preprocess")


class Reach:
    """Which tests import which files, as far as their text shows.

    Args:
        files: The project.
        is_test: Whether a file holds tests.
    """

    def __init__(self, files: Files, is_test: Callable[[str], bool] = holds_tests):
        self._files = files
        self._code = [path for path in files.paths if is_code_path(path)]
        self._tests = set(filter(is_test, self._code))
        self._imports: dict[str, set[str]] = {}

    def direct(self, changed: Collection[str], among: Collection[str] = ()) -> set[str]:
        """The test files, `among` these, that were changed, are named after a changed file or import one."""
        names = {name for path in changed for name in _names(path)}
        packages = {posixpath.dirname(path) for path in changed if path.endswith(".go")}
        data = [posixpath.basename(path) for path in changed if not is_code_path(path) and not is_prose(path)]
        return {
            test
            for test in among or self._tests
            if test in changed
            or (test.endswith(".go") and posixpath.dirname(test) in packages)
            or any(re.search(rf"(?<![a-z\d]){re.escape(name)}(?![a-z\d])", test) for name in names - _GENERIC)
            or not names.isdisjoint(self._imported(test))
            or any(name in self._files.text(test) for name in data)
        }

    def all(self, changed: Collection[str]) -> set[str]:
        """The same, with those that reach a changed file through other modules."""
        reached = set(changed)
        added = reached
        while added:
            names = {name for path in added for name in _names(path)}
            others = (path for path in self._code if path not in reached and path not in self._tests)
            added = {path for path in others if not names.isdisjoint(self._imported(path))}
            reached |= added
        if any(posixpath.basename(path) == "conftest.py" for path in reached):
            return set(self._tests)  # its fixtures hand the code to tests that do not import it
        return self.direct(reached)

    def to_run(self, changed: Collection[str]) -> list[str]:
        """The test files for `{tests}`. None, if a change has no known test, so that all must run."""
        changed = [path for path in changed if not is_prose(path)]
        if not all(is_code_path(path) and self.all([path]) for path in changed):
            return []
        return sorted(self.all(changed))

    def imports(self, path: str, other: str) -> bool:
        """Whether a file imports another, or a folder."""
        names = _names(other) or {posixpath.basename(other)}
        return not (names - _GENERIC).isdisjoint(self._imported(path))

    def _imported(self, path: str) -> set[str]:
        if path not in self._imports:
            lines = " ".join(_IMPORT.findall(self._files.text(path)))
            self._imports[path] = set(re.findall(r"[\w-]+", lines))
            if re.search(r"""["']\.\.?/?(?:\.\./?)*["']""", lines):  # as in require("..")
                self._imports[path].add("index")
        return self._imports[path]


def _names(path: str) -> set[str]:
    """The words by which other files import this one."""
    file = PurePosixPath(path)
    if not is_code_path(path):
        return set()
    if file.suffix == ".go":
        return {file.parent.name} - {""}
    if file.stem in PACKAGE_FILES:
        return {file.parent.name, file.stem} - {"", "__init__"}
    return {file.stem.partition(".")[0]}


def untested(changed: Collection[str], project: Project) -> list[str]:
    """The changed code, if all of it is in a member or a language that `auto` found no tests for."""
    code = {path: kind for path in changed for kind in CODE if CODE[kind].search(path)}
    steps = [step for step in project.steps if step.role == "tests"]
    marks = set()  # by which the tested members may use that code all the same
    for path, kind in code.items():
        holders = [member for member in project.members if member.kind == kind and member.holds(path)]
        folders = {member.folder for member in holders}
        if any(not step.kind or (step.kind == kind and step.folder in folders) for step in steps):
            return []
        marks.add(posixpath.basename(path))
        if any(step.kind == kind for step in steps):
            marks.update(posixpath.basename(folder) for folder in folders if folder)
            marks.update(str(member.manifest.get("name")) for member in holders if member.folder)
    if not code or Reach(project.files).all(code):
        return []
    manifests = {posixpath.join(step.folder, MANIFESTS[step.kind][0]) for step in steps if step.kind}
    users = (path for path in project.files.paths if path in manifests or holds_tests(path))
    is_used = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, marks))})(?![\w-])")
    if any(is_used.search(project.files.text(path)) for path in users):
        return []
    return sorted(code)


def may_read(prose: Collection[str], files: Files, check: str) -> bool:
    """Whether a check may read one of these files of prose. In doubt, it may."""
    marks = [re.escape(PurePosixPath(path).name) for path in prose]
    for file in map(PurePosixPath, prose):
        if file.suffix:
            marks.append(rf"""["'*}}]{re.escape(file.suffix)}\b""")
        marks += [rf"""["'/]{re.escape(word)}["'/]""" for word in (file.stem, *file.parent.parts)]
    names_it = re.compile("|".join([*marks, _READS_PROSE]))
    if names_it.search(check) or re.search(r"sphinx|mkdocs|spell|\b(?:docs?|vale|grep|find)\b", check):
        return True
    for path in files.paths:
        if posixpath.basename(path) == "pyproject.toml":
            text = str(lookup(files.data(path), "tool", "pytest"))  # the rest names a README to publish
        elif posixpath.basename(path) in ("package.json", "Cargo.toml", "setup.py", "setup.cfg"):
            continue
        elif is_code_path(path) or is_setting(path):
            text = files.text(path)
        else:
            continue
        if names_it.search(text) or (holds_tests(path) and _READS_ANY_FILE.search(text)):
            return True
    return False


def may_change_compiler(changed: Collection[str], files: Files) -> bool:
    """Jest's cache notices a change to a file itself, but not to its compiler or the types it uses."""
    settings = "\n".join(files.text(path) for path in files.paths if _COMPILER_SETTINGS.search(path))
    if re.search(r"ts-jest|jest-preset-angular|macro|preval|codegen|inline-import", settings):
        return True
    settings += _loaded_by_compiler(files)
    for path in changed:
        if is_prose(path):
            continue
        name = re.escape(re.sub(r"(?:/index)?\.\w+$", "", path).rpartition("/")[2])
        is_named = re.search(rf"""/{name}(?:\.\w+)?["'`]""", settings)
        if is_named or _COMPILER_SETTINGS.search(path) or not re.search(r"\.[cm]?[jt]sx?$", path):
            return True
    return False


def _loaded_by_compiler(files: Files) -> str:
    """The text of the scripts that a compiler's settings load, at any depth, such as a plugin's helpers."""
    waiting = [path for path in files.paths if _COMPILER_SETTINGS.search(path)]
    texts = {}
    while waiting:
        if (path := waiting.pop()) in texts:
            continue
        texts[path] = files.text(path)
        text = texts[path]
        if path.endswith("package.json"):  # its `main` would lead to all the code
            text = "".join(re.findall(r'(?s)"(?:jest|babel)"\s*:\s*\{.*', text))
        for name in re.findall(r"""["'`](?:<rootDir>/|(?=\.\.?/))([\w./-]+)""", text):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            endings = ("", ".js", ".cjs", ".ts", "/index.js")
            waiting += [target + ending for ending in endings if target + ending in files.paths]
    return "\n".join(texts.values())
