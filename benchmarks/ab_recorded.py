"""Stopping early, restarting and best of k on recorded runs, beside a plain step limit and plain retries.

    python benchmarks/ab_recorded.py CORPUS

This is `guardrail ab --recorded` with the policies below. Each step limit is set on the very
runs that it is tried on, to cut the share of passing runs that its rival's alarm aims for.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from guardrail.cli.common import say, show_table
from guardrail.experiments.recorded import compare_recorded
from guardrail.report import number, points, with_interval
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import spans

REPEATED = ["train/coding/mini-gpt-5.jsonl.zst", "train/coding/mini-terse-gpt-5.jsonl.zst"]
RESTART = {"rollback": {"to": "start", "note": False}}


def policy(name: str, when: dict[str, Any], do: Any, false_alarms: float = 0.1) -> dict[str, Any]:
    rule = {"name": name, "when": when, "do": do, "times": 1}
    return {"name": name, "false_alarms": false_alarms, "budget": {"extra_steps": 1000}, "rules": [rule]}


def best_of(k: int, select: Sequence[str]) -> dict[str, Any]:
    return {"fork": {"branches": k - 1, "from": "start", "steps": "end", "note": False, "select": select}}


def step_limits(paths: Sequence[Path], *shares: float) -> list[int]:
    lengths = [len(spans(run.messages)) - 1 for run in read_runs(paths) if run.success]
    return [int(np.quantile(lengths, 1 - share, method="higher")) for share in shares]


def stops(limit: int) -> list[dict[str, Any]]:
    return [
        policy("stop on the alarm", {"alarm": True, "final": False}, "stop", false_alarms=0.05),
        policy(f"stop at step {limit}", {"step": limit}, "stop", false_alarms=0.05),
    ]


def retries(limit: int) -> list[dict[str, Any]]:
    return [
        policy("restart on the alarm", {"alarm": True}, RESTART),
        policy(f"restart at step {limit}", {"step": limit, "final": False}, RESTART),
        policy("best of 3 on a final alarm", {"final": True, "alarm": True}, best_of(3, ["agreement"])),
        policy("best of 3", {"final": True}, best_of(3, ["agreement"])),
        policy("best of 5", {"final": True}, best_of(5, ["agreement"])),
        policy("3 plain tries, any one kept", {"final": True}, best_of(3, [])),
    ]


def report(title: str, paths: Sequence[Path], policies: Sequence[dict[str, Any]]) -> None:
    found = compare_recorded(paths, policies)
    rows = [
        [
            c.arm,
            with_interval(c.difference, points),
            with_interval(c.token_change, "{:+.0%}".format),
            c.recovered,
            c.disrupted,
            number(found.arms[c.arm].tokens_per_solved),
        ]
        for c in found.comparisons
    ]
    control = found.arms[found.control]
    title += f": {control.passes:,} of {control.trials:,} runs pass, {len(control.tasks)} tasks"
    title += f", {number(control.tokens_per_solved)} tokens per solved"
    show_table(title, ["Policy", "Success, points", "Tokens", "Recovered", "Disrupted", "Per solved"], rows)
    for note in found.notes:
        say(note, "dim")
    say()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    repeated, others = [corpus / name for name in REPEATED], [corpus / "eval/coding"]
    stop_at, restart_at = step_limits(repeated, 0.05, 0.1)
    report("Repeated trials", repeated, stops(stop_at) + retries(restart_at))
    report("Other agents", others, stops(*step_limits(others, 0.05)))


if __name__ == "__main__":
    main()
