"""`tune`, and its report."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from guardrail.errors import InputError, unknown
from guardrail.experiments.outcomes import NO_VERDICT, PERFECT, read_known_runs
from guardrail.experiments.statistics import ByTask, cost_interval, critical, rate
from guardrail.monitor.classifier import SHIPPED, load_classifier
from guardrail.report import (
    UNKNOWN,
    Details,
    Interval,
    Part,
    Plot,
    Report,
    Sentence,
    Table,
    listed,
    number,
    percent,
    points,
    svg,
    with_interval,
)
from guardrail.trajectory.readers import Where
from guardrail.tuning.choice import (
    CHOICE_WIDENING,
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
from guardrail.tuning.ladders import Ladder, Rung, TaskResults
from guardrail.tuning.policy_file import policy_text
from guardrail.tuning.table import OutcomeTable, build_table
from guardrail.util.text import count, dollars, shorten

FORMAT = 1
BUDGETS = 10  # points on the frontier
ENOUGH_TASKS = 100
_REJECTS = {
    "check_passes": "the check fails",
    "unsolved": "the check fails",
    "regression": "a test that passed at the start fails",
    "added_test_fails": "a test that it added fails",
    "rejected": "the judge rejects it",
    "review_passes": "the reviewer proves a fault",
}
# For each unit of cost: how the table heads and writes it, and how a sentence gives a cost and a value.
_COST_COLUMN = {"dollars": "Cost a task", "attempts": "Attempts"}
_AMOUNT: dict[str, svg.Format] = {"dollars": dollars, "attempts": number}
_COST: dict[str, svg.Format] = {"dollars": dollars, "attempts": "{:.2f} attempts".format}
_VALUE: dict[str, svg.Format] = {"dollars": dollars, "attempts": "{:g} attempts".format}


@dataclass(frozen=True)
class Forecast:
    """What a policy solves and costs on the recorded tasks. Its intervals allow for the luck of a choice."""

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
    premises: str  # the goal and the verdict that were assumed
    sentences: list[str]  # the recommendation comes first
    recommended: Forecast
    held_out_success: float  # of choosing in the same way, on tasks that had no part in the choice
    baselines: list[Forecast]
    frontier: list[Forecast]
    collect: list[str]  # what to record next
    notes: list[str]
    goal: Goal
    tasks: int
    cost_unit: str
    classifier: str

    @property
    def method(self) -> str:
        return (
            f"Each figure is what that policy would have done on these {self.tasks:,} tasks. The best of many"
            " policies looks better than it is, so the choice was also made without a part of the tasks, and"
            f" played on that part. That solved {self.held_out_success:.0%}, the better guess"
            " for new tasks. The 95% intervals cover that result too, and a change needs it to show a gain."
        )

    def policy(self, name: str = "tuned") -> str:
        """The recommendation as the YAML of a policy called `name`."""
        comments = [f"Written by guardrail tune. {self.premises}", *self.sentences]
        return policy_text(self.ladder, name, self.classifier, comments)

    def to_json(self) -> dict[str, Any]:
        rungs = self.ladder.rungs
        return {
            "format": FORMAT,
            "recommendation": " ".join([self.premises, *self.sentences]),
            "change": self.is_change,
            "ladder": [rung.model or None for rung in rungs],
            "stop_after": [rung.stop_after for rung in rungs],
            "stop_risk": [rung.stop_risk for rung in rungs],
            "verdict": self.ladder.verdict.name,
            "success": asdict(self.recommended.success),
            "held_out_success": self.held_out_success,
            "cost": asdict(self.recommended.cost),
            "cost_unit": self.cost_unit,
            **asdict(self.goal),
            "tasks": self.tasks,
            "baselines": [asdict(forecast) for forecast in self.baselines],
            "frontier": [asdict(forecast) for forecast in self.frontier],
            "collect": self.collect,
            "notes": self.notes,
        }

    def html(self) -> str:
        """One page that needs no network."""
        return self.report().html()

    def report(self) -> Report:
        def row(forecast: Forecast) -> list[str]:
            lead = with_interval(forecast.lead, points)
            if forecast.description.endswith(self.recommended.description) and not forecast.lead.value:
                lead = UNKNOWN  # it is the recommendation itself
            cost = with_interval(forecast.cost, _AMOUNT[self.cost_unit])
            return [forecast.description, with_interval(forecast.success, "{:.0%}".format), cost, lead]

        columns = ["Policy", "Solved", _COST_COLUMN[self.cost_unit], "Lead, points"]
        recommended = replace(self.recommended, description=f"Recommended: {self.recommended.description}")
        compared = [row(forecast) for forecast in (recommended, *self._shown_baselines)]
        parts: list[Part] = [
            Sentence(self.premises),
            *(Sentence(sentence, "finding") for sentence in self.sentences),
            Plot(self._plot),
            Table("The recommendation, and its lead over each baseline", columns, compared),
            Table("The best at each budget", columns[:3], [row(forecast)[:3] for forecast in self.frontier]),
            Sentence(self.method, "method"),
            *(Sentence(f"Next: {advice}") for advice in self.collect),
            *(Sentence(note, "note") for note in self.notes),
            Details("The policy", [self.policy()]),
        ]
        return Report("The best policy for your results", parts, self.to_json)

    @property
    def _shown_baselines(self) -> list[Forecast]:
        """Without a "mix" of nothing but the recommended model."""
        itself = f"Random mix: 100% {self.recommended.description.removesuffix(' alone')}"
        return [forecast for forecast in self.baselines if forecast.description != itself]

    def _plot(self) -> str:
        amount = _AMOUNT[self.cost_unit]

        def point(forecast: Forecast) -> svg.Point:
            label = forecast.description.removesuffix(" alone") if forecast.kind == "alone" else forecast.kind
            tip = f"{forecast.description}: {forecast.success.value:.0%} at {amount(forecast.cost.value)}"
            return svg.Point(label, forecast.cost.value, forecast.success.value, tip)

        return svg.frontier_plot(
            chosen=point(self.recommended),
            cost=self.recommended.cost,
            success=self.recommended.success,
            frontier=[point(forecast) for forecast in self.frontier],
            models=[point(forecast) for forecast in self.baselines if forecast.kind == "alone"],
            baselines=[point(forecast) for forecast in self._shown_baselines if forecast.kind != "alone"],
            budget=self.goal.max_cost,
            title=f"{self.cost_unit} a task",
            show=amount,
        )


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
        verdict: What rejects an attempt: a column, `perfect`, `none`, or two shares such as `70%/15%`.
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
    if table.tasks < 2:
        raise InputError(f"one task is too few; run each model on the same {ENOUGH_TASKS} tasks or more")
    if table.cost_unit == "attempts" and value is not None and value <= 1:
        raise InputError(" ".join([f"--value {value:g} does not pay for one attempt.", *notes]))

    goal = Goal(max_cost, value)
    current = current or table.most_used
    validation = CrossValidation(table, progress)
    found = validation.recommend(goal, current)
    if not goal.allows(found.choice.costs[-1]):
        cheapest = f"{describe(found.choice.ladder)}, at {_spent(found.choice.costs[-1], table)}"
        cause = f"no policy is within --max-cost {max_cost:g}; the cheapest is {cheapest}."
        raise InputError(" ".join([cause, *notes]))

    families = {"retries": is_plain_retries, "step limit": is_step_limit}
    simple = {kind: best for kind, family in families.items() if (best := validation.choose(goal, family))}
    at_budgets = validation.at_budgets(BUDGETS)
    if not is_single(found.choice.ladder):  # recommend nothing that another row beats on both figures
        rows = (*at_budgets, *simple.values())
        if better := [each for each in rows if validation.dominates(each, found.choice)]:
            scores = [goal.score(*validation.player.play(each.ladder)).mean() for each in better]
            found = found._replace(choice=better[int(np.argmax(scores))])

    forecasts = _Forecasts(validation, found.choice)
    recommended = forecasts.of("recommended", found.choice)
    alone = [forecasts.of("alone", validation.alone(model)) for model in table.models]
    baselines = []
    if len(alone) > 1:
        baselines.append(forecasts.mix())
    baselines += [forecasts.of(kind, choice, f"{kind.capitalize()}: ") for kind, choice in simple.items()]
    baselines += sorted(alone, key=lambda forecast: -forecast.success.value)
    strong = [each for each in simple.values() if any(validation.dominates(each, o) for o in at_budgets)]
    frontier = validation.frontier([*at_budgets, *strong, found.choice])
    if classifier not in SHIPPED:
        classifier = Path(classifier).resolve()
    on_frontier = [forecasts.of("frontier", choice) for choice in frontier]
    return Tuning(
        ladder=found.choice.ladder,
        is_change=found.is_change,
        premises=_premises(table, goal),
        sentences=[
            *_conclusion(table, goal, found, current, recommended, baselines),
            *_why_not_another(goal, recommended, [*baselines, *on_frontier], table),
        ],
        recommended=recommended,
        held_out_success=float(found.choice.held_out.success.mean()),
        baselines=baselines,
        frontier=on_frontier,
        collect=list(_to_collect(table, found)),
        notes=[note for note in dict.fromkeys(notes) if note != PERFECT],
        goal=goal,
        tasks=table.tasks,
        cost_unit=table.cost_unit,
        classifier=os.fspath(classifier),
    )


def describe(ladder: Ladder) -> str:
    """`ladder` in words, such as "A, then B when the check fails"."""
    if is_single(ladder):
        return f"{_rung(ladder.rungs[0])} alone"
    parts = []
    for rung, same in groupby(ladder.rungs):
        part = _rung(rung)
        tries = len(list(same))
        if tries > 1:
            part += f" up to {tries} times"
        parts.append(part)
    text = ", then ".join(parts)
    if ladder.verdict == NO_VERDICT:
        return text
    signal = ladder.verdict.signal
    text += " when " + _REJECTS.get(signal, f"`{signal}` holds")
    if not ladder.verdict.shares and ladder.verdict.name != signal:  # a column with a name of its own
        text += f" ({shorten(ladder.verdict.name, 60)})"
    return text


def _rung(rung: Rung) -> str:
    name = shorten(rung.model, 80) or "your model"
    if rung.stop_risk is not None:
        return f"{name} until its risk passes {rung.stop_risk:.0%}"
    if rung.stop_after is not None:
        return f"{name} for at most {count(rung.stop_after, 'step')}"
    return name


class _Forecasts:
    """A ladder has the same figures wherever it is shown. A lead is the difference of two such figures."""

    def __init__(self, validation: CrossValidation, recommended: Choice):
        self._validation = validation
        self._recommended = recommended
        self._own = validation.player.play(recommended.ladder)
        self._known: dict[Ladder, Forecast] = {}

    def of(self, kind: str, choice: Choice, prefix: str = "") -> Forecast:
        if choice.ladder not in self._known:
            own = self._validation.player.play(choice.ladder)
            self._known[choice.ladder] = self._forecast(own, choice.held_out, choice.widening)
        return replace(self._known[choice.ladder], kind=kind, description=prefix + describe(choice.ladder))

    def mix(self) -> Forecast:
        shares, own, held_out = self._validation.mix(self._recommended.costs)
        parts = " and ".join(f"{percent(share)} {_rung(Rung(model))}" for model, share in shares.items())
        if len(shares) == 1:  # it is that model alone, so it must show the same figures
            forecast = self.of("mix", self._validation.alone(*shares))
        else:
            forecast = self._forecast(own, held_out, CHOICE_WIDENING)
        return replace(forecast, kind="mix", description=f"Random mix: {parts}")

    def _forecast(self, own: TaskResults, held_out: TaskResults, widening: float) -> Forecast:
        ones = np.ones(len(own.success))
        success = _covering(
            rate(ByTask(own.success, ones), critical()),
            rate(ByTask(held_out.success, ones), critical() * widening),
        )
        cost = cost_interval(own.cost, widening)  # the folds may have chosen other ladders, at other prices
        lead = _covering(
            gain(Goal(), self._own, own),
            gain(Goal(), self._recommended.held_out, held_out, max(widening, self._recommended.widening)),
        )
        return Forecast("", "", success, cost, Interval(lead.value, max(lead.low, -1), min(lead.high, 1)))


def _covering(own: Interval, held_out: Interval) -> Interval:
    return Interval(own.value, min(own.low, held_out.low), max(own.high, held_out.high))


def _premises(table: OutcomeTable, goal: Goal) -> str:
    aim = "solve the most tasks"
    if goal.value is not None:
        aim = f"earn the most, if a solved task is worth {_VALUE[table.cost_unit](goal.value)}"
    budget = "no budget"
    if goal.max_cost is not None:
        budget = f"a budget of {_spent(goal.max_cost, table)} on average"
    verdicts = [verdict for verdict in table.verdicts if verdict != NO_VERDICT]
    if not verdicts:
        assumed = "No verdict is assumed, so no finished attempt is rejected."
    elif verdicts[0].name == "perfect":
        assumed = f"Assumed verdict: {PERFECT}"
    elif shares := verdicts[0].shares:
        wrong, right = (f"{share * 100:g}%" for share in shares)
        assumed = f"Assumed verdict: a check that rejects {wrong} of wrong work and {right} of right work."
    else:
        assumed = f"Verdicts as recorded in {listed([shorten(verdict.name, 60) for verdict in verdicts])}."
    return f"Goal: {aim}, with {budget}. {assumed}"


def _conclusion(
    table: OutcomeTable,
    goal: Goal,
    found: Recommendation,
    current: str | None,
    own: Forecast,
    baselines: list[Forecast],
) -> Iterator[str]:
    ladder = found.choice.ladder
    result = f"{own.description}: {_figures(own, table)}"
    if found.is_change:
        rival = next(each for each in baselines if each.kind == "alone")  # the one that solves most
        if current is not None:
            rival = next(each for each in baselines if each.description == describe(Ladder((Rung(current),))))
        cost = _COST[table.cost_unit](rival.cost.value)
        yield f"{result}, against {rival.success.value:.0%} at {cost} for {rival.description}."
    else:
        nothing = "Nothing"
        if not all(goal.allows(baseline.cost.value) for baseline in baselines):
            nothing += " within the budget"
        kept = "one model"
        if current is not None:
            kept = "what you do now"
        ahead = [each for each in baselines if each.kind != "mix" and each.lead.high < 0]
        ahead = [each for each in ahead if goal.allows(each.cost.value)]
        if ahead and goal.value is None:  # a lead is in success alone
            yield (
                f"No change is recommended from {kept}, {result}. It is behind {_name(ahead[0])}, but a"
                f" change needs more: a clear lead in cross-validation on {MIN_TASKS} tasks or more, and for"
                " a ladder also over the best single model."
            )
        else:
            yield f"{nothing} is shown to beat {kept}, {result}. No change is recommended."
    if is_single(ladder):
        return
    for baseline in baselines:
        stands = "is ahead of" if baseline.lead.low > 0 else "is not shown to be ahead of"
        lead = f"{with_interval(baseline.lead, points)} points"
        if baseline.kind == "mix":
            yield f"It {stands} the best random mix of two models within the same cost: {lead}."
        elif baseline.kind == "retries" and not is_plain_retries(ladder):
            yield f"It {stands} the best plain retries, at {_spent(baseline.cost.value, table)}: {lead}."


def _why_not_another(goal: Goal, own: Forecast, others: list[Forecast], table: OutcomeTable) -> Iterator[str]:
    def merit(forecast: Forecast) -> float:
        return round(float(goal.score(forecast.success.value, forecast.cost.value)), 9)

    best = max((each for each in (own, *others) if each is own or goal.allows(each.cost.value)), key=merit)
    if _figures(best, table) != _figures(own, table):
        yield (
            f"Another policy did better on these tasks, with {_figures(best, table)}: {_name(best)}."
            " That could be luck, since it is the best of many that were tried."
        )


def _name(forecast: Forecast) -> str:
    """Its description, without the table's word for its kind."""
    return forecast.description.removeprefix(f"{forecast.kind.capitalize()}: ")


def _figures(forecast: Forecast, table: OutcomeTable) -> str:
    return f"{forecast.success.value:.0%} solved at {_spent(forecast.cost.value, table)}"


def _to_collect(table: OutcomeTable, found: Recommendation) -> Iterator[str]:
    tasks = table.tasks
    if found.unproven and found.tasks_needed and found.tasks_needed > tasks:
        yield (
            f"This may be better, but {tasks:,} tasks are too few to tell: {describe(found.unproven.ladder)}."
            f" Run the models on about {found.tasks_needed - tasks:,} more tasks."
        )
    elif tasks < ENOUGH_TASKS:
        aim = "see a small gain"
        if tasks < MIN_TASKS:
            aim = "recommend a change"
        more = count(ENOUGH_TASKS - tasks, "more task")
        yield f"{tasks} tasks are too few to {aim}. Run each model on {more}."
    if len(table.models) == 1:
        yield f"To try a ladder, run a second model on the same {count(tasks, 'task')}."
    if all(runs.repeats == 1 for runs in table.models.values()):
        model = _rung(found.choice.ladder.rungs[0])
        yield f"To try plain retries, run {model} three times on each of the {tasks:,} tasks."
    if table.verdicts == [NO_VERDICT]:
        yield (
            "With no verdict, no finished attempt is rejected. Record your check's or judge's word on each"
            " run, or try one with --verdict 70%/15%."
        )


def _spent(cost: float, table: OutcomeTable) -> str:
    return f"{_COST[table.cost_unit](cost)} a task"
