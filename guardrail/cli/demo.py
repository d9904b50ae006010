"""guardrail demo"""

import os
import re
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import Json, print_json, say
from guardrail.demo import POLICY, TaskResult, guards, run_task
from guardrail.demo.shop import TASKS
from guardrail.trajectory.verdict import Verdict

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
    results: dict[str, list[TaskResult]] = {}
    with tempfile.TemporaryDirectory(prefix="guardrail-demo-") as scratch:
        os.environ["GUARDRAIL_HOME"] = f"{scratch}/state"  # so that undo saves are deleted with the project
        for name, guard in guards().items():
            results[name] = []
            for number, task in enumerate(TASKS, 1):
                result = run_task(guard, task, Path(scratch, f"{name}-{task.id}"), journal)
                results[name].append(result)
                if name == "guarded" and not json:
                    _show_run(number, result)
    if json:
        print_json({"model": "scripted", **{name: _totals(runs) for name, runs in results.items()}})
        return
    _show_comparison(results)
    say("\nNext, guard a real agent: guardrail launch -- claude")


def _totals(runs: Sequence[TaskResult]) -> dict[str, Any]:
    return {
        "success": all(result.solved for result in runs),
        "cost": round(sum(result.cost for result in runs), 6),
        "steps": sum(result.run.steps for result in runs),
        "tasks": {result.task.id: {"success": result.solved, "cost": result.cost} for result in runs},
        "interventions": [
            {"task": result.task.id, **{k: getattr(made, k) for k in ("step", "action", "rule", "reason")}}
            for result in runs
            for made in result.run.interventions
        ],
    }


def _show_run(number: int, result: TaskResult) -> None:
    """One line if the guard did nothing, and otherwise each answer and what the guard made of it."""
    run = result.run
    title = f"  {number}. {result.task.prompt}"
    if not run.interventions:
        model, step = result.steps[-1]
        say(f'{title:<42} {model}: "{step.text}"  {_finding(run.verdict)}')
        return
    say(title)
    actions = {made.step: made for made in run.interventions}
    edited: list[str] = []
    for at, (model, step) in enumerate(result.steps, 1):
        edited += [path for call in step.calls for path in call.edited]
        if step.calls:
            continue
        say(f'     {model:<7} edits {" and ".join(edited)}\n{"":13}"{step.text}"')
        edited = []
        finding = f"     guard   {_finding(run.verdicts.get(at))}"
        if not (made := actions.get(at)):
            say(finding, "green")
            continue
        effect = "Sends the answer back, with the error."
        if made.action != "nudge":
            files = " and ".join(made.details["files"])
            effect = f"Undoes the edits to {files}. Retries on {made.details['model']}."
        say(f"{finding}\n{'':13}{effect}", "yellow")


def _finding(verdict: Verdict | None) -> str:
    if not (verdict and verdict.known):
        return "The tests could not run."
    if verdict.accepted:
        return "No test broke."
    broken = re.findall(r"(?m)^- \S*\.(test_\w+):", verdict.reasons[0])
    return f"Runs the tests: {', '.join(broken)} passed before, and fails now."


def _show_comparison(results: dict[str, list[TaskResult]]) -> None:
    say(f"\n{'The same tasks, three ways':<28}said done   really done    cost", "bold")
    for name, label in SET_UPS.items():
        runs = results[name]
        said = f"{sum(result.run.outcome == 'finished' for result in runs)} of {len(runs)}"
        solved = f"{sum(result.solved for result in runs)} of {len(runs)}"
        say(f"  {label:<26}{said:>9}{solved:>14}{_dollars(runs):>8}")
    pairs = zip(results["guarded"], results["strong"], strict=True)
    for number, (guarded, strong) in enumerate(pairs, 1):
        if guarded.cost > strong.cost:
            say(
                f"\nTask {number} cost more with the policy ({_dollars([guarded])})"
                f" than on the strong model ({_dollars([strong])}).\n"
                "You save only if the cheap model is often right and your tests catch its errors."
            )


def _dollars(runs: Sequence[TaskResult]) -> str:
    return f"${sum(result.cost for result in runs):.2f}"
