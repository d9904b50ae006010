"""Reads an SDK's stream on its way to the caller, and holds nothing back."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any

from guardrail.errors import Stopped
from guardrail.trajectory.content import get
from guardrail.util.threads import in_thread

from ..common.results import link_id
from ..overlay.apis import parse_reply
from ..overlay.exchange import Exchange
from ..overlay.streams import StreamAssembler


class StreamTap:
    """Gives `exchange` the whole reply when the stream ends."""

    def __init__(self, exchange: Exchange):
        self.exchange, self._reported = exchange, False
        awaits_usage = bool(get(exchange.request.context.get("stream_options"), "include_usage"))
        self._assembler = StreamAssembler(exchange.request.api, awaits_usage)

    def attach(self, stream: Any) -> None:
        """Change `stream` in place, so that the caller still gets the SDK's own object."""
        events = stream._iterator  # noqa: SLF001 (the SDKs have no public hook on a stream's events)
        tapped = self._events(events) if isinstance(events, Iterator) else self._async_events(events)
        stream._iterator = tapped  # noqa: SLF001 (as above)

    def _events(self, events: Any) -> Iterator[Any]:
        try:
            with closing(events):
                for event in events:
                    if self._is_last(event):  # many callers read no further
                        self._report()
                    yield event
        except Exception:  # not `finally`: the garbage collector may end a stream while our locks are held
            self._report()
            raise
        self._report()

    async def _async_events(self, events: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(events):
                async for event in events:
                    if self._is_last(event):
                        await in_thread(self._report)
                    yield event
        except Exception:
            await in_thread(self._report)
            raise
        await in_thread(self._report)

    def _is_last(self, event: Any) -> bool:
        with self.exchange.config.catch_faults():
            return self._assembler.add(event)
        return False

    def _report(self) -> None:
        if self._reported:
            return
        self._reported = True
        if not self._assembler.complete:
            self.exchange.fail()
            return
        with self.exchange.config.catch_faults(), suppress(Stopped):  # the caller has the answer already
            reply = parse_reply(self.exchange.request.api, self._assembler.response())
            link_id(reply.id, self.exchange.run)
            self.exchange.receive(reply)
