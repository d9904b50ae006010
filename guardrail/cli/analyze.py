"""`guardrail analyze`."""

from pathlib import Path
from typing import Annotated

import typer

from guardrail.analysis import Analysis, analyze, tables
from guardrail.analysis.collect import recorded
from guardrail.analysis.figures import Figures
from guardrail.analysis.findings import agent_name, cautions, details, summary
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
from guardrail.cli.output import PolicyToRead, PoolAgents, replacing
from guardrail.report import Table
from guardrail.util.text import shorten

_ROWS = 10


def command(
    runs: Runs,
    labels: Labels = None,
    policy: PolicyToRead = None,
    classifier: ClassifierName = None,
    task: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this task. May be repeated.")
    ] = None,
    pool_agents: PoolAgents = False,
    html: Annotated[Path | None, typer.Option(help="Write the report, as one file.")] = None,
    suggest_policy: Annotated[Path | None, typer.Option(help="Write a policy from the findings.")] = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Show where runs of a task diverge, and whether it matters."""
    inputs = [*runs, labels, policy, classifier]
    with replacing(html, inputs) as page, replacing(suggest_policy, [*inputs, html]) as rules:
        read = progress(
            recorded(runs, labels, task or (), skip_broken=skip_broken, policy=policy or "observe"),
            "Reading runs",
        )
        analysis = analyze(read, policy=policy, classifier=classifier, pool_agents=pool_agents)
        if page:
            page.write(analysis.html())
        if rules:
            rules.write(analysis.suggested_policy())
    if as_json:
        print_json(analysis.to_json())
    else:
        _show(analysis)
    for path in filter(None, (html, suggest_policy)):
        say(f"Wrote {path}", stderr=True)


def _show(analysis: Analysis) -> None:
    for name, own in analysis.by_agent.items():
        say(" ".join(summary(name, own)) + "\n", "bold")
    _show_tables(tables.agents(analysis))
    for name, own in analysis.by_agent.items():
        if len(analysis.by_agent) > 1:
            say(f"== {agent_name(name)} ==\n", "bold")
        _show_agent(own)
    for sentence in cautions(analysis):
        say(f"Note: {sentence}")


def _show_agent(own: Figures) -> None:
    _show_tables(
        tables.passes(own),
        tables.spreads(own),
        tables.pairs(own).without("Their files"),
        tables.attractors(own, _ROWS // 2),
        tables.divergences(own, _ROWS // 2).without("Contrast", "p in task"),
        tables.modes(own).without("Points", "Fit"),
        tables.effects(own.effects, _ROWS).without("Tasks up/down", "Halves"),
    )
    for mode in own.modes[:3]:
        example = mode.examples[0]
        say(f"An example of {mode.name}, in {shorten(example.task_id)}", "bold")
        say(f"  pass, step {example.passing_step}: {example.passing}")
        say(f"  fail, step {example.failing_step}: {example.failing}\n")
    if sentences := details(own):
        say("".join(f"- {sentence}\n" for sentence in sentences))


def _show_tables(*shown: Table) -> None:
    for table in shown:
        if table.rows:
            show_table(table.title, table.columns, table.rows)
