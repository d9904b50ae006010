"""How often each symptom fires in passing and in failing runs.

python benchmarks/symptoms.py RUNS...
"""

import random
import sys
from collections import Counter, defaultdict
from statistics import mean

from guardrail.monitor.monitor import Symptoms
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun

ENOUGH = 20  # passing runs, and failing runs, for an agent to have a figure of its own
DRAWS = 500
ROWS = (*SYMPTOMS, "untested_edits at the finish")

Tally = Counter[tuple[str, bool, str]]  # by agent, verdict and symptom; "" counts the runs themselves


def fired(run: RecordedRun) -> set[str]:
    symptoms, names = Symptoms(), set()
    for step in run.steps():
        now = symptoms.observe(step, step.final)
        names.update(now)
        if step.final and "untested_edits" in now:
            names.add(ROWS[-1])
    return names


def rate(tally: Tally, agents: list[str], success: bool, name: str) -> float:
    return mean(tally[agent, success, name] / (tally[agent, success, ""] or 1) for agent in agents)


def main(paths: list[str]) -> None:
    tasks: dict[str | None, Tally] = defaultdict(Counter)
    for run in read_runs(paths):
        if run.success is not None:
            tasks[run.task_id].update((f"{run.agent} {run.model}", run.success, n) for n in ("", *fired(run)))
    total = added(list(tasks.values()))
    everyone = sorted({agent for agent, _, _ in total})
    agents = [agent for agent in everyone if min(total[agent, True, ""], total[agent, False, ""]) >= ENOUGH]
    chance = random.Random(0)
    draws = [added(chance.choices(list(tasks.values()), k=len(tasks))) for _ in range(DRAWS)]
    runs = {success: sum(total[agent, success, ""] for agent in everyone) for success in (True, False)}
    print(f"{runs[True]} passing and {runs[False]} failing runs; {len(agents)} agents in the means\n")
    print("| Symptom | Passing | Failing | Passing, mean | Failing, mean | Difference of the means |")
    print("|---|---|---|---|---|---|")
    for name in ROWS:
        pooled = [sum(total[agent, s, name] for agent in everyone) / (runs[s] or 1) for s in (True, False)]
        cells = [f"{share:.1%}" for share in pooled]
        if agents:
            means = [rate(total, agents, success, name) for success in (True, False)]
            gaps = sorted(100 * (rate(d, agents, False, name) - rate(d, agents, True, name)) for d in draws)
            interval = f"{gaps[DRAWS // 40]:+.1f} to {gaps[-1 - DRAWS // 40]:+.1f}"
            cells += [
                *(f"{share:.1%}" for share in means),
                f"{100 * (means[1] - means[0]):+.1f} ({interval})",
            ]
        print(f"| {name} | {' | '.join(cells)} |")


def added(tallies: list[Tally]) -> Tally:
    total: Tally = Counter()
    for tally in tallies:
        total.update(tally)
    return total


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
