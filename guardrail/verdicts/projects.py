"""A project's members: the folders that have a manifest, each with the environment that its tools run in."""

import configparser
import json
import os
import posixpath
import re
import shlex
import shutil
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

import yaml

from guardrail.attempts import Attempt
from guardrail.verdicts.environments import lookup, path_packages, python_environment
from guardrail.workspace import Remote, Where, run_command
from guardrail.workspace.toolchains import text_or_empty
from guardrail.workspace.tree import parents

Kind = Literal["python", "node", "rust", "go"]

MANIFESTS: dict[Kind, tuple[str, ...]] = {
    "python": ("pyproject.toml", "setup.py", "setup.cfg", "manage.py", "Pipfile", "pytest.ini", "tox.ini"),
    "node": ("package.json",),
    "rust": ("Cargo.toml",),
    "go": ("go.mod",),
}
_LOCK_FILES = {"pnpm-lock.yaml": "pnpm", "pnpm-workspace.yaml": "pnpm", "yarn.lock": "yarn"}
_LOCK_FILES |= {"bun.lock": "bun", "bun.lockb": "bun", "bunfig.toml": "bun"}
# A manifest in such a folder is a sample, unless a workspace lists it.
_SAMPLES = re.compile(
    r"(?:^|/)(?:[._].*|tests?|testdata|fixtures?|examples?|samples?|demos?|templates?|docs?|bench\w*|vendor"
    r"|third_party|node_modules|site-packages|fuzz|playground|\{.*)(?:/|$)"
)
_REQUIREMENT = re.compile(
    r"((?:@[\w.-]+/)?\w[\w.-]*)(?:\[[\w, -]*\])? *(?:@|(?=[=>~]))(==|>=|~=|[~^]?) *(\d+(?:\.\d+)*)(?:,[^;]*)?"
)
_LIST_FILES = r"""find . -maxdepth 6 \( -name '.?*' -o -name node_modules -o -name site-packages \) -prune \
-o -type f -print 2>/dev/null"""
# Tools that would fetch or install something before they run a command, or wait for a person.
_NO_INSTALLS = (
    "UV_NO_SYNC=1 UV_PYTHON_DOWNLOADS=never PDM_CHECK_UPDATE=false COREPACK_ENABLE_NETWORK=0 "
    "npm_config_yes=false npm_config_update_notifier=false npm_config_verify_deps_before_run=false "
    "npm_config_manage_package_manager_versions=false"
)


class Files:
    """The files of one state of a project."""

    def __init__(self, paths: Collection[str], read: Callable[[str], bytes]):
        self.paths = paths
        self._read = read
        self._texts: dict[str, str] = {}

    @classmethod
    def of_attempt(cls, attempt: Attempt) -> Self:
        """Empty if its files were not captured."""
        workspace = attempt.files.workspace
        if not (workspace and attempt.snapshot):
            return cls((), lambda path: b"")
        entries = workspace.tree(attempt.snapshot).items()
        tree = {path: entry for path, entry in entries if entry.kind == "file"}
        # A run that is suspended opens its workspace anew, so it is looked up at each read.
        return cls(tree, lambda path: (attempt.files.workspace or workspace).content(tree[path]))

    @classmethod
    def of_folder(cls, where: Where | None) -> Self:
        listed = _shell(where, _LIST_FILES + "; :").splitlines()
        paths = {path.removeprefix("./") for path in listed}
        return cls(paths, lambda path: _shell(where, f"cat {shlex.quote('./' + path)}").encode())

    def text(self, path: str) -> str:
        """Empty if there is no such file."""
        if path not in self._texts:
            self._texts[path] = self._read(path).decode("utf-8-sig", "replace") if path in self.paths else ""
        return self._texts[path]

    def data(self, path: str) -> dict[str, Any]:
        """A TOML, JSON, YAML or INI file. Empty if it is missing or malformed."""
        text = self.text(path)
        try:
            if path.endswith(".toml"):
                value = tomllib.loads(text)
            elif path.endswith(".json"):
                value = json.loads(text)
            elif path.endswith((".yaml", ".yml")):
                value = yaml.safe_load(text)
            else:
                parser = configparser.ConfigParser(interpolation=None, strict=False)
                parser.read_string(text)
                value = {name: dict(parser[name]) for name in parser.sections()}
        except (ValueError, RecursionError, yaml.YAMLError, configparser.Error):
            return {}
        if not isinstance(value, dict):
            return {}
        return value


@dataclass(frozen=True)
class Member:
    """One package of a project. Its paths are absolute, or relative to the project's root."""

    kind: Kind
    folder: str  # empty for the root
    manifest: Mapping[str, Any] = field(default_factory=dict)  # pyproject.toml, package.json or Cargo.toml
    environment: str | None = None  # Python's, if the project has one of its own
    manager: str = ""  # npm, pnpm, yarn or bun
    is_listed: bool = False  # a workspace above it names it

    @property
    def python(self) -> str:
        """The interpreter, for use in `shell`."""
        if self.environment or shutil.which("python"):
            return "python"
        return "python3"

    def path(self, name: str) -> str:
        """The path in the project of one of the member's files."""
        return posixpath.join(self.folder, name)

    def site_packages(self, root: Path) -> list[Path]:
        """Where a Python member's packages are installed, if the project is at `root`."""
        if self.environment:
            return list((root / self.environment).glob("lib/*/site-packages"))
        return path_packages(root)

    def relative(self, path: str) -> str:
        """The reverse: a path in the project, as a shell word for a command in the member's folder."""
        if not posixpath.isabs(path):
            path = posixpath.relpath(path or ".", self.folder or ".")
        return shlex.quote(path)

    def holds(self, path: str) -> bool:
        return not self.folder or path.startswith(f"{self.folder}/")

    def shell(self, command: str) -> str:
        """A script, to start in the project's root, that runs `command` in this folder and environment."""
        lines = [f"export {_NO_INSTALLS}"]
        if self.environment:
            prefix = from_root(self.environment)
            lines.append(f'export VIRTUAL_ENV={prefix} PATH={prefix}/bin:"$PATH"')
        if self.kind == "node":
            folders = dict.fromkeys([self.folder, *parents(self.folder), ""])
            programs = ":".join(from_root(posixpath.join(each, "node_modules/.bin")) for each in folders)
            lines.append(f'export PATH={programs}:"$PATH"')
        if self.folder:
            lines.append(f"cd {from_root(self.folder)} || exit 127")
        return "\n".join([*lines, command])


def from_root(path: str) -> str:
    """A path as an absolute shell word, for a script that is in the project's root, wherever that is."""
    if os.path.isabs(path):
        return shlex.quote(path)
    return f'"$PWD"/{shlex.quote(path)}'


def find_members(files: Files, where: Where | None) -> list[Member]:
    """Every member of the project in the folder `where`, each before those under it."""
    members = []
    places = [path.rpartition("/") for path in files.paths]
    for kind, names in MANIFESTS.items():
        folders = {folder for folder, _, name in places if name in names}
        if kind == "python" and any(path.endswith(".py") for path in files.paths):
            folders.add("")  # scripts and their tests need no manifest
        if kind == "python" and not any(name in files.paths for name in names):
            folders |= {folder for folder, _, name in places if name == "requirements.txt"}
        patterns = [pattern for folder in folders | {""} for pattern in _workspace(files, kind, folder)]
        for folder in sorted(folders):
            is_listed = _is_listed(folder, patterns)
            if _SAMPLES.search(folder) and not is_listed:
                continue
            manifest = {} if kind == "go" else files.data(posixpath.join(folder, names[0]))
            environment = None
            if kind == "python":
                environment = _environment(where, folder, manifest)
            manager = _package_manager(files, folder) if kind == "node" else ""
            members.append(Member(kind, folder, manifest, environment, manager, is_listed))
    return members


def unmet_requirements(member: Member, old: Files, new: Files, root: Path) -> Iterator[tuple[str, str]]:
    """Each requirement that the work changed and did not install, with the version that is there instead."""
    before = _requirements(member, old)
    for text, (name, operator, version) in _requirements(member, new).items():
        if text in before or not (installed := _installed_version(member, name, root)):
            continue
        wanted = [int(part) for part in version.split(".")]
        found = [int(part) for part in re.findall(r"\d+", installed)][: len(wanted)]
        found += [0] * (len(wanted) - len(found))
        equal_parts = {">=": 0, "^": 1, "~=": 1, "~": 2}.get(operator, len(wanted))
        if found < wanted or found[:equal_parts] != wanted[:equal_parts]:
            yield text, installed


def _requirements(member: Member, files: Files) -> dict[str, tuple[str, ...]]:
    """The name, operator and version of what the code needs to run, by its text. Only the plain ones."""
    lines = []
    if member.kind == "python":
        lines = strings(lookup(files.data(member.path("pyproject.toml")), "project", "dependencies"))
        lines += files.text(member.path("requirements.txt")).splitlines()
    elif member.kind == "node":
        table = files.data(member.path("package.json")).get("dependencies")
        if isinstance(table, dict):
            lines = [f"{name}@{version}" for name, version in table.items()]
    found = (_REQUIREMENT.fullmatch(re.split(r" #|\\", line)[0].strip()) for line in lines)
    return {each[0]: each.groups() for each in found if each}


def _installed_version(member: Member, name: str, root: Path) -> str | None:
    if member.kind == "node":
        places = (root / each / "node_modules" for each in (member.folder, *parents(member.folder), ""))
        texts = (text_or_empty(place / name / "package.json") for place in places)
        found = re.search(r'"version"\s*:\s*"(\d[\w.+-]*)"', next(filter(None, texts), ""))
        return found[1] if found else None
    folders = member.site_packages(root)
    record = re.compile(rf"(?i){re.sub(r'[-_.]+', '[_.]', name)}-(\d[\w.+]*)\.dist-info")
    records = (record.fullmatch(path.name) for folder in folders for path in folder.glob("*.dist-info"))
    return next((each[1] for each in records if each), None)


def strings(value: Any) -> list[str]:
    """A manifest's list of strings, or its one string. Anything else gives none."""
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str)]


def _workspace(files: Files, kind: Kind, folder: str) -> Iterator[str]:
    """The patterns by which a folder lists members. Those that start with `!` leave some out."""

    def data(name: str, *keys: str) -> Any:
        return lookup(files.data(posixpath.join(folder, name)), *keys)

    if kind == "node":
        listed = strings(data("package.json", "workspaces"))
        listed += strings(data("package.json", "workspaces", "packages"))
        listed += strings(data("pnpm-workspace.yaml", "packages")) + strings(data("lerna.json", "packages"))
    elif kind == "go":
        listed = re.findall(r"(?m)^(?:use)?\s+(\.\S*)", files.text(posixpath.join(folder, "go.work")))
    else:
        table = data("Cargo.toml", "workspace")
        if kind == "python":
            table = data("pyproject.toml", "tool", "uv", "workspace")
        listed = strings(lookup(table, "members"))
        listed += [f"!{pattern}" for pattern in strings(lookup(table, "exclude"))]
    for pattern in listed:
        sign = "!" if pattern.startswith("!") else ""
        yield sign + posixpath.normpath(posixpath.join(folder, pattern.removeprefix("!")))


def _is_listed(folder: str, patterns: Collection[str]) -> bool:
    def matches(pattern: str) -> bool:
        expression = re.escape(pattern).replace(r"/\*\*", "(?:/.*)?").replace(r"\*\*", ".*")
        return bool(re.fullmatch(expression.replace(r"\*", "[^/]*"), folder))

    is_left_out = any(matches(pattern[1:]) for pattern in patterns if pattern.startswith("!"))
    return any(map(matches, patterns)) and not is_left_out


def _environment(where: Where | None, folder: str, pyproject: Mapping[str, Any]) -> str | None:
    if isinstance(where, Remote):
        marks = _shell(where, f"ls -d {shlex.quote(folder or '.')}/{{.,}}*/pyvenv.cfg 2>/dev/null; :")
        found = [PurePosixPath(posixpath.normpath(mark)).parent for mark in marks.splitlines()]
        return next((str(path) for path in found if path.name and ".." not in path.parts), None)
    root = Path(where or ".").expanduser().resolve()
    path = python_environment(root / folder, root, pyproject)
    if not path:
        return None
    path = Path(os.path.normpath(path))
    if path.is_relative_to(root) and not path.is_symlink():
        return str(path.relative_to(root))
    return str(path.resolve())


def _package_manager(files: Files, folder: str) -> str:
    for place in (folder, *parents(folder), ""):
        declared = str(files.data(posixpath.join(place, "package.json")).get("packageManager"))
        if found := re.match(r"(npm|pnpm|yarn|bun)@", declared):
            return found[1]
        for name, manager in _LOCK_FILES.items():
            if posixpath.join(place, name) in files.paths:
                return manager
    return "npm"


def _shell(where: Where | None, command: str) -> str:
    """The command's output, or nothing if it fails."""
    ran = run_command(where, command, timeout=30)
    return ran.output if ran.code == 0 else ""
