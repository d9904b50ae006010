"""Progress and verdicts on the screens of the real Claude Code and Codex. The model is scripted."""

import subprocess

import pytest
from real_agents import RealAgent, offline
from server_parts import rule, serving

from guardrail.testing import Provider, Reply


@pytest.mark.parametrize("name", ["claude", "codex"])
@offline
def test_an_agent_shows_progress_and_the_verdict_and_the_model_sees_neither(name, tmp_path, monkeypatch):
    monkeypatch.setattr("guardrail.server.relay.PROGRESS_SECONDS", (0.1,))
    agent = RealAgent(name, tmp_path)
    policy = {
        "check": "sleep 0.4; test -e right",
        "rules": [rule({"final": True, "check_passes": False}, "nudge")],
    }
    script = [
        agent.shell("touch wrong"),
        "Early.",
        Reply(calls=[agent.shell("touch right")], thinking="Hm."),
        "Late.",
    ]
    words = agent.words("Write the file.")
    if name == "claude":
        words += ["--output-format", "stream-json", "--verbose"]
    with Provider(script) as provider, serving(policy, provider, workspace=agent.project) as server:
        agent.use(server)
        options = {
            "cwd": agent.project,
            "env": agent.environment,
            "stdin": subprocess.DEVNULL,
            "timeout": 240,
        }
        shown = subprocess.run(
            words, **options, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout
    assert shown.index("Checking the work") < shown.index("guardrail: Accepted.") < shown.index("Late.")
    assert "Early." not in shown and "↩" not in str(provider.model.seen) and not provider.refused
    assert [run.steps for run in server.runs] == [4]
