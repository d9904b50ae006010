import json

import pytest

from guardrail.trajectory.acts import describe
from guardrail.trajectory.readers import read_runs

PATCH = "*** Begin Patch\n*** Update File: a.py\n@@\n-x\n+y\n*** End Patch"


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "files"),
    [
        ("Read", {"file_path": "a.py"}, "read", ["a.py"]),
        ("Grep", {"pattern": "x", "path": "src"}, "search", []),
        (
            "MultiEdit",
            {"file_path": "a.py", "edits": [{"old_string": "x", "new_string": "y"}]},
            "edit",
            ["a.py"],
        ),
        ("write", {"path": "a.py", "content": "x"}, "edit", ["a.py"]),
        ("str_replace_editor", {"command": "view", "path": "a.py"}, "read", ["a.py"]),
        ("str_replace_editor", {"command": "create", "path": "a.py", "file_text": ""}, "edit", ["a.py"]),
        ("apply_patch", {"input": PATCH}, "edit", ["a.py"]),
        ("apply_patch", {"type": "update_file", "path": "a.py", "diff": "@@\n-x\n+y"}, "edit", ["a.py"]),
        ("shell", {"command": ["apply_patch", PATCH]}, "edit", ["a.py"]),
        ("shell", {"command": ["bash", "-lc", "cd a && go test"]}, "test", []),
        ("shell", {"commands": ["cd a", "cat b.py"]}, "read", ["a/b.py"]),
        ("exec_command", {"cmd": "cargo test"}, "test", []),
        ("execute", {"command": "pytest"}, "test", []),
        ("execute_ipython_cell", {"code": "!pytest -q"}, "test", []),
        ("execute_ipython_cell", {"code": "%pip install x"}, "setup", []),
        ("run_tests", {}, "test", []),
        ("TodoWrite", {"todos": []}, "other", []),
        ("bash", {"restart": True}, "other", []),
    ],
)
def test_a_common_tool_is_known(name, arguments, kind, files):
    call = describe(name, arguments, "done", False, {})
    assert (call.kind, list(call.files), call.side_effect) == (kind, files, None)
    assert list(call.edited) == (files if kind == "edit" else [])


def test_an_editor_with_an_open_file_names_it_in_its_answer():
    call = describe("edit", {"command": "edit 1:1\nx"}, "[File: /src/A.java (1 lines total)]\n1:x", False, {})
    assert (call.edited, call.side_effect) == (("/src/A.java",), None)


def test_a_policy_gives_its_own_tools_their_kinds():
    tools = {"lookup": "read", "mend": "edit", "verify": "test", "box": "run", "submit": "edit"}

    def call(name, **arguments):
        return describe(name, arguments, "done", False, tools)

    assert (call("lookup").kind, call("mcp__shop__lookup").kind) == ("read", "read")
    assert call("mend", path="a.py").edited == ("a.py",)
    assert call("verify").ran_tests
    assert (call("box", command="pytest").kind, call("box", program="x").kind) == ("test", "run")
    assert not call("submit").submits
    assert [call(name).side_effect for name in tools] == [None] * len(tools)
    assert call("box", command="git push").side_effect == "git push"


def test_a_finishing_tool_submits_unless_it_is_a_servers():
    names = ["finish", "Finish", "submit", "final_answer", "submit_order", "mcp__forms__submit"]
    assert [name for name in names if describe(name, {}, None, False, {}).submits] == names[:4]


def test_only_tools_that_act_on_the_world_are_barriers_in_real_logs(shared):
    files = [
        shared / "formats",
        *(shared / "corpus").glob("*/tools/tau*"),
        *(shared / "corpus").rglob("*flash*"),
    ]
    calls = (call for run in read_runs(files) for step in run.steps() for call in step.calls)
    verbs = {
        call.name.rpartition("__")[2].split("_")[0] for call in calls if call.side_effect == "unknown tool"
    }
    assert verbs == {"book", "cancel", "exchange", "modify", "return", "send", "transfer", "update", "Agent"}


@pytest.mark.parametrize(
    ("source", "kind", "files", "barrier"),
    [
        ('text(await tools.exec_command({cmd:"cat a.py", max_output_tokens: 9}))', "read", ["a.py"], None),
        (
            'await tools.exec_command({\n  "workdir": dir,\n  "cmd": \'pytest -k "a b"\',\n})',
            "test",
            [],
            None,
        ),
        ("const cmd = `git push`; // don't\nawait tools.exec_command({cmd})", "other", [], "git push"),
        (f"const p = String.raw`{PATCH}`;\ntext(await tools.apply_patch(p));", "edit", ["a.py"], None),
        (f"await tools.apply_patch({json.dumps(PATCH)})", "edit", ["a.py"], None),
        (f"await tools.apply_patch({json.dumps(PATCH.splitlines())}.join('\\n'))", "edit", ["a.py"], None),
        ("await tools.exec_command({cmd: 'echo tools.send()'})", "other", [], None),
        ("await tools.send_email({to: 'a'})", "edit", [], "unknown tool"),
        ("await tools[name]({})", "other", [], "unknown tool"),
        (
            'for (const c of ["ls", "cat b.py"]) await tools.exec_command({cmd: c})',
            "search",
            ["b.py"],
            "a command that a script computes",
        ),
    ],
)
def test_the_calls_inside_a_codex_script_are_read(source, kind, files, barrier):
    call = describe("exec", {"input": source}, "Script completed\nOutput:\n", False, {})
    assert (call.kind, list(call.files), call.side_effect) == (kind, files, barrier)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("execute_command", {"command": "pytest", "requires_approval": False}),
        ("execute-command", {"command": "npm", "args": ["test"]}),
        ("execute_shell", {"command_line": "pytest"}),
        ("run_commands", {"commands": ["ls", "pytest"]}),
    ],
)
def test_a_shell_is_known_by_any_of_its_common_names(name, arguments):
    call = describe(name, arguments, "1 failed", False, {})
    assert (call.kind, call.failed, call.side_effect) == ("test", True, None)
