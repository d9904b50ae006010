"""What is particular to each agent's logs: scripts, screens, forks, slash commands, and archives."""

import json
import sqlite3
import zipfile
from contextlib import closing

import pytest
import zstandard
from readers import logs
from readers.logs import RED, TASK, claude_line, only, said, write

from guardrail.errors import InputError
from guardrail.trajectory.readers import read_runs


def kinds(run):
    return [[call.kind + "!" * call.failed for call in step.calls] for step in run.steps()]


def item(**payload):
    return {"type": "response_item", "payload": payload}


def script(name, source, *events):
    return [
        item(type="custom_tool_call", name="exec", call_id=name, input=source),
        *({"type": "event_msg", "payload": {"type": "item_completed", "item": event}} for event in events),
        item(type="custom_tool_call_output", call_id=name, output="Script completed\nOutput:\n"),
    ]


def test_a_codex_script_becomes_the_calls_that_the_log_says_it_made(tmp_path):
    change = {"type": "FileChange", "changes": {"a.py": {"type": "update", "unified_diff": "@@\n-x\n+y\n"}}}
    ran = {"type": "CommandExecution", "command": ["bash", "-lc", "make test"], "exit_code": 2}
    lines = [*script("1", "await work()", change, ran), *script("2", "tools.exec_command({cmd: 'ls'})")]
    run = only(write(tmp_path / "a.jsonl", lines))
    assert kinds(run) == [["edit", "test!"], ["search"]]
    assert run.steps()[0].calls[0].edited == ("a.py",)


def test_a_codex_scripts_new_files_and_mcp_calls_are_read_from_the_log(tmp_path):
    added = {"type": "FileChange", "changes": {"a.py": {"type": "add", "content": "x = 1\n"}}}
    asked = {"type": "McpToolCall", "server": "db", "tool": "drop", "status": "declined", "error": "No."}
    (step,) = only(write(tmp_path / "a.jsonl", script("1", "await work()", added, asked))).steps()
    assert step.calls[0].changes == (("a.py", "write", "", "x = 1"),)
    assert (step.calls[1].name, step.calls[1].result, step.calls[1].failed) == ("mcp__db__drop", "No.", True)


def uuid(second):
    """A version 7 UUID that was made at this second."""
    return f"019b0000-{second * 1000:04x}-7000-8000-000000000000"


def count(total):
    info = {"total_token_usage": {"total_tokens": total}, "last_token_usage": logs.USAGE}
    return {"type": "event_msg", "payload": {"type": "token_count", "info": info}}


def turn(words, total, turn_id=None):
    """Codex writes the earlier total again before the model answers."""
    asked, answered = (item(type="message", **said(role, words)) for role in ("user", "assistant"))
    context = {"type": "turn_context", "payload": {"turn_id": turn_id}}
    return [context, asked, count(total - 110), answered, count(total)]


def meta(name, **more):
    return {"type": "session_meta", "payload": {"id": name, **more}}


def written_at(second, lines):
    return [{"timestamp": f"2026-01-01T00:00:{second:02}.000Z", **line} for line in lines]


def parent(first=None, second=None):
    return [meta(uuid(0)), *turn("One.", 110, first), *turn("Two.", 220, second)]


FORK = meta(uuid(9), forked_from_id=uuid(0))
OWN_TURN = turn("Other.", 330, uuid(9))
CODEX_FORKS = {
    "refers to its parent": [meta(uuid(9), forked_from_id=uuid(0), history_base={"thread_id": 0}), *OWN_TURN],
    "copies its parent": [FORK, *parent(uuid(1), uuid(2)), *OWN_TURN],
    "copies an older version's parent": [FORK, *parent("8f14e45f-ceea-467a", None), *OWN_TURN],
    "is a subagent": [meta(uuid(9), subagent_history_start_ordinal=2), count(220), *OWN_TURN],
    "has no turn ids": [*written_at(9, [meta(uuid(9)), *parent()]), *written_at(15, turn("Other.", 330))],
}


@pytest.mark.parametrize("form", CODEX_FORKS)
def test_a_codex_fork_has_only_its_own_turns_without_its_parents_file(tmp_path, form):
    run = only(write(tmp_path / "fork.jsonl", CODEX_FORKS[form]))
    assert (run.run_id, run.tokens) == (uuid(9), 110)
    assert [(step.text, step.usage.input) for step in run.steps()] == [("Other.", 100)]


def test_a_codex_fork_that_was_never_used_has_spent_nothing(tmp_path):
    run = only(write(tmp_path / "fork.jsonl", written_at(9, [FORK, *parent(uuid(1), uuid(2))])))
    assert (run.steps(), run.tokens) == ([], None)


def test_a_claude_code_fork_has_only_its_own_turns(tmp_path):
    copied = [{**line, "forkedFrom": {"sessionId": "s0"}} for line in logs.claude_code()]
    own = [claude_line("user", "More."), claude_line("assistant", logs.texts("Done."), "new")]
    run = only(write(tmp_path / "a.jsonl", copied + own))
    assert (run.tokens, len(run.steps())) == (110, 1)


def test_an_opencode_fork_has_only_its_own_turns(tmp_path):
    export = logs.opencode()
    for copied in export["messages"][:2]:
        copied["info"]["time"] = {"created": 1}
    assert "Look." not in [step.text for step in only(write(tmp_path / "a.json", export)).steps()]


@pytest.mark.parametrize(("stop_reason", "tokens"), [(None, 1100), ("end_turn", 110)])
def test_output_tokens_that_claude_code_logged_too_early_are_estimated(tmp_path, stop_reason, tokens):
    reply = claude_line("assistant", logs.texts("Yes." * 1000), "m1")
    reply["message"]["stop_reason"] = stop_reason
    run = only(write(tmp_path / "a.jsonl", [claude_line("user", TASK), reply]))
    assert (run.tokens, run.estimated) == (tokens, stop_reason is None)


def test_an_atif_run_goes_on_in_its_continuation_file(tmp_path, caplog):
    steps = logs.atif()["steps"]
    start = {**logs.atif(), "steps": steps[:2], "continued_trajectory_ref": "trajectory.cont-1.json"}
    write(tmp_path / "trajectory.json", start)
    assert len(only(tmp_path).steps()) == 1
    assert "trajectory.cont-1.json" in caplog.text
    copies = [{**step, "is_copied_context": True} for step in steps[:2]]
    write(tmp_path / "trajectory.cont-1.json", {**logs.atif(), "steps": copies + steps[2:]})
    run = only(tmp_path)
    assert ([step.text for step in run.steps()], run.tokens, run.cost) == (
        ["Look.", "Test.", "Done."],
        220,
        0.5,
    )


def command(name, arguments=""):
    parts = {"message": name[1:], "name": name, "args": arguments}
    return "\n".join(f"<command-{tag}>{text}</command-{tag}>" for tag, text in parts.items())


@pytest.mark.parametrize(
    ("typed", "task"),
    [
        ([command("/model"), "<local-command-stdout>Set.</local-command-stdout>", TASK], TASK),
        ([command("/clear"), "<bash-input>ls</bash-input>", TASK], TASK),
        ([TASK, command("/cost"), "<local-command-stdout>$1</local-command-stdout>"], TASK),
        ([command("/clear"), command("/review", "a < b")], "/review a < b"),
    ],
)
def test_a_slash_command_is_the_task_only_if_the_model_answers_it(tmp_path, typed, task):
    lines = [
        *(claude_line("user", text) for text in typed),
        claude_line("assistant", logs.texts("Done."), "m"),
    ]
    assert only(write(tmp_path / "a.jsonl", lines)).steps()[0].prompt == task


@pytest.mark.parametrize(
    "screen",
    [
        f"me@box:/app# cat a.py\nx = 1\n$ pytest -q\n{RED}\nme@box:/app# pwd\n/app\nme@box:/app# ",
        f"F\n{RED}\nme@box:/app# pwd\n/app\nme@box:/app# ",
        RED,
    ],
    ids=["whole", "scrolled", "no echo"],
)
def test_one_screen_is_shared_out_among_a_batch_of_keystrokes(tmp_path, screen):
    typed = ["cat a.py\n", "pytest -q\n", "pwd\n"]
    calls = [
        {"tool_call_id": keys, "function_name": "bash_command", "arguments": {"keystrokes": keys}}
        for keys in typed
    ]
    seen = {"results": [{"content": f"New Terminal Output:\n{screen}"}]}
    log = {**logs.atif(), "steps": [{"source": "agent", "tool_calls": calls, "observation": seen}]}
    assert kinds(only(write(tmp_path / "a.json", log))) == [["read", "test!", "other"]]


def test_gemini_clis_list_of_prompts_does_not_stop_its_folder(tmp_path):
    write(tmp_path / "chats/session.jsonl", logs.gemini_lines())
    write(tmp_path / "logs.json", [{"sessionId": "s1", "messageId": 0, "type": "user", "message": TASK}])
    assert only(tmp_path).agent == "gemini-cli"


def test_opencodes_database_and_storage_give_the_run_of_its_export(tmp_path):
    export = logs.opencode()
    write(tmp_path / "old/storage/session/p/ses_1.json", export["info"])
    with closing(sqlite3.connect(tmp_path / "opencode.db")) as database, database:
        database.execute("create table session as select 'ses_1' id, 1767225600000 time_created")
        database.execute("create table message (id, session_id, time_created, data)")
        database.execute("create table part (id, message_id, data)")
        for number, message in enumerate(export["messages"]):
            name = f"msg_{number}"
            write(tmp_path / f"old/storage/message/ses_1/{name}.json", {"id": name, **message["info"]})
            database.execute(
                "insert into message values (?, 'ses_1', 0, ?)", [name, json.dumps(message["info"])]
            )
            for at, part in enumerate(message["parts"]):
                write(tmp_path / f"old/storage/part/{name}/prt_{at}.json", part)
                database.execute("insert into part values (?, ?, ?)", [at, name, json.dumps(part)])
    expected = only(write(tmp_path / "export.json", export)).messages
    assert only(tmp_path / "opencode.db").messages == only(tmp_path / "old").messages == expected


def test_a_cline_task_takes_its_usage_and_model_from_the_files_beside_it(tmp_path):
    diff = "------- SEARCH\nx\n=======\ny\n+++++++ REPLACE"
    edit = f"<replace_in_file>\n<path>a.py</path>\n<diff>\n{diff}\n</diff>\n</replace_in_file>"
    history = [
        *logs.cline_history()[:-1],
        said("assistant", edit),
        said("user", "[replace_in_file for 'a.py'] Result:\nSaved."),
    ]
    write(tmp_path / "17/api_conversation_history.json", history)
    used = json.dumps({"tokensIn": 100, "tokensOut": 10, "cost": 0.5})
    write(
        tmp_path / "17/ui_messages.json", [{"ts": 1, "type": "say", "say": "api_req_started", "text": used}]
    )
    write(tmp_path / "17/task_metadata.json", {"model_usage": [{"model_id": "m"}]})
    run = only(tmp_path)
    assert (run.run_id, run.model, run.tokens, run.cost) == ("17", "m", 110, 0.5)
    assert kinds(run) == [["search"], ["test!"], ["edit"]]


@pytest.mark.parametrize("packing", ["deflate", "zstd"])
def test_an_inspect_archive_gives_the_run_of_its_json(tmp_path, packing):
    log = logs.inspect_log()
    members = {"header.json": {"eval": log["eval"]}, "samples/7_epoch_2.json": log["samples"][0]}
    with zipfile.ZipFile(tmp_path / "a.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            if packing == "zstd":
                archive.writestr(name, zstandard.compress(json.dumps(value).encode()), zipfile.ZIP_STORED)
                archive.getinfo(name).compress_type = 93
            else:
                archive.writestr(name, json.dumps(value))
    assert only(tmp_path / "a.eval").messages == only(write(tmp_path / "a.json", log)).messages


@pytest.mark.parametrize("name", ["a.eval", "opencode.db"])
def test_a_damaged_archive_or_database_is_an_error(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04" + bytes(200))
    with pytest.raises(InputError, match=f"{name}: cannot be read as"):
        only(tmp_path)


def test_each_trace_is_a_run_and_calls_without_content_are_reported(tmp_path, caplog):
    bare = {"context": {"trace_id": "t3"}, "attributes": {"gen_ai.operation.name": "chat"}}
    mixed = [
        span for pair in zip(logs.spans("genai"), logs.spans("genai", "t2"), strict=True) for span in pair
    ]
    runs = read_runs(write(tmp_path / "a.jsonl", [*mixed, bare]))
    assert [(run.run_id, len(run.steps())) for run in runs] == [("t1", 3), ("t2", 3)]
    assert "turn on content capture" in caplog.text


def test_messages_in_a_spans_events_are_read(tmp_path):
    events = [
        {"name": "gen_ai.user.message", "attributes": {"content": TASK}},
        {"name": "gen_ai.choice", "attributes": {"message": "Done."}},
    ]
    span = {"context": {"trace_id": "t"}, "attributes": {"gen_ai.operation.name": "chat"}, "events": events}
    (step,) = only(write(tmp_path / "a.jsonl", [span])).steps()
    assert (step.prompt, step.text) == (TASK, "Done.")


def trial(folder, reward, logged=True, **result):
    write(folder / "result.json", {"task_name": "adder", "agent_info": {"name": "harbors-name"}, **result})
    write(folder / "verifier/reward.json", {"reward": reward})
    if logged:
        write(folder / "agent/trajectory.json", logs.atif())


def test_a_trial_with_a_reward_and_no_log_counts_for_its_agent(tmp_path, quick_cli):
    for number, (reward, logged) in enumerate([(0, False), (1, True), (0, True), (0, False)]):
        trial(tmp_path / f"t{number}", reward, logged)
    assert {(run.agent, run.model, run.task_id) for run in read_runs(tmp_path)} == {("fixer", "m", "adder")}
    assert json.loads(quick_cli("analyze", tmp_path, "--json").stdout)["pass_at_k"]["1"] == 0.25


def test_a_trial_of_several_steps_is_one_run_of_its_task(tmp_path):
    for name, reward in (("write", 1), ("review", 0)):
        log = {**logs.atif(), "session_id": name}
        log["steps"][0]["message"] = name
        write(tmp_path / f"t/steps/{name}/agent/trajectory.json", log)
        write(tmp_path / f"t/steps/{name}/verifier/reward.json", {"reward": reward})
    order = [{"step_name": "write"}, {"step_name": "review"}]
    write(tmp_path / "t/result.json", {"task_name": "adder", "step_results": order})
    run = only(tmp_path)
    assert (run.run_id, run.task_id, run.success, run.tokens) == ("t", "adder", False, 440)
    assert [step.prompt for step in run.steps() if step.prompt] == ["write", "review"]
    assert only(tmp_path / "t/steps/write").task_id == "adder"
