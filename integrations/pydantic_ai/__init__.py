"""A capability for pydantic-ai's `Agent`."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from guardrail.agent.parameters import without_thinking_edits
from guardrail.errors import InputError, Stopped
from guardrail.guard import Guard
from guardrail.run import Answer, Continue, NextStep, Run, Stop
from guardrail.sessions.apis import Restriction
from guardrail.sessions.models import is_refusal, split_name
from guardrail.sessions.session import HostConfig, HostOptions, Session, closing_text, deny_all
from guardrail.sessions.table import SessionTable
from guardrail.trajectory.messages import Json, with_changes
from guardrail.trajectory.reasoning import thinking_for, with_drop_block
from guardrail.util.threads import in_thread

from .. import link, needs
from .messages import PydanticAIMessages

with needs("pydantic-ai"):
    from pydantic_ai import CallToolsNode, DeferredToolRequests, ModelRequestNode
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import SkipToolExecution, UserError
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ThinkingPart
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers import infer_provider_class
    from pydantic_ai.result import FinalResult
    from pydantic_graph import End

RUN_STREAM = Restriction("`run_stream` (use `run_stream_events`)", ("fork", "retry", "send_back"))
# By the API's name for it, each setting that another model may refuse.
_SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "max_tokens")},
    **{name: f"anthropic_{name}" for name in ("thinking", "context_management", "speed")},
    "reasoning_effort": "openai_reasoning_effort",
}


@dataclass
class RunNotes:
    """What a session keeps of the run under way, which may span several calls of `agent.run`."""

    converter: PydanticAIMessages = field(default_factory=PydanticAIMessages)
    reviewed: dict[str, str | None] = field(default_factory=dict)  # the latest calls' ids, with any denial
    endings: dict[int, Any] = field(default_factory=dict)  # by step, the `End` of each final answer


class GuardrailCapability(AbstractCapability[Any]):
    """Guards every run of an agent: `Agent(model, capabilities=[GuardrailCapability(guard)])`.

    Args:
        guard: The guard to apply.
        options: See `HostOptions`. Those that are functions are given the `RunContext`.
    """

    def __init__(self, guard: Guard, **options: Unpack[HostOptions]):
        super().__init__()
        self._table = SessionTable(HostConfig(guard, "pydantic-ai", options))  # by pydantic-ai's own ids

    async def for_run(self, ctx: Any) -> AbstractCapability[Any]:
        return GuardedAgentRun(self._table)


class GuardedAgentRun(AbstractCapability[Any]):
    """The hooks for one `agent.run`, whose session is in `table`."""

    def __init__(self, table: SessionTable):
        super().__init__()
        self.table = table
        self.config = table.config
        self.session = Session(table.config)
        self.notes = RunNotes()
        self._models: dict[str, Any] = {}  # those that the policy may choose, by name
        self._gives_text = True
        self._ended = False  # by a node, which `run_stream` skips
        self._after_refusal: NextStep | None = None

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        self.session = self.table.take(ctx.conversation_id) or self.session
        self.notes = self.session.local or self.notes
        self.session.local = self.notes
        try:
            result = await handler()
            if not self._ended:
                await in_thread(self._end_stream, ctx, result.all_messages())
            return result
        except BaseException:  # such as at the agent's own limit; the best attempt so far remains
            await in_thread(self.session.close)
            raise
        finally:
            await in_thread(self.table.put, self.session, ctx.conversation_id)

    async def before_model_request(self, ctx: Any, request_context: Any) -> Any:
        await in_thread(self._prepare, ctx, request_context)
        return request_context

    async def on_model_request_error(self, ctx: Any, *, request_context: Any, error: Exception) -> Any:
        if self.session.run and is_refusal(error):
            self._after_refusal = await in_thread(self.session.run.request_refused, error)
        if self._after_refusal is None:
            raise error
        return ModelResponse([TextPart("(refused)")])  # `after_node_run` replaces it

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        link(response, self.session.run)
        self.notes.reviewed = {}
        self.session.record_reasoning([reasoning_of(response)])
        if response.tool_calls and self.config.guard.policy.takes_snapshots:
            await in_thread(self.session.before_calls)
        if self.config.guard.policy.reviews_calls:
            await in_thread(self._review, ctx.messages, response)
        return response

    async def before_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        if self.config.guard.policy.reviews_calls and call.tool_call_id not in self.notes.reviewed:
            await in_thread(self._review, ctx.messages[:-1], ModelResponse([call]))  # such as a nested call
        if denial := self.notes.reviewed.get(call.tool_call_id):
            raise SkipToolExecution(denial)
        return args

    async def after_node_run(self, ctx: Any, *, node: Any, result: Any) -> Any:
        if self._after_refusal and self.session.run:
            result = self._follow(ctx, self.session.run, self._after_refusal)
            self._after_refusal = None
        elif isinstance(node, CallToolsNode) and isinstance(result, End | ModelRequestNode):
            result = await in_thread(self._step, ctx, result)
        else:
            return result
        self._ended = isinstance(result, End)
        return result

    def _prepare(self, ctx: Any, request: Any) -> None:
        session = self.session
        guard = self.config.guard
        converter = self.notes.converter
        parameters = request.model_request_parameters
        self._gives_text = not (parameters.output_tools or parameters.output_object)
        converter.output_tools = {tool.name for tool in parameters.output_tools}
        with self.config.catch_faults(), session.lock:
            converter.limits_tokens = "max_tokens" in (request.model_settings or {})
            session.record_reasoning([reasoning_of(message) for message in ctx.messages])
            if not self._models:  # before the first request, so that one which cannot be had is refused
                self._models = {name: other_model(request.model, name) for name in guard.policy.agent_models}
            run = session.live_run(ctx)
            if run is None:
                guard.check_tools(tool.name for tool in parameters.function_tools)
                run = session.start_run(converter.read(ctx.messages), ctx, model=request.model.model_name)
            run.host_model = request.model.model_name
            self._fit(request, session.chosen_model)

    def _fit(self, request: Any, name: str | None) -> None:
        """Change `request` for the model `name`, or with None for the agent's own."""
        settings = request.model_settings or {}
        parameters = {key: settings[own] for key, own in _SETTINGS.items() if own in settings}
        changes: Json = {}
        if name:
            request.model = self._models.get(name) or other_model(request.model, name)
            changes = self.config.quirks.changes(name, parameters)

        dropped_reasoning = False
        request.messages = list(request.messages)
        for at, message in enumerate(request.messages):
            if self.session.reasoning.is_foreign(reasoning_of(message), name):
                request.messages[at] = without_thinking(message)
                dropped_reasoning = True
        if thinking := (parameters | changes).get("thinking"):
            if name or dropped_reasoning:
                thinking = thinking_for(thinking, PydanticAIMessages().read(request.messages))
            if self.session.drop_block:
                thinking = with_drop_block({"thinking": thinking})["thinking"]
            changes["thinking"] = thinking
            changes |= without_thinking_edits(parameters | changes)
        if changes:
            own_names = {_SETTINGS[key]: value for key, value in changes.items() if key in _SETTINGS}
            request.model_settings = with_changes(settings, own_names)

    def _review(self, messages: list[Any], response: Any) -> None:
        call_ids = [call.tool_call_id for call in response.tool_calls]
        denied = deny_all(call_ids)
        with self.config.catch_faults(), self.session.lock:
            if self.session.run:
                denied = self.session.run.review(self.notes.converter.read([*messages, response]))
        self.notes.reviewed |= {call_id: denied.get(call_id) for call_id in call_ids}

    def _step(self, ctx: Any, result: Any) -> Any:
        """Show the guard the step that has just finished, and return what follows in place of `result`."""
        final = isinstance(result, End)
        if final and isinstance(result.data.output, DeferredToolRequests):  # a later run gives the results
            return result
        with self.config.catch_faults(), self.session.lock:
            run = self.session.live_run(ctx)
            if run is None:
                return result
            messages = ctx.messages if final else [*ctx.messages, result.request]
            given = self.notes.converter.read(messages)
            step = self.session.advance(given, final=final)
            if final:
                self.notes.endings[step.newest_step] = result
            if isinstance(step, Continue | Answer) and step.messages == given:
                return result
            return self._follow(ctx, run, step)
        return result

    def _follow(self, ctx: Any, run: Run, step: NextStep) -> Any:
        ctx.messages[:] = self.notes.converter.write(step.messages)
        if isinstance(step, Answer):
            return self.notes.endings[step.step]
        if not isinstance(step, Stop):
            return ModelRequestNode(ctx.messages.pop())
        if (run.stopped and step.reply is None) or not self._gives_text:
            raise Stopped(run)
        if isinstance(ctx.messages[-1], ModelRequest):
            ctx.messages.append(ModelResponse([TextPart(closing_text(run))]))
        link(ctx.messages[-1], run)
        return End(FinalResult(closing_text(run)))

    def _end_stream(self, ctx: Any, messages: list[Any]) -> None:
        """The caller has the answer already, so it can only be recorded."""
        with self.config.catch_faults(), self.session.lock:
            if run := self.session.live_run(ctx):
                self.session.advance(
                    self.notes.converter.read(messages), final=True, cannot=RUN_STREAM.cannot
                )
                link(messages[-1], run)
                self.config.report(RUN_STREAM)


def other_model(model: Any, name: str) -> Any:
    """The model `name`. If its provider is that of the agent's `model`, it has the same client."""
    api, bare = split_name(name)
    prefix, _, rest = name.partition(":")
    if api is None and rest:
        with suppress(ValueError):  # the prefix is no provider
            with suppress(ImportError):
                infer_provider_class(prefix)
            api = prefix
            bare = rest
    # A cloud's or a gateway's client may serve a family that is named without a prefix.
    same = api in (None, model.system) or (bare == name and model.system not in ("openai", "anthropic"))
    try:
        if same:
            return type(model)(bare, provider=model.provider, settings=model.settings)
        return infer_model(f"{api}:{bare}")
    except (UserError, ImportError, TypeError) as error:  # no key, no package, or a model with no provider
        raise InputError(f"the policy asks for {name!r}, which pydantic-ai cannot load: {error}") from error


def reasoning_of(message: Any) -> Json:
    """The signed or encrypted reasoning in `message`, in a form that `ReasoningAuthors` reads."""
    thoughts = [part for part in message.parts if isinstance(part, ThinkingPart)]
    bound = [part for part in thoughts if part.signature or (part.id or "").startswith("rs_")]  # or stored
    return {"content": [{"type": "thinking", "id": part.id, "signature": part.signature} for part in bound]}


def without_thinking(response: Any) -> Any:
    """`response` without its thinking, and without the ids that tie OpenAI's other items to it."""
    parts = []
    for part in response.parts:
        if part.part_kind in ("text", "tool-call"):
            parts.append(replace(part, id=None))
        elif not isinstance(part, ThinkingPart):
            parts.append(part)
    return replace(response, parts=parts)
