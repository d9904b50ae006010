"""An experiment's folder of results. A trial counts once its line is in trials.jsonl."""

import gzip
import json
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from guardrail import Stepped, __version__
from guardrail.errors import InputError, too_new
from guardrail.experiments.definition import digest
from guardrail.experiments.figures import Trial
from guardrail.experiments.packed import PackedChanges
from guardrail.trajectory.journal import append_to_journal
from guardrail.trajectory.messages import Json
from guardrail.trajectory.step import Usage
from guardrail.util.files import write_atomically
from guardrail.util.redaction import Redactor
from guardrail.workspace import try_lock

FORMAT = 1
NOT_STORED: Any = ...  # in place of what a whole agent returned, where that is not at hand
_SUFFIXES = {"artifacts": "json", "recordings": "json.gz", "journals": "jsonl.gz"}


class SharedStep(NamedTuple):
    """One step of an unguarded attempt, kept so that other arms need not pay for it again."""

    messages: list[Json]
    final: bool | None
    usage: tuple[Any, ...] | None  # the fields of a Usage
    seconds: float
    effects: Any

    def as_stepped(self) -> Stepped:
        return Stepped(self.messages, self.final, Usage(*self.usage) if self.usage else None)


@dataclass(frozen=True)
class Recording:
    opening: list[Json] = field(default_factory=list)
    steps: list[SharedStep] = field(default_factory=list)
    replies: dict[str, Json] = field(default_factory=dict)  # by request, for playback
    redacted: bool = False  # a key was taken out of the steps, so no arm can go on from them

    def to_bytes(self) -> bytes:
        """With keys taken out."""
        exact = json.loads(json.dumps(vars(self)))
        clean = Redactor().json(exact)
        clean["redacted"] |= (clean["opening"], clean["steps"]) != (exact["opening"], exact["steps"])
        return gzip.compress(json.dumps(clean).encode(), mtime=0)


@dataclass(frozen=True, slots=True)
class TrialRow:
    """A line of trials.jsonl: a trial, its grades, and the hash of the artifact that they are about."""

    trial: Trial
    owner: str | None = None  # the arm under which its files lie: the control's, if nothing fired
    sha256: str | None = None  # of its artifact
    shared: int = 0  # of its steps, those taken over from another arm
    output_tokens: int = 0
    graded: str | None = None  # a digest of the graders and the hidden files that gave the grades
    verdicts: dict[str, bool] = field(default_factory=dict)
    votes: tuple[bool, ...] = ()  # the rubric's samples
    detail: str = ""  # why it failed
    cache_tokens: tuple[int, int] = (0, 0)  # of its input: those read from a cache, and those written to one

    @property
    def key(self) -> tuple[str, int, str]:
        return self.trial.task, self.trial.number, self.trial.arm


@dataclass(frozen=True)
class TrialResult:
    """A row with its files. It holds their contents, since a worker may have no access to this disk."""

    row: TrialRow
    artifact: bytes | None = None  # the run, in the format of recorded runs, with the files that it changed
    recording: Recording | None = None
    journal: bytes | None = None
    # These two live only until the trial has been graded.
    returned: Any = NOT_STORED  # by a whole agent
    exact_files: PackedChanges | None = None  # as the agent left them, with any keys


_ROW = TypeAdapter(TrialRow)


def run_id(task: str, number: int, arm: str) -> str:
    """The id of one trial's run, which is also the name of its files."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", task)[:80]
    if name != task:  # two tasks may have been given the same name
        name += f"-{digest(task)[:6]}"
    return f"{arm}.{name}.{number}"


class Store:
    """Lines are only ever added. A later line for a trial replaces the earlier ones."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.rows: dict[tuple[str, int, str], TrialRow] = {}
        self._header = folder / "experiment.json"
        self._lines = folder / "trials.jsonl"
        self._writing = threading.Lock()
        self.fingerprint: dict[str, str] = {}
        self.inputs: dict[str, str] = {}  # see ExperimentPlan.inputs
        self.release: str | None = None  # of guardrail, which last ran trials here
        if self._header.exists():
            self._read_header()
        self._complete_bytes = 0  # bytes of trials.jsonl before a line that a crash cut off
        if self.fingerprint and self._lines.exists():
            self._read_rows()

    @property
    def has_work(self) -> bool:
        """Whether any trial ran to its end. Until one has, the user may mend anything."""
        return any(row.sha256 for row in self.rows.values())

    def require(self, fingerprint: dict[str, str], but: Collection[str] = ()) -> None:
        """Refuse a `fingerprint` that differs from that of the stored trials, `but` for those parts."""
        changed = [part for part, old in self.fingerprint.items() if old != fingerprint.get(part)]
        if self.has_work and (changed := [part for part in changed if part not in but]):
            cause = f"the experiment's definition has changed since these results ({', '.join(changed)})"
            raise InputError(f"{cause}; change it back, or give a new folder with --out", self.folder)
        if not self.fingerprint and self.folder.exists() and any(self.folder.glob("[!.]*")):
            raise InputError("holds other files, and no experiment.json; give another --out", self.folder)

    def begin(self, fingerprint: dict[str, str]) -> None:
        self.require(fingerprint)
        if not self.has_work:
            self.rows.clear()
            self.inputs.clear()
            self._complete_bytes = 0
        self.fingerprint = fingerprint
        self._write_header()
        with self._lines.open("ab") as lines:
            lines.truncate(self._complete_bytes)

    def update_inputs(self, update: Callable[[dict[str, str]], dict[str, str]]) -> None:
        with self._writing:
            if (inputs := update(self.inputs)) != self.inputs:
                self.inputs = inputs
                self._write_header()

    def add(self, result: TrialResult) -> None:
        row = result.row
        with self._writing:
            if result.artifact or result.journal:
                files = {"artifacts": None, "recordings": None, "journals": result.journal}
                if row.owner == row.trial.arm:
                    files["artifacts"] = result.artifact
                if result.recording:
                    files["recordings"] = result.recording.to_bytes()
                for kind, content in files.items():
                    path = self.path(kind, row)
                    if content:
                        write_atomically(path, content)
                    else:
                        path.unlink(missing_ok=True)
            success = row.trial.success
            known = self.rows.get(row.key)
            journal = self.path("journals", row)
            if success is not None and not (known and known.trial.success == success) and journal.exists():
                append_to_journal(journal, {"type": "label", "success": success})
            with self._lines.open("a") as lines:
                lines.write(json.dumps(_ROW.dump_python(row, exclude_defaults=True)) + "\n")
            self.rows[row.key] = row

    def path(self, kind: str, row: TrialRow, arm: str | None = None) -> Path:
        arm = arm or row.trial.arm
        return self.folder / kind / arm / f"{run_id(row.trial.task, row.trial.number, arm)}.{_SUFFIXES[kind]}"

    def artifact(self, row: TrialRow) -> bytes:
        path = self.path("artifacts", row, row.owner)
        content = path.read_bytes()
        if sha256(content).hexdigest() != row.sha256:
            raise InputError("does not match its hash in trials.jsonl: it was changed after the trial", path)
        return content

    def recording(self, row: TrialRow) -> Recording | None:
        if not (path := self.path("recordings", row)).exists():
            return None
        data = json.loads(gzip.decompress(path.read_bytes()))
        return Recording(**{**data, "steps": [SharedStep(*step) for step in data["steps"]]})

    def _write_header(self) -> None:
        header = {
            "format": FORMAT,
            "release": __version__,
            "definition": self.fingerprint,
            "inputs": self.inputs,
        }
        write_atomically(self._header, json.dumps(header, indent=1).encode())

    def _read_header(self) -> None:
        try:
            header = json.loads(self._header.read_bytes())
            if (version := header["format"]) <= FORMAT:
                self.fingerprint = dict(header["definition"])
                self.inputs = dict(header.get("inputs", {}))
                self.release = header.get("release")
                return
        except (ValueError, LookupError, TypeError):
            raise InputError("not the header of an experiment's results", self._header) from None
        raise InputError(too_new(version, FORMAT), self._header)

    def _read_rows(self) -> None:
        with self._lines.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    if line.strip():
                        row = _ROW.validate_python(json.loads(line))
                        self.rows[row.key] = row
                except ValueError:
                    cause = "not a trial; delete the line to run it again"
                    raise InputError(cause, self._lines, number) from None
                self._complete_bytes += len(line)
        # The first release counted an alarm as trouble, so its rows do not say which symptom came first.
        if any(row.trial.trouble == "alarm" for row in self.rows.values()):
            for key, row in self.rows.items():
                self.rows[key] = replace(row, trial=replace(row.trial, trouble=None, trouble_step=None))


@contextmanager
def open_store(folder: Path, fingerprint: dict[str, str]) -> Iterator[Store]:
    """Lock `folder`, and open it for the results of the definition with this `fingerprint`."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not (lock := try_lock(folder)):
        raise InputError("another `guardrail ab` is writing these results", folder)
    try:
        store = Store(folder)
        store.begin(fingerprint)
        yield store
    finally:
        lock.release()
