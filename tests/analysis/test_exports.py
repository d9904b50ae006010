import csv
import json
from dataclasses import replace

import pytest
from made_runs import made, parting, saved

from guardrail import Guard
from guardrail.analysis import export_dpo, export_rewards
from guardrail.replay import replay


def asking(command):
    function = {"name": "bash", "arguments": {"command": command}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_a_pair_is_the_shared_context_and_the_two_steps_after_it(dialect):
    good = made(["ls", "cat right.py"], True, "good", dialect=dialect)
    bad = made(["ls", "cat wrong.py"], False, "bad", dialect=dialect)
    bad.messages = json.loads(json.dumps(bad.messages).replace("_1_0", "_other"))
    assert list(export_dpo([bad, good])) == [
        {
            "prompt": [
                {"role": "user", "content": "Fix the fault."},
                asking("ls"),
                {"role": "tool", "name": "bash", "content": "output of ls"},
            ],
            "chosen": [asking("cat right.py")],
            "rejected": [asking("cat wrong.py")],
            "context": "exact",
            "significant": False,
            "task_id": "task",
            "chosen_run": "good",
            "chosen_step": 2,
            "rejected_run": "bad",
            "rejected_step": 2,
        }
    ]


def test_a_context_that_differs_by_a_word_is_only_aligned():
    runs = [
        made([("Look.", "ls", "a"), "cat right.py"], True),
        made([("See.", "ls", "a"), "cat wrong.py"], False),
    ]
    (pair,) = export_dpo(runs)
    assert (pair["context"], pair["prompt"][1]["content"]) == ("aligned", "Look.")
    assert list(export_dpo(runs, exact=True)) == []


def test_runs_that_part_only_in_what_they_write_still_give_a_pair():
    (pair,) = export_dpo([made(["ls"], True, answer="It is 4."), made(["ls"], False, answer="It is 5.")])
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("It is 4.", "It is 5.")


def test_repeats_of_a_pair_are_written_once():
    assert [pair["significant"] for pair in export_dpo(parting())] == [True]


def test_no_pair_comes_from_equal_unlabelled_or_unrelated_runs():
    runs = [
        made(["ls"], True),
        made(["ls"], False),
        made(["pwd"], None),
        made(["env"], False, task_id="other"),
    ]
    assert list(export_dpo(runs)) == []


def test_rewards_are_the_falls_in_the_risk_that_replay_gives():
    run = made(["ls", ("Maybe.", "pytest", "1 failed"), "sed -i s/a/b/ a.py", ("", "pytest", "1 passed")])
    risk, rows = replay(Guard("observe"), run).risk, list(export_rewards([run]))
    assert [row["risk"] for row in rows] == risk
    assert [row["reward"] for row in rows] == [0, *(risk[i] - risk[i + 1] for i in range(4))]
    assert len(set(risk)) > 1


def test_a_spreadsheet_gets_text_for_text_and_numbers_for_numbers(tmp_path, quick_cli):
    path = saved(tmp_path / "runs.jsonl", [replace(parting()[0], run_id='=SUM(1,"2")', task_id="@a\x1b[2J")])
    assert json.loads(quick_cli("export", "rewards", path, "--out", tmp_path / "r.csv", "--json").stdout) == {
        "steps": 5
    }
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert (rows[0]["run_id"], rows[0]["task_id"]) == ('\'=SUM(1,"2")', "'@a\\x1b[2J")
    assert [float(row["reward"]) for row in rows] == [row["reward"] for row in export_rewards(path)]


def test_a_failed_export_leaves_the_old_file_and_an_input_is_never_replaced(tmp_path, quick_cli):
    path, out = saved(tmp_path / "runs.jsonl", parting()), tmp_path / "out.jsonl"
    before = path.read_text()
    assert quick_cli("export", "dpo", tmp_path, "--out", path).returncode == 2
    assert path.read_text() == before
    path.write_text(before + "{broken\n" + before)
    out.write_text("old")
    failed = quick_cli("export", "rewards", path, "--out", out)
    assert (failed.returncode, out.read_text(), len(list(tmp_path.iterdir()))) == (2, "old", 2)
    assert failed.stderr.startswith(f"{path}:11:")
