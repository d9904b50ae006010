"""Steps in, a Reading out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from guardrail.errors import InputError
from guardrail.monitor.classifier import Classifier, RiskFunction, Score, Weights
from guardrail.monitor.features import Features, LateVerdicts, snapshot
from guardrail.monitor.file_symptoms import (
    File,
    SeenFiles,
    Tampering,
    Verification,
    WastedOrientation,
    WrongFile,
    edit_thrash,
    note_read,
    tests_dropped,
)
from guardrail.monitor.symptoms import (
    SYMPTOMS,
    ErrorStreak,
    Loop,
    OwnWords,
    Symptom,
    claim_of_success,
    fault_in,
    promise_of_more,
)
from guardrail.trajectory.acts import Change, changes_of, output_of, show
from guardrail.trajectory.acts.act import failure_line
from guardrail.trajectory.step import Call, Step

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


class Symptoms:
    """The symptoms of one run."""

    def __init__(self) -> None:
        self._number = 0
        self._files = SeenFiles()
        self._verdicts = LateVerdicts()
        self._loop = Loop()
        self._errors = ErrorStreak()
        self._tests = Verification()
        self._tampering = Tampering()
        self._orientation = WastedOrientation(self._files)
        self._target = WrongFile(self._files)

    def observe(self, step: Step, final: bool) -> dict[str, Symptom]:
        """Those that hold after this step, in the order of SYMPTOMS."""
        self._number += 1
        number = self._number
        step = self._verdicts.resolve(step)
        if step.prompt:
            self._target.read_prompt(step.prompt)
            self._tampering.unread_prompts.append(step.prompt)
        failure_before = self._tests.failure
        changes = []
        for call in step.calls:
            changes += self._take(call)

        found = {
            "loop": self._loop.observe(step, number),
            "error_streak": self._errors.observe(step, number),
            "wasted_orientation": self._orientation.observe(step, number),
            "untested_edits": self._tests.untested_edits(final),
        }
        if changes:
            found["edit_thrash"] = edit_thrash(changes, number)
            found["wrong_file"] = self._target.observe([file for file, _ in changes], number)
            dropped = tests_dropped(changes, number)
            found["tests_dropped"] = dropped
            found["test_tampering"] = self._tampering.weakened(changes, failure_before, number) or dropped
        if final and (failure := self._tests.failure):
            since = self._tests.failing_since
            line = failure_line(output_of(failure.result or ""))
            found["failing_at_finish"] = Symptom(since, {"last_call": show(failure), "seen": line})
            if claim := claim_of_success(step):
                found["false_success"] = Symptom(since, {"last_call": show(failure), "seen": claim})
        if final and (promise := promise_of_more(step)):
            found["promised_more"] = Symptom(number, {"seen": promise})
        if fault := fault_in(step):
            found["broken_reply"] = Symptom(number, {"seen": OwnWords(fault)})
            if not step.calls:  # nothing ran, so no result was repeated
                del found["loop"]
        if not any(found.values()):
            return {}
        return {name: symptom for name in SYMPTOMS if (symptom := found.get(name))}

    def _take(self, call: Call) -> list[tuple[File, Change]]:
        """Learn what a call shows of the files, and give the changes that it made."""
        changes = []
        for change in changes_of(call):
            changes.append((self._files.changed_by(change), change))
        self._tests.take(call, changes, self._number)
        if call.failed and (call.ran_tests or call.kind == "run"):
            self._target.read_paths(call.result or "")
        if call.ran_tests or (call.kind in ("read", "search") and not call.failed):
            for file in map(self._files.get, call.files):  # so that overwriting it later is no creation
                if call.kind == "read" and len(call.files) == 1:
                    text = output_of(call.result or "")
                    note_read(file, text)
                    if not file.changed and file.first_read is None:
                        file.first_read = hash(text.strip("\n"))
        return changes


def checked_risk(model: RiskFunction, features: Mapping[str, float]) -> float:
    risk = float(model(dict(features)))
    if not 0 <= risk <= 1:
        raise InputError(f"a classifier must return a risk from 0 to 1, not {risk}")
    return risk
