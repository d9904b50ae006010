"""Call the user's function that makes one step, for `Guard.run` and `Guard.arun`."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from guardrail.errors import InputError
from guardrail.trajectory.dialects import Message
from guardrail.util.threads import in_thread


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
    return _validated(await result if inspect.isawaitable(result) else result)


def _validated(result: Any) -> Stepped:
    if inspect.iscoroutine(result):
        result.close()
        raise InputError("the step function is async; use `await guard.arun`")
    stepped = result if isinstance(result, Stepped) else Stepped(result)
    if not isinstance(stepped.messages, list | tuple) or not stepped.messages:
        raise InputError(f"a step function returns a list of its new messages, not {stepped.messages!r:.60}")
    return stepped
