"""Arguments and output that several commands share."""

import json
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, TextIO, TypeVar

import typer
from rich.box import SIMPLE_HEAD
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from guardrail.errors import InputError
from guardrail.util.files import atomic_path
from guardrail.util.text import printable

T = TypeVar("T")
PIPE_WIDTH = 160  # for a file or a pipe, where a row is best kept on one line
GUTTER = 3  # characters between two columns of a table

Inputs = Iterable[str | Path | None]  # what a command reads, and so must not write over
Runs = Annotated[list[Path], typer.Argument(metavar="RUNS...", help="Files or folders of recorded runs.")]
Labels = Annotated[Path | None, typer.Option("--labels", help="Verdicts: a SWE-bench report or a CSV.")]
SkipBroken = Annotated[
    bool, typer.Option("--skip-broken", help="Pass over broken files and runs, with a warning for each.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
PolicyName = Annotated[str, typer.Option("--policy", help="A preset's name or a YAML file.")]
ClassifierName = Annotated[str | None, typer.Option("--classifier", help="A shipped name or a file.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="With 0, a free port.")]
MaxBody = Annotated[int, typer.Option(min=1, help="The largest request to guard, in MiB.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Token = Annotated[
    str | None, typer.Option(envvar="GUARDRAIL_TOKEN", help="What clients must send to be let in.")
]
AllowHost = Annotated[
    list[str] | None, typer.Option(help="A further name by which clients reach the server.")
]


def console(stderr: bool = False) -> Console:
    """A console that reads no markup, since most of what we print came from a run."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(printable(text), style=style, soft_wrap=True)


def noted(text: str, **notes: object) -> str:
    """`text`, and in brackets the name of each note that is true, as in "a.py (removed)"."""
    return text + "".join(f" ({name})" for name, holds in notes.items() if holds)


def show_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print `rows` under `title` and `columns`. Lines break only between words, so names stay whole."""
    head = [printable(column) for column in columns]
    body = [[printable(str(value)) for value in row] for row in rows]
    screen = console()
    has_width = screen.is_terminal or "COLUMNS" in os.environ
    widths = _column_widths([head, *body], screen.width if has_width else PIPE_WIDTH)
    needed = sum(widths) + GUTTER * len(widths)
    if needed > screen.width and has_width:
        _show_as_list(title, head, body)
        return
    table = Table(box=SIMPLE_HEAD, pad_edge=False)
    for column, width in zip(head, widths, strict=True):
        table.add_column(Text(column), overflow="fold", width=width)
    for row in body:
        table.add_row(*map(Text, row))
    say(title, "bold")
    screen.width = max(screen.width, needed)
    screen.print(table)


def _column_widths(rows: Sequence[Sequence[str]], room: int) -> list[int]:
    """The widest columns are narrowed until all fit in `room`, but none below its longest word."""
    columns = list(zip_longest(*rows, fillvalue=""))
    least = [max((cell_len(word) for cell in cells for word in cell.split()), default=1) for cells in columns]
    widths = [
        max(low, min(max(map(cell_len, cells)), room)) for low, cells in zip(least, columns, strict=True)
    ]
    for _ in range(sum(widths) + GUTTER * len(widths) - room):
        if spare := [i for i, width in enumerate(widths) if width > least[i]]:
            widths[max(spare, key=widths.__getitem__)] -= 1
    return widths


def _show_as_list(title: str, head: Sequence[str], body: Sequence[Sequence[str]]) -> None:
    """For a table that is too wide: each row's first cell, and below it the others with their names."""
    say(title, "bold")
    room = max(console().width - 3, 1)
    for first, *rest in body:
        say(f" {first}", "bold")
        lines = [""]
        for name, value in zip(head[1:], rest, strict=False):
            pair = f"{name}: {value}" if name else value
            if lines[-1] and cell_len(lines[-1] + pair) > room:
                lines.append("")
            lines[-1] += f"{pair}  "
        for line in lines:
            for part in textwrap.wrap(line, room, break_long_words=False, break_on_hyphens=False):
                say(f"   {part}")
    say()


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


def require_output(path: Path | None, inputs: Inputs) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs`."""
    if path is None:
        return
    target = path.resolve()
    used = [Path(other).resolve() for other in inputs if other]
    is_input = target in used
    if not is_input and target.is_file() and any(map(target.is_relative_to, used)):
        from guardrail.trajectory.readers import read_runs  # slow to import, and seldom needed

        with suppress(InputError):
            is_input = next(read_runs([target]), None) is not None
    if is_input:
        raise InputError("this command already uses that file; name another for the output", path)
    if path.is_dir():
        raise InputError("is a folder", path)
    if not target.parent.is_dir():
        raise InputError("its folder does not exist", path)


@contextmanager
def replacing(path: Path | None, inputs: Inputs) -> Iterator[TextIO | None]:
    """Open a file that replaces `path` once complete. A bad path, or one of `inputs`, fails at once."""
    if path is None:
        yield None
        return
    require_output(path, inputs)
    if path.exists() and not path.is_file():  # a device, such as /dev/stdout, is never replaced
        target: AbstractContextManager[Path] = nullcontext(path)
    else:
        target = atomic_path(path.resolve())
    with target as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file
