"""Starts the command of a plan, and kills all that it started when it ends or the guard is gone.

The guard holds the other end of a socket, the lifeline. It sends the plan on it, and reads from it why a
command could not be confined, and then a NUL and a line with its exit code. When the lifeline closes, even
because the guard was killed, the command dies.
"""

import marshal
import os
import select
import signal
import sys

from . import Plan, call, namespaces

_LINUX = sys.platform == "linux"
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MARK = "GUARDRAIL_SUPERVISOR"  # where orphans cannot be adopted, they are found by this variable


def serve(channel: int) -> None:
    """Fork a supervisor for each request, until the guard is gone. No plan passes through this process."""
    import socket

    requests = socket.socket(fileno=channel)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none has to be waited for
    while files := socket.recv_fds(requests, 1, 4)[1]:
        requests.send(b".")  # macOS may drop files whose sender closes them before they arrive
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            lifeline, output, *inherited = files
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            supervise(lifeline, inherited)
        for file in files:
            os.close(file)


def supervise(lifeline: int, inherited: list[int] | None = None) -> None:
    """`inherited` are the plan's namespaces, if they have other numbers here than in the guard."""
    os.set_inheritable(lifeline, False)
    plan = Plan([], {}, "")
    try:
        with open(lifeline, "rb", closefd=False) as stream:
            vars(plan).update(marshal.load(stream))
        sys.path += plan.libraries
        plan.namespaces = inherited or plan.namespaces
        if plan.method == "namespaces":
            namespaces.enter(plan)
        if not plan.words:
            namespaces.mount_overlays(plan, lifeline)
            os._exit(0)
        code = _run(plan, lifeline)
        os.write(lifeline, b"\0%d\n" % code)
        os._exit(code)
    except Exception as error:  # in this process, or in its child before the command began
        os.write(lifeline, (str(error) or repr(error)).encode(errors="replace"))
    finally:
        os._exit(126)


def _run(plan: Plan, lifeline: int) -> int:
    if _LINUX:
        call("prctl", 36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: daemons become our children
    else:
        plan.env[_MARK] = os.urandom(8).hex()
    if plan.method == "landlock":
        from .landlock import Landlock

        landlock = Landlock(plan)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, *_FORWARDED):
        signal.signal(number, lambda *_: None)

    child = os.fork()
    if not child:
        signal.set_wakeup_fd(-1)
        os.setsid()
        if _LINUX:
            call("prctl", 1, signal.SIGKILL, 0, 0, 0)  # PR_SET_PDEATHSIG
        if plan.method == "namespaces":
            namespaces.confine(plan, lifeline)
        elif plan.method == "landlock":
            landlock.confine()
        elif plan.method == "seatbelt":
            from . import seatbelt

            seatbelt.confine(plan)
        if plan.method != "namespaces":
            _make_links(plan.links)
        _execute(plan)

    try:
        if plan.method == "landlock":
            landlock.watch()
        while lifeline not in select.select([lifeline, woken], [], [])[0]:
            for received in set(os.read(woken, 4096)).intersection(_FORWARDED):
                _signal(child, received)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    return namespaces.exit_code(ended[1])
        return 128 + signal.SIGKILL
    finally:
        _signal(-child, signal.SIGKILL)
        if _LINUX:
            _kill_children()
        else:
            _kill_marked(f"{_MARK}={plan.env[_MARK]}")


def _make_links(links: dict[str, str]) -> None:
    for path, target in sorted(links.items()):
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
        except OSError:  # an earlier command made it, or it is inside another
            continue


def _execute(plan: Plan) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and programs would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.chdir(plan.folder)
    try:
        os.execvpe(plan.words[0], plan.words, plan.env)
    except OSError as error:
        os.write(2, os.fsencode(f"{plan.words[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _signal(process: int, number: int) -> bool:
    try:
        os.kill(process, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _kill_children() -> None:
    """Each child that dies leaves its own children to us, so this goes on until there are none."""
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            children = [pid for pid, parent in namespaces.parents().items() if parent == os.getpid()]
            killed = [pid for pid in children if _signal(pid, signal.SIGKILL)]
            if not killed:
                return
            for pid in killed:
                os.waitpid(pid, 0)
    except ChildProcessError:
        pass


def _kill_marked(mark: str) -> None:
    import subprocess

    for line in subprocess.check_output(["/bin/ps", "axeww", "-o", "pid=", "-o", "command="]).splitlines():
        if mark.encode() in line:
            _signal(int(line.split()[0]), signal.SIGKILL)
