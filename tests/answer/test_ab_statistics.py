import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from guardrail.experiments.statistics import (
    ByTask,
    critical,
    detectable_effect,
    paired_difference,
    rate,
    relative_change,
)

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "ab_simulation.py"))
WORLDS, World = SIMULATION["WORLDS"], SIMULATION["World"]
Z = critical()


def tasks(passes, trials=1):
    return ByTask(np.array(passes, float), np.full(len(passes), float(trials)))


@pytest.mark.parametrize("name", ["120 tasks × 3", "5 tasks × 10, always fires", "holdout, 100 runs"])
def test_identical_arms_are_called_different_in_at_most_six_percent_of_experiments(name):
    assert replace(WORLDS[name], effect=0).called_different(1000) <= 0.06


@pytest.mark.parametrize(
    ("name", "at_most"),
    [("120 tasks × 3", 0.97), ("5 tasks × 10, always fires", 1), ("120 tasks × 3, 2% firing", 1)],
)
def test_intervals_cover_a_planted_effect(name, at_most):
    assert 0.935 <= WORLDS[name].covered(1000) <= at_most


def test_the_effect_that_a_dry_run_names_is_found_about_four_times_in_five():
    effect = detectable_effect(120, 3).effect
    assert 0.72 <= World(120, 3, effect=effect).called_different(400) <= 0.88


@pytest.mark.parametrize("passes", [0, 1, 7, 20])
def test_a_rate_of_single_trials_has_wilsons_interval(passes):
    found = rate(tasks([1] * passes + [0] * (20 - passes)), Z)
    assert (found.low, found.high) == pytest.approx(
        binomtest(passes, 20).proportion_ci(method="wilson"), abs=1e-6
    )


@pytest.mark.parametrize(("recovered", "disrupted"), [(12, 2), (4, 0), (3, 0), (9, 3), (10, 3), (11, 3)])
def test_single_pairs_differ_when_mcnemars_test_says_so(recovered, disrupted):
    arm, control = [1] * recovered + [0] * disrupted + [1] * 30, [0] * recovered + [1] * disrupted + [1] * 30
    significant = (recovered - disrupted) / (recovered + disrupted) ** 0.5 > Z
    assert (paired_difference(tasks(arm), tasks(control), Z).low > 0) == significant


def test_copies_of_a_trial_do_not_narrow_the_interval():
    arm, control = np.array([1, 1, 1, 0] * 5), np.array([1, 0, 1, 0] * 5)
    once = paired_difference(tasks(arm), tasks(control), Z)
    copied = paired_difference(tasks(arm * 50, 50), tasks(control * 50, 50), Z)
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


def test_pairs_that_all_agree_still_leave_room_for_an_effect():
    found = paired_difference(tasks([1, 0] * 10), tasks([1, 0] * 10), Z)
    assert (found.low, found.value, found.high) == pytest.approx((-0.161, 0, 0.161), abs=1e-3)


def test_a_change_in_tokens_that_is_the_same_in_every_task_is_certain():
    found = relative_change(tasks([50, 500, 5000]), tasks([100, 1000, 10000]))
    assert (found.low, found.value, found.high) == pytest.approx((-0.5, -0.5, -0.5))


def test_more_tasks_and_pairing_detect_less_and_more_arms_need_more():
    usual = detectable_effect(120, 3).effect
    assert detectable_effect(480, 3).effect < usual < detectable_effect(120, 3, comparisons=5).effect
    assert usual < detectable_effect(120, 3, firing=None).effect


def test_a_tiny_experiment_is_told_that_it_can_detect_nothing():
    assert "over 100 points" in str(detectable_effect(3, 1))
    assert "fires in 20% of runs cannot do that much" in str(detectable_effect(10, 1))
