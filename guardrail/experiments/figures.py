"""Trials, and the figures of an answer: each arm by itself, and one arm against another."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from guardrail.analysis.statistics import pass_curves
from guardrail.experiments import statistics
from guardrail.experiments.statistics import ByTask, critical, growth_needed, rate
from guardrail.report import Interval

GRADUATION_TRIALS = 5  # passes in a row, with no failure, after which a task may graduate
LARGEST_K = 10
TaskKind = Literal["capability", "regression"]


@dataclass(frozen=True, slots=True)
class Firing:
    """An intervention that was carried out."""

    step: int
    rule: str
    action: str


@dataclass(frozen=True, slots=True)
class Trial:
    """One run of one task in one arm. It counts what the arm would spend alone, so shared steps too."""

    arm: str
    task: str
    number: int  # trials of a task with the same number are a pair
    success: bool | None  # None: an infrastructure error, or no grade yet. Never a failure.
    steps: int = 0  # executed, abandoned ones too
    tokens: int = 0  # those of the guard's judge and reviewer too
    cost: float | None = None
    seconds: float | None = None
    outcome: str = "finished"  # a few words that many trials share: "step limit", "stopped by stuck"
    fired: tuple[Firing, ...] = ()
    trouble: str | None = None  # the first symptom seen
    trouble_step: int | None = None
    kind: TaskKind = "capability"
    error: str | None = None  # the infrastructure error that outlasted its retries
    retried: int = 0  # infrastructure errors that a retry got past
    estimated: bool = False  # some of its tokens, and so its cost, were guessed from the text

    def followed_by(self, later: "Trial") -> "Trial":
        """This trial and a later turn or attempt, as one."""
        shifted = (replace(firing, step=self.steps + firing.step) for firing in later.fired)
        outcome = later.outcome if self.outcome == "finished" else self.outcome
        return replace(
            self,
            steps=self.steps + later.steps,
            tokens=self.tokens + later.tokens,
            cost=_sum_if_known(self.cost, later.cost),
            seconds=_sum_if_known(self.seconds, later.seconds),
            outcome=outcome,
            fired=(*self.fired, *shifted),
            trouble=self.trouble or later.trouble,
            trouble_step=self.trouble_step or (later.trouble_step and self.steps + later.trouble_step),
            estimated=self.estimated or later.estimated,
        )


def _sum_if_known(first: float | None, second: float | None) -> float | None:
    if first is None or second is None:
        return None
    return first + second


@dataclass(frozen=True, slots=True)
class Distribution:
    mean: float
    sd: float
    p10: float
    median: float
    p90: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Distribution | None":
        if not (known := [value for value in values if value is not None]):
            return None
        sd = np.std(known, ddof=1) if len(known) > 1 else 0
        return cls(*map(float, (np.mean(known), sd, *np.percentile(known, [10, 50, 90]))))


@dataclass(frozen=True, slots=True)
class TaskResult:
    passes: int
    trials: int  # with a grade
    kind: TaskKind


@dataclass(frozen=True, slots=True)
class FailureCounts:
    """Counts of an arm's failed runs."""

    by_outcome: dict[str, int]
    by_last_step: dict[int, int]
    by_trouble: dict[str, int]
    by_trouble_step: dict[int, int]


@dataclass(frozen=True, slots=True)
class ArmSummary:
    name: str
    trials: int  # with a grade; every figure below is over these
    passes: int
    errors: int
    ungraded: int
    retried: int
    success: Interval | None
    pass_at_k: dict[int, float]
    pass_hat_k: dict[int, float]
    steps: Distribution | None
    tokens: Distribution | None
    cost: Distribution | None
    seconds: Distribution | None
    tokens_per_solved: float | None
    cost_per_solved: float | None
    failures: FailureCounts
    tasks: dict[str, TaskResult]
    graduates: list[str]
    estimated: int  # trials whose tokens were guessed from the text
    unpriced: int  # trials whose cost is unknown


def summarise(name: str, trials: Sequence[Trial], reuses_runs: bool = False) -> ArmSummary:
    """The figures of the arm `name`. If it `reuses_runs`, its trials overlap, so pass@k stops at 1."""
    graded = [trial for trial in trials if trial.success is not None]
    failed = [trial for trial in graded if not trial.success]
    passes = len(graded) - len(failed)
    errors = sum(t.success is None and t.error is not None for t in trials)
    tasks: dict[str, TaskResult] = {}
    for trial in trials:
        known = tasks.get(trial.task, TaskResult(0, 0, trial.kind))
        if trial.success is not None:
            known = TaskResult(known.passes + int(trial.success), known.trials + 1, known.kind)
        tasks[trial.task] = known
    tried = [task for task in tasks.values() if task.trials]
    counts = ByTask(np.array([t.passes for t in tried], float), np.array([t.trials for t in tried], float))
    tokens = Distribution.of(t.tokens for t in graded) if any(t.tokens for t in graded) else None
    cost = Distribution.of(t.cost for t in graded)
    success = None
    most = 0
    if tried:
        success = rate(counts, critical())
        # Up to the median task's trials, so that a few tasks with many do not speak for the rest.
        most = 1 if reuses_runs else min(int(np.median(counts.sizes)), LARGEST_K)
    curves = pass_curves([(task.trials, task.passes) for task in tried], most)

    unfailed = [task for task, result in tasks.items() if result.passes == result.trials >= GRADUATION_TRIALS]
    graduates = [task for task in unfailed if tasks[task].kind == "capability" and not reuses_runs]

    def per_solved(spent: Distribution | None) -> float | None:
        return spent.mean * len(graded) / passes if spent and passes else None

    return ArmSummary(
        name=name,
        trials=len(graded),
        passes=passes,
        errors=errors,
        ungraded=len(trials) - len(graded) - errors,
        retried=sum(trial.retried for trial in trials),
        success=success,
        pass_at_k=curves.pass_at_k,
        pass_hat_k=curves.pass_hat_k,
        steps=Distribution.of(trial.steps for trial in graded),
        tokens=tokens,
        cost=cost,
        seconds=Distribution.of(trial.seconds for trial in graded),
        tokens_per_solved=per_solved(tokens),
        cost_per_solved=per_solved(cost),
        failures=FailureCounts(
            dict(Counter(trial.outcome for trial in failed).most_common()),
            dict(Counter(sorted(trial.steps for trial in failed))),
            dict(Counter(trial.trouble for trial in failed if trial.trouble).most_common()),
            dict(Counter(sorted(trial.trouble_step for trial in failed if trial.trouble_step))),
        ),
        tasks=tasks,
        graduates=graduates,
        estimated=sum(trial.estimated for trial in graded),
        unpriced=sum(trial.cost is None for trial in graded),
    )


# paired: a trial and its control are one run until a rule fires. independent: they share only the task.
# holdout: each run was put on one side or the other.
Design = Literal["paired", "independent", "holdout"]
Conclusion = Literal["helps", "hurts", "cannot tell yet"]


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
class SampleSize:
    effect: float
    tasks: int
    trials: int  # of this arm, in all


@dataclass(frozen=True, slots=True)
class Comparison:
    arm: str
    against: str
    confidence: float  # of this interval alone: above 95% where it is corrected for others
    verdict: Conclusion = "cannot tell yet"
    difference: Interval | None = None
    token_change: Interval | None = None
    cost_change: Interval | None = None  # None unless every trial's cost is known
    tasks: int = 0
    trials: int = 0
    fired: int = 0
    recovered: int | None = None
    disrupted: int | None = None
    rules: tuple[RuleEffect, ...] = ()
    needed: SampleSize | None = None
    per_solved_change: Interval | None = None  # in cost per solved task, or in tokens if a cost is unknown
    estimated: bool = False  # some tokens were guessed from the text


@dataclass(frozen=True, slots=True)
class BestArm:
    arm: str | None  # None if several tie
    tied: list[str]  # arms that cannot be told apart in success or in cost
    dearer: list[str]  # arms that cannot be told from those in success, but cost more


def compare(
    arm: Sequence[Trial], control: Sequence[Trial], design: Design, among: int = 1, can_gain: bool = True
) -> Comparison:
    """Compare two arms' trials. `among` is the number of comparisons that the intervals are corrected for.

    `can_gain` is false for an arm that only stops recorded runs.
    """
    nothing = Comparison(arm[0].arm, control[0].arm, 1 - statistics.ALPHA / among)
    arm, control = ([trial for trial in side if trial.success is not None] for side in (arm, control))
    if design != "holdout":
        partners = {(trial.task, trial.number): trial for trial in control}
        arm = [trial for trial in arm if (trial.task, trial.number) in partners]
        control = [partners[trial.task, trial.number] for trial in arm]
    if not (arm and control):
        return nothing
    passes = _by_task(arm, control, lambda trial: bool(trial.success))
    interval_at = partial(statistics.paired_difference, *passes, can_gain=can_gain)
    if design == "holdout":
        interval_at = partial(statistics.unpaired_difference, *passes)
    z = statistics.critical(among)
    tasks = len(passes[0].sizes)
    difference = interval_at(z)
    recovered = disrupted = None
    if design == "paired":
        recovered, disrupted = _recovered_and_disrupted(arm, control)
    priced = all(trial.cost is not None for trial in (*arm, *control))
    tokens = _by_task(arm, control, lambda trial: trial.tokens)
    spent = tokens
    cost_change = None
    if priced:
        spent = _by_task(arm, control, lambda trial: trial.cost or 0)
        cost_change = statistics.relative_change(*spent, among)
    own, other = (ByTask(side.totals, solved.totals) for side, solved in zip(spent, passes, strict=True))
    rules = sorted({firing.rule for trial in arm for firing in trial.fired})
    found = replace(
        nothing,
        difference=difference,
        token_change=statistics.relative_change(*tokens, among),
        cost_change=cost_change,
        tasks=tasks,
        trials=len(arm),
        fired=sum(bool(trial.fired) for trial in arm),
        recovered=recovered,
        disrupted=disrupted,
        per_solved_change=statistics.relative_change(own, other, among),
        estimated=any(trial.estimated for trial in (*arm, *control)),
        rules=tuple(_rule_effect(rule, arm, control, design) for rule in rules),
    )
    if difference.low > 0:
        return replace(found, verdict="helps")
    if difference.high < 0:
        return replace(found, verdict="hurts")
    effect, growth = growth_needed(interval_at, z)
    more = math.ceil(tasks * growth)
    return replace(found, needed=SampleSize(effect, more, math.ceil(more * len(arm) / tasks)))


def best_arm(arms: Mapping[str, ArmSummary], between: Callable[[str, str], Comparison]) -> BestArm | None:
    """The arm that solves most or, of those that tie with it, the cheapest. `between` compares two arms."""
    rates = {name: arm.success.value for name, arm in arms.items() if arm.success}
    if len(rates) < 2:
        return None
    leader = max(rates, key=rates.__getitem__)
    level = [name for name in rates if name == leader or between(name, leader).verdict != "hurts"]
    if any(arm.unpriced for arm in arms.values()):
        spent = {name: arms[name].tokens_per_solved for name in level}
    else:
        spent = {name: arms[name].cost_per_solved for name in level}
    cheapest = min(level, key=lambda name: spent[name] or math.inf)
    changes = {name: between(name, cheapest).per_solved_change for name in level if name != cheapest}
    dearer = [name for name, change in changes.items() if change and change.low > 0]
    tied = [name for name in level if name not in dearer]
    if len(tied) > 1:
        return BestArm(None, tied, dearer)
    return BestArm(cheapest, [], dearer)


def _by_task(
    arm: Sequence[Trial], control: Sequence[Trial], figure: Callable[[Trial], float]
) -> tuple[ByTask, ByTask]:
    tasks: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for side, trials in enumerate((arm, control)):
        for trial in trials:
            tasks[trial.task][side].append(figure(trial))
    return ByTask.of(task[0] for task in tasks.values()), ByTask.of(task[1] for task in tasks.values())


def _recovered_and_disrupted(arm: Sequence[Trial], control: Sequence[Trial]) -> tuple[int, int]:
    grades = [(own.success, partner.success) for own, partner in zip(arm, control, strict=True)]
    return grades.count((True, False)), grades.count((False, True))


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
    partners = [partner for trial, partner in zip(arm, control, strict=True) if fired(trial)]
    return RuleEffect(rule, *tally(own), *tally(partners), *_recovered_and_disrupted(own, partners))
