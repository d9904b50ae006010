"""Nothing is dropped in silence, and one damaged line does not stop a folder."""

import gzip
import json

import pytest
from readers import logs
from readers.logs import only, write

from guardrail import Guard
from guardrail.errors import InputError
from guardrail.trajectory.readers import read_runs

FORMATS = logs.every_format()
LIVE = ["claude-code.jsonl", "codex-session.jsonl", "codex-exec.txt", "gemini.jsonl", "otlp.jsonl"]
DAMAGE = {
    "cut": lambda line: line[:30],
    "cut and joined": lambda line: line[:30] + line,
    "start lost": lambda line: line[12:],
    "bytes": lambda line: line[:20] + b"\xff" + line[20:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", LIVE)
def test_a_damaged_line_of_a_live_log_is_passed_over_with_its_place(tmp_path, caplog, name, damage):
    path = write(tmp_path / name, FORMATS[name])
    lines = path.read_bytes().splitlines()
    lines[1] = DAMAGE[damage](lines[1])
    path.write_bytes(b"\n".join(lines) + b"\n")
    assert only(tmp_path).steps()[-1].text == "Done."
    (warning,) = caplog.messages
    assert warning.startswith(f"{path}:2: passed over a damaged line")


def test_a_journal_keeps_the_steps_and_label_after_a_damaged_line(tmp_path, caplog):
    with Guard("observe").watch(journal=tmp_path) as run:
        for end in (4, 6, 7):
            run.step(logs.chat()[:end])
    run.label(success=True)
    (path,) = tmp_path.glob("*.gz")
    lines = gzip.decompress(path.read_bytes()).splitlines()
    lines[2] = lines[2][:40]
    path.write_bytes(gzip.compress(b"\n".join(lines) + b"\n"))
    read = only(tmp_path)
    assert ([step.text for step in read.steps()], read.success) == (["Look.", "Done."], True)
    assert f"{path}:3: " in caplog.text


def test_a_log_whose_only_message_is_torn_does_not_stop_a_folder(tmp_path, caplog):
    write(tmp_path / "a.jsonl", logs.claude_code())
    (tmp_path / "b.jsonl").write_text(json.dumps(logs.claude_code()[1])[:-9])
    assert only(tmp_path).run_id == "s1"
    assert "b.jsonl:1: passed over" in caplog.text


@pytest.fixture
def broken(tmp_path):
    folder = tmp_path / "runs"
    write(folder / "a.jsonl", [logs.run(run_id="first"), {"messages": 7}, logs.run(run_id="second")])
    (folder / "b.json").write_text(json.dumps(logs.atif())[:-40])
    write(folder / "c.json", [{"messages": [{"role": "user"}], "success": "maybe"}, logs.run(run_id="third")])
    return folder


def test_any_other_damage_is_an_error_that_offers_the_way_round(broken, caplog):
    with pytest.raises(InputError, match=r"a\.jsonl:2: .*--skip-broken"):
        list(read_runs(broken))
    assert [run.run_id for run in read_runs(broken, skip_broken=True)] == ["first", "second", "third"]
    assert [message.partition(": ")[0].rpartition("/")[2] for message in caplog.messages] == [
        "a.jsonl:2",
        "b.json:1",
        "c.json:1",
    ]


@pytest.mark.parametrize("command", [["replay"], ["analyze"], ["export", "rewards", "--out", "out.jsonl"]])
def test_commands_skip_broken_files_and_name_unknown_tools_once(
    broken, quick_cli, command, caplog, monkeypatch
):
    monkeypatch.chdir(broken.parent)
    messages = [
        logs.said("assistant", "", tool_calls=[{"function": {"name": "find_part", "arguments": "{}"}}])
    ]
    write(broken / "d.jsonl", [{"messages": messages}] * 2)
    done = quick_cli(*command, broken, "--skip-broken", "--json")
    assert (done.returncode, caplog.text.count("passed over")) == (0, 3)
    assert caplog.text.count("tools: {find_part: search}\nirreversible: [find_part]\n") == 1


def test_replay_does_not_warn_of_irreversible_tools_and_its_advice_keeps_them(
    tmp_path, quick_cli, caplog, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("pay_out", "find_part"):
        messages = [logs.said("assistant", "", tool_calls=[logs.call("1", "x", name=name)])]
        write(tmp_path / f"{name}.jsonl", [{"messages": messages}])
    (tmp_path / "policy.yaml").write_text("irreversible: [pay_*]")
    quick_cli("replay", "pay_out.jsonl", "find_part.jsonl", "--policy", "policy.yaml")
    assert "in 1 run, most calls" in caplog.text
    assert 'irreversible: ["pay_*", find_part]' in caplog.text


def test_tools_that_have_a_kind_are_not_warned_of(tmp_path, caplog):
    messages = [logs.said("assistant", "", tool_calls=[logs.call("1", "x", name="lookup")])]
    list(
        read_runs(write(tmp_path / "a.jsonl", [{"messages": messages}, logs.run()]), tools={"lookup": "read"})
    )
    assert not caplog.messages
