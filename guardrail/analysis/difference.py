"""`diff`: the first byte and the first action in which two runs differ, and the likely cause."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any

from guardrail.analysis.alignment import align
from guardrail.analysis.runs import File, PolicySource, Profiler, action_text, redacted
from guardrail.analysis.states import COURSES, convergence
from guardrail.errors import InputError, unknown
from guardrail.report import Report, Sentence, Table
from guardrail.trajectory.messages import Message, parse_message, to_json
from guardrail.trajectory.readers import checking_tools, read_runs
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.scrub import volatile_at
from guardrail.trajectory.split import is_person, spans
from guardrail.trajectory.step import Step
from guardrail.trajectory.transcript import NOTE_MARK
from guardrail.util.text import count, shared_length, shorten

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
_ROWS = 20  # of the alignment, in the terminal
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

    def report(self) -> Report:
        parts: list[Sentence | Table] = []
        for name, run in (("A", self.a), ("B", self.b)):
            label = {True: "passed", False: "failed", None: "no label"}[run.success]
            parts.append(Sentence(f"{name}: {shorten(run.run_id)} ({count(run.steps, 'step')}, {label})"))
        if self.identical:
            parts.append(Sentence("\nTheir messages match byte for byte.", "finding"))
        elif self.byte:
            parts += _describe_byte(self.byte)
        else:
            parts.append(
                Sentence("\nTheir messages differ only in keys or tokens, which are not shown.", "finding")
            )
        if self.action:
            parts.append(Sentence(f"\nFirst differing action: step {self.action.step}", "finding"))
            for name, did in (("A", self.action.a), ("B", self.action.b)):
                text = "(has ended)" if did is None else did.replace("\n", "\n     ")
                parts.append(Sentence(f"  {name}: {text}"))
            parts.append(self._alignment_from(max(self.action.step - 3, 0)))
        elif not self.identical:
            parts.append(Sentence("\nEvery step takes the same action in both."))
        if self.files:
            parts.append(Sentence(f"Their files {COURSES[self.files]}."))
        return Report("The first difference", parts, self.to_json)

    def _alignment_from(self, first: int) -> Table:
        rows = []
        for row in self.alignment[first : first + _ROWS]:
            sign = "=" if row.a == row.b else "≠"
            rows.append((row.step_a or "", row.a or "", sign, row.step_b or "", row.b or ""))
        title = "Aligned by kind and target"
        if len(rows) < len(self.alignment):
            title += f" ({len(rows)} of {len(self.alignment)} columns; --json has all)"
        return Table(title, ("Step", "A", "", "Step", "B"), rows)


def _describe_byte(byte: ByteDifference) -> list[Sentence]:
    def escaped(text: str) -> str:  # to one line of ASCII, so that the mark lines up and nothing is invisible
        return json.dumps(text)[1:-1].replace('\\"', '"')

    place = f"byte {byte.offset:,} of {shorten(byte.field)}" if byte.field else "as a whole"
    before = escaped(byte.before)[-30:]
    return [
        Sentence(f"\nFirst differing byte: step {byte.step}, message {byte.message}, {place}", "finding"),
        Sentence(f"  A: {before}{escaped(byte.a)[:44] or '(ends)'}"),
        Sentence(f"  B: {before}{escaped(byte.b)[:44] or '(ends)'}"),
        Sentence(f"     {' ' * len(before)}^"),
        Sentence(f"Likely source: {byte.meaning}."),
    ]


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
    profiler = Profiler(policy)
    loaded = (_load_run(run, labels, skip_broken) for run in (a, b))
    raw = list(checking_tools(loaded, profiler.policy.tools, profiler.policy.irreversible))
    runs = [redacted(run) for run in raw]
    byte = _first_byte(runs[0].messages, runs[1].messages)
    identical = byte is None and to_json(raw[0].messages) == to_json(raw[1].messages)
    first, second = map(profiler.profile, runs)

    def row(i: int, j: int) -> AlignedSteps:
        left = (i + 1, str(first.moves[i])) if i >= 0 else (None, None)
        right = (j + 1, str(second.moves[j])) if j >= 0 else (None, None)
        return AlignedSteps(*left, *right)

    return Difference(
        a=RunSummary(first.run_id, first.success, len(first.moves)),
        b=RunSummary(second.run_id, second.success, len(second.moves)),
        identical=identical,
        byte=byte,
        action=_first_action(*(run.steps(profiler.policy.tools) for run in runs)),
        files=next((course for course, _ in convergence([first, second]).pairs), None),
        alignment=[row(i, j) for i, j in align([first.moves, second.moves]).T.tolist()],
    )


def action_key(step: Step) -> str:
    """A key that is equal for steps that make the same calls, whatever their text and ids."""
    calls = [(call.name, call.command or call.arguments) for call in step.calls]
    return json.dumps(calls or step.text, sort_keys=True, default=str)


def _first_action(a: Sequence[Step], b: Sequence[Step]) -> ActionDifference | None:
    same = shared_length(map(action_key, a), map(action_key, b))
    if same == len(a) == len(b):
        return None
    return ActionDifference(same + 1, _action_at(a, same), _action_at(b, same))


def _action_at(steps: Sequence[Step], index: int) -> str | None:
    if index == len(steps):
        return None
    text = action_text(steps[index])
    if len(text) <= 640:
        return text
    return f"{text[:400]}\n[… {len(text) - 600:,} characters left out …]\n{text[-200:]}"


def _load_run(source: File | RecordedRun, labels: File | None, skip_broken: bool) -> RecordedRun:
    if not isinstance(source, RecordedRun):
        source = _find_run(os.fspath(source), labels, skip_broken)
    if not source.messages:
        cause = "this run's messages were not recorded, so there is nothing to compare"
        raise InputError(cause, source.source or source.run_id)
    return source


def _find_run(name: str, labels: File | None, skip_broken: bool) -> RecordedRun:
    # Either the file's name or the run's id may hold a # of its own.
    ends = [i for i, letter in enumerate(f"{name}#") if letter == "#" and os.path.exists(name[:i])]
    path = name[: max(ends, default=None)]
    wanted = name[len(path) + 1 :]
    ids = []
    found: list[RecordedRun] = []
    for run in read_runs(path, labels, skip_broken=skip_broken):
        ids.append(run.run_id)
        if wanted in ("", run.run_id):
            if found and wanted:
                raise InputError(f"holds several runs with the id {wanted!r}", path)
            if found:
                raise InputError(f"holds several runs; choose one, as in {path}#{ids[0]}", path)
            found.append(run)
    if not ids:
        raise InputError("holds no run", path)
    if not found:
        raise InputError(shorten(unknown("run", wanted, ids), 400), path)
    return found[0]


def _first_byte(a: Sequence[Message], b: Sequence[Message]) -> ByteDifference | None:
    """Messages are given as JSON. The order of their keys is ignored."""
    index = shared_length(a, b)
    if index == len(a) == len(b):
        return None
    pair = next(zip_longest(a[index:], b[index:], fillvalue=_ABSENT))
    path, x, y = _first_field(*pair, "")
    at = shared_length(x, y)
    offset = shared_length(*(text[: at + 1].encode(errors="surrogatepass") for text in (x, y)))
    source = _source(a, b, index, path.lstrip("."), (x, y), at)
    return ByteDifference(
        step=len(spans(max(a[: index + 1], b[: index + 1], key=len))) - 1,
        message=index + 1,
        field=path.lstrip("."),
        offset=offset,
        before=x[max(at - _NEAR, 0) : at],
        a=x[at : at + _NEAR],
        b=y[at : at + _NEAR],
        source=source,
        meaning=SOURCES[source],
    )


def _as_text(value: Any) -> str:
    if value is _ABSENT:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _first_field(a: Any, b: Any, path: str) -> tuple[str, str, str]:
    """The path of the first field in which `a` and `b` differ, and its text in each."""
    parts = []
    if isinstance(a, dict) and isinstance(b, dict):
        parts = [(f".{key}", a.get(key, _ABSENT), b.get(key, _ABSENT)) for key in {**a, **b}]
    elif isinstance(a, list) and isinstance(b, list):
        parts = [(f"[{i}]", *pair) for i, pair in enumerate(zip_longest(a, b, fillvalue=_ABSENT))]
    for key, x, y in parts:
        if x != y:
            return _first_field(x, y, path + key)
    return path, _as_text(a), _as_text(b)


def _source(
    a: Sequence[Message], b: Sequence[Message], index: int, field: str, texts: Sequence[str], at: int
) -> str:
    """A key of SOURCES, for messages that first differ at `index`, where `texts` of `field` part `at`."""
    views = [parse_message(run[index]) for run in (a, b) if index < len(run)]
    note_in_text = any(NOTE_MARK in text[at : at + 200] for text in texts)
    note_as_message = any(view.role == "user" and view.text.startswith(NOTE_MARK) for view in views)
    if note_in_text or note_as_message:
        return "guard"
    if len(views) < 2:
        return "length"
    path = re.split(r"[.\[]", field)
    if path[0] in _RECORDS:
        return "metadata"
    if path[-1] in _IDS and "input" not in path:
        # The calls' ids were equal, so results with other ids came back in another order.
        if views[0].results:
            return "order"
        return "call_id"
    if any(seen.role == "assistant" for seen in views):
        return "model"
    kinds = {volatile_at(text[max(at - 200, 0) : at + 200], min(at, 200)) for text in texts}
    if len(kinds) == 1 and (kind := kinds.pop()) in SOURCES:
        return str(kind)
    one, other = (sorted(re.findall(r"[^\s,{}\[\]]+", text)) for text in texts)
    if one == other:
        return "order"
    *_, before = spans(a[: index + 1])
    fenced = "```" in before.parsed[0].text and before.replies and len(before.parsed) == before.replies + 1
    if views[0].role == "system" or (is_person(views[0]) and not fenced):
        return "prompt"
    return "environment"
