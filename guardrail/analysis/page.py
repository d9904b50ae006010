"""The HTML report. Its tables cover every run; drawings and step texts stop at a size limit."""

import math
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

from markupsafe import Markup

from guardrail.analysis import tables
from guardrail.analysis.consistency import curves
from guardrail.analysis.excerpts import ends, output
from guardrail.analysis.figures import Figures
from guardrail.analysis.findings import task_finding
from guardrail.analysis.states import START
from guardrail.analysis.tasks import TaskRuns
from guardrail.monitor.divergence import KINDS, move_of
from guardrail.report import svg
from guardrail.report.page import embed, render
from guardrail.rules.match import show_call
from guardrail.trajectory.recorded import Guarded, RecordedRun
from guardrail.trajectory.split import to_steps
from guardrail.trajectory.step import Step
from guardrail.util.text import count

DRAWING_BYTES, TEXT_BYTES = 7_000_000, 9_000_000
MAX_RUNS, MAX_TASKS = 100, 1_200  # runs drawn for one task, and tasks drawn
LONG_TEXT, SHORT_TEXTS = 3_000, (360, 90)  # characters of a thought, a command or an output
Json = dict[str, Any]


def page(analysis: Figures, findings: Sequence[str]) -> str:
    tasks, effects = analysis.tasks, analysis.effects
    sample = next((run for task in tasks for run in task.runs if run.signals), tasks[0].runs[0])
    signals = sorted(sample.signals)
    drawings = _drawings(analysis, signals)
    steps = sum(run.steps for task in tasks for run in task.runs)
    for limit in (LONG_TEXT, *SHORT_TEXTS) if steps * LONG_TEXT <= TEXT_BYTES else SHORT_TEXTS:
        if texts := _texts(analysis, tasks[: len(drawings)], limit):
            break
    plotted = [
        svg.Row(
            e.feature, e.effect, e.low, e.high, ("good" if e.effect > 0 else "bad") if e.held else "plain"
        )
        for e in sorted(effects[:20], key=lambda effect: effect.effect)
    ]
    # One set of tasks for every k, so that the curves do not jump where tasks run out of runs.
    depth = median_low([task.labelled for task in tasks if task.labelled > 1] or [1])
    any_of, all_of, tasks_at_k = curves(((t.labelled, t.passes) for t in tasks if t.labelled >= depth), depth)
    return render(
        "guardrail.analysis",
        "report.html",
        analysis=analysis,
        findings=findings,
        tables=tables,
        count=count,
        kinds=KINDS,
        signals=["steps", "tokens", *signals],
        drawings=drawings,
        texts=texts,
        limit=limit,
        max_runs=MAX_RUNS,
        plotted=plotted,
        any_of=any_of,
        all_of=all_of,
        tasks_at_k=tasks_at_k,
        threshold=analysis.profiler.classifier.threshold(analysis.profiler.policy.false_alarms),
    )


def _rows(task: TaskRuns) -> list[int]:
    """The runs to draw. A large task is sampled evenly, so that it keeps its share of passes."""
    rows = sorted(range(len(task.runs)), key=lambda row: {True: 0, False: 1, None: 2}[task.runs[row].success])
    return [rows[i * len(rows) // MAX_RUNS] for i in range(MAX_RUNS)] if len(rows) > MAX_RUNS else rows


def _drawings(analysis: Figures, signals: Sequence[str]) -> list[Markup]:
    drawings, size = [], 0
    for task in analysis.tasks[:MAX_TASKS]:
        rows = _rows(task)
        journals = [
            analysis.shelf[run].guarded if run.journal else None for run in (task.runs[r] for r in rows)
        ]
        drawing = embed(_drawing(task, rows, signals, journals))
        if (size := size + len(drawing)) > DRAWING_BYTES:
            break
        drawings.append(drawing)
    return drawings


def _texts(analysis: Figures, tasks: Sequence[TaskRuns], limit: int) -> list[Markup]:
    found, size = [], 0
    for task in tasks:
        runs = (analysis.shelf[task.runs[row]] for row in _rows(task))
        text = embed([_step_texts(run, run.steps(analysis.profiler.policy.tools), limit) for run in runs])
        if (size := size + len(text)) > TEXT_BYTES:
            break
        found.append(text)
    return found


def _drawing(
    task: TaskRuns, rows: Sequence[int], signals: Sequence[str], journals: Sequence[Guarded | None]
) -> Json:
    """Everything but the steps' text, for the runs in these rows of the alignment."""
    moves = {move: i for i, move in enumerate(dict.fromkeys(m for row in rows for m in task.runs[row].moves))}
    runs = [
        {
            "id": run.run_id,
            "ok": run.success,
            "cost": _rounded(run.cost),
            "estimated": run.estimated,
            "moves": [moves[move] for move in run.moves],
            "columns": (task.grid[row] >= 0).nonzero()[0].tolist(),
            "risks": [round(100 * risk) for risk in run.risks],
            "values": [run.steps, run.tokens, *(_rounded(run.signals.get(name)) for name in signals)],
            "states": task.states.paths[row],
            **(_journal(guarded) if guarded else {}),
        }
        for row, guarded in zip(rows, journals, strict=True)
        for run in [task.runs[row]]
    ]
    return {
        "finding": task_finding(task),
        "of": len(task.runs),
        "width": task.grid.shape[1],
        "moves": list(moves),
        "runs": runs,
        "tests": [
            [
                c.index,
                _rounded(c.p),
                _rounded(c.corrected),
                c.what,
                c.passed,
                len(c.side),
                c.corrected <= task.cutoff,
            ]
            for c in task.tested.columns
        ],
        "point": task.points[0].column.index if task.points else None,
        "start": START,
        "traced": task.states.traced,
        "attractors": [attractor.state for attractor in task.states.attractors],
    }


def _step_texts(run: RecordedRun, steps: Sequence[Step], limit: int) -> dict[int, list[str]]:
    """Each step's thought, command, output and move, by its number. A journal's abandoned steps too."""
    numbered = dict(enumerate(steps, 1))
    if run.guarded:
        surviving = [step.number for step in run.guarded.steps if step.survived]
        numbered = {**dict(_abandoned_steps(run.guarded)), **dict(zip(surviving, steps, strict=False))}
    return {
        number: [
            *(
                ends(text, limit)
                for text in (step.thought, "\n".join(map(show_call, step.calls)), output(step))
            ),
            str(move_of(step)),
        ]
        for number, step in numbered.items()
    }


def _abandoned_steps(guarded: Guarded) -> Iterator[tuple[int, Step]]:
    for step in guarded.steps:
        if not step.survived and (read := to_steps(step.messages, guarded.tools)):
            yield step.number, read[-1]


def _journal(guarded: Guarded) -> Json:
    return {
        "tree": [[step.parent, round(100 * step.risk), step.survived] for step in guarded.steps],
        "acts": [[act.step, act.action, act.rule, ends(act.reason, 300)] for act in guarded.interventions],
    }


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):  # JSON has no NaN or infinity
        return None
    return int(value) if value == int(value) else float(f"{value:.3g}")
