"""The loop of `Guard.run` and `Guard.arun`."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from guardrail.errors import InputError
from guardrail.live.parallel import Race
from guardrail.trajectory.dialects import Message
from guardrail.util.threads import POLL_SECONDS, in_thread

if TYPE_CHECKING:
    from guardrail.run import Run


class Stepped(NamedTuple):
    """What a step function may return in place of its new messages, to pass `final` or `usage` on."""

    messages: Sequence[Message]
    final: bool | None = None
    usage: Any = None


Made = Sequence[Message] | Stepped
StepFunction = Callable[[list[Message], Any], Made]  # of the messages so far, and the workspace
AsyncStepFunction = Callable[[list[Message], Any], Awaitable[Made] | Made]
T = TypeVar("T")
OUT_OF_STEPS = "step limit"


def drive(run: Run, step: StepFunction, messages: list[Message], max_steps: int | None) -> None:
    run._steering.parallel = True
    while _goes_on(run, max_steps):
        if Race.is_due(run):
            _race(Race(run, max_steps), step)
            messages = run.messages
            continue
        try:
            made = _stepped(step(list(messages), run.workspace))
        except Exception as error:
            messages = run.fail_branch(error)
        else:
            messages = run.step([*messages, *made.messages], final=made.final, usage=made.usage)
    run.close("finished" if run.answered else OUT_OF_STEPS)


async def adrive(run: Run, step: AsyncStepFunction, messages: list[Message], max_steps: int | None) -> None:
    run._steering.parallel, outcome = True, OUT_OF_STEPS
    try:
        while _goes_on(run, max_steps):
            if Race.is_due(run):
                await _arace(Race(run, max_steps), step)
                messages = run.messages
                continue
            try:
                made = await _astepped(step, list(messages), run.workspace)
            except Exception as error:
                messages = await in_thread(run.fail_branch, error)
            else:
                messages = await run.astep([*messages, *made.messages], final=made.final, usage=made.usage)
    except BaseException as error:
        outcome = f"raised {type(error).__name__}"
        if not isinstance(error, Exception):
            run._scene.files.interrupt()
        raise
    finally:
        await in_thread(run.close, "finished" if run.answered else outcome)


def _goes_on(run: Run, max_steps: int | None) -> bool:
    return not (run.done or run.answered) and (max_steps is None or run.steps < max_steps)


def _race(race: Race, step: StepFunction) -> None:
    def branch(index: int) -> None:
        while lane := race.turn(index):
            try:
                made = _stepped(step(list(lane.trail.messages), lane.files.where))
            except Exception as error:
                race.fail(index, error)
            else:
                race.take(index, *made)

    with ThreadPoolExecutor(len(race.indexes), "guardrail-branch") as pool:
        threads = [pool.submit(contextvars.copy_context().run, branch, index) for index in race.indexes]
        try:
            for thread in threads:
                thread.result()
        except BaseException:
            race.cancel()
            while wait(threads, POLL_SECONDS).not_done:
                race.cancel()
            raise
        finally:
            race.finish()


async def _arace(race: Race, step: AsyncStepFunction) -> None:
    async def branch(index: int) -> None:
        while lane := await in_thread(race.turn, index, interrupt=race.cancel):
            try:
                made = await _astepped(step, list(lane.trail.messages), lane.files.where)
            except Exception as error:
                await in_thread(race.fail, index, error)
            else:
                await in_thread(race.take, index, *made, interrupt=race.cancel)

    tasks = [asyncio.ensure_future(branch(index)) for index in race.indexes]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in filter(asyncio.Task.done, tasks):
            task.result()
    except BaseException:
        race.cancel()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    finally:
        await in_thread(race.finish, interrupt=race.cancel)


async def _astepped(step: AsyncStepFunction, messages: list[Message], workspace: Any) -> Stepped:
    made = (
        step(messages, workspace)
        if inspect.iscoroutinefunction(step)
        else await in_thread(step, messages, workspace)
    )
    return _stepped(await made if inspect.isawaitable(made) else made)


def _stepped(made: object) -> Stepped:
    if inspect.iscoroutine(made):
        made.close()
        raise InputError("the step function is async; use `await guard.arun`")
    made = made if isinstance(made, Stepped) else Stepped(made)  # type: ignore[arg-type]
    if not isinstance(made.messages, list | tuple) or not made.messages:
        raise InputError(f"a step function returns a list of its new messages, not {made.messages!r:.60}")
    return made
