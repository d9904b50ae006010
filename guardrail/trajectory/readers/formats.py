"""Every format, and how its records are known. To add one, write its module and list it here.

Each reader is tested on logs that its tool wrote. These variants are tested on written examples only:
Claude Code's `stream-json` and subagents; OpenHands' benchmark output, `events/` folders and SDK events;
tau-bench's `act` and `react` agents; Terminus; Harbor's trials of several steps; Gemini CLI's `.json`
sessions; opencode's `storage/`; Cline's extension; and traces with `gen_ai.prompt` attributes or with
messages in span events.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.trajectory.journal import is_journal
from guardrail.trajectory.readers import (
    atif,
    claude_code,
    cline,
    codex,
    gemini,
    inspect_ai,
    journals,
    mini,
    opencode,
    openhands,
    otel,
    plain,
    swe_agent,
    tau,
)
from guardrail.trajectory.readers.fields import Json
from guardrail.trajectory.readers.messages import is_message
from guardrail.trajectory.readers.openhands_events import is_event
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
    Format("ATIF trajectory", atif.is_trajectory, atif.read),
    Format("mini-swe-agent trajectory", mini.is_trajectory, mini.read),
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
    Format("OpenHands event", is_event, openhands.read_events),
    Format("message", is_message, plain.read_messages),
)


def format_of(value: Any) -> Format | None:
    """The format of a record, or of the first items of a list."""
    if isinstance(value, list):
        return next(filter(None, map(format_of, value[:20])), None)
    if not isinstance(value, dict):
        return None
    return next((known for known in (*WHOLE, *LOGS) if known.matches(value)), None)
