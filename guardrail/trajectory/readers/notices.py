"""Warnings about logs that were read only in part."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping

from guardrail.errors import InputError
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Kind
from guardrail.trajectory.unknown_tools import ADVICE, UnknownTools, entries
from guardrail.util.text import count, printable


def warn(cause: str, file: str | os.PathLike[str] | None = None, line: int | None = None) -> None:
    """Goes to standard error, unless the application has set up logging."""
    logging.getLogger("guardrail.readers").warning("%s", printable(str(InputError(cause, file, line))))


def checking_tools(runs: Iterable[RecordedRun], tools: Mapping[str, Kind]) -> Iterator[RecordedRun]:
    """Pass `runs` on, and then warn once of those in which most calls have no kind, even given `tools`."""
    affected, kinds = 0, dict[str, Kind]()
    for run in runs:
        calls = UnknownTools(run.tools_with(tools))
        calls.add_messages(run.messages)
        if calls.worth_a_warning(ended=True):
            affected += 1
            kinds |= calls.kinds
        yield run
    if affected:
        warn("\n  ".join([f"in {count(affected, 'run')}, {ADVICE}\ntools:", *entries(kinds)]))
