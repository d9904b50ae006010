"""Fit weights to runs. The vocabulary and the scales come from those runs alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from scipy.special import expit

from guardrail.analysis.statistics import Floats
from guardrail.learning.examples import RunFeatures, by_agent
from guardrail.monitor.classifier import DIGITS, FOLDS, Estimator, Model, Weights, word_scale
from guardrail.monitor.features import FEATURES

# The features that a model has weights for. The rest are there for rules and for analysis.
WEIGHED = (
    *("length", "handed_in", "hedging", "recent_hedging", "confidence"),
    *("searches", "search_share", "long_outputs"),
    *("errors", "errors_in_a_row", "repeated_calls", "repeats_in_a_row"),
    *("rewrites", "branches_written", "guards_written", "tested", "check_failed", "futile_edits"),
)
# Signs of a stuck run. Few training runs show them, and the usual penalty would shrink them to nothing.
RARE = ("futile_edits", "repeats_in_a_row")
NO_WEIGHTS = Weights()

PENALTY = 3.0  # on the squared word weights, in units of runs
FEATURE_SCALE = 0.09  # of a standardised feature beside a word: the smaller, the harder it is penalised
RARE_SCALE = 2.0  # of the rare features, which are not standardised
FREE = 10.0  # the scale of a column that is hardly penalised
TRUST = 100.0  # the strength, in runs, of the prior that the starting weights are right as they are
PREFIXES = 4  # each run is a row at a quarter, a half, three quarters and all of its length
FULL_WEIGHT_RUNS = 30  # runs of each outcome, beyond which an agent weighs no more
FEWEST_TASKS = 8  # that use a term, for it to get a weight
FEWEST_PROJECTS = 4
MOST_TERMS = 3000

Fitter = Callable[[Sequence[RunFeatures], int], Model]  # from the runs outside a fold, and that fold's number


def fit(
    examples: Sequence[RunFeatures],
    start: Weights = NO_WEIGHTS,
    names: Sequence[str] = WEIGHED,
    words: bool = True,
) -> Weights:
    """A multiple of `start`, plus what these runs add to it."""
    failed = np.repeat([not example.success for example in examples], PREFIXES)
    if len(set(failed)) < 2:
        return start
    weight = np.repeat(run_weights(examples), PREFIXES) / PREFIXES
    logs = np.log1p(feature_rows(examples))
    typical = np.average(logs, axis=0, weights=weight)
    logs -= typical
    spread = np.sqrt(np.average(logs**2, axis=0, weights=weight))
    scale = np.where(np.isin(list(FEATURES), RARE), RARE_SCALE, FEATURE_SCALE / (spread + 0.02))
    scale[~np.isin(list(FEATURES), names)] = 0
    learned = vocabulary(examples) if words else []
    terms = list(dict.fromkeys([*learned, *start.words]))
    said = word_rows(examples, terms)
    start_slopes = np.array([start.features.get(name, 0) for name in FEATURES])
    start_odds = logs @ start_slopes + said @ np.array([start.words.get(term, 0) for term in terms])
    rows = sparse.hstack([sparse.csr_matrix(logs * scale), said[:, : len(learned)]])
    intercept, times, rest = _solve(start_odds, rows, failed, weight)
    slopes = rest[: len(FEATURES)] * scale
    bias = intercept - (slopes + times * start_slopes) @ typical
    kept = [name for name in FEATURES if name in names or name in start.features]
    features = {name: slope for name, slope in zip(FEATURES, slopes.tolist(), strict=True) if name in kept}
    means = {name: round(mean, DIGITS) for name, mean in zip(FEATURES, typical.tolist(), strict=True)}
    word_weights = dict(zip(learned, rest[len(FEATURES) :].tolist(), strict=True))
    own = Weights(float(bias), features, {name: means[name] for name in kept}, word_weights)
    return own.plus(replace(start, bias=0.0), times)


def _solve(start_odds: Floats, rows: Any, failed: Any, weight: Floats) -> tuple[float, float, Floats]:
    """The intercept, the multiple of the start, and the weights of the rows' columns.

    LogisticRegression has no prior but zero. Two made-up rows put one on the multiple: at start odds of 1,
    they fail exactly as often as those odds say.
    """
    from sklearn.linear_model import LogisticRegression  # takes a second, so `--help` must not import it

    free = FREE * np.column_stack([np.ones(len(failed)), start_odds])
    belief = sparse.csr_matrix(([FREE, FREE], ([0, 1], [1, 1])), shape=(2, 2 + rows.shape[1]))
    table = sparse.vstack([sparse.hstack([sparse.csr_matrix(free), rows]), belief]).tocsr()
    model = LogisticRegression(C=1 / PENALTY, fit_intercept=False, solver="newton-cg", tol=1e-6)
    model.fit(table, [*failed, True, False], sample_weight=[*weight, TRUST * expit(1), TRUST * expit(-1)])
    found = model.coef_[0]
    return float(FREE * found[0]), float(FREE * found[1]), found[2:]


def fit_estimator(examples: Sequence[RunFeatures], estimator: Any) -> Estimator:
    """A copy of the user's estimator, fitted to all the features as they are."""
    from sklearn.base import clone
    from sklearn.utils.validation import has_fit_parameter

    failed = np.repeat([int(not example.success) for example in examples], PREFIXES)
    weight = np.repeat(run_weights(examples), PREFIXES)
    options = {"sample_weight": weight} if has_fit_parameter(estimator, "sample_weight") else {}
    return Estimator(clone(estimator).fit(feature_rows(examples), failed, **options))


def prefix_ends(example: RunFeatures) -> list[int]:
    """The index of the last step of each prefix."""
    return [(len(example.features) * part - 1) // PREFIXES for part in range(1, PREFIXES + 1)]


def feature_rows(examples: Sequence[RunFeatures]) -> Floats:
    return np.vstack([example.features[prefix_ends(example)] for example in examples])


def run_weights(examples: Sequence[RunFeatures]) -> Floats:
    """Each agent and each outcome weigh alike, so nothing is gained by telling strong agents from weak ones.

    Repeats of a task say less than new tasks do, and the weights add up to the runs' worth.
    """
    repeats = Counter((example.agent, example.task) for example in examples)
    worth = np.array([repeats[example.agent, example.task] ** -0.5 for example in examples])
    passed = np.array([bool(example.success) for example in examples])
    weights = np.zeros(len(examples))
    for places in map(np.array, by_agent(examples).values()):
        sides = places[passed[places]], places[~passed[places]]
        total = min(FULL_WEIGHT_RUNS, *(worth[side].sum() for side in sides))
        if not total:
            continue
        for side in sides:
            weights[side] = total * worth[side] / worth[side].sum()
    if not weights.any():
        return worth
    return np.asarray(weights * worth.sum() / weights.sum())


def vocabulary(examples: Sequence[RunFeatures]) -> list[str]:
    """Terms that many tasks of several projects share. None is part of a task id, as repositories are."""
    by_task: defaultdict[str, set[str]] = defaultdict(set)
    by_project: defaultdict[str, set[str]] = defaultdict(set)
    for example in examples:
        by_task[example.task].update(*example.terms)
    for task, used in by_task.items():
        by_project[task.rstrip("0123456789-_#")] |= used
    tasks, projects = (Counter(chain.from_iterable(group.values())) for group in (by_task, by_project))
    spread = min(FEWEST_PROJECTS, len(by_project) // 2)
    names = {name for project in by_project for name in re.findall("[a-z]{2,}", project.lower())}
    kept = [
        term
        for term, count in tasks.items()
        if count >= FEWEST_TASKS and projects[term] >= spread and names.isdisjoint(term.split())
    ]
    return sorted(sorted(kept, key=lambda term: (-tasks[term], term))[:MOST_TERMS])


def word_rows(examples: Sequence[RunFeatures], terms: Sequence[str]) -> sparse.csr_matrix:
    """A row a prefix: the terms used so far, scaled as a live score scales them."""
    column = {term: place for place, term in enumerate(terms)}
    columns = []
    scales = []
    for example in examples:
        known: list[int] = []
        used = 0
        done = 0
        for end in prefix_ends(example):
            new = list(chain.from_iterable(example.terms[done : end + 1]))
            known += [column[term] for term in column.keys() & new]
            used += len(new)
            done = end + 1
            columns.append(np.sort(np.array(known, dtype=np.int32)))
            scales.append(word_scale(used))
    sizes = list(map(len, columns))
    parts = np.repeat(scales, sizes), np.concatenate(columns), np.cumsum([0, *sizes])
    return sparse.csr_matrix(parts, shape=(len(sizes), len(terms)))


def fit_folds(examples: Sequence[RunFeatures], fitter: Fitter) -> list[Model]:
    """For each fold, a model of the other folds. Threads share the runs, so memory stays flat."""
    jobs = (delayed(fitter)([e for e in examples if e.fold != fold], fold) for fold in range(FOLDS))
    return list(Parallel(n_jobs=-1, prefer="threads")(jobs))
