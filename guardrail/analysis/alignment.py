"""Align the steps of a task's runs: Needleman-Wunsch, one run at a time, against all before it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import median

import numpy as np
from numpy.typing import NDArray

from guardrail.monitor.divergence import KINDS, Move

MAX_STEPS = 1000  # of each run; the table of costs grows with the square of this
# The costs are whole numbers, so that ties are exact.
OTHER_KIND = 10
OTHER_TARGET = 5
GAP = 6

Grid = NDArray[np.int64]


def align(runs: Sequence[Sequence[Move]]) -> Grid:
    """A row for each run. A cell holds the index of the step in that column, or -1 for a gap.

    The result depends on the moves alone, never on labels or on the order of the runs. Otherwise
    the tests on its columns would be biased.
    """
    paths = [tuple(moves[:MAX_STEPS]) for moves in runs]
    typical = median(map(len, paths)) if paths else 0
    distinct = sorted(set(paths), key=lambda path: (abs(len(path) - typical), path))
    columns = _Alignment(sum(map(len, distinct)))
    placed = {path: columns.add(path) for path in distinct}
    place_of = np.argsort(columns.order)
    grid = np.full((len(paths), len(place_of)), -1, np.int64)
    for row, path in zip(grid, paths, strict=True):
        row[place_of[placed[path]]] = np.arange(len(path))
    return grid


class _Alignment:
    """What the runs so far did in each column. A column keeps its number when others come before it."""

    def __init__(self, most: int):
        self.order = np.empty(0, np.int64)
        self._runs = 0
        self._kinds = np.zeros((len(KINDS), most), np.int64)
        self._moves: defaultdict[Move, dict[int, int]] = defaultdict(dict)  # runs, by column

    def add(self, path: Sequence[Move]) -> list[int]:
        """The column of each step, at the least cost summed over the runs so far."""
        kinds = [KINDS.index(move.kind) for move in path]
        seen = [self._moves[move] for move in path]
        same_move = np.zeros((len(path), len(self.order)), np.int64)
        rows = np.repeat(np.arange(len(path)), list(map(len, seen)))
        same_move[rows, list(chain.from_iterable(seen))] = list(chain.from_iterable(map(dict.values, seen)))
        same_kind = self._kinds[:, self.order]
        filled = same_kind.sum(axis=0)
        paired = OTHER_KIND * (filled - same_kind) + OTHER_TARGET * same_kind + GAP * (self._runs - filled)
        apart = GAP * filled + GAP * self._runs  # to skip the column, and give the step a new one
        places, steps = _cheapest((paired - apart)[kinds] - OTHER_TARGET * same_move[:, self.order])
        old = places >= 0
        order = np.cumsum(~old) + len(self.order) - 1  # each new column gets the next number
        order[old] = self.order[places[old]]
        own: list[int] = order[steps >= 0].tolist()
        self.order = order
        self._runs += 1
        self._kinds[kinds, own] += 1
        for runs, column in zip(seen, own, strict=True):
            runs[column] = runs.get(column, 0) + 1
        return own


def _cheapest(paired: Grid) -> tuple[Grid, Grid]:
    """The column and the step at each position of the cheapest alignment, with -1 for a gap.

    `paired` is what each pair costs beyond the two gaps that it saves. A gap then costs 0, and the one
    dependency along a row becomes a running minimum, which NumPy takes in a single call.
    """
    step, column = paired.shape
    cost = np.zeros((step + 1, column + 1), np.int64)
    above = cost[0, 1:]
    for diagonal, row, pair in zip(cost[:-1, :-1], cost[1:, 1:], paired, strict=True):
        above = np.minimum.accumulate(np.minimum(above, diagonal + pair), out=row)
    columns = []
    steps = []
    while step or column:  # gaps win ties, so they fall late and a shared opening stays together
        here = cost.item(step, column)
        skipped = column > 0 and here == cost.item(step, column - 1)
        inserted = not skipped and here == cost.item(step - 1, column)
        if skipped:
            steps.append(-1)
        else:
            step -= 1
            steps.append(step)
        if inserted:
            columns.append(-1)
        else:
            column -= 1
            columns.append(column)
    return np.array(columns[::-1], np.int64), np.array(steps[::-1], np.int64)
