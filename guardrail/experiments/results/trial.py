"""One trial of one task in one arm. The answer is computed from these."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

TaskKind = Literal["capability", "regression"]


@dataclass(frozen=True, slots=True)
class Firing:
    """An intervention that was carried out."""

    step: int
    rule: str
    action: str


@dataclass(frozen=True, slots=True)
class Trial:
    """Its steps, tokens and cost are what the arm would spend alone, so they include shared steps."""

    arm: str
    task: str
    number: int  # trials of a task with the same number are a pair
    success: bool | None  # None: an infrastructure error, or no verdict yet. Never a failure.
    steps: int = 0  # executed, abandoned ones too
    tokens: int = 0  # the guard's own too
    cost: float | None = None  # in dollars
    seconds: float | None = None
    outcome: str = "finished"  # a few words that many trials share: "step limit", "stopped by stuck"
    fired: tuple[Firing, ...] = ()
    trouble: str | None = None  # the first symptom seen; in a first-release result it may be "alarm"
    trouble_step: int | None = None
    kind: TaskKind = "capability"
    error: str | None = None  # the infrastructure error that outlasted its retries
    retried: int = 0  # infrastructure errors that a retry got past
    estimated: bool = False  # some of its tokens, and so its cost, were guessed from the text

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Trial":
        """Raises pydantic's ValidationError, a ValueError. Unknown keys are ignored."""
        return _SCHEMA.validate_python(data)


_SCHEMA = TypeAdapter(Trial)
