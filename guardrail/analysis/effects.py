"""Which signals go with passing, and a policy to test from those that hold up.

Runs are compared only within a task, so that its difficulty plays no part.
"""

import math
import textwrap
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import scipy
import yaml

from guardrail import register
from guardrail.analysis.runs import FIRST_STEP, Profile
from guardrail.analysis.statistics import chances, holm, mean_or_none, sign_test
from guardrail.analysis.tasks import TaskRuns
from guardrail.monitor.features import FEATURES
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.report import percent, points
from guardrail.rules.policy import Policy

Measure = Callable[[Profile], float]

LEVEL = 0.01  # stricter than usual, since these findings become rules
HALF_LEVEL = 0.1  # one-sided, in each half of the tasks
_MAX_RULES = 5
_PREAMBLE = (
    "Suggested by `guardrail analyze` from {runs:,} labelled runs. The evidence is association, measured on"
    " the runs that set the thresholds. A rule that spots failing runs may still do harm when it acts, so"
    " compare this policy with no guard, by `guardrail ab`, before you rely on it."
)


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


def _meaning(signal: str) -> str:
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
    found = [effect for name in names if (effect := effect_of(name, mixed))]
    effects = [
        replace(effect, corrected_p=p, held=p <= LEVEL and effect.replicates)
        for effect, p in zip(found, holm([effect.p for effect in found]), strict=True)
    ]
    return sorted(effects, key=lambda effect: (not effect.held, effect.p, effect.feature))


def effect_of(name: str, tasks: Iterable[TaskRuns], value: Measure | None = None) -> Effect | None:
    """The effect of the signal `name`, or of `value` in its place."""
    value = value or (lambda run: run.signals[name])
    splits = [split for task in tasks if (split := _split(task, value))]
    if not splits:
        return None
    differences = [split.difference for split in splits]
    n = len(splits)
    mean = fmean(differences)
    low = high = None
    if n > 1:
        # -1 and 1 are added to the sample, or a few tasks that agree would give an interval of zero width.
        margin = float(scipy.stats.t.ppf(0.975, n - 1)) * stdev([*differences, -1, 1]) / math.sqrt(n)
        low = max(mean - margin, -1)
        high = min(mean + margin, 1)
    # One task may come under several agents, and must not be in both halves.
    task_ids = sorted({split.task_id for split in splits})
    order = sorted(task_ids, key=lambda task_id: zlib.crc32(task_id.encode(errors="replace")))
    first = set(order[::2])
    halves = [[split for split in splits if (split.task_id in first) == side] for side in (True, False)]
    one, other = (mean_or_none(split.difference for split in half) for half in halves)
    return Effect(
        feature=name,
        meaning=_meaning(name),
        effect=mean,
        low=low,
        high=high,
        tasks=n,
        better=sum(difference > 0 for difference in differences),
        worse=sum(difference < 0 for difference in differences),
        p=min(2 * min(_tails(splits)), 1),
        halves=(one, other),
        replicates=all((half or 0) * mean > 0 for half in (one, other))
        and all(_tails(half)[mean > 0] <= HALF_LEVEL for half in halves),
    )


def _split(task: TaskRuns, value: Measure) -> _MedianSplit | None:
    runs = [run for run in comparable(task) if math.isfinite(value(run))]
    values = [value(run) for run in runs]
    n = len(runs)
    passes = sum(bool(run.success) for run in runs)
    if not 0 < passes < n or min(values) == max(values):
        return None
    middle = median(values)
    top = max(values)
    high = [bool(run.success) for run, v in zip(runs, values, strict=True) if v > middle or v == top]
    size = len(high)
    hits = sum(high)
    # By chance alone a rise is not 50% likely: if 9 of 10 runs pass, one run beats the rest 9 times in 10.
    each = chances(n, passes, size)
    expected = passes * size / n
    up = each[math.floor(expected) + 1 :].sum()
    down = each[: math.ceil(expected)].sum()
    return _MedianSplit(task.task_id, (hits * n - passes * size) / (size * (n - size)), up / (up + down))


def _tails(splits: Sequence[_MedianSplit]) -> tuple[float, float]:
    moved = [split for split in splits if split.difference]
    return sign_test(sum(split.difference > 0 for split in moved), [split.chance_up for split in moved])


@dataclass(frozen=True, slots=True)
class Suggestion:
    signal: str
    when: dict[str, Any]
    do: str | dict[str, str]
    failing: float  # the share of failing runs in which it would have fired
    passing: float
    evidence: str


class _Trigger(NamedTuple):
    when: dict[str, Any]
    fires: Callable[[Profile], bool]


def suggest(effects: Sequence[Effect], tasks: Sequence[TaskRuns], false_alarms: float) -> list[Suggestion]:
    """A rule for each signal that held up, if it catches failures that the rules before it miss."""
    mixed = [task for task in tasks if task.mixed]
    runs = [run for task in tasks for run in comparable(task)]
    passing = [run for run in runs if run.success]
    failing = [run for run in runs if not run.success]
    candidates = []
    for effect in (effect for effect in effects if effect.held):
        for trigger in _triggers(effect, passing, false_alarms):
            # The effect was measured at each task's own median, so test the single threshold again.
            own = effect_of(effect.feature, mixed, trigger.fires)
            if own and own.effect < 0 and own.p <= 0.05:
                candidates.append((effect, trigger, own))

    found: list[Suggestion] = []
    caught: set[int] = set()

    def gain(trigger: _Trigger) -> float:
        def newly_caught(run: Profile) -> bool:
            return run.place not in caught and trigger.fires(run)

        return _share(failing, newly_caught) - _share(passing, newly_caught)

    while candidates and len(found) < _MAX_RULES:
        effect, trigger, own = max(candidates, key=lambda candidate: gain(candidate[1]))
        if gain(trigger) <= 0.01:
            break
        candidates = [candidate for candidate in candidates if candidate[0] is not effect]
        caught.update(run.place for run in runs if trigger.fires(run))
        shares = _share(failing, trigger.fires), _share(passing, trigger.fires)
        evidence = _evidence(effect, own, *shares)
        found.append(Suggestion(effect.feature, trigger.when, _nudge(effect), *shares, evidence))
    return found


def policy_text(suggestions: Sequence[Suggestion], base: Policy, classifier: str | None, runs: int) -> str:
    """The suggestions as YAML, with the settings of `base` that the signals were measured with."""
    settings: dict[str, Any] = {
        "classifier": classifier or base.classifier,
        "false_alarms": base.false_alarms,
    }
    if base.tools:
        settings["tools"] = dict(base.tools)
    parts = [_comment(_PREAMBLE.format(runs=runs)), yaml.safe_dump(settings, sort_keys=False)]
    if not suggestions:
        parts.append(_comment("No signal held up as a rule, so this policy only watches."))
        return "".join(parts) + "rules: []\n"
    parts.append("rules:\n")
    for found in suggestions:
        when = yaml.safe_dump(found.when, default_flow_style=True, sort_keys=False, width=math.inf)
        do = yaml.safe_dump({"do": found.do}, width=100, allow_unicode=True)
        name = yaml.safe_dump({"name": found.signal.replace("_", "-")})
        rule = f"- {name}" + textwrap.indent(f"when: {when}times: 1\n{do}", "  ")
        parts.append(textwrap.indent(_comment(found.evidence) + rule, "  "))
    return "".join(parts)


def _triggers(effect: Effect, passing: Sequence[Profile], false_alarms: float) -> Iterator[_Trigger]:
    """The ways to write a rule for a signal, with thresholds that few passing runs cross."""
    name = effect.feature
    settled = {"step": {"above": FIRST_STEP - 1}}
    if name in SYMPTOMS or name == "alarm":
        if effect.effect < 0:
            when: dict[str, Any] = {name: True}
            if name == "alarm":
                when |= settled
            yield _Trigger(when, lambda run: run.signals[name] > 0)
        return
    # A value that is too low can only be judged at the end. One that is too high can fire earlier.
    sign = 1 if effect.effect < 0 else -1
    word = "above" if sign > 0 else "below"

    def at_finish(run: Profile) -> float:
        return max((sign * final[name] for final in run.finals), default=-math.inf)

    def at_peak(run: Profile) -> float:
        return run.peaks.get(name, -math.inf)

    peak = _limit(passing, at_peak, false_alarms)
    last = _limit(passing, at_finish, false_alarms)
    if math.isfinite(peak) and sign > 0:
        yield _Trigger({name: {word: peak}, **settled}, lambda run: at_peak(run) > peak)
    if math.isfinite(last):
        yield _Trigger({"final": True, name: {word: sign * last + 0}}, lambda run: at_finish(run) > last)


def _limit(passing: Sequence[Profile], value: Measure, share: float) -> float:
    """A round value that at most `share` of the passing runs exceed."""
    values = sorted(filter(math.isfinite, map(value, passing)), reverse=True)
    if not values:
        return math.inf
    limit = values[min(int(share * len(passing)), len(values) - 1)]
    if limit == int(limit):
        return int(limit)
    return math.ceil(limit * 1000) / 1000


def _share(runs: Sequence[Profile], fires: Callable[[Profile], bool]) -> float:
    return sum(map(fires, runs)) / len(runs)


def _nudge(effect: Effect) -> str | dict[str, str]:
    if effect.feature in (*SYMPTOMS, "alarm", "risk"):
        return "nudge"
    what = effect.meaning.replace("{", "{{").replace("}", "}}")
    direction = "lower" if effect.effect < 0 else "higher"
    return {
        "nudge": f"Runs that pass are mostly {direction} than this one on:"
        f" {what} (now {{{effect.feature}}}). Review what you have verified and what you only assumed."
    }


def _evidence(effect: Effect, own: Effect, failing: float, passing: float) -> str:
    return (
        f"{effect.feature}: {effect.meaning}. Above a task's median the pass rate changes by"
        f" {points(effect.effect)} points (95% interval {points(effect.low)} to {points(effect.high)};"
        f" {effect.tasks} tasks; corrected p = {effect.corrected_p:.2g}; halves"
        f" {' and '.join(map(points, effect.halves))}). This rule matches {percent(failing)} of the failing"
        f" runs and {percent(passing)} of the passing ones; within a task, runs that it matches pass"
        f" {-100 * own.effect:.0f} points less often."
    )


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 100))
