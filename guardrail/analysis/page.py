"""The part of the report that draws each task run by run. Drawings and texts stop at a size limit."""

import base64
import gzip
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain

from markupsafe import Markup

from guardrail.analysis.figures import Figures
from guardrail.analysis.runs import Profiler, parallel_map, unpack
from guardrail.analysis.states import START
from guardrail.analysis.tasks import StepAtColumn, TaskRuns
from guardrail.monitor.divergence import KINDS
from guardrail.report import embed, render
from guardrail.report.run import runs_json
from guardrail.trajectory.messages import Json
from guardrail.util.text import count, distinct

DRAWING_BYTES = 7_000_000
TEXT_BYTES = 18_000_000  # less what the drawings take
PLAIN_BYTES = 2_000_000  # texts are compressed only past this, so that a small report can be searched
MAX_TASKS = 1_200
MAX_RUNS = 100  # drawn for one task
_BATCH = 10  # runs that a worker takes at once
_STEPS_WITHOUT_WORKERS = 20_000  # for fewer, starting workers takes about as long as they save


def draw_tasks(analysis: Figures) -> Markup:
    tasks = analysis.tasks
    signals = sorted(next((run.signals for task in tasks for run in task.runs if run.signals), ()))
    drawings = _drawings(tasks, signals)
    drawn = tasks[: len(drawings)]
    texts, tasks_with_text = _texts(analysis, drawn, TEXT_BYTES - sum(map(len, drawings)))
    several = len(analysis.by_agent) > 1
    whole = f"{len(tasks):,} pairs of a task and an agent" if several else count(len(tasks), "task")
    return render(
        "guardrail.analysis",
        "tasks.html",
        tasks=drawn,
        several=several,
        kinds=KINDS,
        signals=["steps", "tokens", *signals],
        drawings=drawings,
        texts=texts,
        left_out=f"Findings and figures use every run. This page draws {len(drawn):,} of {whole},"
        f" the clearest divergences first, with at most {MAX_RUNS} runs each. It holds the whole text for"
        f" {tasks_with_text:,} of them.",
    )


def _finding(task: TaskRuns) -> str:
    if not task.mixed:
        return "This task lacks either a passing or a failing run, so its steps are not compared."
    if not task.points:
        return "Passing and failing runs took the same steps here, by kind and target."
    point = task.points[0]
    column = point.column
    tested = [run for run in task.runs if run.success is not None and run.moves]
    others_passed = sum(bool(run.success) for run in tested) - column.passed
    text = (
        f"The runs diverge most clearly at step {point.passing[0].number} of the passing run below, and step"
        f" {point.failing[0].number} of the failing one. Of the runs that {column.what}, {column.passed} of"
        f" {len(column.side)} passed. Of the others, {others_passed} of {len(tested) - len(column.side)}"
        f" passed (p = {column.corrected:.2g}, corrected within the task)."
    )
    if point.significant:
        return f"{text} That is significant."
    if not task.can_show:
        return f"{text} {len(tested)} runs are too few to tell this from chance."
    return f"{text} That could be chance, among all the steps and tasks tested."


def _rows(task: TaskRuns) -> list[int]:
    """The runs to draw. A large task is sampled evenly, so that it keeps its share of passes."""
    rows = sorted(range(len(task.runs)), key=lambda row: {True: 0, False: 1, None: 2}[task.runs[row].success])
    if len(rows) <= MAX_RUNS:
        return rows
    pair = {step.run.place for step in _diverging_steps(task)}
    sample = {rows[i * len(rows) // (MAX_RUNS - len(pair))] for i in range(MAX_RUNS - len(pair))}
    return [row for row in rows if row in sample or task.runs[row].place in pair]


def _diverging_steps(task: TaskRuns) -> list[StepAtColumn]:
    """The passing and the failing step to show side by side."""
    if not task.points:
        return []
    return [task.points[0].passing[0], task.points[0].failing[0]]


def _drawings(tasks: Sequence[TaskRuns], signals: Sequence[str]) -> list[Markup]:
    drawings = []
    size = 0
    runs_before = 0
    for task in tasks[:MAX_TASKS]:
        rows = _rows(task)
        drawing = embed({**_drawing(task, rows, signals), "firstText": runs_before})
        size += len(drawing)
        if size > DRAWING_BYTES:
            break
        drawings.append(drawing)
        runs_before += len(rows)
    return drawings


def _texts(analysis: Figures, tasks: Sequence[TaskRuns], room: int) -> tuple[list[Markup], int]:
    """Each drawn run in full, for as long as there is `room`, and how many tasks have all of theirs."""
    by_task = [[task.runs[row] for row in _rows(task)] for task in tasks]
    runs = list(chain.from_iterable(by_task))
    lines: list[Markup] = []
    size = 0

    def batches() -> Iterator[list[bytes]]:
        for start in range(0, len(runs), _BATCH):
            if size > room:
                return
            yield [analysis.spool.packed(run) for run in runs[start : start + _BATCH]]

    is_large = sum(run.steps for run in runs) > _STEPS_WITHOUT_WORKERS
    encoded = parallel_map(partial(_encode, analysis.profiler), batches(), is_large)
    # Batches that are under way are read to the end, since joblib warns of those that are dropped.
    for plain, compressed in chain.from_iterable(encoded):
        line = plain if size + len(plain) <= PLAIN_BYTES else compressed
        size += len(line)
        if size <= room:
            lines.append(line)
    ends = list(accumulate(map(len, by_task)))
    return lines, bisect_right(ends, len(lines))


def _encode(profiler: Profiler, batch: Sequence[bytes]) -> list[tuple[Markup, Markup]]:
    """Each run as JSON, and the same compressed."""
    encoded = []
    for plain in map(embed, runs_json(map(unpack, batch), profiler.policy, profiler.classifier)):
        compressed = gzip.compress(plain.encode(), 6, mtime=0)
        encoded.append((plain, Markup(base64.b64encode(compressed).decode())))
    return encoded


def _drawing(task: TaskRuns, rows: Sequence[int], signals: Sequence[str]) -> Json:
    """Everything but the steps' text, for the runs in these rows of the alignment."""
    drawn = [task.runs[row] for row in rows]
    places = [run.place for run in drawn]
    distinct_moves = dict.fromkeys(move for run in drawn for move in run.moves)
    moves = {move: index for index, move in enumerate(distinct_moves)}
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
        "finding": _finding(task),
        "of": len(task.runs),
        "width": task.grid.shape[1],
        "moves": list(moves),
        "runs": runs,
        "tests": [
            [
                test.index,
                _rounded(test.p),
                test.what,
                test.passed,
                len(test.side),
                test.corrected <= task.cutoff,
            ]
            for test in task.tested.columns
        ],
        "point": next((point.column.index for point in task.points), None),
        "parting": [[places.index(step.run.place), step.number] for step in _diverging_steps(task)],
        "start": START,
        "traced": task.states.traced,
        "attractors": [attractor.state for attractor in task.states.attractors],
    }


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):  # JSON has no NaN or infinity
        return None
    if value == int(value):
        return int(value)
    return float(f"{value:.3g}")
