"""The demo tells its story from real runs."""

import json
import re

import pytest

from guardrail import Guard, Policy, demo
from guardrail.demo.shop import FILES, TASKS, create
from guardrail.trajectory.readers import read_runs


def test_it_tells_the_story_in_order_on_one_screen_and_leaves_nothing_behind(cli, tmp_path):
    ran = cli(
        "demo", cwd=tmp_path, env={"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": "/usr/bin:/bin"}
    )
    assert (ran.returncode, ran.stderr, list(tmp_path.iterdir())) == (0, "", [])
    story = (
        "models are scripted",
        "do: [nudge, {retry: {model: strong}}]",
        "Done. Prices now have commas.",
        "test_csv_export passed before, and fails now",
        "Sends the answer back",
        "test_csv_export passed before, and fails now",
        "Undoes the edits to export.py and money.py. Retries on strong.",
        "strong  edits",
        "No test broke.",
        "Task 4 cost more with the policy",
    )
    assert re.search(".*".join(map(re.escape, story)), ran.stdout, re.DOTALL), ran.stdout
    rows = re.findall(r"(\d) of 4 +(\d) of 4 +\$([\d.]+)", ran.stdout)
    assert [row[:2] for row in rows] == [("4", "3"), ("4", "4"), ("4", "4")]
    cheap, strong, guarded = (float(row[2]) for row in rows)
    assert 0 < cheap < guarded < strong
    lines = ran.stdout.splitlines()
    assert len(lines) <= 42
    assert max(map(len, lines)) <= 80


def test_its_totals_are_those_of_its_journals(quick_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("guardrail.cli.demo.TASKS", TASKS[-2:])  # an easy one, and the one that is retried
    shown = json.loads(quick_cli("demo", "--json", "--journal", tmp_path).stdout)
    runs = list(read_runs(tmp_path))
    for name, policy in {"unguarded": "cheap-alone", "strong": "strong-alone", "guarded": "demo"}.items():
        own = [run for run in runs if run.guarded.policy == policy]
        assert shown[name]["cost"] == pytest.approx(sum(run.cost for run in own))
        assert shown[name]["steps"] == sum(len(run.guarded.steps) for run in own)
        assert shown[name]["success"] == all(run.success for run in own)
    assert [made["action"] for made in shown["guarded"]["interventions"]] == ["nudge", "retry"]
    # The failed attempt is paid for, on top of all that the strong model takes alone.
    cost = {name: shown[name]["tasks"]["commas"]["cost"] for name in ("unguarded", "strong", "guarded")}
    assert cost["guarded"] > cost["unguarded"] + cost["strong"]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.id)
def test_an_untouched_project_solves_no_task(task, tmp_path):
    assert not demo.is_solved(task, create(tmp_path / "shop"))


def test_the_strong_model_starts_from_the_original_files(tmp_path):
    result = demo.run_task(demo.guards()["guarded"], TASKS[-1], tmp_path / "shop")
    reads = [step.calls[0].result for model, step in result.steps if model == "strong" and step.calls]
    assert reads == [FILES["money.py"], "Edited.", FILES["export.py"], "Edited."]
    assert result.solved


def test_the_task_stays_broken_if_the_policy_only_nudges(tmp_path):
    policy = Policy.load(demo.POLICY)
    rule = policy.rules[0].model_copy(update={"times": 1})
    result = demo.run_task(Guard(policy.model_copy(update={"rules": (rule,)})), TASKS[-1], tmp_path / "shop")
    assert ({model for model, _ in result.steps}, result.solved) == ({"cheap"}, False)
