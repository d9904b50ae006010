"""The answer to an experiment: whether each arm helps, in figures, sentences, tables and plots."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.experiments.figures import (
    GRADUATION_TRIALS,
    ArmSummary,
    BestArm,
    Comparison,
    Design,
    Distribution,
    Trial,
    best_arm,
    compare,
    summarise,
)
from guardrail.experiments.statistics import ALPHA
from guardrail.report import (
    UNKNOWN,
    Details,
    Heading,
    Interval,
    Part,
    Plot,
    Report,
    Sentence,
    Table,
    Tone,
    listed,
    number,
    percent,
    points,
    svg,
    with_interval,
)
from guardrail.util.text import count, dollars, first_few

FORMAT = 1
_TONES: dict[str, Tone] = {"helps": "good", "hurts": "bad", "cannot tell yet": "plain"}
_DESIGNS = {
    "paired": "Each trial and its control are one run until a rule first fires.",
    "independent": "The arms ran apart, and are compared task by task.",
    "holdout": "Each run was either guarded or held out.",
}
_TERMS = {
    "Arm, control": "An arm is one way to run the agent. The others are compared with the control.",
    "Trial": "One run of one task in one arm",
    "Points": "A difference in the share of trials that pass. From 40% to 45% is +5 points.",
    "Interval": "The range in brackets, where the true value probably lies. An arm helps if it is above 0.",
    "Clustered by task": "Trials of one task tend to agree, so they count for less than those of new tasks.",
    "Widened": "With several comparisons, one may look good by luck. Wider intervals allow for that.",
    "Recovered, disrupted": "Passed where its control failed, and the reverse. Luck adds to both alike.",
}


@dataclass(frozen=True, slots=True)
class Answer:
    """The result of a comparison. docs/results.md describes its fields."""

    name: str
    design: Design
    control: str
    primary: str | None
    arms: dict[str, ArmSummary]
    comparisons: list[Comparison]
    notes: list[str]
    tables: list[Table]  # the caller's own, shown last
    best: BestArm | None  # None where the arms cannot be compared
    descriptions: dict[str, str]  # what each arm does
    cost_unit: str
    _between: Callable[[str, str, int], Comparison] = field(repr=False, compare=False)

    @property
    def headline(self) -> str | None:
        """The arm to choose, or those that tie."""
        if not (best := self.best):
            return None
        rates = {name: arm.success.value for name, arm in self.arms.items() if arm.success}

        def figures(names: Iterable[str]) -> str:
            return "; ".join(f"{arm} solves {percent(rates[arm])}{self._per_solved(arm)}" for arm in names)

        if best.arm is None:
            advice = "Choose any of them"
            if self.design == "holdout":
                advice = "Keep the holdout"
            elif self.control in best.tied:
                advice = f"Stay with {self.control}"
            tie = f"{listed(best.tied)} tie: these trials do not tell them apart."
            return f"{tie} {advice} for now. {figures(best.tied)}."
        if best.dearer:
            why = f"ties with {listed(best.dearer)} in success, and costs less"
            return f"Choose {best.arm}, which {why}: {figures([best.arm, best.dearer[0]])}."
        rival = max((name for name in rates if name != best.arm), key=rates.__getitem__)
        return f"Choose {best.arm}, which solves most: {figures([best.arm, rival])}."

    def _per_solved(self, name: str) -> str:
        arm = self.arms[name]
        amount = arm.tokens_per_solved
        unit = "tokens"
        if _all_priced(self):
            amount = arm.cost_per_solved
            unit = self.cost_unit
        if amount is None:
            return ""
        spent = dollars(amount) if unit == "dollars" else f"{_amount(amount)} {unit}"
        if arm.estimated:
            spent = f"an estimated {spent}"
        return f" at {spent} per solved task"

    def comparing(self, arm: str, against: str) -> "Answer":
        """This answer, also comparing `arm` with `against`. The interval is widened for every pair."""
        for name in (arm, against):
            if name not in self.arms:
                raise InputError(unknown("arm", name, self.arms))
        if arm == against:
            raise InputError(f"name two different arms to compare, not {arm!r} twice")
        if any((c.arm, c.against) == (arm, against) for c in self.comparisons):
            return self
        added = self._between(arm, against, math.comb(len(self.arms), 2))
        return replace(self, comparisons=[*self.comparisons, added])

    @property
    def sentences(self) -> list[str]:
        return [_conclusion(comparison) for comparison in self.comparisons]

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, "headline": self.headline, **asdict(self)}
        del data["_between"]
        for comparison, sentence in zip(data["comparisons"], self.sentences, strict=True):
            comparison["sentence"] = sentence
        return data

    def report(self, gate: Sequence[str] | None = None) -> Report:
        """`gate` holds the regressions, if a gate was checked."""
        checked = None
        if gate is not None:
            checked = {"passed": not gate, "regressions": gate}
        title = f"A/B test: {self.name}" if self.name else "A/B test"
        return Report(title, list(_parts(self, gate)), lambda: {**self.to_json(), "gate": checked})

    def html(self) -> str:
        """One page that needs no network."""
        return self.report().html()


def answer(
    trials: Iterable[Trial],
    *,
    control: str,
    name: str = "",
    paired: bool = True,
    apart: Collection[str] = (),
    holdouts: Mapping[str, str] | None = None,
    primary: str | None = None,
    also_against: Sequence[str] = (),
    reusing_runs: Collection[str] = (),
    only_stopping: Collection[str] = (),
    descriptions: Mapping[str, str] | None = None,
    notes: Iterable[str] = (),
    tables: Iterable[Table] = (),
    cost_unit: str = "dollars",
) -> Answer:
    """Compare every arm with the control.

    Args:
        trials: The trials of all arms.
        control: The arm that the others are compared with.
        name: The title of the answer.
        paired: Whether a trial and its control were one run until a rule fired.
        apart: Arms that shared no steps with the control, although the experiment is paired.
        holdouts: For live traffic, the arm of held-out runs for each guarded arm.
        primary: An arm named beforehand, whose interval is not widened for the other comparisons.
        also_against: More arms that the rest are compared with.
        reusing_runs: Arms that use one recorded run in several trials, and so have no pass@k.
        only_stopping: Arms that only stop recorded runs, and so cannot gain success.
        descriptions: What each arm does, in words.
        notes: Warnings to show.
        tables: More tables to show, last.
        cost_unit: What the trials' costs count.
    """
    arms: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        arms[trial.arm].append(trial)
    if not arms:
        raise InputError("there are no trials to compare")
    for arm in filter(None, (control, primary, *also_against)):
        if arm not in arms:
            raise InputError(unknown("arm", arm, arms))
    others = [arm for arm in arms if arm != control]
    design: Design = "paired"
    pairs = [(arm, control) for arm in others]
    if holdouts is not None:
        design = "holdout"
        pairs = list(holdouts.items())
    elif not paired or (others and all(arm in apart for arm in others)):
        design = "independent"
    pairs += [(arm, rival) for rival in also_against for arm in others if arm not in also_against]

    def between(arm: str, rival: str, among: int = len(pairs)) -> Comparison:
        shares_steps = control in (arm, rival) and arm not in apart and rival not in apart
        own_design = design
        if design == "paired" and not shares_steps:
            own_design = "independent"
        if {arm, rival} == {primary, control}:
            among = 1
        can_gain = not (arm in only_stopping and rival == control)
        return compare(arms[arm], arms[rival], own_design, among, can_gain=can_gain)

    comparisons = [between(arm, rival) for arm, rival in pairs]
    summaries = {arm: summarise(arm, arms[arm], arm in reusing_runs) for arm in (control, *others)}
    # Different policies on live traffic did not get their runs by chance, so they cannot be ranked.
    best = None
    if holdouts is None or (holdouts and len(arms) == 2):
        best = best_arm(summaries, between)
    return Answer(
        name=name,
        design=design,
        control=control,
        primary=primary,
        arms=summaries,
        comparisons=comparisons,
        notes=[*notes, *_gaps(summaries.values())],
        tables=list(tables),
        best=best,
        descriptions={arm: text for arm, text in (descriptions or {}).items() if arm in arms},
        cost_unit=cost_unit,
        _between=between,
    )


def _parts(answer: Answer, gate: Sequence[str] | None) -> Iterator[Part]:
    if advice := answer.headline:
        yield Sentence(advice, "finding")
    for each in answer.comparisons:
        yield Sentence(_conclusion(each), "finding", each.verdict, _TONES[each.verdict])
    if not answer.comparisons:
        yield Sentence(f"There is nothing to compare {answer.control} with.", "finding")
    for regression in gate or ():
        yield Sentence(f"Gate failed. {regression}", "finding", "gate", "bad")
    if gate == []:
        yield Sentence("Gate passed: no regression against the baseline.", "finding", "gate", "good")
    yield from (Sentence(note, "note") for note in answer.notes)
    described = [(name, answer.descriptions[name]) for name in answer.arms if name in answer.descriptions]
    yield Table("What each arm does", ["Arm", "Does"], described, words=2)
    yield Sentence(_method(answer), "method")
    yield Details("What the words mean", [Table("Terms", ["Term", "Means"], list(_TERMS.items()), words=2)])
    sections = {
        "Success": _success(answer),
        "Cost": _cost(answer),
        "Failures": _failures(answer),
        "Consistency": _consistency(answer),
        "How it was run": iter(answer.tables),
    }
    for title, section in sections.items():
        if shown := [part for part in section if not isinstance(part, Table) or part.rows]:
            yield Heading(title, level=3)
            yield from shown


def _all_priced(answer: Answer) -> bool:
    """If not, arms are ranked and plotted by their tokens."""
    return not any(arm.unpriced for arm in answer.arms.values())


def _conclusion(compared: Comparison) -> str:
    arm = compared.arm
    if not (difference := compared.difference):
        return f"{arm}: cannot tell yet. None of its trials can be compared with one of {compared.against}."
    size = f"{points(difference.value)} points of success against {compared.against}"
    size += f" ({points(difference.low)} to {points(difference.high)})"
    spent = compared.cost_change or compared.token_change
    if spent and abs(spent.value) >= 0.005:
        if compared.cost_change:
            size += f", at {abs(spent.value):.0%} {'more' if spent.value > 0 else 'less'} cost"
        else:
            size += f", with {abs(spent.value):.0%} {'more' if spent.value > 0 else 'fewer'} tokens"
        if compared.estimated:
            size += " (estimated)"
    if needed := compared.needed:
        if compared.recovered == compared.disrupted == compared.fired == 0:
            size += ". No rule fired"
        enough = count(needed.tasks, "task")
        if needed.trials > needed.tasks:  # under a holdout, each arm has only some of the tasks
            enough += f", with {needed.trials:,} trials of {arm}"
        advice = f"To find a difference of {needed.effect * 100:.1f} points would take about {enough}."
        return f"{arm}: cannot tell yet. {size}. {advice}"
    if compared.verdict == "helps" or not compared.fired:
        return f"{arm} {compared.verdict}: {size}."
    if any(change and change.high < 0 for change in (spent, compared.per_solved_change)):
        return f"{arm} hurts: {size}. Do not intervene this way, unless the saving is worth that."
    return f"{arm} hurts: {size}. Do not intervene this way."


def _method(answer: Answer) -> str:
    text = _DESIGNS[answer.design] if answer.comparisons else ""
    compared = (each for each in answer.comparisons if each.against == answer.control and each.difference)
    if answer.design == "paired" and (apart := [each.arm for each in compared if each.recovered is None]):
        text += f" That does not hold for {listed(apart)}, which shared no steps with the control."
    text += f" Intervals are {1 - ALPHA:.0%}, clustered by task"
    if len(answer.comparisons) > 1:
        text += f"; those of differences are widened for {len(answer.comparisons)} comparisons"
        if answer.primary:
            text += f", except that of the primary arm, {answer.primary}"
    return f"{text}.".lstrip()


def _gaps(arms: Collection[ArmSummary]) -> Iterator[str]:
    """Notes on the trials that the figures leave out."""
    for arm in arms:
        if arm.errors:
            yield f"{arm.name}: {count(arm.errors, 'trial')} left out for errors. An error is no failure."
        if arm.ungraded:
            yield f"{arm.name}: {count(arm.ungraded, 'trial')} left out for having no grade or label."
        if arm.cost and arm.unpriced:
            yield f"{arm.name}: the cost leaves out {count(arm.unpriced, 'trial')} for which it is unknown."
    if retried := [f"{arm.retried:,} in {arm.name}" for arm in arms if arm.retried]:
        yield f"Infrastructure errors were retried: {', '.join(retried)}."
    if guessed := [arm.name for arm in arms if arm.estimated]:
        yield (
            f"Tokens marked ~ are estimated from the text, in {listed(guessed)}, and so is any cost made from"
            " them. The real figures can be many times higher: record each step's `usage`."
        )


def _success(answer: Answer) -> Iterator[Part]:
    marks = [
        svg.Row(_label(answer, each), d.value, d.low, d.high, _TONES[each.verdict])
        for each in answer.comparisons
        if (d := each.difference)
    ]
    if marks:
        yield Plot(lambda: svg.interval_plot(marks, "difference in success, in points: right is better"))

    arms = answer.arms.values()
    k = min((max(arm.pass_at_k) for arm in arms if len(arm.pass_at_k) > 1), default=0)
    rates = []
    for arm in arms:
        at_k = percent(arm.pass_at_k.get(k)), percent(arm.pass_hat_k.get(k))
        rates.append((arm.name, f"{arm.passes:,}/{arm.trials:,}", with_interval(arm.success, percent), *at_k))
    columns = ["Arm", "Passed", "Rate", f"pass@{k}", f"pass^{k}"]
    yield Table("Trials that passed", columns, rates).without_unknown()

    differences = [
        (
            _label(answer, each),
            with_interval(each.difference, points),
            _marked(_change_with_interval(each.cost_change), each.estimated),
            _marked(_change_with_interval(each.token_change), each.estimated),
            count(each.fired, "run"),
        )
        for each in answer.comparisons
    ]
    columns = ["Arm", "Success, points", "Cost", "Tokens", "Fired in"]
    yield Table(f"Against {answer.control}", columns, differences).without_unknown()

    rules = []
    for each in answer.comparisons:
        if each.against != answer.control and answer.design != "holdout":
            continue
        for rule in each.rules:
            unguarded = (rule.control_passed or 0) / rule.control_runs if rule.control_runs else None
            counts = map(number, (rule.control_runs, rule.recovered, rule.disrupted))
            passed = percent(rule.passed / rule.fired)
            rules.append((each.arm, rule.rule, rule.fired, passed, percent(unguarded), *counts))
    columns = ["Arm", "Rule", "Runs", "Passed", "Passed unguarded", "Held out", "Recovered", "Disrupted"]
    table = Table("Runs in which each rule fired", columns, rules, words=2)
    if answer.design != "holdout":
        table = table.without("Held out")
    yield table.without_unknown()


def _cost(answer: Answer) -> Iterator[Part]:
    arms = answer.arms.values()
    if _all_priced(answer):
        unit = answer.cost_unit
        compared = [(each, each.cost_change) for each in answer.comparisons]
        bars = [svg.Row(arm.name, arm.cost_per_solved) for arm in arms if arm.cost_per_solved]
    else:
        unit = "tokens"
        compared = [(each, each.token_change) for each in answer.comparisons]
        bars = [svg.Row(arm.name, arm.tokens_per_solved) for arm in arms if arm.tokens_per_solved]
    if any(arm.estimated for arm in arms):
        unit += " (estimated)"
    changes = [
        svg.Row(_label(answer, each), change.value, change.low, change.high)
        for each, change in compared
        if change and _is_bounded(change)
    ]
    if changes:
        yield Plot(lambda: svg.interval_plot(changes, f"change in {unit} a trial: left is cheaper", _change))

    def spread(values: Distribution | None, estimated: int = 0) -> str:
        if not values:
            return UNKNOWN
        return _marked(f"{_amount(values.mean)} ± {_amount(values.sd)}", estimated)

    cost = f"Cost in {answer.cost_unit}"
    spent = []
    solved = []
    for arm in arms:
        paid = spread(arm.tokens, arm.estimated), spread(arm.cost, arm.estimated)
        spent.append((arm.name, spread(arm.steps), *paid, spread(arm.seconds)))
        per_solved = (arm.tokens_per_solved, arm.cost_per_solved)
        solved.append([arm.name, *(_marked(_amount(value), arm.estimated) for value in per_solved)])
    columns = ["Arm", "Steps", "Tokens", cost, "Seconds elapsed"]
    yield Table("Spent on a trial: mean ± standard deviation", columns, spent).without_unknown()
    if bars:
        yield Table("Per solved task", ["Arm", "Tokens", cost], solved).without_unknown()
        yield Plot(lambda: svg.bar_plot(bars, f"{unit} per solved task, failed runs included", _amount))


def _failures(answer: Answer) -> Iterator[Part]:
    def commonest(counts: Mapping[str, int]) -> str:
        shown = [f"{name}: {runs:,}" for name, runs in list(counts.items())[:2]]
        if others := sum(list(counts.values())[2:]):
            shown.append(f"other: {others:,}")
        return ", ".join(shown) or UNKNOWN

    def middle(counts: Mapping[int, int]) -> str:
        steps = [step for step, runs in counts.items() for _ in range(runs)]
        if not steps:
            return UNKNOWN
        # Not between two steps, since no run may have ended there.
        low, median, high = (steps[math.ceil(len(steps) * share) - 1] for share in (0.25, 0.5, 0.75))
        if low == high:
            return str(median)
        return f"{median} ({low} to {high})"

    rows = []
    for name, arm in answer.arms.items():
        if (own := arm.failures).by_outcome:
            steps = middle(own.by_trouble_step), middle(own.by_last_step)
            rows.append((name, commonest(own.by_outcome), commonest(own.by_trouble), *steps))
    columns = ["Arm", "Ended", "First symptom", "At step", "Last step"]
    yield Table("Failed runs: the median step, and the middle half", columns, rows, words=3).without_unknown()

    arms = answer.arms.values()
    by_step = {
        "had shown a symptom, such as a loop,": [arm.failures.by_trouble_step for arm in arms],
        "had ended": [arm.failures.by_last_step for arm in arms],
    }
    for what, each_arm in by_step.items():
        curves: dict[str, dict[int, float]] = {}
        for arm, counts in zip(arms, each_arm, strict=True):
            curve = curves[arm.name] = {}  # even an empty one, so that an arm keeps its colour
            before = 0.0
            for step, total in zip(counts, accumulate(counts.values()), strict=True):
                curve.setdefault(0, 0.0)
                curve.setdefault(max(step - 1, 0), before)  # or the curve would climb where nothing happened
                before = total / (arm.trials - arm.passes)
                curve[step] = before
        if any(curves.values()):
            yield Plot(partial(svg.line_plot, curves, f"share of failed runs that {what} by each step"))


def _consistency(answer: Answer) -> Iterator[Part]:
    arms = answer.arms.values()
    if any(len(arm.pass_at_k) > 1 for arm in arms):
        any_passes = {arm.name: arm.pass_at_k for arm in arms}
        all_pass = {arm.name: arm.pass_hat_k for arm in arms}
        yield Plot(lambda: svg.line_plot(any_passes, "pass@k: any of k trials passes"))
        yield Plot(lambda: svg.line_plot(all_pass, "pass^k: all of k trials pass"))

    def passed(arm: ArmSummary, kind: str) -> str:
        tasks = [task for task in arm.tasks.values() if task.kind == kind]
        return f"{sum(task.passes for task in tasks):,}/{sum(task.trials for task in tasks):,}"

    kinds = [
        (arm.name, passed(arm, "capability"), passed(arm, "regression"))
        for arm in arms
        if any(task.kind == "regression" for task in arm.tasks.values())
    ]
    yield Table("Trials passed, by kind of task", ["Arm", "Capability", "Regression"], kinds)
    title = f"Ready to graduate to regression tasks: never failed in {GRADUATION_TRIALS} or more trials"
    graduates = [(arm.name, first_few(sorted(arm.graduates), 20)) for arm in arms if arm.graduates]
    yield Table(title, ["Arm", "Tasks"], graduates, words=2)


def _label(answer: Answer, compared: Comparison) -> str:
    if compared.against == answer.control:
        return compared.arm
    return f"{compared.arm} against {compared.against}"


def _marked(cell: str, estimated: int) -> str:
    return f"~{cell}" if estimated and cell != UNKNOWN else cell


def _is_bounded(change: Interval) -> bool:
    """With two or three tasks, a ratio's interval may span many powers of ten."""
    return 1 + change.high < 10 * (1 + change.value)


def _change_with_interval(change: Interval | None) -> str:
    if change and not _is_bounded(change):
        return f"{_change(change.value)} (too few tasks)"
    return with_interval(change, _change)


def _change(share: float) -> str:
    decimals = 1 if abs(share) < 0.1 else None
    return f"{round(share * 100, decimals) + 0.0:+,.15g}%"  # adding 0.0 turns -0.0 into 0.0


def _amount(value: float | None) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value and value >= unit * 0.9995:
            return f"{value / unit:.3g}{suffix}"
    return number(value)
