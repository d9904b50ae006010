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
from guardrail.analysis.collect import parallel_map
from guardrail.analysis.profile import Profile
from guardrail.analysis.significance import TIE, among_splits, discovery_cutoff, fisher
from guardrail.analysis.states import Convergence, convergence
from guardrail.monitor.divergence import Move
from guardrail.util.text import distinct

LEVEL = 0.05
_STEPS_WITHOUT_WORKERS = 150_000  # steps that one process aligns in a few seconds


@dataclass(frozen=True, slots=True)
class Column:
    """The split of a column's runs that best separates passes from failures."""

    index: int
    what: str  # what the runs of one side did here
    side: frozenset[int]  # their rows
    passed: int  # how many of them passed
    better: bool  # whether they passed more often than the rest
    p: float
    corrected: float  # for all the tests in this task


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
        return self.run.moves[self.index] if self.index < len(self.run.moves) else None

    @property
    def number(self) -> int:
        """The step's number in its run. A journal's numbers count its abandoned steps too."""
        numbers = self.run.numbers or range(1, len(self.run.moves) + 1)
        return numbers[self.index] if self.index < len(numbers) else numbers[-1] + 1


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
    everyone, passing = frozenset(rows), frozenset(row for row in rows if runs[row].success)
    n, passes = len(everyone), len(passing)
    if not 0 < passes < n:
        return ColumnTests()
    best, splits = [], set[frozenset[int]]()
    for index, cells in enumerate(grid.T.tolist()):
        sides = [(what, side) for what, side in _sides(runs, rows, cells) if len(side) < n]
        if sides:
            # Columns that split the runs alike are one test, however many there are.
            splits.update(side if rows[0] in side else everyone - side for _, side in sides)
            ps = [fisher(n, passes, len(side)).item(len(side & passing)) for _, side in sides]
            first = next(i for i, p in enumerate(ps) if p <= min(ps) * TIE)
            best.append((index, *sides[first], ps[first]))
    if not best:
        return ColumnTests()
    sizes = [len(side) for side in splits]
    least = min(fisher(n, passes, size).min() for size in set(sizes))
    floor, *corrected = among_splits(np.array([least, *(p for *_, p in best)]), n, passes, sizes).tolist()
    columns = [
        Column(index, what, side, len(side & passing), len(side & passing) * n > passes * len(side), p, q)
        for (index, what, side, p), q in zip(best, corrected, strict=True)
    ]
    return ColumnTests(columns, floor)


def _sides(
    runs: Sequence[Profile], rows: Sequence[int], cells: Sequence[int]
) -> Iterator[tuple[str, frozenset[int]]]:
    """The most specific descriptions come first, since the first wins a tie."""
    groups: dict[tuple[int, str], list[int]] = {}
    for row in rows:
        if cells[row] >= 0:
            move = runs[row].moves[cells[row]]
            for key in ((0, str(move)), (1, f"any {move.kind} step"), (2, "any step")):
                groups.setdefault(key, []).append(row)
    return ((what, frozenset(side)) for (_, what), side in sorted(groups.items()))


def tasks_of(profiles: Iterable[Profile], pool_agents: bool) -> list[TaskRuns]:
    """Group runs by task, the clearest divergence first. A run with no task id is a task of its own."""
    groups: dict[tuple[str, str, str, int], list[Profile]] = {}
    for run in profiles:
        name, alone = (run.run_id, run.place) if run.task_id is None else (run.task_id, -1)
        key = name, "" if pool_agents else run.agent, run.benchmark or "", alone
        groups.setdefault(key, []).append(run)
    keys, steps = sorted(groups), sum(len(run.moves) for runs in groups.values() for run in runs)
    studied = parallel_map(_compare_runs, [groups[key] for key in keys], steps > _STEPS_WITHOUT_WORKERS)
    tasks = [TaskRuns(key[0], key[1], groups[key], *found) for key, found in zip(keys, studied, strict=True)]
    for task, name in zip(tasks, distinct(task.task_id for task in tasks), strict=True):
        task.key = name
    cutoff = discovery_cutoff([task.least_p for task in tasks if task.can_show], LEVEL)
    for task in tasks:
        task.cutoff, task.points = cutoff, _points(task, cutoff)
    # Lower precision, so that rounding errors do not decide the order of equal p values.
    return sorted(tasks, key=lambda task: (not task.mixed, np.float32(task.least_p), -len(task.runs)))


def _compare_runs(runs: Sequence[Profile]) -> tuple[Grid, ColumnTests, Convergence]:
    grid = align([run.moves for run in runs])
    return grid, compare_columns(runs, grid), convergence(runs)


def _points(task: TaskRuns, cutoff: float) -> list[DivergencePoint]:
    """The strongest column, and one column of each other split that is significant."""
    least = min((column.p for column in task.tested.columns), default=0) * TIE
    found = []
    for column in (c for c in task.tested.columns if c.p <= least or c.corrected <= cutoff):
        passing, failing = _turns(task, column, True), _turns(task, column, False)
        if passing and failing:
            # A run that only lacks a step here may go on to do just what the other side does.
            failing.sort(key=lambda turn: turn.move == passing[0].move)
            found.append(DivergencePoint(column, passing, failing, column.corrected <= cutoff))
    found.sort(key=lambda point: (max(point.column.p, least), point.passing[0].move == point.failing[0].move))
    splits: dict[frozenset[int], DivergencePoint] = {}
    for point in found:
        splits.setdefault(frozenset(turn.run.place for turn in (*point.passing, *point.failing)), point)
    return [point for i, point in enumerate(splits.values()) if point.significant or not i]


def _turns(task: TaskRuns, column: Column, success: bool) -> list[StepAtColumn]:
    turns = [
        StepAtColumn(run, int(np.count_nonzero(task.grid[row, : column.index] >= 0)))
        for row, run in enumerate(task.runs)
        if run.success is success and run.moves and (row in column.side) == (column.better == success)
    ]
    usual = Counter(turn.move for turn in turns)
    return sorted(turns, key=lambda turn: (-usual[turn.move], turn.index, turn.run.run_id))
