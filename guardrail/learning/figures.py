"""Figures of merit for one agent's risk curves.

Each takes `counts`, a row a draw and a column a run: how often the draw holds that run. The first row is all
ones, so every figure comes back as its value followed by its bootstrap replicates.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from guardrail.learning.examples import Floats, RunFeatures

Flags = NDArray[np.bool_]
DRAWS = 500
RATES = {"5": 0.05, "10": 0.10}


def draw_counts(examples: Sequence[RunFeatures]) -> Floats:
    """Tasks are drawn, not runs: runs of one task succeed and fail together."""
    tasks, task_of = np.unique([example.task for example in examples], return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(tasks), np.full(len(tasks), 1 / len(tasks)), DRAWS)
    return np.vstack([np.ones(len(tasks)), draws])[:, task_of]


def agent_figures(curves: Sequence[Floats], failed: Flags, counts: Floats) -> dict[str, Floats]:
    lengths = np.array([len(curve) for curve in curves])
    middle = max(2, int(np.median(lengths)) // 2)  # one step for all: a share of its length would leak it
    reach = lengths >= middle
    at_middle = np.array([curve[middle - 1] for curve in curves if len(curve) >= middle])
    at_end = np.array([curve[-1] for curve in curves])
    figures = {
        "auroc_mid": auroc(at_middle, failed[reach], counts[:, reach]),
        "auroc_end": auroc(at_end, failed, counts),
        "auprc": auprc(at_end, failed, counts),
        "brier": ratio(counts @ (at_end - failed) ** 2, counts.sum(1)),
    }
    for name, rate in RATES.items():
        figures[f"caught_{name}"], figures[f"saved_{name}"] = alarms(curves, failed, counts, rate)
    return figures


def auroc(scores: Floats, failed: Flags, counts: Floats) -> Floats:
    below = _count_below(scores[~failed], counts[:, ~failed], scores[failed])
    above = _count_below(-scores[~failed], counts[:, ~failed], -scores[failed])
    pairs = counts[:, failed].sum(1) * counts[:, ~failed].sum(1)
    return 0.5 + ratio((counts[:, failed] * (below - above)).sum(1), 2 * pairs)


def auprc(scores: Floats, failed: Flags, counts: Floats) -> Floats:
    """Average precision."""
    failures = counts[:, failed]
    right = failures.sum(1, keepdims=True) - _count_below(scores[failed], failures, scores[failed])
    flagged = counts.sum(1, keepdims=True) - _count_below(scores, counts, scores[failed])
    return ratio((failures * right / np.maximum(flagged, 1)).sum(1), failures.sum(1))


def alarms(curves: Sequence[Floats], failed: Flags, counts: Floats, rate: float) -> tuple[Floats, Floats]:
    """Failures caught, and their steps saved, at the lowest threshold that `rate` of passing runs exceed."""
    peaks = np.array([curve.max() for curve in curves])[~failed]
    order = np.argsort(peaks)
    quiet = counts[:, ~failed][:, order].cumsum(1)
    threshold = peaks[order][(quiet >= (1 - rate) * quiet[:, -1:] - 1e-9).argmax(1)]
    failing = [np.maximum.accumulate(curve) for curve, bad in zip(curves, failed, strict=True) if bad]
    loud = np.array([len(curve) - curve.searchsorted(threshold, "right") for curve in failing]).T
    failures = counts[:, failed]
    caught = ratio((failures * (loud > 0)).sum(1), failures.sum(1))
    return caught, ratio((failures * np.maximum(loud - 1, 0)).sum(1), failures @ list(map(len, failing)))


def mixed_tasks(examples: Sequence[RunFeatures]) -> list[list[int]]:
    """The places of one agent's runs of one task, where those have both outcomes."""
    groups = defaultdict(list)
    for place, example in enumerate(examples):
        groups[example.agent, example.task].append(place)
    return [group for group in groups.values() if len({examples[i].success for i in group}) == 2]


def within_task(curves: Sequence[Floats], failed: Flags, counts: Floats, groups: list[list[int]]) -> Floats:
    at_end = np.array([curve[-1] for curve in curves])
    each = [auroc(at_end[group], failed[group], np.ones((1, len(group))))[0] for group in groups]
    drawn = counts[:, [group[0] for group in groups]]
    return ratio(drawn @ np.array(each), drawn.sum(1))


def ratio(part: Floats, whole: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def _count_below(scores: Floats, counts: Floats, limits: Floats) -> Floats:
    order = np.argsort(scores)
    running = np.hstack([np.zeros((len(counts), 1)), counts[:, order].cumsum(1)])
    return running[:, scores[order].searchsorted(limits)]
