"""The agent's loop, for users who let the guard own it. Only this loop can run branches at once."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from guardrail.trajectory.dialects import Message
from guardrail.trajectory.step_function import AsyncStepFunction, StepFunction, acall_step, call_step
from guardrail.util.threads import in_thread

if TYPE_CHECKING:  # `Run.drive` calls this module
    from guardrail.run import Run


def drive(run: "Run", step: StepFunction, messages: Iterable[Message], max_steps: int | None) -> None:
    """Call `step` until the run is over, and close it."""
    messages = list(messages)
    while _may_step(run, max_steps):
        if parallel := run.parallel_fork(max_steps):
            try:
                parallel.run(step)
            finally:
                messages = run.finish_fork(parallel)
            continue
        try:
            new = call_step(step, messages, run.workspace, run.model)
        except Exception as error:
            messages = run.fail_branch(error)
        else:
            messages = run.step([*messages, *new.messages], final=new.final, usage=new.usage)
    run.close("finished" if run.answered else "step limit")


async def adrive(
    run: "Run", step: AsyncStepFunction, messages: Iterable[Message], max_steps: int | None
) -> None:
    """`drive` for asyncio. The run is closed however this ends."""
    messages = list(messages)
    outcome = "step limit"
    try:
        while _may_step(run, max_steps):
            if parallel := run.parallel_fork(max_steps):
                try:
                    await parallel.arun(step)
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
        await in_thread(run.close, "finished" if run.answered else outcome)


def _may_step(run: "Run", max_steps: int | None) -> bool:
    return not (run.done or run.answered) and (max_steps is None or run.steps < max_steps)
