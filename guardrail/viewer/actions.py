"""What a person can do to a listed run, from the page or the command line: steer it, or label it."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from guardrail.errors import InputError
from guardrail.state.steering import Steering
from guardrail.trajectory.journal import append_to_journal
from guardrail.trajectory.readers.labels import Labeller, read_labels, write_labels
from guardrail.viewer.index import RunIndex
from guardrail.viewer.summary import RunOverview

NUDGE_LIMIT = 10_000  # characters


def nudge(run: RunOverview, text: str) -> None:
    """Have the agent of `run` read `text` after its next step."""
    if not text.strip() or len(text) > NUDGE_LIMIT:
        raise InputError(f"a nudge needs a text, of at most {NUDGE_LIMIT:,} characters")
    _steering(run).send(Path(run.file), "nudge", text)


def stop(run: RunOverview) -> None:
    """End `run` after its next step. A call that it is asking about is denied, so that the step can end."""
    _steering(run).send(Path(run.file), "stop")


def answer(run: RunOverview, question_id: str, approved: bool) -> None:
    """Tell `run` whether the call in the question with `question_id` is `approved`."""
    if not _steering(run).answer(Path(run.file), question_id, approved):
        raise InputError("the run is no longer waiting for this answer")


def pause(index: RunIndex, paused: bool) -> None:
    """Hold every rule's action in the journal folders of `index` if `paused`, or else allow them again."""
    for folder in index.journal_folders:
        Steering(folder).pause(paused)


def _steering(run: RunOverview) -> Steering:
    if not run.is_journal:
        raise InputError("only a run that writes a guardrail journal can be steered", run.file)
    if not run.is_open:
        raise InputError(f"run {run.run_id!r} has already ended ({run.outcome})")
    return Steering(Path(run.file).parent)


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
            write_labels(self._file, labels)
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
