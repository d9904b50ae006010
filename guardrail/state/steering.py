"""Lets a person steer live runs from another process, through JSON files in the journal folder."""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from guardrail.errors import InputError, too_new
from guardrail.trajectory.journal import journal_folders_of
from guardrail.util.files import state_folder, write_atomically
from guardrail.util.process import is_gone, started_by_agent, this_process

FORMAT = 1
MARK = "guardrail_steering"
FOLDER = ".steering"
POLL_SECONDS = 0.1
RECEIPT_SECONDS = 5  # how long a person waits for a run to take an answer


@dataclass(frozen=True)
class Steering:
    """Both ends of the channel to the runs that write their journals in `journals`.

    A run is named by its journal's file, since runs may share an id.
    """

    journals: Path

    @property
    def paused_in(self) -> Path | None:
        """The folder whose pause holds these runs: this one, one above it, or their project."""
        for folder in (self.journals, *self.journals.parents):
            if self._is_trusted(folder / FOLDER / "paused"):
                return folder
        for file in Path(state_folder(), "projects").glob("*.paused"):
            with suppress(FileNotFoundError):  # it has just been resumed
                project = Path(_read(file)["project"])
                if self.journals.is_relative_to(project) or self.journals in journal_folders_of(project):
                    return project
        return None

    @property
    def paused(self) -> bool:
        return self.paused_in is not None

    def pause(self, paused: bool, is_project: bool = False) -> None:
        """Hold every rule's action here and below, or allow them again. Limits and `before` rules go on.

        If the folder `is_project`, the pause is kept in the state folder, so that no file there changes.
        """
        own = self.journals / FOLDER / "paused"
        if paused:
            require_person()
            if is_project:
                _write(_project_pause(self.journals), {"project": str(self.journals)})
            else:
                _write(own, {})
        else:
            own.unlink(missing_ok=True)
            _project_pause(self.journals).unlink(missing_ok=True)

    def send(self, journal: Path, action: Literal["nudge", "stop"], text: str = "") -> None:
        """Leave a command for a run, which acts on it after its next step."""
        name = f"command-{time.time_ns()}-{secrets.token_hex(2)}.json"
        _write(self._inbox(journal) / name, {"action": action, "text": text})

    def take(self, journal: Path) -> Iterator[tuple[str, str]]:
        """Remove and yield the commands for a run, oldest first, each as its action and its text."""
        for file in self._files(journal, "command"):
            try:
                command = _read(file)
            finally:
                file.unlink()
            yield command["action"], command["text"]

    def unreceived(self, journal: Path) -> list[str]:
        """The action of each command that the run has not taken yet."""
        return [command["action"] for command in self._contents(journal, "command")]

    def ask(self, journal: Path, question: dict[str, Any], timeout: float, private: bool) -> bool | None:
        """Post a question for a person, and wait for `answer`. A stop is a refusal.

        Args:
            journal: The run's journal.
            question: What the person is shown.
            timeout: The seconds after which this returns None.
            private: The agent may be able to write in the journal folder, so the answer is taken only from
                the state folder.
        """
        deadline = time.time() + timeout
        posted = {
            **question,
            "id": secrets.token_hex(8),
            "asked": time.time(),
            "deadline": deadline,
            "private": private,
            "process": this_process(),
        }
        file = self._inbox(journal) / f"question-{posted['id']}.json"
        answer = self._answer_file(journal, posted)
        _write(file, posted)
        try:
            while time.time() < deadline:
                if "stop" in self.unreceived(journal):
                    return False
                with suppress(FileNotFoundError):
                    if self._is_trusted(answer):
                        approved = _read(answer)["approved"] is True
                        answer.unlink()  # the receipt; it fails if the answer has been withdrawn
                        return approved
                time.sleep(POLL_SECONDS)
            return None
        finally:
            file.unlink(missing_ok=True)

    def questions(self, journal: Path) -> list[dict[str, Any]]:
        """What a run is waiting to be told: each with `id`, `rule`, `reason`, `tool` and `arguments`."""
        waiting = [
            question
            for question in self._contents(journal, "question")
            if question["deadline"] > time.time() and not is_gone(question.get("process"))
        ]
        if waiting and "stop" in self.unreceived(journal):
            return []
        return waiting

    def answer(self, journal: Path, question_id: str, approved: bool) -> bool:
        """Returns whether the run received the answer. If it did not, the answer is withdrawn."""
        question = next((each for each in self.questions(journal) if each["id"] == question_id), None)
        if question is None:
            return False
        if approved:
            require_person(question.get("process"), question.get("client"), question.get("asked"))
        file = self._answer_file(journal, question)
        _write(file, {"approved": approved})
        deadline = time.time() + RECEIPT_SECONDS
        while file.exists() and time.time() < deadline:
            time.sleep(POLL_SECONDS / 4)
        try:
            file.unlink()
        except FileNotFoundError:
            return True
        return False

    def _inbox(self, journal: Path) -> Path:
        return self.journals / FOLDER / journal.name.removesuffix(".gz").removesuffix(".jsonl")

    def _answer_file(self, journal: Path, question: dict[str, Any]) -> Path:
        folder = Path(state_folder(), "answers") if question.get("private") else self._inbox(journal)
        return folder / Path(f"answer-{question['id']}.json").name

    def _is_trusted(self, file: Path) -> bool:
        """Whether it exists, and is no stranger's. Anyone may write in a folder such as /tmp."""
        try:
            owner = file.lstat().st_uid
            return owner in (os.getuid(), 0) or owner == self.journals.stat().st_uid
        except OSError:
            return False

    def _files(self, journal: Path, kind: str) -> list[Path]:
        return sorted(filter(self._is_trusted, self._inbox(journal).glob(f"{kind}-*.json")))

    def _contents(self, journal: Path, kind: str) -> Iterator[dict[str, Any]]:
        for file in self._files(journal, kind):
            with suppress(FileNotFoundError):  # the run has just taken it
                yield _read(file)


def require_person(guard: str | None = None, client: str | None = None, asked: float | None = None) -> None:
    """Refuse a command that a guarded agent gave. The arguments are those of `started_by_agent`."""
    if started_by_agent(guard, client, asked):
        raise InputError("a guarded agent started this command; only a person may give it")


def _project_pause(project: Path) -> Path:
    return Path(state_folder(), "projects", f"{hashlib.sha256(os.fsencode(project)).hexdigest()[:16]}.paused")


def _write(file: Path, content: dict[str, Any]) -> None:
    if file.parent.parent.name == FOLDER:
        file.parent.parent.mkdir(0o700, exist_ok=True)
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(file, json.dumps({MARK: FORMAT, **content}).encode())


def _read(file: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(file.read_bytes())
    version = content.pop(MARK, FORMAT)
    if version != FORMAT:
        raise InputError(too_new(version, FORMAT), file)
    return content
