"""An experiment whose agent is a command."""

import json
import sys
from pathlib import Path

import needs
import pytest
import yaml
from real_agents import QUIET, RealAgent, offline

from guardrail.errors import GuardrailError, InputError
from guardrail.experiments import ab
from guardrail.experiments.plan import load_plan
from guardrail.testing import Provider
from guardrail.trajectory.readers import read_runs

CHECK = "grep -qx 42 answer.txt"
RETRY = {
    "check": CHECK,
    "rules": [{"when": {"final": True, "check_passes": False}, "do": {"retry": {"model": "strong"}}}],
}
COMMANDS = {
    "claude": "-p {task} --allowedTools Bash",
    "codex": "exec --skip-git-repo-check -s danger-full-access -c analytics.enabled=false {task}",
}


def experiment(folder, **given):
    task = folder / "tasks/answer"
    (task / "files").mkdir(parents=True)
    (task / "files/answer.txt").write_text("0\n")
    (task / "instruction.md").write_text("Write the 'answer'; $(touch injected).")
    (task / "task.yaml").write_text(f"test: {CHECK}")
    arms = {"control": "none", "retry": {"policy": RETRY}}
    (folder / "e.yaml").write_text(yaml.safe_dump({"tasks": "tasks", "arms": arms, **given}, sort_keys=False))
    return folder / "e.yaml"


@pytest.mark.parametrize("name", COMMANDS)
@offline
def test_policies_are_compared_on_a_real_agent_in_the_sandbox(name, tmp_path, cli):
    agent = RealAgent(name, tmp_path)

    def script(messages):
        if "answer.txt" in json.dumps(messages):
            return "Done."
        answer = 42 if provider.requests[-1].json["model"] == "strong" else 41
        return agent.shell(f"echo {answer} > answer.txt; touch {tmp_path}/escaped")

    with Provider(script) as provider:
        url = provider.anthropic_url if name == "claude" else provider.openai_url
        settings = {"command": f"{agent.program} {COMMANDS[name]}", "env": QUIET, "base_url": url}
        file = experiment(tmp_path, agent=settings, mounts=[str(Path(agent.program).parents[1])])
        ran = cli("ab", file, "--json")

    assert ran.returncode == 0, ran.stderr
    rows = [json.loads(line) for line in (tmp_path / "e.results/trials.jsonl").read_text().splitlines()]
    trials = {row["trial"]["arm"]: row["trial"] for row in rows}
    assert [(trial["success"], trial["steps"]) for trial in trials.values()] == [(False, 2), (True, 4)]
    assert b"Write the 'answer'; $(touch injected)." in provider.requests[0].body
    assert not (tmp_path / "escaped").exists()
    journals = read_runs([tmp_path / "e.results/journals"])
    assert {(run.task_id, run.tags["arm"], run.success) for run in journals} == {
        ("answer", "control", False),
        ("answer", "retry", True),
    }


ASKS = """
import os, sys, urllib.request
key = os.environ["OPENAI_API_KEY"]
open("seen.txt", "w").write(key[::-1] + str(os.environ)[::-1])
body = b'{"model": "gpt-5-mini", "messages": [{"role": "user", "content": "Go."}]}'
headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""


def test_a_program_cannot_read_the_keys_that_the_provider_gets(tmp_path, monkeypatch):
    needs.bubblewrap()
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-first")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-second")
    with Provider(["Done."]) as provider:
        agent = {"command": [sys.executable, "-c", ASKS, "{task}"], "base_url": provider.openai_url}
        ab(experiment(tmp_path, agent=agent, arms=["none"]))
    assert provider.requests[0].headers["authorization"] == "Bearer made-up-first"
    (artifact,) = tmp_path.glob("e.results/artifacts/none/*")
    seen = json.loads(artifact.read_text())["files"]["seen.txt"][1][::-1]
    assert "ANTHROPIC_API_KEY" in seen and "made-up" not in seen


def test_a_program_that_fails_is_an_error_with_its_output(tmp_path, cli):
    command = [sys.executable, "-c", "raise SystemExit('no licence')", "{task}"]
    ran = cli("ab", experiment(tmp_path, agent={"command": command}), "--no-sandbox")
    assert ran.returncode != 0
    assert "exited with 1: no licence" in ran.stderr + ran.stdout


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"agent": {"command": "claude -p"}}, "needs `{task}`"),
        ({"agent": {"command": "claude '{task}"}}, "closing quotation"),
        ({"agent": {"command": "claude --model {model} {task}"}}, "needs a `model`"),
        ({"agent": {"command": "claude {task}"}, "reproducible": True}, "not `reproducible`"),
        ({"agent": "command"}, "which needs one"),
    ],
)
def test_a_command_that_cannot_work_is_refused(tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        load_plan(experiment(tmp_path, **given))


def test_a_command_is_split_at_no_break_spaces_too(tmp_path):
    plan = load_plan(experiment(tmp_path, agent={"command": "claude\xa0-p\xa0{task}"}))
    assert plan.experiment.agent.command == ("claude", "-p", "{task}")


def test_a_program_outside_the_sandbox_is_refused_with_the_folder_to_mount(tmp_path, monkeypatch):
    needs.bubblewrap()
    (program := tmp_path / "tools/bin/own-agent").parent.mkdir(parents=True)
    program.touch(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    with pytest.raises(GuardrailError, match=r"add `mounts: \[.*/tools\]`"):
        ab(experiment(tmp_path, agent={"command": "own-agent {task}"}))
