"""The HTML report. Its tables cover every run; drawings and step texts stop at a size limit."""

import base64
import gzip
import math
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from guardrail.analysis import findings, tables
from guardrail.analysis.figures import Figures
from guardrail.analysis.states import START
from guardrail.analysis.tasks import StepAtColumn, TaskRuns
from guardrail.monitor.divergence import KINDS
from guardrail.report import svg
from guardrail.report.page import embed, render
from guardrail.report.run import run_json
from guardrail.util.text import count, distinct

DRAWING_BYTES = 7_000_000
TEXT_BYTES = 18_000_000  # less what the drawings take
PLAIN_BYTES = 2_000_000  # texts are compressed only past this, so that a small report can be searched
MAX_RUNS, MAX_TASKS = 100, 1_200  # runs drawn for one task, and tasks drawn
Json = dict[str, Any]


def page(analysis: Figures) -> str:
    tasks = analysis.tasks
    sample = next((run for task in tasks for run in task.runs if run.signals), tasks[0].runs[0])
    signals = sorted(sample.signals)
    drawings = _drawings(tasks, signals)
    texts, tasks_with_text = _texts(analysis, tasks[: len(drawings)], TEXT_BYTES - sum(map(len, drawings)))
    return render(
        "guardrail.analysis",
        "tasks.html",
        svg=svg,
        analysis=analysis,
        words=findings,
        tables=tables,
        effect_rows=_effect_rows,
        count=count,
        kinds=KINDS,
        signals=["steps", "tokens", *signals],
        drawings=drawings,
        texts=texts,
        tasks_with_text=tasks_with_text,
        max_runs=MAX_RUNS,
    )


def _effect_rows(own: Figures) -> list[svg.Row]:
    rows = []
    for effect in sorted(own.effects[:20], key=lambda effect: effect.effect):
        tone: svg.Tone = "good" if effect.effect > 0 else "bad"
        rows.append(
            svg.Row(effect.feature, effect.effect, effect.low, effect.high, tone if effect.held else "plain")
        )
    return rows


def _rows(task: TaskRuns) -> list[int]:
    """The runs to draw. A large task is sampled evenly, so that it keeps its share of passes."""
    rows = sorted(range(len(task.runs)), key=lambda row: {True: 0, False: 1, None: 2}[task.runs[row].success])
    if len(rows) <= MAX_RUNS:
        return rows
    pair = {turn.run.place for turn in _diverging_steps(task)}
    sample = {rows[i * len(rows) // (MAX_RUNS - len(pair))] for i in range(MAX_RUNS - len(pair))}
    return [row for row in rows if row in sample or task.runs[row].place in pair]


def _diverging_steps(task: TaskRuns) -> list[StepAtColumn]:
    """The passing and the failing step to show side by side."""
    return [task.points[0].passing[0], task.points[0].failing[0]] if task.points else []


def _drawings(tasks: Sequence[TaskRuns], signals: Sequence[str]) -> list[Markup]:
    drawings, size, runs_before = [], 0, 0
    for task in tasks[:MAX_TASKS]:
        rows = _rows(task)
        drawing = embed({**_drawing(task, rows, signals), "firstText": runs_before})
        if (size := size + len(drawing)) > DRAWING_BYTES:
            break
        drawings.append(drawing)
        runs_before += len(rows)
    return drawings


def _texts(analysis: Figures, tasks: Sequence[TaskRuns], room: int) -> tuple[list[Markup], int]:
    """Each drawn run in full, for as long as there is `room`, and how many tasks have all of theirs."""
    lines, size = list[Markup](), 0
    for complete, task in enumerate(tasks):
        for row in _rows(task):
            run = analysis.shelf.unredacted(task.runs[row])
            line = embed(run_json(run, analysis.profiler.policy, analysis.profiler.classifier))
            if size + len(line) > PLAIN_BYTES:
                line = Markup(base64.b64encode(gzip.compress(line.encode(), 6, mtime=0)).decode())
            if (size := size + len(line)) > room:
                return lines, complete
            lines.append(line)
    return lines, len(tasks)


def _drawing(task: TaskRuns, rows: Sequence[int], signals: Sequence[str]) -> Json:
    """Everything but the steps' text, for the runs in these rows of the alignment."""
    drawn = [task.runs[row] for row in rows]
    places = [run.place for run in drawn]
    moves = {move: i for i, move in enumerate(dict.fromkeys(m for row in rows for m in task.runs[row].moves))}
    runs = [
        {
            "id": name,
            "ok": run.success,
            "cost": _rounded(run.cost),
            "estimated": run.estimated,
            "moves": [moves[move] for move in run.moves],
            "columns": (task.grid[row] >= 0).nonzero()[0].tolist(),
            "risks": [round(100 * risk) for risk in run.risks],
            "values": [run.steps, run.tokens, *(_rounded(run.signals.get(name)) for name in signals)],
            "states": task.states.paths[row],
            "numbers": run.numbers or None,
        }
        for row, run, name in zip(rows, drawn, distinct(run.run_id for run in drawn), strict=True)
    ]
    return {
        "finding": findings.task_finding(task),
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
        "parting": [[places.index(turn.run.place), turn.number] for turn in _diverging_steps(task)],
        "start": START,
        "traced": task.states.traced,
        "attractors": [attractor.state for attractor in task.states.attractors],
    }


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):  # JSON has no NaN or infinity
        return None
    return int(value) if value == int(value) else float(f"{value:.3g}")
