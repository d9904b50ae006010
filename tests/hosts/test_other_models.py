"""What is particular to a policy that chooses the model. The models are scripted."""

import asyncio

import agents
import openai
import pytest
from host_rows import (
    APIS,
    TASK,
    CannedProvider,
    Job,
    agents_parts,
    bash,
    guard_with,
    langchain_agent,
    langgraph_agent,
    last_seen,
    mini_agent,
    sdk_client,
    sdk_request,
    sdk_step,
    shared_http,
)
from langchain_core.messages import HumanMessage
from langgraph.graph import MessagesState, StateGraph
from sdk_samples import Case, answer

from guardrail import Guard, InputError
from guardrail.integrations.langgraph import add_guardrail
from guardrail.sessions.models import litellm_name
from guardrail.testing import Provider, Reply, ScriptedModel, check_anthropic, check_responses

USER = {"role": "user", "content": TASK}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
SUBMIT = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")


def switching(name):
    return guard_with({"switch_model": name})


def converse(api, client, messages, steps, **extra):
    for _ in range(steps):
        resource, arguments = sdk_request(api, client, messages)
        messages = messages + sdk_step(api, resource.create(**arguments | extra), lambda command: "ok")[0]
    return messages


@pytest.mark.parametrize(
    ("api", "name"),
    [("chat", "anthropic:x"), ("chat", "claude-opus-4-8"), ("anthropic", "openai:x"), ("anthropic", "gpt-5")],
)
def test_a_wrapped_client_refuses_another_apis_model_at_set_up(api, name):
    with Provider([]) as provider, pytest.raises(InputError, match=f"{name}.*cannot reach; if your server"):
        switching(name).wrap(sdk_client(api, provider))


def test_a_prefix_says_that_a_gateway_serves_the_model_and_is_not_sent():
    with Provider([bash("ls"), "Done."]) as provider:
        converse("chat", switching("openai:claude-opus-4-8").wrap(sdk_client("chat", provider)), [USER], 2)
    assert provider.requests[-1].json["model"] == "claude-opus-4-8"


def test_a_client_for_one_azure_deployment_cannot_switch():
    options = {"azure_endpoint": "http://127.0.0.1:9", "api_version": "v", "http_client": shared_http()}
    with pytest.raises(InputError, match="one Azure deployment cannot do"):
        switching("gpt-5").wrap(openai.AzureOpenAI(azure_deployment="d", api_key="x", **options))


@pytest.mark.parametrize("api", APIS[1:])
def test_the_next_turn_returns_to_the_hosts_model_without_the_others_reasoning(api):
    script = [bash("one"), bash("two"), Reply("Done.", thinking="Enough."), "Again."]
    with Provider(script) as provider:
        client = guard_with({"switch_model": "other"}, {"step": 1, "final": False}).wrap(
            sdk_client(api, provider)
        )
        converse(api, client, [*converse(api, client, [USER], 3), USER], 1)
    assert [request.json["model"] for request in provider.requests] == ["m", "other", "other", "m"]
    assert [text in last_seen(provider) for text in ("I will ('one", "I will ('two", "Enough.")] == [
        True,
        False,
        False,
    ]


def test_thinking_with_a_budget_is_off_for_the_rest_of_a_tool_turn_that_another_model_opened():
    with Provider([bash("one"), "Done."]) as provider:
        client = switching("other").wrap(sdk_client("anthropic", provider))
        converse("anthropic", client, [USER], 2, thinking=BUDGET)
    assert [request.json["thinking"] for request in provider.requests] == [BUDGET, {"type": "disabled"}]


@pytest.mark.parametrize("dialect", APIS[1:])
@pytest.mark.parametrize("action", ["switch", "fork"])
def test_in_your_own_loop_the_messages_come_back_without_the_other_models_reasoning(dialect, action):
    fork = {"fork": {"models": ["other"], "branches": 2, "from": "here", "steps": 1}}
    guard = guard_with(fork if action == "fork" else {"switch_model": "other"}, files="none")
    model, messages = ScriptedModel([bash("cat one"), bash("cat two")], dialect), [USER]
    with guard.watch(model="m") as run:
        for _ in range(2):
            messages = run.step(messages + model.step(messages, lambda *_: "ok"))
            assert (
                run.model == "other"
                and "cat one" in str(messages)
                and "I will ('cat one" not in str(messages)
            )
            thinking = run.request(messages=messages, thinking=BUDGET)["thinking"] == BUDGET
            check_responses(messages) if dialect == "responses" else check_anthropic(
                messages, thinking=thinking
            )


class RefusingTemperature(CannedProvider):
    def _answer(self, request):
        if request.json["model"] == "other" and "temperature" in request.json:
            self.requests.append(request)
            return 400, {"error": {"message": "no", "param": "temperature", "code": "unsupported_value"}}
        return super()._answer(request)


@pytest.mark.parametrize("host", ["client", "agents", "langchain"])
def test_a_parameter_that_the_new_model_refuses_is_left_out(host, tmp_path):
    from langchain.agents.middleware import wrap_model_call

    @wrap_model_call
    def warm(request, handler):
        return handler(request.override(model=request.model.model_copy(update={"temperature": 0.5})))

    with RefusingTemperature(Case("", "chat", [answer("chat")]).response()) as provider:
        job = Job(provider, tmp_path, Guard({"model": "other"}), {})
        if host == "client":
            converse("chat", job.guard.wrap(sdk_client("chat", provider)), [USER], 1, temperature=0.5)
        elif host == "agents":
            agent, config = agents_parts("chat", job)
            agent.model_settings = agents.ModelSettings(temperature=0.5)
            asyncio.run(agents.Runner.run(agent, TASK, run_config=config))
        else:
            from host_rows import chat_model
            from langchain.agents import create_agent

            from guardrail.integrations.langchain import GuardrailMiddleware

            middleware = [warm, GuardrailMiddleware(job.guard)]
            create_agent(chat_model("chat", provider), middleware=middleware).invoke({"messages": [USER]})
    assert ["temperature" in request.json for request in provider.requests] == [True, False]


@pytest.mark.parametrize("build", [langchain_agent, langgraph_agent])
@pytest.mark.parametrize(("api", "name"), [("responses", "anthropic:other"), ("anthropic", "openai:other")])
def test_langchain_reaches_another_apis_model(build, api, name, tmp_path, monkeypatch):
    with Provider([bash("echo one"), bash("echo two"), "Done."]) as provider:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.anthropic_url)
        monkeypatch.setenv("OPENAI_BASE_URL", provider.openai_url)
        agent = build(api, Job(provider, tmp_path, switching(name), {}))
        assert agent.invoke({"messages": [HumanMessage(TASK)]})["messages"][-1].text == "Done."
    first, *rest = (request.path for request in provider.requests)
    assert provider.refused == [] and first not in rest and provider.requests[-1].json["tools"]


def test_mini_reaches_another_apis_model_and_keeps_its_own_address_and_key_from_it(tmp_path, monkeypatch):
    with Provider([bash("ls")]) as own, Provider([SUBMIT]) as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.anthropic_url)
        agent = mini_agent("chat", "local", Job(own, tmp_path, switching("anthropic:other"), {}))
        agent.model.config.model_kwargs["api_key"] = "own-key"
        assert agent.run(TASK)["exit_status"] == "Submitted"
    assert "own-key" not in str(other.requests[0].headers) and agent.model.config.model_name == "openai/m"


def test_the_agents_sdk_refuses_another_apis_model_but_reaches_a_routed_one(tmp_path, monkeypatch):
    with Provider([bash("ls"), "Done."]) as provider:
        agent, config = agents_parts("chat", Job(provider, tmp_path, switching("anthropic:other"), {}))
        with pytest.raises(InputError, match="litellm/PROVIDER/NAME"):
            asyncio.run(agents.Runner.run(agent, TASK, run_config=config))
        assert provider.requests == []
        from guardrail.integrations.openai_agents import guarded_config

        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.anthropic_url)
        config = guarded_config(switching("litellm/anthropic/other"))
        assert asyncio.run(agents.Runner.run(agent, TASK, run_config=config)).final_output == "Done."
    assert provider.requests[-1].path == "/v1/messages"


def test_langgraph_refuses_another_model_unless_its_node_can_switch():
    graph = StateGraph(MessagesState).add_node("agent", lambda state: state)
    with pytest.raises(InputError, match="without a `switchable` model"):
        add_guardrail(graph, switching("other"), model="agent")


@pytest.mark.parametrize(
    ("name", "own", "expected"),
    [
        ("gpt-5", "openai/gpt-5-mini", ("openai/gpt-5", True)),
        ("mine", "gpt-5-mini", ("openai/mine", True)),
        ("claude-opus-4-8", "gpt-5-mini", ("anthropic/claude-opus-4-8", False)),
        ("gpt-5", "azure/gpt-5-mini", ("azure/gpt-5", True)),
        ("openai:gpt-5", "azure/gpt-5-mini", ("openai/gpt-5", False)),
        ("gemini/gemini-3-pro", "openai/m", ("gemini/gemini-3-pro", False)),
    ],
)
def test_a_name_for_litellm(name, own, expected):
    assert litellm_name(name, own) == expected
