"""What a person can do to a listed run, from the page or the command line: steer it, or label it.

Each action returns a sentence that says what has happened so far, and raises `InputError` if nothing has.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from guardrail.errors import InputError
from guardrail.monitor.self_calibration import add_to_record
from guardrail.state.steering import Steering
from guardrail.trajectory.journal import append_to_journal
from guardrail.trajectory.messages import dig
from guardrail.trajectory.readers.labels import Labeller, read_labels, write_labels
from guardrail.trajectory.readers.records import records_in
from guardrail.viewer.index import RunIndex
from guardrail.viewer.summary import RunOverview

NUDGE_LIMIT = 10_000  # characters
DEFAULT_FILE = Path("guardrail-labels.json")


def nudge(run: RunOverview, text: str) -> str:
    if not text.strip() or len(text) > NUDGE_LIMIT:
        raise InputError(f"a nudge needs a text, of at most {NUDGE_LIMIT:,} characters")
    _steering(run).send(Path(run.file), "nudge", text)
    return _sent(run, "note", "The agent gets the note after its next step")


def stop(run: RunOverview) -> str:
    """End `run` after its next step. A call that it is asking about is denied, so that the step can end."""
    _steering(run).send(Path(run.file), "stop")
    return _sent(run, "stop", "The run stops after its next step")


def _sent(run: RunOverview, what: str, effect: str) -> str:
    if run.process_gone:
        raise InputError(
            f"nobody received the {what}, because the run's process has ended."
            " It takes effect only if the run is resumed"
        )
    sent = f"The {what} is sent, and not received yet. {effect}, if there is one."
    if run.state == "unfinished":
        return f"{sent} It has been silent for a while, and may have died."
    return sent


def answer(run: RunOverview, question_id: str, approved: bool) -> str:
    """Tell `run` whether the call in the question with `question_id` is `approved`."""
    if not _steering(run).answer(Path(run.file), question_id, approved):
        raise InputError("nobody received the answer: the run is no longer waiting for it, or has hung")
    return "Approved" if approved else "Denied"


def pause(index: RunIndex, paused: bool) -> str:
    """Hold every rule's action in the journal folders of `index` if `paused`, or else allow them again."""
    if paused:
        for place in index.places:  # `view` may be started before the first run has made its folder
            if not place.exists() and not place.suffix:
                place.mkdir(0o700, parents=True)
    folders = index.journal_folders
    if index.project:  # this reaches the folders that its later runs make
        Steering(index.project).pause(paused, is_project=True)
    elif paused and not folders:
        raise InputError("nothing was paused, since there is no folder of journals; name one")
    for folder in folders:
        if not (paused and (index.project or Steering(folder).paused_in in folders)):
            Steering(folder).pause(paused)
    if paused:
        return "Interventions are paused. Limits and `before` rules still apply."
    if above := index.paused_in:
        raise InputError(f"a pause of the folder above still holds; run `guardrail steer resume {above[0]}`")
    return "Rules act again."


def _steering(run: RunOverview) -> Steering:
    if not run.is_journal:
        raise InputError("only a run that writes a guardrail journal can be steered", run.file)
    if not run.is_open:
        raise InputError(f"run {run.run_id!r} has already ended ({run.outcome})")
    return Steering(Path(run.file).parent)


def label_journal(file: Path, success: bool) -> None:
    """Label the run in the journal, and in the record from which its last model's alarm is calibrated."""
    append_to_journal(file, {"type": "label", "success": success})
    if not file.exists():  # its run has just ended, and the journal has been compressed
        return
    model = ""
    for record in records_in(file):
        if dig(record.value, "type") == "step":
            model = record.value.get("model") or ""
        elif entry := dig(record.value, "calibrations", model, "entry"):
            add_to_record(str(record.value["calibrations"][model].get("record")), entry, success=success)


class PageLabels:
    """A label goes into a run's journal. Another tool's log is never changed, so its label goes into a file.

    Args:
        given: A SWE-bench report or a CSV of labels, which override the logs' own.
        file: Keeps the labels of runs that have no journal, in a form that `--labels` reads.
    """

    def __init__(self, given: Path | None = None, file: Path = DEFAULT_FILE):
        self._given = given
        self._file = file.resolve()
        self._relabelled: set[str] = set()  # keys of journals whose new label outranks the given one
        self._lock = threading.Lock()
        self.applied([])  # a broken file is reported at the start

    def applied(self, runs: Sequence[RunOverview]) -> list[RunOverview]:
        """`runs`, each with the label that counts now."""
        given = _current(self._given) if self._given else None
        saved = _current(self._file).labels if self._file.exists() else {}
        labelled = []
        for run in runs:
            success = run.success
            if not run.is_journal and run.run_id in saved:
                success = saved[run.run_id]
            elif given and run.key not in self._relabelled:
                success = given.verdict(run.run_id, run.task_id, run.trial, run.success)
            if success is not run.success:
                run = replace(run, success=success)  # the index keeps the log's own label
            labelled.append(run)
        return labelled

    def record(self, run: RunOverview, success: bool) -> str:
        if run.is_journal:
            label_journal(Path(run.file), success)
            self._relabelled.add(run.key)
            return "The label is saved in the run's journal."
        with self._lock:
            saved = read_labels(self._file) if self._file.exists() else {}
            write_labels(self._file, {**saved, run.run_id: success})
        return f"The label is saved in {self._file}. Give that file to other commands as --labels."


def _current(file: Path) -> Labeller:
    status = file.stat()
    return _labeller(file, (status.st_mtime_ns, status.st_size, status.st_ino))


@lru_cache(maxsize=2)
def _labeller(file: Path, version: object) -> Labeller:
    """`version` tells the cache when to read the file again."""
    return Labeller(file)
