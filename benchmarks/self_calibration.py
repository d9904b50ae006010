"""False alarms of `self_calibrate` on each agent's runs in order of arrival, from the 51st run on.

python benchmarks/self_calibration.py RUNS...
"""

import random
import sys
from collections import defaultdict
from statistics import mean

from guardrail.learning.examples import agent_of, to_example
from guardrail.monitor.classifier import load_classifier
from guardrail.monitor.self_calibration import PastRun, calibration_from
from guardrail.trajectory.readers import read_runs

ASKED, WARM_UP, SHUFFLES = 0.1, 50, 20
ENOUGH = 20  # passing runs after the warm-up


def rates(runs: list[PastRun], shipped: float) -> list[float]:
    """Passing runs that alarm as shipped, with labels and without; then all runs that alarm without."""
    unlabelled = [run._replace(success=None) for run in runs]
    alarms: list[list[bool]] = [[], [], [], []]
    for number, run in list(enumerate(runs))[WARM_UP:]:
        own = [calibration_from(past[:number][::-1], ASKED, shipped) for past in (runs, unlabelled)]
        if run.success:
            for seen, threshold in zip(alarms, (shipped, *(c.threshold for c in own)), strict=False):
                seen.append(run.peak > threshold)
        alarms[3].append(run.peak > own[1].threshold)
    return [mean(seen) for seen in alarms]


def main(paths: list[str]) -> None:
    classifier, agents = load_classifier("default"), defaultdict(list)
    for number, run in enumerate(read_runs(paths)):
        if run.success is not None and (example := to_example(run, number)):
            peak = example.risks(classifier.without(run.task_id).model).max()
            agents[agent_of(run)].append(PastRun(float(peak), run.success))
    print(
        "| Agent | Passing runs | As shipped | With labels | Without | All runs, without | Shuffled, with |"
    )
    print("|---|---|---|---|---|---|---|")
    chance, shipped = random.Random(0), classifier.threshold(ASKED)
    for agent, runs in sorted(agents.items()):
        if (passing := sum(run.success for run in runs[WARM_UP:])) >= ENOUGH:
            shuffled = mean(rates(chance.sample(runs, len(runs)), shipped)[1] for _ in range(SHUFFLES))
            cells = " | ".join(f"{rate:.0%}" for rate in (*rates(runs, shipped), shuffled))
            print(f"| {agent} | {passing} | {cells} |")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
