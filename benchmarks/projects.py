"""Verdicts on published projects, with no configuration: one harmless edit and several breaks in each.

Each FOLDER holds Git checkouts that are set up as their developers do, and is reported apart. Beside the
project NAME, NAME.sh has the command that runs all its tests (in Go, with `-count=1`), with no linter or
coverage floor. That command alone, with no guard, decides what is a break: a seeded change to one line of
source on which it fails. The breaks are kept in NAME.breaks.json.

The wait is the time that the final answer is held after the harmless edit, once the start has been tested.
It is compared with a run of NAME.sh after an edit of the same kind, with the caches that earlier runs left.
The two take turns, and their medians count. They are timed only with `--jobs 1`.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import structlog

from guardrail import Guard
from guardrail.attempts import Cache
from guardrail.testing import ScriptedModel, call
from guardrail.workspace import run_command

COMMENTS = {".py": "#", ".js": "//", ".mjs": "//", ".ts": "//", ".go": "//", ".rs": "//"}
NOT_SOURCE = re.compile(
    r"(?i)(?<![a-z])test|spec|bench|example|docs?/|script|config|setup\.py|build|\.d\.ts|(^|/)\."
)
CHANGES = [
    (" === ", " !== "),
    (" !== ", " === "),
    (" == ", " != "),
    (" != ", " == "),
    (" is None", " is not None"),
    ("if not ", "if "),
    ("if (!", "if ("),
    (" + 1", " + 2"),
    (" * ", " + "),
    (" > ", " <= "),
    (" && ", " || "),
    ("return True", "return False"),
    ("return true", "return false"),
    ('return "', 'return "x'),
    ('return f"', 'return f"x'),
    ("++", "--"),
]


def sources(project):
    listed = subprocess.run(["git", "ls-files"], cwd=project, capture_output=True, text=True, check=True)
    paths = listed.stdout.splitlines()
    return [path for path in paths if Path(path).suffix in COMMENTS and not NOT_SOURCE.search(path)]


@contextmanager
def restored(file):
    original = file.read_bytes()
    try:
        yield original.decode()
    finally:
        file.write_bytes(original)


def edited(text, edit):
    lines = text.split("\n")
    lines[edit["line"]] = edit["text"]
    return "\n".join(lines)


def harmless(path, text):
    """An edit that no cache has seen."""
    number = random.randrange(10**9)
    gap = "\n\n" if path.endswith(".py") else ""
    return f"{text}{gap}{COMMENTS[Path(path).suffix]} Comment {number} changes nothing.\n"


def own_suite(project, limit):
    """With no bytecode, which Python takes as current after a break of the same size in the same second."""
    command = project.with_name(f"{project.name}.sh").read_text()
    began = time.perf_counter()
    ran = run_command(project, f"export PYTHONDONTWRITEBYTECODE=1\n{command}", limit)
    return ran, time.perf_counter() - began


def own_seconds(project, path):
    """What a developer waits after a harmless edit, with nothing of the guard's around the command."""
    with restored(project / path) as text:
        (project / path).write_bytes(harmless(path, text).encode())
        began = time.perf_counter()
        command = ["bash", f"{project}.sh"]
        subprocess.run(command, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return time.perf_counter() - began


def candidates(project, changes):
    edits = [
        {"path": path, "line": number, "text": line.replace(old, new, 1)}
        for path in sources(project)
        for number, line in enumerate((project / path).read_bytes().decode().split("\n"))
        for old, new in changes
        if old in line and not re.match(r"\s*(#|/[/*]|\*|>>>|for |while )", line)
    ]
    random.Random(0).shuffle(edits)
    return edits


def find_breaks(project, wanted):
    kept = project.with_name(f"{project.name}.breaks.json")
    if kept.exists():
        return json.loads(kept.read_text())[:wanted]
    ran, seconds = own_suite(project, 600)
    if ran.code != 0:
        raise SystemExit(f"{project.name}: its own suite fails:\n{ran.output[-1500:]}")

    edits = candidates(project, CHANGES)[: 4 * wanted]
    edits += candidates(project, [("return ", "return undefined_name + ")])[: 2 * wanted]
    breaks = []
    for edit in edits:
        file = project / edit["path"]
        with restored(file) as text:
            file.write_bytes(edited(text, edit).encode())
            if own_suite(project, 20 + 3 * seconds)[0].code:
                breaks.append(edit)
        if len(breaks) == wanted:
            break
    own_suite(project, 600)  # so that no built file is left from a break
    kept.write_text(json.dumps(breaks))
    return breaks


def wait_for_the_start():
    """As with a real agent, the start's tests and linters are over before the answer comes."""
    for thread in threading.enumerate():
        if thread.name == "guardrail-background":
            thread.join(900)


def verdict(guard, project, cache, path, change):
    """One guarded request. Those that share a `cache` test their start only once."""
    file = project / path
    model = ScriptedModel([call("bash", command=f"edit {path}"), "Done."])
    messages = [{"role": "user", "content": "Make the change."}]
    with restored(file) as text, guard.watch(project, cache=cache) as run:
        wait_for_the_start()
        changed = change(text).encode()
        messages = run.step(messages + model.step(messages, lambda *_: str(file.write_bytes(changed))))
        began = time.perf_counter()
        run.step(messages + model.step(messages, str))
        seconds = time.perf_counter() - began
        tests, *linters = run.evidence.checks
        return {
            "status": run.evidence.status,
            "named": any(name != "the check" and not name.startswith("`") for name in tests.new_failures),
            "seconds": seconds,
            "parts": ", ".join(f"{check.name} {check.seconds:.2f}" for check in run.evidence.checks),
            "has_linter": any(not linter.skipped for linter in linters),
            "command": tests.command,
            "summary": run.evidence.summary,
        }


def measure(options, project):
    breaks = find_breaks(project, max(options.breaks, 1))
    path = breaks[0]["path"] if breaks else sources(project)[0]
    cache = Cache()
    guard = Guard("no-regressions")
    if options.tests_only:
        command = project.with_name(f"{project.name}.sh").read_text().strip()
        guard = Guard({"extends": "no-regressions", "check": command})
    row = {"project": project}
    change = partial(harmless, path)
    if options.jobs == 1:
        own_seconds(project, path)  # fills the caches
        own = []
        verdicts = []
        for _ in range(options.repeats):
            own.append(own_seconds(project, path))
            Cache.recent.clear()  # so that each is a first request, which tests its own start
            cache = Cache()
            verdicts.append(verdict(guard, project, cache, path, change))
        verdicts.sort(key=lambda each: each["seconds"])
        not_accepted = [each for each in verdicts if each["status"] != "accepted"]
        row["harmless"] = (not_accepted or [verdicts[len(verdicts) // 2]])[0]
        row["own_seconds"] = statistics.median_high(own)
    else:
        row["harmless"] = verdict(guard, project, cache, path, change)
    row["breaks"] = [
        verdict(guard, project, cache, edit["path"], partial(edited, edit=edit))
        for edit in breaks[: options.breaks]
    ]
    return row


def show(row):
    first = row["harmless"]
    heading = f"{row['project'].name}: `{first['command']}`"
    if "own_seconds" in row:
        heading += f", waits {first['seconds']:.2f} s / {row['own_seconds']:.2f} s ({first['parts']})"
    print(heading)
    for label, each in [("harmless", first), *(("break", each) for each in row["breaks"])]:
        print(f"  {label}: {each['status']}. {each['summary'][:400]}", flush=True)


def report(title, rows):
    breaks = [each for row in rows for each in row["breaks"]]
    print(f"\n{title}: {len(rows)} projects, {len(breaks)} breaks")
    for name, verdicts in (("breaks", breaks), ("harmless edits", [row["harmless"] for row in rows])):
        statuses = [each["status"] for each in verdicts]
        counts = (f"{statuses.count(status)} {status}" for status in ("accepted", "rejected", "unchecked"))
        print(f"{name}: {', '.join(counts)}")
    named = sum(bool(row["breaks"]) and all(each["named"] for each in row["breaks"]) for row in rows)
    print(f"every break's test is named in {named} of {len(rows)} projects")
    for label, has_linter in (("tests alone", False), ("with a linter beside them", True)):
        timed = [row for row in rows if "own_seconds" in row and row["harmless"]["has_linter"] == has_linter]
        if timed:
            ratio = statistics.median(row["harmless"]["seconds"] / row["own_seconds"] for row in timed)
            extra = statistics.median(row["harmless"]["seconds"] - row["own_seconds"] for row in timed)
            print(
                f"wait / own command, {label}: median {ratio:.2f} ({extra:+.2f} s) in {len(timed)} projects"
            )


def silence_log():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the projects to run; by default, all")
    parser.add_argument("--breaks", type=int, default=3, help="for each project")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing")
    parser.add_argument("--tests-only", action="store_true", help="check with NAME.sh, not `auto`")
    parser.add_argument("--jobs", type=int, default=1, help="how many projects run at once")
    options = parser.parse_args()
    folders = [folder.absolute() for folder in options.folders]
    projects = [script.with_suffix("") for folder in folders for script in sorted(folder.glob("*.sh"))]
    projects = [project for project in projects if not options.only or project.name in options.only]
    rows = []
    with tempfile.TemporaryDirectory() as state:
        os.environ["GUARDRAIL_HOME"] = state
        with ProcessPoolExecutor(options.jobs, initializer=silence_log) as pool:
            for row in pool.map(partial(measure, options), projects):
                rows.append(row)
                show(row)
    for folder in folders:
        report(folder.name, [row for row in rows if row["project"].parent == folder])
    if len(folders) > 1:
        report("all", rows)


if __name__ == "__main__":
    main()
