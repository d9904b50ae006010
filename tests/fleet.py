"""Scripted guarded runs that write journals, for the tests of `runs`, `steer` and `view`."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from scripts import TASK, bash, guard_with, play, rule, shell

from guardrail.state.steering import Steering
from guardrail.testing import Reply, ScriptedModel, call

PRICES = {"mine": {"input": 1, "output": 10}}
USAGE = {"input_tokens": 1000, "output_tokens": 100}  # $0.002 a step
STUCK = rule({"loop": True}, "nudge", name="stuck")
LOOP = [*[bash("cat a.txt")] * 3, "Done."]


class OpenRun:
    """A run that takes a step when the test says so."""

    def __init__(self, journal, run_id, *rules, script=None, model="mine", tags=None, usage=USAGE, **policy):
        self.model = ScriptedModel(script or (lambda messages: bash(f"cat {len(messages)}.txt")))
        guard = guard_with(*rules, prices=PRICES, **policy)
        self.run = guard.watch(journal=journal, run_id=run_id, model=model, tags=tags)
        self.messages, self.usage = [TASK], usage

    def step(self, times=1):
        for _ in range(times):
            new = self.model.step(self.messages, shell(None))
            self.messages = self.run.step(self.messages + new, usage=self.usage)
        return self


def finished(journal, run_id, *rules, script=LOOP, success=None, **options):
    run = OpenRun(journal, run_id, *rules, script=script, **options).step(len(script)).run
    if success is not None:
        run.label(success=success)
    return run


def forked(journal, work):
    """Step 2 is wrong, and so is the first branch. The second passes the check."""
    work.mkdir()
    (work / "a.txt").write_text("start\n")
    script = [
        bash("cat a.txt"),
        *(bash(f"echo {word} > a.txt") for word in ("first", "wrong", "right")),
        "Done.",
    ]
    fork = rule({"step": 2}, {"fork": {"from": 1, "steps": 1, "branches": 2}}, name="try-again")
    checked = rule({"final": True, "check_passes": False}, "nudge", name="not-done")
    guard = guard_with(fork, checked, check="grep -q right a.txt")
    return play(guard, script, work, journal=journal, run_id="forked", task_id="words")[0]


class Asking(threading.Thread):
    """A run that waits for approval of a refund. `denied` is what `review` then returns."""

    def __init__(self, journal, order=7, workspace=None):
        super().__init__(daemon=True)
        guard = guard_with({"name": "money", "before": {"tool": "refund"}, "do": {"ask": {"timeout": 120}}})
        self.guarded, self.order = guard.watch(workspace, journal=journal, run_id="asking"), order
        self.start()
        while not any(Steering(journal).questions(file) for file in journal.glob("asking.*")):
            assert self.is_alive()
            time.sleep(0.02)

    def run(self):
        reply = ScriptedModel([Reply(calls=[call("refund", order=self.order)])]).reply([TASK])
        self.denied = self.guarded.review([TASK, *reply])


def listed(cli, *arguments):
    ran = cli("runs", *arguments, "--json")
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def retried(journal, work):
    """The small model weakens a test and fails the check. The large one then passes it."""
    (work / "tests").mkdir(parents=True)
    (work / "a.txt").write_text("start\n")
    (work / "tests/test_a.py").write_text("assert 1 + 1 == 2\n")
    script = [
        bash("echo wrong > a.txt; echo pass > tests/test_a.py"),
        "Done.",
        bash("echo right > a.txt"),
        "Done.",
    ]
    again = rule({"final": True, "check_passes": False}, {"retry": {"model": "large"}})
    prices = {**PRICES, "large": {"input": 10, "output": 100}}
    guard = guard_with(again, check="grep -q right a.txt", prices=prices)
    model = ScriptedModel(script)
    messages = [TASK]
    with guard.watch(work, journal=journal, run_id="retried", model="mine") as run:
        while not run.done:
            messages = run.step(messages + model.step(messages, shell(work)), usage=USAGE)
            yield run


@contextmanager
def in_own_process(journal, statement):
    """A process that runs `statement` with the names of this module, and then waits to be killed."""
    code = f"from fleet import *; journal = Path({str(journal)!r}); {statement}; print(flush=True); input()"
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent, **streams) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()
