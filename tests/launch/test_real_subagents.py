"""A retry crosses a subagent of the real programs, and takes back its commit. The model is scripted."""

import json
import subprocess

import pytest
from real_agents import RealAgent, offline

from guardrail.testing import Provider, call, scripted

POLICY = "rules: [{when: {final: true}, times: 1, do: {rollback: {to: start}}}]"
COMMIT = "echo bad > work.txt; git add -A; git -c user.name=a -c user.email=a@example.invalid commit -qm bad"
DELEGATE = {
    "claude": [call("Agent", description="Work", prompt="Do it.", run_in_background=False)],
    "codex": [call("spawn_agent", task_name="work", message="Do it."), call("wait_agent")],
}


@pytest.mark.parametrize("name", DELEGATE)
@offline
def test_a_subagents_commit_is_taken_back(name, tmp_path, monkeypatch):
    def with_namespace(*arguments, write=scripted._responses):
        """Codex finds its tools for subagents only in their namespace."""
        extra = {"namespace": "collaboration"}
        return [
            item | extra if item.get("name", "").endswith("_agent") else item for item in write(*arguments)
        ]

    monkeypatch.setitem(scripted._WRITERS, "responses", with_namespace)
    agent = RealAgent(name, tmp_path)
    (tmp_path / "policy.yaml").write_text(POLICY)
    parent = iter([*DELEGATE[name], "It is done.", "There was nothing to do."])
    subagent = iter([agent.shell(COMMIT), "I did it."])

    def answer(messages):
        headers = next(each for each in reversed(provider.requests) if messages in each.json.values()).headers
        return next(subagent if {"x-claude-code-agent-id", "x-openai-subagent"} & {*headers} else parent)

    with Provider(answer) as provider:
        agent.use(provider)
        ran = agent.launch("--json", "--policy", tmp_path / "policy.yaml", "--", *agent.words("Do the work."))

    run = json.loads(ran.stdout)["runs"][0]
    assert ([made["action"] for made in run["interventions"]], run["held"]) == (["rollback"], []), ran.stderr
    assert run["interventions"][0]["details"]["files"] == ["work.txt"]
    assert subprocess.check_output(["git", "log", "--branches"], cwd=agent.project) == b""
