"""`guardrail evaluate --judge`, against a scripted model over loopback."""

import json

from guardrail.testing import Provider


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
