"""Verdicts on published projects, with no configuration: one harmless edit and several breaks in each.

FOLDER holds projects that are set up as their developers do, each a Git checkout. Beside the project NAME,
NAME.sh has the command that runs its own suite. That command alone, with no guard, decides what is a
break: a seeded change to one line of source on which it fails. The breaks are kept in NAME.breaks.json.
"""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import structlog

from guardrail import Guard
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
ready = threading.Event()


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


def own_suite(project, limit):
    command = project.with_name(f"{project.name}.sh").read_text()
    began = time.perf_counter()
    ran = run_command(project, f"export PYTHONDONTWRITEBYTECODE=1\n{command}", limit)
    return ran, time.perf_counter() - began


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


def verdict(project, path, change):
    """One guarded request. As with a real agent, the start's run is over before the answer comes."""
    file = project / path
    model = ScriptedModel([call("bash", command=f"edit {path}"), "Done."])
    messages = [{"role": "user", "content": "Make the change."}]
    ready.clear()
    with restored(file) as text, Guard("no-regressions").watch(project) as run:
        ready.wait(900)
        changed = change(text).encode()
        messages = run.step(messages + model.step(messages, lambda *_: str(file.write_bytes(changed))))
        began = time.perf_counter()
        run.step(messages + model.step(messages, str))
        tests = run.evidence.checks[0]
        return {
            "status": run.evidence.status,
            "named": any(name != "the check" and not name.startswith("`") for name in tests.new_failures),
            "seconds": time.perf_counter() - began,
            "command": tests.command,
            "summary": run.evidence.summary,
        }


def measure(project, wanted):
    breaks = find_breaks(project, wanted)
    path = breaks[0]["path"] if breaks else sources(project)[0]
    comment = f"{COMMENTS[Path(path).suffix]} This comment changes nothing.\n"
    gap = "\n\n" if path.endswith(".py") else ""
    return {
        "name": project.name,
        "harmless": verdict(project, path, lambda text: text + gap + comment),
        "own_seconds": own_suite(project, 600)[1],
        "breaks": [
            verdict(project, edit["path"], lambda text, edit=edit: edited(text, edit)) for edit in breaks
        ],
    }


def report(rows):
    breaks = [each for row in rows for each in row["breaks"]]
    print(f"\n{len(rows)} projects, {len(breaks)} breaks")
    for name, verdicts in (("breaks", breaks), ("harmless edits", [row["harmless"] for row in rows])):
        statuses = [each["status"] for each in verdicts]
        print(
            f"{name}: " + ", ".join(f"{statuses.count(s)} {s}" for s in ("accepted", "rejected", "unchecked"))
        )
    named = sum(bool(row["breaks"]) and all(each["named"] for each in row["breaks"]) for row in rows)
    print(f"every break's test is named in {named} of {len(rows)} projects")
    ratios = sorted(row["harmless"]["seconds"] / row["own_seconds"] for row in rows)
    print(f"wait after a harmless edit / the project's own command: median {ratios[len(ratios) // 2]:.2f}")


def notice_ready(logger, level, event):
    if event["event"] in ("guardrail.check_ready", "guardrail.no_check", "guardrail.fault"):
        ready.set()
    raise structlog.DropEvent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the projects to run; by default, all")
    parser.add_argument("--breaks", type=int, default=3, help="for each project")
    options = parser.parse_args()
    structlog.configure(processors=[notice_ready])
    rows = []
    with tempfile.TemporaryDirectory() as state:
        os.environ["GUARDRAIL_HOME"] = state
        for name in options.names or sorted(file.stem for file in options.folder.glob("*.sh")):
            rows.append(row := measure(options.folder.absolute() / name, options.breaks))
            harmless = row["harmless"]
            print(
                f"{name}: `{harmless['command']}`, {harmless['seconds']:.1f} s / {row['own_seconds']:.1f} s"
            )
            for label, each in [("harmless", harmless), *(("break", each) for each in row["breaks"])]:
                print(f"  {label}: {each['status']}. {each['summary'][:400]}", flush=True)
    report(rows)


if __name__ == "__main__":
    main()
