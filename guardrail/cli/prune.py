import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from guardrail import workspace
from guardrail.cli.common import Json, print_json, say
from guardrail.errors import InputError
from guardrail.trajectory.journal import find_journals
from guardrail.util.text import count
from guardrail.viewer.index import forget_removed_logs
from guardrail.viewer.summary import SECONDS

_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
LIVE_FOR = 86400  # an unfinished journal written this recently may belong to a live run


def command(
    journals: Annotated[list[Path] | None, typer.Argument(help="Folders of journals to prune too.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Such as 30d or 12h.")] = None,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 2GB; the oldest go.")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Remove what this run left.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    json: Json = False,
) -> None:
    """Remove old journals, snapshots, saves and hook sessions. With no option, only what has expired."""
    age, size = _amount(older_than, SECONDS, "--older-than"), _amount(max_size, _BYTES, "--max-size")
    files = list(_unwanted(journals or (), age, size, run))
    removed = [(str(file), file.stat().st_size) for file in files]
    removed += workspace.prune(age, size, run, dry_run=dry_run)
    for file in () if dry_run else files:
        file.unlink()
    if not dry_run:
        forget_removed_logs()
    if json:
        return print_json({"dry_run": dry_run, "removed": [{"name": n, "bytes": b} for n, b in removed]})
    for name, _ in removed:
        say(name)
    freed = sum(size for _, size in removed) / 1e6
    return say(f"{'Would remove' if dry_run else 'Removed'} {count(len(removed), 'item')}, {freed:,.1f} MB.")


def _unwanted(
    folders: Sequence[Path], age: int | None, size: int | None, run_id: str | None
) -> Iterator[Path]:
    for folder in folders:
        folder.stat()
    found = {file.resolve(): header for folder in folders for file, header in find_journals(folder)}
    kept, now = 0, time.time()
    for file in sorted(found, key=lambda file: -file.stat().st_mtime):
        idle, kept = now - file.stat().st_mtime, kept + file.stat().st_size
        past_limit = (age is not None and idle > age) or (size is not None and kept > size)
        if run_id is not None:
            if found[file]["run_id"] == run_id and (past_limit or (age is None and size is None)):
                yield file
        elif past_limit and (file.suffix == ".gz" or idle > LIVE_FOR):
            yield file


def _amount(text: str | None, units: dict[str, int], option: str) -> int | None:
    if text is None:
        return None
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not parts or (parts[2] not in units and float(parts[1])):
        raise InputError(f"{option} takes a number and one of {', '.join(units)}, not {text!r}")
    return int(float(parts[1]) * units.get(parts[2], 0))
