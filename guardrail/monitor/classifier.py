"""A classifier: a model of the risk of failure, and the thresholds that turn its risk into an alarm.

Its file is versioned JSON, which runs no code when it is loaded. Format 1 has, beside `format` and `name`:
    whole.weights: `bias`; `features` and `words`, each with its weight; and `typical`, the feature levels
        that reasons compare with.
    whole.peaks: The highest risk of each calibration run, from which any threshold follows.
    folds: The same for five models, each fitted without the tasks of one fold, `crc32(task_id) // 10 % 5`.
    calibrated_on: Names of language models. A guard that uses the risk warns once of each other model.
    trained_on: See `Training`.
"""

import json
import math
import operator
import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from guardrail.errors import InputError, too_new, unknown
from guardrail.monitor.features import FEATURES, facts
from guardrail.util.files import write_atomically
from guardrail.util.log import logger

FORMAT = 1
LARGEST = 50_000_000  # bytes in a file
SHIPPED = ("default", "tools")
FOLDS = 5
EXTRA_TERMS = 30  # added to the count, so that the first few words do not weigh as much as a whole vocabulary
DIGITS = 4
MOST_REASONS = 3
SLIGHT_RISE = 0.02  # in log odds; a fact that raises the risk less is no reason
_SLACK = 1e-9  # 0.1 * 30 must count as 3


@dataclass(frozen=True, slots=True)
class Weights:
    """Log odds = bias + sum of weight * log(1 + feature) + sum of the used words' weights * word_scale."""

    bias: float = 0.0
    features: dict[str, float] = field(default_factory=dict)
    typical: dict[str, float] = field(default_factory=dict)  # mean of log(1 + feature): where reasons start
    words: dict[str, float] = field(default_factory=dict)

    def reasons(self, features: Mapping[str, float], counts: Sequence[Any]) -> tuple[str, ...]:
        """The few facts about a run that raise its risk most above a typical run's."""
        raised = {
            name: weight * (math.log1p(features[name]) - self.typical.get(name, 0))
            for name, weight in self.features.items()
        }
        ranked = [(sum(raised.get(name, 0) for name in names), fact) for names, fact in facts(counts).items()]
        ranked.sort(reverse=True)
        return tuple(fact for rise, fact in ranked[:MOST_REASONS] if rise > SLIGHT_RISE)

    def plus(self, other: "Weights", times: float) -> "Weights":
        """The weights whose log odds are these ones' plus so many times the other's."""

        def added(ours: dict[str, float], theirs: dict[str, float]) -> dict[str, float]:
            sums = {key: ours.get(key, 0) + times * theirs.get(key, 0) for key in ours | theirs}
            return {key: round(total, DIGITS) for key, total in sums.items()}

        bias = round(self.bias + times * other.bias, DIGITS)
        features = added(self.features, other.features)
        words = added(self.words, other.words)
        return Weights(bias, features, other.typical | self.typical, words)


def word_scale(terms_used: int) -> float:
    return 1 / math.sqrt(terms_used + EXTRA_TERMS)


class Score:
    """The running score of one run."""

    def __init__(self, weights: Weights):
        self._weights = weights
        self._word_sum = 0.0
        self._terms_used = 0

    def add(self, features: Mapping[str, float], new_terms: Collection[str]) -> float:
        """The risk after one more step."""
        weights = self._weights
        # `fsum` gives the same sum in any order, and a set's order differs between processes.
        self._word_sum += math.fsum(filter(None, map(weights.words.get, new_terms)))
        self._terms_used += len(new_terms)
        odds = weights.bias + self._word_sum * word_scale(self._terms_used)
        levels = map(math.log1p, map(features.__getitem__, weights.features))
        odds += sum(map(operator.mul, weights.features.values(), levels))
        return 1 / (1 + math.exp(-max(odds, -50.0)))


def runs_needed(false_alarms: float) -> int:
    """The fewest runs that can promise this rate."""
    return max(1, math.ceil(1 / false_alarms - _SLACK) - 1)


def conformal(peaks: Sequence[float], false_alarms: float) -> float:
    """From runs' highest risks, in rising order. With too few of them it is 1, which no risk exceeds."""
    allowed = math.floor((len(peaks) + 1) * false_alarms + _SLACK)
    if allowed > len(peaks):
        return 0.0
    return peaks[-allowed] if allowed else 1.0


@dataclass(frozen=True, slots=True)
class Training:
    """What the weights were fitted to, those that they started from included."""

    runs: int = 0
    passed: int = 0
    models: tuple[str, ...] = ()
    started_from: str | None = None
    tasks: frozenset[int] = frozenset()  # checksums of their ids


@dataclass(frozen=True, slots=True)
class StoredModel:
    weights: Weights
    peaks: tuple[Annotated[float, Field(ge=0, le=1)], ...]


@dataclass(frozen=True, slots=True)
class Stored:
    __pydantic_config__ = ConfigDict(allow_inf_nan=False, extra="forbid")

    format: int
    name: str
    calibrated_on: tuple[str, ...]
    trained_on: Training
    whole: StoredModel
    folds: tuple[StoredModel, ...] = ()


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
            _warn_alarm_off(self.name, len(self.peaks), false_alarms)
        return conformal(self.peaks, false_alarms)

    def knows(self, model: str | None) -> bool:
        """Whether the thresholds were set on runs of this language model, as far as anyone can tell."""
        return not model or not self.calibrated_on or bare_name(model) in map(bare_name, self.calibrated_on)

    def trained_on(self, task_id: str | None) -> bool:
        return task_id is not None and task_key(task_id) in self.training.tasks

    def without(self, task_id: str | None) -> "Classifier":
        """This classifier, as it would be had it never seen the task."""
        if task_id and self.folds and self.trained_on(task_id):
            return self.folds[fold_of(task_id)]
        return self

    @cached_property
    def identity(self) -> str:
        """The name, and after `@` a digest that is equal for equal weights, whatever the thresholds."""
        if not isinstance(self.model, Weights):
            return self.name
        return f"{self.name}@{zlib.crc32(json.dumps(asdict(self.model), sort_keys=True).encode()):08x}"

    def save(self, path: str | os.PathLike[str]) -> None:
        models = []
        for part in (self, *self.folds):
            if not isinstance(part.model, Weights):
                raise InputError(f"{part.name} is code, and a classifier file holds only numbers: pickle it")
            models.append(StoredModel(part.model, part.peaks))
        stored = Stored(FORMAT, self.name, self.calibrated_on, self.training, models[0], tuple(models[1:]))
        text = json.dumps(asdict(stored), default=sorted, allow_nan=False, separators=(",", ":"))
        try:
            write_atomically(Path(path), f"{text}\n".encode())
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}", Path(path)) from None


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
        return _read_file(Path(source))
    if Path(source).suffix or Path(source).exists():
        raise InputError("no such classifier file", source)
    raise InputError(unknown("classifier", os.fspath(source), SHIPPED))


def _read_file(path: Path) -> Classifier:
    if path.stat().st_size > LARGEST:
        raise InputError(f"a classifier file may hold {LARGEST // 10**6} MB at most", path)
    try:
        data = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(f"not a classifier file: {error.msg}", path, error.lineno) from None
    except (ValueError, RecursionError):
        raise InputError("not a classifier file: it is not plain JSON", path) from None
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise InputError("not a classifier file: it states no format", path)
    if version > FORMAT:
        raise InputError(too_new(version, FORMAT), path)
    try:
        stored = TypeAdapter(Stored).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", path) from None
    for part in (stored.whole, *stored.folds):
        for name in part.weights.features.keys() - FEATURES.keys():
            raise InputError(unknown("feature", name, FEATURES), path)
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
    return _read_file(Path(str(resources.files("guardrail.classifiers") / f"{name}.json")))


def bare_name(model: str) -> str:
    """A model's name without its provider: `openai:gpt-5` and `openai/gpt-5` are `gpt-5`."""
    return model.lower().rpartition("/")[2].removeprefix("openai:").removeprefix("anthropic:")


@lru_cache
def _warn_alarm_off(name: str, runs: int, false_alarms: float) -> None:
    needed = runs_needed(false_alarms)
    logger().warning(
        f"the alarm is off: false_alarms {false_alarms:g} needs {needed} calibration runs, not {runs}",
        classifier=name,
    )
