"""A run's journal: one JSON Lines file, compressed once the run ends."""

import gzip
import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.util.files import atomic_path, project_of, state_folder, write_atomically
from guardrail.util.process import this_process

FORMAT = 1
MARK = "guardrail_journal"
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
            _make_folder(folder)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"cannot be a folder of journals ({error.strerror})", folder) from None
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:80]
        journal = cls(folder / f"{stem}.{secrets.token_hex(4)}.jsonl")
        journal.add({MARK: FORMAT, "type": "start", "run_id": run_id, "process": this_process(), **header})
        _list_folder(folder, header.get("project", ""))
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
        content = b"".join(self._waiting)
        packed = gzip.compress(content, 1)
        target = self.path
        if self.compressed.exists():  # the run has ended
            target = self.compressed
            content = packed
        with open(target, "ab", buffering=0, opener=_private) as file:
            size = file.tell()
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
    files = [place] if place.is_file() else sorted(place.rglob("[!.]*.jsonl*"))
    for file in files:
        opener = gzip.open if file.suffix == ".gz" else open
        try:
            with opener(file, "rb") as lines:
                header = json.loads(lines.readline(1_000_000))
        except (ValueError, EOFError, gzip.BadGzipFile, IsADirectoryError):
            continue
        if isinstance(header, dict) and is_journal(header):
            yield file, header


def is_journal(first_record: Mapping[str, Any]) -> bool:
    return MARK in first_record


def journal_folders_of(project: Path) -> list[Path]:
    """The folders outside `project` in which its runs have written journals."""
    try:
        lines = _folder_list(str(project)).read_bytes().splitlines()
    except OSError:
        return []
    return [folder for line in lines if (folder := Path(os.fsdecode(line))).is_dir()]


def _make_folder(folder: Path) -> None:
    """Git is told to ignore a new folder, so that the agent does not commit its own journal."""
    if not folder.is_dir():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if any((parent / ".git").exists() for parent in folder.parents):
            (folder / ".gitignore").write_text("*\n", encoding="utf-8")


def _list_folder(folder: Path, project: str) -> None:
    """Note a folder for `journal_folders_of`. An experiment's temporary workspace is no project."""
    if project != project_of(".") or folder.is_relative_to(project):
        return
    known = journal_folders_of(Path(project))
    if folder not in known:
        with suppress(OSError):
            _folder_list(project).parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(_folder_list(project), b"\n".join(map(os.fsencode, [*known[-100:], folder])))


def _folder_list(project: str) -> Path:
    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
    return Path(state_folder(), "projects", f"{digest}.folders")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
