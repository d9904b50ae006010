"""Recorded runs, reduced to what a classifier sees of them."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from guardrail.analysis.statistics import Floats
from guardrail.errors import InputError
from guardrail.learning.loop_rules import LOOP_RULES
from guardrail.monitor.classifier import Classifier, Model, Score, Weights, fold_of
from guardrail.monitor.features import FEATURES
from guardrail.monitor.monitor import checked_risk
from guardrail.replay import score
from guardrail.rules.policy import Policy
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Kind
from guardrail.util.text import count

CUT_SHORT = "read only up to the first intervention"
Tools = Mapping[str, Kind] | None
_NO_CLASSIFIER = Classifier("none", lambda features: 0)  # each model to be compared gives its own risks


@dataclass(frozen=True, slots=True, eq=False)
class RunFeatures:
    task: str
    agent: str  # the harness and its language model
    model: str | None
    success: bool | None
    features: Floats  # a row a step, a column for each of FEATURES
    terms: tuple[tuple[str, ...], ...]  # for each step, the words and pairs that it used first
    loops: Mapping[str, int | None]  # where each baseline loop rule first fires

    @property
    def fold(self) -> int:
        return fold_of(self.task)

    def risks(self, model: Model) -> Floats:
        """The risk after each step, by the code that scores a live run."""
        rows = (dict(zip(FEATURES, row, strict=True)) for row in self.features.tolist())
        if isinstance(model, Weights):
            return np.array(list(map(Score(model).add, rows, self.terms)))
        return np.array([checked_risk(model, row) for row in rows])


class Tally(Counter[str]):
    """Runs that were left out or cut short, by the reason."""

    def add(self, what: str) -> None:
        self[what] += 1

    def notes(self) -> list[str]:
        return [f"{count(runs, 'run')} {what}." for what, runs in self.items()]


def agent_of(run: RecordedRun) -> str:
    return " / ".join(filter(None, (run.agent, run.model))) or "unnamed agent"


def task_of(run: RecordedRun, number: int) -> str:
    return run.task_id or f"#{number}"


def usable(run: RecordedRun, tally: Tally) -> bool:
    """A run that the guard stopped failed because of its alarm, and would only confirm it."""
    if run.guarded and run.guarded.stopped:
        tally.add("left out: stopped by the guard")
        return False
    if run.guarded and run.guarded.interventions:
        tally.add(CUT_SHORT)
    return True


def to_example(run: RecordedRun, number: int, tools: Tools = None) -> RunFeatures | None:
    """What the agent did on its own: the run up to its first intervention."""
    if run.guarded and run.guarded.interventions:
        path = run.guarded.path_to(min(run.guarded.interventions[0].step, len(run.guarded.steps)))
        run = replace(run, messages=[message for step in path for message in step.messages])
    if not run.messages:
        return None
    scored = score(run, Policy().model_copy(update={"tools": tools or {}}), _NO_CLASSIFIER)
    if not scored.steps:
        return None
    return RunFeatures(
        task=task_of(run, number),
        agent=agent_of(run),
        model=run.model,
        success=run.success,
        features=np.array(
            [[reading.features[name] for name in FEATURES] for reading in scored.readings], float
        ),
        terms=tuple(tuple(map(sys.intern, reading.terms)) for reading in scored.readings),
        loops={name: rule(scored.steps) for name, rule in LOOP_RULES.items()},
    )


def labelled_examples(runs: Iterable[RecordedRun], tally: Tally, tools: Tools = None) -> list[RunFeatures]:
    examples = []
    for number, run in enumerate(runs):
        if run.success is None:
            tally.add("left out: no label")
        elif run.guarded and run.guarded.steps and not run.messages:
            tally.add("left out: the journal holds numbers only, so only `calibrate` can use it")
        elif usable(run, tally):
            if example := to_example(run, number, tools):
                examples.append(example)
            else:
                tally.add("left out: no steps")
            if example and not run.task_id:
                tally.add("with no task id: each counts as its own task, so repeats inflate the figures")
    return examples


def require_outcomes(examples: Sequence[RunFeatures], fewest: int, purpose: str, tally: Tally) -> None:
    passed = sum(bool(example.success) for example in examples)
    if min(passed, len(examples) - passed) < fewest:
        have = f"{passed} passing and {len(examples) - passed} failing runs"
        cause = f"too little data to {purpose}: {have}, and it takes {fewest} of each."
        raise InputError(" ".join([cause, *tally.notes()]))


def by_agent(examples: Sequence[RunFeatures]) -> dict[str, list[int]]:
    """The places of each agent's runs."""
    places = defaultdict(list)
    for place, example in enumerate(examples):
        places[example.agent].append(place)
    return dict(sorted(places.items()))
