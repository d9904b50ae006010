"""Read a journal. It is checked like any other file, since people edit journals too."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import TypeAdapter

from guardrail.errors import InputError, too_new
from guardrail.trajectory.journal import FORMAT, MARK
from guardrail.trajectory.messages import Json
from guardrail.trajectory.readers.fields import DAMAGED, check_messages, label_from, number
from guardrail.trajectory.recorded import Guarded, Intervention, JournalStep, LaunchResult, RecordedRun
from guardrail.trajectory.verdict import Verdict
from guardrail.util.text import quote

_COUNTS = ("number", "parent", "head", "step", "tokens")
_NUMBERS = (*_COUNTS, "risk", "elapsed")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("risk", "elapsed", "holdout"), int | float),
    **dict.fromkeys(("cost", "own_cost"), int | float | NoneType),
    **dict.fromkeys(("run_id", "action", "rule", "policy", "classifier", "process"), str),
    **dict.fromkeys(("task_id", "model", "started", "patch", "files", "outcome", "client"), (str, NoneType)),
    **dict.fromkeys(("tags", "tools", "details", "diffs"), dict),
    "alarm": bool,
}
_STEP_FIELDS = (
    *("number", "parent", "messages", "risk", "alarm", "tokens", "elapsed", "files", "model", "cost"),
    *("verdict", "own_tokens", "own_cost", "diffs"),
)


def read(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    lines = iter(records)
    start = next(lines)
    if start[MARK] != FORMAT:
        raise InputError(too_new(start[MARK], FORMAT))
    _check(start)
    steps: dict[int, Json] = {}
    decisions: list[Json] = []
    end: Json = {}
    head = 0
    success = None
    process = start.get("process")
    client = None
    launch = None
    for record in _upgraded(_with_gaps_filled(lines)):
        kind = record.get("type")
        if kind == "step":
            head = record["number"]  # a run resumed from an earlier state takes its numbers again
            if not 0 <= record["parent"] < head <= len(steps) + 1:
                raise InputError(f"step {head} follows a step that the journal lacks")
            steps[head] = record
        elif kind == "decision":
            decisions.append(record)
        elif kind in ("fork_end", "retry_end", "nudge_end"):
            ended = [made for made in decisions if f"{made['action']}_end" == kind and not made["held"]]
            ended = [made for made in ended if not made["details"].get("refused")]
            if ended:  # unless its line was damaged
                ended[-1]["details"].update(record["details"])
        elif kind == "verdict":
            steps[record["number"]]["verdict"] = Verdict.from_stored(record)
        elif kind == "end":
            end = record
        elif kind == "launch":
            launch = TypeAdapter(LaunchResult).validate_python(record)
            if not 0 <= launch.own < len(launch.attempts):
                raise InputError(f"malformed journal: launch made no attempt {launch.own}")
        elif kind == "label":
            success = record["success"]
        elif kind == "mark":
            for decision in decisions:
                same = all(decision[key] == record[key] for key in ("step", "rule", "action"))
                if same and decision["details"].get("call_id") == record.get("call_id"):
                    decision["details"]["marked_wrong"] = record["wrong"]
        head = record.get("head", head)
        process = record.get("process", process)
        client = record.get("client", client)

    surviving = set()
    while head:
        surviving.add(head)
        head = steps[head]["parent"]
    made = [
        Intervention(**{key: record[key] for key in ("step", "action", "rule", "reason", "details", "held")})
        for record in decisions
    ]
    guarded = Guarded(
        **{key: start[key] for key in ("policy", "classifier", "tools", "held_out", "holdout")},
        steps=[
            JournalStep(
                **{key: record[key] for key in _STEP_FIELDS},
                symptoms=tuple(record["symptoms"]),
                survived=record["number"] in surviving,
            )
            for record in steps.values()
        ],
        interventions=[decision for decision in made if not decision.held],
        held=[decision for decision in made if decision.held],
        outcome=end.get("outcome"),
        stopped=bool(end.get("stopped_by")),
        process=process,
        client=client,
        launch=launch,
    )
    messages = [message for step in guarded.steps if step.survived for message in step.messages]
    spent = {"tokens": 0, "cost": None, **steps.get(len(steps), {}), **end}
    yield RecordedRun(
        messages + end.get("messages", []),
        **{key: start[key] for key in ("run_id", "task_id", "started", "tags")},
        model=start["model"] or steps.get(1, {}).get("model"),  # a graph learns it only from the first reply
        success=success,
        tokens=spent["tokens"],
        cost=spent["cost"],
        estimated=any(record["estimated"] for record in steps.values()),
        patch=end.get("patch"),
        source=str(path),
        guarded=guarded,
        agent=start["tags"].get("agent"),
    )


def _upgraded(records: Iterator[Json]) -> Iterator[Json]:
    """The records with every field of today's. No other code knows what earlier releases left out."""
    spent: dict[int, tuple[int, float | None]] = {}  # tokens and dollars so far, by step
    for record in records:
        if record.get("type") == "step":
            tokens, cost = spent.get(record["number"] - 1, (0, 0.0))
            spent[record["number"]] = record["tokens"], record.get("cost")
            defaults: Json = dict.fromkeys(("model", "cost", "own_cost", "verdict", "diffs"))
            defaults |= {"messages": [], "symptoms": [], "own_tokens": record["tokens"] - tokens}
            if usage := record.get("usage"):
                defaults["own_tokens"] = usage["input"] + usage["output"]
            if cost is not None and record.get("cost") is not None:
                defaults["own_cost"] = record["cost"] - cost
            record = {**defaults, "estimated": usage is None, **record}
        elif record.get("type") == "verdict" and "checks" not in record:
            passes = record["signals"].get("check_passes")
            if passes is not None:  # any failure of the check then counted against the work
                record["signals"].setdefault("unsolved", not passes)
        yield record


def _with_gaps_filled(records: Iterator[Json]) -> Iterator[Json]:
    """A step whose line is damaged comes back with no messages, so that later steps keep their place."""
    latest: Json = {"number": 0, "risk": 0.0, "alarm": False, "tokens": 0, "elapsed": 0.0, "files": None}
    highest = 0
    damaged = 0
    for record in records:
        if record is DAMAGED:
            damaged += 2  # a torn record often shares its line with the next one
            continue
        _check(record)
        is_step = record.get("type") == "step"
        needed = max(record.get("number", 0) - is_step, record.get("head", 0))
        while highest < needed and damaged:
            highest += 1
            damaged -= 1
            yield latest | {"type": "step", "number": highest, "parent": highest - 1}
        if is_step:
            latest = {key: record[key] for key in latest}
            highest = max(highest, record["number"])
        yield record


def _check(record: Json) -> None:
    for key in filter(_TYPES.__contains__, record):
        if not isinstance(record[key], _TYPES[key]) or (key in _NUMBERS and number(record[key]) is None):
            raise InputError(f"malformed journal: {key} cannot be {quote(str(record[key]), 40)}")
    check_messages(record.get("messages", []), any_role=True)  # a host may have roles of its own
    if "success" in record:
        record["success"] = label_from(record["success"])
