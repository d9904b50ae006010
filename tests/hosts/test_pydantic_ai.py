"""What is particular to pydantic-ai."""

import asyncio

import pydantic
import pytest
from host_rows import TASK, CannedProvider, Job, bash, guard_with, last_seen, pydantic_agent, sdk_client
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.models.openrouter import OpenRouterModel
from pydantic_ai.providers.openrouter import OpenRouterProvider

from guardrail import Guard, InputError, Stopped
from guardrail.integrations import run_of
from guardrail.integrations.pydantic_ai import GuardrailCapability
from guardrail.testing import Provider, call
from guardrail.trajectory import wire

FORK = {"branches": 2, "from": "here", "steps": "end", "end_early": False}


class Word(pydantic.BaseModel):
    word: str


def agent_for(provider, folder, guard, api="chat", **options):
    return pydantic_agent(api, Job(provider, folder, guard, {"workspace": folder}), **options)


def test_a_structured_output_is_the_winning_branchs_and_can_be_sent_back(tmp_path):
    first, second = call("final_result", word="first"), call("final_result", word="second")
    with Provider([bash("ls"), bash("echo right > a"), first, second, first, second]) as provider:
        forking = guard_with({"fork": FORK}, check="grep right a")
        result = agent_for(provider, tmp_path, forking, output_type=Word).run_sync(TASK)
        assert result.output.word == "first" and "second" not in str(result.all_messages())
        nudging = guard_with("nudge", {"final": True})
        assert agent_for(provider, tmp_path, nudging, output_type=Word).run_sync(TASK).output.word == "second"
    assert provider.refused == []


def test_a_structured_answer_can_be_retried(tmp_path):
    with Provider([call("final_result", word=word) for word in ("first", "second")]) as provider:
        agent = agent_for(provider, tmp_path, guard_with("retry", {"final": True}), output_type=Word)
        assert agent.run_sync(TASK).output.word == "second"
    assert provider.requests[0].body == provider.requests[1].body


def test_a_stops_reply_is_no_structured_output_so_it_raises(tmp_path):
    with Provider([bash("ls")]) as provider, pytest.raises(Stopped):
        agent_for(provider, tmp_path, guard_with({"stop": {"reply": "No."}}), output_type=Word).run_sync(TASK)


@pytest.mark.parametrize("turns", ["one", "many"])
def test_the_next_turn_keeps_the_edits_and_opens_a_run_unless_turns_are_many(turns, tmp_path):
    with Provider([bash("echo $((6*7))"), "One.", "Two."]) as provider:
        guard = guard_with({"rollback": {"to": "start"}}, {"step": 1, "final": False}, turns=turns)
        agent = agent_for(provider, tmp_path, guard)
        first = agent.run_sync(TASK)
        second = agent.run_sync("More.", message_history=first.all_messages())
    assert '"42' not in last_seen(provider) and "One." in last_seen(provider)
    assert (run_of(first) is run_of(second)) == (turns == "many")
    assert "More." in str(second.new_messages()) and "One." not in str(second.new_messages())


def test_a_pause_for_approval_stays_in_one_run(tmp_path):
    tool = Tool(lambda: "found", name="grep", requires_approval=True)
    with Provider([call("grep"), "Done."]) as provider:
        guard = guard_with({"nudge": "Mind."})
        agent = agent_for(provider, tmp_path, guard, tools=[tool], output_type=[str, DeferredToolRequests])
        paused = agent.run_sync(TASK)
        approvals = paused.output.build_results(approve_all=True)
        result = agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=approvals)
    assert (run_of(paused) is run_of(result), run_of(result).steps) == (True, 2)
    assert "Mind." in last_seen(provider)


def test_run_stream_is_guarded_up_to_its_answer_and_says_that_it_cannot_send_that_back(tmp_path):
    async def stream(agent):
        async with agent.run_stream(TASK) as result:
            await result.get_output()
        return run_of(result)

    rules = [{"when": {"step": 1}, "do": {"nudge": "Mind."}}, {"when": {"final": True}, "do": "nudge"}]
    with Provider([call("bash", command="ls"), "Done."]) as provider, pytest.warns(match="run_stream"):
        run = asyncio.run(stream(agent_for(provider, tmp_path, Guard({"rules": rules}))))
    assert ("Mind." in last_seen(provider), run.steps, run.outcome, len(run.held)) == (True, 2, "finished", 1)


def test_another_apis_model_is_reached_or_else_refused_before_any_request(tmp_path, monkeypatch):
    with Provider([bash("ls"), "Done."]) as provider:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.anthropic_url)
        agent = agent_for(provider, tmp_path, guard_with({"switch_model": "anthropic:other"}))
        assert agent.run_sync(TASK).output == "Done." and "/v1/messages" in provider.requests[-1].path
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        with pytest.raises(InputError, match="pydantic-ai cannot load"):
            agent.run_sync(TASK)
    assert len(provider.requests) == 2


def test_the_cost_that_openrouter_states_is_the_runs_cost():
    body = wire.BODIES["chat"]([{"role": "assistant", "content": "Done."}], 1, "openai/gpt-5", 90, 10)
    body["usage"] |= {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}
    with CannedProvider(body | {"provider": "OpenAI"}) as provider:
        gateway = OpenRouterProvider(openai_client=sdk_client("chat", provider, is_async=True))
        model = OpenRouterModel("openai/gpt-5", provider=gateway)
        result = Agent(model, capabilities=[GuardrailCapability(Guard("observe"))]).run_sync(TASK)
    assert run_of(result).cost == 5.25
