import json

import pytest
from made_up_runs import made_up, write_runs

from guardrail.monitor.classifier import load_classifier


@pytest.fixture
def run(tmp_path, monkeypatch, quick_cli):
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "runs.jsonl", made_up(80))

    def command(line):
        done = quick_cli(*line.split())
        return done.returncode, done.stdout, done.stderr

    return command


def test_a_trained_file_is_calibrated_and_evaluated(run):
    code, out, _ = run("train runs.jsonl --out mine.json")
    assert (code, "Better than step count" in out) == (0, True)
    code, out, _ = run("calibrate runs.jsonl --classifier mine.json --out mine.json --false-alarms 5% --json")
    assert json.loads(out)["threshold"] == load_classifier("mine.json").threshold(0.05)
    code, out, _ = run("evaluate runs.jsonl --classifier mine.json")
    for part in ("step count", "six classic", "OpenHands", "Gemini CLI", "Reliability", "Uncalibrated"):
        assert part in out
    scores = json.loads(run("evaluate runs.jsonl --classifier mine.json --json")[1])["scores"]
    assert scores["classifier"]["mean"]["auroc_end"]["low"] > 0.6


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train runs.jsonl --out runs.jsonl", "will not be overwritten"),
        ("train runs.jsonl --out .", "names a folder"),
        ("calibrate runs.jsonl --out runs.jsonl/c.json", "cannot be written"),
        ("calibrate runs.jsonl --out c.json --false-alarms ten", "such as 0.1 or 10%"),
        ("calibrate runs.jsonl --out c.json --false-alarms 10", "between 0 and 1"),
        ("calibrate runs.jsonl --out c.json --false-alarms 1%", "at least 99"),
        ("evaluate runs.jsonl --classifier runs.jsonl", "not a classifier file"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(run, tmp_path, line, cause):
    before = (tmp_path / "runs.jsonl").read_bytes()
    code, out, error = run(line)
    assert (code, out, cause in error) == (2, "", True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
