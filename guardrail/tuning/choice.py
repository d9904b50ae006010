"""Choose a ladder, and measure that choice on tasks that had no part in it.

Each way of choosing is repeated without one fold of the tasks, and what it then picks is played on that fold.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from guardrail.analysis.statistics import Floats
from guardrail.experiments.statistics import Z_POWER, critical, mean_interval
from guardrail.report import Interval
from guardrail.tuning.ladders import Candidate, Ladder, Mask, Player, Rung, TaskResults
from guardrail.tuning.table import OutcomeTable

MIN_TASKS = 20  # with fewer, no change is recommended
SIMPLER_WITHIN = 1.645  # standard errors; a simpler ladder that is behind by less is chosen
# The folds share most of their training tasks, so their errors are correlated. Nadeau and Bengio's correction
# (2003) about doubles the variance. Without it, the intervals of a chosen policy cover 85% of the time.
CHOICE_WIDENING = 1.5
CHANGE_WIDENING = 1.25  # of the test for a change; without it, a tenth of pure noise gets one
_ROUNDING = 1e-9

Family = Callable[[Ladder], bool]
Progress = Callable[[Sequence[Mask]], Iterable[Mask]]


@dataclass(frozen=True)
class Goal:
    """Solve most for `max_cost` a task or, given the `value` of a solved task, earn most."""

    max_cost: float | None = None
    value: float | None = None

    def allows(self, cost: float) -> bool:
        return self.max_cost is None or cost <= self.max_cost * (1 + _ROUNDING)

    def score(self, success: Floats | float, cost: Floats | float) -> Floats:
        if self.value is None:
            return np.asarray(success)
        return np.asarray(self.value * success - cost)


class Choice(NamedTuple):
    """The ladder chosen on all tasks, and the results of choosing in that way on each fold left out."""

    ladder: Ladder
    held_out: TaskResults
    costs: Sequence[float]  # what the choice for each fold cost on the tasks that made it, then on all
    widening: float = CHOICE_WIDENING  # of its intervals


class Recommendation(NamedTuple):
    choice: Choice
    is_change: bool  # false where nothing beats the model in use or, if that is unknown, the best single one
    unproven: Choice | None = None  # what looked better, but not by enough
    tasks_needed: int | None = None  # in all, to tell whether it is


class CrossValidation:
    def __init__(self, table: OutcomeTable, progress: Progress = iter):
        self.table = table
        self.player = Player(table)
        tasks = table.tasks
        folds = min(tasks, 10 if tasks < 2000 else 5)
        fold = np.random.default_rng(0).permutation(tasks) % folds
        self.training: list[Mask] = [fold != left_out for left_out in range(folds)] + [np.ones(tasks, bool)]
        self.candidates = [self.player.search(mask) for mask in progress(self.training)]

    def choose(self, goal: Goal, family: Family = lambda ladder: True) -> Choice | None:
        """The best ladder of `family` for `goal`, or the cheapest if none is within its budget."""
        chosen = []
        for tasks, candidates in zip(self.training, self.candidates, strict=True):
            if not (own := [candidate for candidate in candidates if family(candidate.ladder)]):
                return None
            chosen.append(self._simplest_good(own, goal, tasks))
        played = self._left_out([self.player.play(candidate.ladder) for candidate in chosen[:-1]])
        return Choice(chosen[-1].ladder, played, [candidate.cost for candidate in chosen])

    def alone(self, model: str) -> Choice:
        """`model` with no guard."""
        ladder = Ladder((Rung(model),))
        played = self.player.play(ladder)
        costs = [played.cost[tasks].mean() for tasks in self.training]
        return Choice(ladder, played, costs, widening=1)

    def mix(self, costs: Sequence[float]) -> tuple[dict[str, float], TaskResults, TaskResults]:
        """The best random mix of two models for a choice's `costs`.

        Returns each model's share, the results of that mix, and those of choosing it on each fold left out.
        """
        names = list(self.table.models)
        success, cost = np.array([self.alone(name).held_out for name in names]).transpose(1, 0, 2)
        shares = [
            _best_mix(success[:, tasks].mean(axis=1), cost[:, tasks].mean(axis=1), budget)
            for tasks, budget in zip(self.training, costs, strict=True)
        ]
        *by_fold, own = (TaskResults(share @ success, share @ cost) for share in shares)
        named = {name: float(share) for name, share in zip(names, shares[-1], strict=True) if share}
        return named, own, self._left_out(by_fold)

    def recommend(self, goal: Goal, current: str | None) -> Recommendation:
        """The best ladder that is shown to beat both the best single model and the `current` one."""
        best = self.choose(goal)
        single = self.choose(goal, is_single)
        assert best and single
        # With few tasks a wide search is erratic, and a narrow one may still show a clear gain.
        narrow = (self.choose(goal, family) for family in (is_plain_retries, is_step_limit))
        options = [best, *(choice for choice in narrow if choice and goal.allows(choice.costs[-1]))]
        rivals = [single]
        if current:
            rivals.append(self.alone(current))
        rivals = [rival for rival in rivals if goal.allows(rival.costs[-1])]
        if not rivals:
            return Recommendation(best, is_change=True)
        for option in options:
            if not is_single(option.ladder) and all(self._beats(option, rival, goal) for rival in rivals):
                return Recommendation(option, is_change=True)

        kept = rivals[-1]
        if self._beats(single, kept, goal):
            kept = single
        if current and kept.ladder.rungs[0].model != current:
            return Recommendation(kept, is_change=True)
        if best.ladder == kept.ladder:
            return Recommendation(kept, is_change=False)
        seen = gain(goal, best.held_out, kept.held_out, CHANGE_WIDENING)
        if seen.value <= 0:
            return Recommendation(kept, False, best)
        # So many times the tasks would show a gain of that size four times in five.
        growth = ((seen.value - seen.low) / critical() * (critical() + Z_POWER) / seen.value) ** 2
        return Recommendation(kept, False, best, max(math.ceil(self.table.tasks * growth), MIN_TASKS))

    def at_budgets(self, budgets: int) -> list[Choice]:
        """The choices for that many budgets, from the cheapest model's cost up."""
        dearest = self.choose(Goal())
        assert dearest
        most = max(dearest.costs[-1], 1e-9)
        least = min(self.alone(model).costs[-1] for model in self.table.models)
        limits = np.geomspace(max(least, most / 1000), most, budgets)[:-1]
        return [*filter(None, (self.choose(Goal(max_cost=limit)) for limit in limits)), dearest]

    def frontier(self, choices: Iterable[Choice]) -> list[Choice]:
        """Those of `choices` that no other beats on both figures, cheapest first."""
        distinct = {choice.ladder: choice for choice in choices}.values()
        kept = [choice for choice in distinct if not any(self.dominates(other, choice) for other in distinct)]
        return sorted(kept, key=lambda choice: choice.costs[-1])

    def dominates(self, choice: Choice, rival: Choice) -> bool:
        """Whether, on all the tasks, `choice` solves more than `rival` at no more cost."""
        own, other = (self.player.play(each.ladder).success.mean() for each in (choice, rival))
        return bool(own > other + _ROUNDING and choice.costs[-1] <= rival.costs[-1])

    def _beats(self, choice: Choice, rival: Choice, goal: Goal) -> bool:
        lead = gain(goal, choice.held_out, rival.held_out, CHANGE_WIDENING)
        return self.table.tasks >= MIN_TASKS and lead.low > 0

    def _simplest_good(self, candidates: list[Candidate], goal: Goal, tasks: Mask) -> Candidate:
        def rank(candidate: Candidate) -> tuple[float, float]:
            return round(float(goal.score(candidate.success, candidate.cost)), 9), -candidate.cost

        allowed = sorted((each for each in candidates if goal.allows(each.cost)), key=rank)
        if not allowed:
            return min(candidates, key=lambda candidate: candidate.cost)
        best_by_complexity = {candidate.ladder.complexity: candidate for candidate in allowed}
        top = goal.score(*self.player.play(allowed[-1].ladder))[tasks]
        for _, candidate in sorted(best_by_complexity.items()):
            behind = top - goal.score(*self.player.play(candidate.ladder))[tasks]
            if behind.mean() <= SIMPLER_WITHIN * behind.std() / math.sqrt(len(behind)) + _ROUNDING:
                return candidate
        return allowed[-1]

    def _left_out(self, plays: Sequence[TaskResults]) -> TaskResults:
        """For each task, its result in the play that was chosen without it."""
        folds = [~tasks for tasks in self.training[:-1]]
        return TaskResults(*(np.select(folds, list(part)) for part in zip(*plays, strict=True)))


def is_single(ladder: Ladder) -> bool:
    return ladder.complexity == 1


def is_plain_retries(ladder: Ladder) -> bool:
    return len(ladder.rungs) > 1 and set(ladder.rungs) == {Rung(ladder.rungs[0].model)}


def is_step_limit(ladder: Ladder) -> bool:
    return len(ladder.rungs) == 1 and ladder.rungs[0].stop_after is not None


def gain(goal: Goal, played: TaskResults, rival: TaskResults, widening: float = 1) -> Interval:
    """How much better `played` is than `rival` for `goal`: in success, or in earnings a task."""
    return mean_interval(goal.score(*played) - goal.score(*rival), widening)


def _best_mix(success: Floats, cost: Floats, budget: float) -> Floats:
    """Each model's share of the tasks. At most two are above zero."""
    budget = max(budget, cost.min())
    extra = cost[None, :] - cost[:, None]  # of the second model over the first
    second_share = np.clip((budget - cost[:, None]) / np.where(extra > 0, extra, np.inf), 0, 1)
    second_share = second_share.round(9)  # or a model's own cost as the budget leaves a sliver for another
    solved = success[:, None] + second_share * (success[None, :] - success[:, None])
    solved[cost > budget * (1 + _ROUNDING)] = -1
    first, second = np.unravel_index(solved.argmax(), solved.shape)
    shares = np.zeros(len(cost))
    shares[first] += 1 - second_share[first, second]
    shares[second] += second_share[first, second]
    return shares
