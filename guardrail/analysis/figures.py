"""The figures of an analysis: how often runs pass, and how much the runs of one task agree."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low
from typing import Self

import numpy as np

from guardrail.analysis.effects import Effect, Suggestion, feature_effects, suggest
from guardrail.analysis.modes import Mode, failure_modes
from guardrail.analysis.runs import Profile, Profiler, SpooledRuns
from guardrail.analysis.states import COURSES, STAKES
from guardrail.analysis.statistics import PassCurves, mean_or_none, pass_curves, pass_hat_k
from guardrail.analysis.tasks import TaskRuns


@dataclass(frozen=True, slots=True)
class Correctness:
    runs: int
    passed: int
    failed: int
    unlabelled: int
    pass_rate: float | None  # the mean over tasks, which is pass@1
    cost_per_pass: float | None  # dollars for all labelled runs over the passes, if each has a cost


@dataclass(frozen=True, slots=True)
class Percentiles:
    p10: float
    median: float
    p90: float
    within_task: float | None  # a task's standard deviation over its mean, averaged


@dataclass(frozen=True, slots=True)
class Consistency:
    repeated: int  # tasks with two labelled runs or more; the next three add up to this
    always_pass: int
    always_fail: int
    mixed: int
    same_verdict: float | None  # the chance that two runs of a task get the same label
    final_states: float | None  # mean distinct final states of a task, where two or more runs record one
    steps: Percentiles | None
    tokens: Percentiles | None
    cost: Percentiles | None  # in dollars, of the runs that have one
    estimated: int  # runs whose tokens were guessed from their text


@dataclass(repr=False)
class Figures:
    """Each figure is computed on first use."""

    tasks: Sequence[TaskRuns]
    profiler: Profiler
    spool: SpooledRuns

    @cached_property
    def runs(self) -> list[Profile]:
        return [run for task in self.tasks for run in task.runs]

    @cached_property
    def by_agent(self) -> dict[str, Self]:
        """The same figures for each agent's runs alone. Sentences, tables and plots are made from these."""
        names = sorted({task.agent for task in self.tasks})
        if len(names) == 1:
            return {names[0]: self}
        return {name: replace(self, tasks=[t for t in self.tasks if t.agent == name]) for name in names}

    @cached_property
    def correctness(self) -> Correctness:
        labelled = [run for run in self.runs if run.success is not None]
        passed = sum(task.passes for task in self.tasks)
        costs = [run.cost for run in labelled if run.cost is not None]
        cost_per_pass = None
        if passed and len(costs) == len(labelled):
            cost_per_pass = sum(costs) / passed
        return Correctness(
            runs=len(self.runs),
            passed=passed,
            failed=len(labelled) - passed,
            unlabelled=len(self.runs) - len(labelled),
            pass_rate=mean_or_none(task.passes / task.labelled for task in self.tasks if task.labelled),
            cost_per_pass=cost_per_pass,
        )

    @cached_property
    def consistency(self) -> Consistency:
        repeated = [task for task in self.tasks if task.labelled > 1]
        ends = [task.states.final for task in self.tasks]
        return Consistency(
            repeated=len(repeated),
            always_pass=sum(task.passes == task.labelled for task in repeated),
            always_fail=sum(task.passes == 0 for task in repeated),
            mixed=sum(task.mixed for task in repeated),
            same_verdict=mean_or_none(
                pass_hat_k(task.labelled, task.passes, 2)
                + pass_hat_k(task.labelled, task.labelled - task.passes, 2)
                for task in repeated
            ),
            final_states=mean_or_none(len(set(states)) for states in ends if len(states) > 1),
            steps=self._spread(lambda run: run.steps),
            tokens=self._spread(lambda run: run.tokens),
            cost=self._spread(lambda run: run.cost),
            estimated=sum(run.estimated for run in self.runs),
        )

    @cached_property
    def curves(self) -> PassCurves:
        return pass_curves((task.labelled, task.passes) for task in self.tasks)

    @cached_property
    def level_curves(self) -> PassCurves:
        """The curves over the same tasks for every k: those with at least the usual number of runs."""
        depth = median_low([task.labelled for task in self.tasks if task.labelled > 1] or [1])
        counts = [(task.labelled, task.passes) for task in self.tasks if task.labelled >= depth]
        return pass_curves(counts, min(depth, 100))

    @cached_property
    def effects(self) -> list[Effect]:
        return feature_effects(self.tasks)

    @cached_property
    def modes(self) -> list[Mode]:
        return failure_modes(self.tasks, self.spool)

    @cached_property
    def pairs(self) -> dict[str, dict[str, int]]:
        """Pairs of runs of one task, by the course of their files and then by their labels."""
        total = sum((task.states.pairs for task in self.tasks), Counter[tuple[str, str]]())
        return {course: {stake: total[course, stake] for stake in STAKES} for course in COURSES}

    @cached_property
    def suggestions(self) -> list[Suggestion]:
        return suggest(self.effects, self.tasks, self.profiler.policy.false_alarms)

    def _spread(self, measure: Callable[[Profile], float | None]) -> Percentiles | None:
        groups = [np.array([v for v in map(measure, t.runs) if v is not None], float) for t in self.tasks]
        if not any(map(len, groups)):
            return None
        low, middle, high = np.percentile(np.concatenate(groups), [10, 50, 90]).tolist()
        within = mean_or_none(
            group.std(ddof=1) / group.mean() for group in groups if len(group) > 1 and group.any()
        )
        return Percentiles(low, middle, high, within)
