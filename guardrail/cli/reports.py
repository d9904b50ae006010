"""Show a `Report` in the terminal, as JSON and as a page, and the options that such commands share."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import Inputs, print_json, progress, replacing, say, show_table
from guardrail.report import Heading, Report, Sentence, Table
from guardrail.rules.policy import Policy
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun

Html = Annotated[Path | None, typer.Option("--html", help="Also write the report as one HTML file.")]
PolicyToRead = Annotated[
    str, typer.Option("--policy", help="Read the runs with this policy's tools and classifier.")
]
PoolAgents = Annotated[bool, typer.Option("--pool-agents", help="Compare runs across agents and models.")]
Price = Annotated[
    float | None, typer.Option(min=0, help="Dollars for a million tokens, in place of the logs' costs.")
]
VerdictName = Annotated[
    str | None,
    typer.Option(
        "--verdict",
        help="What rejects an attempt: a CSV's column, perfect (the hidden tests, a ceiling), none, or the"
        " shares of wrong and of right work, as in 70%/15%.",
    ),
]

_COLOURS = {"good": "bold green", "bad": "bold red", "plain": "bold"}


def show(report: Report, as_json: bool = False, html: Path | None = None, inputs: Inputs = ()) -> None:
    """Print `report`, and write it to the file `html`, which must not be one of the command's `inputs`."""
    with replacing(html, inputs) as page:  # before printing: a closed pipe must not cost the file
        if page:
            page.write(report.html())
    if as_json:
        print_json(report.data())
        for note in report.sentences("note"):
            say(f"Note: {note}", "yellow", stderr=True)
    else:
        _print(report)
    if html:
        say(f"Wrote {html}", stderr=True)


def _print(report: Report) -> None:
    after_sentence = False
    for part in report.parts:
        if isinstance(part, Sentence):
            if part.role == "finding":
                say(part.text, _COLOURS[part.tone])
            elif part.role == "note":
                say(f"Note: {part.text}", "yellow")
            elif part.role == "method":
                say(part.text, "dim")
            else:
                say(part.text)
            after_sentence = True
        elif isinstance(part, Heading) or (isinstance(part, Table) and part.rows):
            if after_sentence:
                say()
            after_sentence = False
            if isinstance(part, Table):
                show_table(part.title, part.columns, part.rows)
            elif part.level == 2:
                say(f"== {part.text} ==\n", "bold")


def read_with_progress(
    paths: Iterable[Path], labels: Path | None, skip_broken: bool, policy: str | Policy
) -> Iterator[RecordedRun]:
    policy = Policy.load(policy)
    runs = read_runs(
        paths, labels, skip_broken=skip_broken, tools=policy.tools, irreversible=policy.irreversible
    )
    return progress(runs, "Reading runs")
