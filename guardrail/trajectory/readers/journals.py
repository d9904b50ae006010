"""Journals, checked like any other file: people edit them too."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.journal import FORMAT, MARK, read_journal
from guardrail.trajectory.readers.fields import DAMAGED, Json, check_messages, number, verdict
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import quote

_COUNTS = ("number", "parent", "head", "step", "tokens")
_NUMBERS = (*_COUNTS, "risk", "elapsed")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("risk", "elapsed"), int | float),
    **dict.fromkeys(("run_id", "action", "rule"), str),
    **dict.fromkeys(("task_id", "model", "started", "patch", "files", "outcome"), (str, NoneType)),
    **dict.fromkeys(("tags", "tools", "details"), dict),
    "alarm": bool,
    "policy": str,
    "classifier": str,
    "holdout": int | float,
    "cost": int | float | NoneType,
}


def read(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    lines = iter(records)
    start = next(lines)
    # A newer format is refused as that, whatever its fields hold.
    known = _checked(start) if start.get(MARK) in range(FORMAT + 1) else start
    yield read_journal(chain([known], _with_gaps_filled(lines)), str(path))


def _with_gaps_filled(records: Iterator[Json]) -> Iterator[Json]:
    """A step whose line is damaged comes back with no messages, so that later steps keep their place."""
    latest: Json = {"number": 0, "risk": 0.0, "alarm": False, "tokens": 0, "elapsed": 0.0, "files": None}
    highest, damaged, actions = 0, 0, set()
    for record in records:
        if record is DAMAGED:
            damaged += 2  # a torn record often shares its line with the next one
            continue
        record = _checked(record)
        kind = record.get("type")
        needed = max(record.get("number", 0) - (1 if kind == "step" else 0), record.get("head", 0))
        while highest < needed and damaged:
            highest, damaged = highest + 1, damaged - 1
            yield latest | {"type": "step", "number": highest, "parent": highest - 1, "messages": []}
        if kind == "step":
            latest, highest = {key: record[key] for key in latest}, max(highest, record["number"])
        elif kind == "decision" and not record.get("held"):
            actions.add(record.get("action"))
        if kind not in ("fork_end", "retry_end") or kind.removesuffix("_end") in actions:
            yield record


def _checked(record: Json) -> Json:
    for key in filter(_TYPES.__contains__, record):
        if not isinstance(record[key], _TYPES[key]) or (key in _NUMBERS and number(record[key]) is None):
            raise InputError(f"malformed journal: {key} cannot be {quote(str(record[key]), 40)}")
    check_messages(record.get("messages", []), any_role=True)  # a host may have roles of its own
    return {**record, "success": verdict(record["success"])} if "success" in record else record
