from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from guardrail.analysis.statistics import among_splits, discovery_cutoff, fisher, holm, sign_test


@pytest.mark.parametrize(("runs", "passes", "size"), [(10, 5, 5), (10, 3, 6), (7, 6, 1), (40, 22, 13)])
def test_fisher_agrees_with_scipy(runs, passes, size):
    for hits in range(max(0, size + passes - runs), min(size, passes) + 1):
        table = [[hits, size - hits], [passes - hits, runs - size - passes + hits]]
        assert fisher(runs, passes, size)[hits] == pytest.approx(stats.fisher_exact(table).pvalue)


def test_the_corrected_p_is_never_small_more_often_than_it_says():
    sides = [{0, 1, 2, 3, 4}, {0, 2, 4, 6, 8}, {1, 2, 3}, {5, 6, 7, 9}, {4}]
    least = [
        min(fisher(10, 5, len(side))[len(side & set(passing))] for side in sides)
        for passing in combinations(range(10), 5)
    ]
    corrected = among_splits(np.array(least), 10, 5, map(len, sides))
    assert corrected.min() == pytest.approx(4 / 252)
    assert all((corrected <= level).mean() <= level + 1e-9 for level in corrected)


def test_with_even_chances_the_sign_test_is_the_binomial_one():
    assert sign_test(9, [0.5] * 12)[1] == pytest.approx(stats.binomtest(9, 12, alternative="greater").pvalue)


def test_corrections():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert discovery_cutoff([0.9, 0.02, 0.024, 0.5], 0.05) == 0.025
    assert discovery_cutoff([0.9, 0.04], 0.05) == discovery_cutoff([], 0.05) == 0
