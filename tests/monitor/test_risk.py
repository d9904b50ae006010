import dataclasses
import itertools
import pickle
import subprocess
import sys

import pytest
from made_up_runs import FAILS, PASSES, edit, transcript

from guardrail import Guard, InputError
from guardrail.monitor.classifier import SHIPPED, load_classifier
from guardrail.monitor.monitor import Monitor
from guardrail.replay import replay
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import spans, to_steps

OPENING = [("I will read the code.", "cat src/a.py", "x = 1"), ("Now the tests.", "pytest", FAILS.format(1))]
CLEAN = [*OPENING, edit(2, "The value is wrong."), ("Verify the fix.", "pytest", PASSES), "Fixed."]
FLOUNDERING = OPENING + [
    step
    for n in range(5)
    for step in (edit(n, "Maybe this one."), ("Let me try again.", "pytest", FAILS.format(n)))
]


def readings(steps, classifier="default", final=None):
    monitor = Monitor(load_classifier(classifier))
    return [monitor.observe(step, final) for step in to_steps(transcript(*steps))]


@pytest.mark.parametrize("name", SHIPPED)
def test_a_clean_run_never_alarms(name):
    assert not any(reading.alarm for reading in readings(CLEAN, name))


def test_a_floundering_run_alarms_and_says_why():
    seen = readings(FLOUNDERING)
    assert not any(reading.alarm for reading in seen[:4])
    assert seen[-1].alarm
    assert seen[-1].reasons[0] == "the same failure came back after an edit 5 times"


@pytest.mark.parametrize("name", SHIPPED)
def test_reasons_are_counts_of_what_happened_and_never_of_what_did_not(name):
    searches = [("", f"grep -r word{n} .", "a.py:1") for n in range(2)]
    assert readings(searches, name)[-1].reasons == ("2 of 2 calls searched",)
    assert readings(OPENING[:1], name)[-1].reasons == ()


def test_a_run_that_keeps_repeating_a_call_is_a_loop_and_its_risk_rises():
    seen = readings(OPENING[:1] + OPENING[1:] * 8)
    assert "loop" in seen[-1].symptoms
    assert seen[-1].risk > seen[2].risk + 0.1


def test_reasons_are_those_of_their_own_step_however_late_they_are_asked_for():
    wordy = [*FLOUNDERING, ("To see how related parts might be handled or included.", "ls", "a")]
    assert readings(wordy)[-2].reasons == readings(FLOUNDERING)[-1].reasons


def test_a_hosts_word_on_what_is_final_does_not_move_the_risk():
    assert [r.risk for r in readings(CLEAN, final=True)] == [r.risk for r in readings(CLEAN, final=False)]


@pytest.mark.parametrize("file", ["train/coding/mini-gpt-5", "train/tools/tau-airline-gpt-4o"])
def test_a_truncated_run_with_other_ids_and_label_has_the_same_risks(shared, file):
    guard = Guard("observe")
    for run in itertools.islice(read_runs([shared / "corpus" / f"{file}.jsonl.zst"]), 4):
        whole, parts = list(replay(guard, run).risk), spans(run.messages)
        for steps in range(1, len(parts)):
            messages = [message for span in parts[: steps + 1] for message in span.messages]
            blind = {"run_id": "x", "task_id": "y", "success": not run.success, "patch": None}
            cut = dataclasses.replace(run, messages=messages, **blind)
            assert list(replay(guard, cut).risk) == whole[:steps]


def test_any_callable_is_a_classifier():
    seen = readings(CLEAN, lambda features: min(1, features["length"] / 4))
    assert [(r.risk, r.alarm) for r in seen[2:4]] == [(0.75, False), (1, True)]


@pytest.mark.parametrize("risk", [float("nan"), 1.5, -1])
def test_a_callable_that_returns_no_risk_is_named_as_the_fault(risk):
    with pytest.raises(InputError, match="from 0 to 1"):
        readings(CLEAN, lambda features: risk)


def test_a_classifier_survives_pickling():
    copy = pickle.loads(pickle.dumps(load_classifier("default")))
    assert readings(FLOUNDERING, copy) == readings(FLOUNDERING)


def test_scoring_imports_no_numerical_library():
    code = (
        "import sys, guardrail; guardrail.Guard().watch().step([{'role': 'assistant', 'content': 'Done.'}]);"
        "print({'numpy', 'scipy', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
