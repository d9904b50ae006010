"""One arm on its own: how often it succeeds, what it spends, and where it fails."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from guardrail.analysis.consistency import pass_at_k, pass_hat_k
from guardrail.experiments.results.trial import TaskKind, Trial
from guardrail.experiments.statistics import ByTask, Interval, critical, rate

STEADY_TRIALS = 5  # passes in a row, with no failure, after which a task may graduate
LARGEST_K = 10


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    sd: float
    p10: float
    median: float
    p90: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        if not (known := [value for value in values if value is not None]):
            return None
        sd = np.std(known, ddof=1) if len(known) > 1 else 0
        return cls(*map(float, (np.mean(known), sd, *np.percentile(known, [10, 50, 90]))))


@dataclass(frozen=True, slots=True)
class TaskResult:
    passes: int
    trials: int  # with a verdict
    kind: TaskKind


@dataclass(frozen=True, slots=True)
class Failures:
    """Counts of an arm's failed runs."""

    by_outcome: dict[str, int]
    by_last_step: dict[int, int]
    by_trouble: dict[str, int]
    by_trouble_step: dict[int, int]


@dataclass(frozen=True, slots=True)
class ArmSummary:
    name: str
    trials: int  # with a verdict; every figure below is over these
    passes: int
    errors: int
    ungraded: int
    retried: int
    success: Interval | None
    pass_at_k: dict[int, float]
    pass_hat_k: dict[int, float]
    steps: Spread | None
    tokens: Spread | None
    cost: Spread | None
    seconds: Spread | None
    tokens_per_solved: float | None
    cost_per_solved: float | None
    failures: Failures
    tasks: dict[str, TaskResult]
    graduates: list[str]


def summarise(name: str, trials: Sequence[Trial], reuses_runs: bool = False) -> ArmSummary:
    """`reuses_runs`: its trials of a task have attempts in common, so k of them are not k chances."""
    graded = [trial for trial in trials if trial.success is not None]
    failed = [trial for trial in graded if not trial.success]
    passes, errors = len(graded) - len(failed), sum(t.success is None and t.error is not None for t in trials)
    tasks = _task_results(trials)
    tried = [task for task in tasks.values() if task.trials]
    counts = ByTask(np.array([t.passes for t in tried], float), np.array([t.trials for t in tried], float))
    tokens, cost = Spread.of(t.tokens for t in graded), Spread.of(t.cost for t in graded)
    # Up to the median task's trials, so that a few tasks with many do not speak for the rest.
    ks = range(1, min(int(np.median(counts.sizes)), 1 if reuses_runs else LARGEST_K) + 1) if tried else ()
    return ArmSummary(
        name=name,
        trials=len(graded),
        passes=passes,
        errors=errors,
        ungraded=len(trials) - len(graded) - errors,
        retried=sum(trial.retried for trial in trials),
        success=rate(counts, critical()) if tried else None,
        pass_at_k={k: fmean(pass_at_k(t.trials, t.passes, k) for t in tried if t.trials >= k) for k in ks},
        pass_hat_k={k: fmean(pass_hat_k(t.trials, t.passes, k) for t in tried if t.trials >= k) for k in ks},
        steps=Spread.of(trial.steps for trial in graded),
        tokens=tokens,
        cost=cost,
        seconds=Spread.of(trial.seconds for trial in graded),
        tokens_per_solved=tokens.mean * len(graded) / passes if tokens and passes else None,
        cost_per_solved=cost.mean * len(graded) / passes if cost and passes else None,
        failures=Failures(
            dict(Counter(trial.outcome for trial in failed).most_common()),
            dict(Counter(sorted(trial.steps for trial in failed))),
            dict(Counter(trial.trouble for trial in failed if trial.trouble).most_common()),
            dict(Counter(sorted(trial.trouble_step for trial in failed if trial.trouble_step))),
        ),
        tasks=tasks,
        graduates=[
            task
            for task, result in tasks.items()
            if result.kind == "capability"
            and result.passes == result.trials >= STEADY_TRIALS
            and not reuses_runs
        ],
    )


def _task_results(trials: Iterable[Trial]) -> dict[str, TaskResult]:
    by_task: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        by_task[trial.task].append(trial)
    return {
        task: TaskResult(
            sum(bool(t.success) for t in own), sum(t.success is not None for t in own), own[0].kind
        )
        for task, own in by_task.items()
    }
