"""Where a check runs, as the policy says: in a private copy, the folder itself, or the user's runner."""

import os
import secrets
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from guardrail.attempts import Attempt, Context
from guardrail.attempts.verifiers import CheckRunner
from guardrail.util.threads import in_background
from guardrail.verdicts.projects import Member
from guardrail.workspace import (
    CannotCheck,
    PrivateCopy,
    Ran,
    Remote,
    Sandbox,
    Where,
    open_workspace,
    run_command,
)
from guardrail.workspace.commands import Commands
from guardrail.workspace.copies import ToolCaches
from guardrail.workspace.remote import call
from guardrail.workspace.run_files import RunFiles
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
        if policy.check_sandbox and is_local and not attempt.snapshot:  # as with `files: none`
            opened = stack.enter_context(closing(open_workspace(_where(attempt), "check", lock=False)))
            attempt = Attempt(files=RunFiles(opened.where, workspace=opened), snapshot=opened.start)

        workspace = attempt.files.workspace
        snapshot = attempt.snapshot
        if context.check_runner:
            yield _for_runner(stack, context.check_runner, attempt)
        elif workspace and snapshot and (policy.check_sandbox or agent_works or not _is_present(attempt)):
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
