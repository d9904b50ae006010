"""Middleware for LangChain's `create_agent`, and so for deepagents."""

import re
from collections import deque
from typing import Annotated, Any, NotRequired, Unpack

from guardrail.guard import Guard
from guardrail.trajectory.content import get
from guardrail.trajectory.thinking import BETA, with_drop_block
from guardrail.util.threads import in_thread

from .common.config import HostConfig, HostOptions
from .common.extras import needs
from .graphs.steps import GraphGuard, GraphUpdate

with needs("langgraph"):
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, hook_config
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain_core.messages import AIMessage, RemoveMessage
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
    """Guards every run of an agent.

    Args:
        guard: The guard to apply.
        options: See `HostOptions`. Those that are functions are given LangGraph's `Runtime`.
    """

    state_schema = GuardrailState

    def __init__(self, guard: Guard, **options: Unpack[HostOptions]):
        super().__init__()
        self._graph = GraphGuard(HostConfig(guard, "LangChain", options))
        # The ids of the model's latest replies, and of those that were given no limit on their length.
        self._reply_ids: deque[str | None] = deque(maxlen=1024)
        self._unlimited_ids: deque[str | None] = deque(maxlen=1024)

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: GuardrailState, runtime: Any) -> Update:
        step = self._graph.step(state, runtime, final=False)
        return _state_update(state, step, None if step.route == "model" else "end")

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: GuardrailState, runtime: Any) -> Update:
        last = state["messages"][-1]
        host_ended, limited = self._ended_by_host(last), last.id not in self._unlimited_ids
        step = self._graph.step(state, runtime, final=True, host_ended=host_ended, limits_tokens=limited)
        return _state_update(state, step, None if step.route == "end" else "model")

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.before_model, state, runtime)

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.after_agent, state, runtime)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return self._record_ids(request, handler(_with_drop_block(request)))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return self._record_ids(request, await handler(_with_drop_block(request)))

    def _record_ids(self, request: ModelRequest[Any], response: Any) -> Any:
        ids = [message.id for message in response.result]
        self._reply_ids.extend(ids)
        places = (request.model, request.model_settings, get(request.model, "model_kwargs"))
        if not any(get(place, name) for place in places for name in _TOKEN_LIMITS):
            self._unlimited_ids.extend(ids)
        return response

    def _ended_by_host(self, last: Any) -> bool:
        """Whether other middleware ended the run, as its limits do, with a message that no model wrote."""
        if not isinstance(last, AIMessage):
            return bool(last.type != "tool")
        by_model = last.response_metadata or last.usage_metadata or last.id in self._reply_ids
        return not by_model and bool(_ID_FROM_REDUCER.fullmatch(last.id or ""))


def _state_update(state: GuardrailState, step: GraphUpdate, jump_to: str | None) -> Update:
    update: dict[str, Any] = {"jump_to": jump_to} if jump_to else {}
    if step.record:
        update["guardrail"] = step.record
    if step.messages:
        cleared = [] if step.kept else [RemoveMessage(id=REMOVE_ALL_MESSAGES)]
        update["messages"] = [*cleared, *step.messages[step.kept :]]
        update |= _structured_response(state, step.messages[-1].id)
    return update or None


def _structured_response(state: GuardrailState, last_id: str) -> dict[str, Any]:
    """Keep each branch's structured response, and restore the one of the branch that ends in `last_id`."""
    answers = dict(state.get("guardrail_answers", {}))
    if state.get("structured_response") is not None:
        answers[state["messages"][-1].id or ""] = state["structured_response"]
    return {"guardrail_answers": answers, "structured_response": answers.get(last_id)} if answers else {}


def _with_drop_block(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """The request, changed to let Anthropic drop thinking that an edit has unbound."""
    state: Any = request.state
    model, settings = request.model, request.model_settings
    conversation = state.get("guardrail", {}).get("conversation", {})
    if not conversation.get("drop_block") or not hasattr(model, "betas"):
        return request
    thinking, betas = (settings.get(name) or getattr(model, name, None) for name in ("thinking", "betas"))
    wanted = with_drop_block({"thinking": thinking, "betas": betas or [BETA]})
    model = model.model_copy(update=wanted)  # its own `thinking` outranks a request's
    return request.override(model=model, model_settings={**settings, **wanted})
