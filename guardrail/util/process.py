"""Tell whether a run's process is still there, and whether a guarded agent started this one."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

AGENT_VARIABLE = "GUARDRAIL_AGENT"  # `launch` sets it for the agent


def this_process() -> str:
    return f"{os.getpid()}@{_machine()}"


@lru_cache(maxsize=1024)  # a client keeps its connection for many requests
def process_with_socket(inode: int) -> str | None:
    """The other process that has the socket `inode` open, named as by `this_process`, if /proc tells."""
    wanted = f"socket:[{inode}]"
    with suppress(OSError):
        others = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - {os.getpid()}
        for pid in sorted(others, reverse=True):  # it is usually among the newest
            if wanted in _open_files(pid):
                return f"{pid}@{_machine()}"
    return None


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):  # it has just been closed
                yield os.readlink(entry.path)


def is_gone(process: str | None) -> bool:
    """Whether a process that `this_process` named has ended. Of another machine's, nothing is known."""
    number, _, machine = (process or "").partition("@")
    if machine != _machine() or not number.isdecimal():
        return False
    try:
        os.kill(int(number), 0)  # sends nothing
    except (ProcessLookupError, OverflowError):
        return True
    except PermissionError:  # it is another user's
        return False
    return _status(int(number))[:1] == ["Z"]  # it has ended, and its parent has not noticed


def started_by_agent() -> bool:
    """On Linux the parent processes are looked at too, so unsetting the variable hides nothing."""
    pid = os.getpid()
    while status := _status(pid):
        with suppress(OSError):
            if f"\0{AGENT_VARIABLE}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                return True
        pid = int(status[1])
    return AGENT_VARIABLE in os.environ


def _status(pid: int) -> list[str]:
    """The process's state, its parent's id, and more. Empty where there is no /proc."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


@cache
def _machine() -> str:
    """Containers may share a host name, but each numbers its own processes."""
    with suppress(OSError):
        return f"{os.uname().nodename}/{os.stat('/proc/self/ns/pid').st_ino}"
    return os.uname().nodename
