import os
import re
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import Json, print_json, say
from guardrail.demo.play import POLICY, Played, guards, play
from guardrail.demo.repository import TASKS
from guardrail.trajectory.recorded import Intervention, Verdict

INTRODUCTION = f"""\
An agent does {len(TASKS)} small tasks in a Python project. Its two models are scripted,
with made-up prices and token counts: this shows how the guard works, not that
it helps. The files, the tests, the guard and its cost accounting are real."""
SET_UPS = {
    "unguarded": "cheap model, no guard",
    "strong": "strong model, no guard",
    "guarded": "cheap model, this policy",
}


def command(
    journal: Annotated[Path | None, typer.Option(help="Keep the runs' journals in this folder.")] = None,
    json: Json = False,
) -> None:
    """Watch the guard catch a broken test and hand the task to a stronger model.

    The models are scripted, so it needs no key and no network. It works in a temporary folder.
    """
    if not json:
        say(f"{INTRODUCTION}\n")
        say("The policy", "bold")
        say(textwrap.indent(POLICY.read_text("utf-8"), "  "))
        say("The agent, under that policy", "bold")
    results: dict[str, list[Played]] = {}
    with tempfile.TemporaryDirectory(prefix="guardrail-demo-") as scratch:
        os.environ["GUARDRAIL_HOME"] = f"{scratch}/state"  # so that undo saves are deleted with the project
        for name, guard in guards().items():
            results[name] = []
            for number, task in enumerate(TASKS, 1):
                results[name].append(played := play(guard, task, Path(scratch, f"{name}-{task.id}"), journal))
                if name == "guarded" and not json:
                    _show_run(number, played)
    if json:
        print_json({"model": "scripted", **{name: _totals(runs) for name, runs in results.items()}})
        return
    _show_comparison(results)
    say("\nNext, guard a real agent: guardrail launch -- claude")


def _totals(runs: Sequence[Played]) -> dict[str, Any]:
    return {
        "success": all(played.solved for played in runs),
        "cost": round(sum(played.cost for played in runs), 6),
        "steps": sum(played.run.steps for played in runs),
        "tasks": {played.task.id: {"success": played.solved, "cost": played.cost} for played in runs},
        "interventions": [
            {"task": played.task.id, **{k: getattr(made, k) for k in ("step", "action", "rule", "reason")}}
            for played in runs
            for made in played.run.interventions
        ],
    }


def _show_run(number: int, played: Played) -> None:
    """One line if the guard did nothing, and otherwise each answer and what the guard made of it."""
    run, title = played.run, f"  {number}. {played.task.prompt}"
    if not run.interventions:
        model, step = played.steps[-1]
        say(f'{title:<42} {model}: "{step.text}"  {_finding(run.verdict)}')
        return
    say(title)
    actions, edited = {made.step: made for made in run.interventions}, []
    for at, (model, step) in enumerate(played.steps, 1):
        edited += [path for call in step.calls for path in call.edited]
        if step.calls:
            continue
        say(f'     {model:<7} edits {" and ".join(edited)}\n{"":13}"{step.text}"')
        made, edited = actions.get(at), []
        effect = f"\n{'':13}{_effect(made)}" if made else ""
        say(f"     guard   {_finding(run.verdicts.get(at))}{effect}", "yellow" if made else "green")


def _finding(verdict: Verdict | None) -> str:
    if not (verdict and verdict.known):
        return "The tests could not run."
    if verdict.accepted:
        return "No test broke."
    broken = re.findall(r"(?m)^- \S*\.(test_\w+):", verdict.reasons[0])
    return f"Runs the tests: {', '.join(broken)} passed before, and fails now."


def _effect(made: Intervention) -> str:
    if made.action == "nudge":
        return "Sends the answer back, with the error."
    files, model = " and ".join(made.details["files"]), made.details["model"]
    return f"Undoes the edits to {files}. Retries on {model}."


def _show_comparison(results: dict[str, list[Played]]) -> None:
    say(f"\n{'The same tasks, three ways':<28}said done   really done    cost", "bold")
    for name, label in SET_UPS.items():
        runs = results[name]
        said = f"{sum(played.run.outcome == 'finished' for played in runs)} of {len(runs)}"
        solved = f"{sum(played.solved for played in runs)} of {len(runs)}"
        say(f"  {label:<26}{said:>9}{solved:>14}{_dollars(runs):>8}")
    pairs = zip(results["guarded"], results["strong"], strict=True)
    for number, (guarded, strong) in enumerate(pairs, 1):
        if guarded.cost > strong.cost:
            say(
                f"\nTask {number} cost more with the policy ({_dollars([guarded])})"
                f" than on the strong model ({_dollars([strong])}).\n"
                "You save only if the cheap model is often right and your tests catch its errors."
            )


def _dollars(runs: Sequence[Played]) -> str:
    return f"${sum(played.cost for played in runs):.2f}"
