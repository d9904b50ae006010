"""The hooks in the real Claude Code: from its settings file, and through the Claude Agent SDK."""

import asyncio
import json
import shlex
import subprocess
import sys

from host_rows import TASK
from real_agents import RealAgent, offline

from guardrail import Guard
from guardrail.hook.answer import EVENTS
from guardrail.integrations.claude_code import sdk_hooks
from guardrail.testing import Provider, call
from guardrail.trajectory.readers import read_runs

RULES = [
    {"name": "mind", "when": {"step": 1}, "do": {"nudge": "Look again."}},
    {"name": "keep-out", "before": {"matches": "denied"}, "do": {"deny": {"text": "Not that one."}}},
    {"name": "not-yet", "when": {"final": True}, "times": 1, "do": {"nudge": "Check it."}},
]


def assert_guarded(agent, provider, journals):
    seen = json.dumps(provider.model.seen[-1])
    assert seen.index("Look again.") < seen.index("Not that one.") < seen.index("Check it.")
    assert sorted(path.name for path in agent.project.glob("[!.]*")) == ["allowed"]
    (run,) = read_runs([journals])
    assert [step.text for step in run.steps()][-2:] == ["Early.", "Late."]


def script(agent):
    return [agent.shell("touch allowed"), agent.shell("touch denied"), "Early.", "Late."]


def run_with_hooks(agent, provider, folder, policy, *flags):
    (folder / "policy.json").write_text(json.dumps(policy))
    options = ["--policy", str(folder / "policy.json"), "--journal", str(folder / "journals"), *flags]
    hook = {"type": "command", "command": shlex.join([sys.executable, "-m", "guardrail", "hook", *options])}
    names = [name for name in EVENTS if not name.startswith("PostToolUse")]
    hooks = {name: [{"hooks": [hook]}] for name in names}
    agent.settings_file.write_text(
        json.dumps({"env": {"ANTHROPIC_BASE_URL": provider.anthropic_url}, "hooks": hooks})
    )
    options = {"cwd": agent.project, "env": agent.environment, "stdin": subprocess.DEVNULL, "timeout": 240}
    return subprocess.run(agent.words(TASK), **options, capture_output=True, text=True, check=True).stdout


@offline
def test_the_command_nudges_denies_and_sends_back(tmp_path):
    agent = RealAgent("claude", tmp_path)
    with Provider(script(agent)) as provider:
        assert run_with_hooks(agent, provider, tmp_path, {"rules": RULES}).strip() == "Late."
    assert_guarded(agent, provider, tmp_path / "journals")


@offline
def test_a_mistyped_flag_blocks_the_prompt_so_that_nothing_runs_unguarded(tmp_path):
    agent = RealAgent("claude", tmp_path)
    with Provider([agent.shell("touch allowed"), "Done."]) as provider:
        said = run_with_hooks(agent, provider, tmp_path, {"rules": RULES}, "--jornal", "x")
    assert ("--jornal" in said, provider.model.seen) == (True, [])


@offline
def test_a_subagent_has_its_own_run_with_its_usage_and_a_pause_for_it_is_no_answer(tmp_path):
    def reply(messages):
        text, steps = json.dumps(messages), sum(message["role"] == "assistant" for message in messages)
        if TASK not in text:
            return "Found." if steps else agent.shell("sleep 2")
        if not steps:
            return call("Agent", description="Look", prompt="Look around.", run_in_background=True)
        return "Done." if "Found." in text else "Waiting."

    agent = RealAgent("claude", tmp_path)
    with Provider(reply) as provider:
        run_with_hooks(agent, provider, tmp_path, {"rules": []})
    main, subagent = sorted(read_runs([tmp_path / "journals"]), key=lambda run: len(run.run_id))
    assert [step.text for step in main.steps()] == ["", "Waiting.", "Done."]
    assert len(subagent.steps()) == 2 and any(step.usage for step in subagent.steps())  # its file may lag


@offline
def test_the_claude_agent_sdk_is_nudged_denied_sent_back_and_stopped(tmp_path):
    from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

    async def ask(provider, guard, **options):
        environment = {**agent.environment, "ANTHROPIC_BASE_URL": provider.anthropic_url}
        hooks = sdk_hooks(guard, **options)
        settings = ClaudeAgentOptions(cwd=agent.project, env=environment, allowed_tools=["Bash"], hooks=hooks)
        async with ClaudeSDKClient(settings) as client:
            await client.query(TASK)
            return [message async for message in client.receive_response()][-1]

    agent = RealAgent("claude", tmp_path)
    with Provider(script(agent)) as provider:
        result = asyncio.run(ask(provider, Guard({"rules": RULES}), journal=tmp_path / "journals"))
    assert result.result == "Late."
    assert_guarded(agent, provider, tmp_path / "journals")
    with Provider(script(agent)) as provider:
        asyncio.run(ask(provider, Guard({"limits": {"steps": 1}})))
    assert len(provider.model.seen) == 1
