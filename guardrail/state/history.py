"""The steps that survive, with the monitor's reading of them."""

from collections.abc import Sequence
from dataclasses import replace

from guardrail import register
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.divergence import Divergence
from guardrail.monitor.monitor import Monitor, Reading
from guardrail.monitor.spend import Spend
from guardrail.monitor.symptoms import Symptom
from guardrail.rules.policy import Policy
from guardrail.rules.rule import built_in_symptoms, is_users_signal
from guardrail.trajectory.split import Span
from guardrail.trajectory.step import Step, Usage
from guardrail.trajectory.transcript import Checkpoint, Transcript

NO_READING = Reading(0.0, False, {}, {})  # before the first step, or when the monitor failed
_FAULTED = -1


class History(Transcript):
    """A reading depends on the steps alone, so after a rewind it is computed again from the rest."""

    def __init__(
        self,
        policy: Policy,
        classifier: Classifier,
        references: Sequence[Sequence[Step]] = (),
        path: Sequence[Checkpoint] = (Checkpoint(),),
    ):
        super().__init__(policy.tools, path)
        self.policy = policy
        self.classifier = classifier
        self.references = references
        self._features = {
            name: f for name, f in register.feature.named.items() if name in policy.signal_names
        }
        self._symptoms = {
            name: f for name, f in register.symptom.named.items() if name in policy.signal_names
        }
        self._no_symptoms = dict.fromkeys([*built_in_symptoms(), *self._symptoms], 0.0)
        self.threshold = classifier.threshold(policy.false_alarms)  # a live run may calibrate its own
        self._observed: int  # steps that the monitor has seen
        self._version: int  # of the transcript that they were on
        self._restart()

    def advance(self, span: Span, spend: Spend, usage: Usage | None = None, model: str | None = None) -> None:
        """Add a step, and count its tokens."""
        reply_size = sum(message.size for message in span.parsed[: span.replies])
        size = self.size + reply_size
        self.add(span, spend.steps + 1)
        spend.charge(usage or self.last.step.usage, size, reply_size, model)
        self.mark_final(None)

    def mark_final(self, final: bool | None) -> None:
        """Set whether the last step hands in the work. With None, its content decides."""
        last = self.last
        if final is None:
            final = last.is_answer or any(call.submits for call in last.step.calls)
        if final != last.final:
            self.path[-1] = replace(last, final=final)
            if self._observed == len(self.steps):  # the monitor has seen the step as it was
                self.version += 1

    @property
    def rewound(self) -> bool:
        """Whether steps have left the path since the last reading."""
        return self._version not in (self.version, _FAULTED)

    def read(self) -> Reading:
        if self._version != self.version:
            self._restart()
        while self._observed < len(self.steps):
            self._version = _FAULTED  # a monitor that raises half way is not used again
            depth = self._observed + 1
            self._reading = self._observe(depth)
            self.path[depth] = replace(self.path[depth], risk=self._reading.risk, alarm=self._reading.alarm)
            self._observed = depth
            self._version = self.version
        return self._reading

    def signals(self, reading: Reading, spend: Spend) -> dict[str, float]:
        """Every value that a rule can test. Without a reading, only the spend and `final`."""
        known = {**spend.signals(self.size), "final": float(self.last.final)}
        if reading is NO_READING:
            return known
        seen = dict.fromkeys(reading.symptoms, 1.0)
        return {
            **reading.features,
            **self._no_symptoms,
            **seen,
            **known,
            "risk": reading.risk,
            "alarm": reading.alarm,
        }

    def _restart(self) -> None:
        self._monitor = Monitor(self.classifier, self.policy.false_alarms)
        self._divergence = Divergence(self.references) if self.references else None
        self._reading = NO_READING
        self._observed = 0
        self._version = self.version

    def _observe(self, depth: int) -> Reading:
        checkpoint = self.path[depth]
        self._monitor.threshold = self.threshold
        reading = self._monitor.observe(checkpoint.step, checkpoint.final)
        if not (self._features or self._symptoms or self._divergence):
            return reading
        steps = self.steps[:depth]
        symptoms = {name: seen for name, seen in reading.symptoms.items() if not is_users_signal(name)}
        features = {name: float(feature(steps)) for name, feature in self._features.items()}
        if self._divergence:
            features["divergence"] = self._divergence.observe(checkpoint.step)
        for name, test in self._symptoms.items():
            if seen := test(steps):
                since = self._reading.symptoms.get(name, Symptom(depth)).since
                details = {"seen": seen} if isinstance(seen, str) else {}
                symptoms[name] = Symptom(since, details)
        return replace(reading, features={**reading.features, **features}, symptoms=symptoms)
