"""Steps in, a Reading out."""

from collections.abc import Mapping
from functools import partial

from guardrail.errors import InputError
from guardrail.monitor.classifier import Classifier, RiskFunction, Score, Weights
from guardrail.monitor.features import Features
from guardrail.monitor.reading import Reading
from guardrail.monitor.symptoms import Symptoms
from guardrail.trajectory.step import Step


class Monitor:
    """Watches one run. Its readings depend on the steps seen so far, and on nothing else."""

    def __init__(self, classifier: Classifier, false_alarms: float = 0.1):
        self.threshold = classifier.threshold(false_alarms)
        model = classifier.model
        self._model = Score(model) if isinstance(model, Weights) else model
        self._features, self._symptoms = Features(), Symptoms()

    def observe(self, step: Step, final: bool | None = None) -> Reading:
        """For the symptoms, `final` overrides `step.final`. The risk depends on the step alone."""
        features = self._features.observe(step)
        symptoms = self._symptoms.observe(step, step.final if final is None else final)
        if not isinstance(self._model, Score):
            risk = checked_risk(self._model, features)
            return Reading(risk, risk > self.threshold, features, symptoms, terms=self._features.new_terms)
        risk = self._model.add(features, self._features.new_terms)
        explain = partial(self._model.reasons, features, self._model.mark())
        return Reading(risk, risk > self.threshold, features, symptoms, explain, self._features.new_terms)


def checked_risk(model: RiskFunction, features: Mapping[str, float]) -> float:
    risk = float(model(dict(features)))
    if not 0 <= risk <= 1:
        raise InputError(f"a classifier must return a risk from 0 to 1, not {risk}")
    return risk
