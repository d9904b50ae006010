"""Exact tests for few runs, corrections for multiple tests, and pass@k.

SciPy loads `scipy.stats`, which is slow to import, on first use. `diff` and `--help` never need it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import comb
from statistics import fmean
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

Floats = NDArray[np.float64]
TIE = 1 + 1e-7  # chances this close are equal but for rounding


def mean_or_none(values: Iterable[float]) -> float | None:
    known = list(values)
    if not known:
        return None
    return fmean(known)


@lru_cache(maxsize=4096)
def chances(runs: int, passes: int, size: int) -> Floats:
    """The chance of 0, 1, 2... passes among `size` of the runs, if verdicts fall at random."""
    return np.asarray(scipy.stats.hypergeom.pmf(np.arange(size + 1), runs, passes, size))


@lru_cache(maxsize=4096)
def fisher(runs: int, passes: int, size: int) -> Floats:
    """Fisher's two-sided p for all of those counts at once. SciPy's test takes one table at a time."""
    each = chances(runs, passes, size)
    ordered = np.sort(each)
    total = ordered.cumsum()[ordered.searchsorted(each * TIE, side="right") - 1]
    hits = np.arange(size + 1)
    possible = (hits <= passes) & (size - hits <= runs - passes)
    return np.where(possible, np.minimum(total, 1), 1)


def among_splits(ps: Floats, runs: int, passes: int, sizes: Iterable[int]) -> Floats:
    """Correct each p for one test of each of these sizes, by Bonferroni's bound for discrete tests.

    A test adds its real chance of so small a p, so those that could never reach it cost nothing.
    """
    total = np.zeros(len(ps))
    for size, tests in Counter(sizes).items():
        reachable = np.append(0, np.sort(fisher(runs, passes, size)))
        total += tests * reachable[reachable.searchsorted(ps * TIE, side="right") - 1]
    return np.minimum(total, 1)


def sign_test(ups: int, chances_up: Sequence[float]) -> tuple[float, float]:
    """The chances of at most and of at least `ups` rises, where each task has its own chance of one."""
    # Summed here because SciPy's `sf` is 1 - cdf, which rounds a very small p to 0.
    each = scipy.stats.poisson_binom.pmf(np.arange(len(chances_up) + 1), chances_up or [0])
    return min(float(each[: ups + 1].sum()), 1), min(float(each[ups:].sum()), 1)


def holm(ps: Sequence[float]) -> list[float]:
    """The p values after Holm's correction, which bounds the chance of any false finding."""
    corrected = [1.0] * len(ps)
    floor = 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        floor = min(max(floor, ps[index] * (len(ps) - rank)), 1.0)
        corrected[index] = floor
    return corrected


def discovery_cutoff(ps: Sequence[float], level: float) -> float:
    """The largest p that is a finding, by Benjamini and Hochberg; 0 if none is."""
    if not ps:
        return 0.0
    findings = int(np.sum(scipy.stats.false_discovery_control(ps) <= level))
    return level * findings / len(ps)


def pass_hat_k(runs: int, passes: int, k: int) -> float:
    """The chance that all k runs of a task pass, given `passes` of `runs`."""
    return comb(passes, k) / comb(runs, k)


class PassCurves(NamedTuple):
    """Each is by k."""

    pass_at_k: dict[int, float]  # the chance that any of k runs passes
    pass_hat_k: dict[int, float]  # the chance that all do
    tasks_at_k: dict[int, int]  # the tasks that those are averaged over


def pass_curves(counts: Iterable[tuple[int, int]], most: int = 100) -> PassCurves:
    """From each task's runs and passes. A task counts for every k up to its runs, and up to `most`."""
    tasks = Counter(counts)
    curves = PassCurves({}, {}, {})
    for k in range(1, most + 1):
        enough = [(runs, passes, times) for (runs, passes), times in tasks.items() if runs >= k]
        if not enough:
            break
        total = sum(times for _, _, times in enough)
        any_passes = sum((1 - pass_hat_k(runs, runs - passes, k)) * times for runs, passes, times in enough)
        all_pass = sum(pass_hat_k(runs, passes, k) * times for runs, passes, times in enough)
        curves.pass_at_k[k] = any_passes / total
        curves.pass_hat_k[k] = all_pass / total
        curves.tasks_at_k[k] = total
    return curves
