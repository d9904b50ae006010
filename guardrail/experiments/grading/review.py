"""Verdicts from outside: a person's review sheet, and the reports of the SWE-bench harness."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from guardrail.errors import InputError
from guardrail.experiments.grading.graders import final_answer
from guardrail.experiments.plan import ExperimentPlan
from guardrail.experiments.store import Store, TrialRow
from guardrail.trajectory.readers import read_labels
from guardrail.util.atomic import write_atomically
from guardrail.util.redaction import Redactor
from guardrail.util.text import cell, quote

CELL = 30_000  # a spreadsheet holds 32,767 characters in one


def export_sheet(plan: ExperimentPlan, store: Store, path: Path) -> None:
    """Write a CSV to `path`, a row for each artifact. It hides the arms and verdicts from the reviewer."""
    if path.exists():
        raise InputError("exists already, and may hold verdicts; give a new name", path)
    instructions = {task.id: task.instruction for task in plan.tasks}
    sheet = csv.writer(text := io.StringIO())
    sheet.writerow(["run_id", "success", "task", "instruction", "final_answer", "changes"])
    for name, row in sorted({_name(row): row for row in store.rows.values() if row.sha256}.items()):
        run, task = json.loads(store.artifact(row)), row.trial.task
        texts = task, instructions[task], final_answer(run), run["patch"]
        sheet.writerow([name, "", *(cell(Redactor().text(text)[:CELL]) for text in texts)])
    write_atomically(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def write_predictions(store: Store) -> None:
    """The harness names its report after `model_name_or_path`, so that holds the arm and the trial."""
    batches: dict[str, list[TrialRow]] = defaultdict(list)
    for _, row in sorted(store.rows.items()):
        batches[_batch(row)] += [row] if row.sha256 else []
    for name, rows in batches.items():
        patches = ((row.trial.task, json.loads(store.artifact(row))["patch"]) for row in rows)
        lines = (
            json.dumps({"instance_id": t, "model_name_or_path": name, "model_patch": p}) for t, p in patches
        )
        path = store.folder.joinpath("predictions", *name.split("."), "predictions.jsonl")
        write_atomically(path, "".join(f"{line}\n" for line in lines).encode())


def imported(store: Store, files: list[Path]) -> list[TrialRow]:
    """The rows of `store` that the verdicts in `files` change. An error in any file changes none."""
    rows = {key: row for key, row in store.rows.items() if row.sha256}
    changed: dict[tuple[str, int, str], TrialRow] = {}
    for file in files:
        for grader, row, verdict in _verdicts(file, list(rows.values())):
            row = changed.get(row.key, row)
            changed[row.key] = replace(row, verdicts={**row.verdicts, grader: verdict})
    return list(changed.values())


def _verdicts(file: Path, rows: list[TrialRow]) -> Iterator[tuple[str, TrialRow, bool]]:
    labels = read_labels(file)
    batch = re.match(r"[\w-]+\.trial-\d+(?=\.)", file.name)
    if batch:  # arms that share an artifact share its verdict, so one report serves them all
        by_task = {row.trial.task: _name(row) for row in rows if _batch(row) == batch[0]}
        if not (labels := {by_task[task]: verdict for task, verdict in labels.items() if task in by_task}):
            raise InputError(f"names no task that {batch[0]} has run", file)
    elif unknown_ids := sorted(set(labels) - set(map(_name, rows))):
        advice = "a harness's report must keep its name, which begins ARM.trial-N."
        raise InputError(
            f"{quote(unknown_ids[0])} is no run_id from this experiment's review sheet; {advice}", file
        )
    for row in rows:
        if _name(row) in labels:
            yield "harness" if batch else "person", row, labels[_name(row)]


def _name(row: TrialRow) -> str:
    return f"run-{row.sha256}"[:16]


def _batch(row: TrialRow) -> str:
    return f"{row.trial.arm}.trial-{row.trial.number}"
