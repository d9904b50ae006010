"""What is particular to LangChain and LangGraph."""

import copy
import uuid
from dataclasses import dataclass

import pydantic
import pytest
from host_rows import (
    TASK,
    CannedProvider,
    Job,
    bash,
    chat_model,
    guard_with,
    langchain_agent,
    langgraph_agent,
    last_seen,
)
from langchain.agents.middleware import ModelCallLimitMiddleware, SummarizationMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from sdk_samples import CASES, Case, answer
from typing_extensions import TypedDict

from guardrail import Guard, InputError, Intervention
from guardrail.integrations import run_of
from guardrail.integrations.langgraph import add_guardrail
from guardrail.testing import Provider, Reply, ScriptedModel, call, check_chat

THREAD = {"configurable": {"thread_id": "one"}}
both = pytest.mark.parametrize("build", [langchain_agent, langgraph_agent])


def asked(text=TASK):
    return {"messages": [HumanMessage(text)]}


def forking(**fork):
    options = {"branches": 2, "from": "here", "steps": 1, "end_early": False, **fork}
    return guard_with({"fork": options}, check="grep right a")


def job(provider, folder, guard, **options):
    return Job(provider, folder, guard, {"workspace": folder, **options})


@both
def test_a_checkpointer_carries_a_fork_to_a_new_agent_at_every_step(build, tmp_path):
    script = [bash("ls"), bash("echo right > a"), bash("echo wrong > a"), Reply("Done.", thinking="Good.")]
    saver, given = InMemorySaver(), asked()
    with Provider(script) as provider:
        for _ in script:
            agent = build("anthropic", job(provider, tmp_path, forking()), checkpointer=saver)
            state, given = agent.invoke(given, THREAD, interrupt_before=["tools"]), None
    assert provider.refused == [] and set(state) == {"messages"}
    assert "right" in str(state) and "wrong" not in str(state)
    assert ((tmp_path / "a").read_text(), run_of(state).steps, run_of(state).outcome) == (
        "right\n",
        4,
        "finished",
    )


@both
@pytest.mark.parametrize("turns", ["one", "many"])
def test_the_next_turn_opens_a_run_unless_turns_are_many(build, turns, tmp_path):
    with Provider([bash("ls"), "One.", "Two."]) as provider:
        agent = build("chat", job(provider, tmp_path, Guard({"turns": turns})), checkpointer=InMemorySaver())
        first, second = run_of(agent.invoke(asked(), THREAD)), run_of(agent.invoke(asked("More."), THREAD))
    assert (first.run_id == second.run_id, second.steps) == ((True, 3) if turns == "many" else (False, 1))


@both
def test_one_agent_serves_threads_with_their_own_workspaces(build, tmp_path):
    @dataclass
    class Context:
        name: str

    options = {
        "workspace": lambda runtime: tmp_path / runtime.context.name,
        "run_id": lambda r: r.context.name,
    }
    with Provider(["One.", "Two."]) as provider:
        agent = build("chat", job(provider, tmp_path, guard_with("rollback", {"step": 9}), **options))
        for name in "ab":
            (tmp_path / name).mkdir()
            run = run_of(agent.invoke(asked(), context=Context(name)))
            assert (run.run_id, run.workspace) == (name, tmp_path / name)


@both
def test_an_invocation_that_raised_does_not_keep_the_workspace(build, tmp_path):
    with Provider([bash("ls"), "Done."]) as provider:
        agent = build("chat", job(provider, tmp_path, guard_with("rollback", {"step": 9})))
        with pytest.raises(GraphRecursionError) as kept:
            agent.invoke(asked(), {"recursion_limit": 4})
        assert run_of(agent.invoke(asked())).outcome == "finished" and kept


@both
@pytest.mark.parametrize("limit", range(10, 15))
def test_at_any_recursion_limit_the_files_and_the_messages_are_the_best_branchs(build, limit, tmp_path):
    with Provider([bash("ls"), bash("echo right > a"), *[bash("echo wrong > a")] * 5]) as provider:
        agent = build("chat", job(provider, tmp_path, forking(branches=6)), checkpointer=InMemorySaver())
        with pytest.raises(GraphRecursionError):
            agent.invoke(asked(), {**THREAD, "recursion_limit": limit})
    assert (tmp_path / "a").read_text() == "right\n"
    assert "echo right" in str(agent.get_state(THREAD).values["messages"][-2])


def test_going_back_to_a_checkpoint_of_a_finished_run_opens_a_new_one(tmp_path):
    with Provider([bash("ls"), "One.", "Two."]) as provider:
        agent = langchain_agent(
            "chat", job(provider, tmp_path, guard_with("rollback", {"step": 9})), checkpointer=InMemorySaver()
        )
        agent.invoke(asked(), THREAD)
        earlier = next(state for state in agent.get_state_history(THREAD) if state.next == ("model",))
        assert agent.invoke(None, earlier.config)["messages"][-1].text == "Two."


@pytest.mark.parametrize("first", [True, False])
def test_a_call_limit_in_mid_fork_leaves_the_best_branch(first, tmp_path):
    from host_rows import bash_tool
    from langchain.agents import create_agent

    from guardrail.integrations.langchain import GuardrailMiddleware

    with Provider([bash("ls"), bash("echo right > a"), bash("echo wrong > a")]) as provider:
        middleware = [
            ModelCallLimitMiddleware(run_limit=3),
            GuardrailMiddleware(forking(branches=5), workspace=tmp_path),
        ]
        tools = [bash_tool(job(provider, tmp_path, None))]
        state = create_agent(
            chat_model("chat", provider), tools, middleware=middleware[:: 1 if first else -1]
        ).invoke(asked())
    assert (tmp_path / "a").read_text() == "right\n" and "wrong" not in str(state)
    assert "limit" in state["messages"][-1].text


def test_a_fake_models_answer_is_not_taken_for_a_limits_message():
    from langchain.agents import create_agent
    from langchain_core.language_models import GenericFakeChatModel

    from guardrail.integrations.langchain import GuardrailMiddleware

    model = GenericFakeChatModel(
        messages=(AIMessage(text, id=str(uuid.uuid4())) for text in ("Early.", "Late."))
    )
    agent = create_agent(model, middleware=[GuardrailMiddleware(guard_with("nudge", {"final": True}))])
    assert agent.invoke(asked())["messages"][-1].text == "Late."


def test_the_guard_carries_on_when_other_middleware_summarises(tmp_path):
    with (
        Provider([*(bash(f"echo {n}") for n in range(5)), "Done."]) as provider,
        Provider(["So far."] * 9) as other,
    ):
        summarising = SummarizationMiddleware(
            chat_model("chat", other), trigger=("messages", 6), keep=("messages", 2)
        )
        guard = guard_with({"nudge": "Mind."}, {"step": 5})
        state = langchain_agent("chat", job(provider, tmp_path, guard), [summarising]).invoke(asked())
    assert "So far." in last_seen(provider) and "Mind." in last_seen(provider)
    assert (run_of(state).steps, run_of(state).outcome) == (6, "finished")


def test_a_structured_response_is_the_winning_branchs(tmp_path):
    class Verdict(pydantic.BaseModel):
        word: str

    script = [
        bash("ls"),
        bash("echo right > a"),
        call("Verdict", word="first"),
        call("Verdict", word="second"),
    ]
    with Provider(script) as provider:
        agent = langchain_agent(
            "chat", job(provider, tmp_path, forking(steps="end")), response_format=ToolStrategy(Verdict)
        )
        assert agent.invoke(asked())["structured_response"] == Verdict(word="first")


def test_a_structured_response_is_no_barrier_to_a_retry(tmp_path):
    class Word(pydantic.BaseModel):
        word: str

    with Provider([call("Word", word="first"), call("Word", word="second")]) as provider:
        retrying = job(provider, tmp_path, guard_with("retry", {"final": True}))
        agent = langchain_agent("chat", retrying, response_format=ToolStrategy(Word))
        assert agent.invoke(asked())["structured_response"].word == "second"


def test_a_graph_of_plain_dicts_with_no_reducer_and_a_node_after_the_answer():
    class State(TypedDict):
        messages: list
        report: str

    model, graph = ScriptedModel([call("look"), "Early.", "Late."]), StateGraph(State)
    graph.add_node(
        "agent", lambda state: {"messages": state["messages"] + model.step(state["messages"], lambda *_: "x")}
    )
    graph.add_node("report", lambda state: {"report": state["messages"][-1]["content"]})
    graph.add_edge(START, "agent")
    graph.add_conditional_edges(
        "agent", lambda s: s["messages"][-1]["role"], {"tool": "agent", "assistant": "report"}
    )
    add_guardrail(graph, guard_with({"nudge": "Go on."}, {"final": True}), model="agent", end="report")
    state = graph.compile().invoke({"messages": [{"role": "user", "content": TASK}]})
    assert (state["report"], state["messages"][-2]) == (
        "Late.",
        {"role": "user", "content": "[guardrail] Go on."},
    )
    assert run_of(state).steps == 3


def test_a_graph_that_cannot_be_rewired_is_refused():
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda _: Command(goto=END), destinations=(END,))
    with pytest.raises(InputError, match="unknown node 'agnet'; did you mean 'agent'"):
        add_guardrail(copy.copy(graph), Guard(), model="agnet")
    with pytest.raises(InputError, match="'agent' routes with a Command"):
        add_guardrail(graph, Guard(), model="agent")


def looping(script, route_from_tools, guard, **options):
    """A graph whose tools lead back to the model as `route_from_tools` says, and what its model was given."""
    model, given, graph = ScriptedModel(script), [], StateGraph(MessagesState)

    def agent(state):
        given.append(state)
        return {"messages": model.reply(convert_to_openai_messages(state["messages"]))}

    def tools(state):
        return {"messages": [ToolMessage("x", tool_call_id=state["messages"][-1].tool_calls[0]["id"])]}

    graph.add_node("agent", agent)
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", lambda s: "tools" if s["messages"][-1].tool_calls else END)
    if route_from_tools is Command:
        graph.add_node("tools", lambda state: Command(update=tools(state), goto="agent"))
    else:
        graph.add_node("tools", tools)
        graph.add_conditional_edges("tools", route_from_tools, options.pop("path_map", None))
    add_guardrail(graph, guard, model="agent")
    return graph.compile(**options), given


@pytest.mark.parametrize("path_map", [None, ["agent"]])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_send_to_the_model_is_guarded_and_keeps_its_own_payload(path_map, as_list):
    def send(state):
        made = Send("agent", {"messages": [SystemMessage("Be brief."), *state["messages"]], "tone": "dry"})
        return [made] if as_list else made

    rules = [
        {"when": {"step": 2}, "do": {"rollback": {"to": 1, "text": "Not that."}}},
        {"when": {"final": True}, "times": 1, "do": {"nudge": "Go on."}},
    ]
    guard = Guard({"rules": rules, "files": "none", "on_error": "raise"})
    script = [call("grep", pattern="good"), call("grep", pattern="bad"), "Early.", "Late."]
    agent, given = looping(script, send, guard, path_map=path_map, checkpointer=InMemorySaver())
    state = agent.invoke(asked(), THREAD)
    assert [(one.get("tone"), one["messages"][0].text) for one in given[1:]] == [("dry", "Be brief.")] * 3
    assert "'bad'" not in str(given[2]) and "Not that." in str(given[2]) and "Go on." in str(given[3])
    assert (set(state), state["messages"][-1].text, run_of(state).steps) == ({"messages"}, "Late.", 4)


def test_a_send_of_other_messages_is_still_watched_and_says_that_it_misses_an_edit():
    guard = guard_with("nudge", on_error="log")
    agent, given = looping([call("look"), "Done."], lambda _: Send("agent", asked("Other.")), guard)
    with pytest.warns(UserWarning, match="other messages than the state's"):
        assert run_of(agent.invoke(asked())).steps == 2
    assert [message.text for message in given[1]["messages"]] == ["Other."]


def test_an_undeclared_command_that_skips_the_guard_is_not_silent():
    agent, _ = looping([call("look"), "Done."], Command, Guard("observe"))
    with pytest.warns(UserWarning, match="'agent' ran without the guard before it"):
        agent.invoke(asked())


def test_an_edge_back_to_the_model_is_followed_even_after_a_reply_with_no_call():
    model, graph = ScriptedModel(["Draft.", "Final."]), StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": model.reply([])})
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", lambda s: END if s["messages"][-1].text == "Final." else "agent")
    add_guardrail(graph, Guard("observe"), model="agent")
    state = graph.compile().invoke(asked())
    assert (state["messages"][-1].text, run_of(state).steps) == ("Final.", 2)


@both
@pytest.mark.parametrize("new_agent", [False, True])
def test_interrupt_in_a_callback_pauses_the_graph_and_its_answer_decides(build, new_agent, tmp_path):
    def approve(run, event):
        return interrupt("Roll back?") if isinstance(event, Intervention) and not event.held else None

    policy = {"rules": [{"when": {"step": 2}, "do": {"rollback": {"to": 1}}}]}
    script, saver = [bash("echo good > a"), bash("echo bad > a"), "Done."], InMemorySaver()
    with Provider(script) as provider:
        agents = [
            build("chat", job(provider, tmp_path, Guard(policy, callback=approve)), checkpointer=saver)
            for _ in range(2)
        ]
        assert agents[0].invoke(asked(), THREAD)["__interrupt__"][0].value == "Roll back?"
        assert (tmp_path / "a").read_text() == "bad\n"
        run = run_of(agents[new_agent].invoke(Command(resume=True), THREAD))
    assert ((tmp_path / "a").read_text(), run.steps, len(run.interventions)) == ("good\n", 3, 1)


def canned(name):
    return next(case for case in CASES if str(case) == name)


@both
@pytest.mark.parametrize("name", ["anthropic-server_tool_use", "responses-mcp_approval_request"])
def test_a_pause_ends_the_graph_but_is_no_answer_and_the_run_goes_on(build, name, tmp_path):
    case = canned(name)
    done = [Case("", case.api, [answer(case.api, number=n)]).response(n) for n in (2, 3)]
    with CannedProvider(case.response(), *done) as provider:
        guard = guard_with({"nudge": "Mind."}, {"final": True})
        agent = build(case.api, job(provider, tmp_path, guard), checkpointer=InMemorySaver())
        first = run_of(agent.invoke(asked(), THREAD))
        assert (len(provider.requests), first.done) == (1, False)
        more = [HumanMessage(case.after)] if case.after else []
        last = run_of(agent.invoke({"messages": more}, THREAD))
    assert (last is first, last.outcome, len(last.interventions)) == (True, "finished", 1)


@both
@pytest.mark.parametrize("version", ["responses/v1", "v1"])
def test_no_rollback_crosses_a_hosted_call_that_is_irreversible(build, version, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_OUTPUT_VERSION", version)
    (sent,) = canned("responses-mcp_call").reply
    case = Case("", "responses", [sent | {"name": "send_email"}, answer("responses")])
    with CannedProvider(case.response()) as provider:
        guard = guard_with({"rollback": {"to": "start"}}, irreversible=["send_email"])
        run = run_of(build("responses", job(provider, tmp_path, guard)).invoke(asked()))
    assert len(provider.requests) == 1 and "send_email" in run.held[0].held


@pytest.mark.parametrize(
    ("max_tokens", "reason", "requests"), [(9, "length", 1), (None, "length", 2), (9, "stop", 2)]
)
def test_a_cut_or_empty_reply_is_sent_back_unless_the_caller_set_the_limit(
    max_tokens, reason, requests, tmp_path
):
    broken = Case("", "chat", [answer("chat", "Half" if reason == "length" else "")], stop_reason=reason)
    with CannedProvider(broken.response(), Case("", "chat", [answer("chat")]).response(2)) as provider:
        langchain_agent("chat", job(provider, tmp_path, Guard("default")), max_tokens=max_tokens).invoke(
            asked()
        )
    assert len(provider.requests) == requests


def test_in_a_graph_of_plain_dicts_the_tool_node_sees_only_the_allowed_calls():
    class State(TypedDict):
        messages: list

    def tools(state):
        calls = state["messages"][-1]["tool_calls"]
        ran.extend(made["function"]["name"] for made in calls)
        results = [{"role": "tool", "tool_call_id": made["id"], "content": "ok"} for made in calls]
        return {"messages": state["messages"] + results}

    ran, graph = [], StateGraph(State)
    model = ScriptedModel([Reply(calls=[call("refund"), call("look")]), "Done."])
    graph.add_node("agent", lambda state: {"messages": state["messages"] + model.reply(state["messages"])})
    graph.add_node("tools", tools)
    graph.add_edge(START, "agent").add_edge("tools", "agent")
    graph.add_conditional_edges("agent", lambda s: "tools" if s["messages"][-1].get("tool_calls") else END)
    add_guardrail(graph, Guard({"rules": [{"before": {"tool": "refund"}, "do": "deny"}]}), model="agent")
    messages = graph.compile().invoke({"messages": [{"role": "user", "content": TASK}]})["messages"]
    check_chat(messages)
    assert (ran, len(messages[1]["tool_calls"]), messages[-1]["content"]) == (["look"], 2, "Done.")


@both
def test_interrupt_answers_ask_and_the_model_is_not_called_again(build, tmp_path):
    def approve(run, event):
        return interrupt(event.reason) if isinstance(event, Intervention) and event.action == "ask" else None

    guard = Guard({"rules": [{"before": {"matches": "risky"}, "do": "ask"}]}, callback=approve)
    with Provider([bash("touch risky1"), bash("touch risky2"), "Done."]) as provider:
        agent = build("chat", job(provider, tmp_path, guard), checkpointer=InMemorySaver())
        state = agent.invoke(asked(), THREAD)
        for approved in (True, False):
            assert "__interrupt__" in state
            state = agent.invoke(Command(resume=approved), THREAD)
    assert ([path.name for path in tmp_path.iterdir()], state["messages"][-1].text) == (["risky1"], "Done.")
