"""The sandbox for code that a model wrote: what it shows, and which way this machine can enforce that."""

import glob
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from guardrail.util.atomic import write_atomically
from guardrail.workspace import toolchains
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
    wanted = [*map(Path, toolchains.SYSTEM), *readable]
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
    found = [Path("/etc/environment"), *toolchains.credential_files(Path("/etc"))]
    for folder, folders, files in os.walk("/etc"):
        for name in [*folders, *files]:
            path = f"{folder}/{name}"
            with suppress(OSError):
                if not os.lstat(path).st_mode & stat.S_IROTH and os.access(path, os.R_OK):
                    found.append(Path(path))
    return found
