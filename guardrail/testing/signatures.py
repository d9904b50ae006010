"""Signatures that bind a scripted thinking block to its text and to all before it, as Anthropic's do."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

THINKING = ("thinking", "redacted_thinking")
_MEANING = ("type", "text", "id", "name", "input", "tool_use_id", "source")


def blocks(message: Json) -> list[Json]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


def sign(messages: list[Json], thought: str) -> str:
    """The signature of a thought that opens the reply to `messages`."""
    opening = {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}]}
    *_, (_, _, prefix, previous) = _thoughts([*messages, opening])
    return f"scripted.{_digest(thought)}.{prefix}.{previous}"


def broken_binding(messages: list[Json], drop_block: bool) -> tuple[int, str] | None:
    """The place and cause of the first scripted thinking block that no longer fits."""
    for at, block, prefix, previous in _thoughts(messages):
        if not block.get("signature", "").startswith("scripted."):
            continue
        _, text, signed_prefix, signed_previous = block["signature"].split(".")
        if text != _digest(block["thinking"]):
            return at, "a thinking block was changed"
        if prefix != signed_prefix and not drop_block:
            return at, "the messages before a thinking block have changed"
        if previous not in ("", signed_previous) and not drop_block:
            return at, "thinking was dropped from the middle of the history"
    return None


def _thoughts(messages: list[Json]) -> Iterator[tuple[int, Json, str, str]]:
    """Each thinking block, with digests of the other blocks before it and of the thought before it."""
    prefix = ""
    previous = ""
    for at, message in enumerate(messages):
        for block in blocks(message):
            if block.get("type") in THINKING:
                yield at, block, prefix, previous
                previous = _digest(prefix + block.get("thinking", ""))
            else:
                prefix = _digest(json.dumps([prefix, message["role"], _meaning(block)], sort_keys=True))


def _meaning(block: Json) -> list[Any]:
    """What the model reads of a block: cache marks and a string's form as a block do not count."""
    return [*(block.get(key) for key in _MEANING), *map(_meaning, blocks(block))]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
