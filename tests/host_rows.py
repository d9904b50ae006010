"""Each host as a user would drive it, with one `bash` tool, against the loopback provider."""

import asyncio
import json
import operator
import os
import subprocess
import zlib
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, TypedDict

import httpx2

from guardrail import Guard, Stopped
from guardrail.hook.answer import Hook
from guardrail.hook.events import Event
from guardrail.integrations import run_of
from guardrail.server import Server, ServerSettings
from guardrail.testing import Provider, Reply, call
from guardrail.trajectory import wire

os.environ["MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT"] = "1"  # it would wait for minutes

TASK = "Write the answer to a.txt."
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
THINKING = {"type": "adaptive"}


def bash(*commands):
    return Reply("Next.", [call("bash", command=c) for c in commands], thinking=f"I will {commands}.")


def guard_with(action, when=None, **policy):
    rule = {"name": "mine", "when": when or {"step": 1}, "do": action, "times": 1}
    return Guard({"rules": [rule], "on_error": "raise", **policy})


def last_seen(provider):
    return json.dumps(provider.model.seen[-1])


@dataclass
class Outcome:
    answer: str | None  # None: the run ended with no answer
    run: Any = None
    shown: str = ""  # what a streaming user saw
    history: Any = None


@dataclass
class Job:
    provider: Any
    folder: Path
    guard: Any
    options: dict
    limit: int = 40  # of model calls, in the host's own terms

    def bash(self, command):
        done = subprocess.run(
            command, shell=True, cwd=self.folder, capture_output=True, text=True, check=False
        )
        return done.stdout + done.stderr or "(no output)"

    def run_of(self, result):
        return run_of(result) if self.guard else None


@cache
def shared_http():
    return httpx2.Client(verify=False)  # loopback only; loading certificates would cost more than a test


def sdk_client(api, provider, is_async=False, **options):
    import anthropic
    import openai

    options["http_client"] = httpx2.AsyncClient(verify=False) if is_async else shared_http()
    if api == "anthropic":
        return (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(
            base_url=provider.anthropic_url, **options
        )
    return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=provider.openai_url, **options)


def sdk_request(api, client, messages):
    """The resource to call, and its arguments."""
    if api == "chat":
        tools = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
        return client.chat.completions, {"model": "m", "messages": messages, "tools": tools}
    if api == "responses":
        tools = [{"type": "function", "name": "bash", "parameters": SCHEMA, "strict": False}]
        return client.responses, {"model": "m", "input": messages, "tools": tools}
    tools = [{"name": "bash", "input_schema": SCHEMA}]
    return client.messages, {
        "model": "m",
        "messages": messages,
        "tools": tools,
        "max_tokens": 99,
        "thinking": THINKING,
    }


def sdk_step(api, response, bash):
    """The messages of one step, as the SDKs' own guides build them, and its text if it is an answer."""
    if api == "chat":
        reply = response.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": bash(**json.loads(c.function.arguments))}
            for c in reply.tool_calls or ()
        ]
        return [reply, *results], None if results else reply.content
    if api == "responses":
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": bash(**json.loads(c.arguments))}
            for c in response.output
            if c.type == "function_call"
        ]
        return [*response.output, *results], None if results else response.output_text
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": bash(**block.input)}
        for block in response.content
        if block.type == "tool_use"
    ]
    step = [{"role": "assistant", "content": response.content}] + [
        {"role": "user", "content": results}
    ] * bool(results)
    return step, None if results else "".join(
        block.text for block in response.content if block.type == "text"
    )


_WHOLE = {"chat": "get_final_completion", "responses": "get_final_response", "anthropic": "get_final_message"}


async def _ask(api, mode, client, messages):
    resource, arguments = sdk_request(api, client, messages)
    if api == "chat" and "stream" in mode:  # this helper would insist on strict tools
        arguments["tools"][0]["function"]["strict"] = True
    if mode == "sync":
        return (response := resource.create(**arguments)), response, ""
    if mode == "async":
        return (response := await resource.create(**arguments)), response, ""
    if mode == "stream":
        with resource.stream(**arguments) as stream:
            shown = "".join(map(repr, stream))
            return getattr(stream, _WHOLE[api])(), stream, shown
    async with resource.stream(**arguments) as stream:
        shown = "".join([repr(event) async for event in stream])
        return await getattr(stream, _WHOLE[api])(), stream, shown


async def wrapped(api, mode, job):
    client = sdk_client(api, job.provider, is_async=mode.startswith("a"))
    client = job.guard.wrap(client, **job.options) if job.guard else client
    outcome = Outcome(None, history=[{"role": "user", "content": TASK}])
    try:
        for _ in range(job.limit):
            response, handle, shown = await _ask(api, mode, client, outcome.history)
            step, outcome.answer = sdk_step(api, response, job.bash)
            outcome.history, outcome.run, outcome.shown = (
                outcome.history + step,
                job.run_of(handle),
                outcome.shown + shown,
            )
            if outcome.answer is not None:
                return outcome
        outcome.run.close()
    except Stopped as stop:
        outcome.run = stop.run
    return outcome


async def served(api, mode, job):
    """A plain SDK client, pointed at `guardrail serve`."""
    if not job.guard:
        return await wrapped(api, mode, job)
    runs, provider, options = [], job.provider, dict(job.options)
    headers = {"x-guardrail-task": options.pop("task_id", "")}
    settings = ServerSettings(
        job.guard, provider.openai_url, provider.anthropic_url, on_run=runs.append, **options
    )
    with Server(settings) as server:
        client = sdk_client(api, server, default_headers=headers)
        outcome = Outcome(None, history=[{"role": "user", "content": TASK}])
        for _ in range(job.limit):
            response, _, shown = await _ask(api, mode, client, outcome.history)
            step, outcome.answer = sdk_step(api, response, job.bash)
            outcome.history, outcome.shown = outcome.history + step, outcome.shown + shown
            if outcome.answer is not None:
                break
    outcome.run = runs[-1]
    if outcome.answer == f"[guardrail] {outcome.run.outcome}":  # how a server says that it stopped the run
        outcome.answer = None
    return outcome


def chat_model(api, provider, max_tokens=None):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if api == "anthropic":
        model = ChatAnthropic(model="m", base_url=provider.anthropic_url, thinking=THINKING, max_tokens=99)
        vars(model).update(_client=sdk_client(api, provider), _async_client=sdk_client(api, provider, True))
        return model
    clients = {"http_client": shared_http(), "http_async_client": httpx2.AsyncClient(verify=False)}
    return ChatOpenAI(
        model="m",
        base_url=provider.openai_url,
        use_responses_api=api == "responses",
        max_tokens=max_tokens,
        **clients,
    )


def bash_tool(job):
    from langchain_core.tools import StructuredTool

    return StructuredTool.from_function(
        lambda command: job.bash(command), name="bash", description="Run it.", args_schema=SCHEMA
    )


def langchain_agent(api, job, middleware=(), max_tokens=None, **options):
    from langchain.agents import create_agent

    from guardrail.integrations.langchain import GuardrailMiddleware

    ours = [GuardrailMiddleware(job.guard, **job.options)] if job.guard else []
    return create_agent(
        chat_model(api, job.provider, max_tokens),
        [bash_tool(job)],
        middleware=[*ours, *middleware],
        **options,
    )


def langgraph_agent(api, job, max_tokens=None, **options):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from guardrail.integrations.langgraph import add_guardrail, switchable

    class Appending(TypedDict):
        messages: Annotated[list, operator.add]

    model = chat_model(api, job.provider, max_tokens).bind_tools([bash_tool(job)])
    switches = bool(job.guard and any(action.models for _, action in job.guard.policy.actions()))
    switches = switches or bool(job.guard and job.guard.policy.model)
    model = switchable(model, job.guard) if switches else model
    graph = StateGraph(Appending if api == "responses" else MessagesState)
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([bash_tool(job)]))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", tools_condition)
    graph.add_edge("tools", "agent")
    if job.guard:
        add_guardrail(graph, job.guard, model="agent", switch_model=switches, **job.options)
    return graph.compile(**options)


async def graph(build, api, mode, job):
    from langchain_core.messages import HumanMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.errors import GraphRecursionError

    agent, shown = build(api, job, checkpointer=InMemorySaver()), ""
    given = {"messages": [HumanMessage(TASK)]}
    config = {"recursion_limit": 3 * job.limit + 2, "configurable": {"thread_id": "one"}}
    try:
        if mode == "stream":
            for kind, part in agent.stream(given, config, stream_mode=["messages", "values"]):
                state, shown = (part, shown) if kind == "values" else (None, shown + part[0].text)
        elif mode == "astream":
            async for event in agent.astream_events(given, config):
                shown += event["data"]["chunk"].text if event["event"] == "on_chat_model_stream" else ""
            state = event["data"]["output"]
        else:
            state = agent.invoke(given, config) if mode == "sync" else await agent.ainvoke(given, config)
    except GraphRecursionError:
        state = agent.get_state(config).values
        return Outcome(
            None, job.guard.resume(state["guardrail"]["conversation"]["run"]), shown, state["messages"]
        )
    run = job.run_of(state)
    silent = run and run.stopped and (run.stopped_by or not run.answered) and run.reply is None
    return Outcome(None if silent else state["messages"][-1].text, run, shown, state["messages"])


def agents_parts(api, job, **tool_options):
    import agents

    from guardrail.integrations.openai_agents import guarded_config

    client = sdk_client(api, job.provider, is_async=True)
    tool = agents.function_tool(
        lambda command: job.bash(command), name_override="bash", strict_mode=False, **tool_options
    )
    model = agents.OpenAIChatCompletionsModel("m", client) if api == "chat" else "gpt-5"
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
    config = guarded_config(job.guard, config, **job.options) if job.guard else config
    return agents.Agent("worker", model=model, tools=[tool], instructions="Work."), config


async def agents_sdk(api, mode, job):
    import agents

    agent, config = agents_parts(api, job)
    options, shown = {"run_config": config, "max_turns": job.limit}, ""
    try:
        if mode == "stream":
            result = agents.Runner.run_streamed(agent, TASK, **options)
            shown = "".join([repr(getattr(event, "data", "")) async for event in result.stream_events()])
        elif mode == "sync":
            result = await asyncio.to_thread(agents.Runner.run_sync, agent, TASK, **options)
        else:
            result = await agents.Runner.run(agent, TASK, **options)
    except agents.AgentsException as error:
        if not isinstance(error, Stopped | agents.MaxTurnsExceeded):
            raise
        return Outcome(None, run_of(error.run_data))
    return Outcome(result.final_output, job.run_of(result), shown, result.to_input_list())


def pydantic_agent(api, job, **options):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    from guardrail.integrations.pydantic_ai import GuardrailCapability

    client = sdk_client(api, job.provider, is_async=True)
    if api == "anthropic":
        settings = {"anthropic_thinking": THINKING, "max_tokens": 99}
        model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client), settings=settings)
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind("m" if api == "chat" else "gpt-5", provider=OpenAIProvider(openai_client=client))
    tool = Tool.from_schema(lambda command: job.bash(command), "bash", "Run it.", SCHEMA)
    capabilities = [GuardrailCapability(job.guard, **job.options)] if job.guard else []
    return Agent(model, **{"instructions": "Work.", "tools": [tool], **options}, capabilities=capabilities)


async def pydantic_ai(api, mode, job):
    from pydantic_ai import UsageLimitExceeded, UsageLimits

    agent, shown = pydantic_agent(api, job), []

    async def show(ctx, events):
        shown.extend([repr(event) async for event in events])

    handler = show if mode == "stream" else None
    try:
        limits = UsageLimits(request_limit=job.limit)
        result = await agent.run(TASK, usage_limits=limits, event_stream_handler=handler)
    except (Stopped, UsageLimitExceeded):
        return Outcome(None)
    return Outcome(result.output, job.run_of(result), "".join(shown), result.all_messages())


async def through_litellm(api, mode, job):
    """The recipe for LiteLLM: give it a wrapped client."""
    import litellm

    client = sdk_client(api, job.provider)
    client = job.guard.wrap(client, **job.options) if job.guard else client
    outcome = Outcome(None, history=[{"role": "user", "content": TASK}])
    for _ in range(job.limit):
        arguments = sdk_request(api, client, outcome.history)[1] | {"model": "openai/m"}
        try:
            response = litellm.completion(**arguments, client=client, max_retries=2)
        except litellm.BadRequestError as error:
            assert "guardrail: " in str(error)
            return Outcome(None)
        step, outcome.answer = sdk_step(api, response, job.bash)
        outcome.history, outcome.run = outcome.history + step, job.run_of(response)
        if outcome.answer is not None:
            return outcome
    outcome.run.close()
    return outcome


def mini_agent(api, mode, job, /, **config):
    from minisweagent.agents import get_agent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model

    class Elsewhere(LocalEnvironment):
        """Not the local class itself, so its files are reached only through `execute`."""

    name, url = (
        ("anthropic/claude-opus-4-8", job.provider.anthropic_url)
        if api == "anthropic"
        else ("openai/m", job.provider.openai_url)
    )
    kind = "litellm_response" if api == "responses" else "litellm"
    arguments = {"api_base": url, "num_retries": 2} | (
        {"thinking": THINKING, "allowed_openai_params": ["thinking"]} if api == "anthropic" else {}
    )
    model = get_model(
        name, {"model_class": kind, "cost_tracking": "ignore_errors", "model_kwargs": arguments}
    )
    env = (Elsewhere if mode == "remote" else LocalEnvironment)(cwd=str(job.folder))
    config |= {"system_template": "Work.", "instance_template": "{{task}}", "step_limit": job.limit}
    if job.guard:
        options = {name: value for name, value in job.options.items() if name != "workspace"}
        config.setdefault("agent_class", "guardrail.integrations.mini_swe_agent.GuardedAgent")
        config["guardrail"] = {"policy": job.guard.policy, **options}
    agent = get_agent(model, env, config, default_type="default")
    agent.guard = job.guard  # a config is copied, and a test's callback must not be
    return agent


async def mini(api, mode, job):
    agent = mini_agent(api, mode, job)
    ending = agent.run(TASK)
    run = agent.guarded if job.guard else None
    answer = (
        ending["submission"].strip()
        if ending["exit_status"] == "Submitted"
        else run.reply and agent.messages[-1]["content"]
    )
    return Outcome(answer, run, history=agent.messages)


def hook_answer(guard, event, options):
    """As a process of its own would give it."""
    with closing(Hook(guard, options)) as hook:
        return hook.answer(event)


async def claude_code(job):
    """A quick stand-in for Claude Code. It sends the hook's payloads, and obeys the answers."""

    def hook(name, **fields):
        event = Event(hook_event_name=name, session_id=str(job.folder), cwd=str(job.folder), **fields)
        return hook_answer(job.guard, event, job.options) if job.guard else {}

    def run_if_allowed(uses, command):
        use = next(uses)
        said = hook("PreToolUse", tool_name="Bash", tool_input=use.input, tool_use_id=use.id)
        return said.get("hookSpecificOutput", {}).get("permissionDecisionReason") or job.bash(command)

    client, history = sdk_client("anthropic", job.provider), [{"role": "user", "content": TASK}]
    hook("UserPromptSubmit", prompt=TASK)
    while True:
        response, _, _ = await _ask("anthropic", "sync", client, history)
        uses = [block for block in response.content if block.type == "tool_use"]
        step, text = sdk_step("anthropic", response, partial(run_if_allowed, iter(uses)))
        history += step
        if text is None:
            calls = [
                {
                    "tool_name": "Bash",
                    "tool_input": use.input,
                    "tool_use_id": use.id,
                    "tool_response": result["content"],
                }
                for use, result in zip(uses, step[1]["content"], strict=True)
            ]
            said = hook("PostToolBatch", tool_calls=calls)
        else:
            said = hook("Stop", last_assistant_message=text)
        if said.get("continue") is False:
            return Outcome(None if said["stopReason"].startswith("guardrail:") else said["stopReason"])
        if note := said.get("reason") or said.get("hookSpecificOutput", {}).get("additionalContext"):
            history.append({"role": "user", "content": note})
        elif text is not None:
            return Outcome(text)


@dataclass
class Row:
    name: str
    drive: Any
    cannot: tuple = ()

    def __call__(self, job):
        return asyncio.run(self.drive(job))

    @property
    def adapter(self):
        return self.name.split("-")[0].replace("litellm", "client")

    def answer(self, text):
        """What the model says to hand in `text`."""
        submit = f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {text}"
        return call("bash", command=submit) if self.name.startswith("mini") else text


def _rows(name, drive, *ways):
    for way in ways:
        api, mode = way.split()
        yield Row(f"{name}-{api}-{mode}", partial(drive, api, mode))


APIS = ("chat", "responses", "anthropic")
ROWS = [
    *_rows(
        "langchain",
        partial(graph, langchain_agent),
        "chat sync",
        "anthropic async",
        "responses stream",
        "chat astream",
    ),
    *_rows("langgraph", partial(graph, langgraph_agent), "responses sync", "chat async", "anthropic stream"),
    *_rows(
        "client",
        wrapped,
        *(f"{api} {mode}" for api in APIS for mode in ("sync", "async", "stream", "astream")),
    ),
    *_rows("server", served, "chat sync", *(f"{api} stream" for api in APIS)),
    *_rows("agents", agents_sdk, "responses sync", "chat async", "responses stream", "chat stream"),
    *_rows("pydantic", pydantic_ai, "chat stream", "responses async", "anthropic async"),
    *_rows("litellm", through_litellm, "chat sync"),
    *_rows("mini", mini, "chat remote", "responses local", "anthropic local"),
    Row("claude-code", claude_code, ("rollback", "edit_context", "fork", "retry", "switch_model")),
]


EVERY_CASE = bool(os.environ.get("EVERY_CASE"))


def one_row_for_each_adapter(rows, behaviour):
    """Which row stands for an adapter depends on the behaviour's name, so that all rows get some use.

    With EVERY_CASE=1 in the environment, all of `rows`.
    """
    if EVERY_CASE:
        return rows
    by_adapter = {}
    for row in rows:
        by_adapter.setdefault(row.adapter, []).append(row)
    turn = zlib.crc32(behaviour.encode())
    return [group[turn % len(group)] for group in by_adapter.values()]


class CannedProvider(Provider):
    """Gives the bodies in `responses` in turn, and then the last again. A list is a stream's own events."""

    def __init__(self, *responses):
        super().__init__([])
        self.responses = responses

    def _answer(self, request):
        self.requests.append(request)
        response = self.responses[min(len(self.requests), len(self.responses)) - 1]
        if isinstance(response, int):
            return response, {"error": {"message": "refused"}}
        if isinstance(response, dict) and request.json.get("stream"):
            api = "chat" if "choices" in response else "responses" if "output" in response else "anthropic"
            return 200, wire.events(api, response, request.json)
        return 200, response
