"""A CSV, as people and spreadsheets write one."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.errors import InputError
from guardrail.trajectory.readers.fields import verdict

_IDS = ("run_id", "run", "task_id", "instance_id", "task", "instance", "id")  # the most exact first
_VERDICTS = ("success", "resolved", "passed", "pass", "label", "verdict", "reward", "result", "outcome")
_TITLE_ROWS = 20


class LabelRow(NamedTuple):
    line: int | None
    name: str
    verdict: Any


class _LabelColumns(NamedTuple):
    name: int
    verdict: int
    trial: int | None = None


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


def find_sheet(content: bytes, file: Path) -> Sheet | None:
    """The table in the `content` of `file`, under the first row that names an id and a verdict."""
    text = _text(content, file)
    for delimiter in ",;\t|":
        for line, header in islice(_rows(text, delimiter, file, strict=False), _TITLE_ROWS):
            if column_of(header, _IDS) is not None and column_of(header, _VERDICTS) is not None:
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
    found = [name for name in _VERDICTS if name in words]
    if (len(found) > 1 and found[0] != "success") or words.count(found[0]) > 1:
        raise InputError("more than one column may hold the verdict; name just one success", file, sheet.line)
    return words.index(found[0])


def rows_in(content: bytes, file: Path) -> Iterator[LabelRow]:
    """The labels in the `content` of `file`."""
    if sheet := find_sheet(content, file):
        name = column_of(sheet.header, _IDS) or 0
        trial = None if letters(sheet.header[name]).startswith("run") else column_of(sheet.header, ["trial"])
        return _labels(sheet.rows, _LabelColumns(name, success_column(sheet, file), trial), file)
    text = _text(content, file)
    for delimiter in ",;\t":  # no header: an id and a verdict
        if _is_pair(next(_rows(text, delimiter, file, strict=False), (0, []))[1]):
            return _labels(_padded(_rows(text, delimiter, file), 2, file), _LabelColumns(0, 1), file)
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


def _labels(rows: Iterator[tuple[int, list[str]]], columns: _LabelColumns, file: Path) -> Iterator[LabelRow]:
    for line, cells in rows:
        name, value = cells[columns.name], cells[columns.verdict]
        if value and not name:
            raise InputError("a verdict with no id", file, line)
        if columns.trial is not None and cells[columns.trial]:
            name += f"/{cells[columns.trial].removesuffix('.0')}"
        yield LabelRow(line, name, value)


def _is_pair(cells: list[str]) -> bool:
    try:
        return len(cells) == 2 and verdict(cells[1]) is not None
    except InputError:
        return False


def letters(name: str) -> str:
    """`name` in lower case, without spaces or punctuation."""
    return re.sub("[^a-z0-9]", "", name.lower())
