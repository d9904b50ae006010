"""opencode's sessions: its database, its older `storage` folder, `export` and `run --format json`."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.messages import Json, dig, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, number, recorded, total
from guardrail.trajectory.readers.records import Record, value_in
from guardrail.trajectory.recorded import RecordedRun

_MESSAGES = "select id, data from message where session_id = ? order by time_created, id"
_PARTS = "select data from part where message_id = ? order by id"


def is_export(record: Json) -> bool:
    return isinstance(record.get("info"), dict) and dig(record, "messages", 0, "parts") is not None


def is_stored_session(record: Json) -> bool:
    return str(record.get("id")).startswith("ses_") and "projectID" in record


def is_event(record: Json) -> bool:
    return "sessionID" in record and dig(record, "part", "messageID") is not None


def read_export(record: Json, path: Path) -> Iterator[RecordedRun]:
    created = dig(record, "info", "time", "created")
    messages: list[Json] = []
    costs = []
    for message in record["messages"]:
        info = message["info"]
        parts = message["parts"]
        if created and (dig(info, "time", "created") or created) < created:
            continue  # a fork copied it from its parent, to whose run it belongs
        typed = _text([part for part in parts if not part.get("synthetic")], "text")
        if info["role"] == "user" and typed:
            messages.append(chat.user(typed))
        elif info["role"] == "user" or info.get("summary") is True:  # added context, or a compaction
            messages.append(chat.system(_text(parts, "text")))
        else:
            for step in _steps(parts):
                finish = next((part for part in step if part["type"] == "step-finish"), info)
                messages += _reply(step, finish)
                costs.append(finish.get("cost"))
    yield recorded(
        messages,
        run_id=dig(record, "info", "id"),
        agent="opencode",
        model=first(record["messages"], "info", "modelID"),
        started=created,
        cost=total(costs),
    )


def read_stored_session(record: Json, path: Path) -> Iterator[RecordedRun]:
    """The session is `storage/session/PROJECT/ID.json`. Each message and each part has its own file."""
    storage = path.resolve().parent.parent.parent

    def values(kind: str, owner: str) -> list[Any]:
        return [value_in(file) for file in sorted((storage / kind / Path(owner).name).glob("*.json"))]

    messages = [
        {"info": info, "parts": values("part", info["id"])} for info in values("message", record["id"])
    ]
    if messages:
        yield from read_export({"info": record, "messages": messages}, path)


def read_events(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    """The events hold the replies, but not the task."""
    events = [record for record in records if is_event(record)]
    message = {"info": {"role": "assistant"}, "parts": [event["part"] for event in events]}
    session = {"id": first(events, "sessionID"), "time": {"created": first(events, "timestamp")}}
    yield from read_export({"info": session, "messages": [message]}, path)


def is_database(path: Path) -> bool:
    return path.name.startswith("opencode") and path.suffix == ".db"


def records_in_database(path: Path) -> Iterator[Record]:
    """Each session, in the form of an export."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            for session, created in database.execute("select id, time_created from session order by 2, 1"):
                messages = []
                for message, info in database.execute(_MESSAGES, [session]):
                    parts = [json.loads(part) for (part,) in database.execute(_PARTS, [message])]
                    messages.append({"info": json.loads(info), "parts": parts})
                if messages:
                    info = {"id": session, "time": {"created": created}}
                    yield Record(0, {"info": info, "messages": messages})
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise InputError(f"cannot be read as opencode's database ({error})", path) from None


def _steps(parts: list[Json]) -> list[list[Json]]:
    """The parts of each model call. In older versions one message holds a whole turn."""
    steps: list[list[Json]] = [[]]
    for part in parts:
        steps[-1].append(part)
        if part["type"] == "step-finish":
            steps.append([])
    return [step for step in steps if any(part["type"] in ("text", "tool", "step-finish") for part in step)]


def _reply(parts: list[Json], finish: Json) -> Iterator[Json]:
    calls = [part for part in parts if part["type"] == "tool"]
    tokens = finish.get("tokens") or {}
    cached = dig(tokens, "cache", "read")
    cache_write = dig(tokens, "cache", "write")
    read = total([tokens.get("input"), cached, cache_write])
    cut_off = "length" if finish.get("reason") == "length" else None
    yield chat.reply(
        _text(parts, "text"),
        [chat.call(call["callID"], call["tool"], call["state"].get("input")) for call in calls],
        reasoning_content=_text(parts, "reasoning"),
        usage=chat.usage(read, total([tokens.get("output"), tokens.get("reasoning")]), cached, cache_write),
        finish_reason=cut_off,
    )
    for call in calls:
        state = call["state"]
        if state["status"] == "error":
            yield chat.result(call["callID"], state.get("error"), failed=True)
        elif state["status"] == "completed":
            code = number(dig(state, "metadata", "exit"))
            output = state.get("output")
            if code:
                output = chat.command_output(int(code), output)
            yield chat.result(call["callID"], output)


def _text(parts: list[Json], kind: str) -> str:
    return text_of([part for part in parts if part["type"] == kind])
