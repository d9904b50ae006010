import json
import random
from pathlib import Path

import pytest

from guardrail import InputError
from guardrail.cli.reports import show
from guardrail.experiments.answer import answer
from guardrail.experiments.figures import Trial
from guardrail.experiments.gate import Baseline, read_baseline, regressions


def suite(verdicts, regression=(), arm="agent", prefix="t", **options):
    trials = [
        Trial(
            arm,
            f"{prefix}{t}",
            n,
            {"P": True, "F": False}.get(letter),
            kind="regression" if t in regression else "capability",
        )
        for t, word in enumerate(verdicts.split())
        for n, letter in enumerate(word)
    ]
    return answer(trials, control=arm, **options)


def gate(before, now):
    return regressions(
        now, Baseline({name: arm.tasks for name, arm in before.arms.items()}, Path("base.json"))
    )


def test_a_regression_task_that_always_passed_may_not_fail_half_its_trials():
    found = gate(suite("PPP PPP PPP", [0, 1]), suite("PFF PPF FFP", [0, 1]))
    assert "agent: regression task t0 passed 1 of 3 trials, down from 3 of 3." in found
    assert not any("t1" in line or "t2" in line for line in found)


def test_one_capability_task_may_fail_but_the_suite_may_not_sink():
    assert gate(suite("P " * 10), suite("F " + "P " * 9)) == []
    assert gate(suite("P " * 10), suite("F " * 5 + "P " * 5)) == [
        "agent: all tasks together passed 5 of 10 trials, down from 10 of 10 (p = 0.031)."
    ]


def test_an_improvement_passes():
    assert gate(suite("FF " * 10, [0]), suite("PP " * 10, [0])) == []


def test_an_unchanged_agent_seldom_fails_the_gate():
    luck = random.Random(0)

    def run():
        return suite(" ".join("".join("PF"[luck.random() < t / 8] for _ in range(3)) for t in range(8)))

    assert sum(bool(gate(run(), run())) for _ in range(200)) <= 10


def test_tasks_without_a_verdict_or_left_out_do_not_pass_in_silence():
    assert gate(suite("P P"), suite("P ?")) == ["agent: no grade this time, so no proof, for t1."]
    assert gate(suite("P P", [1]), suite("P")) == [
        "agent: regression tasks of the baseline were not run: t1."
    ]


def test_live_traffic_is_gated_although_its_tasks_are_new():
    assert gate(suite("P " * 9, holdouts={}), suite("F " * 9, prefix="new", holdouts={}))


@pytest.mark.parametrize(
    ("other", "cause"), [({"arm": "x"}, "include none of x"), ({"prefix": "x"}, "no task in common")]
)
def test_the_baseline_of_another_experiment_is_refused(other, cause):
    with pytest.raises(InputError, match=cause):
        gate(suite("P"), suite("P", **other))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_json_is_a_baseline_and_a_regression_is_reported(encoding, tmp_path, capsys):
    show(suite("P P", [0]).report(), as_json=True)
    (tmp_path / "base.json").write_text(capsys.readouterr().out, encoding)
    now = suite("F P", [0])
    show(now.report(regressions(now, read_baseline(tmp_path / "base.json"))), True, tmp_path / "a.html")
    assert json.loads(capsys.readouterr().out)["gate"]["passed"] is False
    assert "regression task t0" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "base.json:1: not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "the top level is missing or wrong"),
        ('{"format": 1}', "arms is missing"),
        ('{"format": 2}', "format 2 needs a newer guardrail"),
        (
            '{"format":1,"arms":{"a":{"tasks":{"t":{"passes":3,"trials":2, "kind": "regression"}}}}}',
            "3 passes in 2",
        ),
    ],
    ids=range(6),
)
def test_a_bad_baseline_names_its_fault(content, cause, tmp_path):
    (tmp_path / "base.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_baseline(tmp_path / "base.json")


def test_a_baseline_of_format_1_opens():
    baseline = read_baseline(Path(__file__).parents[1] / "formats" / "1" / "baseline.json")
    assert regressions(suite("PP PF", [0]), baseline) == []
    assert regressions(suite("FF PF", [0]), baseline)
