"""Runs a command as if the shell had started it: the terminal, signals and exit status are its own."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_ENDING = (*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


class Exited(NamedTuple):
    status: int  # the exit code, or minus the signal that ended it
    was_interrupted: bool  # it was asked to end. Some agents then exit with 0, though their work is not done.


def run_in_foreground(
    words: Sequence[str], environment: Mapping[str, str], stdout: int | None = None
) -> Exited:
    """Run the command `words` with `environment`.

    `stdout` is a file descriptor to give it in place of this process's.
    """
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    received: set[int] = set()

    def forward(number: int, _: object = None) -> None:
        received.add(number)
        if child is None:
            early.append(number)
        elif not (number in _FROM_KEYS and _has_terminal()):  # the terminal has signalled the child too
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    # A signal that is ignored, as under `nohup`, stays ignored for the child.
    handled = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, forward) for number in handled}
    try:
        child = subprocess.Popen(words, env=environment, stdout=stdout, close_fds=False)
        for number in early:
            child.send_signal(number)
        while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED)[1]):
            if _has_terminal():  # the agent suspended itself on Ctrl-Z, and the shell waits for this process
                signal.raise_signal(signal.SIGTSTP)
                os.kill(child.pid, signal.SIGCONT)
        child.returncode = os.waitstatus_to_exitcode(status)
        return Exited(child.returncode, not received.isdisjoint(_ENDING))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_as(status: int) -> NoReturn:
    """End this process with `status`, as in `Exited`."""
    sys.stdout.flush()
    if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    if status < 0:
        status = 128 - status  # as a shell reports a signal, and with no core dump
    sys.exit(status)


def _has_terminal() -> bool:
    """Whether this process is in a terminal's foreground."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
