"""The sandbox for code that a model wrote: what it shows, and which way this machine can enforce that.

Beside its project, a command sees interpreters, environments and caches. The agent can write the files that
point to these. So a path is taken only if it looks like a toolchain or a project, and never if it is or holds
the home folder.
"""

import glob
import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from guardrail.util.files import write_atomically
from guardrail.workspace.commands import CannotCheck, Commands
from guardrail.workspace.home import FORMAT, failing_as, home, require_format
from guardrail.workspace.supervisor import Plan

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/shm")
_DESCRIPTIONS = {
    "namespaces": "in a sandbox",
    "landlock": "in a sandbox (Landlock)",
    "seatbelt": "in a sandbox (Seatbelt)",
    "": "with your rights, since no sandbox can be had",
}


@dataclass(frozen=True)
class Sandbox:
    """What a sandboxed command may reach, beyond its copy and the toolchains."""

    env: Sequence[str] = ()  # the names of the user's variables that it gets
    network: bool = False  # this machine's services, and the network
    mounts: Sequence[Path] = ()  # more paths to read


def is_secret(variable: str) -> bool:
    return bool(re.search("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", variable, re.IGNORECASE))


def method() -> str:
    """How this machine confines a command: "namespaces", "landlock", "seatbelt", or "" if it cannot."""
    return _probe()[0]


def problem() -> str | None:
    """Why no sandbox can be had, if none can."""
    if method():
        return None
    return f"no sandbox can be had on this machine ({_probe()[1]})"


def describe() -> str:
    """The end of a sentence that begins "The check runs"."""
    return _DESCRIPTIONS[method()]


@cache
def _probe() -> tuple[str, str]:
    """The best method that works, or else why each failed."""
    candidates = ["namespaces", "landlock"] if sys.platform == "linux" else ["seatbelt"]
    failures = []
    for candidate in candidates:
        failure = _failure_of(candidate)
        if failure is None:
            return candidate, ""
        failures.append(failure)
    return "", "; ".join(failures)


def _failure_of(candidate: str) -> str | None:
    plan = Plan(["/bin/sh", "-c", ":"], {}, "/")
    isolate(plan, writable={}, using=candidate)
    try:
        ran = Commands().run_plan(plan, 60)
    except CannotCheck as error:
        return str(error).partition("(")[2].removesuffix(")")
    return None if ran.code == 0 else ran.output.strip()


def ask_once(folder: str | os.PathLike[str], ask: Callable[[str], bool] | None) -> str | None:
    """Where no sandbox can be had, find out whether a project's checks may run without one.

    Args:
        folder: The project.
        ask: Puts a question to the person, if there is one. Their answer is remembered for the project.

    Returns:
        A line to show if checks will not run.
    """
    if not (why := problem()):
        return None
    answers = _answers()
    project = os.path.realpath(folder)
    if ask and project not in answers:
        question = "Run this project's checks, and so the code that the agent writes, with your rights?"
        answer = ask(f"{why[0].upper()}{why[1:]}. {question}")
        content = {"format": FORMAT, "answers": _answers() | {project: answer}}
        with failing_as("remember the answer"):
            write_atomically(_answers_file(), json.dumps(content, indent=1).encode())
    try:
        require(folder)
    except CannotCheck as error:
        return f"The work will be unchecked: {error}."
    return None


def require(folder: str | os.PathLike[str]) -> None:
    """Raise CannotCheck unless a sandbox can be had, or the person allowed this project to do without."""
    if (why := problem()) and not _answers().get(os.path.realpath(folder)):
        raise CannotCheck(f"{why}; `check_sandbox: false` in the policy runs checks with your rights")


def _answers_file() -> Path:
    return home() / "without-sandbox.json"


def _answers() -> dict[str, bool]:
    try:
        content = json.loads(_answers_file().read_bytes())
        require_format(content["format"], _answers_file())
        return {project: answer is True for project, answer in content["answers"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # then the person is asked again
        return {}


def isolate(
    plan: Plan,
    writable: Mapping[str, str],
    readable: Iterable[Path] = (),
    hidden: Iterable[Path] = (),
    network: bool = False,
    using: str | None = None,
) -> None:
    """Let a plan's command see nothing of the machine but its system folders and the given paths.

    Args:
        plan: The plan to change.
        writable: For each path, the folder to show there. Only namespaces can show one at another path.
        readable: More paths to show.
        hidden: Paths to hide, should they be inside a readable one.
        network: Whether it reaches the network and this machine's services.
        using: The method, by default the best.
    """
    _use(plan, using or method())
    plan.isolated = True
    plan.network = network
    wanted = [*map(Path, SYSTEM), *readable]
    if network:
        wanted += _service_paths()
    wanted = list(filter(os.path.exists, wanted))
    shown = {os.path.realpath(path) for path in wanted}
    covered = {os.path.realpath(path) for path in (*hidden, *_private_system_files())}
    covered = set(filter(os.path.exists, covered)) - shown

    if plan.method != "namespaces":
        for path in {*shown, "/proc"}:
            inside = [each for each in covered if is_within(each, path)]
            plan.mounts |= {each: (each, False) for each in around(path, inside)}
            if inside and not any(map(os.path.isdir, inside)):
                plan.mounts[path] = "", False  # its names can be listed
        plan.mounts |= {path: (path, True) for path in (*_DEVICES, *writable.values())}
        return

    plan.mounts |= {target: (source, True) for target, source in writable.items()}
    for path in sorted(shown | covered):
        above = next((str(each) for each in Path(path).parents if str(each) in plan.mounts), "")
        is_visible = plan.mounts.get(above) == (above, False)
        if path in shown and not is_visible:
            plan.mounts[path] = path, False
        elif path in covered and is_visible and path not in plan.mounts:
            plan.mounts[path] = ("", True) if os.path.isdir(path) else ("/dev/null", False)
    for each in (*wanted, *map(Path, writable)):
        plan.links.update(links_on_the_way(each))


def protect(plan: Plan, writable: Mapping[str, str], read_only: Collection[str]) -> None:
    """Leave a plan's command the user's rights, except to write in the folders `read_only`.

    Seatbelt is not used for this: under it, an agent program could not start a sandbox of its own.
    """
    if method() == "seatbelt":
        return
    _use(plan, method())
    plan.mounts |= {path: (path, False) for path in read_only}
    if plan.method == "namespaces":
        plan.mounts |= {target: (source, True) for target, source in writable.items()}
    else:
        plan.mounts |= {path: (path, True) for path in (*around("/", read_only), *writable.values())}


def _use(plan: Plan, name: str) -> None:
    plan.method = name
    library = {"landlock": "landlockpy", "seatbelt": "nono_py"}.get(name)
    if library and (found := find_spec(library)) and found.origin:
        plan.libraries = [str(Path(found.origin).parents[1]), *filter(os.path.isabs, sys.path)]


def around(path: str, left_out: Collection[str], links: bool = False) -> Iterator[str]:
    """The fewest paths that cover all of `path` but `left_out`. Links are listed only with `links`."""
    inside = [each for each in left_out if is_within(each, path)]
    if not inside:
        yield path
    elif path not in inside:
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if links or not entry.is_symlink():
                    yield from around(entry.path, inside, links)


def links_on_the_way(path: Path) -> dict[str, str]:
    """The symbolic links that are followed to reach a path, with their targets."""
    found: dict[str, str] = {}
    waiting = [path]
    while waiting:
        whole = waiting.pop()
        for part in filter(os.path.islink, (whole, *whole.parents)):
            link = os.path.join(os.path.realpath(part.parent), part.name)
            if link not in found:
                found[link] = os.readlink(link)
                waiting.append(Path(link).parent / found[link])
    return found


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _service_paths() -> Iterator[Path]:
    """What leads to the name server and to services' sockets, but not to the user's desktop session."""
    yield Path("/etc/resolv.conf")
    yield Path("/var/run/postgresql")
    for pattern in ("/run/*", "/run/*/*", "/tmp/*", "/tmp/.*"):
        for path in map(Path, glob.glob(pattern)):
            with suppress(OSError):
                if stat.S_ISSOCK(path.lstat().st_mode) and not re.match("/run/(systemd|dbus)/", str(path)):
                    yield path
                    yield Path("/var", *path.parts[1:])


@cache
def _private_system_files() -> list[Path]:
    """What is in /etc, and is not for every user's eyes. The guard may be running as root."""
    found = [Path("/etc/environment"), *credential_files(Path("/etc"))]
    for folder, folders, files in os.walk("/etc"):
        for name in [*folders, *files]:
            path = f"{folder}/{name}"
            with suppress(OSError):
                if not os.lstat(path).st_mode & stat.S_IROTH and os.access(path, os.R_OK):
                    found.append(Path(path))
    return found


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


def user_home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))


def is_toolchain_variable(variable: str) -> bool:
    return bool(_VARIABLES.fullmatch(variable))


def toolchain_locations() -> dict[str, str]:
    """Variables that keep Rust's and Go's folders at their paths, on which earlier builds depend."""
    go = os.environ.get("GOPATH", "").split(os.pathsep)[0] or user_home() / "go"
    usual = {
        "CARGO_HOME": user_home() / ".cargo",
        "RUSTUP_HOME": user_home() / ".rustup",
        "GOMODCACHE": Path(go, "pkg/mod"),
    }
    return {name: str(folder) for name, folder in usual.items() if folder.is_dir()}


def written_caches() -> dict[str, str]:
    """The caches that their tools must be able to write, each under the variable that names it."""
    found = {name: _folders(name, usual, os.environ) for name, usual in _WRITTEN_CACHES.items()}
    return {name: os.path.realpath(folders[0]) for name, folders in found.items() if folders}


def toolchains_for_command(command: str, env: Mapping[str, str], root: Path) -> set[Path]:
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


def toolchains_for_project(root: Path, left_out: Iterable[str]) -> set[Path]:
    """What a project's own environments lead to, and the environments in the folders above it."""
    found = {
        above / name for above in root.parents for name in ("node_modules", ".venv") if above != user_home()
    }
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
            if prefix != user_home() / ".local":  # whose `share` holds keyrings and the like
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
    return not user_home().is_relative_to(real) and real not in _SHARED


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
