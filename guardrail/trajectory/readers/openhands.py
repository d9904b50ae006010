"""OpenHands: a harness's `output.jsonl`, a list of events, and the log of a model call."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from guardrail.trajectory.content import text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import Json, dig, first, recorded, total
from guardrail.trajectory.readers.openhands_events import is_event, to_messages
from guardrail.trajectory.readers.records import records_in
from guardrail.trajectory.recorded import RecordedRun

_CALL_LOG = re.compile(r"(.+)-(\d{10}\.\d+)\.json")


def is_output(record: Json) -> bool:
    if "history" not in record:
        return False
    start = dig(record, "history", 0, 0) or dig(record, "history", 0)
    return is_event(start) if start else "instance_id" in record or "issue" in record


def is_call_log(record: Json) -> bool:
    return {"messages", "response", "kwargs"} <= record.keys()


def read_output(record: Json, path: Path) -> Iterator[RecordedRun]:
    # Early versions wrote pairs of an action and its observation.
    events = [e for entry in record["history"] or () for e in (entry if isinstance(entry, list) else [entry])]
    known = _from_events(events)
    task, resolved = record.get("instance_id"), dig(record, "report", "resolved")
    if isinstance(issue := record.get("issue"), dict):
        task = f"{issue['owner']}__{issue['repo']}-{issue['number']}"
    used = dig(record, "metrics", "accumulated_token_usage")
    given = {
        "task_id": task,
        "success": record.get("success") if resolved is None else resolved,
        "patch": record.get("git_patch") or dig(record, "test_result", "git_patch"),
        "model": dig(record, "metadata", "llm_config", "model") or dig(record, "metadata", "llm", "model"),
        "cost": dig(record, "metrics", "accumulated_cost"),
        "tokens": total(dig(used, key) for key in ("prompt_tokens", "completion_tokens")),
    }
    yield recorded(to_messages(events), **known | {k: v for k, v in given.items() if v is not None})


def read_events(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    events = list(records)
    yield recorded(to_messages(events), **_from_events(events))


def read_call_log(record: Json, path: Path) -> Iterator[RecordedRun]:
    """The `fncall_` keys hold the same conversation, with its calls as calls and not as text."""
    response = record.get("fncall_response") or record["response"]
    named = _CALL_LOG.fullmatch(path.name)
    run = recorded(
        [*(record.get("fncall_messages") or record["messages"]), chat.reply_from(response)],
        agent="openhands",
        model=response.get("model") or (named[1] if named else None),
        started=record.get("timestamp"),
    )
    run.tokens = None  # the usage is that of the last call alone
    yield run


def is_superseded(record: Json, path: Path) -> bool:
    """Every model call has a log, and each holds the ones before it: only a run's last one counts."""
    if not (is_call_log(record) and _CALL_LOG.fullmatch(path.name)):
        return False
    times = {file: float(m[2]) for file in path.parent.iterdir() if (m := _CALL_LOG.fullmatch(file.name))}
    following = min(
        (file for file in times if times[file] > times[path]), key=times.__getitem__, default=None
    )
    later = next(records_in(following), None) if following else None
    return later is not None and _task_text(later.value) == _task_text(record)


def _task_text(log: Json) -> str:
    """Marks for the prompt cache move from call to call, so the words alone are compared."""
    return text_of(dig(log, "messages", 1, "content"))


def _from_events(events: list[Json]) -> Json:
    return {
        "agent": "openhands",
        "model": first(events, "tool_call_metadata", "model_response", "model"),
        "started": first(events, "timestamp"),
        "cost": first(reversed(events), "llm_metrics", "accumulated_cost"),
    }
