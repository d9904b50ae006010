"""Reproducible mode: remove timings, ids and dates from what a model is shown."""

import os
from pathlib import Path
from typing import Any

from guardrail.trajectory.dialects import parse_message
from guardrail.trajectory.scrub import scrub

EPOCH = 1_577_836_800  # the start of 2020
VARIABLES = {"PYTHONHASHSEED": "0", "TZ": "UTC", "SOURCE_DATE_EPOCH": str(EPOCH)}
_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")
_TEXTS = ("content", "text", "output")


def normalise(messages: list[dict[str, Any]], step: int) -> list[dict[str, Any]]:
    """One step's messages, with its call ids numbered and its tool output scrubbed."""
    views = [parse_message(message) for message in messages]
    requests = [request for seen in views for request in seen.requests]
    ids = {request.id: f"call_{step}_{index}" for index, request in enumerate(requests, 1)}
    return [_normalise(m, ids, seen.role != "assistant") for m, seen in zip(messages, views, strict=True)]


def fix_times(folder: Path, step: int) -> None:
    """Date each changed file by its step, so that build tools still see which is newer."""
    for path in (folder, *folder.rglob("*")):
        if not EPOCH <= os.lstat(path).st_mtime <= EPOCH + step:
            os.utime(path, (EPOCH + step, EPOCH + step), follow_symlinks=False)


def _normalise(value: Any, ids: dict[str, str], is_output: bool, key: str = "") -> Any:
    if isinstance(value, dict) and key != "input":  # a call's arguments are the model's own words
        return {name: _normalise(part, ids, is_output, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_normalise(part, ids, is_output, key) for part in value]
    if isinstance(value, str) and key in _IDS:
        return ids.get(value, value)
    return scrub(value) if isinstance(value, str) and is_output and key in _TEXTS else value
