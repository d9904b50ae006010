"""Correctness (how often runs pass) and consistency (how much the runs of one task agree)."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean

import numpy as np

from guardrail.analysis.profile import Profile
from guardrail.analysis.states import final_states
from guardrail.analysis.tasks import TaskRuns

MAX_K = 100


def pass_at_k(runs: int, passes: int, k: int) -> float:
    """The chance that at least one of k runs of a task passes, given `passes` of `runs`."""
    return 1 - pass_hat_k(runs, runs - passes, k)


def pass_hat_k(runs: int, passes: int, k: int) -> float:
    """The chance that all k runs of a task pass, given `passes` of `runs`."""
    if not (1 <= k <= runs and 0 <= passes <= runs):
        raise ValueError(f"cannot estimate k={k} from {passes} passes of {runs} runs")
    return comb(passes, k) / comb(runs, k)


def curves(
    counts: Iterable[tuple[int, int]], most: int = MAX_K
) -> tuple[dict[int, float], dict[int, float], dict[int, int]]:
    """Mean pass@k, mean pass^k, and the number of tasks in each mean, for k up to `most`.

    `counts` holds each task's runs and passes. A task counts for every k up to its number of runs.
    """
    tasks = Counter(counts)
    any_of, all_of, tasks_at_k = {}, {}, {}
    for k in range(1, min(max((runs for runs, _ in tasks), default=0), most, MAX_K) + 1):
        enough = [(runs, passes, times) for (runs, passes), times in tasks.items() if runs >= k]
        tasks_at_k[k] = sum(times for *_, times in enough)
        any_of[k] = sum(pass_at_k(runs, passes, k) * times for runs, passes, times in enough) / tasks_at_k[k]
        all_of[k] = sum(pass_hat_k(runs, passes, k) * times for runs, passes, times in enough) / tasks_at_k[k]
    return any_of, all_of, tasks_at_k


def agreement(runs: int, passes: int) -> float:
    """The chance that two runs of a task get the same verdict, given `passes` of `runs`."""
    return pass_hat_k(runs, passes, 2) + pass_hat_k(runs, runs - passes, 2)


@dataclass(frozen=True, slots=True)
class Correctness:
    runs: int
    passed: int
    failed: int
    unlabelled: int
    pass_rate: float | None  # the mean over tasks, which is pass@1
    cost_per_pass: float | None = None  # dollars for all labelled runs over the passes, if each has a cost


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
    same_verdict: float | None  # the chance that two runs of a task get one verdict
    final_states: float | None  # mean distinct final states of a task, where two or more runs record one
    steps: Percentiles | None
    tokens: Percentiles | None
    cost: Percentiles | None  # in dollars, of the runs that have one
    estimated: int = 0  # runs whose tokens were guessed from their text


def correctness(tasks: Sequence[TaskRuns]) -> Correctness:
    runs = sum(len(task.runs) for task in tasks)
    labelled, passed = sum(task.labelled for task in tasks), sum(task.passes for task in tasks)
    rate = _mean(task.passes / task.labelled for task in tasks if task.labelled)
    costs = [run.cost for task in tasks for run in task.runs if run.success is not None]
    cost_per_pass = sum(filter(None, costs)) / passed if passed and None not in costs else None
    return Correctness(runs, passed, labelled - passed, runs - labelled, rate, cost_per_pass)


def consistency(tasks: Sequence[TaskRuns]) -> Consistency:
    repeated = [task for task in tasks if task.labelled > 1]
    ends = ([state for state in final_states(task.runs) if state] for task in tasks)
    return Consistency(
        repeated=len(repeated),
        always_pass=sum(task.passes == task.labelled for task in repeated),
        always_fail=sum(task.passes == 0 for task in repeated),
        mixed=sum(task.mixed for task in repeated),
        same_verdict=_mean(agreement(task.labelled, task.passes) for task in repeated),
        final_states=_mean(len(set(states)) for states in ends if len(states) > 1),
        steps=_spread(tasks, lambda run: run.steps),
        tokens=_spread(tasks, lambda run: run.tokens),
        cost=_spread(tasks, lambda run: run.cost),
        estimated=sum(run.estimated for task in tasks for run in task.runs),
    )


def _spread(tasks: Sequence[TaskRuns], measure: Callable[[Profile], float | None]) -> Percentiles | None:
    groups = [np.array([v for v in map(measure, task.runs) if v is not None], float) for task in tasks]
    if not any(map(len, groups)):
        return None
    low, middle, high = np.percentile(np.concatenate(groups), [10, 50, 90]).tolist()
    return Percentiles(
        low, middle, high, _mean(g.std(ddof=1) / g.mean() for g in groups if len(g) > 1 and g.any())
    )


def _mean(values: Iterable[float]) -> float | None:
    known = list(values)
    return fmean(known) if known else None
