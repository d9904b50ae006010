"""One arm against a control: does it help, by how much, and through which rule."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from guardrail.experiments import statistics
from guardrail.experiments.power import growth_needed
from guardrail.experiments.results.trial import Trial
from guardrail.experiments.statistics import ByTask, Interval

# paired: a trial and its control are one run until a rule fires. independent: they share only the task.
# holdout: each run was put on one side or the other.
Design = Literal["paired", "independent", "holdout"]
Verdict = Literal["helps", "hurts", "cannot tell yet"]


@dataclass(frozen=True, slots=True)
class RuleEffect:
    rule: str
    fired: int  # runs in which it fired; a run counts for each of its rules
    passed: int
    control_runs: int | None  # their pairs, or the held-out runs in which it would have fired
    control_passed: int | None
    recovered: int | None  # passed where the pair failed
    disrupted: int | None


@dataclass(frozen=True, slots=True)
class Needed:
    effect: float
    tasks: int
    trials: int  # of this arm, in all


@dataclass(frozen=True, slots=True)
class Comparison:
    arm: str
    against: str
    confidence: float  # of this interval alone: above 95% where it is corrected for others
    verdict: Verdict = "cannot tell yet"
    difference: Interval | None = None
    token_change: Interval | None = None
    tasks: int = 0
    trials: int = 0
    fired: int = 0
    recovered: int | None = None
    disrupted: int | None = None
    rules: tuple[RuleEffect, ...] = ()
    needed: Needed | None = None


def compare(
    arm: Sequence[Trial], control: Sequence[Trial], design: Design, among: int = 1, can_gain: bool = True
) -> Comparison:
    """`among` is the number of comparisons to correct for. A stop of recorded runs cannot gain."""
    nothing = Comparison(arm[0].arm, control[0].arm, 1 - statistics.ALPHA / among)
    arm, control = ([trial for trial in side if trial.success is not None] for side in (arm, control))
    if design != "holdout":
        twins = {(trial.task, trial.number): trial for trial in control}
        arm = [trial for trial in arm if (trial.task, trial.number) in twins]
        control = [twins[trial.task, trial.number] for trial in arm]
    if not (arm and control):
        return nothing
    passes = _by_task(arm, control, lambda trial: bool(trial.success))
    interval_at = partial(statistics.paired_difference, *passes, can_gain=can_gain)
    if design == "holdout":
        interval_at = partial(statistics.unpaired_difference, *passes)
    z, tasks = statistics.critical(among), len(passes[0].sizes)
    difference = interval_at(z)
    recovered, disrupted = _turned(arm, control) if design == "paired" else (None, None)
    rules = sorted({firing.rule for trial in arm for firing in trial.fired})
    found = replace(
        nothing,
        difference=difference,
        token_change=statistics.relative_change(*_by_task(arm, control, lambda trial: trial.tokens), among),
        tasks=tasks,
        trials=len(arm),
        fired=sum(bool(trial.fired) for trial in arm),
        recovered=recovered,
        disrupted=disrupted,
        rules=tuple(_rule_effect(rule, arm, control, design) for rule in rules),
    )
    if difference.low > 0 or difference.high < 0:
        return replace(found, verdict="helps" if difference.low > 0 else "hurts")
    effect, growth = growth_needed(interval_at, z)
    more = math.ceil(tasks * growth)
    return replace(found, needed=Needed(effect, more, math.ceil(more * len(arm) / tasks)))


def _by_task(
    arm: Sequence[Trial], control: Sequence[Trial], figure: Callable[[Trial], float]
) -> tuple[ByTask, ByTask]:
    tasks: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for side, trials in enumerate((arm, control)):
        for trial in trials:
            tasks[trial.task][side].append(figure(trial))
    return ByTask.of(task[0] for task in tasks.values()), ByTask.of(task[1] for task in tasks.values())


def _turned(arm: Sequence[Trial], control: Sequence[Trial]) -> tuple[int, int]:
    verdicts = [(own.success, twin.success) for own, twin in zip(arm, control, strict=True)]
    return verdicts.count((True, False)), verdicts.count((False, True))


def _rule_effect(rule: str, arm: Sequence[Trial], control: Sequence[Trial], design: Design) -> RuleEffect:
    def fired(trial: Trial) -> bool:
        return any(firing.rule == rule for firing in trial.fired)

    def tally(trials: Sequence[Trial]) -> tuple[int, int]:
        return len(trials), sum(bool(trial.success) for trial in trials)

    own = list(filter(fired, arm))
    if design == "independent":  # a rule picks out runs in trouble, and their controls are fresh ones
        return RuleEffect(rule, *tally(own), None, None, None, None)
    if design == "holdout":
        return RuleEffect(rule, *tally(own), *tally(list(filter(fired, control))), None, None)
    twins = [twin for trial, twin in zip(arm, control, strict=True) if fired(trial)]
    return RuleEffect(rule, *tally(own), *tally(twins), *_turned(own, twins))
