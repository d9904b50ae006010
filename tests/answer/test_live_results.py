"""The figures published for the live model are those of its committed results."""

from pathlib import Path

import pytest

from guardrail.experiments.results.answer import answer
from guardrail.experiments.store import Store

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/benchmarks.md").read_text()


def trials(name):
    return [row.trial for row in Store(ROOT / f"benchmarks/live/{name}.results").rows.values()]


def points(interval):
    return f"{interval.value * 100:+.1f}", f"({interval.low * 100:+.1f} to {interval.high * 100:+.1f})"


@pytest.fixture(scope="module")
def live():
    return answer(trials("experiment"), control="control", primary="fork")


def test_every_arm_is_published_as_it_came_out(live):
    assert {arm.trials for arm in live.arms.values()} == {244}
    against = {
        c.arm: f"{' '.join(points(c.difference))} | {c.token_change.value:+.0%} | "
        f"{c.recovered} | {c.disrupted}"
        for c in live.comparisons
    }
    for name, arm in live.arms.items():
        cells = f" {against[name]} " if name in against else " | | | "
        passed = f"{arm.passes} ({arm.success.value:.1%})"
        assert f"| `{name}` | {passed} |{cells}| {arm.tokens_per_solved:,.0f} |" in PAGE


def test_the_fork_is_also_set_against_plain_retries():
    both = [trial for trial in trials("experiment") if trial.arm in ("fork", "retries")]
    (comparison,) = answer(both, control="retries").comparisons
    assert " points ".join(points(comparison.difference)) in PAGE


def test_no_task_served_both_to_tune_and_to_measure():
    measured = {trial.task for trial in trials("experiment")}
    tuned = {trial.task for trial in trials("development") + trials("tuning")}
    assert (len(measured), len(tuned), measured & tuned) == (122, 42, set())
