"""Find the Python environment that a project's developers use.

Environments are found from the files that their managers leave. No manager is run and no interpreter of the
project is started, since this happens outside the sandbox and an agent may have written either.
"""

import base64
import hashlib
import os
import re
import shlex
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from guardrail.workspace import Remote, Where, run_command
from guardrail.workspace.toolchains import text_or_empty

_NOT_SEARCHED = {".git", "node_modules", "target", "__pycache__", "site-packages"}
_SEARCH_DEPTH = 3


def python_environment(folder: Path, root: Path, pyproject: Mapping[str, Any]) -> Path | None:
    """The environment of the Python project in `folder`, which is `root` or a member under it."""
    likeliest = None
    for path in filter(is_environment, _candidates(folder, root, pyproject)):
        # A project often has more, such as one for its docs, and only some of them can run its tests.
        if has_package(path, "pytest"):
            return path
        likeliest = likeliest or path
    return likeliest


def is_environment(path: Path) -> bool:
    is_marked = os.path.isfile(path / "pyvenv.cfg") or os.path.isdir(path / "conda-meta")
    return is_marked and os.path.lexists(path / "bin/python")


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
    nearby = [*_children(root.parent), *_conda_environments()]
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
