"""The recorded runs as arrays: every model on the same tasks."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from guardrail.analysis.statistics import Floats
from guardrail.errors import InputError, unknown
from guardrail.experiments.outcomes import NO_VERDICT, KnownRun, VerdictSource, verdict_sources
from guardrail.monitor.classifier import Classifier
from guardrail.replay import score
from guardrail.rules.policy import Policy
from guardrail.util.text import count, first_few, shorten

MAX_MODELS = 100
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class StepCurves:
    """What a log knows of each step of a run."""

    risks: Floats
    spent: Floats  # the share of the run's cost so far


@dataclass(frozen=True)
class ModelRuns:
    """One model's runs, in the order of their tasks. Each array has a value for each run."""

    task: Indices
    success: Floats
    cost: Floats
    steps: Floats | None  # None unless every run has them
    curves: list[StepCurves] | None
    rejection: dict[VerdictSource, Floats]  # the chance of it
    verdict_cost: dict[VerdictSource, Floats]
    following: Indices  # the next run of the same task, in a circle
    repeats: int  # the runs that nearly every task has

    def by_task(self, values: Floats) -> Floats:
        """The mean of `values` over each task's runs."""
        if self.task[-1] + 1 == len(self.task):
            return values
        return np.bincount(self.task, values) / np.bincount(self.task)


@dataclass(frozen=True)
class OutcomeTable:
    tasks: int
    models: dict[str, ModelRuns]
    verdicts: list[VerdictSource]
    cost_unit: str  # "dollars" or, if no cost was recorded, "attempts"
    most_used: str | None  # the model behind most of the runs, if one clearly is


def build_table(
    known: Sequence[KnownRun],
    *,
    verdict: str | None,
    verdict_cost: float | None,
    models: Sequence[str],
    classifier: Classifier,
    notes: list[str],
) -> OutcomeTable:
    """Arrange the `known` runs. The other arguments are those of `tune`; `notes` gains what was assumed."""
    by_model: dict[str, dict[str, list[KnownRun]]] = defaultdict(lambda: defaultdict(list))
    for each in known:
        by_model[each.outcome.model][each.outcome.task].append(each)
    for name in models:
        if name not in by_model:
            raise InputError(unknown("model", name, by_model))
    names = sorted(set(models or by_model))
    priced = {each.outcome.model for each in known if each.outcome.cost is not None}.intersection(names)
    cost_unit = "dollars"
    if not priced:
        cost_unit = "attempts"
        notes.append(
            "No costs are recorded, so each attempt costs 1, and --max-cost and --value are in attempts."
            " For dollars, add a column `cost` to a CSV, or give --price for logs."
        )
    elif unpriced := [name for name in names if name not in priced]:
        notes.append(f"Left out for having no recorded cost: {_listed(unpriced)}.")
    names, tasks = _comparable({name: set(by_model[name]) for name in sorted(priced or names)}, notes)

    outcomes = [each.outcome for name in names for task in tasks for each in by_model[name][task]]
    verdicts = verdict_sources(verdict, outcomes)
    if not verdict:
        verdicts = [*verdicts, NO_VERDICT]
    if priced and (missing := sum(outcome.cost is None for outcome in outcomes)):
        notes.append(f"{count(missing, 'run')} had no recorded cost, and took the mean of the same model.")
    for source in verdicts:
        notes += source.notes(outcomes)
        if verdict_cost is None and all(source.cost(outcome) is None for outcome in outcomes):
            notes.append(
                "A verdict is counted as free. If a judge or a check costs money, give --verdict-cost."
            )
    if priced and (guessed := sum(bool(each.run and each.run.estimated) for each in known)):
        notes.append(
            f"The cost of {count(guessed, 'run')} is estimated from the text, and may be far too low."
        )
    arranged = _arranged([[by_model[name][task] for name in names] for task in tasks], verdicts)
    arrays = {
        name: _model_runs([task[index] for task in arranged], verdicts, verdict_cost, classifier)
        for index, name in enumerate(names)
    }
    (first, most), *others = Counter(each.outcome.model for each in known).most_common()
    most_used = None
    if first in names and not any(number * 2 > most for _, number in others):
        most_used = first
    return OutcomeTable(len(tasks), arrays, verdicts, cost_unit, most_used)


def _listed(names: Sequence[str]) -> str:
    """The first few of these models' `names`."""
    return first_few(names, 5, lambda name: shorten(name, 60) or "runs that name no model")


def _comparable(tasks: dict[str, set[str]], notes: list[str]) -> tuple[list[str], list[str]]:
    """Models and the tasks that all of them ran. Those that would cost too many tasks are left out."""
    widest, *others = sorted(tasks, key=lambda name: -len(tasks[name]))
    kept = [widest]
    common = tasks[widest]
    for name in others:
        shared = common & tasks[name]
        if len(shared) >= max(len(common) / 2, len(tasks[widest]) / 4, 2):
            kept.append(name)
            common = shared
    if left := [name for name in tasks if name not in kept]:
        notes.append(
            f"Left out for having run too few of the same tasks as {_listed([widest])}: {_listed(left)}."
            " Run them on those tasks, or name the models to compare with --model."
        )
    if lost := len(set().union(*(tasks[name] for name in kept)) - common):
        notes.append(f"Left out: {count(lost, 'task')} that not every model ran.")
    if len(kept) > MAX_MODELS:
        raise InputError(f"{len(kept):,} models are past the limit of {MAX_MODELS}; name some with --model")
    return sorted(kept), sorted(common)


def _arranged(tasks: list[list[list[KnownRun]]], verdicts: list[VerdictSource]) -> list[list[list[KnownRun]]]:
    """The runs of each task and model, in an order that depends on their results and not on names or rows."""

    def result(run: KnownRun) -> str:
        outcome = run.outcome
        judged = [(verdict.chance(outcome), verdict.cost(outcome)) for verdict in verdicts]
        return repr((outcome.success, outcome.cost, outcome.steps, judged))

    tasks = [[sorted(runs, key=result) for runs in task] for task in tasks]
    tasks.sort(key=lambda task: [list(map(result, runs)) for runs in task])
    shuffle = random.Random(0).shuffle  # a retry plays the next run, so they must not stay sorted by success
    for task in tasks:
        for runs in task:
            shuffle(runs)
    return tasks


def _model_runs(
    groups: list[list[KnownRun]],
    verdicts: list[VerdictSource],
    verdict_cost: float | None,
    classifier: Classifier,
) -> ModelRuns:
    known = [each for group in groups for each in group]
    outcomes = [each.outcome for each in known]
    sizes = np.array([len(group) for group in groups])
    following = np.arange(1, len(known) + 1)
    following[sizes.cumsum() - 1] -= sizes
    steps = [outcome.steps for outcome in outcomes]
    curves = None
    if all(each.run for each in known):
        # By weights that never saw the task, where the classifier was trained on it.
        scores = (score(run, Policy(), classifier.without(run.task_id)) for _, run in known if run)
        curves = [StepCurves(np.array(s.risk), np.array(s.spent) / max(s.spent[-1], 1)) for s in scores]
        steps = [len(curve.risks) for curve in curves]

    def cost_of(source: VerdictSource) -> Floats:
        if verdict_cost is not None and source != NO_VERDICT:
            return np.full(len(outcomes), verdict_cost)
        return _filled([source.cost(outcome) for outcome in outcomes], 0)

    return ModelRuns(
        task=np.repeat(np.arange(len(groups)), sizes),
        success=np.array([outcome.success for outcome in outcomes], float),
        cost=_filled([outcome.cost for outcome in outcomes], 1),
        steps=None if None in steps else np.array(steps, float),
        curves=curves,
        rejection={v: np.array([v.chance(outcome) or 0.0 for outcome in outcomes]) for v in verdicts},
        verdict_cost={source: cost_of(source) for source in verdicts},
        following=following,
        repeats=int(np.quantile(sizes, 0.1, method="lower")),
    )


def _filled(values: list[float | None], default: float) -> Floats:
    """Each unknown value becomes the mean of the others, or `default` if there are none."""
    mean = fmean([value for value in values if value is not None] or [default])
    return np.array([mean if value is None else value for value in values])
