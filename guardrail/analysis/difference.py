"""`diff`: the first place where two runs part, in their bytes and in what they did."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice, zip_longest
from typing import Any

from guardrail.analysis.alignment import align
from guardrail.analysis.collect import File, PolicySource, profiler_for, recorded, redacted
from guardrail.analysis.excerpts import action, ends
from guardrail.analysis.first_byte import Byte, first_byte
from guardrail.analysis.states import convergence
from guardrail.errors import InputError, unknown
from guardrail.trajectory.dialects import plain
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Step
from guardrail.util.text import shorten


@dataclass(frozen=True, slots=True)
class Side:
    run_id: str
    success: bool | None
    steps: int


@dataclass(frozen=True, slots=True)
class Parting:
    """The first step at which the runs act differently. A run that has ended has None."""

    step: int
    a: str | None
    b: str | None


@dataclass(frozen=True, slots=True)
class Row:
    """A column of the alignment. A run with no step there has None."""

    step_a: int | None
    a: str | None
    step_b: int | None
    b: str | None


@dataclass(frozen=True, slots=True)
class Difference:
    a: Side
    b: Side
    identical: bool  # the messages, byte for byte
    byte: Byte | None
    action: Parting | None
    files: str | None  # the course of their files, where both record them
    alignment: Sequence[Row]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def diff(
    a: File | RecordedRun, b: File | RecordedRun, *, labels: File | None = None, policy: PolicySource = None
) -> Difference:
    """Compare two runs. Each is a file or a folder with one run, `FILE#RUN_ID`, or a run already read."""
    raw, profiler = [_one(a, labels), _one(b, labels)], profiler_for(policy, None)
    runs = [redacted(run) for run in raw]
    byte = first_byte(runs[0].messages, runs[1].messages)
    identical = byte is None and plain(raw[0].messages) == plain(raw[1].messages)
    profiles, steps = list(map(profiler, runs)), [run.steps(profiler.policy.tools) for run in runs]
    index, parting = first_other_act(*steps), None
    if index is not None:
        parting = Parting(
            index + 1, *(ends(action(s[index]), 600) if index < len(s) else None for s in steps)
        )
    first, second = profiles

    def row(i: int, j: int) -> Row:
        left = (i + 1, str(first.moves[i])) if i >= 0 else (None, None)
        right = (j + 1, str(second.moves[j])) if j >= 0 else (None, None)
        return Row(*left, *right)

    return Difference(
        a=Side(first.run_id, first.success, len(first.moves)),
        b=Side(second.run_id, second.success, len(second.moves)),
        identical=identical,
        byte=byte,
        action=parting,
        files=next((course for course, _ in convergence(profiles).pairs), None),
        alignment=[row(i, j) for i, j in align([first.moves, second.moves]).T.tolist()],
    )


def act(step: Step) -> str:
    """Equal for steps that do the same, whatever their prose and their ids."""
    calls = [(call.name, call.command or call.arguments) for call in step.calls]
    return json.dumps(calls or step.text, sort_keys=True, default=str)


def first_other_act(a: Sequence[Step], b: Sequence[Step]) -> int | None:
    return next((i for i, (x, y) in enumerate(zip_longest(map(act, a), map(act, b))) if x != y), None)


def _one(source: File | RecordedRun, labels: File | None) -> RecordedRun:
    if isinstance(source, RecordedRun):
        run, path = source, source.source or source.run_id
    else:
        path = name = os.fspath(source)
        # Either the file's name or the run's id may hold a # of its own.
        cuts = [i for i, letter in enumerate(name) if letter == "#" and os.path.exists(name[:i])]
        wanted = None
        if cuts and not os.path.exists(name):
            path, wanted = name[: cuts[-1]], name[cuts[-1] + 1 :]
        run = _pick(path, wanted, labels)
    if not run.messages:
        raise InputError("this run's messages were not recorded, so there is nothing to compare", path)
    return run


def _pick(path: str, wanted: str | None, labels: File | None) -> RecordedRun:
    ids: list[str] = []

    def matches(run: RecordedRun) -> bool:
        ids.append(run.run_id)
        return wanted in (None, run.run_id)

    found = list(islice(filter(matches, recorded(path, labels)), 2))
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(shorten(unknown("run", wanted, ids), 400) if ids else "holds no run", path)
    if wanted is not None:
        raise InputError(f"holds several runs with the id {wanted!r}", path)
    raise InputError(f"holds several runs; choose one, as in {path}#{ids[0]}", path)
