"""What is particular to the OpenAI Agents SDK and to mini-swe-agent."""

import asyncio
import json
from dataclasses import replace

import agents
import pytest
from host_rows import TASK, Job, agents_parts, bash, guard_with, last_seen, mini_agent

from guardrail import Guard
from guardrail.integrations import run_of
from guardrail.testing import Provider, Reply, call

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
FORK = {"fork": {"branches": 2, "from": "here", "steps": 1, "end_early": False}}


def run(agent, given, config, **options):
    return asyncio.run(agents.Runner.run(agent, given, run_config=config, **options))


@pytest.mark.parametrize("options", [{}, {"auto_previous_response_id": True}, {"conversation_id": "c1"}])
def test_a_nudge_is_sent_once_wherever_the_history_is_kept(options, tmp_path):
    with Provider([bash("ls"), bash("pwd"), "Done."]) as provider:
        agent, config = agents_parts("responses", Job(provider, tmp_path, guard_with({"nudge": "Mind."}), {}))
        result = run(agent, TASK, config, **options)
    assert (last_seen(provider).count("Mind."), run_of(result).steps, result.final_output) == (1, 3, "Done.")


def test_a_sessions_next_turn_still_leaves_out_abandoned_steps(tmp_path):
    guard = guard_with({"rollback": {"to": 1}}, {"step": 2}, files="none")
    with Provider([bash("ls"), bash("echo $((6*7))"), "One.", "Two."]) as provider:
        agent, config = agents_parts("responses", Job(provider, tmp_path, guard, {}))
        session = agents.SQLiteSession("one")
        first, second = (run_of(run(agent, text, config, session=session)) for text in (TASK, "More."))
    assert first is not second and "One." in last_seen(provider) and '"42' not in last_seen(provider)


def test_an_edit_that_would_unbind_thinking_behind_the_agents_sdk_is_held(tmp_path):
    from agents.extensions.models.litellm_model import LitellmModel

    thinks = Reply("", [call("bash", command="seq 200")], "Count.")
    with Provider([thinks, thinks, "Done."]) as provider:
        guard = guard_with({"edit_context": {"keep_last": 1}}, {"step": 2})
        agent, config = agents_parts("chat", Job(provider, tmp_path, guard, {}))
        agent.model = LitellmModel("anthropic/claude-scripted", provider.anthropic_url, "none")
        result = run(agent, TASK, config)
    assert (provider.refused, result.final_output) == ([], "Done.")
    assert "thinking blocks are bound" in run_of(result).held[0].held


def test_a_handoff_stays_in_one_run_and_an_unguarded_use_of_the_model_is_left_alone(tmp_path):
    with Provider([call("transfer_to_worker"), bash("ls"), "Done.", "Plain."]) as provider:
        options = {"task_id": lambda context: context["task"]}
        worker, config = agents_parts(
            "chat", Job(provider, tmp_path, guard_with({"nudge": "Mind."}), options)
        )
        first = agents.Agent("first", model=worker.model, handoffs=[worker])
        result = run(first, TASK, replace(config, nest_handoff_history=True), context={"task": "t1"})
        assert (run_of(result).task_id, run_of(result).outcome) == ("t1", "finished") and run_of(
            result
        ).steps >= 2
        assert run(worker, TASK, None).final_output == "Plain."


@pytest.mark.parametrize("stored", [False, True])
def test_a_pause_for_approval_does_not_end_a_fork_and_a_store_outlives_the_config(stored, tmp_path):
    options = {"workspace": tmp_path, **({"conversation": "c1", "store": {}} if stored else {})}
    with Provider([bash("ls"), bash("echo right > a"), bash("echo wrong > a"), "Done."]) as provider:
        job = Job(provider, tmp_path, guard_with(FORK, check="grep right a"), options)
        agent, config = agents_parts("responses", job, needs_approval=True)
        result = run(agent, TASK, config)
        while result.interruptions:
            (state := result.to_state()).approve(result.interruptions[0])
            result = run(agent, state, agents_parts("responses", job)[1] if stored else config)
    assert ((tmp_path / "a").read_text(), run_of(result).steps) == ("right\n", 4)


def test_an_agent_that_ends_on_a_tool_is_closed_and_told_that_it_cannot_be_sent_back(tmp_path):
    with Provider([bash("echo hello")]) as provider:
        guard = guard_with("nudge", {"final": True}, on_error="log")
        agent, config = agents_parts("responses", Job(provider, tmp_path, guard, {}))
        with pytest.warns(UserWarning, match="tool_use_behavior"):
            result = run(agent.clone(tool_use_behavior="stop_on_first_tool"), TASK, config)
    assert (result.final_output, run_of(result).done, run_of(result).steps) == ("hello\n", True, 1)


def test_mini_is_guarded_by_its_own_config_alone_with_fenced_commands(tmp_path):
    from minisweagent.agents import get_agent
    from minisweagent.environments import get_environment
    from minisweagent.models import get_model

    (policy := tmp_path / "policy.yaml").write_text("rules: [{when: {step: 2}, do: {rollback: {to: 1}}}]")
    (work := tmp_path / "work").mkdir()
    script = [f"```mswea_bash_command\n{command}\n```" for command in ("echo 1 > a", "echo 2 > a", SUBMIT)]
    config = {
        "agent_class": "guardrail.integrations.mini_swe_agent.GuardedAgent",
        "guardrail": {"policy": str(policy), "journal": str(tmp_path / "journals")},
        "output_path": tmp_path / "out.json",
        "system_template": "Work.",
        "instance_template": "{{task}}",
    }
    with Provider([script[0], "No command here.", *script[1:]]) as provider:
        about = {"model_class": "litellm_textbased", "cost_tracking": "ignore_errors"}
        model = get_model("openai/m", {**about, "model_kwargs": {"api_base": provider.openai_url}})
        agent = get_agent(model, get_environment({"cwd": str(work)}, default_type="local"), config)
        assert agent.run(TASK)["exit_status"] == "Submitted"
    assert ((work / "a").read_text(), agent.guarded.outcome) == ("1\n", "finished")
    assert json.loads((tmp_path / "out.json").read_text())["info"]["exit_status"] == "Submitted"


def test_in_mini_a_reply_with_a_format_error_counts_towards_the_limits(tmp_path):
    guard = Guard({"limits": {"steps": 2}})
    with Provider([bash("true"), "No command here.", "Nor here.", bash(SUBMIT)]) as provider:
        agent = mini_agent("chat", "local", Job(provider, tmp_path, guard, {}))
        assert agent.run(TASK)["exit_status"] == "Stopped"
    run = agent.guarded
    assert (run.outcome, run.steps, run.estimated, len(provider.requests)) == ("step limit", 2, False, 2)


def test_minis_interactive_agent_is_sent_back(tmp_path):
    guard = guard_with({"nudge": "Not yet."}, {"final": True})
    with Provider([bash(f"{SUBMIT}; echo early"), bash(f"{SUBMIT}; echo late")]) as provider:
        name = "guardrail.integrations.mini_swe_agent.GuardedInteractiveAgent"
        agent = mini_agent(
            "chat",
            "local",
            Job(provider, tmp_path, guard, {}),
            agent_class=name,
            mode="yolo",
            confirm_exit=False,
        )
        assert agent.run(TASK)["submission"] == "late\n"


def test_in_mini_a_branch_whose_model_call_fails_loses(tmp_path):
    def script(_):
        if (line := next(lines)) is None:
            raise ValueError("too long")
        return line

    lines = iter([bash("ls"), None, bash("echo right > a"), bash(SUBMIT)])
    with Provider(script) as provider:
        agent = mini_agent("chat", "local", Job(provider, tmp_path, guard_with(FORK), {}))
        agent.model.config.model_kwargs["num_retries"] = 0
        assert agent.run(TASK)["exit_status"] == "Submitted"
    assert (tmp_path / "a").read_text() == "right\n"


def test_one_mini_agent_opens_a_run_for_each_task(tmp_path):
    with Provider([bash(SUBMIT)] * 2) as provider:
        options = {"task_id": lambda agent: agent.extra_template_vars["task"]}
        agent = mini_agent("chat", "local", Job(provider, tmp_path, Guard("observe"), options))
        assert [agent.run(task) and agent.guarded.task_id for task in "ab"] == ["a", "b"]


def test_in_mini_a_fenced_command_can_be_denied(tmp_path):
    from minisweagent.models import get_model

    guard = Guard({"rules": [{"before": {"matches": "denied"}, "do": {"deny": "Not that one."}}]})
    script = [f"```mswea_bash_command\n{command}\n```" for command in ("touch denied", "touch one", SUBMIT)]
    with Provider(script) as provider:
        agent = mini_agent("chat", "local", Job(provider, tmp_path, guard, {}))
        about = {"model_class": "litellm_textbased", "cost_tracking": "ignore_errors"}
        agent.model = get_model("openai/m", {**about, "model_kwargs": {"api_base": provider.openai_url}})
        assert agent.run(TASK)["exit_status"] == "Submitted"
    assert [path.name for path in tmp_path.iterdir()] == ["one"] and "Not that one." in last_seen(provider)
