"""The guard's edits to a list of messages that the host owns."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from guardrail.trajectory.content import blocks_of, get, to_json
from guardrail.trajectory.dialects import Message, ParsedMessage, parse_message

# The first letter of a key: a reply with no calls, a reply with calls, results, a user's or system's text.
ANSWER, CALLS, RESULTS, PROMPT = "a", "c", "r", "w"


@dataclass
class Overlay:
    keys: list[str] = field(default_factory=list)  # of the host's messages
    # What is sent in place of the message at an index. None stands for that message itself.
    edits: list[tuple[int, list[Message | None]]] = field(default_factory=list)

    def realigned(self, keys: list[str]) -> "Overlay":
        """The same edits for a host's list that now has `keys`. It may have been trimmed or rewritten."""
        if not self.edits or keys[: len(self.keys)] == self.keys:
            return Overlay(keys, self.edits)
        moved = dict(_matching_indexes(self.keys, keys))
        return Overlay(keys, [(moved[at], instead) for at, instead in self.edits if at in moved])

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """The host's `messages` with the edits made."""
        if not self.edits:
            return list(messages)
        edits = dict(self.edits)
        return [
            own if sent is None else sent for at, own in enumerate(messages) for sent in edits.get(at, [None])
        ]

    def update(self, messages: Sequence[Message], wanted: list[Message]) -> None:
        """Replace the edits by those that turn the host's `messages` into `wanted`."""
        if self.apply(messages) == wanted:
            return
        sources, at = dict(_matching_indexes(keys_of(wanted), self.keys)), 0
        slots: list[list[Message | None]] = [[] for _ in messages]
        for index, message in enumerate(wanted):
            at = sources.get(index, at)
            slots[at].append(None if index in sources and message == messages[at] else message)
        self.edits = [(at, slot) for at, slot in enumerate(slots) if slot != [None]]


def without_cache_marks(message: Message, is_json: bool = False) -> Any:
    """A JSON copy of `message` without `cache_control`, which callers move from one request to the next.

    If it `is_json` already and has no mark, it is not copied.
    """
    if is_json and isinstance(message, dict) and "cache_control" not in message:
        blocks = blocks_of(message.get("content"))
        if not (blocks and any(isinstance(block, dict) and "cache_control" in block for block in blocks)):
            return message
    copy = to_json(message)
    for holder in (copy, *blocks_of(get(copy, "content"))):
        if isinstance(holder, dict):
            holder.pop("cache_control", None)
    return copy


def read_message(message: Message) -> ParsedMessage:
    """As `parse_message`, but one that cannot be read is a text, so that the edits around it still apply."""
    try:
        return parse_message(message)
    except (TypeError, ValueError, AttributeError, LookupError):
        return ParsedMessage("system", repr(message))


def keys_of(messages: Sequence[Message], known: Sequence[str] = ()) -> list[str]:
    """A key for each of `messages` that survives masking, and the small changes made in storing a reply.

    `known` are the keys of the first few, if they have been computed before.
    """
    keys, calls_key = list(known), next((key for key in reversed(known) if key[0] == CALLS), "")
    for original in messages[len(known) :]:
        message = read_message(original)
        if message.results:  # some servers give every call the same id, so the calls' key is part of it
            keys.append(_key(RESULTS, calls_key, [result.id for result in message.results]))
        elif message.requests:
            calls_key = _key(CALLS, [(request.id, request.name) for request in message.requests])
            keys.append(calls_key)
        elif "compaction" in message.opaque:  # it is all that the next request will share with this one
            parts = [
                part for part in (original, *blocks_of(get(original, "content"))) if _is_compaction(part)
            ]
            keys.append(_key(ANSWER, [get(p, "encrypted_content") or get(p, "content") for p in parts]))
        else:
            keys.append(_key(ANSWER if message.role == "assistant" else PROMPT, message.text.strip()))
    return keys


def last_reply(keys: Sequence[str]) -> int | None:
    """The index in `keys` of the latest reply; of its last call, if it made any."""
    last = next((at for at in reversed(range(len(keys))) if keys[at][0] in (ANSWER, CALLS)), None)
    return last - 1 if last and keys[last][0] == ANSWER and keys[last - 1][0] == CALLS else last


def _is_compaction(part: Any) -> bool:
    return bool(get(part, "type") == "compaction")


def _key(kind: str, *parts: object) -> str:
    return kind + hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _matching_indexes(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The indexes of each message that is in both lists. A prompt reworded in place counts as the same."""
    for change, a, a_end, b, b_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        only_prompts = all(key[0] == PROMPT for key in (*old[a:a_end], *new[b:b_end]))
        if change == "equal" or (only_prompts and a_end - a == b_end - b):
            yield from zip(range(a, a_end), range(b, b_end), strict=True)
