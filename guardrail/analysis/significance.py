"""Exact tests for few runs, and corrections for multiple tests.

SciPy loads `scipy.stats`, which is slow to import, on first use. `diff` and `--help` never need it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import scipy
from numpy.typing import NDArray

Floats = NDArray[np.float64]
TIE = 1 + 1e-7  # chances this close are equal but for rounding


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
    corrected, floor = [1.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        corrected[index] = floor = min(max(floor, ps[index] * (len(ps) - rank)), 1.0)
    return corrected


def discovery_cutoff(ps: Sequence[float], level: float) -> float:
    """The largest p that is a finding, by Benjamini and Hochberg; 0 if none is."""
    findings = int(np.sum(scipy.stats.false_discovery_control(ps) <= level)) if ps else 0
    return level * findings / len(ps) if findings else 0.0
