"""Converts mini-swe-agent's messages to those that the guard reads, and back."""

from collections.abc import Sequence
from typing import Any

from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.wire import Json


class MiniMessages:
    """The guard never sees `extra`, so an output that it masks does not live on in `extra.raw_output`."""

    def __init__(self) -> None:
        self._cache: dict[int, tuple[Json, list[Message]]] = {}  # an original and its parts, by its identity
        self.usage: Any = None  # of the latest reply

    def read(self, messages: Sequence[Json]) -> list[Message]:
        """The parts of the agent's `messages`."""
        for message in messages:
            if id(message) not in self._cache:
                self._cache[id(message)] = message, parts_of(message)
                if _is_reply(message):
                    self.usage = message.get("usage") or get(get(message.get("extra"), "response"), "usage")
        return [part for message in messages for part in self._cache[id(message)][1]]

    def write(self, messages: Sequence[Message]) -> list[Json]:
        """The guard's `messages` in the agent's form."""
        originals = {id(part): original for original, parts in self._cache.values() for part in parts}
        written: list[Json] = []
        for part in messages:
            message: Json = originals.get(id(part)) or part
            self._cache.setdefault(id(message), (message, [part]))
            if not written or written[-1] is not message:  # a response holds several items
                written.append(message)
        return written


def parts_of(message: Json) -> list[Message]:
    """One of the agent's messages without `extra`, or the items of `message` if it is a whole response."""
    items = message["output"] if message.get("object") == "response" else [message]
    return [{key: value for key, value in item.items() if key != "extra"} for item in items]


def last_reply(messages: Sequence[Json]) -> Json | None:
    """The latest of the agent's `messages` that the model wrote."""
    return next(filter(_is_reply, reversed(messages)), None)


def _is_reply(message: Json) -> bool:
    return "actions" in message.get("extra", {})
