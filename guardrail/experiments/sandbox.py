"""Run commands that a model wrote: in bubblewrap, unless the user opted out."""

import math
import os
import re
import shlex
import shutil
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
from guardrail.workspace.commands import Commands, Ran
from guardrail.workspace.sandbox import SECRET_NAME, SYSTEM_PATH, bwrap_arguments

T = TypeVar("T")

WORKSPACE = "/workspace"
_QUIET = {"PAGER": "cat", "GIT_PAGER": "cat", "NO_COLOR": "1", "PYTHONDONTWRITEBYTECODE": "1"}
_SECRET = re.compile(SECRET_NAME, re.IGNORECASE)


class Cancelled(BaseException):
    """The user interrupted. Like KeyboardInterrupt, `except Exception` does not catch it."""


class StepTimedOut(Exception):
    """A step was still running at its deadline. Its thread has been abandoned."""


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
        programs = [*(path / "bin" for path in mounts), Path(sys.executable).parent]
        system = SYSTEM_PATH if isolated else os.environ.get("PATH", SYSTEM_PATH)
        search = os.pathsep.join([*map(str, programs), system])
        own = {"HOME": "/tmp", "LANG": "C.UTF-8"} if isolated else {}
        self.variables = {**own, **_QUIET, **(variables or {}), "PATH": search}
        unset = ["-i"] if isolated else [f"-u{name}" for name in os.environ if _SECRET.search(name)]
        self._env = ["env", *unset, *(f"{name}={value}" for name, value in self.variables.items())]
        self.bwrap_arguments = bwrap_arguments(mounts, hidden) if isolated else []
        self._commands = Commands()
        self._cancelled = threading.Event()

    def require(self) -> None:
        """Refuse now, before any model is paid, if commands cannot be isolated."""
        if not self.isolated:
            return
        advice = "or pass --no-sandbox to let the model's commands run with all your rights"
        if not shutil.which("bwrap"):
            raise GuardrailError(f"bubblewrap (bwrap) is not installed; install it, {advice}")
        try:
            with tempfile.TemporaryDirectory() as folder:
                if (ran := self.run("true", Path(folder), 60)).code != 0:
                    raise GuardrailError(f"bubblewrap cannot run a shell ({ran.output.strip()})")
        except GuardrailError as error:
            raise GuardrailError(f"{error}; fix that, {advice}") from None

    def run(
        self, command: str, folder: Path, timeout: float, at: str = WORKSPACE, also: Iterable[Path] = ()
    ) -> Ran:
        """Run a command in `folder`, which it sees at the path `at`. Nothing that it starts outlives it.

        It may write in the folders `also` too, which it sees at their own paths.
        """
        self.stop_if_cancelled()
        binds = [word for path in also for word in ("--bind", str(path), str(path))]
        binds += ["--bind", str(folder), at]
        inside = [*binds, "--chdir", at, "--remount-ro", "/"] if self.isolated else []
        line = shlex.join([*self._env, *self.bwrap_arguments, *inside, "bash", "-c", command]).encode(
            errors="replace"
        )
        if b"\0" in line or len(line) > 125_000:
            return Ran(126, "Not run: the command is too long, or holds a NUL.")
        ran = self._commands.run(folder, f"exec {line.decode()}", timeout)
        self.stop_if_cancelled()
        if self.isolated and ran.code == 1 and ran.output.startswith("bwrap: "):
            raise GuardrailError(f"the sandbox did not start ({ran.output.strip()[:300]})")
        return ran

    def show(self, folder: Path, at: str) -> None:
        """Mount one more folder, read-only."""
        self.bwrap_arguments += ["--ro-bind", str(folder), at]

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
                raise StepTimedOut
        return outcome.result()

    def stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled
