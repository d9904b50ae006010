"""Hands a hook event to a process that stays up for its Claude Code session.

Importing the guard and reading a run back take about a second, and a hook is a new process for each event.
So this module imports little. The daemon runs the ordinary command, with the caller's arguments, folder
and environment, one event at a time. Its socket is in a folder that only its owner can enter.
"""

import io
import json
import marshal
import os
import socket
import sys
import zlib
from collections.abc import Callable
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress

from guardrail.util.files import state_folder

IDLE_SECONDS = 90  # after a longer wait for the model, a slow start no longer matters

Command = Callable[[list[str]], None]
Outcome = tuple[int, str, str]  # the exit code, standard output and standard error


def run(command: Command, arguments: list[str]) -> None:
    """Run `command(arguments)` on this process's standard input, in the daemon if there can be one."""
    payload = sys.stdin.buffer.read()
    if "GUARDRAIL_ROLE" in os.environ:  # a judge or a reviewer that the guard started is not guarded again
        return
    request = (arguments, os.getcwd(), dict(os.environ), payload)
    outcome = None
    if not os.environ.get("GUARDRAIL_NO_DAEMON") and hasattr(os, "fork"):
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # the command says why
            name = f"{zlib.crc32(ascii([sys.executable, json.loads(payload)['session_id']]).encode())}.sock"
            # A second try, since the daemon may have been just about to exit.
            outcome = _ask(name, request, command) or _ask(name, request, command)
    code, output, errors = outcome or _execute(command, arguments, payload)
    sys.stdout.write(output)
    sys.stderr.write(errors)
    sys.exit(code)


def _ask(
    name: str, request: tuple[list[str], str, dict[str, str], bytes], command: Command
) -> Outcome | None:
    folder = os.path.join(state_folder(), "sockets")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with chdir(folder), socket.socket(socket.AF_UNIX) as connection:  # a socket's path must be short
        if connection.connect_ex(name):
            _start(name, command)
            connection.connect(name)
        with suppress(ConnectionError, EOFError):
            connection.sendall(marshal.dumps(request))
            connection.shutdown(socket.SHUT_WR)
            outcome: Outcome = marshal.loads(_read_all(connection))
            return outcome
    return None


def _start(name: str, command: Command) -> None:
    import fcntl

    with ExitStack() as locked, socket.socket(socket.AF_UNIX) as listener:
        locked.callback(os.close, folder := os.open(".", os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX)
        with socket.socket(socket.AF_UNIX) as probe:
            if not probe.connect_ex(name):  # another hook was quicker
                return
        with suppress(FileNotFoundError):
            os.unlink(name)
        listener.bind(name)
        listener.listen(64)
        if os.fork() == 0:
            try:
                locked.close()
                # Claude Code waits for a hook's pipes to close, and may signal its process group.
                os.setsid()
                nowhere = os.open(os.devnull, os.O_RDWR)
                for descriptor in range(3):
                    os.dup2(nowhere, descriptor)
                _serve(listener, os.path.abspath(name), command)
            finally:
                os._exit(0)


def _serve(listener: socket.socket, path: str, command: Command) -> None:
    listener.settimeout(IDLE_SECONDS)
    try:
        while True:
            connection, _ = listener.accept()
            with connection, suppress(ConnectionError, EOFError):  # a probe, or a hook that was killed
                arguments, folder, environment, payload = marshal.loads(_read_all(connection))
                os.environ.clear()
                os.environ.update(environment)
                with chdir(folder):
                    outcome = _execute(command, arguments, payload)
                connection.sendall(marshal.dumps(outcome))
                if json.loads(payload).get("hook_event_name") == "SessionEnd":
                    return
    except TimeoutError:
        return
    finally:
        os.unlink(path)


def _execute(command: Command, arguments: list[str], payload: bytes) -> Outcome:
    sys.stdin = io.TextIOWrapper(io.BytesIO(payload))
    code = 0
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            command(arguments)
        except SystemExit as end:
            code = int(end.code or 0)
        except Exception:
            sys.excepthook(*sys.exc_info())
            code = 1
    return code, output.getvalue(), errors.getvalue()


def _read_all(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as file:
        return file.read()
