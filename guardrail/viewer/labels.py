"""Verdicts that the page shows and records, besides those in the logs."""

import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from guardrail.trajectory.journal import append_to_journal
from guardrail.trajectory.readers.labels import Labeller, read_labels
from guardrail.util.atomic import write_atomically
from guardrail.viewer.summary import RunOverview

DEFAULT_FILE = Path("guardrail-labels.json")


class PageLabels:
    """A label goes into a run's journal. Another tool's log is never changed, so its label goes into a file.

    Args:
        given: A SWE-bench report or a CSV of verdicts, which override the logs' own.
        file: Keeps the labels of runs that have no journal, in a form that `--labels` reads.
    """

    def __init__(self, given: Path | None = None, file: Path = DEFAULT_FILE):
        self._given, self._file = Labeller(given) if given else None, file.resolve()
        self._relabelled: set[str] = set()  # keys of journals whose new label outranks the given one
        self._saved, self._lock = self._read(), threading.Lock()

    def applied(self, runs: Sequence[RunOverview]) -> list[RunOverview]:
        """`runs`, each with the verdict that counts."""
        verdicts = zip(runs, map(self._verdict, runs), strict=True)
        return [run if success is run.success else replace(run, success=success) for run, success in verdicts]

    def record(self, run: RunOverview, success: bool) -> str:
        """Keep `success` as the verdict of `run`, and say where."""
        if run.is_journal:
            append_to_journal(Path(run.file), {"type": "label", "success": success})
            self._relabelled.add(run.key)
            return "The label is saved in the run's journal."
        with self._lock:
            labels = {**self._read(), run.run_id: success}
            write_atomically(self._file, json.dumps(labels, indent=1).encode())
            self._saved = labels
        return f"The label is saved in {self._file}. Give that file to other commands as --labels."

    def _verdict(self, run: RunOverview) -> bool | None:
        if not run.is_journal and run.run_id in self._saved:
            return self._saved[run.run_id]
        if self._given and run.key not in self._relabelled:
            return self._given.verdict(run.run_id, run.task_id, run.trial, run.success)
        return run.success

    def _read(self) -> dict[str, bool]:
        return read_labels(self._file) if self._file.exists() else {}
