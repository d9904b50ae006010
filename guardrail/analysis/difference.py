"""`diff`: the first byte and the first action in which two runs differ, and the likely cause."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice, zip_longest
from typing import Any

from guardrail.analysis.alignment import align
from guardrail.analysis.collect import File, PolicySource, make_profiler, recorded, redacted
from guardrail.analysis.excerpts import action, ends
from guardrail.analysis.states import convergence
from guardrail.errors import InputError, unknown
from guardrail.trajectory.content import to_json
from guardrail.trajectory.dialects import Message, parse_message
from guardrail.trajectory.notes import NOTE_MARK
from guardrail.trajectory.readers import checking_tools
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.scrub import volatile_at
from guardrail.trajectory.split import is_person, spans
from guardrail.trajectory.step import Step
from guardrail.util.text import shared_length, shorten

SOURCES = {
    "time": "a timing or a time of day",
    "date": "a date",
    "address": "a memory address",
    "uuid": "a UUID",
    "tmp": "a temporary path",
    "id": "a process id, a port or a seed",
    "call_id": "an id that the provider made up",
    "metadata": "a record about the message, which the model does not read",
    "order": "the same things in another order: hash order, a folder's listing, or tools run in parallel",
    "model": "the model, which gave another reply to the same context: sampling, or its server",
    "guard": "a note or an edit by the guard",
    "prompt": "the prompt, or what a person said",
    "environment": "a tool, which gave another result for the same call: files, the network or chance",
    "length": "one run ends here, and the other goes on",
}
_IDS = ("id", "tool_call_id", "call_id", "tool_use_id", "signature", "encrypted_content")
_RECORDS = ("usage", "extra", "timestamp", "created", "created_at", "cost", "model")
_NEAR = 60  # characters shown on each side
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class RunSummary:
    run_id: str
    success: bool | None
    steps: int


@dataclass(frozen=True, slots=True)
class ByteDifference:
    step: int  # 0 is the start
    message: int  # counted from 1
    field: str  # such as tool_calls[0].function.arguments
    offset: int  # bytes of UTF-8 in that field before the first that differs
    before: str  # the end of what the two share
    a: str  # what follows in each
    b: str
    source: str
    meaning: str


@dataclass(frozen=True, slots=True)
class ActionDifference:
    """The first step at which the runs act differently. A run that has ended has None."""

    step: int
    a: str | None
    b: str | None


@dataclass(frozen=True, slots=True)
class AlignedSteps:
    """A column of the alignment. A run with no step there has None."""

    step_a: int | None
    a: str | None
    step_b: int | None
    b: str | None


@dataclass(frozen=True, slots=True)
class Difference:
    a: RunSummary
    b: RunSummary
    identical: bool  # the messages, byte for byte
    byte: ByteDifference | None
    action: ActionDifference | None
    files: str | None  # a key of states.COURSES, if both runs record their files
    alignment: Sequence[AlignedSteps]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def diff(
    a: File | RecordedRun,
    b: File | RecordedRun,
    *,
    labels: File | None = None,
    policy: PolicySource = None,
    skip_broken: bool = False,
) -> Difference:
    """Find the first difference between two runs.

    Args:
        a: A file or folder with one run, `FILE#RUN_ID`, or a run from `read_runs`.
        b: The other run, in any of the same forms.
        labels: A SWE-bench report or a CSV that says which runs passed.
        policy: A policy whose `tools` are used to read the runs.
        skip_broken: Pass over broken files in a folder, with a warning.
    """
    profiler = make_profiler(policy, None)
    raw = list(checking_tools((_load_run(run, labels, skip_broken) for run in (a, b)), profiler.policy.tools))
    runs = [redacted(run) for run in raw]
    byte = _first_byte(runs[0].messages, runs[1].messages)
    identical = byte is None and to_json(raw[0].messages) == to_json(raw[1].messages)
    profiles, steps = list(map(profiler, runs)), [run.steps(profiler.policy.tools) for run in runs]
    index, differing = _first_differing_action(*steps), None
    if index is not None:
        differing = ActionDifference(
            index + 1, *(ends(action(s[index]), 600) if index < len(s) else None for s in steps)
        )
    first, second = profiles

    def row(i: int, j: int) -> AlignedSteps:
        left = (i + 1, str(first.moves[i])) if i >= 0 else (None, None)
        right = (j + 1, str(second.moves[j])) if j >= 0 else (None, None)
        return AlignedSteps(*left, *right)

    return Difference(
        a=RunSummary(first.run_id, first.success, len(first.moves)),
        b=RunSummary(second.run_id, second.success, len(second.moves)),
        identical=identical,
        byte=byte,
        action=differing,
        files=next((course for course, _ in convergence(profiles).pairs), None),
        alignment=[row(i, j) for i, j in align([first.moves, second.moves]).T.tolist()],
    )


def action_key(step: Step) -> str:
    """A key that is equal for steps that make the same calls, whatever their text and ids."""
    calls = [(call.name, call.command or call.arguments) for call in step.calls]
    return json.dumps(calls or step.text, sort_keys=True, default=str)


def _first_differing_action(a: Sequence[Step], b: Sequence[Step]) -> int | None:
    return next(
        (i for i, (x, y) in enumerate(zip_longest(map(action_key, a), map(action_key, b))) if x != y), None
    )


def _load_run(source: File | RecordedRun, labels: File | None, skip_broken: bool) -> RecordedRun:
    if isinstance(source, RecordedRun):
        run, path = source, source.source or source.run_id
    else:
        path = name = os.fspath(source)
        # Either the file's name or the run's id may hold a # of its own.
        cuts = [i for i, letter in enumerate(name) if letter == "#" and os.path.exists(name[:i])]
        wanted = None
        if cuts and not os.path.exists(name):
            path, wanted = name[: cuts[-1]], name[cuts[-1] + 1 :]
        run = _find_run(path, wanted, labels, skip_broken)
    if not run.messages:
        raise InputError("this run's messages were not recorded, so there is nothing to compare", path)
    return run


def _find_run(path: str, wanted: str | None, labels: File | None, skip_broken: bool) -> RecordedRun:
    ids: list[str] = []

    def matches(run: RecordedRun) -> bool:
        ids.append(run.run_id)
        return wanted in (None, run.run_id)

    found = list(islice(filter(matches, recorded(path, labels, skip_broken=skip_broken)), 2))
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(shorten(unknown("run", wanted, ids), 400) if ids else "holds no run", path)
    if wanted is not None:
        raise InputError(f"holds several runs with the id {wanted!r}", path)
    raise InputError(f"holds several runs; choose one, as in {path}#{ids[0]}", path)


def _first_byte(a: Sequence[Message], b: Sequence[Message]) -> ByteDifference | None:
    """Messages are given as JSON. The order of their keys is ignored."""
    pairs = enumerate(zip_longest(a, b, fillvalue=_ABSENT))
    index, (one, other) = next(((i, pair) for i, pair in pairs if pair[0] != pair[1]), (-1, (None, None)))
    if index < 0:
        return None
    longer = b if one is _ABSENT else a
    path, values = _first_field(one, other, ())
    x, y = ("" if v is _ABSENT else v if isinstance(v, str) else json.dumps(v) for v in values)
    at = shared_length(x, y)
    offset = shared_length(*(text[: at + 1].encode(errors="surrogatepass") for text in (x, y)))
    source = _source(a, b, index, path, (x, y), at)
    return ByteDifference(
        step=len(spans(longer[: index + 1])) - 1,
        message=index + 1,
        field="".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip("."),
        offset=offset,
        before=x[max(at - _NEAR, 0) : at],
        a=x[at : at + _NEAR],
        b=y[at : at + _NEAR],
        source=source,
        meaning=SOURCES[source],
    )


def _first_field(
    a: Any, b: Any, path: tuple[str | int, ...]
) -> tuple[tuple[str | int, ...], tuple[Any, Any]]:
    parts: list[tuple[str | int, Any, Any]] = []
    if isinstance(a, dict) and isinstance(b, dict):
        parts = [(key, a.get(key, _ABSENT), b.get(key, _ABSENT)) for key in {**a, **b}]
    elif isinstance(a, list) and isinstance(b, list):
        parts = [(i, *pair) for i, pair in enumerate(zip_longest(a, b, fillvalue=_ABSENT))]
    return next((_first_field(x, y, (*path, key)) for key, x, y in parts if x != y), (path, (a, b)))


def _source(
    a: Sequence[Message],
    b: Sequence[Message],
    index: int,
    path: Sequence[str | int],
    texts: tuple[str, str],
    at: int,
) -> str:
    views = [parse_message(run[index]) for run in (a, b) if index < len(run)]
    if any(NOTE_MARK in text[at : at + 200] for text in texts) or any(
        seen.role == "user" and seen.text.startswith(NOTE_MARK) for seen in views
    ):
        return "guard"
    if len(views) < 2:
        return "length"
    if path and path[0] in _RECORDS:
        return "metadata"
    if path and path[-1] in _IDS and "input" not in path:
        # The calls' ids were equal, so results with other ids came back in another order.
        return "order" if views[0].results else "call_id"
    if any(seen.role == "assistant" for seen in views):
        return "model"
    kinds = {volatile_at(text[max(at - 200, 0) : at + 200], min(at, 200)) for text in texts}
    if len(kinds) == 1 and (kind := kinds.pop()) in SOURCES:
        return str(kind)
    if sorted(_items(texts[0])) == sorted(_items(texts[1])):
        return "order"
    *_, before = spans(a[: index + 1])
    fenced = "```" in before.parsed[0].text and before.replies and len(before.parsed) == before.replies + 1
    return "prompt" if views[0].role == "system" or (is_person(views[0]) and not fenced) else "environment"


def _items(text: str) -> list[str]:
    return text.translate(str.maketrans(",{}[]", "     ")).split()
