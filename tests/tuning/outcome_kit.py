"""Made-up tables of outcomes."""

import csv
import random


def save(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def three_models(tasks=120):
    """`small` solves half, `medium` another quarter, and `large` as many as both for ten times the cost."""
    solves = {"small": (0, 1), "medium": (2,), "large": (0, 1, 2)}
    costs = {"small": 0.02, "medium": 0.08, "large": 1.0}
    return [
        {"task_id": f"t{t}", "model": m, "success": int(t % 4 in solves[m]), "cost": costs[m], "steps": 10}
        for t in range(tasks)
        for m in solves
    ]


def noisy(seed, tasks=60, models="abc", runs=1, **columns):
    """Nothing tells one model from another, or a passing run from a failing one."""
    draw = random.Random(seed)
    return [
        {
            "task_id": f"t{task}",
            "model": model,
            "success": int(draw.random() < 0.5),
            "cost": round(draw.uniform(0.05, 0.15), 3),
            "steps": draw.randint(1, 12),
            **{name: int(draw.random() < share) for name, share in columns.items()},
        }
        for task in range(tasks)
        for model in models
        for _ in range(runs)
    ]
