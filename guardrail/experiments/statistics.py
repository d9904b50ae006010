"""Confidence intervals clustered by task, and the power of an experiment.

A t interval on the tasks' differences collapses to a point when no pair disagrees, which is the usual
state of a rule that seldom fires. These are score intervals instead: each candidate value is tested
with the variance that the tasks would have if it were true. With one trial a task they are Wilson's
interval for a rate, and Tango's for a paired difference.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy

from guardrail.analysis.statistics import Floats
from guardrail.report import Interval

ALPHA = 0.05
Z_POWER = NormalDist().inv_cdf(0.8)
DISAGREEMENT = 0.35  # how often two separate attempts at one task are taken to end differently
SHARED_EFFECT = 0.1  # the correlation taken between the differences in two trials of one task


@dataclass(frozen=True, slots=True)
class ByTask:
    """For each task, the sum of some figure over its trials, and how many trials that is."""

    totals: Floats
    sizes: Floats

    @classmethod
    def of(cls, tasks: Iterable[list[float]]) -> "ByTask":
        totals, sizes = np.array([(sum(task), len(task)) for task in tasks], dtype=float).T
        return cls(totals, sizes)

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.sizes.sum())

    @property
    def residuals(self) -> Floats:
        """Each task's contribution to the error of the mean. Their squares add up to its variance."""
        return np.asarray((self.totals - self.mean * self.sizes) / self.sizes.sum())


def critical(comparisons: int = 1) -> float:
    """The z at which that many intervals all hold together 95% of the time (Bonferroni)."""
    return NormalDist().inv_cdf(1 - ALPHA / 2 / comparisons)


def rate(passes: ByTask, z: float) -> Interval:
    return _score_interval(passes, 0, 1, z)


def paired_difference(arm: ByTask, control: ByTask, z: float, can_gain: bool = True) -> Interval:
    """The difference of two pass rates, where both sides hold the same trials of the same tasks."""
    gains = ByTask(arm.totals - control.totals, arm.sizes)
    # Bound the difference on a task outside the sample: 1, or less if repeats are seen to vary.
    varying = np.sum((control.totals % control.sizes > 0) | (arm.totals % arm.sizes > 0))
    unseen = abs(gains.mean) + min(arm.sizes.mean(), 1 + varying) ** -0.5
    reach = min(1.0, max(unseen, np.abs(gains.totals / gains.sizes).max()))
    return _score_interval(gains, -reach, reach if can_gain else 0, z)


def unpaired_difference(arm: ByTask, control: ByTask, z: float) -> Interval:
    """Newcombe's interval. Both sides list the same tasks, with size 0 where a side has no trial."""
    first = rate(arm, z)
    second = rate(control, z)
    scale = math.sqrt((arm.residuals @ arm.residuals) * (control.residuals @ control.residuals))
    shared = np.sum((arm.sizes > 0) & (control.sizes > 0))
    correlation = 0.0
    if scale:  # a few shared tasks correlate strongly by chance, so their correlation is discounted
        correlation = float(arm.residuals @ control.residuals / scale * shared / (shared + 4))
    # Half of Yates's correction: without it, ten held-out runs give a false finding too often.
    coarse = 0.25 / float(min(arm.sizes.sum(), control.sizes.sum()))

    def margin(a: float, b: float) -> float:
        return math.sqrt(a * a + b * b - 2 * correlation * a * b) + coarse

    value = first.value - second.value
    below = margin(first.value - first.low, second.high - second.value)
    above = margin(first.high - first.value, second.value - second.low)
    return Interval(value, max(value - below, -1), min(value + above, 1))


def relative_change(arm: ByTask, control: ByTask, comparisons: int = 1) -> Interval | None:
    """One mean over the other, less 1: a t interval on the logarithm. It needs two tasks a side."""
    tasks = min(np.count_nonzero(arm.sizes), np.count_nonzero(control.sizes))
    if tasks < 2 or arm.mean <= 0 or control.mean <= 0:
        return None
    residuals = arm.residuals / arm.mean - control.residuals / control.mean
    error = math.sqrt(residuals @ residuals * tasks / (tasks - 1))
    factor = math.exp(min(scipy.special.stdtrit(tasks - 1, 1 - ALPHA / 2 / comparisons) * error, 50))
    ratio = arm.mean / control.mean
    return Interval(ratio - 1, ratio / factor - 1, ratio * factor - 1)


def mean_interval(values: Floats, widening: float = 1) -> Interval:
    """The t interval of the mean of `values`, one for each of two or more tasks, times `widening`."""
    error = widening * values.std(ddof=1) / math.sqrt(len(values))
    mean = float(values.mean())
    margin = float(scipy.special.stdtrit(len(values) - 1, 1 - ALPHA / 2) * error)
    return Interval(mean, mean - margin, mean + margin)


def cost_interval(costs: Floats, widening: float = 1) -> Interval:
    """The same on the logarithm of the mean, since a few tasks cost far more than the rest."""
    plain = mean_interval(costs, widening)
    if not plain.value:
        return Interval(0.0, 0.0, 0.0)
    factor = math.exp((plain.high - plain.value) / plain.value)
    return Interval(plain.value, plain.value / factor, plain.value * factor)


def boundary(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """The last value, going from `inside` to `outside`, of which something holds."""
    for _ in range(30):
        middle = (inside + outside) / 2
        if holds(middle):
            inside = middle
        else:
            outside = middle
    return inside


def _score_interval(sample: ByTask, least: float, most: float, z: float) -> Interval:
    """The means that a score test accepts, if a task's own mean lies between `least` and `most`."""
    totals = sample.totals[sample.sizes > 0]
    sizes = sample.sizes[sample.sizes > 0]
    mean = sample.mean
    typical = float(sizes.mean())

    def accepted(candidate: float) -> bool:
        # The likeliest population with this mean weighs each task by 1 / (1 + t * excess), for the t that
        # balances them, or else gives weight to an unseen task at the far end. Its score statistic is t
        # times the summed excess. So rather than solve for t, ask if the t that gives z is past balance.
        excess = totals - candidate * sizes
        if mean > candidate:
            room = candidate - least
        else:
            excess = -excess
            room = most - candidate
        far_end = max(typical * room, -excess.min())
        if excess.sum() <= z * z * far_end:
            return True
        return bool(np.sum(excess / (excess.sum() + z * z * excess)) <= 0)

    low, high = (mean if mean == end else boundary(accepted, mean, end) for end in (least, most))
    return Interval(mean, float(low), float(high))


@dataclass(frozen=True, slots=True)
class DetectableEffect:
    effect: float | None  # None: not even the largest possible one
    firing: float | None  # the share of runs in which a rule is taken to fire; None for independent arms

    def __str__(self) -> str:
        if self.effect is None:
            return "The smallest effect that they can detect is over 100 points: add tasks."
        size = f"The smallest effect that they can detect is {self.effect * 100:.1f} points (80% power)"
        if self.firing and self.effect > self.firing:
            return f"{size}. A rule that fires in {self.firing:.0%} of runs cannot do that much: add tasks."
        if self.firing:
            return f"{size}, if a rule fires in {self.firing:.0%} of runs."
        return f"{size}."


def detectable_effect(
    tasks: int, trials: int, *, comparisons: int = 1, firing: float | None = 0.2
) -> DetectableEffect:
    """The smallest difference in success that is found four times in five.

    `trials` is for each task. `firing` is the share of runs in which paired arms part, or None if unpaired.
    """
    parting = firing or 1.0
    z = critical(comparisons)

    def found(effect: float) -> bool:
        pair = max(parting * DISAGREEMENT, effect) - effect**2
        task = pair * (1 + (trials - 1) * SHARED_EFFECT) / trials
        if_none = max(task + effect**2, effect * min(1, effect + trials**-0.5))  # as the interval takes it
        return effect * math.sqrt(tasks) >= z * math.sqrt(if_none) + Z_POWER * math.sqrt(task)

    return DetectableEffect(boundary(found, 1, 0) if found(1) else None, firing)


def growth_needed(interval_at: Callable[[float], Interval], z: float) -> tuple[float, float]:
    """A difference worth looking for, and how many times these tasks would find it four times in five.

    It is the observed difference. Where that is under a point, it is 5 points or the present margin.
    """

    def margin(z: float) -> float:
        interval = interval_at(z)
        if interval.value >= 0:
            return interval.value - interval.low
        return interval.high - interval.value

    effect = abs(interval_at(z).value)
    if effect < 0.01:
        effect = min(0.05, margin(z))
    # Having r times the tasks narrows an interval just as dividing its z by the root of r does.
    reached = boundary(lambda z: margin(z) <= effect, 1e-3, z)
    return effect, ((z + Z_POWER) / reached) ** 2
