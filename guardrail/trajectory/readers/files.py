"""The runs in one file, whose format is told from its content."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.journal import MARK
from guardrail.trajectory.readers import inspect_ai, opencode
from guardrail.trajectory.readers.fields import DAMAGED
from guardrail.trajectory.readers.folders import event_files
from guardrail.trajectory.readers.formats import LOGS, RUN, Format, format_of
from guardrail.trajectory.readers.labels import is_report
from guardrail.trajectory.readers.notices import warn
from guardrail.trajectory.readers.openhands import is_superseded
from guardrail.trajectory.readers.plain import is_nearly_run
from guardrail.trajectory.readers.records import MAX_BYTES, TOO_LARGE, Record, records_in
from guardrail.trajectory.recorded import RecordedRun

MAX_RECORDS = 500_000
LOOK_AHEAD = 200  # records in which a format must show itself
_CAPTURES = ("", ".txt", ".log", ".out", ".gz", ".zst")
_JSON_NAME = re.compile(r"\.(?:jsonl?|ndjson|traj|eval)(?:\.gz|\.zstd?)?$", re.IGNORECASE)
_RUN_KEY = re.compile(r'"(?:messages|trajectory|traj|history|simulations|role|observation)"\s*:|"ATIF-')
_LINE_KEY = re.compile(r'"(?:sessionId|sessionID|session_meta|parentUuid|resourceSpans)"')  # of live logs

Skip = Callable[[InputError], None]


def runs_in(path: Path, named: bool, skip: Skip | None = None) -> Iterator[RecordedRun]:
    """The runs in a file, or in a folder of OpenHands' events.

    Args:
        path: The file.
        named: The user named this file, so it must hold runs. One that was found in a folder may be anything.
        skip: Takes the error for a broken run among several, after which reading goes on.
    """
    records = _records_of(path)
    surely_json = named or bool(_JSON_NAME.search(path.name)) or opencode.is_database(path)
    try:
        opening, found = _opening(records)
    except InputError:
        if surely_json:
            raise
        return
    if not named and (lost := _lost_start(opening, found, path)):
        warn("passed over: the log's opening is damaged, so it cannot be read", path, lost.line)
        return
    if not found:
        if named or (surely_json and any(_RUN_KEY.search(r.head.replace("\0", "")) for r in opening)):
            raise _refusal(opening, path)
        if surely_json and opening and is_nearly_run(opening[0].value):
            warn(f"passed over: {_refusal(opening, path).cause}", path, opening[0].line)
        return
    captured = found.printed and path.suffix in _CAPTURES
    if not (surely_json or captured or isinstance(opening[0].value, dict | list)):
        return  # a document or a program that quotes a run
    start = opening[-1].value
    if not named and isinstance(start, dict) and is_superseded(start, path):
        return
    if found in LOGS and isinstance(start, dict):
        yield from _read_log(found, chain(opening, records), path)
        return
    for record in chain(opening, records):
        try:
            if record.fault:
                raise InputError(record.fault, path, record.line)
            yield from _read_whole(record.value, path, record.line or None, skip=skip)
        except InputError as error:
            if not skip:
                raise
            skip(error)


def _records_of(path: Path) -> Iterator[Record]:
    if path.suffix == ".eval":
        return inspect_ai.records_in_archive(path)
    if opencode.is_database(path):
        return opencode.records_in_database(path)
    return chain.from_iterable(map(records_in, event_files(path) or [path]))


def _lost_start(opening: list[Record], found: Format | None, path: Path) -> Record | None:
    """A damaged line without which a live log cannot be read: a journal's first, or the only message."""
    if ".jsonl" not in path.name:
        return None
    if opening and opening[0].head.startswith(f'{{"{MARK}"'):
        return opening[0]
    return None if found else next((record for record in opening if _LINE_KEY.search(record.head)), None)


def _opening(records: Iterator[Record]) -> tuple[list[Record], Format | None]:
    opening, size = [], 0
    for record in islice(records, LOOK_AHEAD):
        opening.append(record)
        if (found := format_of(record.value)) or (size := size + record.size) > MAX_BYTES:
            return opening, found
    return opening, None


def _read_whole(
    value: Any, path: Path, line: int | None, item: str = "", skip: Skip | None = None
) -> Iterator[RecordedRun]:
    """A record that holds whole runs, or a list of such, or a list of events."""
    found = format_of(value)
    if isinstance(value, list) and not (found in LOGS and isinstance(value[0], dict)):
        for number, part in enumerate(value, 1):
            try:
                yield from _read_whole(part, path, line, f"run {number}: ")
            except InputError as error:
                if not skip:
                    raise
                skip(error)
        return
    if not found or (found in LOGS and isinstance(value, dict)):
        found = RUN
    with _placing_errors(found, path, lambda: line, item):
        if not isinstance(value, dict | list):
            raise InputError("not a run: it should be an object, or a list of messages")
        yield from found.read(value, path)


def _read_log(found: Format, records: Iterable[Record], path: Path) -> Iterator[RecordedRun]:
    line: int | None = None  # the line being read, until all are

    def values() -> Iterator[Any]:
        nonlocal line
        size, damaged_line = 0, None
        for count, record in enumerate(records, 1):
            line, size = record.line, size + record.size
            if size > MAX_BYTES or count > MAX_RECORDS:
                raise InputError(f"{TOO_LARGE}, or {MAX_RECORDS:,} records, for one run")
            if isinstance(record.value, dict):
                yield record.value
            elif not found.live:
                raise InputError(record.fault or "should be a JSON object")
            elif record.cut:
                warn("the file is cut off here; the run was read up to this line", path, line)
            elif line != damaged_line and not _is_other_output(record, found, path):
                warn(f"passed over a damaged line: {record.fault or 'not a JSON object'}", path, line)
                damaged_line = line
                yield DAMAGED
        line = None

    with _placing_errors(found, path, lambda: line):
        yield from found.read(values(), path)


def _is_other_output(record: Record, found: Format, path: Path) -> bool:
    """Whether this is a line that a program printed among its records, and no piece of one."""
    is_piece = record.head.startswith("{") or '":' in record.head or record.head.rstrip().endswith("}")
    return found.printed and path.suffix in _CAPTURES and not is_piece


@contextlib.contextmanager
def _placing_errors(
    found: Format, path: Path, line: Callable[[], int | None], item: str = ""
) -> Iterator[None]:
    """Readers take a log's shape for granted. Where it is not so, this names the place."""
    try:
        yield
    except InputError as error:
        if error.file is not None and (error.line is not None or str(error.file) != str(path)):
            raise
        raise InputError(item + error.cause, path, line()) from None
    except KeyError as error:
        raise InputError(f"{item}malformed {found.name}: {error} is missing", path, line()) from None
    except (TypeError, AttributeError, ValueError, IndexError, ArithmeticError, RecursionError) as error:
        cause = f"{item}malformed {found.name}: a field has the wrong form ({str(error)[:100]})"
        raise InputError(cause, path, line()) from None


def _refusal(opening: list[Record], path: Path) -> InputError:
    if not opening:
        return InputError("is empty", path)
    start = opening[0]
    if start.fault:
        return InputError(start.fault, path, start.line)
    if is_report(start.value):
        return InputError("holds verdicts, not runs; give it as --labels", path)
    try:
        list(_read_whole(start.value, path, start.line))
    except InputError as error:
        return error
    return InputError("holds no runs", path)
