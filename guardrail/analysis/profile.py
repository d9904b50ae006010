"""What the analysis keeps in memory for a run: its moves and the monitor's figures, without its text."""

import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from guardrail import register
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.divergence import Move, move_of
from guardrail.monitor.monitor import Monitor
from guardrail.monitor.reading import Reading
from guardrail.monitor.spend import Spend, total_price
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.rules.policy import Policy
from guardrail.trajectory.dialects import parse_message
from guardrail.trajectory.patches import fingerprint
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import Span, steps_with_spans
from guardrail.trajectory.step import Step

FIRST_STEP = 5  # the first step at which a rule may act: rates mean little before it


@dataclass(slots=True)
class Profile:
    run_id: str
    task_id: str | None
    benchmark: str | None
    agent: str  # with its model
    success: bool | None
    cost: float | None
    steps: int = 0  # executed, abandoned ones too
    tokens: int = 0
    estimated: bool = False  # the tokens were guessed from the text, and so was a journal's cost
    moves: Sequence[Move] = ()
    numbers: Sequence[int] = ()  # of the steps in `moves`, where a journal has abandoned others
    risks: Sequence[float] = ()
    signals: Mapping[str, float] = field(default_factory=dict)  # at the end; a symptom, if it ever held
    peaks: Mapping[str, float] = field(default_factory=dict)  # each feature's highest, from FIRST_STEP on
    finals: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # its range over final steps
    states: Sequence[str] = ()  # the fingerprint of the files after each step, where a journal has it
    patch: str | None = None  # the fingerprint of the final patch
    journal: bool = False
    stopped: bool = False
    intervened: bool = False
    place: int = -1  # its index in SpooledRuns


@dataclass(frozen=True, slots=True)
class Profiler:
    """Reads a run as a guard with this policy would. It can be sent to another process."""

    policy: Policy
    classifier: Classifier
    registered: Mapping[str, register.Feature] = field(default_factory=lambda: dict(register.feature.named))

    def readings(self, steps: Sequence[Step]) -> Iterator[Reading]:
        return map(Monitor(self.classifier, self.policy.false_alarms).observe, steps)

    def __call__(self, run: RecordedRun) -> Profile:
        agent = " / ".join(name for name in (run.agent, run.model) if name)
        profile = Profile(run.run_id, run.task_id, run.benchmark, agent, run.success, run.cost)
        read = list(steps_with_spans(run.messages, run.tools_with(self.policy.tools)))
        steps = [step for step, _ in read]
        profile.steps, profile.tokens = len(steps), run.tokens or _tokens(run, read)
        counted = all(step.usage for step in steps)
        profile.estimated = run.estimated or not (run.tokens or counted)
        if run.cost is None and steps and counted and not run.guarded:
            profile.cost = total_price(run.model, (step.usage for step in steps), self.policy.prices)
        profile.patch = None if run.patch is None else fingerprint(run.patch)
        if steps:
            self._monitor(profile, steps)
        if guarded := run.guarded:
            surviving = [step for step in guarded.steps if step.survived]
            profile.journal, profile.steps = True, len(guarded.steps)
            profile.tokens = run.tokens or max((step.tokens for step in guarded.steps), default=0)
            profile.stopped, profile.intervened = guarded.stopped, bool(guarded.interventions)
            if len(steps) == len(surviving) < len(guarded.steps):
                profile.numbers = [step.number for step in surviving]
            if all(step.files is not None for step in surviving):
                profile.states = [sys.intern(step.files or "") for step in surviving]
        return profile

    def _monitor(self, profile: Profile, steps: Sequence[Step]) -> None:
        readings = list(self.readings(steps))
        settled = readings[FIRST_STEP - 1 :]

        def measured(number: int) -> dict[str, float]:
            own = {name: float(feature(steps[:number])) for name, feature in self.registered.items()}
            return {**readings[number - 1].features, **own, "risk": readings[number - 1].risk}

        seen = {name for reading in readings for name in reading.symptoms}
        profile.moves = [move_of(step) for step in steps]
        profile.risks = array("f", [reading.risk for reading in readings])
        profile.signals = {
            **measured(len(steps)),
            **{name: float(name in seen) for name in SYMPTOMS},
            "alarm": float(any(reading.alarm for reading in settled)),
        }
        finals = [measured(number) for number, step in enumerate(steps, 1) if step.final]
        profile.finals = {name: (min(values), max(values)) for name, values in _by_name(finals)}
        profile.peaks = {name: max(values) for name, values in _by_name([r.features for r in settled])}


def _by_name(rows: Sequence[Mapping[str, float]]) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Every row has the same names, in the same order."""
    return zip(rows[0] if rows else (), zip(*(row.values() for row in rows), strict=True), strict=True)


def _tokens(run: RecordedRun, read: Sequence[tuple[Step, Span]]) -> int:
    """The run's tokens. Without usage, each reply is charged for the whole context before it."""
    opening = run.messages[: len(run.messages) - sum(len(span.messages) for _, span in read)]
    spend, size = Spend(), sum(parse_message(message).size for message in opening)
    for step, span in read:
        sizes = [seen.size for seen in span.parsed]
        spend.charge(step.usage, size + sum(sizes[: span.replies]))
        size += sum(sizes)
    return spend.tokens
