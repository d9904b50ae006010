"""What a trial leaves behind."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guardrail.experiments.agents.model import Json
from guardrail.experiments.results.trial import Trial


class Taped(NamedTuple):
    """One step of an unguarded attempt, kept so that other arms need not pay for it again."""

    messages: list[Json]
    final: bool | None
    usage: tuple[int, int] | None
    seconds: float
    effects: Any


@dataclass(frozen=True)
class Recording:
    opening: list[Json] = field(default_factory=list)
    steps: list[Taped] = field(default_factory=list)
    replies: dict[str, Json] = field(default_factory=dict)  # by request, for playback

    @classmethod
    def from_json(cls, data: Json) -> "Recording":
        return cls(data["opening"], [Taped(*step) for step in data["steps"]], data["replies"])


@dataclass(frozen=True, slots=True)
class Row:
    """A trial, with what ties its verdict to its files."""

    trial: Trial
    owner: str | None = None  # the arm under which its files lie: the control's, if nothing fired
    sha256: str | None = None  # of its artifact
    shared: int = 0  # of its steps, those taken over from another arm
    output_tokens: int = 0
    graded: str | None = None  # a digest of the graders and the hidden files that gave the verdicts
    verdicts: dict[str, bool] = field(default_factory=dict)
    votes: tuple[bool, ...] = ()  # the rubric's samples
    detail: str = ""  # why it failed

    @property
    def key(self) -> tuple[str, int, str]:
        return self.trial.task, self.trial.number, self.trial.arm


@dataclass(frozen=True)
class Result:
    """A row with its files. They travel as values, since a worker may share no disk with us."""

    row: Row
    artifact: bytes | None = None  # the run, in the format of recorded runs, with the files that it changed
    recording: Recording | None = None
    journal: bytes | None = None
