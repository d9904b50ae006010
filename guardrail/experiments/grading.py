"""Grade trials: the automatic graders, which read a stored artifact, and grades from outside."""

import csv
import inspect
import io
import json
import re
import shlex
import stat
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile, zip_longest
from pathlib import Path
from typing import Any

from guardrail.agent.model import Model
from guardrail.errors import GuardrailError, InputError
from guardrail.experiments import packed
from guardrail.experiments.definition import CommandGrader, Graders, RubricGrader, digest
from guardrail.experiments.functions import Function, call_users, users_function
from guardrail.experiments.plan import ExperimentPlan
from guardrail.experiments.sandbox import Sandbox
from guardrail.experiments.store import NOT_STORED, Store, TrialResult, TrialRow
from guardrail.experiments.tasks import ExperimentTask
from guardrail.register import Branch
from guardrail.rules.policy import Judge
from guardrail.trajectory.acts import is_test_path
from guardrail.trajectory.messages import Json, parse_message
from guardrail.trajectory.readers.labels import Labeller
from guardrail.util.files import write_atomically
from guardrail.util.redaction import Redactor
from guardrail.util.text import cell, quote
from guardrail.verdicts.judge import judge
from guardrail.workspace import remove_tree

AUTOMATIC = ("command", "golden", "rubric", "function")
DETAIL = 300
# A file of such a name would stand in for the test runner, or change what it does.
_RUNNERS = {"unittest", "pytest", "_pytest", "conftest", "sitecustomize"}
CELL = 30_000  # a spreadsheet holds 32,767 characters in one


def fingerprint(graders: Graders, task: ExperimentTask) -> str:
    """A digest of everything that decides the grades of `task`."""
    ignored: dict[str, Any] = {"person": True, "function": True, "rubric": {"base_url"}}
    settings = graders.model_dump(exclude=ignored, exclude_defaults=True)
    if graders.function:
        with suppress(OSError, TypeError):  # a function may have no source to read
            settings["function"] = inspect.getsource(users_function(graders.function))
    return digest([settings, task.test and task.test.model_dump(), task.hidden, task.golden])[:12]


def grade(
    graders: Graders, task: ExperimentTask, result: TrialResult, sandbox: Sandbox, folder: Path
) -> TrialRow:
    """The row of `result`, with only the automatic graders' grades. `folder` is for temporary files."""
    assert result.artifact
    run = json.loads(result.artifact)
    changes = result.exact_files
    if changes is None:
        changes = _stored_files(task, result.artifact)
    if changes is None:
        raise InputError("its files held a key, which was not stored, so they cannot be graded again")
    failures = {}  # by grader: why it failed the work, or ""
    votes = []
    if graders.function:
        failures["function"] = _by_function(graders.function, task, result, run)
    if graders.command:
        failures["command"] = _by_command(graders.command, task, changes, sandbox, folder / "graded")
    if graders.golden is not None:
        failures["golden"] = _by_golden(graders.golden, task, changes)
    if graders.rubric:
        votes = _votes(graders.rubric, task.instruction, run)
        failures["rubric"] = "" if sum(votes) * 2 > len(votes) else "no majority for a pass"
    verdicts = {name: not failure for name, failure in failures.items()}
    detail = next((f"{name}: {failure}" for name, failure in failures.items() if failure), "")
    return replace(result.row, verdicts=verdicts, votes=tuple(votes), detail=detail)


def success(row: TrialRow, graders: Graders) -> bool | None:
    """Every grader must pass. A person's grade counts only where `graders` names the person."""
    counted = {name: verdict for name, verdict in row.verdicts.items() if name != "person" or graders.person}
    if not (row.graded and counted) or (graders.person and "person" not in counted):
        return None
    return all(counted.values())


def _stored_files(task: ExperimentTask, artifact: bytes) -> packed.PackedChanges | None:
    """The files as the agent left them. None if a key was redacted that is not in the task's own files."""
    run = json.loads(artifact)
    files = packed.from_json(run["files"])
    if "exact_files" not in run:
        return files
    for path, file in files.items():
        if file and path in task.files:
            lines = task.files[path].text.split("\n")
            original = dict(zip(Redactor().json(lines), lines, strict=True))
            files[path] = file._replace(
                text="\n".join(original.get(line, line) for line in file.text.split("\n"))
            )
    if digest(files) != run["exact_files"]:
        return None
    return files


def _by_function(function: Function, task: ExperimentTask, result: TrialResult, run: Json) -> str:
    """An agent that is run step by step gives its final answer as its result."""
    if run.get("returned") is False:
        return "the agent was ended before it returned"
    value = result.returned
    if value is NOT_STORED:
        value = run["result"] if "returned" in run else final_answer(run)
    passed = call_users(function, task.for_user(), value)
    if passed not in (True, False):
        raise InputError(f"the grader returned {passed!r:.60} for {task.id}, and not True or False")
    return "" if passed else "returned False"


def lacks_result(artifact: bytes) -> bool:
    """Whether a whole agent returned something that JSON cannot hold."""
    run = json.loads(artifact)
    return bool(run.get("returned")) and "result" not in run


def can_grade_again(task: ExperimentTask, artifact: bytes) -> bool:
    return not lacks_result(artifact) and _stored_files(task, artifact) is not None


def _by_command(
    given: CommandGrader, task: ExperimentTask, changes: packed.PackedChanges, sandbox: Sandbox, folder: Path
) -> str:
    """Run the test of `task` on its files with `changes`. Returns why it failed, or "" if it passed."""
    command = (task.test or given).model_copy(update=given.model_dump(exclude_unset=True))
    assert command.run
    if task.hidden:
        changes = {
            path: entry
            for path, entry in changes.items()
            if not is_test_path(path) and _RUNNERS.isdisjoint(part.split(".")[0] for part in path.split("/"))
        }
    folder.mkdir()
    try:
        for layer in (task.files, changes, task.hidden):
            packed.write(folder, layer)
        ran = sandbox.run(command.run, folder, command.timeout)
        program = command.run.split()[0]
        lacking = ran.code == 127 and program.replace("-", "").isidentifier()
        if lacking and sandbox.run(f"command -v {shlex.quote(program)}", folder, command.timeout).code:
            raise GuardrailError(f"the grader's {program} is not in the sandbox; add its folder to `mounts`")
    finally:
        remove_tree(folder)
    if ran.code is None:
        return f"timed out after {command.timeout:g} s"
    if ran.code:
        return f"exit {ran.code}: {Redactor().text(ran.output).strip()[-DETAIL:]}"
    if command.expect and command.expect not in ran.output:
        return f"the output lacks {command.expect!r}"
    return ""


def _golden_files(
    names: tuple[str, ...], task: ExperimentTask, changes: packed.PackedChanges
) -> dict[str, packed.PackedFile | None]:
    """What the agent left at each path that is compared; None where that is no regular file."""
    paths = names or [path for path, entry in task.golden.items() if stat.S_ISREG(entry.mode)]
    found = {path: changes.get(path, task.files.get(path)) for path in paths}
    return found | {path: None for path, entry in found.items() if entry and not stat.S_ISREG(entry.mode)}


def _by_golden(names: tuple[str, ...], task: ExperimentTask, changes: packed.PackedChanges) -> str:
    if not (found := _golden_files(names, task, changes)):
        return "the task has no golden file"
    for path, entry in found.items():
        if path not in task.golden:
            return f"the golden file {path} is missing; --update-goldens writes it"
        if entry is None:
            return f"the agent left no file {path}"
        if entry.text != task.golden[path].text:
            sides = (
                Redactor().text(file.text).splitlines(keepends=True) for file in (task.golden[path], entry)
            )
            pairs = dropwhile(lambda pair: pair[0] == pair[1], zip_longest(*sides, fillvalue=""))
            expected, actual = next(pairs, ("", ""))
            return f"{path} differs, first at:\n-{expected[:DETAIL].rstrip()}\n+{actual[:DETAIL].rstrip()}"
    return ""


def _votes(rubric: RubricGrader, instruction: str, run: Json) -> list[bool]:
    """The model sees neither the transcript nor the arm, so a guard's notes cannot sway it."""
    sampling = rubric.model_dump(include={"temperature"}, exclude_none=True)
    model = Model(rubric.model, rubric.base_url, sampling)

    def ask(prompt: str) -> str:
        return parse_message(model.ask([{"role": "user", "content": Redactor().text(prompt)}])).text

    config = Judge(model=rubric.model, rubric=rubric.text)
    work = Branch(0, patch=run["patch"], answer=final_answer(run))
    return [not judge(config, work, instruction, None, ask).rejected for _ in range(rubric.samples)]


def final_answer(run: Json) -> str:
    if run["messages"] and (last := parse_message(run["messages"][-1])).role == "assistant":
        return last.text
    return ""


def check_task(plan: ExperimentPlan, task: ExperimentTask, sandbox: Sandbox) -> str:
    """What is wrong with `task`, or "". It must fail as it starts, and pass with its solution."""
    if not (command := plan.experiment.graders.command):
        raise InputError("tasks are checked by the `command` grader, and this experiment has none", plan.file)
    with tempfile.TemporaryDirectory(prefix="guardrail-") as folder:
        if not _by_command(command, task, {}, sandbox, Path(folder, "start")):
            return "passes before any work is done"
        if not task.solution:
            return "has no solution"
        failure = _by_command(command, task, task.solution, sandbox, Path(folder, "solved"))
    return failure and f"fails with its solution: {failure}"


def update_goldens(plan: ExperimentPlan, store: Store) -> list[Path]:
    """Copy the golden files from the control's first trial. Returns the files that changed."""
    if (names := plan.experiment.graders.golden) is None:
        raise InputError("this experiment has no `golden` grader", plan.file)
    written = []
    for task in plan.tasks:
        row = store.rows.get((task.id, 1, plan.experiment.control))
        if task.folder and row and row.sha256:
            if (changes := _stored_files(task, store.artifact(row))) is None:
                raise InputError(
                    f"the files of task {task.id} held a key, so write its golden files yourself"
                )
            for path, entry in _golden_files(names, task, changes).items():
                if entry and (path not in task.golden or task.golden[path].text != entry.text):
                    written.append(task.folder / "golden" / path)
                    write_atomically(written[-1], entry.content)
    return written


def export_sheet(plan: ExperimentPlan, store: Store, path: Path) -> None:
    """Write a CSV to `path`, a row for each artifact. It hides the arms and grades from the reviewer."""
    if path.exists():
        raise InputError("exists already, and may hold grades; give a new name", path)
    instructions = {task.id: task.instruction for task in plan.tasks}
    text = io.StringIO()
    sheet = csv.writer(text)
    sheet.writerow(["run_id", "success", "task", "instruction", "final_answer", "changes"])
    for name, row in sorted({_name(row): row for row in store.rows.values() if row.sha256}.items()):
        run = json.loads(store.artifact(row))
        task = row.trial.task
        texts = task, instructions[task], final_answer(run), run["patch"]
        sheet.writerow([name, "", *(cell(Redactor().text(each)[:CELL]) for each in texts)])
    write_atomically(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def write_predictions(store: Store) -> None:
    """The harness names its report after `model_name_or_path`, so that holds the arm and the trial."""
    batches: dict[str, list[str]] = defaultdict(list)
    for _, row in sorted(store.rows.items()):
        if row.sha256:
            name = _batch(row)
            patch = json.loads(store.artifact(row))["patch"]
            prediction = {"instance_id": row.trial.task, "model_name_or_path": name, "model_patch": patch}
            batches[name].append(json.dumps(prediction) + "\n")
    for name, lines in batches.items():
        path = store.folder.joinpath("predictions", *name.split("."), "predictions.jsonl")
        write_atomically(path, "".join(lines).encode())


def imported(store: Store, files: list[Path]) -> list[TrialRow]:
    """The rows that these review sheets or harness's reports grade. An error in any file changes none."""
    rows = [row for row in store.rows.values() if row.sha256]
    changed: dict[tuple[str, int, str], TrialRow] = {}
    for file in files:
        labeller = Labeller(file)
        grader = "person"
        named = rows
        if batch := re.match(r"[\w-]+\.trial-\d+(?=\.)", file.name):
            grader = "harness"
            named = [row for row in rows if _batch(row) == batch[0]]
        elif unknown := sorted(set(labeller.labels) - set(map(_name, rows))):
            cause = f"{quote(unknown[0])} is no run_id from this experiment's review sheet"
            advice = "a harness's report must keep its name, which begins ARM.trial-N."
            raise InputError(f"{cause}; {advice}", file)
        labels = {row.sha256: labeller.verdict(_name(row), row.trial.task) for row in named}
        if set(labels.values()) <= {None}:
            raise InputError("names no task of the arm and the trial in its name", file)
        for row in rows:  # arms that share an artifact share its label, so one report serves them all
            if (label := labels.get(row.sha256)) is not None:
                verdicts = changed.get(row.key, row).verdicts
                changed[row.key] = replace(row, verdicts={**verdicts, grader: label})
    return list(changed.values())


def _name(row: TrialRow) -> str:
    return f"run-{row.sha256}"[:16]


def _batch(row: TrialRow) -> str:
    return f"{row.trial.arm}.trial-{row.trial.number}"
