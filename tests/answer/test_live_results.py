"""The figures published for the live models are those of their committed results."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from guardrail import Policy
from guardrail.experiments.answer import answer
from guardrail.experiments.store import Store
from guardrail.tuning import tune

ROOT = Path(__file__).parents[2]
LIVE = ROOT / "benchmarks/live"
PAGE = (ROOT / "docs/measurements.md").read_text()


def trials(name):
    return [row.trial for row in Store(LIVE / f"{name}.results").rows.values()]


def points(interval):
    return f"{interval.value * 100:+.1f}", f"({interval.low * 100:+.1f} to {interval.high * 100:+.1f})"


def has_row(arm, ending):
    return any(line.startswith(f"| `{arm}` |") and line.endswith(ending) for line in PAGE.splitlines())


@pytest.fixture(scope="module")
def live():
    return answer(trials("experiment"), control="control", primary="fork")


def test_every_arm_is_published_as_it_came_out(live):
    assert {arm.trials for arm in live.arms.values()} == {244}
    against = {
        c.arm: f" {' '.join(points(c.difference))} | {c.token_change.value:+.0%} |" for c in live.comparisons
    }
    for name, arm in live.arms.items():
        assert has_row(name, f"| {arm.passes} ({arm.success.value:.1%}) |{against.get(name, ' | |')}")


def test_the_fork_is_also_set_against_plain_retries():
    both = [trial for trial in trials("experiment") if trial.arm in ("fork", "retries")]
    (comparison,) = answer(both, control="retries").comparisons
    assert " points ".join(points(comparison.difference)) in PAGE


def test_every_arm_of_the_ladder_is_published_as_it_came_out():
    ladder = answer(trials("ladder"), control="large-alone")
    assert [arm.trials for arm in ladder.arms.values()] == [122] * 6
    for name, arm in ladder.arms.items():
        assert has_row(name, f"| {arm.passes} ({arm.success.value:.1%}) | {arm.cost.mean:.1f} |")
    for comparison in ladder.comparisons:
        if comparison.verdict == "helps":
            assert " ".join(points(comparison.difference)) in PAGE


@pytest.mark.parametrize(("arm", "cached"), [("tuned", False), ("tuned", True), ("cheap-first", False)])
def test_the_comparisons_at_equal_cost_are_published_as_they_came_out(arm, cached):
    script = runpy.run_path(LIVE / "equal_cost.py")
    arms = script["read"](cached)
    passes = sum(trial.success for trial in trials("ladder") if trial.arm == arm)
    assert arms[arm][:, -1, 0].sum() == passes
    lead, change, _ = script["compare"](arms, arm)
    assert script["in_words"](lead, change)[0] in PAGE


def test_the_tuned_policy_is_what_tune_chooses(tmp_path):
    (tmp_path / "tuned.yaml").write_text(tune(LIVE / "outcomes.results/attempts.csv").policy())
    written, committed = (Policy.load(folder / "tuned.yaml") for folder in (tmp_path, LIVE))
    assert (written.model, written.rules) == (committed.model, committed.rules)


def test_the_shell_agent_is_published_as_it_came_out():
    for arm in answer(trials("shell"), control="control").arms.values():
        assert f"solved {arm.passes} of {arm.trials} in both arms" in PAGE


def test_no_task_served_both_to_tune_and_to_measure():
    measured = {trial.task for trial in trials("experiment") + trials("ladder")}
    tuned = {trial.task for trial in trials("development") + trials("tuning") + trials("outcomes")}
    assert (len(measured), len(tuned), measured & tuned) == (122, 42, set())


@pytest.mark.parametrize("name", ["development", "experiment", "ladder", "outcomes", "shell", "tuning"])
def test_every_stored_experiment_gives_its_page_without_its_tasks(name, tmp_path, quick_cli, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    done = quick_cli("ab", LIVE / f"{name}.yaml", "--json", "--html", tmp_path / "page.html")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert sum(arm["passes"] for arm in found["arms"].values()) == sum(t.success for t in trials(name))
    assert len(set(found["descriptions"].values())) == len(found["arms"])
    page = (tmp_path / "page.html").read_text()
    assert "$" not in page and "dollar" not in page
    assert ("processor seconds per solved task" in page) == (name in ("ladder", "outcomes"))
