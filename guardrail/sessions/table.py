"""Finds the conversation that a request belongs to, by its name or else by its messages."""

import json
import threading
from collections.abc import MutableMapping, Sequence
from enum import IntEnum
from typing import Any

from pydantic import BaseModel, Field

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.sessions.config import HostConfig, HostOptions, PerRun, resolve
from guardrail.sessions.edits import CALLS, PROMPT, keys_of, last_reply
from guardrail.sessions.session import MAX_IN_MEMORY, Conversation
from guardrail.trajectory.wire import Json
from guardrail.util.text import shared_length

LIMIT = MAX_IN_MEMORY  # past it the oldest conversation is closed, finished ones first
_HEAD = 12  # messages, by which to guess which earlier request a new one extends


class OverlayOptions(HostOptions, total=False):
    conversation: PerRun[str]  # its name
    store: MutableMapping[str, Any] | None  # where named conversations are saved between requests


class OverlayState(BaseModel):
    """What is known of a conversation's latest request and reply. The aliases are the stored keys."""

    named: bool = False
    request_id: str = Field(default="", alias="turn")
    keys: list[str] = []  # of the request's messages
    edits: list[tuple[int, list[Any]]] = []  # as in `Overlay`
    failed: bool = False  # the provider gave no reply
    run_done: bool = Field(default=False, alias="over")
    sent: int = 0  # how many messages the model saw before its reply
    reply: list[Any] = Field(default=[], alias="said")
    reply_key: str | None = Field(default=None, alias="reply")
    paused: bool = False  # the caller is to send the reply back, for the model to go on
    withheld: list[Any] = []  # the responses with this run's answers that were sent back; one may yet win
    denied: dict[str, str] = {}  # the results of the reply's calls that the caller was not given, by id
    usage: Any = None  # of the reply, until the run has counted it
    server_ids: list[str | None] = Field(default=[], alias="ids")  # by which a request may continue it
    # With history on the server: the end of a stopped run, which the server lacks, and the response before.
    unsent: list[Any] | None = None
    previous: str | None = None


class OverlayConversation(Conversation):
    def __init__(self, config: HostConfig, saved: Json | None = None):
        super().__init__(config, saved)
        self.state = OverlayState.model_validate((saved or {}).get("notes", {}))
        self.last_request: tuple[list[Any], list[str]] = [], []  # its messages and their keys; not saved

    def save(self) -> Json:
        return {**super().save(), "notes": self.state.model_dump(by_alias=True)}


class ConversationIndex:
    """The conversations of one adapter object. The arguments are those of `HostConfig`."""

    def __init__(self, guard: Guard, host: str, options: OverlayOptions, cannot: Sequence[str] = ()):
        rest: Any = dict(options)
        self._name, self._store = rest.pop("conversation", None), rest.pop("store", None)
        if self._store is not None and self._name is None:
            raise InputError("`store` needs `conversation`: a key, or a function that gives one")
        self.config = HostConfig(guard, host, rest, cannot)
        self._known: dict[str, OverlayConversation] = {}  # the least recently used first
        self._lock = threading.Lock()

    def keys_of(self, messages: list[Any]) -> list[str]:
        """The keys of a request's `messages`. Those that an earlier request began with are not read again.

        They are also replaced, in place, by that request's objects, which saves memory and comparisons.
        """
        head = keys_of(messages[:_HEAD])
        with self._lock:
            requests = (known.last_request for known in reversed(self._known.values()))
            earlier, keys = next((each for each in requests if each[1][:_HEAD] == head), ([], []))
        shared = shared_length(earlier, messages)
        messages[:shared] = earlier[:shared]
        return keys_of(messages, max(keys[:shared], head, key=len))

    def acquire(
        self, keys: list[str], server_id: str | None, context: Any, key: str | None = None
    ) -> OverlayConversation:
        """Find or create a request's conversation, and lock it until `release`.

        Args:
            keys: The keys of the request's messages.
            server_id: The response or conversation on the server that the request continues.
            context: What the `conversation` option is given, if it is a function.
            key: The conversation's key, if the host knows it.
        """
        name = resolve(self._name, context)
        name = None if name is None else str(name)
        candidates = self._candidates(name, keys, server_id)
        with self._lock:
            if name is None:
                found = self._known.get(key or "") or self._recognise(candidates, keys, server_id)
            else:
                found = self._known.get(name) or self._load(name)
            self._known.pop(found.key, None)
            self._known[found.key] = found
            if found.lock.acquire(blocking=False):  # before an identical request can match it too
                return found
        found.lock.acquire()
        return found

    def origin_of(self, keys: list[str]) -> OverlayConversation | None:
        """The conversation that a new one with `keys` was copied from: it has the same calls, and edits."""
        candidates = self._candidates(None, keys, None)
        with self._lock:
            edited = [known for known in map(self._known.get, candidates) if known and known.state.edits]
        best = max(edited, key=lambda known: shared_length(keys, known.state.keys), default=None)
        shared = keys[: shared_length(keys, best.state.keys)] if best else []
        return best if any(key[0] == CALLS for key in shared) else None

    def is_paused_reply(self, key: str) -> bool:
        """Whether the message with `key` is a reply that a provider paused, and not a caller's prefill."""
        with self._lock:
            return any(known.state.paused and known.state.reply_key == key for known in self._known.values())

    def is_outdated(self, conversation: OverlayConversation) -> bool:
        """Whether another process has gone on with `conversation` while this one waited for a reply."""
        return False

    def release(self, conversation: OverlayConversation) -> None:
        """Unlock `conversation`, and save it. Forget it if it is finished and its next turn needs nothing."""
        try:
            stopped = bool(conversation.run and conversation.run.stopped)
            other_models = any(conversation.reasoning.models.values())
            needed = stopped or other_models or conversation.drop_block or bool(conversation.state.edits)
            if conversation.finished:
                conversation.last_request = [], []
                conversation.close()
                if not stopped:
                    conversation.forget_run()
            self._keep(conversation, forget=conversation.finished and not needed)
        finally:
            conversation.lock.release()

    def close(self) -> None:
        with self._lock:
            known, self._known = self._known, {}
        for conversation in known.values():
            conversation.close()

    def _new(self, saved: Json | None = None) -> OverlayConversation:
        return OverlayConversation(self.config, saved)

    def _candidates(self, name: str | None, keys: list[str], server_id: str | None) -> Sequence[str]:
        """The keys of the conversations in memory that a request may belong to."""
        with self._lock:
            return list(self._known)

    def _keep(self, conversation: OverlayConversation, forget: bool) -> None:
        stored = self._store is not None and conversation.state.named
        if stored and forget:
            self._store.pop(conversation.key, None)
        elif stored:
            conversation.suspend()
            self._store[conversation.key] = json.dumps(conversation.save())
        with self._lock:
            if stored or forget:
                self._known.pop(conversation.key, None)
            if len(self._known) <= LIMIT:
                return
            idle = [known for known in self._known.values() if not known.lock.locked()]
            if not idle:
                return
            oldest = next((known for known in idle if known.finished), idle[0])
            del self._known[oldest.key]
        oldest.close()

    def _load(self, name: str) -> OverlayConversation:
        saved = None if self._store is None else self._store.get(name)
        new = {"key": name, "notes": {"named": True}}
        return self._new(json.loads(saved) if saved else new)

    def _recognise(
        self, candidates: Sequence[str], keys: list[str], server_id: str | None
    ) -> OverlayConversation:
        found = filter(None, map(self._known.get, candidates))
        idle = [known for known in found if not (known.lock.locked() or known.state.named)]
        if server_id:
            continued = (known for known in idle if server_id in known.state.server_ids)
            return next(continued, None) or self._new()
        reply_at = last_reply(keys)
        best = max(idle, key=lambda known: _similarity(known.state, keys, reply_at), default=None)
        if best is None or not _similarity(best.state, keys, reply_at):
            return self._new()
        has_steps = not best.finished and best.run and best.run.steps
        if has_steps or best.state.failed or keys != best.state.keys or keys[-1][0] != PROMPT:
            return best
        # The same prompt again starts another conversation, which shares the edits of any earlier turns.
        if reply_at is None:
            return self._new()
        shared = {"notes": {"keys": keys, "edits": best.state.edits}, "drop_block": best.drop_block}
        return self._new({**shared, "reasoning": best.reasoning.models})


class Similarity(IntEnum):
    """How surely a request continues a conversation."""

    NONE = 0
    RELATED = 1  # the caller went back, took another reply, reworded the reply, or added replies of its own
    SAME_REQUEST = 2
    TRIMMED = 3
    RETRY = 4
    NEXT_REQUEST = 5


def _similarity(state: OverlayState, keys: list[str], reply_at: int | None) -> Similarity:
    before, reply = state.keys, state.reply_key
    if keys == before:
        return Similarity.RETRY if state.failed else Similarity.SAME_REQUEST
    if not before or reply_at is None:
        return Similarity.NONE
    extends = reply_at >= len(before) and keys[: len(before)] == before
    if keys[reply_at] == reply:
        if extends:
            return Similarity.NEXT_REQUEST
        # Calls and compactions are unique. A plain answer also needs the message that came before it.
        unique = reply[0] == CALLS or state.paused or before[-1] in keys[max(reply_at - 3, 0) : reply_at]
        return Similarity.TRIMMED if unique else Similarity.NONE
    shares_calls = any(key[0] == CALLS for key in keys[: shared_length(keys, before)])
    if extends and reply and reply[0] == CALLS and reply in keys:
        return Similarity.RELATED
    adds_one_reply = extends and last_reply(keys[len(before) : reply_at]) is None
    may_be_reworded = not state.run_done and (not reply or CALLS not in (reply[0], keys[reply_at][0]))
    return Similarity.RELATED if shares_calls or (adds_one_reply and may_be_reworded) else Similarity.NONE
