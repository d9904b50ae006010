"""`guardrail export`."""

import csv
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.analysis import export_dpo, export_rewards
from guardrail.analysis.collect import recorded
from guardrail.analysis.export import REWARD_COLUMNS
from guardrail.cli.common import ClassifierName, Json, Labels, Runs, SkipBroken, print_json, progress, say
from guardrail.cli.output import PolicyToRead, PoolAgents, replacing
from guardrail.errors import InputError
from guardrail.util.text import cell, count, printable

command = typer.Typer(help="Write training data from recorded runs.")


@command.command()
def dpo(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="A JSON Lines file.")],
    labels: Labels = None,
    policy: PolicyToRead = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Only pairs whose context is exactly shared.")
    ] = False,
    pool_agents: PoolAgents = False,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Preference pairs for TRL's DPO trainer.

    They come from the steps at which passing and failing runs of a task diverge.
    """
    if out.suffix.lower() == ".csv":
        raise InputError("conversations do not fit in CSV; name a .jsonl file", out)
    contexts = Counter(exact=0, aligned=0)
    with replacing(out, [*runs, labels, policy]) as file:
        read = progress(
            recorded(runs, labels, skip_broken=skip_broken, policy=policy or "observe"), "Reading runs"
        )
        for row in export_dpo(read, policy=policy, exact=exact, pool_agents=pool_agents):
            print(json.dumps(row), file=file)
            contexts[row["context"]] += 1
    if as_json:
        print_json({"pairs": contexts.total(), **contexts})
    elif contexts.total():
        say(f"Wrote {count(contexts.total(), 'pair')} to {out}, {contexts['exact']:,} with an exact context.")
    else:
        needs = "share their context exactly and then" if exact else "at some step"
        say(f"Wrote no pairs to {out}: no passing and failing run of one task and agent {needs} differ.")


@command.command()
def rewards(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="A JSON Lines file, or a .csv.")],
    labels: Labels = None,
    policy: PolicyToRead = None,
    classifier: ClassifierName = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """A reward for every step: the fall in the risk of failure."""
    steps = 0
    with replacing(out, [*runs, labels, policy, classifier]) as file:
        sheet = csv.writer(file) if file and out.suffix.lower() == ".csv" else None
        if sheet:
            sheet.writerow(REWARD_COLUMNS)
        read = progress(
            recorded(runs, labels, skip_broken=skip_broken, policy=policy or "observe"), "Scoring runs"
        )
        for row in export_rewards(read, policy=policy, classifier=classifier):
            if sheet:
                sheet.writerow(map(_cell, row.values()))
            else:
                print(json.dumps(row), file=file)
            steps += 1
    if as_json:
        print_json({"steps": steps})
    else:
        say(f"Wrote the rewards of {count(steps, 'step')} to {out}.")


def _cell(value: Any) -> Any:
    return cell(printable(value)) if isinstance(value, str) else value
