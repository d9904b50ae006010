"""What the monitor makes of a run after one step."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field


class OwnWords(str):
    """A detail that the guard wrote. A note quotes every other text, since it comes from the run."""


@dataclass(frozen=True, slots=True)
class Symptom:
    """A symptom that holds now."""

    since: int  # the first step of the trouble, counted from 1 along the surviving transcript
    details: Mapping[str, str | int] = field(default_factory=dict)  # values of its texts' placeholders


@dataclass(frozen=True, slots=True)
class Reading:
    risk: float
    alarm: bool
    features: Mapping[str, float]
    symptoms: Mapping[str, Symptom]  # only those that hold
    explain: Callable[[], tuple[str, ...]] = field(default=tuple, repr=False, compare=False)
    terms: Collection[str] = field(default=(), repr=False, compare=False)  # words first used in this step

    @property
    def reasons(self) -> tuple[str, ...]:
        """The few things that raise the risk most, in words."""
        return self.explain()
