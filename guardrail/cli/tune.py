"""`guardrail tune`."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from guardrail.cli.common import (
    ClassifierName,
    Json,
    Labels,
    SkipBroken,
    console,
    progress,
    replacing,
    require_output,
    say,
)
from guardrail.cli.reports import Html, Price, VerdictName, show
from guardrail.tuning import tune

T = TypeVar("T")
QUIET_SECONDS = 2


def command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="RUNS...", help="Logs, journals or CSVs of outcomes.")
    ],
    out: Annotated[Path | None, typer.Option(help="Write the policy to this YAML file.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="Solve most for these dollars a task.")] = None,
    value: Annotated[float | None, typer.Option(help="Earn most, at these dollars a solved task.")] = None,
    verdict: VerdictName = None,
    verdict_cost: Annotated[float | None, typer.Option(help="Dollars for one check or judge's call.")] = None,
    current: Annotated[str | None, typer.Option(help="The model that you use now.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Consider only this model. Repeatable.")] = None,
    labels: Labels = None,
    price: Price = None,
    classifier: ClassifierName = None,
    skip_broken: SkipBroken = False,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Find the best policy from your own results: which models, in what order, and where to stop."""
    inputs = [*paths, labels, classifier]
    require_output(html, [*inputs, out])
    with replacing(out, inputs) as policy:
        tuning = tune(
            paths,
            max_cost=max_cost,
            value=value,
            verdict=verdict,
            verdict_cost=verdict_cost,
            current=current,
            models=model or (),
            labels=labels,
            price=price,
            classifier=classifier or "default",
            skip_broken=skip_broken,
            progress=_progress,
        )
        if out and policy:
            policy.write(tuning.policy(out.stem))
    show(tuning.report(), as_json, html)
    if out:
        say(f"Wrote {out}", stderr=True)


def _progress(folds: Sequence[T]) -> Iterator[T]:
    """A bar on a terminal. Elsewhere, a line for each fold of a long search."""
    began = time.monotonic()
    for done, fold in enumerate(progress(folds, "Searching"), 1):
        yield fold
        if not console(stderr=True).is_terminal and time.monotonic() - began > QUIET_SECONDS:
            say(f"Searching: {done}/{len(folds)}", stderr=True)
