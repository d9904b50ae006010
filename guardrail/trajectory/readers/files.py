"""Find the logs in a folder, and tell each one's format from its content.

To add a format, write its module and list it here.

Each reader is tested on logs that its tool wrote. These variants are tested on written examples only:
Claude Code's `stream-json` and subagents; OpenHands' benchmark output, `events/` folders and SDK events;
tau-bench's `act` and `react` agents; Terminus; Harbor's trials of several steps and continuation files;
Codex's forks that copy their parent's lines; Gemini CLI's `.json` sessions; opencode's `storage/`; Cline's
extension; and traces with `gen_ai.prompt` attributes or with messages in span events.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.errors import InputError
from guardrail.trajectory.journal import MARK, is_journal
from guardrail.trajectory.messages import Json
from guardrail.trajectory.readers import (
    claude_code,
    cline,
    codex,
    gemini,
    harbor,
    inspect_ai,
    journals,
    opencode,
    openhands,
    otel,
    plain,
    swe_agent,
    tau,
)
from guardrail.trajectory.readers.fields import DAMAGED, is_message, warn
from guardrail.trajectory.readers.labels import is_report
from guardrail.trajectory.readers.records import MAX_BYTES, TOO_LARGE, Record, records_in
from guardrail.trajectory.recorded import RecordedRun


class Format(NamedTuple):
    name: str
    matches: Callable[[Json], bool]
    read: Callable[[Any, Path], Iterator[RecordedRun]]
    live: bool = False  # written as the run goes, a line at a time, so a line may be damaged
    printed: bool = False  # may be a program's captured output, with other lines among its own


RUN = Format("run", plain.is_run, plain.read_run)

# Formats in which one record holds whole runs. `read` takes that record. The first match wins.
WHOLE = (
    Format("ATIF trajectory", harbor.is_trajectory, harbor.read),
    Format("mini-swe-agent trajectory", swe_agent.is_mini_trajectory, swe_agent.read_mini),
    Format("SWE-agent trajectory", swe_agent.is_trajectory, swe_agent.read),
    Format("OpenHands output", openhands.is_output, openhands.read_output),
    Format("OpenHands call log", openhands.is_call_log, openhands.read_call_log),
    Format("tau-bench run", tau.is_run, tau.read_run),
    Format("tau2-bench result", tau.is_results, tau.read_results),
    Format("Gemini CLI session", gemini.is_document, gemini.read_document),
    Format("opencode session", opencode.is_export, opencode.read_export),
    Format("opencode session", opencode.is_stored_session, opencode.read_stored_session),
    Format("Cline session", cline.is_session, cline.read_session),
    Format("Inspect log", inspect_ai.is_log, inspect_ai.read),
    RUN,
)

# Formats in which all the records of a file, or of a list, belong together. `read` takes them all.
LOGS = (
    Format("journal", is_journal, journals.read, live=True),
    Format("Claude Code transcript", claude_code.is_line, claude_code.read, live=True, printed=True),
    Format("Codex session", codex.is_session, codex.read_session, live=True),
    Format("Codex output", codex.is_event, codex.read_events, live=True, printed=True),
    Format("Gemini CLI session", gemini.is_line, gemini.read_lines, live=True),
    Format("opencode output", opencode.is_event, opencode.read_events, live=True, printed=True),
    Format("OpenTelemetry trace", otel.is_trace, otel.read, live=True),
    Format("Cline task", cline.is_task, cline.read_history),
    Format("OpenHands event", openhands.is_event, openhands.read_events),
    Format("message", is_message, plain.read_messages),
)


def format_of(value: Any) -> Format | None:
    """The format of a record, or of the first items of a list."""
    if isinstance(value, list):
        return next(filter(None, map(format_of, value[:20])), None)
    if not isinstance(value, dict):
        return None
    return next((known for known in (*WHOLE, *LOGS) if known.matches(value)), None)


MAX_RECORDS = 500_000
LOOK_AHEAD = 200  # records in which a format must show itself
_CAPTURES = ("", ".txt", ".log", ".out", ".gz", ".zst")
_JSON_NAME = re.compile(r"\.(?:jsonl?|ndjson|traj|eval)(?:\.gz|\.zstd?)?$", re.IGNORECASE)
_RUN_KEY = re.compile(r'"(?:messages|trajectory|traj|history|simulations|role|observation)"\s*:|"ATIF-')
_LINE_KEY = re.compile(r'"(?:sessionId|sessionID|session_meta|parentUuid|resourceSpans)"')  # of live logs
_PIECE = re.compile(r'^\{|":|\}\s*$')  # of a record, and not some other line that the program printed

# Readers take a log's shape for granted, and raise one of these where it is not so.
_MALFORMED = (InputError, LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError)

OnBroken = Callable[[InputError], None]


def runs_in(path: Path, named: bool, on_broken: OnBroken) -> Iterator[RecordedRun]:
    """The runs in a file, or in a folder of OpenHands' events.

    Args:
        path: The file.
        named: The user named this file, so it must hold runs. One that was found in a folder may be anything.
        on_broken: Takes the error for a broken run among several. Unless it raises, reading goes on.
    """
    if path.suffix == ".eval":
        records = inspect_ai.records_in_archive(path)
    elif opencode.is_database(path):
        records = opencode.records_in_database(path)
    else:
        records = chain.from_iterable(map(records_in, event_files(path) or [path]))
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
        is_broken_log = surely_json and any(_RUN_KEY.search(r.head.replace("\0", "")) for r in opening)
        if named or is_broken_log:
            raise _refusal(opening, path)
        if surely_json and opening and plain.is_nearly_run(opening[0].value):
            warn(f"passed over: {_refusal(opening, path).cause}", path, opening[0].line)
        return
    if not (surely_json or _is_captured(found, path) or isinstance(opening[0].value, dict | list)):
        return  # a document or a program that quotes a run
    start = opening[-1].value
    if isinstance(start, dict):
        if not named and (openhands.is_superseded(start, path) or harbor.is_continuation(start, path)):
            return
        if found in LOGS:
            yield from _read_log(found, chain(opening, records), path)
            return
    for record in chain(opening, records):
        if record.fault:
            on_broken(InputError(record.fault, path, record.line))
        else:
            yield from _read_whole(record.value, path, record.line or None, on_broken)


def _opening(records: Iterator[Record]) -> tuple[list[Record], Format | None]:
    """The records up to the first whose format is known, and that format."""
    opening = []
    size = 0
    for record in islice(records, LOOK_AHEAD):
        opening.append(record)
        size += record.size
        if (found := format_of(record.value)) or size > MAX_BYTES:
            return opening, found
    return opening, None


def _lost_start(opening: list[Record], found: Format | None, path: Path) -> Record | None:
    """A damaged line without which a live log cannot be read: a journal's first, or the only message."""
    if ".jsonl" not in path.name:
        return None
    if opening and opening[0].head.startswith(f'{{"{MARK}"'):
        return opening[0]
    return next((record for record in opening if not found and _LINE_KEY.search(record.head)), None)


def _is_captured(found: Format, path: Path) -> bool:
    return found.printed and path.suffix in _CAPTURES


def _refusal(opening: list[Record], path: Path) -> InputError:
    """The error that says why a file holds no runs."""
    if not opening:
        return InputError("is empty", path)
    start = opening[0]
    if start.fault:
        return InputError(start.fault, path, start.line)
    if is_report(start.value):
        return InputError("holds labels, not runs; give it as --labels", path)
    errors: list[InputError] = []
    list(_read_whole(start.value, path, start.line, errors.append))
    return next(iter(errors), InputError("holds no runs", path))


def _read_whole(
    value: Any, path: Path, line: int | None, on_broken: OnBroken, item: str = ""
) -> Iterator[RecordedRun]:
    """A record that holds whole runs, or a list of such, or a list of events. `item` opens an error."""
    found = format_of(value)
    if isinstance(value, list) and not (found in LOGS and isinstance(value[0], dict)):
        for number, part in enumerate(value, 1):
            yield from _read_whole(part, path, line, on_broken, f"run {number}: ")
        return
    if not found or (found in LOGS and isinstance(value, dict)):
        found = RUN
    try:
        if not isinstance(value, dict | list):
            raise InputError("not a run: it should be an object, or a list of messages")
        yield from found.read(value, path)
    except _MALFORMED as error:
        on_broken(_placed(error, found, path, line, item))


def _read_log(found: Format, records: Iterable[Record], path: Path) -> Iterator[RecordedRun]:
    line: int | None = None  # the line being read, until all are

    def values() -> Iterator[Any]:
        nonlocal line
        size = 0
        damaged_line = None
        for count, record in enumerate(records, 1):
            line = record.line
            size += record.size
            if size > MAX_BYTES or count > MAX_RECORDS:
                raise InputError(f"{TOO_LARGE}, or {MAX_RECORDS:,} records, for one run")
            if isinstance(record.value, dict):
                yield record.value
            elif not found.live:
                raise InputError(record.fault or "should be a JSON object")
            elif record.cut:
                warn("the file is cut off here; the run was read up to this line", path, line)
            elif line != damaged_line and (_PIECE.search(record.head) or not _is_captured(found, path)):
                warn(f"passed over a damaged line: {record.fault or 'not a JSON object'}", path, line)
                damaged_line = line
                yield DAMAGED
        line = None

    try:
        yield from found.read(values(), path)
    except _MALFORMED as error:
        raise _placed(error, found, path, line) from None


def _placed(error: Exception, found: Format, path: Path, line: int | None, item: str = "") -> InputError:
    """A reader's `error`, with the place where it arose."""
    if isinstance(error, InputError):
        if error.file is not None and (error.line is not None or str(error.file) != str(path)):
            return error
        cause = error.cause
    elif isinstance(error, KeyError):
        cause = f"malformed {found.name}: {error} is missing"
    else:
        cause = f"malformed {found.name}: a field has the wrong form ({str(error)[:100]})"
    return InputError(item + cause, path, line)


_PASSED_OVER = ("node_modules", "__pycache__", "__MACOSX")
_EVENT_FILE = re.compile(r"(?:event-)?(\d{1,9})(?:-[\w-]+)?\.json")


def log_names_in(folder: Path) -> Iterator[str]:
    """The files, and the folders that hold one run between them: Harbor's trials and OpenHands' events.

    They are plain strings, which is several times faster than paths in a folder of thousands.
    """
    pending = [(str(folder), folder.is_file())]
    entered = set()
    while pending:
        name, is_file = pending.pop()
        if is_file:
            yield name
        elif (path := Path(name)).is_dir() and (real := path.resolve()) not in entered:  # links may loop
            entered.add(real)
            if event_files(path) or harbor.is_trial(path):
                yield name
            elif real.name == "agent" and harbor.is_trial(real.parent):
                yield str(real.parent)
            else:
                pending += [(child.path, _is_file(child)) for child in reversed(_children(path))]


def event_files(folder: Path) -> list[Path]:
    """OpenHands keeps a conversation as a folder of numbered files, an event in each."""
    if folder.name != "events" or not folder.is_dir():
        return []
    numbered = []
    for child in _children(folder):
        found = _EVENT_FILE.fullmatch(child.name)
        if not (found and _is_file(child)):
            return []
        numbered.append((int(found[1]), Path(child)))
    return [file for _, file in sorted(numbered)]


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # a link that leads to itself
        return False


def _children(folder: Path) -> list[os.DirEntry[str]]:
    try:
        names = {child.name: child for child in os.scandir(folder)}
    except OSError as error:
        raise InputError(error.strerror or str(error), folder) from None
    # OpenHands writes each run again: beside `output.jsonl` call by call, beside `events` page by page.
    again = {"llm_completions": "output.jsonl", "event_cache": "events"}
    if folder.name == "storage":  # opencode's messages and parts are read by way of their session
        again |= {"message": "session", "part": "session"}
    kept = (name for name in sorted(names) if not name.startswith(".") and name not in _PASSED_OVER)
    return [names[name] for name in kept if not (name in again and again[name] in names)]
