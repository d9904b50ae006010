"""Passes a stream's events on at once, except while the guard could still act on the reply."""

from contextlib import suppress
from typing import Any, Generic, TypeVar

from guardrail.errors import Stopped
from guardrail.sessions.apis import parse_reply
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.streams import StreamAssembler
from guardrail.trajectory.wire import Json

Item = TypeVar("Item")  # an event in the form that the caller gets: an SDK's object, or bytes
_MARKUP_OPENINGS = ("<", "{", "[")  # how a tool call in the text begins, and thinking


class StreamGate(Generic[Item]):
    """For one reply of the provider in `exchange`. Call `add` for each event, and then `finish`.

    Without `may_hold`, only the last event is ever held back.
    """

    def __init__(self, exchange: Exchange, may_hold: bool = True):
        self.exchange = exchange
        self.has_ended = False
        self._assembler = StreamAssembler(exchange.request.api, exchange.request.awaits_usage)
        self._held: list[Item] = []
        self._holds_answers, self.is_holding = False, exchange.reviews_calls
        with exchange.config.catch_faults():
            self._holds_answers = exchange.could_act_on_answer()
            self.is_holding |= may_hold and (self._holds_answers or exchange.could_act_on_answer(broken=True))

    @property
    def response(self) -> Json | None:
        """The body of the whole response, once it is complete."""
        return self._assembler.response() if self._assembler.complete else None

    def add(self, event: Any, item: Item, is_last: bool = False) -> list[Item]:
        """Take the next `item`, which holds `event` (None: no event), and return those to pass on now."""
        self._held.append(item)
        self.has_ended = self.has_ended or is_last
        if event is not None and not self.has_ended:
            with self.exchange.config.catch_faults():
                self.has_ended = self._assembler.add(event)
                if self.is_holding and not (self._assembler.complete or self.exchange.reviews_calls):
                    self.is_holding = self._could_act()
        if self.is_holding or self.has_ended:  # many callers read no further than the last event
            return []
        passed, self._held = self._held, []
        return passed

    def finish(self) -> list[Item] | None:
        """Show the guard the reply, which may block, and return the items that remain to pass on.

        None means that the reply does not stand: the exchange needs a request, or has a replacement.
        """
        exchange = self.exchange
        if not self._assembler.complete:
            exchange.fail()
            with exchange.config.catch_faults():
                exchange.withhold_denied_calls(parse_reply(exchange.request.api, self._assembler.response()))
            return None if exchange.replacement else self._held
        exchange.needs_request = False
        with exchange.config.catch_faults(), suppress(*[] if self.is_holding else [Stopped]):
            reply = parse_reply(exchange.request.api, self._assembler.response())
            exchange.receive(reply, delivered=not self.is_holding)
        if self.is_holding and (exchange.needs_request or exchange.replacement):
            return None
        return self._held

    def _could_act(self) -> bool:
        """Whether the reply so far may yet be a final answer that does not stand."""
        tools, text = self._assembler.so_far()
        if not all(map(self.exchange.ends_run, tools)):
            return False
        # An ordinary text is not held back for the rare case that it is cut off later.
        return self._holds_answers or not text.strip() or text.lstrip().startswith(_MARKUP_OPENINGS)
