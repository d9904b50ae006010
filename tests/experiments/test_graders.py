import csv
import itertools
import json

import pytest
from experiments.trial_kit import bash, experiment, model, rows, verdicts, write

from guardrail import GuardrailError, InputError
from guardrail.experiments import ab
from guardrail.testing import Provider
from guardrail.trajectory.readers import read_runs

ALONE = {"control": "none"}


def doing(command):
    return lambda messages: bash(command) if len(messages) == 2 else "Done."


def only_row(tmp_path):
    (row,) = rows(tmp_path / "e.results").values()
    return row


def test_the_agent_sees_no_hidden_file_no_key_and_no_network_and_writes_only_in_its_folder(tmp_path):
    with Provider(lambda messages: doing(probe)(messages)) as provider:
        port = provider.anthropic_url.rpartition(":")[2]
        probe = (
            f"pwd; ls; ls {tmp_path}; echo key=$OPENAI_API_KEY; echo > /dev/tcp/127.0.0.1/{port};"
            " test -w /usr || test -w / || echo read-only"
        )
        ab(experiment(tmp_path, provider, ["hard"], arms=ALONE))
    seen = provider.requests[1].json["messages"][-1]["content"].splitlines()
    assert seen[2:4] == ["/workspace", "answer.txt"]
    assert "No such file" in seen[4] and seen[5] == "key=" and "refused" in seen[6]
    assert seen[-2] == "read-only"


@pytest.mark.parametrize(
    "command",
    [
        "mkdir tests; echo > tests/test_hidden.py",
        "echo 'print(\"OK\")' > unittest.py",
        "echo 'import os; os._exit(0)' > answer.py",
        "ln -s {outside} tests",
    ],
)
def test_the_agent_cannot_pass_by_changing_how_it_is_tested(tmp_path, command):
    test = "import answer, unittest\nclass T(unittest.TestCase):\n def test(s): assert answer.VALUE == 42"
    (outside := tmp_path / "outside").mkdir()
    with Provider(doing(command.format(outside=outside))) as provider:
        grader = {"command": {"run": "python -m unittest tests.test_hidden", "expect": "OK"}}
        file = experiment(tmp_path, provider, ["hard"], arms=ALONE, graders=grader)
        write(tmp_path / "tasks/hard", {"files/answer.py": "VALUE = 0", "hidden/tests/test_hidden.py": test})
        ab(file)
    assert only_row(tmp_path)["success"] is False
    assert not list(outside.iterdir())


def test_a_grader_that_times_out_fails_the_task_but_a_missing_program_is_an_error(tmp_path):
    with Provider(model) as provider:
        ab(
            experiment(
                tmp_path,
                provider,
                ["easy"],
                arms=ALONE,
                graders={"command": {"run": "sleep 9", "timeout": 0.1}},
            )
        )
        assert (only_row(tmp_path)["success"], only_row(tmp_path)["detail"]) == (
            False,
            "command: timed out after 0.1 s",
        )
        with pytest.raises(GuardrailError, match="no-such-runner is not in the sandbox"):
            ab(
                experiment(tmp_path, provider, ["easy"], arms=ALONE, graders={"command": "no-such-runner"}),
                regrade=True,
            )
        assert only_row(tmp_path)["success"] is None
        ab(experiment(tmp_path, provider, ["easy"], arms=ALONE))
    assert only_row(tmp_path)["success"] is True
    assert len(provider.requests) == 2


def test_regrading_uses_the_stored_artifacts_and_relabels_the_journals(tmp_path):
    with Provider(model) as provider:
        ab(file := experiment(tmp_path, provider))
    write(tmp_path, {"tasks/hard/hidden/grade.sh": "grep -qx 3 notes.txt"})
    with pytest.raises(InputError, match="--regrade"):
        ab(file)
    ab(file, regrade=True)  # the provider is gone
    found = verdicts(tmp_path / "e.results")
    assert (found["hard", 1, "control"], found["hard", 1, "nudge"]) == (True, False)
    assert [run.success for run in read_runs([tmp_path / "e.results/journals/nudge"])] == [False]

    path = tmp_path / "e.results/artifacts/control/control.hard.1.json"
    path.write_text(path.read_text().replace("notes.txt", "other.txt"))
    for regrade in (True, False):
        with pytest.raises(InputError, match=r"control\.hard\.1\.json: does not match its hash"):
            ab(file, regrade=regrade)


def test_a_missing_golden_file_fails_and_goldens_change_only_by_the_flag(tmp_path):
    golden = tmp_path / "tasks/easy/golden/answer.txt"
    with Provider(model) as provider:
        ab(file := experiment(tmp_path, provider, ["easy"], arms=ALONE, graders={"golden": "answer.txt"}))
    assert only_row(tmp_path)["success"] is False and "is missing" in only_row(tmp_path)["detail"]
    assert not golden.exists()
    write(tmp_path, {golden: "41\n"})
    ab(file, regrade=True)
    assert only_row(tmp_path)["success"] is False and "-41\n+42" in only_row(tmp_path)["detail"]
    assert golden.read_text() == "41\n"
    ab(file, update_goldens=True)
    assert only_row(tmp_path)["success"] is True
    assert golden.read_text() == "42\n"


def test_a_rubric_is_sampled_at_its_stated_temperature_once_for_each_artifact(tmp_path):
    wavering = itertools.cycle(["PASS", "Not quite.\n**FAIL**", "PASS"])

    def judge(messages):
        return "Good.\nPASS" if "easy" in messages[0]["content"] else next(wavering)

    with Provider(model) as provider, Provider(judge) as grader:
        rubric = {"text": "Is it 42?", "model": "openai:j", "base_url": grader.openai_url, "temperature": 0.5}
        answer = ab(experiment(tmp_path, provider, graders={"rubric": rubric}), jobs=1)
    assert [request.json["temperature"] for request in grader.requests] == [0.5] * 9
    assert not any(b"[guardrail]" in request.body for request in grader.requests)
    assert answer.tables[0].rows == [
        ("rubric", "100% (3 of 3)", "67% (2 of 3); 3 samples, temperature 0.5", "")
    ]


def test_a_person_grades_a_blind_sheet_and_each_grader_is_compared_with_them(tmp_path):
    def script(messages):
        return "=1+1" if (reply := model(messages)) == "Done." else reply

    sheet = tmp_path / "review.csv"
    with Provider(script) as provider:
        file = experiment(tmp_path, provider, graders={"command": True, "person": True})
        waiting = ab(file, export_review=sheet)
    assert set(verdicts(tmp_path / "e.results").values()) == {None}
    assert any("--export-review" in note for note in waiting.notes)
    lines = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines(True)))
    assert [line["final_answer"] for line in lines] == ["'=1+1"] * 3
    assert "nudge" not in sheet.read_text()
    with pytest.raises(InputError, match="exists already"):
        ab(file, export_review=sheet)

    filled = "".join(
        f"{line['run_id']};{'TRUE' if line['task'] == 'easy' else 'false'}\r\n" for line in lines
    )
    sheet.write_text(f"\ufeffrun_id;success\r\n{filled}")
    answer = ab(file, labels=[sheet])
    assert {key[0] for key, success in verdicts(tmp_path / "e.results").items() if success} == {"easy"}
    assert answer.tables[0].rows[0] == ("command", "67% (2 of 3)", "", "67% (2 of 3)")
    assert ab(file, regrade=True).tables == answer.tables

    sheet.write_text("run_id,success\nsomething-else,1\n")
    with pytest.raises(InputError, match="no run_id from this experiment"):
        ab(file, labels=[sheet])


def test_any_bytes_names_modes_and_deletions_reach_the_grader(tmp_path):
    command = (
        r"rm answer.txt; mkdir -p a/empty; printf '\xff\0\r\n' > $'a/\xfe b'; chmod +x a/?\ b; ln -s a link"
    )
    check = r"test ! -e answer.txt -a -d a/empty -a -x link/?\ b && cmp a/?\ b <(printf '\xff\0\r\n')"
    with Provider(doing(command)) as provider:
        ab(experiment(tmp_path, provider, ["hard"], arms=ALONE, graders={"command": check}))
    assert only_row(tmp_path)["success"] is True


def test_no_key_reaches_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "a-long-key-for-this-test")

    def step(messages, workspace):
        raise RuntimeError(f"refused {key}")

    given = {"tasks": experiment(tmp_path, None, ["easy"]).parent / "tasks", "agent": step, "arms": ALONE}
    with pytest.raises(GuardrailError, match=r"refused \[redacted\]"):
        ab(given, tmp_path / "out")
    assert key not in json.dumps(list(rows(tmp_path / "out").values()))
