"""Recorded runs, reduced to what a classifier sees of them."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from guardrail.errors import InputError
from guardrail.learning.loop_rules import first_firings
from guardrail.monitor.classifier import Model, Score, Weights, fold_of
from guardrail.monitor.features import FEATURES, Features
from guardrail.monitor.monitor import checked_risk
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Kind
from guardrail.util.text import count

CUT_SHORT = "read only up to the first intervention"
Floats = NDArray[np.float64]
Tools = Mapping[str, Kind] | None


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


@dataclass(slots=True)
class Tally:
    """Runs that were left out or cut short, and why."""

    counts: Counter[str] = field(default_factory=Counter)

    def add(self, what: str) -> None:
        self.counts[what] += 1

    def notes(self) -> list[str]:
        return [f"{count(runs, 'run')} {what}." for what, runs in self.counts.items()]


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
    if not (steps := run.unguided_steps(tools)):
        return None
    tracker, rows, terms = Features(), [], []
    for step in steps:
        features = tracker.observe(step)
        rows.append([features[name] for name in FEATURES])
        terms.append(tuple(map(sys.intern, tracker.new_terms)))
    task, table = task_of(run, number), np.array(rows, dtype=float)
    return RunFeatures(task, agent_of(run), run.model, run.success, table, tuple(terms), first_firings(steps))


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
        raise InputError(
            " ".join(
                [f"too little data to {purpose}: {have}, and it takes {fewest} of each.", *tally.notes()]
            )
        )


def by_agent(examples: Sequence[RunFeatures]) -> dict[str, list[int]]:
    """The places of each agent's runs."""
    places = defaultdict(list)
    for place, example in enumerate(examples):
        places[example.agent].append(place)
    return dict(sorted(places.items()))
