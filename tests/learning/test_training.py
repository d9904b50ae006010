import dataclasses

import pytest
from made_up_runs import made_up, transcript
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from guardrail import Guard, InputError
from guardrail.learning import train
from guardrail.learning.examples import to_example
from guardrail.monitor.classifier import fold_of, load_classifier
from guardrail.replay import replay

RUNS = made_up(100)


@pytest.fixture(scope="module")
def trained():
    return train(RUNS)


def test_a_hundred_runs_teach_what_the_shipped_model_lacks(trained):
    assert [sentence.split(":")[0] for sentence in trained.conclusion] == [
        "Better than default (before)",
        "Better than step count",
    ]
    guard = Guard("observe", classifier=trained.classifier)
    riskiest = max(made_up(20, seed=1), key=lambda run: replay(guard, run).risk[-1])
    words = trained.classifier.model.words
    assert max(words, key=words.get) == "gloomy"
    assert "gloomy" in str(riskiest.messages)


def test_training_keeps_what_the_shipped_model_knew(trained):
    assert trained.classifier.model.words.keys() >= load_classifier("default").model.words.keys()
    assert trained.classifier.model.features["futile_edits"] > 0.3
    assert trained.classifier.calibrated_on == ("m1",)


def test_runs_with_no_signal_show_no_gain():
    assert train(made_up(100, tell=None)).conclusion[0].startswith("No gain: ")


def test_training_again_on_the_same_runs_shows_no_gain():
    first = train(RUNS, from_scratch=True).classifier
    assert (
        train(RUNS, first, from_scratch=True).conclusion[0].startswith("No gain shown over trained (before)")
    )


def test_few_runs_are_called_too_few_and_fewer_are_refused():
    assert train(RUNS[:24]).conclusion[0].startswith("Too little data")
    with pytest.raises(InputError, match="too little data to train"):
        train(RUNS[:6])
    with pytest.raises(InputError, match="more tasks"):
        train(made_up(40, repeats=40))


def test_an_unlabelled_run_is_never_a_failure():
    runs = [run if run.success else dataclasses.replace(run, success=None) for run in RUNS]
    with pytest.raises(InputError, match=r"0 failing runs.* left out: no label"):
        train(runs)


def test_nothing_of_a_fold_reaches_the_model_that_scores_it(trained):
    spoilt = {"success": False, "messages": transcript("Zebra crossing.")}
    runs = [dataclasses.replace(run, **spoilt) if fold_of(run.task_id) == 0 else run for run in RUNS]
    folds = train(runs).classifier.folds
    assert folds[0].model == trained.classifier.folds[0].model
    assert "zebra" in folds[1].model.words


def test_each_task_has_a_classifier_that_never_saw_it(trained):
    seen, new = RUNS[0], made_up(1, seed=9)[0]
    whole = trained.classifier
    assert [whole.without(run.task_id) for run in (seen, new)] == [whole.folds[fold_of(seen.task_id)], whole]


def test_training_scores_a_run_exactly_as_a_live_guard_does(trained):
    live = replay(Guard("observe", classifier=trained.classifier), RUNS[0]).risk
    assert to_example(RUNS[0], 0).risks(trained.classifier.model).tolist() == list(live)


def test_a_users_estimator_is_trained_calibrated_and_used(tmp_path):
    runs = made_up(80, tell="perhaps possibly unclear")
    found = train(runs, estimator=DecisionTreeClassifier(max_depth=2, random_state=0))
    assert found.scores["trained"].mean["auroc_end"].value > 0.75
    assert len(found.classifier.peaks) == sum(run.success for run in runs)
    wrapped, bare = (
        Guard("observe", classifier=c) for c in (found.classifier, found.classifier.model.fitted)
    )
    assert replay(wrapped, runs[0]).risk == replay(bare, runs[0]).risk
    with pytest.raises(InputError, match="only numbers"):
        found.classifier.save(tmp_path / "c.json")
    with pytest.raises(InputError, match="predict_proba"):
        train(runs, estimator=LinearSVC())
