"""Each model's threshold follows its own runs in the project. The models are scripted."""

import json
import random
from pathlib import Path

import pytest
from scripts import TASK, bash, guard_with, play, rule

from guardrail.monitor.self_calibration import PastRun, calibration_from
from guardrail.workspace.home import home


def by_length(features):
    return features["length"] / 100


def run_of(guard, steps, folder, model="m", success=None):
    run, _ = play(guard, [*(bash(f"ls {n}") for n in range(steps - 1)), "Done."], folder, model=model)
    if success is not None:
        run.label(success=success)
    return run


@pytest.fixture
def guard():
    return guard_with(classifier=by_length, false_alarms=0.25)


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


def test_other_models_other_weights_and_damaged_lines_do_not_count(guard, tmp_path):
    other_weights = guard_with(classifier=lambda features: 0.5)
    for _ in range(3):
        run_of(guard, 2, tmp_path, model="openai/other")
        run_of(other_weights, 2, tmp_path)
    for record in (home() / "calibration").iterdir():
        record.write_text('{"format": 2, "entry": "a", "peak": 0.5}\n{"form\n' + record.read_text())
    assert run_of(guard, 2, tmp_path).calibration.runs == 0
    assert run_of(guard, 2, tmp_path, model="other").calibration.basis == "all runs"


def test_each_model_of_a_run_has_its_own_threshold(guard, tmp_path):
    for _ in range(3):
        run_of(guard, 2, tmp_path, model="strong")
    switching = guard_with(
        rule({"step": 3}, {"switch_model": "strong"}),
        classifier=by_length,
        false_alarms=0.25,
    )
    assert run_of(switching, 5, tmp_path).reading.alarm


def test_a_resumed_run_keeps_its_threshold(guard, tmp_path):
    for _ in range(3):
        run_of(guard, 2, tmp_path)
    with guard.watch(tmp_path, model="m", history=[TASK]) as run:
        state = json.loads(json.dumps(run.state()))
    run_of(guard, 9, tmp_path)
    assert guard.resume(state).calibration == run.calibration


def test_with_the_key_off_past_runs_change_nothing_and_none_is_recorded(tmp_path):
    guard = guard_with(classifier=by_length, false_alarms=0.25, self_calibrate=False)
    assert {run_of(guard, 2, tmp_path).calibration.threshold for _ in range(5)} == {0.75}
    assert not (home() / "calibration").exists()


def test_each_project_has_its_own_threshold_which_its_subfolders_share(guard, tmp_path):
    for folder in ("one/.git", "one/src", "two"):
        (tmp_path / folder).mkdir(parents=True)
    for _ in range(3):
        run_of(guard, 2, tmp_path / "one")
    assert [run_of(guard, 2, tmp_path / name).calibration.runs for name in ("one/src", "two")] == [3, 0]


def test_a_step_that_was_undone_still_counts_towards_the_peak(tmp_path):
    undoing = rule({"step": 4}, {"rollback": {"to": "start"}})
    guard = guard_with(undoing, classifier=by_length, false_alarms=0.5, files="none")
    run_of(guard, 5, tmp_path)
    assert run_of(guard, 2, tmp_path).calibration.threshold == 0.04


def test_a_record_of_format_1_opens_and_a_long_one_is_cut_back(guard, tmp_path):
    run_of(guard, 2, tmp_path)
    (record,) = (home() / "calibration").iterdir()
    record.write_text((Path(__file__).parents[1] / "formats/1-added/calibration.jsonl").read_text() * 200)
    found = run_of(guard, 2, tmp_path).calibration
    assert (found.basis, found.threshold, len(record.read_text().splitlines())) == ("passing runs", 0.4, 5)


@pytest.mark.parametrize("stops", [False, True])
def test_the_rate_holds_in_order_of_arrival_even_if_an_alarm_stops_the_run(stops):
    chance, past, alarms = random.Random(0), [], []
    for _ in range(1500):
        peak, threshold = chance.random(), calibration_from(reversed(past), 0.1, 0.6).threshold
        alarms.append(peak > threshold)
        stopped = stops and alarms[-1]
        past.append(PastRun(peak, not stopped, stopped))
    assert 0.07 < sum(alarms[50:]) / len(alarms[50:]) < 0.13
