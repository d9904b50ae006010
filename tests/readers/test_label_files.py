import json
from pathlib import Path

import pytest
from readers import logs
from readers.logs import write

from guardrail.errors import InputError
from guardrail.trajectory.readers import labels, read_labels, read_runs


@pytest.fixture
def sheet(tmp_path):
    def sheet(content):
        (tmp_path / "labels").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "labels"

    return sheet


@pytest.fixture
def runs(tmp_path):
    names = [("a", "t1", 0), ("b", "t1", 1), ("c", "t2", 0)]
    lines = [logs.run(run_id=run, task_id=task, trial=trial, success=None) for run, task, trial in names]
    return write(tmp_path / "runs.jsonl", [*lines, logs.run(run_id="d", task_id="t3", success=True)])


def verdicts(runs, labels):
    return [run.success for run in read_runs([runs], labels)]


@pytest.mark.parametrize(
    "content",
    [
        "run_id,success\na,true\nb,false\nc,\n",
        "\ufeffRun ID;Passed\r\na;TRUE\r\nb;FALSE\r\n;\r\n",
        "sep=;\nrun_id;reward\na;1,0\nb;0,0\n",
        "instance_id\tresolved\ra\tyes\rb\tno\r",
        'Nightly results\n\nnote, run_id, success\n"two\nlines, too", a , pass\n,b,"false"\n',
        '"task_id";"run_id";"success"\n"t";"a";"1"\n"task_id";"run_id";"success"\n"t";"b";"0"\n"t";"b";"0"',
        "a,pass\nb,fail\n",
        '{"resolved_ids": ["a"], "unresolved_ids": ["b"], "error_ids": ["c"], "incomplete_ids": ["d"]}',
        '\ufeff{\r\n"resolved": ["a"],\r\n"unresolved_ids": [], "empty_patch_ids": ["b"]}',
        '{"a": {"resolved": true}, "b": {"resolved": false}}',
    ],
)
def test_sheets_and_reports_give_the_same_verdicts(sheet, content):
    assert read_labels(sheet(content)) == {"a": True, "b": False}


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("run_id,success\na,true\n\nb,partly\n", 4, '"partly" is not a label'),
        ("run_id,success\na,true\na,false\n", 3, "both as a pass and as a failure"),
        ("run_id,success\n,true\n", 2, "no id"),
        ("run_id,success\na,0,5\n", 2, "more than the header's 2 cells"),
        ('run_id,success,note\na,1,"open\nb,0,\n', 2, "check its quotes"),
        ("run_id,label,result\na,1,0\n", 1, "more than one column"),
        ("run_id,success\né,1\n".encode("cp1252"), 2, "save it as CSV UTF-8"),
        ("run_id,score\na,1\n", None, "with columns run_id (or task_id) and success"),
        ("run_id,success\n", None, "holds no labels"),
        ("", None, "is empty"),
        (b"PK\x03\x04\x14\0", None, "save the sheet as CSV"),
        ('{"resolved_ids": ["a"],\n oops}', 2, "broken JSON"),
        (json.dumps(logs.run()), 1, "not a SWE-bench report"),
    ],
)
def test_labels_in_doubt_are_refused_with_the_cause(sheet, content, line, cause):
    with pytest.raises(InputError) as refusal:
        read_labels(sheet(content))
    assert cause in refusal.value.cause
    assert refusal.value.line == line


def test_labels_past_the_size_limit_are_refused(sheet):
    with pytest.raises(InputError, match="limit of 32 MB"):
        read_labels(sheet(bytes(labels.MAX_BYTES + 1)))


def test_a_run_that_the_labels_leave_out_is_not_a_failure(sheet, runs, caplog):
    assert verdicts(runs, sheet("run_id,success\nb,true\n")) == [None, True, None, True]
    assert not caplog.messages


def test_labels_override_the_verdict_in_a_log(sheet, runs):
    assert verdicts(runs, sheet("run_id,success\nd,false\n"))[-1] is False


def test_a_task_and_a_trial_name_one_run(sheet, runs):
    assert verdicts(runs, sheet("task_id,trial,success\nt1,0,0\nt1,1,1\n")) == [False, True, None, True]


def test_one_verdict_for_several_trials_is_warned_of(sheet, runs, caplog):
    assert verdicts(runs, sheet("task_id,success\nt1,0\n")) == [False, False, None, True]
    assert '2 runs took the one label of "t1"' in caplog.text


def test_labels_that_fit_no_run_are_warned_of(sheet, runs, caplog):
    assert verdicts(runs, sheet("run_id,success\nz,0\n")) == [None, None, None, True]
    assert 'no run has any of these ids, such as "z"' in caplog.text


def test_a_report_of_passes_alone_makes_no_failures(sheet, runs, caplog):
    assert verdicts(runs, sheet('{"resolved": ["t2"]}')) == [None, None, True, True]
    assert "has no unresolved_ids" in caplog.text


def test_the_consoles_labels_open_with_or_without_a_version_and_a_newer_one_is_refused(tmp_path):
    assert read_labels(Path(__file__).parents[1] / "formats/1-added/labels.json") == {"a": True, "b": False}
    (tmp_path / "labels.json").write_text('{"a": true}')
    assert read_labels(tmp_path / "labels.json") == {"a": True}
    (tmp_path / "labels.json").write_text('{"guardrail_labels": 2}')
    with pytest.raises(InputError, match="needs a newer guardrail"):
        read_labels(tmp_path / "labels.json")
