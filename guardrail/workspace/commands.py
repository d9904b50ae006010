"""Runs a shell command in a workspace, with a time limit, and then kills any process that it left."""

import os
import secrets
import selectors
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.util.threads import in_background
from guardrail.workspace.home import failing_as
from guardrail.workspace.remote import Remote, Where, call

MAX_OUTPUT = 1_000_000  # bytes; the end is kept
_GRACE = 10  # seconds for a runner to report a time-out

# Standard input is a pipe from us. When it closes, even because we were killed, the whole group dies.
_LOCAL = """exec 3<&0 </dev/null 4>&2 2>/dev/null
(read _ <&3; kill -9 0) >/dev/null 4>&- & watcher=$!
(exec "$1" -c "$2" 2>&4 3<&- 4>&-); code=$?
kill $watcher; wait $watcher; exit $code"""

_REMOTE = """cd {path} 2>&1 || exit
{{ $(command -v setsid) timeout -s KILL {timeout} "$(command -v bash || echo sh)" -c {command} {mark} 2>&1 &
wait $!; code=$?; kill -9 -$!; printf ' %s' $code; }} | tail -c {keep}"""

_REMOTE_KILL = """for file in $(grep -l '{head}[{tail}]' /proc/[0-9]*/cmdline); do
file=${{file#/proc/}}; kill -9 -${{file%/*}}; done"""


class Ran(NamedTuple):
    code: int | None  # None: it timed out
    output: str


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
        with failing_as("run a command"):
            return self._local(None if where is None else os.path.expanduser(where), command, timeout)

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

    def _local(self, folder: str | None, command: str, timeout: float) -> Ran:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _LOCAL, "sh", shutil.which("bash") or "/bin/sh", command],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdout

        def kill() -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        output, deadline = bytearray(), time.monotonic() + timeout
        with process, self._cancellable(kill), selectors.DefaultSelector() as selector:
            try:
                selector.register(process.stdout, selectors.EVENT_READ)
                while (code := process.poll()) is None and time.monotonic() < deadline:
                    if selector.select(0.02):
                        output += (chunk := os.read(process.stdout.fileno(), MAX_OUTPUT))
                        del output[:-MAX_OUTPUT]
                        time.sleep(0 if chunk else 0.001)
            finally:
                kill()
            if selector.select(0):
                output += os.read(process.stdout.fileno(), MAX_OUTPUT)
        return Ran(code, output[-MAX_OUTPUT:].decode(errors="replace"))

    def _remote(self, remote: Remote, command: str, timeout: float) -> Ran:
        mark, began = f"guardrail-{secrets.token_hex(6)}", time.monotonic()
        path, command = shlex.quote(remote.path), shlex.quote(command)
        script = _REMOTE.format(
            path=path, timeout=f"{timeout:g}", command=command, mark=mark, keep=MAX_OUTPUT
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
        killed = int(code) == 128 + signal.SIGKILL
        return Ran(None if killed and time.monotonic() - began >= timeout else int(code), text)
