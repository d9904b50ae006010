"""The project's own runs format, and bare lists of messages."""

import difflib
import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.trajectory.messages import Json
from guardrail.trajectory.readers.fields import is_message, recorded
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import quote

_VITAL = ("messages", "run_id", "task_id", "success")


def is_run(record: Json) -> bool:
    messages = record.get("messages")
    if isinstance(messages, str):
        return messages.startswith("[")
    return isinstance(messages, list) and (not messages or any(map(is_message, messages[:5])))


def is_nearly_run(value: Any) -> bool:
    """Whether a record that is no run has a list whose key looks like a misspelt `messages`."""
    if not isinstance(value, dict):
        return False
    keys = [key[:40].lower() for key, part in value.items() if isinstance(part, list)]
    return bool(difflib.get_close_matches("messages", keys[:200], cutoff=0.85))


def read_run(record: Json, path: Path) -> Iterator[RecordedRun]:
    if cause := _misspelt(tuple(record)):
        raise InputError(cause)
    if "messages" not in record:
        raise InputError("not a run in any known format: it has no messages")
    messages = record["messages"]
    if isinstance(messages, str) and messages.startswith("["):  # as a table's column holds them
        messages = json.loads(messages)
    run = recorded(messages, **{"task_id": record.get("instance_id"), **record})
    if isinstance(started := record.get("started"), str) and started and not run.started:
        raise InputError(f"started {quote(started, 40)} should be ISO 8601, as in 2026-01-31T09:00:00Z")
    yield run


def read_messages(messages: Iterable[Any], path: Path) -> Iterator[RecordedRun]:
    yield recorded(list(messages))


@functools.lru_cache(maxsize=64)
def _misspelt(keys: tuple[str, ...]) -> str | None:
    """A record may have keys of its own, but a near miss of one that it lacks would lose a label or an id."""
    lacking = [key for key in _VITAL if key not in keys]
    for key in keys[:200]:
        if near := difflib.get_close_matches(key[:40].lower(), lacking, n=1, cutoff=0.85):
            return unknown("key", key, near)
    return None
