"""A run config for the OpenAI Agents SDK.

The config's input filter sees each request, but a final answer is followed by none. So the model is hooked
too: it tells the guard of each reply, and asks again when an answer is sent back. The hook is on the model
itself, since a wrapper would change the settings that the SDK derives from the real one.
"""

import copy
import inspect
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack, cast
from weakref import WeakKeyDictionary

from guardrail.errors import InputError, Stopped
from guardrail.guard import Guard
from guardrail.monitor.spend import STATED_COST
from guardrail.sessions.apis import HostRequest, Restriction
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.models import litellm_name, require_api, split_name
from guardrail.sessions.session import OverlayOptions
from guardrail.sessions.table import SessionTable
from guardrail.trajectory import wire
from guardrail.trajectory.messages import get, to_json
from guardrail.util.threads import in_thread

from . import link, needs

with needs("agents"):
    from agents import (
        AgentsException,
        Model,
        ModelProvider,
        ModelResponse,
        OpenAIChatCompletionsModel,
        OpenAIResponsesModel,
        RunConfig,
        Usage,
    )
    from agents.models._run_context import get_model_run_owner
    from agents.run_config import CallModelData, ModelInputData
    from openai._models import construct_type
    from openai.types.responses import Response, ResponseStreamEvent

ENDS_BY_TOOL = Restriction("an agent that ends on a tool's output (tool_use_behavior)", ("send_back",))
_USAGE = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details", "total_tokens")
_SETTINGS = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "top_logprobs"),
    *("max_tokens", "reasoning", "verbosity"),
)
_ROUTED = ("litellm/", "any-llm/")  # the SDK's own prefixes for other providers' models
_HOOKED = ("get_response", "stream_response", "_cleanup_on_run_end")


def guarded_config(
    guard: Guard, config: RunConfig | None = None, **options: Unpack[OverlayOptions]
) -> RunConfig:
    """Return a run config under which every run is guarded.

    Args:
        guard: The guard to apply.
        config: Your own config, which is copied.
        options: See `OverlayOptions`. Those that are functions are given the `context` of `Runner.run`.
    """
    config = config or RunConfig()
    table = SessionTable.for_options(guard, "the OpenAI Agents SDK", options, cannot=["drop_block"])
    own_filter = config.call_model_input_filter

    async def before_model(data: CallModelData[Any]) -> ModelInputData:
        given = own_filter(data) if own_filter else data.model_data
        if isinstance(model := config.model or data.agent.model, Model):
            hook(model)
        current_turn.set(GuardedTurn(table, data.agent, data.context, config.model_provider))
        if inspect.isawaitable(given):
            return await given
        return given

    return replace(
        config, call_model_input_filter=before_model, model_provider=HookedProvider(config.model_provider)
    )


class HookedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider):
        self.provider = provider

    def get_model(self, model_name: str | None) -> Model:
        return hook(self.provider.get_model(model_name))

    async def aclose(self) -> None:
        await self.provider.aclose()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "provider"), name)


class AgentStopped(Stopped, AgentsException):
    """The SDK adds what the run had done so far, as `run_data`."""


@dataclass
class GuardedTurn:
    table: SessionTable
    agent: Any
    context: Any
    provider: ModelProvider
    started: bool = False  # an agent that a tool or the guard runs inherits `current_turn`, but is unguarded


class GuardedModelCall:
    """One call of a model, with the `arguments` of `Model.get_response`, in a guarded `turn`."""

    def __init__(self, turn: GuardedTurn, model: Model, arguments: dict[str, Any]):
        self.turn = turn
        self.model = model
        self.arguments = arguments
        self.awaits_approval = False
        names = [name for name in turn.table.config.guard.policy.agent_models if not name.startswith(_ROUTED)]
        if _is_openai(model):
            require_api(names, "openai", "an OpenAI model of the Agents SDK (try 'litellm/PROVIDER/NAME')")
        elif names and not isinstance(getattr(model, "model", None), str):
            kind = type(model).__name__
            raise InputError(f"the policy asks for {names[0]!r}, but this {kind} has no `model`")

        request = HostRequest("responses", list(arguments["input"]), turn.context, get(model, "model"))
        request.previous = arguments.get("previous_response_id")
        request.thread = arguments.get("conversation_id")
        request.tool_names = [name for tool in arguments["tools"] if (name := get(tool, "name"))]
        settings = {name: to_json(get(arguments["model_settings"], name)) for name in _SETTINGS}
        request.body = {name: value for name, value in settings.items() if value is not None}
        if isinstance(model, OpenAIChatCompletionsModel):
            request.body |= {"messages": [], "tools": bool(arguments["tools"])}
        if turn.agent.tool_use_behavior != "run_llm_again":
            request.restrictions.append(ENDS_BY_TOOL)
        earlier = _latest_calls.get(get_model_run_owner())
        if earlier and earlier.exchange.session:  # a handoff may have replaced every message
            request.session_key = earlier.exchange.session.key
        self.exchange: Exchange = Exchange(turn.table, request)
        _latest_calls[get_model_run_owner()] = self

    def ask(self, method: str, original: Any) -> Any:
        """Call `method` of the model that is to reply. `original` is that method of the agent's own."""
        changes = self.exchange.changes
        name = self.exchange.chosen_model
        arguments = self.arguments | {key: value for key, value in changes.items() if key in self.arguments}
        settings = replace(arguments["model_settings"], preserve_raw_usage=True)  # for a gateway's own cost
        arguments["model_settings"] = settings
        if name is None:
            return original(**arguments)

        fields = {key: value for key, value in changes.items() if key in _SETTINGS}
        if "reasoning_effort" in changes:
            fields["reasoning"] = changes["reasoning_effort"] and {"effort": changes["reasoning_effort"]}
        if limit := changes.get("max_completion_tokens"):
            fields["extra_args"] = {**(settings.extra_args or {}), "max_completion_tokens": limit}
        arguments["model_settings"] = replace(settings, **fields)
        return getattr(other_model(self.model, name, self.turn.provider), method)(**arguments)

    async def receive(self, output: list[Any], response_id: str | None, response: Any) -> None:
        """Show the guard the `output` and `response_id` of `response`, which is the SDK's or a stream's."""
        gated = {get(tool, "name") for tool in self.arguments["tools"] if get(tool, "needs_approval")}
        self.awaits_approval = any(
            get(item, "name") in gated or item.type == "mcp_approval_request" for item in output
        )
        usage = {name: to_json(get(response.usage, name)) for name in _USAGE}
        raw = get(response, "raw_usage") or get(response, "_agents_sdk_raw_usage") or {}
        usage |= {name: raw[name] for name in STATED_COST if name in raw}
        tier = get(response, "service_tier")
        body = {"output": output, "id": response_id, "usage": usage, "service_tier": tier}
        await _in_thread(self.exchange.receive, body)

    async def fail(self, error: BaseException | None = None) -> bool:
        """Tell the guard that the model raised `error` or gave no response, and return whether to go on."""
        goes_on = await _in_thread(self.exchange.fail, getattr(error, "status_code", None), error)
        self.turn.started = goes_on  # otherwise the SDK may retry
        return bool(goes_on)

    def link_output(self, output: list[Any]) -> None:
        """Let `run_of` find the run from a result that holds `output`."""
        if output:
            link(output[-1], self.exchange.run)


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
    await _in_thread(call.exchange.begin)
    while call.exchange.needs_request:
        try:
            response = await call.ask("get_response", original)
        except Exception as error:
            if not await call.fail(error):
                raise
        else:
            await call.receive(response.output, response.response_id, response)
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
    await _in_thread(call.exchange.begin)
    while exchange.needs_request:
        items = []
        held = []
        last = None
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
        await call.receive(output, last.response.id, last.response)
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


def other_model(model: Any, name: str, provider: Any) -> Any:
    """A model like the agent's `model` that calls `name`. The config's `provider` makes a routed one."""
    if name.startswith(_ROUTED):
        return provider.get_model(name)
    other = copy.copy(model)
    for method in _HOOKED:  # they are bound to the original
        vars(other).pop(method, None)
    if _is_openai(model):
        other.model = split_name(name)[1]
        return other
    other.model, same_provider = litellm_name(name, model.model)
    if not same_provider:
        other.base_url = other.api_key = None
    return other


def _is_openai(model: Any) -> bool:
    return isinstance(model, OpenAIResponsesModel | OpenAIChatCompletionsModel)
