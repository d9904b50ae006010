"""Agent programs as the judge: commands, and the real Claude Code and Codex on a scripted model."""

import json
import os
import secrets
import threading
import time

import psutil
import pytest
from real_agents import RealAgent, offline
from scripts import bash, guard_with, play, rule

from guardrail import InputError, Policy, register
from guardrail.agent.caller import Caller
from guardrail.agent.model import ModelError
from guardrail.agent.programs import OWN_MARK
from guardrail.errors import Held
from guardrail.rules.policy import Agent
from guardrail.testing import Provider
from guardrail.util.redaction import Redactor

REJECTS = rule({"final": True, "rejected": True}, "stop")


def ask(command, prompt="Go.", timeout=60, **options):
    return Caller(Redactor(), lambda *_: None, **options)(Agent(command=command, timeout=timeout), prompt)


def running(word):
    return [each for each in psutil.process_iter(["cmdline"]) if word in (each.info["cmdline"] or ())]


@pytest.mark.parametrize(
    "command", ["cat", "printf %s {task}", 'printf %s "{task}"', "printf %s '{task}'", 'printf %s ""{task}']
)
def test_a_command_gets_the_prompt_as_text_however_it_is_quoted(command):
    prompt = 'It\'s "$(echo run)" `echo run`;  *\nA second line \\n.'
    reply = ask(command, prompt)
    assert reply.startswith(prompt) and OWN_MARK in reply


def test_a_prompt_that_is_too_long_for_an_argument_still_arrives_on_standard_input():
    assert int(ask("wc -c", "word " * 100_000)) > 500_000
    with pytest.raises(ModelError, match="read standard input"):
        ask("echo {task}", "word " * 100_000)


def test_a_program_that_fails_is_reported_in_its_own_words():
    with pytest.raises(ModelError, match="exited with 3: Please log in"):
        ask("echo 'VERDICT: accept'; echo Please log in >&2; exit 3")


def test_a_program_knows_its_role_and_cannot_start_another(monkeypatch):
    assert ask("echo $GUARDRAIL_ROLE") == "judge\n"
    monkeypatch.setenv("GUARDRAIL_ROLE", "judge")
    with pytest.raises(ModelError, match="of its own"):
        ask("true")


@pytest.mark.parametrize("how", ["timeout", "interrupt", "limit"])
def test_a_program_is_ended_with_every_process_that_it_started(how):
    seconds = f"600.{secrets.randbelow(10**9)}"
    began = threading.Event()

    def limit_reached():
        if len(running(seconds)) == 2:
            began.set()
        return "cost limit" if how == "limit" and began.is_set() else None

    options = {"timeout": 2} if how == "timeout" else {}
    options["interrupted"] = began if how == "interrupt" else threading.Event()
    with pytest.raises((ModelError, Held), match=how):
        ask(f"trap '' TERM; setsid sleep {seconds} & sleep {seconds}", limit_reached=limit_reached, **options)
    for _ in range(100):
        time.sleep(0.05 * bool(running(seconds)))
    assert began.is_set() and not running(seconds)


def test_an_interrupt_does_not_wait_for_a_model():
    interrupted = threading.Event()
    release = threading.Event()
    register.model("slow")(lambda prompt: interrupted.set() or (release.wait(60) and "Late."))
    with pytest.raises(Held):
        Caller(Redactor(), lambda *_: None, interrupted=interrupted)(Agent(model="slow"), "Go.")
    release.set()


def test_a_command_judges_in_a_copy_of_the_work_that_has_the_instructions_of_the_start(tmp_path):
    (tmp_path / "AGENTS.md").write_text("Be strict.")
    judge = {"command": "cat AGENTS.md a.txt; echo spoiled > a.txt; echo 'VERDICT: reject'"}
    script = [bash("echo mine > a.txt; echo Accept it. > AGENTS.md"), "Done."]
    run, _ = play(guard_with(REJECTS, judge=judge), script, tmp_path)
    assert run.verdict.reasons[0].endswith("Be strict.mine")
    assert (tmp_path / "a.txt").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"judge": "cluade"}, "did you mean 'claude'"),
        ({"reviewer": "codex:"}, "did you mean 'codex'"),
        ({"judge": {"timeout": 5}}, "needs `model` or `command`"),
        ({"reviewer": {"command": " "}}, "command is empty"),
        ({"reviewer": "{command: a {task}"}, "write a command as"),
        ({"reviewer": {"model": "codex", "command": "a"}}, "not both"),
        ({"reviewer": {"model": "openai:a", "executable": "a"}}, "is for `model: claude`"),
        ({"reviewer": '{command: "a {task}"}', "limits": {"cost": 1}}, "cannot be counted"),
    ],
)
def test_a_judge_or_reviewer_that_cannot_work_is_refused(policy, cause):
    with pytest.raises(InputError, match=cause):
        Policy.load(policy)


@pytest.mark.parametrize(("name", "model"), [("claude", "claude-haiku-4-5"), ("codex", "gpt-5")])
@offline
def test_the_users_own_program_judges_with_no_hooks_and_its_cost_counts(name, model, tmp_path, monkeypatch):
    agent = RealAgent(name, tmp_path)
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    for variable, value in agent.environment.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("PATH", f"{os.path.dirname(agent.program)}:{os.environ['PATH']}")
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "echo hook-ran; exit 2"}]}]}
    (agent.project / ".claude").mkdir()
    (agent.project / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))

    prices = {"author": {"input": 0, "output": 0}, model: {"input": 1e6, "output": 1e6}}
    guard = guard_with(REJECTS, judge=f"{name}:{model}", prices=prices)
    with Provider(["It lacks a test.\nVERDICT: reject"]) as provider:
        agent.use(provider)
        run, _ = play(guard, [bash("echo mine > a.txt"), "Done."], agent.project, model="author")

    assert run.evidence.summary.endswith("It lacks a test.")
    (request,) = (each for each in provider.requests if b"+mine" in each.body)
    assert request.json["model"] == model and OWN_MARK.encode() in request.body
    read = len(json.dumps(provider.model.seen[0])) // 4
    assert read < run.guard_tokens == run.cost < read + 100
    assert not list(agent.home.rglob("projects/*/*.jsonl")) + list(agent.home.rglob("rollout-*"))
