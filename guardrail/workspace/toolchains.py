"""Finds what a sandboxed command needs to read outside its project: interpreters, environments and caches.

The agent can write the files in a project that point to these. So a path is taken only if it looks like a
toolchain or a project, and never if it is or holds the home folder.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys", "/nix/store", "/snap"]
SYSTEM += ["/System", "/Library", "/Applications", "/private/var/db", "/private/var/select"]  # macOS

# The variables that a sandboxed command keeps: the locale, and those that choose a toolchain.
_VARIABLES = re.compile(
    "PATH|LANG|LANGUAGE|LC_[A-Z]+|TZ|TERM|USER|LOGNAME|CI|LD_LIBRARY_PATH|CC|CXX|JAVA_HOME|DEVELOPER_DIR"
    "|PYTHON(PATH|HOME|USERBASE|DONTWRITEBYTECODE|UTF8|HASHSEED)|PYTEST_DISABLE_PLUGIN_AUTOLOAD|VIRTUAL_ENV"
    "|PYENV_(ROOT|VERSION)|CONDA_(PREFIX|DEFAULT_ENV|EXE|ENVS_PATH)|MAMBA_(ROOT_PREFIX|EXE)|WORKON_HOME"
    "|UV_(PYTHON|PYTHON_INSTALL_DIR|PROJECT_ENVIRONMENT)|POETRY_VIRTUALENVS_(PATH|IN_PROJECT|CREATE)"
    "|HATCH_DATA_DIR|PDM_VENV_LOCATION|NODE_(PATH|OPTIONS)|NVM_(DIR|BIN)|PNPM_HOME|BUN_INSTALL|VOLTA_HOME"
    "|COREPACK_HOME|PLAYWRIGHT_BROWSERS_PATH|(ASDF|MISE)_DATA_DIR|CARGO_HOME|RUSTUP_(HOME|TOOLCHAIN)"
    "|RUSTFLAGS|GO(ROOT|PATH|MODCACHE|FLAGS|TOOLCHAIN)|CGO_ENABLED"
)

# For each tool: the variable that moves its folder, where that is otherwise, and the parts of it to show.
# `cache`, `data` and `config` stand for the platform's folders of those kinds.
_FOLDERS = (
    ("PYENV_ROOT", "~/.pyenv", ""),
    ("UV_PYTHON_INSTALL_DIR", "data/uv/python", ""),
    ("CONDA_ENVS_PATH", "~/.conda/envs", ""),
    ("MAMBA_ROOT_PREFIX", "~/micromamba", "envs"),
    ("POETRY_VIRTUALENVS_PATH", "cache/pypoetry/virtualenvs", ""),
    ("HATCH_DATA_DIR", "data/hatch", "env pythons"),
    ("PDM_VENV_LOCATION", "data/pdm/venvs", ""),
    ("WORKON_HOME", "data/virtualenvs", ""),
    ("PYTHONUSERBASE", "~/.local", "lib"),
    ("NVM_DIR", "~/.nvm", "versions alias nvm.sh"),
    ("COREPACK_HOME", "cache/node/corepack", ""),
    ("PNPM_HOME", "data/pnpm", ""),
    ("BUN_INSTALL", "~/.bun", "bin install"),
    ("VOLTA_HOME", "~/.volta", ""),
    ("PLAYWRIGHT_BROWSERS_PATH", "cache/ms-playwright", ""),
    ("ASDF_DATA_DIR", "~/.asdf", ""),
    ("MISE_DATA_DIR", "data/mise", ""),
    ("RUSTUP_HOME", "~/.rustup", "toolchains settings.toml"),
    ("CARGO_HOME", "~/.cargo", "bin registry git config.toml config"),
    ("GOMODCACHE", "~/go/pkg/mod", ""),
    ("", "~", ".conda/environments.txt .tool-versions .pnpm-store .yarn/berry/cache .m2/repository"),
    ("", "~", "Library/pnpm Library/Python .rbenv .gem/ruby .sdkman/candidates"),
    ("", "data", "pypoetry/python pdm/python fnm"),
    ("", "config", "pypoetry/config.toml pdm/config.toml hatch/config.toml go/env"),
)
_KINDS = {
    "cache": ("XDG_CACHE_HOME", "~/.cache", "~/Library/Caches"),
    "data": ("XDG_DATA_HOME", "~/.local/share", "~/Library/Application Support"),
    "config": ("XDG_CONFIG_HOME", "~/.config", "~/Library/Application Support"),
}
_WRITTEN_CACHES = {"GOCACHE": "cache/go-build", "UV_CACHE_DIR": "cache/uv"}
_CREDENTIAL_FILES = ("pip.conf", ".npmrc", "npmrc", "etc/npmrc", ".condarc", ".netrc", ".git/config")
_CREDENTIAL = re.compile(r"token|password|secret|auth|://[^/\s]*@", re.IGNORECASE)
_PATH_IN_COMMAND = re.compile(r"""'(/[^']+)'|"(/[^"]+)"|(?<![\w./])((?:~|\$HOME|\.\.)?/[^\s'";:&|<>()]+)""")
_INSTALLATION = ("pyvenv.cfg", "conda-meta", "pkg/tool", "release")  # Python, conda, Go and Java
_SHARED = ("/tmp", "/var", "/var/tmp", "/run", "/private/tmp")
# A path in an editable install's file.
_POINTER = re.compile(r"""^(/.+)$|['"](/[^'"\n]+)['"]""", re.MULTILINE)
_PROJECT = ("pyproject.toml", "setup.py", "setup.cfg", "package.json")


def home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))


def is_needed(variable: str) -> bool:
    return bool(_VARIABLES.fullmatch(variable))


def locations() -> dict[str, str]:
    """Variables that keep Rust's and Go's folders at their paths, on which earlier builds depend."""
    go = os.environ.get("GOPATH", "").split(os.pathsep)[0] or home() / "go"
    usual = {
        "CARGO_HOME": home() / ".cargo",
        "RUSTUP_HOME": home() / ".rustup",
        "GOMODCACHE": Path(go, "pkg/mod"),
    }
    return {name: str(folder) for name, folder in usual.items() if folder.is_dir()}


def written_caches() -> dict[str, str]:
    """The caches that their tools must be able to write, each under the variable that names it."""
    found = {name: _folders(name, usual, os.environ) for name, usual in _WRITTEN_CACHES.items()}
    return {name: os.path.realpath(folders[0]) for name, folders in found.items() if folders}


def for_command(command: str, env: Mapping[str, str], root: Path) -> set[Path]:
    """What the version managers keep, and the programs that `PATH` or the command itself names."""
    found: set[Path] = set()
    for variable, usual, parts in _FOLDERS:
        for folder in _folders(variable, usual, env):
            found.update(folder / part for part in parts.split() or [""])
    found = {path for path in found if path.is_dir() or (path.is_file() and not _has_credentials(path))}
    for environments in list(found):
        if "env" in environments.name:
            for environment in environments.glob("*/pyvenv.cfg"):
                found.update(_base_python(environment.parent))

    for folder in _paths(env, "PATH"):
        if folder.is_dir() and not _is_system(folder):
            found.add(folder)
            found.update(_installation(folder))
            found.update(path for link in _links_out(folder) for path in _program(link))
    for program in named_programs(command, env, root):
        found.update(_program(program))
    for environment in python_environments(command, env, root):
        found.update([environment, *_base_python(environment), *_editable_projects(environment)])
    found.update(
        _paths(env, "PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "GOROOT", "JAVA_HOME")
    )
    return set(filter(_may_show, found))


def for_project(root: Path, left_out: Iterable[str]) -> set[Path]:
    """What a project's own environments lead to, and the environments in the folders above it."""
    found = {above / name for above in root.parents for name in ("node_modules", ".venv") if above != home()}
    found = {path for path in found if path.is_dir()}
    for folder in [*found, *(root / path for path in left_out)]:
        if folder.name == "node_modules":
            for package in filter(Path.is_symlink, [*folder.glob("*"), *folder.glob("@*/*")]):
                found.update(_linked_project(package))
            continue
        environments = [folder]
        if folder.name.startswith("."):  # such as .tox, which holds several
            environments += [marker.parent for marker in folder.glob("*/pyvenv.cfg")]
        for each in environments:
            if os.path.isfile(each / "pyvenv.cfg") and is_environment(each):
                found.update([each, *_base_python(each), *_editable_projects(each)])
    return set(filter(_may_show, found))


def python_environments(command: str, env: Mapping[str, str], root: Path) -> set[Path]:
    """The virtual and conda environments that a command may use."""
    folders = _paths(env, "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT")
    folders += [folder.parent for folder in _paths(env, "PATH")]
    folders += [program.parent.parent for program in named_programs(command, env, root)]
    return set(filter(is_environment, folders))


def editable_folders(environment: Path) -> Iterator[Path]:
    """The folders that are installed in an environment in place."""
    for pattern in ("*.pth", "*.egg-link", "*editable*.py"):
        for pointer in environment.glob(f"lib/*/site-packages/{pattern}"):
            for plain, quoted in _POINTER.findall(text_or_empty(pointer)):
                yield Path(plain or quoted)


def credential_files(folder: Path) -> list[Path]:
    """The files in a shown folder that stay hidden."""
    settings = [folder / name for name in _CREDENTIAL_FILES if os.path.lexists(f"{folder}/{name}")]
    return [*filter(_has_credentials, settings), *filter(os.path.isfile, folder.glob(".env*"))]


def _folders(variable: str, usual: str, env: Mapping[str, str]) -> list[Path]:
    kind, _, rest = usual.partition("/")
    bases = [kind]
    if kind in _KINDS:
        moved, linux, macos = _KINDS[kind]
        bases = [os.environ.get(moved) or linux, macos]
    folders = _paths(env, variable) or [Path(os.path.expanduser(base), rest) for base in bases]
    return list(filter(os.path.isdir, folders))


def _paths(env: Mapping[str, str], *variables: str) -> list[Path]:
    entries = [entry for name in variables for entry in env.get(name, "").split(os.pathsep)]
    return [Path(entry) for entry in entries if os.path.isabs(entry)]


def _links_out(programs: Path) -> Iterator[Path]:
    """The links in a folder on PATH that may lead to another installation, as those of pipx do."""
    if "node_modules" not in programs.parts:
        with suppress(OSError):
            for entry in list(os.scandir(programs)):
                if entry.is_symlink() and "/" in os.readlink(entry):
                    yield Path(entry)


def named_programs(command: str, env: Mapping[str, str], root: Path) -> Iterator[Path]:
    for match in _PATH_IN_COMMAND.finditer(command):
        name = os.path.expanduser(match[match.lastindex or 0].replace("$HOME", "~"))
        program = Path(os.path.normpath(root / name))
        if program.parent.name in ("bin", ".bin") and os.path.isfile(program):
            yield program
    for name in ("CONDA_EXE", "MAMBA_EXE", "CC", "CXX"):
        if found := shutil.which(env.get(name, "")):
            yield Path(found).absolute()


def _program(program: Path) -> Iterator[Path]:
    """A program, with the installation that it is a part of, at either end of its links."""
    if os.path.isfile(program) and os.access(program, os.X_OK):
        yield program
        yield from _installation(program.parent)
        yield from _installation(program.resolve().parent)


def _installation(programs: Path) -> Iterator[Path]:
    """What the programs in a folder need beside them."""
    prefix = programs.parent
    if _is_system(programs):
        return
    if "node_modules" in programs.parts:
        yield Path(*programs.parts[: programs.parts.index("node_modules") + 1])
    elif programs.name == "shims" and any(os.path.isdir(prefix / part) for part in ("versions", "installs")):
        yield prefix  # a version manager, such as pyenv or asdf, wherever it is installed
    elif programs.name in ("bin", "condabin") and _may_show(prefix):
        if any(os.path.exists(prefix / marker) for marker in _INSTALLATION):
            yield prefix
            yield from _base_python(prefix)
        else:
            parts = ["bin", "lib", "lib64", "libexec", "include", "Cellar", "opt"]
            if prefix != home() / ".local":  # whose `share` holds keyrings and the like
                parts.append("share")
            yield from filter(os.path.isdir, (prefix / part for part in parts))


def _base_python(environment: Path) -> Iterator[Path]:
    named = re.findall(r"^home *= *(/.*?) *$", text_or_empty(environment / "pyvenv.cfg"), re.MULTILINE)
    linked = Path(os.path.realpath(environment / "bin/python")).parent
    for programs in {linked, *map(Path, named)} - {Path(os.path.realpath(environment / "bin"))}:
        if any(programs.parent.glob("lib/py*/os.py")):
            yield environment / "bin/python"
            yield programs
            if not os.path.exists(programs.parent / "pyvenv.cfg"):
                yield from _installation(programs)


def _editable_projects(environment: Path) -> list[Path]:
    return [path for folder in editable_folders(environment) for path in _linked_project(folder)]


def _linked_project(path: Path) -> Iterator[Path]:
    real = Path(os.path.realpath(path))
    for folder in filter(_may_show, [real, *real.parents][:3]):
        if os.path.exists(real) and any(os.path.isfile(folder / marker) for marker in _PROJECT):
            yield path
            return


def is_environment(folder: Path) -> bool:
    marked = any(os.path.exists(folder / marker) for marker in _INSTALLATION[:2])
    return marked and os.path.lexists(folder / "bin/python")


def _is_system(path: Path) -> bool:
    return path.is_relative_to("/usr") or str(path) in SYSTEM


def _may_show(path: Path) -> bool:
    real = os.path.realpath(path)
    return not home().is_relative_to(real) and real not in _SHARED


def _has_credentials(file: Path) -> bool:
    return bool(_CREDENTIAL.search(text_or_empty(file)))


def text_or_empty(file: Path) -> str:
    """The text of a settings file, which may be missing or unreadable."""
    try:
        if not file.is_file():
            return ""
        return file.read_text(errors="replace")
    except OSError:
        return ""
