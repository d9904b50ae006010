"""Check that tasks can fail and pass, and update their golden files."""

import tempfile
from pathlib import Path

from guardrail.errors import InputError
from guardrail.experiments.grading import graders
from guardrail.experiments.plan import ExperimentPlan
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.store import Store
from guardrail.experiments.tasks.loading import ExperimentTask
from guardrail.util.atomic import write_atomically


def check_task(plan: ExperimentPlan, task: ExperimentTask, sandbox: Sandbox) -> str:
    """What is wrong with `task`, or "". It must fail as it starts, and pass with its solution."""
    if not (command := plan.experiment.graders.command):
        raise InputError("tasks are checked by the `command` grader, and this experiment has none", plan.file)
    with tempfile.TemporaryDirectory(prefix="guardrail-") as folder:
        if not graders.by_command(command, task, {}, sandbox, Path(folder, "start")):
            return "passes before any work is done"
        if not task.solution:
            return "has no solution"
        failure = graders.by_command(command, task, task.solution, sandbox, Path(folder, "solved"))
    return failure and f"fails with its solution: {failure}"


def update_goldens(plan: ExperimentPlan, store: Store) -> list[Path]:
    """Copy the golden files from the control's first trial. Returns the files that changed."""
    if (names := plan.experiment.graders.golden) is None:
        raise InputError("this experiment has no `golden` grader", plan.file)
    written = []
    for task in plan.tasks:
        row = store.rows.get((task.id, 1, plan.experiment.control))
        if task.folder and row and row.sha256:
            changes = graders.files_of(store.artifact(row))
            for path, entry in graders.golden_files(names, task, changes).items():
                if entry and (path not in task.golden or task.golden[path].text != entry.text):
                    written.append(task.folder / "golden" / path)
                    write_atomically(written[-1], entry.content)
    return written
