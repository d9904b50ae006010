"""Recorded runs, in whatever format they come. docs/formats.md describes each."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from guardrail.errors import InputError
from guardrail.trajectory.readers.files import runs_in
from guardrail.trajectory.readers.folders import logs_in
from guardrail.trajectory.readers.labels import Labeller, read_labels
from guardrail.trajectory.readers.names import Namer
from guardrail.trajectory.recorded import RecordedRun

__all__ = ["read_labels", "read_runs"]

Where = str | os.PathLike[str]


def read_runs(paths: Where | Iterable[Where], labels: Where | None = None) -> Iterator[RecordedRun]:
    """Read recorded runs, one at a time.

    Args:
        paths: Files and folders, in any format of docs/formats.md.
        labels: A SWE-bench report or a CSV of verdicts, which override the logs' own.
    """
    places = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    for place in places:  # a mistyped last path should not wait for all the others to be read
        if not os.path.exists(place):
            raise InputError("no such file or folder", place)
    labeller = None if labels is None else Labeller(labels)
    namer, read = Namer(), dict[Path, bool]()
    for place in places:
        for run in _runs_at(place, read):
            namer.name(run)
            if labeller:
                labeller.label(run)
            yield run
    if labeller:
        labeller.report()


def _runs_at(place: Path, read: dict[Path, bool]) -> Iterator[RecordedRun]:
    """`read` says of each file seen so far whether it held runs, so that none counts twice."""
    named, any_runs = not place.is_dir(), False
    for logs in [[place]] if named else logs_in(place):
        for log in logs:
            if (real := log.resolve()) not in read:
                read[real] = False
                for run in runs_in(log, named):
                    read[real], run.source = True, str(log)
                    yield run
            if read[real]:
                any_runs = True
                break
    if not any_runs:
        raise InputError("holds no runs in any known format", place)
