"""`guardrail runs`, and the reading of an index that `view` and `steer` share with it."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import (
    ClassifierName,
    Json,
    Labels,
    Runs,
    SkipBroken,
    print_json,
    progress,
    say,
    show_table,
)
from guardrail.cli.reports import PolicyToRead
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.state.steering import Steering
from guardrail.trajectory.readers.fields import warn
from guardrail.trajectory.readers.labels import Labeller
from guardrail.util.text import count, dollars, shorten
from guardrail.viewer.index import RunIndex
from guardrail.viewer.summary import SECONDS, STATES, RunFilter, RunOverview, totals


def command(
    runs: Runs,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Started since then: 2h, 7d or 2026-01-31.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Started before then.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="With this tag. May be repeated.")
    ] = None,
    rule: Annotated[str | None, typer.Option(metavar="NAME", help="In which this rule acted.")] = None,
    held: Annotated[
        bool, typer.Option("--held", help="With --rule: also where it was held back, as a shadow rule is.")
    ] = False,
    state: Annotated[str | None, typer.Option(help=f"One of {', '.join(STATES)}.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Rows to show. Totals and --json cover all.")] = 100,
    labels: Labels = None,
    policy: PolicyToRead = None,
    classifier: ClassifierName = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """List runs with what fired and what they cost. Those that need attention come first."""
    wanted = RunFilter(since, until, tag or (), rule, held, state)
    wanted.apply([])  # a mistyped filter should not wait for the runs to be read
    labeller = Labeller(labels) if labels else None
    index, found = read_index(runs, skip_broken, Guard(policy or "observe", classifier=classifier))
    if labeller:
        for run in found:
            run.success = labeller.verdict(run.run_id, run.task_id, run.trial, run.success)
        labeller.report()
    chosen = wanted.apply(found)
    paused = [str(folder) for folder in index.journal_folders if Steering(folder).paused]
    if as_json:
        print_json({"runs": [run.to_json() for run in chosen], "totals": totals(chosen), "paused": paused})
        return
    if chosen:
        _show_runs(chosen[:limit], len(chosen))
        _show_totals(totals(chosen))
    else:
        say(f"No run matches, out of {len(found):,}." if found else "There are no runs here.")
    for run in chosen:
        for question in run.questions:
            call = describe_question(question)
            say(f"{run.run_id} waits for `guardrail steer approve` or `deny`: {call}", "bold")
    for folder in paused:
        say(f"Interventions are paused in {folder}. `guardrail steer resume` allows them again.", "bold")


def read_index(
    places: Sequence[Path], skip_broken: bool, guard: Guard | None = None
) -> tuple[RunIndex, list[RunOverview]]:
    """The index of `places` and its runs. A broken file is an error, or with `skip_broken` a warning."""
    for place in places:
        if not place.exists():
            raise InputError("no such file or folder", place)
    index = RunIndex(places, guard)
    found = index.refresh(lambda files: progress(files, "Reading runs"))
    for fault in index.faults:
        if not skip_broken:
            raise InputError(f"{fault} (--skip-broken passes over it)")
        warn(f"passed over: {fault}")
    return index, found


def describe_question(question: dict[str, Any]) -> str:
    """The call that `question` is about, in one line."""
    arguments = json.dumps(question["arguments"], ensure_ascii=False)
    return f"{shorten(question['tool'])} {arguments} (rule {question['rule']})"


def _show_runs(runs: Sequence[RunOverview], matching: int) -> None:
    rows = [
        (
            run.run_id,
            _age(run.started),
            run.state + (" (held out)" if run.held_out else ""),
            run.model or "-",
            run.steps,
            "-" if run.risk is None else f"{run.risk:.0%}{'!' if run.alarm else ''}",
            _counted(f"{fired.rule}: {fired.action}" for fired in run.fired) or "-",
            run.verdict or "-",
            _cost(run.cost, run.estimated),
        )
        for run in runs
    ]
    title = "Runs" if matching == len(runs) else f"The first {len(runs):,} of {matching:,} runs (see --limit)"
    show_table(title, ("run", "age", "state", "model", "steps", "risk", "fired", "verdict", "cost"), rows)


def _show_totals(sums: dict[str, Any]) -> None:
    if sums["rules"]:
        columns = ("rule", "action", "fired", "in runs", "held back", "marked wrong")
        show_table("Rules", columns, (rule.values() for rule in sums["rules"]))
    states = ", ".join(f"{number:,} {state}" for state, number in sums["states"].items())
    say(
        f"{count(sums['runs'], 'run')}: {states}. Labelled: {sums['passed']:,} pass, {sums['failed']:,} fail."
    )
    tokens = f"{'~' if sums['estimated'] else ''}{count(sums['tokens'], 'token')}"
    cost = "cost unknown" if sums["cost"] is None else _cost(sums["cost"], sums["estimated"])
    say(f"{count(sums['steps'], 'step')}, {count(sums['interventions'], 'intervention')}, {tokens}, {cost}.")
    if sums["cost"] is not None and sums["unpriced"]:
        say(f"The cost leaves out {count(sums['unpriced'], 'run')} whose price is unknown.")
    if sums["estimated"]:
        say(f"~ is estimated from the text, in {count(sums['estimated'], 'run')} without usage.")


def _age(started: float) -> str:
    seconds = max(time.time() - started, 0)
    unit = next((unit for unit in "dhm" if seconds >= SECONDS[unit]), "s")
    return f"{seconds // SECONDS[unit]:.0f}{unit}"


def _counted(names: Iterable[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} ×{times}" for name, times in Counter(names).items())


def _cost(cost: float | None, estimated: int) -> str:
    return "-" if cost is None else f"{'~' if estimated else ''}{dollars(cost)}"
