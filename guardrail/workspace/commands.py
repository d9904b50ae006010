"""Runs a shell command in a workspace, with a time limit, and then kills any process that it left."""

import atexit
import marshal
import os
import re
import secrets
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.util.threads import in_background
from guardrail.workspace.home import failing_as
from guardrail.workspace.remote import Remote, Where, call
from guardrail.workspace.supervisor import Plan

MAX_OUTPUT = 1_000_000  # bytes; the end is kept
_GRACE = 10  # seconds for a runner to report a time-out
_SUPERVISOR = "import sys; sys.path += sys.argv[1:2]; from supervisor import main; main.{}({})"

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


class Lifeline:
    """The guard's end of the socket to a supervisor, which ends all that its program started."""

    def __init__(self) -> None:
        self.socket, self.theirs = socket.socketpair()
        self.socket.settimeout(None)
        self.theirs.setblocking(True)

    def send(self, plan: Plan) -> None:
        self.theirs.close()
        self.socket.sendall(marshal.dumps(vars(plan)))

    def kill(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> tuple[int, str]:
        """Kill the program, and wait until all of it is gone. Returns its exit code, and any failure."""
        self.kill()
        said = b""
        with self.socket, suppress(OSError):
            while not re.search(rb"\0\d+\n", said) and (chunk := self.socket.recv(10_000)):
                said += chunk
        failure, _, code = said.decode(errors="replace").partition("\0")
        return int(code or -signal.SIGKILL), failure


class Process(subprocess.Popen[Any]):
    """A program under a supervisor that is a child of this process. `options` are those of Popen."""

    def __init__(self, plan: Plan, **options: Any):
        self._lifeline = Lifeline()
        options.setdefault("stdin", subprocess.DEVNULL)
        with self._lifeline.theirs as theirs:
            super().__init__(**_supervisor("supervise", theirs, *plan.namespaces), **options)
        self._lifeline.send(plan)

    def kill(self) -> None:
        """End the program, and all that it started."""
        self._lifeline.kill()

    def close(self) -> str:
        """Kill it, and wait until all of it is gone. Returns why it could not be started, if it could not."""
        self.kill()
        self.wait()
        return self._lifeline.close()[1]


class _ForkServer:
    """Forks a supervisor for each command. Starting Python each time costs more than most commands do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[socket.socket, subprocess.Popen[bytes]] | None = None
        atexit.register(self._stop)

    def fork(self, files: list[int]) -> None:
        with self._lock:
            if not (self._ask(files) or self._ask(files)):  # something may have killed the last server
                raise OSError("its supervisor did not start")

    def _ask(self, files: list[int]) -> bool:
        if not self._running:
            ours, theirs = socket.socketpair()
            ours.settimeout(None)
            theirs.setblocking(True)
            streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with theirs:
                self._running = ours, subprocess.Popen(**_supervisor("serve", theirs), cwd="/", **streams)
        with suppress(OSError):
            socket.send_fds(self._running[0], [b"."], files)
            if self._running[0].recv(1):
                return True
        self._stop()
        return False

    def _stop(self) -> None:
        if self._running:
            requests, server = self._running
            self._running = None
            requests.close()
            server.kill()
            server.wait()


# By process and user: a fork of the guard needs its own, and so does a program that has given up root.
_servers: dict[tuple[int, int], _ForkServer] = {}


def _supervisor(function: str, channel: socket.socket, *files: int) -> dict[str, Any]:
    """The arguments for Popen that call a function of the supervisor's with a socket."""
    code = _SUPERVISOR.format(function, channel.fileno())
    return {
        "args": [sys.executable, "-Xutf8", "-ISBc", code, os.path.dirname(__file__)],
        "env": {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")},
        "pass_fds": [channel.fileno(), *files],
        "start_new_session": True,
    }


def start_plan(plan: Plan) -> tuple[Lifeline, IO[bytes]]:
    """Start a program with no input. Returns its lifeline, and a pipe that has both its streams."""
    owner = os.getpid(), os.geteuid()
    server = _servers.get(owner) or _servers.setdefault(owner, _ForkServer())
    lifeline = Lifeline()
    output, theirs = os.pipe()
    try:
        server.fork([lifeline.theirs.fileno(), theirs, *plan.namespaces])
        lifeline.send(plan)
    except BaseException:
        lifeline.theirs.close()
        lifeline.socket.close()
        os.close(output)
        raise
    finally:
        os.close(theirs)
    return lifeline, open(output, "rb", buffering=0)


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
            lifeline, stream = start_plan(plan)
        pipe = stream.fileno()
        output = bytearray()
        deadline = time.monotonic() + timeout
        with stream, self._cancellable(lifeline.kill), selectors.DefaultSelector() as selector:
            try:
                selector.register(pipe, selectors.EVENT_READ)
                selector.register(lifeline.socket, selectors.EVENT_READ)  # for the exit code
                ended = False
                while not ended and (left := deadline - time.monotonic()) > 0:
                    for ready, _ in selector.select(min(left, 60)):
                        chunk = os.read(pipe, MAX_OUTPUT) if ready.fd == pipe else b""
                        ended = not chunk
                        output += chunk
                    del output[:-MAX_OUTPUT]
            finally:
                selector.unregister(lifeline.socket)
                code, failure = lifeline.close()
            if selector.select(0):
                output += os.read(pipe, MAX_OUTPUT)
        if failure and plan.method:
            raise CannotCheck(f"the sandbox did not start ({failure})")
        if failure:
            raise WorkspaceError(f"could not run a command: {failure}")
        return Ran(code if ended else None, output[-MAX_OUTPUT:].decode(errors="replace"))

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
