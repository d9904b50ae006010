"""Turns the messages that a host owns into those that the provider gets, with the guard's edits."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from pydantic import BaseModel

from guardrail.run import Run
from guardrail.sessions.apis import TRANSCRIPT_FIELDS, HostRequest
from guardrail.trajectory.messages import Json, Message, ParsedMessage, blocks_of, get, parse_message, to_json
from guardrail.trajectory.reasoning import fingerprint, without_reasoning
from guardrail.trajectory.split import is_person
from guardrail.trajectory.transcript import alternating
from guardrail.util.text import shared_length

# The first letter of a key.
ANSWER = "a"  # a reply with no calls
CALLS = "c"
RESULTS = "r"
PROMPT = "w"  # a user's or a system's text

CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")  # Anthropic's and OpenAI's
NOTICE_MARK = "↩ guardrail:"  # begins a line for the person, which the agent keeps and no model may see
_NOTICES = re.compile(rf"\A(?:\s*{NOTICE_MARK}[^\n]*)+\n*")
_MARKABLE = ("text", "input_text", "tool_result")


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
        edited = []
        for at, own in enumerate(messages):
            if at in edits:
                edited += [own if sent is None else sent for sent in edits[at]]
            else:
                edited.append(own)
        return edited

    def update(self, messages: Sequence[Message], wanted: list[Message]) -> None:
        """Replace the edits by those that turn the host's `messages` into `wanted`."""
        if self.apply(messages) == wanted:
            return
        sources = dict(_matching_indexes(keys_of(wanted), self.keys))
        at = 0
        slots: list[list[Message | None]] = [[] for _ in messages]
        for index, message in enumerate(wanted):
            at = sources.get(index, at)
            slots[at].append(None if index in sources and message == messages[at] else message)
        self.edits = [(at, slot) for at, slot in enumerate(slots) if slot != [None]]


class OverlayState(BaseModel):
    """What is known of a conversation's latest request and reply."""

    request_id: str = ""
    keys: list[str] = []  # of the request's messages
    edits: list[tuple[int, list[Any]]] = []  # as in `Overlay`
    failed: bool = False  # the provider gave no reply
    reply_key: str | None = None
    summary_key: str | None = None  # of a compaction, which the next request may have in place of the rest
    paused: bool = False  # the caller is to send the reply back, for the model to go on
    server_ids: list[str | None] = []  # by which a request may continue it
    # With history on the server: the end of a stopped run, which the server lacks, and the response before.
    unsent: list[Any] | None = None
    previous: str | None = None

    # Only a run that is under way needs these.
    sent: int = 0  # how many messages the model saw before its reply
    reply: list[Any] = []
    usage: Any = None  # of the reply, until the run has counted it
    awaits_tasks: bool = False  # the reply would have been the answer, had no background task been running
    withheld: dict[int, Any] = {}  # by step, the responses with answers that were sent back; one may yet win
    denied: dict[str, str] = {}  # the results of the reply's calls that the caller was not given, by id

    def forget_run(self) -> None:
        self.reply = []
        self.usage = None
        self.awaits_tasks = False
        self.withheld = {}
        self.denied = {}

    def links(self) -> set[str]:
        """Short texts that the next request will have too, to look the conversation up among very many."""
        links = {link(name) for name in (*self.server_ids, self.summary_key) if name}
        if self.keys:
            links |= {link(*self.keys), *opening_link(self.keys)}
        if self.reply_key and (self.reply_key[0] == CALLS or self.paused):
            links.add(link(self.reply_key))
        elif self.reply_key and self.keys:  # a plain answer is not unique
            links.add(link(self.keys[-1], self.reply_key))
        return links


class ReasoningAuthors:
    """Knows which model wrote each signed or encrypted piece of reasoning, since no other may be sent it.

    `models` is what it knew before. There and in the methods, None stands for the host's own model.
    """

    def __init__(self, models: dict[str, str | None] | None = None):
        self.models = dict(models or {})  # by the reasoning's fingerprint

    def record(self, messages: Iterable[Message], model: str | None) -> None:
        """Credit `model` with the reasoning in `messages` that has no author yet."""
        for message in messages:
            if key := fingerprint(message):
                self.models.setdefault(key, model)

    def is_foreign(self, message: Message, model: str | None) -> bool:
        """Whether `message` holds reasoning that `model` did not write."""
        if not (model or self.models):
            return False
        key = fingerprint(message)
        return key is not None and self.models.get(key) != model

    def for_model(self, messages: Sequence[Message], model: str | None) -> list[Message]:
        """`messages` without the reasoning that `model` did not write."""
        if not (model or self.models):
            return list(messages)
        return without_reasoning(messages, lambda message: self.is_foreign(message, model))


class Transcript:
    """The messages of one `request`: as the host has them, and as the provider is to get them."""

    def __init__(self, request: HostRequest):
        self.request = request
        self.overlay = Overlay()
        self.history: list[Message] = []  # all of it, before the overlay, as the guard reads it
        self.on_server: list[Message] = []  # the start of the history, if the server has it
        self.previous = request.previous  # the response to continue there
        self.to_send: list[Message] | None = None  # None: the request's own messages
        self.dropped_reasoning = False  # of another model, from `to_send`
        self._originals: list[Message] = []  # the history as the caller gave it
        self._prefill: list[Message] = []  # the start of a reply, for the model to continue
        self._had_notices = False

    @property
    def edited(self) -> list[Message]:
        return self.overlay.apply(self.history)

    def read(self, is_paused_reply: Callable[[str], bool]) -> None:
        """Find the history in the request. `is_paused_reply` knows the keys of replies that go on."""
        request = self.request
        if request.is_proxied:
            shown = request.messages
            request.messages = [kept for each in shown if (kept := _without_notice(each)) is not None]
            self._had_notices = request.messages != shown
        history = [without_cache_marks(message, request.is_json) for message in request.messages]
        if history and not request.side:
            last = read_message(history[-1])
            holds_more = last.requests or last.hosted_requests or last.hosted_results or last.opaque
            is_text = last.role == "assistant" and last.item in (None, "message") and not holds_more
            if is_text and not is_paused_reply(keys_of(history[-1:])[0]):
                history.pop()
        self.history = history
        self._originals = request.messages[: len(history)]
        self._prefill = request.messages[len(history) :]

    def add_server_history(self, state: OverlayState, run: Run | None) -> list[str]:
        """Put what the request continues in front of its messages, and return the keys of them all."""
        if state.unsent:
            self.previous = state.previous
        elif run:
            self.on_server = [*run.messages[: state.sent], *state.reply]
        before = state.unsent or self.on_server
        self.history = before + self.history
        self._originals = before + self._originals
        return keys_of(self.history)

    def take_edits(self, state: OverlayState, keys: list[str]) -> None:
        """Apply the edits of the request before to the history, which has `keys`."""
        if self.request.on_server and keys != state.keys:  # only a retry needs them; the server has the rest
            self.overlay = Overlay(keys)
            return
        self.overlay = Overlay(state.keys, state.edits).realigned(keys)

        # Claude Code joins an interruption to the last results, which an edit may have dropped.
        at = len(state.keys) - 1
        edits = dict(self.overlay.edits)
        if not self.request.from_known_agent or at >= len(self.history) or None in edits.get(at, [None]):
            return
        own = parse_message(self.history[at])
        is_interruption = own.results and is_person(own)
        if is_interruption and not any(own.text in parse_message(sent).text for sent in self.edited):
            blocks = blocks_of(self.history[at]["content"])
            text = [block for block in blocks if get(block, "type") != "tool_result"]
            edits[at] = [*edits[at], {"role": "user", "content": text}]
            self.overlay.edits = list(edits.items())

    def prepare(
        self, wanted: list[Message], reasoning: ReasoningAuthors, model: str | None, alternates: bool
    ) -> None:
        """Set `to_send`, so that `model` sees `wanted`. If it `alternates`, it needs the roles in turn."""
        known_to_server = shared_length(self.on_server, wanted)
        edited = self.overlay.apply(self._originals)[known_to_server:]
        sent = reasoning.for_model(edited, model)
        self.dropped_reasoning = sent != edited
        if alternates:
            sent = alternating(sent)
        added = len(self._originals + self._prefill) != len(self.request.messages)
        self.to_send = None
        if self.overlay.edits or added or self.dropped_reasoning:
            self.to_send = [*with_cache_mark(sent, self._originals[known_to_server:]), *self._prefill]

    def fields(self) -> Json:
        """What to replace in the request's body."""
        request = self.request
        name = TRANSCRIPT_FIELDS[request.api]
        fields: Json = {}
        if self.to_send is not None:
            fields[name] = self.to_send
        elif self._had_notices:
            fields[name] = request.messages
        if self.previous == request.previous:
            return fields
        if request.api == "responses":
            fields["previous_response_id"] = self.previous
        elif self.previous:
            fields["thread"] = {"type": "continue", "previous_message_id": self.previous}
        else:
            fields["thread"] = {"type": "create"}
        return fields


def _without_notice(message: Message) -> Message | None:
    """`message` itself if it has no notice, and None if it has nothing else."""
    content = get(message, "content")
    if get(message, "role") != "assistant" or not content:
        return message
    rest: str | list[Message]
    if _is_notice(content):
        rest = _NOTICES.sub("", content)
    elif isinstance(content, list) and _is_notice(get(content[0], "text")):
        rest = []
        for block in content:
            if not _is_notice(get(block, "text")):
                rest.append(block)
            elif text := _NOTICES.sub("", block["text"]):
                rest.append({**block, "text": text})
    else:
        return message
    if rest or message.get("tool_calls"):
        return {**message, "content": rest}
    return None


def _is_notice(text: object) -> bool:
    return isinstance(text, str) and text.lstrip().startswith(NOTICE_MARK)


def link(*parts: str) -> str:
    return hashlib.blake2b(" ".join(parts).encode(errors="replace"), digest_size=12).hexdigest()


def opening_link(keys: Sequence[str]) -> list[str]:
    """A link for the messages up to the first call, which stay when a caller goes back."""
    for at, key in enumerate(keys):
        if key[0] == CALLS:
            return [link("opening", *keys[: at + 1])]
    return []


def without_cache_marks(message: Message, is_json: bool = False) -> Any:
    """A JSON copy of `message` without the cache marks, which callers move from one request to the next.

    If it `is_json` already and has no mark, it is not copied.
    """
    if is_json and not _cache_marks(message):
        return message
    copy = to_json(message)
    for holder in _mark_holders(copy):
        for name in CACHE_MARKS:
            holder.pop(name, None)
    return copy


def with_cache_mark(sent: list[Message], own: Sequence[Message]) -> list[Message]:
    """If the edits dropped the last cache mark of the host's `own` messages, put it at the end of `sent`.

    A provider reads from its cache only up to a mark, so without one the whole history is paid in full.
    """
    marked = next((message for message in reversed(own) if _cache_marks(message)), None)
    if marked is None or not sent or _cache_marks(sent[-1]) or any(message is marked for message in sent):
        return sent
    mark = _cache_marks(marked)
    for at in reversed(range(len(sent))):
        message = to_json(sent[at])
        field_name = "output" if get(message, "type") == "function_call_output" else "content"
        content = get(message, field_name)
        if content and isinstance(content, str) and get(message, "role") != "assistant":
            is_responses = any(get(holder, "type") == "input_text" for holder in _mark_holders(marked))
            content = [{"type": "input_text" if is_responses else "text", "text": content}]
        if content and isinstance(content, list) and get(content[-1], "type") in _MARKABLE:
            message[field_name] = [*content[:-1], {**content[-1], **mark}]
            return [*sent[:at], message, *sent[at + 1 :]]
    return sent


def _mark_holders(message: Message) -> list[dict[str, Any]]:
    """The message, its blocks, and the blocks within its results."""
    if not isinstance(message, dict):
        return []
    holders = [message]
    content = message.get("content") or message.get("output")
    if isinstance(content, list):
        for block in content:
            holders += _mark_holders(block)
    return holders


def _cache_marks(message: Message) -> dict[str, Any]:
    return {name: holder[name] for holder in _mark_holders(message) for name in CACHE_MARKS if name in holder}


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
    keys = list(known)
    calls_key = next((key for key in reversed(known) if key[0] == CALLS), "")
    for original in messages[len(known) :]:
        message = read_message(original)
        if message.results:  # some servers give every call the same id, so the calls' key is part of it
            keys.append(_key(RESULTS, calls_key, [result.id for result in message.results]))
        elif message.requests:
            calls_key = _key(CALLS, [(request.id, request.name) for request in message.requests])
            keys.append(calls_key)
        elif "compaction" in message.opaque:  # it is all that the next request will share with this one
            whole = [original, *blocks_of(get(original, "content"))]
            parts = [part for part in whole if get(part, "type") == "compaction"]
            keys.append(_key(ANSWER, [get(p, "encrypted_content") or get(p, "content") for p in parts]))
        elif message.role == "assistant":
            keys.append(_key(ANSWER, message.text.strip()))
        else:
            keys.append(_key(PROMPT, message.text.strip()))
    return keys


def last_reply(keys: Sequence[str]) -> int | None:
    """The index in `keys` of the latest reply; of its last call, if it made any."""
    last = next((at for at in reversed(range(len(keys))) if keys[at][0] in (ANSWER, CALLS)), None)
    if last and keys[last][0] == ANSWER and keys[last - 1][0] == CALLS:
        return last - 1
    return last


def reply_key_of(messages: Sequence[Message]) -> str | None:
    """The key of the latest reply in `messages`, if they have one."""
    keys = keys_of(messages)
    reply_at = last_reply(keys)
    if reply_at is None:
        return None
    return keys[reply_at]


def _key(kind: str, *parts: object) -> str:
    return kind + hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _matching_indexes(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The indexes of each message that is in both lists. A prompt reworded in place counts as the same."""
    for change, a, a_end, b, b_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        only_prompts = all(key[0] == PROMPT for key in (*old[a:a_end], *new[b:b_end]))
        if change == "equal" or (only_prompts and a_end - a == b_end - b):
            yield from zip(range(a, a_end), range(b, b_end), strict=True)
