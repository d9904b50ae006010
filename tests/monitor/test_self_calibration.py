"""With `self_calibrate`, each model's threshold follows its own journals. The models are scripted."""

import gzip
import json
import random

import pytest
from scripts import TASK, bash, guard_with, play, rule

from guardrail import Guard
from guardrail.monitor.self_calibration import PastRun, calibration_from
from guardrail.rules.policy import Policy


def by_length(features):
    return features["length"] / 100


def run_of(guard, steps, folder, model="m", success=None):
    run, _ = play(guard, [*(bash(f"ls {n}") for n in range(steps - 1)), "Done."], journal=folder, model=model)
    if success is not None:
        run.label(success=success)
    return run


@pytest.fixture
def guard():
    return guard_with(classifier=by_length, self_calibrate=True, false_alarms=0.25)


def test_the_threshold_comes_from_all_runs_and_then_from_those_that_passed(guard, tmp_path):
    runs = [run_of(guard, steps, tmp_path) for steps in (2, 3, 4, 9)]
    assert [run.calibration.basis for run in runs] == ["classifier"] * 3 + ["all runs"]
    assert [run.reading.alarm for run in runs] == [False, False, False, True]
    assert "25% of all this model's runs" in runs[-1].calibration.promise
    assert run_of(guard, 5, tmp_path).calibration.threshold == 0.09
    for run in runs[:3]:
        run.label(success=True)
    last = run_of(guard, 5, tmp_path)
    assert (last.calibration.basis, last.calibration.threshold, last.reading.alarm) == (
        "passing runs",
        0.04,
        True,
    )


def test_other_models_other_weights_and_damaged_journals_do_not_count(guard, tmp_path):
    other_weights = guard_with(classifier=lambda features: 0.5)
    for _ in range(3):
        run_of(guard, 2, tmp_path, model="openai/other")
        run_of(other_weights, 2, tmp_path)
    (tmp_path / "torn.jsonl.gz").write_bytes(gzip.compress(b'{"guardrail_journal": 1, "cl'))
    assert run_of(guard, 2, tmp_path).calibration.runs == 0
    assert run_of(guard, 2, tmp_path, model="other").calibration.basis == "all runs"


def test_each_model_of_a_run_has_its_own_threshold(guard, tmp_path):
    for _ in range(3):
        run_of(guard, 2, tmp_path, model="strong")
    switching = guard_with(
        rule({"step": 3}, {"switch_model": "strong"}),
        classifier=by_length,
        self_calibrate=True,
        false_alarms=0.25,
    )
    assert run_of(switching, 5, tmp_path).reading.alarm


def test_a_resumed_run_keeps_its_threshold(guard, tmp_path):
    for _ in range(3):
        run_of(guard, 2, tmp_path)
    with guard.watch(journal=tmp_path, model="m", history=[TASK]) as run:
        state = json.loads(json.dumps(run.state()))
    run_of(guard, 9, tmp_path)
    assert guard.resume(state).calibration == run.calibration


def test_without_the_key_journals_change_nothing(tmp_path):
    guard = guard_with(classifier=by_length, false_alarms=0.25)
    assert {run_of(guard, 2, tmp_path).calibration.threshold for _ in range(5)} == {0.75}
    assert [Policy.load(name).self_calibrate for name in ("default", "nudge", "verify", "ladder")] == [
        0,
        0,
        1,
        1,
    ]
    assert Guard("default").watch().calibration.basis == "classifier"


@pytest.mark.parametrize("stops", [False, True])
def test_the_rate_holds_in_order_of_arrival_even_if_an_alarm_stops_the_run(stops):
    chance, past, alarms = random.Random(0), [], []
    for _ in range(1500):
        peak, threshold = chance.random(), calibration_from(reversed(past), 0.1, 0.6).threshold
        alarms.append(peak > threshold)
        stopped = stops and alarms[-1]
        past.append(PastRun(peak, not stopped, stopped))
    assert 0.07 < sum(alarms[50:]) / len(alarms[50:]) < 0.13
