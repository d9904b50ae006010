"""`guardrail undo`"""

import shlex
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import Json, print_json, say
from guardrail.errors import InputError
from guardrail.util.text import shorten
from guardrail.workspace import Remote, Where
from guardrail.workspace.saves import Save
from guardrail.workspace.tree import leaves
from guardrail.workspace.undo import find_save, list_saves, undo

_SHOWN = 30


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="[SAVE]", help="Default: this folder's newest.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the saves, or the paths in SAVE.")] = False,
    to: Annotated[str | None, typer.Option("--to", metavar="FOLDER", help="Write here instead.")] = None,
    through: Annotated[
        str | None, typer.Option("--through", metavar="RUNNER", help="Such as 'docker exec NAME sh -c'.")
    ] = None,
    json: Json = False,
) -> None:
    """Bring back the files that a rollback or fork replaced."""
    saves, faults = list_saves()
    if name is None and faults and not listing:
        raise InputError(f"{faults[0]}\nIt may be the newest, so name a save from `guardrail undo --list`.")
    save = None
    if name:
        save = find_save(name)
    elif not listing:
        save = _newest(saves)
    if save is None:
        for fault in faults:
            say(str(fault), stderr=True)
        if not listing:
            advice = " Name a save; --list shows all." if saves else ""
            say(f"Nothing to undo in {Path.cwd()}.{advice}", stderr=json)
        _show(saves if listing else saves[:5], json)
    elif listing:
        _show([save], json)
        for path in [] if json else leaves(save.paths):
            say(path if save.paths[path] else f"{path} (absent)")
    else:
        _bring_back(save, _runner(through, to or save.owner.path) if through else to, json)


def _newest(saves: list[Save]) -> Save | None:
    here = [save for save in saves if not save.owner.machine and Path.cwd().is_relative_to(save.owner.path)]
    return next((save for save in here if not save.aside and not save.undone), None)


def _runner(prefix: str, path: str) -> Remote:
    def execute(command: str) -> tuple[int, str]:
        done = subprocess.run(
            [*shlex.split(prefix), command], capture_output=True, text=True, errors="replace"
        )
        return done.returncode, done.stdout + done.stderr

    return Remote(execute, path)


def _bring_back(save: Save, where: Where | None, json: bool) -> None:
    done = undo(save, where)
    if json:
        print_json(
            {"save": save.name, "changed": done.changed, "not_restored": done.not_restored, "redo": done.save}
        )
    else:
        say(
            f"Brought back {save.name} ({shorten(save.why)})"
            + (":" if done.changed else "; nothing differed.")
        )
        for path in done.changed[:_SHOWN]:
            say(f"  {path}" if save.paths.get(path) else f"  {path} (removed)")
        if len(done.changed) > _SHOWN:
            say(f"  and {len(done.changed) - _SHOWN} more")
        for path in done.not_restored:
            say(f"Left as it is: {path}")
        if done.save:
            say(f"To take this back: guardrail undo {done.save}")


def _show(saves: list[Save], json: bool) -> None:
    if json:
        print_json([_described(save) for save in saves])
        return
    for save in saves:  # not a table, which would fold the names that people must paste
        owner, paths = save.owner, leaves(save.paths)
        say(f"{save.name}  {shorten(save.why)}" + (" (undone)" if save.undone else ""), style="bold")
        say(f"  run {owner.run_id} in {owner.path}" + (" (remote)" if owner.machine else ""))
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        say(f"  {shorten(', '.join(paths[:3]))}{more}")
    if not saves:
        say("There are no saves.")


def _described(save: Save) -> dict[str, Any]:
    return {
        "save": save.name,
        "time": datetime.fromtimestamp(save.time).astimezone().isoformat(timespec="seconds"),
        "workspace": save.owner.path,
        "remote": bool(save.owner.machine),
        "run_id": save.owner.run_id,
        "why": save.why,
        "undone": save.undone,
        "paths": leaves(save.paths),
    }
