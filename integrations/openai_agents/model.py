"""The hook on an Agents SDK model.

A wrapper around the model would change the settings that the SDK derives from the real one, so the hook
goes on the model itself. It does nothing unless a guarded config has announced the turn.
"""

import inspect
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from guardrail.errors import Stopped
from guardrail.sessions.apis import HostRequest, parse_reply
from guardrail.sessions.config import Restriction
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.session import chosen_model
from guardrail.sessions.table import ConversationIndex
from guardrail.trajectory import wire
from guardrail.trajectory.content import get
from guardrail.util.threads import in_thread

from ..extras import needs
from ..results import link
from .switching import other_model, require_reachable

with needs("agents"):
    from agents import AgentsException, Model, ModelProvider, ModelResponse, Usage
    from agents.models._run_context import get_model_run_owner
    from openai._models import construct_type
    from openai.types.responses import Response, ResponseStreamEvent

ENDS_BY_TOOL = Restriction("an agent that ends on a tool's output (tool_use_behavior)", ("send_back",))
_USAGE = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details", "total_tokens")


class AgentStopped(Stopped, AgentsException):
    """The SDK adds what the run had done so far, as `run_data`."""


@dataclass
class GuardedTurn:
    index: ConversationIndex
    agent: Any
    context: Any
    provider: ModelProvider
    started: bool = False  # an agent that a tool or the guard runs inherits `current_turn`, but is unguarded


class GuardedModelCall:
    """One call of a model, with the `arguments` of `Model.get_response`, in a guarded `turn`."""

    def __init__(self, turn: GuardedTurn, model: Model, arguments: dict[str, Any]):
        self.turn, self.model, self.arguments, self.awaits_approval = turn, model, arguments, False
        require_reachable(turn.index.config.guard.policy.agent_models, model)
        request = HostRequest("responses", list(arguments["input"]), turn.context, get(model, "model"))
        request.previous = arguments.get("previous_response_id")
        request.thread = arguments.get("conversation_id")
        request.tool_names = [name for tool in arguments["tools"] if (name := get(tool, "name"))]
        request.limits_tokens = get(arguments.get("model_settings"), "max_tokens") is not None
        if turn.agent.tool_use_behavior != "run_llm_again":
            request.restrictions.append(ENDS_BY_TOOL)
        earlier = _latest_calls.get(get_model_run_owner())
        if earlier and earlier.exchange.conversation:  # a handoff may have replaced every message
            request.conversation_key = earlier.exchange.conversation.key
        self.exchange: Exchange = Exchange(turn.index, request)
        _latest_calls[get_model_run_owner()] = self

    async def begin(self) -> None:
        await _in_thread(self.exchange.begin)

    def ask(self, method: str, original: Any) -> Any:
        """Call `method` of the model that is to reply. `original` is that method of the agent's own."""
        changes, name = self.exchange.changes, chosen_model(self.exchange.run)
        arguments = self.arguments | {key: value for key, value in changes.items() if key in self.arguments}
        if name is None:
            return original(**arguments)
        refused = {key.removesuffix("_effort"): None for key in self.exchange.config.refused.get(name, ())}
        arguments["model_settings"] = replace(arguments["model_settings"], **refused)
        return getattr(other_model(self.model, name, self.turn.provider), method)(**arguments)

    async def receive(self, output: list[Any], response_id: str | None, usage: Any) -> None:
        """Show the guard a response's `output`, `response_id` and `usage`."""
        gated = {get(tool, "name") for tool in self.arguments["tools"] if get(tool, "needs_approval")}
        self.awaits_approval = any(
            get(item, "name") in gated or item.type == "mcp_approval_request" for item in output
        )
        response = {"output": output, "id": response_id, "usage": {name: get(usage, name) for name in _USAGE}}
        await _in_thread(self.exchange.receive, parse_reply("responses", response))

    async def fail(self, error: BaseException | None = None) -> bool:
        """Tell the guard that the model raised `error` or gave no response, and return whether to go on."""
        goes_on = await _in_thread(self.exchange.fail, getattr(error, "status_code", None), error)
        self.turn.started = goes_on  # otherwise the SDK may retry
        return bool(goes_on)

    def link_output(self, output: list[Any]) -> None:
        """Let `run_of` find the run from a result that holds `output`."""
        link(output[-1] if output else None, self.exchange.run)


current_turn: ContextVar[GuardedTurn | None] = ContextVar("current_turn", default=None)
_latest_calls = WeakKeyDictionary[Any, GuardedModelCall]()  # by the SDK's token for its run


def hook(model: Any) -> Model:
    """Hook `model` in place, unless it is hooked already, and return it."""
    if not isinstance(model.get_response, partial):
        model.get_response = partial(_get_response, model, model.get_response)
        model.stream_response = partial(_stream_response, model, model.stream_response)
        # The SDK has no public hook for the end of a run that raised.
        model._cleanup_on_run_end = partial(_run_ended, model._cleanup_on_run_end)  # noqa: SLF001
    return cast(Model, model)


async def _get_response(model: Model, original: Any, *args: Any, **kwargs: Any) -> Any:
    if (call := _guarded_call(model, args, kwargs)) is None:
        return await original(*args, **kwargs)
    await call.begin()
    while call.exchange.needs_request:
        try:
            response = await call.ask("get_response", original)
        except Exception as error:
            if not await call.fail(error):
                raise
        else:
            await call.receive(response.output, response.response_id, response.usage)
    if call.exchange.replacement:
        whole: Any = construct_type(type_=Response, value=call.exchange.replacement)
        usage = Usage(requests=1, **{name: get(whole.usage, name) for name in _USAGE})
        response = ModelResponse(whole.output, usage, whole.id)
    call.link_output(response.output)
    return response


async def _stream_response(model: Model, original: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    if (call := _guarded_call(model, args, kwargs)) is None:
        async with aclosing(original(*args, **kwargs)) as events:
            async for event in events:
                yield event
        return
    exchange = call.exchange
    await call.begin()
    while exchange.needs_request:
        items, held, last = [], [], None
        try:
            async with aclosing(call.ask("stream_response", original)) as events:
                async for event in events:  # to the very end, which closes the model's own tracing
                    if event.type == "response.output_item.done":
                        items.append(event.item)
                    if event.type == "response.completed":
                        last = event
                    elif last is None and exchange.reviews_calls:
                        held.append(event)
                    elif last is None:
                        yield event
        except BaseException as error:
            if not await call.fail(error):
                raise
            continue
        if last is None:
            await call.fail()
            return
        output = last.response.output or items
        await call.receive(output, last.response.id, last.response.usage)
        if not (exchange.needs_request or exchange.replacement):
            call.link_output(output)
            for event in (*held, last):
                yield event
    if exchange.replacement:
        whole = wire.BODIES["responses"]([], 0, exchange.request.model or "", 0, 0) | exchange.replacement
        for raw in wire.events("responses", whole, {}):
            event = cast(Any, construct_type(type_=ResponseStreamEvent, value=raw))
            if event.type == "response.completed":
                call.link_output(event.response.output)
            yield event


async def _run_ended(original: Any, owner: object) -> None:
    call = _latest_calls.pop(owner, None)
    if call and not call.awaits_approval:
        await in_thread(call.exchange.end)
    await original(owner)


def _guarded_call(model: Model, args: Any, kwargs: Any) -> GuardedModelCall | None:
    turn = current_turn.get()
    if turn is None or turn.started:
        return None
    turn.started = True
    arguments = inspect.signature(Model.get_response).bind_partial(None, *args, **kwargs).arguments
    del arguments["self"]
    return GuardedModelCall(turn, model, arguments)


async def _in_thread(work: Any, *args: Any) -> Any:
    try:
        return await in_thread(work, *args)
    except Stopped as stop:
        raise AgentStopped(stop.run) from None
