"""Which signals go with passing, comparing runs only within a task so that task difficulty plays no part."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev
from typing import NamedTuple

import scipy

from guardrail import register
from guardrail.analysis.profile import Profile
from guardrail.analysis.significance import chances, holm, sign_test
from guardrail.analysis.tasks import TaskRuns
from guardrail.monitor.features import FEATURES
from guardrail.monitor.symptoms import SYMPTOMS

LEVEL = 0.01  # stricter than usual, since these findings become rules
HALF_LEVEL = 0.1  # one-sided, in each half of the tasks


@dataclass(frozen=True, slots=True)
class Effect:
    feature: str
    meaning: str
    effect: float  # the pass rate above a task's median minus that below it, averaged over tasks
    low: float | None  # of the 95% interval
    high: float | None
    tasks: int  # with both outcomes, in which the feature varies
    better: int  # of them, those in which the higher runs passed more often
    worse: int
    p: float
    halves: tuple[float | None, float | None]  # the effect in each half of the tasks
    replicates: bool
    corrected_p: float = 1.0
    held: bool = False


class _MedianSplit(NamedTuple):
    task_id: str
    difference: float
    chance_up: float  # that a difference other than 0 is a rise, if the feature means nothing


def meaning(signal: str) -> str:
    if signal in SYMPTOMS:
        return SYMPTOMS[signal].meaning
    return FEATURES.get(signal) or register.SIGNALS.get(signal) or "a registered feature"


def comparable(task: TaskRuns) -> list[Profile]:
    """A run that the guard stopped would only confirm the signal that stopped it."""
    return [run for run in task.runs if run.success is not None and run.signals and not run.stopped]


def feature_effects(tasks: Sequence[TaskRuns]) -> list[Effect]:
    """The effect of each signal: those that held up first, then by p value."""
    names = dict.fromkeys(name for task in tasks for run in comparable(task)[:1] for name in run.signals)
    mixed = [task for task in tasks if task.mixed]
    found = [effect for name in names if (effect := effect_of(name, mixed, _signal(name)))]
    effects = [
        replace(effect, corrected_p=p, held=p <= LEVEL and effect.replicates)
        for effect, p in zip(found, holm([effect.p for effect in found]), strict=True)
    ]
    return sorted(effects, key=lambda effect: (not effect.held, effect.p, effect.feature))


def effect_of(name: str, tasks: Iterable[TaskRuns], value: Callable[[Profile], float]) -> Effect | None:
    splits = [split for task in tasks if (split := _split(task, value))]
    if not splits:
        return None
    differences, n = [split.difference for split in splits], len(splits)
    mean = fmean(differences)
    # -1 and 1 are added to the sample, or a few tasks that agree would give an interval of zero width.
    margin = None
    if n > 1:
        margin = float(scipy.stats.t.ppf(0.975, n - 1)) * stdev([*differences, -1, 1]) / math.sqrt(n)
    # One task may come under several agents, and must not be in both halves.
    order = sorted({split.task_id for split in splits}, key=_shuffled)
    first = set(order[::2])
    halves = [[split for split in splits if (split.task_id in first) == side] for side in (True, False)]
    one, other = (fmean(split.difference for split in half) if half else None for half in halves)
    return Effect(
        feature=name,
        meaning=meaning(name),
        effect=mean,
        low=None if margin is None else max(mean - margin, -1),
        high=None if margin is None else min(mean + margin, 1),
        tasks=n,
        better=sum(difference > 0 for difference in differences),
        worse=sum(difference < 0 for difference in differences),
        p=min(2 * min(_tails(splits)), 1),
        halves=(one, other),
        replicates=all((half or 0) * mean > 0 for half in (one, other))
        and all(_tails(half)[mean > 0] <= HALF_LEVEL for half in halves),
    )


def _signal(name: str) -> Callable[[Profile], float]:
    return lambda run: run.signals[name]


def _shuffled(task_id: str) -> tuple[int, str]:
    return zlib.crc32(task_id.encode(errors="replace")), task_id


def _split(task: TaskRuns, value: Callable[[Profile], float]) -> _MedianSplit | None:
    runs = [run for run in comparable(task) if math.isfinite(value(run))]
    values, n, passes = [value(run) for run in runs], len(runs), sum(bool(run.success) for run in runs)
    if not 0 < passes < n or min(values) == max(values):
        return None
    middle, top = median(values), max(values)
    high = [bool(run.success) for run, v in zip(runs, values, strict=True) if v > middle or v == top]
    size, hits = len(high), sum(high)
    # By chance alone a rise is not 50% likely: if 9 of 10 runs pass, one run beats the rest 9 times in 10.
    each = chances(n, passes, size)
    up, down = each[passes * size // n + 1 :].sum(), each[: -(-passes * size // n)].sum()
    return _MedianSplit(task.task_id, (hits * n - passes * size) / (size * (n - size)), up / (up + down))


def _tails(splits: Sequence[_MedianSplit]) -> tuple[float, float]:
    moved = [split for split in splits if split.difference]
    return sign_test(sum(split.difference > 0 for split in moved), [split.chance_up for split in moved])
