"""A project's members: the folders that have a manifest, each with the environment that its tools run in.

Environments are found from the files that their managers leave. No manager is run and no interpreter of the
project is started, since this happens outside the sandbox and an agent may have written either.
"""

import base64
import configparser
import hashlib
import json
import os
import posixpath
import re
import shlex
import shutil
import stat
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

import yaml

from guardrail.attempts import Attempt
from guardrail.workspace import Remote, Where, run_command
from guardrail.workspace.sandbox import is_environment, text_or_empty
from guardrail.workspace.snapshots import parents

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
_DECLARING = {"python": ["pyproject.toml", "setup.cfg", "Pipfile"], "node": ["package.json"]}
_REQUIREMENTS_FILE = re.compile(r"(?:[\w.-]*requirements|requirements/)[\w.-]*\.(?:txt|in)")
_SETUP_LIST = re.compile(r"""(?i)(\w*require\w*) *= *[\[{]((?:"[^"\n]*"|'[^'\n]*'|[^\]}"'])*)""")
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

    def __init__(
        self,
        paths: Collection[str],
        read: Callable[[str], bytes],
        is_executable: Callable[[str], bool] = lambda path: False,
    ):
        self.paths = paths
        self.is_executable = is_executable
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
        return cls(
            tree,
            # A run that is suspended opens its workspace anew, so it is looked up at each read.
            read=lambda path: (attempt.files.workspace or workspace).content(tree[path]),
            is_executable=lambda path: path in tree and bool(tree[path].mode & stat.S_IXUSR),
        )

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


def find_members(files: Files, where: Where | None, original: Path | None = None) -> list[Member]:
    """Every member of the project in the folder `where`, each before those under it.

    Unless a copy has made an environment, it has that of its `original`: Poetry and others go by the path.
    """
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
            environment = _environment(where, folder, manifest) if kind == "python" else None
            if kind == "python" and original:
                is_new = environment and not is_environment(original / environment)
                if not is_new:
                    environment = _environment(original, folder, manifest)
            manager = _package_manager(files, folder) if kind == "node" else ""
            members.append(Member(kind, folder, manifest, environment, manager, is_listed))
    return members


def unmet_requirements(member: Member, old: Files, new: Files, root: Path) -> Iterator[tuple[str, str]]:
    """Each requirement that the work changed and did not install, with the version that is there instead."""
    before = _requirements(member, old)
    for text, (name, operator, version) in _requirements(member, new).items():
        if text in before or not (installed := installed_version(member, name, root)):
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


def dependencies(member: Member, files: Files) -> dict[str, bool]:
    """The packages that a Python or JavaScript member declares in any group, and whether it needs each."""
    names = _DECLARING.get(member.kind, ())
    listed = [each for name in names for each in _listed(files.data(member.path(name)))]
    if member.kind == "python":
        for group, text in _SETUP_LIST.findall(files.text(member.path("setup.py"))):
            listed += [(group, line) for line in re.findall(r"""["'](.*?)["']""", text)]
        for path in filter(member.holds, files.paths):
            if _REQUIREMENTS_FILE.fullmatch(path.removeprefix(member.path(""))):
                listed.append((path, files.text(path)))
        listed = [(group, _normal(text)) for group, text in listed]
    found: dict[str, bool] = {}
    for group, text in listed:
        for name in re.findall(r"(?m)^ *((?:@[\w.-]+/)?[A-Za-z][\w.-]*)(?![^\s\[(<>=~!;@])", text):
            found[name] = found.get(name) or not re.search("optional|extra|peer", group)
    return found


def _listed(table: Mapping[str, Any], group: str = "") -> Iterator[tuple[str, str]]:
    """Each part of a manifest that names packages, one a line, after the keys that lead to it."""
    for key, value in table.items():
        is_group = re.search(r"(?i)dependenc|_require", str(key))
        if group and not isinstance(value, list) and "\n" not in str(value):
            yield group, str(key)
        elif isinstance(value, dict):
            yield from _listed(value, key if is_group or key in ("packages", "dev-packages") else "")
        elif group or is_group:
            yield f"{group} {key}", "\n".join(strings(value))


def installed_modules(member: Member, name: str, root: Path, depth: int = 0) -> set[str]:
    """The names by which a package is imported, as `yaml` for PyYAML, and to `depth` those that it brings."""
    folders = member.site_packages(root) if member.kind == "python" else []
    modules = set()
    for info in (path for folder in folders for path in folder.glob("*.dist-info")):
        if _normal(info.name.partition("-")[0]) == name:
            modules.update(re.findall(r"(?m)^(\w+)(?:/.*)?\.(?:py|\S*so),", text_or_empty(info / "RECORD")))
            needs = re.findall(r"(?m)^Requires-Dist: ([\w.-]+)[^;\n]*$", text_or_empty(info / "METADATA"))
            for each in needs if depth else ():
                modules |= installed_modules(member, _normal(each), root, depth - 1)
    return modules or {name}


def _normal(text: str) -> str:
    """With each name of a Python package in one spelling."""
    return re.sub(r"\b[-.]\b", "_", text.lower())


def installed_version(member: Member, name: str, root: Path) -> str | None:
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
    path = _python_environment(root / folder, root, pyproject)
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


_NOT_SEARCHED = {".git", "node_modules", "target", "__pycache__", "site-packages"}
_SEARCH_DEPTH = 3


def _python_environment(folder: Path, root: Path, pyproject: Mapping[str, Any]) -> Path | None:
    """The environment of the Python project in `folder`, which is `root` or a member under it."""
    likeliest = None
    for path in filter(is_environment, _candidates(folder, root, pyproject)):
        # A project often has more, such as one for its docs, and only some of them can run its tests.
        if has_package(path, "pytest"):
            return path
        likeliest = likeliest or path
    return likeliest


def has_package(environment: Path, name: str) -> bool:
    """Also if it has the package from the Python that it was made with."""
    settings = dict(re.findall(r"(?m)^(\S+) = (.*)", text_or_empty(environment / "pyvenv.cfg")))
    prefixes = [environment]
    if settings.get("include-system-site-packages") == "true":
        prefixes.append(Path(settings.get("home", "")).parent)
    return any(any(prefix.glob(f"lib/*/*-packages/{name}")) for prefix in prefixes)


def path_packages(where: Where | None) -> list[Path]:
    """The folders that the Python on PATH imports from."""
    python = shutil.which("python") or shutil.which("python3")
    if not python:
        return []
    folder = Path()
    if not isinstance(where, Remote):
        folder = Path(where or ".").expanduser().absolute()
    if is_environment(prefix := Path(python).parent.parent) and prefix.is_relative_to(folder):
        return list(prefix.glob("lib/*/site-packages"))
    added = [Path(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return [*added, *_import_path(python, folder, Path.home())]


@lru_cache(maxsize=16)
def _import_path(python: str, folder: Path, home: Path) -> list[Path]:
    """The folder matters to pyenv, and the home to `pip install --user`."""
    code = "import sys; print(*sys.path[1:], sep='\\n')"
    ran = run_command(folder, shlex.join([python, "-E", "-c", code]), 30)
    return [Path(line) for line in ran.output.splitlines() if line.endswith("-packages")]


def _candidates(folder: Path, root: Path, pyproject: Mapping[str, Any]) -> Iterator[Path]:
    """Where the environment may be, the likeliest first."""
    places = [place for place in (folder, *folder.parents) if place.is_relative_to(root)]
    for place in places:
        if chosen := text_or_empty(place / ".pdm-python").strip():
            yield (place / chosen).parent.parent
        yield place / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
        yield place / ".venv"
        yield place / "venv"
    for place in places:
        yield from _managed(place, pyproject)
        yield from _conda(place)
    inside = [*_inside(folder, _SEARCH_DEPTH), *(path for above in places[1:] for path in _inside(above, 1))]
    for_matrices = [path for path in inside if path.parent.name in (".tox", ".nox")]
    yield from (path for path in inside if path not in for_matrices)

    active = [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    yield from (path for path in active if _installs(path, folder))
    yield from _elsewhere(folder, root)
    yield from sorted(for_matrices, key=lambda path: not re.match(r"py|test|3", path.name))


def _inside(folder: Path, depth: int) -> Iterator[Path]:
    """The environments under a folder, whatever their names."""
    for path in _children(folder):
        if is_environment(path):
            yield path
        elif depth > 1 and path.name not in _NOT_SEARCHED and not path.is_symlink():
            is_other_project = any(os.path.exists(path / name) for name in ("pyproject.toml", ".git"))
            if not is_other_project:
                yield from _inside(path, depth - 1)


def _managed(folder: Path, pyproject: Mapping[str, Any]) -> Iterator[Path]:
    """Poetry, Hatch and Pipenv keep environments in the home folder, under a hash of the project's path."""
    home = Path.home()
    data = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    mac = home / "Library/Application Support"
    key = _path_hash(folder.resolve())

    poetry = Path(os.environ.get("POETRY_CONFIG_DIR") or config / "pypoetry")
    stores = [os.environ.get("POETRY_VIRTUALENVS_PATH")]
    caches = [os.environ.get("POETRY_CACHE_DIR"), cache / "pypoetry", home / "Library/Caches/pypoetry"]
    for file in (folder / "poetry.toml", poetry / "config.toml", mac / "pypoetry/config.toml"):
        stores.append(lookup(_toml(file), "virtualenvs", "path"))
        caches.append(lookup(_toml(file), "cache-dir"))
    for store in filter(None, [*stores, *(f"{each}/virtualenvs" for each in caches if each)]):
        path = folder / os.path.expanduser(str(store))
        for name, chosen in _toml(path / "envs.toml").items():  # what `poetry env use` chose
            if name.endswith(key):
                yield path / f"{name}-py{lookup(chosen, 'minor')}"
        yield from _newest_first(path.glob(f"*-{key}-py*"))

    stores = [os.environ.get("HATCH_DATA_DIR"), str(data / "hatch"), str(mac / "hatch")]
    stores = [f"{store}/env/virtual" for store in stores if store]
    for file in (
        Path(os.environ.get("HATCH_CONFIG") or config / "hatch/config.toml"),
        mac / "hatch/config.toml",
    ):
        stores.append(lookup(_toml(file), "dirs", "env", "virtual"))
    if chosen := lookup(pyproject, "tool", "hatch", "envs", "default", "path"):
        yield folder / str(chosen)
    for store in filter(None, stores):
        found = _newest_first((folder / os.path.expanduser(str(store))).glob(f"*/{key}/*"))
        yield from sorted(found, key=lambda path: "test" not in path.name)

    for store in filter(None, (os.environ.get("WORKON_HOME"), str(data / "virtualenvs"))):
        yield from Path(store).expanduser().glob(f"*-{_path_hash(folder.resolve() / 'Pipfile')}*")


def _conda(folder: Path) -> Iterator[Path]:
    """The environment that `environment.yml` names."""
    for file in sorted(folder.glob("environment*.y*ml"), key=lambda file: len(file.name)):
        settings = None
        with suppress(yaml.YAMLError):
            settings = yaml.safe_load(text_or_empty(file))
        if prefix := lookup(settings, "prefix"):
            yield folder / str(prefix)
        name = str(lookup(settings, "name"))
        yield from (path for path in _conda_environments() if path.name == name)


def _conda_environments() -> Iterator[Path]:
    home = Path.home()
    yield from map(Path, text_or_empty(home / ".conda/environments.txt").splitlines())
    stores = [home / name / "envs" for name in (".conda", "micromamba", ".local/share/mamba")]
    if os.environ.get("MAMBA_ROOT_PREFIX"):
        stores.append(Path(os.environ["MAMBA_ROOT_PREFIX"], "envs"))
    if os.environ.get("CONDA_EXE"):
        stores.append(Path(os.environ["CONDA_EXE"]).parent.parent / "envs")
    stores += [Path(path) for path in os.environ.get("CONDA_ENVS_PATH", "").split(os.pathsep) if path]
    for store in stores:
        yield from _children(store)


def _elsewhere(folder: Path, root: Path) -> Iterator[Path]:
    """Environments in the usual places that have this project installed, or are named after it."""
    home = Path.home()
    versions = Path(os.environ.get("PYENV_ROOT") or home / ".pyenv", "versions")
    for version in text_or_empty(folder / ".python-version").split():
        yield versions / version
    stores = [home / name for name in (".virtualenvs", ".venvs", "venvs", "envs")]
    if os.environ.get("WORKON_HOME"):
        stores.insert(0, Path(os.environ["WORKON_HOME"]))
    known = [path for store in stores for path in _children(store)]
    above = [place / name for place in root.parents for name in (".venv", "venv")]  # a monorepo's
    nearby = [*_children(root.parent), *above, *_conda_environments()]
    yield from (path for path in (*known, *nearby) if is_environment(path) and _installs(path, folder))
    yield from (path for path in known if path.name == folder.name)
    yield from (root.parent / f"{root.name}{ending}" for ending in ("-venv", "-env", ".venv", "_venv"))


def _installs(environment: Path, folder: Path) -> bool:
    """Whether an environment says that it belongs to the project in `folder`."""
    marks = [environment / ".project"]
    for pattern in ("*.pth", "*.egg-link", "*.dist-info/direct_url.json"):
        marks += environment.glob(f"lib/*/site-packages/{pattern}")
    place = re.compile(rf'{re.escape(str(folder.resolve()))}(?:/src)?/?(?:"|$)', re.MULTILINE)
    return any(place.search(text_or_empty(mark)) for mark in marks)


def lookup(value: Any, *keys: str) -> Any:
    """What is under these keys of nested mappings, or None. A manifest may have any shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _path_hash(path: Path) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(path)).digest()).decode()[:8]


def _newest_first(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: -path.lstat().st_mtime)


def _children(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry) for entry in entries if entry.is_dir())
    except OSError:
        return []


def _toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text_or_empty(file))
    except tomllib.TOMLDecodeError:
        return {}
