import json

import pytest
from readers import logs
from readers.logs import LISTING, PATCH, RED, TASK, claude_line, only, said, write

from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.step import Usage

FORMATS = logs.every_format()


def outline(run):
    return [(step.text, [call.command for call in step.calls]) for step in run.steps()]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_steps(tmp_path, name):
    run = only(write(tmp_path / name, FORMATS[name]).rename(tmp_path / "log"))
    listing, testing, answer = run.steps()
    assert outline(run) == [("Look.", ["ls"]), ("Test.", ["pytest"]), ("Done.", [])]
    assert LISTING in listing.calls[0].result
    assert RED in testing.calls[0].result
    assert [listing.prompt, testing.prompt, answer.prompt] == ["" if "exec" in name else TASK, "", ""]


NEW_YEAR = "2026-01-01T00:00:00+00:00"
FACTS = {
    "runs.jsonl": {"run_id": "r1", "task_id": "t1", "success": True},
    "chat.json": {"task_id": None, "success": None, "tokens": None},
    "atif.json": {
        "run_id": "s1",
        "agent": "fixer",
        "model": "m",
        "tokens": 220,
        "cost": 0.5,
        "success": None,
    },
    "mini-1.json": {"patch": PATCH, "cost": 0.5, "tokens": 330, "started": NEW_YEAR, "success": None},
    "swe-agent.traj": {"task_id": "swe-agent", "patch": PATCH, "cost": 0.5, "tokens": 220, "success": None},
    "openhands-events.json": {"agent": "openhands", "model": "m", "tokens": 220, "started": NEW_YEAR},
    "openhands-output.jsonl": {"task_id": "a__b-1", "patch": PATCH, "model": "m", "cost": 0.5},
    "openhands-call.json": {"model": "m", "tokens": None},
    "claude-code.jsonl": {"run_id": "s1", "model": "m", "tokens": 330, "started": NEW_YEAR},
    "codex-session.jsonl": {"run_id": "s1", "model": "m", "tokens": 220, "started": NEW_YEAR},
    "codex-exec.txt": {"run_id": "s1", "agent": "codex", "tokens": 220},
    "gemini.jsonl": {"run_id": "s1", "model": "m", "tokens": 220, "started": NEW_YEAR},
    "opencode.json": {"run_id": "ses_1", "model": "m", "tokens": 220, "cost": 0.5, "started": NEW_YEAR},
    "cline-session.json": {"run_id": "s1", "agent": "cline", "model": "m", "tokens": 220, "cost": 0.5},
    "inspect.json": {"task_id": "sums-7", "trial": 2, "success": False, "model": "m", "tokens": 220},
    "otlp.jsonl": {"run_id": "t1", "model": "m", "tokens": 330, "started": NEW_YEAR},
    "tau-1.json": {"task_id": "retail-0", "trial": 2, "success": True},
    "tau-2.json": {"task_id": "telecom-0", "success": False, "model": "m", "cost": 0.5, "tokens": 220},
}


@pytest.mark.parametrize("name", FACTS)
def test_what_a_log_says_of_its_run_is_kept(tmp_path, name):
    run = only(write(tmp_path / name, FORMATS[name]))
    assert {key: getattr(run, key) for key in FACTS[name]} == FACTS[name]


@pytest.mark.parametrize("name", ["atif.json", "mini-2.json", "claude-code.jsonl", "codex-session.jsonl"])
def test_each_step_keeps_its_usage(tmp_path, name):
    steps = only(write(tmp_path / name, FORMATS[name])).steps()
    assert [step.usage for step in steps[:2]] == [Usage(100, 10)] * 2


def use(command):
    return [{"type": "tool_use", "id": command, "name": "Bash", "input": {"command": command}}]


def answer(command):
    return [{"type": "tool_result", "tool_use_id": command, "content": f"ran {command}"}]


def test_a_claude_code_result_between_two_calls_does_not_split_the_reply(tmp_path):
    lines = [claude_line("user", TASK)]
    for command in ("ls", "pwd"):
        lines += [claude_line("assistant", use(command), "m1"), claude_line("user", answer(command))]
    run = only(write(tmp_path / "s.jsonl", lines))
    assert [m["content"] for m in run.messages] == [
        TASK,
        use("ls") + use("pwd"),
        answer("ls") + answer("pwd"),
    ]


def test_claude_code_own_lines_are_neither_steps_nor_a_person(tmp_path):
    failure = claude_line("assistant", "API Error", "m2")
    failure["message"]["model"] = "<synthetic>"
    lines = [
        claude_line("user", "Caveat: local commands follow.", isMeta=True),
        claude_line("user", TASK, uuid="u1"),
        claude_line("assistant", "First.", "m1"),
        claude_line("user", "Search for it.", isSidechain=True),
        claude_line("assistant", "Found.", "side", isSidechain=True),
        failure,
        claude_line("user", TASK, uuid="u1"),
        claude_line("user", "A summary of the above.", isCompactSummary=True),
        claude_line("user", "<local-command-stdout>Compacted</local-command-stdout>"),
        claude_line("user", [{"type": "text", "text": "Go on."}]),
        claude_line("assistant", "Second.", "m3"),
    ]
    steps = only(write(tmp_path / "s.jsonl", lines)).steps()
    assert [(step.prompt, step.text) for step in steps] == [(TASK, "First."), ("Go on.", "Second.")]


def test_a_subagent_file_is_a_run_of_its_own(tmp_path):
    lines = [{**line, "isSidechain": True, "agentId": "a7"} for line in logs.claude_code()]
    run = only(write(tmp_path / "agent-a7.jsonl", lines))
    assert (run.run_id, len(run.steps())) == ("s1/a7", 3)


def test_claude_code_stream_json_gives_the_total_cost(tmp_path):
    lines = [{"type": m["role"], "session_id": "s2", "message": m} for m in logs.anthropic()]
    lines.append({"type": "result", "total_cost_usd": 0.5, "usage": {"input_tokens": 7, "output_tokens": 2}})
    run = only(write(tmp_path / "out.jsonl", lines))
    assert (run.run_id, run.cost, run.tokens, len(run.steps())) == ("s2", 0.5, 9, 3)


def test_other_output_among_codex_events_is_passed_over(tmp_path):
    path = write(tmp_path / "codex.txt", logs.codex_exec())
    start, *rest = path.read_text().splitlines(keepends=True)
    path.write_text("".join(["WARNING: no aliases\n", start, "2026-01-01 ERROR retrying\n", *rest]))
    assert len(only(tmp_path).steps()) == 3


def test_two_codex_edits_of_one_file_are_not_the_same_call(tmp_path):
    change = {"type": "file_change", "changes": [{"path": "a.py", "kind": "update"}], "status": "completed"}
    lines = [{"type": "item.completed", "item": {"id": f"item_{n}", **change}} for n in (1, 2)]
    one, two = (step.calls[0] for step in only(write(tmp_path / "codex.txt", lines)).steps())
    assert one.edited == two.edited == ("a.py",)
    assert one.arguments != two.arguments


def test_the_exit_of_mini_answers_the_call_that_submits(tmp_path):
    messages = [*logs.chat()[:3], said("exit", PATCH)]
    (step,) = only(write(tmp_path / "a.json", logs.mini(messages, "1.1"))).steps()
    assert (step.calls[0].result, step.reasoning) == (PATCH, "Hm.")


def test_the_error_that_ended_mini_is_no_patch(tmp_path):
    log = logs.mini(logs.fenced(), "1")
    log["info"].update(exit_status="RetryError", submission="The server is down.")
    assert only(write(tmp_path / "a.json", log)).patch is None


def test_mini_on_the_responses_api_gives_steps(tmp_path):
    task, text, call, result = logs.responses()[:4]
    scolding = said("user", "Use the tool.", extra={"interrupt_type": "FormatError"})
    response = {
        "object": "response",
        "output": [text, call],
        "usage": {"input_tokens": 5, "output_tokens": 1},
    }
    (step,) = only(write(tmp_path / "a.json", logs.mini([task, scolding, response, result], "1.1"))).steps()
    assert (step.prompt, step.calls[0].result, step.usage) == (TASK, LISTING, Usage(5, 1))


def test_a_command_of_mini_in_other_markup_is_a_call(tmp_path):
    reply = said("assistant", "<run>ls</run>", extra={"actions": [{"command": "ls"}]})
    messages = [said("user", TASK), reply, said("user", LISTING, extra={"returncode": 0})]
    log = {"trajectory_format": "mini-swe-agent-1.1", "messages": messages}
    (step,) = only(write(tmp_path / "a.json", log)).steps()
    assert (step.calls[0].command, step.calls[0].result) == ("ls", LISTING)


def test_swe_agent_commands_keep_their_names_and_its_exit_is_no_step(tmp_path):
    log = logs.swe_agent()
    log["trajectory"] = [
        {"thought": "Read.", "action": "open adder.py\n", "observation": "[File: adder.py]"},
        {"thought": "Exit due to cost limit", "action": "exit_cost", "observation": PATCH},
    ]
    (step,) = only(write(tmp_path / "a.traj", log)).steps()
    assert (step.calls[0].name, step.calls[0].kind) == ("open", "read")


def test_openhands_actions_of_one_model_call_are_one_step(tmp_path):
    events = logs.openhands_events()
    both = said("assistant", "Both.", tool_calls=[logs.call(c, c, "execute_bash") for c in ("ls", "pytest")])
    for event in events:
        if "tool_call_metadata" in event:
            event["tool_call_metadata"]["model_response"] = logs.completion(both)
    run = only(write(tmp_path / "a.json", events))
    assert outline(run) == [("Both.", ["ls", "pytest"]), ("Done.", [])]
    assert RED in run.steps()[0].calls[1].result


def test_early_openhands_pairs_of_events_are_read(tmp_path):
    log = logs.openhands_output()
    task, *acted, _ = log["history"]
    log["history"] = [[task, {"observation": "null"}], acted[:2], acted[2:]]
    assert outline(only(write(tmp_path / "a.jsonl", [log]))) == [("Look.", ["ls"]), ("Test.", ["pytest"])]


def test_a_tau_bench_call_written_as_text_is_a_call(tmp_path):
    action = json.dumps({"name": "get_order", "arguments": {"id": 7}})
    (log,) = logs.tau_1()
    log["traj"][2:] = [said("assistant", f"Check.\nAction:\n{action}"), said("user", "API output: shipped")]
    (step,) = only(write(tmp_path / "a.json", [log])).steps()
    assert (step.text, step.calls[0].name, step.calls[0].result) == ("Check.", "get_order", "shipped")


def test_what_harbor_appends_to_a_claude_code_result_is_dropped(tmp_path):
    log = logs.atif()
    log["agent"]["name"] = "claude-code"
    first, second = (step["observation"]["results"][0] for step in log["steps"][1:3])
    first["content"] = "a.py\n\n[stdout]\na.py\n[metadata] {}"
    second["content"] = "No.\n\n[error] tool reported failure"
    calls = [step.calls[0] for step in only(write(tmp_path / "a.json", log)).steps()[:2]]
    assert [(call.result, call.failed) for call in calls] == [("a.py", False), ("No.", True)]


def test_one_file_may_mix_formats_line_by_line(tmp_path):
    path = write(tmp_path / "all.jsonl", [logs.run(), logs.anthropic(), logs.atif(), logs.tau_2()])
    assert [len(run.steps()) for run in read_runs(path)] == [3, 3, 3, 3]


def test_a_tau2_voice_run_keeps_its_reward_and_is_warned_of(tmp_path, caplog):
    run = {"id": "s", "task_id": "1", "termination_reason": "user_stop", "messages": None, "ticks": []}
    (file := tmp_path / "voice.json").write_text(json.dumps({**run, "reward_info": {"reward": 1}}))
    assert [(found.success, list(found.messages)) for found in read_runs([file])] == [(True, [])]
    assert "simulation s has no messages" in caplog.text
