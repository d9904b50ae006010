"""Fit the model of a second attempt, and measure it out of fold.

python benchmarks/second_attempt.py TRAINING_RUNS [OTHER_RUNS...]
"""

import sys
from collections import defaultdict
from itertools import permutations
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from guardrail.learning.examples import agent_of, to_example
from guardrail.monitor.classifier import FOLDS, fold_of, load_classifier
from guardrail.state.signals import AGREEMENT, Work, inputs
from guardrail.trajectory.readers import read_runs

ENOUGH = 20  # passing runs, and failing runs, with another attempt at their task


class Pairs(NamedTuple):
    """A row for each run and each other run of its agent and task. A run's rows weigh 1 together."""

    agent: np.ndarray
    fold: np.ndarray
    failed: np.ndarray
    weight: np.ndarray
    training: np.ndarray
    table: np.ndarray


def read_pairs(paths: list[str]) -> Pairs:
    classifier, attempts = load_classifier("default"), defaultdict(list)
    for path in paths:
        for number, run in enumerate(read_runs(path)):
            if run.success is not None and run.task_id and (example := to_example(run, number)):
                risk = example.risks(classifier.without(run.task_id).model)[-1]
                attempt = Work(run.patch, None, risk), not run.success, path == paths[0]
                attempts[agent_of(run), run.task_id].append(attempt)
    rows = [
        (agent, fold_of(task), failed, 1 / (len(runs) - 1), training and other_training, inputs(work, other))
        for (agent, task), runs in attempts.items()
        for (work, failed, training), (other, _, other_training) in permutations(runs, 2)
    ]
    return Pairs(*map(np.array, zip(*rows, strict=True)))


def fit(pairs: Pairs, rows: np.ndarray) -> LogisticRegression:
    """As in the classifier, each agent's two outcomes weigh alike."""
    weight = np.zeros(len(rows))
    for agent in set(pairs.agent[rows]):
        sides = [rows & (pairs.agent == agent) & (pairs.failed == failed) for failed in (False, True)]
        size = min(pairs.weight[side].sum() for side in sides)
        for side in sides if size else ():
            weight[side] = pairs.weight[side] * size / pairs.weight[side].sum()
    return LogisticRegression().fit(pairs.table[rows], pairs.failed[rows], sample_weight=weight[rows])


def main(paths: list[str]) -> None:
    pairs = read_pairs(paths)
    whole = fit(pairs, pairs.training)
    print("weights:", np.round([*whole.intercept_, *whole.coef_[0]], 2).tolist(), "\n")
    given = np.zeros(len(pairs.failed))
    for fold in range(FOLDS):
        held_out = pairs.fold == fold
        given[held_out] = fit(pairs, pairs.training & ~held_out).decision_function(pairs.table[held_out])
    agree, figures = pairs.table[:, 2] >= AGREEMENT, []
    print("| Agent | Runs | Alone | Given a second | Pairs that agree | Right if so | Right if not |")
    print("|---|---|---|---|---|---|---|")
    for agent in sorted(set(pairs.agent)):
        own = pairs.agent == agent
        failed, weight = pairs.failed[own], pairs.weight[own]
        if min(weight[failed].sum(), weight[~failed].sum()) < ENOUGH - 1e-6:
            continue
        aurocs = [
            roc_auc_score(failed, risk[own], sample_weight=weight) for risk in (pairs.table[:, 0], given)
        ]
        shares = [np.average(agree[own], weights=weight)]
        for side in (agree[own], ~agree[own]):
            shares.append(np.average(~failed[side], weights=weight[side]) if side.any() else np.nan)
        figures.append([*aurocs, *shares])
        print(row(agent, f"{weight.sum():.0f}", figures[-1]))
    print(row("Mean", "", np.nanmean(figures, axis=0)))


def row(name: str, runs: str, figures: list[float]) -> str:
    cells = [
        *(f"{auroc:.2f}" for auroc in figures[:2]),
        *("-" if np.isnan(share) else f"{share:.0%}" for share in figures[2:]),
    ]
    return f"| {name} | {runs} | {' | '.join(cells)} |"


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
