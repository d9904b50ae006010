"""Middleware for LangChain's `create_agent`, and so for deepagents."""

import re
from collections import deque
from typing import Annotated, Any, NotRequired, Unpack

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.sessions.session import HostConfig, HostOptions
from guardrail.trajectory.messages import get
from guardrail.trajectory.reasoning import BETA, with_drop_block
from guardrail.util.threads import in_thread

from . import needs
from .graphs.messages import REFUSED
from .graphs.models import ModelSwitcher, name_of
from .graphs.steps import GraphGuard, GraphRecord, GraphUpdate, ModelCallInfo

with needs("langgraph"):
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, hook_config
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
    from langgraph.graph.message import REMOVE_ALL_MESSAGES
    from langgraph.managed.is_last_step import RemainingStepsManager

Update = dict[str, Any] | None
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "num_predict")
_ID_FROM_REDUCER = re.compile(r"(lc_)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class GuardrailState(AgentState[Any]):
    guardrail: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    guardrail_answers: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    guardrail_steps_left: NotRequired[Annotated[int, PrivateStateAttr, RemainingStepsManager]]


class GuardrailMiddleware(AgentMiddleware[GuardrailState, Any]):
    """Guards every run of an agent. A checkpoint does not keep an earlier branch's `ToolMessage.artifact`.

    Args:
        guard: The guard to apply.
        options: See `HostOptions`. Those that are functions are given LangGraph's `Runtime`.
    """

    state_schema = GuardrailState

    def __init__(self, guard: Guard, **options: Unpack[HostOptions]):
        super().__init__()
        self._graph = GraphGuard(HostConfig(guard, "LangChain", options))
        if guard.policy.reviews_calls:  # each hook that a class has is a node, and uses up recursion
            if type(self).after_model is not AgentMiddleware.after_model:
                raise InputError("under `before` rules, a subclass cannot have its own `after_model`")
            self.__class__ = type(type(self).__name__, (ReviewingMiddleware, type(self)), {})
        self._switcher = ModelSwitcher(guard.policy.agent_models)
        self._calls: deque[tuple[str | None, ModelCallInfo]] = deque(maxlen=1024)  # by the reply's id

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: GuardrailState, runtime: Any) -> Update:
        step = self._graph.step(state, runtime, final=False, call=self._latest_call(state))
        if step.route == "model":
            return _state_update(state, step)
        return _state_update(state, step, jump_to="end")

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: GuardrailState, runtime: Any) -> Update:
        call = self._latest_call(state)
        host_ended = _ended_by_host(state["messages"][-1], call)
        step = self._graph.step(state, runtime, final=True, host_ended=host_ended, call=call)
        if step.route == "end":
            return _state_update(state, step)
        return _state_update(state, step, jump_to="model")

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.before_model, state, runtime)

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.after_agent, state, runtime)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        while True:
            try:
                return self._record_call(request, handler(self._prepare(request)))
            except Exception as error:
                if refusal := self._switcher.after_error(request.model, _record_of(request), error):
                    return refusal

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        while True:
            try:
                return await in_thread(self._record_call, request, await handler(self._prepare(request)))
            except Exception as error:
                if refusal := self._switcher.after_error(request.model, _record_of(request), error):
                    return refusal

    def _prepare(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        record = _record_of(request)
        self._graph.config.guard.check_tools(name for tool in request.tools if (name := get(tool, "name")))
        model, messages = self._switcher.prepare(request.model, request.messages, record)
        if model is not request.model or messages is not request.messages:
            request = request.override(model=model, messages=messages)
        if not (record.get("conversation", {}).get("drop_block") and hasattr(model, "betas")):
            return request

        # Let Anthropic drop thinking that an edit has unbound.
        settings = request.model_settings
        thinking = settings.get("thinking") or get(model, "thinking")
        betas = settings.get("betas") or model.betas or [BETA]
        wanted = with_drop_block({"thinking": thinking, "betas": betas})
        model = model.model_copy(update=wanted)  # its own `thinking` outranks a request's
        return request.override(model=model, model_settings={**settings, **wanted})

    def _record_call(self, request: ModelRequest[Any], response: Any) -> Any:
        places = (request.model, request.model_settings, get(request.model, "model_kwargs"))
        limited = any(get(place, name) for place in places for name in _TOKEN_LIMITS)
        output_tools = tuple(one.name or "" for one in response.result if isinstance(one, ToolMessage))
        call = ModelCallInfo(name_of(request.model), limited, output_tools)
        self._calls.extend((message.id, call) for message in response.result)
        for reply in response.result[:1]:
            self._graph.before_calls(_record_of(request), reply)
        return response

    def _latest_call(self, state: GuardrailState) -> ModelCallInfo | None:
        if reply := _last_reply(state):
            return dict(self._calls.copy()).get(reply.id)
        return None


class ReviewingMiddleware(GuardrailMiddleware):
    """The hooks that `GuardrailMiddleware` gains under a policy with `before` rules."""

    def after_model(self, state: GuardrailState, runtime: Any) -> Update:
        reply = _last_reply(state)
        if not (reply and reply.tool_calls):
            return None
        denied, record = self._graph.review(state, runtime)
        results = [  # the agent runs only the calls that have no result
            ToolMessage(denied[call["id"]], tool_call_id=call["id"], name=call["name"], status="error")
            for call in reply.tool_calls
            if call["id"] in denied
        ]
        return {"guardrail": record, "messages": results}

    async def aafter_model(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.after_model, state, runtime)


def _last_reply(state: GuardrailState) -> AIMessage | None:
    return next((message for message in reversed(state["messages"]) if isinstance(message, AIMessage)), None)


def _record_of(request: ModelRequest[Any]) -> GraphRecord:
    record: GraphRecord = get(request.state, "guardrail") or GraphRecord()
    return record


def _ended_by_host(last: Any, call: ModelCallInfo | None) -> bool:
    """Whether other middleware ended the run, as its limits do, with a message that no model wrote."""
    if not isinstance(last, AIMessage):
        return bool(last.type != "tool")
    by_model = REFUSED in last.additional_kwargs or last.response_metadata or last.usage_metadata or call
    return not by_model and bool(_ID_FROM_REDUCER.fullmatch(last.id or ""))


def _state_update(state: GuardrailState, step: GraphUpdate, **update: Any) -> Update:
    if step.record:
        update["guardrail"] = step.record
    if step.messages:
        update["messages"] = step.messages[step.kept :]
        if not step.kept:
            update["messages"].insert(0, RemoveMessage(id=REMOVE_ALL_MESSAGES))

        # Keep each branch's structured response, and restore the one of the branch that now stands.
        answers = dict(state.get("guardrail_answers", {}))
        if state.get("structured_response") is not None:
            answers[state["messages"][-1].id or ""] = state["structured_response"]
        if answers:
            update["guardrail_answers"] = answers
            update["structured_response"] = answers.get(step.messages[-1].id)
    return update or None
