"""How often `regression` agrees with recorded test runs of real agents' patches to Django, and its wait.

Each patch is one guarded run: a step applies it, and a final answer asks for the verdict. The patched code
runs only in the sandbox. Cases come in a seeded random order and results are appended to OUT, so a stopped
run has measured a random sample, and the same command goes on from there. The wait is the time that
the answer is held once the start has been tested, as a multiple of the time that the start's tests took.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import structlog
from projects import wait_for_the_start

from guardrail import Guard
from guardrail.attempts import Cache
from guardrail.testing import ScriptedModel, call
from guardrail.trajectory.readers import read_runs
from guardrail.verdicts.running import run_steps

CHECK = "cd tests && PYTHONPATH=.. {python}/bin/python runtests.py --parallel 1 --noinput {apps}"


def unpack(release, options, scratch):
    """A release's source, compiled as in a project that has been worked on."""
    tree = scratch / f"Django-{release}"
    if not tree.exists():
        with tarfile.open(options.releases / f"{tree.name}.tar.gz") as archive:
            archive.extractall(scratch, filter="data")
        compile_all = [options.python / "bin/python", "-m", "compileall", "-qq", "django", "tests"]
        subprocess.run(compile_all, cwd=tree, capture_output=True, check=False)
    return tree


def apply(patch, tree, *flags):
    command = ["git", "apply", "--include=django/*", *flags]
    subprocess.run(command, input=patch.encode(), cwd=tree, capture_output=True, check=True)


def measure(case, patch, tree, python):
    policy = {
        "check": CHECK.format(python=python, apps=" ".join(case["tests"])),
        "check_timeout": 1800,
        "check_sandbox": True,
        "check_mounts": [str(python)],
        "on_error": "raise",
        "rules": [{"when": {"final": True, "regression": True}, "do": "nudge"}],
    }
    Cache.recent.clear()  # or the start of an earlier case would stand for this one
    runs = []  # the seconds of each

    def timed(*arguments):
        results = run_steps(*arguments)
        runs.append(results.seconds)
        return results

    model = ScriptedModel([call("bash", command="git apply fix.patch"), "Done."])
    messages = [{"role": "user", "content": "Fix the bug."}]
    with mock.patch("guardrail.verdicts.running.run_steps", timed), Guard(policy).watch(tree) as run:
        wait_for_the_start()
        messages = run.step(messages + model.step(messages, lambda *_: apply(patch, tree) or "Applied."))
        began = time.perf_counter()
        run.step(messages + model.step(messages, str))
        wait = time.perf_counter() - began
    apply(patch, tree, "--reverse")
    return {
        **case,
        "regression": bool(run.interventions),
        "status": run.evidence.status,
        "note": run.evidence.summary,
        "suite_seconds": runs[0],
        "wait_seconds": wait,
    }


def report(rows, total):
    agreed = sum(row["regression"] == bool(row["broke"]) for row in rows)
    print(f"{len(rows)} of {total} patches; {agreed} agree with the record ({agreed / len(rows):.1%})")
    for name, success in (("wrong", False), ("right", True)):
        verdicts = [row["regression"] for row in rows if row["success"] == success]
        print(f"{name} patches turned down: {sum(verdicts)} of {len(verdicts)}")
    print(f"unchecked: {sum(row['status'] == 'unchecked' for row in rows)}")
    if accepted := [row for row in rows if row["status"] == "accepted"]:  # others have a failure to confirm
        ratio = statistics.median(row["wait_seconds"] / row["suite_seconds"] for row in accepted)
        suite = statistics.median(row["suite_seconds"] for row in accepted)
        print(f"wait / one run, for accepted patches: median {ratio:.2f}, with a median run of {suite:.1f} s")
    for row in rows:
        if row["regression"] != bool(row["broke"]):
            print(f"\n{row['run_id']}\nrecorded: {row['broke']}\nhere: {row['note']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="JSON Lines: run_id, success, release, tests, broke")
    parser.add_argument("runs", nargs="+", help="the recorded runs that hold the patches")
    parser.add_argument("--releases", type=Path, required=True, help="a folder of Django-X.Y.tar.gz")
    parser.add_argument("--python", type=Path, required=True, help="a 3.9 prefix with Django's dependencies")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sample", type=int, help="how many patches; by default, all")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    cases = [json.loads(line) for line in options.cases.read_text().splitlines()]
    random.Random(0).shuffle(cases)
    options.out.touch()
    rows = [json.loads(line) for line in options.out.read_text().splitlines()]
    waiting = {case["run_id"]: case for case in cases[len(rows) : options.sample]}
    patches = {run.run_id: run.patch for run in read_runs(options.runs) if run.run_id in waiting}
    with tempfile.TemporaryDirectory() as scratch, options.out.open("a") as out:
        os.environ["GUARDRAIL_HOME"] = f"{scratch}/state"
        try:
            for run_id, case in waiting.items():
                tree = unpack(case["release"], options, Path(scratch))
                rows.append(measure(case, patches[run_id], tree, options.python))
                print(json.dumps(rows[-1]), file=out, flush=True)
        finally:
            if rows:
                report(rows, len(cases))


if __name__ == "__main__":
    main()
