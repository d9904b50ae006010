"""The summaries of all the runs in some files and folders. Only a file that has changed is read again."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from guardrail import __version__
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.state.steering import Steering
from guardrail.trajectory.readers import Where, read_log
from guardrail.trajectory.readers.files import log_names_in
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.files import write_atomically
from guardrail.viewer.project import logs_of_project
from guardrail.viewer.summary import ModelShare, RuleAction, RunOverview, summarise
from guardrail.workspace.home import home, private

FOLDER = "index"
FORMAT = 4
SAVE_SECONDS = 15  # the least time between two saves
SEARCH_SECONDS = 5  # the least time between two searches for a project's logs

Stamp = tuple[float, int]  # when a log was last written, and its size
Progress = Callable[[Sequence[str]], Iterable[str]]


@dataclass
class IndexedLog:
    """A file, or a folder that holds one run."""

    stamp: Stamp
    runs: list[RunOverview] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why it, or some of its runs, could not be read


class RunIndex:
    """It is saved in the state folder, so that the next process starts quickly. Threads may share it.

    Args:
        places: Files and folders of recorded runs. One that does not exist yet holds none.
        guard: Its classifier, tools and prices are used for logs that are not journals.
        project: A folder whose runs are looked for, wherever they are kept.
    """

    def __init__(self, places: Iterable[Where], guard: Guard | None = None, project: Path | None = None):
        self.places = [Path(place).expanduser().resolve() for place in places]
        self.project = project
        self.guard = guard or Guard("observe")
        policy = self.guard.policy
        classifier = self.guard.classifier
        scoring = classifier.identity, classifier.threshold(policy.false_alarms), policy.tools, policy.prices
        self._name = f"{_digest(repr((FORMAT, __version__, self.places, project, scoring)))}.json"
        self._logs: dict[str, IndexedLog] = {}
        self._lock = threading.Lock()
        self._saved_at = 0.0
        self._unsaved = False
        self._project_logs: list[str] = []
        self._searched_at = 0.0

    def refresh(self, progress: Progress = iter) -> list[RunOverview]:
        """Every run as it is now. `progress` is given the files that must be read, and passes them on."""
        with self._lock:
            known = self._logs or _load(home() / FOLDER / self._name)
            stamps = self._stamps()
            logs = {file: log for file, log in known.items() if log.stamp == stamps.get(file)}
            changed = [file for file in stamps if file not in logs]
            self._unsaved = self._unsaved or bool(changed) or len(logs) < len(known)
            try:
                for file in progress(changed):
                    logs[file] = self._read(Path(file), stamps[file])
            finally:  # so that Ctrl-C does not lose what has been read
                self._logs = logs
                if self._unsaved and time.time() - self._saved_at > SAVE_SECONDS:
                    with suppress(OSError):  # without a saved index, the next start is only slower
                        _save(private(FOLDER) / self._name, logs)
                    self._saved_at = time.time()
                    self._unsaved = False
            # A journal that is being compressed has two files for a moment, and one key.
            runs = list({run.key: run for log in self._logs.values() for run in log.runs}.values())
        for run in runs:
            if run.is_open:
                steering = Steering(Path(run.file).parent)
                run.questions = steering.questions(Path(run.file))
                run.unreceived = steering.unreceived(Path(run.file))
        return runs

    @property
    def faults(self) -> list[str]:
        """What the last `refresh` could not read, each as an error that names its file."""
        return [fault for log in self._logs.values() for fault in log.faults]

    @property
    def journal_folders(self) -> list[Path]:
        """The folders that were named, and all that hold a journal."""
        journals = (file for file, log in self._logs.items() if log.runs and log.runs[0].is_journal)
        found = map(Path, set(map(os.path.dirname, journals)))
        return sorted({*found, *filter(Path.is_dir, self.places)})

    @property
    def paused_in(self) -> list[Path]:
        """The folders whose pause holds some of these runs."""
        folders = filter(None, [*self.journal_folders, self.project])
        return sorted({paused for each in folders if (paused := Steering(each).paused_in)})

    def version(self, summary: RunOverview) -> str:
        """A text that changes whenever the file of the run that `summary` lists does."""
        log = self._logs.get(summary.file)
        return str(log.stamp) if log else "gone"

    def open(self, summary: RunOverview) -> RecordedRun:
        """The whole run that `summary` lists."""
        path = _present_name(Path(summary.file))
        for run in islice(read_log(path, path in self.places, lambda _: None), summary.position, None):
            return run
        raise InputError("this run is no longer in its file", path)

    def _stamps(self) -> dict[str, Stamp]:
        if self.project and time.time() - self._searched_at > SEARCH_SECONDS:
            self._project_logs = logs_of_project(self.project)
            self._searched_at = time.time()
        files = [str(_present_name(Path(file))) for file in self._project_logs]
        for place in self.places:
            if place.is_dir():
                files += log_names_in(place)
            else:
                files.append(str(_present_name(place)))
        stamps = {}
        for file in files:
            with suppress(FileNotFoundError):
                stamps[file] = _stamp(file)
        return stamps

    def _read(self, path: Path, stamp: Stamp) -> IndexedLog:
        log = IndexedLog(stamp)
        name = _digest(str(path).removesuffix(".gz"))
        runs = read_log(path, path in self.places, lambda error: log.faults.append(str(error)))
        for position, run in enumerate(runs):
            key = name if run.guarded else f"{_digest(str(path))}-{position}"
            log.runs.append(summarise(run, key, position, stamp[0], self.guard))
        if not path.exists():  # it was renamed while it was read, which is no fault
            return IndexedLog(stamp)
        return log


def forget_removed_logs() -> None:
    """Drop the files that no longer exist from the saved indexes, which quote their tasks."""
    for saved in (home() / FOLDER).glob("*.json"):
        if logs := {file: log for file, log in _load(saved).items() if os.path.exists(file)}:
            _save(saved, logs)
        else:
            saved.unlink()


def _present_name(path: Path) -> Path:
    """A journal is renamed when its run ends."""
    return path if path.exists() else Path(f"{path}.gz")


def _stamp(file: str) -> Stamp:
    if file.endswith((".jsonl", ".json", ".gz")):  # most are, so they cost one system call
        status = os.stat(file)
        return status.st_mtime, status.st_size
    path = Path(file)
    # A database keeps its latest changes in a second file.
    parts = [part.stat() for part in (*path.rglob("*"), Path(f"{path}-wal")) if part.is_file()]
    parts.append(path.stat())
    return max(part.st_mtime for part in parts), sum(part.st_size for part in parts)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _save(saved: Path, logs: dict[str, IndexedLog]) -> None:
    rows = {
        file: [log.stamp, [{**vars(run), "questions": [], "unreceived": []} for run in log.runs]]
        for file, log in logs.items()
        if not log.faults  # the cause, such as a missing permission, may pass without a change to the file
    }
    write_atomically(saved, json.dumps({"format": FORMAT, "logs": rows}).encode())


def _load(saved: Path) -> dict[str, IndexedLog]:
    """An index that is missing or damaged is empty, and is made again."""
    try:
        logs = {}
        for file, ((written, size), runs) in json.loads(saved.read_bytes())["logs"].items():
            for fields in runs:
                for name, kind in (("fired", RuleAction), ("held", RuleAction), ("models", ModelShare)):
                    fields[name] = [kind(*values) for values in fields[name]]
            logs[file] = IndexedLog((written, size), [RunOverview(**fields) for fields in runs])
        return logs
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
