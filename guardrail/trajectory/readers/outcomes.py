"""A CSV of outcomes: a row for each run, with no transcript."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import InputError
from guardrail.trajectory.readers.fields import MISSING, number, verdict
from guardrail.trajectory.readers.sheets import column_of, find_sheet, letters, read_content, success_column
from guardrail.util.text import quote

MAX_BYTES = 100_000_000
MAX_STEPS = 10_000
SUFFIXES = (".csv", ".tsv", ".xlsx")  # a workbook is refused with advice
_NAMES = {
    "task": ("task_id", "instance_id", "task", "instance", "id"),
    "model": ("model", "model_name", "model_name_or_path", "model_id"),
    "cost": ("cost", "cost_usd", "cost_dollars", "total_cost", "instance_cost", "usd", "dollars"),
    "steps": ("steps", "n_steps", "num_steps", "api_calls", "turns"),
    "judge_cost": ("judge_cost", "verdict_cost"),
    "check_cost": ("check_cost", "verdict_cost"),
}


class Outcome(NamedTuple):
    """How one run ended. What is unknown is None."""

    task: str
    model: str
    success: bool | None
    cost: float | None = None
    steps: int | None = None
    judge_cost: float | None = None
    check_cost: float | None = None
    columns: Mapping[str, str] = {}
    place: tuple[Path, int] | None = None  # its file and line


def read_outcomes(file: Path) -> Iterator[Outcome]:
    """The rows of `file`. It needs the columns task_id and success."""
    sheet = find_sheet(read_content(file, MAX_BYTES), file)
    if not sheet or column_of(sheet.header, _NAMES["task"]) is None:
        raise InputError("needs a header with task_id, model and success, and perhaps cost and steps", file)
    words = [letters(name) for name in sheet.header if name]
    if twice := [name for name in sheet.header if letters(name) and words.count(letters(name)) > 1]:
        raise InputError(f"two columns are named {quote(twice[0])}", file, sheet.line)
    known = {
        field: at for field, names in _NAMES.items() if (at := column_of(sheet.header, names)) is not None
    }
    known["success"] = success_column(sheet, file)
    others = {name: at for at, name in enumerate(sheet.header) if name and at not in known.values()}
    for line, cells in sheet.rows:
        row = {field: cells[at] for field, at in known.items()}
        columns = {name: cells[at] for name, at in others.items()}
        try:
            yield _outcome(row, sheet.delimiter, columns, (file, line))
        except InputError as error:
            raise InputError(error.cause, file, line) from None


def _outcome(
    row: dict[str, str], delimiter: str, columns: dict[str, str], place: tuple[Path, int]
) -> Outcome:
    if not row["task"] or (row.get("model") == "" and row["success"]):  # a row of totals has neither
        raise InputError(f"a run with no {'model' if row['task'] else 'task_id'}")
    cost, steps, judge_cost, check_cost = (
        _amount(row.get(field, ""), field, delimiter)
        for field in ("cost", "steps", "judge_cost", "check_cost")
    )
    if steps is not None and (steps % 1 or steps > MAX_STEPS):
        raise InputError(f"steps should be a whole number up to {MAX_STEPS:,}, not {quote(row['steps'], 40)}")
    whole = None if steps is None else int(steps)
    success = verdict(row["success"])
    return Outcome(
        row["task"], row.get("model", ""), success, cost, whole, judge_cost, check_cost, columns, place
    )


def _amount(cell: str, field: str, delimiter: str) -> float | None:
    """A number as a spreadsheet shows it, such as $1,200.50 or 0,25."""
    text = "".join(cell.lower().replace("usd", "").replace("$", "").split())
    if text in MISSING:
        return None
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text) and (field == "steps" or "." in text):
        text = text.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and delimiter != ";":
        raise InputError(
            f"the comma in the {field} {quote(cell)} could mark thousands or decimals; use a point"
        )
    if (found := number(text.replace(",", "."))) is None:
        raise InputError(f"{field} should be a number from 0 up, not {quote(cell, 40)}")
    return found
