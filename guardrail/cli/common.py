"""Arguments and output that several commands share."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from guardrail.util.text import printable

T = TypeVar("T")

Runs = Annotated[list[Path], typer.Argument(metavar="RUNS...", help="Files or folders of recorded runs.")]
Labels = Annotated[Path | None, typer.Option("--labels", help="Verdicts: a SWE-bench report or a CSV.")]
SkipBroken = Annotated[
    bool, typer.Option("--skip-broken", help="Pass over broken files and runs, with a warning for each.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
PolicyName = Annotated[str, typer.Option("--policy", help="A preset's name or a YAML file.")]
ClassifierName = Annotated[str | None, typer.Option("--classifier", help="A shipped name or a file.")]


def console(stderr: bool = False) -> Console:
    """A console that reads no markup, since most of what we print came from a run."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(printable(text), style=style, soft_wrap=True)


def show_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(value))) for value in row))
    console().print(table)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Show a bar on standard error, where that is a terminal."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        yield from items
        return
    columns = TextColumn(what, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total)
