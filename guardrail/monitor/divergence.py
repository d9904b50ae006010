"""How far a run has strayed from earlier runs of its task."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from guardrail.trajectory.step import Step

# A step with several calls is known by the one that comes first here.
KINDS = ("edit", "test", "run", "setup", "search", "read", "other", "reply")
OTHER_TARGET = 0.5  # the cost of the same kind of step on another target; any other difference costs 1
_SHORT = 40  # an argument longer than this is prose, which no two runs share
_PROGRAM = re.compile(
    r"\s*(?:cd\s+[^\s;&]+\s*(?:&&|;)\s*)?(?:\w+=\S*\s+)*(?:python[\d.]*(?: -[A-Za-z])*? -m +)?([^\s;&|(]*)"
)


class Move(NamedTuple):
    """What a step did, coarsely enough for two runs to have it in common."""

    kind: str
    target: str  # a file's name; failing that, the program or the tool

    def __str__(self) -> str:
        return f"{self.kind} {self.target}".strip()


def move_of(step: Step) -> Move:
    if not step.calls:
        return Move("reply", "")
    call = step.calls[0]
    if len(step.calls) > 1:
        call = min(step.calls, key=lambda call: KINDS.index(call.kind))
    if call.submits and call.kind == "other":
        return Move("reply", "submit")
    if files := call.edited or call.files:
        # Runs spell one path in several ways, and each may have a folder of its own.
        return Move(call.kind, files[0].replace("\\", "/").rstrip("/").rpartition("/")[2][-2 * _SHORT :])
    if call.command is not None and (program := _PROGRAM.match(call.command[:300])):
        return Move(call.kind, program[1].rpartition("/")[2][:_SHORT])
    values = (str(value) for _, value in sorted(call.arguments.items()) if isinstance(value, str | int))
    return Move(call.kind, " ".join([call.name, *[value for value in values if len(value) <= _SHORT][:2]]))


class Divergence:
    """The share of a run's steps that would have to change for it to be the beginning of a reference.

    0 means that some passing run began just so, and 1 that the run shares nothing with any. With no
    references it stays 0. Each reference keeps one row of an edit-distance table, so a step costs
    the same however long the run has grown.
    """

    def __init__(self, references: Sequence[Sequence[Step]]):
        self._references = list({tuple(map(move_of, steps)) for steps in references if steps})
        self._rows = [[float(i) for i in range(len(moves) + 1)] for moves in self._references]
        self._steps = 0

    def observe(self, step: Step) -> float:
        move = move_of(step)
        self._steps += 1
        self._rows = [_next_row(*pair, move) for pair in zip(self._rows, self._references, strict=True)]
        return min(map(min, self._rows), default=0.0) / self._steps


def _next_row(row: list[float], reference: Sequence[Move], move: Move) -> list[float]:
    kind, target = move
    best = row[0] + 1
    following = [best]
    for (its_kind, its_target), paired, above in zip(reference, row, row[1:], strict=False):
        if its_kind != kind:
            paired += 1
        elif its_target != target:
            paired += OTHER_TARGET
        if above < best:  # much quicker than `min`
            best = above
        best += 1
        if paired < best:
            best = paired
        following.append(best)
    return following
