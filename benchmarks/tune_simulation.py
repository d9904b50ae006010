"""Do the intervals of `guardrail tune` cover, and does it leave pure noise alone? On simulated results.

python benchmarks/tune_simulation.py [REPEATS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from guardrail.cli.common import show_table
from guardrail.tuning import tune

FRESH_TASKS = 100_000
SEED = 2  # other records than these were used to choose how much the intervals are widened
SKILLS = {"equal": [0.3] * 8, "varied": [-0.6, -0.3, 0, 0.2, 0.4, 0.6, 0.9, 1.2]}
PRICES = np.array([0.02, 0.03, 0.05, 0.08, 0.15, 0.3, 0.5, 0.8])


def draw(random, tasks, world):
    """Success, cost, steps and a judge's verdict, each by task and model."""
    shape = tasks, len(PRICES)
    hardness = random.normal(0, 1.5, (tasks, 1))
    success = random.random(shape) < 1 / (1 + np.exp(hardness - np.array(SKILLS[world])))
    if world == "equal":  # nothing differs between models, and neither steps nor the judge tell anything
        steps = np.ceil(random.lognormal(3, 0.6, shape))
        return success, steps * 0.005, steps, random.random(shape) < 0.4
    steps = np.ceil(random.lognormal(3 + 0.4 * ~success + 0.1 * hardness, 0.6))
    return success, steps * PRICES / 25, steps, random.random(shape) < np.where(success, 0.15, 0.7)


def save(path, success, cost, steps, rejected):
    rows = (
        f"t{t},m{m},{success[t, m]:d},{cost[t, m]:.6f},{steps[t, m]:.0f},{rejected[t, m]:d}\n"
        for t, m in np.ndindex(success.shape)
    )
    path.write_text("task_id,model,success,cost,steps,rejected\n" + "".join(rows))
    return path


def truth(found, success, cost, steps, rejected):
    """What the recommendation really solves and costs. It shares no code with `tune`."""
    going, solved, spent = np.ones(len(success), bool), 0, 0
    for place, (name, limit) in enumerate(zip(found["ladder"], found["stop_after"], strict=True), 1):
        model = int(name[1:])
        taken = np.minimum(steps[:, model], limit or np.inf)
        spent += (going * cost[:, model] * taken / steps[:, model]).mean()
        stands = going & (taken == steps[:, model])
        if place < len(found["ladder"]) and found["verdict"] != "none":
            stands &= ~rejected[:, model]
        solved += (stands & success[:, model]).mean()
        going &= ~stands
    return {"success": solved, "cost": spent}


def measure(folder, repeats, world, tasks, **goal):
    random = np.random.default_rng([SEED, tasks])
    fresh, results = draw(random, FRESH_TASKS, world), []
    for _ in range(repeats):
        found = tune(save(folder / "runs.csv", *draw(random, tasks, world)), **goal).to_json()
        true = truth(found, *fresh)
        covered = [found[key]["low"] <= true[key] <= found[key]["high"] for key in true]
        results.append([not found["change"], *covered, found["success"]["value"] - true["success"]])
    *shares, bias = np.mean(results, axis=0)
    return [*(f"{share:.1%}" for share in shares), f"{bias * 100:+.1f}"]


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if sys.argv[1:] else 100
    cases = [
        ("equal", 50, {"max_cost": 0.3}),
        ("equal", 300, {"max_cost": 0.3}),
        ("equal", 300, {"value": 1}),
        ("varied", 50, {"max_cost": 0.3}),
        ("varied", 300, {"max_cost": 0.3}),
        ("varied", 300, {"value": 2}),
    ]
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [world, tasks, *goal, *measure(Path(folder), repeats, world, tasks, **goal)]
            for world, tasks, goal in cases
        ]
    columns = ["Models", "Tasks", "Goal", "No change", "Success covered", "Cost covered", "Bias, points"]
    show_table(f"{repeats} simulated records each, of 8 models", columns, rows)
