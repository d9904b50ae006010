"""The agent's loop, for users who let the guard own it. Only this loop can run branches at once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from guardrail.errors import InputError
from guardrail.interventions.parallel import ParallelFork, running_branch
from guardrail.trajectory.messages import Message
from guardrail.util.threads import POLL_SECONDS, in_thread

if TYPE_CHECKING:  # `Run.drive` calls this module
    from guardrail.run import Run

STEP_LIMIT = "step limit"


class Stepped(NamedTuple):
    """What a step function may return in place of its new messages.

    Args:
        messages: The new messages: one reply and its tool results.
        final: Whether the step hands in the work. By default, its content decides.
        usage: The provider's usage record for the reply.
    """

    messages: Sequence[Message]
    final: bool | None = None
    usage: Any = None


StepResult = Sequence[Message] | Stepped
StepFunction = Callable[..., StepResult]  # of the messages so far, the workspace, and perhaps `model`
AsyncStepFunction = Callable[..., Awaitable[StepResult] | StepResult]


def takes_model(step: AsyncStepFunction) -> bool:
    """Whether the function has a required argument `model`, after the messages and the workspace."""
    parameters = list(inspect.signature(step).parameters.values())[2:]
    return any(parameter.name == "model" and parameter.default is parameter.empty for parameter in parameters)


def _with_model(step: Any, model: str | None) -> Any:
    return partial(step, model=model) if takes_model(step) else step


def call_step(step: StepFunction, messages: Sequence[Message], workspace: Any, model: str | None) -> Stepped:
    return _validated(_with_model(step, model)(list(messages), workspace))


async def acall_step(
    step: AsyncStepFunction, messages: Sequence[Message], workspace: Any, model: str | None
) -> Stepped:
    step = _with_model(step, model)
    if inspect.iscoroutinefunction(step):
        result = step(list(messages), workspace)
    else:
        result = await in_thread(step, list(messages), workspace)
    if inspect.isawaitable(result):
        result = await result
    return _validated(result)


def _validated(result: Any) -> Stepped:
    if inspect.iscoroutine(result):
        result.close()
        raise InputError("the step function is async; use `await guard.arun`")
    stepped = result if isinstance(result, Stepped) else Stepped(result)
    if not isinstance(stepped.messages, list | tuple) or not stepped.messages:
        raise InputError(f"a step function returns a list of its new messages, not {stepped.messages!r:.60}")
    return stepped


def drive(
    run: "Run",
    step: StepFunction,
    messages: Iterable[Message],
    max_steps: int | None = None,
    *,
    in_turn: bool = False,
) -> None:
    """Call `step` until the run is over, and close it.

    With `in_turn`, the branches of every fork run one after another, and an error in one is raised.
    """
    messages = list(messages)
    while _may_step(run, max_steps):
        if not in_turn and (parallel := run.parallel_fork(max_steps)):
            try:
                _run_branches(parallel, step)
            finally:
                messages = run.finish_fork(parallel)
            continue
        try:
            new = call_step(step, messages, run.workspace, run.model)
        except Exception as error:
            if in_turn:
                raise
            messages = run.fail_branch(error)
        else:
            messages = run.step([*messages, *new.messages], final=new.final, usage=new.usage)
    run.close("finished" if run.answered else STEP_LIMIT)


async def adrive(
    run: "Run", step: AsyncStepFunction, messages: Iterable[Message], max_steps: int | None
) -> None:
    """`drive` for asyncio. The run is closed however this ends."""
    messages = list(messages)
    outcome = STEP_LIMIT
    try:
        while _may_step(run, max_steps):
            if parallel := run.parallel_fork(max_steps):
                try:
                    await _arun_branches(parallel, step)
                finally:
                    messages = await in_thread(run.finish_fork, parallel, interrupt=parallel.cancel)
                continue
            try:
                new = await acall_step(step, messages, run.workspace, run.model)
            except Exception as error:
                messages = await in_thread(run.fail_branch, error)
            else:
                messages = await run.astep([*messages, *new.messages], final=new.final, usage=new.usage)
    except BaseException as error:
        outcome = f"raised {type(error).__name__}"
        if not isinstance(error, Exception):  # a cancelled task should not wait for a check
            run.interrupt()
        raise
    finally:
        if run.answered:
            outcome = "finished"
        await in_thread(run.close, outcome)


def _run_branches(parallel: ParallelFork, step: StepFunction) -> None:
    def run_branch(index: int) -> None:
        branch = parallel.open(index)
        running_branch.set(branch)
        while branch and parallel.may_step(branch):
            try:
                new = call_step(step, branch.history.messages, branch.files.where, branch.model)
            except Exception as error:
                parallel.fail(branch, error)
            else:
                parallel.after_step(branch, *new)

    with ThreadPoolExecutor(len(parallel.indexes), "guardrail-branch") as pool:
        threads = [pool.submit(copy_context().run, run_branch, index) for index in parallel.indexes]
        try:
            for thread in threads:
                thread.result()
        except BaseException:
            parallel.cancel()
            while wait(threads, POLL_SECONDS).not_done:  # a check may have begun since the last time
                parallel.cancel()
            raise


async def _arun_branches(parallel: ParallelFork, step: AsyncStepFunction) -> None:
    async def run_branch(index: int) -> None:
        branch = await in_thread(parallel.open, index, interrupt=parallel.cancel)
        running_branch.set(branch)
        if branch is None:
            return
        while await in_thread(parallel.may_step, branch, interrupt=parallel.cancel):
            try:
                new = await acall_step(step, branch.history.messages, branch.files.where, branch.model)
            except Exception as error:
                await in_thread(parallel.fail, branch, error)
            else:
                await in_thread(parallel.after_step, branch, *new, interrupt=parallel.cancel)

    tasks = [asyncio.ensure_future(run_branch(index)) for index in parallel.indexes]
    try:
        await asyncio.gather(*map(asyncio.shield, tasks))  # so that our `cancel` comes before theirs
    except BaseException:
        parallel.cancel()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


def _may_step(run: "Run", max_steps: int | None) -> bool:
    return not (run.done or run.answered) and (max_steps is None or run.steps < max_steps)
