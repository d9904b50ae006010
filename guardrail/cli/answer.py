"""Print the answer of `guardrail ab`, in every mode."""

from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import print_json, say, show_table
from guardrail.cli.output import Inputs, replacing
from guardrail.experiments.results import sentences, tables
from guardrail.experiments.results.answer import Answer
from guardrail.experiments.results.gate import Baseline, regressions

Html = Annotated[Path | None, typer.Option("--html", help="Also write the answer as one HTML file.")]
Gate = Annotated[
    Path | None,
    typer.Option("--gate", metavar="BASELINE", help="Exit 1 on a regression against a saved --json output."),
]
Price = Annotated[
    float | None, typer.Option("--price", min=0, help="Of a million tokens, for --recorded and --journals.")
]
VerdictName = Annotated[
    str | None,
    typer.Option(
        "--verdict",
        help="What turns an attempt down: a CSV's column, perfect (the hidden tests, a ceiling), none, or the"
        " shares of wrong and of right work, as in 70%/15%.",
    ),
]
OutOfFold = Annotated[
    bool,
    typer.Option(
        "--out-of-fold", help="With --recorded: score each task by a classifier fitted to the others."
    ),
]

_STYLES = {"helps": "bold green", "hurts": "bold red", "cannot tell yet": "bold"}


def present(
    answer: Answer, *, as_json: bool, html: Path | None, gate: Baseline | None, inputs: Inputs = ()
) -> None:
    """Write the page, and only then print: a closed pipe must not cost the file."""
    found = regressions(answer, gate) if gate else None
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        with replacing(html, inputs) as page:
            print(answer.html(found), file=page)
    if as_json:
        print_json(
            {**answer.to_json(), "gate": {"passed": not found, "regressions": found} if gate else None}
        )
    else:
        if answer.headline:
            say(f"{answer.headline}\n", "bold")
        for table in tables.every(answer):
            show_table(table.title, table.columns, table.rows)
        say(sentences.method(answer), "dim")
    for note in answer.notes:
        say(f"Note: {note}", "yellow", stderr=as_json)
    if not as_json:
        say()
        for comparison in answer.comparisons:
            say(sentences.sentence(comparison), _STYLES[comparison.verdict])
    for regression in found or ():
        say(f"Gate failed. {regression}", "bold red", stderr=as_json)
    if gate and not found:
        say(f"Gate passed: no regression against {gate.file}.", stderr=as_json)
    if html:
        say(f"Wrote {html}", stderr=True)
    if found:
        raise typer.Exit(1)
