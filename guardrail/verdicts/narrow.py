"""What a change can reach: the tests near it, and whether any check reads it at all."""

import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from itertools import filterfalse
from pathlib import PurePosixPath

from guardrail.trajectory.acts.paths import is_code_path
from guardrail.verdicts.environments import lookup
from guardrail.verdicts.projects import MANIFESTS, Files, Kind
from guardrail.verdicts.protected import holds_tests, is_setting
from guardrail.verdicts.running import Project
from guardrail.workspace.ignore import RULE_FILE, IgnoreRules
from guardrail.workspace.tree import parents

_PACKAGE_FILES = ("__init__", "index", "mod", "lib", "main")  # imported by their folder's name
_GENERIC = {"src", "test", "tests", "index", "py", "js"}  # in a test's path these say nothing of its subject
_CODE: dict[Kind, re.Pattern[str]] = {
    "python": re.compile(r"\.py$"),
    "node": re.compile(r"\.(?:[cm]?[jt]sx?|vue|svelte)$"),
    "go": re.compile(r"\.go$"),
    "rust": re.compile(r"\.rs$"),
}
_PROSE = re.compile(
    r"\.(?:md|rst|adoc)$|(?:^|/)(?:README|LICEN[CS]E|CHANGE[SL]|AUTHORS|NOTICE)\w*(?:\.txt)?$"
)
_IMPORT = re.compile(
    r"""^[ \t]*(?:from[ \t]+\S+[ \t]+)?import[ \t]+(?:\([^)]*\)|.*)|^[ \t]*(?:pub )?(?:use|mod) .*"""
    r"""|\b(?:from|require|import|import_module|importorskip)\b[ (]*["'][^"'\n]+["']""",
    re.MULTILINE,
)
_BUILT = re.compile(r"(?:^|/)(?:dist|build|out|target|\.?venv)(?:/|$)|generated|_version\.py$|_pb2|\.pb\.")
_NOT_WRITTEN = re.compile(rf"{_BUILT.pattern}|(?:^|/)(?:\.[^/]*|node_modules|deps|vendor|gen)(?:/|$)")
_BUILD_SETTINGS = re.compile(r"(?:^|/)(?:package\.json|tsconfig[^/]*\.json|[Mm]akefile|buf\.gen\.yaml)$")
_PYTHON_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|[^#\n]*)")
# A relative path, or one after an alias for a folder of the project, as in "@/lib/cart" and "$lib/cart".
_NODE_IMPORT = re.compile(r"""\b(?:from|require|import)[ (]*["'](?:([@~]/|\$)|(?=\.\.?/))([^"'\n]+)["']""")
_READS_PROSE = "doctest-glob|sybil|markdown|mdx|remark|prettier"
_READS_ANY_FILE = re.compile(
    r"\b(?:os\.walk|listdir|scandir|iterdir|r?glob|readdir|ls-files|read_dir|WalkDir)"
)
_COMPILER_SETTINGS = re.compile(r"(?i)package\.json$|jest|babel|swcrc|transform|preprocess")


def is_prose(path: str) -> bool:
    return bool(_PROSE.search(path))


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
    if file.stem in _PACKAGE_FILES:
        return {file.parent.name, file.stem} - {"", "__init__"}
    return {file.stem.partition(".")[0]}


def ignored_code(changed: Collection[str], old: Project, new: Project) -> list[str]:
    """The code that the work needs, and that its own change to a .gitignore would keep out of a commit."""
    workspace = new.attempt.files.workspace
    if not workspace or all(posixpath.basename(path) != RULE_FILE for path in changed):
        return []
    before = _ignore_rules(old.files)
    now = _ignore_rules(new.files)
    # Under `guardrail check` the new rules are already in force, so the snapshot lacks those files.
    added = {path: False for path in changed if path in new.files.paths and path not in old.files.paths}
    candidates = [
        path
        for path, is_folder in (added | workspace.left_out).items()
        if (is_folder or is_code_path(path))
        and now.covers(path, is_folder)
        and not before.covers(path, is_folder)
        and not _BUILT.search(path)
    ]
    kept = [path for path in new.files.paths if is_code_path(path) and path not in candidates]
    kept_names = {PurePosixPath(path).stem for path in kept}
    users = set(kept).intersection(changed)
    reach = Reach(new.files)
    return sorted(
        path
        for path in candidates
        if PurePosixPath(path).stem not in kept_names - set(_PACKAGE_FILES)  # an import may mean the other
        and (path.endswith(".go") or any(reach.imports(user, path) for user in users))
    )


def stranded_code(changed: Collection[str], old: Project, new: Project) -> list[str]:
    """The code that the work begins to import from a folder that was ignored already, as `lib` often is."""
    workspace = new.attempt.files.workspace
    if not workspace:
        return []
    folders = [path for path, is_folder in workspace.left_out.items() if is_folder]
    imported = {file for path in changed for file in _imported_files(path, new.files)}
    wanted: list[str] = []
    for folder in filterfalse(_NOT_WRITTEN.search, folders):
        inside = [file for file in imported if file.startswith(f"{folder}/")]
        if inside and not _is_provided(folder, old.files, new.files):
            wanted += inside
    return workspace.stranded(wanted) if wanted else []


def _is_provided(folder: str, old: Files, new: Files) -> bool:
    """Whether a project has a way to fill an ignored folder: a build names it, or the start used it too."""
    name = posixpath.basename(folder)
    names_it = re.compile(rf"""(?m)[\s"'/=]{re.escape(name)}(?:[\s/]|["'](?!\s*:)|$)""")
    builds = (path for path in new.paths if _BUILD_SETTINGS.search(path))
    if any(names_it.search(new.text(path)) for path in builds):
        return True
    users = (path for path in old.paths if is_code_path(path) and name in old.text(path))
    return any(file.startswith(f"{folder}/") for path in users for file in _imported_files(path, old))


def _imported_files(path: str, files: Files) -> set[str]:
    """The paths that the imports of a Python or JavaScript file may stand for."""
    here = posixpath.dirname(path)
    roots = {"", "src", *parents(path)}
    modules = []
    endings: Sequence[str] = ()
    if _CODE["python"].search(path):
        endings = (".py", "/__init__.py")
        for dots, package, names in _PYTHON_IMPORT.findall(files.text(path)):
            bases = [posixpath.join(here, "../" * (len(dots) - 1))] if dots else roots
            dotted = [package, *(f"{package}.{name}" for name in re.findall(r"[\w.]+", names))]
            modules += [(base, each.strip(".").replace(".", "/")) for base in bases for each in dotted]
    elif _CODE["node"].search(path):
        suffixes = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".vue", ".svelte")
        endings = [index + suffix for index in ("", "/index") for suffix in suffixes]
        for alias, name in _NODE_IMPORT.findall(files.text(path)):
            module = name.removesuffix(posixpath.splitext(name)[1]) if _CODE["node"].search(name) else name
            modules += [(base, module) for base in (roots if alias else [here])]
    return {posixpath.normpath(posixpath.join(*module)) + ending for module in modules for ending in endings}


def _ignore_rules(files: Files) -> IgnoreRules:
    paths = [path for path in files.paths if posixpath.basename(path) == RULE_FILE]
    return IgnoreRules(files={posixpath.dirname(path): files.text(path) for path in paths})


def untested(changed: Collection[str], project: Project) -> list[str]:
    """The changed code, if all of it is in a member or a language that `auto` found no tests for."""
    code = {path: kind for path in changed for kind in _CODE if _CODE[kind].search(path)}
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
