"""Middleware for LangChain's `create_agent`, and so for deepagents."""

import re
from collections import deque
from typing import Annotated, Any, NotRequired, Unpack

from guardrail.guard import Guard
from guardrail.trajectory.thinking import BETA, with_drop_block
from guardrail.util.threads import in_thread

from ._extras import needs
from ._graphs import Verdict, Visits
from ._setup import Options, Setup

with needs("langgraph"):
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, hook_config
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain_core.messages import AIMessage, RemoveMessage
    from langgraph.graph.message import REMOVE_ALL_MESSAGES
    from langgraph.managed.is_last_step import RemainingStepsManager

Update = dict[str, Any] | None
_GIVEN_BY_REDUCER = re.compile(r"(lc_)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class GuardrailState(AgentState[Any]):
    guardrail: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    guardrail_answers: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    guardrail_steps_left: NotRequired[Annotated[int, PrivateStateAttr, RemainingStepsManager]]


class GuardrailMiddleware(AgentMiddleware[GuardrailState, Any]):
    """Guards every run of an agent. Callable options are given LangGraph's `Runtime`."""

    state_schema = GuardrailState

    def __init__(self, guard: Guard, **options: Unpack[Options]):
        super().__init__()
        self._visits = Visits(Setup(guard, "LangChain", options))
        self._replies: deque[str | None] = deque(maxlen=1024)  # the ids of the model's latest

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: GuardrailState, runtime: Any) -> Update:
        verdict = self._visits.visit(state, runtime, final=False)
        return _update(state, verdict, None if verdict.route == "model" else "end")

    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: GuardrailState, runtime: Any) -> Update:
        verdict = self._visits.visit(
            state, runtime, final=True, cut_short=self._cut_short(state["messages"][-1])
        )
        return _update(state, verdict, None if verdict.route == "end" else "model")

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.before_model, state, runtime)

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: GuardrailState, runtime: Any) -> Update:
        return await in_thread(self.after_agent, state, runtime)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return self._noted(handler(_fitted(request)))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return self._noted(await handler(_fitted(request)))

    def _noted(self, response: Any) -> Any:
        self._replies.extend(message.id for message in response.result)
        return response

    def _cut_short(self, last: Any) -> bool:
        """Whether other middleware ended the run, as its limits do, with a message that no model wrote."""
        if not isinstance(last, AIMessage):
            return bool(last.type != "tool")
        by_model = last.response_metadata or last.usage_metadata or last.id in self._replies
        return not by_model and bool(_GIVEN_BY_REDUCER.fullmatch(last.id or ""))


def _update(state: GuardrailState, verdict: Verdict, jump_to: str | None) -> Update:
    update: dict[str, Any] = {"jump_to": jump_to} if jump_to else {}
    if verdict.saved:
        update["guardrail"] = verdict.saved
    if verdict.messages:
        cleared = [] if verdict.kept else [RemoveMessage(id=REMOVE_ALL_MESSAGES)]
        update["messages"] = [*cleared, *verdict.messages[verdict.kept :]]
        update |= _structured(state, verdict.messages[-1].id)
    return update or None


def _structured(state: GuardrailState, last_id: str) -> dict[str, Any]:
    """A structured response belongs to the message that ended its branch, and comes back only with that."""
    answers = dict(state.get("guardrail_answers", {}))
    if state.get("structured_response") is not None:
        answers[state["messages"][-1].id or ""] = state["structured_response"]
    return {"guardrail_answers": answers, "structured_response": answers.get(last_id)} if answers else {}


def _fitted(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """The request, with leave for Anthropic to drop thinking that an edit has unbound."""
    state: Any = request.state
    model, settings = request.model, request.model_settings
    if not state.get("guardrail", {}).get("conversation", {}).get("drop_block") or not hasattr(
        model, "betas"
    ):
        return request
    thinking, betas = (settings.get(name) or getattr(model, name, None) for name in ("thinking", "betas"))
    wanted = with_drop_block({"thinking": thinking, "betas": betas or [BETA]})
    model = model.model_copy(update=wanted)  # its own `thinking` outranks a request's
    return request.override(model=model, model_settings={**settings, **wanted})
