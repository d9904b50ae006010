"""Whether `divergence` tells a failing run from a passing one of the same task.

    python benchmarks/divergence.py RUNS...

Each pair of a passing and a failing run is scored against the task's other passing runs. So no run is
its own reference, and the two have the same references. Nothing is fitted. The figure is AUROC within a
task, with a bootstrap interval over tasks. Mid-run is half the task's median length.
"""

import sys
from collections import defaultdict
from itertools import product
from statistics import fmean, median

import numpy as np

from guardrail.monitor.divergence import Divergence
from guardrail.trajectory.readers import read_runs


def curve(steps, reference):
    return list(map(Divergence([reference]).observe, steps))


def aurocs(runs):
    """For one task: the share of pairs in which the failing run scores higher, a tie counting half."""
    passing = [i for i, (success, _) in enumerate(runs) if success]
    failing = [i for i, (success, _) in enumerate(runs) if not success]
    if len(passing) < 2 or not failing:
        return {}
    curves = {(i, j): curve(runs[i][1], runs[j][1]) for i in range(len(runs)) for j in passing if i != j}
    middle = max(int(median(len(steps) for _, steps in runs) // 2), 2)
    wins = defaultdict(list)
    for good, bad in product(passing, failing):
        lengths = [len(runs[i][1]) for i in (good, bad)]
        scores = {"step count at the end": lengths}
        for name, index in (("divergence at mid-run", middle - 1), ("divergence at the end", -1)):
            if min(lengths) > index:
                scores[name] = [min(curves[i, j][index] for j in passing if j != good) for i in (good, bad)]
        for name, (of_good, of_bad) in scores.items():
            wins[name].append((of_bad > of_good) + (of_bad == of_good) / 2)
    return {name: fmean(values) for name, values in wins.items()}


def main():
    tasks = defaultdict(list)
    for run in read_runs(sys.argv[1:]):
        if run.success is not None and run.task_id and (steps := run.steps()):
            tasks[run.benchmark, run.agent, run.model, run.task_id].append((run.success, steps))
    # One task may come under several agents, and is drawn as a whole.
    found = defaultdict(lambda: defaultdict(list))
    for (*_, task_id), runs in tasks.items():
        for name, auroc in aurocs(runs).items():
            found[name][task_id].append(auroc)
    for name, by_task in sorted(found.items()):
        values = [fmean(own) for own in by_task.values()]
        draws = np.random.default_rng(0).choice(values, (2000, len(values))).mean(axis=1)
        low, high = np.percentile(draws, [2.5, 97.5])
        print(f"{name}: AUROC {fmean(values):.2f} ({low:.2f} to {high:.2f}) within {len(values)} tasks")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main()
