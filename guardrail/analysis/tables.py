"""The tables of an analysis, which the terminal and the page both show."""

from collections.abc import Sequence
from urllib.parse import urlencode

from guardrail.analysis.effects import Effect
from guardrail.analysis.figures import Figures
from guardrail.analysis.modes import contrast
from guardrail.analysis.states import COURSES
from guardrail.analysis.tasks import TaskRuns
from guardrail.monitor.features import CLASSIC
from guardrail.report import Link, Table, number, percent, points
from guardrail.util.text import count

_KS = (1, 2, 3, 4, 5, 8, 10, 20, 50, 100)


def passes(own: Figures) -> Table:
    any_of, all_of, tasks = own.level_curves
    rows = [(k, f"{any_of[k]:.3f}", f"{all_of[k]:.3f}") for k in any_of if k in _KS or k == len(any_of)]
    title = f"Passes in k runs, over the {count(tasks, 'task')} with at least {count(len(any_of), 'run')}"
    return Table(title, ("k", "pass@k (any passes)", "pass^k (all pass)"), rows)


def agents(analysis: Figures) -> Table:
    rows = [
        (
            name or "(not named)",
            f"{len(own.tasks):,}",
            f"{own.correctness.passed:,} of {own.correctness.passed + own.correctness.failed:,}",
            percent(own.correctness.pass_rate),
            percent(own.consistency.same_verdict),
            "–" if own.consistency.final_states is None else f"{own.consistency.final_states:.1f}",
            _dollars(own.correctness.cost_per_pass, own.tasks),
        )
        for name, own in analysis.by_agent.items()
    ]
    columns = ("Agent", "Tasks", "Runs passed", "Mean over tasks", "Two runs agree", "Final states per task")
    table = Table("Correctness and consistency", (*columns, "Cost per pass"), rows)
    return table if any(row[-1] != "–" for row in rows) else table.without("Cost per pass")


def task_link(task: TaskRuns) -> Link:
    """The name of `task`, which in the report leads to its runs."""
    return Link(task.task_id, f"#{urlencode({'task': task.key, 'at': 'task'})}")


def spreads(analysis: Figures) -> Table:
    labels = {"steps": "steps", "tokens": "tokens", "cost": "cost in dollars"}
    if analysis.consistency.estimated:
        labels["tokens"] += " (estimated)"
    if _cost_is_estimated(analysis.tasks):
        labels["cost"] += " (estimated)"
    rows = [
        (label, *map(number, (spread.p10, spread.median, spread.p90)), percent(spread.within_task))
        for name, label in labels.items()
        if (spread := getattr(analysis.consistency, name))
    ]
    return Table("Spread", ("Per run", "10th percentile", "Median", "90th", "Deviation within a task"), rows)


def divergences(analysis: Figures, most: int) -> Table:
    rows = [
        (
            task_link(task),
            point.passing[0].move or "(ended)",
            point.failing[0].move or "(ended)",
            contrast(point),
            f"{task.passes} of {task.labelled}",
            f"{point.column.corrected:.2g}",
            "yes" if point.significant else "no" if task.can_show else "too few runs",
        )
        for task in analysis.tasks
        for point in task.points[:1]
    ]
    columns = ("Task", "Passing runs", "Failing runs", "Contrast", "Passed", "p in task", "Significant")
    return Table("Clearest divergence points", columns, rows[:most], 4)


def modes(analysis: Figures) -> Table:
    rows = [
        (mode.name, mode.meaning, f"{mode.share:.0%}", mode.points, mode.significant, f"{mode.fit:.0%}")
        for mode in analysis.modes
    ]
    return Table("Failure modes", ("Mode", "Failing runs", "Share", "Points", "Significant", "Fit"), rows, 2)


def effects(found: Sequence[Effect], most: int | None = None) -> Table:
    """With `most`, that many with the lowest p, all that held up, and the classic features."""
    shown = [e for i, e in enumerate(found) if most is None or i < most or e.held or e.feature in CLASSIC]
    rows = [
        (
            effect.feature,
            points(effect.effect),
            "–" if effect.low is None else f"{points(effect.low)} to {points(effect.high)}",
            f"{effect.better}/{effect.worse}",
            f"{effect.corrected_p:.2g}",
            " ".join(map(points, effect.halves)),
            "yes" if effect.held else "no",
        )
        for effect in shown
    ]
    columns = ("Signal", "Points", "95% interval", "Tasks up/down", "Corrected p", "Halves", "Held up")
    return Table("Change in pass rate above a task's median", columns, rows)


def pairs(analysis: Figures) -> Table:
    rows = [
        (course.replace("_", " "), COURSES[course], *(f"{n:,}" for n in stakes.values()))
        for course, stakes in analysis.pairs.items()
        if any(stakes.values())
    ]
    columns = ("Course", "Their files", "Benign: both pass", "Fatal: one fails", "Both fail", "Unlabelled")
    return Table("Pairs of runs of one task", columns, rows, 2)


def attractors(analysis: Figures, most: int) -> Table:
    rows = [
        (task_link(task), a.state[:7], f"{a.runs} of {a.of}", a.passed, a.failed, a.final_states)
        for task in analysis.tasks
        for a in task.states.attractors[:1]
    ]
    columns = ("Task", "State", "Runs through it", "Passed", "Failed", "Final states after it")
    return Table("Attractor states", columns, rows[:most], 2)


def _cost_is_estimated(tasks: Sequence[TaskRuns]) -> bool:
    return any(run.journal and run.estimated and run.cost for task in tasks for run in task.runs)


def _dollars(amount: float | None, tasks: Sequence[TaskRuns]) -> str:
    if amount is None:
        return "–"
    return f"${number(amount)} (estimated)" if _cost_is_estimated(tasks) else f"${number(amount)}"
