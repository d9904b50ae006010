"""Tell whether a run's process is still there, and whether a guarded agent started this one."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

AGENT_VARIABLE = "GUARDRAIL_AGENT"  # `launch` sets it for the agent


class Process(NamedTuple):
    """As /proc describes it."""

    pid: int
    state: str
    parent: int
    session: int
    terminal: int  # 0 if it has none
    started: float  # in seconds since the machine started


def this_process() -> str:
    return f"{os.getpid()}@{_machine()}"


@lru_cache(maxsize=1024)  # a client keeps its connection for many requests
def processes_behind(inode: int) -> tuple[str, ...]:
    """The other process that has the socket `inode` open, then its ancestors, named as by `this_process`."""
    wanted = f"socket:[{inode}]"
    with suppress(OSError):
        others = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - {os.getpid()}
        for pid in sorted(others, reverse=True):  # it is usually among the newest
            if wanted in _open_files(pid):
                return tuple(f"{each.pid}@{_machine()}" for each in _lineage(pid))
    return ()


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):  # it has just been closed
                yield os.readlink(entry.path)


def is_gone(process: str | None) -> bool:
    """Whether a process that `this_process` named has ended. Of another machine's, nothing is known."""
    pid = _local_pid(process)
    if not pid:
        return False
    try:
        os.kill(pid, 0)  # sends nothing
    except (ProcessLookupError, OverflowError):
        return True
    except PermissionError:  # it is another user's
        return False
    found = _described(pid)
    return found is not None and found.state == "Z"  # it has ended, and its parent has not noticed


def started_by_agent(guard: str | None = None, client: str | None = None, asked: float | None = None) -> bool:
    """Whether a guarded agent started this process. Only Linux tells of one that `launch` did not start.

    Args:
        guard: The process that guards a run.
        client: The agent's process, if `guard` is a proxy.
        asked: When the run asked a person about a call. The agent has been waiting since then.
    """
    own = _lineage(os.getpid())
    for each in own:  # so unsetting the variable hides nothing
        if f"\0{AGENT_VARIABLE}=".encode() in b"\0" + _read(each.pid, "environ"):
            return True
    if AGENT_VARIABLE in os.environ:
        return True
    agent = _described(_local_pid(client or guard))
    if agent is None or guard == this_process():
        return False
    younger = list(takewhile(lambda each: each.started >= agent.started and each.pid != agent.pid, own))
    if not younger:
        return False

    job = younger[-1]
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - job.started
    has_waited = asked is not None and age > time.time() - asked
    if job.parent == agent.pid:
        # A program that runs the guard itself is the operator's, and may well pass on a person's answer.
        is_operator = agent.pid in (each.pid for each in _lineage(_local_pid(guard)))
        return not is_operator or (has_waited and len(younger) > 1)

    # A background job outlives its shell. A person or a service has another terminal or control group.
    sessions = [job.pid]
    if parent := _described(job.parent):
        sessions.append(parent.session)
    is_orphan = job.session not in sessions or (job.parent == 1 and agent.parent != 1)
    same_group = _read(job.pid, "cgroup") == _read(agent.pid, "cgroup")
    return has_waited and is_orphan and same_group and own[0].terminal in (0, agent.terminal)


def _local_pid(process: str | None) -> int:
    """0 for a process of another machine."""
    number, _, machine = (process or "").partition("@")
    if machine == _machine() and number.isdecimal():
        return int(number)
    return 0


def _described(pid: int) -> Process | None:
    """None if there is no such process, or no /proc."""
    fields = _read(pid, "stat").rpartition(b")")[2].decode().split()
    if not fields:
        return None
    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return Process(pid, fields[0], int(fields[1]), int(fields[3]), int(fields[4]), started)


def _lineage(pid: int) -> list[Process]:
    """The process and its ancestors. Empty where there is no /proc."""
    found = []
    while process := _described(pid):
        found.append(process)
        pid = process.parent
    return found


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


@cache
def _machine() -> str:
    """Containers may share a host name, but each numbers its own processes."""
    with suppress(OSError):
        return f"{os.uname().nodename}/{os.stat('/proc/self/ns/pid').st_ino}"
    return os.uname().nodename
