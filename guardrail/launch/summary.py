"""What a launch did, what that cost, and how to undo it."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from guardrail.launch.session import Launch
from guardrail.monitor.spend import price_of
from guardrail.run import Run
from guardrail.sessions.notices import describe, describe_held, describe_verdict, outcome_of
from guardrail.util.text import count

UNKNOWN_COST = "cost unknown (a policy can give `prices`)"


def as_json(launch: Launch) -> dict[str, Any]:
    """The totals of `launch`, side requests included, and each of its runs. `cost` is None if unknown."""
    runs, prices = launch.runs.values(), launch.guard.policy.prices
    costs = [run.cost for run in runs] + [price_of(model, used, prices) for model, used in launch.side_calls]
    return {
        "steps": sum(run.steps for run in runs),
        "tokens": sum(run.tokens for run in runs)
        + sum(used.input + used.output for _, used in launch.side_calls),
        "cost": None if None in costs else sum(cost or 0 for cost in costs),
        "estimated": any(run.estimated for run in runs),
        "saves": [save for run in runs for save in _saves(run)],
        "runs": [
            {name: getattr(run, name) for name in ("run_id", "outcome", "steps", "tokens", "cost")}
            | {"accepted": run.verdict.accepted if run.verdict and run.verdict.known else None}
            | {"interventions": [asdict(made) for made in run.interventions]}
            | {"held": [asdict(held) for held in run.held]}
            for run in runs
        ],
    }


def as_lines(launch: Launch) -> Iterator[str]:
    """The same as `as_json`, for a person."""
    runs, totals = launch.runs.values(), as_json(launch)
    if not runs:
        yield (
            f"Nothing was guarded: {launch.command.name} began no run through the guard."
            " If a model did answer it, it takes its base URL from somewhere else."
        )
        return
    interventions = count(sum(len(run.interventions) for run in runs), "intervention")
    tokens = f"{'About ' if totals['estimated'] else ''}{totals['tokens']:,} tokens"
    price = UNKNOWN_COST if totals["cost"] is None else f"${totals['cost']:.2f} at list prices"
    yield f"{count(len(runs), 'run')}, {count(totals['steps'], 'step')}, {interventions}. {tokens}, {price}."
    for number, run in enumerate(runs, 1):
        prefix = f"Run {number}" if len(runs) > 1 else "Run"
        yield from (f"  {prefix}{line}" for line in _about(run))
    if saves := totals["saves"]:
        yield f"To bring back the files that were replaced: guardrail undo {shlex.quote(saves[-1])}"
        if saves[1:]:
            yield f"That is the latest of {len(saves)} saves. `guardrail undo --list` shows them all."


def _about(run: Run) -> Iterator[str]:
    for made in run.interventions:
        yield f", step {made.step}: " + " ".join(filter(None, (describe(made), outcome_of(made))))
    for held in run.held:
        yield f", step {held.step}: {describe_held(held)}"
    if run.stopped:
        yield f" ended early: {run.outcome}."
    elif not run.answered:
        yield " ended with no final answer, so none was checked."
    elif fault := describe_verdict(run.verdict):
        yield f": {fault}"


def _saves(run: Run) -> Iterator[str]:
    for made in run.interventions:
        yield from filter(None, (made.details.get("save"), made.details.get("kept", {}).get("save")))
