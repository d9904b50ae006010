"""Runs the commands of an experiment's agents and graders: in the sandbox, unless the user opted out."""

import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from guardrail.errors import GuardrailError
from guardrail.util.threads import in_background
from guardrail.workspace import sandbox
from guardrail.workspace.commands import Commands, Ran, shell_words
from guardrail.workspace.home import home
from guardrail.workspace.supervisor import Plan

T = TypeVar("T")

WORKSPACE = "/workspace"
_QUIET = {"PAGER": "cat", "GIT_PAGER": "cat", "NO_COLOR": "1", "PYTHONDONTWRITEBYTECODE": "1"}


class Cancelled(BaseException):
    """The user interrupted. Like KeyboardInterrupt, `except Exception` does not catch it."""


class LimitReached(Exception):
    """The trial is over, and its work is graded as it stands. The text is its outcome."""


class Sandbox:
    """Commands see the system's programs, this Python and `mounts`, read-only, and one folder to write in."""

    def __init__(
        self,
        isolated: bool = True,
        *,
        mounts: Iterable[Path] = (),
        hidden: Iterable[Path] = (),  # folders to blank out, should they lie within what is mounted
        variables: Mapping[str, str] | None = None,
    ):
        self.isolated = isolated
        mounts = list(mounts)
        self._readable = [*mounts, Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable)]
        self._hidden = [*hidden, Path.home(), home()]
        self._elsewhere: dict[str, str] = {}
        programs = [*(path / "bin" for path in mounts), Path(sys.executable).parent]
        if isolated:
            own = {"HOME": "/tmp", "LANG": "C.UTF-8"}
            system = sandbox.SYSTEM_PATH
        else:
            own = {name: value for name, value in os.environ.items() if not sandbox.is_secret(name)}
            system = os.environ.get("PATH", sandbox.SYSTEM_PATH)
        search = os.pathsep.join([*map(str, programs), system])
        self.variables = {**own, **_QUIET, **(variables or {}), "PATH": search}
        self._commands = Commands()
        self._cancelled = threading.Event()

    def require(self) -> None:
        """Refuse now, before any model is paid, if commands cannot be isolated."""
        if self.isolated and (why := sandbox.problem()):
            raise GuardrailError(f"{why}; pass --no-sandbox to run the model's commands with all your rights")

    @property
    def has_namespaces(self) -> bool:
        """Whether commands have a loopback of their own, and can see a folder at another path."""
        return self.isolated and sandbox.method() == "namespaces"

    def run(
        self, command: str, folder: Path, timeout: float, at: str = WORKSPACE, also: Mapping[str, Path] = {}
    ) -> Ran:
        """Run a command in `folder`. Nothing that it starts outlives it.

        It may write in the folders `also` too. With namespaces, it sees each at the path that it is listed
        under, and `folder` at the path `at`.
        """
        self.stop_if_cancelled()
        line = command.encode(errors="replace")
        if b"\0" in line or len(line) > 125_000:
            return Ran(126, "Not run: the command is too long, or holds a NUL.")
        plan = Plan(shell_words(line.decode()), dict(self.variables), os.path.realpath(folder))
        with tempfile.TemporaryDirectory(prefix="guardrail-", ignore_cleanup_errors=True) as temporary:
            if self.isolated:
                folders = {"/tmp": Path(temporary), **also, at: folder}
                writable = {path: os.path.realpath(each) for path, each in folders.items()}
                sandbox.isolate(plan, writable, self._readable, self._hidden)
                elsewhere = self._elsewhere.copy()
                if self.has_namespaces:
                    plan.mounts |= {path: (source, False) for path, source in elsewhere.items()}
                    plan.folder = at
                else:
                    plan.mounts |= {source: (source, False) for source in elsewhere.values()}
                    plan.env |= {"HOME": writable["/tmp"], "TMPDIR": writable["/tmp"]}
            ran = self._commands.run_plan(plan, timeout)
        self.stop_if_cancelled()
        return ran

    def show(self, folder: Path, at: str) -> None:
        """Show one more folder, read-only."""
        self._elsewhere[at] = str(folder)

    def cancel(self) -> None:
        """From any thread: end the commands that are running, and refuse more."""
        self._cancelled.set()
        self._commands.cancel()

    def unless_cancelled(self, work: Callable[[], T], deadline: float = math.inf) -> T:
        """Run `work` in a thread, and abandon it on cancel or at `deadline`: a request cannot be killed."""
        self.stop_if_cancelled()
        outcome = in_background(work, BaseException)
        while not wait([outcome], 0.2).done:
            self.stop_if_cancelled()
            if time.time() > deadline:
                raise LimitReached("time limit")
        return outcome.result()

    def stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled
