"""CSV files of labels or of outcomes, as people and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from guardrail.errors import InputError
from guardrail.trajectory.readers.fields import MISSING, label_from, number
from guardrail.util.text import quote

_TASKS = ("task_id", "instance_id", "task", "instance")
_IDS = ("run_id", "run", *_TASKS, "id")  # the most exact first
_LABELS = ("success", "resolved", "passed", "pass", "label", "verdict", "reward", "result", "outcome")
_TITLE_ROWS = 20


class Sheet(NamedTuple):
    line: int  # of the header
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]  # each with its line, and with as many cells as the header
    delimiter: str


def read_content(file: Path, limit: int) -> bytes:
    """The bytes of `file`, which must hold something, and no more than `limit`."""
    try:
        with file.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise InputError(error.strerror or str(error), file) from None
    if len(content) > limit:
        raise InputError(f"larger than the limit of {limit // 1_000_000} MB", file)
    if not content.strip():
        raise InputError("is empty", file)
    return content


def find_sheet(
    content: bytes, file: Path, columns: Sequence[Iterable[str]] = (_IDS, _LABELS)
) -> Sheet | None:
    """The table in the `content` of `file`, under the first row that has a name for each of `columns`."""
    text = _text(content, file)
    for delimiter in ",;\t|":
        for line, header in islice(_rows(text, delimiter, file, strict=False), _TITLE_ROWS):
            if all(column_of(header, names) is not None for names in columns):
                below = (row for row in _rows(text, delimiter, file) if row[0] > line and row[1] != header)
                return Sheet(line, header, _padded(below, len(header), file), delimiter)
    return None


def column_of(header: list[str], names: Iterable[str]) -> int | None:
    """The column with the first of `names` that `header` has, whatever its case and punctuation."""
    words = [letters(cell) for cell in header]
    return next((words.index(letters(name)) for name in names if letters(name) in words), None)


def success_column(sheet: Sheet, file: Path) -> int:
    """The column of `sheet` that says whether each run passed."""
    words = [letters(cell) for cell in sheet.header]
    found = [name for name in _LABELS if name in words]
    if (len(found) > 1 and found[0] != "success") or words.count(found[0]) > 1:
        raise InputError("more than one column may hold the label; name just one success", file, sheet.line)
    return words.index(found[0])


def label_rows(content: bytes, file: Path) -> Iterator[tuple[int, str, str, str]]:
    """The line, the id and the label of each row, and its task where the id is a run's."""
    sheet = find_sheet(content, file) or _sheet_of_pairs(content, file)
    id_at = column_of(sheet.header, _IDS) or 0
    label_at = success_column(sheet, file)
    task_at = None
    trial_at = None
    if letters(sheet.header[id_at]).startswith("run"):
        task_at = column_of(sheet.header, _TASKS)
    else:
        trial_at = column_of(sheet.header, ["trial"])
    for line, cells in sheet.rows:
        name = cells[id_at]
        if cells[label_at] and not name:
            raise InputError("a label with no id", file, line)
        if trial_at is not None and cells[trial_at]:
            name += f"/{cells[trial_at].removesuffix('.0')}"
        task = "" if task_at is None else cells[task_at]
        yield line, name, cells[label_at], task


def _sheet_of_pairs(content: bytes, file: Path) -> Sheet:
    """A table with no header, in which each row is an id and a label."""
    text = _text(content, file)
    for delimiter in ",;\t":
        _, cells = next(_rows(text, delimiter, file, strict=False), (0, []))
        with suppress(InputError):
            if len(cells) == 2 and label_from(cells[1]) is not None:
                return Sheet(0, ["id", "success"], _padded(_rows(text, delimiter, file), 2, file), delimiter)
    raise InputError(
        "neither a SWE-bench report nor a CSV with columns run_id (or task_id) and success", file
    )


def _text(content: bytes, file: Path) -> str:
    if content.startswith(b"PK\x03\x04"):
        raise InputError("is a workbook or an archive; save the sheet as CSV", file)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError("not UTF-8 text; save it as CSV UTF-8", file, line) from None


def _rows(text: str, delimiter: str, file: Path, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Unless it is `strict`, a quote left open swallows every row after it."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# "):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"broken CSV; check its quotes ({error})", file, line) from None


def _padded(rows: Iterator[tuple[int, list[str]]], width: int, file: Path) -> Iterator[tuple[int, list[str]]]:
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(f"more than the header's {width} cells; quote a text with a comma", file, line)
        yield line, cells + [""] * (width - len(cells))


def letters(name: str) -> str:
    """`name` in lower case, without spaces or punctuation."""
    return re.sub("[^a-z0-9]", "", name.lower())


MAX_BYTES = 100_000_000
MAX_STEPS = 10_000
SUFFIXES = (".csv", ".tsv", ".xlsx")  # a workbook is refused with advice
_OUTCOME_COLUMNS = {
    "task": (*_TASKS, "id"),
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
    if not sheet or column_of(sheet.header, _OUTCOME_COLUMNS["task"]) is None:
        raise InputError("needs a header with task_id, model and success, and perhaps cost and steps", file)
    words = [letters(name) for name in sheet.header if name]
    if twice := [name for name in sheet.header if letters(name) and words.count(letters(name)) > 1]:
        raise InputError(f"two columns are named {quote(twice[0])}", file, sheet.line)
    known = {
        field: at
        for field, names in _OUTCOME_COLUMNS.items()
        if (at := column_of(sheet.header, names)) is not None
    }
    known["success"] = success_column(sheet, file)
    others = {name: at for at, name in enumerate(sheet.header) if name and at not in known.values()}
    rows = list(sheet.rows)
    if not rows:
        raise InputError("has a header but no rows", file)
    for line, cells in rows:
        row = {field: cells[at] for field, at in known.items()}
        try:
            outcome = _outcome(row, sheet.delimiter)
        except InputError as error:
            raise InputError(error.cause, file, line) from None
        yield outcome._replace(columns={name: cells[at] for name, at in others.items()}, place=(file, line))


def _outcome(row: dict[str, str], delimiter: str) -> Outcome:
    if not row["task"]:
        raise InputError("a run with no task_id")
    if row.get("model") == "" and row["success"]:  # a row of totals has neither
        raise InputError("a run with no model")
    steps = _amount(row, "steps", delimiter)
    if steps is not None:
        if steps % 1 or steps > MAX_STEPS:
            raise InputError(
                f"steps should be a whole number up to {MAX_STEPS:,}, not {quote(row['steps'], 40)}"
            )
        steps = int(steps)
    return Outcome(
        task=row["task"],
        model=row.get("model", ""),
        success=label_from(row["success"]),
        cost=_amount(row, "cost", delimiter),
        steps=steps,
        judge_cost=_amount(row, "judge_cost", delimiter),
        check_cost=_amount(row, "check_cost", delimiter),
    )


def _amount(row: dict[str, str], field: str, delimiter: str) -> float | None:
    """A number as a spreadsheet shows it, such as $1,200.50 or 0,25."""
    cell = row.get(field, "")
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
