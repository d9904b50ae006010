"""Runs a shell command in a workspace, with a time limit, and then kills any process that it left."""

import marshal
import os
import secrets
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.util.threads import in_background
from guardrail.workspace.home import failing_as
from guardrail.workspace.remote import Remote, Where, call
from guardrail.workspace.supervisor import Plan

MAX_OUTPUT = 1_000_000  # bytes; the end is kept
_GRACE = 10  # seconds for a runner to report a time-out
_SUPERVISOR = (
    "import sys; sys.path += sys.argv[1:2]; from supervisor.main import main; main(int(sys.argv[2]))"
)

_REMOTE = """cd {path} 2>&1 || exit
{{ $(command -v setsid) timeout -s KILL {timeout} "$(command -v bash || echo sh)" -c {command} {mark} 2>&1 &
wait $!; code=$?; kill -9 -$!; printf ' %s' $code; }} | tail -c {keep}"""

_REMOTE_KILL = """for file in $(grep -l '{head}[{tail}]' /proc/[0-9]*/cmdline); do
file=${{file#/proc/}}; kill -9 -${{file%/*}}; done"""


class CannotCheck(WorkspaceError):
    """No sandbox or no true copy can be had. The text says why, and what to do."""


class Ran(NamedTuple):
    code: int | None  # None: it timed out
    output: str


class Process(subprocess.Popen[Any]):
    """A program under a supervisor, which ends all that the program started. `options` are those of Popen."""

    def __init__(self, plan: Plan, **options: Any):
        self.lifeline, theirs = socket.socketpair()
        self.lifeline.settimeout(None)
        python = [sys.executable, "-Xutf8", "-ISBc"]
        words = [*python, _SUPERVISOR, os.path.dirname(__file__), str(theirs.fileno())]
        env = {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")}
        options.setdefault("stdin", subprocess.DEVNULL)
        with theirs:
            theirs.setblocking(True)
            passed = [theirs.fileno(), *plan.namespaces]
            super().__init__(words, env=env, pass_fds=passed, start_new_session=True, **options)
        self.lifeline.sendall(marshal.dumps(vars(plan)))

    def kill(self) -> None:
        """End the program, and all that it started."""
        with suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> str:
        """Kill it, and wait until all of it is gone. Returns why it could not be started, if it could not."""
        self.kill()
        self.wait()
        with self.lifeline, suppress(OSError):
            return self.lifeline.recv(10_000, socket.MSG_DONTWAIT).decode(errors="replace")
        return ""


def shell_words(command: str) -> list[str]:
    return [shutil.which("bash", path=os.defpath) or shutil.which("bash") or "/bin/sh", "-c", command]


def run_command(where: Where | None, command: str, timeout: float) -> Ran:
    """Run `command` in the folder `where` (None: the current one), for at most `timeout` seconds."""
    return Commands().run(where, command, timeout)


class Commands:
    """Runs commands that another thread can cancel."""

    def __init__(self) -> None:
        self._killers: set[Callable[[], None]] = set()

    def run(self, where: Where | None, command: str, timeout: float) -> Ran:
        if isinstance(where, Remote):
            return self._remote(where, command, timeout)
        folder = os.path.abspath(os.path.expanduser(where or "."))
        return self.run_plan(Plan(shell_words(command), dict(os.environ), folder), timeout)

    def run_plan(self, plan: Plan, timeout: float) -> Ran:
        """Run a program on this machine, confined as the plan says."""
        with failing_as("run a command"):
            process = Process(plan, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert process.stdout
        pipe = process.stdout.fileno()
        output = bytearray()
        deadline = time.monotonic() + timeout
        with process.stdout, self._cancellable(process.kill), selectors.DefaultSelector() as selector:
            try:
                selector.register(pipe, selectors.EVENT_READ)
                selector.register(process.lifeline, selectors.EVENT_READ)  # it closes with the supervisor
                ended = False
                while not ended and (left := deadline - time.monotonic()) > 0:
                    for ready, _ in selector.select(min(left, 60)):
                        chunk = os.read(pipe, MAX_OUTPUT) if ready.fd == pipe else b""
                        ended = not chunk
                        output += chunk
                    del output[:-MAX_OUTPUT]
            finally:
                selector.unregister(process.lifeline)
                failure = process.close()
            if selector.select(0):
                output += os.read(pipe, MAX_OUTPUT)
        if failure and plan.method:
            raise CannotCheck(f"the sandbox did not start ({failure})")
        if failure:
            raise WorkspaceError(f"could not run a command: {failure}")
        code = process.returncode if ended else None
        return Ran(code, output[-MAX_OUTPUT:].decode(errors="replace"))

    def cancel(self) -> None:
        for kill in self._killers.copy():
            kill()

    @contextmanager
    def _cancellable(self, kill: Callable[[], None]) -> Iterator[None]:
        self._killers.add(kill)
        try:
            yield
        finally:
            self._killers.discard(kill)

    def _remote(self, remote: Remote, command: str, timeout: float) -> Ran:
        mark = f"guardrail-{secrets.token_hex(6)}"
        began = time.monotonic()
        script = _REMOTE.format(
            path=shlex.quote(remote.path),
            timeout=f"{timeout:g}",
            command=shlex.quote(command),
            mark=mark,
            keep=MAX_OUTPUT,
        )

        def kill() -> None:
            with suppress(WorkspaceError):
                call(remote, _REMOTE_KILL.format(head=mark[:-1], tail=mark[-1]))

        with self._cancellable(kill):
            answer = in_background(lambda: call(remote, script), WorkspaceError)
            try:
                failed, output = answer.result(timeout + _GRACE)
            except TimeoutError:
                kill()
                return Ran(None, "")
        text, _, code = output.decode(errors="replace").rpartition(" ")
        if failed:
            raise WorkspaceError(f"could not run a command in {remote.path}")
        if int(code) == 128 + signal.SIGKILL and time.monotonic() - began >= timeout:
            return Ran(None, text)
        return Ran(int(code), text)
