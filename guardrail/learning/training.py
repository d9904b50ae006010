"""Fit a classifier to an agent's runs, and say whether that was worth it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from guardrail.errors import InputError
from guardrail.learning.calibration import Peak, with_thresholds
from guardrail.learning.examples import RunFeatures, Tally, Tools, labelled_examples, require_outcomes
from guardrail.learning.figures import ENOUGH, STEP_COUNT, ScorerComparison, Scores, estimate, step_counts
from guardrail.learning.fit import fit, fit_estimator, fit_folds
from guardrail.monitor.classifier import (
    Classifier,
    Model,
    Source,
    Training,
    Weights,
    load_classifier,
    task_key,
)
from guardrail.trajectory.recorded import RecordedRun

FEWEST = 5  # passing runs, and failing runs
TRAINED = "trained"


@dataclass(frozen=True, slots=True)
class Trained:
    classifier: Classifier
    scores: dict[str, Scores]  # of the new classifier out of fold, of the one before it, and of step count
    conclusion: tuple[str, ...]  # the comparison, in sentences
    notes: tuple[str, ...]


def train(
    runs: Iterable[RecordedRun],
    classifier: Source = "default",
    *,
    from_scratch: bool = False,
    estimator: Any = None,
    name: str = TRAINED,
    tools: Tools = None,
) -> Trained:
    """Fit a classifier to labelled runs, and compare it out of fold with the one before it.

    Args:
        runs: Labelled runs, as `read_runs` gives them.
        classifier: The classifier to start from and to compare with.
        from_scratch: Compare with `classifier`, but do not start from its weights.
        estimator: A scikit-learn classifier with `predict_proba`, to fit in place of the built-in model.
        name: The name of the new classifier.
        tools: The kinds of your own tools, as in a policy's `tools`.
    """
    before = load_classifier(classifier)
    earlier = Training()
    started_from = None
    if not from_scratch and estimator is None:
        if not isinstance(before.model, Weights):
            raise InputError(f"{before.name} has no weights to start from: pass from_scratch=True")
        earlier = before.training
        started_from = before.identity
    if estimator is not None and not hasattr(estimator, "predict_proba"):
        raise InputError(f"{type(estimator).__name__} has no predict_proba, so it gives no risk")
    tally = Tally()
    examples = labelled_examples(runs, tally, tools)
    require_outcomes(examples, FEWEST, "train", tally)
    if len({example.fold for example in examples}) < 2:
        raise InputError("too little data to train: folds are split by task, and these runs need more tasks")

    def fitter(some: Sequence[RunFeatures], fold: int | None) -> Model:
        if estimator is not None:
            return fit_estimator(some, estimator)
        if from_scratch:
            return fit(some)
        origin = before.folds[fold] if before.folds and fold is not None else before
        assert isinstance(origin.model, Weights)
        return fit(some, origin.model)

    folds = fit_folds(examples, fitter)
    curves = [example.risks(folds[example.fold]) for example in examples]
    peaks = [Peak.of(e, curve.max()) for e, curve in zip(examples, curves, strict=True) if e.success]
    parts = tuple(Classifier(name, model) for model in folds)
    training = Training(
        runs=len(examples),
        passed=len(peaks),
        models=tuple(sorted({example.model or "" for example in examples}.union(earlier.models))),
        started_from=started_from,
        tasks=earlier.tasks | {task_key(example.task) for example in examples},
    )
    fitted = Classifier(name, fitter(examples, None), training=training, folds=parts)

    comparison = ScorerComparison(examples)
    rival = f"{before.name} (before)"
    comparison.add(TRAINED, curves)
    comparison.add(rival, [example.risks(before.without(example.task).model) for example in examples])
    comparison.add(STEP_COUNT, step_counts(examples), probability=False)
    notes = (*tally.notes(), *comparison.notes())
    return Trained(with_thresholds(fitted, peaks), comparison.scores(), _conclusion(comparison, rival), notes)


def _conclusion(comparison: ScorerComparison, rival: str) -> tuple[str, ...]:
    failed = int(comparison.failed.sum())
    passed = len(comparison.failed) - failed
    if min(failed, passed) < ENOUGH:
        return (
            f"Too little data to tell whether training helped: {passed} passing and {failed} failing runs,"
            f" and it takes {ENOUGH} of each. `guardrail calibrate` needs fewer.",
        )
    if (own := estimate(comparison.means[TRAINED]["auroc_end"])) and own.low <= 0.5:
        return ("No gain: on these runs the trained classifier does no better than chance.",)
    sentences = []
    for other in (rival, STEP_COUNT):
        if gain := estimate(comparison.means[TRAINED]["auroc_end"] - comparison.means[other]["auroc_end"]):
            word = "No gain shown over"
            if gain.low > 0:
                word = "Better than"
            elif gain.high < 0:
                word = "Worse than"
            interval = f"95% interval {gain.low:+.2f} to {gain.high:+.2f}"
            sentences.append(f"{word} {other}: AUROC at the end {gain.value:+.2f} ({interval}).")
    return tuple(sentences)
