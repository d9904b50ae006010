"""Steps in, a Reading out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from guardrail.errors import InputError
from guardrail.monitor.classifier import Classifier, RiskFunction, Score, Weights
from guardrail.monitor.features import Features, snapshot
from guardrail.monitor.symptoms import Symptom, Symptoms
from guardrail.trajectory.step import Step

Counted = tuple[Mapping[str, float], Collection[str], Sequence[object]]  # features, new terms and counts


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


class Monitor:
    """Watches one run. Its readings depend on the steps seen so far, and on nothing else."""

    def __init__(self, classifier: Classifier, false_alarms: float = 0.1):
        self.threshold = classifier.threshold(false_alarms)
        self._model = classifier.model
        weights = self._model if isinstance(self._model, Weights) else Weights()
        self._score = Score(weights)
        self._features = Features()
        self._symptoms = Symptoms()

    def observe(self, step: Step, final: bool | None = None) -> Reading:
        """For the symptoms, `final` overrides `step.final`. The risk depends on the step alone."""
        if final is None:
            final = step.final
        return self._reading(self._symptoms.observe(step, final), self._count(step))

    def observe_all(self, steps: Sequence[Step]) -> list[Reading]:
        """The same as `observe` for each step. One kind of work at a time stays in the processor's cache."""
        symptoms = [self._symptoms.observe(step, step.final) for step in steps]
        counted = list(map(self._count, steps))
        return list(map(self._reading, symptoms, counted))

    def _count(self, step: Step) -> Counted:
        return self._features.observe(step), self._features.new_terms, snapshot(self._features.counts)

    def _reading(self, symptoms: Mapping[str, Symptom], counted: Counted) -> Reading:
        features, terms, counts = counted
        if not isinstance(self._model, Weights):
            risk = checked_risk(self._model, features)
            return Reading(risk, risk > self.threshold, features, symptoms, terms=terms)
        risk = self._score.add(features, terms)
        explain = partial(self._model.reasons, features, counts)
        return Reading(risk, risk > self.threshold, features, symptoms, explain, terms)


def checked_risk(model: RiskFunction, features: Mapping[str, float]) -> float:
    risk = float(model(dict(features)))
    if not 0 <= risk <= 1:
        raise InputError(f"a classifier must return a risk from 0 to 1, not {risk}")
    return risk
