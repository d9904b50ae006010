"""Injects one real fault at a time, and reports whether `guardrail undo` then recovers the files.

    python faults.py DISK kill|full SCENARIO=COUNT...

DISK is a small, otherwise unused file system, which holds both the workspace and the state folder. The fault
strikes just before one of the scenario's calls to the system or to SQLite: COUNT of them, evenly spread.
"""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import structlog
from scripts import commands
from workspace.folders import in_child, kept, put, whole

from guardrail import Guard, WorkspaceError
from guardrail.cli import undo
from guardrail.testing import Reply, ScriptedModel, call
from guardrail.workspace import open_workspace

DISK, FAULT = Path(sys.argv[1]), sys.argv[2]
ROOT, BALLAST = DISK / "project", DISK / "ballast"
CALLS = {"open", "write", "flush", "close", "fsync", "rename", "unlink", "mkdir", "rmdir", "symlink", "chmod"}
CALLS |= {"fchmod", "execute", "__exit__"}
noise = random.Random(0).randbytes
START = {
    "run.sh": "old",
    "src/a.py": noise(20_000),
    "src/b.py": "old",
    "vendor/lib/c": "old",
    "swap/d": "old",
}
WORK = {"run.sh": "new", "src/a.py": noise(30_000), "results/out.csv": noise(9000), "vendor/lib/c": "new"}


def lay_out():
    for folder in (ROOT, DISK / "state"):
        shutil.rmtree(folder, ignore_errors=True)
    put(ROOT, START | {"vendor/lib/.git/HEAD": "ref: refs/heads/main"})
    (ROOT / "empty").mkdir()


def work():
    """What must never be lost."""
    put(ROOT, WORK)
    (ROOT / "run.sh").chmod(0o755)
    (ROOT / "src/b.py").unlink()
    (ROOT / "empty").rmdir()
    shutil.rmtree(ROOT / "swap")
    (ROOT / "swap").symlink_to("src")


def snapshot(arm):
    workspace = open_workspace(ROOT, "run")
    work()
    arm()
    workspace.snapshot()
    workspace.close()


def restore(arm):
    workspace = open_workspace(ROOT, "run")
    start, before = workspace.snapshot(), whole(ROOT)
    work()
    worked = whole(ROOT)
    arm()
    try:
        workspace.restore(start, "rollback")
    except WorkspaceError:
        assert whole(ROOT) == worked
        raise
    workspace.close()
    sys.setprofile(None)
    assert whole(ROOT) == before


def check(arm):
    workspace = open_workspace(ROOT, "run")
    start = workspace.snapshot()
    work()
    arm()
    with contextlib.closing(workspace), workspace.private_copy(start) as copy:
        copy.run("rm -r src; echo > coverage.xml", 20)


def fork(arm, parallel=False):
    def step(messages, folder):
        def execute(name, arguments):
            if next(steps) == 0:
                work()
                arm()
            elif not commands(messages):  # a branch, and not the run going on after all of them raised
                put(folder, {"src/b.py": noise(5000), f"branch/{len(messages)}-{noise(2).hex()}": "branch"})
            return "done"

        return model.step(messages, execute)

    steps = iter(range(99))
    model = ScriptedModel([Reply("", [call("bash", command=f"touch {n}")]) for n in range(9)])
    options = {"branches": 2, "from": "start", "steps": 1, "select": ["risk"], "parallel": parallel}
    guard = Guard({"on_error": "raise", "rules": [{"when": {"step": 1}, "do": {"fork": options}}]})
    run = guard.run(step, [{"role": "user", "content": "Go."}], workspace=ROOT, max_steps=3)
    assert [each.action for each in run.interventions] == ["fork"]


def race(arm):
    fork(arm, parallel=True)


def strike(at):
    """Must not raise: that would skip the call that it precedes, which may be the release of a lock."""
    if FAULT == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    disk = os.statvfs(DISK)
    with open(BALLAST, "wb", buffering=0) as ballast, contextlib.suppress(OSError):
        taken = ballast.write(bytes(disk.f_blocks * disk.f_bsize))  # as much as fits, whoever else writes
        ballast.truncate(max(taken - at % 4 * disk.f_bsize, 0))  # so that some writes stop midway


def trial(scenario, at):
    """Exit with 0 if all ended well, and with 3 if the fault made it raise. At -1, count the calls."""
    calls = itertools.count()

    def profile(frame, event, function):
        ours = event == "c_call" and "/guardrail/workspace/" in frame.f_code.co_filename
        if ours and function.__name__ in CALLS and next(calls) == at:
            strike(at)

    try:
        scenario(lambda: (sys.setprofile(profile), threading.setprofile(profile)))
    except (WorkspaceError, OSError):
        if not BALLAST.exists():
            raise
        os._exit(3)
    sys.setprofile(None)
    if at < 0:
        (DISK / "calls").write_text(str(next(calls)))


def outcome(scenario, at, precious):
    lay_out()
    code = in_child(lambda: trial(scenario, at))
    if code == 0 and not BALLAST.exists():  # fresh files are read twice, so the number of calls varies
        return outcome(scenario, at - 1, precious)
    disturbed = whole(ROOT) != precious
    BALLAST.unlink(missing_ok=True)
    with contextlib.chdir(ROOT), contextlib.redirect_stdout(io.StringIO()):
        undo.command()
        recovered = whole(ROOT) == precious
        if kept()["runs"]:  # a child that was just being started holds the run's lock for a moment
            time.sleep(2)
            undo.command()
    return {
        "at": at,
        "code": code,
        "disturbed": disturbed,
        "ok": recovered and whole(ROOT) == precious and not kept()["runs"],
    }


def main():
    os.environ["GUARDRAIL_HOME"] = str(DISK / "state")
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    lay_out()
    race(lambda: None)  # so that what it imports and probes is not paid for in each child
    lay_out()
    work()
    precious, results = whole(ROOT), {}
    for name, count in (argument.split("=") for argument in sys.argv[3:]):
        lay_out()
        scenario = globals()[name]
        assert in_child(partial(trial, scenario, -1)) == 0
        calls = int((DISK / "calls").read_text())
        points = sorted({n * (calls - 1) // (int(count) - 1) for n in range(int(count))})
        results[name] = [outcome(scenario, at, precious) for at in points]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
