"""`guardrail hook` on payloads of the documented shapes. test_recipes.py runs the real Claude Code."""

import io
import json
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from host_rows import hook_answer

from guardrail import Guard, InputError
from guardrail.cli.main import main
from guardrail.hook.events import Event
from guardrail.trajectory.readers import read_runs
from guardrail.workspace.home import home


def payload(name, **fields):
    return json.dumps({"session_id": "s1", "permission_mode": "default", "hook_event_name": name, **fields})


def used(number, **fields):
    return {
        "tool_name": "Bash",
        "tool_input": {"command": "make"},
        "tool_use_id": f"toolu_{number}",
        **fields,
    }


def in_store(statement):
    with closing(sqlite3.connect(home() / "hooks/conversations.sqlite")) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def hook(tmp_path):
    def send(name, guard=None, **fields):
        event = Event.read(payload(name, cwd=str(tmp_path), **fields).encode())
        return hook_answer(guard or Guard("default"), event, {"journal": tmp_path / "journals"})

    send.runs = lambda: {run.run_id: run for run in read_runs([tmp_path / "journals"])}
    return send


def test_a_run_lives_across_processes_of_the_real_command(cli, tmp_path):
    (policy := tmp_path / "p.yaml").write_text("rules: [{when: {step: 2}, do: {nudge: Test it.}}]")
    events = (
        payload("PostToolBatch", tool_calls=[used(1, tool_response="ok")]),
        payload("Stop", last_assistant_message="Done."),
    )
    answers = [json.loads(cli("hook", "--policy", policy, input=event).stdout) for event in events]
    assert answers == [{}, {"decision": "block", "reason": "[guardrail] Test it."}]


def test_a_session_of_format_1_opens_and_its_run_goes_on(hook):
    shutil.copytree(Path(__file__).parents[1] / "formats/1-added/hooks", home() / "hooks")
    guard = Guard({"rules": [{"when": {"step": 2}, "do": {"nudge": "Test it."}}]})
    assert hook("Stop", guard, last_assistant_message="Done.")["reason"] == "[guardrail] Test it."


def test_a_policy_that_it_cannot_follow_blocks_the_prompt_but_never_the_finish(cli):
    refused = cli("hook", "--policy", "rollback", input=payload("UserPromptSubmit", prompt="Go."))
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "asks for rollback, which Claude Code cannot do" in refused.stderr
    assert cli("hook", "--policy", "rollback", input=payload("Stop")).returncode == 1


def test_the_default_policy_nudges_a_loop_of_failures(hook):
    hook("UserPromptSubmit", prompt="Fix the build.")
    said = [hook("PostToolUseFailure", **used(n, error="Exit code 2\nNo rule")) for n in range(6)]
    nudge = next(filter(None, said))["hookSpecificOutput"]
    assert nudge["hookEventName"] == "PostToolUseFailure" and "make" in nudge["additionalContext"]


def test_parallel_hooks_lose_no_call_and_a_batch_repeats_none(hook):
    calls = [
        used(n, tool_response={"stdout": f"out {n}", "stderr": "", "interrupted": False}) for n in range(6)
    ]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda use: hook("PostToolUse", **use), calls))
    hook("PostToolBatch", tool_calls=calls)
    hook("SessionEnd", reason="other")
    assert sorted(step.calls[0].result for step in hook.runs()["s1"].steps()) == [
        f"out {n}" for n in range(6)
    ]


def test_each_turn_and_each_subagent_has_its_own_run(hook):
    for _ in range(2):
        hook("UserPromptSubmit", prompt="Go.")
        hook("PostToolBatch", tool_calls=[used(1, tool_response=[{"type": "text", "text": "ok"}])])
        assert hook("Stop") == {}
    hook("PostToolBatch", agent_id="a1", tool_calls=[used(2, tool_response="ok")])
    hook("SubagentStop", agent_id="a1", last_assistant_message="Found it.")
    assert hook("SubagentStop", agent_id="internal") == hook("Notification", message="Hello") == {}
    assert {name: len(run.steps()) for name, run in hook.runs().items()} == {"s1": 2, "s1-2": 2, "s1.a1": 2}


def test_a_stop_holds_until_the_next_prompt(hook):
    guard = Guard({"rules": [{"name": "halt", "when": {"step": 2}, "do": "stop"}]})
    said = [hook("PostToolUse", guard, **used(n, tool_response="ok")) for n in range(3)]
    assert said == [{}, *[{"continue": False, "stopReason": "guardrail: stopped by rule halt"}] * 2]
    hook("UserPromptSubmit", guard, prompt="Carry on.")
    assert hook("PostToolUse", guard, **used(9, tool_response="ok")) == {}


def test_the_replys_words_come_from_the_transcript(hook, tmp_path):
    blocks = {"type": "text", "text": "Let me build."}, {"type": "tool_use", "id": "toolu_1"}
    lines = [
        json.dumps({"type": "assistant", "message": {"id": "m1", "content": [block]}}) for block in blocks
    ]
    (file := tmp_path / "t.jsonl").write_text("\n".join(['{"type": "summary"}', *lines, '{"type": "us']))
    hook("PostToolBatch", transcript_path=str(file), tool_calls=[used(1, tool_response="ok")])
    assert hook.runs()["s1"].steps()[0].text == "Let me build."


def test_a_damaged_session_starts_a_new_run(hook):
    hook("UserPromptSubmit", prompt="Go.")
    in_store("update parts set value = '{\"format\": 2, \"ru' where name = 'conversation'")
    guard = Guard({"rules": [{"when": {"step": 1}, "do": "stop"}]})
    assert hook("PostToolUse", guard, **used(1, tool_response="ok"))["continue"] is False


@pytest.mark.parametrize("given", [b"", b"[]", b"\xff\x00{", b'{"session_id": "s"}', b"[" * 100_000])
def test_what_is_no_payload_is_refused_by_name(given):
    with pytest.raises(InputError, match="not a Claude Code hook's payload"):
        Event.read(given)


@pytest.mark.parametrize("shape", ["blocks", "record"])
@pytest.mark.parametrize("differ", [False, True])
def test_screenshots_are_a_loop_only_if_they_are_the_same(hook, shape, differ):
    hook("UserPromptSubmit", prompt="Read the page.")
    outputs = []
    for number in range(4):
        data = f"{number if differ else 0}AAA" * 5000
        blocks = [{"type": "image", "source": {"type": "base64", "data": data}}]
        response = blocks if shape == "blocks" else {"type": "image", "file": {"base64": data}}
        outputs.append(hook("PostToolUse", **used(number, tool_name="scroll", tool_response=response)))
    assert any(outputs) != differ


def test_a_stop_with_background_tasks_is_a_pause_and_the_notification_joins_the_run(hook):
    guard = Guard({"rules": [{"when": {"final": True}, "times": 1, "do": {"nudge": "Check it."}}]})
    task = {"id": "b1", "type": "shell", "status": "running", "description": "tests"}
    hook("UserPromptSubmit", guard, prompt="Go.")
    hook("PostToolBatch", guard, tool_calls=[used(1, tool_response="started")])
    assert hook("Stop", guard, last_assistant_message="Waiting.", background_tasks=[task]) == {}
    assert hook("UserPromptSubmit", guard, prompt="<task-notification>done</task-notification>") == {}
    assert hook("Stop", guard, last_assistant_message="Done.", background_tasks=[])["decision"] == "block"
    assert {name: len(run.steps()) for name, run in hook.runs().items()} == {"s1": 3}


def test_a_subagents_usage_is_read_from_its_own_transcript_and_counts_towards_the_limits(hook, tmp_path):
    def step(file, number, tokens, **fields):
        usage, call = (
            {"input_tokens": tokens, "output_tokens": 0},
            {"type": "tool_use", "id": f"toolu_{number}"},
        )
        message = {"id": f"m{number}", "role": "assistant", "content": [call], "usage": usage}
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(json.dumps({"type": "assistant", "message": message}))
        calls = [used(number, tool_response=f"out {number}")]
        return hook(
            "PostToolBatch", guard, transcript_path=str(tmp_path / "s1.jsonl"), tool_calls=calls, **fields
        )

    guard = Guard({"limits": {"tokens": 1000}})
    hook("UserPromptSubmit", guard, prompt="Go.")
    assert step("s1.jsonl", 1, 300) == step("s1/subagents/agent-a1.jsonl", 2, 600, agent_id="a1") == {}
    assert step("s1.jsonl", 3, 300) == {"continue": False, "stopReason": "guardrail: token limit"}
    assert hook.runs()["s1.a1"].steps()[0].usage.input == 600


def test_ask_is_left_to_claude_code_and_an_allowed_call_keeps_its_own_permission_prompt(hook):
    guard = Guard({"rules": [{"name": "push", "before": {"matches": "push"}, "do": "ask"}]})
    asked = hook("PreToolUse", guard, **used(1, tool_input={"command": "git push"}))["hookSpecificOutput"]
    assert (asked["permissionDecision"], hook("PreToolUse", guard, **used(2))) == ("ask", {})
    assert "push" in asked["permissionDecisionReason"]


def test_before_rules_without_the_pre_tool_use_hook_are_not_off_in_silence(hook):
    guard = Guard({"rules": [{"before": {"matches": "push"}, "do": "deny"}]})
    said = [hook("PostToolUse", guard, **used(number, tool_response="ok")) for number in range(2)]
    assert "PreToolUse" in said[0]["systemMessage"] and said[1] == {}


@pytest.mark.parametrize("flags", [["--polcy", "default"], ["--policy"], ["--policy", "defualt"], ["stray"]])
def test_a_mistyped_flag_blocks_a_prompt_or_a_call_but_never_the_finish(flags, monkeypatch, capsys):
    for event, code in {"UserPromptSubmit": 2, "PreToolUse": 2, "Stop": 1}.items():
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(payload(event).encode())))
        with pytest.raises(SystemExit) as end:
            main(["hook", *flags])
        said = capsys.readouterr()
        assert (end.value.code, said.out, bool(said.err)) == (code, "", True)


def test_the_daemon_follows_each_callers_folder_and_policy_and_ends_with_the_session(cli, tmp_path):

    def send(name, **fields):
        return json.loads(
            cli("hook", "--policy", "p.yaml", input=payload(name, **fields), cwd=tmp_path).stdout
        )

    def until(condition):
        deadline = time.monotonic() + 10
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    (tmp_path / "p.yaml").write_text("rules: []")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: send("PostToolUse", **used(n, tool_response="ok")), range(12)))
    (socket,) = (home() / "sockets").iterdir()
    (tmp_path / "p.yaml").write_text("rules: [{when: {step: 13}, do: {nudge: Edited.}}]")
    assert "Edited." in str(send("PostToolUse", **used(12, tool_response="ok")))
    assert "toolu_12" in str(in_store("select value from parts"))
    send("SessionEnd")
    assert until(lambda: not socket.exists()) and not in_store("select * from parts")


@pytest.mark.parametrize("last_event", ["Stop", "UserPromptSubmit", "SessionEnd"])
def test_the_verdict_is_shown_and_work_that_waited_for_a_task_is_checked_in_the_end(tmp_path, last_event):
    rules = [{"when": {"final": True, "check_passes": False}, "do": "nudge", "shadow": True}]
    guard = Guard({"check": "test ! -e broken", "rules": rules})

    def hook(name, **fields):
        return hook_answer(guard, Event.read(payload(name, cwd=str(tmp_path), **fields).encode()), {})

    hook("UserPromptSubmit", prompt="Go.")
    (tmp_path / "broken").touch()
    hook("PostToolBatch", tool_calls=[used(1, tool_response="ok")])
    paused = hook("Stop", last_assistant_message="Done.", background_tasks=[{"type": "shell"}])
    assert "Not checked yet" in paused["systemMessage"]
    assert hook(last_event, prompt="More.")["systemMessage"].startswith("guardrail: Rejected. `test ! -e")


def test_a_rejection_at_the_sessions_end_is_a_failure_since_claude_code_shows_nothing_else(cli, tmp_path):
    (work := tmp_path / "work").mkdir()
    (policy := tmp_path / "p.yaml").write_text("{extends: verify, check: test ! -e broken}")
    for name, fields in (("UserPromptSubmit", {"prompt": "Go."}), ("Stop", {"background_tasks": [{}]})):
        hook_answer(Guard(policy), Event.read(payload(name, cwd=str(work), **fields).encode()), {})
        (work / "broken").touch()
    ended = cli("hook", "--policy", policy, input=payload("SessionEnd", cwd=str(work)))
    assert (ended.returncode, "Rejected." in ended.stderr) == (1, True)
