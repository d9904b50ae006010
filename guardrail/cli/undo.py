"""`guardrail undo`"""

import os
import re
import shlex
import subprocess
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail.cli.common import Json, noted, print_json, say
from guardrail.errors import InputError
from guardrail.util.text import first_few, shorten
from guardrail.workspace import Remote, Restored
from guardrail.workspace.saves import Save, find_save, paths_under, save_files, undo
from guardrail.workspace.snapshots import leaves
from guardrail.workspace.sweep import list_saves

_SHOWN = 30
_LIKE_A_SAVE = re.compile(r"\d{6,}-[\d-]{4,}[\da-f]*")


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SAVE] [PATH]...", help="Default: all of this folder's newest save.", show_default=False
        ),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the saves, or the paths in SAVE.")] = False,
    to: Annotated[str | None, typer.Option("--to", metavar="FOLDER", help="Write here instead.")] = None,
    through: Annotated[
        str | None, typer.Option("--through", metavar="RUNNER", help="Such as 'docker exec NAME sh -c'.")
    ] = None,
    json: Json = False,
) -> None:
    """Bring back the files and commits that a rollback or fork replaced."""
    saves, faults = list_saves()
    paths = list(names or ())
    save = None
    if paths and (paths[0] in save_files() or _LIKE_A_SAVE.fullmatch(paths[0])):
        save = find_save(paths.pop(0))
    elif faults and not listing:
        raise InputError(f"{faults[0]}\nIt may be the newest, so name a save from `guardrail undo --list`.")
    elif paths or not listing:
        save = _newest(saves, paths)

    if save is None:
        for fault in faults:
            say(str(fault), stderr=True)
        if not listing:
            text = f"Nothing to undo in {Path.cwd()}."
            if saves:
                text += " Name a save; --list shows all."
            say(text, stderr=json)
            saves = saves[:5]
        _show(saves, json)
    elif listing:
        _show([save], json)
        if not json:
            for path in leaves(save.paths):
                say(noted(path, absent=not save.paths[path]))
    else:
        if missing := [path for path in paths if not _holds(save, path)]:
            advice = f"see `guardrail undo {save.name} --list`"
            raise InputError(f"{save.name} does not hold {missing[0]}; {advice}")
        where: str | Remote | None = to
        if through:
            where = Remote(partial(_run_through, through), to or save.owner.path)
        _report(save, undo(save, where, only=[_in_workspace(save, path) for path in paths]), json)


def _newest(saves: list[Save], paths: list[str]) -> Save | None:
    """This folder's newest save that holds the `paths`. With none, the next to undo."""
    here = [save for save in saves if not save.owner.machine and Path.cwd().is_relative_to(save.owner.path)]
    here = [save for save in here if not save.aside]
    if not paths:
        return next((save for save in here if not save.undone), None)
    for save in here:
        if all(_holds(save, path) for path in paths):
            return save
    raise InputError(f"no save of this folder holds {' and '.join(paths)}; see `guardrail undo --list`")


def _in_workspace(save: Save, path: str) -> str:
    """A path starts at the current folder if that is in the workspace, and otherwise at its top."""
    root = save.owner.path
    folder = Path.cwd() if Path.cwd().is_relative_to(root) else Path(root)
    return os.path.relpath(folder / path, root)


def _holds(save: Save, path: str) -> bool:
    return bool(paths_under(save, [_in_workspace(save, path)]))


def _run_through(runner: str, command: str) -> tuple[int, str]:
    done = subprocess.run([*shlex.split(runner), command], capture_output=True, text=True, errors="replace")
    return done.returncode, done.stdout + done.stderr


def _report(save: Save, done: Restored, json: bool) -> None:
    if json:
        changes = {"changed": done.changed, "git": list(done.git), "not_restored": done.not_restored}
        print_json({"save": save.name, **changes, "redo": done.save})
        return
    ending = ":" if done.changed or done.git else "; nothing differed."
    say(f"Brought back {save.name} ({shorten(save.why)}){ending}")
    for path in done.changed[:_SHOWN]:
        say(noted(f"  {path}", removed=not save.paths.get(path)))
    if len(done.changed) > _SHOWN:
        say(f"  and {len(done.changed) - _SHOWN} more")
    for line in done.git:
        say(f"  Git: {line}")
    for path in done.not_restored:
        say(f"Left as it is: {path}")
    if done.save:
        say(f"To take this back: guardrail undo {done.save}")


def _show(saves: list[Save], json: bool) -> None:
    if json:
        print_json([_described(save) for save in saves])
        return
    for save in saves:  # not a table, which would fold the names that people must paste
        owner = save.owner
        say(noted(f"{save.name}  {shorten(save.why)}", undone=save.undone), style="bold")
        say(noted(f"  run {owner.run_id} in {owner.path}", remote=owner.machine))
        held = leaves(save.paths)
        if save.git:
            held.insert(0, "Git's commits and index")
        say(f"  {first_few(held, 3)}")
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
        "git": bool(save.git),
    }
