"""Puts the guard's gate between an SDK's stream and the caller."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from itertools import islice
from typing import Any

from guardrail.errors import Stopped
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.gate import StreamGate
from guardrail.util.threads import in_thread

from ..results import link_id


class StreamTap:
    """Changes `stream` in place, so that the caller still gets the SDK's own object.

    `attach` reads ahead for as long as the gate holds events back. It returns whether the reply stands.
    """

    def __init__(self, exchange: Exchange, stream: Any, may_hold: bool):
        self._gate: StreamGate[Any] = StreamGate(exchange, may_hold)
        self._stream, self._finished, self._stands = stream, False, True
        self._source = stream._iterator  # noqa: SLF001 (the SDKs have no public hook on a stream's events)

    def attach(self) -> bool:
        events = self._events()
        try:
            first = list(islice(events, 1)) if self._gate.is_holding else []
        except Stopped:
            self._stream.close()
            raise
        self._stream._iterator = _joined(first, events)  # noqa: SLF001 (as above)
        if not self._stands:
            self._stream.close()
        return self._stands

    async def aattach(self) -> bool:
        events = self._async_events()
        try:
            first = await anext(events, None) if self._gate.is_holding else None
        except Stopped:
            await self._stream.close()
            raise
        self._stream._iterator = _async_joined(first, events)  # noqa: SLF001 (as above)
        if not self._stands:
            await self._stream.close()
        return self._stands

    def _events(self) -> Iterator[Any]:
        try:
            with closing(self._source) as events:
                for event in events:
                    yield from [event] if self._finished else self._gate.add(event, event)
                    if self._gate.has_ended:
                        yield from self._finish()
        except Exception:  # not `finally`: the garbage collector may end a stream while our locks are held
            yield from self._finish()
            raise
        yield from self._finish()

    async def _async_events(self) -> AsyncIterator[Any]:
        try:
            async with aclosing(self._source) as events:
                async for event in events:
                    passed = [event] if self._finished else self._gate.add(event, event)
                    if self._gate.has_ended:
                        passed += await in_thread(self._finish)
                    for each in passed:
                        yield each
        except Exception:
            for each in await in_thread(self._finish):
                yield each
            raise
        for each in await in_thread(self._finish):
            yield each

    def _finish(self) -> list[Any]:
        """Give the guard the reply, once, and return the events that were held back."""
        if self._finished:
            return []
        self._finished = True
        with self._gate.exchange.config.catch_faults():
            link_id((self._gate.response or {}).get("id"), self._gate.exchange.run)
        rest = self._gate.finish()
        self._stands = rest is not None
        return rest or []


def _joined(first: list[Any], rest: Any) -> Iterator[Any]:
    with closing(rest):
        yield from first
        yield from rest


async def _async_joined(first: Any, rest: Any) -> AsyncIterator[Any]:
    async with aclosing(rest):
        if first is not None:
            yield first
        async for event in rest:
            yield event
