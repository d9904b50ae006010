"""`guardrail analyze`, `diff` and `export`."""

import csv
import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from guardrail import analysis
from guardrail.analysis.export import REWARD_COLUMNS
from guardrail.cli.common import (
    ClassifierName,
    Json,
    Labels,
    Runs,
    SkipBroken,
    print_json,
    replacing,
    require_output,
    say,
)
from guardrail.cli.reports import Html, PolicyToRead, PoolAgents, read_with_progress, show
from guardrail.errors import InputError
from guardrail.util.text import cell, count, printable

_RUN = "A file or folder with one run, or FILE#RUN_ID."
export = typer.Typer(help="Write training data from recorded runs.")


def analyze(
    runs: Runs,
    labels: Labels = None,
    policy: PolicyToRead = "observe",
    classifier: ClassifierName = None,
    task: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this task. Repeatable.")] = None,
    pool_agents: PoolAgents = False,
    html: Html = None,
    suggest_policy: Annotated[Path | None, typer.Option(help="Write a policy from the findings.")] = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Show where runs of a task diverge, and whether it matters."""
    inputs = [*runs, labels, policy, classifier]
    require_output(html, inputs)
    with replacing(suggest_policy, [*inputs, html]) as rules:
        read = read_with_progress(runs, labels, skip_broken, policy)
        found = analysis.analyze(
            read, policy=policy, classifier=classifier, tasks=task or (), pool_agents=pool_agents
        )
        if rules:
            rules.write(found.suggested_policy())
    show(found.report(), as_json, html, inputs)
    if suggest_policy:
        say(f"Wrote {suggest_policy}", stderr=True)


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_RUN)],
    b: Annotated[str, typer.Argument(metavar="B", help=_RUN)],
    labels: Labels = None,
    policy: PolicyToRead = "observe",
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Show the first difference between two runs, and its likely source."""
    show(analysis.diff(a, b, labels=labels, policy=policy, skip_broken=skip_broken).report(), as_json)


@export.command()
def dpo(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="A JSON Lines file.")],
    labels: Labels = None,
    policy: PolicyToRead = "observe",
    exact: Annotated[bool, typer.Option("--exact", help="Only pairs with exactly the same context.")] = False,
    pool_agents: PoolAgents = False,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Preference pairs for TRL's DPO trainer.

    They come from the steps at which passing and failing runs diverge.
    """
    if out.suffix.lower() == ".csv":
        raise InputError("conversations do not fit in CSV; name a .jsonl file", out)
    contexts = Counter(exact=0, aligned=0)
    with replacing(out, [*runs, labels, policy]) as file:
        read = read_with_progress(runs, labels, skip_broken, policy)
        for row in analysis.export_dpo(read, policy=policy, exact=exact, pool_agents=pool_agents):
            print(json.dumps(row), file=file)
            contexts[row["context"]] += 1
    if as_json:
        print_json({"pairs": contexts.total(), **contexts})
    elif contexts.total():
        say(f"Wrote {count(contexts.total(), 'pair')} to {out}, {contexts['exact']:,} with an exact context.")
    else:
        needs = "at some step"
        if exact:
            needs = "share their context exactly and then"
        say(f"Wrote no pairs to {out}: no passing and failing run of one task and agent {needs} differ.")


@export.command()
def rewards(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="A JSON Lines file, or a .csv.")],
    labels: Labels = None,
    policy: PolicyToRead = "observe",
    classifier: ClassifierName = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """A reward for every step: the fall in the risk of failure."""
    steps = 0
    with replacing(out, [*runs, labels, policy, classifier]) as file:
        sheet = None
        if file and out.suffix.lower() == ".csv":
            sheet = csv.writer(file)
            sheet.writerow(REWARD_COLUMNS)
        read = read_with_progress(runs, labels, skip_broken, policy)
        for row in analysis.export_rewards(read, policy=policy, classifier=classifier):
            if sheet:
                texts = {
                    name: cell(printable(value)) for name, value in row.items() if isinstance(value, str)
                }
                sheet.writerow({**row, **texts}.values())
            else:
                print(json.dumps(row), file=file)
            steps += 1
    if as_json:
        print_json({"steps": steps})
    else:
        say(f"Wrote the rewards of {count(steps, 'step')} to {out}.")
