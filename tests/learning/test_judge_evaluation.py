"""`guardrail evaluate --judge`, against a scripted model over loopback."""

import json
import os
import shutil
from pathlib import Path

import pytest

from guardrail import Guard, InputError
from guardrail.learning import evaluate_judge
from guardrail.testing import Provider
from guardrail.trajectory.readers import read_runs


def write_runs(file):
    answers = [(False, "I gave up.")] * 3 + [(False, "Done."), (True, "I gave up.")] + [(True, "Done.")] * 4
    lines = [
        {
            "run_id": str(n),
            "task_id": str(n),
            "success": success,
            "messages": [{"role": "user", "content": f"Task {n}."}, {"role": "assistant", "content": answer}],
        }
        for n, (success, answer) in enumerate([*answers, (None, "Unlabelled.")])
    ]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_judges_rates_are_measured_and_its_replies_cached(tmp_path, quick_cli, monkeypatch):
    write_runs(tmp_path / "runs.jsonl")
    with Provider(
        lambda messages: f"VERDICT: {'reject' if 'gave up' in str(messages) else 'accept'}"
    ) as provider:
        arguments = ("evaluate", tmp_path / "runs.jsonl", "--judge", "openai:gpt-5-mini")
        monkeypatch.setenv("OPENAI_BASE_URL", provider.openai_url)
        found = json.loads(quick_cli(*arguments, "--json").stdout)
        shown = quick_cli(*arguments).stdout
        assert len(provider.model.seen) == 9
    assert (found["caught"]["judge"]["value"], found["false_alarms"]["judge"]["value"]) == (0.75, 0.2)
    assert found["cost_per_run"] > 0
    assert "rejected 75% of 4 failing runs, and 20% of 5 passing ones" in shown
    assert "Replies from the cache: 9" in shown and "1 run left out: no label" in shown


def test_cached_replies_of_each_format_are_read_and_a_later_format_is_refused(tmp_path, monkeypatch):
    write_runs(tmp_path / "runs.jsonl")
    runs = list(read_runs([tmp_path / "runs.jsonl"]))
    guard = Guard({"judge": "openai:gpt-5-mini"})
    with Provider(lambda messages: "VERDICT: accept") as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.openai_url)
        evaluate_judge(runs, guard)
    files = list(Path(os.environ["GUARDRAIL_HOME"], "judge").iterdir())
    for sample in ("1.json", "2.json"):
        for file in files:
            shutil.copy(Path(__file__).parents[1] / "formats/judge-cache" / sample, file)
        found = evaluate_judge(runs, guard)
        assert (found.cached, found.caught["judge"].value) == (9, 1)
        assert found.cost_per_run == pytest.approx(0.00027)
    files[0].write_text('{"format": 3}')
    with pytest.raises(InputError, match="needs a newer guardrail"):
        evaluate_judge(runs, guard)
