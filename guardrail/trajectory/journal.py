"""A run's journal: one JSON Lines file, compressed once the run ends."""

import gzip
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, too_new
from guardrail.trajectory.recorded import Guarded, Intervention, JournalStep, RecordedRun
from guardrail.trajectory.verdict import Verdict
from guardrail.util.atomic import atomic_path

FORMAT, MARK = 1, "guardrail_journal"
Record = dict[str, Any]


class Journal:
    """Records wait in memory until a write succeeds, so a disk that was full for a while loses none.

    A compressed `backup` of what was written is kept too, since an agent may delete the file.
    """

    def __init__(self, path: Path, backup: bytes = b""):
        self.path = path.with_name(path.name.removesuffix(".gz"))
        self.backup = bytearray(backup)
        self._written = 0  # bytes that the uncompressed file had after the last write
        self._waiting: list[bytes] = []

    @classmethod
    def create(cls, folder: str | os.PathLike[str], run_id: str, header: Record) -> "Journal":
        folder = Path(folder).expanduser().resolve()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"cannot be a folder of journals ({error.strerror})", folder) from None
        journal = cls(folder / f"{_stem(run_id)}.{secrets.token_hex(4)}.jsonl")
        journal.add({MARK: FORMAT, "type": "start", "run_id": run_id, **header})
        return journal

    @classmethod
    def resume(cls, path: Path, backup: bytes) -> "Journal":
        """A state of format 1 holds no backup, so it is taken from the file."""
        if not backup and path.is_file():
            backup = gzip.compress(path.read_bytes(), 1)
        return cls(path, backup)

    @property
    def compressed(self) -> Path:
        return self.path.with_name(f"{self.path.name}.gz")

    @property
    def files(self) -> list[Path]:
        """All the names that it goes by: live, while being compressed, and finished."""
        return [self.path, self.path.with_name(f".{self.path.name}.tmp"), self.compressed]

    def add(self, record: Record) -> None:
        self._waiting.append(json.dumps(record, default=str).encode() + b"\n")

    def flush(self) -> None:
        if not self._waiting:
            return
        finished, lines = self.compressed.exists(), b"".join(self._waiting)
        packed = gzip.compress(lines, 1)
        with open(self.compressed if finished else self.path, "ab", buffering=0, opener=_private) as file:
            size, content = file.tell(), packed if finished else lines
            if file.write(content) != len(content):
                file.truncate(size)
                raise OSError(f"no room for {self.path.name}")
        self._written = size + len(content)
        self.backup += packed
        self._waiting.clear()

    def restore_if_lost(self) -> bool:
        """Write the journal again if its file is gone or cut short, as after `git clean` or `git reset`."""
        intact = self.path.exists() and self.path.stat().st_size >= self._written
        if intact or self.compressed.exists() or (not self.backup and self.path.parent.is_dir()):
            return False
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Under its final name, so that `git stash pop` does not find a file in the way.
        with atomic_path(self.compressed, self.files[1]) as draft, open(draft, "wb", opener=_private) as file:
            file.write(self.backup)
        self.path.unlink(missing_ok=True)
        return True

    def compress(self) -> None:
        self.flush()
        if self.compressed.exists():
            self.path.unlink(missing_ok=True)
            return
        with (
            atomic_path(self.compressed, self.files[1]) as draft,
            self.path.open("rb") as lines,
            open(draft, "wb", opener=_private) as file,
            gzip.GzipFile("", "wb", 6, file) as packed,
        ):
            shutil.copyfileobj(lines, packed)
        self.path.unlink()

    def mend(self) -> None:
        """Drop a last line that a crash cut off, so that what is added starts a line of its own."""
        content = self.path.read_bytes() if self.path.exists() else b""
        if content and not content.endswith(b"\n"):
            os.truncate(self.path, content.rfind(b"\n") + 1)


def append_to_journal(file: Path, record: Record) -> None:
    """Add a person's `record` to the journal in `file`. Its time of writing stays that of the run's own."""
    journal = Journal(file)
    target = journal.compressed if journal.compressed.exists() else journal.path
    before = target.stat()
    journal.mend()
    journal.add(record)
    journal.flush()
    with suppress(OSError):  # only its owner may set a file's time
        os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def find_journals(place: Path) -> Iterator[tuple[Path, Record]]:
    """The journals in a folder, or the one in a file, each with its first record."""
    for file in [place] if place.is_file() else sorted(place.rglob("[!.]*.jsonl*")):
        try:
            with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
                header = json.loads(lines.readline(1_000_000))
        except (ValueError, EOFError, gzip.BadGzipFile, IsADirectoryError):
            continue
        if isinstance(header, dict) and is_journal(header):
            yield file, header


def is_journal(first_record: Mapping[str, Any]) -> bool:
    return MARK in first_record


def read_journal(records: Iterable[Record], source: str) -> RecordedRun:
    lines = iter(records)
    start = next(lines)
    if not isinstance(start[MARK], int) or start[MARK] > FORMAT:
        raise InputError(too_new(start[MARK], FORMAT), source, 1)
    steps: dict[int, Record] = {}
    decisions: list[Record] = []
    head, end, success = 0, {}, None
    for line, record in enumerate(lines, 2):
        kind = record.get("type")
        if kind == "step":
            # A run resumed from an earlier state takes its numbers again.
            head = record["number"]
            if not 0 <= record["parent"] < head <= len(steps) + 1:
                raise InputError(f"step {head} follows a step that the journal lacks", source, line)
            steps[head] = record
        elif kind == "decision":
            decisions.append(record)
        elif kind in ("fork_end", "retry_end"):
            ended = [d for d in decisions if f"{d['action']}_end" == kind and not d["held"]]
            ended[-1]["details"].update(record["details"])
        elif kind == "verdict":
            steps[record["number"]]["verdict"] = Verdict.from_stored(record)
        elif kind == "end":
            end = record
        elif kind == "label":
            success = record["success"]
        elif kind == "mark":
            for decision in decisions:
                same = all(decision[key] == record[key] for key in ("step", "rule", "action"))
                if same and decision["details"].get("call_id") == record.get("call_id"):
                    decision["details"]["marked_wrong"] = record["wrong"]
        head = record.get("head", head)
    surviving = set()
    while head:
        surviving.add(head)
        head = steps[head]["parent"]
    made = [
        Intervention(*(d[k] for k in ("step", "action", "rule", "reason", "details", "held")))
        for d in decisions
    ]
    guarded = Guarded(
        policy=start["policy"],
        classifier=start["classifier"],
        tools=start["tools"],
        held_out=start["held_out"],
        holdout=start["holdout"],
        steps=[_step(record, number in surviving) for number, record in steps.items()],
        interventions=[decision for decision in made if not decision.held],
        held=[decision for decision in made if decision.held],
        outcome=end.get("outcome"),
        stopped=bool(end.get("stopped_by")),
    )
    messages = [message for step in guarded.steps if step.survived for message in step.messages]
    return RecordedRun(
        messages + end.get("messages", []),
        success=success,
        tokens=end.get("tokens", guarded.steps[-1].tokens if steps else 0),
        cost=end.get("cost", guarded.steps[-1].cost if steps else None),
        estimated=any(record.get("estimated", "usage" not in record) for record in steps.values()),
        patch=end.get("patch"),
        source=source,
        guarded=guarded,
        agent=start["tags"].get("agent"),
        **{key: start[key] for key in ("run_id", "task_id", "model", "started", "tags")},
    )


def _step(record: Record, survived: bool) -> JournalStep:
    known = {key: record[key] for key in ("number", "parent", "risk", "alarm", "tokens", "elapsed", "files")}
    known |= {key: record.get(key) for key in ("model", "cost", "verdict")}
    known["symptoms"] = tuple(record.get("symptoms", ()))
    return JournalStep(messages=record.get("messages", []), survived=survived, **known)


def _stem(run_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:80]


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
