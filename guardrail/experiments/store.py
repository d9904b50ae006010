"""An experiment's folder of results. A trial counts once its line is in trials.jsonl."""

import gzip
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from pydantic import TypeAdapter

from guardrail.errors import InputError, too_new
from guardrail.experiments.records import Recording, Result, Row
from guardrail.experiments.running.job import run_id
from guardrail.trajectory.journal import Journal
from guardrail.util.atomic import write_atomically
from guardrail.workspace.claim import try_lock

FORMAT = 1
_ROW = TypeAdapter(Row)
_SUFFIXES = {"artifacts": "json", "recordings": "json.gz", "journals": "jsonl.gz"}


class Store:
    """Lines are only ever added. A later line for a trial replaces the earlier ones."""

    def __init__(self, folder: Path):
        self.folder, self.rows = folder, dict[tuple[str, int, str], Row]()
        self._header, self._lines = folder / "experiment.json", folder / "trials.jsonl"
        self._writing = threading.Lock()
        self.fingerprint: dict[str, str] | None = self._read_header() if self._header.exists() else None
        self._whole = 0  # bytes of trials.jsonl before a line that a crash cut off
        if self.fingerprint and self._lines.exists():
            self._read_rows()

    def require(self, fingerprint: dict[str, str]) -> None:
        """Results of two definitions must never be mixed."""
        known = self.fingerprint if self.rows else None
        if changed := [part for part in known or () if known and known[part] != fingerprint.get(part)]:
            cause = f"the experiment's definition has changed since these results ({', '.join(changed)})"
            raise InputError(f"{cause}; change it back, or give a new folder with --out", self.folder)
        if not self.fingerprint and self.folder.exists() and any(self.folder.glob("[!.]*")):
            raise InputError("holds other files, and no experiment.json; give another --out", self.folder)

    def begin(self, fingerprint: dict[str, str]) -> None:
        self.require(fingerprint)
        write_atomically(
            self._header, json.dumps({"format": FORMAT, "definition": fingerprint}, indent=1).encode()
        )
        with self._lines.open("ab") as lines:
            lines.truncate(self._whole)

    def add(self, result: Result) -> None:
        row, recording = result.row, result.recording
        with self._writing:
            if result.artifact or result.journal:
                files = {
                    "artifacts": result.artifact if row.owner == row.trial.arm else None,
                    "recordings": recording and gzip.compress(json.dumps(vars(recording)).encode(), mtime=0),
                    "journals": result.journal,
                }
                for kind, content in files.items():
                    path = self.path(kind, row)
                    write_atomically(path, content) if content else path.unlink(missing_ok=True)
            self._label(row, self.rows.get(row.key))
            with self._lines.open("a") as lines:
                lines.write(json.dumps(_ROW.dump_python(row, exclude_defaults=True)) + "\n")
            self.rows[row.key] = row

    def path(self, kind: str, row: Row, arm: str | None = None) -> Path:
        task, number, arm = row.trial.task, row.trial.number, arm or row.trial.arm
        return self.folder / kind / arm / f"{run_id(task, number, arm)}.{_SUFFIXES[kind]}"

    def artifact(self, row: Row) -> bytes:
        content = (path := self.path("artifacts", row, row.owner)).read_bytes()
        if sha256(content).hexdigest() != row.sha256:
            raise InputError("does not match its hash in trials.jsonl: it was changed after the trial", path)
        return content

    def recording(self, row: Row) -> Recording | None:
        if not (path := self.path("recordings", row)).exists():
            return None
        return Recording.from_json(json.loads(gzip.decompress(path.read_bytes())))

    def _label(self, row: Row, known: Row | None) -> None:
        path, success = self.path("journals", row), row.trial.success
        if success is not None and success != (known and known.trial.success) and path.exists():
            journal = Journal(path.with_suffix(""))
            journal.add({"type": "label", "success": success})
            journal.flush()

    def _read_header(self) -> dict[str, str]:
        try:
            header = json.loads(self._header.read_bytes())
            if (version := header["format"]) <= FORMAT:
                return dict(header["definition"])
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
                    raise InputError(
                        "not a trial; delete the line to run it again", self._lines, number
                    ) from None
                self._whole += len(line)


@contextmanager
def open_store(folder: Path, fingerprint: dict[str, str]) -> Iterator[Store]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not (lock := try_lock(folder)):
        raise InputError("another `guardrail ab` is writing these results", folder)
    try:
        store = Store(folder)
        store.begin(fingerprint)
        yield store
    finally:
        lock.release()
