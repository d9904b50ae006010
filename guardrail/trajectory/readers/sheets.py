"""A CSV of verdicts, as people and spreadsheets write one."""

import csv
import io
import re
from collections.abc import Iterator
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


def rows_in(content: bytes, file: Path) -> Iterator[LabelRow]:
    text = _text(content, file)
    for delimiter in ",;\t|":
        for line, header in islice(_rows(text, delimiter, file, strict=False), _TITLE_ROWS):
            if columns := _columns(header, file, line):
                below = (row for row in _rows(text, delimiter, file) if row[0] > line and row[1] != header)
                return _labels(below, columns, len(header), file)
    for delimiter in ",;\t":  # no header: an id and a verdict
        if _is_pair(next(_rows(text, delimiter, file, strict=False), (0, []))[1]):
            return _labels(_rows(text, delimiter, file), _LabelColumns(0, 1), 2, file)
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


def _columns(header: list[str], file: Path, line: int) -> _LabelColumns | None:
    words = [_letters(cell) for cell in header]
    ids, verdicts = ([key for key in keys if _letters(key) in words] for keys in (_IDS, _VERDICTS))
    if not (ids and verdicts):
        return None
    if (len(verdicts) > 1 and verdicts[0] != "success") or words.count(verdicts[0]) > 1:
        raise InputError("more than one column may hold the verdict; name just one success", file, line)
    trial = words.index("trial") if "trial" in words and not ids[0].startswith("run") else None
    return _LabelColumns(words.index(_letters(ids[0])), words.index(verdicts[0]), trial)


def _labels(
    rows: Iterator[tuple[int, list[str]]], columns: _LabelColumns, width: int, file: Path
) -> Iterator[LabelRow]:
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(f"more than the header's {width} cells; quote a text with a comma", file, line)
        cells += [""] * (width - len(cells))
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


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
