"""Run blocking calls in threads."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
POLL_SECONDS = 0.05  # a check that began just after one interrupt is caught by the next


def in_background(work: Callable[[], T], catching: type[BaseException]) -> Future[T]:
    """Start `work` in a thread that does not hold up the program's exit, as an executor's would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except catching as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="guardrail-background").start()
    return future


async def in_thread(
    work: Callable[..., T],
    *arguments: Any,
    interrupt: Callable[[], object] = list,
    if_cancelled: Callable[[T], object] | None = None,
    **options: Any,
) -> T:
    """Run `work` in a thread.

    A thread cannot be cancelled, so on cancellation this calls `interrupt` until `work` returns, and then
    passes its result to `if_cancelled`. Nothing may still be writing files afterwards.
    """
    task = asyncio.ensure_future(asyncio.to_thread(work, *arguments, **options))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            await asyncio.to_thread(interrupt)
            await asyncio.wait([task], timeout=POLL_SECONDS)
        if not task.exception() and if_cancelled:
            if_cancelled(task.result())
        raise
