"""Passes a stream's events on, and assembles them into the response that the provider would have sent whole.

Fields and blocks are joined by their shape and not by their names, so that unknown ones are kept too.
"""

import json
from contextlib import suppress
from typing import Any, Generic, TypeVar

from guardrail.errors import Stopped
from guardrail.sessions.apis import Api, parse_reply
from guardrail.sessions.exchange import Exchange
from guardrail.trajectory.messages import Json, get, parse_message, text_of, to_json

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_SENT_WHOLE = ("role", "type", "id", "name")  # some servers repeat these in every chunk
_MARKUP_OPENINGS = ("<", "{", "[")  # how a tool call in the text begins, and thinking
Item = TypeVar("Item")  # an event in the form that the caller gets: an SDK's object, or bytes


class StreamGate(Generic[Item]):
    """Holds the events of one reply back only while the guard could still act on it.

    Call `add` for each event, and then `finish`. Without `may_hold`, only the last event is ever held.
    """

    def __init__(self, exchange: Exchange, may_hold: bool = True):
        self.exchange = exchange
        self.has_ended = False
        self._awaits_call = exchange.config.guard.policy.takes_snapshots
        self._hides_usage = exchange.adds_usage
        asks_usage = get(exchange.request.body.get("stream_options"), "include_usage")
        awaits_usage = bool(asks_usage) or self._hides_usage
        self._assembler = StreamAssembler(exchange.request.api, awaits_usage)
        self._held: list[Item] = []
        self._holds_answers = False
        self.is_holding = exchange.reviews_calls
        with exchange.config.catch_faults():
            self._holds_answers = exchange.could_act_on_answer()
            self.is_holding |= may_hold and (self._holds_answers or exchange.could_act_on_answer(broken=True))

    @property
    def response(self) -> Json | None:
        """The body of the whole response, once it is complete."""
        return self._assembler.response() if self._assembler.complete else None

    @property
    def first_held(self) -> Item | None:
        """The event that opens the reply, while the caller has had none."""
        return self._held[0] if self.is_holding and self._held else None

    def add(self, event: Any, item: Item, is_last: bool = False) -> list[Item]:
        """Take the next `item`, which holds `event` (None: no event), and return those to pass on now."""
        # A caller that did not ask for usage may take every chunk to have a choice.
        if not (self._hides_usage and get(event, "usage") and not get(event, "choices")):
            self._held.append(item)
        self.has_ended = self.has_ended or is_last
        if event is not None and not self.has_ended:
            with self.exchange.config.catch_faults():
                self.has_ended = self._assembler.add(event)
                if self.is_holding and not (self._assembler.complete or self.exchange.reviews_calls):
                    # It may yet be a final answer that does not stand. An ordinary text is not held back
                    # for the rare case that it is cut off later.
                    tools, text = self._assembler.so_far()
                    may_be_broken = not text.strip() or text.lstrip().startswith(_MARKUP_OPENINGS)
                    may_be_answer = all(map(self.exchange.ends_run, tools))
                    self.is_holding = may_be_answer and (self._holds_answers or may_be_broken)
        if self.is_holding or self.has_ended:  # many callers read no further than the last event
            return []
        passed = self._held
        self._held = []
        return passed

    def shows_first_call(self) -> bool:
        """After `add`: whether `Exchange.before_calls` is due, once, before the items are passed on."""
        if not self._awaits_call or self.is_holding or not self._assembler.has_calls:
            return False
        self._awaits_call = False
        return True

    def finish(self) -> list[Item] | None:
        """Show the guard the reply, which may block, and return the items that remain to pass on.

        None means that the reply does not stand: the exchange needs a request, or has a replacement.
        """
        exchange = self.exchange
        if not self._assembler.complete:
            exchange.fail()
            with exchange.config.catch_faults():
                exchange.withhold_denied_calls(parse_reply(exchange.request.api, self._assembler.response()))
            if exchange.replacement:
                return None
            return self._held
        try:
            exchange.receive(self._assembler.response(), delivered=not self.is_holding)
        except Stopped:
            if self.is_holding:  # otherwise the caller has the reply, and its next request is stopped
                raise
        if self.is_holding and (exchange.needs_request or exchange.replacement):
            return None
        return self._held


class StreamAssembler:
    """For a stream of `api`. With `awaits_usage`, a Chat stream has one more chunk after its stop reason."""

    def __init__(self, api: Api, awaits_usage: bool = False):
        self.api = api
        self.awaits_usage = awaits_usage
        self.complete = False
        self._response: Json = {}
        self._message: Json = {"role": "assistant", "content": None}  # Chat's
        self._parts: dict[Any, Json] = {}  # Chat's calls, Anthropic's blocks or Responses items, by index
        self._finish_reason: str | None = None
        self._begun: list[Json] = []  # Responses items, as they were announced
        self._opening = ""  # and the start of their text

    def add(self, event: Any) -> bool:
        """Take the next `event`, as JSON or as an SDK's object, and return whether it is the last."""
        if self.api == "chat":
            self._add_chat_chunk(to_json(event))
            return self.complete and bool(self._response.get("usage") or not self.awaits_usage)
        if self.api == "anthropic":
            self._add_anthropic_event(to_json(event))
        elif get(event, "type") == "response.output_item.added":
            self._begun.append(to_json(get(event, "item")))
        elif get(event, "type") == "response.output_text.delta":
            if not self._opening.strip():
                self._opening += get(event, "delta")
        elif get(event, "type") == "response.output_item.done":
            self._parts[len(self._parts)] = to_json(get(event, "item"))
        elif get(event, "type") in _LAST_EVENTS:
            self._response = to_json(get(event, "response"))
            self.complete = True
        return self.complete

    @property
    def has_calls(self) -> bool:
        """Whether the reply has begun something that may be a call."""
        if self.api == "responses":
            return any(item.get("type") not in ("message", "reasoning") for item in self._begun)
        return any(self.api == "chat" or part.get("type") == "tool_use" for part in self._parts.values())

    def so_far(self) -> tuple[list[str], str]:
        """The names of the caller's tools that the reply has begun to call, and how its text begins."""
        parts = list(self._parts.values())
        if self.api == "responses":
            names = [request.name for item in self._begun for request in parse_message(item).requests]
            return names, self._opening
        if self.api == "anthropic":
            return [block["name"] for block in parts if block.get("type") == "tool_use"], text_of(parts)
        names = [get(call.get("function") or call.get("custom"), "name") for call in parts]
        return list(filter(None, names)), text_of(self._message["content"])

    def response(self) -> Json:
        """The body of the whole response."""
        parts = list(self._parts.values())
        if self.api == "responses":  # some servers leave the items out of the last event
            return {**self._response, "output": self._response.get("output") or parts}
        if self.api == "anthropic":
            blocks = [dict(part) for part in parts]
            for block in blocks:
                with suppress(ValueError):  # it was cut off, or the block has no input
                    block["input"] = json.loads(block.pop("partial_json", ""))
            return {**self._response, "content": blocks}
        message = dict(self._message)
        if parts:
            message["tool_calls"] = parts
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        return {**self._response, "object": "chat.completion", "choices": [choice]}

    def _add_chat_chunk(self, chunk: Json) -> None:
        self._response |= {key: value for key, value in chunk.items() if value}
        for choice in chunk.get("choices") or ():
            if choice.get("index"):  # the guard follows the first choice
                continue
            delta = dict(choice.get("delta") or {})
            for call in delta.pop("tool_calls", None) or ():
                index = call.pop("index", None)
                started = self._parts.get(index)
                if started and call.get("id") not in (None, "", started.get("id")):  # all have one index
                    self._parts[index, len(self._parts)] = self._parts.pop(index)
                _join(self._parts.setdefault(index, {}), call)
            _join(self._message, delta)
            if choice.get("finish_reason"):
                self._finish_reason = choice["finish_reason"]
                self.complete = True

    def _add_anthropic_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "message_start":
            self._response = event["message"]
            self._parts = dict(enumerate(self._response.get("content") or ()))
        elif kind == "content_block_start":
            self._parts[event["index"]] = event["content_block"]
        elif kind == "content_block_delta":
            delta = {key: value for key, value in event["delta"].items() if key != "type"}
            if "citation" in delta:
                delta["citations"] = [delta.pop("citation")]
            _join(self._parts[event["index"]], delta)
        elif kind == "content_block_stop" and event.get("incomplete"):  # a whole response omits it too
            del self._parts[event["index"]]
        elif kind == "message_delta":
            counts = {name: count for name, count in (event.get("usage") or {}).items() if count}
            usage = (self._response.get("usage") or {}) | counts
            self._response |= {**event["delta"], "usage": usage}
        elif kind == "message_stop":
            self.complete = True


def _join(whole: Json, piece: Json) -> None:
    """Add the fields of `piece` to `whole`."""
    for key, new in piece.items():
        old = whole.get(key)
        if new is None or (old and (key in _SENT_WHOLE or not new)):
            continue
        if isinstance(old, str) and isinstance(new, str):
            whole[key] = old + new
        elif isinstance(old, dict) and isinstance(new, dict):
            _join(old, new)
        elif old and (isinstance(old, list) or isinstance(new, list)):
            whole[key] = _join_lists(old, new)
        else:
            whole[key] = new


def _join_lists(old: Any, new: Any) -> list[Any]:
    """Mistral sends one `content` partly as text and partly as lists of blocks."""
    blocks = old
    if isinstance(old, str):
        blocks = [{"type": "text", "text": old}]
    if isinstance(new, str):
        new = [{"type": "text", "text": new}]
    for block in new:
        kind = get(block, "type")
        if kind in ("text", "thinking") and get(blocks[-1], "type") == kind:
            _join(blocks[-1], block)
        else:
            blocks.append(block)
    return list(blocks)
