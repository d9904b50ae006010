"""Where a check runs, as the policy says: in a private copy, the folder itself, or the user's runner.

If a test lacks something there, `Hidden` gives the line of policy that would show it.
"""

import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from guardrail.attempts import Attempt, Context
from guardrail.attempts.attempt import CheckRunner
from guardrail.rules.policy import Policy
from guardrail.util.threads import in_background
from guardrail.verdicts.projects import Member
from guardrail.verdicts.results import SuiteResults
from guardrail.workspace import (
    CannotCheck,
    PrivateCopy,
    Ran,
    Remote,
    RunFiles,
    Sandbox,
    Where,
    open_workspace,
    run_command,
)
from guardrail.workspace.commands import Commands
from guardrail.workspace.copies import ToolCaches
from guardrail.workspace.remote import call
from guardrail.workspace.sandbox import is_secret, method

T = TypeVar("T")


@dataclass
class Folder:
    """A folder in which commands run with no sandbox of the guard's. It is used like a `PrivateCopy`."""

    where: Where
    scratch: Path  # absolute, or relative to the folder
    execute: CheckRunner
    cancel: Callable[[], None] = lambda: None
    hidden_variables: list[str] = field(default_factory=list)
    is_copy: bool = False
    sandboxed = False

    def run(self, command: str, timeout: float) -> Ran:
        unset = "".join(f"unset {name}\n" for name in self.hidden_variables)
        # Python takes bytecode as current after an edit of the same size in the same second.
        return self.execute(f"{unset}export PYTHONDONTWRITEBYTECODE=1\n{command}", self.where, timeout)

    def read(self, path: Path) -> bytes | None:
        if isinstance(self.where, Remote):
            code, data = call(self.where, f"cat {shlex.quote(str(self.where.path / path))}")
            return None if code else data
        file = self.where / path
        if file.is_file() and not file.is_symlink():
            return file.read_bytes()
        return None

    def write(self, path: Path, data: bytes) -> None:
        if not isinstance(self.where, Remote):
            (self.where / path).write_bytes(data)
            return
        file = shlex.quote(str(self.where.path / path))
        call(self.where, f": > {file}")
        size = self.where.max_command // 8  # a byte takes four characters, and the command is encoded
        for start in range(0, len(data), size):
            escapes = "".join(f"\\{byte:03o}" for byte in data[start : start + size])
            call(self.where, f"printf '{escapes}' >> {file}")


Place = PrivateCopy | Folder


@contextmanager
def open_place(
    context: Context,
    attempt: Attempt,
    members: Sequence[Member] = (),
    agent_works: bool = False,
    caches: ToolCaches | None = None,
) -> Iterator[Place]:
    """A place that has the files of `attempt`. Raises `CannotCheck` if there is none.

    Args:
        context: Gives the policy, and any `check_runner`.
        attempt: Its snapshot is what the commands see; with none, they see the files as they are.
        members: Those whose tools will run.
        agent_works: The agent goes on meanwhile, so what it installs must not reach the place.
        caches: Those that tools in a sandbox start from, or leave.
    """
    policy = context.policy
    frozen = agent_works and not context.folder_is_idle
    with ExitStack() as stack:
        is_local = context.checks_locally(attempt.files.where)
        # Run in an agent's copy, a command would miss its overlays, and import from the original.
        needs_copy = policy.check_sandbox or attempt.files.original
        if attempt.files.workspace and attempt.files.original and not attempt.snapshot:
            attempt = replace(attempt, snapshot=attempt.files.workspace.snapshot())
        if policy.check_sandbox and is_local and not attempt.snapshot:  # as with `files: none`
            opened = stack.enter_context(closing(open_workspace(_where(attempt), "check", lock=False)))
            attempt = Attempt(files=RunFiles(opened.where, workspace=opened), snapshot=opened.start)

        workspace = attempt.files.workspace
        snapshot = attempt.snapshot
        if context.check_runner:
            yield _for_runner(stack, context.check_runner, attempt)
        elif workspace and snapshot and (needs_copy or agent_works or not _is_present(attempt)):
            sandbox = sandbox_for(context, members)
            yield stack.enter_context(workspace.private_copy(snapshot, sandbox, frozen, caches))
        else:
            yield _in_place(stack, _where(attempt))


@contextmanager
def beside(place: Place, work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Do `work` meanwhile, and give a function for its result. A user's runner gets one command at a time."""
    if isinstance(place, Folder) or place.remote:
        yield work
        return
    future = in_background(partial(copy_context().run, work), BaseException)
    yield future.result
    wait([future])


def sandbox_for(context: Context, members: Sequence[Member]) -> Sandbox | None:
    """The policy's sandbox, with what the tools of these members need. None if it is turned off."""
    policy = context.policy
    if not policy.check_sandbox:
        return None
    mounts = [Path(path).expanduser().absolute() for path in policy.check_mounts]
    mounts += filter(Path.is_absolute, (Path(member.environment or "") for member in members))
    return Sandbox(policy.check_env, policy.check_network, list(dict.fromkeys(mounts)))


def runs_alone(context: Context) -> bool:
    """Whether two runs of a check would share ports or services, and so must take turns."""
    policy = context.policy
    is_own = not context.checks_locally(context.files.where)
    return bool(is_own or policy.check_network or not policy.check_sandbox or method() != "namespaces")


def secret_variables(context: Context) -> list[str]:
    """The variables that an automatic check does not get, even with no sandbox."""
    names = (name for name in os.environ if is_secret(name) and name.isidentifier())
    return [name for name in names if name not in context.policy.check_env]


def _where(attempt: Attempt) -> Where:
    where = attempt.files.where or "."
    if isinstance(where, Remote):
        return where
    return Path(where).expanduser().absolute()


def _is_present(attempt: Attempt) -> bool:
    workspace = attempt.files.workspace
    return not (workspace and attempt.snapshot) or workspace.snapshot() == attempt.snapshot


def _in_place(stack: ExitStack, where: Where) -> Folder:
    commands = Commands()
    if isinstance(where, Remote):
        scratch = _scratch_inside(stack, where)
    else:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guardrail-")))
    return Folder(where, scratch, lambda line, at, limit: commands.run(at, line, limit), commands.cancel)


def _for_runner(stack: ExitStack, runner: CheckRunner, attempt: Attempt) -> Folder:
    """A copy for the user's runner. For one that reaches only the original, that, if it has these files."""
    where = _where(attempt)
    workspace = attempt.files.workspace
    if workspace and attempt.snapshot:
        if isinstance(where, Remote):
            copy: Where = replace(where, path=str(stack.enter_context(attempt.copy()).path))
        else:
            copy = stack.enter_context(closing(workspace.copy(attempt.snapshot))).where
        # The runner may show a command nothing but the workspace, so reports are written there.
        scratch = _scratch_inside(stack, copy)
        path = copy.path if isinstance(copy, Remote) else str(copy)
        is_there = f"test -d {scratch}"
        enter = (
            f"{is_there} || cd {shlex.quote(path)}"  # for a runner that pays no heed to its second argument
        )
        if runner(f"{enter}; {is_there}", copy, 60).code == 0:
            return Folder(copy, scratch, lambda line, *rest: runner(f"{enter}\n{line}", *rest), is_copy=True)
        if not _is_present(attempt):
            raise CannotCheck("`check_runner` must run its command in the workspace that it is given.")
    return Folder(where, _scratch_inside(stack, where), runner)


def _scratch_inside(stack: ExitStack, where: Where) -> Path:
    name = f".guardrail-{secrets.token_hex(4)}"
    run_command(where, f"mkdir {name}", 60)
    stack.callback(run_command, where, f"rm -rf {name}", 60)
    return Path(name)


_NO_NETWORK = re.compile(
    r"name resolution|Name or service not known|nodename nor servname|Network is unreachable|getaddrinfo"
    r"|\bENOTFOUND|EAI_AGAIN|ENETUNREACH|no such host|dial (?:tcp|udp)[: ].*lookup|Could not resolve host"
    r"|failed to lookup address|NameResolutionError|gaierror|could not translate host name",
    re.IGNORECASE,
)
_NO_SERVICE = re.compile(
    r"Connection refused|ECONNREFUSED|Connect call failed|connection attempts failed|Error 111 connecting"
    r"|Can't connect to|Is the server running|ConnectionRefused|fetch failed"
    r"|connect EACCES|Permission denied$",  # under Landlock
    re.IGNORECASE,
)
_SKIPS_OFFLINE = re.compile(
    r"\b(?:network|internet|offline|online|(?:un)?reachable)\b|(?:not|n't|unable to|failed to|no) connect"
    r"|(?:postgres|redis|mysql|mongo|database|server|service).* (?:not (?:running|listening|up)|down)\b"
    r"|\brunning (?:postgres|redis|mysql|mongo|database|server)",
    re.IGNORECASE,
)
# A skip with a vaguer reason counts if the test's code tries a connection.
_SKIPS_FOR_LACK = re.compile(
    r"(?i)^$|\b(?:no|needs?|requires?)\b|available|postgres|redis|database|server|service"
)
_CONNECTS = re.compile(
    r"create_connection|connect_ex|\.connect\(\(|gethostbyname|urlopen|net\.(?:Dial|connect)|\.ping\("
)
_WRITES_OUTSIDE = re.compile(r"(?i)Read-only file system|Permission denied\W.{0,12}/tmp/[^/]+$")
_READS_VARIABLE = re.compile(
    r"""(?:environ(?:\.get)?|[gG]etenv|LookupEnv|env::var\w*|\benv)(?:[(\[]\s*["']|\.)([A-Za-z_]\w*)"""
    r"""|["']([A-Za-z_]\w*)["'] (?:not )?in os\.environ"""
)
_MISSING_PATH = re.compile(r"""(?<![\w/.:])((?:~|/)[^\s'"`:,()]*/[^\s'"`:,()]+)""")
_IS_MISSING = re.compile(
    r"No such file|ENOENT|not found|n[o']t exist|missing|denied|\bno\b|needs", re.IGNORECASE
)
_EVERYDAY = re.compile(
    r"_|PATH|HOME|USER|LOGNAME|SHELL|TERM|PWD|OLDPWD|SHLVL|LANG|LC_\w+|TMPDIR|CI|PYTHON\w+"
)
_NEVER_HIDDEN = re.compile(r"^/(?:usr|lib|proc|dev|sys)|/bin/|/lib/python|node_modules")


class Hidden:
    """What one run's sandbox hid.

    Args:
        policy: Says what is shown already.
        results: Say whether the run had a sandbox, and which variables it did not get.
        root: The project's folder.
    """

    def __init__(self, policy: Policy, results: SuiteResults, root: Path):
        self._policy = policy
        self._sandboxed = results.sandboxed
        self._variables = {name for name in results.hidden_variables if not _EVERYDAY.fullmatch(name)}
        self._root = root
        self._read: dict[str, set[str]] = {}

    def line_for(
        self, detail: str, is_skip: bool = False, sources: Sequence[str] = (), is_old: bool = True
    ) -> str | None:
        """The line of policy that a test needs, if its error or its reason to skip points to one.

        Args:
            detail: That error or reason.
            is_skip: It was skipped.
            sources: The code of the test and its fixtures, for a message that names no cause.
            is_old: It did not pass at the start either. If it did, only a clear sign excuses it.
        """
        policy = self._policy
        named = self._variables.intersection(re.findall(r"\w+", detail))
        if named := {name for name in named if name.isupper()}:
            return _line("check_env", [*policy.check_env, *sorted(named)])
        if self._sandboxed and not policy.check_network:
            is_offline = is_skip and _SKIPS_OFFLINE.search(detail)
            is_refused = is_old and _NO_SERVICE.search(detail)
            is_vague = is_skip and is_old and _SKIPS_FOR_LACK.search(detail)
            tries_to_connect = is_vague and any(map(_CONNECTS.search, sources))
            if _NO_NETWORK.search(detail) or is_offline or is_refused or tries_to_connect:
                return "check_network: true"
        if self._sandboxed and _WRITES_OUTSIDE.search(detail) and is_old:
            return "check_sandbox: false"
        if self._sandboxed and (paths := self._missing_paths(detail)):
            return _line("check_mounts", [*policy.check_mounts, *paths])
        if is_old and (read := {name for source in sources for name in self._read_by(source)}):
            return _line("check_env", [*policy.check_env, *sorted(read)])
        return None

    def _read_by(self, source: str) -> set[str]:
        if source not in self._read:
            self._read[source] = {name for pair in _READS_VARIABLE.findall(source) for name in pair}
        return self._read[source] & self._variables

    def _missing_paths(self, detail: str) -> list[str]:
        """The paths that a message misses, and that the machine has."""
        found = []
        shown = [self._root, *(Path(path).expanduser().absolute() for path in self._policy.check_mounts)]
        for line in filter(_IS_MISSING.search, detail.splitlines()):
            for path in _MISSING_PATH.findall(line):
                real = Path(os.path.expanduser(path))
                is_shown = any(map(real.is_relative_to, shown)) or _NEVER_HIDDEN.search(path)
                if os.path.exists(real) and not is_shown:
                    found.append(re.sub(f"^{re.escape(str(Path.home()))}/", "~/", path))
        return list(dict.fromkeys(found))


def _line(key: str, values: Collection[str]) -> str:
    return f"{key}: [{', '.join(map(str, values))}]"


def joined_lines(lines: Collection[str]) -> list[str]:
    """One line for each key, with the values of all."""
    lists: dict[str, list[str]] = {}
    for line in sorted(lines):
        key, _, values = line.partition(": [")
        if values:
            lists.setdefault(key, []).extend(values.removesuffix("]").split(", "))
    joined = [_line(key, dict.fromkeys(values)) for key, values in lists.items()]
    return [*joined, *sorted({line for line in lines if ": [" not in line})]
