"""A classifier: a model of the risk of failure, and the thresholds that turn its risk into an alarm."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.monitor.classifier_file import FORMAT, Stored, StoredModel, Training, read, write
from guardrail.monitor.features import FEATURES
from guardrail.monitor.thresholds import conformal, runs_needed
from guardrail.monitor.weights import Weights
from guardrail.util.log import logger

SHIPPED = ("default", "tools")
FOLDS = 5
RiskFunction = Callable[[Mapping[str, float]], float]  # a step's features in, a risk from 0 to 1 out
Model = Weights | RiskFunction


@dataclass(frozen=True)
class Classifier:
    name: str
    model: Model = field(repr=False)
    peaks: tuple[float, ...] = field(default=(), repr=False)  # held-out passing runs' highest risks, rising
    calibrated_on: tuple[str, ...] = ()  # the language models behind those runs
    training: Training = field(default=Training(), repr=False)
    folds: tuple["Classifier", ...] = field(default=(), repr=False)  # itself, less one fold of tasks each

    def threshold(self, false_alarms: float) -> float:
        """The risk that at most this share of passing runs ever exceeds (split conformal)."""
        if not self.peaks:
            return 1 - false_alarms
        if false_alarms and len(self.peaks) < runs_needed(false_alarms):
            _warn_silent(self.name, len(self.peaks), false_alarms)
        return conformal(self.peaks, false_alarms)

    def knows(self, model: str | None) -> bool:
        """Whether the thresholds were set on runs of this language model, as far as anyone can tell."""
        return not model or not self.calibrated_on or bare_name(model) in map(bare_name, self.calibrated_on)

    def trained_on(self, task_id: str | None) -> bool:
        return task_id is not None and task_key(task_id) in self.training.tasks

    def without(self, task_id: str | None) -> "Classifier":
        """This classifier, as it would be had it never seen the task."""
        return self.folds[fold_of(task_id)] if task_id and self.folds and self.trained_on(task_id) else self

    @cached_property
    def identity(self) -> str:
        """The name, and after `@` a digest that is equal for equal weights, whatever the thresholds."""
        if not isinstance(self.model, Weights):
            return self.name
        return f"{self.name}@{zlib.crc32(json.dumps(asdict(self.model), sort_keys=True).encode()):08x}"

    def save(self, path: str | os.PathLike[str]) -> None:
        whole, folds = _calibrated(self), tuple(map(_calibrated, self.folds))
        write(Stored(FORMAT, self.name, self.calibrated_on, self.training, whole, folds), Path(path))


@dataclass(frozen=True, slots=True)
class Estimator:
    """A fitted scikit-learn classifier, with failure as class 1 and a column for each of FEATURES."""

    fitted: Any

    def __call__(self, features: Mapping[str, float]) -> float:
        return float(self.fitted.predict_proba([[features[name] for name in FEATURES]])[0][1])


Source = str | os.PathLike[str] | Classifier | RiskFunction


def load_classifier(source: Source) -> Classifier:
    """Load a classifier.

    Args:
        source: A shipped name, a file, a function from the features to a risk, or a fitted estimator.
    """
    if isinstance(source, Classifier):
        return source
    if hasattr(source, "predict_proba"):
        if getattr(source, "n_features_in_", None) != len(FEATURES):
            raise InputError("this estimator is not fitted to guardrail's features: use learning.train")
        return Classifier(type(source).__name__, Estimator(source))
    if callable(source):
        return Classifier(getattr(source, "__name__", type(source).__name__), source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a classifier is a name, a path or a callable, not {type(source).__name__}")
    if source in SHIPPED:
        return _shipped(str(source))
    if Path(source).is_file():
        return _open(Path(source))
    if Path(source).suffix or Path(source).exists():
        raise InputError("no such classifier file", source)
    raise InputError(unknown("classifier", os.fspath(source), SHIPPED))


def _open(path: Path) -> Classifier:
    stored = read(path)
    if len(stored.folds) not in (0, FOLDS):
        raise InputError(f"a classifier has {FOLDS} folds or none, not {len(stored.folds)}", path)

    def build(part: StoredModel, **rest: Any) -> Classifier:
        return Classifier(stored.name, part.weights, tuple(sorted(part.peaks)), stored.calibrated_on, **rest)

    return build(stored.whole, training=stored.trained_on, folds=tuple(map(build, stored.folds)))


def task_key(task_id: str) -> int:
    return zlib.crc32(task_id.encode(errors="replace"))


def fold_of(task_id: str) -> int:
    return task_key(task_id) // 10 % FOLDS


@lru_cache
def _shipped(name: str) -> Classifier:
    return _open(Path(str(resources.files("guardrail.classifiers") / f"{name}.json")))


def _calibrated(classifier: Classifier) -> StoredModel:
    if not isinstance(classifier.model, Weights):
        raise InputError(f"{classifier.name} is code, and a classifier file holds only numbers: pickle it")
    return StoredModel(classifier.model, classifier.peaks)


def bare_name(model: str) -> str:
    """A model's name without its provider: `openai:gpt-5` and `openai/gpt-5` are `gpt-5`."""
    return model.lower().rpartition("/")[2].removeprefix("openai:").removeprefix("anthropic:")


@lru_cache
def _warn_silent(name: str, runs: int, false_alarms: float) -> None:
    needed = runs_needed(false_alarms)
    logger().warning(
        f"the alarm is off: false_alarms {false_alarms:g} needs {needed} calibration runs, not {runs}",
        classifier=name,
    )
