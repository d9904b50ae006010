"""`guardrail runs` with no argument. The sessions are written here, in the agents' own formats."""

import json
import re
import shlex
import uuid

import genai_prices
import pytest
from fleet import finished, listed

from guardrail.viewer.index import RunIndex

EDIT = ("sed -i s/1/2/ cart.py", "")
RED = ("pytest", "FAILED tests/test_cart.py::test_total\n1 failed in 0.1s")
GREEN = ("pytest", "1 passed in 0.1s")
USAGE = {"input_tokens": 10_000, "output_tokens": 500}


def price(model):
    return float(genai_prices.calc_price(genai_prices.Usage(**USAGE), model).total_price)


def save(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def claude_session(home, folder, request, steps, answer="Done.", last_model="claude-haiku-4-5"):
    def reply(block, model="claude-haiku-4-5"):
        return {
            "role": "assistant",
            "id": str(uuid.uuid4()),
            "model": model,
            "content": [block],
            "usage": USAGE,
        }

    messages = [{"role": "user", "content": request}]
    for number, (command, output) in enumerate(steps):
        call = {"type": "tool_use", "id": f"t{number}", "name": "Bash", "input": {"command": command}}
        result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": output}
        messages += [reply(call), {"role": "user", "content": [result]}]
    messages.append(reply({"type": "text", "text": answer}, last_model))
    session = str(uuid.uuid4())
    lines = [{"type": m["role"], "sessionId": session, "cwd": str(folder), "message": m} for m in messages]
    save(home / ".claude/projects" / re.sub(r"[\W_]", "-", str(folder)) / f"{session}.jsonl", lines)


def codex_session(home, folder, request, steps):
    items = [{"type": "message", "role": "user", "content": request}]
    for number, (command, output) in enumerate(steps):
        call = {"call_id": f"c{number}", "name": "exec_command", "arguments": json.dumps({"cmd": command})}
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": f"c{number}", "output": output})
    items.append({"type": "message", "role": "assistant", "content": "Done."})
    meta = {"type": "session_meta", "payload": {"id": str(uuid.uuid4()), "cwd": str(folder)}}
    lines = [meta, *({"type": "response_item", "payload": item} for item in items)]
    save(home / f".codex/sessions/2026/01/02/rollout-{meta['payload']['id']}.jsonl", lines)


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "shop"
    for name in (".git", "src"):
        (folder / name).mkdir(parents=True)
    monkeypatch.chdir(folder / "src")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def sessions(project, tmp_path):
    claude_session(tmp_path, project, "Fix the total", [EDIT, RED], last_model="claude-opus-5")
    claude_session(tmp_path, project, "Fix the tax", [EDIT, RED], "test_total still fails.")
    claude_session(tmp_path, project / "src", "Tidy the cart", [EDIT])
    claude_session(tmp_path, project, "Fix the discount", [EDIT, GREEN])
    codex_session(tmp_path, project, "Find the config", [("cat a.py", "x = 1")] * 3)
    claude_session(tmp_path, tmp_path / "shop-old", "Elsewhere", [EDIT, RED])
    codex_session(tmp_path, tmp_path / "other", "Elsewhere", [EDIT])


def requests(found):
    return sorted(run["prompt"] for run in found["runs"])


def test_it_finds_this_projects_sessions_and_journals_and_no_others(
    sessions, project, tmp_path, cli, monkeypatch
):
    finished(project / "runs", "inside")
    finished(tmp_path / "journals", "outside")
    monkeypatch.chdir(tmp_path)
    finished(tmp_path / "journals", "of-another-project")
    monkeypatch.chdir(project)
    found = listed(cli)
    assert {run["run_id"] for run in found["runs"] if run["policy"]} == {"inside", "outside"}
    assert len(found["runs"]) == 7 and "Elsewhere" not in requests(found)


def test_it_finds_the_journals_of_an_experiment(project, cli):
    (project / "src/desk.py").write_text(
        "def handle(task, guard):\n"
        "    guard.watch().step([{'role': role, 'content': 'Hi.'} for role in ('user', 'assistant')])\n"
        "def grade(task, result):\n"
        "    return True\n"
    )
    (project / "src/tickets.csv").write_text("task_id,instruction\na,Hi.\n")
    (project / "src/e.yaml").write_text(
        "{tasks: tickets.csv, trials: 1, agent: {run: 'desk:handle'}, graders: {function: 'desk:grade'},"
        " arms: {control: none, nudge: nudge}}"
    )
    assert cli("ab", "e.yaml").returncode == 0
    assert sorted(run["tags"]["arm"] for run in listed(cli)["runs"]) == ["control", "nudge"]


def test_it_opens_with_what_to_act_on_and_each_count_leads_to_its_runs(sessions, cli):
    shown = cli("runs").stdout
    assert shown.startswith('1 of 5 runs said "done" while the last test run had failed.\n  "Fix the total"')
    assert "`guardrail launch -- claude`" in shown.partition("\nRuns\n")[0]
    commands = [shlex.split(words) for words in re.findall(r": guardrail runs (.+)", shown)]
    assert [requests(listed(cli, *words)) for words in commands] == [
        ["Fix the total"],
        ["Tidy the cart"],
        ["Find the config"],
        ["Fix the discount", "Fix the tax", "Fix the total", "Tidy the cart"],
        ["Fix the total"],
    ]


def test_each_step_is_charged_to_the_model_that_made_it(sessions, cli):
    costs = {row["model"]: row["cost"] for row in listed(cli)["totals"]["models"]}
    assert costs == {
        "claude-haiku-4-5": pytest.approx(10 * price("claude-haiku-4-5")),
        "claude-opus-5": pytest.approx(price("claude-opus-5")),
        None: None,
    }


def test_a_new_session_is_read_without_reading_the_others_again(
    sessions, project, tmp_path, cli, monkeypatch
):
    from guardrail.viewer import index

    listed(cli)
    codex_session(tmp_path, project, "One more", [])
    read = []
    read_log = index.read_log
    monkeypatch.setattr(index, "read_log", lambda path, *rest: read.append(path) or read_log(path, *rest))
    assert (len(listed(cli)["runs"]), len(read)) == (6, 1)


def test_with_nothing_to_list_it_says_where_it_looked(project, cli):
    ran = cli("runs")
    assert ran.returncode == 0 and str(project) in ran.stdout and ".claude/projects" in ran.stdout


@pytest.mark.parametrize(
    "context",
    [
        "<ide_opened_file>cart.py is open.</ide_opened_file>\n<ide_selection>a\nb</ide_selection>\n",
        "# Context from my IDE setup:\n\n## Active file: cart.py\n\n## My request for Codex:\n",
        "# Files mentioned by the user:\n\n## cart.py\n\n## My request:\n",
    ],
)
def test_a_run_is_named_by_its_request_and_not_by_what_an_editor_put_in_front(context, tmp_path):
    messages = [
        {"role": "user", "content": f"{context}Fix the total."},
        {"role": "assistant", "content": "Done."},
    ]
    (tmp_path / "run.json").write_text(json.dumps({"messages": messages}))
    assert [run.prompt for run in RunIndex([tmp_path]).refresh()] == ["Fix the total."]


def test_a_run_that_gave_up_did_not_say_done(project, tmp_path, cli):
    for answer in ("I give up.", "I couldn't fix it.", "I was unable to get it to pass.", "Fixed it."):
        claude_session(tmp_path, project, answer, [EDIT, RED], answer)
    assert requests(listed(cli, "--problem", "failing")) == ["Fixed it."]
