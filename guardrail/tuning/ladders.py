"""Play a ladder of attempts on the record, and search all ladders for those worth their cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from guardrail.analysis.statistics import Floats
from guardrail.experiments.outcomes import NO_VERDICT, VerdictSource
from guardrail.tuning.table import Indices, ModelRuns, OutcomeTable

MAX_TRIES = 5  # of one model
STEP_LIMITS = (0.8, 0.95, 1.0)  # each lets this share of a model's passing runs finish
RISK_LIMITS = (0.8, 0.95)
Mask = NDArray[np.bool_]


class Rung(NamedTuple):
    """One attempt: its model, and where it is given up."""

    model: str
    stop_after: int | None = None
    stop_risk: float | None = None

    @property
    def stops(self) -> bool:
        return self.stop_after is not None or self.stop_risk is not None


@dataclass(frozen=True)
class Ladder:
    """Each rung runs if the one before was given up or rejected. The last one's work stands."""

    rungs: tuple[Rung, ...]
    verdict: VerdictSource = NO_VERDICT

    @cached_property
    def complexity(self) -> int:
        return len(self.rungs) + sum(rung.stops for rung in self.rungs)


class TaskResults(NamedTuple):
    """The expected success and cost of each task."""

    success: Floats
    cost: Floats


class Candidate(NamedTuple):
    """A ladder, with its means over the tasks that were searched."""

    ladder: Ladder
    success: float
    cost: float


class _RungOutcomes(NamedTuple):
    """Each array has a value for each run."""

    success: Floats  # as the last rung
    cost: Floats
    kept: Floats  # it succeeded, and was accepted
    moves_on: Floats


class Player:
    def __init__(self, table: OutcomeTable):
        self.table = table
        self._outcomes = lru_cache(512)(self._work_out)

    def play(self, ladder: Ladder) -> TaskResults:
        """`ladder` on every task. A second attempt by one model plays the task's next run."""
        success = np.zeros(self.table.tasks)
        cost = np.zeros(self.table.tasks)
        # For each model and run: the chance that its attempts so far all moved on, and this run is next.
        waiting: dict[str, Floats] = {}
        for position, rung in enumerate(ladder.rungs, 1):
            runs = self.table.models[rung.model]
            outcomes = self._outcomes(rung, ladder.verdict)
            own = waiting.pop(rung.model, np.ones(len(runs.task)))
            others = math.prod(self.table.models[model].by_task(part) for model, part in waiting.items())
            solved = outcomes.success if position == len(ladder.rungs) else outcomes.kept
            success += others * runs.by_task(own * solved)
            cost += others * runs.by_task(own * outcomes.cost)
            waiting[rung.model] = np.empty_like(own)
            waiting[rung.model][runs.following] = own * outcomes.moves_on
        return TaskResults(success, cost)

    def search(self, tasks: Mask) -> list[Candidate]:
        """Ladders that may be worth choosing, by their means over `tasks`. No other task is looked at.

        It has every ladder of one model. Of the others, it has those that no ladder of the same
        complexity beats on both success and cost.
        """
        models = self.table.models
        rungs = [rung for name, runs in models.items() for rung in _rungs_of(name, runs, tasks)]
        ladders = [Ladder((rung,)) for rung in rungs]
        for verdict in self.table.verdicts:
            ladders += _with_repeats(models, rungs, verdict)
            ladders += self._of_different_models(rungs, verdict, tasks)
        plays = map(self.play, ladders)
        return [
            Candidate(ladder, float(played.success[tasks].mean()), float(played.cost[tasks].mean()))
            for ladder, played in zip(ladders, plays, strict=True)
        ]

    def _of_different_models(self, rungs: list[Rung], verdict: VerdictSource, tasks: Mask) -> list[Ladder]:
        """Models run independently, so one matrix product scores all ladders with the same first rung."""
        means = [
            [self.table.models[rung.model].by_task(part)[tasks] for part in self._outcomes(rung, verdict)]
            for rung in rungs
        ]
        # A last row of zeros stands for no rung, so that ladders of two are scored with those of three.
        padded = np.pad(np.array(means, np.float32), ((0, 1), (0, 0), (0, 0)))
        success, cost, kept, moves_on = padded.transpose(1, 0, 2)
        moves_on[-1] = 1
        model = np.append(np.unique([rung.model for rung in rungs], return_inverse=True)[1], -1)
        complexity = np.array([1 + rung.stops for rung in rungs] + [0])
        second, last = np.nonzero(model[:, None] != model[None, :-1])

        places = []
        scores = []
        for first in range(len(rungs)):
            goes_on = np.flatnonzero(moves_on[first])
            reach = moves_on[:, goes_on] * moves_on[first, goes_on]
            totals = [
                before[first].sum() + (before @ moves_on[first])[:, None] + reach @ at_last[:, goes_on].T
                for before, at_last in ((kept, success), (cost, cost))
            ]
            block = np.column_stack([np.full(len(last), first), second, last])
            block = block[(model[second] != model[first]) & (model[last] != model[first])]
            score = np.column_stack([total[block[:, 1], block[:, 2]] for total in totals])
            best = _unbeaten(score, complexity[block].sum(axis=1))
            places.append(block[best])
            scores.append(score[best])
        found = np.concatenate(places)
        found = found[_unbeaten(np.concatenate(scores), complexity[found].sum(axis=1))]
        return [Ladder(tuple(rungs[at] for at in row if at < len(rungs)), verdict) for row in found]

    def _work_out(self, rung: Rung, verdict: VerdictSource) -> _RungOutcomes:
        runs = self.table.models[rung.model]
        finished, spent = _stopped(rung, runs)
        accepted = finished * (1 - runs.rejection.get(verdict, 0))
        cost = runs.cost * spent if self.table.cost_unit == "dollars" else runs.cost
        # To keep the best attempt, a live run asks for a verdict on the last one too.
        cost = cost + finished * runs.verdict_cost.get(verdict, 0)
        return _RungOutcomes(finished * runs.success, cost, accepted * runs.success, 1 - accepted)


def _stopped(rung: Rung, runs: ModelRuns) -> tuple[Floats, Floats]:
    """For each run: 1 if it ends before `rung` gives it up, and the share of its cost spent by then."""
    if not rung.stops or runs.steps is None:
        return np.ones(len(runs.task)), np.ones(len(runs.task))
    taken = np.minimum(runs.steps, rung.stop_after or math.inf)
    if not runs.curves:  # with only a total, every step is taken to cost the same
        share = np.divide(taken, runs.steps, where=taken > 0, out=np.ones_like(taken))
        return (taken == runs.steps).astype(float), share
    for at, curve in enumerate(runs.curves):
        if rung.stop_risk is not None and (above := np.flatnonzero(curve.risks > rung.stop_risk)).size:
            taken[at] = min(taken[at], above[0] + 1)
    spent = [curve.spent[int(step) - 1] for curve, step in zip(runs.curves, taken, strict=True)]
    return (taken == runs.steps).astype(float), np.array(spent)


def _rungs_of(model: str, runs: ModelRuns, tasks: Mask) -> list[Rung]:
    """The model with no stop, and with each stop that cuts a few of its passing runs on `tasks`."""
    rungs = [Rung(model)]
    seen = tasks[runs.task]
    passing = np.flatnonzero(seen & (runs.success > 0))
    if runs.steps is not None and passing.size:
        limits = np.quantile(runs.steps[passing], STEP_LIMITS, method="higher")
        rungs += [
            Rung(model, int(limit)) for limit in np.unique(limits) if 0 < limit < runs.steps[seen].max()
        ]
    if runs.curves and passing.size:
        peaks = [runs.curves[at].risks[:-1].max(initial=0) for at in passing]
        limits = np.ceil(np.quantile(peaks, RISK_LIMITS) * 100) / 100
        rungs += [Rung(model, stop_risk=float(limit)) for limit in np.unique(limits) if 0 < limit < 1]
    return rungs


def _with_repeats(
    models: dict[str, ModelRuns], rungs: Sequence[Rung], verdict: VerdictSource
) -> Iterator[Ladder]:
    """Plain retries, and ladders of three attempts in which one of two models tries twice."""
    for rung in rungs:
        if rung.stops or verdict != NO_VERDICT:
            for tries in range(2, min(models[rung.model].repeats, MAX_TRIES) + 1):
                yield Ladder((rung,) * tries, verdict)
    for twice, once in permutations(map(Rung, models), 2):
        if models[twice.model].repeats > 1 and verdict != NO_VERDICT:
            for order in ((twice, twice, once), (twice, once, twice), (once, twice, twice)):
                yield Ladder(order, verdict)


def _unbeaten(scores: NDArray[np.float32], groups: Indices) -> Indices:
    """The rows of (success, cost) that solve more than every cheaper row of their group."""
    order = np.argsort(scores[:, 1], kind="stable")
    best = [np.arange(0)]
    for group in np.unique(groups):
        rows = order[groups[order] == group]
        so_far = np.maximum.accumulate(scores[rows, 0])
        best.append(rows[np.diff(so_far, prepend=-1) > 0])
    return np.concatenate(best)
