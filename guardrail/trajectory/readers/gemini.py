"""Gemini CLI's sessions: `chats/session-*.jsonl`, or one JSON document in older versions."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from guardrail.trajectory.messages import Json, dig, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, recorded, total
from guardrail.trajectory.recorded import RecordedRun

_COMMAND = re.compile(r"/[\w:-]+(?:\s|$)")


def is_document(record: Json) -> bool:
    return "sessionId" in record and "projectHash" in record and "messages" in record


def is_line(record: Json) -> bool:
    return ("sessionId" in record and "projectHash" in record) or record.get("type") == "gemini"


def read_document(record: Json, path: Path) -> Iterator[RecordedRun]:
    entries: list[Json] = record["messages"]
    messages: list[Json] = []
    for entry, following in zip(entries, [*entries[1:], {}], strict=False):
        if entry["type"] == "gemini":
            messages += _reply(entry)
        elif entry["type"] == "user" and (text := _text(entry.get("content"))):
            if _COMMAND.match(text) and following.get("type") != "gemini":  # for the program, not the model
                messages.append(chat.system(text))
            else:
                messages.append(chat.user(text))
    yield recorded(
        messages,
        run_id=record.get("sessionId"),
        agent="gemini-cli",
        model=first(entries, "model"),
        started=record.get("startTime"),
    )


def read_lines(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    """A message is written again whenever it changes. Those that were later removed ran, and stay."""
    header: Json = {}
    entries: dict[str, Json] = {}
    for record in records:
        if "projectHash" in record:
            header = header or record
        elif "id" in record and "type" in record:
            entries[record["id"]] = record
        for entry in dig(record, "$set", "messages") or ():
            entries.setdefault(entry["id"], entry)
    yield from read_document({**header, "messages": list(entries.values())}, path)


def _reply(entry: Json) -> Iterator[Json]:
    calls = entry.get("toolCalls") or []
    tokens = entry.get("tokens") or {}
    thoughts = [part.get(key) for part in entry.get("thoughts") or () for key in ("subject", "description")]
    written = total([tokens.get("output"), tokens.get("thoughts")])
    yield chat.reply(
        _text(entry.get("content")),
        [chat.call(call.get("id"), call["name"], call.get("args")) for call in calls],
        reasoning_content=text_of(thoughts),
        usage=chat.usage(tokens.get("input"), written, tokens.get("cached")),
    )
    for call in calls:
        failed = call.get("status") in ("error", "cancelled")
        result = call.get("result")
        if response := first(_parts(result), "functionResponse", "response"):
            yield chat.result(
                call.get("id"), response.get("error") or response.get("output", response), failed
            )
        elif result is not None or failed:
            yield chat.result(call.get("id"), _text(result), failed)


def _parts(content: Any) -> list[Any]:
    """Content is a string, a part, or a list of either."""
    return content if isinstance(content, list) else [content]


def _text(content: Any) -> str:
    return text_of([part for part in _parts(content) if not dig(part, "thought")])
