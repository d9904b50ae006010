"""A capability for pydantic-ai's `Agent`."""

import threading
from typing import Any, Unpack

from guardrail.errors import Stopped
from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.sessions.config import HostConfig, HostOptions, Restriction
from guardrail.sessions.session import (
    MAX_IN_MEMORY,
    Conversation,
    chosen_model,
    closing_text,
    deny_all,
    is_stopped,
)
from guardrail.trajectory.reasoning import thinking_for, with_drop_block
from guardrail.util.threads import in_thread

from ..extras import needs
from ..results import link
from .messages import PydanticAIMessages
from .switching import other_model, reasoning_of, without_thinking

with needs("pydantic-ai"):
    from pydantic_ai import CallToolsNode, DeferredToolRequests, ModelRequestNode
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import SkipToolExecution
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart
    from pydantic_ai.result import FinalResult
    from pydantic_graph import End

RUN_STREAM = Restriction("`run_stream` (use `run_stream_events`)", ("fork", "retry", "send_back"))


class AgentConversation(Conversation):
    """What outlasts one `agent.run`: a pause for approval, or the next turn, goes on from it."""

    def __init__(self, config: HostConfig):
        super().__init__(config)
        self.converter = PydanticAIMessages()
        self.reviewed: dict[str, str | None] = {}  # the latest calls' ids, each with its denial if any
        self.endings: list[tuple[Any, Any]] = []  # each response that was a final answer, and its `End`


class GuardrailCapability(AbstractCapability[Any]):
    """Guards every run of an agent: `Agent(model, capabilities=[GuardrailCapability(guard)])`.

    Args:
        guard: The guard to apply.
        options: See `HostOptions`. Those that are functions are given the `RunContext`.
    """

    def __init__(self, guard: Guard, **options: Unpack[HostOptions]):
        super().__init__()
        self.config = HostConfig(guard, "pydantic-ai", options)
        self._waiting: dict[str, AgentConversation] = {}  # by pydantic-ai's id for it, the oldest first
        self._lock = threading.Lock()

    async def for_run(self, ctx: Any) -> AbstractCapability[Any]:
        return GuardedAgentRun(self)

    def take(self, key: str) -> AgentConversation:
        """The conversation `key`, which no other run gets until `keep`."""
        with self._lock:
            return self._waiting.pop(key, None) or AgentConversation(self.config)

    def keep(self, key: str, conversation: AgentConversation) -> None:
        """Hold `conversation` under `key`, if a later run will need it."""
        if conversation.finished:
            conversation.close()
            if not (conversation.drop_block or any(conversation.reasoning.models.values())):
                return
        with self._lock:
            self._waiting[key] = conversation
            full = len(self._waiting) > MAX_IN_MEMORY
            oldest = self._waiting.pop(next(iter(self._waiting))) if full else None
        if oldest:
            oldest.close()


class GuardedAgentRun(AbstractCapability[Any]):
    """The hooks for one `agent.run`, on behalf of `owner`."""

    def __init__(self, owner: GuardrailCapability):
        super().__init__()
        self.owner, self.config = owner, owner.config
        self.conversation = AgentConversation(owner.config)
        self._models: dict[str, Any] = {}  # those that the policy may choose, by name
        self._gives_text = True
        self._ended = False  # by a node, which `run_stream` skips

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        self.conversation = self.owner.take(ctx.conversation_id)
        try:
            result = await handler()
            if not self._ended:
                await in_thread(self._end_stream, ctx, result.all_messages())
            return result
        except BaseException:  # such as at the agent's own limit; the best attempt so far remains
            await in_thread(self.conversation.close)
            raise
        finally:
            await in_thread(self.owner.keep, ctx.conversation_id, self.conversation)

    async def before_model_request(self, ctx: Any, request_context: Any) -> Any:
        await in_thread(self._prepare, ctx, request_context)
        return request_context

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        link(response, self.conversation.run)
        self.conversation.reviewed = {}
        self.conversation.record_reasoning([reasoning_of(response)])
        if self.config.guard.policy.reviews_calls:
            await in_thread(self._review, ctx.messages, response)
        return response

    async def before_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        if self.config.guard.policy.reviews_calls and call.tool_call_id not in self.conversation.reviewed:
            await in_thread(self._review, ctx.messages[:-1], ModelResponse([call]))  # such as a nested call
        if denial := self.conversation.reviewed.get(call.tool_call_id):
            raise SkipToolExecution(denial)
        return args

    async def after_node_run(self, ctx: Any, *, node: Any, result: Any) -> Any:
        if isinstance(node, CallToolsNode) and isinstance(result, End | ModelRequestNode):
            result = await in_thread(self._step, ctx, node, result)
            self._ended = isinstance(result, End)
        return result

    def _prepare(self, ctx: Any, request: Any) -> None:
        conversation, policy = self.conversation, self.config.guard.policy
        parameters = request.model_request_parameters
        self._gives_text = not (parameters.output_tools or parameters.output_object)
        conversation.converter.output_tools = {tool.name for tool in parameters.output_tools}
        with self.config.catch_faults(), conversation.lock:
            conversation.converter.limits_tokens = "max_tokens" in (request.model_settings or {})
            conversation.record_reasoning([reasoning_of(message) for message in ctx.messages])
            if not self._models:  # before the first request, so that one which cannot be had is refused
                self._models = {name: other_model(request.model, name) for name in policy.agent_models}
            run = None if conversation.finished else conversation.resume_run(ctx)
            if run is None:
                self.config.guard.check_tools(tool.name for tool in parameters.function_tools)
                conversation.endings, history = [], conversation.converter.read(ctx.messages)
                run = conversation.start_run(history, ctx, model=request.model.model_name)
            run.host_model = request.model.model_name
            self._fit(request, chosen_model(run))

    def _fit(self, request: Any, name: str | None) -> None:
        """Change `request` for the model `name`, or with None for the agent's own."""
        conversation, settings = self.conversation, dict(request.model_settings or {})
        if name:
            request.model = self._models.get(name) or other_model(request.model, name)
        foreign = [conversation.reasoning.is_foreign(reasoning_of(one), name) for one in request.messages]
        if any(foreign):
            pairs = zip(request.messages, foreign, strict=True)
            request.messages = [without_thinking(one) if drops else one for one, drops in pairs]
        if thinking := settings.get("anthropic_thinking"):
            if any(foreign):
                thinking = thinking_for(thinking, PydanticAIMessages().read(request.messages))
            if conversation.drop_block:
                thinking = with_drop_block({"thinking": thinking})["thinking"]
            request.model_settings = {**settings, "anthropic_thinking": thinking}

    def _review(self, messages: list[Any], response: Any) -> None:
        conversation, call_ids = self.conversation, [call.tool_call_id for call in response.tool_calls]
        denied = deny_all(call_ids)
        with self.config.catch_faults(), conversation.lock:
            if conversation.run:
                denied = conversation.run.review(conversation.converter.read([*messages, response]))
        conversation.reviewed |= {call_id: denied.get(call_id) for call_id in call_ids}

    def _step(self, ctx: Any, node: Any, result: Any) -> Any:
        """Show the guard the step that `node` has finished, and return what follows in place of `result`."""
        conversation, final = self.conversation, isinstance(result, End)
        if final and isinstance(result.data.output, DeferredToolRequests):  # a later run gives the results
            return result
        with self.config.catch_faults(), conversation.lock:
            if (run := conversation.resume_run(ctx)) is None:
                return result
            given = conversation.converter.read(ctx.messages if final else [*ctx.messages, result.request])
            if final:
                conversation.endings.append((node.model_response, result))
            wanted = run.step(given, final=final)
            if wanted == given and not is_stopped(run):
                return result
            return self._follow(ctx, run, conversation.converter.write(wanted))
        return result

    def _follow(self, ctx: Any, run: Run, messages: list[Any]) -> Any:
        ctx.messages[:] = messages
        if run.answered and not is_stopped(run):  # an earlier attempt won
            last = next(message for message in reversed(messages) if isinstance(message, ModelResponse))
            return next(ending for response, ending in self.conversation.endings if response is last)
        if not run.done:
            return ModelRequestNode(ctx.messages.pop())
        if (run.stopped and run.reply is None) or not self._gives_text:
            raise Stopped(run)
        if isinstance(messages[-1], ModelRequest):
            ctx.messages.append(ModelResponse([TextPart(closing_text(run))]))
        link(ctx.messages[-1], run)
        return End(FinalResult(closing_text(run)))

    def _end_stream(self, ctx: Any, messages: list[Any]) -> None:
        """The caller has the answer already, so it can only be recorded."""
        with self.config.catch_faults(), self.conversation.lock:
            if run := self.conversation.resume_run(ctx):
                run.cannot = (*run.cannot, *RUN_STREAM.cannot)
                run.step(self.conversation.converter.read(messages), final=True)
                link(messages[-1], run)
                self.config.report(RUN_STREAM)
