"""The hook on an Agents SDK model.

A stand-in model would change the settings that the SDK derives from the real one, so the hook goes on the
model itself. It does nothing unless a guarded config has announced the turn.
"""

import inspect
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from guardrail.errors import Stopped
from guardrail.trajectory import wire
from guardrail.trajectory.dialects import get
from guardrail.util.threads import in_thread

from ._apis import heard_in, response_for
from ._directory import Directory
from ._exchange import Exchange, Request
from ._extras import needs
from ._runs import bind

with needs("agents"):
    from agents import AgentsException, Model, ModelResponse, Usage
    from agents.models._run_context import get_model_run_owner
    from openai._models import construct_type
    from openai.types.responses import Response, ResponseStreamEvent

ENDS_BY_TOOL = ("an agent that ends on a tool's output (tool_use_behavior)", ("send_back",))


class AgentStopped(Stopped, AgentsException):
    """The SDK adds what the run had done so far, as `run_data`."""


@dataclass
class Turn:
    directory: Directory
    agent: Any
    context: Any
    taken: bool = False  # an agent that a tool or the guard runs inherits the variable, and is not this one


turn_under_way: ContextVar[Turn | None] = ContextVar("turn_under_way", default=None)
_latest: "WeakKeyDictionary[Any, _Call]" = WeakKeyDictionary()  # by the SDK's token for one of its runs


def hook(model: Any) -> Model:
    if not isinstance(model.get_response, partial):
        model.get_response = partial(_get_response, model, model.get_response)
        model.stream_response = partial(_stream_response, model, model.stream_response)
        model._cleanup_on_run_end = partial(_run_ended, model._cleanup_on_run_end)
    return cast(Model, model)


async def _get_response(model: Model, ask: Any, *args: Any, **kwargs: Any) -> Any:
    if (call := _Call.of(model, args, kwargs)) is None:
        return await ask(*args, **kwargs)
    await call.guard(call.exchange.begin)
    while call.exchange.again:
        try:
            response = await ask(**call.arguments())
        except Exception:
            await call.failed()
            raise
        await call.hear(response.output, response.response_id, response.usage)
    if made := call.made_up():
        whole: Any = construct_type(type_=Response, value=made)
        response = ModelResponse(whole.output, Usage(), whole.id)
    bind(response.output[-1] if response.output else None, call.exchange.run)
    return response


async def _stream_response(model: Model, ask: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    if (call := _Call.of(model, args, kwargs)) is None:
        async with aclosing(ask(*args, **kwargs)) as events:
            async for event in events:
                yield event
        return
    await call.guard(call.exchange.begin)
    while call.exchange.again:
        call.exchange.again, items, heard = False, [], False
        try:
            async with aclosing(ask(**call.arguments())) as events:
                async for event in events:
                    items += [event.item] if event.type == "response.output_item.done" else []
                    if heard := heard or event.type == "response.completed":
                        break
                    yield event
                async for _ in events:  # the model's own tracing ends only with its stream
                    pass
        finally:
            if not heard:
                await call.failed()
        if heard:
            output = event.response.output or items
            await call.hear(output, event.response.id, event.response.usage)
            if not (call.exchange.again or call.exchange.answer):
                bind(output[-1] if output else None, call.exchange.run)
                yield event
    for raw in wire.events("responses", made, {}) if (made := call.made_up()) else ():
        event = cast(Any, construct_type(type_=ResponseStreamEvent, value=raw))
        bind(event.response.output[-1] if raw["type"] == "response.completed" else None, call.exchange.run)
        yield event


async def _run_ended(clean_up: Any, owner: object) -> None:
    if (call := _latest.pop(owner, None)) and not call.may_pause:
        await in_thread(call.exchange.end)
    await clean_up(owner)


class _Call:
    def __init__(self, turn: Turn, model: Model, given: dict[str, Any]):
        self.turn, self.given, self.may_pause = turn, given, False
        items, earlier = given["input"], _latest.get(owner := get_model_run_owner())
        request = Request(list(items), turn.context, getattr(model, "model", None))
        request.previous, request.thread = given.get("previous_response_id"), given.get("conversation_id")
        request.limits += [ENDS_BY_TOOL] * (turn.agent.tool_use_behavior != "run_llm_again")
        if earlier and earlier.exchange.conversation:  # a handoff may have replaced every message
            request.key = earlier.exchange.conversation.key
        self.exchange: Exchange = Exchange(turn.directory, request)
        _latest[owner] = self

    @classmethod
    def of(cls, model: Model, args: Any, kwargs: Any) -> "_Call | None":
        if (turn := turn_under_way.get()) is None or turn.taken:
            return None
        turn.taken = True
        given = inspect.signature(Model.get_response).bind_partial(None, *args, **kwargs).arguments
        return cls(turn, model, {name: value for name, value in given.items() if name != "self"})

    def arguments(self) -> dict[str, Any]:
        messages = self.given["input"] if self.exchange.messages is None else self.exchange.messages
        return {**self.given, "input": messages, "previous_response_id": self.exchange.previous}

    async def guard(self, work: Any, *args: Any) -> None:
        try:
            await in_thread(work, *args)
        except Stopped as stop:
            raise AgentStopped(stop.run) from None

    async def hear(self, output: list[Any], response_id: str | None, usage: Any) -> None:
        gated = {get(tool, "name") for tool in self.given["tools"] if get(tool, "needs_approval")}
        self.may_pause = any(
            get(item, "name") in gated or item.type == "mcp_approval_request" for item in output
        )
        tokens = {name: get(usage, name) for name in ("input_tokens", "output_tokens")}
        await self.guard(
            self.exchange.hear, heard_in("responses", {"output": output, "id": response_id, "usage": tokens})
        )

    async def failed(self) -> None:
        self.turn.taken = False  # the SDK may retry
        await self.guard(self.exchange.fail)

    def made_up(self) -> dict[str, Any] | None:
        answer = self.exchange.answer
        return response_for("responses", answer, self.exchange.request.model) if answer else None
