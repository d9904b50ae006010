"""The HTML report. Its tables cover every run; its drawings and texts go as far as a size allows."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low
from typing import TYPE_CHECKING

from markupsafe import Markup

from guardrail.analysis import page_data, tables
from guardrail.analysis.consistency import curves
from guardrail.analysis.tasks import Task
from guardrail.monitor.divergence import KINDS
from guardrail.report import svg
from guardrail.report.page import embed, render
from guardrail.util.text import count

if TYPE_CHECKING:
    from guardrail.analysis.result import Analysis

DRAWING_BYTES, TEXT_BYTES = 7_000_000, 9_000_000
MAX_RUNS, MAX_TASKS = 100, 1_200  # runs drawn for one task, and tasks drawn
LONG_TEXT, SHORT_TEXTS = 3_000, (360, 90)  # characters of a thought, a command or an output


def page(analysis: Analysis) -> str:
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
    any_of, all_of, behind = curves(((t.labelled, t.passes) for t in tasks if t.labelled >= depth), depth)
    return render(
        "guardrail.analysis",
        "report.html",
        analysis=analysis,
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
        behind=behind,
        threshold=analysis.profiler.classifier.threshold(analysis.profiler.policy.false_alarms),
    )


def _rows(task: Task) -> list[int]:
    """Evenly through the verdicts, so that a large task keeps its share of passes."""
    rows = sorted(range(len(task.runs)), key=lambda row: {True: 0, False: 1, None: 2}[task.runs[row].success])
    return [rows[i * len(rows) // MAX_RUNS] for i in range(MAX_RUNS)] if len(rows) > MAX_RUNS else rows


def _drawings(analysis: Analysis, signals: Sequence[str]) -> list[Markup]:
    drawings, size = [], 0
    for task in analysis.tasks[:MAX_TASKS]:
        rows = _rows(task)
        journals = [
            analysis.shelf[run].guarded if run.journal else None for run in (task.runs[r] for r in rows)
        ]
        drawing = embed(page_data.drawing(task, rows, signals, journals))
        if (size := size + len(drawing)) > DRAWING_BYTES:
            break
        drawings.append(drawing)
    return drawings


def _texts(analysis: Analysis, tasks: Sequence[Task], limit: int) -> list[Markup]:
    found, size = [], 0
    for task in tasks:
        runs = (analysis.shelf[task.runs[row]] for row in _rows(task))
        text = embed([page_data.texts(run, run.steps(analysis.profiler.policy.tools), limit) for run in runs])
        if (size := size + len(text)) > TEXT_BYTES:
            break
        found.append(text)
    return found
