"""Lets a person steer live runs from another process, through files in the journal folder."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from guardrail.util.atomic import write_atomically

FOLDER = ".steering"
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Steering:
    """Both ends of the channel to the runs that write their journals in `journals`.

    A run is named by its journal's file, since runs may share an id.
    """

    journals: Path

    @property
    def paused(self) -> bool:
        return (self.journals / FOLDER / "paused").exists()

    def pause(self, paused: bool) -> None:
        """Hold every rule's action, or allow them again. Limits and `before` rules are not paused."""
        if paused:
            self._write(self.journals / FOLDER / "paused", {})
        else:
            (self.journals / FOLDER / "paused").unlink(missing_ok=True)

    def send(self, journal: Path, action: Literal["nudge", "stop"], text: str = "") -> None:
        """Leave a command for a run, which acts on it after its next step."""
        name = f"command-{time.time_ns()}-{secrets.token_hex(2)}.json"
        self._write(self._inbox(journal) / name, {"action": action, "text": text})

    def take(self, journal: Path) -> Iterator[tuple[str, str]]:
        """Remove and yield the commands for a run, oldest first, each as its action and its text."""
        for file in sorted(self._inbox(journal).glob("command-*.json")):
            content = file.read_bytes()
            file.unlink()
            command = json.loads(content)
            yield command["action"], command["text"]

    def ask(self, journal: Path, question: dict[str, Any], timeout: float) -> bool | None:
        """Post a question for a person, and wait for `answer`. None if the time runs out."""
        question_id, deadline = secrets.token_hex(8), time.time() + timeout
        asked, answered = (
            self._inbox(journal) / f"{kind}-{question_id}.json" for kind in ("question", "answer")
        )
        self._write(asked, {**question, "id": question_id, "deadline": deadline})
        try:
            while time.time() < deadline:
                with suppress(FileNotFoundError):
                    return json.loads(answered.read_bytes())["approved"] is True
                time.sleep(POLL_SECONDS)
            return None
        finally:
            asked.unlink(missing_ok=True)
            answered.unlink(missing_ok=True)

    def questions(self, journal: Path) -> list[dict[str, Any]]:
        """What a run is waiting to be told: each with `id`, `rule`, `reason`, `tool` and `arguments`."""
        found = []
        for file in self._inbox(journal).glob("question-*.json"):
            with suppress(FileNotFoundError):
                found.append(json.loads(file.read_bytes()))
        return [question for question in found if question["deadline"] > time.time()]

    def answer(self, journal: Path, question_id: str, approved: bool) -> bool:
        """Returns whether the run was still waiting."""
        waiting = any(question["id"] == question_id for question in self.questions(journal))
        if waiting:
            self._write(self._inbox(journal) / f"answer-{question_id}.json", {"approved": approved})
        return waiting

    def _inbox(self, journal: Path) -> Path:
        return self.journals / FOLDER / journal.name.removesuffix(".gz").removesuffix(".jsonl")

    def _write(self, file: Path, content: dict[str, Any]) -> None:
        (self.journals / FOLDER).mkdir(0o700, exist_ok=True)
        write_atomically(file, json.dumps(content).encode())
