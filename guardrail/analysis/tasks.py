"""The runs of one task by one agent: align them, test each column, and find where they diverge.

Each split of a column's runs gets Fisher's exact test. It is significant if it survives Bonferroni's bound
within the task, and Benjamini-Hochberg across tasks. Five passes against five failures give p = 0.008 at
best, so seven different even splits are enough to hide a perfect one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from guardrail.analysis.alignment import Grid, align
from guardrail.analysis.runs import Profile, parallel_map
from guardrail.analysis.states import Convergence, convergence
from guardrail.analysis.statistics import TIE, among_splits, discovery_cutoff, fisher
from guardrail.monitor.divergence import Move
from guardrail.util.text import distinct, quote

LEVEL = 0.05
_STEPS_WITHOUT_WORKERS = 150_000  # steps that one process aligns in a few seconds


@dataclass(slots=True)
class Column:
    """The split of a column's runs that best separates passes from failures."""

    index: int
    shared: Move | str | None  # by the runs of one side: a move, a kind of move, or only having a step here
    side: frozenset[int]  # their rows
    passed: int  # how many of them passed
    better: bool  # whether they passed more often than the rest
    p: float
    corrected: float = 1.0  # for all the tests in this task

    @property
    def what(self) -> str:
        """Words to follow "the runs that"."""
        if self.shared is None:
            return "took a step there that the others left out"
        if isinstance(self.shared, Move):
            return f"took the step {quote(str(self.shared))} there"
        return f"took a step of the kind {quote(self.shared)} there"


@dataclass(frozen=True, slots=True)
class ColumnTests:
    columns: Sequence[Column] = ()  # those in which the labelled runs differ
    floor: float = 1.0  # the smallest corrected p that is possible with this many runs


@dataclass(frozen=True, slots=True)
class StepAtColumn:
    """What a run does on reaching a column: its step there, or else its next."""

    run: Profile
    index: int  # of that step; the number of steps, if the run has ended

    @property
    def move(self) -> Move | None:
        if self.index < len(self.run.moves):
            return self.run.moves[self.index]
        return None

    @property
    def kind(self) -> str:
        """The kind of its move, or `end` if the run ends here. A refusal in mid-run is no end."""
        if self.move is None or (self.move.kind == "reply" and self.index == len(self.run.moves) - 1):
            return "end"
        return self.move.kind

    @property
    def number(self) -> int:
        """The step's number in its run. A journal's numbers count its abandoned steps too."""
        numbers = self.run.numbers or range(1, len(self.run.moves) + 1)
        if self.index < len(numbers):
            return numbers[self.index]
        return numbers[-1] + 1


@dataclass(frozen=True, slots=True)
class DivergencePoint:
    """A divergence point. Each side's most typical run comes first."""

    column: Column
    passing: Sequence[StepAtColumn]  # the passing runs of the side that did better
    failing: Sequence[StepAtColumn]  # the failing runs of the other
    significant: bool


@dataclass(slots=True)
class TaskRuns:
    task_id: str
    agent: str
    runs: Sequence[Profile]
    grid: Grid
    tested: ColumnTests
    states: Convergence
    cutoff: float = 0.0  # the largest corrected p that is a finding, given all the other tasks
    points: Sequence[DivergencePoint] = field(default_factory=list)  # the strongest first
    key: str = ""  # its name in the report's URL

    @property
    def labelled(self) -> int:
        return sum(run.success is not None for run in self.runs)

    @property
    def passes(self) -> int:
        return sum(run.success is True for run in self.runs)

    @property
    def mixed(self) -> bool:
        return 0 < self.passes < self.labelled

    @property
    def can_show(self) -> bool:
        """Whether there are enough runs for any column to be significant."""
        return self.tested.floor <= LEVEL

    @property
    def least_p(self) -> float:
        return min((column.corrected for column in self.tested.columns), default=1.0)


def compare_columns(runs: Sequence[Profile], grid: Grid) -> ColumnTests:
    """Each move in a column, each kind of move, and having no step there, splits the runs in two."""
    rows = [row for row, run in enumerate(runs) if run.success is not None and run.moves]
    everyone = frozenset(rows)
    passing = frozenset(row for row in rows if runs[row].success)
    total = len(everyone)
    passes = len(passing)
    if not 0 < passes < total:
        return ColumnTests()

    columns = []
    splits = set()  # columns that split the runs alike are one test, however many there are
    for index, cells in enumerate(grid.T.tolist()):
        best = None
        for shared, side in _sides(runs, rows, cells):
            if len(side) == total:
                continue
            if rows[0] in side:  # a split is named by the side that holds the first run
                splits.add(side)
            else:
                splits.add(everyone - side)
            p = fisher(total, passes, len(side)).item(len(side & passing))
            if best is None or p * TIE < best[0]:
                best = p, shared, side
        if best:
            p, shared, side = best
            passed = len(side & passing)
            columns.append(Column(index, shared, side, passed, passed * total > passes * len(side), p))
    if not columns:
        return ColumnTests()

    sizes = [len(side) for side in splits]
    least = min(fisher(total, passes, size).min() for size in set(sizes))
    ps = np.array([least, *(column.p for column in columns)])
    floor, *corrected = among_splits(ps, total, passes, sizes).tolist()
    for column, p in zip(columns, corrected, strict=True):
        column.corrected = p
    return ColumnTests(columns, floor)


def _sides(
    runs: Sequence[Profile], rows: Sequence[int], cells: Sequence[int]
) -> Iterator[tuple[Move | str | None, frozenset[int]]]:
    """The runs that share a move, a kind, or merely a step. In a tie, the first wins."""
    by_move: dict[Move, list[int]] = {}
    for row in rows:
        if cells[row] >= 0:
            by_move.setdefault(runs[row].moves[cells[row]], []).append(row)
    by_kind: dict[str, list[int]] = {}
    for move, side in sorted(by_move.items()):
        by_kind.setdefault(move.kind, []).extend(side)
        yield move, frozenset(side)
    if len(by_kind) < len(by_move):
        yield from ((kind, frozenset(side)) for kind, side in by_kind.items())
    if len(by_kind) > 1:
        yield None, frozenset(row for side in by_kind.values() for row in side)


def tasks_of(profiles: Iterable[Profile], pool_agents: bool) -> list[TaskRuns]:
    """Group runs by task, the clearest divergence first. A run with no task id is a task of its own."""
    groups: dict[tuple[str, str, str, int], list[Profile]] = {}
    for run in profiles:
        agent = "" if pool_agents else run.agent
        if run.task_id is None:
            key = run.run_id, agent, run.benchmark or "", run.place
        else:
            key = run.task_id, agent, run.benchmark or "", -1
        groups.setdefault(key, []).append(run)
    keys = sorted(groups)
    steps = sum(len(run.moves) for runs in groups.values() for run in runs)
    moves = ([run.moves for run in groups[key]] for key in keys)
    tasks = []
    # The tests stay here, so that no worker has to load SciPy.
    for key, grid in zip(keys, parallel_map(align, moves, steps > _STEPS_WITHOUT_WORKERS), strict=True):
        runs = groups[key]
        tasks.append(TaskRuns(key[0], key[1], runs, grid, compare_columns(runs, grid), convergence(runs)))
    for task, name in zip(tasks, distinct(task.task_id for task in tasks), strict=True):
        task.key = name
    cutoff = discovery_cutoff([task.least_p for task in tasks if task.can_show], LEVEL)
    for task in tasks:
        task.cutoff = cutoff
        task.points = _points(task, cutoff)
    # Lower precision, so that rounding errors do not decide the order of equal p values.
    return sorted(tasks, key=lambda task: (not task.mixed, np.float32(task.least_p), -len(task.runs)))


def _points(task: TaskRuns, cutoff: float) -> list[DivergencePoint]:
    """The strongest column, and one column of each other split that is significant."""
    least = min((column.p for column in task.tested.columns), default=0) * TIE
    found = []
    for column in (c for c in task.tested.columns if c.p <= least or c.corrected <= cutoff):
        passing = _steps_at(task, column, success=True)
        failing = _steps_at(task, column, success=False)
        if passing and failing:
            # A run that only lacks a step here may go on to do just what the other side does.
            failing.sort(key=lambda step: step.move == passing[0].move)
            found.append(DivergencePoint(column, passing, failing, column.corrected <= cutoff))
    found.sort(key=lambda point: (max(point.column.p, least), point.passing[0].move == point.failing[0].move))
    splits: dict[frozenset[int], DivergencePoint] = {}
    for point in found:
        splits.setdefault(frozenset(step.run.place for step in (*point.passing, *point.failing)), point)
    return [point for i, point in enumerate(splits.values()) if point.significant or not i]


def _steps_at(task: TaskRuns, column: Column, success: bool) -> list[StepAtColumn]:
    steps = [
        StepAtColumn(run, int(np.count_nonzero(task.grid[row, : column.index] >= 0)))
        for row, run in enumerate(task.runs)
        if run.success is success and run.moves and (row in column.side) == (column.better == success)
    ]
    usual = Counter(step.move for step in steps)
    return sorted(steps, key=lambda step: (-usual[step.move], step.index, step.run.run_id))
