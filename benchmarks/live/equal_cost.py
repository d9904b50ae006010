"""Compare a policy with the best plain retries at its own cost: `python equal_cost.py [ARM]`.

An arm of plain retries also shows what fewer attempts would have given, so each model has a curve of success
against cost. Between two numbers of attempts the curve is straight, which is choosing one of them at random.
The rival is the best curve at the policy's cost. It is picked on these same tasks, which favours it.
Intervals are 95%, from resampling the tasks and picking the rival again each time.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml

HERE = Path(__file__).parent
RESAMPLES = 10_000


def read(cached=False):
    """By arm, an array of tasks x most attempts allowed x (success, cost).

    With `cached`, a model reads the same prompt again for nothing, as it would with a prompt cache.
    """
    prices = yaml.safe_load((HERE / "record-check.yaml").read_text())["prices"]
    with (HERE / "ladder.results/attempts.csv").open() as file:
        rows = list(csv.DictReader(file))
    tasks, trials = sorted({row["task_id"] for row in rows}), len({row["trial"] for row in rows})
    most = max(int(row["attempt"]) for row in rows)
    arms, seen = defaultdict(lambda: np.zeros((len(tasks), most, 2))), set()
    for row in rows:
        cost, prompt = float(row["cost"]), (row["arm"], row["task_id"], row["trial"], row["model"])
        if cached and prompt in seen:
            cost -= int(row["input"]) * prices[row["model"].removeprefix("openai:")]["input"] / 1e6
        seen.add(prompt)
        gained = np.array([row["success"] == "True", cost]) / trials
        arms[row["arm"]][tasks.index(row["task_id"]), int(row["attempt"]) - 1 :] += gained
    return dict(arms)


def against(policy, curves):
    """The lead in success at equal cost, the change in cost at equal success, and the rival in the first."""
    success, cost = policy
    # A model whose one attempt costs more than the policy is still a rival, at that higher cost.
    solved = {name: np.interp(cost, curve[:, 1], curve[:, 0]) for name, curve in curves.items()}
    rival = max(solved, key=solved.get)
    needed = min(np.interp(success, *curve.T, right=np.inf) for curve in curves.values())
    return success - solved[rival], cost / needed - 1, rival


def compare(arms, arm):
    """The lead and the change in cost, each as (value, low, high), and the rival."""

    def on(tasks):
        curves = {name: arms[name][tasks].mean(axis=0) for name in arms if name.endswith("-retries")}
        return against(arms[arm][tasks, -1].mean(axis=0), curves)

    count = len(arms[arm])
    drawn = [on(tasks)[:2] for tasks in np.random.default_rng(0).integers(count, size=(RESAMPLES, count))]
    *values, rival = on(np.arange(count))
    lead, change = zip(values, *np.quantile(drawn, [0.025, 0.975], axis=0), strict=True)
    return lead, change, rival


def in_words(lead, change):
    points = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in lead))
    return points, "{:+.0%} ({:+.0%} to {:+.0%})".format(*change)


if __name__ == "__main__":
    chosen = sys.argv[1] if len(sys.argv) > 1 else "tuned"
    for name, table in read().items():
        curve = dict.fromkeys(f"{success:.1%} at {cost:.1f}" for success, cost in table.mean(axis=0))
        print(f"{name}, by attempts: {', '.join(curve)}")
    for cached in (False, True):
        *figures, rival = compare(read(cached), chosen)
        points, cost = in_words(*figures)
        print(f"\n{chosen}, with {'repeated prompts free' if cached else 'every token paid for'}:")
        print(f"  {points} points against {rival} at equal cost, or {cost} in cost at equal success")
