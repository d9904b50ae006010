"""`tune`, and its result in words, tables, JSON and HTML."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from guardrail.errors import InputError, unknown
from guardrail.experiments.recorded.sources import NO_VERDICT, PERFECT, Where, read_known_runs
from guardrail.experiments.results.sentences import NONE
from guardrail.experiments.results.tables import with_interval
from guardrail.experiments.statistics import ByTask, Interval, cost_interval, critical, rate
from guardrail.monitor.classifier import SHIPPED, load_classifier
from guardrail.report import Table, svg
from guardrail.report.page import render
from guardrail.tuning.choice import (
    MIN_TASKS,
    Choice,
    CrossValidation,
    Goal,
    Progress,
    Recommendation,
    gain,
    is_plain_retries,
    is_single,
    is_step_limit,
)
from guardrail.tuning.ladders import Ladder, Rung
from guardrail.tuning.policy_file import policy_text
from guardrail.tuning.record import OutcomeTable, build_table
from guardrail.util.text import count, dollars, shorten

FORMAT = 1
BUDGETS = 10  # points on the frontier
ENOUGH_TASKS = 100
_TURNS_DOWN = {
    "check_passes": "the check fails",
    "regression": "a test that passed at the start fails",
    "rejected": "the judge turns it down",
}


@dataclass(frozen=True)
class Forecast:
    """What a policy solves and costs on tasks that had no part in choosing it."""

    kind: str  # recommended, alone, mix, retries, step limit or frontier
    description: str
    success: Interval
    cost: Interval  # a task
    lead: Interval  # of the recommended policy over this one, in success


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. docs/tune.md describes its JSON."""

    ladder: Ladder
    is_change: bool
    sentences: list[str]  # the recommendation comes first
    recommended: Forecast
    baselines: list[Forecast]
    frontier: list[Forecast]
    collect: list[str]  # what to record next
    notes: list[str]
    goal: Goal
    tasks: int
    in_dollars: bool
    classifier: str

    @property
    def method(self) -> str:
        cost = with_interval(self.recommended.cost, dollars if self.in_dollars else svg.number)
        return (
            f"On new tasks, expect {with_interval(self.recommended.success, _percent)} solved, for {cost}"
            f" {'a task' if self.in_dollars else 'attempts a task'}. Each of the {self.tasks:,} tasks was"
            " played by the policy that was chosen without it. Intervals are 95%, by task."
        )

    def policy(self, name: str = "tuned") -> str:
        """The recommendation as the YAML of a policy called `name`."""
        comments = [f"Written by guardrail tune. {self.sentences[0]}", *self.sentences[1:], self.method]
        return policy_text(self.ladder, name, self.classifier, comments)

    def to_json(self) -> dict[str, Any]:
        rungs = self.ladder.rungs
        return {
            "format": FORMAT,
            "recommendation": " ".join(self.sentences),
            "change": self.is_change,
            "ladder": [rung.model or None for rung in rungs],
            "stop_after": [rung.stop_after for rung in rungs],
            "stop_risk": [rung.stop_risk for rung in rungs],
            "verdict": self.ladder.verdict.name,
            "success": asdict(self.recommended.success),
            "cost": asdict(self.recommended.cost),
            "cost_unit": "dollars" if self.in_dollars else "attempts",
            **asdict(self.goal),
            "tasks": self.tasks,
            "baselines": [asdict(forecast) for forecast in self.baselines],
            "frontier": [asdict(forecast) for forecast in self.frontier],
            "collect": self.collect,
            "notes": self.notes,
        }

    def tables(self, narrow: bool = False) -> list[Table]:
        """The baselines, and the best policies at other budgets. `narrow` leaves out most intervals."""
        spent, show = ("Cost a task", dollars) if self.in_dollars else ("Attempts", svg.number)

        def row(forecast: Forecast) -> list[str]:
            figures = (forecast.success, _percent), (forecast.cost, show)
            cells = [form(each.value) if narrow else with_interval(each, form) for each, form in figures]
            lead = with_interval(forecast.lead, svg.points) if forecast.lead.value else NONE
            return [forecast.description, *cells, lead]

        columns = ["Policy", "Solved", spent, "Lead, points"]
        compared = [["The recommendation", *row(self.recommended)[1:]], *map(row, self.baselines)]
        return [
            Table("The recommendation, and its lead over each baseline", columns, compared),
            Table("The best at other budgets", columns[:3], [row(each)[:3] for each in self.frontier]),
        ]

    def plot(self) -> str:
        """Success against cost, as SVG."""

        def point(forecast: Forecast) -> svg.Point:
            label = forecast.description.removesuffix(" alone") if forecast.kind == "alone" else forecast.kind
            return svg.Point(label, forecast.cost.value, forecast.success.value, forecast.description)

        chosen = self.recommended
        return svg.frontier_plot(
            chosen=point(chosen),
            ranges=((chosen.cost.low, chosen.cost.high), (chosen.success.low, chosen.success.high)),
            frontier=[point(forecast) for forecast in self.frontier],
            models=[point(forecast) for forecast in self.baselines if forecast.kind == "alone"],
            baselines=[point(forecast) for forecast in self.baselines if forecast.kind != "alone"],
            title="cost a task" if self.in_dollars else "attempts a task",
            show=dollars if self.in_dollars else svg.number,
        )

    def html(self) -> str:
        """One page that needs no network."""
        return render("guardrail.tuning", "tune.html", tuning=self)


def tune(
    paths: Where | Iterable[Where],
    *,
    max_cost: float | None = None,
    value: float | None = None,
    verdict: str | None = None,
    verdict_cost: float | None = None,
    current: str | None = None,
    models: Sequence[str] = (),
    labels: Where | None = None,
    price: float | None = None,
    classifier: Where = "default",
    skip_broken: bool = False,
    progress: Progress = iter,
) -> Tuning:
    """Find the policy that does best on recorded results.

    Args:
        paths: Logs, journals, folders of them, or CSVs of outcomes.
        max_cost: The most that a task may cost on average, in dollars.
        value: What a solved task is worth, in dollars. Without it, the goal is to solve most.
        verdict: What turns an attempt down: a column, `perfect`, `none`, or two shares such as `70%/15%`.
            By default, each recorded verdict is tried.
        verdict_cost: What one verdict costs, in dollars.
        current: The model in use now. By default, the one behind most of the runs, if one clearly is.
        models: Consider only these models.
        labels: A CSV or a SWE-bench report that says which of the logged runs passed.
        price: Dollars for a million tokens, in place of the logs' costs.
        classifier: A shipped name or a file, for stopping by risk.
        skip_broken: Pass over broken logs with a warning.
        progress: Wraps the folds as they are searched.
    """
    amounts = {"max-cost": max_cost, "value": value, "verdict-cost": verdict_cost, "price": price}
    for flag, amount in amounts.items():
        if amount is not None and not 0 <= amount < math.inf:
            raise InputError(f"--{flag} should be a number from 0 up, not {amount:g}")
    notes: list[str] = []
    known = read_known_runs(paths, labels, notes, price=price, skip_broken=skip_broken)
    scorer = load_classifier(classifier)
    table = build_table(
        known, verdict=verdict, verdict_cost=verdict_cost, models=models, classifier=scorer, notes=notes
    )
    if current and current not in table.models:
        raise InputError(" ".join([unknown("model", current, table.models), *notes]))
    if len(table.tasks) < 2:
        raise InputError(f"one task is too few; run each model on the same {ENOUGH_TASKS} tasks or more")
    if not table.in_dollars and value is not None and value <= 1:
        raise InputError(" ".join([f"--value {value:g} does not pay for one attempt.", *notes]))

    goal, current = Goal(max_cost, value), current or table.most_used
    validation = CrossValidation(table, progress)
    found = validation.recommend(goal, current)
    chosen = found.choice
    if not goal.allows(chosen.costs[-1]):
        cheapest = f"{describe(chosen.ladder)}, at {_spent(chosen.costs[-1], table)}"
        raise InputError(
            " ".join([f"no policy is within --max-cost {max_cost:g}; the cheapest is {cheapest}.", *notes])
        )
    recommended = _forecast(validation, "recommended", chosen, chosen)
    baselines = list(_baselines(validation, goal, chosen))
    if not goal.allows(recommended.cost.value):
        notes.append("On tasks that did not choose it, the policy costs more than --max-cost.")
    return Tuning(
        ladder=chosen.ladder,
        is_change=found.is_change,
        sentences=list(_sentences(validation, found, current, baselines)),
        recommended=recommended,
        baselines=baselines,
        frontier=_frontier(validation, chosen),
        collect=list(_to_collect(table, found)),
        notes=[note for note in dict.fromkeys(notes) if note != PERFECT],
        goal=goal,
        tasks=len(table.tasks),
        in_dollars=table.in_dollars,
        classifier=os.fspath(classifier if classifier in SHIPPED else Path(classifier).resolve()),
    )


def describe(ladder: Ladder) -> str:
    """`ladder` in words, such as "A, then B when the check fails"."""
    if is_single(ladder):
        return f"{_rung(ladder.rungs[0])} alone"
    runs = [(rung, len(list(same))) for rung, same in groupby(ladder.rungs)]
    text = ", then ".join(
        _rung(rung) + (f" up to {tries} times" if tries > 1 else "") for rung, tries in runs
    )
    if ladder.verdict == NO_VERDICT:
        return text
    signal = ladder.verdict.signal
    named = f" ({shorten(ladder.verdict.name, 60)})" if ladder.verdict.name != signal else ""
    return f"{text} when {_TURNS_DOWN.get(signal, f'`{signal}` holds')}{named}"


def _rung(rung: Rung) -> str:
    name = shorten(rung.model, 80) or "your model"
    if rung.stop_risk is not None:
        return f"{name} until its risk passes {rung.stop_risk:.0%}"
    return name if rung.stop_after is None else f"{name} for at most {count(rung.stop_after, 'step')}"


def _forecast(validation: CrossValidation, kind: str, choice: Choice, recommended: Choice) -> Forecast:
    played, widening = choice.played, choice.widening
    success = rate(ByTask(played.success, np.ones(len(played.success))), critical() * widening)
    cost = cost_interval(played.cost, widening)
    if kind != "mix":  # the folds may have chosen cheaper or dearer ladders than the one that is named
        named = cost_interval(validation.player.play(choice.ladder).cost)
        cost = Interval(cost.value, min(cost.low, named.low), max(cost.high, named.high))
    lead = gain(Goal(), recommended.played, played, max(widening, recommended.widening))
    lead = Interval(lead.value, max(lead.low, -1), min(lead.high, 1))
    return Forecast(kind, describe(choice.ladder), success, cost, lead)


def _baselines(validation: CrossValidation, goal: Goal, chosen: Choice) -> Iterator[Forecast]:
    if len(validation.table.models) > 1:
        shares, played = validation.mix(chosen.costs)
        parts = " and ".join(f"{share:.0%} {_rung(Rung(model))}" for model, share in shares.items())
        mix = _forecast(validation, "mix", Choice(chosen.ladder, played, chosen.costs), chosen)
        yield replace(mix, description=f"Random mix: {parts}")
    for kind, family in (("retries", is_plain_retries), ("step limit", is_step_limit)):
        if best := validation.choose(goal, family):
            forecast = _forecast(validation, kind, best, chosen)
            yield replace(forecast, description=f"{kind.capitalize()}: {forecast.description}")
    singles = [
        _forecast(validation, "alone", validation.alone(name), chosen) for name in validation.table.models
    ]
    yield from sorted(singles, key=lambda forecast: -forecast.success.value)


def _frontier(validation: CrossValidation, chosen: Choice) -> list[Forecast]:
    dearest = validation.choose(Goal())
    assert dearest
    most = max(dearest.costs[-1], 1e-9)
    cheapest = min(validation.alone(model).costs[-1] for model in validation.table.models)
    budgets = np.geomspace(max(cheapest, most / 1000), most, BUDGETS)
    found = [*(validation.choose(Goal(max_cost=budget)) for budget in budgets[:-1]), dearest]
    best = {choice.ladder: choice for choice in found if choice}
    forecasts = [_forecast(validation, "frontier", choice, chosen) for choice in best.values()]
    return sorted(forecasts, key=lambda forecast: forecast.cost.value)


def _sentences(
    validation: CrossValidation, found: Recommendation, current: str | None, baselines: list[Forecast]
) -> Iterator[str]:
    table, chosen = validation.table, found.choice
    # A model keeps its own record here. The forecast also allows for the luck in choosing it.
    played = validation.player.play(chosen.ladder) if is_single(chosen.ladder) else chosen.played
    own = f"{_percent(played.success.mean())} solved at {_spent(played.cost.mean(), table)}"
    if found.is_change:
        strongest = max(table.models, key=lambda model: validation.alone(model).played.success.mean())
        rival = validation.alone(strongest if current is None else current)
        success, cost = rival.played.success.mean(), rival.played.cost.mean()
        against = f"{_percent(success)} at {_spent(cost, table).removesuffix(' a task')}"
        yield f"{describe(chosen.ladder)}: {own}, against {against} for {describe(rival.ladder)}."
    elif current is not None:
        yield f"Nothing beats what you do now, {describe(chosen.ladder)}: {own}. No change is recommended."
    else:
        yield f"Nothing beats one model, {describe(chosen.ladder)}: {own}. No change is recommended."
    if any(verdict.name == "perfect" for verdict in table.verdicts):
        yield PERFECT
    if is_single(chosen.ladder):
        return
    for baseline in baselines:
        ahead = "is ahead of" if baseline.lead.low > 0 else "is not shown to be ahead of"
        lead = f"{with_interval(baseline.lead, svg.points)} points"
        if baseline.kind == "mix":
            yield f"It {ahead} the best random mix of two models within the same cost: {lead}."
        elif baseline.kind == "retries" and not is_plain_retries(chosen.ladder):
            yield f"It {ahead} the best plain retries, at {_spent(baseline.cost.value, table)}: {lead}."


def _to_collect(table: OutcomeTable, found: Recommendation) -> Iterator[str]:
    tasks = len(table.tasks)
    if found.unproven and found.tasks_needed and found.tasks_needed > tasks:
        yield (
            f"{describe(found.unproven.ladder)} may be better, but {tasks:,} tasks are too few to tell."
            f" Run the models on about {found.tasks_needed - tasks:,} more tasks."
        )
    elif tasks < ENOUGH_TASKS:
        aim = "recommend a change" if tasks < MIN_TASKS else "see a small gain"
        more = count(ENOUGH_TASKS - tasks, "more task")
        yield f"{tasks} tasks are too few to {aim}. Run each model on {more}."
    if len(table.models) == 1:
        yield f"To try a ladder, run a second model on the same {count(tasks, 'task')}."
    if all(runs.repeats == 1 for runs in table.models.values()):
        model = _rung(found.choice.ladder.rungs[0])
        yield f"To try plain retries, run {model} three times on each of the {tasks:,} tasks."
    if table.verdicts == [NO_VERDICT]:
        yield (
            "With no verdict, no finished attempt is turned down. Record your check's or judge's word on each"
            " run, or try one with --verdict 70%/15%."
        )


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _spent(cost: float, table: OutcomeTable) -> str:
    return f"{dollars(cost)} a task" if table.in_dollars else f"{cost:.2f} attempts a task"
